"""TensorDictRecorder.add, which takes whole batches."""

import numpy as np
import pytest
import torch
from torchrl.collectors import Collector
from torchrl.envs import (
    SerialEnv,
)

from recordkit import InputError, TensorDictRecorder, open_recording
from tests.support.episodes import assert_holds
from tests.support.painted import Painted


@pytest.mark.parametrize("lengths", [4, [2, 3, 7]])
def test_add_takes_a_collectors_batches(tmp_path, lengths):
    recorder, batches = TensorDictRecorder(tmp_path), []
    size = 5 * np.size(lengths)
    for batch in Collector(Painted(lengths), frames_per_batch=size, total_frames=3 * size):
        recorder.add(batch)
        batches.append(batch.clone())
    recorder.close()
    assert_holds(tmp_path, torch.cat(batches, -1))


def test_add_keeps_an_edited_batch_as_it_is(tmp_path):
    rollout = Painted(5).rollout(5)
    rollout["observation"][2] += 100
    recorder = TensorDictRecorder(tmp_path)
    recorder.add(rollout), recorder.close()
    assert_holds(tmp_path, rollout)
    with pytest.raises(InputError, match="'next'"):
        recorder.add(rollout["next"])


def test_add_passes_over_padding(tmp_path):
    env = SerialEnv(2, [lambda n=n: Painted(n) for n in (2, 5)])
    recorder = TensorDictRecorder(tmp_path)
    recorder.add(env.rollout(9, break_when_any_done=False, break_when_all_done=True))
    recorder.close()
    assert [episode.length for episode in open_recording(tmp_path)] == [2, 5]


def test_add_tells_a_new_rollout_from_the_rest_of_one(tmp_path):
    env, recorder = Painted(99), TensorDictRecorder(tmp_path)
    first, second = env.rollout(6), env.rollout(4)
    for batch in (first[:2], first[2:], second):
        recorder.add(batch)
    recorder.close()
    assert [episode.length for episode in open_recording(tmp_path)] == [6, 4]


def test_each_of_torchrls_rollouts_begins_at_a_reset(tmp_path):
    env, recorder = Painted(5), TensorDictRecorder(tmp_path)
    for steps in (3, 9, 2, 9):
        recorder.add(env.rollout(steps))
    recorder.close()
    stored = [(episode.length, episode.from_reset) for episode in open_recording(tmp_path)]
    assert stored == [(3, True), (5, True), (2, True), (5, True)]
