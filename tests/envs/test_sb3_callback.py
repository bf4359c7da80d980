import copy

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)

import recordkit
from recordkit import InputError, annotate, record
from tests.support.processes import python
from tests.support.truth import recording

STEPS, WARM_UP = 24, 6


def make(name="CartPole-v1", key=None):
    env = gymnasium.make(name, max_episode_steps=7)
    if key is None:
        return env
    space = gymnasium.spaces.Dict({key: env.observation_space})
    return gymnasium.wrappers.TransformObservation(env, lambda state: {key: state}, space)


def batch(name="CartPole-v1", key=None, count=2):
    return DummyVecEnv([lambda: make(name, key)] * count)


def forked(makers):
    return SubprocVecEnv(makers, start_method="fork")


def stored(folder, key):
    """Each sub-env's values, with NaN where there is none: ``[steps, envs, ...]``."""
    by_env = {}
    for episode in sorted(recording(folder), key=lambda episode: (episode.env, episode.number)):
        rows = episode[key].tolist() if key in episode else [None] * episode.length
        by_env.setdefault(episode.env, []).extend(rows)
    rows = list(zip(*by_env.values(), strict=True))
    example = next((row for row in rows if np.array(row).dtype != object), np.zeros(len(by_env)))
    missing = np.full(np.shape(example), np.nan)
    return np.array([missing if np.array(row).dtype == object else row for row in rows])


def has(folder, key):
    return any(key in episode for episode in recording(folder))


def assert_trained_alike(model, twin):
    for name, weights in twin.policy.state_dict().items():
        assert torch.equal(model.policy.state_dict()[name], weights), name


def random_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), np.random.rand()


class Buffers(BaseCallback):
    """It keeps what an on-policy algorithm learned from."""

    def __init__(self):
        super().__init__()
        self.values, self.log_probs = [], []

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.values.extend(self.model.rollout_buffer.values.copy())
        self.log_probs.extend(self.model.rollout_buffer.log_probs.copy())


# Each makes the env with a function that records it, or that leaves it as it is.
ON_POLICY = {
    "PPO": (PPO, {}, lambda rec: rec(batch())),
    "A2C": (A2C, {}, lambda rec: rec(batch("Pendulum-v1"))),
    "gSDE": (PPO, {"use_sde": True, "sde_sample_freq": 3}, lambda rec: rec(batch("Pendulum-v1"))),
    "Dict": (PPO, {"policy": "MultiInputPolicy"}, lambda rec: rec(batch(key="state"))),
    "under wrappers": (PPO, {}, lambda rec: VecNormalize(VecFrameStack(rec(batch()), 2))),
    "over wrappers": (A2C, {}, lambda rec: rec(VecNormalize(VecMonitor(batch())))),
    "subprocesses": (PPO, {}, lambda rec: rec(forked([make] * 2))),
    "a Gymnasium env": (PPO, {}, lambda rec: rec(make())),
}


@pytest.mark.parametrize("case", ON_POLICY)
def test_on_policy_values_are_those_of_the_rollout_buffer(tmp_path, case):
    algorithm, options, make_env = ON_POLICY[case]
    options = {"policy": "MlpPolicy", "n_steps": 8, "seed": 0, **options}
    options |= {"batch_size": 8, "n_epochs": 2} if algorithm is PPO else {}
    twin, buffers = algorithm(env=make_env(lambda env: env), **options), Buffers()
    twin.learn(STEPS * twin.n_envs, buffers)
    twins_states = random_states()
    model = algorithm(env=make_env(lambda env: record(env, tmp_path, video=False)), **options)
    env = model.env
    model.learn(STEPS * model.n_envs, recordkit.sb3.Callback())
    assert model.env is env and random_states() == twins_states
    env.close(), twin.env.close()
    assert_trained_alike(model, twin)
    np.testing.assert_array_equal(stored(tmp_path, "value"), buffers.values)
    np.testing.assert_array_equal(stored(tmp_path, "log_prob"), buffers.log_probs)


class Reckoning(BaseCallback):
    """It works out each step's values from a copy of an off-policy algorithm's networks."""

    def __init__(self):
        super().__init__()
        self.values, self.log_probs, self.q_values = [], [], []

    def _on_step(self):
        policy, actions = self.model.policy, torch.as_tensor(self.locals["buffer_actions"])
        observations = policy.obs_to_tensor(self.model._last_obs)[0]
        with torch.no_grad():
            if hasattr(policy, "q_net"):
                self.q_values.append(policy.q_net(observations).numpy())
                self.values.append(self.q_values[-1][range(len(actions)), actions])
                return True
            self.values.append(np.min(policy.critic(observations, actions.float()), 0)[:, 0])
            if hasattr(policy.actor, "action_dist"):
                mean, log_std, extras = policy.actor.get_action_dist_params(observations)
                distribution = copy.copy(policy.actor.action_dist)
                distribution.proba_distribution(mean, log_std, **extras)
                self.log_probs.append(distribution.log_prob(actions.float()).numpy())
        return True


def noise():
    return {"action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.5))}


OFF_POLICY = {
    "SAC": (SAC, {}, "log_prob"),
    "SAC with gSDE": (SAC, {"use_sde": True}, "log_prob"),
    "SAC with gSDE from the start": (SAC, {"use_sde": True, "use_sde_at_warmup": True}, "log_prob"),
    "SAC with noise": (SAC, noise(), None),
    "SAC on a Dict": (SAC, {"policy": "MultiInputPolicy"}, "log_prob"),
    "TD3": (TD3, noise(), None),
    "DDPG": (DDPG, {}, None),
    "DQN": (DQN, {"exploration_final_eps": 0.5, "train_freq": 2}, "q_values"),
}


def off_policy(algorithm, env, **options):
    defaults = {"policy": "MlpPolicy", "policy_kwargs": {"net_arch": [16]}, "seed": 0}
    sizes = {"learning_starts": 2 * WARM_UP, "batch_size": 8, "buffer_size": 100}
    return algorithm(env=env, **defaults | sizes | options)


@pytest.mark.parametrize("case", OFF_POLICY)
def test_off_policy_values_are_those_of_the_action_taken(tmp_path, case):
    algorithm, options, other_key = OFF_POLICY[case]
    name = "CartPole-v1" if algorithm is DQN else "Pendulum-v1"
    key = "state" if "policy" in options else None
    truth = Reckoning()
    off_policy(algorithm, VecNormalize(batch(name, key)), **options).learn(2 * STEPS, truth)
    twin = off_policy(algorithm, VecNormalize(batch(name, key)), **options).learn(2 * STEPS)
    twins_states = random_states()
    env = VecNormalize(record(batch(name, key), tmp_path, video=False))
    model = off_policy(algorithm, env, **options).learn(2 * STEPS, recordkit.sb3.Callback())
    assert model.env is env and random_states() == twins_states
    env.close()
    assert_trained_alike(model, twin)
    first = 0 if "use_sde_at_warmup" in options else WARM_UP
    expected = {"value": truth.values, "log_prob": truth.log_probs, "q_values": truth.q_values}
    assert [key for key in expected if has(tmp_path, key)] == ["value", *filter(None, [other_key])]
    for key in filter(None, ["value", other_key]):
        values = stored(tmp_path, key)
        assert np.isnan(values[:first]).all()
        np.testing.assert_allclose(values[first:], expected[key][first:], 1e-3, 1e-3)


def test_a_network_that_draws_random_numbers_is_trained_alike(tmp_path):
    class Noisy(FlattenExtractor):
        def forward(self, observations):
            return observations + torch.randn_like(observations)

    options = {"policy_kwargs": {"features_extractor_class": Noisy}}
    twin = off_policy(DQN, batch(), **options).learn(2 * STEPS)
    model = off_policy(DQN, record(batch(), tmp_path, video=False), **options)
    model.learn(2 * STEPS, recordkit.sb3.Callback()).env.close()
    assert_trained_alike(model, twin)
    assert has(tmp_path, "q_values")


def ppo(env, policy="MlpPolicy"):
    return PPO(policy, env, n_steps=8, batch_size=8, n_epochs=1, seed=0)


def test_other_callbacks_find_the_models_env_and_may_use_it(tmp_path):
    class Meddling(Buffers):
        def _on_step(self):
            assert self.training_env is env
            self.model.policy(torch.zeros(2, 4), deterministic=True)
            return True

        def _on_rollout_end(self):
            super()._on_rollout_end()
            self.model.save(tmp_path / "model")
            assert type(copy.deepcopy(self.training_env)) is VecNormalize
            if len(self.values) == STEPS:
                evaluate_policy(self.model, self.training_env, 2, warn=False)

    env, meddling = VecNormalize(record(batch(), tmp_path, video=False)), Meddling()
    evaluation = EvalCallback(VecNormalize(VecMonitor(batch())), eval_freq=5, verbose=0)
    ppo(env).learn(2 * STEPS, [recordkit.sb3.Callback(), meddling, evaluation])
    env.close()
    values = stored(tmp_path, "value")
    np.testing.assert_array_equal(values[:STEPS], meddling.values)
    assert len(values) > STEPS and np.isnan(values[STEPS:]).all()
    assert PPO.load(tmp_path / "model").num_timesteps == 2 * STEPS


def test_only_a_learn_with_the_callback_is_annotated(tmp_path):
    class Interrupting(Buffers):
        def _on_rollout_end(self):
            raise KeyboardInterrupt

    env, callback = record(batch(), tmp_path, video=False), recordkit.sb3.Callback()
    model = ppo(env)
    with pytest.raises(KeyboardInterrupt):
        model.learn(16, [callback, Interrupting()])
    model.learn(16, reset_num_timesteps=False)
    model.learn(16, callback, reset_num_timesteps=False)
    assert model.env is env
    env.close()
    assert np.isnan(stored(tmp_path, "value")[:, 0]).tolist() == [0] * 8 + [1] * 8 + [0] * 8


def test_a_name_that_the_env_has_gets_a_prefix(tmp_path):
    env, buffers = record(batch(key="value"), tmp_path, video=False), Buffers()
    ppo(env, "MultiInputPolicy").learn(16, [recordkit.sb3.Callback(), buffers])
    env.close()
    np.testing.assert_array_equal(stored(tmp_path, "policy_value"), buffers.values)
    assert stored(tmp_path, "value").shape == (8, 2, 4)


def test_an_ordinary_callback_annotates_one_step_late(tmp_path):
    class Ordinary(Buffers):
        def _on_step(self):
            annotate(self.training_env, value=self.locals["values"].flatten())
            return True

    env, ordinary = record(batch(), tmp_path, video=False), Ordinary()
    ppo(env).learn(16, ordinary)
    env.close()
    np.testing.assert_array_equal(stored(tmp_path, "value")[1:], ordinary.values[:-1])


@pytest.mark.parametrize("is_in_workers", [False, True])
def test_an_env_with_no_recorder_in_this_process_is_refused(tmp_path, is_in_workers):
    makers = [lambda: record(make(), tmp_path, video=False)] * 2
    model = ppo(forked(makers) if is_in_workers else batch())
    with pytest.raises(InputError, match=r"no recorder .* recordkit\.sb3\.Callback .* record\(\)"):
        model.learn(16, recordkit.sb3.Callback())
    assert model.num_timesteps == 0
    model.env.close()


def test_an_unknown_algorithm_is_refused(tmp_path):
    model = off_policy(DQN, record(batch(), tmp_path, video=False)).learn(2)
    model.policy = torch.nn.Linear(1, 1)
    with pytest.raises(InputError, match="knows the on-policy algorithms"):
        model.learn(16, recordkit.sb3.Callback())
    model.env.close()


@pytest.mark.slow
def test_it_is_imported_only_when_it_is_asked_for(tmp_path):
    script = """
import sys, recordkit
assert "torch" not in sys.modules
from recordkit import *
assert "stable_baselines3" not in sys.modules
recordkit.sb3.Callback()
"""
    python(script, tmp_path)
