"""Recordings and backends that tests in several folders use."""

import pytest
import torch

from recordkit import CSVLogger, TensorDictRecorder, VideoRecorder, open_run
from tests.support.backends import Backend
from tests.support.episodes import Edit
from tests.support.painted import Painted, run, wrap


@pytest.fixture
def episodes(tmp_path):
    """Two sub-envs with episodes of 2 and 3 steps: pixels, a clip, text and a bfloat16 key."""

    def edit(data, step):
        data.set_non_tensor("note", "=1+1").set("half", torch.full([2], 0.5).bfloat16())

    with CSVLogger("source", tmp_path) as logger:
        recorders = VideoRecorder(logger, "film"), TensorDictRecorder(logger, metadata={"seed": 1})
        run(wrap(Painted([2, 3]), Edit(edit), *recorders), 6)
    return open_run(logger.run_dir).recordings("episodes")


@pytest.fixture
def folder(tmp_path):
    """Sub-envs with episodes of 2, 3 and 5 steps, 10 steps each: 11 episodes in several commits."""
    env = wrap(
        Painted([2, 3, 5]),
        TensorDictRecorder(tmp_path / "r", buffer_bytes=250_000, compress=["action"]),
    )
    run(env, 10)
    env.close()
    return tmp_path / "r"


@pytest.fixture(scope="session")
def database(tmp_path_factory):
    """Shared, because MLflow takes seconds to make one."""
    return tmp_path_factory.mktemp("mlflow")


@pytest.fixture(params=["csv", "tensorboard", "wandb", "mlflow", "trackio", "multi", "process"])
def backend(request, tmp_path, database):
    return Backend(request.param, tmp_path, database)
