"""What the recorders need to know of a TorchRL env: its keys, its pictures and its simulators."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torchrl.data import TensorSpec
from torchrl.envs import (
    CatFrames,
    Compose,
    ConditionalSkip,
    EnvBase,
    FrameSkipTransform,
    ParallelEnv,
    SerialEnv,
    Transform,
    TransformedEnv,
)

from recordkit._base import arrays
from recordkit._base.dtypes import DTYPE_NAMES, Key, as_key, key_name, numpy_dtype
from recordkit.envs.leaves import Shapes, stack_layouts
from recordkit.envs.probe import AttributePath, EnvTraits, Inspector, probe
from recordkit.envs.rendering import latest_picture, one_picture
from recordkit.envs.torchrl import private
from recordkit.envs.torchrl.private import call_workers
from recordkit.replay.layers import base_of, render_physics
from recordkit.replay.poses import State
from recordkit.replay.spaces import bounds
from recordkit.replay.starts import Watch, has_start
from recordkit.replay.tracking import Tracker, WrappedSimulator, simulators_of
from recordkit.replay.workers import Pool, install, pool_of, tracker_for
from recordkit.tape.source import Source, name_flags


class WorkerInspector(Inspector):
    """An inspector of a ``ParallelEnv``. It asks all the workers, and takes the first's answer."""

    fetches_objects = False

    def names(self, path: AttributePath) -> list[str]:
        return list(self.value((*path, "__dir__")))

    def value(self, path: AttributePath) -> Any:
        return call_workers(self._env, path)[0]


def env_of(transform: Transform) -> EnvBase | None:
    """Return the env that holds a transform. ``transform.parent`` would rebuild and reset it."""
    try:
        return transform.container
    except ValueError:  # It is in a Compose that no env holds.
        return None


def innermost(env: EnvBase) -> EnvBase:
    while isinstance(env, TransformedEnv):
        env = env.base_env
    return env


def chain(env: EnvBase | Transform) -> Iterator[Transform]:
    """Yield all the transforms of an env, in the order in which they see a step."""
    if isinstance(env, TransformedEnv):
        yield from chain(env.base_env)
        yield from chain(env.transform)
    elif isinstance(env, Compose):
        for transform in env:
            yield from chain(transform)
    elif hasattr(type(env), "set_container"):
        yield env


def traits_of(env: EnvBase) -> EnvTraits:
    base = innermost(env)
    if isinstance(base, SerialEnv):
        inner = private.sub_envs(base)[0]
        traits = traits_of(inner)
        return replace(traits, fps=steps_per_second(inner, traits, None))
    if not isinstance(base, ParallelEnv):
        return probe(Inspector(base))
    if private.shares_buffers(base):
        return probe(WorkerInspector(base))
    # Without shared buffers a worker takes no nested names, so only render() can be asked about.
    names = set(WorkerInspector(base).names(()))
    return EnvTraits(renderer="plain" if names & {"render", "_env", "base_env"} else "none")


def steps_per_second(env: EnvBase, traits: EnvTraits, upto: Transform | None) -> float | None:
    """Return the env's speed after the frame skips of the transforms before ``upto``."""
    fps = traits.fps
    for transform in transforms_before(env, upto):
        if fps and isinstance(transform, FrameSkipTransform):
            fps /= transform.frame_skip
    return fps


def render(base: EnvBase, traits: EnvTraits, envs: Sequence[int]) -> object:
    """Return a list with a picture for each of ``envs``, or the one value that the env renders."""
    if isinstance(base, SerialEnv):
        sub_envs = private.sub_envs(base)
        return [one_picture(render(innermost(sub_envs[index]), traits, [0])) for index in envs]
    inner, is_parallel = private.wrapped_env(base), isinstance(base, ParallelEnv)
    if traits.renderer == "physics":
        if is_parallel and (pictures := call_workers(base, ("_env", "physics", "render"))):
            return [pictures[index] for index in envs]
        return render_physics(inner.physics)
    if traits.renderer == "vmas" and not is_parallel:
        return [inner.render(mode="rgb_array", env_index=index) for index in envs]
    if str(getattr(inner, "render_mode", "")).endswith(("_list", "_tuple")):
        return latest_picture(inner, envs if base.batch_size else None)
    pictures = base.render(mode="rgb_array") if traits.renderer == "vmas" else base.render()
    if not isinstance(pictures, list | tuple):
        return pictures
    if not base.batch_size:
        return one_picture(pictures)
    return [one_picture(pictures[index]) for index in envs]


def describe(
    env: EnvBase,
    transform: Transform,
    traits: EnvTraits,
    batch: tuple[int, ...],
    is_on_device: bool,
) -> Source:
    """Describe ``env``, in which ``transform`` sits, as if it waited for each reset."""
    base = innermost(env)

    def keys(name: str) -> list[Key]:
        return list(
            dict.fromkeys(as_key(key) for layer in (env, base) for key in getattr(layer, name))
        )

    is_native = private.resets_itself(env)
    flags = name_flags(keys("done_keys"), keys("reward_keys"))
    specs = {
        kind: {key_name(as_key(key)): _spec(spec) for key, spec in composite.items(True, True)}
        for kind in ("observation", "action", "reward", "done")
        if (composite := getattr(env, f"full_{kind}_spec")) is not None
    }
    spaces = {kind: _spaces(env, kind) for kind in ("observation", "action")}
    header, groups = traits.description(base, {}, {}), vars(base).get("group_map") or {}
    agents = {str(group): list(map(str, members)) for group, members in groups.items()}
    observed = [
        as_key(key) for layer in (env, base) for key in layer.observation_spec.keys(True, True)
    ]
    return Source(
        batch=batch,
        input_keys=frozenset(keys("action_keys") + keys("state_keys")),
        action_keys=tuple(keys("action_keys")),
        autoreset="same_step" if is_native else "none",
        announces_resets=is_native,
        cameras=_stacks(env, transform),
        fps=steps_per_second(env, traits, transform),
        observation_keys=frozenset(observed + keys("done_keys")),
        # Unless the env resets itself, TorchRL reads the masks on the host at every step anyway.
        resets_on_host=not (is_native and is_on_device),
        description=header | {"specs": specs, "spaces": spaces, "names": agents | header["names"]},
        **flags,
    )


def observation_shapes(env: EnvBase) -> Shapes:
    """The shape and dtype of each observation of one sub-env, as its spec has them."""
    return {
        as_key(key): (tuple(spec.shape[len(env.batch_size) :]), numpy_dtype(name))
        for key, spec in env.observation_spec.items(True, True)
        if (name := str(spec.dtype).removeprefix("torch.")) in DTYPE_NAMES
    }


def _stacks(env: EnvBase, transform: Transform) -> dict[Key, str]:
    """The layouts of the pictures that a ``CatFrames`` before the transform has stacked."""
    layouts: dict[Key, str] = {}
    for earlier in transforms_before(env, transform):
        if isinstance(earlier, CatFrames):
            stacks = stack_layouts(observation_shapes(env), earlier.N)
            layouts |= {key: stacks[key] for key in map(as_key, earlier.out_keys) if key in stacks}
    return layouts


def transforms_before(env: EnvBase, transform: Transform | None) -> list[Transform]:
    """The transforms that see a step before this one does, or all of them for None."""
    return list(itertools.takewhile(lambda other: other is not transform, chain(env)))


def changed_later(env: EnvBase, transform: Transform) -> frozenset[Key]:
    """The keys that the transforms after this one write. A step's inputs have their version."""
    transforms = list(chain(env))
    position = next((index for index, other in enumerate(transforms) if other is transform), 0)
    return frozenset(
        as_key(key)
        for later in transforms[position + 1 :]
        if not hasattr(later, "_recorders")
        for key in later.out_keys or ()
    )


def may_skip_steps(env: EnvBase, transform: Transform) -> bool:
    """Whether an earlier transform can mask a step out, as a user's own is assumed to."""
    return any(
        isinstance(earlier, ConditionalSkip)
        or not earlier._inv_call.__module__.startswith(("torchrl.", "recordkit."))
        for earlier in transforms_before(env, transform)
    )


def _spaces(env: EnvBase, kind: str) -> dict[str, dict[str, Any]]:
    """Describe the specs as the spaces of one sub-env, with all their bounds."""
    spaces, axes = {}, len(env.batch_size)
    for key, spec in getattr(env, f"full_{kind}_spec").items(True, True):
        summary = _spec(spec)
        space: dict[str, Any] = {name: summary[name] for name in ("type", "n") if name in summary}
        space |= {
            "shape": summary["shape"][axes:],
            "dtype": summary["dtype"].removeprefix("torch."),
        }
        if "low" in summary:
            sides = (arrays.as_numpy(getattr(spec.space, side)) for side in ("low", "high"))
            space |= bounds(*(side[(0,) * axes] for side in sides))
        spaces[key_name(as_key(key))] = space
    return spaces


def _spec(spec: TensorSpec) -> dict[str, Any]:
    """Summarise a spec for the header, with at most 64 values of each bound."""
    summary = {"type": type(spec).__name__, "shape": list(spec.shape), "dtype": str(spec.dtype)}
    try:
        space = spec.space
        if isinstance(getattr(space, "n", None), int):
            summary["n"] = space.n
        elif "Bounded" in summary["type"] and space.low.is_cpu:  # Reading from a device would wait.
            for name in ("low", "high"):
                bound = getattr(space, name).numpy()[(0,) * max(len(spec.shape) - 1, 0)]
                summary[name] = [str(limit) for limit in bound.reshape(-1)[:64].tolist()]
    except (AttributeError, NotImplementedError, TypeError, IndexError):
        pass  # Stacked and non-tensor specs have no single space.
    return summary


def _simulators_in(
    env: EnvBase, upto: Transform | None = None, outer: Sequence[Transform] = ()
) -> list[WrappedSimulator]:
    """Return the env's simulators, each with the transforms between it and ``upto``."""
    base = innermost(env)
    around = [*transforms_before(env, upto), *outer]
    if isinstance(base, SerialEnv):
        by_env = (_simulators_in(sub_env, None, around) for sub_env in private.sub_envs(base))
        return list(itertools.chain.from_iterable(by_env))
    skips = [transform for transform in around if isinstance(transform, FrameSkipTransform)]
    repeat = vars(base).get("wrapper_frame_skip", 1) * math.prod(skip.frame_skip for skip in skips)
    around = [transform for transform in around if transform not in skips]
    if base_of(base) is base:
        return [WrappedSimulator(base, around, repeat)]
    return simulators_of(private.wrapped_env(base), around, repeat)


def _pool_of(base: EnvBase) -> Pool | None:
    if not isinstance(base, ParallelEnv):
        return pool_of(base)
    send = partial(private.call_workers, base, ("__eq__",))
    return Pool(base, private.processes(base), send, _simulators_in, seeding_resets=True)


def tracker(
    env: EnvBase, recorder: Transform | None, batch: tuple[int, ...]
) -> Callable[[State | None, bool], Tracker]:
    """Return a ``Source.track`` for the env as ``recorder`` sees it, or for None the whole env."""
    upto = (lambda: None) if recorder is None else weakref.ref(recorder)
    return tracker_for(
        env, batch, lambda env: _simulators_in(env, upto()), _pool_of, seeding_resets=True
    )


def watches(env: EnvBase, starts_env: bool, state: State | None) -> list[Watch]:
    """Return a watch on the resets of each simulator. A batched env has none until it starts.

    With ``starts_env`` a reset is coming, so simulators in other processes are watched there.
    """
    base = innermost(env)
    if starts_env and isinstance(base, SerialEnv | ParallelEnv) and base.is_closed:
        base.start()
    bases = [simulator.base for simulator in _simulators_in(env)]
    if starts_env and len(bases) == 1 and (pool := _pool_of(bases[0])) is not None:
        install(pool, state)
    return [Watch.of(base) for base in bases if has_start(base)]
