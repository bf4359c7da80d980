"""Reads a LeRobotDataset of version 3 or 2, from a local folder."""

from __future__ import annotations

import io
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, Key, key_name
from recordkit.errors import FormatError, RecordkitError, require
from recordkit.formats.dataset import ArrayRows, Dataset, Rows, Trajectory
from recordkit.pictures.colours import converter

OWN_COLUMNS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_FLAGS = ("next.done", "next.truncated")
_TAKEN = ("action", "reward", "done", "terminated", "truncated", "next")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except RecordkitError:
        raise
    except (OSError, ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
        problem = f"{type(error).__name__}: {error}"
        raise FormatError(f"{path} is damaged, or not as LeRobot writes it ({problem}).") from error


def _key(feature: str) -> Key:
    """A feature's key in a recording, without any ``next``."""
    if feature == "observation.state":
        return ("observation",)
    if feature.startswith("action."):
        return ("action", feature.removeprefix("action."))
    name = re.sub(r"^(observation\.images?\.|observation\.|next\.)", "", feature)
    return (f"observation_{name}",) if feature.startswith("obs") and name in _TAKEN else (name,)


def _keys(features: Iterable[str]) -> dict[str, Key]:
    """Where two would get the same key, the later is named after its feature."""
    found: dict[str, Key] = {}
    for name in sorted(features, key=lambda name: not name.startswith("observation")):
        is_taken = any(
            key == _key(name) and other.startswith("next.") == name.startswith("next.")
            for other, key in found.items()
        )
        found[name] = (f"source_{name}",) if is_taken else _key(name)
    return found


class _Video:
    """A video file whose frames are read by time. Reading on from the latest needs no seek."""

    def __init__(self, path: Path, fps: float) -> None:
        import av

        self.path, self._half = path, 0.5 / fps
        self._errors = av.FFmpegError
        try:
            self.container: Any = av.open(f"file:{path}", format="mp4")
            self._stream: Any = self.container.streams.video[0]
        except (av.FFmpegError, IndexError) as error:
            raise FormatError(f"{path} is missing, cut short, or no video: {error}.") from error
        self._convert = converter(format="rgb24")
        self._frames: Iterator[Any] = iter(())
        self._frame: Any = None

    def at(self, time: float) -> Array:
        frame = self._frame
        try:
            if frame is None or not -self._half < time - frame.time < 2:
                self.container.seek(int(time / self._stream.time_base + 0.5), stream=self._stream)
                self._frames, frame = self.container.decode(self._stream), None
            while frame is None or frame.time < time - self._half:
                frame = next(self._frames)
        except (StopIteration, self._errors):
            frame = None
        self._frame = frame
        if frame is None or abs(frame.time - time) > self._half:
            raise FormatError(f"{self.path} has no frame at {time:.3f} s, where a step needs one.")
        return np.asarray(self._convert(frame).to_ndarray())


class _Frames(Rows):
    """Rows of pictures, which ``decode`` makes one at a time."""

    def __init__(self, name: str, count: int, shape: tuple[int, ...], decode: Any) -> None:
        self.shape, self.dtype = (count, *shape), np.dtype(np.uint8)
        self._name, self._decode = name, decode

    def read(self, start: int, stop: int) -> Array:
        rows = range(start, min(stop, len(self)))
        frames = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for index, row in enumerate(rows):
            if (frame := self._decode(row)).shape != self.shape[1:]:
                raise FormatError(f"{self._name} is {frame.shape}, and not {self.shape[1:]}.")
            frames[index] = frame
        return frames


class _Reader:
    """The reader of a LeRobot folder.

    It holds one parquet file open, with the row groups of one episode, and one video a camera.
    """

    def __init__(self, root: Path, stack: ExitStack) -> None:
        self._parquet = require("pyarrow.parquet", "lerobot")
        self._root = root
        self.info = info = json.loads((root / "meta/info.json").read_bytes())
        self.fps, self.features = float(info["fps"]), dict(info["features"])
        self.version = str(info["codebase_version"])
        if self.version[:2] not in ("v2", "v3") or not 0 < self.fps < math.inf:
            raise FormatError(f"{root} is LeRobot {self.version} at {self.fps} fps: not v2 or v3.")
        if "action" not in self.features and not any(
            n.startswith("action.") for n in self.features
        ):
            raise FormatError(f"{root} has no actions. Its features are: {list(self.features)}.")
        self.keys = _keys(self.features)
        self.episodes = self._list_episodes()
        self._file: tuple[Path | None, Any, Array] = (None, None, np.zeros(0))
        self._groups: tuple[Any, Any] = (None, None)
        self._videos: dict[str, _Video] = {}
        stack.callback(self._close)

    def _close(self) -> None:
        for video in self._videos.values():
            video.container.close()
        if self._file[1] is not None:
            self._file[1].close()

    def _list_episodes(self) -> list[dict[str, Any]]:
        if self.version.startswith("v2"):
            lines = (self._root / "meta/episodes.jsonl").read_bytes().splitlines()
            found = [json.loads(line) for line in lines if line.strip()]
        else:
            found = []
            for path in sorted(self._root.glob("meta/episodes/*/*.parquet")):
                names = self._parquet.read_schema(path).names
                wanted = [name for name in names if not name.startswith("stats/")]
                found += self._parquet.read_table(path, columns=wanted).to_pylist()
        if len(found) != self.info.get("total_episodes", len(found)):
            raise FormatError(
                f"{self._root} should have {self.info['total_episodes']} episodes, but lists "
                f"{len(found)}. It may be a partial download."
            )
        return sorted(found, key=lambda each: int(each["episode_index"]))

    def _path(self, template: str, episode: dict[str, Any], prefix: str, **more: str) -> Path:
        number = int(episode["episode_index"])
        fields: dict[str, Any] = {"episode_index": number, **more}
        fields["episode_chunk"] = number // int(self.info.get("chunks_size") or 1000)
        fields |= {name: episode.get(f"{prefix}/{name}") for name in ("chunk_index", "file_index")}
        name = re.sub(
            r"\{(\w+)(?::(0\dd))?\}", lambda it: format(fields[it[1]], it[2] or ""), template
        )
        # Links are left alone, since a downloaded dataset is made of them.
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise FormatError(f"{self._root} names a file outside itself: {name!r:.200}.")
        return self._root / name

    def _table(self, episode: dict[str, Any]) -> Any:
        path = self._path(self.info["data_path"], episode, "data")
        with _reading(path):
            if self._file[0] != path:
                file = self._parquet.ParquetFile(path)
                sizes = [file.metadata.row_group(at).num_rows for at in range(file.num_row_groups)]
                numbers = file.read(["episode_index"]).column(0).to_numpy()
                self._file, self._edges = (path, file, numbers), np.cumsum([0, *sizes])
            _, file, numbers = self._file
            rows = (numbers == episode["episode_index"]).nonzero()[0]
            if len(rows) != episode["length"] or rows[-1] - rows[0] >= len(rows):
                raise FormatError(
                    f"Episode {episode['episode_index']} should have {episode['length']} rows in "
                    f"one piece, but {path} has {len(rows)}."
                )
            first, last = (self._edges.searchsorted(rows[[0, -1]], "right") - 1).tolist()
            if self._groups[0] != (path, first, last):
                self._groups = ((path, first, last), file.read_row_groups(range(first, last + 1)))
            return self._groups[1].slice(rows[0] - self._edges[first], len(rows))

    def trajectory(self, index: int) -> Trajectory:
        episode = self.episodes[index]
        found, table = Trajectory(int(episode["length"])), self._table(episode)
        ends = {}
        with _reading(self._root):
            if (np.diff(table["timestamp"].to_numpy()) <= 0).any():
                raise FormatError(f"The rows of episode {index} of {self._root} are out of order.")
            for name in [name for name in self.features if name not in OWN_COLUMNS]:
                rows, key = self._rows(name, episode, table), self.keys[name]
                if rows is None:
                    found.left_out.append(name)
                elif name in _FLAGS:
                    flags = rows.read(0, len(rows))
                    ends[name] = bool(flags[-1].any())
                    if flags[:-1].any():  # A demonstration may go on after its success.
                        found.outputs[(f"source_{key[0]}",)] = rows
                elif name.startswith("observation"):
                    found.observe(key, rows)
                    found.observation_keys.append(key)
                else:
                    (found.outputs if name.startswith("next.") else found.inputs)[key] = rows
            found.is_terminated = ends.get("next.done", False) and not ends.get("next.truncated")
            found.labels = json.loads(episode.get("labels") or "{}")
            if tasks := episode.get("tasks"):
                found.labels = {"task": "; ".join(map(str, tasks))} | found.labels
        return found

    def _rows(self, name: str, episode: dict[str, Any], table: Any) -> Rows | None:
        feature, count = self.features[name], table.num_rows
        shape = tuple(map(int, feature["shape"]))
        if feature["dtype"] == "video":
            times = table["timestamp"].to_numpy().astype(np.float64)
            if self.version.startswith("v3"):
                times += episode[f"videos/{name}/from_timestamp"]
            path = self._path(self.info["video_path"], episode, f"videos/{name}", video_key=name)
            about = (feature.get("info") or {}) | (feature.get("video_info") or {})
            if about.get("is_depth_map") or about.get("video.is_depth_map"):
                return None
            size = shape[1:] if shape[0] in (1, 3) and shape[2] > 3 else shape[:2]
            return _Frames(name, count, (*size, 3), lambda row: self._at(name, path, times[row]))
        column = table[name]
        if feature["dtype"] == "image":
            first = _picture(column[0])
            frames = _Frames(name, count, first.shape, lambda row: _picture(column[row]))
            frames.dtype = first.dtype
            return frames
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

    def _at(self, name: str, path: Path, time: float) -> Array:
        video = self._videos.get(name)
        if video is None or video.path != path:
            if video is not None:
                self._videos.pop(name).container.close()
            video = self._videos[name] = _Video(path, self.fps)
        return video.at(float(time))


def _picture(cell: Any) -> Array:
    from PIL import Image

    try:
        return np.asarray(Image.open(io.BytesIO(cell["bytes"].as_py()), formats=["PNG", "JPEG"]))
    except (OSError, TypeError) as error:
        raise FormatError(f"A picture in the dataset's parquet is damaged: {error}.") from error


def _names(feature: dict[str, Any]) -> list[str] | None:
    names = feature.get("names")
    if isinstance(names, dict):  # As in {"motors": [...]}.
        names = next(iter(names.values()), None)
    fits = isinstance(names, list) and [len(names)] == list(feature["shape"])
    return list(map(str, names or ())) if fits else None


def read_lerobot(root: Path, stack: ExitStack) -> Dataset:
    with _reading(root / "meta"):
        reader = _Reader(root, stack)
        features = reader.features
        names = {key_name(reader.keys[name]): _names(feature) for name, feature in features.items()}
        header = {
            "env": reader.info.get("robot_type"),
            "fps": reader.fps,
            "names": {name: listed for name, listed in names.items() if listed},
        }
        videos = tuple(
            reader.keys[name] for name, each in features.items() if each["dtype"] == "video"
        )
        layouts = {
            ".".join(reader.keys[name]): "HWC"
            for name, feature in features.items()
            if feature["dtype"] in ("video", "image")
        }
        lengths = [int(each["length"]) for each in reader.episodes]
    return Dataset(f"LeRobot {reader.version}", lengths, reader.trajectory, header, videos, layouts)
