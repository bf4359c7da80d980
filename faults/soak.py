"""Four workers record while they and the service are killed, and a real disk fills and frees.

python -m faults.soak [MINUTES]

The disk is a small tmpfs in a mount namespace of its own, so this needs Linux and ``unshare``.
"""

import contextlib
import json
import multiprocessing
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import psutil

import recordkit
from recordkit.reading.verify import verify
from tests.support.painted import Painted, decode, read, total_reward, wrap

LENGTHS = [20, 31]
# After the disk is freed, a recorder stores steps again within this time.
RESUME_SECONDS = 1.5
FORK = multiprocessing.get_context("fork")


def work(client, run, journal):
    """Notes in ``journal`` the steps and values that were acknowledged.

    A full disk is no error to a recorder, so each note of steps says when they were taken.
    """
    recorder = recordkit.TensorDictRecorder(client, compress=["pixels"])
    film = recordkit.VideoRecorder(client, "film", envs=[1], when=recordkit.Every.episodes(20))
    env = wrap(Painted(LENGTHS), recorder, film)
    state = None
    with open(journal, "a", buffering=1) as notes:

        def note(kind, content):
            notes.write(json.dumps([kind, content]) + "\n")

        for value in range(10**9):
            try:
                began, seen = time.time(), []
                state = env.reset() if state is None else state
                for _ in range(25):
                    step, state = env.step_and_maybe_reset(env.rand_action(state))
                    seen += step["next", "observation"].int().tolist()
                recorder.dump()
                note("steps", [began, time.time(), seen])
            except recordkit.ServiceError:
                note("error", "service")
                state = None
            try:
                client.log_scalar(f"run{run}", value, value)
                note("value", value)
            except OSError:  # A full disk, or a dead service.
                note("error", "value")
            time.sleep(0.25)


def check_episode(episode):
    """After a full disk an episode goes on in a new shard, so it may lack some steps."""
    seen, steps = episode["next", "observation"].astype(int).tolist(), episode.steps.tolist()
    env, number, last = seen[-1]
    assert steps == sorted(set(steps)) and steps[-1] == episode.length - 1, episode
    assert seen == [[episode.env, number, step + 1] for step in steps], episode
    assert read(episode.read(("next", "pixels"), -1)) == (env, number % 128, last)
    assert episode.total_reward == total_reward(env, last)


def usage(pid):
    process = psutil.Process(pid)
    # Not the unique set size, which also grows as a forked worker copies its parent's pages.
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6, process.num_threads(), process.num_fds()


def soak(disk, journals, seconds):
    logger = recordkit.CSVLogger("run", disk, service_backend="process", quiet=True)
    folder, ballast = logger.run_dir / "episodes/episodes", disk / "ballast"
    folder.mkdir(parents=True)
    runs, full_times = iter(range(10**9)), []

    def start():
        run = next(runs)
        process = FORK.Process(
            target=work,
            args=(logger.client(), run, journals / str(run)),
            name=str(run),
            daemon=True,
        )
        return process.start() or process

    workers, recording, checked = [start() for _ in range(4)], recordkit.open_recording(folder), 0
    faults, samples, deadline = (
        dict.fromkeys(("worker", "service", "disk"), 0),
        [],
        time.monotonic() + seconds,
    )
    while time.monotonic() < deadline:
        time.sleep(random.uniform(0.5, 3))
        assert all(each.is_alive() for each in workers), "a worker died by itself"
        # The first worker is spared, so that its use of memory can be followed throughout.
        assert time.time() - (journals / "0").stat().st_mtime < 60, "a worker hangs"
        samples.append(
            (*usage(workers[0].pid), *usage(logger._process.pid), *usage(os.getpid())[1:])
        )
        for episode in recording.refresh()[checked:]:
            check_episode(episode)
        checked, fault = len(recording), random.choice(list(faults))
        faults[fault] += 1
        if fault == "worker":
            victim = random.randrange(1, 4)
            workers[victim].kill(), workers[victim].join(), workers[victim].close()
            workers[victim] = start()
        elif fault == "service":
            logger._process.kill(), logger._process.wait(), logger.start()
        else:
            space, filled = os.statvfs(disk), time.time()
            with contextlib.suppress(OSError), ballast.open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, space.f_bavail * space.f_frsize - 8192)
            time.sleep(1)
            ballast.unlink()
            full_times.append((filled, time.time() + RESUME_SECONDS))
    for each in workers:
        each.kill(), each.join()
    logger.close()
    print("Faults:", faults, f"The disk has {shutil.disk_usage(disk).used / 1e6:,.0f} MB in use.")
    return samples, full_times


def read_notes(journal):
    """A kill may have torn the last."""
    return map(json.loads, journal.read_text().split("\n")[:-1])


def check(run_dir, journals, samples, full_times):
    run, steps, counts = recordkit.open_run(run_dir), defaultdict(set), Counter()
    recording = run.recordings("episodes")
    for episode in recording:
        check_episode(episode)
        seen = episode["next", "observation"].astype(int).tolist()
        steps[episode.worker.rpartition(":")[2]].update(map(tuple, seen))
    for journal in journals.iterdir():
        said = defaultdict(list)
        for kind, content in read_notes(journal):
            said[kind].append(content)
        for began, ended, seen in said["steps"]:
            if not any(filled < ended and began < freed for filled, freed in full_times):
                assert set(map(tuple, seen)) <= steps[journal.name], (journal, began)
                counts["checked"] += len(seen)
        assert not said["value"] or set(said["value"]) <= set(run.scalars(f"run{journal.name}")[1])
        counts.update({kind: len(contents) for kind, contents in said.items()})
    assert counts["checked"], "the disk was full whenever a step was taken"
    assert not verify(recording.path).damage
    clips = run.clips("film_env1")
    for _, clip in clips:
        shown = [read(frame)[2] for frame in decode(clip.path)]
        assert shown == list(range(shown[0], shown[0] + len(shown))), clip.path
    # What a killed worker or service could not deliver is kept on purpose. Nothing else may be.
    partial = list(run_dir.rglob("*.partial.*"))
    assert all(path.suffix in (".m4v", ".progress", ".lease") for path in partial), partial
    print(
        f"{sum(map(len, steps.values())):,} steps in {len(recording):,} episodes, with all {counts['checked']:,} that were acknowledged while there was room, and {counts['value']:,} acknowledged values"
    )
    print(
        f"{len(clips)} clips, {len(partial)} files marked as partial, {counts['error']} errors reported"
    )
    names = [
        f"{who} {what}" for who in ("worker", "service") for what in ("MB", "threads", "files")
    ]
    for name, series in zip(
        [*names, "reader threads", "reader files"], zip(*samples, strict=True), strict=True
    ):
        quarter = len(series) // 4
        early, late = (
            statistics.median(series[quarter : 2 * quarter]),
            statistics.median(series[-quarter:]),
        )
        print(f"{name}: {early:.0f} in the second quarter, {late:.0f} in the last")
        assert late <= early * 1.15 + 4, name


def main():
    if "SOAK_FOLDER" not in os.environ:
        with tempfile.TemporaryDirectory() as folder:
            command = [
                "unshare",
                "--mount",
                "--map-root-user",
                sys.executable,
                "-m",
                "faults.soak",
                *sys.argv[1:],
            ]
            sys.exit(subprocess.run(command, env=os.environ | {"SOAK_FOLDER": folder}).returncode)
    disk, journals, scratch = (
        Path(os.environ["SOAK_FOLDER"], name) for name in ("disk", "notes", "tmp")
    )
    disk.mkdir(), journals.mkdir(), scratch.mkdir()
    tempfile.tempdir = os.environ["TMPDIR"] = str(scratch)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2g", "none", disk], check=True)
    warnings.simplefilter("ignore", recordkit.RecordkitWarning), random.seed(0)
    observed = soak(disk, journals, 60 * float(sys.argv[1] if sys.argv[1:] else 20))
    check(disk / "run", journals, *observed)
    assert not psutil.Process().children(recursive=True) and not list(scratch.glob("recordkit*"))
    print("Nothing was lost, and nothing is left behind.")


if __name__ == "__main__":
    main()
