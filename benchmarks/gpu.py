"""4,096 envs of state and 16 cameras of 128x128, on a step of about 5 ms. Without a GPU, on the CPU."""

from benchmarks.harness import medians, report, scratch, timed  # isort: skip

import warnings
from functools import partial

import torch
import torchrl.record

import recordkit
from benchmarks.envs import Hook, with_transforms
from examples.gpu_env import Balls

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
finish = torch.cuda.synchronize if HAS_GPU else lambda: None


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


def step_time(kind, make, substeps, steps=400):
    with scratch() as folder:
        base = kind(substeps=substeps, device=DEVICE)
        env = with_transforms(base, *make(base, folder))
        state = env.reset()

        def run(count):
            nonlocal state
            for _ in range(count):
                _, state = env.step_and_maybe_reset(env.rand_action(state))
            finish()

        run(20)
        return (timed(partial(run, steps)) + timed(env.close)) / steps * 1e3


def waits(make):
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step_time(Filmed, make, 1, 100)
    torch.cuda.set_sync_debug_mode("default")
    return sum("synchroniz" in str(each.message) for each in caught)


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


def compare(kind, name):
    one, many = (step_time(kind, nothing, substeps, 50) for substeps in (1, 21))
    substeps = max(round(1 + (5 - one) / ((many - one) / 20)), 1)
    times = medians(
        {
            make.__name__: partial(step_time, kind, make, substeps)
            for make in (nothing, ours, theirs)
        }
    )
    own, peer = (times[who] - times["nothing"] for who in ("ours", "theirs"))
    loss = own / times["ours"]
    report(
        f"Steps per second, {name}",
        f"{loss:.1%} fewer, on a step of {times['nothing']:.1f} ms",
        "at most 3% on a GPU",
        loss <= 0.03,
    )
    report(
        f"Time added per step, {name}",
        f"ours {own:.2f} ms, torchrl.record {peer:.2f} ms",
        "5x less on a GPU",
        own <= peer / 5,
    )


def main():
    print("On", torch.cuda.get_device_name() if HAS_GPU else "the CPU: there is no GPU here")
    compare(Filmed, "many short kernels")
    compare(LongKernels, "a few long kernels")
    if HAS_GPU:
        extra = waits(ours) - waits(nothing)
        report("Synchronisations added in 120 steps", extra, "none", extra <= 0)
        yuv_on_device()


if __name__ == "__main__":
    main()
