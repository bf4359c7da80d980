"""48-float states and 8-float actions, beside a per-step write into a memmap replay buffer."""

from benchmarks.harness import added, extra_memory, in_new_process, medians, report, scratch, timed  # isort: skip

import os
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torchrl.data import LazyMemmapStorage, ReplayBuffer

import recordkit
from benchmarks.envs import GymPlayback, Hook, Playback, drive, driver, turn, with_transforms
from recordkit import Keep


def states(batch, length=200):
    return Playback("observation", torch.randn(8, *batch, 48), batch, length)


def buffer_hook(folder, size):
    buffer = ReplayBuffer(storage=LazyMemmapStorage(size, scratch_dir=folder))

    def write(given, output):
        step = given.copy().set("next", output)
        buffer.extend(step) if step.batch_size else buffer.add(step)

    return Hook(write)


class BareHook(Hook):
    """Copies and writes the action before the env steps, and the env's results after."""

    def __init__(self, folder, size):
        super().__init__(lambda given, output: self.write(output.values()))
        self.file = open(Path(folder, "bare"), "wb")  # noqa: SIM115

    def _inv_call(self, tensordict):
        self.write([tensordict["action"]])
        return tensordict

    def write(self, tensors):
        for tensor in tensors:
            self.file.write(tensor.clone().numpy())


MAKERS = {
    "none": lambda folder, size: Hook(),
    "ours": lambda folder, size: recordkit.TensorDictRecorder(folder),
    "buffer": buffer_hook,
    "bare": BareHook,
}


def added_per_step(batch, steps, turns, makers=MAKERS):
    """In µs."""
    with scratch() as folder:
        jobs, size = {}, steps * turns * int(np.prod(batch))
        for who, make in makers.items():
            Path(folder, who).mkdir()
            env = with_transforms(states(batch), make(Path(folder, who), size))
            jobs[who] = partial(turn, env, driver(env), steps)
        return added(jobs, turns)


def gym_per_step(wrap, steps=4000):
    with scratch() as folder:
        os.environ["MINARI_DATASETS_PATH"] = folder
        env, action = wrap(GymPlayback(length=200), folder), np.zeros(8, np.float32)

        def play():
            env.reset()
            for _ in range(steps):
                if env.step(action)[2]:
                    env.reset()
            env.close()

        return timed(play) / steps * 1e6


def record_episodes(folder, count, lanes=4096):
    """Episodes of one step each, with random returns."""
    env = states((lanes,), length=1)
    env.values = torch.zeros(1, lanes, 48).unbind()
    randomise = Hook(lambda _, output: output.set("reward", torch.randn(lanes, 1)))
    env = with_transforms(env, randomise, recordkit.TensorDictRecorder(folder, in_keys=["reward"]))
    drive(env, -(-count // lanes)), env.close()


def find_worst(folder):
    open_recording = recordkit.open_recording
    return timed(lambda: open_recording(folder).worst().total_reward)


def writer_memory(steps):
    with extra_memory() as peak, scratch() as folder:
        drive(with_transforms(states((4096,)), recordkit.TensorDictRecorder(folder)), steps)
    return peak[0]


def main():
    import minari

    from recordkit.gym import RecordEpisodes

    threads = torch.get_num_threads()
    for batch, steps, target, own_threads in (
        ((), 1000, 0.25, threads),
        ((64,), 300, 0.3, threads),
        ((4096,), 60, 0.6, threads),
        ((4096,), 60, 0.6, 1),  # This leaves a core for the recorder, as a larger machine would.
    ):
        torch.set_num_threads(own_threads)
        times = added_per_step(batch, steps, 25)
        share = times["ours"] / times["buffer"]
        figures = (
            "ours {ours:.0f} µs, ReplayBuffer {buffer:.0f} µs, a bare copy and write {bare:.0f} µs"
        )
        report(
            f"Time added per step, {np.prod(batch):.0f} env(s) with resets, torch on {own_threads} thread(s)",
            f"{share:.2f} of the peer's: {figures.format(**times)}",
            f"at most {target}",
            share <= target,
        )
    torch.set_num_threads(threads)
    best = {"best": lambda folder, size: recordkit.TensorDictRecorder(folder, keep=Keep.best(5))}
    times = added_per_step((256,), 300, 25, {who: MAKERS[who] for who in ("none", "ours")} | best)
    report(
        "Time added per step, 256 envs",
        "keeping the best five {best:.0f} µs, keeping all {ours:.0f} µs".format(**times),
        "at most 1.5 times as much",
        times["best"] <= 1.5 * times["ours"],
    )
    wraps = {
        "none": lambda env, _: env,
        "ours": RecordEpisodes,
        "minari": lambda env, _: minari.DataCollector(env),
    }
    times = medians({who: partial(gym_per_step, wrap) for who, wrap in wraps.items()})
    own, peer = (times[who] - times["none"] for who in ("ours", "minari"))
    report(
        "Time added per step, one Gymnasium env",
        f"ours {own:.0f} µs, Minari's DataCollector {peer:.0f} µs",
    )
    with scratch() as folder:
        record_episodes(folder, 1_000_000)
        seconds = in_new_process(find_worst, folder)
    report(
        "Open a million episodes and find the worst", f"{seconds:.2f} s", "under 1 s", seconds < 1
    )
    short, long = (in_new_process(writer_memory, steps) for steps in (300, 3000))
    report(
        "Writer memory, 4,096 envs",
        f"{short:.0f} MB, and {long:.0f} MB at ten times the steps",
        "flat",
        long < short + 20,
    )


if __name__ == "__main__":
    main()
