"""Makes a recording of a dataset in another tool's format."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from recordkit._base.dtypes import key_name, matches
from recordkit._base.values import is_instance
from recordkit.errors import InputError, warn, whole_number
from recordkit.formats import hdf5, lerobot_in, minari, npz, objects
from recordkit.formats.dataset import Dataset
from recordkit.formats.drafts import check_target, drafting
from recordkit.formats.job import Progress, overlap
from recordkit.formats.storing import Storer
from recordkit.formats.tensordict import read_tensordict
from recordkit.reading.folders import foreign_format
from recordkit.reading.header import find_group
from recordkit.reading.recording import Recording, open_recording
from recordkit.store.compression import Compress, Compression

_IMPORT_CRF = 18.0  # The pictures have been through one encoder already.


def open_dataset(source: Any, stack: ExitStack, allow_pickle: bool) -> Dataset:
    """Its files stay open until ``stack`` is closed."""
    if is_instance(source, "minari", "MinariDataset"):
        return minari.of_dataset(source)
    if not isinstance(source, str | os.PathLike):
        return objects.read_object(source)
    path = Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no dataset at {path}.")
    readers = {
        "LeRobot": lambda: lerobot_in.read_lerobot(path, stack),
        "Minari": lambda: minari.read_minari(path),
        "HDF5": lambda: hdf5.read_hdf5(path, stack),
        "npz": lambda: npz.read_npz(path, stack),
        "tensordict": lambda: read_tensordict(path),
        "pickle": lambda: open_dataset(objects.unpickled(path, allow_pickle), stack, False),
    }
    if (format := foreign_format(path)) is None:
        raise InputError(
            f"Cannot read {path}. Datasets are folders of LeRobot, Minari or a TensorDict, and "
            ".h5, .hdf5, .npz or .pkl files."
        )
    return readers[format]()


def import_dataset(
    source: Any,
    output: str | os.PathLike[str],
    *,
    episodes: Iterable[int] | None = None,
    compress: Compress = True,
    compress_crf: float | None = None,
    force: bool = False,
    allow_pickle: bool = False,
    progress: Progress | None = None,
) -> Recording:
    """Make a recording at ``output``, in bounded memory, and return it. It appears only when whole.

    Args:
        source: the folder of a LeRobot or Minari dataset or of a TensorDict; an HDF5, npz or .pkl
            file; or a ``MinariDataset``, a TensorDict, a replay buffer, a dict of arrays, or a list
            of trajectories or transitions. Arrays are known by their usual names, such as ``obs``,
            ``actions``, ``rewards``, ``terminals`` and ``timeouts``. Only actions are required.
        output: the folder of the new recording. It must not overlap the source.
        episodes: the positions of those to import, from 0. By default all.
        compress: True for zstd on all pictures, a list of keys for zstd, or a dict such as
            ``{"pixels": "video"}``, which is lossy. What the source has as video stays video.
        compress_crf: the quality of that video, from 1 (best) to 51.
        force: replace ``output`` if it exists.
        allow_pickle: needed for .pkl files, because loading one runs code.
        progress: called with the episodes done and their total.
    """
    target, report = Path(output).expanduser().absolute(), progress or (lambda done, total: None)
    _refuse_overlap(source, target)
    check_target(target, force)
    with ExitStack() as stack:
        dataset = open_dataset(source, stack, allow_pickle)
        chosen = _chosen(dataset, episodes)
        compression = _compression(dataset, chosen[0], compress, compress_crf)
        dataset.before_import()
        draft = stack.enter_context(drafting(target, force))
        name = Path(source).name if isinstance(source, str | os.PathLike) else None
        storer = Storer(dataset, draft, compression, name)
        for done, index in enumerate(chosen):
            report(done, len(chosen))
            storer.add(index)
        storer.close()
        report(len(chosen), len(chosen))
        if storer.left_out:
            warn(f"Left out, as they are no values of steps: {', '.join(storer.left_out)[:500]}.")
    return open_recording(target)


def _refuse_overlap(source: Any, target: Path) -> None:
    if is_instance(source, "minari", "MinariDataset"):
        source = source.storage.data_path
    if isinstance(source, str | os.PathLike) and overlap(Path(source).expanduser(), target):
        raise InputError(f"{target} overlaps the source, which an import never changes.")


def _chosen(dataset: Dataset, episodes: Iterable[int] | None) -> list[int]:
    count, chosen = len(dataset.lengths), []
    for index in range(count) if episodes is None else episodes:
        if whole_number("Each of episodes", index, least=0) >= count:
            raise InputError(f"There is no episode {index}: the dataset has {count:,}, from 0.")
        chosen.append(int(index))
    if empty := [index for index in chosen if not dataset.lengths[index]]:
        warn(f"Left out, as they have no steps: the episodes {str(empty)[:200]}.")
    if len(empty) == len(chosen):
        raise InputError("There are no episodes with steps to import.")
    return [index for index in chosen if dataset.lengths[index]]


def _compression(dataset: Dataset, first: int, compress: Any, crf: float | None) -> Compression:
    found = dataset.trajectory(first)
    keys = [*found.inputs, *found.outputs]
    asked = Compression.of(compress).resolved(lambda key: find_group(key, keys))
    for pattern in asked.named:
        if not any(matches(key, [pattern]) for key in keys):
            present = ", ".join(dict.fromkeys(map(key_name, keys)))
            raise InputError(f"compress names {key_name(pattern)!r}. The keys are: {present}.")
    videos = tuple(key for key in dataset.videos if not asked.names(key))
    crf = _IMPORT_CRF if crf is None and dataset.videos and (videos or asked.video) else crf
    return replace(asked, video=asked.video + videos).with_crf(crf)
