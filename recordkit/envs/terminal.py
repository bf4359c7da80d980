"""Puts an episode's last values back, where the env has already reset within its step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from recordkit._base.arrays import Value, as_numpy, as_tensor
from recordkit._base.dtypes import Key
from recordkit._base.values import is_tensor
from recordkit.envs.leaves import Leaves, own_copy
from recordkit.tape.rows import as_numbers
from recordkit.tape.source import Objects

# Values by key, and for some of the keys a mask of the sub-envs that have none.
Values = tuple[dict[Key, Any], dict[Key, Value]]


def final_observations(
    observed: dict[Key, Any],
    final: Any,
    done: Value,
    leaves: Leaves,
    batch: tuple[int, ...],
    on_misfit: Callable[[Key], None],
) -> Values:
    """``final`` is a whole batch, of which only the rows that are done count, or each env's own."""
    if final is None:
        return observed, dict.fromkeys(observed, done)
    if batch and (isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object)):
        return _lane_by_lane(observed, final, done, leaves, batch, on_misfit)
    finals, mended, absent = _split(leaves, final), dict(observed), {}
    for key, value in observed.items():
        if _fits(finals.get(key), getattr(value, "shape", None)):
            mended[key] = _where(done, finals[key], value, batch)
        else:
            absent[key] = done
            on_misfit(key)
    return mended, absent


def _lane_by_lane(
    observed: dict[Key, Any],
    final: Any,
    done: Value,
    leaves: Leaves,
    batch: tuple[int, ...],
    on_misfit: Callable[[Key], None],
) -> Values:
    mended = {
        key: own_copy(each) if isinstance(each, np.ndarray) or is_tensor(each) else _editable(each)
        for key, each in observed.items()
    }
    absent: dict[Key, Value] = {}
    for lane in as_numpy(done).nonzero()[0].tolist():
        finals = {} if final[lane] is None else _split(leaves, final[lane])
        for key, value in mended.items():
            if _fits(finals.get(key), None if isinstance(value, list) else value.shape[1:]):
                value[lane] = as_tensor(finals[key]) if is_tensor(value) else finals[key]
                continue
            absent.setdefault(key, np.zeros(batch, bool))[lane] = True
            if final[lane] is not None:
                on_misfit(key)
    return mended, absent


def _editable(value: Any) -> Any:
    return list(value) if isinstance(value, tuple | list) else np.array(value)


def _split(leaves: Leaves, final: Any) -> dict[Key, Any]:
    try:
        return dict(zip(*leaves.split(final), strict=True))
    except (LookupError, TypeError):  # A wrapper has changed the observation, but not this one.
        return {}


def _fits(final: Any, shape: tuple[int, ...] | None) -> bool:
    return final is not None and (shape is None or getattr(final, "shape", shape) == shape)


def final_info(now: Values, final: Values, done: Value, batch: tuple[int, ...]) -> Values:
    """The final info's entries for the sub-envs that are done, and the step's for the others."""
    values, absent = {}, {}
    for key in now[0] | final[0]:
        old, new = (each[0].get(key) for each in (final, now))
        if old is None or new is None:
            values[key] = new if old is None else old
        else:
            values[key] = _where(done, old, new, batch)
        lacks = [each[1].get(key, key not in each[0]) for each in (final, now)]
        if any(each is not False for each in lacks):
            absent[key] = (done & lacks[0]) | (~done & lacks[1])
    return values, absent


def _where(done: Value, final: Any, value: Any, batch: tuple[int, ...]) -> Any:
    """For tensors, on their device and without waiting for it."""
    if not batch:
        return final
    if is_tensor(value):
        mask, final = (
            as_tensor(each).to(value.device, non_blocking=True) for each in (done, final)
        )
        return final.to(value.dtype).where(mask.reshape(-1, *[1] * (value.ndim - 1)), value)
    mask = as_numpy(done)
    final, value = (
        each if type(each) is Objects else as_numbers(each, None, batch) for each in (final, value)
    )
    if type(final) is Objects or type(value) is Objects:
        return Objects(
            a if is_done else b for is_done, a, b in zip(mask, final, value, strict=True)
        )
    return np.where(mask.reshape(-1, *[1] * (value.ndim - 1)), final, value)
