"""The filter language of the command line and the viewer: ``return<0 and end=terminated``."""

from __future__ import annotations

import operator
import re
from typing import Any

import numpy as np

from recordkit._util.dtypes import Array
from recordkit.errors import InputError, one_of
from recordkit.reading.recording import Recording
from recordkit.store.format import ENDINGS

FIELDS = {"return": "total_reward", "step": "global_step", "time": "start_time"} | {
    name: name for name in ("length", "end", "env", "number", "worker")
}
_OPERATORS = {"<=": operator.le, ">=": operator.ge, "!=": operator.ne, "==": operator.eq} | {
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_CONDITION = re.compile(r"\s*(\w+)\s*(<=|>=|!=|==|<|>|=)\s*([^\s,]+)\s*(?:,|and\b)?")


def field_named(name: str) -> str:
    if name not in FIELDS.values():
        one_of("A field", name, FIELDS)
    return FIELDS.get(name, name)


def select(recording: Recording[Any], text: str) -> Array:
    """A mask of the episodes that meet every condition.

    ``worker=`` matches any part of the name.
    """
    mask, position, text = np.ones(len(recording), bool), 0, text.strip()
    while position < len(text):
        match = _CONDITION.match(text, position)
        if match is None:
            raise InputError(
                f"Cannot read {text[position:]!r}. Write conditions like: return<0 end=terminated"
            )
        position = match.end()
        field, sign, wanted = field_named(match[1]), match[2], match[3].strip("'\"")
        values = recording._field(field)
        if field in ("end", "worker"):
            one_of(f"The comparison for {field}", sign, ("=", "==", "!="))
            if field == "end":
                one_of("end", wanted, ENDINGS)
            hits = np.fromiter((wanted in value for value in values), bool, len(values))
            mask &= hits != (sign == "!=")
        elif wanted.lower() == "nan":
            mask &= np.isnan(values) != (sign == "!=")
        else:
            try:
                mask &= _OPERATORS[sign](values, float(wanted))
            except ValueError:
                raise InputError(f"{match[1]} is a number, but {wanted!r} is not.") from None
    return mask
