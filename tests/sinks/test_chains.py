"""Envs that are not stepped through one plain chain, and recorders that outlive a close()."""

import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.envs import ConditionalSkip, Transform

from recordkit import (
    CSVLogger,
    Keep,
    TensorDictRecorder,
    open_recording,
    open_run,
    record,
)
from recordkit.gym import RecordEpisodes, RecordStats, RecordVideo
from recordkit.pictures.encoder import Mp4Writer
from tests.support.episodes import observed, stored
from tests.support.gym_painted import GymPainted
from tests.support.painted import Painted, Rendered, clips, episode, total_reward, wrap
from tests.support.processes import eventually

EVERYTHING = {"tag": "episodes", "when": None, "overlay": None}


def play_episode(env):
    if not isinstance(env, gymnasium.Env):
        env.rollout(99)
        return
    env.reset()
    while not env.step(0)[2]:
        pass


def assert_whole(logger, numbers, length):
    expected = [episode(0, number, length) for number in numbers]
    assert observed(logger) == clips(logger, "episodes") == expected
    assert all(episode.from_reset and episode.cameras() for episode in stored(logger))
    returns = open_run(logger.run_dir).scalars("episodes/return")[1]
    assert returns.tolist() == [total_reward(0, length)] * len(numbers)


@pytest.mark.parametrize("make", [GymPainted, Rendered])
def test_two_chains_take_turns_on_one_env(exact, logger, make):
    base = make(5)
    envs = [record(base, target, **EVERYTHING) for target in (exact, logger)]
    for env in 3 * envs:
        play_episode(env)
    exact.close()
    logger.close()
    assert_whole(exact, [0, 2, 4], 5)
    assert_whole(logger, [1, 3, 5], 5)


def test_steps_through_another_chain_cut_the_episode(logger, exact):
    base = GymPainted(9)
    ours, other = RecordEpisodes(base, logger), RecordStats(base, exact)
    ours.reset()
    for env in (ours, other, ours):
        env.step(0)
    ours.close()
    assert [episode["next", "observation"][:, 2].tolist() for episode in stored(logger)] == [
        [1],
        [3],
    ]


class Masking(Transform):
    def __init__(self, skips):
        super().__init__()
        self.skips = skips

    def _inv_call(self, data):
        return data.set("_step", ~self.skips(data))


@pytest.mark.parametrize("kind", [ConditionalSkip, Masking])
def test_a_transform_that_skips_steps(exact, kind):
    calls = iter(range(99))
    skipping = kind(lambda _: torch.tensor(next(calls) % 3 != 1))
    env = record(wrap(Rendered(4), skipping), exact, **EVERYTHING)
    play_episode(env)
    play_episode(env)
    env.rollout(1)  # Skipped, and then the env is reset.
    play_episode(env)
    env.close()
    assert_whole(exact, [0, 1, 3], 4)


class Hesitant(gymnasium.Wrapper):
    """Passes on every third step."""

    calls = 0

    def step(self, action):
        self.calls += 1
        if self.calls % 3:
            return self.env.unwrapped._observe(), 0.0, False, False, {}
        return self.env.step(action)


def test_a_wrapper_that_drops_steps_between_recorders(exact, tmp_path):
    env = RecordEpisodes(Hesitant(record(GymPainted(4), exact, **EVERYTHING)), tmp_path / "outer")
    play_episode(env)
    play_episode(env)
    env.close()
    assert_whole(exact, [0, 1], 4)
    assert [episode.length for episode in open_recording(tmp_path / "outer")] == [12, 12]


def test_an_error_in_one_chain_silences_no_other(logger, monkeypatch):
    base = GymPainted(2)
    broken, env = RecordStats(base, logger), RecordEpisodes(base, logger, global_step=lambda: 1 / 0)
    broken.reset()
    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setattr(base, "step", {}.__getitem__)
        broken.step(0)
    with pytest.raises(ZeroDivisionError):
        play_episode(env)


@pytest.mark.parametrize("slow", ["encoder", "keep"])
def test_a_slow_neighbour_holds_up_no_commit(logger, tmp_path, monkeypatch, quick_seal, slow):
    started, released, write = threading.Event(), threading.Event(), Mp4Writer.write

    def block(*args):
        started.set()
        return released.wait(60)

    if slow == "encoder":
        monkeypatch.setattr(Mp4Writer, "write", lambda *args: block() and write(*args))
        inner = RecordVideo(GymPainted(3), logger)
    else:
        inner = RecordEpisodes(GymPainted(3), tmp_path / "kept", keep=block)
    env = RecordEpisodes(inner, logger)
    play_episode(env)
    assert started.wait(60)
    play_episode(env)
    try:
        eventually(lambda: sum(episode.length for episode in stored(logger)) == 6)
        assert not inner.stats().get("clips") and not (tmp_path / "kept").exists()
    finally:
        released.set()
    env.close()


def test_keep_may_wait_for_another_recorder(logger):
    inner, seen = RecordEpisodes(GymPainted(3), logger), []
    env = RecordVideo(inner, logger, keep=lambda _: inner.dump() or seen.append(observed(logger)))
    play_episode(env)
    env.close()
    assert seen == [[episode(0, 0, 3)]]


@pytest.mark.parametrize("between", ["close", "skip"])
def test_add_knows_the_middle_of_an_episode_after_a_break(tmp_path, between):
    recorder, env = TensorDictRecorder(tmp_path), Painted(6)
    rollout = env.rollout(9)
    recorder.add(rollout[:4])
    recorder.close() if between == "close" else setattr(recorder, "skip", 1)
    recorder.add(rollout[4:])
    recorder.add(env.rollout(9))
    recorder.close()
    episodes = open_recording(tmp_path)
    assert [(episode.length, episode.from_reset) for episode in episodes] == [
        (4, True),
        (2, False),
        (6, True),
    ]
    assert episodes[1]["observation"][:, 2].tolist() == [4, 5]


def test_a_nan_between_two_batches_splits_no_episode(tmp_path):
    recorder, rollout = TensorDictRecorder(tmp_path), Painted(6).rollout(9)
    rollout["observation"][:, 0] = rollout["next", "observation"][:, 0] = torch.nan
    recorder.add(rollout[:4])
    recorder.add(rollout[4:])
    recorder.close()
    assert [episode.length for episode in open_recording(tmp_path)] == [6]


def test_the_ranking_and_the_count_outlast_a_new_setting(logger):
    recorder = TensorDictRecorder(logger, keep=Keep.best(1))
    env = wrap(Painted(9), recorder)
    env.rollout(5)
    recorder.skip = 1
    env.rollout(2)
    env.close()
    assert [episode.length for episode in stored(logger)] == [5] and recorder.stats()["frames"] == 7


class Clashing(GymPainted):
    """Its observation and info have entries with the names of a step's own values."""

    def __init__(self):
        super().__init__(2)
        self.observation_space = spaces.Dict(action=spaces.Discrete(9), reward=spaces.Discrete(9))

    def _observe(self):
        return {"action": 7, "reward": 8}

    def reset(self, **options):
        return super().reset(**options)[0], {"note": "first"}

    def step(self, action):
        return *super().step(action)[:4], {"reward": 50.0, "note": f"step {self.steps}"}


@pytest.mark.parametrize("mode", [None, "SameStep", "NextStep"])
def test_entries_with_taken_names_replace_nothing(logger, mode):
    env = gymnasium.vector.SyncVectorEnv([Clashing], autoreset_mode=mode) if mode else Clashing()
    env = RecordEpisodes(env, logger, info_keys=["reward", "note"])
    env.reset()
    for action in (2, 1):
        env.step(np.array([action]) if mode else action)
    env.close()
    [recorded] = stored(logger)
    assert recorded["action"].tolist() == [2, 1] and recorded.total_reward == 1.5
    assert recorded["next", "info_reward"].tolist() == [50, 50]
    assert recorded["observation_action"].tolist() == [7, 7]
    assert recorded["next", "observation_reward"].tolist() == [8, 8]
    assert list(recorded["next", "note"]) == ["step 1", "step 2"]


def test_keep_on_an_env_whose_actions_are_ragged(exact):
    base = GymPainted(1)
    base.action_space = spaces.OneOf([spaces.Box(0, 1, (2,)), spaces.Box(0, 1, (3,))])
    env = RecordVideo(base, exact, "eval", keep=lambda _: True)
    env.reset()
    env.step(env.action_space.sample())
    env.close()
    assert clips(exact) == [episode(0, 0, 1)]


def test_stats_count_the_strings_that_lookback_holds(tmp_path):
    class Wordy(GymPainted):
        def step(self, action):
            return *super().step(action)[:4], {"text": "x" * 200_000}

    env = RecordEpisodes(Wordy(500), CSVLogger("run", tmp_path), info_keys=["text"], lookback=500)
    play_episode(env)
    env.dump()
    assert env.stats()["memory_bytes"] > 500 * 200_000
