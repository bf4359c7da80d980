"""The log of a run's restarts."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from recordkit._base.disk import if_there_is_room
from recordkit._base.dtypes import Array
from recordkit._base.journal import append_line, read_lines

RESTARTS = "restarts.jsonl"
# Steps that go back more often than this are those of several writers, and not of restarts.
MOST_UNLOGGED = 64


@dataclass
class Restart:
    """One time that a run was resumed, and the step that it went on from.

    ``sizes`` has each scalar file's bytes at that time, and ``tags`` each ``start_step``. The tags
    in ``apart`` count frames of their own.
    """

    time: float
    step: int
    sizes: dict[str, int]
    tags: dict[str, int] = field(default_factory=dict)
    apart: set[str] = field(default_factory=set)

    def last_step_kept(self, name: str) -> int | None:
        """The step past which this restart abandons a name's earlier points, if it has one."""
        if prefixes := [tag for tag in (*self.tags, *self.apart) if name.startswith(f"{tag}/")]:
            return self.tags.get(max(prefixes, key=len))
        return max(self.tags.values(), default=None)


def rows_that_go_back(steps: Array) -> list[int]:
    """The first few rows whose step is below that of the row before."""
    rows = np.flatnonzero(np.diff(steps) < 0) + 1
    return list(map(int, rows[: MOST_UNLOGGED + 1]))


def attempt_starts(at_restarts: list[int], going_back: list[int], is_ours: bool) -> list[int]:
    """Where a scalar's later attempts begin, given where restarts fell and where its steps go back.

    Another tool's run keeps no log of its restarts, so only there do the steps decide.
    """
    if at_restarts or is_ours:
        return at_restarts
    return going_back if len(going_back) <= MOST_UNLOGGED else []


def note_restart(run: Path, step: int, **details: object) -> None:
    """Log that the run goes on from ``step``. For a ``start_step``, give ``tag`` and ``apart``."""
    files = (run / "scalars").rglob("*.csv")
    sizes = {path.relative_to(run).as_posix(): path.stat().st_size for path in files}
    line = {"time": time.time(), "step": step, "tag": None, "sizes": sizes}
    with if_there_is_room():
        append_line(run / RESTARTS, line | details)


def read_restarts(run: Path) -> list[Restart]:
    """The run's restarts. A recorder's ``start_step`` is merged into its logger's restart."""
    restarts: list[Restart] = []
    for line in read_lines(run / RESTARTS):
        match line:
            case {"time": float(when), "step": int(step), "tag": tag, "sizes": dict(sizes)}:
                has_tag = restarts and str(tag) in restarts[-1].tags
                is_tag_restarted = has_tag and sizes != restarts[-1].sizes
                if tag is None or not restarts or is_tag_restarted:
                    valid_sizes = {name: size for name, size in sizes.items() if type(size) is int}
                    restarts.append(Restart(when, step, valid_sizes))
                if tag is not None:
                    restarts[-1].step = restarts[-1].tags[str(tag)] = step
                    restarts[-1].apart |= set(map(str, line.get("apart", ())))
    return restarts
