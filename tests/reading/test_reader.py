import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

from recordkit import FormatError, InputError, open_recording, open_run
from recordkit.store.files import Folder
from recordkit.store.writer import ShardWriter
from tests.support.painted import total_reward
from tests.support.processes import ROOT, cli, python

GOLDEN = ROOT / "tests/golden/v1"


def mapped_file(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        low, high = (int(address, 16) for address in line.split()[0].split("-"))
        if low <= address < high:
            return line.split()[-1]


def test_selecting(folder):
    recording = open_recording(folder)
    returns = [episode.total_reward for episode in recording]
    assert len(recording) == 11 and recording[-1].id == recording[10].id == recording[8:][2].id
    assert [episode.total_reward for episode in recording.sort()] == sorted(returns)
    assert [episode.length for episode in recording.sort(lambda e: e.env, reverse=True)][:3] == [
        5,
        5,
        3,
    ]
    assert recording.best().total_reward == total_reward(2, 5)
    assert [episode.total_reward for episode in recording.worst(3)] == sorted(returns)[:3]
    assert [
        episode.number for episode in recording.filter(lambda e: e.length == 3, end="terminated")
    ] == [0, 1, 2]
    assert recording[recording[4].id].id == recording[4].id
    frame = recording.summary().to_pandas()
    assert frame["total_reward"].tolist() == returns and frame["end"].value_counts()["cut"] == 1
    with pytest.raises(IndexError, match="11"):
        recording[11]
    with pytest.raises(KeyError, match="next/observation"):
        recording[0]["obs"]
    with pytest.raises(InputError, match="no episodes"):
        recording.filter(env=9).worst()


def test_values_are_views_and_writing_changes_nothing(folder):
    episode = open_recording(folder).best()
    before = {path: path.read_bytes() for path in folder.glob("*/*")}
    view, steps = episode["next", "pixels"], episode.tensordict()
    for address in (view.ctypes.data, steps["next", "pixels"].data_ptr()):
        assert mapped_file(address).startswith(str(folder))
    with pytest.raises(ValueError, match="read-only"):
        view[0] = 0
    steps.zero_()
    assert view.any() and episode.tensordict()["next", "pixels"].any()
    assert before == {path: path.read_bytes() for path in folder.glob("*/*")}


def test_read_is_indexing(folder):
    episode = open_recording(folder).best()
    for key in ("pixels", "action", ("next", "reward")):
        for index in (0, 3, -1, slice(1, 4), slice(None, None, -2), slice(0, 0)):
            np.testing.assert_array_equal(episode.read(key, index), episode[key][index])


def test_reading_needs_no_torch_and_few_descriptors(folder, tmp_path):
    python(
        """
        import resource, sys, recordkit
        assert not {"numpy", "av", "torch"} & set(sys.modules)
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        episode = recordkit.open_recording(sys.argv[1]).best()
        assert episode["observation"].shape == (5, 3) and not {"av", "torch"} & set(sys.modules)
        kept = [episode.tensordict() for _ in range(200)]
        assert kept[-1]["next", "reward"].sum() == episode.total_reward
        """,
        tmp_path,
        folder,
    )


def _first_observation(episodes):
    return episodes[0]["observation"][0].tolist()


def test_it_pickles_into_data_loader_workers(folder):
    recording = open_recording(folder).sort()
    assert len(pickle.dumps(recording)) < 2000
    loader = torch.utils.data.DataLoader(
        pickle.loads(pickle.dumps(recording)),
        num_workers=2,
        collate_fn=_first_observation,
        multiprocessing_context="fork",
    )
    assert list(loader) == [[episode.env, episode.number, 0] for episode in recording]


def test_filling_a_replay_buffer(folder):
    recording = open_recording(folder)
    assert len(recording.to_replay_buffer()) == 30
    sampler = SliceSampler(slice_len=2, traj_key=("collector", "traj_ids"))
    buffer = ReplayBuffer(storage=LazyTensorStorage(60), sampler=sampler, batch_size=40)
    recording.to_replay_buffer(buffer), recording.to_replay_buffer(buffer)
    assert buffer.storage[:]["collector", "traj_ids"].unique().tolist() == list(range(22))
    slices = buffer.sample().reshape(20, 2)
    assert torch.equal(slices["next", "observation"][:, 0], slices["observation"][:, 1])


def test_what_is_not_a_recording(tmp_path, folder):
    with pytest.raises(FileNotFoundError, match="no recording"):
        open_recording(tmp_path / "nothing")
    with pytest.raises(FormatError, match=f"inside it: {folder}"):
        open_recording(tmp_path)
    with pytest.raises(FormatError, match="is a file"):
        open_recording(next(folder.glob("*/header.json")))


def test_a_newer_format_is_refused(folder):
    header = next(folder.glob("*/header.json"))
    header.write_text(json.dumps(json.loads(header.read_text()) | {"version": 4}))
    with pytest.raises(FormatError, match=r"version 4.*Upgrade"):
        open_recording(folder)


def test_the_golden_run_opens():
    run = open_run(GOLDEN)
    recording = run.recordings("episodes")
    assert [(e.env, e.length, e.end, e.total_reward) for e in recording] == [
        (0, 2, "terminated", 1.5),
        (1, 3, "terminated", 6.0),
        (0, 2, "terminated", 1.5),
        (1, 1, "cut", 1.5),
    ]
    episode = recording[1]
    assert episode["observation"].tolist() == [[1, 0, 0], [1, 0, 1], [1, 0, 2]]
    assert episode["next", "word"].tolist() == ["step 1", "step 2", "step 3"]
    assert episode["next", "half"].astype(float).tolist() == [0.5, 1.0, 1.5]
    assert episode["next", "late"].tolist() == [None, None, 1]
    assert (
        episode["next", "pixels"].shape == (3, 32, 48, 3) and len(list(episode.frames("eval"))) == 4
    )
    assert run.scalars("a:b")[1].tolist() == [0.25] and run.arrays("array")[0][1].tolist() == [1, 2]
    assert run.histograms("h")[0][1].counts.tolist() == [1, 2] and run.texts("note") == [(3, "é")]
    assert cli("verify", GOLDEN).returncode == 0


def test_commands(folder, tmp_path):
    listed = json.loads(
        cli("ls", tmp_path, "--json", "--where", "env=1 and length>=2", "--sort", "-number").stdout
    )
    assert [(row["number"], row["total_reward"]) for row in listed] == [(2, 6), (1, 6), (0, 6)]
    table = cli("ls", folder, "--worst", 2).stdout
    assert "2 episodes" in table and table.count("1.5") == 2
    [described] = json.loads(cli("info", folder, "--json").stdout)
    assert (described["episodes"], described["steps"]) == (11, 30)
    assert described["keys"]["action"] == {"dtype": "float32", "shape": [2], "encoding": "zstd"}
    assert "next/pixels" in cli("info", folder).stdout
    assert cli("verify", folder).returncode == 0
    data = next(folder.glob("*/steps.bin"))
    data.write_bytes(b"x" + data.read_bytes()[1:])
    damaged = cli("verify", folder, "--json")
    assert damaged.returncode == 1 and "steps.bin" in json.loads(damaged.stdout)[0]["damage"][0]
    for args in (["ls", tmp_path / "none"], ["ls", folder, "--where", "speed>1"]):
        result = cli(*args)
        assert result.returncode == 2 and result.stderr.startswith("Error:")


def test_a_shard_with_only_a_header_is_empty(folder):
    ShardWriter(Folder(folder), {}).commit(closed=True)
    assert len(open_recording(folder)) == 11


def test_keys_with_slashes_and_membership(folder):
    episodes = open_recording(folder)
    episode = episodes[0]
    assert episode["next/reward"].tolist() == episode["next", "reward"].tolist()
    assert "next/reward" in episode and "next/nothing" not in episode
    assert episode in episodes and episode.id in episodes and episode not in episodes[1:]
    assert episodes.index(episodes[4]) == 4 and len({*episodes, *open_recording(folder)}) == 11


def test_blocks_have_every_step_in_order(folder):
    chosen = open_recording(folder).sort("length", reverse=True)
    blocks = list(chosen.blocks(["observation"], steps=4))
    assert {len(block) for block in blocks[:-1]} == {4}
    steps = [
        (chosen[at], step, state)
        for block in blocks
        for at, step, state in zip(
            block.episode, block.steps, block["observation"].tolist(), strict=True
        )
    ]
    assert steps == [(e, t, [e.env, e.number, t]) for e in chosen for t in range(e.length)]


def test_views_of_many_shards_are_held_under_a_low_limit_on_open_files(folder, tmp_path):
    [shard] = folder.iterdir()
    for number in range(200):
        shutil.copytree(shard, folder / f"copy{number}.shard", copy_function=os.link)
    source = """
        import resource, sys, recordkit
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        episodes = recordkit.open_recording(sys.argv[1])[::11]
        views = [each["next", "observation"] for each in episodes]
        assert not any(view.flags.owndata for view in views)
        print(sum(int(view[-1, 2]) for view in views), len(episodes.where("max(action) >= -1")))
    """
    assert python(source, tmp_path, folder).stdout.split() == ["402", "201"]
