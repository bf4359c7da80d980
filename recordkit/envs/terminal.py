"""Takes the final values that an env gives where it has reset within its step.

They go into the step's row beside what it returned. The worker puts them in their place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from recordkit._base.arrays import as_numpy, as_tensor, as_value
from recordkit._base.dtypes import Key
from recordkit._base.values import is_tensor
from recordkit.envs.leaves import Splitter
from recordkit.tape.batch import FINAL, GIVEN
from recordkit.tape.maker import Call, Leaf
from recordkit.tape.rows import as_numbers, for_all_envs
from recordkit.tape.source import Objects, Row


def add_final_observation(
    call: Call,
    observed: Row,
    final: Any,
    leaf: Leaf,
    splitter: Splitter,
    batch: tuple[int, ...],
    on_misfit: Callable[[Key], None],
) -> None:
    """``final`` is a whole batch, of which only the rows that are done count, or each env's own."""
    if batch and (isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object)):
        _add_lane_by_lane(call, observed, final, splitter, batch, on_misfit)
        return
    found = splitter.split(final, leaf, empty=call.empty)
    finals = {key: (value, place) for key, value, place in found}
    for key in observed | finals:
        if key in finals and _fits(finals[key][0], getattr(observed.get(key), "shape", None)):
            call.put((*FINAL, "next", *key), *finals[key])
        else:
            on_misfit(key)


def _add_lane_by_lane(
    call: Call,
    observed: Row,
    final: Any,
    splitter: Splitter,
    batch: tuple[int, ...],
    on_misfit: Callable[[Key], None],
) -> None:
    """Each takes the dtype of the batch's observations, as the vector env gives it to the rest."""
    by_lane = {
        lane: {key: value for key, value, _ in splitter.split(own, is_one_env=True)}
        for lane, own in enumerate(final)
        if own is not None
    }
    own_keys = {
        key: for_all_envs(as_value(value), batch)
        for finals in by_lane.values()
        for key, value in finals.items()
        if key not in observed
    }
    for key, value in (observed | own_keys).items() if by_lane else ():
        if not is_tensor(value):
            value = as_numbers(value, batch, is_object=key in splitter.object_keys)
        is_objects, given = type(value) is Objects, np.zeros(batch, bool)
        whole = Objects(value) if is_objects else _zeros_like(value)
        for lane, finals in by_lane.items():
            if key in finals and _fits(finals[key], None if is_objects else value.shape[1:]):
                whole[lane] = as_tensor(finals[key]) if is_tensor(value) else finals[key]
                given[lane] = True
            elif key in observed:
                on_misfit(key)
        call.put((*FINAL, "next", *key), whole)
        call.put((*GIVEN, *FINAL, "next", *key), given)


def _zeros_like(value: Any) -> Any:
    return value.new_zeros(value.shape) if is_tensor(value) else np.zeros(value.shape, value.dtype)


def _fits(final: Any, shape: tuple[int, ...] | None) -> bool:
    return shape is None or getattr(final, "shape", shape) == shape


def add_final_info(call: Call, now: Row, final: Row, flags: tuple[Any, Any]) -> None:
    """``now`` and ``final`` have the entries of the step's info and of the final one.

    An entry that the final info lacks is the reset's, in the sub-envs that the ``flags`` end.
    """
    for key, value in final.items():
        mark = GIVEN if key[:2] == GIVEN else ()
        call.put((*mark, *FINAL, "next", *key[len(mark) :]), value)
    for key in now.keys() - final.keys():
        if key[0] and not is_tensor(flags[0]):
            done = np.logical_or(*(as_numpy(as_value(flag)) for flag in flags))
            call.row[(*GIVEN, "next", *key)] = ~done & now.get((*GIVEN, *key), True)
            call.leaves.pop((*GIVEN, "next", *key), None)
