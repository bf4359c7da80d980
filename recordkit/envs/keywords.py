"""The keyword options of the public recorders, each declared once, for editors and type checkers.

``record``, ``VideoRecorder`` and ``TensorDictRecorder`` describe them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from recordkit.loggers.setup import IfExists
from recordkit.pictures.overlay import Overlay
from recordkit.replay.poses import State
from recordkit.sinks.budget import OnFull
from recordkit.store.compression import Compress
from recordkit.tape.selection import GlobalStep, KeepRule, Trigger, When

# A key is text, or a tuple for a nested key. Several are a list, or a tuple of keys that exist.
KeySpelling = str | tuple[str, ...]
KeysOption = KeySpelling | Sequence[KeySpelling] | None


class Choosing(TypedDict, total=False):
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


class Storing(TypedDict, total=False):
    """How episodes are stored."""

    compress: Compress
    compress_crf: float | None
    durable: bool
    metadata: Mapping[str, Any] | None
    names: Mapping[Any, Sequence[str]] | None
    replay: bool
    state: State | None


class Filming(TypedDict, total=False):
    """How clips are cut, drawn and encoded."""

    center_crop: int | Mapping[Any, int] | None
    size: int | tuple[int, int] | Mapping[Any, Any] | None
    layout: str | Mapping[Any, str] | None
    value_range: tuple[float, float] | Mapping[Any, tuple[float, float]] | None
    colormap: Any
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


class Thinning(TypedDict, total=False):
    """The keys and steps to take, and Gymnasium's ways to say ``when``."""

    in_keys: KeysOption
    skip: int
    max_frames: int | None
    episode_trigger: Callable[[int], bool] | None
    step_trigger: Callable[[int], bool] | None
    video_length: int
    info_keys: KeysOption


class TransformOptions(Choosing, Storing, total=False):
    """The keywords of ``TensorDictRecorder``."""

    max_frames: int | None


class VideoOptions(Choosing, Filming, Thinning, total=False):
    """The keywords of ``gym.RecordVideo``."""


class EpisodesOptions(Choosing, Storing, Thinning, total=False):
    """The keywords of ``gym.RecordEpisodes``."""


class RunOptions(Choosing, Storing, Filming, Thinning, total=False):
    """The keywords of ``record`` and ``LoopRecorder``."""

    video: bool
    episodes: bool
    stats: bool
    episode_keys: KeysOption
    episode_envs: Sequence[int] | None
    episode_lookback: int | None
    reward_keys: KeysOption
    hparams: Any
    if_exists: IfExists
    close_on_sigterm: bool
