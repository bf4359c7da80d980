"""Finds out an env's name, speed and way of resetting, without stepping or disturbing it."""

from __future__ import annotations

import functools
import inspect
import json
import math
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from recordkit._base.dtypes import Key
from recordkit._secrets import without_secrets
from recordkit.replay.spaces import spaces_description
from recordkit.tape.source import Autoreset

if TYPE_CHECKING:
    from mujoco import MjModel

# The names that lead from an env to an attribute of it, or of an env that it wraps.
AttributePath = tuple[str, ...]
Renderer = Literal["none", "plain", "vmas", "physics"]
_ATARI_FPS = 60
_MAX_WRAPPERS = 64
_MAX_REPR = 1000
# What the common wrappers call the number of times that they repeat an action.
_REPEATS = (
    *("wrapper_frame_skip", "_skip", "num_repeats", "_num_repeats", "_repeat"),
    *("action_repeat", "_action_repeat", "frame_skip", "_frame_skip"),
)


@dataclass(frozen=True)
class EnvTraits:
    """What ``probe`` finds out about an env: its name, its speed, and how it resets and renders.

    ``spec`` is Gymnasium's ``EnvSpec``. ``action_names`` has a name for each entry of a continuous
    action, or for each value of a discrete one.
    """

    name: str | None = None
    fps: float | None = None
    autoreset: Autoreset | None = None
    renderer: Renderer = "none"
    spec: object = None
    action_names: tuple[str, ...] = ()

    def description(
        self, base: object, observations: Mapping[Key, object], actions: Mapping[Key, object]
    ) -> dict[str, Any]:
        """Return the header's entries about an unwrapped env, given one sub-env's spaces by key."""
        return {
            "env": self.name or type(base).__name__,
            "env_spec": _spec_as_json(self.spec),
            "names": {"action": list(self.action_names)} if self.action_names else {},
            **spaces_description(observations, actions),
        }


def _as_json(value: object) -> object:
    """Stand in for what JSON cannot hold. A set is sorted, as its order differs by process."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return repr(value)[:_MAX_REPR]


def _spec_as_json(env_spec: object) -> object:
    """Return any Gymnasium ``EnvSpec`` as a dict, with the ``repr`` of what JSON cannot hold."""
    if not (is_dataclass(env_spec) and hasattr(env_spec, "entry_point")):
        return None
    spec = {field.name: getattr(env_spec, field.name) for field in fields(env_spec) if field.init}
    spec["additional_wrappers"] = [vars(wrapper) for wrapper in spec.get("additional_wrappers", ())]
    spec = without_secrets(spec)  # JSON would drop the names of a named tuple's fields.
    text = json.dumps(spec, default=_as_json, skipkeys=True)
    return json.loads(text, parse_constant=lambda name: str(float(name)))


class Inspector:
    """A reader of the attributes of an env in this process, and of the envs that it wraps.

    For an env in another process, a subclass overrides ``names`` and ``value``. There, asking for a
    missing attribute is fatal, so only those that ``names`` lists are asked for.
    """

    # Whether whole objects, such as a spec or a model, may be asked for.
    fetches_objects = True
    # Whether the env and all its wrappers look like one object.
    is_flat = False

    def __init__(self, env: object) -> None:
        self._env = env

    def names(self, path: AttributePath) -> list[str]:
        return dir(functools.reduce(getattr, path, self._env))

    def value(self, path: AttributePath) -> Any:
        """The attribute at ``path``, or the result of calling it."""
        attribute = functools.reduce(getattr, path, self._env)
        # Not callable(): an attribute such as ``model`` may be a network.
        return attribute() if inspect.isroutine(attribute) else attribute

    @functools.cached_property
    def _layers(self) -> list[tuple[AttributePath, list[str]]]:
        """The env and what it wraps, outermost first, each as its path and its names."""
        layers: list[tuple[AttributePath, list[str]]] = []
        path: AttributePath | None = ()
        while path is not None and len(layers) < _MAX_WRAPPERS:
            layers.append((path, names := self.names(path)))
            inner = next((name for name in ("base_env", "_env", "env") if name in names), None)
            path = None if inner is None else (*path, inner)
        return layers

    def has(self, name: str) -> bool:
        return any(name in names for _, names in self._layers)

    def values(self, *attribute: str) -> list[Any]:
        """Return an attribute, or an attribute of it, from each layer that has it, inner first."""
        return [
            self.value(path + attribute)
            for path, names in reversed(self._layers)
            if attribute[0] in names
            and (len(attribute) == 1 or attribute[1] in self.names(path + attribute[:1]))
        ]

    def numbers(self, *attribute: str) -> list[float]:
        return [float(value) for value in self.values(*attribute) if _is_positive(value)]

    def repeats(self) -> float:
        """Return how many steps the innermost env takes for each step of the outermost wrapper."""
        counts = []
        for path, names in self._layers if self.is_flat else self._layers[:-1]:
            values = (self.value((*path, name)) for name in _REPEATS if name in names)
            counts.append(next(filter(_is_positive, values), 1))
        return float(math.prod(counts))


class SubEnvInspector(Inspector):
    """An inspector of a Gymnasium env in a worker, which shows all its wrappers as one object.

    ``get`` calls the attribute if it is a method. A value that cannot be pickled would end the
    worker, so only the attributes that are known to be harmless are listed.
    """

    is_flat = True
    _HARMLESS = (
        *("metadata", "render", "render_mode", "unwrapped", "dt", "ale", "_frameskip"),
        *("get_action_meanings", "init_qpos", "__str__", *_REPEATS),
    )

    def __init__(self, has: Callable[[str], bool], get: Callable[[str], object]) -> None:
        self._get = get
        self._names = [name for name in self._HARMLESS if has(name)]
        # A MuJoCo env's `dt` already includes its `frame_skip`.
        if "init_qpos" in self._names and has("model"):
            self._names = [*(name for name in self._names if name != "frame_skip"), "model"]

    def names(self, path: AttributePath) -> list[str]:
        return [] if path else self._names

    def value(self, path: AttributePath) -> Any:
        return self._get(path[0])


def _is_positive(value: object) -> bool:
    return isinstance(value, numbers.Real) and float(value) > 0


def probe(inspector: Inspector) -> EnvTraits:
    """Return the traits of the inspected env. A vector env takes some from its first sub-env."""
    metadata = next(
        (value for value in inspector.values("metadata") if isinstance(value, dict)), {}
    )
    names = [
        *inspector.values("spec", "id"),
        *inspector.values("env_name"),
        *inspector.values("scenario_name"),
    ]
    if inspector.is_flat:  # Gymnasium prints an env as <Wrapper<Env<id>>>.
        names += re.findall(r"<([^<> ]+)>>+$", inspector.value(("__str__",)))
    specs = inspector.values("spec") if inspector.fetches_objects else []
    traits = EnvTraits(
        name=next((name for name in names if isinstance(name, str)), None),
        fps=_fps(inspector, metadata),
        autoreset=_declared_autoreset(inspector, metadata),
        renderer=_renderer(inspector),
        spec=next((spec for spec in reversed(specs) if spec is not None), None),
        action_names=_action_names(inspector),
    )
    is_vector = inspector.fetches_objects and inspector.has("num_envs")
    if not is_vector or (sub_env_traits := _first_sub_env(inspector)) is None:
        return traits
    inherited = {
        name: getattr(sub_env_traits, name) for name in ("name", "fps", "spec", "action_names")
    }
    return replace(traits, **{name: value for name, value in inherited.items() if value})


def _first_sub_env(inspector: Inspector) -> EnvTraits | None:
    if env_lists := inspector.values("envs"):
        return probe(Inspector(env_lists[0][0]))
    if inspector.has("parent_pipes") and (pools := inspector.values("unwrapped")):
        call = pools[0].call  # An AsyncVectorEnv's.
        in_worker = SubEnvInspector(
            has=lambda name: all(call("has_wrapper_attr", name)), get=lambda name: call(name)[0]
        )
        return probe(in_worker)
    return None


def _declared_autoreset(inspector: Inspector, metadata: dict[str, Any]) -> Autoreset | None:
    """Prefer the env's attribute to its metadata, which some envs share with their whole class."""
    modes: dict[str, Autoreset] = {
        "nextstep": "next_step",
        "samestep": "same_step",
        "disabled": "none",
    }
    if not inspector.has("num_envs"):
        return None
    declared = [*inspector.values("autoreset_mode"), metadata.get("autoreset_mode")]
    words = (str(getattr(mode, "name", mode)).replace("_", "").lower() for mode in declared)
    return next((modes[word] for word in words if word in modes), None)


def _action_names(inspector: Inspector) -> tuple[str, ...]:
    if inspector.has("ale") and (meanings := inspector.values("get_action_meanings")):
        return tuple(meanings[0])
    if inspector.fetches_objects:
        for model in [*inspector.values("model"), *inspector.values("physics", "model")]:
            model = getattr(model, "ptr", model)  # dm_control wraps MuJoCo's model.
            if hasattr(model, "actuator_trnid"):
                return _control_names(model)
    return ()


def _control_names(model: MjModel) -> tuple[str, ...]:
    """Name each control after its actuator, with a number if the actuator takes several."""
    actuators = range(len(model.actuator_trnid))
    counts = getattr(model, "actuator_ctrlnum", [1] * len(actuators))
    return tuple(
        _actuator_name(model, index) + (f"_{control}" if counts[index] > 1 else "")
        for index in actuators
        for control in range(counts[index])
    )


def _actuator_name(model: MjModel, index: int) -> str:
    """An actuator with no name is called after the joint that it drives."""
    actuator = model.actuator(index)
    drives_joint = actuator.trntype[0] == 0
    joint = model.joint(actuator.trnid[0]).name if drives_joint else ""
    return str(actuator.name or joint or index)


def _fps(inspector: Inspector, metadata: dict[str, Any]) -> float | None:
    """Return the steps per second of simulated time. A time step wins over ``render_fps``."""
    periods = [
        *inspector.numbers("step_dt"),
        *inspector.numbers("dt"),
        *inspector.numbers("world", "dt"),
        *inspector.numbers("control_timestep"),
    ]
    if periods:
        fps = 1 / periods[0]
    elif inspector.has("ale"):
        fps = _ATARI_FPS / (inspector.numbers("_frameskip") or [3])[0]
    elif isinstance(metadata.get("render_fps"), numbers.Real) and metadata["render_fps"] > 0:
        fps = float(metadata["render_fps"])
    else:
        return None
    return fps / inspector.repeats()


def _renderer(inspector: Inspector) -> Renderer:
    if inspector.has("scenario") and inspector.has("world") and inspector.has("render"):
        return "vmas"
    if inspector.has("physics") and inspector.has("control_timestep"):
        return "physics"
    modes = inspector.values("render_mode")
    has_array_mode = any(re.search("array|rgbd|^sensors$|^all$", str(mode)) for mode in modes)
    gives_no_array = inspector.has("unwrapped") and modes and not has_array_mode
    return "plain" if inspector.has("render") and not gives_no_array else "none"
