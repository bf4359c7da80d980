import pytest

from recordkit import TensorDictRecorder
from tests.painted import Painted, run, wrap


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
