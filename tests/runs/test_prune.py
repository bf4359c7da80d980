import os
import signal

import numpy as np
import pytest

from recordkit import export, open_recording, open_run, record
from recordkit.reading.verify import missing_files, verify
from recordkit.runs import pruning
from recordkit.store.files import Folder
from recordkit.store.format import TABLES
from recordkit.store.writer import ShardWriter
from tests.sinks.test_errors import catch_up
from tests.support.disks import at_each_change, in_child
from tests.support.episodes import size
from tests.support.gym_painted import GymPainted, play
from tests.support.processes import cli
from tests.support.truth import recording


@pytest.fixture
def run(tmp_path):
    """Three starts, with two filmed episodes each, of 2, 3 and 4 steps. The first has a label."""
    for length in (2, 3, 4):
        play(record(GymPainted(length), tmp_path / "run", when=None, overlay=False), 2 * length)
    recording(tmp_path / "run")[0].label(verdict="bad")
    return tmp_path / "run"


def left(run):
    assert not missing_files(run)
    names = open_run(run).names("clips")
    clips = [clip.info["number"] for name in names for _, clip in open_run(run).clips(name)]
    episodes = recording(run) if open_run(run).names("recordings") else []
    assert [each.number for each in episodes] == clips
    assert all(len(list(each.frames())) == each.length + 1 for each in episodes)
    return clips


def test_it_only_shows_until_it_is_told_yes(run):
    before, ids = size(run), recording(run).values("id")
    shown = cli("prune", run, "--where", "length = 2 or number = 3").stdout
    assert "add --yes" in shown and "1 labelled" in shown and size(run) == before
    assert shown.splitlines()[2].split()[1:3] == ["2", "2"]
    cli("prune", run.parent, "--where", "length = 2 or number = 3", "--yes")
    assert left(run) == [0, 2, 4, 5] and np.array_equal(
        recording(run).values("id"), ids[[0, 2, 4, 5]]
    )
    assert {each["why"] for each in open_run(run).dropped} == {"prune"}
    cli("prune", run / "episodes/train", "--where", "verdict = bad", "--no-spare", "--yes")
    assert left(run) == [2, 4, 5]


def test_by_size(run):
    limit = size(run) * 3 // 4
    cli("prune", run, "--max-bytes", f"{limit / 1000}kB", "--yes")
    numbers = [each.number for each in recording(run)]
    assert size(run) <= limit and numbers[0] == 0 and 1 not in numbers and numbers[-1] == 5


def test_by_age_and_never_what_is_being_written(run):
    assert "Deleted 0.00" in cli("prune", run, "--older-than", "1h", "--yes").stdout
    live = record(GymPainted(2), run, video=False)
    live.reset(), live.step(0), live.dump()
    for suffix in ("mp4", "progress"):
        (run / f"videos/train.0123abcd.partial.{suffix}").write_bytes(b"x")
    assert "1 episode(s) stay, because" in cli("prune", run, "--older-than", "0s", "--yes").stdout
    live.step(0), live.close()
    assert [(each.number, each.length) for each in recording(run)] == [(0, 2), (6, 2)]
    assert [path.name for path in (run / "videos").iterdir()] == ["train_0.mp4"]


def test_a_killed_writers_clip_goes_at_once_and_an_idle_one_never(tmp_path):
    def film(tag):
        env = record(GymPainted(9), tmp_path, tag=tag, when=None, episodes=False)
        env.reset(), env.step(0), catch_up(env)
        return env

    def killed():
        env = film("killed")
        os.kill(os.getpid(), signal.SIGKILL), env.close()

    assert in_child(killed) == -signal.SIGKILL
    idle = film("idle")
    for path in (tmp_path / "videos").glob("[!.]*"):
        os.utime(path, (0, 0) if "idle" in path.name else None)
    assert len(list(tmp_path.glob("videos/*.partial.m4v"))) == 2
    pruning.carry_out(pruning.plan(tmp_path, pruning.Rule(max_bytes=0)))
    idle.close()
    assert os.listdir(tmp_path / "videos") == ["idle_0.mp4"]


@pytest.mark.parametrize("rule", [{"max_bytes": 0}, {"where": "length = 99"}])
def test_a_shard_that_never_had_a_commit_is_freed_unless_its_writer_lives(run, rule):
    def begin():
        writer = ShardWriter(Folder(run / "episodes/train"), {}, live=True)
        writer.append("steps", np.zeros(9, TABLES["steps"]), {("x",): np.ones((9, 9999))})
        writer.spill()
        return writer

    assert in_child(lambda: (begin(), os.kill(os.getpid(), signal.SIGKILL))) == -signal.SIGKILL
    live = begin()
    assert len(verify(run / "episodes/train").unclosed) == 2
    assert pruning.carry_out(pruning.plan(run, pruning.Rule(**rule))) > 700_000
    assert verify(run / "episodes/train").unclosed == [live.name]


def test_showing_writes_nothing(run):
    def show():
        at_each_change(lambda: os._exit(2))
        assert pruning.plan(run, pruning.Rule(max_bytes=0)).episodes == 5

    assert in_child(show) == 0


def test_it_follows_no_link_and_names_mistakes(run, tmp_path):
    (run / "videos").rename(tmp_path / "elsewhere")
    (run / "videos").symlink_to(tmp_path / "elsewhere")
    cli("prune", run, "--max-bytes", "0", "--yes")
    assert len(list((tmp_path / "elsewhere").iterdir())) == 6
    for arguments, problem in (
        ([], "Say what"),
        (["--older-than", "7"], "as in 7d"),
        (["--where", "lenght>1"], "'length'"),
    ):
        result = cli("prune", run, *arguments, "--yes")
        assert result.returncode == 2 and problem in result.stderr


def test_a_label_set_after_the_plan_spares_the_clip_too(run):
    plan = pruning.plan(run, pruning.Rule(where="length = 3"))
    recording(run)[2].label(verdict="odd")
    pruning.carry_out(plan)
    assert left(run) == [0, 1, 2, 4, 5]


def test_a_spared_episode_reads_the_same_through_what_was_opened_before(run, tmp_path):
    episodes = recording(run)
    spared, untouched = episodes[:1], [episodes[0] for _ in range(3)]
    pruning.carry_out(pruning.plan(run, pruning.Rule(where="length = 2")))
    assert episodes.labels["verdict"].tolist() == ["bad", *[None] * 5]
    assert episodes.where("label.verdict = bad").values("number").tolist() == [0]
    assert untouched[0].stored_steps == 2 and untouched[1].returns
    assert untouched[2]._stored_start()
    copy = open_recording(export(spared, tmp_path / "copy", "recording"))
    assert copy[0].labels == {"verdict": "bad"}
