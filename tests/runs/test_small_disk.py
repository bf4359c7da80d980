"""A recorder leaves room for a checkpoint, and a full disk never ends the training."""

import errno
import itertools
import shutil
import tempfile
import warnings

import gymnasium
import numpy as np
import pytest

from recordkit import CSVLogger, FormatError, InputError, open_run, record
from recordkit._base import disk as disks
from recordkit.reading.verify import missing_files, verify
from recordkit.runs import pruning
from recordkit.runs.dropping import make_room
from recordkit.store.files import Folder
from tests.service.isolated import run_isolated
from tests.support.disks import fill, hidden, on_small_disk
from tests.support.gym_painted import GymPainted
from tests.support.processes import cli, eventually
from tests.support.truth import recording
from tests.support.warned import our_messages


class Noisy(GymPainted):
    """Its observations have ``size`` numbers, and its pictures don't compress."""

    def __init__(self, size):
        super().__init__(20)
        self.observation_space = gymnasium.spaces.Box(0, 20, (size,))

    def _observe(self):
        return np.full(self.observation_space.shape, self.steps, np.float32)

    def render(self):
        return self.np_random.integers(0, 256, (64, 64, 3), np.uint8)


def train(env, episodes):
    for _ in range(episodes):
        env.reset()
        while not env.step(0)[2]:
            pass
        env.dump()


@pytest.fixture
def said(recwarn):
    """Counts the warnings that have these words."""
    warnings.simplefilter("always")
    return lambda words: sum(words in str(warning.message) for warning in recwarn)


@pytest.mark.parametrize("service", [None, "process"])
def test_by_default_a_checkpoint_still_fits(tmp_path, said, service):
    def job(disk):
        logger = service and CSVLogger("run", disk, service_backend=service)
        env = record(Noisy(10_000), logger or disk / "run")
        train(env, 60), env.close(), logger and logger.close()
        (disk / "checkpoint").write_bytes(bytes(7 << 20))
        run, episodes = open_run(disk / "run"), recording(disk / "run")
        assert said("no more episodes are stored") == 1 and not said("is full")
        assert len(run.scalars("train/return")[0]) == 60 and not run.dropped
        assert 25 < len(episodes) < 32
        assert episodes.values("number").tolist() == list(range(len(episodes)))
        report = verify(episodes.path)
        assert not report.damage + report.unclosed

    on_small_disk(job, tmp_path, "32m")


@pytest.mark.parametrize("video_format", ["mp4", "memmap"])
def test_clips_stop_too(tmp_path, said, video_format):
    def job(disk):
        logger = CSVLogger("run", disk, video_format)
        env = record(Noisy(1), logger, episodes=False, when=None, overlay=False)
        train(env, 50), env.close(), logger.close()
        assert shutil.disk_usage(disk).free > 400_000 and said("no more clips are stored") == 1
        run = open_run(disk / "run")
        clips = [clip for _, clip in run.clips("train")]
        assert 3 < len(clips) < 50 == len(run.scalars("train/return")[0])
        assert all(len(list(clip.frames())) == clip.info["frames"] for clip in clips)
        assert not hidden(disk) and not list(disk.rglob("*.partial.*"))

    on_small_disk(job, tmp_path, "2m")


@pytest.mark.slow
def test_over_ray_it_is_the_services_disk_that_counts(tmp_path):
    run_isolated(
        """
        from tests.service.isolated import enter
        enter()
        import os, shutil, subprocess, warnings, ray
        from recordkit import CSVLogger, RayLogger, open_run, record
        from tests.runs.test_small_disk import Noisy, train

        os.mkdir("disk")
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", "disk"], check=True)
        ray.init(num_cpus=1, object_store_memory=100 << 20, include_dashboard=False)
        try:
            with RayLogger(CSVLogger, "run", os.path.abspath("disk"), "memmap") as owner:
                with warnings.catch_warnings(record=True, action="always") as caught:
                    env = record(Noisy(10_000), owner.client(), when=None, overlay=False)
                    train(env, 30), env.close()
        finally:
            ray.shutdown()
        assert sum("nearly full" in str(warning.message) for warning in caught) == 2
        run = open_run("disk/run")
        assert len(run.scalars("train/return")[0]) == 30 and len(run.recordings("train")) > 8
        assert shutil.disk_usage("disk").free > 3 << 20
        """,
        tmp_path,
    )


def test_another_program_fills_the_disk_and_frees_it(tmp_path, said):
    def job(disk):
        def is_recording_again():
            train(env, 1)
            _, clip = open_run(run).clips("train")[-1]
            return min(recording(run)[-1].number, clip.info["number"]) > 21

        run = disk / "run"
        env = record(Noisy(1000), run, when=None)
        train(env, 2)
        ballast = fill(disk)
        train(env, 20)
        assert said("The disk or your quota is full") == 1
        ballast.unlink(), eventually(is_recording_again)
        fill(disk), train(env, 2), env.close()
        episodes = recording(run)
        assert episodes[:2].stored_steps.tolist() == [20, 20] and not verify(episodes.path).damage
        for episode in episodes:
            assert episode["next", "observation"][:, 0].tolist() == (episode.steps + 1).tolist()
        assert not missing_files(run) and len(list(episodes.path.iterdir())) < 5

    on_small_disk(job, tmp_path, "32m")


def test_a_disk_that_fills_before_the_first_step(tmp_path, said):
    def job(disk):
        env = record(Noisy(1000), disk / "run", when=None)
        fill(disk), train(env, 3), env.close()
        assert said("nearly full") == 2

    on_small_disk(job, tmp_path, "4m")


def test_prune_frees_a_full_disk_with_one_labelled_episode(tmp_path):
    def job(disk):
        run = disk / "run"
        env = record(Noisy(10_000), run, video=False)
        train(env, 10), env.close()
        episode = recording(run)[4]
        episode.label(good=True), fill(disk)
        assert shutil.disk_usage(disk).free == 0
        result = cli("prune", run, "--max-bytes", "0", "--yes")
        assert result.returncode == 0, result.stderr
        assert shutil.disk_usage(disk).free > 7e6
        assert not hidden(disk) and not list(tmp_path.glob("tmp/*"))
        [kept] = recording(run)
        assert (kept.id, kept.labels) == (episode.id, {"good": True})
        assert kept["observation"][:, 0].tolist() == list(range(20))
        assert [entry["episodes"] for entry in open_run(run).dropped] == [9]
        assert not any(path.is_symlink() for path in kept.path.iterdir())

    on_small_disk(job, tmp_path, "32m")


def test_with_no_room_anywhere_prune_says_what_it_needs_and_loses_nothing(tmp_path):
    def job(disk):
        env = record(Noisy(1000), disk / "run", video=False)
        train(env, 2), env.close(), recording(disk / "run")[0].label(good=True), fill(disk)
        tempfile.tempdir = str(disk)
        with pytest.raises(OSError, match="Set TMPDIR"):
            pruning.carry_out(pruning.plan(disk / "run", pruning.Rule(max_bytes=0)))
        assert recording(disk / "run").stored_steps.tolist() == [20, 20] and not hidden(disk)

    on_small_disk(job, tmp_path, "4m")


def test_spared_episodes_leave_a_full_disk_only_by_prune_and_come_back(tmp_path):
    def job(disk):
        def prune():
            pruning.carry_out(pruning.plan(run, pruning.Rule(max_bytes=0)))

        run = disk / "run"
        env = record(Noisy(1000), run, video=False)
        train(env, 3), env.close(), recording(run)[0].label(good=True), fill(disk)
        assert not make_room(run, 100_000).is_full and len(recording(run)) == 3
        assert not list(tmp_path.glob("tmp/*"))
        mapped = recording(run)[0]["next", "observation"]  # It holds on to the file's room.
        with pytest.raises(OSError, match="moves them back"):
            prune()
        assert np.array_equal(recording(run)[0]["next", "observation"], mapped)
        [refuge] = tmp_path.glob("tmp/*")
        refuge.rename(tmp_path / "another machine")
        with pytest.raises(FormatError, match="not on this machine"):
            recording(run)
        (tmp_path / "another machine").rename(refuge)
        del mapped
        prune()
        assert [episode.labels for episode in recording(run)] == [{"good": True}]
        assert not refuge.exists()

    on_small_disk(job, tmp_path, "4m")


def episodes_of(env, count):
    for _ in range(count):
        env.reset(), env.step(0), env.dump()


def test_a_quota_is_tried_ever_more_rarely(tmp_path, monkeypatch):
    """An imitation: the disk shows room, and refuses every write."""
    clock, attempts = itertools.count(), []

    def refuse(*arguments):
        attempts.append(None)
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(disks, "time", type("Clock", (), {"monotonic": lambda: next(clock) / 2}))
    env = record(GymPainted(1), tmp_path, video=False)
    with (
        monkeypatch.context() as patch,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        patch.setattr(Folder, "write", refuse)
        episodes_of(env, 100)
    [message] = our_messages(caught)
    assert "quota" in message and 3 < len(attempts) < 9
    episodes_of(env, 200), env.close()
    assert recording(tmp_path)[-1].number == 299
    assert len(open_run(tmp_path).scalars("train/return")[0]) == 300


def test_the_reserve(monkeypatch):
    assert [disks.reserve_bytes(size) for size in (1 << 30, 1 << 40)] == [1 << 28, 4 << 30]
    monkeypatch.setenv("RECORDKIT_RESERVE_BYTES", "30000000000")
    assert disks.reserve_bytes(1 << 40) == 3 * 10**10
    monkeypatch.setenv("RECORDKIT_RESERVE_BYTES", "30GB")
    with pytest.raises(InputError, match="RECORDKIT_RESERVE_BYTES must be a whole number"):
        disks.reserve_bytes(1 << 40)
