"""What it costs to leave a recorder switched on."""

from benchmarks.harness import medians, report, scratch, timed  # isort: skip

from functools import partial
from pathlib import Path

import torch
import torchrl.record
from torchrl.collectors import Collector
from torchrl.envs import GymEnv

from benchmarks.envs import Hook, Playback, drive, with_transforms
from recordkit import CSVLogger, Every, TensorDictRecorder, VideoRecorder

KINDS = {"VideoRecorder": VideoRecorder, "TensorDictRecorder": TensorDictRecorder}


def pictures():
    return Playback("pixels", torch.randint(256, (8, 84, 84, 3), dtype=torch.uint8), length=200)


def idle(make, calls=100_000):
    """The hook alone, since a few microseconds would drown in the noise of a whole step."""
    env = with_transforms(pictures(), make())
    step = env.rand_step(env.reset())
    hook, output = env.transform._step, step["next"]
    return timed(lambda: [hook(step, output) for _ in range(calls)]) / calls * 1e6


def collect(make, frames=20_000):
    torch.manual_seed(0)
    with scratch() as folder:
        env = make(folder)
        env.set_seed(0)
        collector = Collector(env, frames_per_batch=1000, total_frames=frames)
        return frames / timed(
            lambda: ([None for _ in collector], collector.shutdown(), env.transform.close())
        )


def stepping(kind, **options):
    with scratch() as folder:
        env = with_transforms(pictures(), kind(CSVLogger("run", folder), tag="x", **options))
        spent = drive(env, 4000) + timed(env.close)
        return spent / 4000 * 1e6, sum(path.stat().st_size for path in Path(folder).rglob("*.*"))


def main():
    for name, kind in KINDS.items():
        with scratch() as folder:
            make = partial(kind, CSVLogger("run", folder), tag="x", when=lambda episode: False)
            times = medians({"none": partial(idle, Hook), "ours": partial(idle, make)})
        added = times["ours"] - times["none"]
        report(
            f"{name} while nothing is due", f"{added:.1f} µs per step", "at most 10 µs", added <= 10
        )

    def sparse(folder):
        recorder = VideoRecorder(CSVLogger("run", folder), "v", when=Every.episodes(100))
        return with_transforms(GymEnv("CartPole-v1", render_mode="rgb_array"), recorder)

    def upstream(folder):
        logger = torchrl.record.CSVLogger("run", folder, "memmap")
        recorder = torchrl.record.VideoRecorder(logger, "v", max_frames=200)
        return with_transforms(GymEnv("CartPole-v1", from_pixels=True, pixels_only=False), recorder)

    def plain(folder):
        return with_transforms(GymEnv("CartPole-v1"), Hook())

    jobs = {
        "plain": partial(collect, plain),
        "ours": partial(collect, sparse),
        "theirs": partial(collect, upstream, 1000),
    }
    speeds = medians(jobs)
    own, peer = speeds["ours"] / speeds["plain"], speeds["theirs"] / speeds["plain"]
    figures = f"ours keeps {own:.0%} of {speeds['plain']:.0f} steps/s, torchrl.record with from_pixels {peer:.0%}"
    report("CartPole under a Collector, one episode in 100", figures, "at least 85%", own >= 0.85)

    for name, kind in KINDS.items():
        times = medians(
            {"plain": partial(stepping, kind), "armed": partial(stepping, kind, lookback=200)}, 5
        )
        (armed, written), plain_time = times["armed"], times["plain"][0]
        figures = f"{armed:.0f} µs per env step and {written} bytes written, plain recording {plain_time:.0f} µs"
        report(
            f"{name}, armed flight recorder",
            figures,
            "no more, and nothing",
            armed <= plain_time and not written,
        )


if __name__ == "__main__":
    main()
