"""Records the batched simulators with Gymnasium's calls: Isaac Lab, mjlab, ManiSkill, EnvPool."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from recordkit._base.dtypes import Array
from recordkit.envs.gymnasium import GymCalls, is_simulator
from recordkit.envs.options import Setup
from recordkit.envs.proxy import Adapter
from recordkit.errors import InputError
from recordkit.replay.layers import layers

_TRAINERS = ("rsl_rl", "rl_games", "skrl")
# The wrappers that `gymnasium.make` puts around an env. They change no value.
_PASSIVE = ("OrderEnforcing", "PassiveEnvChecker")
_ENVPOOL_ADVICE = (
    "record() takes EnvPool's synchronous form only: env_type='gymnasium', no batch_size, and "
    "step() for all sub-envs. For another, give its rows to a recordkit.LoopRecorder."
)


class Simulator(GymCalls, Adapter):
    """The adapter for a batched simulator with Gymnasium's calls.

    The simulator's tensors stay on their device, and the env's thread never waits for them.
    """

    def __init__(self, env: Any, setup: Setup) -> None:
        super().__init__(env, setup)
        self._follow(setup)


class _Hook:
    """A replacement for one method of an env. A copy of the env gets the original method."""

    def __init__(self, original: Callable[..., object], handler: Callable[..., object]) -> None:
        self.__wrapped__, self._handler = original, handler

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._handler(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return partial, (self.__wrapped__,)


class Lab(Simulator):
    """The adapter for Isaac Lab and mjlab, whose users call ``env.unwrapped`` as often as ``env``.

    It hooks the methods of the unwrapped simulator, and records there. If a wrapper may change
    values, it records outside the wrappers, and a call that bypasses them cuts the episodes.
    """

    def __init__(self, env: Any, setup: Setup) -> None:
        super().__init__(env, setup)
        base, self._is_calling = env.unwrapped, False
        self._is_bare = all(
            layer is base or type(layer).__name__ in _PASSIVE for layer in layers(env)
        )
        if self._is_bare:
            self.CALLS, self._callee = (), base
        handlers = {"step": self._on_step, "reset": self._on_reset, "reset_to": self._on_reset}
        for name, handler in (handlers | {"close": self._close_before}).items():
            if hasattr(base, name):
                setattr(base, name, _Hook(getattr(base, name), handler))

    def step(self, action: object) -> Any:
        return self._recorded_call(super().step, action)

    def reset(self, *args: object, **kwargs: object) -> Any:
        return self._recorded_call(super().reset, *args, **kwargs)

    def join_after_reset(self, observation: object) -> None:
        """Record this as the latest reset. A sub-env that has stepped since is in mid-episode."""
        self._feed.reset(observation)

    def _recorded_call(
        self, call: Callable[..., object], /, *args: object, **kwargs: object
    ) -> Any:
        """Make a call that is recorded, during which the hooks pass calls straight on."""
        try:
            self._is_calling = True
            return call(*args, **kwargs)
        finally:
            self._is_calling = False

    def _records_hooked_call(self) -> bool:
        """Whether a hook must record its call. If nothing will record it, the episodes are cut."""
        if not (self._is_calling or self._is_bare) and self._recorder.is_bound:
            self._recorder.lose_call()
        return self._is_bare and not self._is_calling

    def _on_step(self, step: Callable[..., object], /, action: object) -> object:
        return self.step(action) if self._records_hooked_call() else step(action)

    def _on_reset(self, reset: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if not self._records_hooked_call():
            return reset(*args, **kwargs)
        return self._recorded_call(self._reset_by, reset, args, kwargs)


class EnvPool(Simulator):
    """The adapter for EnvPool's synchronous form, whose rows are always the same sub-envs.

    Its partial reset returns only the rows of the reset sub-envs.
    """

    CALLS = ("reset", "step", "send", "recv", "async_reset", "xla")

    def __init__(self, env: Any, setup: Setup) -> None:
        base = getattr(env, "unwrapped", env)
        is_gymnasium = hasattr(base, "single_observation_space")
        if base.is_async or base.config.get("max_num_players", 1) > 1 or not is_gymnasium:
            raise InputError(_ENVPOOL_ADVICE)
        super().__init__(env, replace(setup, autoreset=setup.autoreset or "next_step"))

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        count = self.env.num_envs
        ids = args[0] if args else kwargs.get("env_id")
        if (reset_mask := (kwargs.get("options") or {}).get("reset_mask")) is not None:
            ids = np.flatnonzero(reset_mask)
        if ids is None:
            return super().reset(*args, **kwargs)
        mask = np.isin(np.arange(count), ids)
        with self._calling():
            self._feed.before_reset(mask)
            last_observation = self._recorder.observation
            observation, info = result = self.env.reset(*args, **kwargs)
            rows = info["env_id"]
            full_observation = _scattered(observation, rows, count, last_observation)
            names = {entry[0] for entry in self.setup.info_entries}
            entries = {name: info[name] for name in names if name in info}
            self._feed.reset(full_observation, _scattered(entries, rows, count, None), mask)
        return result

    def step(self, action: object, env_id: ArrayLike | None = None) -> Any:
        if env_id is not None and not np.array_equal(env_id, self.env.all_env_ids):
            raise InputError(_ENVPOOL_ADVICE)
        return super().step(action)

    def send(self, *args: object, **kwargs: object) -> NoReturn:
        raise InputError(_ENVPOOL_ADVICE)

    recv = async_reset = xla = send


def _scattered(value: Any, rows: Array, count: int, others: Any) -> Any:
    """Return a value for all sub-envs: ``value`` in ``rows``, and ``others`` or zeros elsewhere."""
    if isinstance(value, Mapping):
        return {
            name: _scattered(inner, rows, count, None if others is None else others[name])
            for name, inner in value.items()
        }
    batch = np.zeros((count, *value.shape[1:]), value.dtype) if others is None else others.copy()
    batch[rows] = value
    return batch


def adapter_for(env: Any) -> type[Adapter] | None:
    if not is_simulator(env):
        return None
    packages = (cls.__module__.partition(".")[0] for cls in type(env).__mro__)
    # mjlab's own env has that method too, and is no wrapper.
    is_like_rsl_rl = hasattr(type(env), "get_observations")
    is_wrapper = not isinstance(env, type(env.unwrapped))
    if any(package in _TRAINERS for package in packages) or (is_like_rsl_rl and is_wrapper):
        raise InputError(
            f"{type(env).__name__} is a trainer's own wrapper, which must be the outermost. Call "
            "record() on the env that it wraps, or give the steps to a recordkit.LoopRecorder."
        )
    return Lab if hasattr(env.unwrapped, "episode_length_buf") else Simulator
