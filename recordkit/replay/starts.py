"""Sees how each reset of an env starts, and can make a reset start as an earlier one did.

A *start* is a JSON object with the reset's ``seed`` or else the ``random`` state before it, its
``options``, the ``attributes`` that the env had changed by then, and the ``world`` after it.
"""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from recordkit.errors import ReplayError
from recordkit.replay import plain
from recordkit.replay.hooks import hook
from recordkit.replay.layers import is_dm_env, is_gymnasium, is_torchrl
from recordkit.replay.worlds import Attributes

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
