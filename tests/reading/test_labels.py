"""Labels, from readers and from the recording side."""

import csv
import json
import shutil
from contextlib import ExitStack

import minari
import numpy as np
import pytest
import torch

import recordkit
from recordkit import (
    CSVLogger,
    Every,
    InputError,
    Keep,
    LoopRecorder,
    ProcessLogger,
    TensorDictRecorder,
    export,
    open_recording,
)
from recordkit.gym import RecordEpisodes
from recordkit.reading.verify import verify
from tests.support.gym_painted import GymPainted, vector
from tests.support.painted import Painted, wrap
from tests.support.processes import ROOT, cli, eventually, started

TEXT = '=1+1, "open"\nthe drawer ../é'


def shard_bytes(folder):
    return {path: path.read_bytes() for path in folder.glob("*.shard/*")}


def test_setting_replacing_and_removing(folder):
    before, episodes, other = shard_bytes(folder), open_recording(folder), open_recording(folder)
    assert other[3].labels == {}
    episodes[3].label(verdict="slipped", task=TEXT, score=np.float32(0.5), ok=torch.tensor(True))
    episodes.where("env = 2").label(verdict="long")
    episodes[3].label(verdict="fell", score=None)
    assert other[3].labels == {"verdict": "fell", "task": TEXT, "ok": True}
    assert [episode.env for episode in other.where("verdict = long")] == [2, 2]
    assert shard_bytes(folder) == before and not verify(folder).damage


@pytest.mark.parametrize("value", [float("nan"), [1], np.zeros(2), "x" * 70_000, 10**400], ids=type)
def test_what_is_no_label_is_refused_whole(folder, value):
    episode = open_recording(folder)[0]
    with pytest.raises(InputError, match="'bad'"):
        episode.label(good=1, bad=value)
    assert episode.labels == {}


def test_the_first_releases_recordings_can_be_labelled(tmp_path):
    folder = shutil.copytree(ROOT / "tests/golden/v1/episodes/episodes", tmp_path / "old")
    open_recording(folder)[0].label(verdict="fine")
    assert len(open_recording(folder).where("verdict = fine")) == 1


def test_processes_label_together_and_kills_lose_nothing_acknowledged(folder, tmp_path):
    source = """
        import itertools, sys, recordkit
        episodes, name = recordkit.open_recording(sys.argv[1]), sys.argv[2]
        for count in itertools.count():
            episodes[count % 2].label(**{f"{name}{count}": name * 9000})
            print(count, flush=True)
    """
    with ExitStack() as stack:
        for name in "abc":
            (tmp_path / name).mkdir()
        running = [stack.enter_context(started(source, tmp_path / n, folder, n)) for n in "abc"]
        for process in running:
            assert [int(process.stdout.readline()) for _ in range(20)] == list(range(20))
            process.kill()
    episodes = open_recording(folder)
    labels = episodes[0].labels | episodes[1].labels
    assert all(labels[f"{name}{count}"] == name * 9000 for name in "abc" for count in range(20))
    assert not verify(folder).damage


def test_a_torn_line_is_passed_over_and_a_damaged_one_is_named(folder):
    episode = open_recording(folder)[0]
    episode.label(a=1)
    [log] = folder.glob("*.labels.jsonl")
    log.write_bytes(log.read_bytes() + b'{"episodes":[0],"lab')
    episode.label(b=2)
    assert open_recording(folder)[0].labels == {"a": 1, "b": 2} and not verify(folder).damage
    log.write_bytes(b"junk\n" + log.read_bytes())
    assert open_recording(folder)[0].labels == {"a": 1, "b": 2}
    assert "line 1" in verify(folder).damage[0]


def test_a_running_episode_is_labelled_from_both_sides(tmp_path):
    with LoopRecorder(tmp_path) as recorder:
        recorder.reset(0.0)
        recordkit.label(recorder, task="push", verdict="unknown")
        recorder.step(0, 1.0, 1, False), recorder.dump()
        [episode] = open_recording(tmp_path / "episodes/train")
        assert episode.end == "open" and episode.labels["task"] == "push"
        episode.label(verdict="good")
        recorder.step(0, 1.0, 1, True)
        recordkit.label(recorder, verdict="bad", steps=2)
    assert episode.labels == {"task": "push", "verdict": "good", "steps": 2}


def test_the_recording_sides_labels_survive_a_kill(tmp_path):
    source = """
        import recordkit
        from recordkit.tape import ring
        from recordkit.sinks.episodes import sink
        ring.SEAL_SECONDS = sink.SEAL_SECONDS = 0.001
        recorder = recordkit.LoopRecorder("run")
        recorder.reset(0.0), recorder.step(0, 1.0, 1, False), recorder.dump()
        recordkit.label(recorder, task="push")
        input()
    """
    folder = tmp_path / "run/episodes/train"
    with started(source, tmp_path):
        eventually(lambda: folder.exists() and any(e.labels for e in open_recording(folder)))
    assert open_recording(folder)[0].labels == {"task": "push"}


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP"])
def test_each_sub_env_of_a_vector_env(tmp_path, mode):
    env = recordkit.record(vector(mode, [2, 3, 5]), tmp_path, video=False, episode_envs=[0, 2])
    observation, _ = env.reset()
    for _ in range(14):
        for index, number, step in observation.astype(int).tolist():
            if step < 2:
                recordkit.label(env, [index], **{f"at{step}": f"{index}/{number}"})
        observation = env.step(np.zeros(3, int))[0]
    env.close()
    episodes = open_recording(tmp_path / "episodes/train").where("end = terminated")
    assert len(episodes) >= 6
    for episode in episodes:
        assert episode.labels == dict.fromkeys(["at0", "at1"], f"{episode.env}/{episode.number}")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"when": Every.episodes(2)},
        {"keep": Keep.best(2)},
        {"skip": 3},
        {"buffer_bytes": 99_000},
    ],
    ids=str,
)
def test_under_the_options_that_choose_what_is_stored(tmp_path, options):
    env = RecordEpisodes(GymPainted(4), tmp_path, **options)
    for number in range(6):
        env.reset()
        recordkit.label(env, before=number)
        for step in range(4):
            env.step(0)
            recordkit.label(env, **{f"after{step}": number})
    env.close()
    episodes = open_recording(tmp_path)
    names = ["before", "after0", "after1", "after2", "after3"]
    assert len(episodes) >= 2
    assert [episode.labels for episode in episodes] == [
        dict.fromkeys(names, e.number) for e in episodes
    ]


def test_a_flight_recording_has_the_labels_from_before_its_window(tmp_path):
    env = RecordEpisodes(GymPainted(20), tmp_path, lookback=3)
    for number in range(2):
        env.reset()
        recordkit.label(env, task=number)
        for _ in range(10):
            env.step(0)
    env.trigger("look"), env.close()
    assert [episode.labels for episode in open_recording(tmp_path)] == [{"task": 1}]


@pytest.mark.slow
def test_on_torchrl_through_a_service(tmp_path):
    with ProcessLogger(CSVLogger, "run", tmp_path) as logger:
        env = wrap(Painted([9, 9]), TensorDictRecorder(logger))
        data = env.reset()
        recordkit.label(env, torch.tensor([False, True]), side="right")
        env.rand_step(data), env.close()
    episodes = open_recording(tmp_path / "run/episodes/episodes")
    assert [episode.labels for episode in episodes] == [{}, {"side": "right"}]


def test_an_env_with_no_recorder_is_refused():
    with pytest.raises(InputError, match="no recorder"):
        recordkit.label(GymPainted(), task="push")


def test_the_command(folder):
    result = cli(
        "label", folder, "--where", "env=2", "n=0.5", "ok=True", "v='1.10'", f"task={TEXT}"
    )
    assert "Labelled 2" in result.stdout
    [first, second] = open_recording(folder).where("ok")
    assert cli("label", folder, "--id", first.id, "--remove", "task").returncode == 0
    assert first.labels == {"n": 0.5, "ok": True, "v": "1.10"} and second.labels["task"] == TEXT
    assert "--all" in cli("label", folder, "n=4").stderr and first.labels["n"] == 0.5


@pytest.fixture
def labelled(tmp_path):
    """Two recordings of two episodes, of which the second has a label from each side."""
    for name in "ab":
        env = RecordEpisodes(GymPainted(2), tmp_path / name)
        for _ in range(2):
            env.reset(), env.step(0), env.step(0)
        recordkit.label(env, run=name)
        env.close()
        open_recording(tmp_path / name)[1].label(task=TEXT)
    return [episode for name in "ab" for episode in open_recording(tmp_path / name)]


LABELS = [{}, {"run": "a", "task": TEXT}, {}, {"run": "b", "task": TEXT}]


def test_labels_and_ids_survive_merging_twice(labelled, tmp_path):
    merged = open_recording(export(labelled, tmp_path / "merged", "recording"))
    assert {episode.id: episode.labels for episode in merged} == {
        episode.id: episode.labels for episode in labelled
    }
    merged[labelled[3].id].label(run=None, more=1)
    again = open_recording(export(merged.where("task"), tmp_path / "again", "recording"))
    assert again[labelled[3].id].labels == {"task": TEXT, "more": 1} and len(again) == 2
    assert [episode.labels for episode in labelled] == LABELS


def test_labels_are_in_every_export_of_data(labelled, tmp_path):
    assert json.loads(np.load(export(labelled, tmp_path / "a.npz"))["labels"].item()) == LABELS
    folder = export(labelled, tmp_path / "td", "tensordict")
    assert json.loads((folder / "labels.json").read_text()) == LABELS
    with export(labelled, tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["label/run"], row["label/task"]) for row in csv.DictReader(file)]
    assert rows[::2] == [("", ""), ("a", f"'{TEXT}"), ("", ""), ("b", f"'{TEXT}")]
    storage = minari.MinariDataset(export(labelled, tmp_path / "m-v0", "minari") / "data").storage
    metadata = storage.get_episode_metadata(range(4))
    assert [json.loads(entry.get("labels", "{}")) for entry in metadata] == LABELS
