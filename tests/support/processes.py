"""Real processes for tests."""

import io
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import warnings
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

from recordkit.errors import RecordkitWarning

ROOT = Path(__file__).parents[2]


def _command(source, folder, args):
    script = Path(folder) / "script.py"
    script.write_text(textwrap.dedent(source))
    return [sys.executable, str(script), *map(str, args)]


def _allow_ctrl_c():
    """A child would inherit an ignored SIGINT, as from a shell's background job."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def environment(**variables):
    return os.environ | {"PYTHONPATH": str(ROOT)} | variables


def python(source, folder, *args, check=True, prefix=(), **variables):
    """Run a script in ``folder`` to its end."""
    result = subprocess.run(
        [*prefix, *_command(source, folder, args)],
        cwd=folder,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=560,
        preexec_fn=_allow_ctrl_c,
    )
    assert not check or result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]
    return result


@contextmanager
def started(source, folder, *args):
    """A running script, whose printed lines are the events to wait on."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = _command(source, folder, args)
    with subprocess.Popen(
        command,
        cwd=folder,
        env=environment(),
        text=True,
        start_new_session=True,
        preexec_fn=_allow_ctrl_c,
        **pipes,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def cli(*args, cwd=None):
    """The ``recordkit`` command, run in this process as a shell would run it."""
    from recordkit.cli import main

    words, streams, code = ["recordkit", *map(str, args)], (io.StringIO(), io.StringIO()), 0
    with (
        chdir(cwd or "."),
        mock.patch.object(sys, "argv", words),
        redirect_stdout(streams[0]),
        redirect_stderr(streams[1]),
        warnings.catch_warnings(action="default", category=RecordkitWarning),
    ):
        try:
            main()
        except SystemExit as ending:
            code = ending.code or 0
    return subprocess.CompletedProcess(words, code, *(it.getvalue() for it in streams))


def eventually(condition, seconds=60):
    """Wait for something that gives no event, such as a file that a background thread writes."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        threading.Event().wait(0.02)
    return result
