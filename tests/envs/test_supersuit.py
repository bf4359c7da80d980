"""SuperSuit's wrappers around a recorded env give what they give around the bare one."""

from collections import Counter

import gymnasium
import numpy as np
import pettingzoo.utils
import pytest
import supersuit
from mpe2 import simple_spread_v4
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import conversions
from stable_baselines3 import PPO

import recordkit
from recordkit import InputError, record
from tests.support.truth import recording

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pettingzoo")
CYCLES = 6
PICTURE = gymnasium.spaces.Box(0, 255, (8, 8, 3), np.uint8)
ARGUMENTS = {
    "action_lambda_v1": (lambda action, space: 1 - action, lambda space: space),
    "agent_indicator_v0": (),
    "black_death_v3": (),
    "clip_actions_v0": (),
    "clip_reward_v0": (),
    "color_reduction_v0": (),
    "delay_observations_v0": (1,),
    "dtype_v0": (np.float64,),
    "flatten_v0": (),
    "frame_skip_v0": (2,),
    "frame_stack_v1": (),
    "frame_stack_v2": (),
    "max_observation_v0": (2,),
    "nan_noop_v0": (np.zeros(2, np.float32),),
    "nan_random_v0": (),
    "nan_zeros_v0": (),
    "normalize_obs_v0": (),
    "observation_lambda_v0": (lambda seen, space: seen // 2, lambda space: space),
    "pad_action_space_v0": (),
    "pad_observations_v0": (),
    "reshape_v0": ((64, 3),),
    "resize_v1": (4, 4),
    "reward_lambda_v0": (lambda reward: 2 * reward,),
    "scale_actions_v0": (0.5,),
    "sticky_actions_v0": (0.5,),
}


class Counting(ParallelEnv):
    """Two agents see a picture of their actions, and are paid for them."""

    metadata = {"name": "counting", "is_parallelizable": True}  # noqa: RUF012
    possible_agents, render_mode = ["a", "b"], None
    _action_space = gymnasium.spaces.Box(0, 1, (2,))

    def __init__(self, seen=PICTURE):
        self._seen, self.returns, self.np_random = seen, Counter(), np.random.default_rng(0)

    def observation_space(self, agent):
        return self._seen

    def action_space(self, agent):
        return self._action_space

    def _each(self, value):
        return {agent: value(agent) for agent in self.possible_agents}

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return self._each(lambda _: self._picture(0)), self._each(lambda _: {})

    def _picture(self, level):
        return np.full(self._seen.shape, level, self._seen.dtype)

    def step(self, actions):
        self.steps += 1
        is_over = self.steps == CYCLES
        self.agents = [] if is_over else self.agents
        rewards = self._each(lambda agent: float(actions[agent].sum()) + self.steps)
        self.returns.update(rewards)
        return (
            self._each(lambda agent: self._picture(int(10 * rewards[agent]))),
            rewards,
            self._each(lambda _: is_over),
            self._each(lambda _: is_over),  # black_death_v3 ends only with both flags.
            self._each(lambda _: {}),
        )


def turn_based(env):
    """The env as one that was written turn-based, and so is not unwrapped."""
    return conversions.OrderEnforcingWrapper(
        pettingzoo.utils.BaseWrapper(conversions.parallel_to_aec_wrapper(env))
    )


FORMS = {
    "parallel": lambda env: env,
    "turn-based": turn_based,
    "made parallel": lambda env: conversions.aec_to_parallel(turn_based(env)),
    "made turn-based": conversions.parallel_to_aec,
}


def play(env):
    """All that the env gives in one episode."""
    random, results = np.random.default_rng(0), []
    results.append(env.reset(seed=0))
    while env.agents and isinstance(env, ParallelEnv):
        results.append(env.step({agent: random.random(2, np.float32) for agent in env.agents}))
    for _ in env.agent_iter() if isinstance(env, AECEnv) else ():
        results.append(last := env.last())
        env.step(None if last[2] or last[3] else random.random(2, np.float32))
    env.close()
    return results


def test_every_wrapper_is_listed():
    wrappers = {name for name in vars(supersuit) if name[-3:-1] == "_v" and "vec" not in name}
    assert wrappers == set(ARGUMENTS)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_wrapper_keeps_the_recorder(tmp_path, name, form):
    def wrapped(base, recorded):
        return getattr(supersuit, name)(recorded(FORMS[form](base)), *ARGUMENTS[name])

    seen = gymnasium.spaces.Box(0, 255, PICTURE.shape) if "normalize" in name else PICTURE
    expected, base = play(wrapped(Counting(seen), lambda env: env)), Counting(seen)
    results = play(wrapped(base, lambda env: record(env, tmp_path, video=False)))
    np.testing.assert_equal(results, expected)
    [episode] = recording(tmp_path)
    assert episode.length == (CYCLES if "parallel" in form else 2 * CYCLES + 2)
    assert episode.end == "terminated"
    returns = {key[0]: float(value[0]) for key, value in episode.returns.items()}
    assert returns == pytest.approx(base.returns)


def test_turns_that_are_made_into_parallel_steps_keep_the_recorder(tmp_path):
    env = record(conversions.parallel_to_aec_wrapper(Counting()), tmp_path, video=False)
    play(conversions.turn_based_aec_to_parallel(env))
    assert recording(tmp_path)[0].length == 2 * CYCLES + 2


def spread():
    return simple_spread_v4.parallel_env(max_cycles=CYCLES)


def test_a_vectorized_turn_based_env_records_each_copy(tmp_path):
    env = record(simple_spread_v4.env(max_cycles=CYCLES), tmp_path, video=False)
    env = supersuit.vectorize_aec_env_v0(env, 2)
    env.reset(seed=0)
    for _ in range(3 * CYCLES):
        env.last()
        env.step([0, 1])
    for sub_env in env.envs:
        sub_env.close()
    assert [episode.length for episode in recording(tmp_path)] == [3 * CYCLES] * 2


@pytest.mark.parametrize("place", ["inside", "outside"])
def test_training_on_copies_for_stable_baselines3(tmp_path, place):
    env = record(spread(), tmp_path, video=False) if place == "inside" else spread()
    env = supersuit.pettingzoo_env_to_vec_env_v1(supersuit.pad_observations_v0(env))
    env = supersuit.concat_vec_envs_v1(env, 2, base_class="stable_baselines3")
    env = record(env, tmp_path, video=False) if place == "outside" else env
    model = PPO("MlpPolicy", env, n_steps=2 * CYCLES, batch_size=6 * CYCLES, n_epochs=1)
    model.learn(1, recordkit.sb3.Callback() if place == "outside" else None)
    env.close()
    episodes = recording(tmp_path)
    assert [episode.length for episode in episodes] == [CYCLES] * (4 if place == "inside" else 12)
    assert all(
        episode.end != "cut" and ("value" in episode) == (place == "outside")
        for episode in episodes
    )


def test_its_other_vector_envs_are_refused(tmp_path):
    agents = supersuit.pettingzoo_env_to_vec_env_v1(spread())
    for env in (agents, supersuit.concat_vec_envs_v1(agents, 2)):
        with pytest.raises(InputError, match="before you vectorize it"):
            record(env, tmp_path)
