"""Finds out an env's name, speed and way of resetting, without stepping or disturbing it."""

from __future__ import annotations

import inspect
import math
import numbers
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from recordkit.tape.source import Autoreset

Path = tuple[str, ...]
_ATARI_FPS = 60
_MAX_WRAPPERS = 64
# What the common wrappers call the number of times that they repeat an action.
_REPEATS = (
    *("wrapper_frame_skip", "_skip", "num_repeats", "_num_repeats", "_repeat"),
    *("action_repeat", "_action_repeat", "frame_skip", "_frame_skip"),
)


class Inspector(Protocol):
    """A reader of an env's attributes. In another process, asking for a missing one is fatal."""

    def names(self, path: Path) -> list[str]: ...

    def value(self, path: Path) -> Any:
        """The attribute at ``path``, or the result of calling it."""


class LocalInspector:
    """An inspector of an env in this process."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def _at(self, path: Path) -> Any:
        found = self._env
        for name in path:
            found = getattr(found, name)
        return found

    def names(self, path: Path) -> list[str]:
        return dir(self._at(path))

    def value(self, path: Path) -> Any:
        found = self._at(path)
        # Not callable(): an attribute such as ``model`` may be a network.
        return found() if inspect.isroutine(found) else found


class SubEnvInspector:
    """An inspector of a Gymnasium env in a worker, which shows all its wrappers' attributes as one.

    ``get`` calls the attribute if it is a method. A value that cannot be pickled would end the
    worker, so only those that are known to be harmless are listed.
    """

    _HARMLESS = (
        *("metadata", "render", "render_mode", "unwrapped", "dt", "ale", "_frameskip"),
        *("get_action_meanings", "init_qpos", "__str__", *_REPEATS),
    )

    def __init__(self, has: Callable[[str], bool], get: Callable[[str], Any]) -> None:
        self._get = get
        self._names = [name for name in self._HARMLESS if has(name)]
        if "init_qpos" in self._names and has("model"):  # MuJoCo's, whose frame_skip is in its dt.
            self._names = [*(name for name in self._names if name != "frame_skip"), "model"]

    def names(self, path: Path) -> list[str]:
        return [] if path else self._names

    def value(self, path: Path) -> Any:
        return self._get(path[0])


@dataclass(frozen=True)
class EnvTraits:
    """What ``probe`` finds out about an env: its name, its speed, and how it resets and renders.

    ``spec`` is Gymnasium's. ``action_names`` name a vector's entries, or an index's values.
    """

    name: str | None = None
    fps: float | None = None
    autoreset: Autoreset | None = None
    renderer: Literal["none", "plain", "vmas", "physics"] = "none"
    spec: Any = None
    action_names: tuple[str, ...] = ()


class _Layers:
    """An env and what it wraps, outermost first."""

    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector
        self._layers: list[tuple[Path, list[str]]] = []
        path: Path | None = ()
        while path is not None and len(self._layers) < _MAX_WRAPPERS:
            names = inspector.names(path)
            self._layers.append((path, names))
            inner = next((name for name in ("base_env", "_env", "env") if name in names), None)
            path = None if inner is None else (*path, inner)

    def has(self, name: str) -> bool:
        return any(name in names for _, names in self._layers)

    def values(self, *attribute: str) -> list[Any]:
        """The attribute of every layer that has it, innermost first."""
        return [
            self._inspector.value(path + attribute)
            for path, names in reversed(self._layers)
            if attribute[0] in names
            and (len(attribute) == 1 or attribute[1] in self._inspector.names(path + attribute[:1]))
        ]

    def repeats(self) -> float:
        """How many steps of the innermost env the wrappers make of one."""
        is_flat = isinstance(self._inspector, SubEnvInspector)
        counts = []
        for path, names in self._layers if is_flat else self._layers[:-1]:
            found = (self._inspector.value((*path, name)) for name in _REPEATS if name in names)
            counts.append(next((each for each in found if _is_positive(each)), 1))
        return float(math.prod(counts))

    def numbers(self, *attribute: str) -> list[float]:
        return [float(each) for each in self.values(*attribute) if _is_positive(each)]


def _is_positive(value: Any) -> bool:
    return isinstance(value, numbers.Real) and float(value) > 0


def probe(inspector: Inspector) -> EnvTraits:
    layers, is_local = _Layers(inspector), isinstance(inspector, LocalInspector)
    metadata = next((each for each in layers.values("metadata") if isinstance(each, dict)), {})
    names = [
        *layers.values("spec", "id"),
        *layers.values("env_name"),
        *layers.values("scenario_name"),
    ]
    if isinstance(inspector, SubEnvInspector):  # Gymnasium prints an env as <Wrapper<Env<id>>>.
        names += re.findall(r"<([^<> ]+)>>+$", inspector.value(("__str__",)))
    specs = [each for each in layers.values("spec") if each is not None] if is_local else []
    traits = EnvTraits(
        name=next((each for each in names if isinstance(each, str)), None),
        fps=_fps(layers, metadata),
        autoreset=_declared_autoreset(layers, metadata),
        renderer=_renderer(layers),
        spec=specs[-1] if specs else None,
        action_names=_action_names(
            layers, can_fetch=is_local or isinstance(inspector, SubEnvInspector)
        ),
    )
    first = _first_sub_env(layers) if is_local and layers.has("num_envs") else None
    if first is None:
        return traits
    known = {name: getattr(first, name) for name in ("name", "fps", "spec", "action_names")}
    return replace(traits, **{name: value for name, value in known.items() if value})


def _first_sub_env(layers: _Layers) -> EnvTraits | None:
    if subs := layers.values("envs"):
        return probe(LocalInspector(subs[0][0]))
    if layers.has("parent_pipes") and (pools := layers.values("unwrapped")):
        call = pools[0].call  # An AsyncVectorEnv's.
        return probe(
            SubEnvInspector(lambda n: all(call("has_wrapper_attr", n)), lambda n: call(n)[0])
        )
    return None


def _declared_autoreset(layers: _Layers, metadata: dict[str, Any]) -> Autoreset | None:
    """The env's own attribute wins, since some write into the metadata of their whole class."""
    modes: dict[str, Autoreset] = {
        "nextstep": "next_step",
        "samestep": "same_step",
        "disabled": "none",
    }
    if not layers.has("num_envs"):
        return None
    given = [*layers.values("autoreset_mode"), metadata.get("autoreset_mode")]
    words = (str(getattr(each, "name", each)).replace("_", "").lower() for each in given)
    return next((modes[word] for word in words if word in modes), None)


def _action_names(layers: _Layers, can_fetch: bool) -> tuple[str, ...]:
    if layers.has("ale") and (meanings := layers.values("get_action_meanings")):
        return tuple(meanings[0])
    models = [*layers.values("model"), *layers.values("physics", "model")] if can_fetch else []
    for model in (getattr(each, "ptr", each) for each in models):  # dm_control wraps MuJoCo's.
        if hasattr(model, "actuator_trnid"):
            return _control_names(model)
    return ()


def _control_names(model: Any) -> tuple[str, ...]:
    """An actuator may take several controls, which are then numbered after its name."""
    actuators = range(len(model.actuator_trnid))
    counts = getattr(model, "actuator_ctrlnum", [1] * len(actuators))
    return tuple(
        _actuator_name(model, index) + (f"_{control}" if counts[index] > 1 else "")
        for index in actuators
        for control in range(counts[index])
    )


def _actuator_name(model: Any, index: int) -> str:
    """An actuator with no name is called after the joint that it drives."""
    actuator = model.actuator(index)
    drives_joint = actuator.trntype[0] == 0
    joint = model.joint(actuator.trnid[0]).name if drives_joint else ""
    return str(actuator.name or joint or index)


def _fps(layers: _Layers, metadata: dict[str, Any]) -> float | None:
    """Steps per second of simulated time. A time step wins over ``render_fps``."""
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


def _renderer(layers: _Layers) -> Literal["none", "plain", "vmas", "physics"]:
    if layers.has("scenario") and layers.has("world") and layers.has("render"):
        return "vmas"
    if layers.has("physics") and layers.has("control_timestep"):
        return "physics"
    modes = layers.values("render_mode")
    draws = any(re.search("array|rgbd|^sensors$|^all$", str(each)) for each in modes)
    is_silent = layers.has("unwrapped") and modes and not draws
    return "plain" if layers.has("render") and not is_silent else "none"
