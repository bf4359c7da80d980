"""Queries where two features meet: precision, missing values, names, and several recordings."""

import json

import numpy as np
import pytest
from tensordict import TensorDict
from torchrl.envs import GymEnv

import recordkit
from recordkit import InputError, LoopRecorder, Recording, export, open_recording
from recordkit.store.copying import copy_episodes
from tests.support.processes import cli
from tests.support.scripted import record_random


def recorded(folder, flag="success", action=lambda step: step % 2, **options):
    """Four episodes of three steps, of which the even ones succeed."""
    with LoopRecorder(folder, video=False, info_keys=[flag], **options) as recorder:
        for number in range(4):
            recorder.reset(np.zeros((2, 2), np.float32))
            for step in range(3):
                observation = np.array([[0.1, 2], [3, 4]], np.float32)
                recorder.step(action(step), observation, 1, step == 2, info={flag: number % 2 == 0})
    return open_recording(folder / "episodes/train")


def numbers(episodes, query):
    return episodes.where(query).values("number").tolist()


def test_commas_words_and_indexes(tmp_path):
    episodes = recorded(tmp_path, names={"observation": ["x", "y"]})
    episodes[1].label(**{"my tag": "x"})
    assert numbers(episodes, "length < 1,500 AND NOT number>0,length=3") == [0]
    assert numbers(episodes, "label.`my tag` = x") == [1]
    for query, problem in [
        ("max(length, 20)", "one argument"),
        ("length > 1,5", "point"),
        ("min(next/observation[x,y])", "index already"),
        ("min(next/observation[x,0])", "index already"),
        ("not reviewed", "label.reviewed"),
    ]:
        with pytest.raises(InputError, match=problem):
            episodes.where(query)


def test_numbers_compare_as_in_numpy_and_python(tmp_path):
    episodes = recorded(tmp_path)
    assert numbers(episodes, "any(next/observation[0, 0] > 0.1)") == []
    assert numbers(episodes, "-0.1 = max(-abs(next/observation))") == [0, 1, 2, 3]
    for index, episode in enumerate(episodes[:3]):
        episode.label(seed=2**60 + index)
    assert numbers(episodes, f"seed = {2**60 + 1}") == [1]


def test_what_is_missing_is_no_nan(tmp_path):
    episodes, _ = record_random(tmp_path, 0, autoreset="same_step")
    finished = episodes.where("end = terminated")
    finished[0].label(score=1, kind="text"), finished[1].label(kind=3)
    assert not finished.where("score = nan or last(next/observation[0]) = nan")
    assert list(finished[1:].where("kind = 'text'")) == []
    narrow = "all(next/observation > -3)"
    assert list(finished.where(narrow)) == list(finished.where(narrow[:-1] + " or action > 5)"))
    assert len(finished.where("any(next/observation > 9 or next/done)")) == len(finished) > 3


def test_success_of_either_name_or_a_label(tmp_path):
    first = recorded(tmp_path / "a", metadata={"success": "within 5 cm"})
    both = Recording.join([first, recorded(tmp_path / "b", "is_success")])
    both[0].label(success=False)
    expected = [0, 0, 1, 0, 1, 0, 1, 0]
    assert both.values("success").tolist() == both.summary()["success"].tolist() == expected


def test_named_values_in_any_form(tmp_path):
    names = {"action": ["stay", "go", "stop"], "agents": ["red", "blue"]}
    agents = recorded(tmp_path / "a", action=lambda step: np.array([0, step]), names=names)
    assert agents.values("sum(action[blue] = go)").tolist() == [1] * 4
    assert len(agents.where("last(action[blue]) = stop")) == 4
    with pytest.raises(InputError, match="nearest is 'stop'"):
        agents.where("any(action = sotp)")
    env = recordkit.record(
        GymEnv("CartPole-v1"), tmp_path / "b", video=False, names={"action": ["left", "right"]}
    )
    actions = env.rollout(500)["action"]
    env.close()
    one_hot = open_recording(tmp_path / "b/episodes/train")
    assert one_hot.values("sum(action = right)") == [int(actions[:, 1].sum())]
    assert one_hot.values("last(action) != left") == [bool(actions[-1, 1])]


def test_a_label_that_one_run_lacks_is_unset_there(tmp_path):
    recorded(tmp_path / "runs/a")[0].label(bad=True), recorded(tmp_path / "runs/b")
    cli(
        "export", tmp_path / "runs", "--where", "not bad", "-f", "recording", "-o", tmp_path / "out"
    )
    assert len(open_recording(tmp_path / "out")) == 7
    assert len(json.loads(cli("ls", tmp_path / "runs", "--column", "bad", "--json").stdout)) == 8


def test_a_storage_by_key_and_of_two_envs(tmp_path):
    episodes = recorded(tmp_path / "a")
    storage = episodes.storage(keys=("next", "observation"))
    assert ("next", "observation") in storage[:] and "observation" not in storage[:]
    assert storage["next", "observation"].shape == (12, 2, 2)
    other = recorded(tmp_path / "b", action=lambda step: np.zeros(3, int))
    with pytest.raises(InputError, match=r"'action' differs in shape: \[3\] and \[\]"):
        Recording.join([episodes, other]).storage()


def test_the_tensordict_export_keeps_keys_that_come_and_go(tmp_path):
    episodes, truth = record_random(tmp_path / "run", 0)
    export(episodes, tmp_path / "out", "tensordict")
    steps = TensorDict.load_memmap(tmp_path / "out")
    expected = [step.get("next/extra", [0])[0] for episode in truth for step in episode]
    np.testing.assert_array_equal(steps["next", "extra"], expected)
    has = ["next/extra" in step for episode in truth for step in episode]
    assert steps["present", "next", "extra"].tolist() == has


def test_labels_from_the_recording_side_by_keyword_and_after_close(tmp_path):
    with LoopRecorder(tmp_path, 2, video=False) as recorder:
        recorder.reset(np.zeros(2))
        recordkit.label(recorder, envs=1, chosen=True)
        recorder.step(np.zeros(2), np.zeros(2), np.zeros(2), False)
    assert [episode.labels for episode in open_recording(tmp_path / "episodes/train")] == [
        {},
        {"chosen": True},
    ]
    with pytest.raises(InputError, match="closed"):
        recordkit.label(recorder, late=1)


def test_writers_and_ranks_are_read_from_the_header(tmp_path):
    source = recorded(tmp_path / "run")
    shard = source._places.shards[0]
    for header in ({}, {"writer": 0, "rank": 0}, {"writer": 1, "rank": 3}):
        shard.header = {k: v for k, v in shard.header.items() if k not in ("writer", "rank")}
        shard.header |= header
        copy_episodes(source[:1]._places, tmp_path / "all", shard.schema, None, lambda done: None)
    episodes = open_recording(tmp_path / "all")
    assert [(episode.writer, episode.rank) for episode in episodes] == [(None, 0), (0, 0), (1, 3)]
    assert episodes.summary()["writer"].tolist() == [None, 0, 1]
    assert episodes.where("writer >= 0").values("writer + rank").tolist() == [0, 4]
    assert len(Recording.join([episodes[1]]).where("writer == 0")) == 1
    assert len(episodes.filter(writer=1, rank=3)) == 1
    episodes[0].label(rank=7)
    assert episodes.values("rank")[0] == 7 and episodes.values("Rank").tolist() == [0, 0, 3]
