"""The options of ``record()``, on Gymnasium and TorchRL."""

import warnings
import weakref

import gymnasium
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv
from torchrl.envs import GymEnv, StepCounter

from recordkit import InputError, RecordkitWarning, open_run, record
from tests.support.gym_painted import Giving, GymPainted, play, vector
from tests.support.painted import Painted, clips, episode, run, wrap
from tests.support.truth import recording
from tests.support.warned import our_count


def test_anything_else_is_pointed_to_the_loop_recorder(tmp_path):
    with pytest.raises(InputError, match="LoopRecorder"):
        record(object(), tmp_path)


@pytest.mark.parametrize(
    "make", [lambda: gymnasium.make("CartPole-v1"), lambda: GymEnv("CartPole-v1")]
)
@pytest.mark.parametrize("video", [True, False])
def test_a_mistyped_option_is_named_even_with_nothing_to_film(tmp_path, make, video):
    with pytest.raises(TypeError, match="max_byte"):
        record(make(), tmp_path, max_byte=1, video=video)


@pytest.mark.parametrize(
    "options",
    [
        {"names": ["x"]},
        {"names": {"action": "x"}},
        {"autoreset": True},
        {"video": "no"},
        {"episode_envs": [2]},
    ],
)
def test_bad_options_are_refused_at_once(tmp_path, options):
    with pytest.raises(InputError, match="envs|" + next(iter(options))):
        record(GymPainted(), tmp_path, **options)


def test_each_option_reaches_its_own_parts(tmp_path):
    options = {"episode_envs": [2, 1], "episode_keys": ["action"], "info_keys": ["bonus"]}
    options |= {"metadata": {"seed": 7}, "global_step": lambda: 1234}
    play(record(vector("NEXT_STEP", [2, 3, 4]), tmp_path, skip=2, overlay=False, **options), 5)
    episodes, logged = recording(tmp_path), open_run(tmp_path)
    assert {episode.env for episode in episodes} == {1, 2} and not any(
        episode.thinned for episode in episodes
    )
    assert episodes[0].keys() == ["action", ("next", "bonus")] and episodes[0].provenance[
        "metadata"
    ] == {"seed": 7}
    assert clips(tmp_path, "train_env0") == [episode(0, 0, [0, 2])]
    assert (
        {episode.global_step for episode in episodes}
        == {*logged.scalars("train/return")[0]}
        == {1234}
    )
    assert logged.clips("train_env0")[0][0] == 1234
    assert list(logged.scalars("train/last/bonus")[1]) == [3, 4.5, 6, 3]


def test_the_options_on_torchrl(tmp_path):
    options = {
        "episode_envs": [1],
        "episode_keys": ["observation"],
        "names": {"observation": ["env", "episode", "step"]},
    }
    env = record(
        wrap(Painted([2, 3]), StepCounter()),
        tmp_path,
        global_step=lambda: 9,
        info_keys=["step_count"],
        **options,
    )
    run(env, 4)
    env.close()
    first = recording(tmp_path)[0]
    assert (first.env, first.global_step, set(first.keys())) == (
        1,
        9,
        {"observation", ("next", "observation"), "step_count", ("next", "step_count")},
    )
    assert first.provenance["names"] == options["names"]
    assert list(open_run(tmp_path).scalars("train/last/step_count")[1]) == [2, 3, 2]


@pytest.mark.parametrize("make", [lambda: GymPainted(3), lambda: Painted(3)])
@pytest.mark.parametrize("part", ["video", "episodes", "stats"])
def test_any_part_can_be_left_out(tmp_path, part, make):
    env = record(make(), tmp_path, **{part: False})
    if isinstance(env, gymnasium.Env):
        play(env)
    else:
        run(env, 6)
        env.close()
    kinds = {"video": "clips", "episodes": "recordings", "stats": "scalars"}
    assert {name for name, kind in kinds.items() if not open_run(tmp_path).names(kind)} == {part}


def pole():
    return gymnasium.make("CartPole-v1")


def lake():
    """It has no pose, so it is drawn by replaying its actions."""
    return gymnasium.make("FrozenLake-v1")


@pytest.mark.parametrize(
    ("make", "options", "warns"),
    [
        (pole, {}, False),
        (pole, {"episode_keys": ["reward"]}, False),
        (lake, {}, False),
        (lambda: GymEnv("CartPole-v1"), {}, False),
        (lambda: DummyVecEnv([pole] * 2), {}, False),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), {}, False),
        (lambda: gymnasium.make_vec("CartPole-v1", 2, "sync"), {}, False),
        (pole, {"video": True}, True),
        (pole, {"size": 64}, True),
        (pole, {"replay": False}, True),
        (pole, {"episodes": False}, True),
        (lake, {"episode_keys": ["reward"]}, True),
        (lambda: GymEnv("CartPole-v1"), {"replay": False}, True),
        (lambda: DummyVecEnv([pole] * 2), {"replay": False}, True),
        (lambda: gymnasium.make_vec("CartPole-v1", 2, "async"), {}, False),
        (lambda: Giving(gymnasium.spaces.Discrete(2), [0, 1]), {}, True),
    ],
)
def test_no_pictures_are_no_warning_if_they_can_be_drawn_later(tmp_path, make, options, warns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        record(make(), tmp_path, **options).close()
    assert sum("no pictures" in str(warning.message) for warning in caught) == warns


def test_one_camera_may_be_named_without_a_list(tmp_path):
    play(record(GymPainted(has_pixels=True), tmp_path, in_keys="pixels", overlay=False), 3)
    assert clips(tmp_path, "train") == [episode(0, 0, 3)]


def test_max_bytes(tmp_path):
    with pytest.warns(RecordkitWarning, match="max_bytes"):
        play(record(GymPainted(50), tmp_path, video=False, max_bytes=20_000), 600)
    assert 0 < recording(tmp_path).summary()["length"].sum() < 600
    assert len(open_run(tmp_path).scalars("train/return")[0]) == 12


def test_an_info_key_that_never_appears_is_named_once(tmp_path):
    with pytest.warns(RecordkitWarning, match="'succes'") as caught:
        play(record(GymPainted(), tmp_path, info_keys=["succes", "bonus"]))
    assert our_count(caught) == 1


def test_an_env_that_is_dropped_is_freed_at_once(tmp_path):
    """Not by the garbage collector, under which dm_control's renderer would hang."""
    env = record(GymPainted(), tmp_path)
    base = weakref.ref(env.unwrapped)
    env.reset()
    env.step(0)
    del env
    assert base() is None


def test_a_choice_by_outcome_sees_every_episode(tmp_path):
    env = record(Painted(3), tmp_path, keep=lambda outcome: outcome.number == 2)
    env.rollout(12, break_when_any_done=False)
    env.close()
    assert [clip.info["number"] for _, clip in open_run(tmp_path).clips("train")] == [2]
