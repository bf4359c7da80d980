"""Plots of runs and recordings, each as a matplotlib figure.

Figures are made without pyplot, so they need no display and leave no state.
"""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from recordkit._base.dtypes import Array, is_float, is_one_hot, key_name
from recordkit.errors import InputError, require
from recordkit.loggers.multi import matches
from recordkit.reading.blocks import require_one_form
from recordkit.reading.episode import Episode
from recordkit.reading.facts import ran_to_the_end
from recordkit.reading.recording import Recording, open_recording
from recordkit.runs.histogram import Histogram
from recordkit.runs.run import Run, is_run, open_run

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The Okabe-Ito palette, which stays distinct under colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#555555")
# The steps and the values of a line.
Curve = tuple[Array, Array]
# They tell lines apart once the colours repeat.
_DASHES = ("-", "--", ":", "-.")
_MAX_PANELS = 12
_POINTS = 60
_MAX_DIMENSIONS = 24


def new_figure(
    rows: int, columns: int, size: tuple[float, float], sharex: bool = False
) -> tuple[Figure, list[Axes]]:
    """A figure with panels of ``size`` inches each, and a flat list of the panels."""
    figure = require("matplotlib.figure", "plots").Figure(
        (size[0] * columns, size[1] * rows), dpi=110, layout="constrained"
    )
    panels = list(figure.subplots(rows, columns, squeeze=False, sharex=sharex).flat)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _plain(text: object) -> str:
    """Escape text so that matplotlib shows it as it is.

    Matplotlib would read dollars as mathematics, and hide a label that starts with an underscore.
    """
    return str(text).replace("$", r"\$").replace("_", " _", int(str(text).startswith("_")))


def binned(x: Array, y: Array, bins: int) -> tuple[Array, Array]:
    """The means of up to ``bins`` runs of points, in order of x. Non-finite y is left out."""
    order = np.argsort(x, kind="stable")
    x, y = x[order].astype(float), y[order].astype(float)
    if not len(x):
        return x, y
    starts = np.unique(np.linspace(0, len(x), bins, endpoint=False).astype(int))
    finite = np.isfinite(y)
    with np.errstate(invalid="ignore"):
        sums = np.add.reduceat(np.where(finite, y, 0), starts)
        means = sums / np.add.reduceat(finite.astype(int), starts)
    return np.add.reduceat(x, starts) / np.diff(starts, append=len(x)), means


def _names(run: Run, kind: str, patterns: Sequence[str] | None) -> list[str]:
    names = [name for name in run.names(kind) if matches(name, patterns or None, None)]
    if not names:
        present = run.names(kind)[:50]
        hint = f"The names are: {present}" if present else "None has been logged"
        raise InputError(f"No {kind} to plot in {run.path}. {hint}.")
    if len(names) > _MAX_PANELS:
        raise InputError(
            f"That is {len(names)} {kind}. Choose up to {_MAX_PANELS} with --name: {names[:50]}."
        )
    return names


def _panels(names: list[str]) -> tuple[Figure, list[Axes]]:
    columns = min(len(names), 3)
    figure, panels = new_figure(math.ceil(len(names) / columns), columns, (4.6, 3.2))
    for panel in panels[len(names) :]:
        panel.remove()
    for panel, name in zip(panels, names, strict=False):
        panel.set(title=_plain(name), xlabel="step")
    return figure, panels


def plot_scalars(
    path: str | os.PathLike[str], patterns: Sequence[str] | None = None, latest_only: bool = False
) -> Figure:
    run = open_run(path)
    names = _names(run, "scalars", patterns)
    figure, panels = _panels(names)
    for panel, name in zip(panels, names, strict=False):
        attempts = run.attempts(name, latest_only=latest_only)
        for number, (steps, values) in enumerate(attempts):
            order, colour = np.argsort(steps, kind="stable"), COLOURS[number % len(COLOURS)]
            is_noisy = len(steps) > 2 * _POINTS
            line_style = {"alpha": 0.25, "linewidth": 0.7} if is_noisy else {"marker": "."}
            panel.plot(steps[order], values[order], color=colour, **line_style)
            if is_noisy:
                panel.plot(*binned(steps, values, _POINTS), color=colour)
        last = max((steps.max() for steps, _ in attempts), default=-math.inf)
        panel.set_ylabel("value")
        marks = [step for step, _ in run.restarts if step <= last]
        lines = [panel.axvline(step, color="#777777", linestyle=":", linewidth=1) for step in marks]
        if lines:
            panel.legend(lines[:1], ["restart"], frameon=False)
    return figure


def plot_histograms(path: str | os.PathLike[str], patterns: Sequence[str] | None = None) -> Figure:
    """The median, and the middle 50% and 90%, of each logged histogram over the steps."""
    run = open_run(path)
    names = _names(run, "histograms", patterns)
    figure, panels = _panels(names)
    for panel, name in zip(panels, names, strict=False):
        logged = run.histograms(name)
        steps = [step for step, _ in logged]
        low, lower, median, upper, high = np.array([_quantiles(bins) for _, bins in logged]).T
        panel.fill_between(steps, low, high, color=COLOURS[0], alpha=0.2, label="5% to 95%")
        panel.fill_between(steps, lower, upper, color=COLOURS[0], alpha=0.4, label="25% to 75%")
        panel.plot(steps, median, color=COLOURS[0], marker=".", label="median")
        panel.set_ylabel("value")
    panels[0].legend(frameon=False)
    return figure


def _quantiles(histogram: Histogram) -> Array:
    reached = np.append(0, histogram.counts.cumsum())
    shares = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
    if not reached[-1]:
        return np.full(len(shares), np.nan)
    return np.asarray(np.interp(shares * reached[-1], reached, histogram.edges))


def plot_returns(returns: Mapping[str, Array]) -> Figure:
    """A histogram of the returns of each recording. ``returns`` has them by its name."""
    figure, panels = new_figure(len(returns), 1, (7, max(4 / len(returns), 2)), sharex=True)
    for panel, (name, values) in zip(panels, returns.items(), strict=True):
        histogram = Histogram(values, min(30, max(len(values) // 2, 5)))
        panel.stairs(histogram.counts, histogram.edges, fill=True, color=COLOURS[0])
        if len(finite := values[np.isfinite(values)]):
            label = f"mean {finite.mean():.4g}"
            panel.axvline(finite.mean(), color=COLOURS[1], linestyle="--", label=label)
            panel.legend(frameon=False)
        left_out = f" ({histogram.non_finite} not finite)" if histogram.non_finite else ""
        title = f"{_plain(name)}: returns of {len(values):,} episode(s){left_out}"
        panel.set(title=title, ylabel="episodes")
        panel.locator_params("y", integer=True)
    panels[-1].set_xlabel("return")
    return figure


def plot_reward_sources(
    source: Run | Recording | str | os.PathLike[str], keys: Sequence[str] | None = None
) -> Figure:
    """A matplotlib figure of what each reward source contributes to the return over training.

    Args:
        source: a recording, a run in which ``EpisodeStats(reward_keys=...)`` logged, or a path.
        keys: the names of the sources to plot. By default all that the run logged, or the
            recording's reward terms.
    """
    if isinstance(source, str | os.PathLike):
        source = open_run(source) if is_run(Path(source)) else open_recording(source)
    if isinstance(source, Run):
        curves, total = _logged_sources(source, keys)
    else:
        curves, total = _recorded_sources(source, keys)
    figure, (panel,) = new_figure(1, 1, (8, 4))
    for index, (name, curve) in enumerate(curves.items()):
        steps, means = binned(*curve, _POINTS)
        marker = "." if len(steps) < 20 else None
        colour, dashes = COLOURS[index % len(COLOURS)], _DASHES[index // len(COLOURS) % 4]
        panel.plot(steps, means, label=_plain(name), marker=marker, color=colour, linestyle=dashes)
        panel.fill_between(steps, means, color=colour, alpha=0.12, linewidth=0)
    if total is not None:
        panel.plot(
            *binned(*total, _POINTS), color="black", linewidth=2, linestyle="--", label="return"
        )
    panel.axhline(0, color="#999999", linewidth=0.6)
    panel.set(title="Reward sources", xlabel="step", ylabel="sum per episode")
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def _logged_sources(run: Run, keys: Sequence[str] | None) -> tuple[dict[str, Curve], Curve | None]:
    names = run.names()
    spreads = {name + end for name in names for end in ("_min", "_max", "_std")}
    sources = [name for name in names if "/reward/" in name and name not in spreads]
    sources = [name for name in sources if "/cut/reward/" not in name]
    chosen = [
        name
        for name in sources
        if not keys
        or matches(name, keys, None)
        or matches(name.partition("/reward/")[2], keys, None)
    ]
    if not chosen:
        raise InputError(
            f"{run.path} has no such reward sources (it has {sources}). Log them with "
            "EpisodeStats(logger, reward_keys=[...]), or plot a recording."
        )
    tags = {name.partition("/reward/")[0] for name in chosen}
    curves = {
        name.partition("/reward/")[2] if len(tags) == 1 else name: run.scalars(name)
        for name in chosen
    }
    total = f"{tags.pop()}/return" if len(tags) == 1 else ""
    return curves, run.scalars(total) if total in names else None


def _recorded_sources(
    recording: Recording, keys: Sequence[str] | None
) -> tuple[dict[str, Curve], Curve]:
    if not len(recording):
        raise InputError("The recording has no episodes to plot.")
    if not (is_counted := ran_to_the_end(recording)).any():
        raise InputError("The recording has no finished episodes, so no sums to plot.")
    recording = recording[is_counted]
    # Enough for the curve's resolution, however long the recording is.
    episodes = recording.sort("global_step")[:: max(len(recording) // (50 * _POINTS), 1)]
    present = {key_name(key[1:]): key for key in episodes[0].schema if key[0] == "next"}
    names = list(keys or (key_name(key[1:]) for key in episodes[0]._meanings.reward_terms))
    if not names or not set(names) <= set(present):
        raise InputError(
            f"Name the reward sources among the recording's keys: {', '.join(present)}."
        )
    if any(episode.thinned for episode in episodes):
        raise InputError("This recording is thinned, so its reward sources cannot be summed.")
    summary = episodes.summary()
    sums = {
        name: np.array([e._reward_values(key).sum() if key in e else 0.0 for e in episodes])
        for name, key in ((name, present[name]) for name in names)
    }
    steps = summary["global_step"]
    curves = {name: (steps, values) for name, values in sums.items()}
    return curves, (steps, summary["total_reward"])


def plot_actions(episode: Episode) -> Figure:
    """Each dimension of the action over time; for discrete actions, which was chosen.

    A step without the action, such as another agent's turn, is a gap.
    """
    if not episode.action_keys:
        raise InputError(
            f"The episode has no action; its keys are {episode.keys()}. Pass actions=False."
        )
    lines = {}
    for key in episode.action_keys:
        require_one_form(episode._places, episode.schema, [key])
        values, is_present = np.ma.filled(episode[key], 0), episode.present(key)
        is_discrete = not is_float(values.dtype)
        if is_discrete and is_one_hot(values[is_present]):
            values = values.argmax(-1)
        for index in np.ndindex(values.shape[1:]):
            name = key_name(key) + "".join(f"[{i}]" for i in index)
            line = values[(slice(None), *index)].astype(float)
            lines[name] = (np.where(is_present, line, np.nan), is_discrete)
    shown = dict(list(lines.items())[:_MAX_DIMENSIONS])
    columns = 1 + (len(shown) > 8)
    rows = -(-len(shown) // columns)
    figure, panels = new_figure(rows, columns, (7, max(3 / rows, 1.1)), sharex=True)
    for panel, (name, (values, is_discrete)) in zip(panels, shown.items(), strict=False):
        style = "steps-post" if is_discrete else "default"
        marker = "." if len(values) < 30 or np.isnan(values).any() else ""
        panel.plot(episode.steps, values, color=COLOURS[0], lw=1, marker=marker, drawstyle=style)
        panel.set_ylabel(_plain(name))
        panel.locator_params("y", integer=is_discrete)
    for panel in panels[len(shown) :]:
        panel.set_axis_off()
    more = f", the first {len(shown)} of {len(lines)} dimensions" if len(shown) < len(lines) else ""
    figure.suptitle(f"Actions of an episode with return {episode.total_reward:.4g}{more}")
    figure.supxlabel("step", fontsize="medium")
    return figure
