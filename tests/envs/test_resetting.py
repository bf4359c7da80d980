"""Envs that reset by themselves, whether or not they say so."""

import warnings

import gymnasium
import numpy as np
import pytest

from recordkit import RecordkitWarning, open_run, record
from tests.support.gym_painted import GymPainted, vector
from tests.support.painted import clips, episode
from tests.support.truth import assert_painted, recording
from tests.support.warned import our_count


@pytest.fixture(autouse=True)
def no_flush_between_steps(monkeypatch):
    monkeypatch.setattr("recordkit.tape.ring.SEAL_SECONDS", 600)


class SameStep(gymnasium.Wrapper):
    def __init__(self, env, name=None):
        super().__init__(env)
        self.name = name

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated:
            info = {self.name: observation} if self.name else {}
            observation, _ = self.env.reset()
        return observation, reward, terminated, truncated, info


class NextStep(gymnasium.Wrapper):
    is_over = False

    def step(self, action):
        result = (
            (self.env.reset()[0], 0.0, False, False, {}) if self.is_over else self.env.step(action)
        )
        self.is_over = result[2]
        return result


def play(env, steps=13):
    env.reset()
    for _ in range(steps):
        env.step(env.action_space.sample())
    env.close()


@pytest.mark.parametrize(
    ("wrap", "autoreset"),
    [
        (gymnasium.wrappers.Autoreset, None),
        (NextStep, "next_step"),
        (lambda env: SameStep(env, "final_obs"), None),
        (lambda env: SameStep(env, "final_observation"), None),
    ],
)
def test_one_that_says_so_loses_nothing(tmp_path, wrap, autoreset):
    play(record(wrap(GymPainted(3, has_pixels=False)), tmp_path, video=False, autoreset=autoreset))
    assert_painted(tmp_path, at_least=3)
    assert set(open_run(tmp_path).scalars("train/length")[1]) == {3}


def assert_only_true_transitions(folder):
    for stored in recording(folder):
        if "observation" in stored:
            is_present = stored.present("observation") & stored.present(("next", "observation"))
            moves = stored["next", "observation"][is_present] - stored["observation"][is_present]
            assert (moves == [0, 0, 1]).all()


@pytest.mark.parametrize("has_rewards", [True, False])
@pytest.mark.parametrize("wrap", [SameStep, NextStep])
def test_one_that_does_not_say_so_leaves_no_false_transition(tmp_path, wrap, has_rewards):
    env = gymnasium.wrappers.TransformReward(
        wrap(GymPainted(3)), lambda reward: reward * has_rewards
    )
    with pytest.warns(RecordkitWarning, match="autoreset=") as caught:
        play(record(env, tmp_path, when=None, overlay=False))
    assert our_count(caught) == 1
    assert_only_true_transitions(tmp_path)
    episodes = recording(tmp_path)
    assert sum(episode.length for episode in episodes) == 13
    assert [episode.from_reset for episode in episodes] == [True] + [False] * (len(episodes) - 1)
    assert open_run(tmp_path).scalars("train/length")[1].tolist() == [3]
    assert [clip[:3] for clip in clips(tmp_path, "train")] == [episode(0, 0, 2)]


def test_later_ends_are_doubted_wherever_a_chunk_stops(tmp_path):
    env = record(SameStep(GymPainted(3)), tmp_path, video=False)
    with pytest.warns(RecordkitWarning, match="autoreset="):
        env.reset()
        for step in range(13):
            env.step(0)
            if step > 3:
                env.dump()
        env.close()
    assert_only_true_transitions(tmp_path)


def test_what_follows_an_end_with_the_flags_still_set_is_one_fragment(tmp_path):
    with pytest.warns(RecordkitWarning, match="autoreset="):
        play(record(GymPainted(2), tmp_path, video=False), 4)
    episodes = recording(tmp_path)
    assert [episode["next", "observation"][:, 2].tolist() for episode in episodes] == [
        [1, 2],
        [3, 4],
    ]
    assert open_run(tmp_path).scalars("train/length")[1].tolist() == [2]


def undeclared(mode, lengths):
    env = vector(mode, lengths)
    hidden = gymnasium.vector.VectorEnv()
    for name in (
        "num_envs",
        "single_observation_space",
        "single_action_space",
        "action_space",
        "reset",
    ):
        setattr(hidden, name, getattr(env, name))
    hidden.metadata, hidden.step = {}, lambda action: (*env.step(action)[:4], {})
    return hidden


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP"])
def test_a_vector_env_that_says_nothing_has_only_its_first_episodes_counted(tmp_path, mode):
    with pytest.warns(RecordkitWarning, match="autoreset="):
        play(record(undeclared(mode, [2, 2, 5]), tmp_path / "unsaid", video=False))
    assert_only_true_transitions(tmp_path / "unsaid")
    assert open_run(tmp_path / "unsaid").scalars("train/length")[1].tolist() == [2, 2, 5]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*marked missing")
        play(record(undeclared(mode, [2, 2, 5]), tmp_path, video=False, autoreset=mode.lower()))
    assert_painted(tmp_path, lacks_terminal=mode == "SAME_STEP", at_least=9)


def test_a_vector_envs_own_mode_outranks_metadata_that_it_shares(tmp_path):
    env = vector("SAME_STEP", [2, 5])
    env.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}
    play(record(env, tmp_path, video=False))
    assert_painted(tmp_path, at_least=8)


class Rare(GymPainted):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"success": self.index == 0} if result[2] else {}


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP"])
def test_an_info_entry_that_only_some_sub_envs_give_is_missing_for_the_others(tmp_path, mode):
    makers = [lambda: Rare(2, 0), lambda: Rare(3, 1)]
    env = gymnasium.vector.SyncVectorEnv(
        makers, autoreset_mode=gymnasium.vector.AutoresetMode[mode]
    )
    play(record(env, tmp_path, video=False, info_keys=["success"]))
    ended = recording(tmp_path).filter(end="terminated")
    for finished in ended:
        assert finished["next", "success"].tolist() == [None] * (finished.length - 1) + [
            finished.env == 0
        ]
    logged = open_run(tmp_path).scalars("train/last/success")[1]
    assert np.sum(logged) == len(ended.filter(env=0)) and len(logged) == len(ended)
