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
from collections.abc import Callable, Collection, Mapping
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
# In later versions, the bytes depend on how many references a value has.
_MARSHAL_VERSION = 2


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
    # Nothing has been touched while `snapshot()` equals `settled`. That is asked before every step,
    # so the function should enter no Python code. It may raise, and so may the comparison.
    snapshot: Callable[[], Any]
    settled: Any = None
    # `is_unchanged_by_step` of a `world`, as lines for a made step. They `break` if it may not be.
    lines_after_step: tuple[str, ...] = ()

    @abc.abstractmethod
    def changes(self) -> bytes:
        """How it differs from its baseline now."""

    @abc.abstractmethod
    def is_untouched(self) -> bool:
        """Before a step: whether all is as it was last seen."""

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


def _as_bytes(value: Any) -> bytes:
    return marshal.dumps(value, _MARSHAL_VERSION)


def _mark(value: Any) -> Any:
    """What compares equal while a value is the same, or None if it can be no plain data."""
    if isinstance(value, (*_SCALARS, np.generic)):
        return type(value), value
    if not isinstance(value, _CONTAINERS) or _is_view(value):
        return None
    try:
        return _as_bytes(value.copy() if isinstance(value, np.ndarray) else value)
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
        self.snapshot = partial(operator.attrgetter(*attributes.baseline), weakref.proxy(base))
        if attributes.baseline.keys() <= self._own.keys():  # None is its class's, so be quicker.
            self.snapshot = partial(operator.itemgetter(*attributes.baseline), self._own)
        self._changes, self._state = UNCHANGED, b""

    def settle(self) -> None:
        self._state = np.asarray(self._own.get("state")).tobytes()

    def is_moved(self) -> bool:
        """It settles only after resets."""
        return self.is_fresh and np.asarray(self._own.get("state")).tobytes() != self._state

    def is_untouched(self) -> bool:
        try:
            return self.snapshot() == self.settled  # type: ignore[no-any-return]
        except ValueError:  # One of them has been replaced by an array.
            return False

    is_unchanged_by_step = is_untouched

    def changes(self) -> bytes:
        if not self.is_untouched():
            self.settled, changed = self.snapshot(), self._attributes.changes()
            self._changes = as_json({"attributes": changed}) if changed else UNCHANGED
        return self._changes


class Edits(World):
    """The world of an env that only a replay can draw: what others set in it between its steps."""

    is_lasting = False
    lines_after_step = ("world.settled = world.snapshot()",)

    def __init__(self, base: Any, attributes: Attributes) -> None:
        self._base, self._attributes = weakref.ref(base), attributes
        self._watch([])
        self.settle()

    def _watch(self, containers: list[str]) -> None:
        """A snapshot has the attributes' ids, the attributes, and the contents of these.

        Each is an endless iterator, which looks at the env anew for every item.
        """
        self._containers = containers
        own = map(vars, map(operator.call, itertools.repeat(self._base)))
        ids = map(tuple, map(partial(map, id), map(dict.values, own)))
        # The first is named twice, so that there is a tuple even for one.
        read = operator.itemgetter(*containers, containers[0]) if containers else len
        contents = map(marshal.dumps, map(read, own), itertools.repeat(_MARSHAL_VERSION))
        self.snapshot = zip(ids, map(dict.copy, own), contents, strict=False).__next__

    def _safe_snapshot(self) -> tuple[Any, dict[str, Any], bytes]:
        """The same, also if one of the containers is gone, or is no longer as marshal needs it."""
        try:
            return self.snapshot()  # type: ignore[no-any-return]
        except (KeyError, ValueError):
            own = vars(self._base())
            marks = (_mark(own.get(name)) for name in self._containers)
            contents = [marshal.loads(mark) if isinstance(mark, bytes) else None for mark in marks]
            return None, own.copy(), _as_bytes(contents)

    def settle(self) -> None:
        self.settled = self._safe_snapshot()

    def _edited(self) -> set[str]:
        (_, values, contents), (_, earlier, earlier_contents) = self._safe_snapshot(), self.settled
        edited = {name for name, value in values.items() if earlier.get(name, self) is not value}
        if self._containers and contents != earlier_contents:
            both = zip(marshal.loads(contents), marshal.loads(earlier_contents), strict=False)
            differs = (_as_bytes(now) != _as_bytes(before) for now, before in both)
            edited.update(itertools.compress(self._containers, differs))
        return edited

    def is_untouched(self) -> bool:
        return not self._edited()

    def changes(self) -> bytes:
        if not (edited := self._edited()):
            return UNCHANGED
        edits = {name: it for name, it in self._attributes.read().items() if name in edited}
        return as_json({"edits": edits}) if edits else UNCHANGED

    def all_changes(self) -> bytes:
        changes, values = self.changes(), self.settled[1]
        kept = (it for it in self._attributes.kept if isinstance(values.get(it), _CONTAINERS))
        small = [it for it in kept if len(_mark(values[it]) or ()) <= _MAX_WATCHED_BYTES]
        if small != self._containers:
            self._watch(small)
            self.settled = *self.settled[:2], self._safe_snapshot()[2]
        return changes
