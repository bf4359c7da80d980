"""Adds clips to a run, of episodes that are drawn afterwards."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path

from recordkit._base.dtypes import Array
from recordkit._base.names import scratch_file
from recordkit.pictures.clip import write_clip
from recordkit.pictures.encoder import Encoding, Frame
from recordkit.pictures.overlay import Overlay, as_overlay
from recordkit.reading.cameras import OverlayOption, captioned, positions_in_steps
from recordkit.reading.episode import Episode
from recordkit.reading.folders import home_of
from recordkit.reading.recording import Recording
from recordkit.replay.drawn import Drawing, DrawnCamera, MakeEnv, Size
from recordkit.replay.poses import State
from recordkit.runs.folder import RunFolder
from recordkit.sinks.video.tracks import add_tick


def film(
    episodes: Episode | Iterable[Episode],
    *,
    size: Size | None = None,
    camera: str | None = None,
    overlay: OverlayOption = True,
    make_env: MakeEnv | None = None,
    state: State | None = None,
    progress: Callable[[float, int], object] | None = None,
) -> list[Path]:
    """Draw episodes, add a clip of each to its run, and return the clips' paths.

    If the run already has a clip that was drawn with the same options and code, that clip is kept.

    Args:
        episodes: one episode, a recording, or a list of either.
        size: (height, width), or one number for both. By default the env's own.
        camera: the name or number of one of MuJoCo's cameras, or ``"free"``.
        overlay: the caption: a bool, a list of keys to print, or an ``Overlay``.
        make_env: a function that makes the env, if the recording cannot say how.
        state: the ``(get, set)`` that the episodes were recorded with, if any.
        progress: called with the episodes done, which may be a fraction, and their total.
    """
    selection = Recording.join(episodes)
    paths = []
    with closing(Drawing(camera, make_env, state, size)) as drawing:
        options = drawing.studio.options
        view = [options.camera, options.size and "x".join(map(str, options.size))]
        name = "_".join(filter(None, ["drawn", *view]))
        for done, episode in enumerate(selection):

            def report(frames: int, total: int, done: int = done) -> None:
                progress(done + frames / total, len(selection))  # type: ignore[misc]

            drawn = drawing.drawn(episode, progress and report)
            paths.append(_add_clip(episode, drawn, name, as_overlay(overlay)))
    return paths


def _add_clip(episode: Episode, drawn: DrawnCamera, name: str, overlay: Overlay | None) -> Path:
    home, steps = home_of(episode.path), positions_in_steps(episode)
    if home != episode.path:
        name = f"{episode.path.relative_to(home / 'episodes').as_posix()}/{name}"
    identity = {"drawn": drawn.method, "overlay": overlay is not None, "episode": episode.id}
    identity |= {"steps": episode.length, "version": _version(drawn, overlay)}
    for camera in episode.cameras():
        for clip in camera.clips if camera.name == name else ():
            if identity.items() <= clip.info.items() and clip.path.exists():
                return clip.path
    positions = []

    def pictures() -> Iterator[tuple[int, Frame]]:
        for position, frame in drawn.pictures():
            positions.append(position)
            yield position, frame

    frames = (frame for _, frame in pictures())
    shown = captioned(episode, pictures(), overlay, drawn.fps, True) if overlay else frames
    folder = RunFolder(home)
    with scratch_file(home, "drawn", ".mp4") as scratch:
        first = next(shown)
        clip = write_clip(scratch, itertools.chain([first], shown), drawn.fps, Encoding())
        info = (
            clip.info
            | identity
            | _link_to_episode(episode, steps[positions], first)
            | {"fps": drawn.fps}
        )
        path = folder.store("videos", name, episode.global_step, scratch, info=info)
    folder.check()
    return path


def _version(drawn: DrawnCamera, overlay: Overlay | None) -> str:
    """A digest that differs whenever the clip may, the overlay's own options included."""
    if overlay in (None, Overlay()):
        return drawn.version[:16]
    return hashlib.sha256(f"{drawn.version} {overlay}".encode()).hexdigest()[:16]


def _link_to_episode(episode: Episode, steps: Array, frame: Frame) -> dict[str, object]:
    """The entries of a clip's info that say which episode it shows. See docs/format.md."""
    ticks: list[list[int]] = []
    for tick in (episode.env_step + steps).tolist():
        add_tick(ticks, tick)
    return {
        "env_id": episode.provenance.get("env_id"),
        "envs": [episode.env],
        "tiles": [1, frame.shape[0], 1, frame.shape[1]],
        "ticks": ticks,
        "from_reset": bool(steps[0] == 0),
        "total_reward": episode.total_reward,
    }
