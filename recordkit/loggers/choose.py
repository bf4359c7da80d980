"""Makes a logger from a name, as configuration files give it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from recordkit._util.public import public
from recordkit.errors import one_of

_CLASSES = {
    "csv": "CSVLogger",
    "tensorboard": "TensorboardLogger",
    "wandb": "WandbLogger",
    "mlflow": "MLFlowLogger",
    "trackio": "TrackioLogger",
    "console": "ConsoleLogger",
}


def get_logger(
    logger_type: str | None,
    logger_name: str | os.PathLike[str],
    experiment_name: str,
    *,
    state_dict: Mapping[str, Any] | None = None,
    service_backend: str = "direct",
    service_backend_options: dict[str, Any] | None = None,
    use_ray_service: bool = False,
    ray_actor_options: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """A logger for the run ``experiment_name`` in the folder ``logger_name``; ``None`` for no type.

    ``wandb_kwargs``, ``mlflow_kwargs`` and so on go to that backend and are ignored by the others.
    Other keywords go to whichever is chosen. With ``state_dict``, the saved run is resumed.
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
    logger = public(_CLASSES[logger_type])(
        experiment_name,
        log_dir=logger_name,
        service_backend="ray" if use_ray_service else service_backend,
        service_backend_options=service_options,
        **options,
    )
    if state_dict is not None:
        logger.load_state_dict(state_dict)
    return logger
