"""Makes a function that copies exactly one env's step, or reset, as dataclasses makes __init__.

The general path asks of each value what it is and where it goes. A made function knows both. It
checks that a call is as the one that it was made from, and copies each value into its column. If
anything differs it returns False, having changed nothing, and the general path takes the call.
``Maker`` writes such a function, and ``Plans`` says when one is made and when it may be used.

Keys never become source text: every key, column and dtype is bound to a variable.
"""

from __future__ import annotations

import ctypes
import hashlib
import linecache
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from recordkit._base.arrays import Form, device_of, form_of
from recordkit._base.dtypes import Array, Key
from recordkit._base.values import is_tensor
from recordkit.store.format import CHANGES, START
from recordkit.tape.batch import KIND, POSITION, RESET, TIME
from recordkit.tape.ring import NUMPY_KEEPS_GIL, RESETS, STEPS, Chunk, Forms, is_plain_memory
from recordkit.tape.rows import EXACT_IN_FLOAT, has_all_envs
from recordkit.tape.source import TERMINATED, TRUNCATED, Keys, Lanes, Row

if TYPE_CHECKING:
    from recordkit.tape.recorder import Recorder
    from recordkit.tape.tape import Tape

# The names or indices that lead to a value. An entry that is a function is applied instead.
Path = tuple[Hashable, ...]
# The dtypes that a memoryview knows. It checks that a vector which it is given has its own.
_VIEWED = frozenset(np.dtype(code).name for code in "?bBhHiIlLfd")
_PYTHON_TYPES = {"bool": bool, "int64": int, "float64": float}
_NO_LIMIT = 2**62
# A tensor has no memoryview, and ctypes.memmove itself would let go of the GIL.
_memmove = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)


class Own:
    """An array of the recorder's own. It changes only in place, so it needs no check."""

    def __init__(self, array: Array) -> None:
        self.array = array


class Leaf(NamedTuple):
    """Where a value is: within an argument, by its index, or within what a function returns."""

    root: int | Callable[[], object] | Own
    path: Path = ()

    def at(self, name: Hashable) -> Leaf:
        return Leaf(self.root, (*self.path, name))

    @property
    def parent(self) -> Leaf:
        return Leaf(self.root, self.path[:-1])


@dataclass
class Call:
    """A reset or step as an adapter has translated it: its row, and where each value came from.

    A value that the adapter worked out has no leaf, and then such calls take the general path.
    """

    row: Row = field(default_factory=dict)
    arguments: Sequence[Any] = ()
    leaves: dict[Key, Leaf] = field(default_factory=dict)
    # For each dict of which only some entries matter, such as an info: the wanted ones it lacked.
    lacking: dict[Leaf, list[Hashable]] = field(default_factory=dict)
    # For such a dict, the names that have been considered. A name outside these may be wanted.
    considered: dict[Leaf, set[Any]] = field(default_factory=dict)
    # The dicts and tuples that had nothing in them, and so have no leaf to be checked through.
    empty: list[Leaf] = field(default_factory=list)

    def put(self, key: Key, value: object, leaf: Leaf | None = None) -> None:
        self.row[key] = value
        if leaf is not None:
            self.leaves[key] = leaf

    def leaves_of(self, keys: Iterable[Key]) -> dict[Key, Leaf]:
        """Return the keys' leaves, or raise ``CannotMakeError`` if a key has none."""
        try:
            return {key: self.leaves[key] for key in keys}
        except KeyError:
            raise CannotMakeError from None


# Gives the env's observations, for a reset or for a recorder that joins in mid-episode.
Observe = Callable[[], Call]


class CannotMakeError(Exception):
    """The signal that a call has a value which only the general path can copy."""


def never(*arguments: object) -> bool:
    """Stands in for a made function while there is none."""
    return False


# For a variable of a made function: the index of its table's chunk, and how to get it from there.
_Aims = dict[str, tuple[int, Callable[[Chunk], object]]]


class Made:
    """A made function. ``aim`` points it at the chunks that are open now, one for each tape."""

    def __init__(self, function: Callable[..., bool], keys: list[Keys], aims: _Aims) -> None:
        self.function = function
        # For each tape, the keys of a row.
        self.keys = keys
        self._aims = aims
        self._chunks: Sequence[Chunk] = ()

    def aim(self, chunks: Sequence[Chunk]) -> None:
        if chunks != self._chunks:
            self._chunks = ()
            for name, (index, find) in self._aims.items():
                self.function.__globals__[name] = find(chunks[index])
            self._chunks = chunks


class Maker:
    """The writer of one made function, which takes the arguments of ``call``.

    ``table`` is STEPS or RESETS. The lines may use the names ``recorder`` and ``clock``.
    """

    def __init__(self, call: Call, table: int, recorder: Recorder) -> None:
        self._call = call
        self._table = table
        self._variables: dict[str, Any] = {"recorder": recorder, "clock": recorder.clock}
        self._aims: _Aims = {}
        self._keys: list[Keys] = []
        # The name and the example of each value that the function has fetched.
        self._fetched: dict[Leaf, tuple[str, Any]] = {}
        self._checked: set[str] = set()
        self._lines: list[str] = []
        self._commits: list[str] = []
        if recorder.source.is_on_cuda:
            self.refuse_if(f"{self.bind(is_capturing, 'is_capturing')}()")

    def bind(self, value: object, name: str = "constant") -> str:
        """Give the made function a variable that holds ``value``, and return its name."""
        name = f"{name}_{len(self._variables)}"
        self._variables[name] = value
        return name

    def _per_chunk(self, name: str, find: Callable[[Chunk], object]) -> str:
        """Return the name of a variable that ``Made.aim`` sets to ``find(the open chunk)``."""
        name = f"{name}_{len(self._aims)}"
        self._aims[name] = (len(self._keys), find)
        return name

    def run(self, line: str) -> None:
        self._lines.append(line)

    def refuse_if(self, condition: str) -> None:
        if condition not in self._checked:
            self._checked.add(condition)
            self.run(f"if {condition}: return False")

    def on_success(self, line: str) -> None:
        """Add a closing line. Only the last may make a call, so that nothing comes between them."""
        self._commits.append(line)

    # Fetching and checking.

    def fetch(self, leaf: Leaf) -> tuple[str, Any]:
        """Add lines that fetch a value. Return its variable, and its value in the example call."""
        if leaf in self._fetched:
            return self._fetched[leaf]
        if leaf.path:
            parent, container = self.fetch(leaf.parent)
            name, step = f"value_{len(self._fetched)}", leaf.path[-1]
            if callable(step):
                self.refuse_if(f"type({parent}) is not {self._bind_type(container)}")
                expression, example = f"{self.bind(step, 'get')}({parent})", step(container)
            else:
                self._check_container(leaf.parent)
                expression, example = f"{parent}[{self.bind(step, 'name')}]", container[step]
            self.run(f"{name} = {expression}")
        elif isinstance(leaf.root, Own):
            name, example = self.bind(leaf.root.array, "own"), leaf.root.array
            self._checked.add(f"form of {name}")
        elif callable(leaf.root):
            name = f"value_{len(self._fetched)}"
            self.run(f"{name} = {self.bind(leaf.root, 'get')}()")
            example = leaf.root()
        else:
            name, example = f"argument_{leaf.root}", self._call.arguments[leaf.root]
        self._fetched[leaf] = (name, example)
        return name, example

    def _bind_type(self, example: object) -> str:
        kind = type(example)
        self._variables[name := f"type_{id(kind):x}"] = kind
        return name

    def _check_container(self, leaf: Leaf) -> None:
        name, example = self.fetch(leaf)
        if name in self._checked:
            return
        self._checked.add(name)
        if leaf in self._call.lacking and isinstance(example, dict):
            for entry in self._call.lacking[leaf]:
                self.refuse_if(f"{self.bind(entry, 'name')} in {name}")
            if (considered := self._call.considered.get(leaf)) is not None:
                knows_all = self.bind(considered.issuperset, "knows_all")
                self.refuse_if(f"{name} and not {knows_all}({name})")
        elif example is None:
            self.refuse_if(f"{name} is not None")
        elif isinstance(example, dict):
            self.refuse_if(f"{name}.keys() != {self.bind(frozenset(example), 'names')}")
        elif isinstance(example, tuple | list):
            kind = self._bind_type(example)
            self.refuse_if(f"type({name}) is not {kind} or len({name}) != {len(example)}")
        else:
            raise CannotMakeError

    def check_structure(self) -> None:
        """Refuse a call that has other keys than the example, since those may be wanted."""
        for leaf in (*self._call.lacking, *self._call.empty):
            self._check_container(leaf)
        for leaf in self._call.leaves.values():
            if leaf.path and not callable(leaf.path[-1]):
                self._check_container(leaf.parent)

    def checked(self, leaf: Leaf, is_flag: bool = False) -> tuple[str, Any]:
        """Fetch a value, and refuse a call in which it has another type or form than before."""
        name, example = self.fetch(leaf)
        if f"form of {name}" in self._checked:
            return name, example
        if isinstance(example, int | float | np.generic):
            dtype = np.asarray(example).dtype
            kinds = {type(example), dtype.type, _PYTHON_TYPES.get(dtype.name, type(example))}
            kinds |= {bool, np.bool_} if is_flag else set()
            others = f"type({name}) not in {self.bind(frozenset(kinds), 'types')}"
            self.refuse_if(f"type({name}) is not {self._bind_type(example)} and {others}")
        elif type(example) is np.ndarray or is_tensor(example):
            kind, shape = self._bind_type(example), self.bind(example.shape, "shape")
            self.refuse_if(
                f"type({name}) is not {kind} or {name}.shape != {shape} "
                f"or {name}.dtype != {self.bind(example.dtype, 'dtype')}"
            )
            if is_tensor(example) and form_of(example).device is None:
                self.refuse_if(f"not {name}.is_cpu")
            elif is_tensor(example):
                self.refuse_if(f"{name}.device != {self.bind(example.device, 'device')}")
        elif type(example) is list or hasattr(example, "__array__"):  # As JAX's arrays have.
            return self.checked(leaf.at(np.asarray), is_flag)
        else:
            raise CannotMakeError
        self._checked.add(f"form of {name}")
        return name, example

    # Copying.

    def copy_into(self, forms: Forms, lanes: Lanes, leaves: Mapping[Key, Leaf]) -> None:
        """Add the lines that copy one row into a tape's table, whose columns have ``forms``."""
        table, number = self._table, len(self._keys)
        rows, row = self._per_chunk("table", lambda chunk: chunk[table]), f"row_{number}"
        own_keys = (KIND, POSITION) if table == RESETS else (TIME,)
        keys = (*leaves, *own_keys)
        if not forms.keys() >= set(keys):
            raise CannotMakeError
        self.run(f"{row} = {rows}.rows")
        if table == RESETS:
            steps = self._per_chunk("steps", lambda chunk: chunk.steps)
            bound_keys = self.bind(keys, "keys")
            self.refuse_if(f"{row} == {rows}.capacity")
            self.run(f"if {rows}.keys is not {bound_keys}: {rows}.begin_run({bound_keys})")
            self.run(f"{self._view(KIND)}[{row}] = {RESET}")
            self.run(f"{self._view(POSITION)}[{row}] = {steps}.rows")
        else:
            self.run(f"{self._view(TIME)}[{row}] = {self.bind(time.time, 'now')}()")
        on_devices = defaultdict(list)
        for key, leaf in leaves.items():
            form = forms[key]
            if self._try_buffer_copy(key, row, leaf, form, lanes):
                continue
            name, example = self._value_for(key, leaf, form, lanes)
            if form.device is None:
                self._copy(key, row, name, example, form)
            else:
                on_devices[form.device].append(f"({self._column(key)}[{row}], {name})")
        for device, copies in on_devices.items():
            write = self._writer_for(device)
            self.run(f"{write}([{', '.join(copies)}])")
        self.on_success(f"{rows}.rows = {row} + 1")
        self._keys.append(keys)

    def _try_buffer_copy(self, key: Key, row: str, leaf: Leaf, form: Form, lanes: Lanes) -> bool:
        """Copy a vector or bytes by a memoryview, if possible. It is fastest, and checks too."""
        name, example = self.fetch(leaf)
        if type(example) is bytes:  # From a function of ours, which knows the form.
            code, is_alike = "B", not leaf.path and callable(leaf.root)
        elif type(example) is np.ndarray and example.ndim == 1 and example.dtype.name in _VIEWED:
            code = example.dtype.char
            is_alike = form_of(example) == form and example.data.format == code
        else:
            return False
        is_copied_whole = lanes.is_everything or not has_all_envs(key)
        if not (is_alike and len(example) and is_copied_whole):
            return False
        if code == "B" and type(example) is not bytes:  # Else bytes would pass for such a vector.
            self.checked(leaf)
        column, size = self._view(key, code), len(example)
        self.run(f"{column}[{row} * {size} : {row} * {size} + {size}] = {name}")
        return True

    def _value_for(self, key: Key, leaf: Leaf, form: Form, lanes: Lanes) -> tuple[str, Any]:
        """Return a variable with the lanes' part of a value, if its column holds that exactly."""
        is_flag = key in (TERMINATED, TRUNCATED) and form.dtype == "bool" and form.device is None
        name, example = self.checked(leaf, is_flag)
        if type(example) is int and form.dtype == "float64":
            self.refuse_if(f"type({name}) is not int or abs({name}) >= {EXACT_IN_FLOAT}")
            example = float(example)
        if has_all_envs(key) and not lanes.is_everything and np.ndim(example):
            if len(lanes.batch) != 1:
                raise CannotMakeError
            if lanes.span is None:
                expression = f"{self.bind(lanes.pick_flat, 'pick')}({name})"
            else:
                expression = f"{name}[{self.bind(lanes.span, 'lanes')}]"
            name, example = f"lanes_of_{name}_{len(self._lines)}", lanes.pick_flat(example)
            self.run(f"{name} = {expression}")
        actual = form_of(example if hasattr(example, "shape") else np.asarray(example))
        is_scalar = not actual.shape and actual.device is None
        has_dtype = actual.dtype == form.dtype or is_flag
        if not (has_dtype and actual.device == form.device):
            raise CannotMakeError
        if actual.shape != form.shape and not (is_scalar and len(form.shape) <= 1):
            raise CannotMakeError
        return name, example

    def _writer_for(self, device: object) -> str:
        table = self._table
        return self._per_chunk("write", lambda chunk: chunk[table].transfers[device].write)

    def _column(self, key: Key) -> str:
        table = self._table
        return self._per_chunk("column", lambda chunk: chunk[table].columns[key])

    def _view(self, key: Key, flat_format: Any = None) -> str:
        """A memoryview of a column, which takes a value faster than numpy does."""
        table = self._table

        def find(chunk: Chunk) -> memoryview:
            view: memoryview = chunk[table].columns[key].data
            return view.cast("B").cast(flat_format) if flat_format else view

        return self._per_chunk("column", find)

    def _copy(self, key: Key, row: str, name: str, example: Any, form: Form) -> None:
        table = self._table
        if is_tensor(example):
            is_plain = example.is_contiguous() and not (example.is_complex() or example.is_neg())
            if is_plain and form_of(example) == form:
                size = example.numel() * example.element_size()
                start = self._per_chunk(
                    "address", lambda chunk: chunk[table].columns[key].ctypes.data
                )
                self.refuse_if(f"not {name}.is_contiguous() or {name}.is_neg()")
                move = self.bind(_memmove, "move")
                self.run(f"{move}({start} + {row} * {size}, {name}.data_ptr(), {size})")
            elif form.dtype in np.sctypeDict:  # Not copy_(): torch's pool queues behind x264.
                self.run(f"{self._column(key)}[{row}] = {name}.numpy(force=True)")
            else:
                raise CannotMakeError
        elif not isinstance(example, np.ndarray):
            is_one_number = not form.shape and form.dtype in _PYTHON_TYPES
            self.run(f"{self._view(key) if is_one_number else self._column(key)}[{row}] = {name}")
        elif example.size and is_plain_memory(example) and form_of(example) == form:
            size, column = example.nbytes, self._view(key, "B")
            as_bytes = 'data.cast("B")' if example.size > NUMPY_KEEPS_GIL else "tobytes()"
            self.run(f"{column}[{row} * {size} : {row} * {size} + {size}] = {name}.{as_bytes}")
        elif example.dtype.hasobject and key[-2:] not in (START, CHANGES):
            raise CannotMakeError
        else:
            index = f"{row}, ..." if example.dtype.hasobject else row
            self.run(f"{self._column(key)}[{index}] = {name}")

    def make(self, name: str, argument_count: int, guard: Sequence[str] = ()) -> Made:
        """Compile the function. ``guard`` has its first lines."""
        parameters = ", ".join(f"argument_{index}" for index in range(argument_count))
        lines = [
            f"def {name}({parameters}):",
            *(f"    {line}" for line in guard),
            "    try:",
            *(f"        {line}" for line in self._lines or ["pass"]),
            "    except Exception:",
            "        return False",
            *(f"    {line}" for line in self._commits),
            "    return True\n",
        ]
        text = "\n".join(lines)
        # Within the package, so that it counts as recordkit's code. Tracebacks read linecache.
        path = f"{__file__.removesuffix('.py')}<{hashlib.sha256(text.encode()).hexdigest()[:8]}>"
        linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
        exec(compile(text, path, "exec"), self._variables)
        return Made(self._variables.pop(name), self._keys, self._aims)


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, which would replay a copy into one row for ever."""
    return bool(sys.modules["torch"].cuda.is_current_stream_capturing())


class _Plan:
    """A made function, which holds as long as its tapes' columns keep the forms that it knows."""

    def __init__(self) -> None:
        self.made: Made | None = None
        self._forms: Sequence[Forms] = ()
        # How many calls in a row the function has missed, and after how many it is made anew. That
        # number doubles, since making costs fifty steps and some envs never repeat themselves.
        self._misses, self._patience, self._missed_at = 0, 1, -1

    def for_forms(self, forms: Sequence[Forms]) -> Made | None:
        """Return the function, or drop it if a column that it knows has changed its form."""
        if self.made is not None and forms != self._forms:
            tables = zip(self._forms, forms, strict=True)
            if not all(old.items() <= new.items() for old, new in tables):
                self.made, self._patience = None, 1
            self._forms = forms
        return self.made

    def is_due_after_miss(self, call_number: int) -> bool:
        if call_number > self._missed_at + 1 and self.made is not None:
            self._misses, self._patience = 0, 2
        self._misses, self._missed_at = self._misses + 1, call_number
        return self._misses >= self._patience

    def replace(self, function: Made | None, forms: Sequence[Forms]) -> None:
        self._misses, self._patience = 0, self._patience * 2
        if function is not None:
            self.made, self._forms = function, forms


class Plans:
    """A recorder's made functions: a step for each set of tapes that want one, and a reset."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._steps: dict[tuple[Tape, ...], _Plan] = {}
        self._reset = _Plan()
        self._reset_count = 0
        # Whether some tape does more at a reset than copy it.
        self.watches_resets = True

    def _wanted(self) -> tuple[Tape, ...]:
        return tuple([tape for tape in self._recorder.tapes if tape.is_wanted])

    def _waiting_for_ends(self) -> list[Tape]:
        """The tapes that must hear of each episode's end, on the general path."""
        recorder = self._recorder
        return [
            tape
            for tape in recorder.tapes
            if tape.forecasts
            if recorder.follows_self_resets or (recorder.follows_ends and tape.is_wanted)
        ]

    def arm(self) -> None:
        """Let the coming steps use the made functions, for as long as nothing needs a decision."""
        recorder, wanted = self._recorder, self._wanted()
        self.watches_resets = not all(tape.takes_every_reset for tape in recorder.tapes)
        rings = [tape.ring for tape in wanted if tape.ring is not None and tape.ring.has_columns]
        if len(rings) < len(wanted) or wanted not in self._steps:
            return
        step = self._steps[wanted].for_forms([ring.forms[STEPS] for ring in rings])
        if step is None or self._is_reset_coming():
            return
        chunks, count = [ring.open_chunk() for ring in rings], recorder.count.coming()
        step.aim(chunks)
        room = _NO_LIMIT
        for chunk, keys in zip(chunks, step.keys, strict=True):
            chunk.steps.begin_run(keys, count)
            room = min(room, chunk.steps.capacity - chunk.steps.rows)
        asks_step = recorder.selection.asks_step and wanted
        if asks_step or any(tape.stretches for tape in recorder.tapes):
            room = 1
        recorder.made_step, recorder.made_reset = step.function, never
        if not self.watches_resets:
            reset = self._reset.for_forms([ring.forms[RESETS] for ring in rings])
            if reset is not None:
                reset.aim(chunks)
                recorder.made_reset = reset.function
        recorder.limit = recorder.env_step + room
        for ring in rings:  # Only now, since a timer that ran out earlier has left no trace.
            ring.start_timer()

    def _is_reset_coming(self) -> bool:
        """Whether the coming step resets a lane whose resets a tape must hear of."""
        recorder = self._recorder
        if recorder.source.autoreset != "next_step" or recorder.done is False:
            return False
        ended = recorder.ended_envs()
        return any(tape.read_mask(ended).any() for tape in self._waiting_for_ends())

    def learn_step(self, call: Call, was_armed: bool) -> None:
        """The general path has taken this step. Make a function for such steps, if that is due."""
        recorder, wanted = self._recorder, self._wanted()
        plan = self._steps.setdefault(wanted, _Plan())
        is_miss = was_armed or plan.made is None
        if not (is_miss and plan.is_due_after_miss(recorder.env_step)):
            return
        step, forms = None, [tape.ring.forms[STEPS] for tape in wanted if tape.ring is not None]
        if len(call.arguments) > 1 and len(forms) == len(wanted):
            with suppress(CannotMakeError):
                step = self._make_step(call, wanted, forms)
        plan.replace(step, forms)

    def _make_step(self, call: Call, wanted: Sequence[Tape], forms: Sequence[Forms]) -> Made:
        recorder, argument_count = self._recorder, len(call.arguments) - 1
        maker = Maker(call, STEPS, recorder)
        if wanted or recorder.follows_ends:
            annotations = maker.bind(recorder.clock.annotations, "annotations")
            maker.run(f"argument_{argument_count} = {annotations}.get(env_step)")
            maker.check_structure()
        if recorder.follows_ends:
            self._follow_ends(maker, call)
        tracker = recorder.tracker
        if tracker is not None and tracker.starts is not None and recorder.follows_self_resets:
            pending, finish = maker.bind(tracker.pending), maker.bind(tracker.on_made_step)
            maker.run(f"if {pending}: {finish}(env_step)")
        if tracker is not None and (tracker.is_checked_after_steps or tracker.has_notes):
            for line in tracker.lines_after_step(maker.bind):
                maker.run(line)
        if tracker is not None and tracker.notes_may_come:
            maker.refuse_if(f"{maker.bind(tracker, 'tracker')}.has_notes")
        for tape, tape_forms in zip(wanted, forms, strict=True):
            maker.copy_into(tape_forms, tape.lanes, tape.step_leaves(call))
        maker.on_success("recorder.env_step = clock.steps = env_step = env_step + 1")
        maker.on_success("clock.set_by, recorder.call = recorder, None")
        maker.on_success("if env_step < recorder.limit: recorder.ready_at = env_step")
        maker.on_success("else: recorder.leave_made_path()")
        guard = [
            "env_step = recorder.env_step",
            "if env_step >= recorder.limit or clock.steps > env_step + 1: return False",
        ]
        return maker.make("step", argument_count, guard)

    def _follow_ends(self, maker: Maker, call: Call) -> None:
        """Keep the step's flags as ``recorder.done``, and refuse one that a tape must hear of."""
        source, leaves = self._recorder.source, call.leaves_of((TERMINATED, TRUNCATED))
        if not source.lacks_done:
            raise CannotMakeError
        masks, are_on_device = [], set()
        for leaf in leaves.values():
            name, example = maker.checked(leaf, is_flag=True)
            if is_tensor(example) and device_of(example) is None:
                name, example = f"{name}.numpy(force=True)", example.numpy(force=True)
            if source.batch and np.ndim(example):
                name += ".reshape(-1)" if example.ndim > 1 else ""
                name = name if "bool" in str(example.dtype) else f"({name} != 0)"
                are_on_device.add(is_tensor(example))
            elif source.batch:
                name = f"bool({name})"
            masks.append(name)
        if not source.batch:
            maker.run(f"done = True if {masks[0]} or {masks[1]} else False")
        elif are_on_device == {not source.resets_on_host}:
            maker.run(f"done = {masks[0]} | {masks[1]}")
        else:
            raise CannotMakeError
        for tape in self._waiting_for_ends():
            lanes = maker.bind(tape.lanes.span or np.array(tape.lanes.envs), "lanes")
            maker.refuse_if(f"1 in done[{lanes}].tobytes()" if source.batch else "done")
        maker.on_success("recorder.done_before, recorder.done = recorder.done, done")

    def learn_reset(self, observe: Observe, argument_count: int) -> None:
        """The general path has taken this reset of all. Make a function for it, if that is due."""
        tapes = self._recorder.tapes
        if not all(tape.takes_every_reset and tape.ring is not None for tape in tapes):
            return
        # A made reset that works leaves no trace here, so its misses count as if in a row.
        self._reset_count += 1
        if not self._reset.is_due_after_miss(self._reset_count):
            return
        call, reset = observe(), None
        forms = [tape.ring.forms[RESETS] for tape in tapes if tape.ring is not None]
        with suppress(CannotMakeError):
            maker = Maker(call, RESETS, self._recorder)
            maker.check_structure()
            for tape, tape_forms in zip(tapes, forms, strict=True):
                maker.copy_into(tape_forms, tape.lanes, tape.reset_leaves(call))
            reset = maker.make("reset", argument_count)
        self._reset.replace(reset, forms)
        self._recorder.call_attention()
