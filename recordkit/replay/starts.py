"""Sees how each reset of an env starts, and can make a reset start as an earlier one did.

A *start* is a JSON object with the reset's ``seed`` or else the ``random`` state before it, its
``options``, the ``attributes`` that the env had changed by then, and the ``world`` after it.

Resets are seen through a hook in the env's class, which is there only while it is needed. A hook on
the env itself would be shared with its copies, which would then act on the original.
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

# A function that takes a method's calls. It is given that method, and then the call's arguments.
Interceptor = Callable[..., Any]


class _Hook:
    """A descriptor that gives a hooked env its ``_Method``, and any other its usual one."""

    def __init__(self, kind: type, name: str) -> None:
        self._class, self.name = kind, name
        self._own_method = vars(kind).get(name)
        # By the id of the env.
        self.methods: dict[int, _Method] = {}

    def remove(self, env_id: int, interceptor: Interceptor) -> None:
        """Remove an env's interceptor. After the last of all, the class is put back as it was."""
        self.methods[env_id].interceptors.remove(interceptor)
        if not self.methods[env_id].interceptors:
            del self.methods[env_id]
        if self.methods or vars(self._class).get(self.name) is not self:
            return
        if self._own_method is None:
            delattr(self._class, self.name)
        else:
            setattr(self._class, self.name, self._own_method)

    def original(self, env: object, kind: type | None = None) -> Any:
        if self._own_method is not None:
            return self._own_method.__get__(env, kind)
        return getattr(super(self._class, kind if env is None else env), self.name)

    def __get__(self, env: object, kind: type | None = None) -> object:
        return self.methods.get(id(env)) or self.original(env, kind)

    def __reduce__(self) -> tuple[object, ...]:
        """A class that is pickled whole, as one of the main script is, gets its method back."""
        return operator.getitem, ((self.original(None, self._class),), 0)


class _Method:
    """One env's hooked method. The latest interceptor is the outermost."""

    def __init__(self, hook: _Hook, env: object) -> None:
        self._hook, self._env = hook, weakref.ref(env)
        self.interceptors: list[Interceptor] = []

    def __call__(self, *args: object, **kwargs: object) -> object:
        call = self._hook.original(self._env())
        for interceptor in self.interceptors:
            call = partial(interceptor, call)
        return call(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """The original method's signature, which Gymnasium's checks look at."""
        return inspect.signature(self._hook.original(self._env()))

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (self._env(), self._hook.name)


def hook(env: object, name: str, interceptor: Interceptor) -> Callable[[], object]:
    """Intercept a method of one env, until the env is freed or the returned function is called."""
    if not isinstance(descriptor := vars(type(env)).get(name), _Hook):
        setattr(type(env), name, descriptor := _Hook(type(env), name))
    method = descriptor.methods.setdefault(id(env), _Method(descriptor, env))
    method.interceptors.append(interceptor)
    unhook = weakref.finalize(env, descriptor.remove, id(env), interceptor)
    unhook.atexit = False
    return unhook


_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
# The start of an episode of which nothing is known.
UNKNOWN_START = b"{}"
# Given what a base env's reset returned, it gives what the wrappers get instead.
Finish = Callable[[Any], object]
# A start's JSON entries from before its reset: the shared ones, and each tracker's own by its id.
Beginnings = tuple[bytes, dict[int, bytes]]
# Given a reset's keywords, it gives those to use instead, and what mends the result.
_Imitation = Callable[[dict[str, Any]], tuple[dict[str, Any], Finish | None]]
# By the id of the env.
_WATCHES: dict[int, Watch] = {}


def _generator(base: object) -> Any:
    """The env's random generator. Reading ``np_random`` makes it if need be, as a reset would."""
    if (generator := getattr(base, "np_random", None)) is not None or not is_dm_env(base):
        return generator
    task = getattr(base, "task", None)
    return getattr(task, "random", None) or getattr(base, "random_state", None)


def _beginning_of(base: object, seed: object, options: object) -> bytes:
    """Just before a reset: its seed, or else the random state, and its options, as JSON entries."""
    if seed is not None and isinstance(seed, (int, np.integer)):
        entry = b'"seed":%d' % int(seed)
    elif isinstance(generator := _generator(base), np.random.Generator):
        entry = _random_entry(generator.bit_generator.state)
    elif isinstance(generator, np.random.RandomState):
        entry = _random_entry(generator.get_state(legacy=False))
    else:
        entry = b'"random":null'
    if options is None:
        return entry
    return b"%s,%s" % (entry, _entry("options", plain.encode_arguments(options)))


def _random_entry(state: Mapping[str, Any]) -> bytes:
    if state["bit_generator"] == "PCG64" and len(state) == 4:  # Gymnasium's, kept short and quick.
        inner = state["state"]
        words = (inner["state"], inner["inc"], state["has_uint32"], state["uinteger"])
        return b'"random":"%x %x %x %x"' % words
    return _entry("random", plain.encode(state))


def _put_random(base: Any, random: object) -> None:
    state: dict[str, Any]
    if isinstance(random, str):
        value, increment, has_uint32, uinteger = (int(word, 16) for word in random.split())
        state = {"bit_generator": "PCG64", "state": {"state": value, "inc": increment}}
        state |= {"has_uint32": has_uint32, "uinteger": uinteger}
    else:
        state = plain.decode(random)
    generator, name = _generator(base), str(state["bit_generator"])
    if isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif generator is not None and name in _BIT_GENERATORS:
        if type(generator.bit_generator).__name__ != name:
            generator = base.np_random = np.random.Generator(getattr(np.random, name)())
        generator.bit_generator.state = state


def seed_dm_env(base: object, seed: int) -> None:
    """Seed a dm_env, whose reset takes no seed, by setting the state of its generator."""
    if isinstance(generator := _generator(base), np.random.RandomState):
        generator.seed(seed)
    elif generator is not None:
        generator.bit_generator.state = type(generator.bit_generator)(seed).state


def _entry(name: str, value: object) -> bytes:
    return json.dumps({name: value}, separators=(",", ":"))[1:-1].encode()


def has_start(base: object) -> bool:
    """Whether the base env is a single env of Gymnasium or dm_env, whose starts can be kept."""
    return (is_gymnasium(base) or is_dm_env(base)) and not hasattr(base, "num_envs")


class Watch:
    """What is known of a base env's resets. While anyone holds it, it intercepts ``reset``.

    That is needed only where no wrapper of ours can see the reset, as within a vector env or
    TorchRL. A watch changes nothing, unless it is ``imitating``.
    """

    def __init__(self, base: object) -> None:
        self.base = weakref.ref(base)
        self.count = 0
        # How the latest reset began, unless it failed.
        self.beginnings: Beginnings | None = None
        # The seeds of the latest reset and of the one before.
        self.seeds: tuple[int | None, int | None] = (None, None)
        # Each tracker's reader of the attributes, by the tracker's id: each has its own baseline.
        self.attributes: dict[int, Attributes] = {}
        self._takes_seed = is_gymnasium(base)
        self._name = "_reset" if is_torchrl(base) else "reset"
        # By the id of its holder, a function to call after each reset.
        self._holders: dict[int, Callable[[], object]] = {}
        self._unhook: Callable[[], object] | None = None
        self._is_in_reset = False
        self._imitation: _Imitation | None = None

    @classmethod
    def of(cls, base: object) -> Watch:
        if id(base) not in _WATCHES:
            _WATCHES[id(base)] = cls(base)
            weakref.finalize(base, _WATCHES.pop, id(base)).atexit = False
        return _WATCHES[id(base)]

    def hold(self, holder: object, on_reset: Callable[[], object] = tuple) -> None:
        """Intercept the env's ``reset`` until ``holder`` lets go. ``on_reset`` runs after each."""
        if (base := self.base()) is not None:
            self._holders[id(holder)] = on_reset
            self._unhook = self._unhook or hook(base, self._name, self._intercept_reset)

    def release(self, holder: object) -> None:
        self._holders.pop(id(holder), None)
        if self._unhook is not None and not self._holders:
            self._unhook()
            self._unhook = None

    def beginnings_for(self, seed: object, options: object) -> Beginnings:
        """The entries of the start of a reset that is just about to be made."""
        entries = {}
        for tracker_id, attributes in self.attributes.items():
            if changes := attributes.changes():
                entries[tracker_id] = _entry("attributes", changes)
        return _beginning_of(self.base(), seed, options), entries

    def _intercept_reset(self, reset: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        finish = None
        if self._is_in_reset:  # A reset that calls itself follows from how the first call began.
            return reset(*args, **kwargs)
        if self._imitation is not None:
            kwargs, finish = self._imitation(kwargs)
            args = () if "seed" in kwargs else args
        seed = options = None
        if self._takes_seed:
            named = dict(zip(("seed", "options"), args, strict=False)) | kwargs if args else kwargs
            seed, options = named.get("seed"), named.get("options")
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
        self,
        start: Mapping[str, object],
        prepare: Callable[[], object] = tuple,
        finish: Finish | None = None,
    ) -> Iterator[None]:
        """Each reset in this context calls ``prepare``, begins as ``start`` did, then finishes."""

        def imitate(kwargs: dict[str, Any]) -> tuple[dict[str, Any], Finish | None]:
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
            self.release(imitate)


def reset_arguments(start: Mapping[str, object]) -> dict[str, object]:
    """The arguments with which Gymnasium's ``reset`` repeats a start."""
    return {"seed": start.get("seed"), "options": plain.decode(start.get("options"))}
