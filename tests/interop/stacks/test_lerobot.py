"""The real LeRobot, which runs in the Python that PYTHON_WITH_LEROBOT names."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from recordkit import export, import_dataset
from tests.support.painted import paint, read
from tests.support.robot import LENGTHS, robot_episodes

pytestmark = pytest.mark.filterwarnings("ignore:In the lerobot export")
STEPS = [(number, step) for number, length in enumerate(LENGTHS) for step in range(length)]


def lerobot(tmp_path, *words):
    script = Path(__file__).with_name("with_lerobot.py")
    result = subprocess.run(
        [os.environ["PYTHON_WITH_LEROBOT"], script, *words],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]


def test_it_loads_samples_and_merges_ours(tmp_path):
    episodes = robot_episodes(tmp_path / "run")
    roots = [export(episodes, tmp_path / name, "lerobot", task=name) for name in ("lift", "push")]
    lerobot(tmp_path, "merge", *roots, tmp_path / "merged")
    for root, copies in ((roots[0], 1), (tmp_path / "merged", 2)):
        lerobot(tmp_path, "read", root, tmp_path / "seen.npz")
        seen, steps = np.load(tmp_path / "seen.npz"), STEPS * copies
        assert seen["observation.state"][:, :2].tolist() == list(map(list, steps))
        pictures = seen["observation.images.front"].transpose(0, 1, 3, 4, 2) * 255
        assert [[read(each)[1:] for each in pair] for pair in pictures] == [
            [(number, max(step - 1, 0)), (number, step)] for number, step in steps
        ]
        later = [min(step + 1, LENGTHS[number] - 1) for number, step in steps]
        assert seen["action"][:, 1, 0].tolist() == later
        assert seen["task"][[0, 7, -1]].tolist() == [
            "lift",
            "open the drawer",
            roots[copies - 1].name,
        ]
        assert seen["next.success"].sum() == 2 * copies
    back = import_dataset(tmp_path / "merged", tmp_path / "back")
    assert [read(frame)[1:] for each in back for frame in each["front"]] == STEPS * 2


def test_we_import_its_own(tmp_path):
    frames = np.array([paint(0, *step).numpy().repeat(2, 0).repeat(2, 1) for step in STEPS])
    np.savez(tmp_path / "given.npz", frames=frames, lengths=LENGTHS)
    lerobot(tmp_path, "write", tmp_path / "theirs", tmp_path / "given.npz")
    episodes = import_dataset(tmp_path / "theirs", tmp_path / "ours")
    # Its AV1 encoder loses some painted cells, so the video is compared with what it reads itself.
    lerobot(tmp_path, "read", tmp_path / "theirs", tmp_path / "seen.npz")
    seen = np.load(tmp_path / "seen.npz")["observation.images.front"][:, 1].transpose(0, 2, 3, 1)
    ours = [read(frame) for each in episodes for frame in each["front"]]
    assert ours == [read(frame * 255) for frame in seen] and len(set(ours)) > 15
    lerobot(tmp_path, "write", tmp_path / "h264", tmp_path / "given.npz", "h264")
    painted = import_dataset(tmp_path / "h264", tmp_path / "painted")
    assert [read(frame)[1:] for each in painted for frame in each["front"]] == STEPS
    assert np.array_equal(np.concatenate([each["wrist"] for each in episodes]), frames)
    assert [tuple(row) for each in episodes for row in each["observation"]] == STEPS
    assert episodes[2].labels == {"task": "task 2"} and episodes[0].names("action") == ["a", "b"]
    assert episodes.schema["front",].is_lossy
