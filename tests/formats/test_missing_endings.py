"""A learner that reads a Minari or tensordict export never needs an observation that we made up."""

import minari
import numpy as np
import pytest

from recordkit import RecordkitWarning, export, import_dataset
from recordkit.errors import InputError


def without_terminal_observations(folder, terminals, timeouts):
    steps = np.arange(1.0, len(terminals) + 1)[:, None]
    arrays = {"observations": steps, "actions": -steps, "rewards": 10 * steps[:, 0]}
    flags = {"terminals": np.array(terminals, bool), "timeouts": np.array(timeouts, bool)}
    return import_dataset(arrays | flags, folder)


def test_a_terminated_episode_gets_zeros_and_a_truncated_one_loses_its_last_step(tmp_path):
    episodes = without_terminal_observations(tmp_path / "r", [0, 1, 0, 0, 0, 0], [0, 0, 1, 0, 0, 1])
    episodes[2].label(is_last=True)
    with pytest.warns(RecordkitWarning, match="loses its last step"):
        path = export(episodes, tmp_path / "a-v0", "minari")
    dataset = minari.MinariDataset(path / "data")
    terminated, truncated = dataset.iterate_episodes()
    assert terminated.observations[:, 0].tolist() == [1, 2, 0]
    assert terminated.infos["observation_present"].tolist() == [True, True, False]
    assert terminated.terminations.tolist() == [False, True]
    assert truncated.observations[:, 0].tolist() == [4, 5, 6]
    assert truncated.infos["observation_present"].all()
    assert (truncated.actions[:, 0].tolist(), truncated.rewards.tolist()) == ([-4, -5], [40, 50])
    assert truncated.truncations.tolist() == [False, True] and not truncated.terminations.any()
    assert import_dataset(path, tmp_path / "back")[1].labels == {"is_last": True}


def test_an_export_with_no_step_left_is_refused(tmp_path):
    episodes = without_terminal_observations(tmp_path / "r", [0, 0], [1, 1])
    with pytest.raises(InputError, match="No step has the observation after it"):
        export(episodes, tmp_path / "a-v0", "minari")


def test_a_tensordict_export_has_the_labels_of_the_episodes_that_are_left(tmp_path):
    episodes = without_terminal_observations(tmp_path / "r", [0, 0, 1], [1, 0, 0])
    for episode in episodes:
        episode.label(position=episode.number)
    with pytest.warns(RecordkitWarning, match="step that lacks an observation is left out"):
        path = export(episodes, tmp_path / "steps", "tensordict")
    assert [it.labels for it in import_dataset(path, tmp_path / "back")] == [{"position": 1}]
