"""What the page is told of an episode when it opens."""

from __future__ import annotations

from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import Key, is_float, key_name, key_names, ranked
from recordkit.page.encoding import flat_values
from recordkit.page.keys import describe_keys, size_of
from recordkit.pictures.unfinished import read_unfinished
from recordkit.reading.cameras import Camera, find, run_of, steps_and_end, unfinished_clips
from recordkit.reading.episode import Episode
from recordkit.reading.folders import home_of

_BASIC = ("id", "total_reward", "length", "end", "env", "number", "worker", "global_step", "reason")


def basic_fields(episode: Episode) -> dict[str, Any]:
    """What the page shows of an episode in any list."""
    return {name: getattr(episode, name) for name in _BASIC}


def stored_cameras(episode: Episode) -> list[Camera]:
    """With a picture for each stored step and one for the end, from unfinished clips too."""
    run = run_of(episode.path) or home_of(episode.path)
    return find(episode, steps_and_end(episode), [*map(read_unfinished, unfinished_clips(run))])


def title_of(recording: Path) -> str:
    """Its run's name, and its tag unless that is a default."""
    home = home_of(recording)
    is_plain = home == recording or recording.name in ("train", "episodes")
    return home.name if is_plain else f"{home.name} · {recording.name}"


def overview(
    episode: Episode, cameras: Sequence[Camera], obstacle: str | None, shown: Container[Key]
) -> dict[str, Any]:
    """All that the page needs to open an episode, for the keys in ``shown``.

    ``obstacle`` says why there are no cameras, if there are none.
    """
    described = zip(episode.schema, describe_keys(episode), strict=True)
    by_key = {key: about for key, about in described if key in shown}
    keys, steps, rewards = [*by_key.values()], steps_and_end(episode), episode.rewards
    faults = _non_finite(episode, [it for it in by_key if by_key[it]["kind"] != "picture"])
    is_even = steps[-1] - steps[0] == episode.stored_steps
    return basic_fields(episode) | {
        "run": title_of(episode.path),
        "name": episode.provenance.get("env"),
        "labels": episode.labels,
        "count": episode.stored_steps,
        "thinned": episode.thinned,
        "firstStep": steps[0],
        "steps": None if is_even else steps,
        "fps": episode._playing_fps,
        "knowsRate": episode.fps is not None,
        "cameras": [camera.name for camera in cameras],
        "drawn": [camera.name for camera in cameras if camera.is_drawn],
        "unfinished": [it.name for it in cameras if any("unfinished" in c.info for c in it.clips)],
        "obstacle": obstacle,
        "described": keys,
        "returns": {
            key_name(key if isinstance(key, tuple) else (key,)): sums.ravel()
            for key, sums in episode.returns.items()
        },
        "faults": faults,
        "lowest": steps[ranked(rewards).argmin()] + 1 if len(rewards) else 0,
        "fromReset": episode.from_reset,
    }


def totals(episode: Episode, rows: range) -> bytes:
    """For each step its reward over all agents, and the return after it, as float64."""
    both = np.stack([episode.rewards, episode.running_return], 1)[rows.start : rows.stop]
    return both.astype(np.float64).tobytes()


def _non_finite(episode: Episode, keys: Sequence[Key]) -> list[dict[str, Any]]:
    """Each key's first such value: its entry, and the step at which it was seen or reached."""
    names, faults = key_names(episode.schema), []
    for key in keys:
        if not (is_float(episode.schema[key].dtype) and size_of(episode, key)):
            continue
        is_new = np.ones(episode.stored_steps, bool)
        if ("next", *key) in episode:  # What the step before gave has been counted there.
            is_new[1:] = (np.diff(episode.steps) != 1) | ~episode.present(("next", *key))[:-1]
        for piece in episode.pieces():
            rows = np.flatnonzero(is_new[piece]) + piece.start
            if not len(rows):
                continue
            values = flat_values(episode, key, slice(rows[0], rows[-1] + 1))
            is_bad = ~np.isfinite(np.ma.filled(values, 0))
            hits = np.intersect1d(np.flatnonzero(is_bad.any(1)) + rows[0], rows)
            if len(hits):
                step = episode.steps[hits[0]] + (key[0] == "next")
                first = {"step": step, "entry": is_bad[hits[0] - rows[0]].argmax()}
                faults.append({"key": names[key], **first})
                break
    return sorted(faults, key=lambda fault: fault["step"])
