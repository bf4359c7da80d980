"""4,096 envs on a step of about 5 ms. Without a GPU it runs on the CPU, and gives no verdicts.

A TorchRL env has state and 16 cameras of 128x128. A simulator with Isaac Lab's calls has state.
"""

from benchmarks.harness import medians, report, scratch, timed  # isort: skip

import warnings
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
import torchrl.record
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import recordkit
from benchmarks.envs import Hook, with_transforms
from examples.gpu_env import Balls
from tests.support.simulators import IsaacLab2

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
finish = torch.cuda.synchronize if HAS_GPU else lambda: None
STEP_MS, TIMED_STEPS, WATCHED_STEPS = 5, 400, 200


class Filmed(Balls):
    """Draws on every step, so that the baseline pays for the pictures too."""

    def _output(self, done):
        self.latest = self.pictures()
        return super()._output(done)

    def render(self):
        return list(self.latest)


class LongKernels(Filmed):
    """Its time is in a few long kernels, so the host runs far ahead and any wait is dear."""

    def __init__(self, substeps, device):
        super().__init__(device=device)
        self.products, self.ballast = (
            substeps,
            torch.ones(2 * [2048 if HAS_GPU else 256], device=device),
        )

    def _step(self, tensordict):
        for _ in range(self.products):
            self.ballast @ self.ballast
        return super()._step(tensordict)


class Simulator(IsaacLab2):
    """Isaac Lab's calls, with the state, actions and episode lengths of ``Balls``."""

    def __init__(self, substeps, device):
        super().__init__([100 + index % 100 for index in range(4096)], device)
        self.substeps = substeps
        self.state = torch.randn(self.num_envs, 48, device=device)
        self.mixing = torch.randn(48, 48, device=device) / 7
        self.single_observation_space = spaces.Dict(policy=spaces.Box(-np.inf, np.inf, (48,)))
        self.single_action_space = spaces.Box(-1, 1, (8,))
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def observe(self):
        return {"policy": self.state}

    def step(self, action):
        for _ in range(self.substeps):
            self.state.lerp_((self.state @ self.mixing).tanh(), 0.05 / self.substeps)
        self.state[:, :8] += 0.05 * action
        return super().step(action)


def nothing(env, folder):
    return [Hook()]


def ours(env, folder):
    logger = recordkit.CSVLogger("run", folder)
    return [
        recordkit.VideoRecorder(logger, "v", envs=range(16)),
        recordkit.TensorDictRecorder(logger),
    ]


def theirs(env, folder):
    """Its TensorDictRecorder keeps device tensors and cannot dump, so the copy is made for it."""
    video = torchrl.record.VideoRecorder(
        torchrl.record.CSVLogger("run", folder, "memmap"), "v", make_grid=True
    )
    kept = []

    def record(given, output):
        video._apply_transform(env.latest)
        kept.append(output.to("cpu").clone())

    hook = Hook(record)
    hook.close = video.dump
    return [hook]


def start_torchrl(kind, make_transforms, substeps, folder):
    """A TorchRL env that has been reset, and a function that takes one step of it."""
    base = kind(substeps=substeps, device=DEVICE)
    env = with_transforms(base, *make_transforms(base, folder))
    state = env.reset()

    def step():
        nonlocal state
        _, state = env.step_and_maybe_reset(env.rand_action(state))

    return env, step


def start_simulator(record, substeps, folder):
    """A simulator that has been reset, and a function that takes one step of it."""
    env = record(Simulator(substeps, DEVICE), folder)
    env.reset()
    return env, lambda: env.step(torch.rand(4096, 8, device=DEVICE))


def on_torchrl(kind):
    return {make.__name__: partial(start_torchrl, kind, make) for make in (nothing, ours, theirs)}


# For each workload, how to start it without a recorder, with ours, and with the peer if it has one.
WORKLOADS = {
    "TorchRL, many short kernels": on_torchrl(Filmed),
    "TorchRL, a few long kernels": on_torchrl(LongKernels),
    "record() on Isaac Lab's calls": {
        "nothing": partial(start_simulator, lambda env, folder: env),
        "ours": partial(start_simulator, recordkit.record),
    },
}


@contextmanager
def warmed_up(start, substeps):
    with scratch() as folder:
        env, step = start(substeps, folder)
        for _ in range(20):
            step()
        finish()
        yield env, step


def step_time(start, substeps, steps=TIMED_STEPS):
    """The ms that a step takes, with its share of ``close()``."""
    with warmed_up(start, substeps) as (env, step):

        def run():
            for _ in range(steps):
                step()
            finish()
            env.close()

        return timed(run) / steps * 1e3


def waits(start, substeps):
    """How often torch waits for the device during steps that include resets and full chunks."""
    with warmed_up(start, substeps) as (env, step):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                for _ in range(WATCHED_STEPS):
                    step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        env.close()
    return sum("synchroniz" in str(warning.message) for warning in caught)


def yuv_on_device():
    """Whether halving the transfer would pay for converting first."""
    rgb = torch.randint(256, (512, 512, 3), dtype=torch.uint8, device=DEVICE)
    host, matrix = (
        torch.empty(rgb.numel(), dtype=torch.uint8, pin_memory=True),
        torch.rand(3, 3, device=DEVICE) / 3,
    )

    def convert():
        yuv = (rgb.float() @ matrix).permute(2, 0, 1)
        return torch.cat(
            [yuv[0].flatten(), torch.nn.functional.avg_pool2d(yuv[1:], 2).flatten()]
        ).byte()

    def cost(produce):
        return (
            timed(
                lambda: (
                    [host[: len(x := produce())].copy_(x, non_blocking=True) for _ in range(1000)],
                    finish(),
                )
            )
            * 1e3
        )

    times = medians({"rgb": partial(cost, rgb.flatten), "yuv": partial(cost, convert)})
    report(
        "One grid to the host",
        "as RGB {rgb:.0f} µs, converted to YUV first {yuv:.0f} µs".format(**times),
    )


def substeps_for(start):
    """The number of substeps that makes a step take about ``STEP_MS``."""
    one, many = (step_time(start, substeps, 50) for substeps in (1, 21))
    substep = max((many - one) / 20, 0.01)  # Noise must not make the benchmark run for hours.
    return max(round(1 + (STEP_MS - one) / substep), 1)


def report_on_gpu(measure, figures, target, is_met):
    """The targets are for a GPU, so a run on the CPU gets no verdict."""
    report(measure, figures, target if HAS_GPU else None, is_met)


def compare(name, starts):
    substeps = substeps_for(starts["nothing"])
    times = medians({who: partial(step_time, start, substeps) for who, start in starts.items()})
    own = times["ours"] - times["nothing"]
    loss = own / times["ours"]
    figures = f"{loss:.1%} fewer, on a step of {times['nothing']:.1f} ms"
    report_on_gpu(f"Steps per second, {name}", figures, "at most 3% fewer", loss <= 0.03)
    if "theirs" in times:
        peer = times["theirs"] - times["nothing"]
        figures = f"ours {own:.2f} ms, torchrl.record {peer:.2f} ms"
        report_on_gpu(f"Time added per step, {name}", figures, "5x less", own <= peer / 5)
    if HAS_GPU:
        extra = waits(starts["ours"], substeps) - waits(starts["nothing"], substeps)
        measure = f"Waits added in {WATCHED_STEPS} steps, {name}"
        report(measure, extra, "no wait on the step", extra <= 0)


def main():
    print("On", torch.cuda.get_device_name() if HAS_GPU else "the CPU: there is no GPU here")
    for name, starts in WORKLOADS.items():
        compare(name, starts)
    if HAS_GPU:
        yuv_on_device()


if __name__ == "__main__":
    main()
