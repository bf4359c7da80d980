"""Writes a LeRobotDataset of version 3, with pyarrow and PyAV alone."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from recordkit._base.dtypes import FLAGS, Array, Key, distinct, is_float, key_name, without_next
from recordkit._secrets import without_places
from recordkit.errors import InputError, require
from recordkit.formats import notes
from recordkit.formats.job import Job, env_name, plain_values, require_every_step, success_key
from recordkit.formats.lerobot_in import OWN_COLUMNS
from recordkit.pictures.encoder import Encoding, Frame, Mp4Writer, open_mp4
from recordkit.reading.cameras import as_frames
from recordkit.reading.declared import rounded
from recordkit.reading.episode import Episode
from recordkit.reading.meanings import BOOKKEEPING, find_key
from recordkit.replay.drawn import Drawing
from recordkit.store.compression import is_measurement

# The key of text that gives each step its own task.
_TASK = ("task",)
_STATE, _CAMERAS = "observation.state", "observation.images."
_OWN = (*OWN_COLUMNS, "next.done", "next.truncated")
_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLED_VALUES = 1 << 19
_LEVELS = np.arange(256) / 255
_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_EPISODES_PATH = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_FILES_PER_CHUNK, _DATA_MB, _VIDEO_MB = 1000, 100, 200
# A parquet writer holds something of each row group until it is closed.
_EPISODES_PER_FILE = 1000
_EPISODES_PER_GROUP = 100
# LeRobot finds a frame by its time in float32, to within 0.0001 s.
_VIDEO_SECONDS = 400
_KEY_FRAME_INTERVAL = 10


def _dotted(key: Key) -> str:
    return ".".join(key).replace("/", ".").replace("\\", ".").replace("\0", ".")


def _dtype(feature: str, dtype: np.dtype[Any]) -> DTypeLike:
    """A feature's dtype: float32 for what policies take, and else one that keeps all digits."""
    if feature == _STATE or (is_float(dtype) and feature.startswith(("observation.", "action"))):
        return np.float32
    if feature == "next.success" or dtype.kind == "b":
        return bool
    return np.result_type(dtype, np.float32) if is_float(dtype) else np.int64


def _one_rate(job: Job, default: float | None) -> float:
    rates = {episode.fps or default for episode in job.one_of_each_kind()}
    if None in rates:
        raise InputError(
            "LeRobot needs the steps a second, and these episodes have no known rate. Give it with "
            "fps= or --fps."
        )
    rate, *others = sorted(filter(None, {*rates, default}))
    if others:
        raise InputError(f"A LeRobot dataset has one rate, and not {rate:g} and {others[0]:g}.")
    return int(rate) if rate.is_integer() else rate


class _Features:
    """The features of a LeRobot export, and the keys from which each takes its values.

    ``mapped`` has the user's own choice of keys, by feature. ``fps`` is the rate of the episodes
    that don't know theirs.
    """

    def __init__(
        self, job: Job, mapped: Mapping[str, object], drawing: Drawing | None, fps: float | None
    ) -> None:
        self._job, first = job, job.episodes[0]
        self.fps = _one_rate(job, fps)
        # By feature: the keys that are joined into it, and a camera's key or the drawing for it.
        self._columns: dict[str, list[Key]] = {}
        self.cameras: dict[str, Key | Drawing] = {}
        self._meanings = first._meanings_of(job.schema)
        self._observed = job.observation_keys(job.schema)
        for name, keys in mapped.items():
            self._map(name, keys)
        job.require_one_form([*self._observed, *job.action_keys()])
        self._map_the_rest(first)
        if drawing is not None:
            self.cameras[distinct(f"{_CAMERAS}drawn", set(self.cameras))] = drawing
        if "action" not in self._columns:
            raise InputError("A LeRobot dataset needs actions. Pass features={'action': KEY}.")

    def _layout(self, key: Key) -> str | None:
        """The layout of a key that can be a LeRobot camera, or None. Depth cannot be one."""
        is_fit = self._job.schema[key].dtype == np.uint8 and not is_measurement(key)
        return self._meanings.layout(key) if is_fit else None

    def _map(self, name: str, sources: object) -> None:
        schema = self._job.schema
        listed = sources if isinstance(sources, list) else [sources]
        keys = [find_key(key, schema) for key in listed]
        if not name or name != _dotted((name,)) or name in _OWN:
            raise InputError(f"{name!r} cannot name a feature: it has a '/', or is LeRobot's own.")
        for key in keys:
            if key not in schema or schema[key].encoding == "json":
                known = ", ".join(map(key_name, schema))
                raise InputError(
                    f"{name} needs numbers, and {key_name(key)!r} is none of: {known}."
                )
        self._job.require_one_form(keys)
        if not name.startswith(_CAMERAS):
            self._columns[name] = keys
        elif len(keys) == 1 and self._layout(keys[0]):
            self.cameras[name] = keys[0]
        else:
            raise InputError(
                f"{name} takes one key of uint8 pictures, and no depth or segmentation."
            )

    def _map_the_rest(self, first: Episode) -> None:
        schema, actions, left_out = self._job.schema, self._job.action_keys(), []
        chosen = {*self._columns, *self.cameras}
        used = {key for keys in self._columns.values() for key in keys} | {*self.cameras.values()}
        taken = {*chosen, *_OWN, _STATE, "action", "next.reward", "next.success"}
        success = success_key(first)
        for key, info in schema.items():
            is_repeated = key[0] == "next" and key[1:] in schema and key != success
            is_whole_reward = first.reward_keys == [key] and math.prod(info.shape) == 1
            is_repeated |= success is not None and key == success[1:]
            if key[-1] in FLAGS:  # Of an agent's flags, those that a step gave are kept.
                is_repeated = key[0] != "next" or notes.is_root_flag(key)
            is_task = without_next(key) == _TASK and info.encoding == "json" and _TASK in schema
            if key in used or is_repeated or is_task or is_whole_reward:
                continue
            if key in self._observed and (layout := self._layout(key)):
                self.cameras[distinct(_CAMERAS + _dotted(key), taken)] = key
                if "S" in layout:
                    self._job.lose(f"of the stack {key_name(key)!r} there is the newest frame")
                continue
            is_odd = info.dtype.hasobject or info.dtype.kind == "c" or 0 in info.shape
            if is_odd or self._meanings.layout(key):
                left_out.append(key_name(key))
                continue
            name = self._customary_name(key, actions, success)
            if name is None or name in chosen:
                prefix = "observation." * (key in self._observed)
                name = distinct(prefix + _dotted(key), taken)
            self._columns.setdefault(name, []).append(key)
        if left_out:
            self._job.lose(f"text, depth and the like are left out: {', '.join(left_out)}")

    def _customary_name(self, key: Key, actions: list[Key], success: Key | None) -> str | None:
        if key in self._observed and key[-1] not in BOOKKEEPING:
            return "observation.environment_state" if key == ("environment_state",) else _STATE
        return "action" if key in actions else "next.success" if key == success else None

    def first_step(self, episode: Episode) -> int:
        return self._job.first_observed_step(episode, self._observed)

    def values(self, episode: Episode) -> dict[str, Array]:
        first = self.first_step(episode)
        count, by_feature = episode.length - first, {}
        if any(episode.present(("next", *key))[-1] for key in self._observed if key in episode):
            self._job.lose("there is no place for each episode's terminal observation")
        for name, keys in self._columns.items():
            parts = [self._whole(episode, key, name)[first:].reshape(count, -1) for key in keys]
            values = np.concatenate(parts, 1)
            by_feature[name] = rounded((name,), values, np.dtype(_dtype(name, values.dtype)))
        is_last = np.arange(count) == count - 1
        if self._job.episodes[0].reward_keys and "next.reward" not in by_feature:
            rewards, dtype = episode.rewards[first:], np.dtype(np.float32)
            by_feature["next.reward"] = rounded(("next", "reward"), rewards, dtype)
        is_truncated = is_last & (episode.end != "terminated")
        return by_feature | {"next.done": is_last, "next.truncated": is_truncated}

    def _whole(self, episode: Episode, key: Key, name: str) -> Array:
        if name == "next.success":  # An env may tell only at the end.
            return np.ma.filled(episode[key], 0) if key in episode else np.zeros(episode.length)
        if key not in episode or not episode.present(key)[self.first_step(episode) :].all():
            raise InputError(
                f"Some steps of {episode.id} lack {key_name(key)!r}, and LeRobot cannot mark that. "
                "Leave it out with keys= or --key."
            )
        # A feature has one dtype, though an episode by itself may have a narrower one.
        values = episode[key].astype(self._job.schema[key].dtype)
        return plain_values(episode, key, np.ma.filled(values, 0))

    def names(self, name: str, episode: Episode) -> list[str] | None:
        """The names of a feature's dimensions, or None for a single number."""
        names, keys = [], self._columns.get(name, [])
        for key in keys:
            size = math.prod(self._whole(episode, key, name).shape[1:])
            declared, stem = episode.names(key) or [], _dotted(key)
            numbered = [f"{stem}_{at}" for at in range(size)] if size > 1 else [stem]
            names += declared if len(declared) == size else numbered
        return names if name in (_STATE, "action") or len(names) > 1 else None

    def frames(self, name: str, episode: Episode) -> Iterator[Frame]:
        """The picture before each step."""
        first = self.first_step(episode)
        if isinstance(key := self.cameras[name], Drawing):
            camera = key.drawn(episode, lambda done, total: None)
            for step in range(first, episode.length):
                if (picture := camera.picture(step)) is None:
                    raise InputError(f"Some steps of {episode.id} have no pose to draw.")
                yield picture[0]
            return
        if key not in episode or not episode.present(key)[first:].all():
            raise InputError(f"Some steps of {episode.id} lack the picture {key_name(key)!r}.")
        layout = episode._meanings.layout(key) or str(self._layout(key))
        for piece in episode.pieces():
            rows = slice(max(piece.start, first), piece.stop)
            yield from as_frames(episode.read(key, rows), layout, key)


class _ValueStats:
    """The running statistics of a feature of numbers.

    The quantiles over all episodes are those of an evenly spaced sample of rows. The rest is exact.
    """

    def __init__(self) -> None:
        self._count, self._stride = 0, 1
        self._sample: list[Array] = []
        self._sampled = 0
        self._low, self._high = np.array(np.inf), np.array(-np.inf)
        # The mean, and the sum of squared distances from it.
        self._mean, self._squares = np.array(0.0), np.array(0.0)

    def add(self, rows: Array) -> dict[str, object]:
        """Take in an episode's rows, and return the statistics of those rows alone."""
        values, count = rows.astype(np.float64), len(rows)
        with np.errstate(all="ignore"):
            low, high, mean, spread = values.min(0), values.max(0), values.mean(0), values.var(0)
            self._low, self._high = np.minimum(self._low, low), np.maximum(self._high, high)
            shift, total = mean - self._mean, self._count + count
            squares = spread * count + shift**2 * self._count * count / total
            self._squares, self._mean = self._squares + squares, self._mean + shift * count / total
        self._keep(values[-self._count % self._stride :: self._stride].copy())
        self._count = total
        return _listed(low, high, mean, spread, values, count)

    def _keep(self, rows: Array) -> None:
        """Add rows to the sample. When the sample is too large, every other row is dropped."""
        self._sample.append(rows)
        self._sampled += rows.size + 16
        if self._sampled > _SAMPLED_VALUES:
            joined = np.concatenate(self._sample)
            if joined.size > _SAMPLED_VALUES // 2:
                joined, self._stride = joined[::2].copy(), self._stride * 2
            self._sample, self._sampled = [joined], joined.size

    def result(self) -> dict[str, object]:
        spread, sample = self._squares / self._count, np.concatenate(self._sample)
        return _listed(self._low, self._high, self._mean, spread, sample, self._count)


def _listed(
    low: Array, high: Array, mean: Array, variance: Array, sample: Array, count: int
) -> dict[str, object]:
    with np.errstate(all="ignore"):
        quantiles = np.quantile(sample, list(_QUANTILES.values()), 0)
    stats = {"min": low, "max": high, "mean": mean, "std": np.sqrt(variance)}
    stats |= dict(zip(_QUANTILES, quantiles, strict=True))
    return {name: values.tolist() for name, values in stats.items()} | {"count": [count]}


class _PictureStats:
    """The running statistics of a camera, for each colour, in 0..1.

    They come from a histogram of some pixels of the frames that it is given.
    """

    def __init__(self) -> None:
        self._counts, self._frames = np.zeros((3, 256), np.int64), 0

    def add(self, frame: Array) -> None:
        stride = max(max(frame.shape[:2]) // 64, 1)
        for colour, counts in enumerate(self._counts):
            counts += np.bincount(frame[::stride, ::stride, colour].reshape(-1), minlength=256)
        self._frames += 1

    def join(self, other: _PictureStats) -> None:
        self._counts, self._frames = self._counts + other._counts, self._frames + other._frames

    def result(self) -> dict[str, object]:
        shares = self._counts / self._counts.sum(1, keepdims=True)
        mean, below = shares @ _LEVELS, shares.cumsum(1)
        stats = {
            "min": _LEVELS[(shares > 0).argmax(1)],
            "max": _LEVELS[::-1][(shares[:, ::-1] > 0).argmax(1)],
            "mean": mean,
            "std": np.sqrt(((_LEVELS - mean[:, None]) ** 2 * shares).sum(1)),
            **{name: _LEVELS[(below >= share).argmax(1)] for name, share in _QUANTILES.items()},
        }
        listed = {name: values.reshape(3, 1, 1).tolist() for name, values in stats.items()}
        return listed | {"count": [self._frames]}


def _prefixed(prefix: str, columns: Mapping[str, object]) -> dict[str, object]:
    return {f"{prefix}/{name}": value for name, value in columns.items()}


class _Series:
    """Files that are filled one after another. ``file`` is the writer of the current file."""

    def __init__(self, root: Path, template: str, most_megabytes: int, **fields: str) -> None:
        self.file: Any = None
        self.episodes, self._number = 0, -1
        self._root, self._template, self._fields = root, template, fields
        self._most_bytes = most_megabytes << 20

    @property
    def place(self) -> dict[str, int]:
        chunk, file = divmod(self._number, _FILES_PER_CHUNK)
        return {"chunk_index": chunk, "file_index": file}

    @property
    def path(self) -> Path:
        return self._root / self._template.format(**self.place, **self._fields)

    def begin_episode(self, is_full: bool = False) -> None:
        """Go on to the next file if needed. Then ``file`` is None, for the caller to open."""
        is_full |= self.episodes >= _EPISODES_PER_FILE
        is_full |= self.file is not None and self.path.stat().st_size > self._most_bytes
        if not self.episodes or is_full:
            self.close()
            self._number, self.episodes = self._number + 1, 0
            self.path.parent.mkdir(parents=True, exist_ok=True)
        self.episodes += 1

    def close(self) -> None:
        file, self.file = self.file, None
        if file is not None:
            file.close()


class _Writer:
    """The writer of a LeRobot folder: ``add`` each episode, and then ``finish``."""

    def __init__(self, job: Job, features: _Features, crf: float | None, stack: ExitStack) -> None:
        self._arrow = require("pyarrow", "lerobot")
        self._parquet = require("pyarrow.parquet", "lerobot")
        root = self._root = job.draft
        self._job, self._features, self._fps = job, features, features.fps
        options = (("g", str(_KEY_FRAME_INTERVAL)), ("forced-idr", "1"))
        self._encoding = Encoding(crf=crf, options=options, looks_ahead=False)
        self._data = _Series(root, _DATA_PATH, _DATA_MB)
        self._meta = _Series(root, _EPISODES_PATH, _DATA_MB)
        self._videos = {
            name: _Series(root, _VIDEO_PATH, _VIDEO_MB, video_key=name) for name in features.cameras
        }
        for series in (self._data, self._meta, *self._videos.values()):
            stack.callback(series.close)
        self._described: dict[str, dict[str, Any]] = {}
        self._value_stats: dict[str, _ValueStats] = defaultdict(_ValueStats)
        self._picture_stats: dict[str, _PictureStats] = defaultdict(_PictureStats)
        self._tasks: dict[str, int] = {}
        self._waiting: list[dict[str, Any]] = []
        self._episodes = self._frames = 0

    def add(self, episode: Episode, first: int, task: str | None) -> None:
        """Write an episode from step ``first`` on. ``task`` is for steps that have none."""
        described = notes.describe(self._job, episode, None, first)
        tasks = _tasks(self._job, episode, task)[first:]
        count, steps = len(tasks), np.arange(len(tasks))
        task_numbers = [self._tasks.setdefault(text, len(self._tasks)) for text in tasks]
        columns: dict[str, Array] = self._features.values(episode) | {
            "timestamp": (steps / self._fps).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full(count, self._episodes),
            "index": self._frames + steps,
            "task_index": np.array(task_numbers),
        }
        row: dict[str, object] = {"episode_index": self._episodes, "length": count}
        row |= {"tasks": list(dict.fromkeys(tasks)), notes.NAME: json.dumps(described)}
        row |= {"dataset_from_index": self._frames, "dataset_to_index": self._frames + count}
        self._write_values(episode, columns, row)
        for name, series in self._videos.items():
            self._write_video(name, series, self._features.frames(name, episode), row)
        if self._meta.episodes >= _EPISODES_PER_FILE:
            self._write_waiting()
        self._meta.begin_episode()
        row |= _prefixed("meta/episodes", self._meta.place)
        self._waiting.append(row | {"labels": json.dumps(self._job.labels_of(episode))})
        if len(self._waiting) >= _EPISODES_PER_GROUP:
            self._write_waiting()
        self._episodes, self._frames = self._episodes + 1, self._frames + count

    def _describe(self, name: str, feature: dict[str, Any]) -> None:
        known = self._described.setdefault(name, feature)
        if (known["shape"], known["dtype"]) != (feature["shape"], feature["dtype"]):
            raise InputError(
                f"{name} is {known['dtype']} {known['shape']} in one episode, and "
                f"{feature['dtype']} {feature['shape']} in another. Choose episodes of one kind."
            )

    def _write_values(
        self, episode: Episode, columns: dict[str, Array], row: dict[str, object]
    ) -> None:
        arrow, arrays = self._arrow, {}
        for name, column in columns.items():
            values = column.reshape(len(column), -1)
            width = values.shape[1]
            names = None if name in self._described else self._features.names(name, episode)
            self._describe(name, {"dtype": values.dtype.name, "shape": [width], "names": names})
            flat = arrow.array(values.reshape(-1))
            arrays[name] = flat if width == 1 else arrow.FixedSizeListArray.from_arrays(flat, width)
            row |= _prefixed(f"stats/{name}", self._value_stats[name].add(values))
        self._data.begin_episode()
        self._write_table(self._data, arrow.table(arrays))
        row |= _prefixed("data", self._data.place)

    def _write_table(self, series: _Series, table: Any) -> None:
        series.file = series.file or self._parquet.ParquetWriter(series.path, table.schema)
        series.file.write_table(table, row_group_size=len(table))

    def _write_waiting(self) -> None:
        if self._waiting:
            self._write_table(self._meta, self._arrow.Table.from_pylist(self._waiting))
        self._waiting = []

    def _write_video(
        self, name: str, series: _Series, frames: Iterator[Frame], row: dict[str, Any]
    ) -> None:
        written = series.file.frames if series.file else 0
        series.begin_episode(is_full=(written + row["length"]) / self._fps > _VIDEO_SECONDS)
        first, episode_stats = series.file.frames if series.file else 0, _PictureStats()
        for index, frame in enumerate(frames):
            if not index:
                self._describe(name, self._video_feature(frame))
                shape = frame.shape
                series.file = series.file or open_mp4(series.path, shape, self._fps, self._encoding)
            writer: Mp4Writer = series.file
            writer.write(frame, is_key=not index)
            if index % max(row["length"] // 50, 1) == 0:
                episode_stats.add(frame)
        self._picture_stats[name].join(episode_stats)
        start, stop = first / self._fps, (first + row["length"]) / self._fps
        times = {"from_timestamp": start, "to_timestamp": stop}
        row |= _prefixed(f"videos/{name}", {**series.place, **times})
        row |= _prefixed(f"stats/{name}", episode_stats.result())

    def _video_feature(self, frame: Frame) -> dict[str, Any]:
        height, width = (side + side % 2 for side in frame.shape[:2])
        video = {"height": height, "width": width, "codec": "h264", "pix_fmt": "yuv420p"}
        video |= {"fps": self._fps, "channels": 3}
        info = {f"video.{name}": value for name, value in video.items()}
        return {
            "dtype": "video",
            "shape": [height, width, 3],
            "names": ["height", "width", "channels"],
            "info": info | {"has_audio": False, "is_depth_map": False},
        }

    def finish(self, robot: str | None) -> None:
        self._write_waiting()
        info = {
            "codebase_version": "v3.0",
            "robot_type": robot,
            "total_episodes": self._episodes,
            "total_frames": self._frames,
            "total_tasks": len(self._tasks),
            "chunks_size": _FILES_PER_CHUNK,
            "data_files_size_in_mb": _DATA_MB,
            "video_files_size_in_mb": _VIDEO_MB,
            "fps": self._fps,
            "splits": {"train": f"0:{self._episodes}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH if self._videos else None,
            "features": self._described,
        }
        stats = {name: running.result() for name, running in self._value_stats.items()}
        stats |= {name: running.result() for name, running in self._picture_stats.items()}
        for name, content in (("info", info), ("stats", stats)):
            (self._root / f"meta/{name}.json").write_text(json.dumps(content, indent=4))
        self._parquet.write_table(self._task_table(), self._root / "meta/tasks.parquet")

    def _task_table(self) -> Any:
        """LeRobot takes a task's sentence from the index of a pandas frame."""
        table = self._arrow.table(
            {"task_index": list(self._tasks.values()), "task": [*self._tasks]}
        )
        kinds = {"task_index": ("int64", "int64"), "task": ("unicode", "object")}
        columns = [
            {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype}
            | {"metadata": None}
            for name, (kind, dtype) in kinds.items()
        ]
        frame = {"index_columns": ["task"], "column_indexes": [], "columns": columns}
        return table.replace_schema_metadata({"pandas": json.dumps(frame)})


def write_lerobot(
    job: Job,
    mapped: Mapping[str, object],
    task: str | None,
    drawing: Drawing | None,
    crf: float | None,
    fps: float | None,
) -> None:
    """Only one episode's values are in memory at a time, and only a few of its pictures."""
    features = _Features(job, mapped, drawing, fps)
    with ExitStack() as stack:
        writer = _Writer(job, features, crf, stack)
        for episode in job.one_by_one():
            require_every_step(episode, "LeRobot")
            if (first := features.first_step(episode)) < episode.length:
                writer.add(episode, first, task)
        writer.finish(env_name(job.episodes[0]))


def _tasks(job: Job, episode: Episode, default: str | None) -> list[str]:
    """Each step's task: its key "task", or else the label, ``default``, or the env's name."""
    has_own = _TASK in job.schema and _TASK in episode and episode.schema[_TASK].encoding == "json"
    tasks = episode[_TASK].tolist() if has_own else [None] * episode.length
    label = job.labels_of(episode).get("task", without_places(default))
    if label is None and None in tasks:
        label = env_name(episode) or "unknown"
        job.lose(f"episodes with no label 'task' have the task {label!r}: pass task= or --task")
    cleaned = {text: str(without_places(text)) for text in set(map(str, tasks))}
    return [str(label) if task is None else cleaned[str(task)] for task in tasks]
