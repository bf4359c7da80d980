"""The errors and the warning that recordkit raises, and the checks that many layers share."""

from __future__ import annotations

import importlib
import operator
import os
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType, ModuleType
from typing import Any

from recordkit._secrets import without_secrets


class RecordkitError(Exception):
    """Base of every error that recordkit defines. Its text hides passwords and keys."""

    def __str__(self) -> str:
        return str(without_secrets(super().__str__()))


class InputError(RecordkitError, ValueError):
    """An argument, or the env's data, cannot be recorded as it is."""


class ReplayError(InputError):
    """An episode cannot be drawn or restored. ``step`` and ``key`` are where a replay departed."""

    step: int | None = None
    key: str | tuple[str, ...] | None = None


class FormatError(RecordkitError, ValueError):
    """A folder or file is damaged, foreign, or from a newer release."""


class ClosedError(RecordkitError, RuntimeError):
    """A logger was used after it was shut down, or in a process where it cannot write."""


class ServiceError(RecordkitError, ConnectionError):
    """A logger service is gone, or did not answer within the deadline."""


class RecordkitWarning(UserWarning):
    """Something was recorded, but probably not as you intended."""


_LIBRARIES = tuple(
    f"{os.sep}{name}{os.sep}" for name in ("torchrl", "tensordict", "torch", "gymnasium")
)
_PACKAGE = os.path.dirname(__file__) + os.sep
_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Collect this thread's calls of ``warn`` in a list, for a caller that shows them itself."""
    token = _collected.set(messages := list[str]())
    try:
        yield messages
    finally:
        _collected.reset(token)


def warn(message: str) -> None:
    """Warn at the user's own line, however many library frames lie in between."""
    if (messages := _collected.get()) is not None:
        messages.append(without_secrets(message))
        return
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_back is not None:
        path = frame.f_code.co_filename
        if not path.startswith(_PACKAGE) and not any(name in path for name in _LIBRARIES):
            break
        frame, level = frame.f_back, level + 1
    warnings.warn(without_secrets(message), RecordkitWarning, stacklevel=level)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}, which could not be imported ({error}). "
            f'In your clone of recordkit, run: pip install ".[{extra}]"'
        ) from error


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Return ``value`` as an int of at least ``least``, or raise an error that names it."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or number < least:
        raise InputError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    return number


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    """Raise an error that lists the choices unless ``value`` is one of them."""
    if value not in list(choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
