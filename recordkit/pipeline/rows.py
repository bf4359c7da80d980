"""Reduces one reset or step to what the ring can hold: tensors of the chosen sub-envs."""

from __future__ import annotations

import json
from typing import Any

from recordkit._util.dtypes import Key
from recordkit._util.worker import Inbox
from recordkit.capture.tensors import Lanes
from recordkit.pipeline.events import FIRST

Row = dict[Key, Any]


def narrowed(row: Row, lanes: Lanes, inbox: Inbox) -> tuple[Row, dict[Key, list[bytes]] | None]:
    """The row's tensors, and its Python objects as JSON."""
    tensors, objects = {}, {}
    for key, value in row.items():
        if type(value) is list:
            objects[key] = [_as_json(key, value[env], inbox) for env in lanes.envs]
        elif not lanes.is_everything and (key[0] or key[:2] == FIRST):
            tensors[key] = lanes.pick(value)
        else:
            tensors[key] = value
    return tensors, objects or None


def _as_json(key: Key, value: Any, inbox: Inbox) -> bytes:
    def fallback(inner: Any) -> Any:
        if hasattr(inner, "tolist"):
            return inner.tolist()
        inbox.warn_once(
            f"repr {key}",
            f"{key[-1]!r} holds a {type(inner).__name__}, which is recorded as its repr() "
            "only. Convert it to tensors, numbers or strings to keep it exactly.",
        )
        return repr(inner)

    try:
        return json.dumps(value, default=fallback).encode()
    except (TypeError, ValueError):  # Dict keys that JSON lacks, or a cycle.
        return json.dumps(fallback(value)).encode()
