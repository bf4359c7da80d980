"""A view of a logger that puts a prefix before every name."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from recordkit.errors import InputError
from recordkit.loggers import records
from recordkit.loggers.any_logger import AnyLogger
from recordkit.loggers.foreign import adapted
from recordkit.loggers.media import VideoIntake
from recordkit.loggers.run_dir import RunDir


class PrefixLogger(AnyLogger):
    """A view of a logger that logs ``name`` as ``prefix/name``.

    Whatever is not a logging call, such as ``flush`` or ``run_dir``, is the logger's own.
    """

    def __init__(self, logger: AnyLogger, prefix: str) -> None:
        if not isinstance(prefix, str) or not prefix.strip("/"):
            raise InputError(f"A prefix must be a string with more than slashes, got {prefix!r}.")
        self._logger: Any = logger
        self._output = adapted(logger)
        self.prefix = prefix.strip("/")
        self._is_muted = logger._is_muted

    def _prefixed(self, name: str) -> str:
        return f"{self.prefix}/{name.lstrip('/')}"

    def _submit(self, record: records.Record) -> Path | None:
        named = records.renamed(record, self._prefixed)
        return None if named is None else self._output._submit(named)

    def client(self, **options: object) -> PrefixLogger:
        client = self._logger.client(**options) if hasattr(self._logger, "client") else self._logger
        return self if client is self._logger else PrefixLogger(client, self.prefix)

    def start(self) -> PrefixLogger:
        self._logger.start()
        return self

    def flush(self, timeout: float | None = None) -> None:
        self._logger.flush(timeout)

    def shutdown(self, timeout: float | None = None) -> None:
        self._logger.shutdown(timeout)

    @property
    def is_alive(self) -> bool:
        return bool(self._logger.is_alive)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return getattr(self._logger, attribute)

    def _full_name(self, name: str) -> str:
        return self._output._full_name(self._prefixed(name))

    def _as_logged(self, flat: records.FlatMetrics) -> records.FlatMetrics:
        return {self._full_name(name): value for name, value in flat.items()}

    def _video_intake(self) -> VideoIntake | None:
        return self._output._video_intake()

    def _made_for_recorders(self) -> Any:
        return self._output._made_for_recorders()

    def _run_dir(self) -> RunDir:
        return self._output._run_dir()

    def _tokens(self) -> Iterable[str]:
        return self._output._tokens()

    def __repr__(self) -> str:
        return f"{self._logger!r}.with_prefix({self.prefix!r})"
