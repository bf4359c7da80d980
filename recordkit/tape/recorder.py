"""The env's side of any recorder: follows the env's calls, and copies what is due into a ring."""

from __future__ import annotations

import abc
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recordkit._base.arrays import Value, as_numpy, device_of
from recordkit._base.dtypes import Key
from recordkit.loggers.any_logger import AnyLogger
from recordkit.loggers.home import Home
from recordkit.tape.batch import ALARM, GAP, MASK, NUMBER, RESET
from recordkit.tape.chunk import STEPS
from recordkit.tape.copiers import MisfitError
from recordkit.tape.counted import Counted
from recordkit.tape.gates import Gate, Stretches, Turns
from recordkit.tape.lookback import ask_trigger
from recordkit.tape.resources import SinkT
from recordkit.tape.rows import KeyChoice, extended
from recordkit.tape.selection import Selection
from recordkit.tape.source import Keys, Row, Source
from recordkit.tape.tape import Tape

NOTHING: Row = ((), ())


class Recorder(Counted[SinkT]):
    """The env's side of a recorder: it follows the env's calls, and copies what is due.

    An adapter calls ``bind``, and then a pair of methods around each of the env's calls:
    ``before_reset`` and ``reset``; ``before_step`` and either ``step`` or ``pass_step``. Errors are
    raised by the first of a pair, so that the env doesn't move. If the second never comes, because
    of Ctrl-C or an error in the env, the open episodes are cut there. A reset that the env does
    within a step needs no ``before_reset``. Masks are flat, over all sub-envs.
    """

    def __init__(
        self, selection: Selection, logger: AnyLogger | None, tag: str, home: Home | None = None
    ) -> None:
        super().__init__(selection, logger, tag, home)
        self.paused = self.is_stopped = logger is not None and logger._is_muted
        self.is_bound = self.is_in_call = False
        # The count of steps when a call was last lost, unless a reset of all has made up for it.
        self.lost_at: int | None = None
        self._step_keys = KeyChoice(self._meet_step_keys)
        self._stretches: Stretches | None = None
        self._stretch_opened_at = -1
        # Whether the ring has everything since the last gap, so that the next step can go on.
        self._is_following = False
        # Whether the coming step is to be recorded, and whether that holds without _prepare.
        self._is_wanted = self._is_steady = False
        # The lanes reset since the last step: None, True for all, or a mask.
        self._fresh: Any = None
        # The tape's count at the latest step, and how many more steps this recorder has seen.
        self._tape_steps: int | None = None
        self._extra_steps = 0
        self._reads_masks = False
        self.has_trigger = callable(selection.trigger)

    @abc.abstractmethod
    def _choose_step_keys(self, step: dict[Key, Any]) -> Sequence[Key]: ...

    def _meet_step_keys(self, step: dict[Key, Any]) -> Sequence[Key]:
        self.tape.outputs_seen.update(key[1] for key in step if key[0] == "next")
        return self._choose_step_keys(step)

    def _step_row(self, keys: Keys, values: Sequence[Any], active: Value | None) -> Row:
        return self._step_keys.pick(keys, values)

    def _reset_row(
        self, observe: Callable[[], Row], mask: Value | None, kind: int, is_due: bool
    ) -> Row:
        """What to copy of a reset, or of the env after a gap. One not due only ends episodes."""
        return NOTHING

    def _before_gap(self, may_render: bool) -> None:
        """What is being recorded is about to end."""

    def bind(self, source: Source, tape: Tape) -> None:
        """Start to follow an env. What was recorded of another is delivered first."""
        self.close()
        selection = self.selection
        self._attach(source, tape)
        self._step_keys.forget()
        self._turns = self._stretches = self._tape_steps = None
        self._fresh = None if self.is_bound else self._fresh
        self._reads_masks = source.autoreset == "next_step"
        if selection.in_stretches or selection.step_trigger is not None:
            self._stretches = Stretches(selection, self.inbox)
        elif selection.when is not None and source.resets_on_host and not source.is_rollouts:
            count = self.lanes.count
            self._turns = Turns(
                Gate(selection.when, count, self.inbox), count, self.count.next_number
            )
            self._reads_masks = True
        self.is_bound = True

    def go_on_from(self, other: Recorder[Any]) -> None:
        """Take the place of a recorder with other options, on the same env."""
        self.steps, self._fresh = other.steps, other._fresh
        self._frames, self._waited = other._frames, other._waited
        self._ranking, self._rollouts = other._ranking, other._rollouts
        other.count.next_number = other._position().number
        self.count.go_on_from(other.count, self._position)

    def _gate_for_worker(self) -> Gate | None:
        when = self.selection.when
        if when is None or self._turns is not None or self._stretches is not None:
            return None
        return Gate(when, self.lanes.count, self.inbox)

    # The env's calls.

    def before_reset(self, mask: Value | None = None) -> None:
        tape = self.tape
        if self.count.counter is None:
            self.start_counting()
        if tape.leader in (self, None) or not tape.leader.is_in_call:
            if tape.has_news:
                tape.deliver()
            tape.lead(self)
        if self.is_in_call or self._has_missed_steps(tape.steps):
            self.lose_call(warns=self.is_in_call and mask is not None)
            self._tape_steps = tape.steps
        self.is_in_call = True

    def reset(self, observe: Callable[[], Row], mask: Value | None = None) -> None:
        """The sub-envs in ``mask``, or all, were reset. ``observe`` gives the reset's output."""
        with self.lock:
            self.is_in_call = True
            try:
                self._reset(observe, mask)
            except Exception as error:
                self._fail(error)
            self.is_in_call = False
        if not self._frames:
            self.inbox.emit_warnings()

    def _reset(self, observe: Callable[[], Row], mask: Value | None) -> None:
        if self.count.counter is None:
            self.start_counting()
        self.count.forget_latest()
        if mask is not None:
            mask = self._read(mask)
            is_on_host = isinstance(mask, np.ndarray)
            if is_on_host and np.count_nonzero(mask) == len(mask):
                mask = None
            else:
                mask = self.lanes.pick_flat(mask)
                if is_on_host and not np.count_nonzero(mask):
                    return
        self._mark_fresh(mask)
        was_due = is_due = True
        if self._turns is not None:
            was_due = self._turns.is_any_due and self.is_open
            self._turns.reset(mask, self.steps)
            is_due, self._is_steady = self._turns.is_any_due, False
        elif self._stretches is not None:
            self._stretches.reset(self.steps)
            was_due = is_due = self._is_in_stretch(self._stretches)
        # After a gap, a partial reset waits for the next step, which brings every observation.
        if self.paused or not (is_due or was_due) or not (self._is_following or mask is None):
            return
        if not self._is_following:
            self._write_gap()
        self._write_event(RESET, self._reset_row(observe, mask, RESET, is_due), mask)
        self._is_following = True

    def _mark_fresh(self, mask: Value | None) -> None:
        fresh = self._fresh
        if mask is None:
            self._fresh, self.lost_at = True, None
        elif fresh is True:
            return
        elif fresh is None:
            self._fresh = mask.copy() if isinstance(mask, np.ndarray) else mask
        else:
            self._fresh = fresh | mask

    def _read(self, mask: Value) -> Value:
        """A mask as numpy, unless that means waiting for a device without need."""
        may_wait = self._reads_masks and self.source.resets_on_host
        return as_numpy(mask) if may_wait or device_of(mask) is None else mask

    def before_step(self, observe: Callable[[], Row]) -> bool:
        """Whether the step is wanted. ``observe`` gives the observations that it starts from."""
        tape = self.tape
        if self.count.counter is None:
            self.start_counting()
        leader = tape.leader
        if leader is self or leader is None or not leader.is_in_call:
            if tape.has_news:
                tape.deliver()
            if leader is not self:
                tape.lead(self)
            tape.steps += 1
        if self.is_in_call or not self._is_steady or self._tape_steps != tape.steps - 1:
            self._prepare(observe)
        self._tape_steps = tape.steps
        self.steps += 1
        self.is_in_call = True
        return self._is_wanted

    def _prepare(self, observe: Callable[[], Row]) -> None:
        with self.lock:
            before = self.tape.steps - 1
            if self.is_in_call or self._has_missed_steps(before):
                self.lose_call(warns=self.is_in_call)
            elif self._tape_steps is not None and self._tape_steps != before:
                # A wrapper outside this recorder repeats or drops steps, so its counts are its own.
                self._extra_steps += self._tape_steps - before
                if self._own_env_id is None:  # Its neighbours arrive at the same name.
                    self._rename(f"{self.tape.id}-{self._tape_steps}-{before}")
            is_wanted = not self.paused
            if self._stretches is not None:
                is_wanted &= self._is_in_stretch(self._stretches)
            elif self._turns is not None:
                self._turns.join(self.steps)
                if is_wanted and not self._turns.is_any_due:
                    is_wanted, self._is_following = False, True
            asks_step = is_wanted and self.selection.asks_step
            self._is_wanted, self._is_steady = False, self._stretches is None and not asks_step
            if asks_step:
                self._global_step = self._ask_global_step()
            try:
                if is_wanted and not self._is_following:
                    self._join(observe)
                self._is_wanted = is_wanted
            except Exception as error:
                self._fail(error)

    def _has_missed_steps(self, count: int) -> bool:
        """Whether the env took some of its first ``count`` steps behind this recorder's back."""
        seen, tape = self._tape_steps, self.tape
        return seen is not None and seen < count and (seen <= tape.broken_at or tape.leader is self)

    def give_up_lead(self) -> None:
        """The call has raised, so the next one may begin at another recorder of the env."""
        if self.tape.leader is self:
            self.tape.leader = None

    def cancel_step(self) -> None:
        """The step that ``before_step`` announced was not taken."""
        if self.tape.leader is self:
            self.tape.steps -= 1
        self._tape_steps = self._tape_steps and self._tape_steps - 1
        self.steps, self.is_in_call = self.steps - 1, False

    def _join(self, observe: Callable[[], Row]) -> None:
        mask = np.ones(self.lanes.count, bool) if self._fresh is True else self._fresh
        self._write_event(GAP, self._reset_row(observe, mask, GAP, True), mask)
        self._is_following = True

    def step(
        self,
        keys: Keys,
        values: Sequence[Any],
        active: Value | None = None,
        for_trigger: Callable[[], Any] | None = None,
    ) -> None:
        """The sub-envs in ``active``, or all, have stepped.

        ``for_trigger`` gives the step as the user's ``trigger`` function is to see it.
        """
        with self.lock:
            if not self._is_wanted:
                self.pass_step(active)
                return
            try:
                if active is not None:
                    active = self.lanes.pick_flat(self._read(active))
                if self.tape.annotation is not None:
                    keys, values = self.tape.annotated(keys, values)
                keys, values = self._step_row(keys, values, active)
                if active is not None or for_trigger is not None or self._turns is not None:
                    keys, values = self._with_masks(keys, values, active, for_trigger)
                global_step = self._global_step
                if global_step is None:
                    global_step = self.count.first_step + (self.steps - 1) * self.lanes.total
                row_info = (self.tape.steps + self._extra_steps - 1, time.time(), global_step)
                ring = self._ring or self._open()
                try:
                    if self._needs_converting:
                        values = self._arrays.convert(keys, values)
                    ring.write_step(keys, values, row_info)
                except MisfitError:
                    ring.write_step(keys, self._fit(STEPS, keys, values), row_info)
            except Exception as error:
                self._fail(error)
            is_first, self._fresh, self.is_in_call = not self._frames, None, False
            self._frames += self.lanes.count
        if is_first:
            self.inbox.emit_warnings()

    @property
    def finds_restarts(self) -> bool:
        """Whether ``step_with_restarts`` may be called."""
        return False

    def step_with_restarts(self, keys: Keys, values: Sequence[Any]) -> None:
        """A ``step`` and a ``reset`` in one. The last value has the sub-envs that did the reset."""
        self.step(keys, values)
        self._fresh = values[-1]

    def pass_step(self, active: Value | None = None) -> None:
        """The step that was not wanted has been taken."""
        if self._turns is not None:
            self._turns.step(None if active is None else self.lanes.pick_flat(as_numpy(active)))
        self._fresh, self.is_in_call = None, False

    def _with_masks(
        self, keys: Keys, values: Sequence[Any], active: Value | None, for_trigger: Any
    ) -> Row:
        masks = {} if active is None else {MASK: active}
        if self._turns is not None:
            self._turns.step(active)
            masks[NUMBER] = self._turns.numbers
        if for_trigger is not None:
            masks[ALARM] = ask_trigger(self.selection.trigger, for_trigger, self.lanes, self.inbox)
        return extended(keys, tuple(masks)), [*values, *masks.values()]

    # Gaps.

    def _fail(self, error: Exception) -> None:
        """A row could not be copied. Until one has been, the options are probably at fault."""
        self._before_gap(may_render=False)
        self._is_following = self._is_steady = False
        if not self._frames:
            self._fresh, self.is_in_call = None, False
            raise error
        self.inbox.fail(error)

    def lose_call(self, warns: bool = False) -> None:
        """The env may have stepped or reset unseen."""
        with self.lock:
            if warns and self._is_following and self.is_open:
                self.inbox.warn_once(
                    "lost",
                    "A step or reset did not finish, so the episodes that were being recorded were "
                    "cut there. Recording goes on from the next step.",
                )
            self.lost_at, self.tape.broken_at = self.steps, self.tape.steps
            self._interrupt(may_render=False)
            self.pass_step()

    def _is_in_stretch(self, stretches: Stretches) -> bool:
        step = self.steps
        is_new = stretches.opens(step) and self._stretch_opened_at != step
        if is_new or not stretches.covers(step):
            self._stretch_opened_at = step
            self._interrupt(may_render=True)
        return stretches.covers(step)

    def _interrupt(self, may_render: bool) -> None:
        self._is_steady = self._is_wanted = False
        if self._is_following:
            self._before_gap(may_render)
            self._is_following = False
            self._write_gap()

    def _write_gap(self) -> None:
        if self.is_open:
            self._write_event(GAP, NOTHING)

    # The controls. A keep= function runs on the worker, so there they wait for the env's thread.

    def pause(self) -> None:
        if self.tape.is_on_worker:
            self.tape.request(self.pause)
            return
        with self.lock:
            if self.shared_copy is not None:
                self.shared_copy.end()
            self.paused = True
            self._interrupt(may_render=not self.is_in_call)

    def resume(self) -> None:
        if self.tape.is_on_worker:
            self.tape.request(self.resume)
            return
        self.tape.run_requests()
        self.paused, self._is_steady = self.is_stopped, False

    def stop(self) -> None:
        """Pause for good."""
        self.is_stopped = True
        self.pause()

    def _forget_open(self) -> None:
        super()._forget_open()
        self._is_following = self._is_steady = self._is_wanted = False
        if self.is_in_call:
            self.pass_step()
