"""What was written for the first release, and what it stored."""

import json
import runpy
import shutil

import numpy as np
import pytest

import recordkit
from tests.support import painted
from tests.support.manual import blocks, read_with_numpy, run_page
from tests.support.processes import ROOT, cli, python

PROGRAMS, RUNS = ROOT / "tests/golden/programs", ROOT / "tests/golden/v1-kinds"
READ_THEN = json.loads((RUNS / "read.json").read_text())
read = runpy.run_path(RUNS / "make.py")["read"]


def is_run_already(path):
    """Whether today's manual or examples have the very same code, which test_examples.py runs."""
    places = (ROOT / folder / path.name for folder in ("", "docs", "examples"))
    then, now = path.read_text(), "".join(each.read_text() for each in places if each.exists())
    if path.suffix == ".py":
        return then == now
    return all(blocks(then, each) == blocks(now, each) for each in ("python", "sh"))


CHANGED = [path for path in sorted(PROGRAMS.iterdir()) if not is_run_already(path)]


@pytest.mark.parametrize("path", CHANGED, ids=lambda path: path.name)
def test_its_manual_and_examples_run_unchanged(path, tmp_path):
    if path.suffix == ".md":
        return run_page(path, tmp_path)
    if path.name == "cloning.py":  # It learns from what PPO has recorded.
        python((PROGRAMS / "ppo.py").read_text(), tmp_path, "--frames", 2000)
    python(path.read_text(), tmp_path, *["--frames", 2000] * (path.name == "ppo.py"))


@pytest.mark.parametrize("kind", READ_THEN)
def test_its_runs_open_whole_and_a_rerun_adds_to_them(kind, tmp_path):
    folder = shutil.copytree(RUNS / kind, tmp_path / "run")
    assert read(folder) == READ_THEN[kind]
    assert cli("verify", folder).returncode == 0

    env = recordkit.record(painted.Painted(3), folder, when=None)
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
