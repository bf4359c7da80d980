"""Many writers in one run: workers, ranks and machines."""

import errno
import fcntl
import json
import multiprocessing
import os
import socket
import sys
from contextlib import suppress
from functools import partial

import pytest
from torchrl.envs import ParallelEnv

from recordkit import CSVLogger, MultiLogger, TensorboardLogger, open_run, record
from recordkit._base import journal, leases
from recordkit.runs import folder as run_folder
from tests.support.gym_painted import GymPainted, play
from tests.support.painted import Painted
from tests.support.processes import eventually, python, started

FORK = multiprocessing.get_context("fork")


def make_worker(target):
    return record(Painted(4, pixels=None), target, video=False)


@pytest.mark.parametrize("target", ["folder", "logger", "client"])
def test_four_workers_make_one_curve(tmp_path, target):
    service = "process" if target == "client" else "direct"
    with CSVLogger("run", tmp_path, service_backend=service) as logger:
        given = logger.run_dir if target == "folder" else logger.client()
        env = ParallelEnv(4, partial(make_worker, given), mp_start_method="fork")
        env.rollout(128, break_when_any_done=False), env.close()
    run = open_run(logger.run_dir)
    assert run.scalars("train/return")[0].max() == 512 and not run.restarts
    episodes = run.recordings("train")
    assert [len(episodes.where(f"writer == {index}")) for index in range(4)] == [32] * 4
    assert run.status == "finished"


def test_a_forked_child_is_a_writer_of_its_own(logger):
    env = record(GymPainted(5), logger, video=False)
    env.reset(), [env.step(0) for _ in range(5)], env.dump()
    child = FORK.Process(target=play, args=(env, 10))
    child.start(), child.join(), play(env, 5)
    run = open_run(logger.run_dir)
    assert run.scalars("train/return")[0].tolist() == [5, 10, 15, 20]
    assert sorted(it.writer for it in run.recordings("train")) == [0, 0, 1, 1]


def test_a_logger_whose_copies_write_first_still_owns_the_status(tmp_path):
    def work():
        play(record(GymPainted(5), logger, video=False), 5)

    for outcome in ("finished", "failed"):
        with suppress(ZeroDivisionError), CSVLogger("run", tmp_path) as logger:
            child = FORK.Process(target=work)
            child.start(), child.join()
            assert open_run(logger.run_dir).status == "running"
            1 / (outcome == "finished")
        assert open_run(logger.run_dir).status == outcome
    assert len(open_run(logger.run_dir).restarts) == 1


RANKS = """
import sys, torch.distributed as distributed, recordkit
from tests.support.gym_painted import GymPainted, play

distributed.init_process_group("gloo")
rank = distributed.get_rank()

def train(target, **options):
    env = recordkit.record(GymPainted(5, rank), target, overlay=False, **options)
    env.reset(), distributed.barrier(), play(env, 10), distributed.barrier()

for start_step in (None, None, 5):
    train("shared", hparams={"seed": rank}, start_step=start_step)
train(f"own{rank}")
for _ in range(2):
    with recordkit.TensorboardLogger("board", ".", if_exists="new") as logger:
        distributed.barrier()
        logger.log_scalar("loss", rank), train(logger.with_prefix("a"))
    distributed.barrier()
distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_every_rank_records_under_torchrun(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = "import runpy, sys; sys.argv.pop(sys.argv.index(sys.executable)); runpy.run_module('torch.distributed.run', run_name='__main__')"
    torchrun = [
        sys.executable,
        "-c",
        launch,
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    python(RANKS, tmp_path, prefix=torchrun, GLOO_SOCKET_IFNAME="lo")
    run = open_run(tmp_path / "shared")
    steps = run.scalars("train/return")[0].reshape(3, 4)
    assert steps.max(1).tolist() == [20, 40, 25] and steps.min(1).tolist() >= [5, 25, 10]
    assert [step for step, _ in run.restarts] == [20, 5] and run.hparams == {"seed": 0}
    episodes = run.recordings("train")
    assert len(episodes) == 12 and all(it.rank == it["observation"][0, 0] for it in episodes)
    assert len(open_run(tmp_path / "own1").recordings("train")) == 2
    assert sorted(path.name for path in tmp_path.glob("board*")) == ["board", "board_2"]
    for run in map(open_run, tmp_path.glob("board*")):
        assert run.scalars("loss")[1].tolist() == [0] and run.status == "finished"
        assert sorted(run.scalars("a/train/return")[1]) == [7.5, 7.5, 12.5, 12.5]
        assert sorted(it.rank for it in run.recordings("a/train")) == [0, 0, 1, 1]
        assert len(run.clips("a/train")) == 2


def test_a_rank_that_is_ahead_takes_a_new_folder_for_its_next_seed(tmp_path, monkeypatch):
    def on_rank(rank):
        monkeypatch.setenv("RANK", str(rank)), monkeypatch.setenv("WORLD_SIZE", "2")
        return CSVLogger("run", tmp_path, if_exists="new")

    slow, quick = on_rank(0), on_rank(1)
    quick.close()
    ahead = on_rank(1)
    slow.close()
    assert [it.exp_name for it in (slow, quick, ahead, on_rank(0))] == ["run"] * 2 + ["run_2"] * 2


def test_outputs_that_share_a_folder_write_each_value_once(tmp_path):
    with MultiLogger().add(CSVLogger("a", tmp_path), include="x") as logger:
        logger.add(TensorboardLogger("a", tmp_path))
        logger.log_metrics({"x": 1, "y": 2}), logger.log_histogram("x", [1])
    run = open_run(tmp_path / "a")
    assert [run.scalars(name)[1].tolist() for name in "xy"] == [[1], [2]]
    assert len(run.histograms("x")) == 1


# An imitation of another machine: a process whose leases have another machine's name.
ELSEWHERE = """
import sys, recordkit
from recordkit._base import leases
from tests.support.gym_painted import GymPainted

leases.machine, leases.BEAT_SECONDS = lambda: "0" * 12, 0.05
logger = recordkit.CSVLogger("run", ".")
env = recordkit.record(GymPainted(5), logger, video=False, start_step=100)
env.reset(), [env.step(0) for _ in range(5)], env.dump()
print(flush=True)
for _ in sys.stdin:
    print(len(logger._writer.neighbours), flush=True)
"""


def test_a_writer_on_another_machine_is_joined_and_appends_take_a_lock(tmp_path, monkeypatch):
    locks = []
    monkeypatch.setattr(
        run_folder, "locked", lambda path: locks.append(path.name) or leases.locked(path)
    )
    with started(ELSEWHERE, tmp_path) as other:
        other.stdout.readline()
        logger = CSVLogger("run", tmp_path)
        logger.log_scalar("x", 1), print(file=other.stdin, flush=True)
        assert other.stdout.readline() == "1\n"
        play(record(GymPainted(5), logger, video=False, start_step=100), 5)
    run = open_run(logger.run_dir)
    assert run.scalars("train/return")[0].tolist() == [105, 110] and not run.restarts
    assert locks.count("scalars") == 2


@pytest.mark.parametrize("number", [errno.ENOLCK, 524, errno.ENOSYS])
def test_a_restart_on_another_machine_without_flock(tmp_path, monkeypatch, number):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    with started(ELSEWHERE, tmp_path) as other:
        other.stdout.readline()
    monkeypatch.setattr(fcntl, "flock", refuse), monkeypatch.setattr(fcntl, "lockf", refuse)
    monkeypatch.setattr(leases, "BEAT_SECONDS", 0.01)
    play(record(GymPainted(5), tmp_path / "run", video=False), 5)
    run = open_run(tmp_path / "run")
    assert run.scalars("train/return")[0].tolist() == [105, 110]
    assert [step for step, _ in run.restarts] == [105] and run.status == "finished"


def test_the_counts_of_a_run_of_format_2_are_taken_up(tmp_path):
    (tmp_path / ".counts").mkdir(), (tmp_path / "run.json").write_text("{}")
    for name, tag, position in (("a", "train", [70, 3]), ("b", None, [90, 0])):
        saved = {"position": position, "tag": tag, "origin": [0, 0], "started": 1.0}
        (tmp_path / f".counts/{name}.json").write_text(json.dumps(saved))
    play(record(GymPainted(5), tmp_path, video=False), 5)
    [episode] = open_run(tmp_path).recordings("train")
    assert (episode.global_step, episode.number, open_run(tmp_path).restarts[0][0]) == (70, 3, 90)


def count_up(path):
    for _ in range(100):
        with leases.locked(path):
            path.write_text(str(int(path.read_text()) + 1))


def test_a_lock_excludes_other_processes_and_outlives_no_holder(tmp_path):
    def hold_and_die():
        with leases.locked(path):
            os._exit(0)

    (path := tmp_path / "count").write_text("0")
    workers = [
        FORK.Process(target=hold_and_die),
        *(FORK.Process(target=count_up, args=[path]) for _ in range(4)),
    ]
    [each.start() for each in workers], [each.join() for each in workers[::-1]]
    count_up(path)
    assert path.read_text() == "500" and os.listdir(tmp_path) == ["count"]


def test_when_a_lease_is_alive(tmp_path):
    def lease(machine, pid, age=None):
        path = tmp_path / f".x.{machine}-{pid}-00000000.lease"
        path.touch(), age is None or os.utime(path, (age, age))
        return leases.is_alive(path)

    here, there = leases.machine(), "0" * 12
    assert lease(here, os.getppid()) and lease(there, 1)
    assert not lease(here, os.getppid(), 1)  # That process was born since, with the same id.
    assert not lease(there, 1, 1) and not lease(here, os.getpid())
    own = leases.Lease(tmp_path / "y").take()
    os.utime(own.path, (1, 1))
    eventually(lambda: leases.touched(own.path) > 1)


def test_a_log_with_a_torn_tail(tmp_path):
    (path := tmp_path / "log").write_bytes(b'{"a": 1}\n{"a": ')
    follower = journal.Follower(path)
    is_another, lines = follower.read_on()
    assert is_another and list(lines) == [{"a": 1}]
    journal.append_line(path, {"a": 2})
    is_another, lines = follower.read_on()
    assert not is_another and list(lines) == [{"a": 2}]
    path.write_bytes(b'{"a": 3}')  # As an editor may save it.
    journal.append_line(path, {"a": 4})
    assert list(journal.read_lines(path)) == [{"a": 3}, {"a": 4}]
