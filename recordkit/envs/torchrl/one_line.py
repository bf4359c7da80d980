"""What ``record()`` appends to a TorchRL env."""

from __future__ import annotations

from torchrl.envs import EnvBase, ParallelEnv, SerialEnv

from recordkit.envs.controls import CONTROLS
from recordkit.envs.leaves import cameras_among
from recordkit.envs.options import Setup
from recordkit.envs.torchrl import envs
from recordkit.envs.torchrl.base import RecorderTransform
from recordkit.errors import InputError
from recordkit.pictures.layout import PIXELS
from recordkit.tape.source import Source


class Recorded(RecorderTransform):
    """The transform that records an env's episodes, statistics and video."""

    def _complete_source(self, source: Source, env: EnvBase) -> None:
        if PIXELS not in source.observation_keys and source.render is None:
            source.cameras = {**cameras_among(envs.observation_shapes(env)), **source.cameras}
        elif PIXELS not in source.observation_keys:
            source.prefers_render = self._shared.setup.prefers_render


def append_recorder(env: EnvBase, setup: Setup) -> EnvBase:
    if setup.autoreset is not None:
        raise InputError("A TorchRL env says for itself how it resets. Drop autoreset=.")
    base = envs.innermost(env)
    if isinstance(base, ParallelEnv | SerialEnv) and base.is_closed:
        base.start()
    setup.say_what_can_be_watched(_outline(env))
    recorder = Recorded(setup)
    env = env.append_transform(recorder)
    vars(env).update({name: getattr(recorder, name) for name in CONTROLS})
    return env


def _outline(env: EnvBase) -> Source:
    """Return just enough of a source to tell whether the env can be filmed, now or afterwards."""
    shapes, batch = envs.observation_shapes(env), tuple(env.batch_size)
    has_pixels = "pixels" in env.observation_spec.keys()  # noqa: SIM118
    source = Source(batch, action_keys=(("action",),), cameras=cameras_among(shapes))
    source.observation_keys = frozenset((*shapes, *[PIXELS] * has_pixels))
    if not has_pixels and envs.traits_of(env).renderer != "none":
        source.render = lambda indices: None
    source.track = envs.tracker(env, None, batch)
    return source
