"""Loggers that hang, and jobs that are told to end."""

import os
import signal
import threading

import pytest

from recordkit import CSVLogger, MultiLogger, ProcessLogger, ServiceError, open_run
from recordkit.reading.verify import verify
from tests.support.hosted import Hanging
from tests.support.painted import decode
from tests.support.processes import eventually, started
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
import signal, sys, recordkit
from tests.support.gym_painted import GymPainted

if sys.argv[1] == "own handler":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
if sys.argv[1] == "service":
    logger = recordkit.CSVLogger("run", ".", service_backend="process", close_on_sigterm=True)
    print(logger._process.pid, flush=True)
    env = recordkit.record(GymPainted(10**6), logger, overlay=False)
else:
    env = recordkit.record(GymPainted(10**6), "run", overlay=False, close_on_sigterm=True)
env.reset()
try:
    for step in range(1, 10**6):
        env.step(0)
        if step == 20:
            print("running", flush=True)
        open("steps", "w").write(str(step))
finally:
    open("unwound", "w")
"""


@pytest.mark.parametrize("setup", ["plain", "service", "own handler"])
def test_sigterm_finishes_the_files_and_then_ends_the_process(tmp_path, setup):
    with started(JOB, tmp_path, setup) as process:
        others = [int(process.stdout.readline())] if setup == "service" else []
        assert process.stdout.readline() == "running\n"
        for pid in [*others, process.pid]:  # As a scheduler does.
            os.kill(pid, signal.SIGTERM)
        assert process.wait(60) == (7 if setup == "own handler" else -signal.SIGTERM)
    assert (tmp_path / "unwound").exists() == (setup == "own handler")
    [episode] = assert_painted(tmp_path / "run", at_least=0)
    assert episode.end == "cut" and episode.length >= int((tmp_path / "steps").read_text() or 20)
    assert not verify(episode.path).unclosed and not list(tmp_path.rglob("*.partial.*"))
    clips = open_run(tmp_path / "run").clips("train")
    assert sum(len(decode(clip.path)) for _, clip in clips) >= episode.length


def test_sigterm_ends_a_process_whose_logger_hangs(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    script = """
        from recordkit._base import sigterm
        from tests.support.hosted import Hanging
        sigterm.GRACE_SECONDS = 0.1
        logger = Hanging("run", ".", close_on_sigterm=True)
        print(flush=True)
        logger.flush()
    """
    with started(script, tmp_path) as process:
        process.stdout.readline(), process.terminate()
        assert process.wait(60) == -signal.SIGTERM and "not finished" in process.stderr.read()
