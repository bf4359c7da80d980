"""The recorders' keyword options: each is declared once, and checked once into a ``Setup``.

The docstrings of ``record``, ``VideoRecorder`` and ``TensorDictRecorder`` say what they mean.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict

from recordkit._base import sigterm
from recordkit._base.disk import if_there_is_room
from recordkit._base.dtypes import Key, KeySpelling, as_keys
from recordkit._base.jobs import rank
from recordkit._base.values import as_hparams
from recordkit.errors import InputError, one_of, warn, whole_number
from recordkit.loggers.any_logger import AnyLogger
from recordkit.loggers.csv import logger_for
from recordkit.loggers.foreign import LoggerLike, LoggerOrFolder, as_client
from recordkit.loggers.run_dir import RecordingDir, RunDir
from recordkit.loggers.setup import IfExists
from recordkit.pictures.conversion import Conversion
from recordkit.pictures.encoder import Encoding
from recordkit.pictures.overlay import Overlay
from recordkit.replay.poses import State
from recordkit.runs.experiments import Claim, as_facts, env_facts
from recordkit.schedules import Every
from recordkit.sinks.budget import OnFull
from recordkit.sinks.episodes.options import EpisodeOptions
from recordkit.sinks.episodes.tape import EpisodeTape, FlightTape
from recordkit.sinks.stats import StatsOptions, StatsTape
from recordkit.sinks.video.options import ClipOptions
from recordkit.sinks.video.tape import ClipTape
from recordkit.store.compression import Compress
from recordkit.tape.recorder import Recorder
from recordkit.tape.selection import (
    GlobalStep,
    KeepRule,
    Selection,
    Trigger,
    When,
    as_info_keys,
    info_spellings,
)
from recordkit.tape.source import AUTORESETS, Autoreset, Source
from recordkit.tape.tape import Tape
from recordkit.tape.unused import UnusedWarning

# A key is text, or a tuple for a nested key. Several are a list, or a tuple of keys that exist.
KeysOption = KeySpelling | Sequence[KeySpelling] | None


class _SelectionKeywords(TypedDict, total=False):
    """What is recorded, how its steps are counted, and in how much room."""

    envs: Sequence[int] | None
    when: When
    keep: KeepRule
    lookback: int | None
    trigger: Trigger
    global_step: GlobalStep
    start_step: int | None
    max_bytes: int | None
    on_full: OnFull
    buffer_bytes: int | None
    memory_bytes: int | None


class _StorageKeywords(TypedDict, total=False):
    """How episodes are stored."""

    compress: Compress
    compress_crf: float | None
    durable: bool
    metadata: Mapping[str, Any] | None
    names: Mapping[Any, Sequence[str]] | None
    replay: bool
    state: State | None


class _ClipKeywords(TypedDict, total=False):
    """How clips are cut, drawn and encoded."""

    center_crop: int | Mapping[Any, int] | None
    size: int | tuple[int, int] | Mapping[Any, Any] | None
    layout: str | Mapping[Any, str] | None
    value_range: tuple[float, float] | Mapping[Any, tuple[float, float]] | None
    colormap: object
    make_grid: bool | None
    fps: float | None
    dump_on_done: bool
    dump_on_reset: bool
    part_frames: int
    overlay: Overlay | KeysOption | bool
    codec: str | None
    crf: float | None
    preset: str | None
    lossless: bool


class _StepKeywords(TypedDict, total=False):
    """Which keys and steps are taken, with Gymnasium's alternatives to ``when``."""

    in_keys: KeysOption
    skip: int
    max_frames: int | None
    episode_trigger: Callable[[int], bool] | None
    step_trigger: Callable[[int], bool] | None
    video_length: int
    info_keys: KeysOption


class TransformOptions(_SelectionKeywords, _StorageKeywords, total=False):
    """The keywords of ``TensorDictRecorder``."""

    max_frames: int | None


class VideoOptions(_SelectionKeywords, _ClipKeywords, _StepKeywords, total=False):
    """The keywords of ``gym.RecordVideo``."""


class EpisodesOptions(_SelectionKeywords, _StorageKeywords, _StepKeywords, total=False):
    """The keywords of ``gym.RecordEpisodes``."""


class RunOptions(_SelectionKeywords, _StorageKeywords, _ClipKeywords, _StepKeywords, total=False):
    """The keywords of ``record`` and ``LoopRecorder``."""

    video: bool
    episodes: bool
    stats: bool
    episode_keys: KeysOption
    episode_envs: Sequence[int] | None
    episode_lookback: int | None
    reward_keys: KeysOption
    hparams: object
    if_exists: IfExists
    close_on_sigterm: bool


# The keyword arguments that a user has passed.
Keywords = Mapping[str, Any]
_CLIP_SECONDS = 60
# An env whose observations may rightly be infinite would have all its episodes saved.
_MAX_FLIGHT_BYTES = 1 << 30
_VIDEO, _EPISODES = VideoOptions.__annotations__.keys(), EpisodesOptions.__annotations__.keys()
# Under record(), these apply to all that is recorded. The other selections apply to video only.
_FOR_ALL_PARTS = ("global_step", "start_step", "info_keys")
_LIMITS = ("buffer_bytes", "memory_bytes", "max_bytes", "on_full")
# For users of torchrl.record.
_UPSTREAM = ("video_codec", "options", "format")


@dataclass(frozen=True)
class Setup:
    """The checked options of a recorder. It can be pickled, and make any number of recorders."""

    logger: AnyLogger | None
    tag: str
    # The options that all parts share. Each part below is None if it is not recorded.
    selection: Selection
    episodes: tuple[Selection, EpisodeOptions] | None = None
    statistics: tuple[Selection, StatsOptions] | None = None
    video: tuple[Selection, ClipOptions] | None = None
    flight: tuple[Selection, EpisodeOptions] | None = None
    autoreset: Autoreset | None = None
    # Whether ``record`` chose the sub-env to film, since the user did not.
    films_first_env: bool = False
    # Whether the user gave any option of video.
    asks_for_video: bool = False
    hparams: dict[str, Any] | None = None
    # Whether the user has said that the run goes on, whatever has changed.
    is_resume: bool = False
    close_on_sigterm: bool | None = None
    unused: UnusedWarning = field(default_factory=UnusedWarning)

    def __post_init__(self) -> None:
        one_of("autoreset", self.autoreset, (None, *AUTORESETS))

    def make_recorder(self) -> Recorder:
        sigterm.choose(self.close_on_sigterm)
        shared = (self._make_tapes, self.selection, self.logger, self.tag, self._admit, self.unused)
        if (stored := self.episodes or self.flight) is None:
            return Recorder(*shared)
        options = stored[1]
        run_dir = RecordingDir(options.folder) if options.folder else None
        return Recorder(*shared, run_dir, options.replay, options.state)

    def filming(self, shown: int | None) -> Setup:
        """Return the setup for an env whose one picture shows the sub-env ``shown``, if any."""
        if self.video is None or shown is None or not self.prefers_render:
            return self
        selection, options = self.video
        if selection.envs and selection.envs != (shown,) and not self.films_first_env:
            raise InputError(
                f"The env draws sub-env {shown}, so it cannot film envs={list(selection.envs)}. "
                "Drop envs=, or choose the sub-env in the viewer's part of the env's config."
            )
        return replace(self, video=(replace(selection, envs=(shown,)), options))

    def _admit(self, run_dir: RunDir, source: Source, is_final: bool) -> None:
        """Raise if the run is another experiment's. With ``is_final``, also log the hparams."""
        if self.logger is None:
            return
        is_resume = self.is_resume or self.selection.start_step is not None
        # An evaluation's metadata may name its checkpoint, and so differ from the last one's.
        is_evaluation = self.selection.global_step == "latest"
        metadata = self.episodes[1].metadata if self.episodes and not is_evaluation else None
        # Clips alone make no curve that another env could spoil.
        facts = env_facts(source.description, metadata) if self.episodes or self.statistics else {}
        claims = [Claim(facts, self.logger._full_name(self.tag), is_resume)]
        claims += [Claim(as_facts(self.hparams), None, is_resume)] if self.hparams else []
        if run_dir.admit is not None:
            for claim in claims:  # All are checked before any is noted.
                run_dir.admit(claim, False)
            for claim in claims if is_final else ():
                run_dir.admit(claim, True)
        # The run's hyperparameters are those of rank 0.
        if is_final and self.hparams and not (rank() and self.logger._made_for_recorders()):
            with if_there_is_room():
                self.logger.log_hparams(self.hparams)

    def _make_tapes(self, recorder: Recorder) -> list[Tape]:
        tapes: list[Tape] = []
        statistics = self.statistics
        if self.episodes is not None:
            selection, options = self.episodes
            stats_options = None
            if statistics is not None and selection.envs == statistics[0].envs:
                stats_options, statistics = statistics[1], None  # One tape serves both.
            tapes.append(EpisodeTape(recorder, selection, options, stats_options))
        if statistics is not None:
            tapes.append(StatsTape(recorder, *statistics))
        if self.flight is not None:
            tapes.append(FlightTape(recorder, *self.flight))
        if self.video is not None:
            tapes.append(ClipTape(recorder, *self.video))
        return tapes

    @cached_property
    def info_entries(self) -> tuple[Key, ...]:
        """The entries of an env's info that the options name."""
        terms = as_info_keys(self.statistics[1].reward_keys) if self.statistics else ()
        return tuple(dict.fromkeys((*self.selection.info_keys, *terms)))

    @property
    def prefers_render(self) -> bool:
        return self.video is not None and self.video[1].in_keys is None

    def say_what_can_be_watched(self, source: Source) -> None:
        """Say whether episodes can be drawn later, and warn if no video is to be had either way."""
        obstacle: str | None = "the recorder has replay=False. Drop that"
        needs: list[str] = []
        # Only a logger that has printed its greeting prints this.
        should_print = self.episodes and getattr(self.logger, "_has_greeted", False)
        if self.episodes and self.episodes[1].replay and source.track:
            options = replace(self.episodes[1], known_keys=source.known_keys)
            tracker = source.track(options.state, True)
            obstacle = tracker.obstacle(options.stores(("action",)))
            needs += ["make_env="] if should_print and tracker.needs_env else []
            needs += ["the same state="] if options.state else []
        if should_print and not source.cameras:
            verdict = "can be drawn later" + (f", given {' and '.join(needs)}" if needs else "")
            if obstacle:
                verdict = f"cannot be drawn later, since {obstacle}"
            if verdict not in (printed := vars(self.logger).get("_printed", set())):
                print(f"Episodes {verdict}.", file=sys.stderr)
            printed.add(verdict)
        if self.video is None or not self.video[1].is_optional or self.video[1].can_film(source):
            return
        if self.asks_for_video or obstacle is not None:
            warn(
                "This env gives no pictures, so no video is recorded. Try render_mode='rgb_array', "
                "or pass video=False."
            )


def _only(keywords: Keywords, names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name in names}


def _fields_of(options_class: type, keywords: Keywords) -> dict[str, Any]:
    return _only(keywords, {option.name for option in fields(options_class) if option.init})


def refuse_unknown(names: Collection[str]) -> None:
    if names:
        raise TypeError(f"Unknown recorder argument(s): {', '.join(sorted(names))}.")


def _client(logger: LoggerLike, method: str) -> AnyLogger:
    return as_client(logger_for(as_client(logger, method)), method)


def _selection(keywords: Keywords) -> Selection:
    """Return the selection, with Gymnasium's arguments translated into recordkit's."""
    triggers = [keywords.get(name) for name in ("when", "episode_trigger", "step_trigger")]
    if sum(trigger is not None for trigger in triggers) > 1:
        raise InputError("Pass only one of when, episode_trigger and step_trigger.")
    if keywords.get("video_length") and keywords.get("max_frames"):
        raise InputError("video_length and max_frames mean the same. Pass one of them.")
    aliases = {"when": keywords.get("episode_trigger"), "max_frames": keywords.get("video_length")}
    translated = {name: value for name, value in aliases.items() if value}
    return Selection(**_fields_of(Selection, keywords) | translated)


def video_setup(logger: LoggerLike | None, tag: str | None, keywords: Keywords) -> Setup:
    client = None if logger is None else _client(logger, "log_video")
    if not (isinstance(tag, str) and tag) and not (tag is None and client is None):
        raise InputError(f"tag must be a non-empty string that names the clips, got {tag!r}.")
    selection, clip_fields = _selection(keywords), _fields_of(ClipOptions, _only(keywords, _VIDEO))
    for_logger = _only(keywords, keywords.keys() - _VIDEO)
    if client is None or client._video_intake() is not None:
        refuse_unknown(for_logger.keys() - set(_UPSTREAM))
        for_logger = {}
    elif clip_fields.get("fps") is not None:  # Another library's logger encodes for itself.
        for_logger["fps"] = clip_fields["fps"]
    if client is None:  # The frames are there for to_animation(), so a reset must not drop them.
        clip_fields["dump_on_reset"] = False
    options = ClipOptions(
        tag or "video",
        converting=_fields_of(Conversion, keywords),
        finds_cameras=keywords.get("in_keys") is None,
        encoding=Encoding.of(keywords),
        log_kwargs=for_logger,
        **clip_fields,
    ).with_keys(None)
    if selection.by_episode and options.make_grid:
        raise InputError(
            "when, keep and lookback choose episodes, but a grid shows many at once. Drop "
            "make_grid=True, or use when=Every.steps(n) with max_frames."
        )
    if client is not None and not options.dump_on_reset and (selection.keep or selection.lookback):
        raise InputError("keep and lookback deliver clips by themselves: drop dump_on_reset=False.")
    return Setup(client, options.tag, selection, video=(selection, options))


def episodes_setup(target: LoggerOrFolder, tag: str, keywords: Keywords) -> Setup:
    refuse_unknown(keywords.keys() - _EPISODES)
    selection, episode_fields = _selection(keywords), _fields_of(EpisodeOptions, keywords)
    if selection.max_frames is not None and not selection.in_stretches:
        raise InputError("For episodes, max_frames goes with when=Every.steps(n). Drop it.")
    if isinstance(target, str | os.PathLike):
        if selection.global_step == "latest":
            raise InputError("global_step='latest' needs a run. Pass its logger, not a folder.")
        folder = Path(target).expanduser().absolute()
        logger, options = None, EpisodeOptions(folder, tag, **episode_fields)
    else:
        logger, options = _client(target, "log_scalar"), EpisodeOptions(None, tag, **episode_fields)
        logger._run_dir().files(tag)  # It raises if there is no run folder.
    return Setup(logger, tag, selection, episodes=(selection, options))


def stats_setup(logger: LoggerLike, tag: str, keywords: Keywords) -> Setup:
    selection = _selection(keywords)
    options = StatsOptions(tag, **_fields_of(StatsOptions, keywords))
    return Setup(_client(logger, "log_scalar"), tag, selection, statistics=(selection, options))


def run_setup(
    folder: LoggerOrFolder, tag: str, autoreset: Autoreset | None, keywords: Keywords
) -> Setup:
    """Return the setup of ``record``. It checks the options of unused parts too, to catch typos."""
    wants = {name: keywords.get(name, True) for name in ("video", "episodes", "stats")}
    for name, is_wanted in wants.items():
        if is_wanted not in (True, False):
            raise InputError(f"{name} must be True or False, got {is_wanted!r}.")
    if (lookback := keywords.get("episode_lookback")) is not None:
        whole_number("episode_lookback", lookback)
    elif not any(wants.values()):
        raise InputError("video, episodes and stats are all False, so nothing is recorded.")
    keywords = {"global_step": "frames", "compress": True, **keywords}
    if_exists, hparams = keywords.get("if_exists"), keywords.get("hparams")
    one_of("if_exists", if_exists, (None, "resume", "error", "new"))
    sigterm.choose(keywords.get("close_on_sigterm"))
    logger = logger_for(folder, if_exists, is_visit=keywords["global_step"] == "latest")
    setup = replace(
        stats_setup(logger, tag, _only(keywords, {*_FOR_ALL_PARTS, "reward_keys"})),
        autoreset=autoreset,
        hparams=None if hparams is None else as_hparams(hparams),
        is_resume=if_exists == "resume",
        close_on_sigterm=keywords.get("close_on_sigterm"),
    )
    client = setup.logger
    assert client is not None
    if hparams is not None and not client._offers("log_hparams"):
        raise InputError("This logger has no log_hparams. Drop hparams=, or pass another logger.")

    stored = _only(keywords, {*_FOR_ALL_PARTS, *_LIMITS, *_StorageKeywords.__annotations__})
    stored |= {"in_keys": keywords.get("episode_keys"), "envs": keywords.get("episode_envs")}
    # These two calls only check the options, in case no episodes are stored.
    as_keys(stored["in_keys"])
    EpisodeOptions(None, tag, **_fields_of(EpisodeOptions, stored))
    if wants["episodes"]:
        setup = replace(setup, episodes=_stored_part(setup, stored))
    if lookback is not None:
        limit = {"max_bytes": stored.get("max_bytes") or _MAX_FLIGHT_BYTES}
        every_env = {"envs": None, "lookback": lookback}
        setup = replace(setup, flight=_stored_part(setup, stored | limit | every_env))

    filming = _only(keywords, keywords.keys() - (RunOptions.__annotations__.keys() - _VIDEO))
    has_video_options = bool(filming.keys() - {*_FOR_ALL_PARTS, *_LIMITS})
    if has_video_options or client._offers("log_video"):
        video = video_setup(logger, tag, _with_video_defaults(filming)).video
        if wants["video"] and video is not None:
            setup = replace(setup, video=(video[0], replace(video[1], is_optional=True)))
    elif wants["video"]:
        warn("This logger has no log_video, so no video is recorded. Pass video=False.")
    return replace(
        setup,
        statistics=setup.statistics if wants["stats"] else None,
        asks_for_video=has_video_options or "video" in keywords,
        films_first_env="envs" not in keywords,
    )


def _stored_part(setup: Setup, keywords: Keywords) -> tuple[Selection, EpisodeOptions]:
    """Return the options of a part that stores episodes, with the named entries of the info."""
    assert setup.logger is not None
    episodes = episodes_setup(setup.logger, setup.tag, keywords).episodes
    assert episodes is not None
    entries = [name for entry in setup.info_entries for name in info_spellings(entry)]
    return episodes[0], replace(episodes[1], also_stored=(*entries,))


def _with_video_defaults(keywords: Keywords) -> Keywords:
    # A choice by outcome, or a flight recorder, would miss the episodes that `when` passes over.
    choices = ("keep", "lookback", "episode_trigger", "step_trigger")
    needs_every_episode = any(keywords.get(name) is not None for name in choices)
    defaults = {"envs": [0], "when": None if needs_every_episode else Every.seconds(_CLIP_SECONDS)}
    # Unless the oldest are dropped, max_bytes is the episodes' alone.
    budget = {} if keywords.get("on_full") == "drop_oldest" else {"max_bytes": None}
    return {**defaults, "overlay": True, **keywords, **budget}
