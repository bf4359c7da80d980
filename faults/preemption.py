"""A job under a rolling budget is preempted again and again, while its MLflow server comes and goes.

python -m faults.preemption [MINUTES]
"""

import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import recordkit
from recordkit.loggers.sync import sync
from recordkit.reading.verify import missing_files, verify
from tests.support.gym_painted import vector
from tests.support.mlflow_server import MlflowServer
from tests.support.painted import read

BUDGET = 100_000_000
ROLLING = {"max_bytes": BUDGET, "on_full": "drop_oldest", "compress": False}
FORK = multiprocessing.get_context("fork")


def work(run, tag, uri, journal):
    """Notes in ``journal`` each value, finished episode and label that was acknowledged."""
    logger = recordkit.MLFlowLogger("run", uri, log_dir=run.parent) if uri else run
    env = vector("SAME_STEP", [20, 31], has_pixels=True)
    when = recordkit.Every.episodes(10)
    env = recordkit.record(env, logger, tag=tag, when=when, **ROLLING)
    env.reset()
    with open(journal, "a", buffering=1) as notes:
        for turn in itertools.count():
            name = f"{os.getpid()}-{turn}"
            if turn % 300 == 20:
                recordkit.label(env, [0], name=name)
            ended = sum(int(env.step(np.zeros(2, int))[2].sum()) for _ in range(25))
            env.dump()
            notes.write(f"{tag} {ended}\n" + f"label {name}\n" * (turn % 300 == 20))
            if uri:
                value = random.SystemRandom().random()
                logger.log_scalar("value", value)
                notes.write(f"value {value}\n")
            time.sleep(0.05)


def folder_size(run):
    total = 0
    for folder, _, names in os.walk(run):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.stat(os.path.join(folder, name)).st_size
    return total


def soak(run, server, journal, seconds):
    def start():
        jobs = [("train", server.uri), ("other", None)]
        processes = [FORK.Process(target=work, args=(run, *job, journal)) for job in jobs]
        return [each.start() or each for each in processes]

    def preempt(blow):
        [os.kill(each.pid, blow) for each in workers], [each.join(60) for each in workers]
        assert [each.exitcode for each in workers] == [-blow] * 2

    workers, faults, largest, live = start(), Counter(), 0, None
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for _ in range(random.randrange(20, 60)):
            time.sleep(0.2)
            largest = max(largest, folder_size(run))
        assert all(each.is_alive() for each in workers), "a worker died by itself"
        live = (live or recordkit.open_run(run).recordings("train")).refresh()
        assert set(live.where("end = terminated").values("length")) <= {20, 31}
        faults[fault := random.choice(["SIGKILL", "SIGTERM", "server"])] += 1
        if fault == "server":
            server.kill() if server.pid else server.start()
        else:
            preempt(getattr(signal, fault))
            workers = start()
    time.sleep(5), preempt(signal.SIGKILL)
    print(f"Faults: {dict(faults)}. The folder reached {largest / BUDGET:.1%} of its budget.")
    assert 0.8 * BUDGET < largest <= 1.1 * BUDGET


def check(folder, server, journal):
    run, notes = recordkit.open_run(folder), [line.split() for line in journal.open()]
    labels = set()
    for tag in ("train", "other"):
        episodes = run.recordings(tag)
        assert (np.diff(run.scalars(f"{tag}/return")[0]) >= 0).all(), "a step count went back"
        for env in (0, 1):
            own = episodes.filter(env=env).sort("time")
            assert (np.diff([own.values("step"), own.values("number")]) > 0).all()
        for each in episodes:
            assert read(each.read(("next", "pixels"), -1))[::2] == (each.env, each.length)
        dropped = sum(it.get("episodes", 0) for it in run.dropped if f"/{tag}/" in it["path"])
        assert dropped + len(episodes) >= sum(int(count) for kind, count in notes if kind == tag)
        assert not verify(episodes.path).damage
        labels.update(episodes.labels.get("name", ()))
        print(f"{tag}: {len(episodes):,} episodes are left, and {dropped:,} were dropped")
    assert {name for kind, name in notes if kind == "label"} <= labels and not missing_files(folder)
    server.start(), sync(folder)
    client = server.client()
    [sent] = client.search_runs([client.get_experiment_by_name("run").experiment_id])
    steps, values = zip(*server.points(sent.info.run_id, "value"), strict=True)
    acknowledged = {float(value) for kind, value in notes if kind == "value"}
    assert len(set(steps)) == len(steps) and acknowledged <= set(values)
    assert acknowledged <= set(run.scalars("value")[1]) and sent.info.status == "FAILED"
    print(f"{len(acknowledged):,} values arrived once each, over {len(run.restarts)} restarts.")


if __name__ == "__main__":
    os.environ.update(RECORDKIT_QUIET="1", MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="1")
    import mlflow  # noqa: F401 - once, and not in each worker

    warnings.simplefilter("ignore"), random.seed(0)
    with (
        tempfile.TemporaryDirectory() as name,
        contextlib.closing(MlflowServer(Path(name))) as host,
    ):
        host.start(), host.client().search_experiments()
        paths = Path(name, "run"), host, Path(name, "journal")
        soak(*paths, 60 * float(sys.argv[1] if sys.argv[1:] else 10))
        check(*paths)
