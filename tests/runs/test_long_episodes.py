"""An episode that outlasts its shard is still one episode."""

import pickle
import shutil

import numpy as np
import pytest

import recordkit
from recordkit import FormatError, Recording, open_recording
from recordkit.gym import RecordEpisodes
from recordkit.reading.verify import verify
from recordkit.runs import pruning
from recordkit.store.files import Folder
from tests.support.episodes import size
from tests.support.gym_painted import GymPainted, vector
from tests.support.painted import read
from tests.support.processes import cli

pytestmark = pytest.mark.filterwarnings("ignore:The env is waiting")
BUDGET = {"max_bytes": 300_000, "on_full": "drop_oldest"}


def advance(env, steps, every=50):
    for step in range(1, steps + 1):
        env.step(np.zeros(env.action_space.shape, int))
        if step % every == 0:
            env.dump()


def shards(folder):
    return sorted(folder.glob("*.shard"))


def contents(episode):
    values = {key: episode[key].tolist() for key in episode.schema}
    return episode.env, episode.number, episode.length, episode.total_reward, episode.end, values


def test_under_a_budget(tmp_path):
    env = RecordEpisodes(GymPainted(2500), tmp_path, **BUDGET)
    env.reset(), advance(env, 2500), env.close()
    [episode] = open_recording(tmp_path)
    assert len(shards(tmp_path)) > 1 and verify(tmp_path).episodes == 1
    assert (episode.length, episode.end, episode.thinned) == (2500, "terminated", False)
    assert episode["observation"][:, 2].tolist() == list(range(2500))


def test_the_budget_holds_for_one_that_is_larger_than_it(tmp_path):
    env = RecordEpisodes(GymPainted(6000), tmp_path, **BUDGET)
    env.reset()
    for _ in range(12):
        advance(env, 500)
        assert size(tmp_path) < 1.1 * BUDGET["max_bytes"] and len(open_recording(tmp_path)) == 1
    env.close()
    [episode] = open_recording(tmp_path)
    assert (episode.length, episode.thinned) == (6000, True)
    assert episode.stored_steps > 1000
    assert episode.steps.tolist() == list(range(6000 - episode.stored_steps, 6000))


@pytest.fixture
def split(monkeypatch):
    """Returns a function after which every commit ends its shard."""
    return lambda: monkeypatch.setattr("recordkit.sinks.episodes.shards.SHARD_BYTES", 1)


@pytest.mark.parametrize("options", [{}, {"skip": 2}, {"compress": True}])
def test_splitting_changes_no_episode(tmp_path, split, options):
    def recorded(folder):
        env = RecordEpisodes(vector("SAME_STEP", [3, 12], "compress" in options), folder, **options)
        env.reset(), advance(env, 14, every=4), env.close()
        return open_recording(folder).sort("env * 100 + number")

    whole = recorded(tmp_path / "whole")
    split()
    pieces = recorded(tmp_path / "pieces")
    assert len(shards(pieces.path)) > 2
    copy = open_recording(recordkit.export(pieces, tmp_path / "copy", "recording"))
    for episodes in (pieces, copy.sort("env * 100 + number"), pickle.loads(pickle.dumps(pieces))):
        assert list(map(contents, episodes)) == list(map(contents, whole))
    assert sorted(copy.values("id")) == sorted(pieces.values("id"))
    observed = "pixels" if options.get("compress") else "observation"
    for query in (f"sum({observed})", "last(next/reward)", "first_step(next/reward > 5)"):
        np.testing.assert_array_equal(pieces.values(query), whole.values(query))
    assert (pieces.to_replay_buffer()[:] == whole.to_replay_buffer()[:]).all()
    assert len(Recording.join(list(pieces))) == len(whole) and all(e in pieces for e in pieces)


def test_a_live_reader_keeps_its_place_and_id(tmp_path, split):
    split()
    env = RecordEpisodes(GymPainted(12), tmp_path)
    env.reset(), advance(env, 4, every=4)
    episodes = open_recording(tmp_path)
    identifier = episodes[0].id
    for length in (8, 12):
        advance(env, 4, every=4)
        assert [(e.id, e.stored_steps) for e in episodes.refresh()] == [(identifier, length)]
    env.reset(), advance(env, 2), env.close()
    assert episodes.refresh().values("length").tolist() == [12, 2]
    selection, episode = episodes[:1], episodes[0]
    shutil.rmtree(shards(tmp_path)[0])
    with pytest.raises(FormatError, match="dropped"):
        episode["action"]
    for refreshed in (episodes.refresh(), selection.refresh()):
        assert (refreshed[0].length, refreshed[0].steps.tolist()) == (12, list(range(4, 12)))


def test_labels_and_prune_are_for_the_whole_episode(tmp_path, split):
    split()
    env = RecordEpisodes(GymPainted(12), tmp_path)
    for steps in (12, 12, 2):
        env.reset(), advance(env, steps, every=4)
    env.close()
    assert cli("prune", tmp_path, "--where", "length < 10", "--yes").returncode == 0
    episodes = open_recording(tmp_path)
    assert episodes.stored_steps.tolist() == [12, 12]
    episodes[1].label(good=True)
    assert episodes.values("label.good = 1").tolist() == [False, True]
    plan = pruning.plan(tmp_path, pruning.Rule(max_bytes=1))
    assert (plan.episodes, plan.spared) == (1, 1)
    pruning.carry_out(plan)
    assert [(e.number, e.stored_steps, e.labels) for e in episodes.refresh()] == [
        (1, 12, {"good": True})
    ]


def test_after_a_disk_error_it_lacks_only_the_lost_steps(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError("No space left on device")

    env = RecordEpisodes(GymPainted(12), tmp_path)
    env.reset(), advance(env, 4, every=4)
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "write", fail)
        with pytest.raises(OSError, match="No space"):
            advance(env, 4, every=4)
    advance(env, 4, every=4), env.close()
    [episode] = open_recording(tmp_path)
    assert (episode.length, episode.steps.tolist()) == (12, [0, 1, 2, 3, 8, 9, 10, 11])
    assert episode["observation"][:, 2].tolist() == [0, 1, 2, 3, None, 9, 10, 11]


def test_its_video_is_copied_across_the_joints(tmp_path, split):
    split()
    env = RecordEpisodes(
        GymPainted(12, has_pixels=True), tmp_path / "a", compress={"pixels": "video"}
    )
    env.reset(), advance(env, 12, every=5), env.close()
    [episode] = open_recording(tmp_path / "a")
    [copy] = open_recording(recordkit.export(episode, tmp_path / "b", "recording"))
    assert [read(frame) for frame in copy.frames()] == [(0, 0, step) for step in range(13)]
    np.testing.assert_array_equal(copy["pixels"], episode["pixels"])
