"""The logger backends. The names of ``torchrl.record.loggers`` can be imported from here too."""

from typing import Any

import recordkit


# For users of torchrl.record.
def __getattr__(name: str) -> Any:
    if name not in dir(recordkit):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(recordkit, name)
