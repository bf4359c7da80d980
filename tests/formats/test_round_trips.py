"""Random recordings go out to every format that can be imported, and come back."""

import warnings

import gymnasium
import h5py
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

import recordkit
from recordkit import RecordkitWarning, export, import_dataset
from tests.support.playing import episodes_of
from tests.support.warned import our_messages

FORMATS = ["recording", "npz", "tensordict", "hdf5", "minari", "lerobot"]
# Most are names that some other layout gives a meaning.
NAMES = ["arm", "obs", "states", "actions", "rewards", "terminals", "next_obs", "a.b"]
FLAGS = [("next", name) for name in ("done", "terminated", "truncated")]


def random_space(random, depth):
    kind = random.integers(4 if depth else 3)
    if kind == 3:
        names = random.choice(NAMES, random.integers(1, 4), replace=False).tolist()
        return spaces.Dict({name: random_space(random, depth - 1) for name in names})
    shape = tuple(random.integers(1, 4, random.integers(1, 3)).tolist())
    return (
        spaces.Box(-9, 9, shape, (np.float32, np.float64)[kind]) if kind < 2 else spaces.Discrete(5)
    )


class Dice(gymnasium.Env):
    """It ends in any way, also with both flags, and only some steps have a cost."""

    def __init__(self, observation_space, action_space, fps):
        self.observation_space, self.action_space = observation_space, action_space
        self.metadata = {"render_fps": fps}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        terminated, truncated = (self.np_random.random(2) < 0.3).tolist()
        info = {"cost": self.np_random.random()} if self.np_random.random() < 0.7 else {}
        reward = float(self.np_random.integers(9)) / 4
        return self.observation_space.sample(), reward, terminated, truncated, info


class OtherDice(Dice):
    pass


def random_recording(folder, random, has_one_rate):
    observations = spaces.Dict(hand=spaces.Box(-1, 1, (2,)), more=random_space(random, 2))
    actions = random_space(random, 0)
    observations.seed(0), actions.seed(0)
    for tag, kind in enumerate((Dice, OtherDice)):
        env = kind(observations, actions, 10 if has_one_rate else 10 + tag)
        names = {"hand": ["left", "right"]}
        env = recordkit.record(env, folder / str(tag), video=False, info_keys=["cost"], names=names)
        for number in range(5):
            seed = [int(random.integers(99)), None, 2**63 + 7, 2**70][number and random.integers(4)]
            options = [
                None,
                {"level": 2, "goal": {"at": [0.5, 1.0], "name": "b"}},
                {"pair": (1, None)},
            ]
            env.reset(seed=seed, options=options[random.integers(3)])
            for _ in range(random.integers(1, 5)):
                if any(env.step(actions.sample())[2:4]):
                    break
        env.close()
    episodes = recordkit.Recording.join([episodes_of(folder / str(tag)) for tag in range(2)])
    episodes[int(random.integers(10))].label(good=True, note="naïve; 1")
    return episodes


def outline(episode):
    start = episode.seed, episode.reset_options, episode.from_reset, episode.provenance["env"]
    return episode.length, episode.end, episode.total_reward, episode.fps, *start


def there_and_back(episodes, folder, format):
    """Returns what came back, and what the export said that it could not hold."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RecordkitWarning)
        path = export(episodes, folder / f"out.{format}", format)
    said = our_messages(caught)
    assert len(said) <= 1
    back = (
        recordkit.open_recording(path)
        if format == "recording"
        else import_dataset(path, folder / "back")
    )
    return back, "".join(said)


def assert_same_values(back, episode, keys):
    for key in keys:
        present = episode.present(key)
        assert np.array_equal(back.present(key), present), key
        theirs, ours = (np.ma.getdata(it[key])[present] for it in (back, episode))
        assert theirs.shape == ours.shape and np.array_equal(theirs, ours), key
        assert theirs.dtype == ours.dtype or key[-1] == "reward", key


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("seed", range(4))
def test_what_goes_out_comes_back(tmp_path, seed, format):
    episodes = random_recording(tmp_path, np.random.default_rng(seed), format == "lerobot")
    if format == "lerobot":  # It cannot mark a missing value.
        keys = [key for key in episodes.schema if key[-1] != "cost"]
        episodes = recordkit.open_recording(
            export(episodes, tmp_path / "less", "recording", keys=keys)
        )
    back, said = there_and_back(episodes, tmp_path, format)
    assert list(map(outline, back)) == list(map(outline, episodes))
    for theirs, ours in zip(back, episodes, strict=True):
        assert ours.labels.items() <= theirs.labels.items()
        if format == "lerobot":  # It joins the observations, as float32.
            assert "terminal observation" in said
            assert theirs.names("observation")[:2] == ["left", "right"]
            assert np.array_equal(theirs["observation"][:, :2], ours["hand"])
            assert np.allclose(theirs["action"].reshape(ours["action"].shape), ours["action"])
            assert_same_values(theirs, ours, FLAGS)
            continue
        assert theirs.labels == ours.labels and theirs.names("hand") == ["left", "right"]
        assert theirs.action_keys == ours.action_keys and theirs.reward_keys == ours.reward_keys
        assert_same_values(theirs, ours, ours.schema)
        assert set(theirs.schema) == set(ours.schema)


class Pair(ParallelEnv):
    """On the last step, one agent terminates and the other is truncated."""

    metadata, possible_agents, render_mode = {"render_fps": 10}, ["red", "blue"], None

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return self.seen(), {agent: {} for agent in self.agents}

    def seen(self):
        return {it: np.float32([self.steps, len(it)]) for it in self.possible_agents}

    def step(self, actions):
        self.steps += 1
        is_last = self.steps == 3
        self.agents = [] if is_last else self.agents
        flags = {"red": is_last, "blue": False}, {"red": False, "blue": is_last}
        return self.seen(), {"red": 1.0, "blue": 0.5}, *flags, {"red": {}, "blue": {}}


@pytest.mark.parametrize("format", FORMATS)
def test_each_agent_keeps_its_flags_actions_and_rewards(tmp_path, format):
    env = recordkit.record(Pair(), tmp_path / "run", video=False)
    env.reset()
    for step in range(3):
        env.step({"red": step, "blue": 2 - step})
    env.close()
    [episode] = episodes_of(tmp_path / "run")
    [back], _ = there_and_back([episode], tmp_path, format)
    assert (back.end, back.total_reward) == (episode.end, 4.5)
    for agent, flag in (("red", "terminated"), ("blue", "truncated")):
        key = ("next", f"{agent}.{flag}") if format == "lerobot" else ("next", agent, flag)
        assert back[key].reshape(-1).tolist() == [False, False, True]
    if format != "lerobot":
        assert_same_values(back, episode, episode.schema)
        assert back.returns.keys() == episode.returns.keys()


def test_a_file_that_was_changed_after_its_export_is_read_as_it_is_now(tmp_path):
    episodes = random_recording(tmp_path, np.random.default_rng(0), True)[:2]
    with warnings.catch_warnings(action="ignore"):
        path = export(episodes, tmp_path / "a.hdf5", keys=["hand", "action"])
    with h5py.File(path, "a") as file:
        del file["data/demo_0"]
        file["data/demo_1/obs/added"] = np.arange(episodes[1].length)
    [back] = import_dataset(path, tmp_path / "a")
    assert outline(back) == outline(episodes[1]) and back["added"][0] == 0
    with np.load(export(episodes, tmp_path / "a.npz", keys=["hand", "action", "done"])) as arrays:
        rows = arrays["episode"] == 1
        np.savez(tmp_path / "b.npz", **{k: it[rows] if it.ndim else it for k, it in arrays.items()})
    [back] = import_dataset(tmp_path / "b.npz", tmp_path / "b")
    assert back.seed is None and np.array_equal(back["hand"], episodes[1]["hand"])


def test_what_is_changed_in_a_file_wins_over_its_notes(tmp_path):
    steps = {"obs": np.arange(7.0), "actions": np.arange(7), "terminals": np.zeros(7)}
    episodes = import_dataset(
        steps | {"timeouts": np.isin(range(7), [1, 6])}, tmp_path / "r", fps=5
    )
    episodes[0].label(is_short=True)
    with np.load(export(episodes, tmp_path / "a.npz")) as file:
        arrays = dict(file)
    np.savez(
        tmp_path / "b.npz", **{k: np.roll(it, -2, 0) if it.ndim else it for k, it in arrays.items()}
    )
    reordered = import_dataset(tmp_path / "b.npz", tmp_path / "b")
    assert [(it.length, it.labels) for it in reordered] == [(5, {}), (2, {"is_short": True})]
    np.savez(tmp_path / "c.npz", **arrays, weight=np.arange(7))
    added = import_dataset(tmp_path / "c.npz", tmp_path / "c")[1]
    assert (added.fps, added["weight"][0]) == (5, 2) and "step" not in added
    with pytest.warns(RecordkitWarning, match="missing value"):
        path = export(episodes, tmp_path / "a.hdf5")
    with h5py.File(path, "a") as file:
        file["data/demo_1/terminated"][-1] = True
        file["data/demo_1"].attrs.update(seed=77, success=True)
    edited = import_dataset(path, tmp_path / "d")[1]
    assert (edited.end, edited.seed, edited.labels) == ("terminated", 77, {"success": True})


def test_hdf5_holds_one_agents_episodes_beside_those_of_several(tmp_path):
    env = recordkit.record(Pair(), tmp_path / "pair", video=False)
    env.reset()
    env.step({"red": 0, "blue": 0})
    env.close()
    steps = {"obs": np.arange(5.0), "actions": np.arange(4), "rewards": np.ones(4)}
    single = import_dataset([steps | {"initial_state_id": np.arange(4)}], tmp_path / "single")
    back, said = there_and_back([single, episodes_of(tmp_path / "pair")], tmp_path, "hdf5")
    assert back.values("return").tolist() == [4, 1.5] and "several envs" in said
    assert back[0]["initial_state_id"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("format", ["npz", "tensordict"])
def test_one_hot_actions_are_still_known_as_such(tmp_path, format):
    from torchrl.envs import GymEnv

    env = recordkit.record(GymEnv("CartPole-v1"), tmp_path / "run", video=False)
    rollout = env.rollout(5)
    env.close()
    back, _ = there_and_back(episodes_of(tmp_path / "run"), tmp_path, format)
    with h5py.File(export(back, tmp_path / "a.hdf5")) as file:
        assert file["data/demo_0/actions"][:, 0].tolist() == rollout["action"].argmax(-1).tolist()
