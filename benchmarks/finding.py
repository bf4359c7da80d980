"""Queries, training straight from the files, and copying many short episodes."""

from benchmarks.harness import extra_memory, in_new_process, medians, report, scratch, timed  # isort: skip

import sys
from pathlib import Path

import numpy as np

import recordkit

IDS = ("collector", "traj_ids")
ENVS = 1000


def recorded(folder, steps, length, width):
    """``width``-float states and 8-float actions, in episodes of ``length`` that are staggered."""
    random = np.random.default_rng(0)
    states = random.random((101, ENVS, width), np.float32)
    states[-1] = states[0]  # So that one rollout goes on into the next.
    done = (np.arange(100)[:, None] + np.arange(ENVS)) % length == length - 1
    outputs = {"observation": states[1:], "reward": states[1:, :, 0], "done": done}
    with recordkit.LoopRecorder(folder, ENVS, "none", stats=False) as recorder:
        for _ in range(steps // ENVS // 100):
            recorder.add({"observation": states[:-1], "action": states[1:, :, :8], "next": outputs})
    return Path(folder, "episodes/train")


def _query(path):
    open_recording, found = recordkit.open_recording, []
    with extra_memory() as peak:
        query = "max(next/observation[2]) > 0.999"
        seconds = timed(lambda: found.append(len(open_recording(path).where(query))))
    [largest] = sorted(path.glob("*.shard/*.bin"), key=lambda each: each.stat().st_size)[-1:]
    floor = timed(lambda: np.memmap(largest, np.float32, "r")[2::16].max())
    return seconds, peak[0], floor, found[0], len(open_recording(path))


def query():
    with scratch() as folder:
        path = recorded(folder, 10_000_000, 100, 16)
        seconds, memory, floor, found, count = medians({0: lambda: in_new_process(_query, path)})[0]
    figures = f"{seconds:.2f} s and {memory:.0f} MB, to open it and find {found:,} of {count:,} episodes; numpy's max() of those values, {floor:.2f} s"
    is_met = seconds < 2 and memory < 300
    report("A query on 10 million steps", figures, "under 2 s and 300 MB", is_met)


def _buffer(storage, **options):
    from torchrl.data import ReplayBuffer, SliceSampler

    sampler = SliceSampler(slice_len=16, traj_key=IDS, **options)
    return ReplayBuffer(storage=storage, sampler=sampler, batch_size=256)


def _filled(steps):
    from torchrl.data import LazyMemmapStorage

    storage = LazyMemmapStorage(len(steps))
    _buffer(storage).extend(steps)
    return storage


def _first_batch(path, small):
    _buffer(recordkit.open_recording(small).storage()).sample()  # For the imports.
    with extra_memory() as peak:
        seconds = timed(lambda: _buffer(recordkit.open_recording(path).storage()).sample())
    return seconds, peak[0]


def training():
    with scratch() as folder:
        path = recorded(f"{folder}/large", 1_000_000, 100, 48)
        small = recorded(f"{folder}/small", 100_000, 100, 8)
        episodes = recordkit.open_recording(path)
        steps = episodes.storage()[:1_000_000]
        times = medians(
            {
                "ours": lambda: in_new_process(_first_batch, path, small),
                "memory": lambda: timed(lambda: _buffer(_filled(steps)).sample()),
                "files": lambda: timed(
                    lambda: _buffer(episodes.to_replay_buffer().storage).sample()
                ),
            }
        )
        (seconds, memory), filling = times["ours"], times["memory"]
        figures = f"{seconds * 1e3:.0f} ms and {memory:.0f} MB; filling from memory, {filling:.2f} s, and from the recording, {times['files']:.2f} s"
        is_met = seconds <= filling / 10 and memory < 100
        report("The first batch of a million steps", figures, "1/10, in under 100 MB", is_met)

        storages = {"ours": episodes.storage(), "peer": _filled(steps)}
        for options, count in (({}, 30), ({"cache_values": True}, 200)):

            def rate_of(storage, options=options, count=count):
                buffer = _buffer(storage, **options)
                buffer.sample()
                return lambda: count / timed(lambda: [buffer.sample() for _ in range(count)])

            rates = medians({name: rate_of(each) for name, each in storages.items()}, rounds=9)
            figures = f"{rates['ours']:.0f} a second; LazyMemmapStorage, {rates['peer']:.0f}"
            is_met = rates["ours"] >= rates["peer"]
            report(f"Batches of 16 slices of 16 steps {options or ''}", figures, "as many", is_met)


def copying():
    """The targets are 1/20 of what the first release took for an episode."""
    with scratch() as folder:
        episodes = recordkit.open_recording(recorded(folder, 1_000_000, 10, 8))
        episodes[:9].to_replay_buffer()
        times = medians(
            {
                "to_replay_buffer": lambda: timed(episodes[:].to_replay_buffer),
                "npz": lambda: timed(
                    lambda: recordkit.export(episodes, f"{folder}/a.npz", force=True)
                ),
            }
        )
    for (name, seconds), limit in zip(times.items(), (175, 550), strict=True):
        each = seconds / len(episodes) * 1e6
        figures = f"{each:.1f} µs an episode"
        report(f"{name} of {len(episodes):,} short episodes", figures, f"{limit} µs", each <= limit)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("query", "training", "copying"):
        globals()[name]()
