"""MLflow."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from recordkit._util.names import publish, safe_stem, shell_command
from recordkit._util.values import flatten
from recordkit._util.worker import Worker
from recordkit.errors import require
from recordkit.loggers.backend import Point
from recordkit.loggers.hosted import HostedLogger, restricted
from recordkit.store.histogram import Histogram

_BATCH = 1000
_BATCH_SECONDS = 1.0


class MLFlowLogger(HostedLogger):
    """Logs to a run of the experiment ``exp_name``. Writes are batched, at least once a second.

    Args:
        tracking_uri: a server or a database. A folder, or a ``file:`` URI, means an SQLite database
            in that folder. The default is ``MLFLOW_TRACKING_URI``, or else one in ``log_dir``.
        tags: tags for the experiment.
        artifact_location: where a new experiment keeps its files.
    """

    def __init__(
        self,
        exp_name: str,
        tracking_uri: str | os.PathLike[str] | None = None,
        tags: dict[str, Any] | None = None,
        *,
        artifact_location: str | None = None,
        video_fps: float | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        self._mlflow = require("mlflow", "mlflow")
        uri = os.fspath(
            tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or log_dir or "mlflow_logs"
        )
        if uri.startswith("file:"):
            uri = url2pathname(urlparse(uri).path)
        self._database_folder = None
        if uri.startswith("sqlite:///"):
            self._database_folder = Path(uri.removeprefix("sqlite:///")).absolute().parent
        elif "://" not in uri and uri != "databricks":
            self._database_folder = Path(uri).expanduser().absolute()
            uri = f"sqlite:///{(self._database_folder / 'mlflow.db').as_posix()}"
        self.tracking_uri = uri
        self._experiment_name = exp_name
        self._tags = {key: str(value) for key, value in (tags or {}).items()}
        self._artifact_location = artifact_location
        self._keys: dict[str, str] = {}
        self._points: list[tuple[str, float, int, int]] = []
        log_dir = log_dir or self._database_folder or "mlflow_logs"
        super().__init__(exp_name, log_dir, video_fps=video_fps, **options)

    def _create_experiment(self) -> Any:
        location = self._artifact_location
        if self._database_folder is not None:
            require("alembic", "mlflow")
            self._database_folder.mkdir(parents=True, exist_ok=True)
            location = location or (self._database_folder / "artifacts").as_uri()
        client = self._client = self._mlflow.MlflowClient(self.tracking_uri)
        self._sender = Worker("mlflow", self._inbox, max_bytes=4 * _BATCH)
        known = self._saved.get("mlflow_ids", {})
        self.id = known.get(self._store_name())
        if self.id is not None:
            client.update_run(self.id, status="RUNNING")
            run = client.get_run(self.id)
        else:
            found = client.get_experiment_by_name(self._experiment_name)
            experiment = found.experiment_id if found else None
            experiment = experiment or client.create_experiment(
                self._experiment_name, location, self._tags
            )
            run = client.create_run(experiment, run_name=self.exp_name)
            self.id = run.info.run_id
            self._remember(mlflow_ids=known | {self._store_name(): self.id})
        self._params = dict(run.data.params)
        return run

    def _store_name(self) -> str:
        """The tracking URI without any password, and without a path that may move."""
        return "local" if self._database_folder else self.tracking_uri.rpartition("@")[2]

    def view_command(self) -> str:
        if self.tracking_uri.startswith("http"):
            return self._store_name()
        store = self.tracking_uri if self._database_folder else "<your tracking URI>"
        return shell_command("mlflow", "ui", "--backend-store-uri", store)

    def _key(self, name: str) -> str:
        key = self._keys.get(name)
        if key is None:
            key = self._keys[name] = restricted(name, r"[^\w .-]|^\.\.", 240)
        return key

    def write_scalars(self, points: list[Point]) -> None:
        now = int(time.time() * 1000)
        if not self._points:
            self._sender.later(_BATCH_SECONDS, self._send_when_late)
        self._points += [(self._key(name), value, now, step) for name, value, step in points]
        if len(self._points) >= _BATCH:
            self._sender.submit(self._batch(), _BATCH)

    def _batch(self) -> Callable[[], object]:
        points, self._points = self._points, []
        metric = self._mlflow.entities.Metric
        return lambda: (
            points and self._client.log_batch(self.id, [metric(*each) for each in points])
        )

    def _send_when_late(self) -> None:
        # A caller may hold the lock while it waits for this very worker.
        if not self._lock.acquire(blocking=False):
            self._sender.later(0.01, self._send_when_late)
            return
        try:
            send = self._batch()
        finally:
            self._lock.release()
        send()

    def _artifact(self, kind: str, name: str, step: int, suffix: str) -> tuple[str, str]:
        """Padded, so that the files of a name sort by step."""
        return self._folder.stem(kind, name), f"step_{step:012d}{suffix}"

    def write_file(self, kind: str, name: str, path: Path, step: int) -> None:
        repeat = path.stem.rpartition(str(step))[2]
        folder, file = self._artifact(kind, name, step, repeat + path.suffix)

        def upload() -> None:
            with tempfile.TemporaryDirectory(prefix=".upload", dir=self.run_dir) as scratch:
                self._client.log_artifact(self.id, str(publish(path, Path(scratch, file))), folder)

        self._sender.submit(upload, 1)

    def write_histogram(self, name: str, histogram: Histogram, step: int) -> None:
        super().write_histogram(name, histogram, step)
        target = "/".join(self._artifact("histograms", name, step, ".json"))
        self._sender.submit(
            partial(self._client.log_dict, self.id, histogram._as_json(), target), 1
        )

    def write_text(self, name: str, text: str, step: int) -> None:
        target = "/".join(self._artifact("texts", name, step, ".txt"))
        self._sender.submit(partial(self._client.log_text, self.id, text, target), 1)

    def write_hparams(self, hparams: dict[str, Any]) -> None:
        params = []
        for name, value in flatten(hparams, "/").items():
            # MLflow's parameters cannot change, so a new value gets a numbered name.
            key, text, count = self._key(name), str(value)[:6000], 1
            while self._params.get(key, text) != text:
                count += 1
                key = f"{self._key(name)}.{count}"
            if key not in self._params:
                self._params[key] = text
                params.append(self._mlflow.entities.Param(key, text))
        self._client.log_batch(self.id, params=params)

    def write_recording(self, name: str, folder: Path) -> None:
        self._client.log_artifacts(self.id, str(folder), f"episodes/{safe_stem(name)}")

    def flush_backend(self) -> None:
        self._sender.submit(self._batch())
        self._sender.wait()

    def close_backend(self) -> None:
        self._client.set_terminated(self.id)
