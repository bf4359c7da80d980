"""HDF5, npz and Minari, in and out. Minari's fixtures are its own; the others are imitations."""

import json
import shlex

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces

import recordkit
from recordkit import (
    FormatError,
    InputError,
    LoopRecorder,
    RecordkitWarning,
    export,
    import_dataset,
    plot_dataset,
)
from recordkit.analysis.dataset_map import sample
from recordkit.formats import importing
from tests.support.painted import read
from tests.support.playing import episodes_of, play, recorded
from tests.support.processes import cli, python
from tests.support.robot import robot_episodes


def assert_same_steps(back, episodes, keys):
    assert [(it.length, it.end, it.total_reward) for it in back] == [
        (it.length, it.end, it.total_reward) for it in episodes
    ]
    for theirs, ours in zip(back, episodes, strict=True):
        assert theirs.labels == ours.labels
        for key in keys:
            assert np.array_equal(theirs.present(key), ours.present(key)), key
            assert np.ma.allequal(theirs[key].reshape(ours[key].shape), ours[key]), key


@pytest.mark.parametrize("format", ["hdf5", "npz", "minari", "tensordict"])
def test_a_round_trip(tmp_path, monkeypatch, format):
    monkeypatch.setattr(importing, "_PIECE_BYTES", 40_000)  # Three steps.
    episodes = robot_episodes(tmp_path / "run")
    path = export(episodes, tmp_path / f"out.{format}", format)
    calls = []
    back = import_dataset(path, tmp_path / "back", progress=lambda *it: calls.append(it))
    keys = ["action", "joints", "front", "depth", "next/front", "next/success", "next/reward"]
    assert_same_steps(back, episodes, [*keys, "next/done", "next/terminated", "next/truncated"])
    assert [read(each)[1:] for each in back[1].frames()] == [(1, step) for step in range(26)]
    assert calls == [(done, 3) for done in range(4)]
    assert ("steps", ("front",)) not in back._places.shards[0].columns  # It is stored once.
    assert back.schema["front",].encoding == "zstd" and cli("verify", back.path).returncode == 0


@pytest.mark.filterwarnings("ignore:The env resets within its step")
@pytest.mark.filterwarnings("ignore:.*terminal observation", "ignore:In the hdf5 export")
@pytest.mark.parametrize("format", ["hdf5", "npz", "minari"])
def test_a_missing_terminal_observation_stays_missing(tmp_path, format):
    with LoopRecorder(tmp_path, autoreset="same_step", video=False) as recorder:
        recorder.reset(np.zeros(2))
        for step in range(1, 7):
            recorder.step(step, np.full(2, float(step)), 1.0, step % 3 == 0)
    episodes = episodes_of(tmp_path)
    back = import_dataset(export(episodes, tmp_path / f"a.{format}", format), tmp_path / "back")
    assert_same_steps(back, episodes, ["observation", "next/observation"])
    assert back[1].lacks_terminal("next/observation")
    assert len(back.storage()) == 6


def test_robomimics_layout(tmp_path):
    episodes = robot_episodes(tmp_path / "run")
    episodes[2].label(good=True, speed=0.5)
    with h5py.File(export(episodes, tmp_path / "demos.h5")) as file:
        data, demo = file["data"], file["data/demo_1"]
        assert data.attrs["total"] == 36 and json.loads(data.attrs["env_args"])["type"] == 2
        assert demo.attrs["num_samples"] == 25 and demo.attrs["success"]
        assert set(demo["obs"]) == set(demo["next_obs"]) == {"joints", "gripper", "front", "depth"}
        assert [read(each)[2] for each in demo["next_obs/front"]] == list(range(1, 26))
        assert demo["rewards"][:].tolist() == demo["actions"][:, 0].tolist() == list(range(25))
        assert demo["dones"][:].tolist() == [0] * 24 + [1]
        masks = {name: each[:].tolist() for name, each in file["mask"].items()}
    assert masks == {"good": [b"demo_1", b"demo_2"], "task_open the drawer": [b"demo_1"]}


def write(path, arrays, attributes=()):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values
        for name, values in dict(attributes).items():
            file[name].attrs.update(values)
    return path


def counting(count, start=0):
    return np.arange(start, start + count, dtype=np.float32)[:, None]


def test_robomimic_with_masks_and_dones_that_come_early(tmp_path):
    arrays = {"mask/train": np.array(["demo_10"], "S")}
    for number in (10, 2):
        demo = {"actions": counting(5), "rewards": np.full(5, number), "dones": [0, 0, 0, 1, 1]}
        demo |= {"obs/arm": counting(5), "next_obs/arm": counting(5, 1), "states": counting(5, 9)}
        demo["obs/arm"][3] = -1  # Not what the step before gave, and kept as it is.
        arrays |= {f"data/demo_{number}/{name}": values for name, values in demo.items()}
    about = {"data": {"env_args": json.dumps({"env_name": "Lift"})}}
    first, second = import_dataset(write(tmp_path / "a.hdf5", arrays, about), tmp_path / "r")
    assert (first.total_reward, first.labels, second.labels) == (10, {}, {"train": True})
    assert first["arm"][:, 0].tolist() == [0, 1, 2, -1, 4]
    assert first["next/arm"][:, 0].tolist() == [1, 2, 3, 4, 5]
    assert first["next/source_done"].tolist() == [0, 0, 0, 1, 1]
    assert (first.end, first.provenance["env"], first["states"][0, 0]) == ("terminated", "Lift", 9)
    with pytest.raises(recordkit.ReplayError, match="imported"):
        first.frames()


def test_isaac_lab_and_robosuite_have_no_rewards(tmp_path):
    demo = {"actions": counting(4), "obs/policy/joints": counting(4)}
    demo |= {"states/robot/pose": counting(4, 1), "initial_state/robot/pose": counting(1)}
    arrays = {f"data/demo_0/{name}": values for name, values in demo.items()}
    about = {"data/demo_0": {"seed": 7, "success": True, "num_samples": 4}}
    path = write(tmp_path / "isaac.hdf5", arrays, about)
    episodes = import_dataset(path, tmp_path / "a")
    [episode] = episodes.where("success")
    assert (episode.seed, episode.end, episode.reward_keys) == (7, "terminated", [])
    for key in ("policy/joints", "states/robot/pose"):
        assert np.array_equal(episode[key], episode["action"])
    assert episode["next/states/robot/pose"][-1] == 4 and episode.lacks_terminal(
        "next/policy/joints"
    )
    own = write(
        tmp_path / "b.h5", {"data/demo_1/states": counting(6), "data/demo_1/actions": counting(6)}
    )
    assert np.array_equal(import_dataset(own, tmp_path / "b")[0]["states"], counting(6))
    for source in (path, own, episodes):
        assert plot_dataset(source).axes[0].get_title() == "States by step"


def test_maniskill_has_one_observation_more(tmp_path):
    demo = {"actions": counting(3), "obs/agent/qpos": counting(4), "env_states/cube": counting(4)}
    demo |= {"success": [False, False, True], "terminated": [False] * 3, "truncated": [0, 0, 1]}
    path = write(tmp_path / "m.h5", {f"traj_0/{name}": values for name, values in demo.items()})
    notes = {
        "env_info": {"env_id": "PickCube-v1"},
        "episodes": [{"episode_id": 0, "episode_seed": 4}],
    }
    path.with_suffix(".json").write_text(json.dumps(notes))
    [episode] = import_dataset(path, tmp_path / "r").where("success")
    assert (episode.seed, episode.end, episode.provenance["env"]) == (4, "truncated", "PickCube-v1")
    for key in ("agent/qpos", "env_states/cube"):
        assert np.array_equal(episode[key], episode["action"])
        assert np.array_equal(episode[f"next/{key}"], episode["action"] + 1)


D4RL = {
    "observations": counting(9),
    "actions": counting(9),
    "rewards": np.ones(9),
    "terminals": np.arange(9) == 2,
    "timeouts": np.arange(9) == 6,
    "infos/goal": counting(9, 50),
}


def test_d4rl(tmp_path):
    path = write(tmp_path / "d.hdf5", D4RL | {"metadata/policy/weights": np.ones(4)})
    with pytest.warns(RecordkitWarning, match="Left out.*metadata/policy/weights"):
        episodes = import_dataset(path, tmp_path / "r")
    assert [(it.length, it.end[:2]) for it in episodes] == [(3, "te"), (4, "tr"), (2, "cu")]
    assert episodes[1]["next/observation"][:, 0].tolist() == [4, 5, 6, None]
    assert episodes[1]["next/infos/goal"][0] == 53
    np.savez(tmp_path / "one.npz", obs=counting(10), acts=counting(9))
    assert import_dataset(tmp_path / "one.npz", tmp_path / "b")[0]["next/observation"][-1] == 9


def imitation(path, **changes):
    lengths = (3, 50, 2)
    acts = np.concatenate([counting(n, 100 * at) for at, n in enumerate(lengths)])
    obs = np.concatenate([counting(n + 1, 100 * at) for at, n in enumerate(lengths)])
    arrays = {"obs": obs, "acts": acts, "rews": acts[:, 0], "terminal": [True, False, True]}
    np.savez_compressed(path, **arrays | {"indices": np.array([3, 53])} | changes)
    return path


def test_imitations_npz_is_lined_up(tmp_path):
    path = imitation(tmp_path / "i.npz")
    episodes = import_dataset(path, tmp_path / "r", episodes=[2, 1])
    assert [(it.number, it.length, it.end) for it in episodes] == [
        *((2, 2, "truncated"), (1, 50, "cut"))
    ]
    for each in episodes:
        assert np.array_equal(each["observation"], each["action"])
        assert np.array_equal(each["next/observation"], each["action"] + 1)
    drawn = sample(path, 40, 0, allow_pickle=False)
    assert drawn.total == 55 and np.array_equal(drawn.states, drawn.actions)


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])
    return path


def without(path, signature):
    before, _, after = path.read_bytes().rpartition(signature)
    path.write_bytes(before + bytes(len(signature)) + after)
    return path


def text(path):
    path.write_text("hello")
    return path


def demos(path, **second):
    arrays = {"actions": counting(3), "obs": counting(3)}
    both = {f"data/demo_0/{k}": v for k, v in arrays.items()}
    return write(path, both | {f"data/demo_1/{k}": v for k, v in (arrays | second).items()})


def external(path):
    with h5py.File(demos(path), "a") as file:
        file.create_dataset("data/demo_1/more", (3,), "u1", external=[(str(path), 0, 3)])
    return path


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda at: imitation(at / "a.npz", obs=counting(57)), r"need 58 obs.*obs \(57"),
        (lambda at: imitation(at / "a.npz", indices=[53, 3]), "indices must rise"),
        (lambda at: write(at / "a.h5", D4RL | {"observations": counting(10)}), "10 rows for 9"),
        (lambda at: write(at / "a.h5", D4RL | {"timeouts": np.ones(4)}), "timeouts 4"),
        (lambda at: demos(at / "a.h5", obs=counting(5)), "demo_1.*5 rows for 3 actions"),
        (lambda at: demos(at / "a.h5", rewards=np.ones(4)), "4 rows for 3 actions"),
        (lambda at: write(at / "a.h5", {"temperature": np.ones(3)}), "no actions"),
        (lambda at: write(at / "a.h5", D4RL | {"timeouts": np.ones((9, 2))}), "which axis is time"),
        (lambda at: demos(at / "a.h5", rewards=np.array(list("abc"), "S")), "must be numbers"),
        (lambda at: demos(at / "a.h5", more=h5py.ExternalLink("b.h5", "/")), "to another file"),
        (lambda at: without(demos(at / "a.h5"), b"SNOD"), "damaged"),
        (lambda at: external(at / "a.h5"), "from another file"),
        (lambda at: cut(demos(at / "a.h5")), "cut short"),
        (lambda at: cut(imitation(at / "a.npz")), "cut short"),
        (lambda at: text(at / "a.hdf5"), "no HDF5 file"),
        (lambda at: text(at / "a.txt"), "Cannot read"),
        (lambda at: text(at / "a.pkl"), "allow-pickle"),
    ],
)
def test_what_fits_no_layout_is_refused_and_leaves_no_output(tmp_path, make, words):
    source = make(tmp_path)
    with pytest.raises((InputError, FormatError), match=words):
        import_dataset(source, tmp_path / "new/r")
    assert not list(tmp_path.glob("new/*"))


def test_no_array_takes_anothers_place_or_role(tmp_path):
    given = {"actions": counting(3), "action": counting(3, 7), "rewards": [1, 1, 1]}
    given |= {
        "obs": {"states": counting(4), "hand": {"reward": counting(4)}},
        "states": counting(3, 9),
    }
    given["infos"] = {"reward": np.full(3, 10.0), "action": counting(3), "ragged": [[1], [], [2]]}
    with pytest.warns(RecordkitWarning, match="Left out.*infos/ragged"):
        first, second = import_dataset([given, given | {"rewards": [0, 0, 0.5]}], tmp_path / "r")
    assert (first.rewards.tolist(), second.total_reward) == ([1] * 3, 0.5)
    assert first.action_keys == [("action",)] and first["next/infos/source_reward"][0] == 10
    firsts = [first[key][0, 0] for key in ("action", "source_action", "states", "source_states")]
    assert firsts == [0, 7, 0, 9] and first["next/hand/observation_reward"][-1] == 3


def test_agents_links_and_a_foreign_npz(tmp_path):
    agents = {"obs": counting(4), "actions": counting(4), "rewards": counting(4)}
    linked = write(
        tmp_path / "a.h5", {"x": counting(4), "obs": h5py.SoftLink("/x"), "acts": counting(4)}
    )
    np.savez(tmp_path / "b.npz", **agents, episode=3, step=5, labels=np.arange(4))
    for source in ({"agents": agents}, linked, tmp_path / "b.npz"):
        drawn = sample(source, 4, 0, allow_pickle=False)
        assert drawn.states.tolist() == drawn.actions.tolist() == counting(4).tolist()
    with pytest.raises(InputError, match="compress names 'pixels'"):
        import_dataset(linked, tmp_path / "r", compress={"pixels": "video"})


def test_what_robomimic_says_of_its_env_and_splits_goes_through(tmp_path):
    path = export(robot_episodes(tmp_path / "run"), tmp_path / "a.hdf5")
    env = {"env_name": "Lift", "type": 1, "env_kwargs": {"robots": ["Panda"]}}
    with h5py.File(path, "a") as file:
        file["mask/train"] = np.array(["demo_0", "demo_1"], "S")
        file["data"].attrs["env_args"] = json.dumps(env)
    back = import_dataset(path, tmp_path / "r")
    assert back[1].labels == {"train": True, "good": True, "task": "open the drawer"}
    with h5py.File(export(back, tmp_path / "b.hdf5")) as file:
        assert json.loads(file["data"].attrs["env_args"]) == env


def test_minari_keeps_spaces_both_ways_and_refuses_a_mix(tmp_path):
    from torchrl.envs import GymEnv, StepCounter, TransformedEnv

    cards = recorded(gymnasium.make("Blackjack-v1"), tmp_path / "cards")
    back = import_dataset(export(cards, tmp_path / "a-v0", "minari"), tmp_path / "r")
    again = minari.MinariDataset(export(back, tmp_path / "b-v0", "minari") / "data")
    assert again.observation_space == gymnasium.make("Blackjack-v1").observation_space
    env = recordkit.record(
        TransformedEnv(GymEnv("CartPole-v1"), StepCounter()), tmp_path, video=False
    )
    env.rollout(3), env.close()
    counted = minari.MinariDataset(
        export(episodes_of(tmp_path), tmp_path / "c-v0", "minari") / "data"
    )
    assert counted.observation_space["step_count"].high == np.iinfo("i8").max
    with pytest.raises(InputError, match="differ in their spaces"):
        export([cards[0], episodes_of(tmp_path)[0]], tmp_path / "d-v0", "minari")


def test_the_commands_say_how_to_import(tmp_path):
    path = demos(tmp_path / "my demos; 1.hdf5")
    said = [cli(*words).stderr for words in (("ls", path), ("view", path, "--no-browser"))]
    assert said[0] == said[1]
    words = shlex.split(said[0].partition("run: recordkit ")[2])
    assert "Wrote 2 episode(s)" in cli(*words).stdout
    assert "--force" in cli(*words).stderr and cli(*words, "--force").returncode == 0
    assert "no episode 2" in cli(*words, "--force", "--episodes", "1-99999999999").stderr
    assert "overlaps" in cli("import", path, "-o", tmp_path, "--force").stderr


def test_a_missing_extra_gives_the_install_command(tmp_path):
    script = """
        import sys, recordkit, pytest
        sys.modules.update(h5py=None, pyarrow=None)
        for format in ("hdf5", "lerobot"):
            with pytest.raises(ImportError, match=f'pip install ".\\\\[{format}'):
                recordkit.export(recordkit.open_recording("episodes/train"), "out", format)
    """
    robot_episodes(tmp_path)
    python(script, tmp_path)


class Arm(gymnasium.Env):
    observation_space = spaces.Dict(
        {
            "hand": spaces.Dict({"open": spaces.Discrete(3, start=1)}),
            "at": spaces.Box(np.float32([-1, -np.inf]), np.float32([2, 3])),
        }
    )
    action_space = spaces.Tuple([spaces.MultiDiscrete([2, 5]), spaces.MultiBinary(2)])

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {"level": 1}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {"level": 2, "cost": 0.5}


def test_minari_gets_true_spaces_infos_seeds_and_the_spec(tmp_path):
    episodes = recorded(Arm(), tmp_path / "arm", info_keys=["level", "cost"])
    dataset = minari.MinariDataset(export(episodes, tmp_path / "arm-v0", "minari") / "data")
    assert dataset.observation_space == Arm.observation_space
    assert dataset.action_space == Arm.action_space
    infos = dataset[0].infos
    assert infos["level"].tolist() == [1] + [2] * 6 and infos["cost"][1:].tolist() == [0.5] * 6
    assert np.isnan(infos["cost"][0]) and infos["present"]["cost"].tolist() == [False] + [True] * 6

    def make():
        return gymnasium.wrappers.ClipReward(gymnasium.make("Pendulum-v1", g=3.0), -1.0, 0.0)

    episodes = recorded(make(), tmp_path / "swing")
    dataset = minari.MinariDataset(export(episodes, tmp_path / "swing-v0", "minari") / "data")
    env = dataset.recover_environment()
    assert str(env) == str(make()) and env.unwrapped.g == 3
    assert (dataset.observation_space, dataset.action_space) == (
        env.observation_space,
        env.action_space,
    )
    seeds = [each.get("seed") for each in dataset.storage.get_episode_metadata([0, 1])]
    assert seeds == [3, None] and np.array_equal(env.reset(seed=3)[0], dataset[0].observations[0])
    odd = gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), abs)
    with pytest.warns(RecordkitWarning, match="no env spec"):
        export(recorded(odd, tmp_path / "odd"), tmp_path / "odd-v0", "minari")


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_minaris_own_dataset_is_imported_and_can_be_drawn(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    inner = gymnasium.make("LunarLander-v3", render_mode="rgb_array")
    collector = minari.DataCollector(inner, data_format="hdf5")
    monkeypatch.setattr(collector, "close", lambda: None)
    live = play(collector, (4, 6), inner.render)
    dataset = collector.create_dataset("lander-v0")
    episodes = import_dataset(tmp_path / "lander-v0", tmp_path / "r")
    for ours, theirs in zip(episodes, dataset, strict=True):
        assert np.array_equal(ours["next/observation"], theirs.observations[1:])
        assert np.array_equal(ours["action"], theirs.actions)
        assert ours.total_reward == pytest.approx(theirs.rewards.sum())
    assert episodes[0].seed == 3 and np.array_equal(list(episodes[1].frames()), live[1])
    about = tmp_path / "lander-v0/data/metadata.json"
    about.write_text(json.dumps(json.loads(about.read_text()) | {"action_space": None}))
    with pytest.raises(FormatError, match="doesn't give its spaces"):
        import_dataset(tmp_path / "lander-v0", tmp_path / "s")


def test_episodes_whose_actions_differ_in_shape_are_kept_as_they_are(tmp_path):
    recordkit.import_dataset(demos(tmp_path / "a.h5", actions=np.ones((3, 2))), tmp_path / "b")
    first, second = recordkit.open_recording(tmp_path / "b")
    assert second["action"].tolist() == [[1, 1]] * 3 and first["action"].shape[1:] != (2,)
