"""Envs that reset by themselves, whether or not they say so."""

import gymnasium
import numpy as np
import pytest

from recordkit import RecordkitWarning, open_run, record
from tests.support.gym_painted import GymPainted, vector
from tests.support.painted import clips, episode
from tests.support.truth import assert_painted, recording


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


@pytest.mark.parametrize("wrap", [SameStep, NextStep])
def test_one_that_does_not_say_so_leaves_no_false_transition(tmp_path, wrap):
    with pytest.warns(RecordkitWarning, match="autoreset=") as caught:
        play(record(wrap(GymPainted(3)), tmp_path, when=None, overlay=False))
    assert len(caught) == 1
    assert_painted(tmp_path, lacks_terminal=True, at_least=3)
    assert set(open_run(tmp_path).scalars("train/length")[1]) == {3}
    assert clips(tmp_path, "train")[2] == episode(0, 2, 2)


def test_without_rewards_a_reset_within_the_step_cannot_be_told_but_is_still_not_believed(tmp_path):
    env = gymnasium.wrappers.TransformReward(SameStep(GymPainted(4)), lambda reward: 0.0)
    with pytest.warns(RecordkitWarning, match="autoreset="):
        play(record(env, tmp_path, video=False))
    for each in recording(tmp_path):
        known = each.present(("next", "observation"))
        assert (each["next", "observation"][known] - each["observation"][known] == [0, 0, 1]).all()


def test_one_that_merely_goes_on_is_believed(tmp_path):
    play(record(GymPainted(2), tmp_path, video=False), 4)
    assert [each["next", "observation"][:, 2].tolist() for each in recording(tmp_path)] == [
        [1, 2],
        [3],
        [4],
    ]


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


def test_a_vector_env_that_says_nothing_resets_in_its_next_step(tmp_path):
    play(record(undeclared("NEXT_STEP", [2, 2, 5]), tmp_path, video=False))
    assert_painted(tmp_path, at_least=9)


def test_unless_its_steps_show_otherwise(tmp_path):
    with pytest.warns(RecordkitWarning, match="autoreset="):
        play(record(undeclared("SAME_STEP", [2, 2, 5]), tmp_path, video=False))
    assert_painted(tmp_path, lacks_terminal=True, at_least=14)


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
    for each in ended:
        assert each["next", "success"].tolist() == [None] * (each.length - 1) + [each.env == 0]
    logged = open_run(tmp_path).scalars("train/last/success")[1]
    assert np.sum(logged) == len(ended.filter(env=0)) and len(logged) == len(ended)
