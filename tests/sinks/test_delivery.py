"""Clips reach any logger, whichever way the process ends."""

import json
import multiprocessing
import shutil

import numpy as np
import pytest
import torch
import torchrl.record

from recordkit import CSVLogger, VideoRecorder, open_run
from recordkit.pictures.clip import read_unfinished
from tests.support.painted import Painted, clips, decode, episode, paint, read, run, wrap
from tests.support.processes import eventually, python_with_torchrl, started

SET_UP = """
import multiprocessing, os, signal, sys
from recordkit import *
from tests.support.painted import *

def start(steps):
    logger = CSVLogger("run", ".")
    env = wrap(Painted(9999), VideoRecorder(logger, "eval"), TensorDictRecorder(logger))
    return env, step_mdp(env.rollout(steps)[-1])

from torchrl.envs import step_mdp
"""
QUICK_SEAL = "from recordkit.tape import ring\nring.SEAL_SECONDS = 0.01"
EXPECTED = torch.stack([paint(0, 0, step) for step in range(4)]).permute(0, 3, 1, 2)[None]


@pytest.mark.parametrize(
    ("ending", "code", "last_words"),
    [
        ("sys.exit(3)", 3, ""),
        ("1 / 0", 1, "ZeroDivisionError: division by zero"),
        # Any program that has imported torchrl.envs exits with 1 here, and not by the signal.
        ("signal.raise_signal(signal.SIGINT)", 1, "KeyboardInterrupt"),
    ],
)
@pytest.mark.slow
def test_the_clip_is_delivered_at_exit(tmp_path, ending, code, last_words):
    result = python_with_torchrl(f"{SET_UP}\nenv = start(5)\n{ending}", tmp_path, check=False)
    assert (result.returncode, result.stderr.strip().rpartition("\n")[2]) == (code, last_words)
    assert clips(tmp_path / "run") == [episode(0, 0, 5)]
    assert open_run(tmp_path / "run").recordings("episodes")[0].length == 5


@pytest.mark.slow
def test_a_killed_process_leaves_a_playable_partial_clip(tmp_path):
    script = f"{SET_UP}{QUICK_SEAL}\nenv = start(300)\nprint(flush=True)\nsys.stdin.read()"
    with started(script, tmp_path) as process:
        process.stdout.readline()
        [path] = eventually(lambda: list((tmp_path / "run/videos").glob("*.m4v")))
        eventually(lambda: path.read_bytes().count(b"moof") >= 10)
    frames = [read(frame) for frame in decode(path)]
    assert ".partial." in path.name and len(frames) >= 225
    assert frames == episode(0, 0, len(frames) - 1)
    assert not clips(tmp_path / "run")
    assert read_unfinished(path).info["ticks"] == [[0, 1, len(frames)]]


@pytest.mark.slow
def test_a_fork_while_the_encoder_is_open(tmp_path):
    python_with_torchrl(
        SET_UP
        + """
env, state = start(300)
eventually(lambda: os.listdir("run/videos"))
for goes_on in (False, True):
    if (child := os.fork()) == 0:
        if goes_on:
            env.rollout(2)
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
env.rollout(3, auto_reset=False, tensordict=state)
""".replace("\nenv,", "\nfrom tests.support.processes import eventually\nenv,"),
        tmp_path,
    )
    assert sorted(clips(tmp_path / "run")) == [episode(0, 0, 303), episode(0, 1, 2)]


def test_a_fork_just_after_closing(logger):
    env = wrap(Painted(2), VideoRecorder(logger, "eval"))
    env.rollout(2), env.close()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: (env.rollout(2), env.close()), daemon=True
    )
    child.start(), child.join(60)
    assert child.exitcode == 0 and clips(logger) == [episode(0, 0, 2), episode(0, 1, 2)]


def test_a_bare_log_video_gets_the_exact_tensor_from_a_file():
    calls = []

    class Bare:
        def log_video(self, name, video, step):
            with open("/proc/self/maps") as maps:
                ranges = [line.split()[0].split("-") for line in maps if ".memmap" in line]
            assert any(int(a, 16) <= video.data_ptr() < int(b, 16) for a, b in ranges)
            calls.append((name, video, step))

    env = wrap(Painted(3), VideoRecorder(Bare(), "eval"))
    run(env, 6)
    env.close()
    assert [(name, step) for name, _, step in calls] == [("eval", 0), ("eval", 1)]
    assert calls[0][1].dtype == torch.uint8 and torch.equal(calls[0][1], EXPECTED)


@pytest.mark.parametrize("video_format", ["pt", "memmap"])
def test_torchrls_own_logger_overwrites_nothing(tmp_path, video_format):
    logger = torchrl.record.CSVLogger("run", str(tmp_path), video_format)
    env = wrap(Painted(3), VideoRecorder(logger, "eval", fps=5))
    for _ in range(2):
        env.rollout(9)
        env.transform.dump(step=4)
    assert len(list((tmp_path / "run/videos").iterdir())) == 2
    path = tmp_path / f"run/videos/eval_4.{video_format}"
    stored = torch.load(path).numpy() if video_format == "pt" else np.fromfile(path, np.uint8)
    assert stored.tobytes() == EXPECTED.numpy().tobytes()


@pytest.mark.parametrize("video_format", ["pt", "memmap"])
def test_exact_formats(tmp_path, video_format):
    recorder = VideoRecorder(CSVLogger("run", tmp_path, video_format), "eval")
    wrap(Painted(3), recorder).rollout(9)
    path = recorder.dump()
    array = open_run(tmp_path / "run").clips("eval")[0][1].array()
    np.testing.assert_array_equal(array, EXPECTED)
    if video_format == "memmap":
        description = json.loads(path.with_suffix(".json").read_text())
        assert (description["shape"], description["dtype"]) == ([1, 4, 3, 32, 48], "uint8")
        assert array.filename == path
    assert len(list(path.parent.iterdir())) == 1 + (video_format == "memmap")


def test_a_loggers_error_comes_back_and_the_clip_stays(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    class Broken:
        def log_video(self, name, video, step):
            raise LookupError("no such project")

    recorder = VideoRecorder(Broken(), "eval")
    wrap(Painted(3), recorder).rollout(9)
    with pytest.raises(LookupError, match="no such project") as caught:
        recorder.dump()
    [path] = tmp_path.rglob("*.memmap")
    assert (
        str(path) in caught.value.__notes__[0] and path.read_bytes() == EXPECTED.numpy().tobytes()
    )


def test_recording_goes_on_after_the_folder_was_deleted(logger, quick_seal):
    recorder = VideoRecorder(logger, "eval")
    env = wrap(Painted(3), recorder)
    env.rollout(9)
    eventually(lambda: list((logger.run_dir / "videos").iterdir()))
    shutil.rmtree(logger.run_dir / "videos")
    with pytest.raises(OSError, match="eval"):
        recorder.dump()
    env.rollout(9)
    recorder.dump()
    assert clips(logger) == [episode(0, 1, 3)]


def test_a_full_disk_leaks_no_descriptor(tmp_path):
    python_with_torchrl(
        """
        import os, pathlib, resource, signal, numpy as np, pytest
        from recordkit.pictures.clip import write_clip
        from recordkit.pictures.encoder import Encoding

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        frames = np.random.default_rng(0).integers(0, 255, (80, 32, 48, 3), np.uint8)
        before = os.listdir("/proc/self/fd")
        for room in (0, 3000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
            with pytest.raises(OSError, match=r"clip\\.mp4"):
                write_clip(pathlib.Path("clip.mp4"), frames, 30, Encoding())
            assert os.listdir("/proc/self/fd") == before
        """,
        tmp_path,
    )
