import gymnasium
import numpy as np
import pytest
import torch

from recordkit import InputError, annotate, record
from tests.support.gym_painted import GymPainted, vector
from tests.support.painted import Painted
from tests.support.truth import recording


def test_an_annotation_goes_with_the_next_step_only(tmp_path):
    env = gymnasium.wrappers.RecordEpisodeStatistics(
        record(GymPainted(9), tmp_path, overlay=["value"])
    )
    env.reset()
    for step in range(4):
        value = torch.tensor(float(step), requires_grad=True) * 2
        logits = np.full(3, step, np.float32)
        if step != 2:
            annotate(env, value=value)
            annotate(env, policy={"logits": logits}, entropy=step and step / 2)
        logits[:] = -1
        env.step(0)
    env.close()
    first = recording(tmp_path)[0]
    assert first["value"].tolist() == [0, 2, None, 6] and first["entropy"].tolist() == [
        0,
        0.5,
        None,
        1.5,
    ]
    assert first["policy", "logits"][:, 0].tolist() == [0, 1, None, 3]


def test_an_annotation_of_a_reset_in_place_of_a_step_is_not_stored(tmp_path):
    env = record(vector("NEXT_STEP", [2, 2]), tmp_path, video=False)
    env.reset()
    for step in range(5):
        if step < 3:
            annotate(env, value=np.array([step, -step]))
        env.step(np.zeros(2, int))
    env.close()
    assert [
        episode["value"].tolist() if "value" in episode else None for episode in recording(tmp_path)
    ] == [[0, 1], [0, -1], None, None]


def test_annotations_on_torchrl(tmp_path):
    env = record(Painted([5, 5]), tmp_path, video=False)

    step = env.reset()

    def policy(step):
        annotate(env, value=step["observation"][:, 2] + 1)
        return env.rand_action(step)

    for _ in range(3):
        step = env.step_mdp(env.step(policy(step)))
    env.close()
    assert recording(tmp_path)[1]["value"].tolist() == [1, 2, 3]


def test_bad_annotations(tmp_path):
    env = record(vector("NEXT_STEP", [2, 2]), tmp_path, video=False)
    for values, message in [
        ({"reward": 1}, "already"),
        ({"observation": 1}, "already"),
        ({"value": np.ones(3)}, "each sub-env"),
    ]:
        with pytest.raises(InputError, match=message):
            annotate(env, **values)
    with pytest.raises(InputError, match="no recorder"):
        annotate(GymPainted(), value=1)
    env.reset(), env.step(np.zeros(2, int)), env.close()
