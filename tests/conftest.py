import gc
import os
import tempfile
import warnings
from pathlib import Path

gc.disable()  # Until the tests are collected, since imports leave little garbage.
_startup = str(Path(__file__).parent / "support/startup")

# Before any SDK is imported: everything stays offline, and out of the home folder.
_scratch = tempfile.TemporaryDirectory(prefix="recordkit-tests-")
os.environ.update(
    SDL_VIDEODRIVER="dummy",
    SDL_AUDIODRIVER="dummy",
    MUJOCO_GL="osmesa",
    MPLBACKEND="agg",
    OMP_NUM_THREADS="1",
    PYTHONPATH=os.pathsep.join(filter(None, [_startup, os.environ.get("PYTHONPATH")])),
    RECORDKIT_QUIET="1",
    RECORDKIT_CACHE=os.path.join(_scratch.name, "cache"),
    XDG_STATE_HOME=os.path.join(_scratch.name, "state"),
    WANDB_MODE="offline",
    WANDB_SILENT="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_CONSOLE="off",
    WANDB_DISABLE_GIT="true",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
    WANDB_DATA_DIR=_scratch.name,
    WANDB_CACHE_DIR=_scratch.name,
    WANDB_CONFIG_DIR=_scratch.name,
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    GRADIO_ANALYTICS_ENABLED="False",
    TRACKIO_DIR=os.path.join(_scratch.name, "trackio"),
)

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

import recordkit  # noqa: E402
from recordkit._base import lifecycle  # noqa: E402

pytest_plugins = ["tests.support.fixtures"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    import torch

    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs CUDA"))


def pytest_collection_finish():
    """Spares every later collection of garbage a walk through all the imported libraries."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(700)  # Python's default, which support/startup has raised.
    gc.enable()


@pytest.fixture(autouse=True)
def nothing_left_open():
    yield
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        lifecycle.close_all()


@pytest.fixture
def logger(tmp_path):
    return recordkit.CSVLogger("run", tmp_path)


@pytest.fixture
def exact(tmp_path):
    """A logger whose clips are bit-exact."""
    return recordkit.CSVLogger("exact", tmp_path, video_format="memmap")
