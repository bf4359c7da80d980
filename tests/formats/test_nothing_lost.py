"""What a format cannot hold is kept another way or named, and a failure destroys nothing."""

import json
from functools import partial

import h5py
import minari
import numpy as np
import pyarrow
import pyarrow.parquet as parquet
import pytest
import torch
from dm_control import suite
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ListStorage, ReplayBuffer, TensorDictReplayBuffer
from torchrl.envs import GymEnv, SerialEnv

import recordkit
from recordkit import InputError, LoopRecorder, RecordkitWarning, export, import_dataset
from tests.support.playing import episodes_of

pytestmark = pytest.mark.filterwarnings("ignore:In the lerobot export")


def three_steps(folder, reward=1.0):
    steps = {"observations": np.arange(8.0).reshape(4, 2), "actions": np.arange(3)}
    steps |= {"rewards": np.array([reward] * 3), "terminals": np.arange(3) == 2}
    return import_dataset([steps], folder, fps=10)


@pytest.mark.parametrize("format", ["hdf5", "minari"])
def test_the_entries_of_a_vector_reward_are_kept(tmp_path, format):
    path = export(three_steps(tmp_path / "r", [1.0, 2.0]), tmp_path / f"out.{format}", format)
    [back] = import_dataset(path, tmp_path / "back")
    assert back.total_reward == 9 and back["next", "reward"].tolist() == [[1, 2]] * 3


def test_keys_that_only_some_transitions_have(tmp_path):
    steps = [{"obs": np.zeros(2), "action": 1, "reward": 1.0} for _ in range(5)]
    steps[1] |= {"truncated": True, "success": True}
    steps[4] |= {"terminated": True}
    episodes = import_dataset(steps, tmp_path / "r")
    assert [(each.length, each.end) for each in episodes] == [(2, "truncated"), (3, "terminated")]
    assert episodes[0]["next", "success"].tolist() == [None, True]


def test_text_in_a_tensordict_is_named_as_left_out(tmp_path):
    data = TensorDict({"observation": torch.zeros(3, 2), "action": torch.zeros(3)}, [3])
    data["about", "mission"] = "go left"
    with pytest.warns(RecordkitWarning, match="Left out.*about/mission"):
        import_dataset(data, tmp_path / "r")


@pytest.mark.parametrize(
    ("written", "expected"),
    [(6, [[0, 1, 2, 3], [4, 5]]), (11, [[3], [4, 5, 6, 7], [8, 9, 10]])],
    ids=["not full", "wrapped"],
)
@pytest.mark.parametrize("kind", ["tensordict", "two envs", "dict", "list"])
def test_a_replay_buffer_is_read_from_its_oldest_step(tmp_path, kind, written, expected):
    envs = 2 if kind == "two envs" else 1
    storage = ListStorage(8) if kind == "list" else LazyTensorStorage(8 * envs, ndim=envs)
    buffer = ReplayBuffer(storage=storage)
    for step in torch.arange(written):
        data = {"observation": step.float(), "action": step, "terminated": step % 4 == 3}
        if kind in ("dict", "list"):
            buffer.add(data)
        else:
            buffer.extend(TensorDict(data).expand(*[2] * (envs - 1), 1))
    episodes = import_dataset(buffer, tmp_path / "r")
    assert [each["action"].tolist() for each in episodes] == expected * envs


@pytest.mark.parametrize("layout", ["steps", "rollouts"])
def test_a_replay_buffer_of_a_real_batched_env(tmp_path, layout):
    rollout = SerialEnv(2, partial(GymEnv, "Pendulum-v1")).rollout(5)
    storage = LazyTensorStorage(20, ndim=2) if layout == "steps" else LazyTensorStorage(3)
    buffer = TensorDictReplayBuffer(storage=storage)
    buffer.extend(rollout)
    episodes = import_dataset(buffer, tmp_path / "r")
    assert [each["action"].tolist() for each in episodes] == rollout["action"].tolist()


def test_a_replay_buffer_of_bare_tensors_is_refused(tmp_path):
    buffer = ReplayBuffer(storage=LazyTensorStorage(8))
    buffer.extend(torch.zeros(3, 2))
    with pytest.raises(InputError, match="have no names"):
        import_dataset(buffer, tmp_path / "r")


def test_a_tensordict_without_actions_is_not_called_damaged(tmp_path):
    TensorDict({"observation": torch.zeros(3, 2)}, [3]).memmap(tmp_path / "td")
    with pytest.raises(InputError, match=r"^The dataset has no actions"):
        import_dataset(tmp_path / "td", tmp_path / "r")


def test_lerobots_flags_before_the_end_are_kept(tmp_path):
    root = export(three_steps(tmp_path / "r"), tmp_path / "out", "lerobot")
    [file] = root.glob("data/*/*.parquet")
    table, done = parquet.read_table(file), pyarrow.array([False, True, True])
    at = table.column_names.index("next.done")
    parquet.write_table(table.set_column(at, "next.done", done), file)
    [back] = import_dataset(root, tmp_path / "back")
    assert back["next", "source_done"].tolist() == [False, True, True]


def test_each_episode_is_named_after_its_own_env(tmp_path):
    for domain, task in (("cartpole", "balance"), ("pendulum", "swingup")):
        env = suite.load(domain, task, {"random": 0}, {"control_timestep": 0.02})
        env = recordkit.record(env, tmp_path / domain, video=False)
        env.reset()
        env.step(np.zeros(1))
        env.close()
    both = [episodes_of(tmp_path / domain) for domain in ("cartpole", "pendulum")]
    root = export(both, tmp_path / "out", "lerobot", keys=["action"])
    tasks = parquet.read_table(root / "meta/tasks.parquet")["task"].to_pylist()
    assert tasks == ["dm_control/cartpole", "dm_control/pendulum"]
    with h5py.File(export(both[0], tmp_path / "out.h5")) as file:
        assert json.loads(file["data"].attrs["env_args"])["env_name"] == tasks[0]


@pytest.mark.filterwarnings("ignore:.*(terminal obs|missing value)", "ignore:The env resets")
def test_a_success_that_no_step_gives(tmp_path):
    with LoopRecorder(tmp_path, autoreset="same_step", video=False) as recorder:
        recorder.reset({"x": np.zeros(2), "success": False})
        for is_done in (False, True, True):
            recorder.step(0, {"x": np.zeros(2), "success": False}, 1.0, is_done)
    with h5py.File(export(episodes_of(tmp_path), tmp_path / "out.h5")) as file:
        assert "success" not in file["data/demo_1"].attrs


def test_one_key_by_itself_and_a_mistyped_one(tmp_path):
    episodes = three_steps(tmp_path / "r")
    with np.load(export(episodes, tmp_path / "out.npz", keys="action")) as arrays:
        assert sorted(arrays) == ["action", "episode", "recordkit", "step"]
    with pytest.warns(RecordkitWarning, match="compress names 'obs'"):
        export(episodes, tmp_path / "copy", "recording", compress=["obs"])


def test_a_folder_replaces_a_dangling_link(tmp_path):
    (tmp_path / "out").symlink_to(tmp_path / "nowhere")
    export(three_steps(tmp_path / "r"), tmp_path / "out", "recording", force=True)
    assert len(recordkit.open_recording(tmp_path / "out")) == 1


def test_an_open_minari_dataset_is_not_replaced_by_its_import(tmp_path):
    path = export(three_steps(tmp_path / "r"), tmp_path / "out", "minari")
    with pytest.raises(InputError, match="overlaps the source"):
        import_dataset(minari.MinariDataset(path / "data"), path, force=True)


def test_labels_that_no_longer_fit_an_npz_are_named_as_left_out(tmp_path):
    episodes = three_steps(tmp_path / "r")
    episodes.label(good=True)
    with np.load(export(episodes, tmp_path / "a.npz")) as arrays:
        np.savez(tmp_path / "b.npz", **dict(arrays) | {"labels": np.array(b"[{}, {}]")})
    with pytest.warns(RecordkitWarning, match="'labels' .* has 2 episodes, not 1"):
        [back] = import_dataset(tmp_path / "b.npz", tmp_path / "back")
    assert not back.labels
