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


def open_dataset(source: Any, stack: ExitStack, options: ReadOptions) -> Dataset:
    """Its files stay open until ``stack`` is closed."""
    if is_instance(source, "minari", "MinariDataset"):
        return minari_in.of_dataset(source)
    if not isinstance(source, str | os.PathLike):
        return objects.read_object(source, options)
    path = Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no dataset at {path}.")
    readers = {
        "LeRobot": lambda: lerobot_in.read_lerobot(path, stack, options),
        "Minari": lambda: minari_in.read_minari(path),
        "HDF5": lambda: hdf5_in.read_hdf5(path, stack, options),
        "npz": lambda: npz.read_npz(path, stack, options),
        "tensordict": lambda: read_tensordict(path, options),
        "pickle": lambda: objects.read_object(
            objects.unpickled(path, options.allow_pickle), options
        ),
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
        episodes: the positions of those to import, from 0. By default all.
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
            found = _narrowed(dataset.trajectory(index), wanted) if done else first
            found.header = found.header | ({"fps": rate} if rate else {})
            if limit:
                _end_by_limit(found, index, limit)
            storer.add(index, found)
        storer.close()
        report(len(chosen), len(chosen))
        if storer.left_out:
            warn(f"Left out, as they are no values of steps: {', '.join(storer.left_out)[:500]}.")
    return open_recording(target)


def _checked_names(rename: Any) -> Mapping[str, str]:
    names = [*rename, *rename.values()] if isinstance(rename, Mapping) else [None]
    if not all(isinstance(name, str) and name for name in names):
        raise InputError(f"Write rename as {{'ctrl': 'actions'}}, with text, got {rename!r}.")
    return dict(rename)


def _narrowed(found: Trajectory, wanted: Sequence[Key] | None) -> Trajectory:
    if wanted is not None:
        found.inputs = {key: it for key, it in found.inputs.items() if matches(key, wanted)}
        found.outputs = {k: it for k, it in found.outputs.items() if matches(("next", *k), wanted)}
        found.videos = [key for key in found.videos if matches(key, wanted)]
    return found


def _end_by_limit(found: Trajectory, index: int, limit: int) -> None:
    """An episode that is over was truncated if it reached the time limit, and else terminated."""
    if found.length > limit:
        raise InputError(
            f"episode_length is {limit:,}, but the dataset says that episode {index} has "
            f"{found.length:,} steps. Drop it, or raise it."
        )
    if found.is_only_done:
        found.is_terminated, found.is_truncated = found.length < limit, found.length == limit
    elif found.length == limit and not found.is_terminated:
        found.is_truncated = True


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


def _compression(first: Trajectory, compress: Any, crf: float | None) -> Compression:
    asked = Compression.of(compress).resolved(lambda key: find_group(key, first.arrays))
    selected_keys("compress", list(asked.named), first.arrays)
    videos = tuple(key for key in first.videos if not asked.names(key))
    crf = _IMPORT_CRF if crf is None and first.videos and (videos or asked.video) else crf
    return replace(asked, video=asked.video + videos).with_crf(crf)
