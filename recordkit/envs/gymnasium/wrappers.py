"""The recorders as Gymnasium wrappers, for single and vector envs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium

from recordkit.envs.autoreset import Mode, checked_mode
from recordkit.envs.controls import Controls
from recordkit.envs.gymnasium.feed import GymFeed
from recordkit.envs.parts import Trigger, with_triggers
from recordkit.errors import InputError
from recordkit.loggers.csv import logger_for
from recordkit.loggers.foreign import LoggerOrFolder
from recordkit.sinks.episodes.recorder import episode_recorder
from recordkit.sinks.shared_copy import SharedCopy
from recordkit.sinks.stats import StatsRecorder, stats_recorder
from recordkit.sinks.video.recorder import ClipRecorder, clip_recorder, dump_result
from recordkit.tape.recorder import Recorder
from recordkit.tape.selection import Selection


class _Recording(Controls):
    """The base of the three wrappers. ``__new__`` mixes in ``Wrapper`` or ``VectorWrapper``."""

    env: Any
    _variants: dict[tuple[type, type], type] = {}  # noqa: RUF012

    def __new__(cls, env: Any = None, *args: Any, **kwargs: Any) -> Any:
        if issubclass(cls, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
            return object.__new__(cls)
        if not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
            raise InputError(f"{cls.__name__} wraps a Gymnasium env, got {type(env).__name__}.")
        return _blank(cls, isinstance(env, gymnasium.vector.VectorEnv))

    def _start(self, env: Any, factory: Callable[[], Recorder[Any]], **options: Any) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        checked_mode(options["autoreset"])
        self._factory, self._options = factory, options
        self._connect()

    def _connect(self) -> None:
        recorder = self._recorder = self._factory()
        options, inner = dict(self._options), self.env
        info_keys = [*recorder.selection.info_keys, *options.pop("more_info", ())]
        self._feed = GymFeed(inner, recorder, info_keys, **options)
        is_stats = type(inner).__bases__[0] is RecordStats and recorder.is_bound
        is_alike = is_stats and inner._options["autoreset"] == options["autoreset"]
        if is_alike and SharedCopy.suits(recorder, inner._recorder):
            self._feed.bypassed = weakref.ref(inner)
            SharedCopy(recorder, inner._recorder, partial(self._feed.hand_back, inner._feed))

    def _recorders(self) -> Sequence[Recorder[Any]]:
        return [self._recorder]

    @property
    def spec(self) -> Any:
        """The wrapped env's, so that an env made from it doesn't record into the same folder."""
        return self.env.spec

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        try:
            if self._recorder.shared_copy is not None and self.env is not self._feed.bypassed():
                self._recorder.shared_copy.end()
            return self._feed.reset_env(self.env, seed=seed, options=options)
        except BaseException:
            self._recorder.give_up_lead()
            raise

    def step(self, action: Any) -> Any:
        try:
            if self._recorder.shared_copy is not None and self.env is not self._feed.bypassed():
                # The guest's wrapper is called directly, or the chain of wrappers has changed.
                self._recorder.shared_copy.end()
            return self._feed.step_env(self.env, action)
        except BaseException:
            self._recorder.give_up_lead()
            raise

    def close(self, **kwargs: Any) -> None:
        """Deliver everything, and close the env, which is given ``kwargs``."""
        try:
            self._recorder.close()
        finally:
            self.env.close(**kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        live = ("_feed", "_recorder")
        state = {name: value for name, value in self.__dict__.items() if name not in live}
        state["_was_paused"] = self._recorder.paused and not self._recorder.is_stopped
        is_vector = isinstance(self, gymnasium.vector.VectorWrapper)
        return _blank, (type(self).__bases__[0], is_vector), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._connect()
        if state.get("_was_paused"):
            self.pause()


def _blank(kind: type, is_vector: bool) -> Any:
    wrapper = gymnasium.vector.VectorWrapper if is_vector else gymnasium.Wrapper
    if (kind, wrapper) not in _Recording._variants:
        _Recording._variants[kind, wrapper] = type(kind.__name__, (kind, wrapper), {})
    return object.__new__(_Recording._variants[kind, wrapper])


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
        episode_trigger: Trigger = None,
        step_trigger: Trigger = None,
        video_length: int = 0,
        in_keys: Sequence[Any] | None = None,
        info_keys: Sequence[str] = (),
        autoreset: Mode | None = None,
        **options: Any,
    ) -> None:
        options = with_triggers(options, episode_trigger, step_trigger, video_length)
        factory = clip_recorder(
            logger_for(logger, options.get("global_step")),
            tag,
            in_keys,
            info_keys=info_keys,
            **options,
        )
        self._start(env, factory, prefers_render=in_keys is None, autoreset=autoreset)

    def close(self, **kwargs: Any) -> None:
        """Deliver the clip in progress, and close the env, which is given ``kwargs``."""
        try:
            self._clips().render_last_frame()
        finally:
            super().close(**kwargs)

    def _can_film(self) -> bool:
        return self._clips().asked_options.can_film(self._feed.source)

    def _clips(self) -> ClipRecorder:
        assert isinstance(self._recorder, ClipRecorder)
        return self._recorder

    def dump(self, suffix: str | None = None, step: int | None = None) -> Path | list[Path] | None:
        """Deliver the clip so far, and return once the logger has it.

        Args:
            suffix: added, after ``_``, to the name of the clip that this call ends.
            step: the step at which that clip is logged.

        Returns:
            The file of the latest clip since the last ``dump()``; a list if several are recorded
            at once; ``None`` if there is none, or the logger doesn't say.
        """
        return dump_result(self._clips().dump(suffix, step), [self._clips()])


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
        episode_trigger: Trigger = None,
        step_trigger: Trigger = None,
        video_length: int = 0,
        in_keys: Sequence[Any] | None = None,
        info_keys: Sequence[str] = (),
        autoreset: Mode | None = None,
        **options: Any,
    ) -> None:
        options = with_triggers(options, episode_trigger, step_trigger, video_length)
        options |= {"tag": tag, "in_keys": in_keys, "info_keys": info_keys}
        self._start(env, episode_recorder(path_or_logger, **options), autoreset=autoreset)

    def dump(self, suffix: str | None = None, step: int | None = None) -> None:
        """Return once every step so far is committed. ``suffix`` and ``step`` have no effect."""
        self._recorder.commit()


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
        reward_keys: Sequence[str] = (),
        window: int | None = None,
        envs: Sequence[int] | None = None,
        global_step: Any = None,
        info_keys: Sequence[str] = (),
        autoreset: Mode | None = None,
        start_step: int | None = None,
    ) -> None:
        selection = Selection(
            envs, global_step=global_step, info_keys=info_keys, start_step=start_step
        )
        factory = stats_recorder(
            logger_for(logger, global_step), tag, selection, reward_keys, window
        )
        more = [reward_keys] if isinstance(reward_keys, str) else reward_keys or ()
        self._start(env, factory, more_info=more, autoreset=autoreset)

    def dump(self, suffix: str | None = None, step: int | None = None) -> None:
        """Return once every finished episode is logged. ``suffix`` and ``step`` have no effect."""
        recorder = self._recorder
        assert isinstance(recorder, StatsRecorder)
        recorder.dump()
