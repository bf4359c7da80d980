import envpool
import numpy as np
import pytest

from recordkit import InputError, record
from tests.support.truth import Truth, recording

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")


def flat(observation, lane, prefix=()):
    given = observation if isinstance(observation, dict) else {"observation": observation}
    return {(*prefix, name): value[lane] for name, value in given.items()}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CartPole-v1", {"render_mode": "rgb_array", "max_episode_steps": 20}),
        ("Pong-v5", {"max_episode_steps": 9}),
        ("CheetahRun-v1", {"max_episode_steps": 9}),
    ],
)
def test_it_stores_what_the_pool_returned(tmp_path, name, options):
    pool = envpool.make(name, env_type="gymnasium", num_envs=3, seed=0, **options)
    is_filmed = name != "CheetahRun-v1"
    env, truth = record(pool, tmp_path, video=is_filmed, info_keys=["elapsed_step"]), Truth()
    assert len(env) == 3 and isinstance(env, type(pool))
    env.action_space.seed(0)
    before, was_done = env.reset()[0], np.zeros(3, bool)
    for _ in range(60):
        actions = np.stack([env.action_space.sample() for _ in range(3)])
        after, rewards, terminated, truncated, info = env.step(actions)
        for i in np.flatnonzero(~was_done):
            values = flat(before, i) | flat(after, i, ("next",)) | {"action": actions[i]}
            values |= {
                ("next", "reward"): rewards[i],
                ("next", "elapsed_step"): info["elapsed_step"][i],
            }
            truth.step(i, values, terminated[i], truncated[i])
        before, was_done = after, terminated | truncated
    env.close()
    first = truth.assert_stored(tmp_path).filter(env=0)[0]
    if is_filmed:
        frames = list(first.frames("train_env0"))
        assert len(frames) == first.length + 1 and np.ptp(frames[-1]) > 50


@pytest.mark.parametrize("by_mask", [False, True])
def test_a_reset_of_some_sub_envs(tmp_path, by_mask):
    env = record(
        envpool.make("CartPole-v1", env_type="gymnasium", num_envs=3), tmp_path, video=False
    )
    env.reset()
    before = env.step(np.zeros(3, int))[0]
    if by_mask:
        fresh, _ = env.reset(options={"reset_mask": np.array([False, False, True])})
    else:
        fresh, _ = env.reset(np.array([2]))
    env.step(np.zeros(3, int))
    env.close()
    found = recording(tmp_path)
    assert [(each.env, each.length) for each in found] == [(0, 2), (1, 2), (2, 1), (2, 1)]
    np.testing.assert_array_equal(found[3]["observation"], fresh)
    np.testing.assert_array_equal(found[1]["observation"][1], before[1])


@pytest.mark.parametrize(
    "options", [{"env_type": "gymnasium", "batch_size": 2}, {"env_type": "dm"}]
)
def test_other_forms_are_pointed_to_the_loop_recorder(tmp_path, options):
    with pytest.raises(InputError, match="LoopRecorder"):
        record(envpool.make("CartPole-v1", num_envs=4, **options), tmp_path)


def test_no_step_goes_around_the_recorder(tmp_path):
    env = record(
        envpool.make("CartPole-v1", env_type="gymnasium", num_envs=2), tmp_path, video=False
    )
    env.reset()
    for call in (
        lambda: env.send(np.zeros(2, int)),
        lambda: env.step(np.zeros(1, int), np.array([1])),
    ):
        with pytest.raises(InputError, match="synchronous"):
            call()
