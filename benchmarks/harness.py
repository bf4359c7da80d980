"""Timing, memory and reporting."""

import gc
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import psutil

from recordkit._base import lifecycle

os.environ.update(
    RECORDKIT_QUIET="1",
    SDL_VIDEODRIVER="dummy",
    SDL_AUDIODRIVER="dummy",
    PYGAME_HIDE_SUPPORT_PROMPT="1",
    MUJOCO_GL=os.environ.get("MUJOCO_GL", "osmesa"),
    WANDB_MODE="offline",
    WANDB_SILENT="true",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_LOGGING_LEVEL="ERROR",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    RL_LOGGING_LEVEL="ERROR",
)
warnings.simplefilter("ignore")


@contextmanager
def scratch():
    gc.collect()  # A full collection takes 0.1 s, and would otherwise land on one side's clock.
    with tempfile.TemporaryDirectory() as folder:
        yield folder
        lifecycle.close_all()


def report(measure, figures, target=None, is_met=None):
    verdict = "" if target is None else f"  [{target}: {'met' if is_met else 'MISSED'}]"
    print(f"{measure}: {figures}{verdict}", flush=True)


def timed(job):
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def medians(jobs, rounds=3):
    """Each job's median result, with the jobs taking turns so that drift hits all alike."""
    results = [[job() for job in jobs.values()] for _ in range(rounds)]
    return dict(zip(jobs, map(_median, zip(*results, strict=True)), strict=True))


def added(jobs, turns):
    """What each job takes beyond the first: the median difference over many short turns.

    A virtual machine's speed drifts by more than is being measured, but little within a turn.
    """
    results = [[job() for job in jobs.values()] for _ in range(turns)]
    return {
        name: statistics.median(turn[index] - turn[0] for turn in results)
        for index, name in enumerate(jobs)
    }


def _median(results):
    if isinstance(results[0], tuple):
        return tuple(map(statistics.median, zip(*results, strict=True)))
    return statistics.median(results)


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def megabytes(pid=None):
    """Memory that is not backed by a file, since the kernel can drop such pages at will."""
    info = psutil.Process(pid).memory_info()
    return (info.rss - getattr(info, "shared", 0)) / 1e6


@contextmanager
def extra_memory():
    """Yields a list that then holds the peak above the start, in MB, sampled every 5 ms."""
    before, peak, done = megabytes(), [0.0], threading.Event()

    def sample():
        while not done.wait(0.005):
            peak[0] = max(peak[0], megabytes() - before)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield peak
    finally:
        done.set(), thread.join()
