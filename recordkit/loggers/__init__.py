"""The logger backends. The names of ``torchrl.record.loggers`` can be imported from here too."""

from typing import Any

from recordkit._base.public import public


def __getattr__(name: str) -> Any:
    return public(name, __name__)
