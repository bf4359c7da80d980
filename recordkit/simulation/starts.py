"""Sees how each reset of an env starts, and can make a reset start as an earlier one did.

A *start* is a JSON object with the reset's ``seed`` or else the ``random`` state before it, its
``options``, and the ``scene`` after it.
"""

from __future__ import annotations

import functools
import inspect
import json
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from recordkit.errors import ReplayError
from recordkit.simulation import plain
from recordkit.simulation.layers import is_dm_env, is_gymnasium, is_torchrl
from recordkit.simulation.poses import Poses, poses_of

_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
Reset = Callable[..., Any]


def _generator(base: Any) -> Any:
    """Reading ``np_random`` makes it if the env was never seeded, as its reset would."""
    if not is_dm_env(base):
        return getattr(base, "np_random", None)
    task = getattr(base, "task", None)
    return getattr(task, "random", None) or getattr(base, "random_state", None)


def _random_entry(base: Any) -> bytes:
    generator = _generator(base)
    if isinstance(generator, np.random.RandomState):
        state: Mapping[str, Any] = generator.get_state(legacy=False)
    elif isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    else:
        return b'"random":null'
    if state["bit_generator"] == "PCG64" and len(state) == 4:  # Gymnasium's, kept short and quick.
        inner = state["state"]
        words = (inner["state"], inner["inc"], state["has_uint32"], state["uinteger"])
        return b'"random":"%x %x %x %x"' % words
    return _entry("random", plain.encode(state))


def _put_random(base: Any, random: Any) -> None:
    if isinstance(random, str):
        value, increment, has_uint32, uinteger = (int(word, 16) for word in random.split())
        state = {"bit_generator": "PCG64", "state": {"state": value, "inc": increment}}
        state |= {"has_uint32": has_uint32, "uinteger": uinteger}  # type: ignore[dict-item]
    else:
        state = plain.decode(random)
    generator, name = _generator(base), str(state["bit_generator"])
    if isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif generator is not None and name in _BIT_GENERATORS:
        if type(generator.bit_generator).__name__ != name:
            generator = base.np_random = np.random.Generator(getattr(np.random, name)())
        generator.bit_generator.state = state


def _entry(name: str, value: Any) -> bytes:
    return json.dumps({name: value}, separators=(",", ":"))[1:-1].encode()


def has_start(base: Any) -> bool:
    """Whether it is one env, whose reset is known here."""
    is_one = not hasattr(base, "num_envs") and hasattr(base, "__dict__")
    return is_one and (is_gymnasium(base) or is_dm_env(base))


class Watch:
    """Stands in for a base env's ``reset``, which vector envs and TorchRL call out of our sight.

    It changes nothing, unless it is ``imitating``. A copy of the env has its own ``reset`` again.
    """

    def __init__(self, base: Any, name: str) -> None:
        self.base, self.poses = weakref.ref(base), poses_of(base)
        self.count = 0
        # The latest reset's entries, as JSON without its braces.
        self.start = b""
        # The seeds of the latest reset and of the one before.
        self.seeds: tuple[Any, Any] = (None, None)
        # If set, it reads `last_pose` before each reset.
        self.reads_last_pose: Poses | None = None
        self.last_pose: Any = None
        self._name, self._own = name, vars(base).get(name)
        self._scene: tuple[Any, bytes] = (None, b"")
        self._imitation: Callable[[Reset, dict[str, Any]], Any] | None = None

    @classmethod
    def of(cls, base: Any) -> Watch:
        name = "_reset" if is_torchrl(base) else "reset"
        if not isinstance(vars(base).get(name), Watch):
            vars(base)[name] = cls(base, name)
        watch: Watch = vars(base)[name]
        return watch

    def _original(self) -> Reset:
        base = self.base()
        return self._own or functools.partial(getattr(type(base), self._name), base)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._own,) if self._own else self._method_and_base()

    def _method_and_base(self) -> tuple[Reset, Any]:
        return getattr(type(self.base()), self._name), self.base()

    @property
    def __signature__(self) -> inspect.Signature:
        """Gymnasium's checks look at it."""
        return inspect.signature(self._original())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._imitation is not None:
            return self._imitation(functools.partial(self._reset, *args), kwargs)
        return self._reset(*args, **kwargs)

    def _reset(self, *args: Any, **kwargs: Any) -> Any:
        base, seed, options = self.base(), kwargs.get("seed"), kwargs.get("options")
        if self.reads_last_pose is not None and self.count:
            self.last_pose = self.reads_last_pose.read(base)
        is_seeded = isinstance(seed, int | np.integer)
        start = b'"seed":%d' % int(seed) if is_seeded else _random_entry(base)  # type: ignore[arg-type]
        if options is not None:
            start += b"," + _entry("options", plain.encode(options))
        self.start, self.count = b"", self.count + 1
        self.seeds = (seed, self.seeds[0])
        if self._own is None:
            result = getattr(type(base), self._name)(base, *args, **kwargs)
        else:
            result = self._own(*args, **kwargs)
        self.start = start
        return result

    def scene_entry(self) -> bytes:
        """The scene as it is now, or nothing if the env has none."""
        if self.poses is None:
            return b""
        scene = self.poses.read_scene(self.base())
        if scene != self._scene[0]:
            self._scene = (scene, _entry("scene", self.poses.scene_as_json(scene)))
        return self._scene[1]

    @contextmanager
    def imitating(self, start: Mapping[str, Any], finish: Callable[[Any], Any]) -> Iterator[None]:
        """Each reset in this context begins as ``start`` did, and ``finish`` mends its result."""

        def imitate(reset: Reset, kwargs: dict[str, Any]) -> Any:
            if start.get("random") is not None:
                try:
                    _put_random(self.base(), start["random"])
                except (ValueError, TypeError, KeyError, OverflowError) as error:
                    problem = f"The stored random state does not fit this env: {error}."
                    raise ReplayError(problem) from error
            if is_gymnasium(self.base()) and ("seed" in start or "random" in start):
                kwargs = kwargs | reset_arguments(start)
            return finish(reset(**kwargs))

        self._imitation = imitate
        try:
            yield
        finally:
            self._imitation = None


def reset_arguments(start: Mapping[str, Any]) -> dict[str, Any]:
    """Those of Gymnasium's ``reset``."""
    return {"seed": start.get("seed"), "options": plain.decode(start.get("options"))}
