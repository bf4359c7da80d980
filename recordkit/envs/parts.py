"""Divides a run's options among its episodes, statistics and video."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from recordkit._base import sigterm
from recordkit._base.dtypes import as_keys
from recordkit.envs.autoreset import Mode, checked_mode
from recordkit.errors import InputError, warn
from recordkit.loggers.csv import logger_for
from recordkit.loggers.foreign import LoggerOrFolder, as_client
from recordkit.schedules import Every
from recordkit.simulation.poses import State
from recordkit.sinks.budget import OnFull, check_budget
from recordkit.sinks.episodes.options import check_replay
from recordkit.sinks.episodes.recorder import episode_recorder
from recordkit.sinks.group import Group
from recordkit.sinks.stats import stats_recorder
from recordkit.sinks.video.recorder import clip_recorder
from recordkit.store.compression import Compress
from recordkit.tape.selection import GlobalStep, Selection, info_spellings
from recordkit.tape.source import MakeTracker

Trigger = Callable[[int], bool] | None
_CLIP_SECONDS = 60


@dataclass(frozen=True)
class RunOptions:
    """The options that are not the video's alone. ``record`` describes each."""

    video: bool = True
    episodes: bool = True
    stats: bool = True
    episode_keys: Sequence[Any] | None = None
    episode_envs: Sequence[int] | None = None
    info_keys: Sequence[str] = ()
    compress: Compress = True
    compress_crf: float | None = None
    durable: bool = False
    max_bytes: int | None = None
    on_full: OnFull = "stop"
    metadata: Mapping[str, Any] | None = None
    names: Mapping[Any, Sequence[str]] | None = None
    replay: bool = True
    state: State | None = None
    autoreset: Mode | None = None
    global_step: GlobalStep = "frames"
    start_step: int | None = None
    close_on_sigterm: bool = False
    buffer_bytes: int | None = None
    memory_bytes: int | None = None

    def __post_init__(self) -> None:
        checked_mode(self.autoreset)
        check_replay(self.replay, self.state)
        check_budget(self.max_bytes, self.on_full)
        for name in ("video", "episodes", "stats"):
            if getattr(self, name) not in (True, False):
                raise InputError(f"{name} must be True or False, got {getattr(self, name)!r}.")
        if not (self.video or self.episodes or self.stats):
            raise InputError("video, episodes and stats are all False, so nothing is recorded.")


def with_triggers(
    options: dict[str, Any], episode_trigger: Trigger, step_trigger: Trigger, video_length: int
) -> dict[str, Any]:
    """Translate Gymnasium's arguments into the recorders' own."""
    if sum(each is not None for each in (options.get("when"), episode_trigger, step_trigger)) > 1:
        raise InputError("Pass only one of when, episode_trigger and step_trigger.")
    if video_length and options.get("max_frames"):
        raise InputError("video_length and max_frames mean the same. Pass one of them.")
    ours = {"when": episode_trigger, "step_trigger": step_trigger, "max_frames": video_length}
    return options | {name: value for name, value in ours.items() if value}


class Parts:
    """The keyword arguments of each of a run's three recorders. All are checked at once."""

    def __init__(self, folder: LoggerOrFolder, tag: str, given: Mapping[str, Any]) -> None:
        video = dict(given)
        own = {each.name: video.pop(each.name) for each in fields(RunOptions) if each.name in video}
        self.options = options = RunOptions(**own)
        self.logger, self.tag = logger_for(folder, options.global_step), tag
        self.info_keys = Selection(info_keys=options.info_keys).info_keys
        common: dict[str, Any] = {"global_step": options.global_step, "info_keys": self.info_keys}
        common["start_step"] = options.start_step
        budgets: dict[str, Any] = {
            "buffer_bytes": options.buffer_bytes,
            "memory_bytes": options.memory_bytes,
        }
        self.stats = common
        self.episodes = common | budgets | self._episode_options()
        self.video = common | budgets | _with_defaults(video)
        if options.on_full == "drop_oldest":
            self.video |= {"max_bytes": options.max_bytes, "on_full": options.on_full}
        if options.close_on_sigterm:
            sigterm.close_on_sigterm()
        self.wants_video = options.video
        self._has_video_options = bool(video) or "video" in own
        if video or as_client(self.logger, "log_scalar")._offers("log_video"):
            self._clip_factory()  # Even if there is nothing to film, so that a typo is named.
        elif options.video:
            self.wants_video = False
            warn("This logger has no log_video, so no video is recorded. Pass video=False.")

    @property
    def prefers_render(self) -> bool:
        return self.wants_video and self.video.get("in_keys") is None

    def _episode_options(self) -> dict[str, Any]:
        options, keys = self.options, as_keys(self.options.episode_keys)
        info = [(each,) for name in self.info_keys for each in info_spellings(name)]
        same: tuple[str, ...] = ("compress", "durable", "max_bytes", "on_full", "metadata", "names")
        same += ("replay", "state", "compress_crf")
        return {
            "tag": self.tag,
            "in_keys": [*keys, *info] if keys else None,
            "envs": options.episode_envs,
            **{name: getattr(options, name) for name in same},
        }

    def _clip_factory(self) -> Any:
        return clip_recorder(self.logger, self.tag, **{"in_keys": None, **self.video})

    def warn_of_no_pictures(self, track: MakeTracker | None) -> None:
        """Say that no video is recorded, unless none was asked for and it can be drawn later."""
        options, keys = self.options, as_keys(self.options.episode_keys)
        if not self._has_video_options and options.episodes and options.replay and track:
            has_actions = not keys or ("action",) in keys
            if track(options.state).can_be_drawn(has_actions):
                return
        warn(
            "This env gives no pictures, so no video is recorded. Try render_mode='rgb_array', or "
            "pass video=False."
        )

    def group(self, warns_of_no_pictures: bool = True) -> Group:
        options, logger = self.options, self.logger
        episodes = episode_recorder(logger, **self.episodes)() if options.episodes else None
        stats = stats_recorder(logger, self.tag, Selection(**self.stats), None, None)
        return Group(
            episodes,
            stats() if options.stats else None,
            self._clip_factory()() if self.wants_video else None,
            self.warn_of_no_pictures if warns_of_no_pictures else lambda track: None,
        )


def _with_defaults(video: dict[str, Any]) -> dict[str, Any]:
    triggers = [video.pop(name, None) for name in ("episode_trigger", "step_trigger")]
    length = video.pop("video_length", 0)
    # A choice by outcome, or a flight recorder, would miss the episodes that `when` passes over.
    sees_all = any(triggers) or any(video.get(name) is not None for name in ("keep", "lookback"))
    when = None if sees_all else Every.seconds(_CLIP_SECONDS)
    defaults = {"envs": [0], "when": when, "overlay": True}
    return with_triggers(defaults | video, triggers[0], triggers[1], length)
