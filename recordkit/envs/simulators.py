"""Records a batched simulator that looks like one env: Isaac Lab, mjlab or ManiSkill."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from recordkit.envs.gymnasium.calls import GymCalls
from recordkit.envs.gymnasium.envs import is_simulator
from recordkit.envs.options import Setup
from recordkit.envs.proxy import Adapter
from recordkit.errors import InputError
from recordkit.replay.layers import layers

_TRAINERS = ("rsl_rl", "rl_games", "skrl")
# What `gymnasium.make` puts around an env. They change no value.
_PASSIVE = ("OrderEnforcing", "PassiveEnvChecker")


class Simulator(GymCalls, Adapter):
    """The adapter for a batched simulator with Gymnasium's calls.

    Its tensors stay on their device, and are never waited for.
    """

    def __init__(self, env: Any, setup: Setup) -> None:
        super().__init__(env, setup)
        self._follow(setup)


class _Hook:
    """Stands in for one method of an env. A copy of the env has the method itself."""

    def __init__(self, original: Callable[..., Any], take_call: Callable[..., Any]) -> None:
        self.__wrapped__, self._take_call = original, take_call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._take_call(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.__wrapped__,)


class Lab(Simulator):
    """The adapter for Isaac Lab and mjlab, whose users call ``env.unwrapped`` as often as ``env``.

    So it hooks the calls of the simulator itself, and records there. If a wrapper between may
    change values, it records outside that instead, and a call that goes round it cuts the episodes.
    """

    def __init__(self, env: Any, setup: Setup) -> None:
        super().__init__(env, setup)
        base, self._is_calling = env.unwrapped, False
        self._is_bare = all(it is base or type(it).__name__ in _PASSIVE for it in layers(env))
        if self._is_bare:
            self.CALLS, self._callee = (), base
        hooks = {"step": self._on_step, "reset": self._on_reset, "reset_to": self._on_reset}
        for name, take_call in (hooks | {"close": self._on_close}).items():
            if hasattr(base, name):
                setattr(base, name, _Hook(getattr(base, name), take_call))

    def step(self, action: Any) -> Any:
        return self._own(super().step, action)

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        return self._own(super().reset, *args, **kwargs)

    def join_after_reset(self, observation: Any) -> None:
        """Take this for the latest reset. A sub-env that has stepped since is in mid-episode."""
        self._feed.reset(observation)

    def _own(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make a recorded call, within which the hooks stand aside."""
        try:
            self._is_calling = True
            return call(*args, **kwargs)
        finally:
            self._is_calling = False

    def _records_hooked_call(self) -> bool:
        if not (self._is_calling or self._is_bare) and self._recorder.is_bound:
            self._recorder.lose_call()
        return self._is_bare and not self._is_calling

    def _on_step(self, step: Callable[..., Any], /, action: Any) -> Any:
        return self.step(action) if self._records_hooked_call() else step(action)

    def _on_reset(self, reset: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._records_hooked_call():
            return reset(*args, **kwargs)
        return self._own(self._reset_by, reset, args, kwargs)

    def _on_close(self, close: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            self._close_recorder()
        finally:
            close(*args, **kwargs)


def adapter_for(env: Any) -> type[Adapter] | None:
    if not is_simulator(env):
        return None
    is_trainers = any(it.__module__.partition(".")[0] in _TRAINERS for it in type(env).__mro__)
    is_like_rsl_rls = hasattr(type(env), "get_observations")  # mjlab's env has that too.
    if is_trainers or (is_like_rsl_rls and not isinstance(env, type(env.unwrapped))):
        raise InputError(
            f"{type(env).__name__} is a trainer's own wrapper, which must be the outermost. Call "
            "record() on the env that it wraps, or give the steps to a recordkit.LoopRecorder."
        )
    return Lab if hasattr(env.unwrapped, "episode_length_buf") else Simulator
