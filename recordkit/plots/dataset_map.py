"""``plot_dataset``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, is_one_hot
from recordkit.errors import InputError, require, whole_number
from recordkit.plots.datasets import sample
from recordkit.plots.figures import COLOURS, new_figure

_MAX_FEATURES = 50
_MARKERS = "o^sDvP*X<>"


def plot_dataset(
    dataset: Any,
    *,
    samples: int = 2000,
    seed: int = 0,
    allow_pickle: bool = False,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Any:
    """A matplotlib figure of t-SNE maps: states by reward, states by action, and both by reward.

    Args:
        dataset: a recording, a TensorDict, a replay buffer, a Minari dataset, a dict of arrays, a
            list of trajectories, or the path of a recording or of what ``import_dataset`` takes.
        samples: how many transitions to draw.
        seed: of that sample and of the map.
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
    dots = {"s": 7 if len(states) > 200 else 25, "linewidths": 0}
    _by_value(figure, panels[0], of_states, shades, shade, dots)
    _by_value(figure, panels[2], of_pairs, shades, shade, dots)
    if classes is not None:
        for index, value in enumerate(np.unique(classes)):
            marker = {
                "color": COLOURS[index % len(COLOURS)],
                "marker": _MARKERS[index % len(_MARKERS)],
            }
            panels[1].scatter(*of_states[classes == value].T, label=str(value), **marker, **dots)
        panels[1].legend(
            title="action", frameon=False, markerscale=2, loc="upper left", bbox_to_anchor=(1, 1)
        )
    elif actions.shape[1] == 1:
        _by_value(figure, panels[1], of_states, actions[:, 0], "action", dots)
    else:
        centred = actions - actions.mean(0)
        main = centred @ np.linalg.svd(centred, full_matrices=False)[2][0]
        _by_value(figure, panels[1], of_states, main, "action (first principal component)", dots)
    titles = (f"States by {shade}", "States by action", f"State-action pairs by {shade}")
    for panel, title in zip(panels, titles, strict=True):
        panel.set(title=title, xlabel="t-SNE 1", ylabel="t-SNE 2", xticks=[], yticks=[])
    left_out = f", leaving out {(~finite).sum():,} with NaN" if not finite.all() else ""
    figure.suptitle(f"{len(states):,} of {drawn.total:,} transitions{left_out}")
    return figure


def _classes(actions: Array) -> Array | None:
    """Which action each was, if they are discrete and few enough for a legend."""
    if is_one_hot(actions):
        actions = actions.argmax(1)[:, None]
    is_discrete = actions.shape[1] == 1 and (actions == actions.round()).all()
    return actions[:, 0].astype(int) if is_discrete and len(np.unique(actions)) <= 20 else None


def _features(values: Array, seed: int) -> Array:
    """Scaled to a total variance of one, so that states and actions weigh the same."""
    values = values.astype(np.float64)
    centred, spread = values - values.mean(0), values.std(0)
    # Pixels share a unit, and scaling each would blow up those that hardly change.
    if values.shape[1] <= 512:
        centred /= np.where(spread > 0, spread, 1)
    if centred.shape[1] > _MAX_FEATURES and spread.any():
        components = min(_MAX_FEATURES, len(values))
        centred = (
            require("sklearn.decomposition", "plots")
            .PCA(components, random_state=seed)
            .fit_transform(centred)
        )
    return np.asarray(centred / (np.sqrt(centred.var(0).sum()) or 1))


def _embed(features: Array, seed: int) -> Array:
    if len(features) < 4 or features.shape[1] < 2 or not features.any():
        return np.asarray(np.pad(features[:, :2], ((0, 0), (0, max(2 - features.shape[1], 0)))))
    perplexity = min(30.0, (len(features) - 1) / 3)
    tsne = require("sklearn.manifold", "plots").TSNE(
        perplexity=perplexity, max_iter=750, random_state=seed
    )
    return np.asarray(tsne.fit_transform(features))


def _by_value(
    figure: Any, panel: Any, points: Array, values: Array, label: str, dots: dict[str, Any]
) -> None:
    if np.ptp(values) == 0:
        panel.scatter(
            *points.T, color=COLOURS[0], label=f"{label} is always {values[0]:.4g}", **dots
        )
        panel.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.06))
        return
    order = np.argsort(np.abs(values - np.median(values)), kind="stable")  # Rare values on top.
    figure.colorbar(
        panel.scatter(*points[order].T, c=values[order], cmap="viridis", **dots), label=label
    )
