"""Isaac Lab, by imitation: see tests/support/simulators.py."""

import copy
import warnings
from types import SimpleNamespace

import gymnasium
import pytest
import torch

from recordkit import InputError, annotate, open_run, record
from recordkit.gym import RecordEpisodes
from recordkit.tape import transfer
from tests.support.devices import Blind, NoWaiting, imitated_device
from tests.support.painted import clips, episode, read
from tests.support.simulators import IsaacLab2, IsaacLab3, make
from tests.support.truth import assert_painted, recording
from tests.support.warned import our_messages

LENGTHS = [3, 1, 4, 5]


def play(env, steps=11):
    env.reset()
    for step in range(steps):
        action = torch.full((env.unwrapped.num_envs, 2), float(step), device=env.unwrapped.device)
        with torch.inference_mode():
            env.step(action)
    env.close()


def warned(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return our_messages(caught)


@pytest.fixture(params=["host", "device"])
def place(request):
    if request.param == "host":
        yield "host"
        return
    with imitated_device():
        yield "device"


@pytest.mark.parametrize("kind", [IsaacLab2, IsaacLab3])
def test_a_terminal_observation_that_is_not_given_is_missing(tmp_path, kind, place):
    env = record(make(kind, LENGTHS, has_camera=True), tmp_path)
    [warning] = warned(lambda: play(env))
    assert "marked missing" in warning
    episodes = assert_painted(tmp_path, "policy", lacks_terminal=True, at_least=18)
    assert {(episode.env % 2, episode.end) for episode in episodes if episode.end != "cut"} == {
        (0, "terminated"),
        (1, "truncated"),
    }
    first = episodes.filter(env=2)[0]
    assert first["action"][:, 0].tolist() == [0, 1, 2, 3]
    assert [read(frame) for frame in first.frames("cameras/wrist")] == episode(2, 0, 3)
    assert first.provenance["fps"] == 50 and first.provenance["keys"]["pictures"] == [
        ["cameras", "wrist"]
    ]
    assert len(open_run(tmp_path).scalars("train/return")[0]) == 18


def test_the_final_observation_counts_only_where_done(tmp_path, place):
    env = make(
        IsaacLab3, [3, 4, 7], has_camera=True, render_mode="rgb_array", compute_final_obs=True
    )
    play(record(env, tmp_path, when=None, overlay=False))
    episodes = assert_painted(tmp_path, "policy", at_least=6)
    assert [read(frame) for frame in episodes.filter(env=1)[1].frames()] == episode(1, 1, 4)
    assert clips(tmp_path, "train")[:2] == [episode(0, 0, 3), episode(0, 1, 3)]


def test_a_final_observation_that_a_wrapper_did_not_change_is_not_used(tmp_path):
    env = make(IsaacLab3, [3, 4], compute_final_obs=True)
    env = gymnasium.wrappers.TransformObservation(env, lambda seen: seen["policy"], None)
    assert len(warned(lambda: play(record(env, tmp_path, video=False)))) == 1
    assert_painted(tmp_path, lacks_terminal=True)


def test_the_scene_is_rendered_only_while_a_clip_is_due(tmp_path):
    env = record(make(IsaacLab2, [4, 2], render_mode="rgb_array"), tmp_path, overlay=False)
    assert len(warned(lambda: play(env, 30))) == 1
    assert clips(tmp_path, "train_env0") == [episode(0, 0, 3)] and env.unwrapped.renders <= 6


def test_no_pictures(tmp_path):
    env = record(make(IsaacLab3, [9, 9], render_mode="rgb_array"), tmp_path)
    [warning] = warned(lambda: play(env, 3))
    assert "no pictures" in warning and len(recording(tmp_path)) == 2


RESETS = {
    "by name": lambda base, ids: base.reset(env_ids=ids),
    "by position": lambda base, ids: base.reset(ids),
    "to a state": lambda base, ids: base.reset_to({}, ids),
}


@pytest.mark.parametrize("reset", RESETS.values(), ids=RESETS)
@pytest.mark.parametrize("is_made", [False, True])
def test_the_calls_of_the_unwrapped_env_are_recorded(tmp_path, place, reset, is_made):
    kind = make if is_made else lambda kind, *args, **options: kind(*args, **options)
    env = record(kind(IsaacLab3, [4, 9, 9], compute_final_obs=True), tmp_path, video=False)
    env.reset()
    for step in range(9):
        (env if step % 2 else env.unwrapped).step(torch.zeros(3, 2))
        if step == 5:
            reset(env.unwrapped, torch.tensor([1]))
    env.unwrapped.close()
    episodes = assert_painted(tmp_path, "policy", at_least=3)
    assert [[episode.length for episode in episodes.filter(env=env)] for env in range(3)] == [
        *([4, 4, 1], [6, 3], [9])
    ]


def test_a_call_that_goes_round_a_wrapper_of_values_cuts_the_episodes(tmp_path):
    env = gymnasium.wrappers.TransformReward(make(IsaacLab3, [99, 99]), lambda reward: reward * 0)
    env = record(env, tmp_path, video=False)
    env.reset()
    for step in range(6):
        (env.unwrapped if step == 2 else env).step(torch.zeros(2, 2))
    env.close()
    stored = [
        (episode.length, episode.from_reset, episode.total_reward)
        for episode in recording(tmp_path).filter(env=1)
    ]
    assert stored == [(2, True, 0), (3, False, 0)]


def test_each_episode_has_its_terms_and_its_cause(tmp_path, place):
    env = make(IsaacLab3, LENGTHS, compute_final_obs=True)
    play(record(env, tmp_path, video=False, episode_envs=[1, 2]), 40)
    episodes, run = recording(tmp_path), open_run(tmp_path)
    for stored in episodes:
        terms = stored["next", "reward_age"] + stored["next", "reward_total_index"]
        assert terms == pytest.approx(stored["next", "reward"][:, 0])
        for cause, flag in (("fell_over", "terminated"), ("time_out", "truncated")):
            assert stored["next", cause].tolist() == stored["next", flag][:, 0].tolist()
    assert {episode.env for episode in episodes.where("last(next/fell_over)")} == {2}
    assert len(episodes.where("max(policy[counts.1]) == 3 and max(action[knee]) > 30")) == 3
    assert stored.provenance["keys"]["reward_terms"] == [
        *(["next", "reward_age"], ["next", "reward_total_index"])
    ]
    # The curves are of all sub-envs: 13 and 10 episodes fell, and 40 and 8 timed out.
    assert sum(run.scalars("train/termination/fell_over")[1]) == 23
    assert sum(run.scalars("train/termination/time_out")[1]) == 48
    terms = sum(run.scalars(f"train/reward/reward_{name}")[1] for name in ("age", "total_index"))
    assert terms == pytest.approx(run.scalars("train/return")[1])


def test_an_average_of_the_batch_is_not_stored_as_an_envs_own(tmp_path):
    env = make(IsaacLab3, LENGTHS, compute_final_obs=True)
    [warning] = warned(lambda: play(record(env, tmp_path, video=False, info_keys=["log"])))
    assert "whole batch" in warning
    assert not [key for key in recording(tmp_path)[0].schema if "log" in key]


def test_an_episode_that_was_given_an_age_is_in_no_statistic(tmp_path, place):
    env = record(make(IsaacLab3, [5, 5, 5], compute_final_obs=True), tmp_path, video=False)
    env.reset()
    env.unwrapped.episode_length_buf = torch.tensor([4, 0, 2])
    for _ in range(12):
        env.step(torch.zeros(3, 2))
    env.close()
    episodes = recording(tmp_path)
    assert {(episode.env, episode.length) for episode in episodes if not episode.from_reset} == {
        (0, 1),
        (2, 3),
    }
    assert set(open_run(tmp_path).scalars("train/length")[1]) == {5}
    assert (episodes.worst().env, episodes.worst().length) == (0, 5)


class Spoilt(IsaacLab3):
    """It has a NaN in sub-env 37 at the env's step 15."""

    steps = 0

    def step(self, action):
        result = super().step(action)
        if self.steps == 15:
            result[0]["policy"][37, 2] = torch.nan
        self.steps += 1
        return result


@pytest.mark.parametrize(
    ("length", "reason", "step"),
    [(9, "next/policy[counts.1]", 6), (8, "policy[counts.1], from the reset that followed", 7)],
)
def test_a_nan_in_any_env_is_told_and_its_last_steps_saved(tmp_path, place, length, reason, step):
    base = make(Spoilt, [length] * 50, compute_final_obs=True)
    env = record(base, tmp_path, video=False, episode_envs=range(2), episode_lookback=10)
    [warning] = warned(lambda: play(env, 16))
    assert warning.startswith(
        f"Sub-env 37 had a non-finite value in {reason}. That was at step {step} "
    )
    assert "step 15 of the env and training step 750" in warning and "'train-flight'" in warning
    saved = open_run(tmp_path).recordings("train-flight")
    assert {(episode.env, episode.reason) for episode in saved} == {
        (37, f"non-finite value in {reason}")
    }
    assert [action for episode in saved for action in episode["action"][:, 0].tolist()] == [
        *range(6, 16)
    ]
    assert {episode.env for episode in recording(tmp_path)} == {0, 1}


def test_trigger_saves_the_last_steps_of_every_env(tmp_path):
    env = make(IsaacLab3, [9] * 3, compute_final_obs=True)
    env = record(env, tmp_path, video=False, episodes=False, stats=False, episode_lookback=2)
    env.reset()
    for _ in range(5):
        env.step(torch.zeros(3, 2))
    env.trigger("why not")
    env.close()
    run = open_run(tmp_path)
    assert run.names("recordings") == ["train-flight"]
    saved = [
        (episode.env, episode.stored_steps, episode.reason)
        for episode in run.recordings("train-flight")
    ]
    assert sorted(saved) == [(env, 2, "why not") for env in range(3)]


def test_the_clip_belongs_to_the_env_that_the_viewer_follows(tmp_path):
    viewer = SimpleNamespace(origin_type="env", env_index=1)
    env = make(IsaacLab2, [4, 2], render_mode="rgb_array", viewer=viewer)
    with pytest.raises(InputError, match="draws sub-env 1"):
        record(env, tmp_path, envs=[0])
    warned(lambda: play(record(env, tmp_path)))
    assert open_run(tmp_path).names("clips") == ["train_env1"]


def test_a_batch_of_one(tmp_path):
    play(record(make(IsaacLab3, [4], compute_final_obs=True), tmp_path, video=False))
    assert assert_painted(tmp_path, "policy")[0]["action"].shape == (4, 2)


def test_gymnasiums_wrappers_take_it_too(tmp_path):
    play(
        RecordEpisodes(
            make(IsaacLab3, LENGTHS, compute_final_obs=True), tmp_path / "episodes/train"
        )
    )
    assert_painted(tmp_path, "policy")


@pytest.mark.parametrize("has_camera", [False, True])
def test_the_step_never_waits_for_the_device(tmp_path, monkeypatch, has_camera):
    """The meta device has no values, so any attempt to read one fails."""
    monkeypatch.setattr(transfer, "transfer_for", Blind)
    monkeypatch.setattr("recordkit._base.worker.Inbox.warn_once", lambda *args: None)
    base = make(IsaacLab3, LENGTHS, device="meta", has_camera=has_camera)
    env = record(base, tmp_path, episode_envs=[3, 0], episode_lookback=3, video=has_camera)
    base.unwrapped.extras["final_obs"] = base.unwrapped.observe()
    with NoWaiting() as watcher:
        env.reset()
        for _ in range(5):
            annotate(env, value=torch.zeros(4, device="meta"))
            env.step(torch.zeros(4, 2, device="meta"))
    assert not watcher.to_host and env.stats()["frames"] == 20
    env.close()


class RslRlWrapper:
    """As rsl_rl's: it checks the env's class, resets it, and assigns to it."""

    def __init__(self, env):
        assert isinstance(env.unwrapped, IsaacLab2)
        self.env, self.unwrapped = env, env.unwrapped
        env.reset()

    def get_observations(self):
        return self.unwrapped.observe()


@pytest.mark.parametrize("kind", [IsaacLab2, IsaacLab3])
def test_its_trainer_sees_the_env_itself(tmp_path, kind):
    base = kind([5, 5])
    env = record(base, tmp_path, video=False)
    assert isinstance(env, kind) and env.num_envs == 2 and "reward_buf" in dir(env)
    outer = RslRlWrapper(env)
    outer.env.episode_length_buf = torch.tensor([1, 2])
    assert env.step(torch.zeros(2, 2))[0]["policy"][:, 2].tolist() == [2, 3]
    with pytest.raises(InputError, match="env that it wraps"):
        record(outer, tmp_path)
    twin = copy.deepcopy(env)
    twin.step(torch.zeros(2, 2))
    twin.close()
    env.close()
    assert not any(episode.from_reset for episode in recording(tmp_path))
    assert base.episode_length_buf.tolist() == [2, 3] and len(recording(tmp_path)) == 4
