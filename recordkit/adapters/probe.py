"""Finds out an env's name, speed and way of resetting, without stepping or disturbing it."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from recordkit.pipeline.source import Autoreset

Path = tuple[str, ...]
_ATARI_FPS = 60
_MAX_WRAPPERS = 64


class Peek(Protocol):
    """Looks at an env that may be in another process, where a failed look-up is fatal."""

    def names(self, path: Path) -> list[str]: ...

    def value(self, path: Path) -> Any:
        """The attribute at ``path``, or the result of calling it."""


class LocalPeek:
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
        return found() if callable(found) else found


@dataclass(frozen=True)
class Facts:
    name: str | None = None
    fps: float | None = None
    autoreset: Autoreset = "none"
    renderer: Literal["none", "plain", "vmas", "physics"] = "none"


class _Layers:
    """An env and what it wraps, outermost first."""

    def __init__(self, peek: Peek) -> None:
        self._peek = peek
        self._layers: list[tuple[Path, list[str]]] = []
        path: Path | None = ()
        while path is not None and len(self._layers) < _MAX_WRAPPERS:
            names = peek.names(path)
            self._layers.append((path, names))
            inner = next((name for name in ("base_env", "_env", "env") if name in names), None)
            path = None if inner is None else (*path, inner)

    def has(self, name: str) -> bool:
        return any(name in names for _, names in self._layers)

    def values(self, *attribute: str) -> list[Any]:
        """The attribute of every layer that has it, innermost first."""
        return [
            self._peek.value(path + attribute)
            for path, names in reversed(self._layers)
            if attribute[0] in names
            and (len(attribute) == 1 or attribute[1] in self._peek.names(path + attribute[:1]))
        ]

    def numbers(self, *attribute: str) -> list[float]:
        return [float(v) for v in self.values(*attribute) if isinstance(v, numbers.Real) and v > 0]  # type: ignore[operator]


def probe(peek: Peek) -> Facts:
    layers = _Layers(peek)
    metadata = next((each for each in layers.values("metadata") if isinstance(each, dict)), {})
    mode = (
        str(getattr(metadata.get("autoreset_mode"), "name", "")) if layers.has("num_envs") else ""
    )
    autoreset: dict[str, Autoreset] = {"NEXT_STEP": "next_step", "SAME_STEP": "same_step"}
    names = [
        *layers.values("spec", "id"),
        *layers.values("env_name"),
        *layers.values("scenario_name"),
    ]
    name = next((each for each in names if isinstance(each, str)), None)
    fps = _fps(layers, metadata)
    if layers.has("num_envs") and (subs := layers.values("envs")) and isinstance(peek, LocalPeek):
        first = probe(LocalPeek(subs[0][0]))
        name, fps = first.name or name, first.fps or fps
    return Facts(name, fps, autoreset.get(mode, "none"), _renderer(layers))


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
        fps /= (layers.numbers("frame_skip") or [1])[0] if layers.has("noop_max") else 1
    elif isinstance(metadata.get("render_fps"), numbers.Real) and metadata["render_fps"] > 0:
        fps = float(metadata["render_fps"])
    else:
        return None
    return fps / (layers.numbers("wrapper_frame_skip") or [1])[0]


def _renderer(layers: _Layers) -> Literal["none", "plain", "vmas", "physics"]:
    if layers.has("scenario") and layers.has("world") and layers.has("render"):
        return "vmas"
    if layers.has("physics") and layers.has("control_timestep"):
        return "physics"
    modes = layers.values("render_mode")
    is_silent = (
        layers.has("unwrapped") and modes and not any("array" in str(each) for each in modes)
    )
    return "plain" if layers.has("render") and not is_silent else "none"
