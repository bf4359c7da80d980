"""Decides where a run lives, and whether this process writes it."""

from __future__ import annotations

import itertools
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Literal

from recordkit._base.leases import locked
from recordkit._base.names import safe_stem
from recordkit.errors import InputError, one_of
from recordkit.runs.status import take_over
from recordkit.runs.writers import Entry, Roll, Writer, taking_turns


def generate_exp_name(model_name: str, experiment_name: str) -> str:
    """A unique run name: ``<model_name>_<experiment_name>_<date>_<time>_<random digits>``.

    Such names sort by time, and are valid file names on every system.
    """
    stem = safe_stem(f"{model_name}_{experiment_name}".replace("/", "-")).partition("~")[0]
    return f"{stem[:80]}_{datetime.now():%Y-%m-%d_%H-%M-%S}_{uuid.uuid4().hex[:6]}"


IfExists = Literal["resume", "error", "new"] | None
# The name and folder of each run.
Runs = list[tuple[str, Path]]
# The arguments of the current `reopening` block, and the runs that its loggers have taken so far.
_reopening: ContextVar[tuple[Runs, bool, Runs]] = ContextVar("reopening")


@contextmanager
def reopening(runs: Runs, is_visit: bool = True) -> Iterator[Runs]:
    """Have the loggers made in this block take ``runs``, in turn. Yields the runs that they take.

    Such loggers make no restart. Unless they are visitors, they replace loggers that were killed.
    """
    chosen: Runs = []
    token = _reopening.set((runs, is_visit, chosen))
    try:
        yield chosen
    finally:
        _reopening.reset(token)


def is_reopening() -> bool:
    runs, _, _ = _reopening.get(([], False, []))
    return bool(runs)


def choose_run(
    log_dir: Path, exp_name: object, if_exists: IfExists, entry: Entry
) -> tuple[str, Writer, bool]:
    """The run's name, the logger's lease on it, and whether the run has any files already."""
    one_of("if_exists", if_exists, (None, "resume", "error", "new"))
    if not isinstance(exp_name, str) or not exp_name:
        raise InputError(f"exp_name must be a non-empty string, got {exp_name!r}.")
    runs, is_visit, chosen = _reopening.get(([], False, []))
    if len(chosen) < len(runs):
        name, path = runs[len(chosen)]
        writer = Writer(path, replace(entry, role="visitor" if is_visit else "owner"))
        if not is_visit:
            take_over(writer)
    else:
        name, writer = _free_run(log_dir, exp_name, if_exists, entry)
    chosen.append((name, writer.run))
    return name, writer, any(not name.startswith(".") for name in os.listdir(writer.run))


def _free_run(
    log_dir: Path, exp_name: str, if_exists: IfExists, entry: Entry
) -> tuple[str, Writer]:
    """Take a lease on the first of ``name``, ``name_2``... that ``if_exists`` allows.

    The ranks of a job agree, since each joins the first folder in which it finds another of them.
    """
    may_resume = if_exists in (None, "resume")
    for count in itertools.count(1):
        name = exp_name if count == 1 else f"{exp_name}_{count}"
        path = log_dir / safe_stem(name)
        (path if may_resume else path.parent).mkdir(parents=True, exist_ok=True)
        with taking_turns(path) if may_resume else locked(path):
            roll = Roll(path, ("logger",)).look()
            if entry.is_exclusive and may_resume:
                roll.bury(roll.watch_other_machines())
            loggers = roll.live(None)
            has_same_job = any(logger.job == entry.job for logger in loggers)
            # If this rank has been there, that was for an earlier run, such as another seed's.
            past_loggers = [] if may_resume else roll.of(None)
            ranks = {logger.rank for logger in loggers + past_loggers}
            is_in_use = entry.is_exclusive and any(logger.is_exclusive for logger in loggers)
            is_free = not is_in_use if may_resume else not path.exists()
            if is_free or (has_same_job and entry.rank not in ranks):
                return name, Writer(path, entry)
        if if_exists == "error":
            break
    raise FileExistsError(
        f"The run {path} exists. Choose another name, or pass if_exists='resume' or 'new'."
    )


class NullRun:
    """A stand-in for the SDK's run on ranks that don't write. It accepts any call."""

    def __getattr__(self, name: str) -> NullRun:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: object, **kwargs: object) -> None:
        return None
