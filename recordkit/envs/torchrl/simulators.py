"""Finds the simulators within a TorchRL env, for a tracker."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torchrl.envs import FrameSkipTransform, ParallelEnv, SerialEnv

from recordkit.envs.torchrl import private
from recordkit.envs.torchrl.envs import chain, innermost
from recordkit.replay.layers import base_of
from recordkit.replay.poses import State
from recordkit.replay.starts import Watch, has_start
from recordkit.replay.tracking import Tracker, WrappedSimulator, simulators_of
from recordkit.replay.workers import Pool, install, pool_of, tracker_for


def _within(env: Any, upto: Any = None, outer: Sequence[Any] = ()) -> list[WrappedSimulator]:
    """``upto`` is the recorder: the transforms after it change nothing that it sees."""
    base = innermost(env)
    around = [*itertools.takewhile(lambda each: each is not upto, chain(env)), *outer]
    if isinstance(base, SerialEnv):
        return [each for sub in private.sub_envs(base) for each in _within(sub, None, around)]
    skips = [each for each in around if isinstance(each, FrameSkipTransform)]
    repeat = vars(base).get("wrapper_frame_skip", 1) * math.prod(it.frame_skip for it in skips)
    around = [transform for transform in around if transform not in skips]
    if base_of(base) is base:
        return [WrappedSimulator(base, around, repeat)]
    return simulators_of(private.wrapped_env(base), around, repeat)


def _pool_of(base: Any) -> Pool | None:
    if not isinstance(base, ParallelEnv):
        return pool_of(base)
    send = partial(private.call_workers, base, ("__eq__",))
    return Pool(base, private.processes(base), send, _within, seeds_apart=True)


def tracker(
    env: Any, recorder: Any, batch: tuple[int, ...]
) -> Callable[[State | None, bool], Tracker]:
    """A ``Source.track`` for the env as ``recorder`` sees it, or with None for the whole chain."""
    upto = (lambda: None) if recorder is None else weakref.ref(recorder)
    return tracker_for(env, batch, lambda each: _within(each, upto()), _pool_of, seeds_apart=True)


def watches(env: Any, starts_env: bool, state: State | None) -> list[Watch]:
    """Those of the env's simulators. A batch has none until it has started.

    With ``starts_env`` a reset is coming, so simulators in other processes are watched there.
    """
    base = innermost(env)
    if starts_env and isinstance(base, SerialEnv | ParallelEnv) and base.is_closed:
        base.start()
    bases = [simulator.base for simulator in _within(env)]
    if starts_env and len(bases) == 1 and (pool := _pool_of(bases[0])) is not None:
        install(pool, state)
    return [Watch.of(base) for base in bases if has_start(base)]
