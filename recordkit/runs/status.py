"""A run's starts and its status, which follow from the loggers that come and go."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from recordkit._base import leases
from recordkit._base.disk import if_there_is_room
from recordkit._base.lifecycle import Outcome
from recordkit.reading.folders import HPARAMS, STATE
from recordkit.runs import counts
from recordkit.runs.folder import read_json, update_state
from recordkit.runs.restarts import note_restart
from recordkit.runs.writers import Entry, Roll, Writer, taking_turns

Status = Literal["running", "finished", "failed", "killed"]
_LOGGED = ("scalars/*", "videos/*", "episodes/*", "*tfevents*", ".counts/*", HPARAMS)


def _at_work(roll: Roll) -> list[Entry]:
    return [it for it in roll.live(None) if it.start is not None and it.role != "visitor"]


def next_start(run: Path) -> tuple[int, bool]:
    """The start that a logger would be part of if it began now, and whether that is a restart."""
    return _next_start(run, Roll(run).look())


def _next_start(run: Path, roll: Roll) -> tuple[int, bool]:
    # The folder may be there only for the user's own files, such as a config.
    has_data = any(any(run.glob(pattern)) for pattern in _LOGGED)
    has_data = has_data or any(it.frames for it in roll.entries.values())
    has_data = has_data or bool(read_json(run / STATE).get("steps"))
    is_next = not _at_work(roll) and (has_data or bool(roll.of(None)))
    return roll.start + is_next, is_next and has_data


def begin(writer: Writer, may_restart: bool) -> None:
    """A logger is about to write. If no other is at work in a run with data, that is a restart."""
    run, own = writer.run, writer.entry
    roll = Roll(run).look()
    local = (it for it in _at_work(roll) if leases.is_local(roll.leases[it.id]))
    is_known_elsewhere = any(it.is_muted <= own.is_muted for it in local)
    silent = set() if is_known_elsewhere else roll.watch_other_machines()
    with taking_turns(run):
        roll.look().bury(silent)
        start, is_restart = _next_start(run, roll)
        if is_restart and may_restart:
            logged = max(read_json(run / STATE).get("steps", {}).values(), default=1) - 1
            note_restart(run, counts.latest(run, roll) or logged)
        writer.update(start=start if may_restart else roll.start, outcome=None)
        roll.note(writer.entry)
        if own.role != "visitor":
            _save_status(run)
    writer.look_for_neighbours()


def take_over(writer: Writer) -> None:
    """A logger service was started again, so the death of its job's logger is no outcome."""
    with taking_turns(writer.run):
        roll = Roll(writer.run, ("logger",)).look()
        roll.bury(set())
        own = (it for it in roll.of(None) if it.job == writer.entry.job)
        killed = (it for it in own if it.id not in roll.leases and it.outcome is None)
        roll.note(*(replace(entry, role="copy") for entry in killed))


def is_being_logged_to(run: Path) -> bool:
    """Whether a logger that would not share the run has it open."""
    roll = Roll(run, ("logger",)).look()
    silent = roll.watch_other_machines()
    return any(it.is_exclusive and roll.leases[it.id] not in silent for it in roll.live(None))


def is_orphaned(run: Path) -> bool:
    """Whether the latest start has had copies of a logger, but no owner."""
    roll = Roll(run, ("logger",)).look()
    roles = {it.role for it in roll.of(None) if it.start == roll.start}
    return "copy" in roles and "owner" not in roles


def leave(writer: Writer, outcome: Outcome) -> None:
    """The last logger to leave writes the run's status."""
    run = writer.run
    with suppress(FileNotFoundError), taking_turns(run):  # The run may have been deleted.
        writer.update(outcome=outcome)
        writer.leave()
        if writer.entry.start is not None and writer.entry.role != "visitor":
            _save_status(run)
    writer.release()


def _save_status(run: Path) -> None:
    with if_there_is_room():
        update_state(run, lambda state: {"status": status_of(run)})


def status_of(run: Path) -> Status | None:
    """The worst outcome among the owners of the latest start, unless a logger is at work."""
    roll = Roll(run, ("logger",)).look()
    loggers = [it for it in roll.of(None) if it.role != "visitor"]
    if not loggers:
        if roll.live(None) and not (run / STATE).exists():
            return "running"
        saved: Status | None = read_json(run / STATE).get("status")
        return "killed" if saved == "running" else saved
    start = max(it.start or 0 for it in loggers)
    outcomes = {it.outcome or "killed" for it in loggers if (it.start, it.role) == (start, "owner")}
    # Copies may have begun the start, while their owner has yet to write anything itself.
    if _at_work(roll) or (not outcomes and any(it.role == "owner" for it in roll.live(None))):
        return "running"
    outcomes = outcomes or {"killed"}
    return "failed" if "failed" in outcomes else "killed" if "killed" in outcomes else "finished"
