"""What it costs to leave a recorder switched on."""

from benchmarks.harness import added, medians, report, scratch, timed  # isort: skip

from functools import partial
from pathlib import Path

import torch
import torchrl.record
from torchrl.collectors import Collector
from torchrl.envs import GymEnv

from benchmarks.envs import Hook, Playback, driver, turn, with_transforms
from recordkit import CSVLogger, Every, TensorDictRecorder, VideoRecorder

KINDS = {"VideoRecorder": VideoRecorder, "TensorDictRecorder": TensorDictRecorder}


def pictures():
    return Playback("pixels", torch.randint(256, (8, 84, 84, 3), dtype=torch.uint8), length=200)


def idle(make, calls=100_000):
    """The hooks alone, since a few microseconds would drown in the noise of a whole step."""
    env = with_transforms(pictures(), make())
    step = env.rand_step(env.reset())
    before, after, output = env.transform._inv_call, env.transform._step, step["next"]
    return timed(lambda: [after(before(step), output) for _ in range(calls)]) / calls * 1e6


def collect(make, frames=20_000):
    torch.manual_seed(0)
    with scratch() as folder:
        env = make(folder)
        env.set_seed(0)
        collector = Collector(env, frames_per_batch=1000, total_frames=frames)
        return frames / timed(
            lambda: ([None for _ in collector], collector.shutdown(), env.transform.close())
        )


def armed_and_plain(kind):
    """The µs that each adds to a step, and the bytes of steps and clips that the armed one writes."""
    with scratch() as folder:
        hooks = {
            "none": Hook(),
            "plain": kind(CSVLogger("plain", folder), tag="x"),
            "armed": kind(CSVLogger("armed", folder), tag="x", lookback=200),
        }
        envs = {who: with_transforms(pictures(), hook) for who, hook in hooks.items()}
        times = added({who: partial(turn, env, driver(env), 800) for who, env in envs.items()}, 15)
        envs["armed"].close()
        stored = [*Path(folder).glob("armed/episodes/**/*.*"), *Path(folder).glob("armed/videos/*")]
        written = sum(path.stat().st_size for path in stored)
        return times["armed"], times["plain"], written


def main():
    for name, kind in KINDS.items():
        with scratch() as folder:
            make = partial(kind, CSVLogger("run", folder), tag="x", when=lambda episode: False)
            times = medians({"none": partial(idle, Hook), "ours": partial(idle, make)})
        cost = times["ours"] - times["none"]
        report(
            f"{name} while nothing is due", f"{cost:.1f} µs per step", "at most 10 µs", cost <= 10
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
        armed, plain_time, written = armed_and_plain(kind)
        figures = f"{armed:.0f} µs added per step and {written} bytes written, plain recording {plain_time:.0f} µs"
        report(
            f"{name}, armed flight recorder",
            figures,
            "no more, and nothing",
            armed <= plain_time and not written,
        )


if __name__ == "__main__":
    main()
