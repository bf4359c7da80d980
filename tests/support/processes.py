"""Real processes for tests."""

import functools
import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import warnings
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

from recordkit.errors import RecordkitWarning
from tests.support.warm import forked

ROOT = Path(__file__).parents[2]
_TORCHRL = ("torch", "torchrl.envs")


def _command(source, folder, args):
    script = Path(folder) / "script.py"
    script.write_text(textwrap.dedent(source))
    return [sys.executable, str(script), *map(str, args)]


def _allow_ctrl_c():
    """A child would inherit an ignored SIGINT, as from a shell's background job."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def environment(**variables):
    return os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{os.environ['PYTHONPATH']}"} | variables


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
    return _checked(result) if check else result


def python_with_torchrl(source, folder, *args, check=True):
    """As ``python``, but TorchRL is imported beforehand, which saves the script five seconds."""
    command = _command(source, folder, args)
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        with forked(_TORCHRL, command[1:], stdout, stderr, folder, environment()) as child:
            code = child.wait()
        stdout.seek(0), stderr.seek(0)
        result = subprocess.CompletedProcess(command, code, stdout.read(), stderr.read())
    return _checked(result) if check else result


def in_small_process(test):
    """Run a test that forks often in a new interpreter, which is small and so quick to fork.

    The test's module must not import torch, and its arguments must be picklable.
    """
    source = f"""
        import pickle, sys, warnings
        from recordkit import RecordkitWarning
        from {test.__module__} import {test.__name__} as test
        warnings.simplefilter("error", RecordkitWarning)
        assert "torch" not in sys.modules
        test.__wrapped__(**pickle.loads(bytes.fromhex(sys.argv[1])))
    """

    @functools.wraps(test)
    def run(**arguments):
        with tempfile.TemporaryDirectory() as folder:
            python(source, folder, pickle.dumps(arguments).hex())

    return run


def _checked(result):
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]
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
