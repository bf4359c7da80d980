"""Sees how each reset of an env starts, and can make a reset start as an earlier one did.

The hook is in the env's class, and only while it is needed. An attribute of the env itself would be
shared with its copies, which would then act on the original.

A *start* is a JSON object with the reset's ``seed`` or else the ``random`` state before it, its
``options``, the ``attributes`` that the env had changed by then, and the ``world`` after it.
"""

from __future__ import annotations

import inspect
import json
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from recordkit.errors import ReplayError
from recordkit.replay import plain
from recordkit.replay.layers import is_dm_env, is_gymnasium, is_torchrl
from recordkit.replay.worlds import Attributes

# It is given the method that it stands in for, and then the call's arguments.
Taker = Callable[..., Any]


class _Hook:
    """A descriptor that gives a hooked env its ``_Method``, and any other its usual one."""

    def __init__(self, kind: type, name: str) -> None:
        self._kind, self.name = kind, name
        self._own_method = vars(kind).get(name)
        # By the id of the env.
        self.methods: dict[int, _Method] = {}

    def remove(self, env_id: int, taker: Taker) -> None:
        """With its last env, the class is put back as it was."""
        self.methods[env_id].takers.remove(taker)
        if not self.methods[env_id].takers:
            del self.methods[env_id]
        if self.methods or vars(self._kind).get(self.name) is not self:
            return
        if self._own_method is None:
            delattr(self._kind, self.name)
        else:
            setattr(self._kind, self.name, self._own_method)

    def original(self, env: Any, kind: type | None = None) -> Any:
        if self._own_method is not None:
            return self._own_method.__get__(env, kind)
        return getattr(super(self._kind, kind if env is None else env), self.name)

    def __get__(self, env: Any, kind: type | None = None) -> Any:
        return self.methods.get(id(env)) or self.original(env, kind)

    def __reduce__(self) -> tuple[Any, ...]:
        """A class that is pickled whole, as one of the main script is, gets its method back."""
        return operator.getitem, ((self.original(None, self._kind),), 0)


class _Method:
    """One env's hooked method. The latest taker is the outermost."""

    def __init__(self, hook: _Hook, env: Any) -> None:
        self._hook, self._env = hook, weakref.ref(env)
        self.takers: list[Taker] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._hook.original(self._env())
        for taker in self.takers[:-1]:
            call = partial(taker, call)
        return self.takers[-1](call, *args, **kwargs) if self.takers else call(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Gymnasium's checks look at it."""
        return inspect.signature(self._hook.original(self._env()))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._env(), self._hook.name)


def hook(env: Any, name: str, taker: Taker) -> Callable[[], object]:
    """Give ``taker`` the env's calls, until the env is freed or the result is called."""
    if not isinstance(found := vars(type(env)).get(name), _Hook):
        setattr(type(env), name, found := _Hook(type(env), name))
    found.methods.setdefault(id(env), _Method(found, env)).takers.append(taker)
    unhook = weakref.finalize(env, found.remove, id(env), taker)
    unhook.atexit = False
    return unhook


_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
# The start of an episode of which nothing is known.
UNKNOWN_START = b"{}"
Finish = Callable[[Any], Any]
# A start's entries from before its reset: those for every tracker, and each tracker's own.
Beginnings = tuple[bytes, dict[int, bytes]]
# By the id of the env.
_WATCHES: dict[int, Watch] = {}


def _generator(base: Any) -> Any:
    """Reading ``np_random`` makes it if the env was never seeded, as its reset would."""
    if (generator := getattr(base, "np_random", None)) is not None or not is_dm_env(base):
        return generator
    task = getattr(base, "task", None)
    return getattr(task, "random", None) or getattr(base, "random_state", None)


def _beginning_of(base: Any, seed: Any, options: Any) -> bytes:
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


def seed_dm_env(base: Any, seed: int) -> None:
    """Its reset takes no seed, so its generator is set as a new one with that seed would be."""
    if isinstance(generator := _generator(base), np.random.RandomState):
        generator.seed(seed)
    elif generator is not None:
        generator.bit_generator.state = type(generator.bit_generator)(seed).state


def _entry(name: str, value: Any) -> bytes:
    return json.dumps({name: value}, separators=(",", ":"))[1:-1].encode()


def has_start(base: Any) -> bool:
    """Whether it is one env, whose reset is known here."""
    return (is_gymnasium(base) or is_dm_env(base)) and not hasattr(base, "num_envs")


class Watch:
    """What is known of a base env's resets. While it is held, it takes the env's ``reset``.

    That is needed only where no wrapper of ours can see the reset, as within a vector env or
    TorchRL. A watch changes nothing, unless it is ``imitating``.
    """

    def __init__(self, base: Any) -> None:
        self.base = weakref.ref(base)
        self.count = 0
        # How the latest reset began, unless it failed.
        self.beginnings: Beginnings | None = None
        # The seeds of the latest reset and of the one before.
        self.seeds: tuple[Any, Any] = (None, None)
        # By the id of each tracker that keeps them, since each has its own baseline.
        self.attributes: dict[int, Attributes] = {}
        self._takes_seed = is_gymnasium(base)
        self._name = "_reset" if is_torchrl(base) else "reset"
        # By the id of its holder, a function to call after each reset.
        self._holders: dict[int, Callable[[], object]] = {}
        self._unhook: Callable[[], object] | None = None
        self._is_in_reset = False
        self._imitation: Callable[[dict[str, Any]], tuple[dict[str, Any], Finish]] | None = None

    @classmethod
    def of(cls, base: Any) -> Watch:
        if id(base) not in _WATCHES:
            _WATCHES[id(base)] = cls(base)
            weakref.finalize(base, _WATCHES.pop, id(base)).atexit = False
        return _WATCHES[id(base)]

    def hold(self, holder: object, on_reset: Callable[[], object] = tuple) -> None:
        """Take the env's ``reset`` until ``holder`` lets go."""
        if (base := self.base()) is not None:
            self._holders[id(holder)] = on_reset
            self._unhook = self._unhook or hook(base, self._name, self._take_reset)

    def let_go(self, holder: object) -> None:
        self._holders.pop(id(holder), None)
        if self._unhook is not None and not self._holders:
            self._unhook()
            self._unhook = None

    def beginnings_for(self, seed: Any, options: Any) -> Beginnings:
        """Just before a reset."""
        entries = {}
        for owner, attributes in self.attributes.items():
            if changes := attributes.changes():
                entries[owner] = _entry("attributes", changes)
        return _beginning_of(self.base(), seed, options), entries

    def _take_reset(self, reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        finish = None
        if self._is_in_reset:  # It is trying again, which follows from how it began.
            return reset(*args, **kwargs)
        if self._imitation is not None:
            kwargs, finish = self._imitation(kwargs)
            args = () if "seed" in kwargs else args
        seed = options = None
        if self._takes_seed:
            given = dict(zip(("seed", "options"), args, strict=False)) | kwargs if args else kwargs
            seed, options = given.get("seed"), given.get("options")
        beginnings = self.beginnings_for(seed, options)
        self.beginnings, self.count, self.seeds = None, self.count + 1, (seed, self.seeds[0])
        self._is_in_reset = True
        try:
            result = reset(*args, **kwargs)
        finally:
            self._is_in_reset = False
        self.beginnings, result = beginnings, result if finish is None else finish(result)
        for on_reset in self._holders.values():
            on_reset()
        return result

    @contextmanager
    def imitating(
        self, start: Mapping[str, Any], prepare: Callable[[], object], finish: Finish
    ) -> Iterator[None]:
        """Each reset in this context begins as ``start`` did, and ``finish`` mends its result."""

        def imitate(kwargs: dict[str, Any]) -> tuple[dict[str, Any], Finish]:
            prepare()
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
