"""What all recorders share: the step path into the ring, and the controls."""

from __future__ import annotations

import abc
import threading
import time
from typing import Any, Generic

import torch

from recordkit._util import lifecycle
from recordkit._util.dtypes import Key
from recordkit._util.worker import Inbox
from recordkit.capture.ring import Limits
from recordkit.capture.tensors import Lanes, on_host
from recordkit.errors import InputError, warn
from recordkit.loggers.access import attach, is_muted
from recordkit.pipeline import events
from recordkit.pipeline.boundaries import Boundaries
from recordkit.pipeline.events import Kind, Note
from recordkit.pipeline.gates import Gate, Judge, Windows, fired
from recordkit.pipeline.rows import Row, narrowed
from recordkit.pipeline.selection import Selection
from recordkit.pipeline.session import Session, SinkT
from recordkit.pipeline.source import Moment, Source


class Recorder(abc.ABC, Generic[SinkT]):
    """An adapter calls ``bind``, then ``begin`` at each reset and ``step`` at each step."""

    limits = Limits()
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
        has_windows = selection.in_windows or selection.step_trigger is not None
        self._windows = Windows(selection, self.inbox) if has_windows else None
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
        if when is None or self._windows is not None:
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
            elif self._windows is not None:
                self._move(self._windows, is_reset=True)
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
        if self._windows is not None:
            self._move(self._windows, is_reset=False)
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
            if callable(trigger := self.selection.trigger):
                row[events.ALARM_MASK] = fired(trigger, moment, self.lanes, self.inbox)
            session = self._write(Kind.STEP, row)
            self._steps += 1
            self._frames += self.lanes.count
            self._is_following = True
            if session.ring.waited_seconds and session.is_slowing_env():
                problem = "The env is waiting for the recorder, which drops nothing."
                self.inbox.warn_once("slow", f"{problem} {self.advice}")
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
            row, note.objects = narrowed(row, self.lanes, self.inbox)
        session.write(note, row)
        return session

    def _open(self) -> Session[SinkT]:
        gate = None if self.source.resets_on_host else self._make_gate()
        boundaries = Boundaries(self.source, self.lanes, self.selection, gate, self.summed_keys)
        self._session = Session(
            self._make_sink(), boundaries, self.selection, self.limits, self.lock, self.inbox
        )
        lifecycle.register(self, lifecycle.Stage.RECORDER)
        attach(self.logger, self)
        return self._session

    def _move(self, windows: Windows, *, is_reset: bool) -> None:
        opens, goes_on = windows.move(self._steps, is_reset=is_reset)
        if self._due and not goes_on:
            self._interrupt()
        self._due = opens or goes_on

    def _interrupt(self) -> None:
        with self.lock:
            self._is_following = False
            if self._session is not None:
                self._write(Kind.GAP, {})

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
        self.lock = threading.RLock()
        self.inbox.clear()
