"""Writes chosen episodes in other formats."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import key_name, matches
from recordkit.errors import InputError, one_of, warn
from recordkit.formats.drafts import check_target, drafting
from recordkit.formats.hdf5 import write_hdf5
from recordkit.formats.html import write_html
from recordkit.formats.job import Job, Progress, overlap, selected_keys
from recordkit.formats.lerobot_out import write_lerobot
from recordkit.formats.minari import write_minari
from recordkit.formats.npz import write_npz
from recordkit.formats.pictures import write_pictures
from recordkit.formats.tables import write_csv, write_parquet
from recordkit.formats.tensordict import write_tensordict
from recordkit.pictures.clip import shape_file
from recordkit.pictures.encoder import checked_fps
from recordkit.pictures.overlay import as_overlay
from recordkit.reading.cameras import OverlayOption, clips_by_env, clips_near, run_of
from recordkit.reading.episode import Episode
from recordkit.reading.facts import places_of
from recordkit.reading.folders import stored_files
from recordkit.reading.meanings import find_group
from recordkit.reading.pairs import Pairs
from recordkit.reading.recording import Recording
from recordkit.replay.drawn import Drawing, MakeEnv, Size, scene_page
from recordkit.replay.poses import State
from recordkit.runs.folder import RunFolder
from recordkit.store.compression import Compress, Compression, checked_crf
from recordkit.store.copying import copy_episodes
from recordkit.store.dropped import repeated_after_drops
from recordkit.store.files import Folder
from recordkit.store.format import MODEL_SUFFIX
from recordkit.store.privacy import cleaned_header, for_sharing

_PICTURES = ("mp4", "gif", "png")
_DATA = ("npz", "csv", "parquet", "tensordict", "minari", "recording", "lerobot", "hdf5")
FORMATS = (*_PICTURES, *_DATA, "html", "3d")
_FORMATS_OF_OPTION = {
    **dict.fromkeys(("camera", "make_env", "state", "size"), (*_PICTURES, "html", "lerobot")),
    "overlay": _PICTURES,
    "fps": ("mp4", "gif", "lerobot"),
    "keys": (*_DATA, "html"),
    "compress": ("recording",),
    "compress_crf": ("recording", "lerobot"),
    "features": ("lerobot",),
    "task": ("lerobot",),
}
_WRITERS = {
    "npz": write_npz,
    "csv": write_csv,
    "tensordict": write_tensordict,
    "minari": write_minari,
    "hdf5": write_hdf5,
}


def export(
    episodes: Episode | Iterable[Episode] | Pairs,
    output: str | os.PathLike[str],
    format: str | None = None,
    *,
    force: bool = False,
    camera: str | None = None,
    overlay: OverlayOption = True,
    keys: Any = None,
    compress: Sequence[Any] | Mapping[Any, str] | None = None,
    progress: Progress | None = None,
    make_env: MakeEnv | None = None,
    state: State | None = None,
    size: Size | None = None,
    compress_crf: float | None = None,
    features: Mapping[str, Any] | None = None,
    task: str | None = None,
    fps: float | None = None,
) -> Path:
    """Write episodes to ``output``, in bounded memory, and return its path.

    The output appears only when whole. Every format of data keeps the labels. One warning says what
    the format could not hold, and an option that it cannot honour is refused.

    Args:
        episodes: one episode, a recording, or a list of either; or a comparison's pairs, which
            pictures and HTML show side by side.
        output: the file or folder to write. It must not overlap the episodes' own folders.
        format: ``"mp4"``, ``"gif"``, ``"png"``, ``"npz"``, ``"csv"``, ``"parquet"``,
            ``"tensordict"``, ``"minari"``, ``"lerobot"``, ``"hdf5"``, ``"html"``, ``"3d"`` or
            ``"recording"``. By default the suffix of ``output``. With that suffix, the episodes go
            into one file; without it, MP4 and GIF give a folder with a file for each. ``"3d"`` is
            a web page with one MuJoCo episode, or one pair.
        force: replace ``output`` if it exists.
        camera: for pictures, the name of a stored camera, or one of MuJoCo's to draw with.
        overlay: for MP4, GIF and PNG, the caption: a bool, a list of keys, or an ``Overlay``.
        make_env: for drawing, a function that makes the env, if the recording cannot say how.
        state: for drawing, the ``(get, set)`` that the episodes were recorded with, if any.
        size: (height, width), or one number for both. It asks for drawn pictures.
        keys: for data, the keys to write, each with its counterpart under ``"next"``.
        compress: for a recording, the keys to compress. By default, those that were.
            ``{"pixels": "video"}`` stores that key as video, which is lossy.
        compress_crf: the quality of that video, or of LeRobot's, from 1 (best) to 51.
        features: for LeRobot, a key, or a list of keys to join, by the name of a feature.
        task: for LeRobot, the task of the episodes that have no label ``task``.
        fps: for MP4 and GIF, the frame rate. For LeRobot, that of episodes that don't know theirs.
        progress: called with the episodes done, a fraction while one is drawn, and their total.
    """
    pairs = episodes if isinstance(episodes, Pairs) else None
    chosen = Recording.join(itertools.chain(*episodes) if isinstance(episodes, Pairs) else episodes)
    target = Path(output).expanduser().absolute()
    format = format or target.suffix[1:].lower() or None
    format = "hdf5" if format == "h5" else format
    one_of("format", format, FORMATS)
    options = {"camera": camera, "make_env": make_env, "state": state, "size": size, "keys": keys}
    options |= {"compress": compress, "compress_crf": compress_crf, "features": features or None}
    options |= {"task": task, "fps": fps, "overlay": None if isinstance(overlay, bool) else overlay}
    for option, formats in _FORMATS_OF_OPTION.items():
        if options[option] is not None and format not in formats:
            raise InputError(f"{option} is for {', '.join(formats)}, and not {format}. Drop it.")
    rate = None if fps is None else checked_fps("fps", fps)
    if not len(chosen):
        raise InputError("There are no episodes to export. Loosen the filter.")
    _refuse_overlap(chosen, target)
    check_target(target, force)
    schema = chosen.schema
    if keys is not None:
        wanted = selected_keys("keys", keys, schema)
        schema = {key: info for key, info in schema.items() if matches(key, wanted)}

    def write(job: Job, stack: ExitStack) -> None:
        def new_drawing() -> Drawing:
            return stack.enter_context(closing(Drawing(camera, make_env, state, size)))

        if format in _PICTURES:  # Each side of a pair is drawn by a process of its own.
            drawings = [new_drawing() for _ in range(job.side_count)]
            write_pictures(job, format, drawings, as_overlay(overlay), rate)
        elif format == "html":
            write_html(job, new_drawing(), may_use_stored=camera is None and size is None)
        elif format == "3d":
            if len(job.episodes) != job.side_count:
                raise InputError(
                    "A 3D page shows one episode or one pair. Choose it, as with episodes.worst(), "
                    "result.worse(1) or --worst 1."
                )
            job.draft.write_text(scene_page(list(job.episodes)), "utf-8")
        elif format == "recording":
            _write_recording(job, _compression(job, compress, compress_crf))
        elif format == "parquet":
            write_parquet(job, has_chosen_keys=keys is not None)
        elif format == "lerobot":
            drawing, is_drawn = new_drawing(), camera or size or make_env or state
            crf = None if compress_crf is None else checked_crf(compress_crf)
            write_lerobot(job, features or {}, task, drawing if is_drawn else None, crf, rate)
        else:
            _WRITERS[str(format)](job)
        job.report(len(chosen))
        if job.losses:
            warn(f"In the {format} export, {'; '.join(job.losses)}.")

    @repeated_after_drops
    def attempt() -> None:
        """Write the output. It starts again if ``prune`` or a budget moves an episode meanwhile."""
        current = Recording(chosen.path, places_of(chosen))
        with drafting(target, force) as draft, ExitStack() as stack:
            report = progress or (lambda done, total: None)
            write(Job(current, schema, draft, target, report, pairs), stack)

    attempt()
    return target


def _compression(job: Job, compress: Compress, crf: float | None) -> Compression | None:
    stored = job.episodes.schema
    compression = Compression.of(compress, crf).resolved(lambda key: find_group(key, stored))
    selected_keys("compress", list(compression.video), job.schema)
    for pattern in compression.exact:
        if not any(matches(key, [pattern]) for key in stored):
            warn(f"compress names {key_name(pattern)!r}, which these episodes don't have.")
    for key, info in job.schema.items():
        if refusal := compression.refusal(key, info.shape, info.dtype):
            warn(refusal)
    return None if compress is None else compression


def _refuse_overlap(episodes: Recording, target: Path) -> None:
    real = target.resolve()
    for folder in episodes.folders:
        run = run_of(folder)
        is_in_clips = run is not None and real.is_relative_to(run.resolve() / "videos")
        if overlap(folder, target) or (is_in_clips and real.exists()):
            raise InputError(
                f"{target} overlaps the source, {folder}, which an export never changes."
            )


def _write_recording(job: Job, compress: Compression | None) -> None:
    copy_episodes(
        places_of(job.episodes), job.draft, job.schema, compress, job.report, is_shared=True
    )
    for folder in job.episodes.folders:
        for model in folder.glob(f"*{MODEL_SUFFIX}"):
            Folder(job.draft).keep_model(model.name, model.read_bytes())
    _copy_clips(job.episodes, job.draft)


def _copy_clips(episodes: Recording, draft: Path) -> None:
    """Copy the clips that show the episodes. That makes the new recording a run of clips only."""
    runs = list(dict.fromkeys(filter(None, map(run_of, episodes.folders))))
    envs = list({env for run in runs for _, env in clips_by_env(run)})
    filmed = episodes[np.isin(episodes.values("env"), envs)]
    clips = {
        clip.path: clip
        for episode in filmed
        if clips_near(episode)
        for camera in episode.cameras()
        for clip in camera.clips
    }
    entries = {run / file: entry for run in runs for file, entry in stored_files(run).items()}
    folder = RunFolder(draft)
    for path, clip in clips.items():
        if path not in entries or not path.exists():
            warn(f"The clip {path} is gone, so the copy has no such pictures.")
            continue
        name, step = entries[path]["name"], entries[path]["step"]
        info = cleaned_header(clip.info, for_sharing(clip.info))
        stored = folder.store("videos", name, step, path, may_link=False, info=info)
        if clip.is_raw:
            shutil.copy(shape_file(path), shape_file(stored))
    folder.check()
