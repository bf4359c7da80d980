"""Shards roll over with no episode split, and a budget keeps the latest."""

import multiprocessing
import os
import random
import time
import warnings

import numpy as np
import pytest

import recordkit
from recordkit import (
    CSVLogger,
    FormatError,
    InputError,
    Keep,
    RecordkitWarning,
    open_recording,
    open_run,
    record,
)
from recordkit.gym import RecordEpisodes, RecordVideo
from recordkit.reading.verify import missing_files, verify
from recordkit.runs.dropping import make_room
from tests.support.episodes import size
from tests.support.gym_painted import GymPainted, play, vector
from tests.support.painted import read
from tests.support.processes import cli
from tests.support.truth import assert_painted, recording

ROLLING = {"max_bytes": 300_000, "on_full": "drop_oldest"}
FORK = multiprocessing.get_context("fork")
# So small a budget makes chunks of a few steps.
pytestmark = pytest.mark.filterwarnings("ignore:The env is waiting")


def described(episodes):
    def values(episode):
        return [np.ma.filled(episode[key], 0).tobytes() for key in sorted(episode.schema)]

    return sorted(
        (e.env, e.number, e.end, e.total_reward, e.steps.tolist(), values(e), e.labels)
        for e in episodes
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"skip": 2},
        {"keep": Keep.best(3)},
        {"when": lambda number: number % 2},
        {"compress": True},
        {"envs": [2]},
    ],
    ids=lambda options: "".join(options),
)
@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP"])
def test_rolling_over_changes_no_episode(tmp_path, monkeypatch, options, mode):
    def recorded(folder):
        dice = random.Random(0)
        env = RecordEpisodes(vector(mode, [2, 7, 5], "compress" in options), folder, **options)
        env.reset()
        for step in range(90):
            env.step(np.zeros(3, int))
            if dice.random() < 0.3:
                recordkit.label(env, [dice.randrange(3)], at=step)
            if dice.random() < 0.4:
                env.dump()
        env.close()
        return described(open_recording(folder))

    whole = recorded(tmp_path / "one")
    monkeypatch.setattr("recordkit.sinks.episodes.shards.SHARD_BYTES", 4000)
    monkeypatch.setattr("recordkit.sinks.episodes.shards._OVERLAPS", 0)
    assert recorded(tmp_path / "many") == whole
    report = verify(tmp_path / "many")
    assert report.shards > 1 and not report.damage + report.unclosed


def test_a_shard_rolls_over_by_age_and_an_endless_episode_loses_no_step(tmp_path, monkeypatch):
    now = [0.0]
    clock = type("Clock", (), {"monotonic": lambda: now[0]})
    monkeypatch.setattr("recordkit.sinks.episodes.shards.time", clock)
    env = RecordEpisodes(GymPainted(2), tmp_path / "short")
    for _ in range(3):
        env.reset(), env.step(0), env.dump()
        now[0] += 3601
        env.step(0), env.dump()
    env.close()
    assert verify(tmp_path / "short").shards == len(open_recording(tmp_path / "short")) == 3
    env = RecordEpisodes(GymPainted(99), tmp_path / "endless")
    env.reset()
    for _ in range(9):
        env.step(0), env.dump()
        now[0] += 12 * 3600
    env.close()
    [episode] = open_recording(tmp_path / "endless")
    assert verify(tmp_path / "endless").shards == 2
    assert episode["observation"][:, 2].tolist() == episode.steps.tolist() == list(range(9))


def episodes_of(env, count, each_time=lambda number: None):
    for number in range(count):
        env.reset()
        each_time(number)
        while not env.step(0)[2]:
            pass
        env.dump()


@pytest.mark.parametrize("service", ["direct", "process"])
def test_the_latest_are_kept_and_what_is_dropped_is_recorded(tmp_path, service):
    logger = CSVLogger("run", tmp_path, service_backend=service)
    run, env, sizes = (
        logger.run_dir,
        record(GymPainted(30), logger, when=None, overlay=False, **ROLLING),
        [],
    )
    for _ in range(20):
        episodes_of(env, 10), env.dump(), sizes.append(size(run))
    env.close()
    assert 0.7 * 300_000 < size(run) <= 300_000 and max(sizes) <= 1.1 * 300_000
    kept, dropped = assert_painted(run), open_run(run).dropped
    numbers = [each.number for each in kept]
    assert numbers == list(range(200 - len(kept), 200)) and len(kept) > 20
    assert sum(each.get("episodes", 0) for each in dropped) == 200 - len(kept)
    clips = [clip.info["number"] for _, clip in open_run(run).clips("train")]
    assert clips == list(range(sum(each.get("clips", 0) for each in dropped), 200))
    assert not missing_files(run) and cli("verify", run).returncode == 0
    assert f"{200 - len(kept)} episodes" in cli("info", run).stdout.partition("dropped")[2]


def test_labelled_episodes_and_flight_recordings_are_spared_and_a_reader_carries_on(logger):
    run = logger.run_dir
    flight = RecordEpisodes(
        RecordVideo(GymPainted(4), logger, "flight", lookback=3), logger, tag="flight", lookback=3
    )
    flight.reset(), flight.step(0), flight.trigger("why"), flight.env.trigger("why"), flight.close()
    env = record(GymPainted(30), logger, when=None, overlay=False, **ROLLING)
    episodes_of(env, 5, lambda number: number == 1 and recordkit.label(env, by="writer"))
    live = recording(run)
    live[3].label(by="reader"), live[4].label(by="nobody"), live[4].label(by=None)
    first, ids, chosen = live[0], [live[1].id, live[3].id], live[1:5]
    held, spared = live[3], live.where("by")
    dataset = spared.dataset(30, keys=["observation"])
    episodes_of(env, 150), env.close()
    assert dataset[1]["observation"][-1].tolist() == held["observation"][-1].tolist() == [0, 3, 29]
    spared.label(more=1), held.label(more=None), spared[0].label(more=None)
    assert live.summary()["length"].tolist() == [30] * 5
    for stale in (lambda: first["action"], lambda: first.label(late=True)):
        with pytest.raises(FormatError, match="has been dropped"):
            stale()
    assert [each.id for each in chosen.refresh()] == ids
    assert sorted(each.id for each in live.refresh()) == sorted(
        each.id for each in assert_painted(run)
    )
    assert [(each.number, each.labels) for each in recording(run)[:2]] == [
        (1, {"by": "writer"}),
        (3, {"by": "reader"}),
    ]
    assert [read(frame) for frame in live[ids[1]].frames()] == [(0, 3, step) for step in range(31)]
    assert [clip.info["number"] for _, clip in open_run(run).clips("train")][:2] == [1, 3]
    assert len(list(open_run(run).recordings("flight")[0].frames())) == 2


def write(run, is_killed):
    env = record(GymPainted(30), run, video=False, stats=False, **ROLLING)
    episodes_of(env, 10 if is_killed else 200)
    os._exit(0) if is_killed else env.close()


def test_writers_share_the_budget_and_a_killed_ones_shard_is_dropped(tmp_path):
    killed = FORK.Process(target=write, args=(tmp_path, True))
    killed.start(), killed.join()
    folder = tmp_path / "episodes/train"
    [unclosed] = verify(folder).unclosed
    idle = record(GymPainted(30), tmp_path, tag="idle", video=False)
    idle.reset(), idle.step(0), idle.dump()
    workers, live = (
        [FORK.Process(target=write, args=(tmp_path, False)) for _ in range(3)],
        open_recording(folder),
    )
    [each.start() for each in workers]
    while any(each.is_alive() for each in workers):
        assert set(live.refresh().where("end = terminated").values("length")) <= {30}
    assert [each.exitcode for each in workers] == [0] * 3 and 200_000 < size(tmp_path) <= 300_000
    assert not (folder / unclosed).exists() and len(live.refresh()) == len(open_recording(folder))
    idle.step(0), idle.close()
    assert open_run(tmp_path).recordings("idle")[0].length == 2


def test_a_plain_folder_and_clips_alone(tmp_path):
    env = RecordEpisodes(GymPainted(30), tmp_path / "plain", **ROLLING)
    episodes_of(env, 200), env.close()
    assert 20 < len(open_recording(tmp_path / "plain")) < 200
    play(
        record(
            GymPainted(3),
            tmp_path / "film",
            episodes=False,
            when=None,
            max_bytes=20_000,
            on_full="drop_oldest",
        ),
        90,
    )
    assert 10_000 < size(tmp_path / "film") <= 20_000
    assert open_run(tmp_path / "film").clips("train")[-1][1].info["number"] == 29


def test_recording_stops_when_all_that_is_left_is_spared(tmp_path):
    env = record(GymPainted(30), tmp_path, video=False, **ROLLING)
    with warnings.catch_warnings(record=True, action="always") as caught:
        episodes_of(env, 200, lambda number: recordkit.label(env, task="push")), env.close()
    assert sum("all that is left is spared" in str(each.message) for each in caught) == 1
    assert size(tmp_path) < 330_000 and recording(tmp_path)[0].number == 0


def test_the_clip_of_a_labelled_episode_is_spared_after_its_shard_was_replaced(tmp_path):
    play(record(GymPainted(3), tmp_path, when=None), 9)
    recording(tmp_path)[1].label(good=True)
    for clip in (tmp_path / "videos").iterdir():
        os.utime(clip, (time.time() + 60,) * 2)  # So the shard goes first.
    make_room(tmp_path, 1)
    assert [clip.info["number"] for _, clip in open_run(tmp_path).clips("train")] == [1]


def test_writers_that_stop_at_max_bytes_count_each_others_steps(tmp_path):
    envs = [RecordEpisodes(GymPainted(30), tmp_path, max_bytes=200_000) for _ in range(3)]
    with pytest.warns(RecordkitWarning, match="has reached max_bytes"):
        for env in envs * 60:
            episodes_of(env, 1)
    assert 170_000 < sum(path.stat().st_size for path in tmp_path.glob("*/*")) < 212_000


def test_a_label_stays_with_an_episode_that_outgrows_its_shard(tmp_path):
    env = record(GymPainted(2500), tmp_path, video=False, **ROLLING)
    with warnings.catch_warnings(action="ignore"):
        episodes_of(env, 6, lambda number: number or recordkit.label(env, good=True)), env.close()
    [episode] = recording(tmp_path).where("good")
    assert episode.steps.tolist() == list(range(2500))


def test_a_users_own_videos_exports_and_imports_are_left_alone(tmp_path):
    play(record(GymPainted(3), tmp_path, when=None), 9)
    recordkit.export(recording(tmp_path)[:1], tmp_path / "episodes/keepers", "recording")
    recordkit.import_dataset([{"actions": np.zeros(3)}], tmp_path / "episodes/demos")
    (tmp_path / "videos/policy.pt").write_bytes(b"mine")
    make_room(tmp_path, 1)
    assert [path.name for path in (tmp_path / "videos").iterdir()] == ["policy.pt"]
    assert len(open_recording(tmp_path / "episodes/keepers")) == 1
    assert len(open_recording(tmp_path / "episodes/demos")) == 1
    assert "3 episodes" in cli("info", tmp_path).stdout.partition("dropped")[2]


def test_mistakes(tmp_path):
    for options, problem in (
        ({"on_full": "drop_oldest"}, "needs max_bytes"),
        ({"on_full": "drop"}, "one of"),
    ):
        with pytest.raises(InputError, match=problem):
            record(GymPainted(), tmp_path, **options)
