"""On the CPU, ManiSkill runs one sub-env. Its values are batched tensors all the same."""

import gymnasium
import mani_skill.envs  # noqa: F401 - it registers the envs
import numpy as np
import pytest
from mani_skill.utils.wrappers import CPUGymWrapper, FlattenRGBDObservationWrapper
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

from recordkit import RecordkitWarning, annotate, open_run, record
from recordkit._base.values import flatten
from tests.support.truth import Truth, recording


def make(**options):
    return gymnasium.make("PickCube-v1", num_envs=1, max_episode_steps=4, **options)


def values(observation, prefix=()):
    given = observation if isinstance(observation, dict) else {"observation": observation}
    return {
        (*prefix, *name.split("/")): np.array(each[0]) for name, each in flatten(given, "/").items()
    }


FORMS = {
    "bare": lambda env, recorded: recorded(env),
    "flattened": lambda env, recorded: recorded(FlattenRGBDObservationWrapper(env, depth=False)),
    "over its vector env": lambda env, recorded: recorded(ManiSkillVectorEnv(env)),
    "under its vector env": lambda env, recorded: ManiSkillVectorEnv(recorded(env)),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_stores_what_the_env_returned(tmp_path, form):
    env = FORMS[form](
        make(obs_mode="rgb"),
        lambda env: record(env, tmp_path, info_keys=["success", "elapsed_steps"]),
    )
    truth, before = Truth(), values(env.reset(seed=0)[0])
    for step in range(10):
        action = env.action_space.sample()
        annotate(env, value=step)
        after, reward, terminated, truncated, info = env.step(action)
        last = info.get("final_info", info)
        stored = before | values(info.get("final_observation", after), ("next",))
        stored |= {"action": action, "value": step, ("next", "reward"): reward.item()}
        stored |= {("next", name): last[name].item() for name in ("success", "elapsed_steps")}
        truth.step(0, stored, terminated.item(), truncated.item())
        if truncated.item() and "vector" not in form:
            after, _ = env.reset(options={"env_idx": [0]})
        before = values(after)
    env.close()
    first = truth.assert_stored(tmp_path)[0]
    frames = list(first.frames("train"))
    assert len(frames) == 5 and np.ptp(frames[0]) > 100 and first.provenance["fps"] == 20
    assert list(open_run(tmp_path).scalars("train/last/success")[1]) == [0, 0]


def test_its_render_is_filmed(tmp_path):
    env = record(ManiSkillVectorEnv(make(render_mode="rgb_array")), tmp_path, overlay=False)
    with pytest.warns(RecordkitWarning, match="terminal frames"):
        env.reset(seed=0)
        for _ in range(5):
            env.step(env.action_space.sample())
        env.close()
    assert [frame.shape for frame in recording(tmp_path)[0].frames()] == [(512, 512, 3)] * 4


def test_as_an_ordinary_env(tmp_path):
    env = record(CPUGymWrapper(make()), tmp_path, video=False)
    first, _ = env.reset(seed=0)
    env.step(env.action_space.sample())
    env.close()
    np.testing.assert_array_equal(recording(tmp_path)[0]["observation"], [first])


@pytest.mark.parametrize("wrap", [lambda env: env, CPUGymWrapper], ids=["bare", "one env"])
def test_an_episode_goes_on_after_a_success_until_its_reset(tmp_path, wrap):
    inner = gymnasium.make("PickCube-v1", num_envs=1, max_episode_steps=10)
    env, base = record(wrap(inner), tmp_path, video=False), inner.unwrapped
    for _ in range(2):
        env.reset(seed=0)
        for step in range(10):
            is_at_goal = step in (3, 4, 7)
            base.goal_site.set_pose(base.cube.pose if is_at_goal else base.agent.tcp.pose)
            env.step(np.zeros(8, np.float32))
    env.close()
    episodes = recording(tmp_path)
    assert [(it.length, it.end) for it in episodes] == [(10, "truncated")] * 2
    assert episodes[0]["next", "success"].reshape(-1).nonzero()[0].tolist() == [3, 4, 7]
    assert open_run(tmp_path).scalars("train/length")[1].tolist() == [10, 10]
