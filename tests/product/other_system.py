"""Makes this process as strict as Windows, as far as Linux can."""

import mmap
import os
import re
import select
import sys
from contextlib import suppress
from pathlib import Path

import platformdirs  # noqa: F401 - on Linux, its older releases import os.getuid


def _in_use():
    links = list(Path("/proc/self/fd").iterdir())
    paths = set(re.findall(" (/.*)", Path("/proc/self/maps").read_text()))
    for link in links:
        with suppress(OSError):
            if link.is_file():
                paths.add(os.readlink(link))
    return paths


def _refuse_open_files(event, args):
    """No file that is open or mapped can be removed, renamed or replaced, nor can its folder."""
    if event in ("os.remove", "os.rename"):
        folder = os.readlink(f"/proc/self/fd/{args[-1]}") if args[-1] not in (None, -1) else "."
        paths = args[: len(args) // 2]
        targets = tuple(f"{Path(folder, os.fsdecode(path)).resolve()}/" for path in paths)
        for path in _in_use():
            if f"{path}/".startswith(targets):
                raise PermissionError(13, "The file is being used by another process", path)


def _no_links(*args, **kwargs):
    raise OSError(95, "Operation not supported")


def enter(*, has_links):
    """Call it after the other libraries are imported, and before recordkit is."""
    for name in ("fork", "register_at_fork", "pwritev", "pwrite", "killpg", "getuid"):
        delattr(os, name)
    del select.poll, mmap.MADV_RANDOM
    if not has_links:
        os.link = _no_links
    sys.addaudithook(_refuse_open_files)
