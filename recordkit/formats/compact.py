"""Copies episodes into a new recording, with the clips that show them."""

from __future__ import annotations

import shutil
from pathlib import Path

import numpy as np

from recordkit.errors import warn
from recordkit.formats.job import Job
from recordkit.pictures.clip import shape_file
from recordkit.reading.cameras import clips_by_env, clips_near, run_of
from recordkit.reading.facts import places_of
from recordkit.reading.folders import stored_files
from recordkit.reading.recording import Recording
from recordkit.runs.folder import RunFolder
from recordkit.store.compression import Compression
from recordkit.store.copying import copy_episodes
from recordkit.store.files import Folder
from recordkit.store.format import MODEL_SUFFIX
from recordkit.store.privacy import cleaned_header, for_sharing


def write_recording(job: Job, compress: Compression | None) -> None:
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
