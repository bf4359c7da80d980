"""Logging calls, checked and converted. ``METHODS`` names the call that makes each kind."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recordkit._base.arrays import as_tensor
from recordkit._base.dtypes import Array
from recordkit._base.values import as_array, as_scalar, as_step, flatten, to_host
from recordkit.errors import InputError
from recordkit.loggers.media import RAW_INTAKE, Footage, Options
from recordkit.runs.histogram import Histogram

_MAX_CURVES = 1024
FlatMetrics = dict[str, float | Histogram]
_steps_lock = threading.Lock()
# By a logger's id and a name: the steps at which it has been given a clip.
_steps_used: dict[int, dict[str, set[int]]] = {}


def as_metrics(metrics: Any, separator: str) -> tuple[FlatMetrics, list[str]]:
    """Flatten nested metrics into a number or histogram per name. Also return the names of Nones.

    Each element of a vector gets a name of its own.
    """
    if not hasattr(metrics, "items"):
        raise InputError(f"log_metrics takes a dict or a TensorDict, got {type(metrics).__name__}.")
    if type(metrics) is dict and all(
        type(name) is str and name and type(value) is float for name, value in metrics.items()
    ):
        return dict(metrics), []
    flat: FlatMetrics = {}
    none_names = []
    leaves = to_host(flatten(metrics, separator))
    for name, value in leaves.items():
        if not name:
            raise InputError("A metric's name must not be empty.")
        if value is None:
            none_names.append(name)
        elif isinstance(value, Histogram):
            flat[name] = value
        elif isinstance(value, float | int) or (value := as_array(name, value)).size == 1:
            flat[name] = as_scalar(name, value)
        elif not 0 < value.size <= _MAX_CURVES:
            raise InputError(
                f"{name!r} has {value.size} values, and log_metrics makes a curve of each, for up "
                f"to {_MAX_CURVES}. Wrap it in Histogram(...), or keep it whole with log_array."
            )
        else:
            for index, number in np.ndenumerate(value.squeeze()):
                element = separator.join([name, *map(str, index)])
                if element in leaves or element in flat:
                    raise InputError(
                        f"{element!r} names a metric, and also an element of {name!r}. Rename one."
                    )
                flat[element] = as_scalar(name, number)
    return flat, none_names


class Axes:
    """Metrics that serve as x axes. The latest value of each holds until it is logged again."""

    def __init__(self, main: str | None, additional: Sequence[str] | None) -> None:
        self._main = main
        self._additional = [additional] if isinstance(additional, str) else list(additional or ())
        if self._additional and main is None:
            raise InputError("additional_x_axes needs x_axis, the name of the main axis.")
        self.is_used = main is not None
        self._latest: dict[str, int | None] = {}

    def place(
        self, scalars: dict[str, float], step: int | None
    ) -> tuple[int | None, list[tuple[str, float, int]]]:
        """Note the axes among ``scalars``. Return the step, and the additional axes' points."""
        axes, curves = (self._main, *self._additional), {}
        for name, value in scalars.items():
            axis = next((axis for axis in axes if f"/{name}".endswith(f"/{axis}")), None)
            if axis is not None:
                self._latest[axis] = as_step(value)
            else:
                curves[name] = value
        extra = [
            (f"{name}/{axis}", value, axis_step)
            for axis in self._additional
            if (axis_step := self._latest.get(axis)) is not None
            for name, value in curves.items()
        ]
        return self._latest.get(self._main or "") if step is None else step, extra


class Scalar(NamedTuple):
    """A ``log_scalar`` call."""

    name: str
    value: float
    step: int | None
    options: Options


class Metrics(NamedTuple):
    """A ``log_metrics`` call, with its names flattened."""

    values: FlatMetrics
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
    """A ``log_histogram`` call. Another library's logger gets its raw ``data`` and ``bins``."""

    name: str
    histogram: Histogram
    step: int | None
    options: Options
    data: object
    bins: object


class Video(NamedTuple):
    """A ``log_video`` call.

    ``options`` say how to encode the clip. Another library's logger gets ``foreign_options``.
    """

    name: str
    footage: Footage
    step: int | None
    options: Options
    foreign_options: Options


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
    """The record under new names. Those that map to None are dropped, and None means all were."""
    if isinstance(record, Hparams):
        return record
    if isinstance(record, Metrics | Series):
        values: Any = {new: value for old, value in record.values.items() if (new := rename(old))}
        return record._replace(values=values) if values else None
    name = rename(record.name)
    return None if name is None else record._replace(name=name)


def call(logger: Any, record: Record) -> Path | None:
    """Turn a record back into a call of the logger's ``log_*``, as TorchRL's loggers take it."""
    method, result = METHODS[type(record)], None
    match record:
        case Series():
            for row in record.rows():
                call(logger, row)
        case Metrics(values, step, options) if hasattr(logger, method):
            logger.log_metrics(values, step=step, **options)
        case Metrics(values, step, _):
            for name, metric in values.items():
                logger.log_scalar(name, metric, step=step)
        case Scalar(name, value, step, options) | Text(name, value, step, options):
            getattr(logger, method)(name, value, step=step, **options)
        case Distribution(name, _, step, options, data, bins):
            bins_option = {} if bins is None else {"bins": bins}
            logger.log_histogram(name, data, step=step, **bins_option, **options)
        case Video(name, footage, step, _, foreign_options):
            video = as_tensor(footage.clip(RAW_INTAKE, {})._as_logged())
            name, step = _unused_name_and_step(logger, name, step)
            result = logger.log_video(name=name, video=video, step=step, **foreign_options)
        case Image(name, array, step) | WholeArray(name, array, step):
            result = getattr(logger, method)(name, array, step=step)
        case Hparams() | Upload():
            getattr(logger, method)(*record)
    return Path(result) if isinstance(result, str | os.PathLike) else None


def _unused_name_and_step(logger: object, name: str, step: int | None) -> tuple[str, int]:
    """A name and step for a clip. Other libraries overwrite a clip if that pair is repeated."""
    with _steps_lock:
        used = _steps_used.get(id(logger))
        if used is None:
            used = _steps_used[id(logger)] = defaultdict(set)
            if hasattr(type(logger), "__weakref__"):
                weakref.finalize(logger, _steps_used.pop, id(logger), None)
        if step is None:
            step = max(used[name], default=-1) + 1
        names = itertools.chain([name], (f"{name}_{count}" for count in itertools.count(2)))
        name = next(candidate for candidate in names if step not in used[candidate])
        used[name].add(step)
    return name, step
