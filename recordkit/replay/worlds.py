"""A *world* is what a simulator's pictures and steps depend on, besides its pose and its chance.

The recipe has a world's baseline. *Changes* say how it differs from that, as a JSON object.
"""

from __future__ import annotations

import abc
import inspect
import itertools
import json
import marshal
import operator
import weakref
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from recordkit._base.secrets import without_places
from recordkit.replay import plain
from recordkit.replay.recipes import place_in
from recordkit.store.privacy import cleaned_arguments

UNCHANGED = b"{}"
Changes = Mapping[str, Any]

_SCALARS = (type(None), bool, int, float, str)
_CONTAINERS = (np.ndarray, list, tuple, dict)
# These say how the env is shown, or are kept in another way.
_OF_EVERY_ENV = ("metadata", "render_mode", "spec", "_np_random_seed")
_MAX_ATTRIBUTE_CHARACTERS = 1 << 15
_MAX_WATCHED_BYTES = 4 << 10


def as_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


class World(abc.ABC):
    """A follower of one simulator's world. The tracker keeps its own marks on it."""

    # Whether a change holds until it is undone, and whether it is worth a look after each step too.
    is_lasting = is_checked_after_steps = True
    # The changes as the episode's first step found them, and as the latest step did.
    at_start = before = UNCHANGED
    # Whether the next step takes a closer look even if nothing has been touched.
    needs_look = False
    # Whether its episode has yet to take a step.
    is_fresh = False
    # The pose that the latest step found, as JSON, if someone had set it since the env did.
    moved_to = b""

    @abc.abstractmethod
    def changes(self) -> bytes:
        """How it differs from its baseline now."""

    @abc.abstractmethod
    def is_untouched(self) -> bool:
        """Before a step, as quickly as can be: whether all is as it was last seen."""

    def is_unchanged_by_step(self) -> bool:
        """The same after a step, where it settles too."""
        self.settle()
        return True

    def all_changes(self) -> bytes:
        """The same, with time for a thorough look."""
        return self.changes()

    def settle(self) -> None:  # noqa: B027 - optional
        """The env has just done a step or reset of its own."""

    def is_moved(self) -> bool:
        """Whether the pose has been set since then."""
        return False


def _mark(value: Any) -> Any:
    """What compares equal while a value is the same, or None if it can be no plain data."""
    if isinstance(value, (*_SCALARS, np.generic)):
        return type(value), value
    if not isinstance(value, _CONTAINERS) or _is_view(value):
        return None
    try:
        return marshal.dumps(value.copy() if isinstance(value, np.ndarray) else value, 2)  # type: ignore[arg-type]
    except ValueError:
        return None


def _is_view(value: Any) -> bool:
    """Such an array follows another library's memory, as it no longer would once it were set."""
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray):
        value = value.base
    return isinstance(value, np.ndarray) and value.base is not None


def _may_be_stored(name: str, value: Any) -> bool:
    """Text that may name a file, a machine or a secret is neither stored nor set."""
    if place_in(name, value) is not None:
        return False
    encoded = plain.encode({name: value})
    is_private = cleaned_arguments(encoded, without_places) != encoded
    return plain.is_plain(encoded) and not is_private


class Attributes:
    """A base env's own plain attributes, but for those in ``ignored``."""

    def __init__(self, base: Any, ignored: Collection[str]) -> None:
        self._base, self._left_out = weakref.ref(base), {*ignored, *_OF_EVERY_ENV}
        of_class = (name for name in dir(type(base)) if not name.startswith("_"))
        self._of_class = [it for it in of_class if _mark(inspect.getattr_static(type(base), it))]
        # By name: the latest mark, and the value as `plain` encodes it.
        self._latest: dict[str, tuple[Any, Any]] = {}
        self._may_be_numbers: dict[str, bool] = {}
        self.baseline = self.read()

    def read(self) -> dict[str, Any]:
        base, found = self._base(), {}
        for name, value in ({it: getattr(base, it) for it in self._of_class} | vars(base)).items():
            if name in self._left_out or (mark := _mark(value)) is None:
                continue
            if (latest := self._latest.get(name)) is None or latest[0] != mark:
                latest = self._latest[name] = mark, self._encoded(name, value)
            if latest[1]:
                found[name] = latest[1][0]
        return found

    def _encoded(self, name: str, value: Any) -> list[Any]:
        """A list of the encoded value, which is empty if that is left out."""
        is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
        if is_array or isinstance(value, int | float):
            if name not in self._may_be_numbers:
                self._may_be_numbers[name] = _may_be_stored(name, 1234)
            is_kept = self._may_be_numbers[name]
        else:
            is_kept = _may_be_stored(name, value)
        encoded = plain.encode(value)
        if isinstance(value, _CONTAINERS):
            is_kept &= plain.is_plain(encoded) and len(str(encoded)) <= _MAX_ATTRIBUTE_CHARACTERS
            self._left_out |= set() if is_kept else {name}
        return [encoded] if is_kept else []

    @property
    def kept(self) -> list[str]:
        return [name for name, (_, encoded) in self._latest.items() if encoded]

    def changes(self) -> dict[str, Any]:
        return {name: it for name, it in self.read().items() if self.baseline.get(name, self) != it}


def put_attributes(base: Any, values: Any) -> None:
    """A recording may be anyone's, so it replaces only plain data, and only by plain data."""
    for name, encoded in values.items() if isinstance(values, dict) else ():
        own = inspect.getattr_static(base, name, None)
        if name.startswith("__") or name in _OF_EVERY_ENV or _mark(own) is None:
            continue
        is_changed = plain.is_plain(encoded) and plain.encode(own) != encoded
        if is_changed and place_in(name, value := plain.decode(encoded)) is None:
            setattr(base, name, value)


class Settings(World):
    """The world of an env that has a ``state``, and whose other attributes are its settings."""

    is_checked_after_steps = False

    def __init__(self, base: Any, attributes: Attributes) -> None:
        self._attributes, self._own = attributes, vars(base)
        self._read = partial(operator.attrgetter(*attributes.baseline), weakref.proxy(base))
        if attributes.baseline.keys() <= self._own.keys():  # None is its class's, so be quicker.
            self._read = partial(operator.itemgetter(*attributes.baseline), self._own)
        self._values: Any = None
        self._changes, self._state = UNCHANGED, b""

    def settle(self) -> None:
        self._state = np.asarray(self._own.get("state")).tobytes()

    def is_moved(self) -> bool:
        """It settles only after resets."""
        return self.is_fresh and np.asarray(self._own.get("state")).tobytes() != self._state

    def is_untouched(self) -> bool:
        try:
            return self._read() == self._values  # type: ignore[no-any-return]
        except ValueError:  # One of them has been replaced by an array.
            return False

    is_unchanged_by_step = is_untouched

    def changes(self) -> bytes:
        if not self.is_untouched():
            self._values, changed = self._read(), self._attributes.changes()
            self._changes = as_json({"attributes": changed}) if changed else UNCHANGED
        return self._changes


class Edits(World):
    """The world of an env that only a replay can draw: what others set in it between its steps."""

    is_lasting = False

    def __init__(self, base: Any, attributes: Attributes) -> None:
        self._base, self._attributes = weakref.ref(base), attributes
        self._containers: list[str] = []
        self.settle()

    def _contents(self, values: Mapping[str, Any]) -> list[Any]:
        return [_mark(values.get(name)) for name in self._containers]

    def settle(self) -> None:
        self._values = vars(self._base()).copy()
        self._marks = self._contents(self._values)

    def is_untouched(self) -> bool:
        values = vars(self._base())
        is_same = len(values) == len(self._values) and self._contents(values) == self._marks
        return is_same and all(map(operator.is_, values.values(), self._values.values()))

    def changes(self) -> bytes:
        if self.is_untouched():
            return UNCHANGED
        values = vars(self._base())
        marks = self._contents(values)
        edited = {name for name, it in values.items() if self._values.get(name, self) is not it}
        edited.update(itertools.compress(self._containers, map(operator.ne, marks, self._marks)))
        edits = {name: it for name, it in self._attributes.read().items() if name in edited}
        return as_json({"edits": edits}) if edits else UNCHANGED

    def all_changes(self) -> bytes:
        changes, values = self.changes(), self._values
        kept = (it for it in self._attributes.kept if isinstance(values.get(it), _CONTAINERS))
        small = [it for it in kept if len(_mark(values[it]) or ()) <= _MAX_WATCHED_BYTES]
        if small != self._containers:
            self._containers = small
            self._marks = self._contents(values)
        return changes
