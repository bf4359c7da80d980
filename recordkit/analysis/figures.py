"""The style of all plots.

Figures are made without pyplot, so they need no display and leave no state.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.errors import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The Okabe-Ito palette, which stays distinct under colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#555555")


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


def plain(text: object) -> str:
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
