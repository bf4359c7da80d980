"""``log_evaluation``."""

from __future__ import annotations

import functools
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from recordkit._base.dtypes import Key, as_key, ranked
from recordkit.analysis.charts import plot_actions
from recordkit.errors import InputError, one_of
from recordkit.loggers.any_logger import AnyLogger
from recordkit.loggers.foreign import LoggerLike, as_client
from recordkit.loggers.media import RAW_INTAKE
from recordkit.pictures.clip import DEFAULT_FPS, RAW_SUFFIX, scratch_clip, write_clip
from recordkit.pictures.encoder import Encoding, Frame
from recordkit.pictures.overlay import Overlay
from recordkit.reading.cameras import captioned
from recordkit.reading.episode import Episode
from recordkit.reading.recording import Recording, open_recording, sub_envs_of

if TYPE_CHECKING:
    from tensordict import TensorDictBase

_SCORES = ("probs", "logits", "logit", "action_value", "q_values", "q_value")


def log_evaluation(
    logger: LoggerLike,
    episodes: TensorDictBase | Episode | Sequence[TensorDictBase] | Sequence[Episode],
    step: int | None = None,
    *,
    tag: str = "eval",
    stats: bool = True,
    distribution: bool = True,
    clip: bool = True,
    actions: bool = True,
    show: Literal["median", "best", "worst"] = "median",
    scores_key: Any = None,
    fps: float | None = None,
) -> dict[str, float]:
    """Log a report of an evaluation, and return its statistics.

    Episodes that have not finished are left out, unless there are no others. Each sub-env of a
    batch counts alike in the means, however many episodes it finished.

    Args:
        logger: where the report goes.
        episodes: a rollout, a list of rollouts, a recording, or recorded episodes.
        step: the step of everything logged. By default each name's next.
        tag: what the names begin with.
        stats: ``<tag>/return_mean``, ``_min``, ``_max``, ``_std``, and the counts.
        distribution: a histogram, ``<tag>/returns``.
        clip: ``<tag>/replay``, of the episode that ``show`` picks, if it has pictures.
        actions: ``<tag>/actions``: an animation of the probabilities or Q-values in step with the
            clip, if the policy gave any, or else a plot of each dimension over time.
        show: which episode the clip and the actions are of, by its return.
        scores_key: the key of those probabilities or Q-values. By default one such as ``probs``,
            ``logits`` or ``action_value``.
        fps: the rate of the clips, for rollouts, which don't know theirs.
    """
    one_of("show", show, ("median", "best", "worst"))
    logger = as_client(logger, "log_metrics")
    with _as_episodes(episodes) as found:
        found = [each for each in found if each.end in ("terminated", "truncated")] or found
        if not found:
            raise InputError("There are no episodes to evaluate.")
        returns = np.array([episode.total_reward for episode in found])
        mean = functools.partial(np.average, weights=_weights(Recording.join(found)))
        with np.errstate(all="ignore"):
            report = {
                "return_mean": float(mean(returns)),
                "return_min": float(returns.min()),
                "return_max": float(returns.max()),
                "return_std": float(np.sqrt(mean((returns - mean(returns)) ** 2))),
                "length_mean": float(mean([each.length for each in found])),
                "episodes": float(len(found)),
            }
        if stats:
            logger.log_metrics(
                {f"{tag}/{name}": value for name, value in report.items()}, step=step
            )
        if distribution:
            logger.log_histogram(
                f"{tag}/returns", returns, step=step, bins=min(30, max(len(found), 5))
            )
        order = np.argsort(ranked(returns), kind="stable")
        shown = found[order[{"median": len(found) // 2, "best": -1, "worst": 0}[show]]]
        camera = next(iter(shown.cameras()), None)
        rate = fps or (camera.fps if camera else shown.provenance.get("fps") or DEFAULT_FPS)
        if clip and camera:
            _log_frames(logger, f"{tag}/replay", camera.frames(Overlay()), rate, step)
        if actions and (key := _scores(shown, scores_key)):
            blank = ((at, np.zeros((1, 208, 3), np.uint8)) for at in range(shown.stored_steps + 1))
            frames = captioned(
                shown,
                camera.pictures() if camera else blank,
                Overlay(probs=key),
                rate,
                bool(camera and camera.is_drawn),
            )
            _log_frames(logger, f"{tag}/actions", frames, rate, step)
        elif actions:
            logger.log_image(f"{tag}/actions", plot_actions(shown), step=step)
    return report


def _weights(episodes: Recording) -> list[float]:
    """A sub-env with short episodes finishes more of them, and must not count for more."""
    owners = sub_envs_of(episodes)
    counts = Counter(filter(None, owners))
    usual = counts.total() / max(len(counts), 1)
    return [1 if owner is None else usual / counts[owner] for owner in owners]


@contextmanager
def _as_episodes(given: Any) -> Iterator[list[Episode]]:
    """Rollouts are recorded first, so that their episodes are found as all others are."""
    listed = list(given) if isinstance(given, Sequence) else [given]
    if all(isinstance(each, Episode) for each in listed):
        yield listed
        return
    from recordkit.envs.options import episodes_setup
    from recordkit.envs.torchrl.batches import add_batch

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for rollout in listed:
            with closing(episodes_setup(folder, "episodes", {}).make_recorder()) as recorder:
                add_batch(recorder, rollout)
        yield list(open_recording(folder))


def _log_frames(
    logger: AnyLogger, name: str, frames: Iterator[Frame], fps: float, step: int | None
) -> None:
    intake = logger._video_intake() or RAW_INTAKE
    with scratch_clip(intake.spool, name, RAW_SUFFIX if intake.is_raw else ".mp4") as path:
        logger.log_video(name, write_clip(path, frames, fps, Encoding()), step)


def _scores(episode: Episode, wanted: Any) -> Key | None:
    if wanted is not None:
        if wanted not in episode:
            raise InputError(
                f"scores_key={wanted!r} is not among the episode's keys: {episode.keys()}."
            )
        return as_key(wanted)
    keys = (
        key for name in _SCORES for key in episode.schema if key[0] != "next" and key[-1] == name
    )
    return next((key for key in keys if np.size(episode.read(key, 0)) > 1), None)
