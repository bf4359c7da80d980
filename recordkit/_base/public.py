"""Where each public name lives, so that its module is imported only when it is used."""

from __future__ import annotations

import importlib
from typing import Any

_HOMES = {
    "AnyLogger": "loggers.any_logger",
    "Block": "reading.blocks",
    "CSVLogger": "loggers.csv",
    "Camera": "reading.cameras",
    "Clip": "pictures.clip",
    "ClosedError": "errors",
    "ConsoleLogger": "loggers.console",
    "Divergence": "replay.divergence",
    "Episode": "reading.episode",
    "EpisodeStats": "envs.torchrl.episodes",
    "Every": "schedules",
    "FormatError": "errors",
    "Histogram": "store.histogram",
    "InputError": "errors",
    "Keep": "schedules",
    "KeyInfo": "store.format",
    "Logger": "loggers.base",
    "LoggerMonitor": "diagnostics.monitor",
    "LoopRecorder": "envs.loop",
    "MLFlowLogger": "loggers.mlflow",
    "ModelWatch": "diagnostics.watch",
    "MultiLogger": "loggers.multi",
    "Outcome": "tape.selection",
    "Overlay": "pictures.overlay",
    "PixelRenderTransform": "envs.torchrl.render",
    "ProcessLogger": "service.process",
    "RayLogger": "service.ray",
    "Recording": "reading.recording",
    "RecordkitError": "errors",
    "RecordkitWarning": "errors",
    "ReplayError": "errors",
    "ReplayEnv": "replay.env",
    "Run": "reading.run",
    "ServiceError": "errors",
    "Summary": "reading.recording",
    "TensorDictRecorder": "envs.torchrl.episodes",
    "TensorboardLogger": "loggers.tensorboard",
    "TrackioLogger": "loggers.trackio",
    "TrainingLog": "diagnostics.training",
    "VideoRecorder": "envs.torchrl.video",
    "WandbLogger": "loggers.wandb",
    "annotate": "envs.annotations",
    "dump_all": "envs.torchrl.workers",
    "export": "formats.exporting",
    "import_dataset": "formats.importing",
    "film": "replay.film",
    "find_divergence": "replay.divergence",
    "run_again": "replay.again",
    "generate_exp_name": "loggers.setup",
    "get_logger": "loggers.choose",
    "label": "envs.annotations",
    "log_evaluation": "diagnostics.evaluation",
    "open_recording": "reading.recording",
    "open_run": "reading.run",
    "plot_dataset": "plots.dataset_map",
    "plot_reward_sources": "plots.charts",
    "record": "envs.one_line",
    "watch_model": "diagnostics.watch",
}


def public(name: str, package: str = "recordkit") -> Any:
    """The class or function that users import from ``package`` under this name."""
    if name not in _HOMES:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"recordkit.{_HOMES[name]}"), name)
