"""Weights & Biases."""

from __future__ import annotations

import glob
import os
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from recordkit._util.names import shell_command
from recordkit.errors import InputError, require, warn
from recordkit.loggers.backend import take_options
from recordkit.loggers.hosted import HostedLogger, restricted
from recordkit.loggers.rows import RowLogger


class WandbLogger(RowLogger, HostedLogger):
    """Logs to a W&B run. Arguments that :class:`Logger` doesn't know go to ``wandb.init``.

    W&B drops values whose step is below its own, so each group of names gets its own axis, as in
    TorchRL: ``train/loss`` is plotted against ``train/step``.
    """

    def __init__(
        self,
        exp_name: str,
        offline: bool = False,
        save_dir: str | os.PathLike[str] | None = None,
        id: str | None = None,
        project: str | None = None,
        base_url: str | None = None,
        *,
        video_fps: float | None = None,
        log_env_packages: bool = True,
        **kwargs: Any,
    ) -> None:
        self._sdk = require("wandb", "wandb")
        log_dir = kwargs.pop("log_dir", None)
        if save_dir and log_dir:
            raise InputError("save_dir and log_dir mean the same. Pass one of them.")
        if kwargs.pop("anonymous", None) not in (None, False, "never"):
            warn("W&B no longer has anonymous runs. To log with no account, pass offline=True.")
        options = take_options(kwargs)
        if "WANDB_SWEEP_ID" in os.environ:  # Every trial is a run of its own, with the agent's id.
            options.setdefault("if_exists", "new")
        if base_url is not None:
            settings = kwargs.get("settings") or {}
            if isinstance(settings, Mapping):
                kwargs["settings"] = self._sdk.Settings(**{**settings, "base_url": base_url})
            else:
                settings.base_url = base_url
        self.offline, self.id, self.project = offline, id, project
        self._init_options = kwargs | ({"mode": "offline"} if offline else {})
        self._logs_packages = log_env_packages
        self._axes_of: dict[str, tuple[str, str]] = {}
        super().__init__(
            exp_name, save_dir or log_dir or "wandb_logs", video_fps=video_fps, **options
        )
        self.save_dir = self.log_dir

    def _create_experiment(self) -> Any:
        self.run_dir.mkdir(parents=True, exist_ok=True)
        wanted = self.id or os.environ.get("WANDB_RUN_ID") or self._saved.get("wandb_id")
        options = {"name": self.exp_name, "dir": str(self.run_dir), "reinit": "create_new"}
        options |= {"id": wanted, "resume": "allow"} if wanted else {}
        run = self._sdk.init(project=self.project, **options | self._init_options)
        self.id = run.id
        self._remember(wandb_id=run.id)
        if self._logs_packages:
            packages = {each.name: each.version for each in metadata.distributions() if each.name}
            python = {"version": sys.version, "executable": sys.executable}
            run.config.update(
                {"env": {"python": python, "packages": packages}}, allow_val_change=True
            )
        return run

    def view_command(self) -> str:
        run = self.experiment
        if run.offline or run.disabled:
            return shell_command("wandb", "sync", Path(run.dir).parent)
        return str(run.url)

    def _key_and_axis(self, name: str) -> tuple[str, str]:
        found = self._axes_of.get(name)
        if found is None:
            # Media keys become file names, and "*" is a pattern to define_metric.
            key = restricted(name, r'[\x00-\x1f<>:"\\|?*]|^_', 160)
            group = key.rpartition("/")[0]
            axis = f"{group}/step" if group else "step"
            found = self._axes_of[name] = (key, axis)
            if key != axis:
                self.experiment.define_metric(axis, hidden=True)
                self.experiment.define_metric(key, step_metric=axis)
        return found

    def _log_row(self, row: dict[str, Any], step: int) -> None:
        placed: dict[str, Any] = {}
        for name, value in row.items():
            key, axis = self._key_and_axis(name)
            placed.setdefault(axis, step)
            placed[key] = value
        self.experiment.log(placed)

    def write_text(self, name: str, text: str, step: int) -> None:
        self._log_row({name: text}, step)

    def write_file(self, kind: str, name: str, path: Path, step: int) -> None:
        if kind == "videos":
            self._log_row({name: self._sdk.Video(str(path), format="mp4")}, step)
        elif kind == "images":
            self._log_row({name: self._sdk.Image(str(path))}, step)
        else:
            pattern = glob.escape(str(path))
            self.experiment.save(pattern, base_path=str(self.run_dir), policy="now")

    def write_hparams(self, hparams: dict[str, Any]) -> None:
        self.experiment.config.update(hparams, allow_val_change=True)

    def write_recording(self, name: str, folder: Path) -> None:
        title = restricted(f"{self.id}-{name}".replace("/", "-"), r"[^A-Za-z0-9_.-]", 120)
        artifact = self._sdk.Artifact(title, type="recording")
        artifact.add_dir(str(folder))
        self.experiment.log_artifact(artifact)

    def flush_backend(self) -> None:
        """W&B has no flush: its own process writes what it is sent."""
