"""``TrainingLog``, which logs the losses and other outputs of a training loop's updates."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import numpy as np

from recordkit._base.dtypes import Array
from recordkit._base.values import as_array, flatten, to_host
from recordkit.errors import InputError, one_of, warn, whole_number
from recordkit.loggers.foreign import LoggerLike, as_client
from recordkit.loggers.multi import Patterns, matches
from recordkit.runs.histogram import Histogram

_HISTOGRAM, _SCALARS = "[histogram]", "[scalars]"


class TrainingLog:
    """A callable that takes the output of each update, and logs it once in ``every`` calls.

    A tensor is logged as its mean. A key that contains ``[histogram]`` is logged as a histogram,
    and one that contains ``[scalars]`` as a group of curves, one per element or entry. A call that
    is not due reads nothing.

    Args:
        logger: where the values go.
        every: log once in this many iterations.
        x_axis: ``"env_steps"``, ``"iterations"``, or ``"both"``, which adds ``<name>/iterations``.
            By default env steps if they are given, and otherwise iterations, as offline RL needs.
        include, exclude: names or patterns, without the prefix and the bracketed marks.
        prefix: the prefix of the logged names. It may be empty.
    """

    def __init__(
        self,
        logger: LoggerLike,
        every: int = 1,
        *,
        x_axis: Literal["env_steps", "iterations", "both"] | None = None,
        include: Patterns = None,
        exclude: Patterns = None,
        prefix: str = "train",
    ) -> None:
        one_of("x_axis", x_axis, (None, "env_steps", "iterations", "both"))
        self._logger = as_client(logger, "log_metrics")
        self._every = whole_number("every", every)
        self._x_axis, self._patterns = x_axis, (include, exclude)
        self._prefix = f"{prefix}/" if prefix else ""
        self._iteration = -1
        self._due_at = 0
        self._left_out: set[str] = set()

    def __call__(
        self, output: object, *, env_steps: int | None = None, iteration: int | None = None
    ) -> bool:
        """Log an update's output if it is due, and return whether it was.

        Args:
            output: a dict, a TensorDict, or a list of them to average.
            env_steps: the env steps taken so far.
            iteration: the update's number. By default, one more than the last call's.
        """
        iteration = self._iteration = self._iteration + 1 if iteration is None else iteration
        if self._due_at - self._every <= iteration < self._due_at:
            return False
        if env_steps is None and self._x_axis in ("env_steps", "both"):
            raise InputError(f"x_axis={self._x_axis!r} needs env_steps= in each call.")
        self._due_at = (int(iteration) // self._every + 1) * self._every
        metrics = self._metrics(output if isinstance(output, list | tuple) else [output])
        step = iteration if env_steps is None or self._x_axis == "iterations" else env_steps
        self._logger.log_metrics(metrics, step=step)
        if self._x_axis == "both":
            by_iteration = {f"{name}/iterations": value for name, value in metrics.items()}
            self._logger.log_metrics(by_iteration, step=iteration)
        return True

    def _metrics(self, outputs: Sequence[object]) -> dict[str, Histogram | Array | float]:
        if not outputs or not all(hasattr(output, "items") for output in outputs):
            raise InputError("TrainingLog takes a dict, a TensorDict, or a non-empty list of them.")
        flat = [flatten(output, "/") for output in outputs]
        wanted = {
            f"{index}:{key}": value
            for index, leaves in enumerate(flat)
            for key, value in leaves.items()
            if matches(_unmarked(key), *self._patterns)
        }
        if not wanted:
            raise InputError(f"include and exclude leave none of the metrics: {list(flat[0])}.")
        series = defaultdict(list)
        for indexed, value in to_host(wanted).items():
            key = indexed.partition(":")[2]
            try:
                array = as_array(key, value).astype(np.float64)
                series[key].append(array)
            except InputError:
                if key not in self._left_out:
                    self._left_out.add(key)
                    warn(
                        f"{key!r} is not numeric, so TrainingLog leaves it out. exclude= "
                        "silences this."
                    )
        metrics: dict[str, Histogram | Array | float] = {}
        for key, arrays in series.items():
            name = self._prefix + _unmarked(key)
            joined = np.concatenate([array.reshape(-1) for array in arrays])
            if not joined.size:
                continue
            if _HISTOGRAM in key:
                metrics[name] = Histogram(joined)
            else:
                metrics[name] = np.mean(arrays, 0) if _SCALARS in key else float(joined.mean())
        return metrics


def _unmarked(key: str) -> str:
    return key.replace(_HISTOGRAM, "").replace(_SCALARS, "").strip()
