"""The recorders as Gymnasium wrappers, for single and vector envs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium

from recordkit.adapters.controls import Controls
from recordkit.adapters.gymnasium.feed import GymFeed
from recordkit.errors import InputError
from recordkit.loggers.csv import logger_for
from recordkit.pipeline.selection import Selection
from recordkit.recorders.base import Recorder
from recordkit.recorders.episodes.recorder import episode_recorder
from recordkit.recorders.stats import StatsRecorder, stats_recorder
from recordkit.recorders.video.recorder import ClipRecorder, clip_recorder, where

Trigger = Callable[[int], bool] | None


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
        self._factory, self._options = factory, options
        self._connect()

    def _connect(self) -> None:
        self._feed = GymFeed(self.env, self._factory(), **self._options)
        if type(self.env).__bases__[0] is RecordStats:
            self._feed.carry(self.env, self.env._feed)

    def _recorders(self) -> Sequence[Recorder[Any]]:
        return [self._feed.recorder]

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        try:
            return self._feed.reset(self.env, seed, options)
        except BaseException:
            self._feed.recorder.give_up_lead()
            raise

    def step(self, action: Any) -> Any:
        try:
            return self._feed.step(self.env, action)
        except BaseException:
            self._feed.recorder.give_up_lead()
            raise

    def close(self, **kwargs: Any) -> None:
        try:
            self._feed.recorder.close()
        finally:
            self.env.close(**kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in self.__dict__.items() if name != "_feed"}
        return _blank, (type(self).__bases__[0], self._feed.is_vector), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._connect()


def _blank(kind: type, is_vector: bool) -> Any:
    wrapper = gymnasium.vector.VectorWrapper if is_vector else gymnasium.Wrapper
    if (kind, wrapper) not in _Recording._variants:
        _Recording._variants[kind, wrapper] = type(kind.__name__, (kind, wrapper), {})
    return object.__new__(_Recording._variants[kind, wrapper])


def _with_triggers(
    options: dict[str, Any], episode_trigger: Trigger, step_trigger: Trigger, video_length: int
) -> dict[str, Any]:
    """Translate Gymnasium's arguments into the recorders' own."""
    if sum(each is not None for each in (options.get("when"), episode_trigger, step_trigger)) > 1:
        raise InputError("Pass only one of when, episode_trigger and step_trigger.")
    if video_length and options.get("max_frames"):
        raise InputError("video_length and max_frames mean the same. Pass one of them.")
    ours = {"when": episode_trigger, "step_trigger": step_trigger, "max_frames": video_length}
    return options | {name: value for name, value in ours.items() if value}


class RecordVideo(_Recording):
    """Records a clip per episode. It takes ``VideoRecorder``'s options, and Gymnasium's triggers.

    Args:
        logger: a logger, or a folder for a ``CSVLogger``.
        info_keys: entries of ``info`` for ``overlay``, ``keep`` or ``trigger`` to use.
    """

    def __init__(
        self,
        env: Any,
        logger: Any,
        tag: str = "video",
        *,
        episode_trigger: Trigger = None,
        step_trigger: Trigger = None,
        video_length: int = 0,
        in_keys: Sequence[Any] | None = None,
        info_keys: Sequence[str] = (),
        **options: Any,
    ) -> None:
        options = _with_triggers(options, episode_trigger, step_trigger, video_length)
        factory = clip_recorder(logger_for(logger), tag, in_keys, **options)
        self._start(env, factory, info_keys=info_keys, prefers_render=in_keys is None)

    def close(self, **kwargs: Any) -> None:
        try:
            self._clips().render_last_frame()
        finally:
            super().close(**kwargs)

    def _clips(self) -> ClipRecorder:
        assert isinstance(self._feed.recorder, ClipRecorder)
        return self._feed.recorder

    def dump(self, suffix: str | None = None, step: int | None = None) -> Path | list[Path] | None:
        """Deliver the clip so far, and return where it is."""
        return where(self._clips().dump(suffix, step), [self._clips()])


class RecordEpisodes(_Recording):
    """Records every transition, under TorchRL's keys. It takes ``TensorDictRecorder``'s options.

    Args:
        info_keys: entries of ``info`` to store, each as a key of that name.
    """

    def __init__(
        self,
        env: Any,
        path_or_logger: Any,
        *,
        tag: str = "episodes",
        episode_trigger: Trigger = None,
        step_trigger: Trigger = None,
        video_length: int = 0,
        in_keys: Sequence[Any] | None = None,
        info_keys: Sequence[str] = (),
        **options: Any,
    ) -> None:
        options = _with_triggers(options, episode_trigger, step_trigger, video_length)
        factory = episode_recorder(path_or_logger, tag=tag, in_keys=in_keys, **options)
        self._start(env, factory, info_keys=info_keys)

    def dump(self, suffix: str | None = None, step: int | None = None) -> None:
        """Return once every step so far is committed."""
        self._feed.recorder.commit()


class RecordStats(_Recording):
    """Logs each episode's return and length, as ``EpisodeStats`` does.

    ``reward_keys`` are in ``info``.
    """

    def __init__(
        self,
        env: Any,
        logger: Any,
        tag: str = "episode",
        *,
        reward_keys: Sequence[str] = (),
        window: int | None = None,
        envs: Sequence[int] | None = None,
        global_step: Any = None,
    ) -> None:
        selection = Selection(envs, global_step=global_step)
        factory = stats_recorder(logger_for(logger), tag, selection, reward_keys, window)
        self._start(env, factory, info_keys=reward_keys)

    def dump(self, suffix: str | None = None, step: int | None = None) -> None:
        """Return once every finished episode is logged."""
        recorder = self._feed.recorder
        assert isinstance(recorder, StatsRecorder)
        recorder.dump()
