"""``log_evaluation``, which logs the statistics, a clip and the actions of some episodes."""

from __future__ import annotations

import functools
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from recordkit._base.dtypes import Key, KeySpelling, ranked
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
from recordkit.reading.facts import sub_envs_of
from recordkit.reading.recording import Recording, open_recording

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
    scores_key: KeySpelling | None = None,
    fps: float | None = None,
) -> dict[str, float]:
    """Log a report of an evaluation, and return its statistics.

    Episodes that have not finished are left out, unless there are no others. Each sub-env of a
    batch has the same weight in the means, however many episodes it finished.

    Args:
        logger: where the report goes.
        episodes: a rollout, a list of rollouts, a recording, or recorded episodes.
        step: the step of everything logged. By default each name's next step.
        tag: the prefix of the logged names.
        stats: log ``<tag>/return_mean``, ``_min``, ``_max``, ``_std``, and the counts.
        distribution: log a histogram, ``<tag>/returns``.
        clip: log ``<tag>/replay``, a clip of the episode that ``show`` picks, if it has pictures.
        actions: log ``<tag>/actions``. If the policy gave probabilities or Q-values, it animates
            them in step with the clip. Otherwise it plots each dimension over time.
        show: which episode the clip and the actions show, by its return.
        scores_key: the key of those probabilities or Q-values. By default one such as ``probs``,
            ``logits`` or ``action_value``.
        fps: the frame rate of the clips. Rollouts don't know their own.
    """
    one_of("show", show, ("median", "best", "worst"))
    logger = as_client(logger, "log_metrics")
    with _as_episodes(episodes) as counted:
        finished = [episode for episode in counted if episode.end in ("terminated", "truncated")]
        counted = finished or counted
        if not counted:
            raise InputError("There are no episodes to evaluate.")
        returns = np.array([episode.total_reward for episode in counted])
        mean = functools.partial(np.average, weights=_weights(Recording.join(counted)))
        with np.errstate(all="ignore"):
            report = {
                "return_mean": float(mean(returns)),
                "return_min": float(returns.min()),
                "return_max": float(returns.max()),
                "return_std": float(np.sqrt(mean((returns - mean(returns)) ** 2))),
                "length_mean": float(mean([episode.length for episode in counted])),
                "episodes": float(len(counted)),
            }
        if stats:
            metrics = {f"{tag}/{name}": value for name, value in report.items()}
            logger.log_metrics(metrics, step=step)
        if distribution:
            bins = min(30, max(len(counted), 5))
            logger.log_histogram(f"{tag}/returns", returns, step=step, bins=bins)
        order = np.argsort(ranked(returns), kind="stable")
        shown = counted[order[{"median": len(counted) // 2, "best": -1, "worst": 0}[show]]]
        camera = next(iter(shown.cameras()), None)
        rate = fps or (camera.fps if camera else shown.provenance.get("fps") or DEFAULT_FPS)
        if clip and camera:
            _log_frames(logger, f"{tag}/replay", camera.frames(Overlay()), rate, step)
        if actions and (key := _scores_key(shown, scores_key)):
            blank = ((at, np.zeros((1, 208, 3), np.uint8)) for at in range(shown.stored_steps + 1))
            pictures, is_drawn = (camera.pictures(), camera.is_drawn) if camera else (blank, False)
            frames = captioned(shown, pictures, Overlay(probs=key), rate, is_drawn)
            _log_frames(logger, f"{tag}/actions", frames, rate, step)
        elif actions:
            logger.log_image(f"{tag}/actions", plot_actions(shown), step=step)
    return report


def _weights(episodes: Recording) -> list[float]:
    """Weigh episodes so that sub-envs count equally, though short episodes finish more often."""
    owners = sub_envs_of(episodes)
    counts = Counter(filter(None, owners))
    usual = counts.total() / max(len(counts), 1)
    return [1 if owner is None else usual / counts[owner] for owner in owners]


@contextmanager
def _as_episodes(
    source: TensorDictBase | Episode | Sequence[TensorDictBase] | Sequence[Episode],
) -> Iterator[list[Episode]]:
    """Yield a list of episodes. Rollouts are first recorded into a temporary folder."""
    listed: list[Any] = list(source) if isinstance(source, Sequence) else [source]
    if all(isinstance(item, Episode) for item in listed):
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


def _scores_key(episode: Episode, wanted: KeySpelling | None) -> Key | None:
    """The key of the action probabilities or Q-values, if the episode has any."""
    if wanted is not None:
        if wanted not in episode:
            raise InputError(
                f"scores_key={wanted!r} is not among the episode's keys: {episode.keys()}."
            )
        return episode._key(wanted)
    keys = (
        key for name in _SCORES for key in episode.schema if key[0] != "next" and key[-1] == name
    )
    return next((key for key in keys if np.size(episode.read(key, 0)) > 1), None)
