"""The query language, case by case, in Python and in the commands."""

import json
import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrl.envs import GymEnv

import recordkit
from recordkit import InputError, LoopRecorder, open_recording, open_run
from tests.support.processes import cli

# Each episode's tilts. It succeeds if it ends upright, and pays -1 for each step.
TILTS = [[0.0, 0.1, 0.3, 0.5], [0.1, 0.0], [-0.4, math.nan, 0.0]]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    options = {
        "names": {"observation": ["x", "pole angle"], "action": ["left", "right"]},
        "metadata": {"seed": 7, "policy": {"name": "ppo"}},
        "info_keys": ["success", "phase"],
    }
    with LoopRecorder(folder, video=False, **options) as recorder:
        for number, tilts in enumerate(TILTS):
            recorder.reset(np.zeros(2))
            for step, tilt in enumerate(tilts):
                info = {"success": tilt == 0, "phase": "grasp" if step > 1 else "reach"}
                is_last = step == len(tilts) - 1
                ends = (is_last and number != 1, is_last and number == 1)
                recorder.step(step % 2, np.array([step, tilt]), -1, *ends, info=info)
    open_recording(folder / "episodes/train")[0].label(verdict="slipped", score=2)
    return folder


@pytest.fixture
def episodes(run):
    return open_recording(run / "episodes/train")


@pytest.mark.parametrize(
    ("query", "numbers"),
    [
        ("max(next/observation[1]) > 0.2 and not last(next/success)", [0]),
        ("any(abs(next/observation['pole angle']) > 0.35)", [0, 2]),
        ("last(next/observation[x]) == 1", [1]),
        ("nonfinite(next/observation)", [2]),
        ("sum(next/observation[1]) = nan", [2]),
        ("success", [1, 2]),
        ("sum(action = right) = 2", [0]),
        ("any(next/phase = 'grasp' and next/success)", [2]),
        ("last(next/phase) = reach", [1]),
        ("1 < length <= 3", [1, 2]),
        ("return / length = -1", [0, 1, 2]),
        ("any(next/observation[1] > mean(next/observation))", [1]),
        ("all(next/observation[1] >= first(next/observation[1]))", [0]),
        ("verdict = slipped and label.score > 1", [0]),
        ("verdict != slipped", [1, 2]),
        ("not label.never_set", [0, 1, 2]),
        ("seed = 7 and metadata.policy.name = 'ppo'", [0, 1, 2]),
        ("length = 2 or length = 3 and end = truncated", [1]),
        # The filters of the first release.
        ("", [0, 1, 2]),
        ("return<-2 end=terminated", [0, 2]),
        ("length>2, end!=truncated,number>=1,", [2]),
        ("total_reward == -2 env=0 step>=0 time>1e9", [1]),
        ("worker!=no-such:1 return>-inf", [0, 1, 2]),
    ],
)
def test_where(episodes, query, numbers):
    assert [episode.number for episode in episodes.where(query)] == numbers


def test_an_id_and_a_part_of_a_workers_name_need_no_quotes(episodes):
    assert list(episodes.where(f"id={episodes[1].id}")) == [episodes[1]]
    assert len(episodes.where(f"worker={episodes[0].worker[1:]}")) == 3


@pytest.mark.parametrize(
    ("query", "position", "advice"),
    [
        ("max(next/observaton[1]) > 0", 5, "nearest is 'next/observation'"),
        ("any(reward < 0)", 5, "nearest is 'next/reward'"),
        ("length > 1 and lenght < 3", 16, "nearest is 'length'"),
        ("maximum(action)", 1, "nearest is 'max'"),
        ("max(observation['pole angel'])", 5, "nearest is 'pole angle'"),
        ("any(action = 'rihgt')", 14, "nearest is 'right'"),
        ("max(observation[2])", 5, "shape [2]"),
        ("next/reward < 0", 1, "any(), all()"),
        ("last(observation) > 0", 6, "2 values"),
        ("max(next/phase)", 5, "text"),
        ("end = done", 7, "terminated"),
        ("return/length > 0", 1, "spaces around"),
        ("(length > 1", 12, "')'"),
        ("verdict = 'slipped", 11, "never closed"),
        ("__import__('os').system('true')", 1, "no function"),
        ("(" * 33 + "1" + ")" * 33, 33, "32 deep"),
        ("-" * 40 + "1", 33, "32 deep"),
        ("1+" * 5000 + "1", 10_001, "10,000 characters"),
    ],
    ids=lambda case: str(case)[:30],
)
def test_a_mistake_is_answered_with_its_place(episodes, query, position, advice):
    for chosen in (episodes, episodes[:0]) if "nearest" in advice else [episodes]:
        with pytest.raises(InputError, match=f"character {position} .*{re.escape(advice)}"):
            chosen.where(query)


def test_queries_at_the_limits_are_answered(episodes):
    assert episodes.values("(" * 32 + "length" + ")" * 32).tolist() == [4, 2, 3]
    assert episodes.values("abs(" * 31 + "max(action" + ")" * 32).tolist() == [1, 1, 1]
    assert episodes.values("1+" * 4999 + "1").tolist() == [5000] * 3


WORDS = "( ) [ ] , : 0 1 -1 nan 'a' and or not < = != + * / max( last( any( abs( first_step( sum("
WORDS += " action observation next/observation next/phase x length end verdict seed success id"


@settings(max_examples=300)
@given(st.lists(st.sampled_from(WORDS.split()), max_size=7).map(" ".join))
def test_any_query_gives_values_or_our_own_error(episodes, query):
    try:
        assert len(episodes.values(query)) == len(episodes.sort(query)) == 3
    except InputError as error:
        assert "of the query" in str(error)


def test_the_first_step_at_which_a_condition_holds(episodes):
    first_steps = [episode.first_step("abs(next/observation[1]) > 0.2") for episode in episodes]
    assert first_steps == [2, None, 0]


def test_columns_and_sorting(episodes):
    table = episodes.summary("max(next/observation[1])", phase="last(next/phase)")
    assert table["max(next/observation[1])"].tolist() == [0.5, 0.1, 0.0]
    assert table.to_pandas()[["success", "phase"]].values.tolist() == [
        [0, "grasp"],
        [1, "reach"],
        [1, "grasp"],
    ]
    assert [episode.number for episode in episodes.sort("min(next/observation[1])")] == [2, 0, 1]
    assert [episode.number for episode in episodes.sort("verdict")] == [1, 2, 0]


def test_ls(run):
    options = ["--where", "length > 2", "--sort", "-max(abs(next/observation[1]))"]
    options += ["--column", "first_step(next/success)"]
    rows = json.loads(cli("ls", run, *options, "--json").stdout)
    assert [(r["number"], r["success"], r["first_step(next/success)"]) for r in rows] == [
        (0, 0, 0),
        (2, 1, 2),
    ]
    assert [row["labels"] for row in rows] == [{"verdict": "slipped", "score": 2}, {}]
    assert re.search(r"success.*label\.verdict.*slipped", cli("ls", run, *options).stdout, re.S)
    refused = cli("ls", run, "--where", "max(acton) > 0")
    assert refused.returncode == 2 and "character 5" in refused.stderr


def test_statistics_log_the_rate_of_success(run):
    assert open_run(run).scalars("train/success_rate")[1].tolist() == [0, 1 / 2, 2 / 3]


@pytest.mark.parametrize(("envs", "rates"), [(200, [0.75]), (None, [1] * 150 + [0.99, 0.98])])
def test_the_rate_is_of_a_window_or_of_the_last_hundred(tmp_path, envs, rates):
    flags = np.arange(envs or 152) < 150
    with LoopRecorder(tmp_path, envs, "none", info_keys=["is_success"]) as recorder:
        for flag in [flags] if envs else flags:
            zeros = np.zeros(flag.shape)
            recorder.reset(zeros)
            recorder.step(zeros, zeros, zeros, zeros == 0, info={"is_success": flag})
    assert open_run(tmp_path).scalars("train/success_rate")[1].tolist() == rates
    assert open_run(tmp_path).recordings("train").summary()["success"].tolist() == flags.tolist()


def test_the_worst_episode_is_not_the_stub_that_closing_cut(tmp_path):
    env = recordkit.record(GymEnv("CartPole-v1"), tmp_path, video=False)
    env.set_seed(0)
    env.rollout(100), env.rollout(100), env.rollout(2), env.close()
    episodes = open_recording(tmp_path / "episodes/train")
    assert [episode.end for episode in episodes.worst(3)] == ["terminated", "terminated", "cut"]
    assert episodes.worst().end == "terminated" and episodes[2:].worst().length == 2
    assert json.loads(cli("ls", tmp_path, "--worst", 1, "--json").stdout)[0]["end"] == "terminated"


def test_an_unfinished_episode_that_ran_as_long_as_any_counts(tmp_path):
    with LoopRecorder(tmp_path) as recorder:
        for length, reward, is_done in [(3, 1, True), (5, -1, False), (1, -9, False)]:
            recorder.reset(0.0)
            for step in range(length):
                recorder.step(0, 1.0, reward, is_done and step == length - 1)
    episodes = open_recording(tmp_path / "episodes/train")
    assert [episode.total_reward for episode in episodes.worst(3)] == [-5, 3, -9]
    assert episodes[1:].worst().total_reward == -9
