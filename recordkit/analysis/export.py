"""Writes chosen episodes in other formats."""

from __future__ import annotations

import csv
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recordkit.analysis.episode import Episode, OverlayOption
from recordkit.analysis.pictures import choose_camera, run_of
from recordkit.dtypes import Array, Key, as_key, key_name, matches
from recordkit.errors import InputError, one_of, warn
from recordkit.names import replace
from recordkit.store.compact import compact
from recordkit.video.clip import write_clip
from recordkit.video.encoder import Encoding, Frame
from recordkit.video.overlay import Overlay, as_overlay

FORMATS = ("mp4", "gif", "png", "npz", "csv", "tensordict", "minari", "recording")
_CSV_VALUES = 256
Progress = Callable[[int, int], object]


def export(
    episodes: Episode | Iterable[Episode],
    output: str | os.PathLike[str],
    format: str | None = None,
    *,
    force: bool = False,
    camera: str | None = None,
    overlay: OverlayOption = True,
    keys: Sequence[Any] | None = None,
    compress: Sequence[Any] | None = None,
    progress: Progress | None = None,
) -> Path:
    """Write episodes to ``output``, in bounded memory, and return its path.

    It appears only when whole.

    Args:
        format: ``"mp4"``, ``"gif"``, ``"png"``, ``"npz"``, ``"csv"``, ``"tensordict"``,
            ``"minari"`` or ``"recording"``. By default the suffix of ``output``. With that suffix,
            the episodes go into one file; without it, MP4 and GIF give a folder with a file for
            each.
        force: replace ``output`` if it exists.
        camera, overlay: for pictures.
        keys: for data, the keys to write, each with its counterpart under ``"next"``.
        compress: for a recording, the keys to compress. By default, those that were.
        progress: called with the episodes done and their total.
    """
    chosen = [episodes] if isinstance(episodes, Episode) else episodes
    chosen = chosen if isinstance(chosen, Sequence) else list(chosen)
    target = Path(output).expanduser().absolute()
    format = format or target.suffix[1:].lower() or None
    one_of("format", format, FORMATS)
    if not len(chosen):
        raise InputError("There are no episodes to export. Loosen the filter.")
    _check_target(chosen, target, force)
    patterns = None if keys is None else [as_key(key) for key in keys]
    counted = _Counted(chosen, progress)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch:
        draft = Path(scratch, target.name)
        if format in ("mp4", "gif", "png"):
            _write_pictures(counted, draft, format, camera, as_overlay(overlay))
        elif format == "recording":
            squeezed = None if compress is None else [as_key(key) for key in compress]
            compact(counted, draft, _selected(chosen, patterns), squeezed)
        elif format == "minari":
            from recordkit.analysis.minari import write_minari

            write_minari(counted, draft, target, _selected(chosen, patterns))
        else:
            writers = {"npz": _write_npz, "csv": _write_csv, "tensordict": _write_tensordict}
            writers[str(format)](counted, draft, _selected(chosen, patterns))
        if target.is_dir() or (target.exists() and draft.is_dir()):
            shutil.move(target, Path(scratch, ".replaced"))
        replace(draft, target)
    return target


def _check_target(episodes: Sequence[Episode], target: Path, force: bool) -> None:
    real = target.resolve()
    by_recording = {episode._shard.path.parent: episode for episode in episodes}
    for folder, episode in by_recording.items():
        source, run = folder.resolve(), run_of(episode)
        holds_clips = (
            run is not None and real.is_relative_to(run.resolve() / "videos") and real.exists()
        )
        if real.is_relative_to(source) or source.is_relative_to(real) or holds_clips:
            raise InputError(
                f"{target} overlaps the source, {folder}, which an export never changes."
            )
    if Path.cwd().resolve().is_relative_to(real):
        raise InputError(f"{target} holds the working directory. Name a new file or folder.")
    if os.path.lexists(target) and not force:
        raise FileExistsError(f"{target} exists. Choose another name, or replace it with --force.")


class _Counted:
    """Episodes, reporting progress as a writer takes them."""

    def __init__(self, episodes: Sequence[Episode], progress: Progress | None) -> None:
        self.all, self._progress = episodes, progress or (lambda done, total: None)

    def __iter__(self) -> Iterator[Episode]:
        for done, episode in enumerate(self.all):
            self._progress(done, len(self.all))
            yield episode
        self._progress(len(self.all), len(self.all))


def _selected(episodes: Sequence[Episode], patterns: list[Key] | None) -> dict[Key, Any]:
    """The wanted keys that any episode has, each with a column that gives its dtype and shape."""
    found: dict[Key, Any] = {}
    for shard in {episode._shard.path: episode._shard for episode in episodes}.values():
        for (table, key), column in shard.columns.items():
            if table != "ends" and (patterns is None or matches(key, patterns)):
                found.setdefault(key, column)
    for pattern in patterns or ():
        if not any(matches(key, [pattern]) for key in found):
            present = ", ".join(map(key_name, _selected(episodes, None)))
            raise InputError(f"There is no key {key_name(pattern)!r}. The keys are: {present}.")
    return found


def _write_pictures(
    episodes: _Counted, draft: Path, format: str, camera: str | None, overlay: Overlay | None
) -> None:
    from PIL import Image

    from recordkit.video.gif import write_gif

    def write(path: Path, frames: Iterator[Frame], fps: float) -> None:
        if format == "mp4":
            write_clip(path, frames, fps, Encoding())
        elif format == "gif":
            with path.open("wb") as file:
                write_gif(file, frames, fps)
        else:
            path.mkdir()
            for index, frame in enumerate(frames):
                Image.fromarray(frame).save(path / f"{index:06d}.png", compress_level=1)

    if format != "png" and draft.suffix.lower() == f".{format}":
        frames = (
            f for each in episodes for f in each._frames(choose_camera(each, camera), overlay)
        )
        write(
            draft, _same_size(frames), episodes.all[0]._fps(choose_camera(episodes.all[0], camera))
        )
        return
    draft.mkdir()
    for number, episode in enumerate(episodes):
        chosen = choose_camera(episode, camera)
        name = f"{number:04d}_{episode.id}" + ("" if format == "png" else f".{format}")
        write(draft / name, episode._frames(chosen, overlay), episode._fps(chosen))


def _same_size(frames: Iterator[Frame]) -> Iterator[Frame]:
    shape = None
    for frame in frames:
        if frame.shape != (shape := shape or frame.shape):
            raise InputError("The episodes' pictures differ in size. Export to a folder instead.")
        yield frame


def _pieces(episode: Episode, key: Key, column: Any) -> Iterator[Array]:
    """A key's values in bounded pieces, masked where the episode lacks them."""
    for piece in episode._pieces():
        if key in episode:
            values = episode._read(key, piece)
            if values.shape[1:] != column.shape or values.dtype != column.numpy_dtype:
                raise InputError(
                    f"{key_name(key)!r} differs in shape or dtype between the episodes."
                )
            yield values
        else:
            count = len(range(len(episode._rows))[piece])
            yield np.ma.MaskedArray(np.zeros((count, *column.shape), column.numpy_dtype), True)


def _numeric(keys: dict[Key, Any], format: str) -> dict[Key, Any]:
    if texts := [key_name(key) for key, column in keys.items() if column.encoding == "json"]:
        warn(f"Left out of the {format} export, which holds numbers only: {', '.join(texts)}.")
    return {key: column for key, column in keys.items() if column.encoding != "json"}


def _write_npz(episodes: _Counted, draft: Path, keys: dict[Key, Any]) -> None:
    """One array per key with the episodes end to end, ``episode`` and ``step``, and
    ``present/<key>``.
    """
    keys, listed = _numeric(keys, "npz"), episodes.all
    total = sum(len(episode._rows) for episode in episodes)
    with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:

        def add(name: str, dtype: Any, shape: tuple[int, ...], pieces: Iterable[Array]) -> None:
            dtype = np.dtype(dtype if np.dtype(dtype).isbuiltin != 2 else np.float32)
            header = {"descr": dtype.str, "fortran_order": False, "shape": (total, *shape)}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array_header_2_0(file, header)
                for piece in pieces:
                    file.write(np.ma.filled(piece, 0).astype(dtype, copy=False).tobytes())

        taken = {key_name(key) for key in keys}
        own = {name: f"_{name}" if name in taken else name for name in ("episode", "step")}
        add(own["episode"], np.int64, (), (np.full(len(e._rows), n) for n, e in enumerate(listed)))
        add(own["step"], np.int64, (), (episode.steps for episode in listed))
        for key, column in keys.items():
            pieces = (piece for episode in listed for piece in _pieces(episode, key, column))
            add(key_name(key), column.numpy_dtype, column.shape, pieces)
            if not all(episode.present(key).all() for episode in listed):
                add(
                    f"present/{key_name(key)}",
                    bool,
                    (),
                    (episode.present(key) for episode in listed),
                )


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    text = value if isinstance(value, str) else json.dumps(value)
    return (
        f"'{text}"
        if text[:1] in ("=", "+", "-", "@", "\t", "\r") and isinstance(value, str)
        else text
    )


def _write_csv(episodes: _Counted, draft: Path, keys: dict[Key, Any]) -> None:
    if large := [key for key, column in keys.items() if np.prod(column.shape) > _CSV_VALUES]:
        warn(
            f"Left out of the CSV, having over {_CSV_VALUES} values a step: "
            f"{', '.join(map(key_name, large))}."
        )
    keys = {key: column for key, column in keys.items() if key not in large}
    names = [
        key_name((*key, *map(str, index))) if np.prod(column.shape) > 1 else key_name(key)
        for key, column in keys.items()
        for index in np.ndindex(column.shape)
    ]
    with draft.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(["episode", "env", "step", *map(_cell, names)])
        for episode in episodes:
            columns = [_pieces(episode, key, column) for key, column in keys.items()]
            for piece, *values in zip(episode._pieces(), *columns, strict=True):
                cells = [_cells(each) for each in values]
                for step, *row in zip(episode.steps[piece].tolist(), *cells, strict=True):
                    writer.writerow(
                        [episode.id, episode.env, step, *(c for part in row for c in part)]
                    )


def _cells(values: Array) -> list[list[Any]]:
    flat = np.ma.getdata(values).reshape(len(values), -1)
    if flat.dtype == object:
        texts = np.frompyfunc(_cell, 1, 1)(flat)
    else:  # numpy writes the shortest text that reads back as the same float32.
        texts = (flat.astype(np.float32) if flat.dtype.isbuiltin == 2 else flat).astype(str)
    return np.where(np.ma.getmaskarray(values).reshape(flat.shape), "", texts).tolist()  # type: ignore[no-any-return]


def _write_tensordict(episodes: _Counted, draft: Path, keys: dict[Key, Any]) -> None:
    from recordkit.store.tensordicts import write_memmap

    keys = _numeric(keys, "tensordict")
    whole = [key for key in keys if all(episode.present(key).all() for episode in episodes.all)]
    if partly := [key_name(key) for key in keys if key not in whole]:
        warn(f"Left out of the tensordict, because some steps lack them: {', '.join(partly)}.")
    write_memmap(episodes, sum(len(episode._rows) for episode in episodes.all), whole, draft)
