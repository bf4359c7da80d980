"""Finds the resets that a vector env in next-step mode does in place of some sub-envs' steps."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from recordkit.tape.batch import MASK, RESET, RESTARTED, Resets
from recordkit.tape.columns import Columns, join
from recordkit.tape.source import Source


def with_restarts(resets: Resets, steps: Columns, source: Source) -> Resets:
    """Such a reset's values are that step's outputs, so the env's thread copies them only once."""
    restarted = steps.filled(RESTARTED)
    if restarted is None:
        return resets
    stepped = ~restarted
    if MASK in steps.values:
        stepped &= steps.values[MASK] | ~steps.present.get(MASK, np.False_)
    steps.put(MASK, stepped, np.ones(1, bool))
    outputs = [key for key in steps.values if key[0] == "next" and key not in source.reward_keys]
    values = Columns({key[1:]: steps.values[key] for key in outputs})
    rows = np.flatnonzero(restarted.any(1))
    found = Resets(np.full(len(rows), RESET), rows + 1, restarted[rows], rows < 0, rows, values)
    if not len(resets.kind):
        return found
    names = ("kind", "position", "mask", "is_total")
    both = {name: np.concatenate([getattr(found, name), getattr(resets, name)]) for name in names}
    values = join([values.take(rows), resets.values], [len(rows), len(resets.kind)], axes=2)
    merged = replace(found, **both, slot=np.arange(len(both["kind"])), values=values)
    return merged.take(merged.position.argsort(kind="stable"))
