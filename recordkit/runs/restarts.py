"""The log of a run's restarts."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from pathlib import Path

from recordkit._base.journal import append_line, read_lines

RESTARTS = "restarts.jsonl"


@dataclass
class Restart:
    """One time that a run was resumed, and the step that it went on from.

    ``sizes`` has each scalar file's bytes at that time, and ``tags`` each ``start_step``.
    """

    time: float
    step: int
    sizes: dict[str, int]
    tags: dict[str, int] = field(default_factory=dict)


def note_restart(run: Path, step: int, tag: str | None = None) -> None:
    """A logger has resumed the run at ``step``, or a recorder was told to start there."""
    files = (run / "scalars").rglob("*.csv")
    sizes = {path.relative_to(run).as_posix(): path.stat().st_size for path in files}
    append_line(run / RESTARTS, {"time": time.time(), "step": step, "tag": tag, "sizes": sizes})


def read_restarts(run: Path) -> list[Restart]:
    """A recorder's ``start_step`` belongs to its logger's restart, and gives that its step."""
    restarts: list[Restart] = []
    for line in read_lines(run / RESTARTS):
        match line:
            case {"time": float(at), "step": int(step), "tag": tag, "sizes": dict(sizes)}:
                is_again = (
                    restarts and str(tag) in restarts[-1].tags and sizes != restarts[-1].sizes
                )
                if tag is None or not restarts or is_again:
                    counted = {name: size for name, size in sizes.items() if type(size) is int}
                    restarts.append(Restart(at, step, counted))
                if tag is not None:
                    restarts[-1].step = restarts[-1].tags[str(tag)] = step
    return restarts
