"""A view of a logger that puts a prefix before every name."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from recordkit._util.values import as_name, flatten
from recordkit.errors import InputError
from recordkit.loggers import access
from recordkit.loggers.media import VideoIntake
from recordkit.store.writer import Files

_NAMED = {
    f"log_{kind}" for kind in ("scalar", "video", "image", "histogram", "array", "str", "recording")
}


def with_prefix(logger: Any, prefix: str) -> Any:
    return logger if prefix == "" else PrefixLogger(logger, prefix)


class PrefixLogger(access.Endpoint):
    def __init__(self, logger: Any, prefix: str) -> None:
        if not isinstance(prefix, str) or not prefix.strip("/"):
            raise InputError(f"A prefix must be a string with more than slashes, got {prefix!r}.")
        self._logger = logger
        self.prefix = prefix.strip("/")
        self._is_muted = access.is_muted(logger)

    def _named(self, name: Any) -> str:
        return f"{self.prefix}/{as_name(name).lstrip('/')}"

    def with_prefix(self, prefix: str) -> Any:
        return with_prefix(self, prefix)

    def client(self, **options: Any) -> PrefixLogger:
        client = self._logger.client(**options) if hasattr(self._logger, "client") else self._logger
        return self if client is self._logger else PrefixLogger(client, self.prefix)

    def start(self) -> PrefixLogger:
        self._logger.start()
        return self

    def log_metrics(
        self, metrics: Any, step: int | None = None, *, keys_sep: str = "/", **options: Any
    ) -> Any:
        named = {self._named(name): value for name, value in flatten(metrics, keys_sep).items()}
        return self._logger.log_metrics(named, step, keys_sep=keys_sep, **options)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        found: Callable[..., Any] = getattr(self._logger, attribute)
        if attribute not in _NAMED:
            return found
        return lambda name, *args, **kwargs: found(self._named(name), *args, **kwargs)

    def __enter__(self) -> PrefixLogger:
        return self

    def __exit__(self, *exception: object) -> None:
        self._logger.close()

    def _video_intake(self) -> VideoIntake | None:
        return access.video_intake(self._logger)

    def _recording_files(self, tag: str) -> Files:
        return access.recording_files(self._logger, self._named(tag))

    def _tokens(self) -> Iterable[str]:
        return access.tokens(self._logger)

    def __repr__(self) -> str:
        return f"{self._logger!r}.with_prefix({self.prefix!r})"
