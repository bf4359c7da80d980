"""``record(env, folder)``."""

from __future__ import annotations

from typing import Any

import gymnasium

from recordkit.adapters.probe import LocalPeek, probe
from recordkit.errors import InputError, warn
from recordkit.loggers.csv import logger_for
from recordkit.schedules import Every

_CLIP_SECONDS = 60


def record(env: Any, folder: Any, *, tag: str = "train", **video_options: Any) -> Any:
    """Wrap a TorchRL or Gymnasium env so that it records episodes, statistics and video.

    Every transition is stored, with pixels compressed. The first sub-env is filmed, with an
    overlay, for its first episode and then for one a minute.

    Args:
        folder: the run's folder, or a logger.
        tag: the name of the recording and the clips, and the prefix of the statistics.
        **video_options: ``VideoRecorder``'s options, to change those defaults.
    """
    defaults = {
        "envs": [0],
        "when": Every.seconds(_CLIP_SECONDS),
        "overlay": True,
        "global_step": "frames",
    }
    is_gym = isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv)
    wrap = _wrap_gymnasium if is_gym else _wrap_torchrl
    return wrap(env, logger_for(folder), tag, defaults | video_options)


def _films(has_pixels: bool, can_render: bool, options: dict[str, Any]) -> bool:
    if has_pixels or can_render or "in_keys" in options:
        return True
    warn("This env gives no pictures, so no video is recorded. Try render_mode='rgb_array'.")
    return False


def _wrap_gymnasium(env: Any, logger: Any, tag: str, video: dict[str, Any]) -> Any:
    from recordkit.adapters.gymnasium import wrappers
    from recordkit.adapters.gymnasium.spaces import is_image

    space = getattr(env, "single_observation_space", env.observation_space)
    has_pixels = is_image(space) or (
        isinstance(space, gymnasium.spaces.Dict) and "pixels" in space.spaces
    )
    if _films(has_pixels, probe(LocalPeek(env)).renderer != "none", video):
        env = wrappers.RecordVideo(env, logger, tag, **video)
    env = wrappers.RecordStats(env, logger, tag)
    return wrappers.RecordEpisodes(
        env, logger, tag=tag, compress=["pixels"] if has_pixels else None
    )


def _wrap_torchrl(env: Any, logger: Any, tag: str, video: dict[str, Any]) -> Any:
    from torchrl.envs import EnvBase, ParallelEnv, SerialEnv

    from recordkit.adapters.torchrl import envs
    from recordkit.adapters.torchrl.episodes import EpisodeStats, TensorDictRecorder
    from recordkit.adapters.torchrl.video import VideoRecorder

    if not isinstance(env, EnvBase):
        raise InputError(f"record() takes a TorchRL or Gymnasium env, got {type(env).__name__}.")
    base = envs.innermost(env)
    if isinstance(base, ParallelEnv | SerialEnv) and base.is_closed:
        base.start()
    has_pixels = "pixels" in env.observation_spec.keys()  # noqa: SIM118
    if _films(has_pixels, envs.facts_of(env).renderer != "none", video):
        env = env.append_transform(VideoRecorder(logger, tag, **video))
    env = env.append_transform(EpisodeStats(logger, tag))
    compress = ["pixels"] if has_pixels else None
    return env.append_transform(TensorDictRecorder(logger, tag=tag, compress=compress))
