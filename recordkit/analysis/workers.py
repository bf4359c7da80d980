"""Runs the parts of an evaluation in processes that need no ``if __name__ == "__main__"``."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

import cloudpickle

from recordkit._base import forks
from recordkit.errors import InputError, RecordkitError

# A task runs some episodes, and calls its argument after each.
Task = Callable[[Callable[[], object]], object]
_MAIN = "from recordkit.analysis.workers import main; main()"
_EPISODE, _ERROR = b".", b"!"


def run_in_workers(tasks: Sequence[Task], count: int, on_episode: Callable[[], object]) -> None:
    try:
        shares = [cloudpickle.dumps(tasks[at::count]) for at in range(min(count, len(tasks)))]
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise InputError(
            f"With workers=, the policy and the env's function go to other processes, but they "
            f"cannot be pickled: {error}. Have them refer to no live env, or drop workers=."
        ) from error
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command, pipe = [sys.executable, "-P", "-c", _MAIN], subprocess.PIPE
    children = [subprocess.Popen(command, stdin=pipe, stdout=pipe, env=variables) for _ in shares]

    def follow(child: subprocess.Popen[bytes], share: bytes) -> None:
        assert child.stdin is not None and child.stdout is not None
        with child:
            child.stdin.write(share)
            child.stdin.close()
            while (sign := child.stdout.read(1)) == _EPISODE:
                on_episode()
            if sign == _ERROR:
                raise pickle.load(child.stdout)
        if child.returncode:
            raise RecordkitError(f"A worker of the evaluation ended with code {child.returncode}.")

    with ThreadPoolExecutor(len(children)) as threads:
        try:
            pairs = zip(children, shares, strict=True)
            for followed in as_completed([threads.submit(follow, *pair) for pair in pairs]):
                followed.result()
        finally:
            for child in children:
                child.terminate()


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Envs print.
    forks.in_child(replies.close)
    try:
        for task in pickle.loads(sys.stdin.buffer.read()):
            task(lambda: replies.write(_EPISODE))
    except Exception as error:
        # The user's own error may not unpickle.
        wrapped = RecordkitError(f"A worker raised {error!r}")
        sent = error if isinstance(error, InputError) else wrapped
        sent.add_note(traceback.format_exc())
        replies.write(_ERROR + pickle.dumps(sent))
