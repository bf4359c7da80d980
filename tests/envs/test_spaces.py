"""Values that don't fit their space, and what the header says of the env."""

import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from torchrl.envs import GymWrapper

from recordkit import open_run, record
from tests.support.gym_painted import Giving, GymPainted, play
from tests.support.truth import recording


@pytest.mark.parametrize(
    ("space", "fitting", "misfit"),
    [
        (spaces.Box(0, 255, (2,), np.uint8), np.array([1.0, 2.0]), np.array([1, 300])),
        (spaces.Box(0, 9, (2,), np.int32), np.array([1, 2], np.int32), np.array([1, 0.5])),
        (spaces.Box(-np.inf, np.inf, (2,)), np.array([0.1, np.inf]), np.array([1, 1e300])),
        (spaces.Box(0, 255, (600,), np.uint8), np.zeros(600, np.uint8), np.full(600, -1)),
        (spaces.Discrete(5), 1, 2.5),
        (spaces.Box(0, 9, (), np.int8), np.int8(1), np.int64(200)),
    ],
)
def test_a_value_that_its_space_cannot_hold_is_kept(tmp_path, space, fitting, misfit):
    values = [fitting, fitting, misfit, misfit]
    play(record(Giving(space, values), tmp_path, video=False), 3)
    stored = recording(tmp_path)[0]["next", "observation"]
    assert [np.asarray(value).tolist() for value in stored] == [
        np.asarray(value).tolist() for value in values[1:]
    ]


def test_large_whole_numbers_stay_exact(tmp_path):
    play(record(Giving(spaces.Discrete(2**62), [0, 1, 2**60 + 1]), tmp_path, video=False), 2)
    assert recording(tmp_path)[0]["next", "observation"].tolist() == [1, 2**60 + 1]


@pytest.mark.parametrize("count", [None, 2])
def test_a_sequence_that_grows(tmp_path, count):
    def make():
        return Giving(spaces.Sequence(spaces.Discrete(9)), [(), (1,), (1, 2), (1, 2, 3)])

    play(
        record(
            gymnasium.vector.SyncVectorEnv([make] * count) if count else make(),
            tmp_path,
            video=False,
        ),
        3,
    )
    first = recording(tmp_path)[0]
    assert list(first["observation"]) == [[], [1], [1, 2]] and first["next", "observation"][2] == [
        1,
        2,
        3,
    ]


def test_a_reward_with_several_objectives(tmp_path):
    env = Giving(spaces.Discrete(2), [0] * 3, rewards=[[1, -0.5], np.array([2, -0.5])])
    play(record(env, tmp_path, video=False), 2)
    first = recording(tmp_path)[0]
    assert first["next", "reward"].tolist() == [[1, -0.5], [2, -0.5]] and first.total_reward == 2
    assert list(open_run(tmp_path).scalars("train/return/reward/1")[1]) == [-1]


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_an_env_made_from_the_spec_is_not_recorded(tmp_path):
    env = record(gymnasium.make("CartPole-v1", render_mode="rgb_array"), tmp_path)
    play(gymnasium.make(env.spec))
    assert not (tmp_path / "episodes").exists()
    check_env(env)
    env.close()
    assert len({episode.provenance["env_id"] for episode in recording(tmp_path)}) == 1


@pytest.mark.parametrize("stack", ["single", "sync", "async", "torchrl"])
def test_the_header_says_what_the_data_means(tmp_path, stack):
    names = {"observation": [f"q{index}" for index in range(11)]}
    options = {"max_episode_steps": 7, "ctrl_cost_weight": 0.5}
    if stack == "torchrl":
        env = record(
            GymWrapper(gymnasium.make("Hopper-v5", **options)), tmp_path, video=False, names=names
        )
        env.rollout(2)
        env.close()
    elif stack == "single":
        play(record(gymnasium.make("Hopper-v5", **options), tmp_path, video=False, names=names), 2)
    else:
        context = {"context": "fork"} if stack == "async" else {}
        env = gymnasium.make_vec("Hopper-v5", 2, stack, context, **options)
        play(record(env, tmp_path, video=False, names=names), 2)
    text = next(tmp_path.glob("episodes/train/*/header.json")).read_text()
    header = json.loads(text, parse_constant=pytest.fail)
    assert header["names"] == names | {"action": ["thigh_joint", "leg_joint", "foot_joint"]}
    meanings = [header["keys"][name] for name in ("rewards", "actions", "pictures")]
    assert meanings == [[["next", "reward"]], [["action"]], []]
    action = header["spaces"]["action"]["action"]
    assert (action["shape"], action["dtype"], action["low"], action["high"]) == (
        [3],
        "float32",
        -1,
        1,
    )
    assert header["env_spec"]["kwargs"]["ctrl_cost_weight"] == 0.5 and header["fps"] == 125
    if stack == "single":
        assert header["spaces"]["observation"]["observation"]["low"] == "-inf"
        spec = gymnasium.envs.registration.EnvSpec.from_json(json.dumps(header["env_spec"]))
        assert gymnasium.make(spec).spec.max_episode_steps == 7


def test_bounds_that_differ_are_kept_whole(tmp_path):
    env = gymnasium.make("CartPole-v1")
    play(record(env, tmp_path, video=False, names={"action": ["left", "right"]}))
    header = recording(tmp_path)[0].provenance
    assert (
        list(map(float, header["spaces"]["observation"]["observation"]["high"]))
        == env.observation_space.high.tolist()
    )
    assert header["names"] == {
        "observation": ["position", "velocity", "angle", "angular_velocity"],
        "action": ["left", "right"],
    }


@pytest.mark.parametrize(
    "names", [{"observation": ["x"]}, {"obs": ["x", "y", "z"]}, {"action": ["a", "b"]}]
)
def test_names_that_fit_nothing_are_warned_of(tmp_path, names):
    with pytest.warns(match="names has"):
        play(record(GymPainted(), tmp_path, video=False, names=names))
