"""HDF5 and npz files, written or read by the real ManiSkill, imitation and robomimic."""

import gymnasium
import mani_skill.envs  # noqa: F401 - it registers the envs
import numpy as np
import pytest
from imitation.data import types
from mani_skill.utils.wrappers import RecordEpisode
from robomimic.utils import obs_utils
from robomimic.utils.dataset import SequenceDataset

from recordkit import RecordkitWarning, export, import_dataset
from tests.support.painted import read
from tests.support.robot import robot_episodes


def test_we_import_maniskills_own(tmp_path):
    inner = gymnasium.make("PickCube-v1", num_envs=1, max_episode_steps=4, obs_mode="state_dict")
    env = RecordEpisode(inner, str(tmp_path), trajectory_name="demos", save_video=False)
    seen, actions = [], []
    for seed in (5, 6):
        seen.append([env.reset(seed=seed)[0]["agent"]["qpos"][0].tolist()])
        actions.append([env.action_space.sample() for _ in range(4)])
        seen[-1] += [env.step(each)[0]["agent"]["qpos"][0].tolist() for each in actions[-1]]
    env.close()
    episodes = import_dataset(tmp_path / "demos.h5", tmp_path / "r")
    assert [(each.seed, each.end) for each in episodes] == [(5, "truncated"), (6, "truncated")]
    for each, positions, given in zip(episodes, seen, actions, strict=True):
        assert each["agent/qpos"].tolist() == positions[:-1]
        assert each["next/agent/qpos"].tolist() == positions[1:]
        assert np.array_equal(each["action"], given) and "next/success" in each


@pytest.mark.parametrize("lengths", [(3, 40, 2), (4,)])
def test_we_import_imitations_own(tmp_path, lengths):
    counts = [np.arange(length + 1.0) + 100 * at for at, length in enumerate(lengths)]
    given = [types.TrajectoryWithRew(it, it[:-1], None, True, it[1:]) for it in counts]
    types.save(tmp_path / "demos.npz", given)
    with pytest.warns(RecordkitWarning, match="Left out.*infos"):
        episodes = import_dataset(tmp_path / "demos.npz", tmp_path / "r")
    for each, values in zip(episodes, counts, strict=True):
        assert each["observation"].tolist() == each["action"].tolist() == values[:-1].tolist()
        assert each["next/observation"].tolist() == each.rewards.tolist() == values[1:].tolist()


def test_robomimic_trains_from_ours(tmp_path):
    path = export(robot_episodes(tmp_path / "run"), tmp_path / "demos.hdf5")
    kinds = {"obs": {"low_dim": ["joints"], "rgb": ["front"]}}
    obs_utils.initialize_obs_utils_with_obs_specs(kinds)
    keys = ("joints", "front"), ("actions", "rewards", "dones")
    dataset = SequenceDataset(str(path), *keys, seq_length=2, filter_by_attribute="good")
    item = dataset[3]
    assert len(dataset) == 25 and item["obs"]["joints"].tolist() == [[1, 3], [1, 4]]
    assert [read(each) for each in item["next_obs"]["front"]] == [(0, 1, 4), (0, 1, 5)]
    assert item["actions"][:, 0].tolist() == item["rewards"].tolist() == [3, 4]
