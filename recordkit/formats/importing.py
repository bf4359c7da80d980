"""Makes a recording of a dataset in another tool's format."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from recordkit._base.dtypes import Key, matches
from recordkit._base.values import is_instance
from recordkit.errors import InputError, warn, whole_number
from recordkit.formats import hdf5_in, lerobot_in, minari_in, npz, objects
from recordkit.formats.dataset import Dataset, ReadOptions, Trajectory
from recordkit.formats.drafts import check_target, drafting
from recordkit.formats.job import Progress, overlap, selected_keys
from recordkit.formats.storing import Storer
from recordkit.formats.tensordict import read_tensordict
from recordkit.pictures.encoder import checked_fps
from recordkit.reading.folders import foreign_format
from recordkit.reading.meanings import find_group
from recordkit.reading.recording import Recording, open_recording
from recordkit.store.compression import Compress, Compression

_IMPORT_CRF = 18.0  # The pictures have been through one encoder already.


def open_dataset(source: object, stack: ExitStack, options: ReadOptions) -> Dataset:
    """Open a path or a Python object. The dataset's files stay open until ``stack`` is closed."""
    if is_instance(source, "minari", "MinariDataset"):
        return minari_in.of_dataset(source)
    if not isinstance(source, str | os.PathLike):
        return objects.read_object(source, options)
    path = Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no dataset at {path}.")
    match foreign_format(path):
        case "LeRobot":
            return lerobot_in.read_lerobot(path, stack, options)
        case "Minari":
            return minari_in.read_minari(path)
        case "HDF5":
            return hdf5_in.read_hdf5(path, stack, options)
        case "npz":
            return npz.read_npz(path, stack, options)
        case "tensordict":
            return read_tensordict(path, options)
        case "pickle":
            return objects.read_pickle(path, options)
    raise InputError(
        f"Cannot read {path}. Datasets are folders of LeRobot, Minari or a TensorDict, and "
        ".h5, .hdf5, .npz or .pkl files."
    )


def import_dataset(
    source: object,
    output: str | os.PathLike[str],
    *,
    episodes: Iterable[int] | None = None,
    keys: Any = None,
    episode_length: int | None = None,
    fps: float | None = None,
    rename: Mapping[str, str] | None = None,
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
        episodes: the positions of the episodes to import, from 0. By default all.
        keys: the keys to keep, as the recording will have them. The others are never read.
        episode_length: the env's time limit, for a dataset that doesn't mark its time-outs. With
            arrays that have an axis of episodes, it is the length of their second axis.
        fps: the steps a second, for a dataset that doesn't say.
        rename: new names for the source's arrays or groups, such as ``{"ctrl": "actions"}``.
        compress: True for zstd on all pictures, a list of keys for zstd, or a dict such as
            ``{"pixels": "video"}``, which is lossy. What the source has as video stays video.
        compress_crf: the quality of that video, from 1 (best) to 51.
        force: replace ``output`` if it exists.
        allow_pickle: needed for .pkl files, because loading one runs code.
        progress: called with the episodes done and their total.
    """
    target, report = Path(output).expanduser().absolute(), progress or (lambda done, total: None)
    limit = None if episode_length is None else whole_number("episode_length", episode_length)
    rate = None if fps is None else checked_fps("fps", fps)
    options = ReadOptions(limit, _checked_names(rename or {}), allow_pickle)
    _refuse_overlap(source, target)
    check_target(target, force)
    with ExitStack() as stack:
        dataset = open_dataset(source, stack, options)
        chosen = _chosen(dataset, episodes)
        first = dataset.trajectory(chosen[0])
        if unmatched := ", ".join(map(repr, options.rename.keys() - options.matched)):
            raise InputError(f"rename names {unmatched}, which this dataset cannot rename.")
        wanted = None if keys is None else selected_keys("keys", keys, first.arrays)
        compression = _compression(_narrowed(first, wanted), compress, compress_crf)
        if dataset.doubt:
            raise InputError(dataset.doubt)
        draft = stack.enter_context(drafting(target, force))
        name = Path(source).name if isinstance(source, str | os.PathLike) else None
        storer = Storer(draft, compression, {"format": dataset.format, "source": name})
        for done, index in enumerate(chosen):
            report(done, len(chosen))
            trajectory = _narrowed(dataset.trajectory(index), wanted) if done else first
            if rate:
                trajectory.header = trajectory.header | {"fps": rate}
            if limit:
                _end_by_limit(trajectory, index, limit)
            storer.add(index, trajectory)
        storer.close()
        report(len(chosen), len(chosen))
        if storer.left_out:
            warn(f"Left out, as they are no values of steps: {', '.join(storer.left_out)[:500]}.")
    return open_recording(target)


def _checked_names(rename: Mapping[str, str]) -> Mapping[str, str]:
    names = [*rename, *rename.values()] if isinstance(rename, Mapping) else [None]
    if not all(isinstance(name, str) and name for name in names):
        raise InputError(f"Write rename as {{'ctrl': 'actions'}}, with text, got {rename!r}.")
    return dict(rename)


def _narrowed(trajectory: Trajectory, wanted: Sequence[Key] | None) -> Trajectory:
    if wanted is not None:
        inputs, outputs = trajectory.inputs.items(), trajectory.outputs.items()
        trajectory.inputs = {key: rows for key, rows in inputs if matches(key, wanted)}
        trajectory.outputs = {key: rows for key, rows in outputs if matches(("next", *key), wanted)}
        trajectory.videos = [key for key in trajectory.videos if matches(key, wanted)]
    return trajectory


def _end_by_limit(trajectory: Trajectory, index: int, limit: int) -> None:
    """An episode that is over was truncated if it reached the time limit, and else terminated."""
    if trajectory.length > limit:
        raise InputError(
            f"episode_length is {limit:,}, but the dataset says that episode {index} has "
            f"{trajectory.length:,} steps. Drop it, or raise it."
        )
    if trajectory.is_only_done:
        trajectory.is_terminated = trajectory.length < limit
        trajectory.is_truncated = trajectory.length == limit
    elif trajectory.length == limit and not trajectory.is_terminated:
        trajectory.is_truncated = True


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


def _compression(first: Trajectory, compress: Compress, crf: float | None) -> Compression:
    asked = Compression.of(compress).resolved(lambda key: find_group(key, first.arrays))
    selected_keys("compress", list(asked.named), first.arrays)
    videos = tuple(key for key in first.videos if not asked.names(key))
    crf = _IMPORT_CRF if crf is None and first.videos and (videos or asked.video) else crf
    return replace(asked, video=asked.video + videos).with_crf(crf)
