"""One count of steps for a run, however often it is stopped."""

import multiprocessing
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import recordkit
from recordkit import (
    CSVLogger,
    EpisodeStats,
    Every,
    InputError,
    LoopRecorder,
    TensorDictRecorder,
    open_run,
    record,
)
from recordkit.analysis.charts import plot_scalars
from tests.support.gym_painted import GymPainted, play, vector
from tests.support.painted import Painted, run, wrap
from tests.support.processes import python

FORK = multiprocessing.get_context("fork")


def train(target, steps=10, **options):
    play(record(GymPainted(5), target, **{"when": None, "overlay": False} | options), steps)


def steps_of(folder, name="train/return", **options):
    return open_run(folder).scalars(name, **options)[0].tolist()


def starts(folder, tag="train"):
    return [(episode.number, episode.global_step) for episode in open_run(folder).recordings(tag)]


def test_a_second_start_goes_on_from_the_first(tmp_path):
    train(tmp_path), train(tmp_path, 5, tag="eval"), train(tmp_path)
    assert steps_of(tmp_path) == [5, 10, 15, 20] and steps_of(tmp_path, "eval/return") == [5]
    expected = [(0, 0), (1, 5), (2, 10), (3, 15)]
    clips = open_run(tmp_path).clips("train")
    assert starts(tmp_path) == expected == [(clip.info["number"], step) for step, clip in clips]
    assert all(
        len(list(episode.frames())) == 6 for episode in open_run(tmp_path).recordings("train")
    )
    assert [step for step, _ in open_run(tmp_path).restarts] == [10, 10]


def test_it_does_on_every_backend(backend):
    for _ in range(2):
        with backend.make() as logger:
            train(logger, video=False)
    assert sorted(backend.read(logger).scalars["train/length"]) == [
        (5, 5),
        (10, 5),
        (15, 5),
        (20, 5),
    ]
    assert [step for step, _ in open_run(logger.run_dir).restarts] == [10]


def test_recorders_with_tags_of_their_own_and_rollouts(logger):
    first = wrap(Painted(5), EpisodeStats(logger))
    run(first, 5), first.close()
    for _ in range(2):  # The statistics read the episodes' copy, but count from their own end.
        env = wrap(Painted(5), EpisodeStats(logger), TensorDictRecorder(logger))
        run(env, 5), env.close()
        with LoopRecorder(logger, 2, "none") as recorder:
            recorder.add(
                {"next": {"reward": np.ones((3, 2)), "done": np.eye(3)[2, :, None].repeat(2, 1)}}
            )
    assert steps_of(logger.run_dir, "episode/return") == [5, 10, 15]
    assert starts(logger.run_dir, "episodes") == [(0, 0), (1, 5)]
    assert steps_of(logger.run_dir) == [6, 6, 12, 12]


def test_a_schedule_goes_by_the_numbers_that_go_on(tmp_path):
    for _ in range(2):
        train(tmp_path, 20, when=Every.episodes(3), episodes=False, stats=False)
    assert [(step, clip.info["number"]) for step, clip in open_run(tmp_path).clips("train")] == [
        (0, 0),
        (15, 3),
        (30, 6),
    ]


KILLED = """
import os, signal, sys, recordkit
from tests.support.gym_painted import GymPainted
logger = recordkit.get_logger(sys.argv[1], ".", "run")
env = recordkit.record(GymPainted(5), logger, video=False)
env.reset()
for step in range(12):
    if env.step(0)[2]:
        env.reset()
logger.log_scalar("loss", 1), logger.log_histogram("h", [1])
env.dump()
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("kind", ["csv", "tensorboard"])
def test_after_a_kill(tmp_path, kind):
    for _ in range(2):
        assert python(KILLED, tmp_path, kind, check=False).returncode == -signal.SIGKILL
    folder = tmp_path / "run"
    assert steps_of(folder) == [5, 10, 17, 22] and steps_of(folder, "loss") == [0, 1]
    assert starts(folder) == [(0, 0), (1, 5), (2, 10), (3, 12), (4, 17), (5, 22)]
    assert [step for step, _ in open_run(folder).restarts] == [12]
    assert kind != "csv" or [step for step, _ in open_run(folder).histograms("h")] == [0, 1]


def work(folder, opened, first_is_done, is_first):
    logger = CSVLogger(folder.name, folder.parent)
    env = record(GymPainted(5), logger, video=False)
    opened.wait()
    if not is_first:
        first_is_done.wait()
    env.reset(), [env.step(0) for _ in range(5)], env.dump()
    first_is_done.set(), opened.wait(), logger.close()


def test_workers_count_their_frames_together(tmp_path, capfd, monkeypatch):
    monkeypatch.delenv("RECORDKIT_QUIET")
    for resumes in (0, 1):
        events = FORK.Barrier(4), FORK.Event()
        workers = [
            FORK.Process(target=work, args=(tmp_path / "run", *events, not i)) for i in range(4)
        ]
        [worker.start() for worker in workers], [worker.join() for worker in workers]
        assert capfd.readouterr().err.count("Resuming") == 4 * resumes
    steps = steps_of(tmp_path / "run")  # Two who store at one moment may both count the other.
    assert [(min(half), max(half), len(half)) for half in (steps[:4], steps[4:])] == [
        (5, 20, 4),
        (25, 40, 4),
    ]
    assert len(open_run(tmp_path / "run").restarts) == 1
    assert sorted(episode.writer for episode in open_run(tmp_path / "run").recordings("train")) == [
        *range(8)
    ]
    assert not list(tmp_path.rglob("*.lease"))


def test_envs_that_follow_each_other_and_are_never_closed(logger):
    for _ in range(3):
        env = record(GymPainted(5), logger, video=False)
        env.reset(), [env.step(0) for _ in range(5)]
    logger.close()
    assert sorted(steps_of(logger.run_dir)) == [5, 10, 15]


def test_recorders_that_take_turns_share_one_count(logger):
    envs = [record(GymPainted(5), logger, when=None, overlay=False) for _ in range(2)]
    for env in envs * 2:
        env.reset(), [env.step(0) for _ in range(5)], env.dump()
    episodes = open_run(logger.run_dir).recordings("train")
    assert steps_of(logger.run_dir) == [5, 10, 15, 20]
    assert sorted((episode.global_step, episode.writer) for episode in episodes) == [
        (0, 0),
        (5, 1),
        (10, 0),
        (15, 1),
    ]
    assert [step for step, _ in open_run(logger.run_dir).clips("train")] == [0, 5, 10, 15]


@pytest.mark.parametrize("kind", ["csv", "tensorboard"])
def test_resuming_from_an_older_checkpoint(tmp_path, kind):
    for first, count, start_step in ((0, 20, None), (7, 5, 7), (12, 5, None)):
        with recordkit.get_logger(kind, tmp_path, "run") as logger:
            train(logger, count, start_step=start_step, video=False)
            for step in range(first, first + count, 4):
                logger.log_scalar("loss", first, step)
            for step in () if first else (5, 15):  # Names that no later start logs.
                logger.log_scalar("rare", 1, step), train(logger, 5, tag="eval", video=False)
    folder = logger.run_dir
    assert steps_of(folder) == [5, 10, 15, 20, 12, 17]
    assert steps_of(folder, latest_only=True) == [5, 12, 17]
    assert steps_of(folder, "loss", latest_only=True) == [0, 4, 7, 11, 12, 16]
    assert steps_of(folder, "rare", latest_only=True) == [5]
    assert steps_of(folder, "eval/return", latest_only=True) == [5, 10]  # Frames of its own.
    assert [step for step, _ in open_run(folder).restarts] == [7, 12]
    lines = plot_scalars(folder, ["train/return"], latest_only=True).axes[0].lines
    assert [list(line.get_xdata()) for line in lines] == [[5], [12], [17], [7, 7], [12, 12]]


@pytest.mark.parametrize("service", ["direct", "process"])
def test_an_evaluation_lands_at_the_latest_step(tmp_path, service):
    logger = CSVLogger("run", tmp_path, service_backend=service)
    training = record(vector("NEXT_STEP", [9, 9]), logger, video=False)
    evaluation = record(GymPainted(2), logger, tag="eval", global_step="latest", when=None)
    training.reset()
    for _ in range(2):
        [training.step(np.zeros(2, int)) for _ in range(3)]
        evaluation.reset(), evaluation.step(0), evaluation.step(0)
    evaluation.close()
    for step in (499, 500):
        logger.log_scalar("loss", 1, step)
    python(
        """
        import recordkit
        from tests.support.gym_painted import GymPainted, play
        play(recordkit.record(GymPainted(2), "run", tag="eval", global_step="latest"), 2)
        """,
        tmp_path,
    )
    folder = logger.run_dir
    assert (
        steps_of(folder, "eval/return")
        == [6, 12, 500]
        == [step for _, step in starts(folder, "eval")]
    )
    assert [step for step, _ in open_run(folder).clips("eval")] == [6, 12, 500]
    logger.close(), train(folder, 5, tag="eval", global_step="latest")
    assert steps_of(folder, "eval/return")[-1] == 500 and not open_run(folder).restarts


def test_a_run_that_has_no_counts_goes_on_from_its_data(tmp_path):
    play(record(vector("NEXT_STEP", [3, 9]), tmp_path / "copied", video=False), 5)
    shutil.rmtree(tmp_path / "copied/.writers")
    train(tmp_path / "copied", 5, video=False, if_exists="resume")
    assert starts(tmp_path / "copied")[-1] == (2, 10)


def test_a_run_of_the_first_release_can_be_added_to(tmp_path):
    golden = next((Path(__file__).parents[1] / "golden/v1").rglob("index.jsonl")).parent
    folder = shutil.copytree(golden, tmp_path / "run")
    [tag] = open_run(folder).names("recordings")
    old = starts(folder, tag)
    with pytest.raises(InputError, match="the env was 'Painted' and is now 'GymPainted'"):
        train(folder, 5, tag=tag)
    train(folder, 5, tag=tag, if_exists="resume")
    *same, (number, step) = starts(folder, tag)
    assert same == old and number > max(old)[0] and step > max(at for _, at in old)


def test_mistakes(tmp_path):
    with pytest.raises(InputError, match="Drop global_step"):
        train(tmp_path / "a", start_step=3, global_step="latest")
    with pytest.raises(InputError, match="needs a run"):
        TensorDictRecorder(tmp_path, global_step="latest")


def test_a_folder_with_only_the_users_own_files_is_no_restart(tmp_path):
    (tmp_path / "config.yaml").touch()
    for _ in range(2):
        train(tmp_path, 5, video=False)
    assert [step for step, _ in open_run(tmp_path).restarts] == [5]
