"""What ``record()`` appends to a TorchRL env."""

from __future__ import annotations

from typing import Any

from torchrl.envs import ParallelEnv, SerialEnv

from recordkit._base.dtypes import DTYPE_NAMES, as_key, as_keys, numpy_dtype
from recordkit.envs.leaves import cameras_among
from recordkit.envs.parts import Parts
from recordkit.envs.torchrl import envs, simulators
from recordkit.envs.torchrl.episodes import EpisodeStats, TensorDictRecorder
from recordkit.envs.torchrl.video import VideoRecorder
from recordkit.errors import InputError


def append_recorders(env: Any, parts: Parts) -> Any:
    logger, tag, options = parts.logger, parts.tag, parts.options
    if options.autoreset is not None:
        raise InputError("A TorchRL env says for itself how it resets. Drop autoreset=.")
    base = envs.innermost(env)
    if isinstance(base, ParallelEnv | SerialEnv) and base.is_closed:
        base.start()
    # The entries of an info are keys of the step already, so only the statistics are told of them.
    video, episodes = (
        {name: value for name, value in each.items() if name != "info_keys"}
        for each in (parts.video, parts.episodes)
    )
    if options.episode_keys:
        episodes["in_keys"] = [*as_keys(options.episode_keys), *parts.info_keys]
    recorders = []
    if parts.wants_video:
        if (chosen := _with_cameras(env, video)) is not None:
            recorders.append(VideoRecorder(logger, tag, **chosen))
        else:
            parts.warn_of_no_pictures(simulators.tracker(env, None, tuple(env.batch_size)))
    if options.stats:
        recorders.append(EpisodeStats(logger, tag, **parts.stats))
    if options.episodes:
        recorders.append(TensorDictRecorder(logger, **episodes))
    for recorder in recorders:
        env = env.append_transform(recorder)
    return env


def _with_cameras(env: Any, video: dict[str, Any]) -> dict[str, Any] | None:
    """The video's options, with the cameras that were found, or None if there are no pictures."""
    specs = env.observation_spec
    has_pixels = "pixels" in specs.keys()  # noqa: SIM118
    if has_pixels or video.get("in_keys") is not None or envs.traits_of(env).renderer != "none":
        return video
    shapes = {
        as_key(key): (tuple(spec.shape[len(env.batch_size) :]), numpy_dtype(name))
        for key, spec in specs.items(True, True)
        if (name := str(spec.dtype).removeprefix("torch.")) in DTYPE_NAMES
    }
    if cameras := cameras_among(shapes):
        return {"layout": cameras, **video, "in_keys": list(cameras)}
    return None
