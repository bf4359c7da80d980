"""Reads a LeRobotDataset of version 3 or 2, from a local folder."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, Key, key_name
from recordkit.errors import FormatError, require
from recordkit.formats import layouts, notes
from recordkit.formats.dataset import (
    ArrayRows,
    Dataset,
    PictureRows,
    ReadOptions,
    Rows,
    Trajectory,
    as_format_error,
    decoded_picture,
)
from recordkit.pictures.colours import converter

OWN_COLUMNS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_FIELD = re.compile(r"\{(\w+)(?::(0\dd))?\}")  # In the template of a path.
_PICTURES = ("video", "image")
_KINDS = {str: "text", dict: "an object", list: "a list", int | float: "a number"}


def _reading(path: Path) -> AbstractContextManager[None]:
    errors = OSError, ValueError, LookupError, TypeError, AttributeError
    return as_format_error(f"{path} is damaged, or not as LeRobot writes it", *errors)


def _entry(tree: object, name: str, kind: Any, where: str) -> Any:
    value = tree.get(name) if isinstance(tree, dict) else None
    if not isinstance(value, kind):
        raise FormatError(f"In {where}, {name!r} must be {_KINDS[kind]}, but is {value!r:.100}.")
    return value


def _source_key(name: str, is_picture: bool) -> Key:
    """A feature's key as ``layouts`` knows it. openpi's features lack the "observation." prefix."""
    group, _, rest = name.partition(".")
    if name in ("observation.state", "state"):
        return ("observation",)
    if rest and group in ("observation", "action", "actions", "next"):
        return (group, re.sub(r"^images?\.", "", rest))
    return ("observation", name) if is_picture else (name,)


def _names(feature: dict[str, Any]) -> list[str] | None:
    """The names of a feature's entries. LeRobot has a list, lists by group, or their positions."""
    names = feature.get("names")
    if isinstance(names, dict) and all(type(at) is int for at in names.values()):
        names = sorted(names, key=names.__getitem__)
    groups = names.values() if isinstance(names, dict) else names if isinstance(names, list) else ()
    nested = (group if isinstance(group, list) else [group] for group in groups)
    listed = [str(name) for group in nested for name in group]
    return listed if [len(listed)] == feature["shape"] else None


class _Video:
    """A video file whose frames are read by time. Reading on from the last frame needs no seek."""

    def __init__(self, path: Path, fps: float) -> None:
        import av

        self.path, self._errors = path, av.FFmpegError
        if not path.exists():
            raise FormatError(
                f"{path} is missing. Download the videos, or leave the cameras out with keys= or "
                "--key."
            )
        with as_format_error(f"{path} is cut short, or no video", av.FFmpegError, IndexError):
            self.container: Any = av.open(f"file:{path}", format="mp4")
            self._stream: Any = self.container.streams.video[0]
        # Joining videos leaves their average rate a little off.
        own_rate = float(self._stream.average_rate or fps)
        self.rate = fps if math.isclose(own_rate, fps, rel_tol=0.01) else own_rate
        self.seconds, self._half_frame = self._stream.frames / self.rate, 0.5 / self.rate
        self._convert = converter(format="rgb24")
        self._frames: Iterator[Any] = iter(())
        self._frame: Any = None

    def at(self, time: float) -> Array:
        frame = self._frame
        try:
            if frame is None or not -self._half_frame < time - frame.time < 2:
                self.container.seek(int(time / self._stream.time_base + 0.5), stream=self._stream)
                self._frames, frame = self.container.decode(self._stream), None
            while frame is None or frame.time < time - self._half_frame:
                frame = next(self._frames)
        except (StopIteration, self._errors):
            frame = None
        self._frame = frame
        if frame is None or abs(frame.time - time) > self._half_frame:
            raise FormatError(f"{self.path} has no frame at {time:.3f} s, where a step needs one.")
        return np.asarray(self._convert(frame).to_ndarray())


class _DataFile:
    """An open parquet file of steps, which keeps the row groups that it read last."""

    def __init__(self, path: Path) -> None:
        self.path, self.file = path, require("pyarrow.parquet", "lerobot").ParquetFile(path)
        groups = map(self.file.metadata.row_group, range(self.file.num_row_groups))
        self._edges = np.cumsum([0, *(group.num_rows for group in groups)])
        self._episode_of_row = self.file.read(["episode_index"]).column(0).to_numpy()
        self._read_groups = functools.lru_cache(1)(self.file.read_row_groups)

    def table(self, episode: dict[str, Any]) -> Any:
        rows = (self._episode_of_row == episode["episode_index"]).nonzero()[0]
        if len(rows) != episode["length"] or rows[-1] - rows[0] >= len(rows):
            raise FormatError(
                f"Episode {episode['episode_index']} should have {episode['length']} rows in "
                f"one piece, but {self.path} has {len(rows)}."
            )
        first, last = (self._edges.searchsorted(rows[[0, -1]], "right") - 1).tolist()
        groups = self._read_groups(range(first, last + 1))
        return groups.slice(rows[0] - self._edges[first], len(rows))


class _Reader:
    """The reader of a LeRobot folder. It keeps one data file open, and a video for each camera."""

    def __init__(self, root: Path, stack: ExitStack, options: ReadOptions) -> None:
        self._parquet = require("pyarrow.parquet", "lerobot")
        self._root, where = root, str(root / "meta/info.json")
        with _reading(root / "meta/info.json"):
            self.info = info = json.loads((root / "meta/info.json").read_bytes())
        self.fps = float(_entry(info, "fps", int | float, where))
        self.version = _entry(info, "codebase_version", str, where)
        if self.version[:2] not in ("v2", "v3"):
            raise FormatError(f"In {where}, 'codebase_version' is {self.version}: not v2 or v3.")
        if not 0 < self.fps < math.inf:
            raise FormatError(f"In {where}, 'fps' must be above 0, but is {self.fps}.")
        _entry(info, "data_path", str, where)
        self._features = _entry(info, "features", dict, where)
        self._keys: dict[str, Key] = {}
        for name in sorted(self._features, key=lambda name: name != "observation.state"):
            feature, within = self._features[name], f"the feature {name!r} of {where}"
            dtype = _entry(feature, "dtype", str, within)
            if not all(type(side) is int for side in _entry(feature, "shape", list, within)):
                raise FormatError(f"In {within}, 'shape' must be a list of whole numbers.")
            if dtype == "video":
                _entry(info, "video_path", str, where)
            key = _source_key(key_name(options.renamed((name,))), dtype in _PICTURES)
            if name not in OWN_COLUMNS:
                self._keys[name] = (f"source_{name}",) if key in self._keys.values() else key
        self.episodes = self._list_episodes()
        counts = {"total_episodes": len(self.episodes)} | info
        if (total := _entry(counts, "total_episodes", int | float, where)) != len(self.episodes):
            raise FormatError(
                f"In {where}, 'total_episodes' is {total}, but {len(self.episodes)} are listed. It "
                "may be a partial download."
            )
        self._data: _DataFile | None = None
        self._videos: dict[str, _Video] = {}
        stack.callback(self._close)

    def _close(self) -> None:
        for video in self._videos.values():
            video.container.close()
        if self._data is not None:
            self._data.file.close()

    def _lines(self, name: str) -> list[dict[str, Any]]:
        with _reading(self._root / name):
            lines = (self._root / name).read_bytes().splitlines()
            return [dict(json.loads(line)) for line in lines if line.strip()]

    def _list_episodes(self) -> list[dict[str, Any]]:
        episodes = self._lines("meta/episodes.jsonl") if self.version.startswith("v2") else []
        for path in [] if episodes else sorted(self._root.glob("meta/episodes/*/*.parquet")):
            with _reading(path):
                names = self._parquet.read_schema(path).names
                wanted = [name for name in names if not name.startswith("stats/")]
                episodes += self._parquet.read_table(path, columns=wanted).to_pylist()
        return sorted(episodes, key=lambda episode: int(episode["episode_index"]))

    @functools.cached_property
    def _tasks(self) -> dict[int, str]:
        if self.version.startswith("v2"):
            return {line["task_index"]: line["task"] for line in self._lines("meta/tasks.jsonl")}
        # The sentences are the index of a pandas frame, whose column may have any name.
        columns = self._parquet.read_table(self._root / "meta/tasks.parquet").to_pydict()
        return dict(zip(columns.pop("task_index"), [*columns.values()][-1], strict=True))

    def _path(self, template: str, episode: dict[str, Any], prefix: str, **more: str) -> Path:
        number = int(episode["episode_index"])
        fields: dict[str, object] = {"episode_index": number, **more}
        fields["episode_chunk"] = number // int(self.info.get("chunks_size") or 1000)
        fields |= {name: episode.get(f"{prefix}/{name}") for name in ("chunk_index", "file_index")}
        name = _FIELD.sub(lambda match: format(fields[match[1]], match[2] or ""), template)
        # Links are left alone, since a downloaded dataset is made of them.
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise FormatError(f"{self._root} names a file outside itself: {name!r:.200}.")
        return self._root / name

    def trajectory(self, index: int) -> Trajectory:
        episode, where = self.episodes[index], f"episode {index} of {self._root}"
        path = self._path(self.info["data_path"], episode, "data")
        with _reading(path):
            if self._data is None or self._data.path != path:
                self._data = _DataFile(path)
            table = self._data.table(episode)
        with _reading(self._root):
            if (np.diff(table["timestamp"].to_numpy()) <= 0).any():
                raise FormatError(f"The rows of {where} are out of order.")
            columns = {name: self._rows(name, episode, table) for name in self._keys}
            arrays = {self._keys[name]: rows for name, rows in columns.items() if rows is not None}
            trajectory = layouts.trajectory(arrays, str(self._root))
            trajectory.left_out += [name for name, rows in columns.items() if rows is None]
            self._describe(trajectory, arrays)
            trajectory.labels = json.loads(episode.get("labels") or "{}")
            if tasks := episode.get("tasks"):
                trajectory.labels = {"task": "; ".join(map(str, tasks))} | trajectory.labels
            numbers = table["task_index"].to_pylist() if "task_index" in table.schema.names else []
            if len(set(numbers)) > 1:
                sentences = [self._tasks[number] for number in numbers]
                trajectory.inputs["task",] = ArrayRows(np.array(sentences))
        return notes.apply(notes.parse(episode.get(notes.NAME), where), trajectory, {}, where)

    def _describe(self, trajectory: Trajectory, arrays: dict[Key, Rows]) -> None:
        places = layouts.places(arrays)
        features = {
            places[key].key: self._features[name]
            for name, key in self._keys.items()
            if key in arrays
        }
        pictures = [list(key) for key, feature in features.items() if feature["dtype"] in _PICTURES]
        trajectory.videos = [
            key for key, feature in features.items() if feature["dtype"] == "video"
        ]
        names = {key_name(key): _names(feature) for key, feature in features.items()}
        trajectory.header = {
            "env": self.info.get("robot_type"),
            "fps": self.fps,
            "names": {name: entries for name, entries in names.items() if entries},
            "keys": {"pictures": pictures, "picture_layouts": ["HWC"] * len(pictures)},
        }

    def _rows(self, name: str, episode: dict[str, Any], table: Any) -> Rows | None:
        feature, count = self._features[name], table.num_rows
        shape = tuple(feature["shape"])
        if feature["dtype"] == "video":
            about = (feature.get("info") or {}) | (feature.get("video_info") or {})
            if about.get("is_depth_map") or about.get("video.is_depth_map"):
                return None
            size = shape[1:] if shape[0] in (1, 3) and shape[2] > 3 else shape[:2]
            path = self._path(self.info["video_path"], episode, f"videos/{name}", video_key=name)
            ends = (f"videos/{name}/from_timestamp", f"videos/{name}/to_timestamp")
            span = [episode[end] for end in ends] if self.version.startswith("v3") else None
            decode = functools.partial(self._frame, name, path, span, table["timestamp"].to_numpy())
            return PictureRows(name, count, np.empty((*size, 3), np.uint8), decode)
        column = table[name]
        if feature["dtype"] == "image":

            def picture(row: int) -> Array:
                return decoded_picture(name, column[row]["bytes"].as_py() or b"")

            return PictureRows(name, count, picture(0), picture)
        if feature["dtype"] == "string":
            return ArrayRows(np.array(column.to_pylist(), str))
        flat = column.combine_chunks()
        flat = getattr(flat, "storage", flat)
        while hasattr(flat, "flatten") and hasattr(flat.type, "value_type"):
            flat = flat.flatten()
        values = flat.to_numpy(zero_copy_only=False)
        if values.dtype.hasobject:
            return None
        if values.size != count * math.prod(shape):
            raise FormatError(f"{name} has {values.size} values, not {count} rows of {shape}.")
        is_index = shape == (1,) and values.dtype.kind in "iub"
        return ArrayRows(values.reshape(count, *(() if is_index else shape)))

    def _frame(
        self, name: str, path: Path, span: list[float] | None, times: Array, row: int
    ) -> Array:
        """``span`` is the episode's seconds in the video, or None if it has the whole file (v2)."""
        video = self._videos.get(name)
        if video is None or video.path != path:
            if video is not None:
                self._videos.pop(name).container.close()
            video = self._videos[name] = _Video(path, self.fps)
        start, stop = span or (0, video.seconds)
        # LeRobot encodes a frame for each row, at an even rate, whatever the rows' own times are.
        if (frames := round((stop - start) * video.rate)) == len(times):
            return video.at(start + row / video.rate)
        if not 0 <= round(float(times[row]) * video.rate) < frames:
            raise FormatError(
                f"{path} has {frames} frames for an episode of {len(times)} steps, and none at "
                f"{times[row]:.3f} s, where a step needs one."
            )
        return video.at(start + float(times[row]))


def read_lerobot(root: Path, stack: ExitStack, options: ReadOptions) -> Dataset:
    with _reading(root / "meta"):
        reader = _Reader(root, stack, options)
        lengths = [int(episode["length"]) for episode in reader.episodes]
    return Dataset(f"LeRobot {reader.version}", lengths, reader.trajectory)
