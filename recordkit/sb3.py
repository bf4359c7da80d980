"""The callback that stores the values and log-probabilities of a Stable-Baselines3 policy."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy

from recordkit._base.arrays import as_numpy
from recordkit._base.dtypes import Array
from recordkit.envs.annotations import Annotator
from recordkit.envs.proxy import StandIn
from recordkit.errors import InputError

__all__ = ["Callback"]

# The local variables of an algorithm's `collect_rollouts`, which a callback knows as `locals`.
Rollout = Mapping[str, Any]


class Callback(BaseCallback):
    """A callback for ``model.learn`` that stores the policy's own values with each step.

    The model's env must be recorded in this process, under any wrappers. Training is not changed.

    - PPO and A2C give ``value`` and ``log_prob``, as in their rollout buffer.
    - SAC, TD3 and DDPG give ``value``: the lowest of the critics' values of the action taken. SAC
      also gives ``log_prob``, unless ``action_noise`` changes its actions.
    - DQN gives ``q_values``, and as ``value`` that of the action taken.

    The random steps before ``learning_starts`` get no values. A name that the env also uses gets
    the prefix ``policy_``.
    """

    def __init__(self) -> None:
        # This takes no arguments, where the base class takes `verbose`.
        super().__init__()

    # Stable-Baselines3 calls `_on_step` once the env's step is over and recorded, which is too late
    # to annotate it. So each rollout is handed a stand-in for the env, which annotates and then
    # steps. During the rollout, where other callbacks do their work, the model has its own env.

    def _on_training_start(self) -> None:
        self._values_of = _reader_for(self.model)
        self._outermost_callback = self.locals["callback"]
        self._env: Any = None
        self._lend_stand_in()

    def _on_rollout_start(self) -> None:
        self._restore_env()

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        self._lend_stand_in()

    def _on_training_end(self) -> None:
        self._restore_env()

    def _lend_stand_in(self) -> None:
        self._restore_env()
        if self.model.env is not self._env:
            self._env = self.training_env
            self._annotator = Annotator(self._env, "recordkit.sb3.Callback")
            holder = SimpleNamespace(env=self._env)
            self._stand_in: Any = StandIn(holder, step=self._annotate_and_step)
        self.model.env = self._stand_in

    def _restore_env(self) -> None:
        """Take back any stand-in, even one left by a ``learn`` that raised between rollouts."""
        env: Any = self.model.env
        if type(env) is StandIn:
            self.model.env = env._recordkit.env

    def _annotate_and_step(self, actions: Array) -> object:
        rollout = sys._getframe(1).f_locals
        if rollout.get("callback") is self._outermost_callback:  # Else another caller is stepping.
            self._annotator.annotate(self._values_of(self.model, rollout))
        return self._env.step(actions)


def _reader_for(model: BaseAlgorithm) -> Callable[[Any, Rollout], dict[str, Array]]:
    if isinstance(model, OnPolicyAlgorithm):
        return _on_policy_values
    if isinstance(model.policy, DQNPolicy | SACPolicy | TD3Policy):
        return _off_policy_values
    raise InputError(
        "recordkit.sb3.Callback knows the on-policy algorithms, SAC, TD3, DDPG and DQN, but not "
        f"{type(model).__name__}. Leave the callback out: the env is recorded without it."
    )


def _on_policy_values(model: object, rollout: Rollout) -> dict[str, Array]:
    return {
        "value": as_numpy(rollout["values"]).ravel(),
        "log_prob": as_numpy(rollout["log_probs"]),
    }


def _off_policy_values(model: Any, rollout: Rollout) -> dict[str, Array]:
    """Ask the critic for the values, since these algorithms act without it."""
    is_warming_up = model.num_timesteps < rollout["learning_starts"]
    if is_warming_up and not (model.use_sde and model.use_sde_at_warmup):
        return {}
    policy, device = model.policy, model.device
    devices = [] if device.type == "cpu" else [device]
    # A network of the user's may draw random numbers, even in evaluation mode.
    with torch.no_grad(), torch.random.fork_rng(devices, device_type=device.type):
        observations = policy.obs_to_tensor(model._last_obs)[0]
        actions = torch.as_tensor(rollout["buffer_actions"], device=device)
        actions = actions.reshape(model.n_envs, -1)
        if isinstance(policy, DQNPolicy):
            values = {"q_values": policy.q_net(observations)}
            values["value"] = values["q_values"].gather(1, actions.long()).flatten()
        else:
            values = {"value": torch.cat(policy.critic(observations, actions.float()), 1).amin(1)}
        if isinstance(policy, SACPolicy) and rollout["action_noise"] is None:
            values["log_prob"] = _log_prob(policy.actor.action_dist, actions.float())
    return {name: as_numpy(value) for name, value in values.items()}


def _log_prob(distribution: Any, actions: torch.Tensor) -> Any:
    """Return the log-probability of the actions, which ``distribution`` has just drawn.

    Near the bounds a sample cannot be recovered from its squashed action, so the distribution's own
    samples are used if it has kept them.
    """
    samples = getattr(distribution, "gaussian_actions", None)
    if samples is None:
        return distribution.log_prob(actions)
    return distribution.log_prob(samples.tanh(), samples)
