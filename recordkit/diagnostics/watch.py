"""``watch_model``."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Collection
from typing import Any, Self

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from recordkit._util.values import as_array, to_host
from recordkit.errors import InputError, whole_number
from recordkit.loggers.any_logger import AnyLogger
from recordkit.loggers.foreign import LoggerLike, as_client
from recordkit.store.histogram import Histogram


class ModelWatch:
    """It hooks optimizers and not the model, so the model still pickles and copies."""

    def __init__(
        self,
        logger: AnyLogger,
        model: Any,
        every: int,
        kinds: list[str],
        tag: str,
        step: Callable[[], int] | None,
    ) -> None:
        self._logger, self._tag, self._step = logger, tag, step
        self._every, self._kinds = every, kinds
        self._model = weakref.ref(model)
        self._counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._hook = register_optimizer_step_pre_hook(self._before_step)
        weakref.finalize(model, self._hook.remove)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        count = self._counts[optimizer] = self._counts.get(optimizer, -1) + 1
        if count % self._every == 0:
            owned = {id(each) for group in optimizer.param_groups for each in group["params"]}
            self._log(self._step() if self._step else count, owned)

    def log(self, step: int | None = None) -> None:
        """Log now, for a loop that updates its parameters without a torch optimizer."""
        self._log(step, None)

    def _log(self, step: int | None, owned: Collection[int] | None) -> None:
        model = self._model()
        named = (
            [(n, p) for n, p in model.named_parameters() if owned is None or id(p) in owned]
            if model
            else []
        )
        metrics: dict[str, Any] = {}
        for kind in self._kinds:
            tensors = {name: each.grad if kind == "gradients" else each for name, each in named}
            dense = {
                n: t.detach().to_dense() for n, t in tensors.items() if t is not None and t.numel()
            }
            norms = []
            for name, tensor in to_host(dense).items():
                values = as_array(name, tensor.abs() if tensor.is_complex() else tensor).astype(
                    np.float64
                )
                norms.append(float(np.linalg.norm(values.reshape(-1))))
                metrics[f"{self._tag}/{kind}/{name}"] = Histogram(values)
                metrics[f"{self._tag}/{kind}_norm/{name}"] = norms[-1]
            if norms:
                metrics[f"{self._tag}/{kind}_norm"] = math.hypot(*norms)
        if metrics:
            self._logger.log_metrics(metrics, step=step)

    def remove(self) -> None:
        self._hook.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def watch_model(
    logger: LoggerLike,
    model: torch.nn.Module,
    every: int = 100,
    *,
    gradients: bool = True,
    parameters: bool = True,
    tag: str = "model",
    global_step: Callable[[], int] | None = None,
) -> ModelWatch:
    """Log histograms and norms just before every ``every``-th step of the model's optimizers.

    Call ``remove()`` on the result to stop. The step is the optimizer's count, or
    ``global_step()``.
    """
    if not isinstance(model, torch.nn.Module) or next(model.parameters(), None) is None:
        raise InputError("watch_model needs a torch module that has parameters.")
    kinds = ["gradients"] * gradients + ["parameters"] * parameters
    return ModelWatch(
        as_client(logger, "log_metrics"),
        model,
        whole_number("every", every),
        kinds,
        tag,
        global_step,
    )
