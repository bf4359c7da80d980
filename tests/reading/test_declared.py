"""Training gets the dtype that the env declared where that only rounds, and else the stored one."""

import gymnasium
import minari
import numpy as np
import pytest
import torch
from tensordict import TensorDict

import recordkit
from recordkit import InputError, Recording
from tests.support.forms import write


def recorded(folder, values, declared, **header):
    episode = {"observation": list(values[:, None]), "action": list(np.zeros(len(values) - 1, int))}
    return write(folder, [episode], header={"dtypes": {"observation": declared}, **header})


@pytest.mark.parametrize(
    ("values", "declared", "trained_as"),
    [
        (np.float64([1_700_000_001, 0.1, -np.inf]), "float32", "float32"),
        (np.float32([1, 2, 3]), "float64", "float64"),
        (np.float64([1, 2, 70_000]), "float16", "float64"),
        (np.int64([0, 7, 255]), "uint8", "uint8"),
        (np.int64([0, 7, 300]), "uint8", "int64"),
        (np.int64([-1, 7, 3]), "uint64", "int64"),
        (np.float64([0, 1, 2]), "int64", "int64"),
        (np.float64([0, 0.5, 2]), "int64", "float64"),
        (np.float64([0, 1, 2**63]), "int64", "float64"),
        (np.int64([0, 1, 2]), "float32", "float32"),
        (np.int64([0, 1, 100_000_001]), "float32", "int64"),
        (np.int64([0, 1, 2]), "bool", "int64"),
        (np.int64([0, 1, 2]), "no dtype", "int64"),
    ],
)
def test_every_view_for_training(tmp_path, values, declared, trained_as):
    episodes = recorded(tmp_path / "a", values, declared)
    assert episodes[0]["observation"].dtype == values.dtype
    views = [
        episodes[0].tensordict(),
        episodes.storage()[[0, 1]],
        episodes.dataset(2)[0],
        episodes.to_replay_buffer()[:],
        TensorDict.load_memmap(recordkit.export(episodes, tmp_path / "b", "tensordict")),
    ]
    expected = torch.from_numpy(values.astype(trained_as)[:, None])
    for view in views:
        torch.testing.assert_close(view["observation"], expected[:-1], rtol=0, atol=0)
        torch.testing.assert_close(view["next"]["observation"], expected[1:], rtol=0, atol=0)


def test_no_infinity_is_invented(tmp_path):
    episodes = recorded(tmp_path, np.float64([1, 2, 1e300]), "float32")
    for view in (episodes[0].tensordict(), episodes.to_replay_buffer()[:]):
        assert view["next", "observation"].tolist() == [[2], [1e300]]
    storage = episodes.storage()
    assert storage[0]["observation"].dtype == torch.float32
    with pytest.raises(InputError, match=r"'next/observation'.*too large for float32.*keys="):
        storage[1]


def test_shards_that_declare_nothing_or_something_else(tmp_path):
    earlier = recorded(tmp_path / "a", np.float32([1, 2]), None)
    later = recorded(tmp_path / "b", np.float64([3, 4]), "float32")
    precise = recorded(tmp_path / "c", np.float64([5, 6]), "float64")
    assert Recording.join([earlier, later]).storage()[:]["observation"].dtype == torch.float32
    assert Recording.join([later, precise]).storage()[:]["observation"].dtype == torch.float64


@pytest.mark.parametrize(
    ("values", "space"),
    [
        (np.int64([0, 7, 300]), {"type": "Box", "dtype": "uint8", "low": 0, "high": 255}),
        (np.float64([0, 0.7, 0.2]), {"type": "Box", "dtype": "float32", "low": 0, "high": 0.69999}),
        (np.float64([0, 0.5, 1]), {"type": "MultiDiscrete", "dtype": "int64", "nvec": [2]}),
    ],
)
def test_minaris_space_holds_the_stored_values(tmp_path, values, space):
    spaces = {"observation": {"observation": space}}
    episodes = recorded(tmp_path / "a", values, space["dtype"], spaces=spaces)
    dataset = minari.MinariDataset(recordkit.export(episodes, tmp_path / "b", "minari") / "data")
    assert dataset[0].observations.ravel().tolist() == values.tolist()
    assert all(map(dataset.observation_space.contains, dataset[0].observations))
    assert space["type"] != "Box" or dataset.observation_space.low == 0


class Scripted(gymnasium.Env):
    """Observes a tenth of each action, in a dtype of its own."""

    action_space = gymnasium.spaces.Discrete(9)
    observation_space = gymnasium.spaces.Box(0, 1, (1,))

    def __init__(self, dtype, error=0.0):
        self.dtype, self.error, self.actions = dtype, error, []

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, self.dtype), {}

    def step(self, action):
        self.actions.append(action)
        observation = np.array([action / 10 + self.error], self.dtype)
        return observation, 1.0, len(self.actions) == 2, False, {}


def test_a_replay_gets_each_action_as_it_came_and_compares_the_digits_that_both_have(tmp_path):
    arrays = {
        "observation": list(np.float64([[0], [0.1], [0.05]])),
        "action": [np.int64(1), np.float64(0.5)],
    }
    [episode] = write(tmp_path, [arrays], header={"dtypes": {"observation": "float32"}})
    for env in (Scripted(np.float64), Scripted(np.float32)):
        assert recordkit.find_divergence(env, episode, seed=0) is None
        assert list(map(repr, env.actions)) == ["1", "0.5"]
    assert recordkit.find_divergence(Scripted(np.float64, 1e-12), episode, seed=0).step == 0
