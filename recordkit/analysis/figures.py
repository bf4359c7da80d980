"""The style of all plots.

Figures are made without pyplot, so they need no display and leave no state.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.errors import require

# The Okabe-Ito palette, which stays distinct under colour blindness. Dashes tell the rest apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#555555")
_DASHES = ("-", "--", ":", "-.")


def new_figure(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (7, 3.6), **options: Any
) -> tuple[Any, list[Any]]:
    """A figure with panels of ``size`` inches each, and a flat list of them."""
    figure = require("matplotlib.figure", "plots").Figure(
        (size[0] * columns, size[1] * rows), dpi=110, layout="constrained"
    )
    panels = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def style(index: int) -> dict[str, str]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": _DASHES[index // len(COLOURS) % 4]}


def plain(text: object) -> str:
    """Text that matplotlib shows as it is.

    It would read dollars as mathematics, and hide a label that starts with an underscore.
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
        means = np.add.reduceat(np.where(finite, y, 0), starts) / np.add.reduceat(
            finite.astype(int), starts
        )
    return np.add.reduceat(x, starts) / np.diff(starts, append=len(x)), means
