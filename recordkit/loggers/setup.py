"""Decides where a run lives and whether this process writes it."""

from __future__ import annotations

import os
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from typing import Any

from recordkit._base.names import safe_stem
from recordkit.errors import InputError, one_of


def generate_exp_name(model_name: str, experiment_name: str) -> str:
    """A unique run name: ``<model_name>_<experiment_name>_<date>_<time>_<random digits>``.

    Such names sort by time, and are valid file names on every system.
    """
    stem = safe_stem(f"{model_name}_{experiment_name}".replace("/", "-")).partition("~")[0]
    return f"{stem[:80]}_{datetime.now():%Y-%m-%d_%H-%M-%S}_{uuid.uuid4().hex[:6]}"


def rank() -> int:
    """This process's rank in a ``torch.distributed`` job, or 0."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    # torchrun sets these before the process group exists.
    number = os.environ.get("RANK", "")
    return int(number) if number.isdecimal() and "WORLD_SIZE" in os.environ else 0


# The name and folder of each run.
Runs = list[tuple[str, Path]]
_reopened: ContextVar[Runs | None] = ContextVar("reopened", default=None)
_chosen: ContextVar[Runs | None] = ContextVar("chosen", default=None)


@contextmanager
def reopening(runs: Runs) -> Iterator[Runs]:
    """The loggers made within take these runs, in turn. It gives the runs that they have taken."""
    chosen: Runs = []
    tokens = _reopened.set(list(runs) if runs else None), _chosen.set(chosen)
    try:
        yield chosen
    finally:
        _reopened.reset(tokens[0])
        _chosen.reset(tokens[1])


def is_reopening() -> bool:
    return _reopened.get() is not None


def choose_run(
    log_dir: Path, exp_name: Any, if_exists: str, claim: Callable[[Path], bool] = lambda path: True
) -> tuple[str, Path, bool]:
    """The run's name, its folder, and whether it is being resumed.

    A folder that ``claim`` refuses is in use, and then a new one is taken.
    """
    one_of("if_exists", if_exists, ("resume", "error", "new"))
    if not isinstance(exp_name, str) or not exp_name:
        raise InputError(f"exp_name must be a non-empty string, got {exp_name!r}.")
    if earlier := _reopened.get():
        name, path = earlier.pop(0)
        claim(path)
    else:
        name, path = _free_run(log_dir, exp_name, if_exists, claim)
    if (chosen := _chosen.get()) is not None:
        chosen.append((name, path))
    return name, path, path.is_dir() and any(not e.name.startswith(".") for e in path.iterdir())


def _free_run(
    log_dir: Path, exp_name: str, if_exists: str, claim: Callable[[Path], bool]
) -> tuple[str, Path]:
    name, count = exp_name, 1
    if if_exists == "resume" and claim(path := log_dir / safe_stem(name)):
        return name, path
    while True:
        path = log_dir / safe_stem(name)
        try:
            path.mkdir(parents=True)  # At once, in case several jobs start together.
        except FileExistsError:
            if if_exists == "error":
                raise FileExistsError(
                    f"The run {path} exists. Choose another name, or pass if_exists='resume' or "
                    "'new'."
                ) from None
        else:
            if claim(path):
                return name, path
        count += 1
        name = f"{exp_name}_{count}"


class Nothing:
    """A stand-in for the SDK's run on ranks that don't write. It accepts any call."""

    def __getattr__(self, name: str) -> Nothing:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        return None
