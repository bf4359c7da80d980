"""Record reinforcement-learning runs: video, transitions and metrics.

Names are imported on first use, so ``import recordkit`` loads neither torch nor av.
"""

from typing import TYPE_CHECKING, Any

from recordkit._base.public import public

if TYPE_CHECKING:
    from recordkit.diagnostics.evaluation import log_evaluation
    from recordkit.diagnostics.monitor import LoggerMonitor
    from recordkit.diagnostics.training import TrainingLog
    from recordkit.diagnostics.watch import ModelWatch, watch_model
    from recordkit.envs.annotations import annotate, label
    from recordkit.envs.loop import LoopRecorder
    from recordkit.envs.one_line import record
    from recordkit.envs.torchrl.episodes import EpisodeStats, TensorDictRecorder
    from recordkit.envs.torchrl.render import PixelRenderTransform
    from recordkit.envs.torchrl.video import VideoRecorder
    from recordkit.envs.torchrl.workers import dump_all
    from recordkit.errors import (
        ClosedError,
        FormatError,
        InputError,
        RecordkitError,
        RecordkitWarning,
        ReplayError,
        ServiceError,
    )
    from recordkit.formats.exporting import export
    from recordkit.formats.importing import import_dataset
    from recordkit.loggers.any_logger import AnyLogger
    from recordkit.loggers.base import Logger
    from recordkit.loggers.choose import get_logger
    from recordkit.loggers.console import ConsoleLogger
    from recordkit.loggers.csv import CSVLogger
    from recordkit.loggers.mlflow import MLFlowLogger
    from recordkit.loggers.multi import MultiLogger
    from recordkit.loggers.setup import generate_exp_name
    from recordkit.loggers.tensorboard import TensorboardLogger
    from recordkit.loggers.trackio import TrackioLogger
    from recordkit.loggers.wandb import WandbLogger
    from recordkit.pictures.clip import Clip
    from recordkit.pictures.overlay import Overlay
    from recordkit.plots.charts import plot_reward_sources
    from recordkit.plots.dataset_map import plot_dataset
    from recordkit.reading.blocks import Block
    from recordkit.reading.cameras import Camera
    from recordkit.reading.episode import Episode
    from recordkit.reading.recording import Recording, Summary, open_recording
    from recordkit.reading.run import Run, open_run
    from recordkit.replay.again import run_again
    from recordkit.replay.divergence import Divergence, find_divergence
    from recordkit.replay.env import ReplayEnv
    from recordkit.replay.film import film
    from recordkit.schedules import Every, Keep
    from recordkit.service.process import ProcessLogger
    from recordkit.service.ray import RayLogger
    from recordkit.store.format import KeyInfo
    from recordkit.store.histogram import Histogram
    from recordkit.tape.selection import Outcome

__all__ = [
    "AnyLogger",
    "Block",
    "CSVLogger",
    "Camera",
    "Clip",
    "ClosedError",
    "ConsoleLogger",
    "Divergence",
    "Episode",
    "EpisodeStats",
    "Every",
    "FormatError",
    "Histogram",
    "InputError",
    "Keep",
    "KeyInfo",
    "Logger",
    "LoggerMonitor",
    "LoopRecorder",
    "MLFlowLogger",
    "ModelWatch",
    "MultiLogger",
    "Outcome",
    "Overlay",
    "PixelRenderTransform",
    "ProcessLogger",
    "RayLogger",
    "Recording",
    "RecordkitError",
    "RecordkitWarning",
    "ReplayEnv",
    "ReplayError",
    "Run",
    "ServiceError",
    "Summary",
    "TensorDictRecorder",
    "TensorboardLogger",
    "TrackioLogger",
    "TrainingLog",
    "VideoRecorder",
    "WandbLogger",
    "annotate",
    "dump_all",
    "export",
    "film",
    "find_divergence",
    "generate_exp_name",
    "get_logger",
    "import_dataset",
    "label",
    "log_evaluation",
    "open_recording",
    "open_run",
    "plot_dataset",
    "plot_reward_sources",
    "record",
    "run_again",
    "watch_model",
]


def __getattr__(name: str) -> Any:
    globals()[name] = value = public(name)
    return value


def __dir__() -> list[str]:
    return __all__
