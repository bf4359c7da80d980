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
    """The live loggers that have begun, other than visitors."""
    begun = (logger for logger in roll.live(None) if logger.start is not None)
    return [logger for logger in begun if logger.role != "visitor"]


def next_start(run: Path, roll: Roll | None = None) -> tuple[int, bool]:
    """The start that a logger would be part of if it began now, and whether that is a restart."""
    roll = roll or Roll(run).look()
    # The folder may be there only for the user's own files, such as a config.
    has_data = any(any(run.glob(pattern)) for pattern in _LOGGED)
    has_data = has_data or any(entry.frames for entry in roll.entries.values())
    has_data = has_data or bool(read_json(run / STATE).get("steps"))
    is_new_start = not _at_work(roll) and (has_data or bool(roll.of(None)))
    return roll.start + is_new_start, is_new_start and has_data


def begin(writer: Writer, may_restart: bool) -> None:
    """Note that a logger begins. If no other is at work in a run with data, that is a restart."""
    run, own = writer.run, writer.entry
    roll = Roll(run).look()
    local = (logger for logger in _at_work(roll) if leases.is_local(roll.leases[logger.id]))
    is_known_elsewhere = any(logger.is_muted <= own.is_muted for logger in local)
    silent = set() if is_known_elsewhere else roll.watch_other_machines()
    with taking_turns(run):
        roll.look().bury(silent)
        start, is_restart = next_start(run, roll)
        if is_restart and may_restart:
            logged = max(read_json(run / STATE).get("steps", {}).values(), default=1) - 1
            note_restart(run, counts.latest(run, roll) or logged)
        writer.update(start=start if may_restart else roll.start, outcome=None)
        roll.note(writer.entry)
        if own.role != "visitor":
            _save_status(run)
    writer.look_for_neighbours()


def take_over(writer: Writer) -> None:
    """Replace the job's killed loggers after a service's restart, so they decide no status."""
    with taking_turns(writer.run):
        roll = Roll(writer.run, ("logger",)).look()
        roll.bury(set())
        gone = (logger for logger in roll.of(None) if logger.id not in roll.leases)
        killed = (logger for logger in gone if logger.outcome is None)
        own = (logger for logger in killed if logger.job == writer.entry.job)
        roll.note(*(replace(logger, role="copy") for logger in own))


def is_being_logged_to(run: Path) -> bool:
    """Whether a logger that would not share the run has it open."""
    roll = Roll(run, ("logger",)).look()
    silent = roll.watch_other_machines()
    exclusive = (logger for logger in roll.live(None) if logger.is_exclusive)
    return any(roll.leases[logger.id] not in silent for logger in exclusive)


def is_orphaned(run: Path) -> bool:
    """Whether the latest start has had copies of a logger, but no owner."""
    roll = Roll(run, ("logger",)).look()
    roles = {logger.role for logger in roll.of(None) if logger.start == roll.start}
    return "copy" in roles and "owner" not in roles


def leave(writer: Writer, outcome: Outcome) -> None:
    """Save a logger's outcome, give up its lease, and bring the run's status up to date."""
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
    loggers = [logger for logger in roll.of(None) if logger.role != "visitor"]
    if not loggers:
        if roll.live(None) and not (run / STATE).exists():
            return "running"
        saved: Status | None = read_json(run / STATE).get("status")
        return "killed" if saved == "running" else saved
    start = max(logger.start or 0 for logger in loggers)
    owners = [logger for logger in loggers if (logger.start, logger.role) == (start, "owner")]
    # Copies may have begun the start, while their owner has yet to write anything itself.
    is_owner_awaited = not owners and any(logger.role == "owner" for logger in roll.live(None))
    if _at_work(roll) or is_owner_awaited:
        return "running"
    outcomes = {owner.outcome or "killed" for owner in owners} or {"killed"}
    return "failed" if "failed" in outcomes else "killed" if "killed" in outcomes else "finished"
