"""Finds out an env's name, speed and way of resetting, without stepping or disturbing it."""

from __future__ import annotations

import inspect
import math
import numbers
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol

from recordkit.tape.source import Autoreset

if TYPE_CHECKING:
    from mujoco import MjModel

# The names that lead from an env to an attribute of it, or of an env that it wraps.
AttributePath = tuple[str, ...]
Renderer = Literal["none", "plain", "vmas", "physics"]
_ATARI_FPS = 60
_MAX_WRAPPERS = 64
# What the common wrappers call the number of times that they repeat an action.
_REPEATS = (
    *("wrapper_frame_skip", "_skip", "num_repeats", "_num_repeats", "_repeat"),
    *("action_repeat", "_action_repeat", "frame_skip", "_frame_skip"),
)


class Inspector(Protocol):
    """A reader of an env's attributes. In another process, asking for a missing one is fatal."""

    def names(self, path: AttributePath) -> list[str]: ...

    def value(self, path: AttributePath) -> Any:
        """The attribute at ``path``, or the result of calling it."""


class LocalInspector:
    """An inspector of an env in this process."""

    def __init__(self, env: object) -> None:
        self._env = env

    def _at(self, path: AttributePath) -> object:
        attribute = self._env
        for name in path:
            attribute = getattr(attribute, name)
        return attribute

    def names(self, path: AttributePath) -> list[str]:
        return dir(self._at(path))

    def value(self, path: AttributePath) -> Any:
        attribute = self._at(path)
        # Not callable(): an attribute such as ``model`` may be a network.
        return attribute() if inspect.isroutine(attribute) else attribute


class SubEnvInspector:
    """An inspector of a Gymnasium env in a worker, which shows all its wrappers as one object.

    ``get`` calls the attribute if it is a method. A value that cannot be pickled would end the
    worker, so only the attributes that are known to be harmless are listed.
    """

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


class _Layers:
    """An env and what it wraps, outermost first."""

    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector
        self._layers: list[tuple[AttributePath, list[str]]] = []
        path: AttributePath | None = ()
        while path is not None and len(self._layers) < _MAX_WRAPPERS:
            names = inspector.names(path)
            self._layers.append((path, names))
            inner = next((name for name in ("base_env", "_env", "env") if name in names), None)
            path = None if inner is None else (*path, inner)

    def has(self, name: str) -> bool:
        return any(name in names for _, names in self._layers)

    def values(self, *attribute: str) -> list[Any]:
        """Return an attribute, or an attribute of it, from each layer that has it, inner first."""
        return [
            self._inspector.value(path + attribute)
            for path, names in reversed(self._layers)
            if attribute[0] in names
            and (len(attribute) == 1 or attribute[1] in self._inspector.names(path + attribute[:1]))
        ]

    def repeats(self) -> float:
        """Return how many steps the innermost env takes for each step of the outermost wrapper."""
        is_flat = isinstance(self._inspector, SubEnvInspector)
        counts = []
        for path, names in self._layers if is_flat else self._layers[:-1]:
            values = (self._inspector.value((*path, name)) for name in _REPEATS if name in names)
            counts.append(next(filter(_is_positive, values), 1))
        return float(math.prod(counts))

    def numbers(self, *attribute: str) -> list[float]:
        return [float(value) for value in self.values(*attribute) if _is_positive(value)]


def _is_positive(value: object) -> bool:
    return isinstance(value, numbers.Real) and float(value) > 0


def probe(inspector: Inspector) -> EnvTraits:
    """Return the traits of the inspected env. A vector env takes some from its first sub-env."""
    layers, is_local = _Layers(inspector), isinstance(inspector, LocalInspector)
    is_sub_env = isinstance(inspector, SubEnvInspector)
    metadata = next((value for value in layers.values("metadata") if isinstance(value, dict)), {})
    names = [
        *layers.values("spec", "id"),
        *layers.values("env_name"),
        *layers.values("scenario_name"),
    ]
    if is_sub_env:  # Gymnasium prints an env as <Wrapper<Env<id>>>.
        names += re.findall(r"<([^<> ]+)>>+$", inspector.value(("__str__",)))
    specs = [spec for spec in layers.values("spec") if spec is not None] if is_local else []
    traits = EnvTraits(
        name=next((name for name in names if isinstance(name, str)), None),
        fps=_fps(layers, metadata),
        autoreset=_declared_autoreset(layers, metadata),
        renderer=_renderer(layers),
        spec=specs[-1] if specs else None,
        action_names=_action_names(layers, can_fetch_model=is_local or is_sub_env),
    )
    sub_env_traits = _first_sub_env(layers) if is_local and layers.has("num_envs") else None
    if sub_env_traits is None:
        return traits
    inherited = {
        name: getattr(sub_env_traits, name) for name in ("name", "fps", "spec", "action_names")
    }
    return replace(traits, **{name: value for name, value in inherited.items() if value})


def _first_sub_env(layers: _Layers) -> EnvTraits | None:
    if env_lists := layers.values("envs"):
        return probe(LocalInspector(env_lists[0][0]))
    if layers.has("parent_pipes") and (pools := layers.values("unwrapped")):
        call = pools[0].call  # An AsyncVectorEnv's.
        inspector = SubEnvInspector(
            has=lambda name: all(call("has_wrapper_attr", name)), get=lambda name: call(name)[0]
        )
        return probe(inspector)
    return None


def _declared_autoreset(layers: _Layers, metadata: dict[str, Any]) -> Autoreset | None:
    """Prefer the env's attribute to its metadata, which some envs share with their whole class."""
    modes: dict[str, Autoreset] = {
        "nextstep": "next_step",
        "samestep": "same_step",
        "disabled": "none",
    }
    if not layers.has("num_envs"):
        return None
    declared = [*layers.values("autoreset_mode"), metadata.get("autoreset_mode")]
    words = (str(getattr(mode, "name", mode)).replace("_", "").lower() for mode in declared)
    return next((modes[word] for word in words if word in modes), None)


def _action_names(layers: _Layers, can_fetch_model: bool) -> tuple[str, ...]:
    if layers.has("ale") and (meanings := layers.values("get_action_meanings")):
        return tuple(meanings[0])
    if can_fetch_model:
        for model in [*layers.values("model"), *layers.values("physics", "model")]:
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


def _fps(layers: _Layers, metadata: dict[str, Any]) -> float | None:
    """Return the steps per second of simulated time. A time step wins over ``render_fps``."""
    periods = [
        *layers.numbers("step_dt"),
        *layers.numbers("dt"),
        *layers.numbers("world", "dt"),
        *layers.numbers("control_timestep"),
    ]
    if periods:
        fps = 1 / periods[0]
    elif layers.has("ale"):
        fps = _ATARI_FPS / (layers.numbers("_frameskip") or [3])[0]
    elif isinstance(metadata.get("render_fps"), numbers.Real) and metadata["render_fps"] > 0:
        fps = float(metadata["render_fps"])
    else:
        return None
    return fps / layers.repeats()


def _renderer(layers: _Layers) -> Renderer:
    if layers.has("scenario") and layers.has("world") and layers.has("render"):
        return "vmas"
    if layers.has("physics") and layers.has("control_timestep"):
        return "physics"
    modes = layers.values("render_mode")
    has_array_mode = any(re.search("array|rgbd|^sensors$|^all$", str(mode)) for mode in modes)
    gives_no_array = layers.has("unwrapped") and modes and not has_array_mode
    return "plain" if layers.has("render") and not gives_no_array else "none"
