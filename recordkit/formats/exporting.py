"""Writes chosen episodes in other formats."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from recordkit._util.dtypes import Key, key_name, key_names, matches
from recordkit._util.names import replace
from recordkit.errors import InputError, one_of
from recordkit.formats.compact import write_recording
from recordkit.formats.csv import write_csv
from recordkit.formats.job import Job, Progress
from recordkit.formats.npz import write_npz
from recordkit.formats.pictures import write_pictures
from recordkit.formats.tensordict import write_tensordict
from recordkit.reading.cameras import OverlayOption, run_of
from recordkit.reading.drawn import Drawing, MakeEnv, Size
from recordkit.reading.episode import Episode
from recordkit.reading.header import find_group
from recordkit.reading.recording import Recording
from recordkit.simulation.poses import State
from recordkit.store.format import KeyInfo
from recordkit.video.overlay import as_overlay

_PICTURES = ("mp4", "gif", "png")
FORMATS = (*_PICTURES, "npz", "csv", "tensordict", "minari", "recording")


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
    make_env: MakeEnv | None = None,
    state: State | None = None,
    size: Size | None = None,
) -> Path:
    """Write episodes to ``output``, in bounded memory, and return its path.

    It appears only when whole. Every format of data keeps the labels.

    Args:
        format: ``"mp4"``, ``"gif"``, ``"png"``, ``"npz"``, ``"csv"``, ``"tensordict"``,
            ``"minari"`` or ``"recording"``. By default the suffix of ``output``. With that suffix,
            the episodes go into one file; without it, MP4 and GIF give a folder with a file for
            each.
        force: replace ``output`` if it exists.
        camera, overlay: for pictures.
        make_env, state, size: for pictures that are drawn afterwards, as in ``Episode.camera``.
        keys: for data, the keys to write, each with its counterpart under ``"next"``.
        compress: for a recording, the keys to compress. By default, those that were.
        progress: called with the episodes done, a fraction while one is drawn, and their total.
    """
    is_one = isinstance(episodes, Episode | Recording)
    chosen = Recording.join([episodes] if is_one else episodes)  # type: ignore[list-item,arg-type]
    target = Path(output).expanduser().absolute()
    format = format or target.suffix[1:].lower() or None
    one_of("format", format, FORMATS)
    if not len(chosen):
        raise InputError("There are no episodes to export. Loosen the filter.")
    _check_target(chosen, target, force)
    schema = _selected(chosen.schema, None if format in _PICTURES else keys)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch:
        draft = Path(scratch, target.name)
        job = Job(chosen, schema, draft, target, progress or (lambda done, total: None))
        if format in _PICTURES:
            with closing(Drawing(camera, make_env, state, size)) as drawing:
                write_pictures(job, format, drawing, as_overlay(overlay))
        elif format == "recording":
            write_recording(job, compress and [find_group(key, schema) for key in compress])
        elif format == "minari":
            from recordkit.formats.minari import write_minari

            write_minari(job)
        else:
            {"npz": write_npz, "csv": write_csv, "tensordict": write_tensordict}[str(format)](job)
        job.report(len(chosen))
        if target.is_dir() or (target.exists() and draft.is_dir()):
            shutil.move(target, Path(scratch, ".replaced"))
        replace(draft, target)
    return target


def _check_target(episodes: Recording, target: Path, force: bool) -> None:
    real = target.resolve()
    for folder in episodes.folders:
        source, run = folder.resolve(), run_of(folder)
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


def _selected(schema: dict[Key, KeyInfo], keys: Sequence[Any] | None) -> dict[Key, KeyInfo]:
    if keys is None:
        return schema
    patterns = [find_group(key, schema) for key in keys]
    for pattern in patterns:
        if not any(matches(key, [pattern]) for key in schema):
            present = ", ".join(key_names(schema).values())
            raise InputError(f"There is no key {key_name(pattern)!r}. The keys are: {present}.")
    return {key: info for key, info in schema.items() if matches(key, patterns)}
