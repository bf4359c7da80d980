"""The backend for MLflow. What it has yet to send waits on disk, so an outage costs no memory."""

from __future__ import annotations

import functools
import io
import os
import re
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from recordkit._base.journal import Entry, append_to, append_unshared, read_lines
from recordkit._base.leases import locked
from recordkit._base.names import naming, publish, safe_stem, shell_command
from recordkit._base.values import flatten
from recordkit._base.worker import Inbox, Worker
from recordkit._secrets import without_secrets
from recordkit.errors import require
from recordkit.loggers.hosted import Hosted, legal_name, public_address, reason_of
from recordkit.loggers.steps import Point
from recordkit.reading.folders import INDEX
from recordkit.runs.histogram import Histogram

_POINTS_PER_BATCH = 1000
_CHECK_SECONDS = 5
_REFUSALS = ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST")
# A scheme has at least two letters: one letter before the colon is a Windows drive.
_SERVER_URI = re.compile(r"[A-Za-z][\w+.-]+:|databricks(-uc)?$")
_OUTBOX = "outbox"
BATCH_SECONDS = 1.0
RETRY_SECONDS = 5.0
# How long a flush waits before it asks whether the server is still there.
_PATIENCE_SECONDS = 2.0
_FILE_BYTES = 128 << 10
_REFUSED = "refused.jsonl"


@functools.cache
def _key(name: str) -> str:
    return legal_name(name, r"[^\w .-]|^\.\.", 240)


class MLFlowLogger(Hosted):
    """A logger for one run of an MLflow experiment. Values are sent once a second.

    Until then, and throughout an outage, they wait in ``run_dir``.

    Args:
        exp_name: the name of the experiment, and of the run.
        tracking_uri: a server or a database. A folder, or a ``file:`` URI, means an SQLite database
            in that folder. The default is ``MLFLOW_TRACKING_URI``, or else one in ``log_dir``.
        tags: tags for a new experiment.
        artifact_location: where a new experiment keeps its files.
        video_fps: the rate of clips that don't state one. By default the env's real speed.
        log_dir: the folder that holds the run's folder. By default that of a local database, or
            else ``mlflow_logs``.
        options: the other arguments of :class:`Logger`.
    """

    # Several seeds often share a name on the server, and must not end up in one run.
    _is_exclusive = True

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
        elif not _SERVER_URI.match(uri):
            self._database_folder = Path(uri).expanduser().absolute()
            uri = f"sqlite:///{(self._database_folder / 'mlflow.db').as_posix()}"
        self.tracking_uri = uri
        self._experiment_name = exp_name
        self._tags = without_secrets({key: str(value) for key, value in (tags or {}).items()})
        self._artifact_location = artifact_location
        # By kind and name: how many texts or histograms each step has.
        self._repeats: dict[tuple[str, str], Counter[int | None]] = {}
        self._client: Any = None
        log_dir = log_dir or self._database_folder or "mlflow_logs"
        super().__init__(exp_name, log_dir, video_fps=video_fps, **options)

    def _create_experiment(self) -> None:
        self._remember_backend(
            "mlflow",
            exp_name=self._experiment_name,
            tracking_uri=self.tracking_uri if self._database_folder else self._store_name(),
            tags=self._tags,
            artifact_location=self._artifact_location and public_address(self._artifact_location),
        )
        # A server that is new to the run may be its old one, under another address.
        ids = self._run_state.get("mlflow_ids", {})
        self.id = ids.get(self._store_name()) or next(reversed(ids.values()), None)
        outage = None
        try:
            self._check_server()
        except ConnectionError as error:
            outage = error
        else:
            self._connect()
        self._outbox = Outbox(
            self.run_dir, self._send, self._check_server, self._outage_text, self._inbox
        )
        if outage is not None:
            self._outbox.report_outage(outage)

    def _check_server(self) -> None:
        """Raise quickly if the server is down. MLflow's own calls would retry for minutes."""
        if not self.tracking_uri.startswith(("http:", "https:")):
            return
        login = require("mlflow.utils.credentials", "mlflow").get_default_host_creds
        request = require("mlflow.utils.rest_utils", "mlflow").http_request
        try:
            host = login(self.tracking_uri)
            request(host, "/health", "GET", max_retries=0, timeout=_CHECK_SECONDS)
        except self._mlflow.MlflowException as error:
            raise ConnectionError("it does not answer") from error

    def _outage_text(self, error: Exception) -> str:
        return (
            f"MLflow at {self._store_name()} takes no values: {reason_of(error)}. Logging goes "
            "on. The backlog is sent when the server is back, or afterwards by: "
            + shell_command("recordkit", "sync", self.run_dir)
        )

    # The run on the server.

    def _connect(self) -> None:
        folder = self._database_folder
        if folder is not None:
            require("alembic", "mlflow")
            folder.mkdir(parents=True, exist_ok=True)
        # Two processes cannot create the database's tables at once.
        with locked(folder / ".mlflow.lock") if folder else nullcontext():
            client = self._mlflow.MlflowClient(self.tracking_uri)
        run = self._known_run(client)
        if run is not None:
            client.update_run(self.id, status="RUNNING")
        else:
            if self.id is not None:
                self._report_replaced(
                    self.id, "has been deleted on MLflow, or is on another server"
                )
            run = client.create_run(self._experiment_id(client), run_name=self.exp_name)
            self.id = run.info.run_id
        ids = self._run_state.get("mlflow_ids", {})
        self._remember(mlflow_ids=ids | {self._store_name(): self.id})
        self._params = dict(run.data.params)
        self.experiment, self._client = run, client

    def _known_run(self, client: Any) -> Any:
        """This logger's run on the server, or None if it has none yet or that was deleted."""
        try:
            run = self.id and client.get_run(self.id)
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _experiment_id(self, client: Any) -> str:
        """Find or create the experiment. A deleted one keeps its name, so a number is added."""
        location, name, count = self._artifact_location, self._experiment_name, 1
        if location is None and self._database_folder is not None:
            location = (self._database_folder / "artifacts").as_uri()
        while True:
            if (experiment := client.get_experiment_by_name(name)) is None:
                try:
                    return str(client.create_experiment(name, location, self._tags))
                except self._mlflow.MlflowException:
                    if (experiment := client.get_experiment_by_name(name)) is None:
                        raise
            if experiment.lifecycle_stage == "active":
                return str(experiment.experiment_id)
            count += 1
            name = f"{self._experiment_name}_{count}"

    def _store_name(self) -> str:
        """The tracking URI without any password, and without a path that may move."""
        return "local" if self._database_folder else public_address(self.tracking_uri)

    def view_command(self) -> str:
        if self.tracking_uri.startswith("http"):
            return self._store_name()
        store = self.tracking_uri if self._database_folder else "<your tracking URI>"
        return shell_command("mlflow", "ui", "--backend-store-uri", store)

    # Into the outbox.

    def write_scalars(self, points: list[Point]) -> None:
        self._outbox.put({"points": points, "time": time.time_ns() // 1_000_000})

    def _artifact_path(self, kind: str, name: str, step: int, suffix: str) -> str:
        """Where a file goes on the server. The step is padded, so a name's files sort by it."""
        return f"{self._folder.stem(kind, name)}/step_{step:012d}{suffix}"

    def _new_artifact_path(self, kind: str, name: str, step: int, suffix: str) -> str:
        """The path for a text or histogram. A second of one name and step has "~2", as files do."""
        if (counts := self._repeats.get((kind, name))) is not None:
            counts[step] += 1
        else:
            counts = self._repeats[kind, name] = Counter(self._steps_so_far(kind, name))
        count = counts[step]
        return self._artifact_path(kind, name, step, f"~{count}{suffix}" if count > 1 else suffix)

    def _steps_so_far(self, kind: str, name: str) -> list[int | None]:
        """A name's steps in the run folder, which has earlier starts' values and the newest."""
        if kind == "histograms":
            lines = read_lines(self.run_dir / f"{self._folder.stem(kind, name)}.jsonl")
        else:
            index = read_lines(self.run_dir / INDEX)
            lines = (line for line in index if (line.get("kind"), line.get("name")) == (kind, name))
        return [line.get("step") for line in lines]

    def write_file(self, kind: str, name: str, path: Path, step: int) -> None:
        repeat = re.search(r"~\d+$", path.stem)  # A second file of this name and step has "~2".
        target = self._artifact_path(kind, name, step, (repeat[0] if repeat else "") + path.suffix)
        self._outbox.put({"file": path.relative_to(self.run_dir).as_posix(), "as": target})

    def write_histogram(self, name: str, histogram: Histogram, step: int) -> None:
        target = self._new_artifact_path("histograms", name, step, ".json")
        self._outbox.put({"json": histogram._as_json(), "as": target})

    def write_text(self, name: str, text: str, step: int) -> None:
        self._outbox.put({"text": text, "as": self._new_artifact_path("texts", name, step, ".txt")})

    def write_hparams(self, hparams: dict[str, Any]) -> None:
        self._outbox.put({"hparams": hparams})

    def write_recording(self, name: str, folder: Path) -> None:
        target = f"episodes/{safe_stem(name)}"
        if folder.is_relative_to(self.run_dir):
            self._outbox.put({"file": folder.relative_to(self.run_dir).as_posix(), "as": target})
            self._outbox.flush()
        else:  # In a MultiLogger, the recording may be in another output's folder.
            self._check_server()
            self._outbox.flush()
            self._client.log_artifacts(self.id, str(folder), target)

    def flush_backend(self) -> None:
        self._outbox.flush()

    def close_backend(self) -> None:
        try:
            self._outbox.put({"end": time.time_ns() // 1_000_000})
            self._outbox.flush()
        finally:
            self._outbox.close()

    # Out of the outbox, on its thread. Sending a point, file or parameter twice does no harm.

    def _send(self, entries: list[Entry]) -> None:
        if self._client is None:
            self._connect()
        if with_points := [entry for entry in entries if "points" in entry]:
            self._send_or_give_up(self._send_points, *with_points)
        for entry in entries:
            if "points" not in entry:
                self._send_or_give_up(self._send_other, entry)

    def _send_or_give_up(self, send: Callable[..., None], *entries: Entry) -> None:
        """Send entries, or give up those that are refused. An outage is raised, so they wait.

        Artifacts have a store of their own, which MLflow's client has retried already. So while
        the server answers, any failure of an upload is a refusal.
        """
        try:
            send(*entries)
        except Exception as error:
            is_invalid = (
                isinstance(error, ValueError) or getattr(error, "error_code", "") in _REFUSALS
            )
            is_upload = "as" in entries[0]
            if not (is_invalid or is_upload):
                raise
            self._check_server()
            if self._known_run(self._client) is None:
                self._connect()
                self._send_or_give_up(send, *entries)
            else:
                for entry in entries:
                    self._give_up(entry, reason_of(error))

    def _give_up(self, entry: Entry, reason: str) -> None:
        if "file" in entry and not (self.run_dir / entry["file"]).exists():
            self._report_gap(
                "files were deleted while they waited",
                f"{entry['file']} was not sent to MLflow: it was deleted first, as by max_bytes.",
            )
            return
        self._outbox.give_up(entry, reason)
        self._inbox.warn_once(
            "refused",
            f"MLflow refused {entry.get('as', 'a value')}, and others may follow: {reason}. The "
            "run folder has them. To try them again afterwards: "
            + shell_command("recordkit", "sync", self.run_dir),
        )

    def _send_points(self, *entries: Entry) -> None:
        metric = self._mlflow.entities.Metric
        points = [
            metric(_key(name), value, entry["time"], step)
            for entry in entries
            for name, value, step in entry["points"]
        ]
        for start in range(0, len(points), _POINTS_PER_BATCH):
            self._client.log_batch(self.id, points[start : start + _POINTS_PER_BATCH])

    def _send_other(self, entry: Entry) -> None:
        match entry:
            case {"file": file, "as": target}:
                self._upload(self.run_dir / file, target)
            case {"json": content, "as": target}:
                self._client.log_dict(self.id, content, target)
            case {"text": text, "as": target}:
                self._client.log_text(self.id, text, target)
            case {"hparams": hparams}:
                self._send_hparams(hparams)
            case {"end": when} if self._outcome is not None:  # Else the run has since been resumed.
                # MLflow prints an emoji first, which a Windows console may refuse.
                with redirect_stdout(io.StringIO()):
                    self._client.set_terminated(self.id, self._outcome.upper(), when)

    def _upload(self, path: Path, target: str) -> None:
        if not path.resolve(strict=True).is_relative_to(self.run_dir.resolve()):
            raise ValueError(f"{path} is outside the run")
        if path.is_dir():
            self._client.log_artifacts(self.id, str(path), target)
            return
        folder, _, name = target.rpartition("/")
        with tempfile.TemporaryDirectory(prefix=".upload", dir=self.run_dir) as scratch:
            self._client.log_artifact(self.id, str(publish(path, Path(scratch, name))), folder)

    def _send_hparams(self, hparams: dict[str, Any]) -> None:
        new_params = {}
        for name, value in flatten(hparams, "/").items():
            # MLflow's parameters cannot change, so a new value gets a numbered name.
            key, text, count = _key(name), str(value)[:6000], 1
            while self._params.get(key, text) != text:
                count += 1
                key = f"{_key(name)}.{count}"
            if key not in self._params:
                new_params[key] = text
        param = self._mlflow.entities.Param
        self._client.log_batch(self.id, params=[param(*pair) for pair in new_params.items()])
        self._params |= new_params


def _waiting_numbers(folder: Path) -> list[int]:
    return [int(path.stem) for path in folder.glob("*.jsonl") if path.stem.isdecimal()]


def has_backlog(run: Path) -> bool:
    return bool(_waiting_numbers(run / _OUTBOX))


def refused(run: Path) -> list[Entry]:
    """The entries that have been given up, each with its ``reason``."""
    return list(read_lines(run / _OUTBOX / _REFUSED))


class Outbox:
    """A queue on disk of what a server has yet to receive, with a thread that sends it.

    Entries are lines in numbered files, and a file is deleted once it has been sent. An entry that
    the server refuses is given up, and whoever opens the folder next tries it once more.

    Args:
        run: the run folder, in which the files wait.
        send: sends entries. It must be safe to repeat: a file sent in part is sent again whole.
        check: raises, quickly, if the server cannot be reached.
        describe: the warning for an outage, given its error.
        inbox: where that warning goes.
    """

    def __init__(
        self,
        run: Path,
        send: Callable[[list[Entry]], None],
        check: Callable[[], None],
        describe: Callable[[Exception], str],
        inbox: Inbox,
    ) -> None:
        folder = self._folder = run / _OUTBOX
        self._send, self._check, self._describe, self._inbox = send, check, describe, inbox
        self._worker = Worker("outbox", inbox)
        self._lock = threading.Lock()
        # The file that new entries go to.
        self._file: io.FileIO | None = None
        self._is_down = self._is_closed = False
        self._outages = 0
        waiting = _waiting_numbers(folder)
        # The files numbered from `_oldest` up to, but not including, `_next` are waiting.
        self._oldest, self._next = min(waiting, default=0), max(waiting, default=-1) + 1
        with suppress(FileNotFoundError):
            (folder / _REFUSED).rename(self._path(self._next))
            self._next += 1
        if not self.is_empty:
            self._worker.later(BATCH_SECONDS, self._send_all)

    @property
    def is_empty(self) -> bool:
        return self._oldest == self._next

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:012d}.jsonl"

    def put(self, entry: Entry) -> None:
        with self._lock:
            if self._file is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._file = io.FileIO(self._path(self._next), "a+")
                self._next += 1
                self._worker.later(BATCH_SECONDS, self._send_all)
            try:
                append_to(self._file, entry)
            except OSError:
                with naming(self._path(self._next - 1)):
                    raise
            if self._file.tell() > _FILE_BYTES:
                self._close_file()

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def give_up(self, entry: Entry, reason: str) -> None:
        """Set a refused entry aside, so that it doesn't hold up the rest. ``send`` calls this."""
        append_unshared(self._folder / _REFUSED, entry | {"reason": reason})

    def _send_all(self) -> None:
        if self.is_empty or self._is_closed:
            return
        try:
            self._check()
            with self._lock:
                self._close_file()
                stop = self._next
            while self._oldest < stop and not self._is_closed:
                path = self._path(self._oldest)
                self._send(list(read_lines(path)))
                path.unlink(missing_ok=True)
                self._oldest, self._is_down = self._oldest + 1, False
        except Exception as error:
            self.report_outage(error)
        if not self.is_empty:
            self._worker.later(RETRY_SECONDS if self._is_down else BATCH_SECONDS, self._send_all)

    def report_outage(self, error: Exception) -> None:
        if not self._is_down:
            self._is_down, self._outages = True, self._outages + 1
            self._inbox.warn_once(f"outage {self._outages}", self._describe(error))

    def flush(self) -> None:
        """Return once everything has been sent, or the server has turned out to be down."""
        self._worker.submit(self._send_all)
        while True:
            with suppress(TimeoutError):
                return self._worker.wait(_PATIENCE_SECONDS)
            try:
                self._check()
            except Exception as error:
                return self.report_outage(error)

    def close(self) -> None:
        """Stop sending. What has not been sent stays for whoever opens the folder next."""
        self._is_closed = True
        self._worker.cancel(self._send_all)
        with self._lock:
            self._close_file()
        with suppress(OSError):
            self._folder.rmdir()
