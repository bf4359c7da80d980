"""Folders outside a run, which only their user may read."""

from __future__ import annotations

import os
import stat
import tempfile
from pathlib import Path


def private_folder(path: Path) -> Path:
    """Make a folder of ours, or close it to others if it is open. Windows does that by itself."""
    path.mkdir(0o700, parents=True, exist_ok=True)
    if hasattr(os, "getuid"):
        status = path.lstat()
        if status.st_uid != os.getuid():
            raise PermissionError(
                f"{path} belongs to another user, who could read what is put there. Have it "
                "removed, or choose another place with TMPDIR or XDG_STATE_HOME."
            )
        if stat.S_IMODE(status.st_mode) != 0o700:
            path.chmod(0o700)
    return path


def temporary_folder() -> Path:
    """The user's own place for temporary files that may outlive the process."""
    name = f"recordkit-user-{os.getuid()}" if hasattr(os, "getuid") else "recordkit-user"
    return private_folder(Path(tempfile.gettempdir(), name))
