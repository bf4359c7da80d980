"""What it costs to keep episodes so that they can be made again, and to draw them afterwards."""

from benchmarks.harness import report, scratch, timed  # isort: skip

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np

import recordkit
from benchmarks.one_line import ENVS, play, take_turn

FIRST_PICTURE = "import recordkit, sys; next(recordkit.open_recording(sys.argv[1])[-1].frames())"


def record(name, folder, steps, **options):
    env = recordkit.record(gymnasium.make(name), folder, video=False, **options)
    env.action_space.seed(0)
    env.reset(seed=0)
    play(env, [env.action_space.sample() for _ in range(steps)], is_vector=False)
    env.close()
    return Path(folder, "episodes", "train")


def speed(name):
    make, steps, _ = ENVS[name]
    with scratch() as folder:
        envs = [recordkit.record(make(), folder, video=False, replay=on) for on in (False, True)]
        actions = [envs[0].action_space.sample() for _ in range(steps)]
        is_vector = hasattr(envs[0].unwrapped, "num_envs")
        turns = [partial(take_turn, env, actions, is_vector) for env in envs]
        for env in envs:
            env.reset(seed=0)
        off, on = np.transpose([[timed(turn) for turn in turns] for _ in range(30)])
        for env in envs:
            env.close()
    report(name, f"keeps {np.median(off / on):.0%} of the speed that it has with replay=False")


def growth(name, most=None):
    with scratch() as folder:
        folders = [record(name, f"{folder}/{on}", 20_000, replay=on) for on in (False, True)]
        off, on = (sum(f.stat().st_size for f in each.rglob("*.*")) for each in folders)
    figures = f"the recording grows by {on / off - 1:.0%}, from {off / 20_000:.0f} bytes a step"
    report(name, figures, *(() if most is None else (f"at most {most:.0%}", on / off - 1 <= most)))


def first_picture():
    with scratch() as folder:
        command = [sys.executable, "-c", FIRST_PICTURE, record("CartPole-v1", folder, 2000)]
        times = []
        for turn in range(5):
            variables = os.environ | {"RECORDKIT_CACHE": f"{folder}/cache{turn}"}
            times.append(timed(partial(subprocess.run, command, env=variables, check=True)))
    seconds = np.median(times)
    report("CartPole's first picture", f"{seconds:.1f} s in a new Python", "3 s", seconds <= 3)


def any_step():
    with scratch() as folder:
        os.environ["RECORDKIT_CACHE"] = f"{folder}/cache"
        camera = recordkit.open_recording(record("HalfCheetah-v5", folder, 1000))[0].camera()
        start = timed(partial(camera.picture, 0))
        near = np.median([timed(partial(camera.picture, step)) for step in range(1, 10)])
        far = np.median([timed(partial(camera.picture, step)) for step in range(999, 99, -100)])
        cached = np.median([timed(partial(camera.picture, step)) for step in range(1, 10)])
    figures = (
        f"the first picture {start:.1f} s, the next step's {near * 1e3:.0f} ms, any step's "
        f"{far * 1e3:.0f} ms, a cached one {cached * 1e3:.1f} ms"
    )
    report("HalfCheetah", figures, "any step as quick as the next", far < 1.5 * near)


def main():
    for name in ("CartPole", "HalfCheetah", "8 CartPoles", "1,024 CartPoles"):
        speed(name)
    growth("HalfCheetah-v5", most=1)
    growth("CartPole-v1")
    first_picture()
    any_step()


if __name__ == "__main__":
    main()
