"""How long the worker holds the GIL, which is what a step on a GPU would have to wait for.

py-spy samples which thread has it. A loop of pure Python, of known length, sets the scale.
"""

from benchmarks.harness import report, scratch  # isort: skip

import subprocess
import sys
import time
from pathlib import Path

STEPS, SPIN_SECONDS = 3000, 4


def spin():
    end = time.perf_counter() + SPIN_SECONDS
    while time.perf_counter() < end:
        pass


def play():
    import torch

    from benchmarks.envs import drive, with_transforms
    from benchmarks.episodes import states
    from recordkit import TensorDictRecorder

    torch.set_num_threads(1)
    with scratch() as folder:
        env = with_transforms(states((4096,)), TensorDictRecorder(folder))
        drive(env, STEPS)
        env.close()
    spin()


def main():
    with scratch() as folder:
        spy, samples = Path(sys.executable).with_name("py-spy"), Path(folder, "samples")
        options = ["--gil", "--threads", "--nonblocking", "--rate=500", "--format=raw"]
        program = [sys.executable, "-c", "from benchmarks.gil import play; play()"]
        command = [spy, "record", *options, "--output", samples, "--", *program]
        subprocess.run(command, capture_output=True)  # It may fail as its child ends.
        stacks = [line.rsplit(" ", 1) for line in samples.read_text().splitlines()]
    spinning, working = (
        sum(int(count) for stack, count in stacks if name in stack)
        for name in (";spin (", "worker.py")
    )
    held = working / spinning * SPIN_SECONDS / STEPS * 1e6
    measure = "The worker holds the GIL, per step of 4,096 envs with resets"
    report(measure, f"{held:.0f} µs", "at most 75 µs", held <= 75)


if __name__ == "__main__":
    main()
