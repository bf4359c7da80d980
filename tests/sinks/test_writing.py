"""How TensorDictRecorder's steps reach the disk."""

import os
import shutil

import pytest
import torch
from tensordict import TensorDict

from recordkit import RecordkitWarning, TensorDictRecorder, open_recording
from tests.support.episodes import assert_holds, assert_same
from tests.support.painted import Painted, run, wide, wrap
from tests.support.processes import eventually
from tests.support.warned import our_count


def test_steps_are_committed_in_the_background(tmp_path, quick_seal):
    env = wrap(Painted(99), TensorDictRecorder(tmp_path))
    env.rollout(4)
    recording = open_recording(tmp_path)
    eventually(lambda: len(recording.refresh()) and recording[0].length == 4)
    assert (recording[0].end, recording[0].total_reward, recording[0].returns) == (
        "open",
        5,
        {"reward": 5},
    )
    env.rollout(2), env.close()
    assert [(episode.length, episode.end) for episode in recording.refresh()] == [
        (4, "cut"),
        (2, "cut"),
    ]


def test_durable_syncs_data_before_its_commit(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda fd: (synced.append(os.readlink(f"/proc/self/fd/{fd}")), fsync(fd))
    )
    env = wrap(Painted(3), TensorDictRecorder(tmp_path / "r", durable=True))
    env.rollout(3), env.transform.dump()
    [shard] = (tmp_path / "r").iterdir()
    before = synced[: len(synced) - synced[::-1].index(str(shard / "commits.log"))]
    assert {*map(str, shard.glob("[!.]*")), str(shard), str(shard.parent), str(tmp_path)} <= set(
        before
    )


def test_the_disk_budget_stops_recording_but_not_training(tmp_path):
    env = wrap(Painted(5), TensorDictRecorder(tmp_path, max_bytes=200_000, buffer_bytes=100_000))
    with pytest.warns(RecordkitWarning, match="max_bytes") as caught:
        assert len(run(env, 200)) == 200
        env.close()
    assert our_count(caught) == 1
    assert 150_000 < sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= 200_000
    assert open_recording(tmp_path)[0].length == 5


def test_recording_goes_on_in_a_new_shard_after_a_failure(tmp_path):
    env = wrap(Painted(3), TensorDictRecorder(tmp_path))
    env.rollout(3), env.transform.dump()
    shutil.rmtree(next(tmp_path.iterdir()))
    with pytest.raises(FileNotFoundError, match="shard"):
        env.rollout(3), env.transform.dump()
    rollout = env.rollout(3)
    env.close()
    assert_same(open_recording(tmp_path)[-1].tensordict(), rollout)


def test_a_stall_just_as_a_chunk_fills_still_commits(tmp_path, quick_seal):
    env = wrap(wide([99] * 5), TensorDictRecorder(tmp_path))
    state = env.reset()
    for steps in range(1, 9):  # One of these ends a chunk, so that nothing is left to seal.
        _, state = env.step_and_maybe_reset(env.rand_action(state))
        eventually(lambda n=steps: open_recording(tmp_path).summary()["length"].sum() == 5 * n)


@pytest.mark.parametrize("has_pwritev", [True, False])
def test_a_system_that_writes_a_part_at_a_time(tmp_path, monkeypatch, has_pwritev):
    write, pwrite = os.write, os.pwrite
    if has_pwritev:
        monkeypatch.setattr(
            os, "pwritev", lambda f, parts, at: pwrite(f, b"".join(parts)[:50_001], at)
        )
    else:
        monkeypatch.delattr(os, "pwritev")
        monkeypatch.setattr(os, "write", lambda file, data: write(file, data[:50_001]))
    env = wrap(wide([2, 3]), TensorDictRecorder(tmp_path))
    rollout = run(env, 6)
    env.close()
    assert_holds(tmp_path, rollout)


def test_a_closed_shard_is_never_touched_again(tmp_path, quick_seal):
    recorder, rollout = TensorDictRecorder(tmp_path), Painted(5).rollout(5)
    recorder.add(rollout), recorder.close()
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    rollout.names = None
    recorder.add(rollout.set("agents", TensorDict(x=torch.zeros(5, 2), batch_size=[5, 2])))
    eventually(lambda: len(open_recording(tmp_path)) == 2)  # By a timer later than the first's.
    assert {path: path.read_bytes() for path in before} == before
