"""Reading on NFS, by imitation: the list of mounts says "nfs", and a file that is cut stands for
one that another machine has deleted. A map of either gives SIGBUS."""

import errno
import faulthandler
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recordkit import CSVLogger, FormatError, open_run, record
from recordkit._base import disk
from recordkit.store import format as fmt
from recordkit.store.declarations import last_commit
from recordkit.store.mapping import UnmappedArray
from tests.support.disks import in_child
from tests.support.gym_painted import GymPainted, play, vector
from tests.support.painted import read
from tests.support.truth import recording


@pytest.fixture
def nfs(tmp_path, monkeypatch):
    mounts = [("/", "ext4"), (str(tmp_path / "nfs"), "nfs4")]
    listed = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: listed)
    yield tmp_path / "nfs"
    disk._file_system.cache_clear()


def everything(run):
    episodes = recording(run)
    key = "pixels" if ("pixels",) in episodes.schema else "observation"
    return (
        [[episode[key].tolist() for key in episode.schema] for episode in episodes],
        [episode.tensordict()[key].tolist() for episode in episodes],
        [block[key].tolist() for block in episodes.blocks(steps=7)],
        episodes.values(f"max(next/{key}[0])").tolist(),
        episodes.storage()[[9, 0, 4]][key].tolist(),
        episodes.values("length").tolist(),
    )


@pytest.mark.parametrize("options", [{}, {"compress": True}])
def test_nothing_is_mapped_and_all_reads_the_same(tmp_path, nfs, options):
    for run in (tmp_path / "local", nfs):
        env = record(vector("SAME_STEP", [3, 5], bool(options)), run, video=False, **options)
        env.reset(), [env.step(np.zeros(2, int)) for _ in range(11)], env.dump()
    assert everything(nfs) == everything(tmp_path / "local")
    maps = Path("/proc/self/maps").read_text()
    assert str(tmp_path / "local") in maps and str(nfs) not in maps


def test_a_shard_or_clip_that_goes_is_an_error_and_no_crash(tmp_path, nfs):
    def read_after_the_cut(run):
        faulthandler.disable()
        episode, [(_, clip)] = recording(run)[0], open_run(run).clips("train")
        observations, frames = episode["next", "observation"], clip.array()
        for path in [*run.glob("episodes/*/*/[0-9]*.bin"), clip.path]:
            os.truncate(path, 0)
        assert observations[:, 2].tolist() == [1, 2, 3]
        assert read(frames[0, -1].transpose(1, 2, 0)) == (0, 0, 3)
        with pytest.raises(FormatError, match="shrunk or gone"):
            episode["action"]

    for folder in (tmp_path, nfs):
        with CSVLogger("run", folder, "memmap") as logger:
            play(record(GymPainted(3), logger, overlay=False), 3)
    assert in_child(lambda: read_after_the_cut(tmp_path / "run")) == -signal.SIGBUS
    assert in_child(lambda: read_after_the_cut(nfs / "run")) == 0


def test_a_stale_handle_is_an_error_of_ours(nfs, monkeypatch):
    def stale(*arguments):
        raise OSError(errno.ESTALE, "Stale file handle")

    play(record(GymPainted(3), nfs, video=False), 3)
    [episode] = recording(nfs)
    monkeypatch.setattr(os, "pread", stale)
    with pytest.raises(FormatError, match="gone since it was opened"):
        episode["action"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path, records = tmp_path_factory.mktemp("table") / "t", np.zeros(9000, fmt.TABLES["steps"])
    records["episode"] = np.arange(9000)
    records.tofile(path)
    return records, UnmappedArray(path, records.dtype, (), records.itemsize, 9000, ValueError)


ROWS = st.integers(-9000, 8999)


@given(ROWS | st.slices(9000) | st.lists(ROWS).map(lambda rows: np.array(rows, np.int64)))
def test_an_unmapped_array_is_indexed_as_numpy_is(table, index):
    records, unmapped = table
    np.testing.assert_array_equal(unmapped[index], records[index], strict=True)
    np.testing.assert_array_equal(
        unmapped["episode"][index], records["episode"][index], strict=True
    )


@pytest.mark.parametrize("junk", [0, 1, 16_380, 16_384, 100_000])
@pytest.mark.parametrize("padding", [0, 20_000])
def test_the_last_commit_is_found_across_the_blocks_of_a_long_log(tmp_path, junk, padding):
    lines = [fmt.commit_line({"files": {}, "n": n, "pad": "x" * padding}) for n in range(9)]
    (tmp_path / fmt.COMMITS).write_bytes(b"".join(lines) + b"y" * junk)
    assert last_commit(tmp_path)[0]["n"] == 8
