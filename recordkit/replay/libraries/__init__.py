"""A file for each family of simulators that can be posed."""

from __future__ import annotations

from recordkit.replay.libraries import gymnasium, mjlab, mujoco
from recordkit.replay.poses import Poses


def poses_of(base: object) -> Poses | None:
    """How the base env's poses are kept, if it is of a kind that is known here."""
    return gymnasium.poses_of(base) or mjlab.poses_of(base) or mujoco.poses_of(base)
