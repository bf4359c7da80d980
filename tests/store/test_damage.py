"""Crashes and damage: an exact prefix, or a clear refusal, and never a wrong byte."""

import json
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from zlib_ng.zlib_ng import crc32

from recordkit import FormatError, RecordkitWarning, TensorDictRecorder, open_recording
from recordkit.reading.verify import verify
from recordkit.store import format as fmt
from recordkit.store.files import Folder
from recordkit.store.writer import ShardWriter
from tests.support.painted import Painted, paint, total_reward, wrap
from tests.support.processes import python_with_torchrl


def contents(path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RecordkitWarning)
        return {e.id: {key: np.array(e[key]) for key in e.keys()} for e in open_recording(path)}  # noqa: SIM118


def assert_prefix(part, whole):
    for identifier, values in part.items():
        for key, value in values.items():
            np.testing.assert_array_equal(value, whole[identifier][key][: len(value)])


@settings(max_examples=150)
@given(
    st.sampled_from(["cut", "junk", "flip"]),
    st.integers(0, 99),
    st.floats(0, 1, exclude_max=True),
    st.binary(min_size=1),
)
def test_any_damage_to_any_file(folder, kind, which, where, junk):
    whole = contents(folder)
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(shutil.copytree(folder, Path(scratch, "r")))
        files = sorted(copy.glob("*/*"))
        path = files[which % len(files)]
        data = bytearray(path.read_bytes())
        at = int(where * len(data))
        data[at] ^= (kind == "flip") << junk[0] % 8
        path.write_bytes({"cut": data[:at], "junk": data + junk, "flip": data}[kind])
        try:
            found = contents(copy)
        except FormatError:
            assert kind == "flip" or path.name == fmt.HEADER
            found = None
        if kind == "junk":
            assert found.keys() == whole.keys()
        if kind != "flip" and found is not None:
            assert_prefix(found, whole)
        if (kind, path.name) != ("cut", fmt.COMMITS):  # That is just what a kill leaves.
            try:
                damage = verify(copy).damage
            except FormatError as error:  # The flip hit the version number.
                damage = [f"{error} {fmt.HEADER}"]
            assert any(path.name in line for line in damage)


def test_a_cut_file_is_reported_on_opening(folder):
    path = next(folder.glob("*/steps.bin"))
    os.truncate(path, path.stat().st_size - 1)
    with pytest.warns(RecordkitWarning, match=r"steps\.bin has .* were committed"):
        assert 0 < open_recording(folder).summary()["length"].sum() < 30


def forge(shard, edit_column=lambda column: column, edit_files=lambda files: files):
    """Rewrite a shard's metadata, with checksums that match."""
    entries = [json.loads(line) for line in (shard / fmt.KEYS).read_bytes().splitlines()]
    keys = b"".join(fmt.json_line(edit_column(e) if "column" in e else e) for e in entries)
    (shard / fmt.KEYS).write_bytes(keys)
    commit = fmt.parse_commit((shard / fmt.COMMITS).read_bytes().splitlines(True)[-1])
    commit["files"] = edit_files(commit["files"] | {fmt.KEYS: [len(keys), crc32(keys)]})
    (shard / fmt.COMMITS).write_bytes(fmt.commit_line(commit))


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"edit_column": lambda c: c | {"shape": [10**6]}}, "not a multiple"),
        ({"edit_column": lambda c: c | {"shape": [2**40, 2**40]}}, "is over"),
        ({"edit_column": lambda c: c | {"shape": [-1]}}, "not negative"),
        ({"edit_column": lambda c: c | {"dtype": "object"}}, "unknown"),
        ({"edit_column": lambda c: c | {"column": "../../x"}}, "whole"),
        ({"edit_column": lambda c: c | {"key": ["a"] * 99}}, "levels"),
        ({"edit_files": lambda files: files | {"../other": [1, 1]}}, "no shard can have"),
    ],
)
def test_false_claims_are_refused_before_anything_is_mapped(folder, edits, message, monkeypatch):
    forge(next(folder.iterdir()), **edits)
    monkeypatch.setattr("recordkit.store.mapping.shared", None)
    with pytest.raises(FormatError, match=message):
        open_recording(folder)


def test_a_link_out_of_the_shard_is_refused(folder, tmp_path):
    path = next(folder.glob("*/0.bin"))
    path.symlink_to(path.rename(tmp_path / "outside"))
    with pytest.raises(FormatError, match="link"):
        open_recording(folder)


def test_the_other_shards_open_with_skip_damaged(folder):
    next(folder.glob("*/header.json")).write_text("junk")
    env = wrap(Painted(2), TensorDictRecorder(folder))
    env.rollout(2), env.close()
    with pytest.warns(RecordkitWarning, match=r"header\.json"):
        recording = open_recording(folder, skip_damaged=True)
    assert len(recording) == len(recording.problems) == 1


def test_late_appends_write_no_more_than_early_ones(tmp_path):
    written = []

    class Counting(Folder):
        def write(self, name, offset, pieces, durable):
            written[-1] += sum(map(len, pieces))
            super().write(name, offset, pieces, durable)

    writer = ShardWriter(Counting(tmp_path), {})
    for _ in range(2000):
        written.append(0)
        writer.append("steps", np.zeros(8, fmt.TABLES["steps"]), {("x",): np.ones((8, 48))})
        writer.commit()
    assert sum(written[-100:]) < 1.02 * sum(written[:100])


KILLER = """
import os, random, signal, sys, torch
from recordkit import TensorDictRecorder
from tests.support.painted import Painted, wrap

def write(pipe):
    recorder = TensorDictRecorder("r", compress=["pixels"], buffer_bytes=200_000, metadata={"run": run})
    env = wrap(Painted([2, 3, 5]), recorder)
    state = env.reset()
    for step in range(1, 10**9):
        _, state = env.step_and_maybe_reset(env.rand_action(state))
        if step % 7 == 0:
            recorder.dump()
        os.write(pipe, b"%d " % (step - step % 7))

random.seed(0)
for pair in range(50):
    writers = []
    for run in (2 * pair, 2 * pair + 1):
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            write(writing)
        os.close(writing)
        writers.append((run, pid, reading))
    for run, pid, reading in writers:
        # A writer reports each step. A kill after the sixth races with the first dump's commit.
        heard, steps = b"", random.choice([1, 6, random.randint(1, 13)])
        while heard.count(b" ") < steps and (more := os.read(reading, 999)):
            heard += more
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        with open(reading, "rb") as rest:
            print(run, int((heard + rest.read()).split()[-1]))
"""


def test_a_hundred_kills_lose_no_committed_step(tmp_path):
    acknowledged = dict(
        map(int, line.split()) for line in python_with_torchrl(KILLER, tmp_path).stdout.splitlines()
    )
    recording, steps = open_recording(tmp_path / "r"), dict.fromkeys(acknowledged, 0)
    assert len(acknowledged) == 100 and sum(acknowledged.values()) > 0
    assert len({episode.id for episode in recording}) == len(recording)
    for episode in recording:
        numbers = [[episode.env, episode.number, step + 1] for step in range(episode.length)]
        assert episode["next", "observation"].tolist() == numbers
        np.testing.assert_array_equal(episode.read(("next", "pixels"), -1), paint(*numbers[-1]))
        assert episode.total_reward == total_reward(episode.env, episode.length)
        assert episode.end == ("terminated" if episode.length == (2, 3, 5)[episode.env] else "open")
        steps[episode.provenance["metadata"]["run"]] += episode.length
    assert all(steps[run] >= 3 * count for run, count in acknowledged.items())
    assert not verify(tmp_path / "r").damage
