"""Writes the episodes end to end, as ``TensorDict.load_memmap`` reads them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from recordkit._base.dtypes import FLAGS, key_name
from recordkit.errors import InputError
from recordkit.formats import notes, objects
from recordkit.formats.dataset import Dataset, ReadOptions, as_format_error
from recordkit.formats.job import Job

if TYPE_CHECKING:
    from recordkit.reading.transitions import Transitions


def write_tensordict(job: Job) -> None:
    from recordkit.reading.transitions import Transitions

    steps, whole = Transitions(job.episodes, job.numeric_keys()), None
    episodes = steps.trajectories.episode
    for positions, piece in steps.pieces():
        job.report(int(episodes[steps.index.edges.searchsorted(positions.start, "right") - 1]))
        if whole is None:
            whole = piece[0].expand(len(steps.index)).memmap_like(job.draft)
        whole[positions.start : positions.stop] = piece
    keys = [*steps.keys, *((*group, flag) for group in steps.flag_shapes for flag in FLAGS)]
    places = {key_name(key): [key] for key in keys}
    places.setdefault(key_name(steps.trajectory_key), [])
    if len(steps.index) < job.episodes.stored_steps.sum():
        job.lose("a step that lacks an observation is left out")
    (job.draft / f"{notes.NAME}.json").write_text(notes.as_list(_described(job, steps, places)))
    if labels := job.all_labels():  # The importer takes each trajectory for an episode.
        (job.draft / "labels.json").write_text(json.dumps([labels[at] for at in episodes]))


def _described(job: Job, steps: Transitions, places: notes.Places) -> Iterator[notes.Notes]:
    """The notes of each trajectory, which may lack its episode's beginning or end."""
    episodes, whole = notes.describe_all(job, places), job.episodes.values("length")
    is_thinned, ids = job.episodes.stored_steps < whole, key_name(steps.trajectory_key)
    runs, lengths = steps.trajectories, np.diff(steps.index.edges)
    columns = runs.episode, runs.offsets, lengths, runs.is_terminated, steps.ids
    rows = zip(*(column.tolist() for column in columns), strict=True)
    for at, offset, length, terminated, number in rows:
        entry = episodes[at] | {"length": length, "ids": ids, "id": number}
        if offset or is_thinned[at]:
            entry |= {"from_reset": False, "seed": None, "options": None}
        if length < whole[at]:
            entry |= {"terminated": terminated, "truncated": not terminated}
        yield entry


def read_tensordict(path: Path, options: ReadOptions) -> Dataset:
    from tensordict import TensorDict

    # TensorDict keeps whatever is no tensor in a pickle, and loading one runs code.
    if (pickled := next(path.rglob("*.pickle"), None)) is not None:
        raise InputError(f"{pickled} is a pickle. If you trust it, load the folder and pass that.")
    errors = ValueError, KeyError, TypeError, RuntimeError
    with as_format_error(f"{path} is damaged, or no TensorDict's folder", *errors):
        data, file = TensorDict.load_memmap(path), path / "labels.json"
        listed = json.loads(file.read_bytes()) if file.exists() else []
    dataset, notes_file = None, path / f"{notes.NAME}.json"
    if notes_file.exists() and (arrays := options.with_names(objects.tensordict_arrays(data))):
        dataset = notes.listed_dataset("tensordict", notes_file.read_bytes(), arrays, str(path))
    return (dataset or objects.read_object(data, options)).with_labels(listed, str(file))
