"""Exports keep users' text as text and their names apart, and stay small in memory."""

import csv
import io
import tracemalloc
import zipfile

import numpy as np
import pytest

from recordkit import LoopRecorder, RecordkitWarning, export, open_recording, open_run
from tests.support.painted import episode, read
from tests.support.processes import cli

ODD = {"../../x": 1.0, "/x": 2.0, "step": 3.0, "a/b": 4.0, "a": {"b": 5.0}, "x;=1+1;": 6.0}


@pytest.fixture
def odd(tmp_path):
    with LoopRecorder(tmp_path, info_keys=["note"]) as recorder:
        recorder.reset(ODD)
        recorder.step(0, ODD, 1, True, info={"note": "y;=2+2;\t@z"})
    return open_recording(tmp_path / "episodes/train")


def test_npz_members_stay_inside_and_apart(odd, tmp_path):
    with pytest.warns(RecordkitWarning, match="text is left out"):
        path = export(odd, tmp_path / "a.npz")
    names = zipfile.ZipFile(path).namelist()
    assert len(set(names)) == len(names)
    assert not any({"..", ""} & set(name.split("/")) for name in names)
    arrays = np.load(path)
    wanted = ["%2E%2E/%2E%2E/x", "%/x", "step", "a/b", "a/b~2", "_step"]
    assert [arrays[name].item() for name in wanted] == [1, 2, 3, 4, 5, 0]


def test_csv_has_no_formula_under_any_separator_and_no_twin_columns(odd, tmp_path):
    text = export(odd, tmp_path / "a.csv").read_text("utf-8-sig")
    for separator in ",;\t":
        cells = [cell for row in csv.reader(io.StringIO(text), delimiter=separator) for cell in row]
        assert not any(cell.startswith(("=", "@", "+")) for cell in cells)
    heading, row = csv.reader(io.StringIO(text))
    assert len(set(heading)) == len(heading)
    found = dict(zip(heading, row, strict=True))
    assert [float(found[name]) for name in ("step", "a/b", "a/b~2", "_step")] == [3, 4, 5, 0]


def test_the_reader_and_queries_use_the_same_names(odd):
    assert [odd[0][name].item() for name in ("a/b", "a/b~2", ("a", "b"))] == [4, 5, 5]
    assert odd.values("last(a/b) * 10 + last(a/b~2) + last(`x;=1+1;`) * 100").tolist() == [645]


@pytest.mark.parametrize("format", ["csv", "npz", "recording"])
def test_memory_does_not_grow_with_the_steps(tmp_path, format, monkeypatch):
    monkeypatch.setattr("recordkit.formats.tables._BLOCK_CELLS", 2000)
    monkeypatch.setattr("recordkit.reading.blocks._BLOCK_BYTES", 20_000)
    monkeypatch.setattr("recordkit.store.copying._COMMIT_BYTES", 20_000)
    peaks = []
    for steps in (200, 200, 1200):  # The first has the imports.
        states = np.zeros((steps, 32))
        outputs = {"observation": states, "reward": states[:, 0], "done": states[:, 0] > 0}
        with LoopRecorder(tmp_path, tag=str(len(peaks))) as recorder:
            recorder.add({"observation": states, "action": states[:, 0], "next": outputs})
        episodes = open_recording(tmp_path / f"episodes/{len(peaks)}")
        tracemalloc.start()
        export(episodes, tmp_path / "out", format, force=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 1000 * 32 * 8 / 2


def test_an_exported_recording_keeps_its_ids_and_clips(episodes, tmp_path):
    chosen = episodes.where("env = 1")
    export(chosen, tmp_path / "copy", "recording", keys=["action"])
    twice = open_recording(export(open_recording(tmp_path / "copy"), tmp_path / "b", "recording"))
    assert [each.id for each in twice] == [each.id for each in chosen]
    shown = [[read(frame) for frame in each.frames("film")] for each in twice]
    assert shown == [episode(1, 0, 3), episode(1, 1, [1, 2, 3])]  # A grid shows no partial reset.
    names = open_run(tmp_path / "copy").names("clips")
    assert names and set(names) <= set(open_run(episodes.path.parents[1]).names("clips"))
    assert cli("verify", tmp_path / "b").returncode == 0


def test_an_episode_that_is_exported_twice_gets_a_second_id(episodes, tmp_path):
    copy = open_recording(export([episodes[0], episodes[0]], tmp_path / "copy", "recording"))
    assert len({each.id for each in copy}) == 2 and episodes[0].id in copy


def test_verify_names_a_clip_that_is_gone(episodes):
    run = episodes.path.parents[1]
    clip = next(run.rglob("*.mp4"))
    clip.unlink()
    result = cli("verify", run)
    assert result.returncode == 1 and clip.name in result.stdout
