"""Starts Ray where it can reach nothing but loopback.

A plain ``ray.init`` queries cloud metadata addresses even with usage statistics off.
"""

import fcntl
import os
import socket
import struct
import subprocess
import tempfile
from pathlib import Path

from tests.support.processes import python


def run_isolated(source, folder):
    """Run a script in a network namespace of its own. It must call ``enter`` before it starts Ray."""
    for flags in (["--net", "--mount"], ["--net", "--mount", "--map-root-user"]):
        if subprocess.run(["unshare", *flags, "true"], capture_output=True).returncode == 0:
            break
    else:
        raise RuntimeError(
            "The Ray tests need `unshare --net`: run as root, or allow user namespaces."
        )
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("cluster_name: test\n")
        return python(
            source,
            folder,
            prefix=["unshare", *flags],
            HOME=home,
            RAY_TMPDIR=home,
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_worker_niceness="0",  # At Ray's 15, its workers starve beside the other tests.
        )


def enter():
    """Make sure that the isolation is in place, and bring loopback up."""
    routes = Path("/proc/self/net/route").read_text().splitlines()[1:]
    assert not routes and os.readlink("/proc/self/ns/net") != os.readlink(
        f"/proc/{os.getppid()}/ns/net"
    )
    assert (Path.home() / "ray_bootstrap_config.yaml").exists()
    assert (
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
        == os.environ["RAY_USAGE_STATS_ENABLED"]
        == "0"
    )
    set_flags, is_up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH14x", b"lo", is_up))
