"""Writes the episodes end to end, as ``TensorDict.load_memmap`` reads them."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

from recordkit.errors import FormatError, InputError, warn
from recordkit.formats import objects
from recordkit.formats.dataset import Dataset
from recordkit.formats.job import Job
from recordkit.formats.sharing import labels_json


def write_tensordict(job: Job) -> None:
    from recordkit.reading.transitions import Transitions

    steps, whole = Transitions(job.episodes, job.numeric_keys("tensordict")), None
    episodes = steps.trajectories.episode
    for positions, piece in steps.pieces():
        job.report(int(episodes[steps.index.edges.searchsorted(positions.start, "right") - 1]))
        if whole is None:
            whole = piece[0].expand(len(steps.index)).memmap_like(job.draft)
        whole[positions.start : positions.stop] = piece
    if labels := labels_json(job.episodes):
        listed = json.loads(labels)  # The importer takes each trajectory for an episode.
        (job.draft / "labels.json").write_text(json.dumps([listed[at] for at in episodes]))


def read_tensordict(path: Path) -> Dataset:
    from tensordict import TensorDict

    # TensorDict keeps whatever is no tensor in a pickle, and loading one runs code.
    if (pickled := next(path.rglob("*.pickle"), None)) is not None:
        raise InputError(f"{pickled} is a pickle. If you trust it, load the folder and pass that.")
    try:
        data, file = TensorDict.load_memmap(path), path / "labels.json"
        listed = json.loads(file.read_bytes()) if file.exists() else []
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise FormatError(f"{path} is damaged, or no TensorDict's folder: {error}.") from error
    dataset = objects.read_object(data)
    if len(listed) != (count := len(dataset.lengths)):
        if listed:
            warn(f"{file} is left out: it has {len(listed):,} episodes, not {count:,}.")
        return dataset
    return replace(
        dataset, trajectory=lambda at: replace(dataset.trajectory(at), labels=listed[at])
    )
