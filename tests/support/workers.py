"""An env with every recorder, for workers that share a client, and a check of what they left."""

from recordkit import EpisodeStats, TensorDictRecorder, VideoRecorder, open_run
from tests.support.painted import Painted, clips, wrap


def make(client, index):
    recorders = VideoRecorder(client, "eval"), TensorDictRecorder(client), EpisodeStats(client)
    return wrap(Painted(2 + index, first=index), *recorders)


def assert_complete(folder, steps=7):
    """Each of two workers has taken this many steps, in episodes of 2 and of 3."""
    found = open_run(folder)
    shown = sorted(clips(folder))
    assert [(clip[0][0], len(clip) - 1) for clip in shown] == [
        (index, min(length, steps - start))
        for index, length in enumerate((2, 3))
        for start in range(0, steps, length)
    ]
    recording = found.recordings("episodes")
    workers = {episode.worker for episode in recording}
    assert recording.summary()["length"].sum() == 2 * steps and len(workers) == 2
    assert {clip.info["worker"] for _, clip in found.clips("eval")} == workers
    assert sorted(found.scalars("episode/length")[1]) == [2] * (steps // 2) + [3] * (steps // 3)
    assert not list(folder.rglob("*.partial.*")) and len(list(recording.path.iterdir())) == 2
