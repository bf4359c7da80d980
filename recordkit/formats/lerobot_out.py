"""Writes a LeRobotDataset of version 3, with pyarrow and PyAV alone."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array
from recordkit._secrets import without_places
from recordkit.errors import InputError, require
from recordkit.formats import notes, roles
from recordkit.formats.job import Job
from recordkit.formats.lerobot_features import TASK, Features
from recordkit.formats.lerobot_stats import PictureStats, ValueStats
from recordkit.pictures.encoder import Encoding, Frame, Mp4Writer, open_mp4
from recordkit.reading.episode import Episode
from recordkit.replay.drawn import Drawing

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

    def __init__(self, job: Job, features: Features, crf: float | None, stack: ExitStack) -> None:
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
        self._value_stats: dict[str, ValueStats] = defaultdict(ValueStats)
        self._picture_stats: dict[str, PictureStats] = defaultdict(PictureStats)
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
        first, episode_stats = series.file.frames if series.file else 0, PictureStats()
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
    features = Features(job, mapped, drawing, fps)
    with ExitStack() as stack:
        writer = _Writer(job, features, crf, stack)
        for episode in job.one_by_one():
            roles.require_every_step(episode, "LeRobot")
            if (first := features.first_step(episode)) < episode.length:
                writer.add(episode, first, task)
        writer.finish(roles.env_name(job.episodes[0]))


def _tasks(job: Job, episode: Episode, default: str | None) -> list[str]:
    """Each step's task: its key "task", or else the label, ``default``, or the env's name."""
    has_own = TASK in job.schema and TASK in episode and episode.schema[TASK].encoding == "json"
    tasks = episode[TASK].tolist() if has_own else [None] * episode.length
    label = job.labels_of(episode).get("task", without_places(default))
    if label is None and None in tasks:
        label = roles.env_name(episode) or "unknown"
        job.lose(f"episodes with no label 'task' have the task {label!r}: pass task= or --task")
    cleaned = {text: str(without_places(text)) for text in set(map(str, tasks))}
    return [str(label) if task is None else cleaned[str(task)] for task in tasks]
