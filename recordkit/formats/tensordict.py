"""Writes the episodes end to end, as ``TensorDict.load_memmap`` reads them."""

from __future__ import annotations

from recordkit.formats.job import Job


def write_tensordict(job: Job) -> None:
    from recordkit.reading.transitions import Transitions

    steps, whole = Transitions(job.episodes, job.numeric_keys("tensordict")), None
    for positions, piece in steps.pieces():
        job.report(int(steps.index.edges.searchsorted(positions.start)))
        if whole is None:
            whole = piece[0].expand(len(steps.index)).memmap_like(job.draft)
        whole[positions.start : positions.stop] = piece
    if labels := job.labels_json():
        (job.draft / "labels.json").write_text(labels)
