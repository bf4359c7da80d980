"""``watch_model``, which logs a model's gradients and parameters as it is trained."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Collection
from typing import Self

import numpy as np
import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from recordkit._base.values import as_array, to_host
from recordkit.errors import InputError, whole_number
from recordkit.loggers.any_logger import AnyLogger
from recordkit.loggers.foreign import LoggerLike, as_client
from recordkit.runs.histogram import Histogram


class ModelWatch:
    """A running ``watch_model``, which ``remove()`` or the end of a ``with`` block stops.

    It hooks optimizers and not the model, so the model still pickles and copies.
    """

    def __init__(
        self,
        logger: AnyLogger,
        model: torch.nn.Module,
        every: int,
        kinds: list[str],
        tag: str,
        step: Callable[[], int] | None,
    ) -> None:
        self._logger, self._tag, self._step = logger, tag, step
        self._every, self._kinds = every, kinds
        self._model = weakref.ref(model)
        self._counts: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._hook = register_optimizer_step_pre_hook(self._before_step)
        weakref.finalize(model, self._hook.remove)

    def _before_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        count = self._counts[optimizer] = self._counts.get(optimizer, -1) + 1
        if count % self._every == 0:
            owned = {id(param) for group in optimizer.param_groups for param in group["params"]}
            self._log(self._step() if self._step else count, owned)

    def log(self, step: int | None = None) -> None:
        """Log now, at ``step``, for a loop that updates its parameters without an optimizer."""
        self._log(step, None)

    def _log(self, step: int | None, owned: Collection[int] | None) -> None:
        model = self._model()
        if model is None:
            return
        named = [(n, p) for n, p in model.named_parameters() if owned is None or id(p) in owned]
        metrics: dict[str, Histogram | float] = {}
        for kind in self._kinds:
            tensors = {name: param.grad if kind == "gradients" else param for name, param in named}
            dense = {
                n: t.detach().to_dense() for n, t in tensors.items() if t is not None and t.numel()
            }
            norms = []
            for name, tensor in to_host(dense).items():
                real = tensor.abs() if tensor.is_complex() else tensor
                values = as_array(name, real).astype(np.float64)
                norms.append(float(np.linalg.norm(values.reshape(-1))))
                metrics[f"{self._tag}/{kind}/{name}"] = Histogram(values)
                metrics[f"{self._tag}/{kind}_norm/{name}"] = norms[-1]
            if norms:
                metrics[f"{self._tag}/{kind}_norm"] = math.hypot(*norms)
        if metrics:
            self._logger.log_metrics(metrics, step=step)

    def remove(self) -> None:
        """Stop logging at the optimizers' steps."""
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
    """Log histograms and norms of a model's gradients and parameters as it is trained.

    Call ``remove()`` on the result to stop.

    Args:
        logger: where the values go.
        model: the module to watch.
        every: log once in this many steps of each of its torch optimizers, just before the step.
        gradients: log ``<tag>/gradients/<name>``, and the norms under ``<tag>/gradients_norm``.
        parameters: log ``<tag>/parameters/<name>``, and the norms under ``<tag>/parameters_norm``.
        tag: the prefix of the logged names.
        global_step: a function that gives the step. By default it is the optimizer's count.
    """
    if not isinstance(model, torch.nn.Module) or next(model.parameters(), None) is None:
        raise InputError("watch_model needs a torch module that has parameters.")
    kinds = ["gradients"] * gradients + ["parameters"] * parameters
    client = as_client(logger, "log_metrics")
    return ModelWatch(client, model, whole_number("every", every), kinds, tag, global_step)
