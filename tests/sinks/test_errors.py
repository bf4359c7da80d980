"""An error or a Ctrl-C never makes a recorder store what didn't happen, or miss what did."""

import errno
import inspect
import os
import random
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import recordkit
from recordkit import CSVLogger, RecordkitWarning, TensorDictRecorder, open_run, record
from recordkit.store.files import Folder
from tests.support.episodes import observed
from tests.support.gym_painted import GymPainted, vector
from tests.support.painted import Painted, Rendered, clips, episode, total_reward, wrap

PACKAGE = str(Path(recordkit.__file__).parent)
# INTERRUPTS=9999 tries every place.
INTERRUPTS = int(os.environ.get("INTERRUPTS", 200))
EVERY_EPISODE = {"when": None, "overlay": None}


class Loop:
    """A training loop that tries a call again if it raises. ``steps`` has each one that returned."""

    def __init__(self, env, errors):
        self.env, self.errors, self.raised, self.steps = env, errors, [], []
        self.is_gym = not hasattr(env, "rollout")
        self.is_vector = self.is_gym and hasattr(env, "num_envs")
        self.state = None

    def attempt(self, call):
        while True:
            try:
                return call()
            except self.errors as error:
                self.raised.append(error)

    def run(self, steps):
        for _ in range(steps):
            if self.state is None:
                self.state = self.attempt(self.env.reset)
            self.attempt(self.step)

    def step(self):
        if self.is_gym:
            action = np.zeros(self.env.num_envs, int) if self.is_vector else 0
            seen, _, done, *_ = self.env.step(action)
            done = not self.is_vector and done
        else:
            output = self.env.step(self.env.rand_action(self.state.clone()))["next"]
            seen, done = output["observation"], output["done"]
            self.state = output.exclude("reward")
        rows = np.reshape(np.asarray(seen), (-1, 3)).astype(int).tolist()
        self.steps += [tuple(row) for row in rows if row[2]]
        self.state = None if done else self.state


def failing_once(function, error, at):
    calls = []

    def wrapped(*args, **kwargs):
        calls.append(None)
        if len(calls) == at:
            raise error
        return function(*args, **kwargs)

    return wrapped


@pytest.mark.parametrize("make", [GymPainted, Rendered])
@pytest.mark.parametrize("culprit", ["upload", "statistics", "global_step", "keep", "when"])
def test_an_error_in_one_recorder_costs_no_other_a_step(exact, make, culprit):
    options = dict(EVERY_EPISODE)
    if culprit == "upload":
        exact.log_video = failing_once(exact.log_video, LookupError(), 1)
    elif culprit == "statistics":
        exact._send_series = failing_once(exact._send_series, LookupError(), 1)
    else:
        options[culprit] = failing_once(lambda *_: 1, LookupError(), 2)
    loop = Loop(record(make(30), exact, tag="episodes", **options), LookupError)
    for _ in range(8):
        loop.run(15)
        catch_up(loop.env)  # So that the error comes in the loop, not after.
    assert len(loop.raised) == 1
    loop.env.close()
    expected = [episode(0, number, 30) for number in range(4)]
    assert observed(exact) == expected
    assert not any(episode.thinned for episode in open_run(exact.run_dir).recordings("episodes"))
    assert clips(exact, "episodes") == expected[culprit == "upload" :]


def catch_up(env):
    """Let the workers finish, and leave their errors for the env's next call."""
    [recorder] = env.dump.__self__._recorders()
    for tape in recorder.tapes:
        tape.catch_up()
        tape.wait_for_logger()


@pytest.mark.parametrize("make", [GymPainted, Rendered])
def test_a_disk_that_fails_once(exact, make, monkeypatch):
    monkeypatch.setattr("recordkit.tape.ring.SEAL_SECONDS", 600)  # Only the test flushes.
    full = OSError(errno.EIO, "Input/output error")
    loop = Loop(record(make(30), exact, tag="episodes", **EVERY_EPISODE), OSError)
    loop.run(40)
    catch_up(loop.env)
    monkeypatch.setattr(Folder, "write", failing_once(Folder.write, full, 1))
    loop.run(5)
    catch_up(loop.env)
    loop.run(45)
    loop.env.close()
    [error] = loop.raised
    assert "are lost" in error.__notes__[0]
    assert clips(exact, "episodes") == [episode(0, number, 30) for number in range(3)]
    stored = open_run(exact.run_dir).recordings("episodes")
    assert [(episode.number, episode.steps.tolist()) for episode in stored] == [
        (0, list(range(30))),
        (1, [*range(10), *range(15, 30)]),
        (2, list(range(30))),
    ]
    assert stored[1].thinned and stored[1].total_reward == total_reward(0, 30)
    assert_true(stored)
    assert open_run(exact.run_dir).scalars("episodes/length")[1].tolist() == [30] * 3


def assert_true(stored):
    """Each transition is one that the env made. Returns their outcomes."""
    outcomes = []
    for recorded in stored:
        after = recorded["next", "observation"]
        if "observation" in recorded:
            has = recorded.present("observation")
            before = np.ma.getdata(recorded["observation"])
            np.testing.assert_array_equal(before[has] + [0, 0, 1], after[has])
        outcomes += [tuple(row) for row in after.astype(int).tolist()]
    return outcomes


def test_a_slow_disk_is_told_of_once(tmp_path, monkeypatch):
    clock, write = [0.0], Folder.write

    def slow(*args):
        clock[0] += 0.1
        write(*args)

    monkeypatch.setattr(Folder, "write", slow)
    monkeypatch.setattr("recordkit.sinks.episodes.sink.time", Clock(clock))
    env = wrap(Painted(5), TensorDictRecorder(tmp_path))
    with pytest.warns(RecordkitWarning, match="a kill may lose several seconds") as caught:
        for _ in range(3):
            env.rollout(5)
            env.transform.dump()
    assert sum("a kill may lose" in str(warning.message) for warning in caught) == 1


class Clock:
    def __init__(self, now):
        self.monotonic = lambda: now[0]


class Interrupter:
    """Imitates Ctrl-C where Python acts on a signal: as a function begins, or a C call returns."""

    def __init__(self, target=None):
        self.target, self.visits, self.has_fired = target, Counter(), False

    def __call__(self, frame, event, argument):
        # A generator is also entered to be closed, which no signal can interrupt.
        is_entry = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (is_entry or event == "c_return") and frame.f_code.co_filename.startswith(PACKAGE):
            place = (frame.f_code, frame.f_lasti, event)
            self.visits[place] += 1
            if (place, self.visits[place]) == self.target:
                self.has_fired = True
                raise KeyboardInterrupt  # This also switches the profiler off.

    def __enter__(self):
        sys.setprofile(self)
        return self

    def __exit__(self, *error):
        sys.setprofile(None)


ENVS = {
    "gymnasium": lambda: GymPainted(4),
    "next_step": lambda: vector("NEXT_STEP", [4, 3]),
    "same_step": lambda: vector("SAME_STEP", [4, 3]),
    "torchrl": lambda: Rendered(4),
}


def interrupted(make, folder, target):
    with CSVLogger("run", folder, "memmap") as logger, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "A step or reset did not finish|.*terminal frames")
        # The loop tries an interrupted step again, even one that has ended its episode.
        warnings.filterwarnings("ignore", "The env was stepped after an episode had ended")
        loop = Loop(record(make(), logger, skip=2, **EVERY_EPISODE), KeyboardInterrupt)
        with Interrupter(target) as interrupter:
            loop.run(7)
            loop.attempt(loop.env.dump)
            loop.run(7)
            loop.attempt(loop.env.close)
        return loop, interrupter, open_run(logger.run_dir)


@pytest.mark.parametrize("kind", ENVS)
@pytest.mark.slow
def test_ctrl_c_anywhere(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("recordkit.tape.tape._CHUNK_ROWS", 2)
    visits = interrupted(ENVS[kind], tmp_path / "count", None)[1].visits
    # Each place the first time, which sets things up, and once more in full flow.
    targets = [(place, at) for place, count in visits.items() for at in {1, count // 2 + 1}]
    targets = random.Random(0).sample(targets, min(INTERRUPTS, len(targets)))
    fired, problems = 0, []
    for number, target in enumerate(targets):
        try:
            loop, interrupter, run = interrupted(ENVS[kind], tmp_path / str(number), target)
            fired += interrupter.has_fired
            stored = assert_true(run.recordings("train"))
            assert len(set(stored)) == len(stored)
            # In next-step mode, the step after an interrupted one may be a reset in disguise.
            assert len(set(loop.steps) - set(stored)) <= 2 * (kind == "next_step")
            for clip in clips(run.path, "train"):
                assert clip == sorted(set(clip))
            lengths = run.scalars("train/length")[1].tolist()
            assert set(lengths) <= {4, 3, 5}
        except Exception as error:
            problems.append(f"Interrupted at {target}: {error!r}"[:600])
    assert not problems, "\n".join(problems)
    assert fired > 0.9 * len(targets) > 100
