"""Following an env's resets and poses changes no class for good, and works for any MuJoCo model."""

import gc

import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium.envs.mujoco import MujocoEnv
from stable_baselines3.common.vec_env import DummyVecEnv
from torchrl.envs import GymWrapper

from recordkit import record
from tests.support.gym_painted import GymPainted, play
from tests.support.truth import recording

STACKS = {
    "single": lambda kind: kind(),
    "vector": lambda kind: gymnasium.vector.SyncVectorEnv([kind, kind]),
    "Autoreset": lambda kind: gymnasium.wrappers.Autoreset(kind()),
    "Stable-Baselines3": lambda kind: DummyVecEnv([kind, kind]),
    "TorchRL": lambda kind: GymWrapper(kind()),
}


@pytest.fixture
def family():
    """``Recorded`` inherits its reset. ``Mixed`` is never recorded, and has the mixin's."""

    class Base(GymPainted):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0], {"by": 0}

    class Recorded(Base):
        pass

    class Mixin(Base):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0], {"by": 1}

    class Mixed(Recorded, Mixin):
        pass

    return Base, Recorded, Mixin, Mixed


def attributes(classes):
    return [dict(vars(kind)) for kind in (*classes, GymPainted, gymnasium.Env)]


@pytest.mark.parametrize("stack", STACKS)
def test_a_subclass_keeps_its_mixins_reset_and_every_class_is_put_back(tmp_path, family, stack):
    _, recorded, mixin, mixed = family
    before = attributes(family)
    env = record(STACKS[stack](recorded), tmp_path, video=False)
    env.reset()
    assert mixed().reset()[1] == mixed.reset(mixed())[1] == {"by": 1}
    assert recorded().reset()[1] == {"by": 0}
    env.close()
    assert attributes(family) == before and mixed.reset is mixin.reset


@pytest.mark.parametrize("stack", STACKS)
def test_an_env_that_is_dropped_unclosed_leaves_its_class_as_it_was(tmp_path, family, stack):
    before = attributes(family)
    env = record(STACKS[stack](family[1]), tmp_path, video=False)
    env.reset()
    del env
    gc.collect()
    assert attributes(family) == before


def test_no_class_is_touched_where_the_recorder_sees_each_reset(tmp_path, family):
    before = attributes(family)
    env = record(gymnasium.wrappers.TimeLimit(family[1](), 9), tmp_path, video=False)
    env.reset(seed=7)
    env.step(0)
    assert attributes(family) == before and "reset" not in vars(env.unwrapped)
    env.close()
    assert recording(tmp_path)[0].seed == 7


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (1, 3, 0, 2)])
def test_a_whole_family_is_recorded_at_once_and_closed_in_any_order(tmp_path, family, order):
    before = attributes(family)
    envs = [
        record(STACKS["vector"](kind), tmp_path / kind.__name__, video=False) for kind in family
    ]
    for env in envs:
        env.reset()
    for index in order:
        assert envs[index].reset(seed=10 * index)[1]["by"].tolist() == [index // 2] * 2
        envs[index].step([0, 0])
        envs[index].close()
        episodes = recording(tmp_path / family[index].__name__).sort("env")
        assert [episode.seed for episode in episodes] == [10 * index, 10 * index + 1]
    assert attributes(family) == before


def test_two_recorded_envs_of_one_class_do_not_unhook_each_other(tmp_path, family):
    before = attributes(family)
    first, second = (
        record(STACKS["vector"](family[1]), tmp_path / name, video=False) for name in "ab"
    )
    first.reset(), second.reset()
    first.close()
    play(second, 1)
    assert [episode.seed for episode in recording(tmp_path / "b").sort("env")] == [0, 1]
    assert attributes(family) == before


MODEL = """
<mujoco>
  <worldbody>
    <body><joint name="elbow"/><geom size=".1" pos=".1 0 0"/></body>
    <body pos="1 0 0"><joint name="wrist" type="ball"/><geom size=".1"/></body>
  </worldbody>
  <actuator>{}<motor name="last" joint="elbow"/></actuator>
</mujoco>
"""


class Arm(MujocoEnv):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, path):
        super().__init__(str(path), 1, gymnasium.spaces.Box(-np.inf, np.inf, (5,), np.float64))

    def _get_obs(self):
        return self.data.qpos.copy()

    def reset_model(self):
        return self._get_obs()

    def step(self, action):
        self.do_simulation(action, 1)
        return self._get_obs(), 0.0, False, False, {}


@pytest.mark.parametrize(
    "actuator",
    [
        '<pid name="servo" joint="elbow" kp="2"/>',
        '<orientation name="servo" joint="wrist" kp="2"/>',
    ],
    ids=["pid", "orientation"],
)
def test_an_actuator_with_several_controls(tmp_path, actuator):
    (path := tmp_path / "arm.xml").write_text(MODEL.format(actuator))
    controls = mujoco.MjModel.from_xml_path(str(path)).nu
    assert controls > 2
    env = record(Arm(path), tmp_path / "run", video=False)
    env.reset(seed=0)
    actions = np.random.default_rng(0).uniform(-1, 1, (8, controls))
    observations = [env.step(action)[0] for action in actions]
    env.close()
    [episode] = recording(tmp_path / "run")
    np.testing.assert_array_equal(episode["action"], actions)
    np.testing.assert_array_equal(episode["next", "observation"], observations)
    assert episode.names("action") == [*(f"servo_{n}" for n in range(controls - 1)), "last"]
    episode.restore(other := Arm(path), 5)
    np.testing.assert_array_equal(other.step(actions[5])[0], observations[5])
