"""What a reader meets when a shard is dropped or replaced while it reads."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

from recordkit.errors import FormatError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class DroppedError(FormatError):
    """A shard is gone. Its spared episodes, if it had any, are in a copy."""


def dropped_error(shard: Path) -> DroppedError:
    return DroppedError(
        f"{shard} has been dropped or deleted since it was opened. refresh() gives the episodes "
        "that are left."
    )


def repeated_after_drops(read: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function that first finds where its episodes are now, and then reads them.

    If a shard goes in between, the function is called again. If the same shard is missed twice,
    an episode was not spared, and the error is raised.
    """

    @functools.wraps(read)
    def repeating(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        missed: list[str] = []
        while True:
            try:
                return read(*args, **kwargs)
            except DroppedError as error:
                if str(error) in missed:
                    raise
                missed.append(str(error))

    return repeating
