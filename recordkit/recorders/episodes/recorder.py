"""The env's side of episodes: chooses the keys of each reset and step that are stored."""

from __future__ import annotations

import functools
import json
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata as packages
from pathlib import Path
from typing import Any

import torch

from recordkit._util.dtypes import Key, as_keys, key_name, matches
from recordkit._util.names import worker_name
from recordkit.capture.ring import Limits
from recordkit.capture.transfer import SomeLanes
from recordkit.errors import InputError, whole_number
from recordkit.loggers.access import as_client, recording_files
from recordkit.pipeline.events import FIRST
from recordkit.pipeline.rows import Row
from recordkit.pipeline.selection import Selection
from recordkit.pipeline.source import Moment, Source
from recordkit.recorders.base import Recorder
from recordkit.recorders.episodes.sink import EpisodeSink
from recordkit.store.format import MAX_JSON_BYTES
from recordkit.store.writer import Files, Folder


@dataclass(frozen=True)
class EpisodeOptions:
    folder: Path | None
    tag: str
    in_keys: tuple[Key, ...]
    compress: tuple[Key, ...]
    durable: bool
    max_bytes: int | None
    metadata: dict[str, Any]


def episode_recorder(
    target: Any,
    *,
    tag: str = "episodes",
    in_keys: Sequence[Any] | None = None,
    compress: Sequence[Any] | None = None,
    durable: bool = False,
    max_bytes: int | None = None,
    metadata: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Callable[[], EpisodeRecorder]:
    """Check the arguments that the adapters share, and return a picklable factory."""
    selection = Selection.take_from(kwargs)
    if kwargs:
        raise TypeError(f"Unknown argument(s): {', '.join(sorted(kwargs))}.")
    if not (isinstance(tag, str) and tag):
        raise InputError(f"tag must be a non-empty string that names the recording, got {tag!r}.")
    logger, folder = None, None
    if isinstance(target, str | os.PathLike):
        folder = Path(target).expanduser().absolute()
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"Cannot record into {folder}: {nearest} is not a writable folder.")
    else:
        logger = as_client(target, "log_scalar")
        recording_files(logger, tag)
    if selection.max_frames is not None and not selection.in_windows:
        raise InputError("For episodes, max_frames goes with when=Every.steps(n). Drop it.")
    try:
        text = json.dumps(dict(metadata or {}))
    except (TypeError, ValueError) as error:
        raise InputError(f"metadata must be a dict that JSON can hold: {error}.") from error
    if len(text) > MAX_JSON_BYTES // 16:
        raise InputError(f"metadata is limited to {MAX_JSON_BYTES // 16:,} bytes of JSON.")
    options = EpisodeOptions(
        folder,
        tag,
        as_keys(in_keys),
        as_keys(compress),
        durable,
        None if max_bytes is None else whole_number("max_bytes", max_bytes),
        json.loads(text),
    )
    return functools.partial(EpisodeRecorder, selection, logger, options)


@functools.cache
def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("recordkit", "torch", "tensordict", "torchrl", "gymnasium", "numpy"):
        try:
            found[name] = packages.version(name)
        except packages.PackageNotFoundError:
            continue
    return found


class EpisodeRecorder(Recorder[EpisodeSink]):
    limits = Limits(fixed_shapes=True)

    def __init__(self, selection: Selection, logger: Any, options: EpisodeOptions) -> None:
        super().__init__(selection, logger)
        self.options = options
        self.groups: dict[Key, dict[str, Any]] = {}
        self._firsts: dict[Key, Any] = {}
        self._plans: dict[Any, list[Key]] = {}
        self._has_checked_names = False

    def bind(self, source: Source) -> None:
        super().bind(source)
        self.groups, self._firsts, self._plans = {}, {}, {}

    def _make_sink(self) -> EpisodeSink:
        return EpisodeSink(self)

    def files(self) -> Files:
        folder = self.options.folder
        return Folder(folder) if folder else recording_files(self.logger, self.options.tag)

    def header(self) -> dict[str, Any]:
        return {
            **self.source.description,
            "env_id": self.source.clock.id,
            "batch_size": self.source.batch,
            "envs": None if self.lanes.is_everything else self.lanes.envs,
            "fps": self.source.fps,
            "skip": self.selection.skip,
            "worker": worker_name(),
            "versions": _versions(),
            "metadata": self.options.metadata,
        }

    def stores(self, key: Key) -> bool:
        return not self.options.in_keys or matches(key, self.options.in_keys)

    def compresses(self, key: Key) -> bool:
        return matches(key, self.options.compress) or matches(("next", *key), self.options.compress)

    def stop_for_budget(self) -> None:
        self.is_stopped = self.paused = True
        self.inbox.warn_once(
            "budget",
            f"The recording has reached max_bytes={self.options.max_bytes:,}, so no more steps are "
            "recorded. Raise it, or record less with compress=, in_keys=, envs= or when=.",
        )

    def _begin_row(self, moment: Moment, mask: torch.Tensor | None) -> Row:
        leaves = moment.leaves()
        signature = ("begin", *leaves)
        keys = self._plans.get(signature)
        if keys is None:
            rewards = self.source.reward_keys
            keys = [key for key in leaves if self.stores(key) and ("next", *key) not in rewards]
            self._plans = {signature: keys} | {
                k: v for k, v in self._plans.items() if k[0] == "begin"
            }
            self._firsts |= {key: _form(leaves[key]) for key in keys}
            self.groups = moment.groups() | self.groups
        row = {FIRST + key: leaves[key] for key in keys}
        # A thinned recording also takes the observations of the lanes that go on from this row.
        is_flat = self.lanes.is_everything and len(self.lanes.batch) == 1
        if mask is not None and mask.is_cpu and is_flat and not self.selection.is_thinned:
            for key, value in row.items():
                if SomeLanes.suits(value):
                    row[key] = SomeLanes(value, mask.numpy().nonzero()[0])
        return row

    def _step_row(self, moment: Moment) -> Row:
        leaves = moment.leaves()
        signature = (self._is_following and moment.continues, *leaves)
        keys = self._plans.get(signature)
        if keys is None:
            self._check_names(leaves)
            keys = self._plans[signature] = [
                key
                for key in leaves
                if (self.stores(key) or key in self._flag_keys)
                and not (signature[0] and self._is_derived(key, leaves))
            ]
            self.groups = moment.groups() | self.groups
        return {key: leaves[key] for key in keys}

    def _is_derived(self, key: Key, leaves: Row) -> bool:
        """Whether the value is the previous step's output, which is stored already."""
        output = leaves.get(("next", *key))
        return (
            output is not None
            and key not in self.source.input_keys
            and self._firsts.get(key) == _form(output)
        )

    def _check_names(self, leaves: Row) -> None:
        if self._has_checked_names:
            return
        present = ", ".join(sorted(map(key_name, leaves)))
        if not any(self.stores(key) for key in leaves):
            raise InputError(f"in_keys matches nothing. The keys present are: {present}.")
        self._has_checked_names = True
        for option in ("in_keys", "compress"):
            for pattern in getattr(self.options, option):
                if not any(matches(key, [pattern]) for key in (*leaves, *self._firsts)):
                    self.inbox.warn_once(
                        f"{option} {pattern}",
                        f"{option} names {key_name(pattern)!r}, which the first step doesn't have. "
                        f"The keys present are: {present}.",
                    )


def _form(value: Any) -> Any:
    return "objects" if type(value) is list else (value.shape, value.dtype)
