"""The backend for Trackio."""

from __future__ import annotations

import contextvars
import io
import os
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from recordkit._base.names import shell_command
from recordkit.errors import require
from recordkit.loggers.base import take_options
from recordkit.loggers.hosted import Hosted, legal_name, public_address, rows_of, with_public_config
from recordkit.loggers.steps import Point
from recordkit.runs.histogram import Histogram

_RESERVED = frozenset({"step", "time", "run", "project", "timestamp", "metrics"})


def _key(name: str) -> str:
    """A name that Trackio allows. It would rename a reserved one, with a warning at every call."""
    return f"{name}_" if name in _RESERVED else f"x{name}" if name[:2] == "__" else name


class TrackioLogger(Hosted):
    """A logger for Trackio: its local database, unless a Space or a server is named.

    Trackio keeps its database in ``TRACKIO_DIR``; ``run_dir`` holds a copy of every value.

    Args:
        exp_name: the run's name.
        project: the Trackio project.
        video_fps: the rate of clips that don't state one. By default the env's real speed.
        log_dir: the folder that holds the run's folder. By default ``trackio_logs/<project>``.
        kwargs: the other arguments of :class:`Logger`. Any that it lacks go to ``trackio.init``.
    """

    def __init__(
        self,
        exp_name: str,
        project: str = "recordkit",
        *,
        video_fps: float | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        self._sdk = require("trackio", "trackio")
        self.project = project
        options = take_options(kwargs)
        self._init_options = with_public_config(kwargs)
        super().__init__(
            exp_name, log_dir or Path("trackio_logs", project), video_fps=video_fps, **options
        )

    def _create_experiment(self) -> Any:
        self._admit_config(self._init_options)
        remote = {
            name: public_address(str(address).partition("?")[0])
            for name in ("space_id", "server_url")
            if (address := self._init_options.get(name) or os.getenv(f"TRACKIO_{name.upper()}"))
        }
        name = legal_name(self.exp_name, r'[\x00-\x1f<>:"\\|?*]', 120)
        options = {"name": name, "resume": "allow" if self._is_resumed else "never", "embed": False}
        # In a context of its own, because init() ends whichever run the current context has.
        with redirect_stdout(io.StringIO()):
            run = contextvars.Context().run(
                self._sdk.init, self.project, **options | self._init_options
            )
        storage = require("trackio.sqlite_storage", "trackio").SQLiteStorage
        if remote and storage.has_pending_data(self.project):
            run._has_local_buffer = True  # Trackio itself sends an earlier backlog only to a Space.
        self._remember_backend("trackio", exp_name=self.exp_name, project=self.project, **remote)
        return run

    def view_command(self) -> str:
        return shell_command("trackio", "show", "--project", self.project)

    def _log_row(self, row: Mapping[str, object], step: int) -> None:
        self.experiment.log({_key(name): value for name, value in row.items()}, step=step)

    def write_scalars(self, points: list[Point]) -> None:
        for row, step in rows_of(points):
            self._log_row(row, step)

    def write_histogram(self, name: str, histogram: Histogram, step: int) -> None:
        value = self._sdk.Histogram(np_histogram=(histogram.counts, histogram.edges))
        self._log_row({name: value}, step)

    def write_text(self, name: str, text: str, step: int) -> None:
        self._log_row({name: self._sdk.Markdown(text)}, step)

    def write_file(self, kind: str, name: str, path: Path, step: int) -> None:
        if kind != "arrays":
            media = self._sdk.Video if kind == "videos" else self._sdk.Image
            self._log_row({name: media(str(path))}, step)

    def write_hparams(self, hparams: dict[str, Any]) -> None:
        run = self.experiment
        run.config.update(hparams)
        # Trackio sends the config with one row only, keeps the first of a batch, and has no public
        # way to send it again.
        self.flush_backend()
        run._config_logged = False
        run.log({}, step=0)

    def flush_backend(self) -> None:
        run = self.experiment
        if run._is_local:
            with run._client_lock:
                run._flush_queues_inline()

    def close_backend(self) -> None:
        with redirect_stdout(io.StringIO()):
            self.experiment.finish()
