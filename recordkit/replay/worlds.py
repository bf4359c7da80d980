"""Follows the changes to a simulator's world, such as its gravity or the length of a pole.

A *world* is all that a simulator's pictures and steps depend on, besides its pose and its random
state. The recipe has a world's *baseline*, which is how it was when recording began. *Changes* say
how it differs from that, as a JSON object.
"""

from __future__ import annotations

import abc
import inspect
import itertools
import json
import marshal
import operator
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from recordkit._secrets import without_places
from recordkit.replay import plain
from recordkit.replay.recipes import path_like_text
from recordkit.store.privacy import cleaned_arguments

UNCHANGED = b"{}"
Changes = Mapping[str, Any]

_SCALARS = (type(None), bool, int, float, str)
_CONTAINERS = (np.ndarray, list, tuple, dict)
# Attributes that are never kept: they say how the env is shown, or are stored in another way.
_ALWAYS_IGNORED = ("metadata", "render_mode", "spec", "_np_random_seed")
_MAX_ATTRIBUTE_CHARACTERS = 1 << 15
_MAX_WATCHED_BYTES = 4 << 10
# In later versions, the bytes depend on how many references a value has.
_MARSHAL_VERSION = 2


def as_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


class World(abc.ABC):
    """Follows one simulator's world. It also holds what the tracker has noted of that world."""

    # Whether a change holds until it is undone. Otherwise it is noted only at the step after it.
    is_lasting = True
    # Whether a made step checks the world after the env's step, as well as before.
    is_checked_after_steps = True
    # The changes as the episode's first step found them, and as the latest step did.
    at_start = before = UNCHANGED
    # Whether the next step works out the changes even if the snapshot shows none.
    needs_look = False
    # Whether its episode has yet to take a step.
    is_fresh = False
    # The pose that the latest step found, as JSON, if someone had set it since the env did.
    moved_to = b""
    # Nothing has been touched while `snapshot()` equals `settled`. That is asked before every step,
    # so the function should enter no Python code. It may raise, and so may the comparison.
    snapshot: Callable[[], Any]
    settled: Any = None
    # The check after a step, as source about a `world`, so that a made step can run it with no
    # call. The lines `break` if the world may have changed. `as_method` makes the method of them.
    lines_after_step: tuple[str, ...] = ()

    @abc.abstractmethod
    def changes(self) -> bytes:
        """How the world differs from its baseline now, as JSON."""

    @abc.abstractmethod
    def is_untouched(self) -> bool:
        """Before a step: whether nobody has changed the world or the pose since it last settled."""

    @abc.abstractmethod
    def is_unchanged_by_step(self) -> bool:
        """After a step: whether the world is known to be as before. This may settle it too."""

    def all_changes(self) -> bytes:
        """Like ``changes``, with the slower checks that there is time for between episodes."""
        return self.changes()

    @abc.abstractmethod
    def settle(self) -> None:
        """Note how the env's own step or reset left it, so that later changes by others show."""

    def is_moved(self) -> bool:
        """Whether someone has set the pose since the world last settled."""
        return False


def as_method(lines_after_step: Sequence[str]) -> Callable[[World], bool]:
    """Compile a world's ``lines_after_step`` into its ``is_unchanged_by_step``."""
    loop = "".join(f"        {line}\n" for line in (*lines_after_step, "return True"))
    source = f"def is_unchanged_by_step(world):\n    while True:\n{loop}    return False"
    functions: dict[str, Callable[[World], bool]] = {}
    exec(compile(source, f"{__file__.removesuffix('.py')}<after step>", "exec"), functions)
    return functions["is_unchanged_by_step"]


def _as_bytes(value: Any) -> bytes:
    return marshal.dumps(value, _MARSHAL_VERSION)


def _fingerprint(value: object) -> bytes | tuple[type, object] | None:
    """Something that compares equal while the value is unchanged. None if it cannot be plain."""
    if isinstance(value, (*_SCALARS, np.generic)):
        return type(value), value
    if not isinstance(value, _CONTAINERS) or _is_view(value):
        return None
    try:
        return _as_bytes(value.copy() if isinstance(value, np.ndarray) else value)
    except ValueError:
        return None


def _is_view(value: object) -> bool:
    """Whether it is an array over another library's memory, a link that setting it would break."""
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray):
        value = value.base
    return isinstance(value, np.ndarray) and value.base is not None


def _may_be_stored(name: str, value: object) -> bool:
    """Text that may name a file, a machine or a secret is neither stored nor set."""
    if path_like_text(name, value) is not None:
        return False
    encoded = plain.encode({name: value})
    is_private = cleaned_arguments(encoded, without_places) != encoded
    return plain.is_plain(encoded) and not is_private


class Attributes:
    """Reads a base env's plain attributes, except those in ``ignored``."""

    def __init__(self, base: object, ignored: Collection[str]) -> None:
        self._base, self._left_out = weakref.ref(base), {*ignored, *_ALWAYS_IGNORED}
        public = (name for name in dir(type(base)) if not name.startswith("_"))
        static = partial(inspect.getattr_static, type(base))
        self._class_attributes = [name for name in public if _fingerprint(static(name))]
        # By name: the latest fingerprint, and what `_encoded` gave for that value.
        self._latest: dict[str, tuple[object, list[object]]] = {}
        self._may_store_numbers: dict[str, bool] = {}
        self.baseline = self.read()

    def read(self) -> dict[str, object]:
        base, encoded = self._base(), {}
        of_class = {name: getattr(base, name) for name in self._class_attributes}
        for name, value in (of_class | vars(base)).items():
            if name in self._left_out or (fingerprint := _fingerprint(value)) is None:
                continue
            if (latest := self._latest.get(name)) is None or latest[0] != fingerprint:
                latest = self._latest[name] = fingerprint, self._encoded(name, value)
            if latest[1]:
                encoded[name] = latest[1][0]
        return encoded

    def _encoded(self, name: str, value: object) -> list[object]:
        """The encoded value in a list, or an empty list if the attribute is not to be stored."""
        is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
        if is_array or isinstance(value, int | float):
            if name not in self._may_store_numbers:
                self._may_store_numbers[name] = _may_be_stored(name, 1234)
            is_kept = self._may_store_numbers[name]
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

    def changes(self) -> dict[str, object]:
        return {key: now for key, now in self.read().items() if self.baseline.get(key, self) != now}


def put_attributes(base: object, values: object) -> None:
    """Set encoded attributes. A recording may be anyone's, so old and new must be plain data."""
    for name, encoded in values.items() if isinstance(values, dict) else ():
        own = inspect.getattr_static(base, name, None)
        if name.startswith("__") or name in _ALWAYS_IGNORED or _fingerprint(own) is None:
            continue
        is_changed = plain.is_plain(encoded) and plain.encode(own) != encoded
        if is_changed and path_like_text(name, value := plain.decode(encoded)) is None:
            setattr(base, name, value)


class Settings(World):
    """The world of an env that has a ``state``, and whose other attributes are its settings."""

    is_checked_after_steps = False

    def __init__(self, base: object, attributes: Attributes) -> None:
        self._attributes, self._vars = attributes, vars(base)
        self.snapshot = partial(operator.attrgetter(*attributes.baseline), weakref.proxy(base))
        if attributes.baseline.keys() <= self._vars.keys():  # Quicker, if none is the class's.
            self.snapshot = partial(operator.itemgetter(*attributes.baseline), self._vars)
        self._changes, self._state = UNCHANGED, b""

    def settle(self) -> None:
        self._state = np.asarray(self._vars.get("state")).tobytes()

    def is_moved(self) -> bool:
        """This is known only before an episode's first step, since the steps don't settle it."""
        return self.is_fresh and np.asarray(self._vars.get("state")).tobytes() != self._state

    def is_untouched(self) -> bool:
        try:
            return self.snapshot() == self.settled  # type: ignore[no-any-return]
        except ValueError:  # An attribute has been replaced by an array.
            return False

    is_unchanged_by_step = is_untouched

    def changes(self) -> bytes:
        if not self.is_untouched():
            self.settled, changed = self.snapshot(), self._attributes.changes()
            self._changes = as_json({"attributes": changed}) if changed else UNCHANGED
        return self._changes


class Edits(World):
    """The world of an env with no poses: the attributes that others set in it between its steps."""

    is_lasting = False
    lines_after_step = (
        "try: world.settled = world.snapshot()",
        "except (KeyError, ValueError): world.settle()",
    )
    is_unchanged_by_step = as_method(lines_after_step)

    def __init__(self, base: object, attributes: Attributes) -> None:
        self._base, self._attributes = weakref.ref(base), attributes
        self._watch([])
        self.settle()

    def _watch(self, containers: list[str]) -> None:
        """Make ``snapshot`` give the attributes' ids, the attributes, and the containers' contents.

        Each part is an endless iterator that reads the env anew for every item, with no Python
        call.
        """
        self._containers = containers
        own = map(vars, map(operator.call, itertools.repeat(self._base)))
        ids = map(tuple, map(partial(map, id), map(dict.values, own)))
        # The first container is named twice, so that itemgetter gives a tuple even for one.
        read = operator.itemgetter(*containers, containers[0]) if containers else len
        contents = map(marshal.dumps, map(read, own), itertools.repeat(_MARSHAL_VERSION))
        self.snapshot = zip(ids, map(dict.copy, own), contents, strict=False).__next__

    def _safe_snapshot(self) -> tuple[object, dict[str, object], bytes]:
        """A snapshot, also if a container is gone or now holds what marshal cannot write."""
        try:
            return self.snapshot()  # type: ignore[no-any-return]
        except (KeyError, ValueError):
            own = vars(self._base())
            dumps = (_fingerprint(own.get(name)) for name in self._containers)
            contents = [marshal.loads(dump) if isinstance(dump, bytes) else None for dump in dumps]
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
        edits = {name: value for name, value in self._attributes.read().items() if name in edited}
        return as_json({"edits": edits}) if edits else UNCHANGED

    def all_changes(self) -> bytes:
        changes, values = self.changes(), self.settled[1]
        kept = (name for name in self._attributes.kept if isinstance(values.get(name), _CONTAINERS))
        small = [key for key in kept if len(_fingerprint(values[key]) or ()) <= _MAX_WATCHED_BYTES]
        if small != self._containers:
            self._watch(small)
            self.settled = *self.settled[:2], self._safe_snapshot()[2]
        return changes
