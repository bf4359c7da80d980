"""Steps as tables, and the functions of queries that set a value against the return."""

import gymnasium
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from recordkit import (
    InputError,
    LoopRecorder,
    annotate,
    evaluate,
    export,
    open_recording,
    open_run,
    record,
)
from recordkit.gym import RecordEpisodes


@pytest.fixture
def episodes(tmp_path):
    env = record(gymnasium.make("Pendulum-v1", max_episode_steps=6), tmp_path / "run")
    for seed in (2**60 + 1, None, 7):
        env.reset(seed=seed)
        for step in range(6):
            step and annotate(env, value=-float(step), note=f"<b>{step}")
            env.step(np.array([step / 9], "f4"))
    env.close()
    recording = open_run(tmp_path / "run").recordings("train")
    recording[0].label(verdict="<i>slipped", score=1), recording[1].label(verdict=3, score=0.5)
    return recording


def test_a_row_for_each_step(episodes, tmp_path):
    frame = episodes[::-1].to_pandas()
    assert frame["episode"].tolist() == episodes.values("id")[::-1].repeat(6).tolist()
    assert frame["step"].tolist() == [*range(6)] * 3
    last = frame[-6:]
    assert (
        last["next/observation[sin_angle]"].tolist()
        == episodes[0]["next/observation"][:, 1].tolist()
    )
    assert last["note"].isna().tolist() == [True] + [False] * 5 and last["value"].iloc[2] == -2
    assert set(frame["label.verdict"].dropna()) == {"<i>slipped", "3"}
    table = episodes.to_arrow(["action"])
    assert table.column_names == [
        "episode",
        "env",
        "step",
        "action",
        "label.verdict",
        "label.score",
    ]
    assert str(table["action"].type) == "float" and episodes.to_arrow()["value"].null_count == 3
    path = export(episodes[::-1], tmp_path / "steps.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(path), frame)
    with pytest.raises(KeyError, match="Their keys are"):
        episodes.to_arrow(["acton"])


def test_pictures_are_left_out_unless_they_are_asked_for(tmp_path):
    with LoopRecorder(tmp_path / "run", video=False) as recorder:
        recorder.reset(np.zeros((32, 32, 3), np.uint8))
        recorder.step(1, np.ones((32, 32, 3), np.uint8), 1.0, True, False)
    episodes = open_run(tmp_path / "run").recordings("train")
    [key] = (
        key[0] for key in episodes.schema if len(episodes.schema[key].shape) == 3 and len(key) == 1
    )
    assert key not in episodes.to_arrow().column_names
    table = pq.read_table(export(episodes, tmp_path / "wide.parquet", keys=[key]))
    assert table[f"next/{key}"].to_pylist() == [[1] * 3072]


def test_a_recording_is_a_table_in_a_notebook(episodes):
    page = episodes._repr_html_()
    assert page.count("<tr>") == 4 and "&lt;i&gt;slipped" in page and str(2**60 + 1) in page
    assert "0 episodes" in episodes[:0]._repr_html_()


def test_seed_std_and_discounted(episodes, tmp_path):
    assert episodes.values("seed").tolist() == [2**60 + 1, None, 7]
    assert [episode.seed for episode in episodes.where(f"seed = {2**60 + 1}")] == [2**60 + 1]
    rewards, seen = (
        np.array([episode["next", key] for episode in episodes], float)
        for key in ("reward", "observation")
    )
    close = pytest.approx
    assert episodes.values("std(next/observation + 1e9)") == close(seen.std((1, 2)), rel=1e-5)
    assert episodes.values("max(std(next/observation))") == close(seen.std(2).max(1))
    assert episodes.values("std(value)") == close([np.arange(1, 6).std()] * 3)
    rewards = rewards.reshape(3, 6)
    to_go = np.stack([rewards[:, at:] @ 0.9 ** np.arange(6 - at) for at in range(6)], 1)
    assert episodes.values("discounted(next/reward, 0.9)") == close(to_go[:, 0])
    errors = episodes[::-1].values("mean(value - discounted(next/reward,.9))")
    assert errors[::-1] == close((-np.arange(6) - to_go)[:, 1:].mean(1))
    for query in ("discounted(next/reward)", "discounted(next/reward, 99)"):
        with pytest.raises(InputError, match="from 0 to 1"):
            episodes.values(query)
    with_metadata = evaluate(lambda _: 0, "CartPole-v1", tmp_path, starts=[4], metadata={"seed": 9})
    assert (with_metadata.values("seed")[0], with_metadata.values("Seed")[0]) == (9, 4)


def test_a_thinned_episode_has_no_discounted_return(tmp_path):
    env = RecordEpisodes(gymnasium.make("CartPole-v1", max_episode_steps=6), tmp_path, skip=2)
    env.reset(), [env.step(step % 2) for step in range(6)], env.close()
    assert np.isnan(open_recording(tmp_path).values("discounted(next/reward, 1)")).all()


def test_one_nested_key_needs_no_list(episodes):
    columns = episodes.to_arrow([("next", "reward")]).column_names
    assert episodes.to_arrow(("next", "reward")).column_names == columns
    assert sum(map(len, episodes.blocks("action"))) == 18
