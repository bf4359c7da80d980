"""The logger backends. The names of ``torchrl.record.loggers`` can be imported from here too."""

from typing import Any

import recordkit


def __getattr__(name: str) -> Any:
    if name in recordkit.__all__:
        return getattr(recordkit, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
