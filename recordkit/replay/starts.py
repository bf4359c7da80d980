"""Sees how each reset of an env starts, and can make a reset start as an earlier one did.

A *start* is a JSON object with the reset's ``seed`` or else the ``random`` state before it, its
``options``, and the ``scene`` after it.
"""

from __future__ import annotations

import inspect
import json
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import zstandard

from recordkit.errors import ReplayError
from recordkit.replay import plain
from recordkit.replay.layers import is_dm_env, is_gymnasium, is_torchrl
from recordkit.replay.poses import Poses, poses_of

_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
# The start of an episode of which nothing is known.
UNKNOWN_START = b"{}"
Finish = Callable[[Any], Any]
# By the id of the env.
_WATCHES: dict[int, Watch] = {}


def _generator(base: Any) -> Any:
    """Reading ``np_random`` makes it if the env was never seeded, as its reset would."""
    if (generator := getattr(base, "np_random", None)) is not None or not is_dm_env(base):
        return generator
    task = getattr(base, "task", None)
    return getattr(task, "random", None) or getattr(base, "random_state", None)


def beginning_of(base: Any, seed: Any, options: Any) -> bytes:
    """Just before a reset: its seed, or else the random state, and its options, as JSON entries."""
    if seed is not None and isinstance(seed, (int, np.integer)):
        chance = b'"seed":%d' % int(seed)
    elif isinstance(generator := _generator(base), np.random.Generator):
        chance = _random_entry(generator.bit_generator.state)
    elif isinstance(generator, np.random.RandomState):
        chance = _random_entry(generator.get_state(legacy=False))
    else:
        chance = b'"random":null'
    return (
        chance
        if options is None
        else b"%s,%s" % (chance, _entry("options", plain.encode_arguments(options)))
    )


def _random_entry(state: Mapping[str, Any]) -> bytes:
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
    is_one = not hasattr(base, "num_envs")
    return is_one and (is_gymnasium(base) or is_dm_env(base))


class _Hook:
    """A descriptor that takes the place of ``reset`` in an env's class, while any env is watched.

    It gives a watched env its ``Watch``, and any other env the method that it would have had. An
    attribute of the env itself would be shared with its copies, which would then reset it.
    """

    def __init__(self, kind: type, name: str) -> None:
        self._kind, self._name = kind, name
        self._own_method = vars(kind).get(name)
        # By the id of the env.
        self.watches: dict[int, Watch] = {}

    @classmethod
    def add(cls, kind: type, name: str, env_id: int, watch: Watch) -> _Hook:
        if not isinstance(hook := vars(kind).get(name), _Hook):
            setattr(kind, name, hook := cls(kind, name))
        hook.watches[env_id] = watch
        return hook

    def remove(self, env_id: int) -> None:
        """With its last env, the class is put back as it was."""
        self.watches.pop(env_id, None)
        if self.watches or vars(self._kind).get(self._name) is not self:
            return
        if self._own_method is None:
            delattr(self._kind, self._name)
        else:
            setattr(self._kind, self._name, self._own_method)

    def original(self, env: Any, kind: type | None = None) -> Any:
        if self._own_method is not None:
            return self._own_method.__get__(env, kind)
        return getattr(super(self._kind, kind if env is None else env), self._name)

    def __get__(self, env: Any, kind: type | None = None) -> Any:
        return self.watches.get(id(env)) or self.original(env, kind)

    def __reduce__(self) -> tuple[Any, ...]:
        """A class that is pickled whole, as one of the main script is, gets its method back."""
        return operator.getitem, ((self.original(None, self._kind),), 0)


class Watch:
    """What is known of a base env's resets. While it is held, it stands in for the env's ``reset``.

    That is needed only where no wrapper of ours can see the reset, as within a vector env or
    TorchRL. A watch changes nothing, unless it is ``imitating``.
    """

    def __init__(self, base: Any) -> None:
        self.base, self.poses = weakref.ref(base), poses_of(base)
        self.count = 0
        # How the latest reset began, unless it failed.
        self.beginning = b""
        # The seeds of the latest reset and of the one before.
        self.seeds: tuple[Any, Any] = (None, None)
        # If set, it reads `last_pose` before each reset.
        self.reads_last_pose: Poses | None = None
        self.last_pose: Any = None
        self._id, self._takes_seed = id(base), is_gymnasium(base)
        self._name = "_reset" if is_torchrl(base) else "reset"
        # By the id of its holder, a function to call after each reset.
        self._holders: dict[int, Callable[[], object]] = {}
        self._hook: _Hook | None = None
        self._is_in_reset = False
        self._scene: tuple[Any, bytes] = (None, b"")
        self._imitation: Callable[[dict[str, Any]], tuple[dict[str, Any], Finish]] | None = None

    @classmethod
    def of(cls, base: Any) -> Watch:
        if id(base) not in _WATCHES:
            watch = _WATCHES[id(base)] = cls(base)
            weakref.finalize(base, watch._forget).atexit = False
        return _WATCHES[id(base)]

    def _forget(self) -> None:
        _WATCHES.pop(self._id, None)
        if self._hook is not None:
            self._hook.remove(self._id)

    def hold(self, holder: object, on_reset: Callable[[], object] = tuple) -> None:
        """Stand in for the env's ``reset`` until ``holder`` lets go."""
        if (base := self.base()) is not None:
            self._holders[id(holder)] = on_reset
            self._hook = _Hook.add(type(base), self._name, self._id, self)

    def let_go(self, holder: object) -> None:
        self._holders.pop(id(holder), None)
        if self._hook is not None and not self._holders:
            self._hook.remove(self._id)

    def _original(self) -> Any:
        assert self._hook is not None
        return self._hook.original(self.base())

    @property
    def __signature__(self) -> inspect.Signature:
        """Gymnasium's checks look at it."""
        return inspect.signature(self._original())

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.base(), self._name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        base, reset, finish = self.base(), self._original(), None
        if self._is_in_reset:  # It is trying again, which follows from how it began.
            return reset(*args, **kwargs)
        if self._imitation is not None:
            kwargs, finish = self._imitation(kwargs)
            args = () if "seed" in kwargs else args
        seed = options = None
        if self._takes_seed:
            given = dict(zip(("seed", "options"), args, strict=False)) | kwargs if args else kwargs
            seed, options = given.get("seed"), given.get("options")
        if self.reads_last_pose is not None and self.count:
            self.last_pose = self.reads_last_pose.read(base)
        beginning = beginning_of(base, seed, options)
        self.beginning, self.count, self.seeds = b"", self.count + 1, (seed, self.seeds[0])
        self._is_in_reset = True
        try:
            result = reset(*args, **kwargs)
        finally:
            self._is_in_reset = False
        self.beginning = beginning
        for on_reset in self._holders.values():
            on_reset()
        return result if finish is None else finish(result)

    def put_scene(self, start: Mapping[str, Any], aims: bool) -> None:
        if self.poses is not None and "scene" in start:
            try:
                self.poses.put_scene(self.base(), start["scene"], aims)
            except (ValueError, TypeError, zstandard.ZstdError) as error:
                raise ReplayError(
                    f"This env is not the one that was recorded: {error}. Its version may differ."
                ) from error

    def scene_entry(self) -> bytes:
        """The scene as it is now, or nothing if the env has none."""
        if self.poses is None:
            return b""
        scene = self.poses.read_scene(self.base())
        if scene != self._scene[0]:
            self._scene = (scene, _entry("scene", self.poses.scene_as_json(scene)))
        return self._scene[1]

    @contextmanager
    def imitating(self, start: Mapping[str, Any], finish: Finish) -> Iterator[None]:
        """Each reset in this context begins as ``start`` did, and ``finish`` mends its result."""

        def imitate(kwargs: dict[str, Any]) -> tuple[dict[str, Any], Finish]:
            if start.get("random") is not None:
                try:
                    _put_random(self.base(), start["random"])
                except (ValueError, TypeError, KeyError, OverflowError) as error:
                    problem = f"The stored random state does not fit this env: {error}."
                    raise ReplayError(problem) from error
            if is_gymnasium(self.base()) and ("seed" in start or "random" in start):
                kwargs = kwargs | reset_arguments(start)
            return kwargs, finish

        self._imitation = imitate
        self.hold(imitate)
        try:
            yield
        finally:
            self._imitation = None
            self.let_go(imitate)


def reset_arguments(start: Mapping[str, Any]) -> dict[str, Any]:
    """Those of Gymnasium's ``reset``."""
    return {"seed": start.get("seed"), "options": plain.decode(start.get("options"))}
