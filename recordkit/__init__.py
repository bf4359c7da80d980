"""Record reinforcement-learning runs: video, transitions and metrics.

Names are imported on first use, so ``import recordkit`` loads neither torch nor av.
"""

from typing import TYPE_CHECKING

from recordkit.lazy import exports

if TYPE_CHECKING:
    from recordkit.analysis.dataset_map import plot_dataset
    from recordkit.analysis.episode import open_recording
    from recordkit.analysis.evaluation import log_evaluation
    from recordkit.analysis.export import export
    from recordkit.analysis.plots import plot_reward_sources
    from recordkit.analysis.training import TrainingLog
    from recordkit.analysis.watch import watch_model
    from recordkit.errors import (
        ClosedError,
        FormatError,
        InputError,
        RecordkitError,
        RecordkitWarning,
        ServiceError,
    )
    from recordkit.loggers.base import Logger
    from recordkit.loggers.choose import get_logger
    from recordkit.loggers.console import ConsoleLogger
    from recordkit.loggers.csv import CSVLogger
    from recordkit.loggers.histogram import Histogram
    from recordkit.loggers.mlflow import MLFlowLogger
    from recordkit.loggers.multi import MultiLogger
    from recordkit.loggers.run import open_run
    from recordkit.loggers.setup import generate_exp_name
    from recordkit.loggers.tensorboard import TensorboardLogger
    from recordkit.loggers.trackio import TrackioLogger
    from recordkit.loggers.wandb import WandbLogger
    from recordkit.monitor import LoggerMonitor
    from recordkit.oneline import record
    from recordkit.schedules import Every, Keep
    from recordkit.service.process import ProcessLogger
    from recordkit.service.ray import RayLogger
    from recordkit.transforms.episodes import EpisodeStats, TensorDictRecorder
    from recordkit.transforms.render import PixelRenderTransform
    from recordkit.transforms.replay import ReplayEnv, find_divergence
    from recordkit.transforms.video import VideoRecorder
    from recordkit.transforms.workers import dump_all
    from recordkit.video.overlay import Overlay

__all__ = [
    "CSVLogger",
    "ClosedError",
    "ConsoleLogger",
    "EpisodeStats",
    "Every",
    "FormatError",
    "Histogram",
    "InputError",
    "Keep",
    "Logger",
    "LoggerMonitor",
    "MLFlowLogger",
    "MultiLogger",
    "Overlay",
    "PixelRenderTransform",
    "ProcessLogger",
    "RayLogger",
    "RecordkitError",
    "RecordkitWarning",
    "ReplayEnv",
    "ServiceError",
    "TensorDictRecorder",
    "TensorboardLogger",
    "TrackioLogger",
    "TrainingLog",
    "VideoRecorder",
    "WandbLogger",
    "dump_all",
    "export",
    "find_divergence",
    "generate_exp_name",
    "get_logger",
    "log_evaluation",
    "open_recording",
    "open_run",
    "plot_dataset",
    "plot_reward_sources",
    "record",
    "watch_model",
]

__getattr__ = exports(
    __name__,
    {
        "CSVLogger": "loggers.csv",
        "ClosedError": "errors",
        "ConsoleLogger": "loggers.console",
        "EpisodeStats": "transforms.episodes",
        "Every": "schedules",
        "FormatError": "errors",
        "Histogram": "loggers.histogram",
        "InputError": "errors",
        "Keep": "schedules",
        "Logger": "loggers.base",
        "LoggerMonitor": "monitor",
        "MLFlowLogger": "loggers.mlflow",
        "MultiLogger": "loggers.multi",
        "Overlay": "video.overlay",
        "PixelRenderTransform": "transforms.render",
        "ProcessLogger": "service.process",
        "RayLogger": "service.ray",
        "RecordkitError": "errors",
        "RecordkitWarning": "errors",
        "ReplayEnv": "transforms.replay",
        "ServiceError": "errors",
        "TensorDictRecorder": "transforms.episodes",
        "TensorboardLogger": "loggers.tensorboard",
        "TrackioLogger": "loggers.trackio",
        "TrainingLog": "analysis.training",
        "VideoRecorder": "transforms.video",
        "WandbLogger": "loggers.wandb",
        "dump_all": "transforms.workers",
        "export": "analysis.export",
        "find_divergence": "transforms.replay",
        "generate_exp_name": "loggers.setup",
        "get_logger": "loggers.choose",
        "log_evaluation": "analysis.evaluation",
        "open_recording": "analysis.episode",
        "open_run": "loggers.run",
        "plot_dataset": "analysis.dataset_map",
        "plot_reward_sources": "analysis.plots",
        "record": "oneline",
        "watch_model": "analysis.watch",
    },
)


def __dir__() -> list[str]:
    return __all__
