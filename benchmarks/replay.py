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


def last_frames():
    """From the start of the process that draws."""
    with scratch() as folder:
        os.environ["RECORDKIT_CACHE"] = f"{folder}/cache"
        episodes = recordkit.open_recording(record("LunarLander-v3", folder, 7000))[:50]
        seconds = timed(lambda: [episode.camera().picture(-1) for episode in episodes])
    name = f"The last frames of {len(episodes)} LunarLander episodes"
    report(name, f"{seconds:.1f} s", "under 5 s", seconds < 5)


def in_subprocesses(kind):
    from stable_baselines3.common.vec_env import SubprocVecEnv

    makers = [partial(gymnasium.make, "HalfCheetah-v5")] * 8
    make = {"AsyncVectorEnv": gymnasium.vector.AsyncVectorEnv, "SubprocVecEnv": SubprocVecEnv}[kind]
    actions = np.random.default_rng(0).uniform(-1, 1, (300, 8, 6)).astype("f4")

    def take_steps(env):
        for action in actions:
            env.step(action)
        if hasattr(env, "dump"):
            env.dump()

    with scratch() as folder:
        envs = [make(makers), recordkit.record(make(makers), folder)]
        for env in envs:
            env.reset()
        bare, ours = np.transpose(
            [[timed(partial(take_steps, env)) for env in envs] for _ in range(40)]
        )
        for env in envs:
            env.close()
    share, step = np.median(bare / ours), np.median(bare) / len(actions)
    figures = f"keep {share:.0%} of the speed of a {step * 1e6:.0f} µs step"
    report(f"8 HalfCheetahs in {kind}", figures, "at least 90%", share >= 0.9)


def main():
    for name in ("CartPole", "HalfCheetah", "8 CartPoles", "1,024 CartPoles"):
        speed(name)
    growth("HalfCheetah-v5", most=1)
    growth("CartPole-v1")
    first_picture()
    any_step()
    last_frames()
    in_subprocesses("AsyncVectorEnv")
    in_subprocesses("SubprocVecEnv")


if __name__ == "__main__":
    main()
