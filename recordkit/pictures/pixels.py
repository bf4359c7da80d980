"""The ranges that a picture's values may have, and their conversion to bytes on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.pictures.encoder import Frame

# A float picture above this is not in [0, 1]. Both margins allow for overshoot from resizing.
UNIT_LIMIT = 1.5
_BYTE_MARGIN = 16
# Values between UNIT_LIMIT and this are far more likely metres or ids than gray levels.
DEPTH_LIMIT = 64


def is_in_range(low: float, high: float, scale: float) -> bool:
    """Whether values from ``low`` to ``high``, times ``scale``, are meant as bytes."""
    return low * scale >= -_BYTE_MARGIN and high <= 255 + _BYTE_MARGIN


def white_of(low: float, high: float, dtype: np.dtype[Any]) -> int | None:
    """The value that means white, 1 or 255, or ``None`` if the values fit neither range."""
    white = 1 if dtype.kind not in "iu" and high <= UNIT_LIMIT else 255
    return white if is_in_range(low, high, 255 / white) else None


def to_bytes(pixels: Array, black: float, white: float) -> Frame:
    """Scale ``black`` to 0 and ``white`` to 255. uint8 is left as it is, and NaN becomes black."""
    if pixels.dtype == np.uint8:
        return pixels
    scaled = (pixels.astype(np.float32) - black) * (255 / (white - black))
    return np.asarray(np.nan_to_num(scaled).round().clip(0, 255), np.uint8)
