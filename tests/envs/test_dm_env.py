import gc
import weakref

import dm_env
import numpy as np
from dm_control import suite
from dm_env import specs

from recordkit import open_run, record
from tests.support.truth import Truth, recording


def test_dm_control(tmp_path):
    base = suite.load("cartpole", "swingup", task_kwargs={"time_limit": 0.04, "random": 0})
    env, truth = record(base, tmp_path), Truth()
    assert isinstance(env, dm_env.Environment)
    before = None
    for action in np.linspace(-1, 1, 13)[:, None]:  # It is never reset but by its own steps.
        after = env.step(action)
        if not after.first():
            values = {
                "action": action,
                ("next", "reward"): after.reward,
                ("next", "discount"): after.discount,
            }
            values |= before.observation | {
                ("next", name): value for name, value in after.observation.items()
            }
            truth.step(0, values, truncated=after.last())
        before = after
    env.close()
    episodes = truth.assert_stored(tmp_path)
    assert [episode.length for episode in episodes] == [4, 4, 2]
    header = episodes[0].provenance
    assert header["names"] == {"action": ["slide"], "velocity": ["slider", "hinge_1"]}
    assert header["fps"] == 100
    assert header["spaces"]["action"]["action"] == {
        "type": "BoundedArray",
        "shape": [1],
        "dtype": "float64",
        "low": -1,
        "high": 1,
    }
    frames = list(episodes[0].frames())
    assert len(frames) == 5 and np.ptp(frames[0]) > 100
    assert list(open_run(tmp_path).scalars("train/length")[0]) == [4, 8]
    # Without the garbage collector, under which dm_control would hang.
    physics = weakref.ref(base.physics)
    del env, base
    assert physics() is None


def test_a_filmed_env_in_a_reference_cycle_is_collected_without_a_hang(tmp_path):
    base = suite.load("cartpole", "swingup", task_kwargs={"time_limit": 0.02})
    base.itself = base
    with record(base, tmp_path) as env:
        env.reset()
        env.step([0.0])
    assert base.physics._contexts is not None
    physics = weakref.ref(base.physics)
    del env, base
    gc.collect()
    assert physics() is None


class Countdown(dm_env.Environment):
    def reset(self):
        self.left = 2
        return dm_env.restart(np.int32(self.left))

    def step(self, action):
        self.left -= 1
        return (dm_env.transition if self.left else dm_env.termination)(1.0, np.int32(self.left))

    def observation_spec(self):
        return specs.Array((), np.int32)

    def action_spec(self):
        return specs.DiscreteArray(3)


def test_a_discount_of_zero_is_a_termination(tmp_path):
    with record(Countdown(), tmp_path, video=False) as env:
        env.reset()
        env.step(1)
        env.step(2)
    [only] = recording(tmp_path)
    assert only.end == "terminated" and only["next", "discount"].tolist() == [1, 0]
    assert only["observation"].tolist() == [2, 1] and only["action"].tolist() == [1, 2]
    assert only.provenance["spaces"]["action"]["action"]["n"] == 3
