"""A file for each library whose simulators can be posed."""

from __future__ import annotations

from recordkit.replay.libraries import box2d, classic_control, dm_control, mjlab, mujoco
from recordkit.replay.poses import Poses


def poses_of(base: object) -> Poses | None:
    """How the base env's poses are kept, if it is of a kind that is known here."""
    libraries = (classic_control, box2d, mujoco, mjlab, dm_control)
    return next(filter(None, (library.poses_of(base) for library in libraries)), None)
