"""``plot_dataset``, which maps a seeded sample of any dataset's transitions."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from recordkit._base.dtypes import Array, Key, is_one_hot
from recordkit.analysis.charts import COLOURS, new_figure
from recordkit.errors import InputError, require, whole_number
from recordkit.formats.dataset import ReadOptions, Rows, Trajectory
from recordkit.formats.importing import open_dataset
from recordkit.reading.blocks import require_one_form
from recordkit.reading.episode import Episode
from recordkit.reading.folders import find_recordings, foreign_format
from recordkit.reading.meanings import BOOKKEEPING
from recordkit.reading.recording import Recording, open_recording

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PICTURE_SIDE = 32
_MAX_FEATURES = 50
_MARKERS = "o^sDvP*X<>"


@dataclass(frozen=True)
class Sample:
    """Some transitions, drawn from a dataset that has ``total`` of them.

    ``rewards`` is None if the dataset has none. ``steps`` are counted from each episode's start.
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


def sample(source: object, count: int, seed: int, allow_pickle: bool) -> Sample:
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
        states, actions, rewards = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    except ValueError as error:
        raise InputError(f"The trajectories differ in shape: {error}") from error
    return Sample(states, actions, rewards.sum(1) if rewards.shape[1] else None, steps, total)


def _opened(
    source: object, stack: ExitStack, allow_pickle: bool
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
    """An episode's arrays. The state is its "observation" keys, or else all that it observes."""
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
    """Read some steps as flat rows. Pictures are subsampled at once, to keep the sample small."""
    sides = rows.shape[1:] if len(rows.shape) > 2 else ()
    strides = tuple(slice(None, None, math.ceil(side / _PICTURE_SIDE)) for side in sides)
    values = (np.ma.filled(rows.read(step, step + 1), 0)[0][strides] for step in steps)
    return np.stack([np.array(value, np.float32).reshape(-1) for value in values])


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


def _as_recording(source: object) -> Recording | None:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not path.is_dir() or foreign_format(path):
            return None
        source = open_recording(inside[0] if len(inside := find_recordings(path)) == 1 else path)
    listed = [source] if isinstance(source, Episode) else source
    if not (isinstance(listed, Sequence) and len(listed) and isinstance(listed[0], Episode)):
        return None
    return listed if isinstance(listed, Recording) else Recording.join(listed)


def plot_dataset(
    dataset: object,
    *,
    samples: int = 2000,
    seed: int = 0,
    allow_pickle: bool = False,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Figure:
    """A matplotlib figure that maps a sample of a dataset's transitions with t-SNE.

    Its three panels show the states coloured by reward, the states coloured by action, and the
    state-action pairs coloured by reward.

    Args:
        dataset: a recording, a TensorDict, a replay buffer, a Minari dataset, a dict of arrays, a
            list of trajectories, or the path of a recording or of what ``import_dataset`` takes.
        samples: how many transitions to draw.
        seed: the seed of that sample and of t-SNE.
        allow_pickle: needed for .pkl files, because loading one runs code.
        progress: called with the stages that are done and their total.
    """
    require("sklearn", "plots")
    progress(0, 3)
    drawn = sample(dataset, whole_number("samples", samples, least=2), seed, allow_pickle)
    # Demonstrations may have no rewards. Then the map shows how far into its episode a step is.
    shade, shades = ("step", drawn.steps) if drawn.rewards is None else ("reward", drawn.rewards)
    finite = np.isfinite(np.column_stack([drawn.states, drawn.actions, shades])).all(1)
    if finite.sum() < 2:
        raise InputError(f"A map needs two transitions without NaN, and there are {finite.sum()}.")
    actions, shades = drawn.actions[finite], shades[finite]
    states, classes = _features(drawn.states[finite], seed), _classes(actions)
    progress(1, 3)
    of_states = _embed(states, seed)
    progress(2, 3)
    encoded = actions if classes is None else (classes[:, None] == np.unique(classes)).astype(float)
    of_pairs = _embed(np.hstack([states, _features(encoded, seed)]), seed)
    progress(3, 3)

    figure, panels = new_figure(1, 3, (5, 4.6))

    _scatter_by_value(panels[0], of_states, shades, shade)
    _scatter_by_value(panels[2], of_pairs, shades, shade)
    if classes is not None:
        for index, value in enumerate(np.unique(classes)):
            colour, marker = COLOURS[index % len(COLOURS)], _MARKERS[index % len(_MARKERS)]
            points = of_states[classes == value].T
            panels[1].scatter(
                *points, label=str(value), color=colour, marker=marker, **_dots(states)
            )
        panels[1].legend(
            title="action", frameon=False, markerscale=2, loc="upper left", bbox_to_anchor=(1, 1)
        )
    elif actions.shape[1] == 1:
        _scatter_by_value(panels[1], of_states, actions[:, 0], "action")
    else:
        centred = actions - actions.mean(0)
        main = centred @ np.linalg.svd(centred, full_matrices=False)[2][0]
        _scatter_by_value(panels[1], of_states, main, "action (first principal component)")
    titles = (f"States by {shade}", "States by action", f"State-action pairs by {shade}")
    for panel, title in zip(panels, titles, strict=True):
        panel.set(title=title, xlabel="t-SNE 1", ylabel="t-SNE 2", xticks=[], yticks=[])
    left_out = f", leaving out {(~finite).sum():,} with NaN" if not finite.all() else ""
    figure.suptitle(f"{len(states):,} of {drawn.total:,} transitions{left_out}")
    return figure


def _classes(actions: Array) -> Array | None:
    """The actions as integers, if they are discrete and few enough for a legend. Else None."""
    if is_one_hot(actions):
        actions = actions.argmax(1)[:, None]
    is_discrete = actions.shape[1] == 1 and (actions == actions.round()).all()
    return actions[:, 0].astype(int) if is_discrete and len(np.unique(actions)) <= 20 else None


def _features(values: Array, seed: int) -> Array:
    """Scale values to a total variance of one, so that states and actions weigh the same."""
    values = values.astype(np.float64)
    centred, spread = values - values.mean(0), values.std(0)
    # Pixels share a unit, and scaling each would blow up those that hardly change.
    if values.shape[1] <= 512:
        centred /= np.where(spread > 0, spread, 1)
    if centred.shape[1] > _MAX_FEATURES and spread.any():
        pca = require("sklearn.decomposition", "plots").PCA
        centred = pca(min(_MAX_FEATURES, len(values)), random_state=seed).fit_transform(centred)
    return np.asarray(centred / (np.sqrt(centred.var(0).sum()) or 1))


def _embed(features: Array, seed: int) -> Array:
    if len(features) < 4 or features.shape[1] < 2 or not features.any():
        return np.asarray(np.pad(features[:, :2], ((0, 0), (0, max(2 - features.shape[1], 0)))))
    perplexity = min(30.0, (len(features) - 1) / 3)
    tsne = require("sklearn.manifold", "plots").TSNE(
        perplexity=perplexity, max_iter=750, random_state=seed
    )
    return np.asarray(tsne.fit_transform(features))


def _dots(points: Array) -> dict[str, Any]:
    """The keywords of ``scatter`` for a map of these points, with smaller dots for many."""
    return {"s": 7 if len(points) > 200 else 25, "linewidths": 0}


def _scatter_by_value(panel: Axes, points: Array, values: Array, label: str) -> None:
    if np.ptp(values) == 0:
        legend = f"{label} is always {values[0]:.4g}"
        panel.scatter(*points.T, color=COLOURS[0], label=legend, **_dots(points))
        panel.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.06))
        return
    order = np.argsort(np.abs(values - np.median(values)), kind="stable")  # Rare values on top.
    x, y = points[order].T
    drawn = panel.scatter(x, y, c=values[order], cmap="viridis", **_dots(points))
    panel.figure.colorbar(drawn, label=label)
