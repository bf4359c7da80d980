"""Makes a logger from a name, as configuration files give it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from recordkit.errors import one_of
from recordkit.loggers.base import Logger
from recordkit.loggers.console import ConsoleLogger
from recordkit.loggers.csv import CSVLogger
from recordkit.loggers.mlflow import MLFlowLogger
from recordkit.loggers.tensorboard import TensorboardLogger
from recordkit.loggers.trackio import TrackioLogger
from recordkit.loggers.wandb import WandbLogger

_CLASSES: dict[str, Callable[..., Logger]] = {
    "csv": CSVLogger,
    "tensorboard": TensorboardLogger,
    "wandb": WandbLogger,
    "mlflow": MLFlowLogger,
    "trackio": TrackioLogger,
    "console": ConsoleLogger,
}


def get_logger(
    logger_type: str | None,
    logger_name: str | os.PathLike[str],
    experiment_name: str,
    *,
    state_dict: Mapping[str, Any] | None = None,
    service_backend: str = "direct",
    service_backend_options: dict[str, Any] | None = None,
    use_ray_service: bool = False,  # For users of torchrl.record.
    ray_actor_options: dict[str, Any] | None = None,  # For users of torchrl.record.
    **kwargs: Any,
) -> Any:
    """Make a logger from the name of its backend, as configuration files give it.

    Args:
        logger_type: ``"csv"``, ``"tensorboard"``, ``"wandb"``, ``"mlflow"``, ``"trackio"`` or
            ``"console"``. If it is None or empty, None is returned.
        logger_name: the folder that holds the run's folder.
        experiment_name: the run's name.
        state_dict: a logger's ``state_dict()``. Its run is resumed, whatever the two names say.
        service_backend: where the logger runs: ``"direct"``, ``"process"`` or ``"ray"``.
        service_backend_options: options of ``ProcessLogger`` or ``RayLogger``.
        use_ray_service: the same as ``service_backend="ray"``.
        ray_actor_options: options for ``ray.remote``, if the logger runs on Ray.
        kwargs: arguments for the backend. Those in ``wandb_kwargs``, ``mlflow_kwargs`` and so on go
            only to that backend, and are ignored by the others.
    """
    if not logger_type:
        return None
    one_of("logger_type", logger_type, _CLASSES)
    by_backend = {name: kwargs.pop(f"{name}_kwargs", None) for name in _CLASSES}
    options = {**kwargs, **(by_backend[logger_type] or {})}
    if state_dict is not None:
        logger_name, experiment_name = state_dict["log_dir"], state_dict["exp_name"]
        options["if_exists"] = "resume"
        if logger_type == "wandb":
            options["id"] = state_dict.get("local", {}).get("id")
    service_options = dict(service_backend_options or {})
    service_options |= {"ray_actor_options": ray_actor_options} if ray_actor_options else {}
    logger = _CLASSES[logger_type](
        experiment_name,
        log_dir=logger_name,
        service_backend="ray" if use_ray_service else service_backend,
        service_backend_options=service_options,
        **options,
    )
    if state_dict is not None:
        logger.load_state_dict(state_dict)
    return logger
