"""Logging calls, checked and converted. ``METHODS`` names the call that makes each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from recordkit._base.dtypes import Array
from recordkit.loggers.media import Footage
from recordkit.runs.histogram import Histogram

# A call's other keyword arguments, which only another library's logger has a use for.
Options = dict[str, Any]


class Scalar(NamedTuple):
    """A ``log_scalar`` call."""

    name: str
    value: float
    step: int | None
    options: Options


class Metrics(NamedTuple):
    """A ``log_metrics`` call, with its names flattened."""

    values: dict[str, float | Histogram]
    step: int | None
    options: Options


class Series(NamedTuple):
    """Statistics of episodes: a point of each name at each step. Steps may repeat."""

    values: dict[str, list[float]]
    steps: list[int]

    def rows(self) -> Iterator[Metrics]:
        for step, *row in zip(self.steps, *self.values.values(), strict=True):
            yield Metrics(dict(zip(self.values, row, strict=True)), step, {})


class Distribution(NamedTuple):
    """A ``log_histogram`` call. ``data`` and ``bins`` are as given, for another library."""

    name: str
    histogram: Histogram
    step: int | None
    options: Options
    data: Any
    bins: Any


class Video(NamedTuple):
    """A ``log_video`` call.

    ``options`` say how to encode the clip. Another library's logger gets ``their_options``.
    """

    name: str
    footage: Footage
    step: int | None
    options: Options
    their_options: Options


class Image(NamedTuple):
    """A ``log_image`` call, with uint8 pixels of ``[H, W, 3 or 4]``."""

    name: str
    pixels: Array
    step: int | None


class WholeArray(NamedTuple):
    """A ``log_array`` call."""

    name: str
    array: Array
    step: int | None


class Text(NamedTuple):
    """A ``log_str`` call."""

    name: str
    text: str
    step: int | None
    options: Options


class Upload(NamedTuple):
    """A ``log_recording`` call. ``name`` is the recording's tag."""

    name: str


class Hparams(NamedTuple):
    """A ``log_hparams`` call, as nested dicts of plain values."""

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


def names_of(record: Record) -> Iterable[str]:
    """The names of the scalars and histograms in a record."""
    if isinstance(record, Metrics | Series):
        return record.values
    return [record.name] if isinstance(record, Scalar | Distribution) else []


def renamed(record: Record, rename: Callable[[str], str | None]) -> Record | None:
    """The record without the names that map to None, or None if that leaves nothing."""
    if isinstance(record, Hparams):
        return record
    if isinstance(record, Metrics | Series):
        values: Any = {new: each for name, each in record.values.items() if (new := rename(name))}
        return record._replace(values=values) if values else None
    name = rename(record.name)
    return None if name is None else record._replace(name=name)
