"""A real small disk, and a kill at a chosen change to the files."""

import contextlib
import ctypes
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path

CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink"}


def on_small_disk(job, folder, size):
    """Run ``job(disk)`` in a fork, where ``disk`` is a tmpfs in a mount namespace of its own.

    The temporary folder is ``tmp`` beside it.
    """
    disk, scratch, user, group = folder / "disk", folder / "tmp", os.getuid(), os.getgid()
    disk.mkdir(), scratch.mkdir()

    def mounted():
        libc, own_mounts, own_users = ctypes.CDLL(None), 0x20000, 0x10000000
        assert libc.unshare(own_mounts | own_users) == 0, "These tests need user namespaces."
        maps = {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text)
        assert libc.mount(b"none", bytes(disk), b"tmpfs", 0, f"size={size}".encode()) == 0
        tempfile.tempdir = os.environ["TMPDIR"] = str(scratch)
        job(disk)

    assert in_child(mounted) == 0


def fill(disk):
    """Take every free byte, as another program might. Returns the file that has them."""
    ballast = Path(disk, "ballast")
    with contextlib.suppress(OSError), ballast.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))
    return ballast


def at_each_change(action):
    """From now on, call ``action`` before this process renames, removes or adds any name.

    The files that a new shard gets are the exception: no reader sees them before its commit.
    """
    is_acting = []

    def hook(event, args):
        is_creation = event == "open" and (args[2] or 0) & os.O_CREAT
        is_change = event in CHANGES or (is_creation and ".shard/" not in str(args[0]))
        if is_change and not is_acting:
            is_acting.append(True)
            action()
            is_acting.clear()

    sys.addaudithook(hook)


def in_child(job):
    """Run a function in a fork, and return its exit code."""
    if not (pid := os.fork()):
        try:
            job()
        except BaseException:
            traceback.print_exc(), sys.stderr.flush()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def is_killed_at(change, job):
    """Run ``job`` in a fork that gets SIGKILL at its n-th change. False if it makes fewer."""
    changes = iter(range(change))

    def doomed():
        at_each_change(lambda: next(changes, None) is None and os.kill(os.getpid(), signal.SIGKILL))
        job()

    code = in_child(doomed)
    assert code in (0, -signal.SIGKILL), f"it failed by itself, with the exit code {code}"
    return code != 0


def hidden(folder):
    """All hidden files below a folder, but those of its run's writers."""
    return [path for path in Path(folder).rglob(".*") if ".writers" not in path.parts]
