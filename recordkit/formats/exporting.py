"""Writes chosen episodes in other formats."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from recordkit._util.dtypes import Key, as_key, key_name, matches
from recordkit._util.names import replace
from recordkit.errors import InputError, one_of
from recordkit.formats.compact import compact
from recordkit.formats.tables import Counted, Progress, write_csv, write_npz, write_tensordict
from recordkit.reading.cameras import choose_camera, run_of
from recordkit.reading.episode import Episode, OverlayOption
from recordkit.video.clip import write_clip
from recordkit.video.encoder import Encoding, Frame
from recordkit.video.overlay import Overlay, as_overlay

FORMATS = ("mp4", "gif", "png", "npz", "csv", "tensordict", "minari", "recording")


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
    counted = Counted(chosen, progress)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch:
        draft = Path(scratch, target.name)
        if format in ("mp4", "gif", "png"):
            _write_pictures(counted, draft, format, camera, as_overlay(overlay))
        elif format == "recording":
            squeezed = None if compress is None else [as_key(key) for key in compress]
            compact(counted, draft, _selected(chosen, patterns), squeezed)
        elif format == "minari":
            from recordkit.formats.minari import write_minari

            write_minari(counted, draft, target, _selected(chosen, patterns))
        else:
            writers = {"npz": write_npz, "csv": write_csv, "tensordict": write_tensordict}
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
    episodes: Counted, draft: Path, format: str, camera: str | None, overlay: Overlay | None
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
