"""Batched simulators, by imitation: see tests/support/simulators.py."""

import copy
import warnings

import gymnasium
import pytest
import torch

from recordkit import InputError, RecordkitWarning, annotate, open_run, record
from recordkit.gym import RecordEpisodes
from recordkit.tape import transfer
from tests.support.devices import Blind, NoWaiting, imitated_device
from tests.support.painted import clips, episode, read
from tests.support.simulators import IsaacLab2, IsaacLab3, Mjlab, make
from tests.support.truth import assert_painted, recording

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
    return [str(each.message) for each in caught if each.category is RecordkitWarning]


@pytest.fixture(params=["host", "device"])
def place(request):
    if request.param == "host":
        yield "host"
        return
    with imitated_device():
        yield "device"


@pytest.mark.parametrize("kind", [IsaacLab2, IsaacLab3, Mjlab])
def test_a_terminal_observation_that_is_not_given_is_missing(tmp_path, kind, place):
    env = record(make(kind, LENGTHS, has_camera=True), tmp_path, info_keys=["log"])
    [warning] = warned(lambda: play(env))
    assert "marked missing" in warning
    found = assert_painted(tmp_path, "policy", lacks_terminal=True, at_least=18)
    assert {(each.env % 2, each.end) for each in found if each.end != "cut"} == {
        (0, "terminated"),
        (1, "truncated"),
    }
    first = found.filter(env=2)[0]
    assert first["action"][:, 0].tolist() == [0, 1, 2, 3]
    assert first["next", "log", "count"].tolist() == [3] * 4
    assert first["next", "log", "Episode_Reward/alive"][0] == 2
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
    found = assert_painted(tmp_path, "policy", at_least=6)
    assert [read(frame) for frame in found.filter(env=1)[1].frames()] == episode(1, 1, 4)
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


def test_resets_by_hand(tmp_path, place):
    env = record(Mjlab(LENGTHS, auto_reset=False), tmp_path, video=False)
    env.reset()
    for _ in range(9):
        _, _, terminated, truncated, _ = env.step(torch.zeros(4, 2))
        env.reset(env_ids=(terminated | truncated).nonzero()[:, 0])
    env.close()
    assert_painted(tmp_path, "policy", at_least=15)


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
    base = make(IsaacLab2, LENGTHS, device="meta", has_camera=has_camera)
    env = record(base, tmp_path, info_keys=["log"], episode_envs=[3, 0], video=has_camera)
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
        assert isinstance(env.unwrapped, Mjlab | IsaacLab2)
        self.env, self.unwrapped = env, env.unwrapped
        env.reset()

    def get_observations(self):
        return self.unwrapped.observe()


@pytest.mark.parametrize("kind", [Mjlab, IsaacLab2])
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
    assert base.episode_length_buf.tolist() == [2, 3] and len(recording(tmp_path)) == 4
