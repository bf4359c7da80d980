"""Real processes that are forked from an interpreter which has done their slow imports already.

Unlike the children of ``multiprocessing``, they end as any program does: threads are joined,
``atexit`` runs, and an uncaught exception is printed.
"""

import atexit
import gc
import importlib
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_MAIN = "from tests.support.warm import serve; serve(globals())"
_MAX_REQUEST_BYTES = 1 << 17


@cache
def _server(modules):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-c", _MAIN, *modules]
        process = subprocess.Popen(command, stdin=theirs, cwd=Path(__file__).parents[2])
    atexit.register(lambda: (process.kill(), process.wait(), ours.close()))
    return ours


class Child:
    def __init__(self, replies):
        self._replies = replies
        self.pid, self.returncode = int(replies.readline()), None

    def wait(self):
        if self.returncode is None:
            self.returncode = int(self._replies.readline())
        return self.returncode


@contextmanager
def forked(modules, arguments, stdout, stderr, cwd, env):
    """Run ``python *arguments`` with ``modules`` imported. It is killed as the block ends."""
    from_child, to_test = os.pipe()
    request = pickle.dumps((list(map(str, arguments)), os.path.abspath(cwd), dict(env)))
    socket.send_fds(_server(modules), [request], [to_test, stdout.fileno(), stderr.fileno()])
    os.close(to_test)
    with open(from_child) as replies:
        child = Child(replies)
        try:
            yield child
        finally:
            if child.returncode is None:
                with suppress(ProcessLookupError):
                    os.kill(child.pid, signal.SIGKILL)
                child.wait()


def serve(main_globals):
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()
    gc.set_threshold(700)  # Python's default, which startup/ has raised.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nothing waits for the processes that report.
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, files, *_ = socket.recv_fds(requests, _MAX_REQUEST_BYTES, 3)
            if not request:
                os._exit(0)
            if not os.fork():
                break
            for file in files:
                os.close(file)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    to_test, stdout, stderr = files
    if pid := os.fork():
        os.close(stdout), os.close(stderr)
        _report(pid, to_test)
    for target, file in enumerate((os.open(os.devnull, os.O_RDONLY), stdout, stderr)):
        os.dup2(file, target), os.close(file)
    os.close(to_test)
    _run(*pickle.loads(request), main_globals)


def _report(pid, to_test):
    os.write(to_test, b"%d\n" % pid)
    os.write(to_test, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _run(arguments, cwd, env, main_globals):
    os.chdir(cwd), os.environ.clear(), os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, script = arguments, Path(arguments[0])
        sys.path[:1] = [str(script.parent), *env["PYTHONPATH"].split(os.pathsep)]
        main_globals["__file__"] = str(script)
        exec(compile(script.read_text(), script, "exec"), main_globals)
