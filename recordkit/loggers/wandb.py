"""The backend for Weights & Biases."""

from __future__ import annotations

import glob
import os
import re
import sys
import time
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array
from recordkit._base.jobs import rank
from recordkit._base.names import shell_command
from recordkit.errors import InputError, require, warn
from recordkit.loggers.base import take_options
from recordkit.loggers.hosted import (
    Hosted,
    legal_name,
    public_address,
    reason_of,
    rows_of,
    with_public_config,
)
from recordkit.loggers.records import Series
from recordkit.loggers.steps import Point
from recordkit.runs.histogram import Histogram

# W&B asks for at most 1,000 rows a minute. Statistics leave some of them to the user.
_BURST_ROWS, _ROWS_A_SECOND = 200, 10
_EXIT_CODES = {"finished": 0, "failed": 1, "killed": 255}
_DEFAULT_SERVER = "https://api.wandb.ai"
_FAILED_UPLOAD = re.compile(rb'"level":"ERROR.*"msg":"[^"]*(fatal|upload)')
_EXTREMES = {"_min": np.fmin, "_max": np.fmax}


class WandbLogger(Hosted):
    """A logger for one Weights & Biases run.

    W&B drops values whose step is below its own, so each group of names gets its own axis, as in
    TorchRL: ``train/loss`` is plotted against ``train/step``.

    Args:
        exp_name: the run's name.
        offline: send nothing, and so need no account. ``recordkit sync`` can send the run later.
        save_dir: the folder that holds the run's folder. By default ``wandb_logs``.
        id: the W&B run to resume. By default ``WANDB_RUN_ID``, or else the id in the run folder.
        project: the W&B project.
        base_url: the address of a W&B server of your own.
        video_fps: the rate of clips that don't state one. By default the env's real speed.
        log_env_packages: put the versions of Python and of its packages in the run's config.
        kwargs: the other arguments of :class:`Logger`, whose ``log_dir`` means ``save_dir``. Any
            that it lacks go to ``wandb.init``.
    """

    # Several seeds often share a name on the server, and must not end up in one run.
    _is_exclusive = True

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
        wants_new = kwargs.get("fork_from") or kwargs.get("resume") in ("never", False)
        if wants_new:
            options.setdefault("if_exists", "new")
        elif kwargs.get("resume") == "must":
            options.setdefault("if_exists", "resume")
        self._wants_new = bool(wants_new)
        self._thinner = Thinner(_BURST_ROWS, _ROWS_A_SECOND)
        if base_url is not None:
            settings = kwargs.get("settings") or {}
            if isinstance(settings, Mapping):
                kwargs["settings"] = self._sdk.Settings(**{**settings, "base_url": base_url})
            else:
                settings.base_url = base_url
        self.offline, self.id, self.project = offline, id, project
        self._init_options = with_public_config(kwargs) | ({"mode": "offline"} if offline else {})
        self._logs_packages = log_env_packages
        self._axes_of: dict[str, tuple[str, str]] = {}
        super().__init__(
            exp_name, save_dir or log_dir or "wandb_logs", video_fps=video_fps, **options
        )
        self.save_dir = self.log_dir
        is_renamed = self.exp_name not in (exp_name, f"{exp_name}_rank{rank()}")
        if wants_new and is_renamed and not self._is_muted:
            warn(f"The run {exp_name!r} exists, so the new run is {self.exp_name!r}.")

    def _create_experiment(self) -> Any:
        saved = None if self._wants_new else self._run_state.get("wandb_id")
        wanted = self.id or os.environ.get("WANDB_RUN_ID") or saved
        if wanted in self._run_state.get("former_ids", ()):
            wanted = saved
        if saved and wanted != saved and not self._is_told_to_resume:
            raise InputError(
                f"{self.run_dir} holds the W&B run {saved!r}, and not {wanted!r}. For a folder of "
                "its own, choose another name or pass if_exists='new'. If it does go on from that "
                "run, pass if_exists='resume'."
            )
        self._admit_config(self._init_options)
        # W&B names a start's log by its second, and would write over one from the same second.
        time.sleep(min(max(self._run_state.get("started", 0) + 1 - time.time(), 0), 1))
        run = self._start_run(wanted, may_replace=wanted is not None and wanted == saved)
        self.id = run.id
        self._log_folder = os.path.relpath(Path(run.dir).parent, self.run_dir)
        unsent = [*self._run_state.get("unsent", ()), *([] if run.disabled else [self._log_folder])]
        # Without the address, `sync` would send a private server's run to the public one.
        server = public_address(run.settings.base_url)
        self._remember_backend("wandb", base_url=None if server == _DEFAULT_SERVER else server)
        self._remember(started=int(time.time()), wandb_id=run.id, unsent=unsent)
        if self._logs_packages:
            packages = {dist.name: dist.version for dist in metadata.distributions() if dist.name}
            python = {"version": sys.version, "executable": sys.executable}
            env = run.config.get("env")
            is_free = env is None or (isinstance(env, Mapping) and "packages" in env)
            name = "env" if is_free else "python_env"
            versions = {"python": python, "packages": packages}
            run.config.update({name: versions}, allow_val_change=True)
        return run

    def _start_run(self, wanted: str | None, may_replace: bool) -> Any:
        """Resume or start the run, or else go offline.

        A deleted run looks like an outage, so with ``may_replace`` a new run is tried first.
        """
        errors = self._sdk.errors
        resume = {"id": wanted, "resume": "allow"} if wanted else {}
        options = {"name": self.exp_name, "project": self.project, "dir": str(self.run_dir)}
        options["reinit"] = "create_new"
        for is_resumed in (True, False) if may_replace else (True,):
            try:
                run = self._sdk.init(
                    **options | (resume if is_resumed else {}) | self._init_options
                )
            except errors.AuthenticationError:
                raise
            except errors.CommError as error:
                problem = reason_of(error)
                continue
            if not is_resumed:
                self._report_replaced(str(wanted), "cannot be resumed, and may have been deleted")
            return run
        self._inbox.warn_once(
            "offline",
            f"W&B could not start the run ({problem}), so it is logged offline. Send it with: "
            + shell_command("recordkit", "sync", self.run_dir),
        )
        return self._sdk.init(**options | resume | self._init_options | {"mode": "offline"})

    def view_command(self) -> str:
        run = self.experiment
        if run.offline or run.disabled:
            return shell_command("recordkit", "view" if run.disabled else "sync", self.run_dir)
        return public_address(str(run.url))

    def _key_and_axis(self, name: str) -> tuple[str, str]:
        if name not in self._axes_of:
            # Media keys become file names, and "*" is a pattern to define_metric.
            key = legal_name(name, r'[\x00-\x1f<>:"\\|?*]|^_', 160)
            group = key.rpartition("/")[0]
            axis = f"{group}/step" if group else "step"
            self._axes_of[name] = (key, axis)
            if key != axis:
                self.experiment.define_metric(axis, hidden=True)
                self.experiment.define_metric(key, step_metric=axis)
        return self._axes_of[name]

    def _log_row(self, row: Mapping[str, object], step: int) -> None:
        placed: dict[str, object] = {}
        for name, value in row.items():
            key, axis = self._key_and_axis(name)
            placed.setdefault(axis, step)
            placed[key] = value
        self.experiment.log(placed)

    def write_scalars(self, points: list[Point]) -> None:
        for row, step in rows_of(points):
            self._log_row(row, step)

    def write_histogram(self, name: str, histogram: Histogram, step: int) -> None:
        value = self._sdk.Histogram(np_histogram=(histogram.counts, histogram.edges))
        self._log_row({name: value}, step)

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
        title = legal_name(f"{self.id}-{name}".replace("/", "-"), r"[^A-Za-z0-9_.-]", 120)
        artifact = self._sdk.Artifact(title, type="recording")
        artifact.add_dir(str(folder))
        self.experiment.log_artifact(artifact)

    def _send_series(self, series: Series) -> None:
        for thinned in self._thinner.add(series):
            super()._send_series(thinned)

    def flush_backend(self) -> None:
        """Send the statistics that wait. W&B has no flush: its own process writes what it gets."""
        for thinned in self._thinner.rest():
            self._forward(super()._send_series, thinned)

    def close_backend(self) -> None:
        is_online = not (self.experiment.offline or self.experiment.disabled)
        self.experiment.finish(exit_code=_EXIT_CODES[self._outcome or "finished"])
        if is_online and not _has_failed(self.run_dir / self._log_folder):
            unsent = self._run_state["unsent"]
            self._remember(unsent=[folder for folder in unsent if folder != self._log_folder])


def _has_failed(log_folder: Path) -> bool:
    """Whether W&B gave up an upload during one start, which it says only in its debug log."""
    try:
        with (log_folder / "logs/debug-internal.log").open("rb") as log:
            return any(map(_FAILED_UPLOAD.search, log))
    except FileNotFoundError:
        return False


class Thinner:
    """A rate limit on rows of statistics, which merges those that exceed it.

    It lets ``burst`` rows through at once, and ``rate`` a second from then on. A merged row has
    the mean of each name, and its extremes as ``<name>_min`` and ``<name>_max``.
    """

    def __init__(self, burst: float, rate: float) -> None:
        self._burst, self._rate = burst, rate
        self._allowance, self._checked_at = burst, time.monotonic()
        # The rows that have yet to be sent, grouped by the names that they have.
        self._waiting: dict[tuple[str, ...], Series] = {}
        self._names: set[str] = set()

    def add(self, series: Series) -> list[Series]:
        """Queue some rows, and return those that the limit lets through now."""
        now, names = time.monotonic(), tuple(series.values)
        self._allowance = min(self._allowance + (now - self._checked_at) * self._rate, self._burst)
        self._checked_at = now
        self._names.update(names)
        waiting = self._waiting.setdefault(names, Series({name: [] for name in names}, []))
        waiting.steps.extend(series.steps)
        for name, values in series.values.items():
            waiting.values[name].extend(values)
        due = []
        while self._waiting and self._allowance >= 1:  # The longest waiting goes first.
            share = max(int(self._allowance / len(self._waiting)), 1)
            due.append(self._merged(self._waiting.pop(next(iter(self._waiting))), share))
            self._allowance -= len(due[-1].steps)
        return due

    def rest(self) -> list[Series]:
        """Take all the rows that wait, merged into one for each set of names."""
        waiting, self._waiting = self._waiting, {}
        self._allowance -= len(waiting)
        return [self._merged(series, 1) for series in waiting.values()]

    def _merged(self, series: Series, rows: int) -> Series:
        """Merge a series into at most ``rows`` rows, each at the last step that it covers.

        A row may stand for a window of episodes already, and then weighs as much as they do.
        """
        if len(series.steps) <= rows:
            return series
        edges = np.linspace(0, len(series.steps), rows + 1).astype(int)
        starts = edges[:-1]
        columns = {name: np.array(values, np.float64) for name, values in series.values.items()}
        count_name = next((name for name in columns if name.endswith("/episodes")), None)
        weights = np.ones(len(series.steps)) if count_name is None else columns[count_name]

        def mean(values: Array) -> Array:
            totals: Array = np.add.reduceat(values * weights, starts)
            return totals / np.add.reduceat(weights, starts)

        merged: dict[str, Array] = {}
        with np.errstate(all="ignore"):
            for name, values in columns.items():
                measure, suffix = name[:-4], name[-4:]
                if name == count_name:
                    merged[name] = np.add.reduceat(values, starts)
                elif suffix in _EXTREMES and measure in self._names:
                    merged[name] = _EXTREMES[suffix].reduceat(values, starts)
                elif suffix == "_std" and measure in columns:
                    offsets = columns[measure] - mean(columns[measure]).repeat(np.diff(edges))
                    merged[name] = np.sqrt(mean(values**2 + offsets**2))
                else:
                    merged[name] = mean(values)
                    for ending, extreme in _EXTREMES.items():
                        if name + ending not in self._names:
                            merged[name + ending] = extreme.reduceat(values, starts)
        steps = [series.steps[stop - 1] for stop in edges[1:]]
        return Series({name: values.tolist() for name, values in merged.items()}, steps)
