"""``log_evaluation`` takes a key in every spelling that an episode does."""

import pytest
import torch

from recordkit import log_evaluation, open_run
from tests.support.painted import Painted


@pytest.mark.parametrize("spelling", ["policy/q", ("policy", "q")])
def test_a_nested_scores_key(logger, spelling):
    rollout = Painted(2, pixels=None).rollout(2).set(("policy", "q"), torch.zeros(2, 3))
    log_evaluation(logger, rollout, scores_key=spelling)
    logger.flush()
    assert open_run(logger.run_dir).names("clips") == ["eval/actions"]
