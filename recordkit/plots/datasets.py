"""Draws a seeded sample of transitions from a recording or any dataset, without loading it all."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recordkit._base.dtypes import Array, Key
from recordkit.errors import InputError
from recordkit.formats.dataset import ReadOptions, Rows, Trajectory
from recordkit.formats.importing import open_dataset
from recordkit.reading.blocks import require_one_form
from recordkit.reading.episode import Episode
from recordkit.reading.folders import find_recordings, foreign_format
from recordkit.reading.meanings import BOOKKEEPING
from recordkit.reading.recording import Recording, open_recording

_PICTURE_SIDE = 32


@dataclass(frozen=True)
class Sample:
    """Some transitions of a dataset that has ``total``.

    ``rewards`` is None if the dataset has none. ``steps`` count within each episode.
    """

    states: Array
    actions: Array
    rewards: Array | None
    steps: Array
    total: int


class _Arrays(NamedTuple):
    """The arrays of one episode that a sample draws from."""

    states: list[Rows]
    actions: list[Rows]
    rewards: list[Rows]


def sample(source: Any, count: int, seed: int, allow_pickle: bool) -> Sample:
    with ExitStack() as stack:
        lengths, arrays_of = _opened(source, stack, allow_pickle)
        ends = np.cumsum(lengths, dtype=np.int64)
        total = int(ends[-1]) if len(ends) else 0
        if not total:
            raise InputError("The dataset has no transitions.")
        chosen = np.sort(np.random.default_rng(seed).choice(total, min(count, total), False))
        owners = np.searchsorted(ends, chosen, "right")
        steps = chosen - (ends - lengths)[owners]
        parts = [
            _transitions(arrays_of(owner), steps[owners == owner].tolist())
            for owner in np.unique(owners).tolist()
        ]
    try:
        states, actions, rewards = (np.concatenate(each) for each in zip(*parts, strict=True))
    except ValueError as error:
        raise InputError(f"The trajectories differ in shape: {error}") from error
    return Sample(states, actions, rewards.sum(1) if rewards.shape[1] else None, steps, total)


def _opened(
    source: Any, stack: ExitStack, allow_pickle: bool
) -> tuple[Array, Callable[[int], _Arrays]]:
    """The length of each episode, and a function that gives an episode's arrays."""
    if (episodes := _as_recording(source)) is not None:
        lengths = episodes.values("length").astype(np.int64)
        return lengths, lambda index: _of_episode(episodes[index])
    dataset = open_dataset(source, stack, ReadOptions(allow_pickle=allow_pickle))
    return np.asarray(dataset.lengths), lambda index: _of_trajectory(dataset.trajectory(index))


def _of_trajectory(trajectory: Trajectory) -> _Arrays:
    inputs, meanings = trajectory.inputs, trajectory.meanings()
    if not trajectory.observation_keys:
        raise InputError(f"The dataset has no states: looked for obs among {list(inputs)}.")
    return _Arrays(
        [inputs[key] for key in trajectory.observation_keys],
        [inputs[key] for key in meanings.actions if key in inputs],
        [trajectory.outputs[key[1:]] for key in meanings.rewards],
    )


def _of_episode(episode: Episode) -> _Arrays:
    """The state is what is called "observation", if anything is, and else all that is observed."""
    meanings = episode._meanings
    observed = [
        key for key in meanings.observations if key in episode and key[-1] not in BOOKKEEPING
    ]
    states = [key for key in observed if "observation" in key] or observed
    if not (states and meanings.actions):
        lacking = "actions" if states else "states"
        raise InputError(f"Episode {episode.id} has no {lacking}. Its keys are: {episode.keys()}.")

    def rows(keys: list[Key]) -> list[Rows]:
        require_one_form(episode._places, episode.schema, keys)
        return [_EpisodeRows(episode, key) for key in keys]

    return _Arrays(rows(states), rows(meanings.actions), rows(meanings.rewards))


def _transitions(arrays: _Arrays, steps: list[int]) -> list[Array]:
    none = np.zeros((len(steps), 0), np.float32)
    return [
        np.hstack([none, *(_flat(rows, steps) for rows in group if rows.dtype.kind not in "OSU")])
        for group in arrays
    ]


def _flat(rows: Rows, steps: list[int]) -> Array:
    """Pictures are thinned at once, which is what keeps the sample small."""
    sides = rows.shape[1:] if len(rows.shape) > 2 else ()
    thinned: Any = (0, *(slice(None, None, math.ceil(side / _PICTURE_SIDE)) for side in sides))
    values = (np.ma.filled(rows.read(step, step + 1), 0)[thinned] for step in steps)
    return np.stack([np.array(each, np.float32).reshape(-1) for each in values])


class _EpisodeRows(Rows):
    """One key of a recorded episode. If it is thinned, stored steps stand in for the others."""

    def __init__(self, episode: Episode, key: Key) -> None:
        self._episode, self._key, info = episode, key, episode.schema[key]
        self.shape, self.dtype = (episode.length, *info.shape), info.dtype

    def read(self, start: int, stop: int) -> Array:
        episode = self._episode
        first = start * episode.stored_steps // episode.length
        values: Array = episode.read(self._key, slice(first, first + stop - start))
        return values


def _as_recording(source: Any) -> Recording | None:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not path.is_dir() or foreign_format(path):
            return None
        source = open_recording(found[0] if len(found := find_recordings(path)) == 1 else path)
    listed = [source] if isinstance(source, Episode) else source
    if not (isinstance(listed, Sequence) and len(listed) and isinstance(listed[0], Episode)):
        return None
    return listed if isinstance(listed, Recording) else Recording.join(listed)
