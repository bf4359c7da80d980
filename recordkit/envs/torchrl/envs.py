"""What the recorders need to know of a TorchRL env: its keys, its pictures and its simulators."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torchrl.envs import (
    CatFrames,
    Compose,
    ConditionalSkip,
    FrameSkipTransform,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
)

from recordkit._base import arrays
from recordkit._base.dtypes import DTYPE_NAMES, Key, as_key, key_name, numpy_dtype
from recordkit.envs.describe import env_spec
from recordkit.envs.leaves import Shapes, stack_layouts
from recordkit.envs.probe import EnvTraits, LocalInspector, Path, probe
from recordkit.envs.rendering import latest_picture, one_picture
from recordkit.envs.torchrl import private
from recordkit.envs.torchrl.private import call_workers
from recordkit.replay.layers import base_of, render_physics
from recordkit.replay.poses import State
from recordkit.replay.spaces import bounds
from recordkit.replay.starts import Watch, has_start
from recordkit.replay.tracking import Tracker, WrappedSimulator, simulators_of
from recordkit.replay.workers import Pool, install, pool_of, tracker_for
from recordkit.tape.source import Source, flag_keys


class WorkerInspector:
    """An inspector of a ``ParallelEnv``. It asks all the workers, and takes the first's answer."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def names(self, path: Path) -> list[str]:
        return list(self.value((*path, "__dir__")))

    def value(self, path: Path) -> Any:
        return call_workers(self._env, path)[0]


def env_of(transform: Any) -> Any:
    """The env that holds a transform. Unlike ``parent``, this doesn't rebuild or reset it."""
    try:
        return transform.container
    except ValueError:  # It is in a Compose that no env holds.
        return None


def innermost(env: Any) -> Any:
    while isinstance(env, TransformedEnv):
        env = env.base_env
    return env


def chain(env: Any) -> Iterator[Any]:
    """All the transforms of an env, in the order in which they see a step."""
    if isinstance(env, TransformedEnv):
        yield from chain(env.base_env)
        yield from chain(env.transform)
    elif isinstance(env, Compose):
        for transform in env:
            yield from chain(transform)
    elif hasattr(type(env), "set_container"):
        yield env


def traits_of(env: Any) -> EnvTraits:
    base = innermost(env)
    if isinstance(base, SerialEnv):
        inner = private.sub_envs(base)[0]
        return replace(traits_of(inner), fps=steps_per_second(inner, traits_of(inner), None))
    if not isinstance(base, ParallelEnv):
        return probe(LocalInspector(base))
    if private.shares_buffers(base):
        return probe(WorkerInspector(base))
    # Without shared buffers a worker takes no nested names, so only render() can be asked about.
    names = set(WorkerInspector(base).names(()))
    return EnvTraits(renderer="plain" if names & {"render", "_env", "base_env"} else "none")


def steps_per_second(env: Any, traits: EnvTraits, upto: Any) -> float | None:
    fps = traits.fps
    for transform in chain(env):
        if transform is upto:
            break
        if fps and isinstance(transform, FrameSkipTransform):
            fps /= transform.frame_skip
    return fps


def render(base: Any, traits: EnvTraits, envs: Sequence[int]) -> Any:
    """A list with a picture for each of ``envs``, or whatever single value the env returns."""
    if isinstance(base, SerialEnv):
        subs = private.sub_envs(base)
        return [one_picture(render(innermost(subs[index]), traits, [0])) for index in envs]
    if traits.renderer == "physics":
        pictures = (
            call_workers(base, ("_env", "physics", "render"))
            if isinstance(base, ParallelEnv)
            else None
        )
        return (
            [pictures[index] for index in envs]
            if pictures
            else render_physics(private.wrapped_env(base).physics)
        )
    if traits.renderer == "vmas" and not isinstance(base, ParallelEnv):
        return [
            private.wrapped_env(base).render(mode="rgb_array", env_index=index) for index in envs
        ]
    inner = private.wrapped_env(base)
    if str(getattr(inner, "render_mode", "")).endswith(("_list", "_tuple")):
        return latest_picture(inner, envs if base.batch_size else None)
    pictures = base.render(mode="rgb_array") if traits.renderer == "vmas" else base.render()
    if not isinstance(pictures, list | tuple):
        return pictures
    if not base.batch_size:
        return one_picture(pictures)
    return [one_picture(pictures[index]) for index in envs]


def describe(
    env: Any, transform: Any, traits: EnvTraits, batch: tuple[int, ...], is_on_device: bool
) -> Source:
    """Describe ``env``, in which ``transform`` sits, as if it waited for each reset."""
    base = innermost(env)

    def keys(name: str) -> list[Key]:
        return list(
            dict.fromkeys(as_key(key) for each in (env, base) for key in getattr(each, name))
        )

    is_native = private.resets_itself(env)
    flags = flag_keys(keys("done_keys"), keys("reward_keys"))
    specs = {
        kind: {key_name(as_key(key)): _spec(spec) for key, spec in specs.items(True, True)}
        for kind in ("observation", "action", "reward", "done")
        if (specs := getattr(env, f"full_{kind}_spec")) is not None
    }
    observed = [
        as_key(key) for each in (env, base) for key in each.observation_spec.keys(True, True)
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
        description={
            "env": traits.name or type(base).__name__,
            "env_spec": env_spec(traits),
            "specs": specs,
            "spaces": {kind: _spaces(env, kind) for kind in ("observation", "action")},
            "names": _names(base, traits),
        },
        **flags,
    )


def observation_shapes(env: Any) -> Shapes:
    """The shape and dtype of each observation of one sub-env, as its spec has them."""
    return {
        as_key(key): (tuple(spec.shape[len(env.batch_size) :]), numpy_dtype(name))
        for key, spec in env.observation_spec.items(True, True)
        if (name := str(spec.dtype).removeprefix("torch.")) in DTYPE_NAMES
    }


def _stacks(env: Any, transform: Any) -> dict[Key, str]:
    """The layouts of the pictures that a ``CatFrames`` before the transform has stacked."""
    layouts: dict[Key, str] = {}
    for earlier in before(env, transform):
        if isinstance(earlier, CatFrames):
            stacks = stack_layouts(observation_shapes(env), earlier.N)
            layouts |= {key: stacks[key] for key in map(as_key, earlier.out_keys) if key in stacks}
    return layouts


def before(env: Any, transform: Any) -> list[Any]:
    """The transforms that see a step before this one does."""
    return list(itertools.takewhile(lambda each: each is not transform, chain(env)))


def changed_later(env: Any, transform: Any) -> frozenset[Key]:
    """The keys that the transforms after this one write. A step is given their version."""
    transforms = list(chain(env))
    later = transforms[next((i for i, each in enumerate(transforms) if each is transform), 0) + 1 :]
    return frozenset(
        as_key(key)
        for each in later
        if not hasattr(each, "_recorders")
        for key in each.out_keys or ()
    )


def may_skip_steps(env: Any, transform: Any) -> bool:
    """Whether a transform before this one can mask a step out. A user's own is taken to."""
    return any(
        isinstance(each, ConditionalSkip)
        or not each._inv_call.__module__.startswith(("torchrl.", "recordkit."))
        for each in before(env, transform)
    )


def _names(base: Any, traits: EnvTraits) -> dict[str, list[str]]:
    """A multi-agent wrapper lists the agents of each group."""
    own = vars(base).get("group_map")
    names = {str(group): list(map(str, agents)) for group, agents in (own or {}).items()}
    return names | ({"action": list(traits.action_names)} if traits.action_names else {})


def _spaces(env: Any, kind: str) -> dict[str, dict[str, Any]]:
    """The specs as those of one sub-env, with their whole bounds."""
    found, axes = {}, len(env.batch_size)
    for key, spec in getattr(env, f"full_{kind}_spec").items(True, True):
        brief = _spec(spec)
        space: dict[str, Any] = {name: brief[name] for name in ("type", "n") if name in brief}
        space |= {"shape": brief["shape"][axes:], "dtype": brief["dtype"].removeprefix("torch.")}
        if "low" in brief:
            sides = (arrays.as_numpy(getattr(spec.space, side)) for side in ("low", "high"))
            space |= bounds(*(side[(0,) * axes] for side in sides))
        found[key_name(as_key(key))] = space
    return found


def _spec(spec: Any) -> dict[str, Any]:
    found = {"type": type(spec).__name__, "shape": list(spec.shape), "dtype": str(spec.dtype)}
    try:
        space = spec.space
        if isinstance(getattr(space, "n", None), int):
            found["n"] = space.n
        elif "Bounded" in found["type"] and space.low.is_cpu:  # Reading from a device would wait.
            for name in ("low", "high"):
                bound = getattr(space, name).numpy()[(0,) * max(len(spec.shape) - 1, 0)]
                found[name] = [str(each) for each in bound.reshape(-1)[:64].tolist()]
    except (AttributeError, NotImplementedError, TypeError, IndexError):
        pass  # Stacked and non-tensor specs have no single space.
    return found


def _within(env: Any, upto: Any = None, outer: Sequence[Any] = ()) -> list[WrappedSimulator]:
    """``upto`` is the recorder: the transforms after it change nothing that it sees."""
    base = innermost(env)
    around = [*itertools.takewhile(lambda each: each is not upto, chain(env)), *outer]
    if isinstance(base, SerialEnv):
        return [each for sub in private.sub_envs(base) for each in _within(sub, None, around)]
    skips = [each for each in around if isinstance(each, FrameSkipTransform)]
    repeat = vars(base).get("wrapper_frame_skip", 1) * math.prod(it.frame_skip for it in skips)
    around = [transform for transform in around if transform not in skips]
    if base_of(base) is base:
        return [WrappedSimulator(base, around, repeat)]
    return simulators_of(private.wrapped_env(base), around, repeat)


def _pool_of(base: Any) -> Pool | None:
    if not isinstance(base, ParallelEnv):
        return pool_of(base)
    send = partial(private.call_workers, base, ("__eq__",))
    return Pool(base, private.processes(base), send, _within, seeds_apart=True)


def tracker(
    env: Any, recorder: Any, batch: tuple[int, ...]
) -> Callable[[State | None, bool], Tracker]:
    """A ``Source.track`` for the env as ``recorder`` sees it, or with None for the whole chain."""
    upto = (lambda: None) if recorder is None else weakref.ref(recorder)
    return tracker_for(env, batch, lambda each: _within(each, upto()), _pool_of, seeds_apart=True)


def watches(env: Any, starts_env: bool, state: State | None) -> list[Watch]:
    """Those of the env's simulators. A batch has none until it has started.

    With ``starts_env`` a reset is coming, so simulators in other processes are watched there.
    """
    base = innermost(env)
    if starts_env and isinstance(base, SerialEnv | ParallelEnv) and base.is_closed:
        base.start()
    bases = [simulator.base for simulator in _within(env)]
    if starts_env and len(bases) == 1 and (pool := _pool_of(bases[0])) is not None:
        install(pool, state)
    return [Watch.of(base) for base in bases if has_start(base)]
