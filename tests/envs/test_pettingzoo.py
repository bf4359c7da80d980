from collections import Counter

import numpy as np
import pytest
from mpe2 import simple_adversary_v3, simple_spread_v4
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.test import api_test, parallel_api_test
from pettingzoo.test.example_envs import generated_agents_env_v0, generated_agents_parallel_v0
from pettingzoo.utils import BaseParallelWrapper, parallel_to_aec

from recordkit import annotate, open_run, record
from tests.support.truth import Truth, recording

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pettingzoo")


def assert_returns(folder, returns):
    """``returns`` has each finished episode's by agent."""
    run, episodes = open_run(folder), recording(folder)
    for episode, expected in zip(episodes, returns, strict=False):
        stored = {key[0]: float(value[0]) for key, value in episode.returns.items()}
        assert stored == pytest.approx(expected, rel=1e-5)
    for agent in {agent for by_agent in returns for agent in by_agent}:
        logged = run.scalars(f"train/return/{agent}")[1]
        assert list(logged) == pytest.approx(
            [by_agent[agent] for by_agent in returns if agent in by_agent], rel=1e-5
        )


@pytest.mark.parametrize(
    "make",
    [
        lambda: simple_adversary_v3.parallel_env(max_cycles=6),
        lambda: generated_agents_parallel_v0.parallel_env(max_cycles=25),
    ],
    ids=["unequal agents", "agents that come and go"],
)
def test_parallel(tmp_path, make):
    env, truth, returns, lifetimes = record(make(), tmp_path, video=False), Truth(), [], Counter()
    assert isinstance(env, ParallelEnv)
    for cycles in (25, 3):  # So that some agents take part in the first episode only.
        env.unwrapped.max_cycles, is_over = cycles, False
        before, _ = env.reset(seed=0)
        returns.append(Counter())
        while not is_over:
            env.unwrapped.num_steps = len(truth.episodes[0, len(returns) - 1])  # It never counts.
            actions = {agent: env.action_space(agent).sample() for agent in env.agents}
            after, rewards, terminated, truncated, _ = env.step(actions)
            values = {(agent, "action"): action for agent, action in actions.items()}
            values |= {(agent, "observation"): seen for agent, seen in before.items()}
            for name, by_agent in (
                ("observation", after),
                ("reward", rewards),
                ("terminated", terminated),
                ("truncated", truncated),
            ):
                values |= {("next", agent, name): value for agent, value in by_agent.items()}
            is_over = all(truncated.values())
            truth.step(0, values, truncated=is_over)
            returns[-1].update(rewards)
            lifetimes.update(list(actions))
            before = after
    env.close()
    episodes = truth.assert_stored(tmp_path)
    assert_returns(tmp_path, returns)
    if hasattr(env, "possible_agents"):
        assert episodes[0].provenance["names"]["agents"] == env.possible_agents
    else:
        assert len(set(lifetimes.values())) > 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: simple_spread_v4.env(max_cycles=4),
        lambda: generated_agents_env_v0.raw_env(max_cycles=8),
    ],
    ids=["fixed agents", "agents that come and go"],
)
def test_turn_based(tmp_path, make):
    env, truth, returns, turns = record(make(), tmp_path, video=False), Truth(), [], []
    assert isinstance(env, AECEnv)
    for _ in range(2):
        env.reset(seed=0)
        returns.append(Counter())
        for agent in env.agent_iter():
            observation, reward, terminated, truncated, _ = env.last()
            action = None if terminated or truncated else env.action_space(agent).sample()
            annotate(env, value=len(turns))
            env.step(action)
            values = {(agent, "observation"): observation, "value": len(turns)}
            values |= {} if action is None else {(agent, "action"): action}
            truth.step(0, values, not env.agents and terminated, not env.agents and not terminated)
            returns[-1].update({agent: reward})
            turns.append(agent)
    env.close()
    episodes = truth.assert_stored(tmp_path)
    assert [turn for episode in episodes for turn in episode["turn"]] == turns
    assert_returns(tmp_path, returns)


def test_a_turn_based_env_is_never_observed_for_the_recorders_sake(tmp_path, monkeypatch):
    env = record(simple_spread_v4.env(max_cycles=2), tmp_path, video=False)
    env.reset(seed=0)
    monkeypatch.setattr(type(env.unwrapped), "observe", None)
    env.step(0)
    env.close()
    assert ("agent_0", "observation") not in recording(tmp_path)[0]


def test_pettingzoos_own_checks_pass_and_it_is_filmed(tmp_path):
    options = {"max_cycles": 3, "render_mode": "rgb_array"}
    for name, check in (("env", api_test), ("parallel_env", parallel_api_test)):
        env = record(getattr(simple_spread_v4, name)(**options), tmp_path / name, size=64)
        check(env, num_cycles=4)
        env.close()
        frames = list(recording(tmp_path / name)[0].frames())
        assert len(frames) > 3 and np.ptp(frames[0]) > 100


@pytest.mark.parametrize("is_parallel", [True, False])
def test_each_agents_success_and_reward_terms_are_kept_by_default(tmp_path, is_parallel):
    class Reporting(BaseParallelWrapper):
        def step(self, actions):
            *outputs, infos = self.env.step(actions)
            usual = {"reward_ctrl": -0.5, "reward_model": "large", "speed": 1}
            return *outputs, {agent: usual | {"success": agent == "agent_1"} for agent in infos}

    env = Reporting(simple_spread_v4.parallel_env(max_cycles=2))
    env = record(env if is_parallel else parallel_to_aec(env), tmp_path, video=False)
    env.reset(seed=0)
    while env.agents and is_parallel:
        env.step(dict.fromkeys(env.agents, 0))
    for _ in () if is_parallel else env.agent_iter():
        env.step(None if env.last()[3] else 0)
    env.close()
    [episode] = recording(tmp_path)
    assert [episode["next", f"agent_{i}", "success"].any() for i in range(3)] == [0, 1, 0]
    assert episode["next", "agent_0", "reward_ctrl"].min() == -0.5
    assert {key[-1] for key in episode.schema}.isdisjoint({"speed", "reward_model"})
    assert [key[-1] for key in episode.returns] == ["reward"] * 3
