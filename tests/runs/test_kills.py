"""Prune, the budget, export and import are whole or not at all, to any reader, at any kill."""

import itertools
import multiprocessing
import os
import shutil
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

from recordkit import FormatError, export, import_dataset, open_recording, open_run, record
from recordkit.formats import drafts
from recordkit.reading.verify import missing_files, verify
from recordkit.runs import pruning
from recordkit.runs.dropping import make_room
from recordkit.store.shard import Shard
from tests.runs.test_small_disk import Noisy
from tests.support.disks import fill, hidden, in_child, is_killed_at, on_small_disk
from tests.support.frames import read
from tests.support.gym_painted import GymPainted, play
from tests.support.processes import in_small_process
from tests.support.truth import recording

FORK = multiprocessing.get_context("fork")
SPARED = {1: {"good": True}, 2: {"good": False}}
# A kill loses nothing that was written, so these tests need not wait for the drive.
no_power_loss = mock.patch.object(os, "fsync", lambda file: None)


def litter(run):
    """A lock's lease, if its holder was killed, stays until the lock is next taken."""
    return [path for path in hidden(run) if path.suffix != ".lease"]


def prune(run):
    pruning.carry_out(pruning.plan(run, pruning.Rule(max_bytes=0)))


def keep_budget(run):
    make_room(run, 1)


def record_run(run):
    """Two shards: episodes 0 to 2, of which two have labels, and episode 3."""
    for steps in (9, 3):
        play(record(GymPainted(3), run, when=None, overlay=False, stats=False), steps)
    for number, labels in SPARED.items():
        recording(run)[number].label(**labels)
    return run


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return record_run(tmp_path_factory.mktemp("kills") / "run")


def assert_whole(episodes):
    """Each shard is as it was, or as it will be."""
    numbers = sorted(episodes.values("number"))
    assert numbers in ([0, 1, 2, 3], [0, 1, 2], [1, 2, 3], [1, 2])
    spared = episodes[np.isin(episodes.values("number"), list(SPARED))]
    assert {episode.number: episode.labels for episode in spared} == SPARED
    for episode in spared:
        assert episode["observation"][:, 2].tolist() == [0, 1, 2]
    assert spared.values("max(next/observation[2])").tolist() == [3, 3]
    return numbers


@contextmanager
def reading(look):
    """Another process calls ``look`` without a pause, and must never fail."""
    is_started, is_over = FORK.Event(), FORK.Event()

    def keep_looking():
        while not is_over.is_set():
            is_started.set(), look()

    reader = FORK.Process(target=keep_looking)
    reader.start(), is_started.wait()
    try:
        yield
    finally:
        is_over.set(), reader.join()
    assert reader.exitcode == 0


@pytest.mark.slow
@pytest.mark.parametrize("drop", [prune, keep_budget])
@in_small_process
@no_power_loss
@mock.patch("recordkit.store.copying._EPISODES_PER_SHARD", 1)  # So, two copies.
def test_a_kill_at_every_change_of_a_drop(original, tmp_path, drop):
    seen = set()
    for change in itertools.count():
        run = shutil.copytree(original, tmp_path / str(change))
        live = recording(run)
        with reading(
            lambda run=run, live=live: (assert_whole(recording(run)), assert_whole(live.refresh()))
        ):
            is_killed = is_killed_at(change, lambda run=run: drop(run))
            seen.add(tuple(assert_whole(recording(run))))
            assert not missing_files(run) and not verify(live.path).damage
            drop(run)
        assert assert_whole(live.refresh()) == [1, 2] and not litter(run)
        assert [read(next(episode.frames()))[1] for episode in live.sort("number")] == [1, 2]
        dropped = open_run(run).dropped
        assert [sum(it.get(kind, 0) for it in dropped) for kind in ("episodes", "clips")] == [2, 2]
        assert len(list((run / "videos").iterdir())) == len(list(live.path.glob("[!.]*"))) == 2
        if not is_killed:
            break
    assert change > 50 and len(seen) == 3


@pytest.mark.slow
@in_small_process
@no_power_loss
def test_a_kill_at_every_change_of_a_prune_on_a_full_disk(tmp_path):
    play(record(Noisy(2000), tmp_path / "run", video=False), 60)
    recording(tmp_path / "run")[1].label(good=True)

    def numbers_in(run):
        episodes = recording(run)
        [spared] = episodes.where("label.good")
        assert spared.rewards.sum() == 105 and len(episodes) in (1, 3)
        return episodes.values("number").tolist()

    def job(disk):
        run, links = disk / "run", 0
        for change in itertools.count():
            shutil.copytree(tmp_path / "run", run)
            ballast, folder = fill(disk), recording(run).path
            with reading(lambda: numbers_in(run)):
                is_killed = is_killed_at(change, lambda: prune(run))
                links += any(path.is_symlink() for path in folder.glob("[!.]*"))
                numbers_in(run)
                ballast.unlink(), prune(run)
            [shard] = folder.glob("[!.]*")
            assert numbers_in(run) == [1] and not shard.is_symlink()
            assert not litter(run) and not list(tmp_path.glob("tmp/*/*"))
            shutil.rmtree(run)
            if not is_killed:
                break
        assert links > 10

    on_small_disk(job, tmp_path, "1m")


@pytest.mark.parametrize("is_dangling", [False, True])
def test_a_link_that_goes_just_as_it_is_read(original, tmp_path, monkeypatch, is_dangling):
    """On a full disk, prune leaves a link in a shard's place for a while."""
    run = shutil.copytree(original, tmp_path / "run")
    link = min(recording(run).path.glob("*.shard"))
    link.symlink_to(link.rename(tmp_path / "refuge"))
    shard, readlink = Shard(link), os.readlink
    if is_dangling:
        assert shard._is_mapped  # Now the reader has seen where the link leads.
        shutil.rmtree(tmp_path / "refuge")

    def too_late(path):
        if os.fspath(path) == str(link):
            link.unlink()
        return readlink(path)

    monkeypatch.setattr(os, "readlink", too_late)
    with pytest.raises(FormatError, match="has been dropped"):
        shard.table("steps")[:]


def exported(episodes, folder):
    copy = open_recording(export(episodes, folder / "copy", "recording", force=True))
    return [(episode.labels, episode["observation"].tolist()) for episode in copy]


READS = {
    "open": lambda episodes, folder: assert_whole(open_recording(episodes.path))[:0],
    "verify": lambda episodes, folder: (it := verify(episodes.path)).episodes > 1 and it.damage,
    "key": lambda episodes, folder: episodes[0]["observation"].tolist(),
    "labels": lambda episodes, folder: (episodes[0].labels, episodes.labels["good"].tolist()),
    "query": lambda episodes, folder: episodes.values("sum(next/reward)").tolist(),
    "blocks": lambda episodes, folder: [
        it["observation"].tolist() for it in episodes.blocks(steps=4)
    ],
    "storage": lambda episodes, folder: episodes.storage()[:]["next", "reward"].tolist(),
    "export": exported,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", READS)
@no_power_loss
def test_a_prune_before_every_file_that_a_reader_opens(original, tmp_path, name):
    expected = READS[name](recording(original)[1:3], tmp_path)

    def overtaken(moment):
        run = shutil.copytree(original, tmp_path / str(moment))
        spared, opens = recording(run)[1:3], itertools.count()

        def overtake(event, args):
            is_source = event in ("open", "os.scandir") and f"{run}/episodes" in str(args[0])
            if is_source and next(opens) == moment:
                prune(run)

        sys.addaudithook(overtake)
        assert READS[name](spared, tmp_path) == expected
        if not (run / "dropped.jsonl").exists():
            os._exit(3)

    codes = (in_child(lambda moment=moment: overtaken(moment)) for moment in itertools.count())
    codes = list(itertools.takewhile(lambda code: code != 3, codes))
    assert len(codes) > 1 and not any(codes)


def test_an_export_of_an_episode_that_prune_takes_leaves_nothing(original, tmp_path):
    run = shutil.copytree(original, tmp_path / "run")
    with pytest.raises(FormatError, match="has been dropped"):
        export(recording(run), tmp_path / "out/a.npz", progress=lambda done, total: prune(run))
    assert not list((tmp_path / "out").iterdir())


def rollout(steps):
    return {
        "obs": np.zeros((steps, 2)),
        "actions": np.zeros(steps),
        "timeouts": np.ones(steps, bool),
    }


WRITES = {
    "file": (
        lambda run, out, count: export(recording(run)[:count], out, "csv", force=True),
        lambda out: len(out.read_text().splitlines()[1:]) / 3,
    ),
    "folder": (
        lambda run, out, count: export(recording(run)[:count], out, "recording", force=True),
        lambda out: len(open_recording(out)),
    ),
    "import": (
        lambda run, out, count: import_dataset(rollout(count), out, force=True),
        lambda out: len(open_recording(out)),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITES)
@in_small_process
@no_power_loss
def test_a_kill_at_every_change_of_an_export_or_import(original, tmp_path, name):
    (write, count_of), out, seen = WRITES[name], tmp_path / "out", set()
    write(original, out, 1)

    def look():
        assert count_of(out) in (1, 2)

    with reading(look):
        for change in itertools.count():
            is_killed = is_killed_at(change, lambda: write(original, out, 2))
            seen.add(count_of(out))
            write(original, out, 1)
            assert os.listdir(tmp_path) == ["out"] and not hidden(tmp_path)
            if not is_killed:
                break
    assert change > 5 and seen == {1, 2}


@pytest.mark.slow
@in_small_process
@no_power_loss
@mock.patch.object(drafts, "_exchange", lambda first, second: False)
def test_where_names_cannot_be_swapped_the_next_export_puts_the_old_one_back(tmp_path):
    """An imitation of NFS and Lustre, which refuse the swap."""
    out, gaps = tmp_path / "out", 0
    for change in itertools.count():
        import_dataset(rollout(1), out, force=True)
        is_killed = is_killed_at(change, lambda: import_dataset(rollout(2), out, force=True))
        gaps += not out.exists()
        with pytest.raises(FileExistsError):
            import_dataset(rollout(3), out)
        assert len(open_recording(out)) in (1, 2) and os.listdir(tmp_path) == ["out"]
        if not is_killed:
            break
    assert gaps == 1


def test_a_failed_move_keeps_what_was_to_be_replaced(tmp_path, monkeypatch):
    def refuse(draft, target):
        raise PermissionError("in use")

    import_dataset(rollout(1), tmp_path / "out")
    monkeypatch.setattr(drafts, "_exchange", lambda first, second: False)
    monkeypatch.setattr(drafts, "replace", refuse)
    with pytest.raises(PermissionError):
        import_dataset(rollout(2), tmp_path / "out", force=True)
    assert len(open_recording(tmp_path / "out")) == 1 and os.listdir(tmp_path) == ["out"]


def test_an_output_that_appears_meanwhile_is_kept_and_so_is_a_live_draft(original, tmp_path):
    def rival(done, total):
        if not (tmp_path / "a.csv").exists():
            export(recording(original)[:1], tmp_path / "a.csv")
            assert len(hidden(tmp_path)) == 2

    with pytest.raises(FileExistsError):
        export(recording(original), tmp_path / "a.csv", progress=rival)
    assert len((tmp_path / "a.csv").read_text().splitlines()) == 4 and not hidden(tmp_path)
