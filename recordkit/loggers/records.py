"""Logging calls, checked and converted. ``METHODS`` names the call that makes each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from recordkit._util.dtypes import Array
from recordkit.loggers.media import Footage
from recordkit.store.histogram import Histogram

# A call's other keyword arguments, which only another library's logger has a use for.
Options = dict[str, Any]


class Scalar(NamedTuple):
    name: str
    value: float
    step: int | None
    options: Options


class Metrics(NamedTuple):
    values: dict[str, float | Histogram]
    step: int | None
    options: Options


class Series(NamedTuple):
    """Statistics of episodes: a point of each name at each step."""

    values: dict[str, list[float]]
    steps: list[int]

    def rows(self) -> Iterator[Metrics]:
        for step, *row in zip(self.steps, *self.values.values(), strict=True):
            yield Metrics(dict(zip(self.values, row, strict=True)), step, {})


class Distribution(NamedTuple):
    """``data`` and ``bins`` are as they were given, for another library's logger."""

    name: str
    histogram: Histogram
    step: int | None
    options: Options
    data: Any
    bins: Any


class Video(NamedTuple):
    """``options`` say how to encode it. Another library's logger gets ``their_options``."""

    name: str
    footage: Footage
    step: int | None
    options: Options
    their_options: Options


class Image(NamedTuple):
    name: str
    pixels: Array
    step: int | None


class WholeArray(NamedTuple):
    name: str
    array: Array
    step: int | None


class Text(NamedTuple):
    name: str
    text: str
    step: int | None
    options: Options


class Upload(NamedTuple):
    """Of the recording with this tag."""

    name: str


class Hparams(NamedTuple):
    values: dict[str, Any]


Record = (
    Scalar | Metrics | Series | Distribution | Video | Image | WholeArray | Text | Upload | Hparams
)

METHODS: dict[type, str] = {
    Scalar: "log_scalar",
    Metrics: "log_metrics",
    Series: "log_metrics",
    Distribution: "log_histogram",
    Video: "log_video",
    Image: "log_image",
    WholeArray: "log_array",
    Text: "log_str",
    Upload: "log_recording",
    Hparams: "log_hparams",
}


def renamed(record: Record, rename: Callable[[str], str | None]) -> Record | None:
    """The record without the names that map to None, or None if that leaves nothing."""
    if isinstance(record, Hparams):
        return record
    if isinstance(record, Metrics | Series):
        values: Any = {new: each for name, each in record.values.items() if (new := rename(name))}
        return record._replace(values=values) if values else None
    name = rename(record.name)
    return None if name is None else record._replace(name=name)
