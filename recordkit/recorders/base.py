"""What all recorders share: the step path into the ring, and the life of the worker behind it."""

from __future__ import annotations

import abc
import json
import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch

from recordkit import lifecycle
from recordkit.capture.chunk import Block
from recordkit.capture.ring import Ring
from recordkit.capture.tensors import Lanes, as_tensor, on_host
from recordkit.dtypes import Key
from recordkit.errors import InputError, warn
from recordkit.loggers.access import attach, is_muted
from recordkit.recorders import events
from recordkit.recorders.boundaries import Boundaries
from recordkit.recorders.events import Event, Kind, Note
from recordkit.recorders.lookback import Lookback
from recordkit.recorders.selection import Gate, Judge, Selection, ask
from recordkit.recorders.source import Moment, Source
from recordkit.schedules import Every
from recordkit.worker import Inbox, Worker

Row = dict[Key, Any]
_MAX_LOOKBACK_BYTES = 1 << 30


class Sink(Protocol):
    """Where events end up. It is used on the worker only."""

    def prepare(self, found: list[Event]) -> list[Event]:
        """Adjust the events before the flight recorder holds them."""

    def held_back(self) -> list[Event]:
        """Give up the events that ``prepare`` has not returned yet."""

    def take(self, found: list[Event]) -> None: ...

    def close(self) -> None: ...


SinkT = TypeVar("SinkT", bound=Sink)


class Session(Generic[SinkT]):
    """A recorder's threads, buffers and files, from its first row until it is closed."""

    def __init__(self, recorder: Recorder[SinkT]) -> None:
        selection, lanes = recorder.selection, recorder.lanes
        self.started = time.perf_counter()
        self.sink = recorder._make_sink()
        self.worker = Worker("record", recorder.inbox)
        self.ring = Ring(
            self.worker,
            self._consume,
            selection.buffer_bytes,
            chunk_bytes=recorder.chunk_bytes,
            max_default_budget=recorder.max_default_budget,
            lock=recorder.lock,
            fixed_shapes=recorder.fixed_shapes,
        )
        gate = None if recorder.source.resets_on_host else recorder._make_gate()
        self._boundaries = Boundaries(recorder.source, lanes, selection, gate, recorder.summed_keys)
        self._lookback = Lookback(selection.lookback, lanes.count) if selection.lookback else None

    def _consume(self, blocks: list[Block]) -> None:
        self._pass_on(self._boundaries.read(blocks))

    def _pass_on(self, found: list[Event]) -> None:
        self._take(self.sink.prepare(found))

    def release_held(self) -> None:
        self._take(self.sink.held_back())

    def _take(self, found: list[Event]) -> None:
        self.sink.take(self._lookback.filter(found) if self._lookback else found)

    def catch_up(self, job: Callable[[], object] = lambda: None) -> None:
        """Run ``job`` on the worker once it has seen every row, and wait for that."""
        self.ring.seal()
        self.worker.submit(job)
        self.worker.wait()

    def close(self) -> None:
        self.catch_up(lambda: self._pass_on(self._boundaries.cut()))
        self.catch_up(self.release_held)
        self.catch_up(self.sink.close)
        self.ring.free()


class Recorder(abc.ABC, Generic[SinkT]):
    """An adapter calls ``bind``, then ``begin`` at each reset and ``step`` at each step."""

    chunk_bytes = 4 << 20
    max_default_budget = 512 << 20
    fixed_shapes = False
    summed_keys: tuple[Key, ...] = ()
    advice = "Record less (envs=, in_keys=, when=), or write to a faster disk."

    def __init__(self, selection: Selection, logger: Any) -> None:
        self.selection = selection
        self.logger = logger
        self.lock = threading.RLock()
        self.inbox = Inbox()
        self.paused = self.is_stopped = is_muted(logger)
        self.is_bound = False
        self.source = Source()
        self.lanes = Lanes((), None)
        self._session: Session[SinkT] | None = None
        self._gate: Gate | None = None
        self._due = True
        self._has_begun = False
        self._owes_gap = False
        self.judge: Judge | None = None
        self._is_following = False
        self._steps = 0
        self._origin = 0
        self._window_end = 0
        self._window_checked = -1
        self._has_windows = selection.in_windows or selection.step_trigger is not None
        self._frames = 0
        self._waited = 0.0

    @abc.abstractmethod
    def _make_sink(self) -> SinkT: ...

    @abc.abstractmethod
    def _begin_row(self, moment: Moment, mask: torch.Tensor | None) -> Row: ...

    @abc.abstractmethod
    def _step_row(self, moment: Moment) -> Row: ...

    def bind(self, source: Source) -> None:
        """Start to follow an env. What was recorded of another is delivered first."""
        self.close()
        self.lanes = Lanes(source.batch, self.selection.envs and tuple(self.selection.envs))  # type: ignore[arg-type]
        self.source, self.is_bound, self._has_begun = source, True, False
        others = [each._steps + each._origin for each in source.clock.readers]
        self._origin = max(others, default=self._steps) - self._steps
        source.clock.readers.add(self)
        if self.selection.keep is not None:
            self.judge = Judge(self.selection.keep, self.lanes.envs, self.inbox)
        self._flag_keys = (*source.done_keys, *source.terminated_keys, *source.reward_keys)
        self._gate = self._make_gate() if source.resets_on_host else None

    def _make_gate(self) -> Gate | None:
        when = self.selection.when
        if when is None or self._has_windows:
            return None
        return Gate(when, self.lanes.count, self.inbox)

    def begin(self, moment: Moment | None, mask: torch.Tensor | None) -> None:
        """The sub-envs in ``mask``, a flat bool tensor, or all of them, have been reset."""
        with self.lock:
            self._has_begun = True
            was_due, visible = self._due, None
            if mask is not None and mask.is_cpu and mask.numpy().all():
                mask = None
            if mask is not None:
                mask = self.lanes.pick_flat(mask)
                visible = on_host(mask)
                if visible is not None and not visible.any():
                    return
            if self._gate is not None:
                self._gate.begin(visible, self._steps, time.time())
                self._due = bool(self._gate.schedule[0].any())
            elif self._has_windows:
                self._move_window(is_reset=True)
                was_due = False
            if not self.paused and (self._due or (was_due and self._session is not None)):
                row = self._begin_row(moment, mask) if self._due and moment is not None else {}
                if mask is not None:
                    row[events.RESET_MASK] = mask
                self._write(Kind.BEGIN, row)
                self._is_following |= moment is not None and mask is None
        if self.inbox.has_news:
            self.inbox.deliver()

    def wants_step(self, has_data: bool = True) -> bool:
        """Whether to call ``step`` for the step just taken. If not, it has been counted."""
        if self._has_windows:
            self._move_window(is_reset=False)
        elif not self._has_begun and self._gate is not None:
            self._has_begun = True
            self._gate.begin(None, self._steps, time.time())
            self._due = bool(self._gate.schedule[0].any())
        if self._due and has_data and not self.paused:
            return True
        self._steps += 1
        if self.inbox.has_news:
            self.inbox.deliver()
        return False

    def step(self, moment: Moment, active: torch.Tensor | None = None) -> None:
        """The sub-envs in ``active``, a flat bool tensor, or all of them, have stepped."""
        with self.lock:
            row = self._step_row(moment)
            if active is not None:
                row[events.STEP_MASK] = self.lanes.pick_flat(active)
            if callable(self.selection.trigger):
                row[events.ALARM_MASK] = self._fired(self.selection.trigger, moment)
            session = self._write(Kind.STEP, row)
            self._steps += 1
            self._frames += self.lanes.count
            self._is_following = True
            if session.ring.waited_seconds > 1.0:
                self._warn_if_slow(session)
        if self.inbox.has_news:
            self.inbox.deliver()

    def _flags(self, moment: Moment, keys: tuple[Key, ...] = ()) -> Row:
        """The done flags and rewards, which the worker needs, and any other ``keys`` present."""
        return {key: v for key in self._flag_keys + keys if (v := moment.get(key)) is not None}

    def _write(self, kind: Kind, row: Row, reason: str | None = None) -> Session[SinkT]:
        session = self._session or self._open()
        step = self.selection.global_step
        global_step = int(step()) if callable(step) else self._steps * self.lanes.total
        schedule = self._gate.schedule if self._gate else None
        note = Note(
            kind, time.time(), self._steps + self._origin, global_step, schedule, None, reason
        )
        if not self.lanes.is_everything or list in map(type, row.values()):
            row = self._narrowed(row, note)
        specs = session.ring.specs
        session.ring.write(note, row)
        if specs is not session.ring.specs and self.selection.lookback:
            self._check_lookback(session, self.selection.lookback)
        return session

    def _narrowed(self, row: Row, note: Note) -> Row:
        """Pick the chosen sub-envs, and move Python objects into the note."""
        tensors, objects = {}, {}
        for key, value in row.items():
            if type(value) is list:
                objects[key] = [self._as_json(key, value[env]) for env in self.lanes.envs]
            elif key[0] or key[:2] == events.FIRST:
                tensors[key] = value if self.lanes.is_everything else self.lanes.pick(value)
            else:
                tensors[key] = value
        note.objects = objects or None
        return tensors

    def _as_json(self, key: Key, value: Any) -> bytes:
        def fallback(inner: Any) -> Any:
            if hasattr(inner, "tolist"):
                return inner.tolist()
            self.inbox.warn_once(
                f"repr {key}",
                f"{key[-1]!r} holds a {type(inner).__name__}, which is recorded as its repr() "
                "only. Convert it to tensors, numbers or strings to keep it exactly.",
            )
            return repr(inner)

        try:
            return json.dumps(value, default=fallback).encode()
        except (TypeError, ValueError):  # Dict keys that JSON lacks, or a cycle.
            return json.dumps(fallback(value)).encode()

    def _open(self) -> Session[SinkT]:
        self._session = Session(self)
        lifecycle.register(self, lifecycle.Stage.RECORDER)
        attach(self.logger, self)
        return self._session

    def _move_window(self, *, is_reset: bool) -> None:
        """Open or close a stretch of steps, according to the step that comes next."""
        selection, step = self.selection, self._steps
        when, length = selection.when, selection.max_frames
        is_open = self._window_end > step
        if is_open and is_reset and length is None and self._window_checked < step:
            self._window_end, is_open = 0, False  # With no length, it lasts for the episode.
        opens = False
        if self._window_checked < step:
            self._window_checked = step
            if selection.step_trigger is not None:
                opens = ask(selection.step_trigger, step, self.inbox)
            elif isinstance(when, Every):
                opens = step % when.interval == 0
        if self._due and (opens or not is_open):
            self._interrupt()
        if opens:
            self._window_end = step + (length * selection.skip if length else 2**62)
        self._due = opens or is_open

    def _interrupt(self) -> None:
        with self.lock:
            self._is_following = False
            if self._session is not None:
                self._write(Kind.GAP, {})

    def _fired(self, trigger: Callable[[Any], Any], moment: Moment) -> torch.Tensor:
        lanes = self.lanes
        try:
            fired = as_tensor(trigger(moment.tensordict())).bool()
            if fired.numel() == 1:
                return fired.reshape(1).expand(lanes.count)
            if fired.shape[: len(lanes.batch)] != lanes.batch:
                raise InputError(
                    f"trigger returned shape {list(fired.shape)}. It must return one bool, or one "
                    f"per sub-env: shape {list(lanes.batch)}."
                )
            return lanes.pick_flat(fired.reshape(lanes.total, -1).any(1))
        except Exception as error:  # Fire, so that the steps that broke the function are kept.
            self.inbox.fail(error)
            return torch.from_numpy(np.ones(lanes.count, bool))

    def _check_lookback(self, session: Session[SinkT], lookback: int) -> None:
        needed = lookback * sum(spec.nbytes for spec in session.ring.specs.values())
        budget = self.selection.buffer_bytes or _MAX_LOOKBACK_BYTES
        if needed > budget:
            raise InputError(
                f"lookback={lookback} needs {needed:,} bytes, over the budget of {budget:,}. "
                "Lower lookback, record less (envs=, size=, in_keys=), or raise buffer_bytes."
            )

    def _warn_if_slow(self, session: Session[SinkT]) -> None:
        if session.ring.waited_seconds > 0.1 * (time.perf_counter() - session.started):
            self.inbox.warn_once(
                "slow", f"The env is waiting for the recorder, which drops nothing. {self.advice}"
            )

    @property
    def is_open(self) -> bool:
        return self._session is not None

    @property
    def needs_inputs(self) -> bool:
        """Whether the next step's observation is needed, because the one before wasn't seen."""
        return not self._is_following or callable(self.selection.trigger)

    def pause(self) -> None:
        if not self.paused:
            # A keep= function runs on the worker, which cannot write to its own ring.
            self._owes_gap = self._is_on_worker()
            if not self._owes_gap:
                self._interrupt()
            self.paused = True

    def resume(self) -> None:
        if self._owes_gap and not self._is_on_worker():
            self._owes_gap = False
            self._interrupt()
        self.paused = self.is_stopped

    def _is_on_worker(self) -> bool:
        session = self._session
        return session is not None and session.worker.is_current

    def exclusive(self) -> threading.RLock:
        """The lock, for a call that will wait for the worker."""
        if self._is_on_worker():
            raise InputError(
                "keep= runs on the recorder's own thread, where only pause() can be called. Set a "
                "flag there, and call the recorder from your loop."
            )
        return self.lock

    def commit(self) -> None:
        """Return once the worker has dealt with every step so far. Open episodes stay open."""
        with self.exclusive():
            if self._session is not None:
                self._session.catch_up()
        self.inbox.deliver()

    def trigger(self, reason: str) -> None:
        if self.selection.lookback is None:
            raise InputError("trigger() needs a flight recorder: pass lookback=n to the recorder.")
        with self.exclusive():
            if self._session is not None:
                self._write(Kind.ALARM, {}, str(reason))
            elif self._frames:
                warn("trigger() saved nothing, because closing discarded the steps. Call it first.")
        self.commit()

    def close(self) -> None:
        """Deliver everything and free the buffers. Recording starts afresh with the next step."""
        with self.exclusive():
            session = self._session
            if session is not None:
                session.close()
                self._session, self._is_following = None, False
                self._waited += session.ring.waited_seconds
                lifecycle.unregister(self)
        self.inbox.deliver()

    def stats(self) -> dict[str, float]:
        session = self._session
        return {
            "frames": self._frames,
            "queued_bytes": session.worker.queued_bytes if session else 0,
            "buffer_bytes": session.ring.allocated_bytes if session else 0,
            "waited_seconds": self._waited + (session.ring.waited_seconds if session else 0.0),
        }

    def _at_exit(self) -> None:
        self.close()

    def _after_fork(self) -> None:
        lifecycle.abandon(self._session)
        self._session, self._is_following = None, False
        self.lock, self.inbox = threading.RLock(), Inbox()


def worker_name() -> str:
    """Says which process made a clip or an episode."""
    return f"{socket.gethostname()}:{os.getpid()}:{multiprocessing.current_process().name}"
