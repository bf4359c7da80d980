"""The recorders as Gymnasium wrappers, for single and vector envs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium

from recordkit.adapters.autoreset import Mode, checked_mode
from recordkit.adapters.controls import Controls
from recordkit.adapters.gymnasium.feed import GymFeed
from recordkit.adapters.parts import Trigger, with_triggers
from recordkit.errors import InputError
from recordkit.loggers.csv import logger_for
from recordkit.loggers.foreign import LoggerOrFolder
from recordkit.pipeline.selection import Selection
from recordkit.recorders.base import Recorder
from recordkit.recorders.episodes.recorder import episode_recorder
from recordkit.recorders.ride import Ride
from recordkit.recorders.stats import StatsRecorder, stats_recorder
from recordkit.recorders.video.recorder import ClipRecorder, clip_recorder, where


class _Recording(Controls):
    """Works as either kind of wrapper. ``__new__`` mixes in the one that suits the env."""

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
        if is_alike and Ride.suits(recorder, inner._recorder):
            self._feed.carried = weakref.ref(inner)
            Ride(recorder, inner._recorder, partial(self._feed.hand_back, inner._feed))

    def _recorders(self) -> Sequence[Recorder[Any]]:
        return [self._recorder]

    @property
    def spec(self) -> Any:
        """The wrapped env's, so that an env made from it doesn't record into the same folder."""
        return self.env.spec

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        try:
            if self._recorder.ride is not None and self.env is not self._feed.carried():
                self._recorder.ride.end()
            return self._feed.reset_env(self.env, seed=seed, options=options)
        except BaseException:
            self._recorder.give_up_lead()
            raise

    def step(self, action: Any) -> Any:
        try:
            if self._recorder.ride is not None and self.env is not self._feed.carried():
                self._recorder.ride.end()  # The rider is called directly, or the chain has changed.
            return self._feed.step_env(self.env, action)
        except BaseException:
            self._recorder.give_up_lead()
            raise

    def close(self, **kwargs: Any) -> None:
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
    """Records a clip per episode. It takes ``VideoRecorder``'s options, and Gymnasium's triggers.

    Args:
        logger: a logger, or a folder for a ``CSVLogger``.
        info_keys: entries of ``info`` for ``overlay``, ``keep`` or ``trigger`` to use.
        autoreset: how the env resets by itself, if it doesn't say: see ``LoopRecorder``.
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
        """Deliver the clip so far, and return where it is."""
        return where(self._clips().dump(suffix, step), [self._clips()])


class RecordEpisodes(_Recording):
    """Records every transition, under TorchRL's keys. It takes ``TensorDictRecorder``'s options.

    Args:
        info_keys: entries of ``info`` to store, each as a key of that name.
        autoreset: how the env resets by itself, if it doesn't say: see ``LoopRecorder``.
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
        """Return once every step so far is committed."""
        self._recorder.commit()


class RecordStats(_Recording):
    """Logs each episode's return and length, as ``EpisodeStats`` does.

    ``reward_keys`` and ``info_keys`` are in ``info``.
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
        """Return once every finished episode is logged."""
        recorder = self._recorder
        assert isinstance(recorder, StatsRecorder)
        recorder.dump()
