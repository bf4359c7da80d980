"""A recording of many shards, and what a rolling budget costs."""

from benchmarks.harness import in_new_process, medians, report, scratch, timed  # isort: skip

import shutil
from pathlib import Path

import gymnasium
import numpy as np

import recordkit

SHARDS = 2000


def _open(path):
    open_recording, opened = recordkit.open_recording, []
    seconds = timed(lambda: opened.append(open_recording(path)))
    small = [file for file in path.glob("*/*") if file.suffix in (".json", ".jsonl", ".log")]
    floor = timed(lambda: [file.read_bytes() for file in small])
    return seconds, timed(opened[0].refresh), floor


def many_shards():
    for is_killed in (False, True):
        with scratch() as folder:
            env = recordkit.record(gymnasium.make("CartPole-v1"), f"{folder}/one", video=False)
            env.reset(seed=0)
            for _ in range(205):
                if any(env.step(0)[2:4]):
                    env.reset()
            env.dump() if is_killed else env.close()
            [shard] = Path(folder).glob("one/episodes/train/*.shard")
            for number in range(SHARDS):
                shutil.copytree(shard, f"{folder}/many/{number:04}.shard")
            seconds, again, floor = medians(
                {0: lambda: in_new_process(_open, Path(folder, "many"))}
            )[0]
        kind = f"{SHARDS:,} {'killed' if is_killed else 'closed'} shards"
        figures = f"{seconds:.2f} s; reading their headers, keys and commits, {floor:.2f} s"
        report(f"Opening {kind}", figures, "under 1 s", seconds < 1)
        report(
            "A refresh() that finds nothing", f"{again * 1e3:.1f} ms", "under 50 ms", again < 0.05
        )


def budget():
    """1 GB goes through a budget of a fifth of that."""
    states = np.random.default_rng(0).random((101, 256, 100), np.float32)
    states[-1] = states[0]
    done = (np.arange(100)[:, None] + np.arange(256)) % 20 == 19
    outputs = {"observation": states[1:], "reward": states[1:, :, 0], "done": done}

    def seconds(**options):
        with scratch() as folder:
            recorder = recordkit.LoopRecorder(folder, 256, "none", stats=False, **options)
            rollout = {"observation": states[:-1], "next": outputs}
            return timed(lambda: ([recorder.add(rollout) for _ in range(100)], recorder.close()))

    plain, rolling = medians(
        {0: seconds, 1: lambda: seconds(max_bytes=200_000_000, on_full="drop_oldest")}
    ).values()
    report("1 GB through a budget of 200 MB", f"{rolling:.2f} s; with no budget, {plain:.2f} s")


if __name__ == "__main__":
    many_shards(), budget()
