"""FFmpeg's threads don't survive a fork, so a child hangs if it frees or uses what has them."""

import gc
import signal

import pytest

from recordkit import export, import_dataset, open_recording
from recordkit.pictures.clip import Seeker, probe, write_clip
from recordkit.pictures.encoder import Encoding
from tests.support.disks import in_child
from tests.support.painted import paint, read
from tests.support.robot import robot_episodes

pytestmark = pytest.mark.filterwarnings("ignore:In the lerobot export")


def clip_in(folder):
    frames = (paint(0, 0, step).numpy().repeat(8, 0).repeat(8, 1) for step in range(20))
    return write_clip(folder / "a.mp4", frames, 20, Encoding())


def as_video(folder):
    episodes = robot_episodes(folder / "run")
    return open_recording(export(episodes, folder / "b", "recording", compress={"front": "video"}))


USES = {
    "writing": clip_in,
    "probing": lambda folder: probe(clip_in(folder).path),
    "playing": lambda folder: list(clip_in(folder).frames()),
    "playing a part": lambda folder: next(clip_in(folder).frames()),
    "seeking": lambda folder: Seeker(clip_in(folder)).frame(7),
    "a key as video": lambda folder: as_video(folder)[1].read("front", 5),
    "LeRobot": lambda folder: import_dataset(
        export(robot_episodes(folder / "run"), folder / "a", "lerobot"), folder / "b"
    ),
}


def ends_in_a_child(job):
    def bounded():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(120)
        job()

    return in_child(bounded) == 0


@pytest.mark.parametrize("use", USES)
def test_a_child_can_collect_what_its_parent_has_left(tmp_path, use):
    gc.collect(), gc.disable()
    try:
        USES[use](tmp_path)
        assert ends_in_a_child(lambda: gc.collect(0))
    finally:
        gc.enable()


def test_a_child_reads_on_where_its_parent_has_read(tmp_path):
    seeker, episode = Seeker(clip_in(tmp_path)), as_video(tmp_path)[1]
    seeker.frame(2), episode.read("front", 2)

    def read_on():
        assert read(seeker.frame(12)[::8, ::8]) == (0, 0, 12)
        assert read(episode.read("front", 12)) == (0, 1, 12)

    assert ends_in_a_child(read_on)
