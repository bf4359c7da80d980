"""Sends what a run that has ended still owes its tracking server."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from recordkit._secrets import without_secrets
from recordkit.errors import InputError, ServiceError, require
from recordkit.loggers import mlflow
from recordkit.loggers.choose import get_logger
from recordkit.loggers.hosted import gap_of, public_address
from recordkit.loggers.setup import reopening
from recordkit.reading.folders import STATE
from recordkit.runs.folder import read_json, update_state
from recordkit.runs.status import is_being_logged_to, status_of

# For each backend: the option and the variable with its server's address, and its other options.
_OPTIONS = {
    "mlflow": ("tracking_uri", "MLFLOW_TRACKING_URI", ("tags", "artifact_location")),
    "trackio": ("server_url", "TRACKIO_SERVER_URL", ("project", "space_id")),
    "wandb": ("base_url", "WANDB_BASE_URL", ()),
}


def sync(run: Path, address: str | None = None) -> str:
    """Send the backlog of the run in this folder, and return a line that says what was done.

    Whatever could not be sent is kept, and is an error. ``address`` replaces the saved one.
    """
    state = read_json(run / STATE)
    match state.get("backend"):
        case {"type": "mlflow" | "trackio" | "wandb" as kind, "options": dict(saved)}:
            pass
        case _:
            raise InputError(
                f"{run} is not a run of W&B, MLflow or Trackio: nothing is to be sent."
            )
    if is_being_logged_to(run) or (kind == "trackio" and status_of(run) == "running"):
        raise InputError(f"{run} is being logged to, and its logger sends the backlog by itself.")
    address_option, variable, other_options = _OPTIONS[kind]
    options = {name: saved[name] for name in (address_option, *other_options) if saved.get(name)}
    # The saved address has no password, which the same address in the environment may have.
    addresses = [os.environ.get(variable, ""), options.get(address_option, "")]
    if all(addresses) and len({public_address(url.partition("?")[0]) for url in addresses}) == 1:
        options[address_option] = os.environ[variable]
    options |= {address_option: address} if address else {}
    if kind == "wandb":
        summary = _sync_wandb(run, state, options.get(address_option))
    elif kind == "mlflow":
        summary = _sync_mlflow(run, state, options)
    else:
        summary = _sync_trackio(run, state, options)
    if gap := gap_of(read_json(run / STATE)):
        return f"{summary} The server may lack values that the run folder has: {gap}."
    return summary


def _reopen(run: Path, state: dict[str, Any], options: dict[str, Any]) -> str:
    """Open and end a logger, which sends the backlog. Returns the command that shows the run."""
    backend, ended = state["backend"], state.get("ended")
    name = str(backend["options"].get("exp_name"))
    with reopening([(str(state.get("name", run.name)), run)]):
        logger = get_logger(backend["type"], run.parent, name, quiet=True, **options)
    logger._end(None, ended if ended in ("finished", "killed") else "failed")
    return str(logger.view_command())


def _sync_mlflow(run: Path, state: dict[str, Any], options: dict[str, Any]) -> str:
    view = _reopen(run, state, options)
    if mlflow.has_backlog(run):
        raise ServiceError("The backlog could not be sent, and is kept. Try again later.")
    if refused := mlflow.refused(run):
        raise ServiceError(
            f"MLflow refused {len(refused):,} item(s), which are kept, and took the rest. The "
            f"first reason: {refused[0].get('reason')}"
        )
    return f"The backlog has been sent (to view the run: {view})."


def _sync_trackio(run: Path, state: dict[str, Any], options: dict[str, Any]) -> str:
    """Have Trackio send the backlog that it keeps in its own database."""
    storage = require("trackio.sqlite_storage", "trackio").SQLiteStorage
    project = options["project"]
    had_backlog = storage.has_pending_data(project)
    if had_backlog or options.keys() & {"server_url", "space_id"}:
        _reopen(run, state, options)
    if storage.has_pending_data(project):
        raise ServiceError("Trackio could not send its backlog, and keeps it. Try again later.")
    if had_backlog:
        return "The backlog has been sent."
    return f"Nothing is waiting in Trackio's database, {storage.get_project_db_path(project)}."


def _sync_wandb(run: Path, state: dict[str, Any], base_url: str | None) -> str:
    """Send W&B's own log of each start, except those that ``wandb sync`` has marked as sent."""
    require("wandb", "wandb")
    unsent, sent = list(state.get("unsent", ())), 0
    while unsent:
        log_folder = run / unsent.pop(0)
        changes: dict[str, object] = {"unsent": unsent}
        if not any(log_folder.glob("*.wandb")):
            changes["gap"] = f"W&B's log in {log_folder.name} has been deleted"
        elif not any(log_folder.glob("*.wandb.synced")):
            _send_wandb_log(log_folder, base_url)
            sent += 1
        update_state(run, lambda _: changes)  # noqa: B023
    return f"W&B's log of {sent} start(s) has been sent." if sent else "No log of W&B's is waiting."


def _send_wandb_log(log_folder: Path, base_url: str | None) -> None:
    """Run ``wandb sync``, and read from its output whether it failed.

    It exits with 0 whatever happens, and marks a log as sent even if the values were refused.
    """
    command = [sys.executable, "-m", "wandb", "sync", "--include-online", str(log_folder)]
    variables = os.environ | {"WANDB_SILENT": "false", "WANDB_SHOW_ERRORS": "true"}
    # The command's own logs would otherwise go into the current folder.
    variables["WANDB_DIR"] = str(log_folder.absolute().parents[1])
    variables |= {"WANDB_BASE_URL": base_url} if base_url else {}
    result = subprocess.run(
        command,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    lines = without_secrets(result.stdout).splitlines()
    errors = [line for line in lines if "ERROR" in line]
    # A killed start's log ends in the middle of a record. All before that is sent, with no mark.
    # Newer versions then print an error, and older ones "done."
    failures = [line for line in errors if "ends with an incomplete record" not in line]
    marks = list(log_folder.glob("*.wandb.synced"))
    is_done = marks or errors or result.stdout.rstrip().endswith("done.")
    if result.returncode or failures or not is_done:
        for mark in marks:
            mark.unlink()
        reason = " ".join(failures or lines[-1:])
        raise ServiceError(f"W&B did not take {log_folder}, which is kept. It says: {reason:.500}")
