"""A call's row is committed with no further call, however long any part of that call takes."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

from recordkit import open_run, record
from recordkit.tape.ring import SEAL_SECONDS, Ring


class Lazy:
    """A value that calls ``on_read`` as it is read, as a JAX array waits for its device."""

    def __init__(self, on_read):
        self.on_read = on_read

    def __array__(self, dtype=None, copy=None):
        self.on_read()
        return np.zeros(3, np.float32)


class Slow(gymnasium.Env):
    """An env on a clock that only ``idle`` moves. It idles once, at the place ``slow_in``."""

    observation_space = gymnasium.spaces.Box(0, 1, (3,))
    action_space = gymnasium.spaces.Discrete(2)
    now, slow_in, worker = 0.0, None, None

    def idle(self):
        """Let many periods of the timer pass, and the worker do what is due in each."""
        for _ in range(5):
            self.now += 2 * SEAL_SECONDS
            self.worker.wait(60)  # This wakes it, and it runs its timers before the next job.
            self.worker.wait(60)

    def reach(self, place):
        if place == self.slow_in:
            self.slow_in = None
            self.idle()

    def reset(self, *, seed=None, options=None):
        self.reach("env")
        return Lazy(lambda: self.reach("copy")), {}

    def step(self, action):
        self.reach("env")
        return Lazy(lambda: self.reach("copy")), 1.0, False, False, {}


@pytest.fixture
def env(tmp_path, monkeypatch):
    """A recorded env whose step and reset are both made. It is two steps into its fourth episode."""
    base = Slow()
    monkeypatch.setattr("recordkit._base.worker.time", SimpleNamespace(monotonic=lambda: base.now))
    recorded = record(base, tmp_path, video=False, replay=False)
    base.worker = recorded._recorder.context.worker
    for _ in range(4):
        recorded.reset(), recorded.step(0), recorded.step(0)
    yield recorded
    recorded.close()


def last_episode(folder):
    return open_run(folder).recordings("train")[-1]


@pytest.mark.parametrize("place", ["env", "copy"])
def test_a_slow_step(tmp_path, env, place):
    env.unwrapped.slow_in = place
    env.step(0)
    env.unwrapped.idle()
    assert env.unwrapped.slow_in is None and last_episode(tmp_path).length == 3


@pytest.mark.parametrize("place", ["env", "copy"])
def test_a_slow_reset(tmp_path, env, place):
    env.unwrapped.slow_in = place
    env.reset()
    env.unwrapped.idle()
    assert env.unwrapped.slow_in is None and last_episode(tmp_path).end == "cut"


def test_a_step_that_waits_after_it_has_opened_its_chunk(tmp_path, env, monkeypatch):
    """It does that where the ring of another tape is full."""
    base, open_chunk = env.unwrapped, Ring.open_chunk
    monkeypatch.setattr(Ring, "open_chunk", lambda ring: (open_chunk(ring), base.reach("ring"))[0])
    base.idle()
    base.slow_in = "ring"
    env.step(0)
    base.idle()
    assert base.slow_in is None and last_episode(tmp_path).length == 3


@pytest.mark.parametrize("is_finished", [True, False])
def test_no_timer_keeps_the_worker_of_an_idle_recorder(env, is_finished):
    if not is_finished:  # As when an env raises where its adapter cannot see that.
        env._recorder.before_step(None)
    env.unwrapped.idle()
    assert not env.unwrapped.worker._deadlines
