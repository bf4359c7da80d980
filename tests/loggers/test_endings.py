"""Loggers that hang, and jobs that are told to end."""

import json
import os
import signal
import threading

import pytest

from recordkit import CSVLogger, MultiLogger, ProcessLogger, ServiceError, open_run
from recordkit.reading.verify import verify
from tests.support.hosted import Hanging
from tests.support.painted import decode
from tests.support.processes import eventually, python, started
from tests.support.truth import assert_painted


@pytest.mark.parametrize("method", ["flush", "close"])
@pytest.mark.parametrize("is_multi", [False, True])
def test_a_timeout_is_obeyed(tmp_path, method, is_multi):
    goes_on = threading.Event()

    class Slow(CSVLogger):
        def flush_backend(self):
            goes_on.wait()

    slow = Slow("run", tmp_path)
    with pytest.raises(TimeoutError, match=r"Slow.*0.05 s"):
        getattr(MultiLogger([slow]) if is_multi else slow, method)(timeout=0.05)
    goes_on.set()
    eventually(lambda: slow.is_alive == (method == "flush"))


def test_a_service_obeys_it_too(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    owner = ProcessLogger(Hanging, "run", tmp_path)
    with pytest.raises(ServiceError, match=r"0\.05 s"):
        owner.close(timeout=0.05)
    owner._process.kill()
    eventually(lambda: not owner.is_alive)


def test_exit_says_what_it_waits_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    script = """
        from recordkit._base import lifecycle
        from tests.support.hosted import Hanging
        lifecycle.PATIENCE_SECONDS = 0.01
        Hanging("run", ".")
    """
    with started(script, tmp_path) as process:
        assert "waiting for Hanging('run'" in process.stderr.readline()
        (tmp_path / "pipe").write_text("")
        assert process.wait(60) == 0


JOB = """
import ctypes, signal, sys, recordkit
from recordkit._base import sigterm
from tests.support.gym_painted import GymPainted

if sys.argv[1] == "own handler":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
if sys.argv[1] == "pygame":  # SDL takes the signal when it starts.
    import pygame
    pygame.init()
if sys.argv[1] == "hanging":
    sigterm.HANG_SECONDS = 0.1
if sys.argv[1] == "service":
    logger = recordkit.CSVLogger("run", ".", service_backend="process")
    print(logger._process.pid, flush=True)
    env = recordkit.record(GymPainted(10**6), logger, overlay=False)
else:
    env = recordkit.record(GymPainted(10**6), "run", overlay=False)
env.reset()
if sys.argv[1] == "hanging":  # A handler for a while, as around the saving of a checkpoint.
    signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print))
try:
    for step in range(1, 10**6):
        env.step(0)
        if step == 20:
            print("running", flush=True)
        with open("steps", "w") as file:  # Left to its finalizer, it would swallow a SystemExit.
            file.write(str(step))
        if step == 20 and sys.argv[1] == "hanging":  # No signal ends this wait, as with NCCL.
            mutex = ctypes.create_string_buffer(64)
            ctypes.CDLL(None).pthread_mutex_lock(mutex), print(flush=True)
            ctypes.CDLL(None).pthread_mutex_lock(mutex)
finally:
    open("unwound", "w")
"""


@pytest.mark.parametrize("setup", ["plain", "service", "own handler", "pygame", "hanging"])
def test_sigterm_finishes_the_files_and_then_ends_the_process(tmp_path, setup):
    with started(JOB, tmp_path, setup) as process:
        others = [int(process.stdout.readline())] if setup == "service" else []
        assert "running\n" in process.stdout
        setup == "hanging" and process.stdout.readline()
        for pid in [*others, process.pid]:  # As a scheduler does.
            os.kill(pid, signal.SIGTERM)
        assert process.wait(60) == (7 if setup == "own handler" else -signal.SIGTERM)
    assert (tmp_path / "unwound").exists() == (setup == "own handler")
    [episode] = assert_painted(tmp_path / "run", at_least=0)
    assert episode.end == "cut" and episode.length >= int((tmp_path / "steps").read_text() or 20)
    assert not verify(episode.path).unclosed and not list(tmp_path.rglob("*.partial.*"))
    clips = open_run(tmp_path / "run").clips("train")
    assert sum(len(decode(clip.path)) for _, clip in clips) >= episode.length
    assert open_run(tmp_path / "run").status == ("failed" if setup == "own handler" else "killed")


def test_sigterm_after_a_pygame_env_has_been_filmed(tmp_path):
    script = """
        import gymnasium, recordkit, signal
        env = recordkit.record(gymnasium.make("Pendulum-v1", render_mode="rgb_array"), "run")
        env.reset(), [env.step([0.0]) for _ in range(20)]
        signal.raise_signal(signal.SIGTERM)
    """
    assert python(script, tmp_path, check=False).returncode == -signal.SIGTERM
    assert [it.length for it in open_run(tmp_path / "run").recordings("train")] == [20]


def test_a_process_that_hangs_with_the_gil_still_ends(tmp_path):
    script = """
        import ctypes, operator, recordkit
        from recordkit._base import sigterm
        sigterm.GRACE_SECONDS = -2
        recordkit.CSVLogger("run", ".").log_scalar("x", 1)
        libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        # One expression of C calls, so that no handler of Python's runs between them.
        [*map(operator.call, [libc["raise"], libc.pthread_mutex_lock], [15, mutex])]
    """
    assert python(script, tmp_path, check=False).returncode == -signal.SIGKILL
    assert open_run(tmp_path / "run").status == "killed"


def test_sigterm_stays_the_programs_own(tmp_path):
    script = """
        import ctypes, multiprocessing, signal, time, recordkit
        from recordkit._base import sigterm
        sigterm.GRACE_SECONDS = -2
        logger = recordkit.CSVLogger("run", ".")
        for _ in range(20):  # A child inherits the handler, and is ended before it can drop it.
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
            child.start(), child.terminate(), child.join()
            assert child.exitcode == -signal.SIGTERM
        seen = []
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL  # As without recordkit.
        assert signal.signal(signal.SIGTERM, lambda *_: seen.append(1)) is signal.SIG_DFL
        recordkit.CSVLogger("second", "."), signal.raise_signal(signal.SIGTERM)
        assert seen and logger.is_alive
        signal.signal(signal.SIGTERM, signal.SIG_DFL), recordkit.CSVLogger("third", ".")
        assert ctypes.pythonapi.PyOS_getsig(15)
        recordkit.CSVLogger("fourth", ".", close_on_sigterm=False)
        assert not ctypes.pythonapi.PyOS_getsig(15)
    """
    python(script, tmp_path)


def test_workers_whose_main_process_is_killed(tmp_path):
    script = """
        import os, gymnasium, recordkit
        make = lambda: recordkit.record(gymnasium.make("Pendulum-v1"), "run")
        envs = gymnasium.vector.AsyncVectorEnv([make], context="fork")
        envs.reset(), os.kill(os.getpid(), 9)
    """
    python(script, tmp_path, check=False)  # It returns when the worker has closed the pipes too.
    assert json.loads((tmp_path / "run/run.json").read_text())["status"] == "killed"


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("env.close()", "finished"),
        ("pass", "finished"),
        ("1 / 0", "failed"),
        ("try: 1 / 0\nfinally: env.close()", "failed"),
        ("sys.exit(3)", "failed"),
        ("try: sys.exit(3)\nexcept SystemExit: pass", "finished"),
        ("def steps():\n try: yield\n finally: env.close()\nfor _ in steps(): break", "finished"),
        ("sys.exit(143)", "killed"),
        ("raise KeyboardInterrupt", "killed"),
        ("os.kill(os.getpid(), 9)", "killed"),
    ],
)
def test_a_runs_status_is_true(tmp_path, ending, status):
    script = f"""
import json, os, sys, recordkit
from tests.support.gym_painted import Giving, spaces
env = recordkit.record(Giving(spaces.Discrete(9), range(9)), "run", video=False)
for _ in range(2):  # A closed env that is used again is running again.
    env.close(), env.reset(), env.step(0)
    print(json.load(open("run/run.json"))["status"], recordkit.open_run("run").status, flush=True)
{ending}
"""
    assert python(script, tmp_path, check=False).stdout.split() == ["running"] * 4
    assert open_run(tmp_path / "run").status == status
    saved = json.loads((tmp_path / "run/run.json").read_text())["status"]
    assert saved == ("running" if "os.kill" in ending else status)


def test_sigterm_ends_a_process_whose_logger_hangs(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    script = """
        from recordkit._base import sigterm
        from tests.support.hosted import Hanging
        sigterm.GRACE_SECONDS = 0.1
        logger = Hanging("run", ".")
        print(flush=True)
        logger.flush()
    """
    with started(script, tmp_path) as process:
        process.stdout.readline(), process.terminate()
        assert process.wait(60) == -signal.SIGTERM and "not finished" in process.stderr.read()
