"""Makes one kind of function of each library's policies, and gives each episode its own chance."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from recordkit._base.values import is_instance
from recordkit.errors import InputError


@dataclass(frozen=True)
class Policy:
    """A function of the observation, or a TorchRL module. It pickles, to go to a worker."""

    function: Any
    is_deterministic: bool

    @property
    def takes_tensordicts(self) -> bool:
        return is_instance(self.function, "tensordict.nn", "TensorDictModuleBase")

    @contextmanager
    def acting(self, is_on_torchrl: bool) -> Iterator[Callable[[Any], Any]]:
        """The function that gives one episode's actions."""
        with ExitStack() as stack:
            is_module = is_instance(self.function, "torch.nn", "Module")
            if is_module or is_on_torchrl:
                stack.enter_context(sys.modules["torch"].no_grad())
            if is_module:
                for module in self.function.modules():
                    stack.callback(setattr, module, "training", module.training)
                self.function.eval()
            if self.takes_tensordicts:
                from torchrl.envs import ExplorationType, set_exploration_type

                kind = "DETERMINISTIC" if self.is_deterministic else "RANDOM"
                stack.enter_context(set_exploration_type(ExplorationType[kind]))
            yield self._actor()

    def _actor(self) -> Callable[[Any], Any]:
        return self.function  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Sb3Policy(Policy):
    """The network of a Stable-Baselines3 model, with its ``VecNormalize`` if it has one."""

    normaliser: Any

    def _actor(self) -> Callable[[Any], Any]:
        memory = None

        def act(observation: Any) -> Any:
            nonlocal memory
            if self.normaliser is not None:
                observation = self.normaliser.normalize_obs(observation)
            is_first = np.array([memory is None])
            action, memory = self.function.predict(
                observation, memory, is_first, self.is_deterministic
            )
            return action[()]

        return act


def _had_normaliser(model: Any) -> bool:
    """Under one, a saved model has its last observation twice: as it saw it, and as it was.

    An off-policy model without one has that of the step before, which is another array too.
    """
    return model._last_original_obs is not None and not hasattr(model, "replay_buffer")


def as_policy(given: Any, is_deterministic: bool) -> Policy:
    is_pair = isinstance(given, tuple) and len(given) == 2
    model, normaliser = given if is_pair else (given, None)
    if not is_instance(model, "stable_baselines3.common.base_class", "BaseAlgorithm"):
        if not callable(given):
            raise InputError(
                "policy must be a function of the observation, a TorchRL module or a "
                f"Stable-Baselines3 model, got {given!r:.100}."
            )
        return Policy(given, is_deterministic)
    normaliser = normaliser if is_pair else model.get_vec_normalize_env()
    if normaliser is None and not is_pair and _had_normaliser(model):
        raise InputError(
            "This model was trained under a VecNormalize, which it no longer has. Pass "
            "(model, VecNormalize.load(path, venv)) as the policy, or (model, None) if that left "
            "the observations alone."
        )
    if normaliser is not None and not hasattr(normaliser, "normalize_obs"):
        raise InputError(f"A model comes with its VecNormalize, got {normaliser!r:.100}.")
    return _Sb3Policy(model.policy, is_deterministic, normaliser)


@contextmanager
def own_chance(seed: int) -> Iterator[None]:
    """Seed Python, numpy and torch, and afterwards put them back as they were.

    Torch computes on one thread, so that its rounding is the same in every process.
    """
    # Not the env's own stream, which the same seed begins.
    seed = int(np.random.SeedSequence([seed, 1]).generate_state(1)[0])
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        if (torch := sys.modules.get("torch")) is not None:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
            for generator in (torch.default_generator, *torch.cuda.default_generators):
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)
        yield
