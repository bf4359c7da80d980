"""What the first release stored still opens, and can be added to."""

import json
import runpy
import shutil

import numpy as np
import pytest

import recordkit
from tests.support import painted
from tests.support.manual import read_with_numpy
from tests.support.processes import ROOT, cli

RUNS = ROOT / "tests/golden/v1-kinds"
READ_THEN = json.loads((RUNS / "read.json").read_text())
read = runpy.run_path(RUNS / "make.py")["read"]


@pytest.mark.parametrize("kind", READ_THEN)
def test_its_runs_open_whole_and_a_rerun_adds_to_them(kind, tmp_path):
    folder = shutil.copytree(RUNS / kind, tmp_path / "run")
    assert read(folder) == READ_THEN[kind]
    assert cli("verify", folder).returncode == 0

    env = recordkit.record(painted.Painted(3), folder, when=None, if_exists="resume")
    env.rollout(3)
    env.close()
    *old, new = recordkit.open_recording(folder / "episodes/train")
    assert new.length == 3 and [painted.read(it)[2] for it in new.frames()] == [0, 1, 2, 3]
    assert new.number > max(it.number for it in old)
    assert new.global_step > max(it.global_step for it in old)
    now = read(folder)
    for name, then in READ_THEN[kind].items():
        columns = zip(now[name], then, strict=True) if "scalars" in name else [(now[name], then)]
        assert all(longer[: len(before)] == before for longer, before in columns), name


@pytest.mark.parametrize("kind", ["compressed", "thinned", "killed"])
def test_its_pictures_are_found_for_their_episodes(kind):
    episode = recordkit.open_recording(RUNS / kind / "episodes/train").where("env=0 number=1")[0]
    assert [it.name for it in episode.cameras()] == ["pixels"] * (kind == "compressed") + [
        "film_env0"
    ]
    for camera in episode.cameras():
        assert [painted.read(it) for it in camera.frames()] == painted.episode(0, 1, 4)


SHARDS = sorted(ROOT.glob("tests/golden/**/*.shard"))


@pytest.mark.parametrize("shard", SHARDS, ids=lambda path: path.relative_to(ROOT).parts[2:4][-1])
def test_the_reader_on_the_format_page_reads_every_golden_shard(shard):
    episodes = recordkit.open_recording(shard.parent)
    for values, episode in zip(read_with_numpy(shard), episodes, strict=True):
        assert ("next", "done") in values
        for key in values.keys() & episode.schema.keys():
            for value, step in zip(values[key], episode.present(key).nonzero()[0], strict=True):
                if value is not None:
                    np.testing.assert_array_equal(value, episode.read(key, step))
