"""Pictures as video, and other tools' formats, on HalfCheetah's frames of 480 by 480.

LeRobot's own writer is timed if `make interop` has installed it.
"""

from benchmarks.harness import extra_memory, in_new_process, report, scratch, timed  # isort: skip

import os
import subprocess
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np

import recordkit

ROOT = Path(__file__).parent.parent
LEROBOT = ROOT / ".venv/lerobot/bin/python"
STEPS, EPISODES = 100, 3


def render():
    env = gymnasium.make("HalfCheetah-v5", render_mode="rgb_array", camera_name="track")
    env.reset(seed=0), env.action_space.seed(0)
    frames = []
    for _ in range(STEPS + 1):
        env.step(env.action_space.sample())
        frames.append(env.render().copy())
    env.close()
    return np.array(frames)


def record(folder, frames, episodes, compress):
    with recordkit.LoopRecorder(folder, video=False, fps=20, compress=compress) as recorder:
        for _ in range(episodes):
            recorder.reset({"front": frames[0], "joints": np.zeros(2, "f4")})
            for step, frame in enumerate(frames[1:], 1):
                seen = {"front": frame, "joints": np.full(2, step, "f4")}
                recorder.step(np.zeros(2, "f4"), seen, 1.0, step == STEPS)
    return recordkit.open_recording(f"{folder}/episodes/train")


def storage(frames, exact, video):
    sizes = [sum(f.stat().st_size for f in it.path.rglob("*.bin")) for it in (exact, video)]
    error = np.mean((video[0]["next/front"][::3].astype("f4") - frames[1::3]) ** 2)
    psnr, (big, small) = 10 * np.log10(255**2 / error), np.divide(sizes, STEPS * EPISODES)
    figures = f"{small:,.0f} bytes a step at {psnr:.1f} dB; zstd {big:,.0f}"
    report("As video", figures, "1/10 at 38 dB", small <= big / 10 and psnr >= 38)
    datasets = [each.dataset(length=16) for each in (exact, video)]
    picks = np.random.default_rng(0).integers(0, len(datasets[0]), 60).tolist()
    times = np.median([[timed(partial(it.__getitem__, at)) for it in datasets] for at in picks], 0)
    figures = f"{times[1] * 1e3:.0f} ms; zstd {times[0] * 1e3:.0f} ms"
    report("A random sequence of 16", figures, "3×", times[1] <= 3 * times[0])


def to_lerobot(folder, frames, exact):
    count = STEPS * EPISODES
    job = partial(recordkit.export, exact, f"{folder}/ours", "lerobot", force=True, compress_crf=24)
    ours = count / np.median([timed(job) for _ in range(3)])
    if not LEROBOT.exists():
        report("Export to LeRobot", f"{ours:.0f} frames a second")
        return
    given = np.concatenate([frames[:-1]] * EPISODES)
    np.savez(f"{folder}/given.npz", frames=given, lengths=[STEPS] * EPISODES)
    for way in ("default", "streaming"):
        script = [LEROBOT, ROOT / "tests/interop/stacks/with_lerobot.py", "write"]
        said = subprocess.run(
            [*script, f"{folder}/{way}", f"{folder}/given.npz", "h264", way],
            env=os.environ | {"HF_HOME": f"{folder}/hf"},
            capture_output=True,
            text=True,
            check=True,
        )
        theirs = count / float(said.stdout.split()[-1])
        figures = f"{ours:.0f} frames a second; its own {way} writer {theirs:.0f}"
        report("Export to LeRobot", figures, "2×", ours >= 2 * theirs)


def peak(call, *arguments):
    function = getattr(recordkit, call)
    import av, h5py, pyarrow.parquet  # noqa: E401, F401, I001 - so that they don't count

    if call == "export":
        arguments = (recordkit.open_recording(arguments[0]), *arguments[1:])
    with extra_memory() as extra:
        function(*arguments)
    return extra[0]


def memory(folder, frames):
    recordings = [record(f"{folder}/of{n}", frames, n, True).path for n in (2, 20)]
    for format in ("lerobot", "hdf5"):
        outputs = [f"{folder}/{n}.{format}" for n in (2, 20)]
        for call, pairs in (
            ("export", [(*pair, format) for pair in zip(recordings, outputs, strict=True)]),
            ("import_dataset", [(each, f"{each}-back") for each in outputs]),
        ):
            small, large = (in_new_process(peak, call, *each) for each in pairs)
            figures = f"{small:.0f} MB, and {large:.0f} MB at ten times the data"
            report(f"{call}, {format}", figures, "flat", large <= 1.1 * small + 10)


def main():
    frames = in_new_process(render)
    with scratch() as folder:
        exact = record(f"{folder}/exact", frames, EPISODES, True)
        storage(frames, exact, record(f"{folder}/video", frames, EPISODES, {"front": "video"}))
        to_lerobot(folder, frames, exact)
        memory(folder, frames)


if __name__ == "__main__":
    main()
