"""The recorders as Gymnasium wrappers, for single and vector envs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import gymnasium
from gymnasium import Env
from gymnasium.vector import VectorEnv

from recordkit._base.arrays import own_copy
from recordkit.envs.gymnasium.calls import GymCalls
from recordkit.envs.options import (
    EpisodesOptions,
    KeysOption,
    Setup,
    VideoOptions,
    episodes_setup,
    stats_setup,
    video_setup,
)
from recordkit.errors import InputError
from recordkit.loggers.csv import logger_for
from recordkit.loggers.foreign import LoggerOrFolder
from recordkit.tape.selection import GlobalStep
from recordkit.tape.source import Autoreset


class _Recording(GymCalls):
    """The base of the wrappers. ``__new__`` mixes in ``Wrapper`` or ``VectorWrapper``.

    Unlike Gymnasium's own wrappers, it forwards every other attribute, so the env loses none.
    """

    # The classes with a wrapper mixed in, by the public class and whether the env is a vector env.
    _variants: dict[tuple[type, bool], type] = {}  # noqa: RUF012

    def __new__(cls, env: object = None, *args: object, **kwargs: object) -> Any:
        if issubclass(cls, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
            return object.__new__(cls)
        if not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
            raise InputError(f"{cls.__name__} wraps a Gymnasium env, got {type(env).__name__}.")
        return _blank(cls, isinstance(env, gymnasium.vector.VectorEnv))

    def _start(self, env: Env | VectorEnv, setup: Setup) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._setup = setup
        self._follow(setup)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        attribute = getattr(self.env, name)
        return getattr(self, f"_recorded_{name}", attribute)

    def __setattr__(self, name: str, value: object) -> None:
        is_own = name.startswith("_") or name == "env" or hasattr(type(self), name)
        if is_own or name in vars(self) or not hasattr(self.env, name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.env, name, value)

    @property
    def spec(self) -> Any:
        """The wrapped env's spec, so that an env made from it doesn't record to the same folder."""
        return self.env.spec

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return GymCalls.reset(self, seed=seed, options=options)

    # A vector env's other ways to reset and step. `__getattr__` offers those that the env has.

    def _recorded_reset_async(self, *args: object, **kwargs: object) -> None:
        arguments = dict(zip(("seed", "options"), args, strict=False)) | kwargs
        self._pending_mask = self._reset_mask(arguments)
        self._feed.before_reset(self._pending_mask)
        self.env.reset_async(*args, **kwargs)

    def _recorded_reset_wait(self, *args: object, **kwargs: object) -> Any:
        observation, info = result = self.env.reset_wait(*args, **kwargs)
        self._feed.reset(observation, info, self._pending_mask)
        return result

    def _recorded_step_async(self, actions: object) -> None:
        self._feed.before_step()
        self._pending_actions = own_copy(actions)
        self.env.step_async(actions)

    def _recorded_step_wait(self, *args: object, **kwargs: object) -> Any:
        result = self.env.step_wait(*args, **kwargs)
        self._feed.step(self._pending_actions, *result, None)
        return result

    def _recorded_call(self, name: str, *args: object, **kwargs: object) -> Any:
        """A reset or step through ``call`` is not seen, so the episodes are cut there."""
        if name in ("reset", "step"):
            self._recorder.lose_call()
        return self.env.call(name, *args, **kwargs)

    def close(self, **kwargs: object) -> None:
        """Finish writing everything that was recorded, and close the env with ``kwargs``."""
        try:
            self._close_recorder()
        finally:
            self.env.close(**kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        rebuilt = ("_feed", "_recorder", "_callee")
        state = {name: value for name, value in vars(self).items() if name not in rebuilt}
        state["_was_paused"] = self._recorder.is_paused
        is_vector = isinstance(self, gymnasium.vector.VectorWrapper)
        return _blank, (type(self).__bases__[0], is_vector), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._follow(self._setup)
        if state.get("_was_paused"):
            self.pause()


def _blank(public_class: type, is_vector: bool) -> Any:
    """Return an uninitialised instance of the class, with Gymnasium's wrapper mixed in."""
    wrapper = gymnasium.vector.VectorWrapper if is_vector else gymnasium.Wrapper
    if (public_class, is_vector) not in _Recording._variants:
        _Recording._variants[public_class, is_vector] = type(
            public_class.__name__, (public_class, wrapper), {}
        )
    return object.__new__(_Recording._variants[public_class, is_vector])


class Recorded(_Recording):
    """The wrapper that ``record`` puts around a Gymnasium env."""

    def __init__(self, env: Env | VectorEnv, setup: Setup) -> None:
        self._start(env, setup)


class RecordVideo(_Recording):
    """A Gymnasium wrapper that records a video clip of each episode.

    Args:
        env: a single or vector env.
        logger: a logger, or a folder for a ``CSVLogger``.
        tag: the name under which the clips are logged.
        episode_trigger: a function of the episode's number that says whether to record it.
        step_trigger: a function of the step count that says whether a clip starts at that step. The
            clip lasts until the episode ends, or for ``video_length`` steps across resets.
        video_length: the most frames in a clip, or 0 for no limit.
        in_keys: the observations to film. By default the env is rendered, or if it cannot be, the
            pictures among its observations are filmed.
        info_keys: the entries of ``info`` that ``overlay``, ``keep`` or ``trigger`` may use.
        autoreset: how the env resets, if it doesn't say: ``"none"`` if it waits for a reset,
            ``"same_step"`` within an episode's last step, or ``"next_step"`` in the step after it.
        **options: the options of ``VideoRecorder`` except ``out_keys``, such as ``when``, ``keep``,
            ``skip`` and ``size``.
    """

    def __init__(
        self,
        env: Env | VectorEnv,
        logger: LoggerOrFolder,
        tag: str = "video",
        *,
        autoreset: Autoreset | None = None,
        **options: Unpack[VideoOptions],
    ) -> None:
        is_visit = options.get("global_step") == "latest"
        setup = video_setup(logger_for(logger, is_visit=is_visit), tag, options)
        self._start(env, replace(setup, autoreset=autoreset))


class RecordEpisodes(_Recording):
    """A Gymnasium wrapper that records every transition, under TorchRL's keys.

    Args:
        env: a single or vector env.
        path_or_logger: the recording's folder, or a logger for ``<run_dir>/episodes/<tag>``.
        tag: the recording's name within a logger's run.
        episode_trigger: a function of the episode's number that says whether to record it.
        step_trigger: a function of the step count that says whether recording starts at that step.
            It lasts until the episode ends, or for ``video_length`` steps across resets.
        video_length: how many steps ``step_trigger`` records each time, or 0 for no limit.
        in_keys: the keys to store, each with its counterpart under ``"next"``. By default all.
        info_keys: the entries of ``info`` to store, each as a key of that name under ``"next"``.
        autoreset: how the env resets, if it doesn't say: ``"none"`` if it waits for a reset,
            ``"same_step"`` within an episode's last step, or ``"next_step"`` in the step after it.
        **options: the options of ``TensorDictRecorder`` except ``skip_reset``, such as ``when``,
            ``keep``, ``compress`` and ``max_bytes``.
    """

    def __init__(
        self,
        env: Env | VectorEnv,
        path_or_logger: LoggerOrFolder,
        *,
        tag: str = "episodes",
        autoreset: Autoreset | None = None,
        **options: Unpack[EpisodesOptions],
    ) -> None:
        self._start(env, replace(episodes_setup(path_or_logger, tag, options), autoreset=autoreset))


class RecordStats(_Recording):
    """A Gymnasium wrapper that logs ``<tag>/return`` and ``<tag>/length`` for each episode.

    Args:
        env: a single or vector env.
        logger: a logger, or a folder for a ``CSVLogger``.
        tag: the prefix of the logged names.
        reward_keys: the entries of ``info`` to sum over each episode, as ``<tag>/reward/<key>``.
        window: log the mean of this many episodes, with ``_min``, ``_max`` and ``_std``. By default
            each episode is logged, but with over 64 sub-envs the window is their number.
        envs: the indices of the sub-envs to record. By default all.
        global_step: the step to log at: a function that returns the training step, or ``"latest"``
            for the highest step that the run has logged. By default the frames so far.
        info_keys: the entries of ``info`` whose last value to log, as ``<tag>/last/<key>``.
        autoreset: how the env resets, if it doesn't say: ``"none"`` if it waits for a reset,
            ``"same_step"`` within an episode's last step, or ``"next_step"`` in the step after it.
        start_step: the frame count to start from. By default, where this tag last stopped.
    """

    def __init__(
        self,
        env: Env | VectorEnv,
        logger: LoggerOrFolder,
        tag: str = "episode",
        *,
        reward_keys: KeysOption = (),
        window: int | None = None,
        envs: Sequence[int] | None = None,
        global_step: GlobalStep = None,
        info_keys: KeysOption = (),
        autoreset: Autoreset | None = None,
        start_step: int | None = None,
    ) -> None:
        options: dict[str, object] = {"reward_keys": reward_keys, "window": window, "envs": envs}
        options |= {"info_keys": info_keys, "global_step": global_step, "start_step": start_step}
        setup = stats_setup(logger_for(logger, is_visit=global_step == "latest"), tag, options)
        self._start(env, replace(setup, autoreset=autoreset))
