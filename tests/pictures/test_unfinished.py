"""The log that says which steps an unfinished clip shows."""

import gymnasium
import numpy as np
import pytest

from recordkit import record
from recordkit.pictures.clip import (
    ProgressLog,
    count_frames,
    progress_file,
    read_unfinished,
    write_clip,
)
from recordkit.pictures.encoder import Encoding
from recordkit.reading.cameras import unfinished_clips
from recordkit.sinks.video.tracks import add_tick

STEPS = [7, 9, 11, 12, 13, 13, 20, 30, 40]


def logged(path, frames):
    """The log is ahead of the clip, as it is when the encoder holds frames back."""
    write_clip(path, np.zeros((frames, 16, 16, 3), np.uint8), 5, Encoding())
    log, ticks = ProgressLog(path, {"track": "v", "fps": 5}), []
    for step in STEPS:
        add_tick(ticks, step)
        log.note(ticks)
    return log


@pytest.mark.parametrize("suffix", [".mp4", ".memmap"])
@pytest.mark.parametrize("frames", range(1, len(STEPS) + 1))
def test_each_frame_that_reached_the_disk_has_its_step(tmp_path, frames, suffix):
    logged(tmp_path / f"v{suffix}", frames)
    clip = read_unfinished(tmp_path / f"v{suffix}")
    steps = [
        first + stride * n for first, stride, count in clip.info["ticks"] for n in range(count)
    ]
    assert steps == STEPS[:frames] and clip.fps == 5


@pytest.mark.parametrize("text", [None, "", "[]\n", '{"fps": 5}\n{"frame": 0}\n', "\0" * 9 + "\n"])
def test_without_a_sound_log_no_step_is_claimed(tmp_path, text):
    logged(tmp_path / "v.mp4", 3).remove()
    if text is not None:
        progress_file(tmp_path / "v.mp4").write_text(text)
    assert read_unfinished(tmp_path / "v.mp4").info == {"unfinished": True}


def test_an_unfinished_clip_is_no_mp4_to_a_trainer_but_an_older_one_still_opens(tmp_path):
    env = record(gymnasium.make("CartPole-v1", render_mode="rgb_array"), tmp_path)
    env.reset(seed=0)
    for step in range(4):
        env.step(step % 2)
    env._recorder.commit()
    [clip] = unfinished_clips(tmp_path)
    assert not list(tmp_path.rglob("*.mp4"))
    env.close()
    [finished] = tmp_path.rglob("*.mp4")
    older = finished.rename(clip.with_suffix(".mp4"))
    assert unfinished_clips(tmp_path) == [older] and count_frames(older) == 5
