"""Finds the simulators within a TorchRL env, for a tracker."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torchrl.envs import FrameSkipTransform, SerialEnv

from recordkit.envs.torchrl import private
from recordkit.envs.torchrl.envs import chain, innermost
from recordkit.replay.layers import base_of
from recordkit.replay.poses import State
from recordkit.replay.starts import Watch, has_start
from recordkit.replay.tracking import Tracker, WrappedSimulator, simulators_of, tracker_for


def _within(env: Any, upto: Any = None, outer: Sequence[Any] = ()) -> list[WrappedSimulator]:
    """``upto`` is the recorder: the transforms after it change nothing that it sees."""
    base = innermost(env)
    around = [*itertools.takewhile(lambda each: each is not upto, chain(env)), *outer]
    if isinstance(base, SerialEnv):
        return [each for sub in private.sub_envs(base) for each in _within(sub, None, around)]
    if base_of(base) is base:
        return [WrappedSimulator(base)]
    skips = [each for each in around if isinstance(each, FrameSkipTransform)]
    repeat = vars(base).get("wrapper_frame_skip", 1) * math.prod(it.frame_skip for it in skips)
    return simulators_of(private.wrapped_env(base), [e for e in around if e not in skips], repeat)


def tracker(env: Any, recorder: Any, batch: tuple[int, ...]) -> Callable[[State | None], Tracker]:
    """A ``Source.track`` for the env as ``recorder`` sees it, or with None for the whole chain."""
    upto = (lambda: None) if recorder is None else weakref.ref(recorder)
    return tracker_for(env, batch, lambda each: _within(each, upto()), seeds_apart=True)


def watches(env: Any, starts_env: bool) -> list[Watch]:
    """Those of the env's simulators. A ``SerialEnv`` has none until it has started."""
    base = innermost(env)
    if starts_env and isinstance(base, SerialEnv) and base.is_closed:
        base.start()
    bases = (base_of(simulator.env) for simulator in _within(env))
    return [Watch.of(base) for base in bases if has_start(base)]
