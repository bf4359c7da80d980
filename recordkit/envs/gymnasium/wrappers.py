"""The recorders as Gymnasium wrappers, for single and vector envs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import gymnasium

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

    Unlike Gymnasium's own wrappers it passes every other attribute on, so the env loses none.
    """

    _variants: dict[tuple[type, bool], type] = {}  # noqa: RUF012

    def __new__(cls, env: Any = None, *args: Any, **kwargs: Any) -> Any:
        if issubclass(cls, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
            return object.__new__(cls)
        if not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
            raise InputError(f"{cls.__name__} wraps a Gymnasium env, got {type(env).__name__}.")
        return _blank(cls, isinstance(env, gymnasium.vector.VectorEnv))

    def _start(self, env: Any, setup: Setup) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._setup = setup
        self._follow(setup)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        attribute = getattr(self.env, name)
        return getattr(self, f"_recorded_{name}", attribute)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name == "env" or hasattr(type(self), name)
        if is_own or name in vars(self) or not hasattr(self.env, name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.env, name, value)

    @property
    def spec(self) -> Any:
        """The wrapped env's, so that an env made from it doesn't record into the same folder."""
        return self.env.spec

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return GymCalls.reset(self, seed=seed, options=options)

    # A vector env's other ways to reset and step. They exist only if the env has them.

    def _recorded_reset_async(self, *args: Any, **kwargs: Any) -> None:
        self._waiting = self._reset_mask(
            dict(zip(("seed", "options"), args, strict=False)) | kwargs
        )
        self._feed.before_reset(self._waiting)
        self.env.reset_async(*args, **kwargs)

    def _recorded_reset_wait(self, *args: Any, **kwargs: Any) -> Any:
        observation, info = result = self.env.reset_wait(*args, **kwargs)
        self._feed.reset(observation, info, self._waiting)
        return result

    def _recorded_step_async(self, actions: Any) -> None:
        self._feed.before_step()
        self._waiting = own_copy(actions)
        self.env.step_async(actions)

    def _recorded_step_wait(self, *args: Any, **kwargs: Any) -> Any:
        result = self.env.step_wait(*args, **kwargs)
        self._feed.step(self._waiting, *result, None)
        return result

    def _recorded_call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """A reset or step by this way is not seen, so the episodes are cut there."""
        if name in ("reset", "step"):
            self._recorder.lose_call()
        return self.env.call(name, *args, **kwargs)

    def close(self, **kwargs: Any) -> None:
        """Deliver everything, and close the env, which is given ``kwargs``."""
        try:
            self._close_recorder()
        finally:
            self.env.close(**kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        made_anew = ("_feed", "_recorder", "_callee")
        state = {name: it for name, it in vars(self).items() if name not in made_anew}
        state["_was_paused"] = self._recorder.is_paused
        is_vector = isinstance(self, gymnasium.vector.VectorWrapper)
        return _blank, (type(self).__bases__[0], is_vector), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._follow(self._setup)
        if state.get("_was_paused"):
            self.pause()


def _blank(kind: type, is_vector: bool) -> Any:
    wrapper = gymnasium.vector.VectorWrapper if is_vector else gymnasium.Wrapper
    if (kind, is_vector) not in _Recording._variants:
        _Recording._variants[kind, is_vector] = type(kind.__name__, (kind, wrapper), {})
    return object.__new__(_Recording._variants[kind, is_vector])


class Recorded(_Recording):
    """The wrapper that ``record`` puts around a Gymnasium env."""

    def __init__(self, env: Any, setup: Setup) -> None:
        self._start(env, setup)


class RecordVideo(_Recording):
    """A Gymnasium wrapper that records a clip per episode.

    Args:
        env: a single or vector env.
        logger: a logger, or a folder for a ``CSVLogger``.
        tag: the clips' name.
        episode_trigger: a function of the episode's number that says whether to record it.
        step_trigger: a function of the step count that says whether a recording starts there. It
            lasts until the episode ends, or for ``video_length`` steps across resets.
        video_length: the most frames in a clip, or 0 for no limit.
        in_keys: the observations to film. By default the env is rendered, or if it cannot be, the
            pictures among its observations are filmed.
        info_keys: entries of ``info`` for ``overlay``, ``keep`` or ``trigger`` to use.
        autoreset: how the env resets by itself, if it doesn't say: ``"none"``, ``"same_step"`` for
            within an episode's last step, or ``"next_step"`` for in place of the step after it.
        **options: those of ``VideoRecorder``, such as ``when``, ``keep``, ``skip`` and ``size``,
            but for ``out_keys``.
    """

    def __init__(
        self,
        env: Any,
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
        path_or_logger: a folder, or a logger, which means ``<run_dir>/episodes/<tag>``.
        tag: the recording's name within a logger's run.
        episode_trigger: a function of the episode's number that says whether to record it.
        step_trigger: a function of the step count that says whether a recording starts there. It
            lasts until the episode ends, or for ``video_length`` steps across resets.
        video_length: the steps that ``step_trigger`` records each time, or 0 for no limit.
        in_keys: the keys to store, each with its counterpart under ``"next"``. By default all.
        info_keys: entries of ``info`` to store, each as a key of that name under ``"next"``.
        autoreset: how the env resets by itself, if it doesn't say: ``"none"``, ``"same_step"`` for
            within an episode's last step, or ``"next_step"`` for in place of the step after it.
        **options: those of ``TensorDictRecorder``, such as ``when``, ``keep``, ``compress`` and
            ``max_bytes``, but for ``skip_reset``.
    """

    def __init__(
        self,
        env: Any,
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
        tag: the prefix of the names.
        reward_keys: entries of ``info``, each summed into ``<tag>/reward/<key>``.
        window: log the mean, with ``_min``, ``_max`` and ``_std``, once this many episodes have
            ended. By default each episode is logged, or above 64 sub-envs a window of that many.
        envs: the indices of the sub-envs to record. By default all.
        global_step: the step to log at: a function that returns the training step, or ``"latest"``
            for the highest that the run has logged. By default the frames so far.
        info_keys: entries of ``info``, whose last value in an episode is ``<tag>/last/<key>``.
        autoreset: how the env resets by itself, if it doesn't say: ``"none"``, ``"same_step"`` for
            within an episode's last step, or ``"next_step"`` for in place of the step after it.
        start_step: the step to count on from. By default, where this tag has stopped.
    """

    def __init__(
        self,
        env: Any,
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
        given: dict[str, Any] = {"reward_keys": reward_keys, "window": window, "envs": envs}
        given |= {"info_keys": info_keys, "global_step": global_step, "start_step": start_step}
        setup = stats_setup(logger_for(logger, is_visit=global_step == "latest"), tag, given)
        self._start(env, replace(setup, autoreset=autoreset))
