import pytest
import torch

from recordkit import CSVLogger, TensorDictRecorder, VideoRecorder, open_run
from tests.episodes.test_recorder import Edit
from tests.painted import Painted, run, wrap


@pytest.fixture
def episodes(tmp_path):
    """Two sub-envs with episodes of 2 and 3 steps: pixels, a clip, text and a bfloat16 key."""

    def edit(data, step):
        data.set_non_tensor("note", "=1+1").set("half", torch.full([2], 0.5).bfloat16())

    with CSVLogger("source", tmp_path) as logger:
        recorders = VideoRecorder(logger, "film"), TensorDictRecorder(logger, metadata={"seed": 1})
        run(wrap(Painted([2, 3]), Edit(edit), *recorders), 6)
    return open_run(logger.run_dir).recordings("episodes")
