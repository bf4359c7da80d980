"""1,000 real frames of MuJoCo and of Atari, beside torchrl.record and Gymnasium's RecordVideo."""

from benchmarks.harness import added, extra_memory, in_new_process, medians, report, scratch, timed  # isort: skip

import itertools
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import torch
import torchrl.record

import recordkit
import recordkit.gym
from benchmarks.envs import GymPlayback, Hook, Playback, drive, driver, turn, with_transforms
from recordkit.pictures.clip import Clip, write_clip
from recordkit.pictures.encoder import Encoding

SOURCES = {"mujoco": "HalfCheetah-v5", "atari": "ale_py:ALE/Breakout-v5"}
# The most time that may be added to a step, as a share of what torchrl.record adds.
STEP_TARGETS = {"mujoco": 0.25, "atari": 0.8}
# Between steps, as a renderer would take. It lets the encoder keep up.
PAUSE = 0.005


def frames_of(name):
    """Rendered once and kept, since software rendering takes minutes."""
    path = Path(__file__).parent / ".frames" / f"{name}.npy"
    if not path.exists():
        print(f"Rendering 1,000 frames of {SOURCES[name]}...", flush=True)
        env, frames = gymnasium.make(SOURCES[name], render_mode="rgb_array"), []
        env.reset(seed=0), env.action_space.seed(0)
        for _ in range(1000):
            frames.append(env.render().copy())
            if any(env.step(env.action_space.sample())[2:4]):
                env.reset()
        env.close()
        path.parent.mkdir(exist_ok=True)
        np.save(path, np.stack(frames))
    return np.load(path)


def ours(folder):
    return recordkit.VideoRecorder(recordkit.CSVLogger("run", folder), "v", fps=20)


def theirs(folder):
    return torchrl.record.VideoRecorder(
        torchrl.record.CSVLogger("run", folder, "memmap"), "v", skip=1
    )


def played(frames, transform):
    return with_transforms(Playback("pixels", torch.from_numpy(frames)), transform)


def added_per_step(frames, makers, steps=80, turns=15):
    """In µs, with a pause after each step."""
    slots = itertools.cycle(np.ones_like(frames[:8]))

    with scratch() as folder:
        copy = Hook(lambda _, output: np.copyto(next(slots), output["pixels"].numpy()))
        hooks = {"none": Hook(), "copy": copy} | {
            who: make(f"{folder}/{who}") for who, make in makers.items()
        }
        envs = {who: played(frames, hook) for who, hook in hooks.items()}
        return added(
            {
                who: partial(turn, env, driver(env, PAUSE), steps, counts_flush=False)
                for who, env in envs.items()
            },
            turns,
        )


def end_wait(make, frames, pause=PAUSE, steps=999):
    """In ms."""
    with scratch() as folder:
        env = played(frames, make(folder))
        drive(env, steps, pause)
        return timed(env.transform.dump) * 1e3


def play(env):
    env.reset()
    for _ in range(999):
        env.step(None)
    env.close()


def film_with_gymnasium(frames, folder):
    play(gymnasium.wrappers.RecordVideo(GymPlayback(frames), folder, lambda _: True))


def film_with_our_wrapper(frames, folder):
    """On the peer's own env, which costs far less Python than a TorchRL one."""
    play(recordkit.gym.RecordVideo(GymPlayback(frames), folder))


def film_with_ours(frames, folder):
    env = played(frames, ours(folder))
    drive(env, 999), env.close()


def film_bare(frames, folder):
    write_clip(Path(folder, "bare.mp4"), frames, 20, Encoding())


def finished(film, frames):
    """Frames per second, PSNR and size."""
    with scratch() as folder:
        seconds = timed(partial(film, frames, folder))
        [path] = Path(folder).rglob("*.mp4")
        # Gymnasium repeats or drops a frame now and then, so each is held against its best neighbour.
        errors = [
            min(
                np.mean((shown.astype(np.float32) - each) ** 2)
                for each in frames[max(at - 1, 0) : at + 2]
            )
            for at, shown in enumerate(Clip(path, 20).frames())
            if at % 7 == 0
        ]
        error = np.mean(errors)
        return len(frames) / seconds, 10 * np.log10(255**2 / error), path.stat().st_size


def memory(name, who, steps):
    frames = frames_of(name)
    with extra_memory() as peak, scratch() as folder:
        if who == "gymnasium":
            film_with_gymnasium(frames, folder)
        else:
            end_wait(globals()[who], frames, 0, steps)
    return peak[0]


def memory_of_many(name, count):
    """Through the Gymnasium wrapper, since a TorchRL env of this size makes large copies itself."""
    make = partial(GymPlayback, frames_of(name))
    with extra_memory() as peak, scratch() as folder:
        env = gymnasium.vector.SyncVectorEnv([make] * count)
        env = recordkit.gym.RecordVideo(env, folder, make_grid=False)
        env.reset()
        for _ in range(100):
            env.step(env.action_space.sample())
        env.close()
    return peak[0]


def main():
    for name in SOURCES:
        frames = frames_of(name)
        times = added_per_step(frames, {"ours": ours, "theirs": theirs})
        figures = "ours {ours:.0f} µs, torchrl.record {theirs:.0f} µs, a bare copy {copy:.0f} µs"
        target, share = STEP_TARGETS[name], times["ours"] / times["theirs"]
        report(
            f"{name}, time added per step",
            f"{share:.2f} of torchrl.record's: {figures.format(**times)}",
            f"at most {target}",
            share <= target,
        )
        own, peer = medians(
            {make: partial(end_wait, make, frames) for make in (ours, theirs)}
        ).values()
        report(
            f"{name}, wait at the end",
            f"ours {own:.0f} ms, torchrl.record {peer:.0f} ms",
            "at most 1/20",
            own <= peer / 20,
        )

        films = {
            "ours": film_with_ours,
            "our Gymnasium wrapper": film_with_our_wrapper,
            "Gymnasium": film_with_gymnasium,
            "the bare encoder": film_bare,
        }
        results = medians({who: partial(finished, film, frames) for who, film in films.items()})
        figures = "; ".join(
            f"{who} {f:.0f} fps, {p:.2f} dB, {s / 1e3:.0f} kB" for who, (f, p, s) in results.items()
        )
        (fps, psnr, size), peer = results["ours"], results["Gymnasium"]
        is_met = fps >= 2.2 * peer[0] and psnr >= peer[1] and size <= 2.5 * peer[2]
        report(
            f"{name}, into an MP4",
            f"{fps / peer[0]:.2f}x Gymnasium: {figures}",
            "2.2x the speed, no lower PSNR, at most 2.5x the size",
            is_met,
        )

        runs = [("ours", 999), ("ours", 9999), ("theirs", 999), ("gymnasium", 999)]
        peaks = [in_new_process(memory, name, *run) for run in runs]
        figures = "ours {:.0f} MB, and {:.0f} MB at 10,000 frames; torchrl.record {:.0f} MB, Gymnasium {:.0f} MB"
        is_met = max(peaks[:2]) <= 65 and peaks[1] <= peaks[0] + 10
        report(
            f"{name}, extra peak memory", figures.format(*peaks), "at most 65 MB, and flat", is_met
        )
    many = in_new_process(memory_of_many, "mujoco", 32)
    report(
        "mujoco, extra peak memory for 32 clips", f"{many:.0f} MB", "at most 400 MB", many <= 400
    )


if __name__ == "__main__":
    main()
