"""Sends what a run that has ended still owes its tracking server."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from recordkit.errors import InputError, ServiceError, require
from recordkit.loggers import outbox
from recordkit.loggers.choose import get_logger
from recordkit.loggers.setup import reopening
from recordkit.reading.logged import STATE
from recordkit.runs.folder import RunFolder
from recordkit.runs.status import is_being_logged_to

_OPTIONS = {
    "mlflow": ("tracking_uri", "tags", "artifact_location"),
    "trackio": ("project", "space_id", "server_url"),
}


def sync(run: Path, tracking_uri: str | None = None) -> str:
    """Send the backlog of the run in this folder, and return a line that says what was done."""
    saved = RunFolder(run).read_json(STATE)
    match saved.get("backend"):
        case {"type": "mlflow" | "trackio" | "wandb" as kind, "options": dict(options)}:
            pass
        case _:
            raise InputError(
                f"{run} is not a run of W&B, MLflow or Trackio: nothing is to be sent."
            )
    if is_being_logged_to(run):
        raise InputError(f"{run} is being logged to, and its logger sends the backlog by itself.")
    if kind == "wandb":
        return _sync_wandb(run)
    chosen = {name: options[name] for name in _OPTIONS[kind] if options.get(name)}
    if tracking_uri is not None and kind == "mlflow":
        chosen["tracking_uri"] = tracking_uri
    status = saved.get("ended")
    with reopening([(str(saved.get("name", run.name)), run)]):
        logger = get_logger(kind, run.parent, str(options.get("exp_name")), quiet=True, **chosen)
    logger._end(None, status if status in ("finished", "killed") else "failed")
    if any((run / outbox.FOLDER).glob("*.jsonl")):
        raise ServiceError("The backlog could not be sent, and is kept. Try again later.")
    if kind == "trackio" and logger._has_backlog():
        raise ServiceError("Trackio could not send its backlog, and keeps it. Try again later.")
    if refusals := getattr(logger, "_refusals", 0):
        return f"{refusals:,} item(s) were deleted since, or were refused. The rest has been sent."
    return f"Everything has been sent. To view it: {logger.view_command()}"


def _sync_wandb(run: Path) -> str:
    """W&B keeps its own log of each start, which its own command sends."""
    require("wandb", "wandb")
    folder = RunFolder(run)
    saved = folder.read_json(STATE)
    while unsent := saved.get("unsent"):
        if subprocess.run([sys.executable, "-m", "wandb", "sync", run / unsent[0]]).returncode:
            raise ServiceError("`wandb sync` failed, and the backlog is kept. Try again later.")
        saved["unsent"] = unsent[1:]
        folder.write_json(STATE, saved)
    return "Everything has been sent."
