"""A tape: one ring, with the choice of what goes into it and the sinks that read it."""

from __future__ import annotations

import abc
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from recordkit._base.arrays import Value, as_numpy, stack, without_waiting
from recordkit._base.dtypes import TRAJECTORY, Array, Key
from recordkit._base.worker import Job, run_all
from recordkit.errors import InputError
from recordkit.store.format import CHANGES, START
from recordkit.tape.batch import (
    AFTER_GAP,
    AGED,
    ALARM,
    ENDED,
    FINAL,
    GAP,
    GIVEN,
    KIND,
    MARKS,
    MASK,
    NEW_CALL,
    NUMBER,
    PAUSE,
    POSITION,
    RESET,
    RESET_COUNT,
    SKIPPED,
    TIME,
    Batch,
    Columns,
)
from recordkit.tape.boundaries import Boundaries, Times
from recordkit.tape.gates import (
    Alarms,
    Gate,
    GetRow,
    GetStep,
    Keeper,
    Lookback,
    Stretches,
    Turns,
    ask_trigger,
)
from recordkit.tape.maker import Call, CannotMakeError, Leaf, Observe, Own
from recordkit.tape.resets import VALID, ResetStage, Rollouts
from recordkit.tape.ring import RESETS, STEPS, Count, Forms, Limits, Ring, Rows, row_bytes
from recordkit.tape.rows import RowConverter
from recordkit.tape.selection import Selection
from recordkit.tape.source import Keys, Lanes, Row, Source

if TYPE_CHECKING:
    from recordkit.tape.recorder import Recorder

# A batch's arrays are worked on whole, so this many steps of lanes bound the worker's memory.
_CHUNK_CELLS = 1 << 18
_CHUNK_ROWS = 1 << 14
_MAX_CHOICES = 64
_MAX_LOOKBACK_BYTES = 1 << 30
# What a batch adds to each lane's step: its episode, step, reward, return and masks.
_CELL_BYTES = 36


class KeyChoice:
    """A choice of keys out of rows. ``choose`` is asked once for each set of keys.

    A key's final value, and the marks of the lanes that have either, come along with that key.
    """

    def __init__(self, choose: Callable[[Row], Sequence[Key]]) -> None:
        self._choose = choose
        self._choices: dict[Keys, Keys] = {}

    def forget(self) -> None:
        self._choices = {}

    def pick(self, row: Row) -> Row:
        if (chosen := self._choices.get(keys := tuple(row))) is None:
            subjects = {key: _subject(key) for key in keys}
            examples = {subjects[key]: row.get(subjects[key], row[key]) for key in keys}
            wanted = set(self._choose({key: value for key, value in examples.items() if key[0]}))
            wanted |= {RESET_COUNT, AGED}
            if len(self._choices) >= _MAX_CHOICES:
                self.forget()
            chosen = self._choices[keys] = tuple(key for key in keys if subjects[key] in wanted)
        return {key: row[key] for key in chosen}


def _subject(key: Key) -> Key:
    """Return the key that a final value or a mask of lanes is about."""
    return _subject(key[2:]) if key[:2] in (GIVEN, FINAL) else key


class Tape(abc.ABC):
    """One of a recorder's rings, with what is chosen for it. It opens at its first row.

    Sinks share a tape where they want the same steps of the same sub-envs. Video has its own, since
    few steps are filmed, and an encoder must not hold up the commits.
    """

    # What to tell a user whose env has to wait.
    advice: str
    # Whether its sinks may take seconds over a chunk.
    is_slow = False

    def __init__(self, recorder: Recorder, selection: Selection) -> None:
        self.recorder = recorder
        self.selection = selection
        self.inbox = recorder.inbox
        self.source = Source()
        self.lanes = Lanes((), None)
        self.worker = recorder.context.worker
        self.is_bound = False
        # Set once it records nothing more, whatever the controls say.
        self.is_stopped = False
        # Whether the coming step is to be copied.
        self.is_wanted = False
        # Set by a row whose error the caller should have at once, since the options are at fault.
        self.reports_now = False
        self.ring: Ring | None = None
        self.stages: Stages | None = None
        self.turns: Turns | None = None
        self.stretches: Stretches | None = None
        self._step_keys = KeyChoice(self._choose_step_keys)
        self._stretch_opened_at = -1
        # Whether the ring has everything since the last gap, so that the next step can go on.
        self._is_following = False
        # The env's step count when it stopped following, unless it has missed a reset since.
        self._followed_until = -1
        # These outlast a close().
        self._next_number = self._earlier_frames = 0
        self._waited = 0.0
        self._ranking: list[float] = []
        self._keeper: Keeper | None = None
        self._rollouts: Rollouts | None = None

    # What a subclass chooses.

    @abc.abstractmethod
    def _make_sinks(self) -> Sequence[Sink]: ...

    @abc.abstractmethod
    def _choose_step_keys(self, step: Row) -> Sequence[Key]: ...

    @abc.abstractmethod
    def dump(self, suffix: str | None, step: int | None) -> None:
        """Have the sinks pass on all that they can. The arguments are for a clip that this ends."""

    def _step_row(self, row: Row, active: Value | None) -> Row:
        return self._step_keys.pick(row)

    def _reset_row(self, observe: Observe, mask: Value | None, kind: int, is_due: bool) -> Row:
        """Return what to copy of a reset or gap. A reset that is not due only ends episodes."""
        return {}

    def _block(self, block: Row, length: int) -> Row:
        """Return what to copy of a rollout, with the keys that show whether it joins the last."""
        inputs = [] if TRAJECTORY in block else [key for key in block if ("next", *key) in block]
        outputs = [("next", *key) for key in inputs]
        needed = {*self._choose_step_keys(block), TRAJECTORY, VALID, *inputs, *outputs}
        return {
            key: self._converter.convert_rollout(key, value)
            for key, value in block.items()
            if key in needed
        }

    def step_leaves(self, call: Call) -> dict[Key, Leaf]:
        """Return where a made step finds each value to copy, or raise ``CannotMakeError``."""
        if callable(self.selection.trigger):
            raise CannotMakeError
        leaves = call.leaves_of(self._step_keys.pick(call.row))
        if self.turns is not None:
            leaves[NUMBER] = Leaf(Own(self.turns.numbers))
        return leaves

    def reset_leaves(self, call: Call) -> dict[Key, Leaf]:
        """Return where a made reset finds each value to copy, or raise ``CannotMakeError``."""
        return {}

    def _hides_terminal(self, key: Key) -> bool:
        return key[0] == "next" and self.source.hides_terminal(key[1:])

    def _before_gap(self, may_render: bool) -> None:  # noqa: B027 - optional
        """Called just before the episodes and clips that are being recorded are cut."""

    def before_reset(self, mask: Value | None) -> None:  # noqa: B027 - optional
        """Called just before the env resets the sub-envs in ``mask``, or all."""

    @abc.abstractmethod
    def wait_for_logger(self) -> None:
        """Return once the logger has what the sinks have sent it."""

    def _entry_names(self) -> Mapping[str, Sequence[str]]:
        """What the entries of each key's last axis are called, by the key's name."""
        return dict(self.source.description.get("names", {}))

    def _on_alarm(self, batch: Batch, row: int, reason: str, lanes: Array) -> None:  # noqa: B027
        """On the worker: a flight recorder's trigger has fired in these lanes."""

    def is_summed(self, key: Key) -> bool:
        """Whether a sink wants the key's sum over each episode, though it is no reward."""
        return False

    def _limits(self) -> Limits:
        rows = min(max(_CHUNK_CELLS // self.lanes.count, 1), _CHUNK_ROWS)
        steps_per_reset = 4 if self.lanes.total == 1 or self.recorder.follows_self_resets else 1
        buffer_bytes = self.selection.buffer_bytes
        return Limits(rows, self.advice, buffer_bytes, steps_per_reset=steps_per_reset)

    # Opening and closing.

    def bind(self, source: Source) -> None:
        """Start to follow an env. The tape must be closed."""
        selection, context = self.selection, self.recorder.context
        self.is_bound, self.source = False, source
        self.lanes = lanes = Lanes(source.batch, selection.envs)
        self._converter = RowConverter(source, lanes, self.inbox)
        self._step_keys.forget()
        may_be_slow = self.is_slow or callable(selection.keep)
        self.worker = context.add_worker() if may_be_slow else context.worker
        if selection.keep is not None:
            self._keeper = Keeper(selection.keep, lanes.envs, self._ranking, self.inbox)
        if not source.is_rollouts:
            self._rollouts = None
        elif self._rollouts is None or self._rollouts.batch != source.batch:
            self._rollouts = Rollouts(source, lanes.count, selection.is_thinned, self.inbox)
        else:
            self._rollouts.keeps_inputs, self._rollouts.inbox = selection.is_thinned, self.inbox
        self._next_number, self.turns, self.stretches = self.next_number, None, None
        if selection.in_stretches or selection.step_trigger is not None:
            self.stretches = Stretches(selection, self.inbox)
        elif selection.when is not None and source.resets_on_host and not source.is_rollouts:
            gate = Gate(selection.when, lanes.count, self.inbox)
            self.turns = Turns(gate, lanes.count, self._next_number)
        self.is_bound = True

    def count_from(self, number: int) -> None:
        """Number the episodes from here, where the run had stopped."""
        self._next_number = number
        if self.turns is not None:
            self.turns.first_number = number

    @property
    def next_number(self) -> int:
        turns = self.turns
        return self._next_number if turns is None else turns.next_number(self.recorder.steps)

    def go_on_from(self, other: Tape) -> None:
        """Take the place of a closed tape with other options, on the same env."""
        self._next_number, self._earlier_frames = other.next_number, other.frames
        self._waited, self._ranking, self._rollouts = other._waited, other._ranking, other._rollouts

    def open(self) -> Ring:
        if self.ring is None:
            self.recorder.register()
            self.stages = Stages(self)
            on_change = self.recorder.call_attention
            self.ring = Ring(self.stages, self._limits(), self.worker, self.inbox, on_change)
        return self.ring

    def catch_up(self, *jobs: Job) -> None:
        """Run ``jobs`` on the worker once it has seen every row, and wait for that."""
        if self.ring is not None:
            self.ring.flush()
            for job in jobs:
                self.worker.submit(job, inbox=self.inbox)
            self.worker.wait()

    def close(self) -> None:
        if self.ring is not None and self.stages is not None:
            self.catch_up(self.stages.cut, self.stages.close)
            self.ring.close()
        self.forget_open()
        self.wait_for_logger()

    def forget_open(self) -> None:
        counts = self.stats()
        self._earlier_frames, self._waited = int(counts["frames"]), counts["waited_seconds"]
        self.ring = self.stages = None
        self._is_following, self._followed_until, self.is_wanted = False, -1, False

    def after_fork(self) -> None:
        if self.stages is not None:
            self.recorder.context.memory.release(self.stages)
        self.forget_open()

    @property
    def frames(self) -> int:
        ring = self.ring
        return self._earlier_frames + (ring.step_count * self.lanes.count if ring else 0)

    def stats(self) -> dict[str, float]:
        ring, stages = self.ring, self.stages
        return {
            "frames": self.frames,
            "queued_bytes": ring.queued_bytes if ring else 0,
            "buffer_bytes": ring.nbytes if ring else 0,
            "memory_bytes": ring.nbytes + stages.nbytes if ring and stages else 0,
            "waited_seconds": self._waited + (ring.waited_seconds if ring else 0.0),
        }

    # The env's calls, on the general path. Masks are flat, over all sub-envs.

    @property
    def is_on(self) -> bool:
        return not (self.recorder.is_paused or self.is_stopped)

    @property
    def forecasts(self) -> bool:
        """Whether what the tape copies depends on resets, so that it must hear of each one."""
        return self.source.resets_on_host and (self.turns or self.stretches) is not None

    @property
    def takes_every_reset(self) -> bool:
        """Whether the tape copies a reset with no decision to make, as a made reset requires."""
        return self.is_on and self._is_following and not self.forecasts and not self.stretches

    def read_mask(self, mask: Value) -> Value:
        """The lanes' part of a mask, as numpy unless that means waiting for a device needlessly."""
        return self.lanes.pick_flat(as_numpy(mask) if self.forecasts else without_waiting(mask))

    def reset(self, observe: Observe, mask: Value | None) -> None:
        """The sub-envs in ``mask``, or all, have been reset."""
        if mask is not None:
            mask = self.read_mask(mask)
            if isinstance(mask, np.ndarray) and not np.count_nonzero(mask):
                return
        steps, was_due, is_due = self.recorder.steps, True, True
        if self.turns is not None:
            was_due = (self.turns.is_any_due or self.is_wanted) and self.ring is not None
            self.turns.reset(mask, steps)
            is_due = self.turns.is_any_due
        elif self.stretches is not None:
            self.stretches.reset(steps)
            was_due = is_due = self._is_in_stretch(self.stretches)
        # After a gap, a partial reset waits for the next step, which brings every observation.
        if self.is_on and (is_due or was_due) and (self._is_following or mask is None):
            self.write_event(RESET, self._reset_row(observe, mask, RESET, is_due), mask)
            self._is_following = True
        else:
            self._followed_until = -1

    def before_step(self, observe: Observe) -> None:
        """Decide whether the coming step is wanted. ``observe`` gives what it starts from."""
        self.is_wanted, is_wanted = False, self.is_on
        if self.stretches is not None:
            is_wanted &= self._is_in_stretch(self.stretches)
        elif self.turns is not None:
            self.turns.join(self.recorder.steps)
            if is_wanted and not self.turns.is_any_due:
                is_wanted, self._is_following = False, True
        if not self.is_on:
            self.interrupt(may_render=False)
        if is_wanted and not self._is_following:
            self._write_gap(observe)
        self.is_wanted = is_wanted

    def _write_gap(self, observe: Observe) -> None:
        """Begin to follow the env between resets, with an event that has its observations now."""
        recorder = self.recorder
        kind = PAUSE if self._followed_until == recorder.env_step else GAP
        fresh, ended = (
            None if mask is False else self.read_mask(mask)
            for mask in (recorder.fresh_envs(), recorder.ended_envs())
        )
        row = self._reset_row(observe, fresh, GAP, True)
        self.write_event(kind, row if ended is None else row | {ENDED: ended}, fresh)
        self._is_following = True

    def step(
        self, row: Row, active: Value | None, for_trigger: GetStep | None, count: Count
    ) -> None:
        """Copy a step of the sub-envs in ``active``, or of all, if the step is wanted."""
        if active is not None and (self.is_wanted or self.turns is not None):
            active = self.read_mask(active)
            if self.turns is not None:
                self.turns.sit_out(~active, self.recorder.steps)
        if not self.is_wanted:
            return
        chosen = self._step_row(row, active)
        chosen[TIME] = time.time()
        if active is not None:
            chosen[MASK] = active
        if self.turns is not None:
            chosen[NUMBER] = self.turns.numbers
        if callable(trigger := self.selection.trigger) and for_trigger is not None:
            chosen[ALARM] = ask_trigger(trigger, for_trigger, self.lanes, self.inbox)
        ring = self.open()
        ring.write_step(self._converter.convert(chosen, ring.forms[STEPS]), count)

    def write_event(self, kind: int, row: Row, mask: Value | None = None) -> None:
        ring, lanes = self.open(), None
        if mask is not None:
            row = row | {MASK: mask}
            is_flat = len(self.lanes.batch) == 1 or not self.lanes.is_everything
            if kind == RESET and is_flat and isinstance(mask, np.ndarray):
                lanes = mask.nonzero()[0]
        ring.write_event(kind, self._converter.convert(row, ring.forms[RESETS]), lanes)

    def add(self, block: Row, length: int, is_new_call: bool, at_row: GetRow, count: Count) -> None:
        """Copy the rows of a rollout that are wanted."""
        marks = self._marks(length, is_new_call)
        self._is_following = False
        if self.is_stopped:
            return
        chosen = self._block(block, length)
        chosen[MARKS], chosen[TIME] = marks, np.full(length, time.time())
        if callable(trigger := self.selection.trigger):
            getters = (partial(at_row, row) for row in range(length))
            fired = [ask_trigger(trigger, get, self.lanes, self.inbox) for get in getters]
            is_mixed = len(set(map(type, fired))) > 1
            chosen[ALARM] = stack([as_numpy(hits) for hits in fired] if is_mixed else fired)
        ring = self.open()
        for rows in _worth_copying(marks):
            part = {key: value[rows] for key, value in chosen.items()}
            ring.write_block(part, rows.stop - rows.start, count.after(rows.start))
            self._earlier_frames -= self.lanes.count * int(np.count_nonzero(marks[rows] & SKIPPED))
        self._is_following = not marks[-1] & SKIPPED

    def _marks(self, length: int, is_new_call: bool) -> Array:
        """Return the marks of each row of the coming rollout."""
        skipped, opens = np.full(length, self.recorder.is_paused), np.zeros(length, bool)
        if self.stretches is not None:
            for row, step in enumerate(range(self.recorder.steps, self.recorder.steps + length)):
                opens[row] = self.stretches.opens(step)
                skipped[row] |= not self.stretches.covers(step)
        after_gap = opens | (skipped != np.append(not self._is_following, skipped[:-1]))
        marks = skipped * SKIPPED + after_gap * AFTER_GAP
        marks[0] |= NEW_CALL * is_new_call
        return np.asarray(marks, np.uint8)

    # Gaps.

    def _is_in_stretch(self, stretches: Stretches) -> bool:
        step = self.recorder.steps
        is_new = stretches.opens(step) and self._stretch_opened_at != step
        if is_new or not stretches.covers(step):
            self._stretch_opened_at = step
            self.interrupt(may_render=True)
        return stretches.covers(step)

    def interrupt(self, may_render: bool) -> None:
        """End the episodes and clips that are being recorded."""
        self.is_wanted = False
        if self._is_following:
            self._before_gap(may_render)
            if self.ring is not None and self.stages is not None:
                self.ring.after_rows(self.stages.cut)
                self._followed_until = self.recorder.env_step
            self._is_following = False

    def lose_row(self) -> None:
        """Cut what is being recorded, because a step or reset of the env is not in the ring."""
        self.interrupt(may_render=False)
        self._followed_until = -1

    @property
    def is_recording(self) -> bool:
        return self._is_following and self.ring is not None

    def end_turns(self, done: Array) -> None:
        """Stop copying sub-envs that have ended an episode, when nothing says how they reset."""
        if self.turns is not None:
            self.turns.end(self.lanes.pick_flat(done))


def _worth_copying(marks: Array) -> list[slice]:
    """Return slices that cover the rows to record, their neighbours, and the last row."""
    is_recorded = marks & SKIPPED == 0
    is_copied = is_recorded | (marks & AFTER_GAP > 0) | np.append(is_recorded[1:], True)
    edges = np.diff(is_copied, prepend=False, append=False).nonzero()[0].tolist()
    return list(map(slice, edges[::2], edges[1::2]))


class Sink(abc.ABC):
    """Where batches end up. It is used on the worker only."""

    @property
    def nbytes(self) -> int:
        """The bytes that the sink holds now. Only this property is read from other threads."""
        return 0

    def needs(self, steps: Forms, resets: Forms) -> int:
        """The most memory that it will hold, for rows of these keys."""
        return 0

    def prepare(self, batch: Batch) -> list[Batch]:
        """Adjust a batch, or hold it back, before a flight recorder sees it."""
        return [batch]

    def held_back(self) -> list[Batch]:
        """Give up the batches that ``prepare`` has not returned yet."""
        return []

    @abc.abstractmethod
    def take(self, batch: Batch) -> None:
        """The batch's values are valid only during this call."""

    def settle(self) -> None:  # noqa: B027 - optional
        """Finish what ``take`` put off."""

    @abc.abstractmethod
    def close(self) -> None: ...


class Stages:
    """An open tape's work on the worker: each chunk becomes a batch, masked for the sinks."""

    def __init__(self, tape: Tape) -> None:
        source, selection, count, inbox = tape.source, tape.selection, tape.lanes.count, tape.inbox
        self._tape = tape
        self._memory = tape.recorder.context.memory
        gate = self.lookback = None
        is_decided = tape.turns is not None or tape.stretches is not None  # By the env's thread.
        if selection.when is not None and not is_decided:
            gate = Gate(selection.when, count, inbox)
        if selection.lookback:
            alarms = Alarms(selection, count, tape._entry_names(), tape._on_alarm)
            self.lookback = Lookback(selection.lookback, count, alarms)
        self.sinks = tape._make_sinks()
        self._resets = ResetStage(source, count, tape._hides_terminal, tape._rollouts, inbox)
        self._boundaries = Boundaries(source, count, gate, tape.is_summed, tape._next_number)

    @property
    def nbytes(self) -> int:
        lookback_bytes = self.lookback.nbytes if self.lookback else 0
        return lookback_bytes + sum(sink.nbytes for sink in self.sinks)

    def reserve(self, steps: Forms, resets: Forms, ring_bytes: int) -> None:
        selection, nbytes = self._tape.selection, 0
        if selection.lookback:
            kept = {key: form for key, form in steps.items() if key[:2] not in (FINAL, GIVEN)}
            # Notes on a world may begin at any step, which must not be refused for their few bytes.
            kept = {key: form for key, form in kept.items() if key != START and key[1:] != CHANGES}
            nbytes = selection.lookback * max(row_bytes(kept), row_bytes(resets))
            limit = selection.memory_bytes or selection.buffer_bytes or _MAX_LOOKBACK_BYTES
            if nbytes > limit:
                raise InputError(
                    f"lookback={selection.lookback} needs {nbytes:,} bytes, over the budget of "
                    f"{limit:,}. Lower lookback, record less (envs=, size=, in_keys=), or raise "
                    "buffer_bytes."
                )
            nbytes += selection.lookback * self._tape.lanes.count * _CELL_BYTES + ring_bytes // 2
        needed = ring_bytes + nbytes + sum(sink.needs(steps, resets) for sink in self.sinks)
        self._memory.reserve(
            self, needed, selection, lambda share: self._advice(share, ring_bytes / needed)
        )

    def _advice(self, share: float, ring_share: float) -> str:
        # The ring may stay as large with fewer lanes, so only the rest is counted on to shrink.
        fitting = int(self._tape.lanes.count * (share - ring_share) / max(1 - ring_share, 1e-9))
        if fitting < 1:
            return "Record less (size=, in_keys=, lookback=), lower buffer_bytes"
        return f"Record fewer sub-envs (envs=range({fitting})) or smaller frames (size=)"

    def read(self, steps: Rows, events: Rows) -> None:
        tape, recorder = self._tape, self._tape.recorder
        columns, length = tape._converter.by_lane(steps.columns), len(steps.env_step)
        is_counted = length and not tape.selection.asks_step
        global_step = recorder.count.in_run(steps.global_step) if is_counted else steps.global_step
        times = Times(steps.env_step, np.array(columns.values.pop(TIME, ())), global_step)
        with np.errstate(all="ignore"):
            moves = self._resets.read(columns, length, tape._converter.by_lane(events.columns))
            batch = self._boundaries.read(moves, times, recorder.clock.env_id)
            tape._next_number = max(tape._next_number, int(batch.episodes.number.max()) + 1)
            recorder.count.save_before_batch()
            if tape._keeper is not None:
                tape._keeper.apply(batch)
            run_all(partial(self._give, sink, batch) for sink in self.sinks)

    def _give(self, sink: Sink, batch: Batch) -> None:
        self._pass_on(sink, sink.prepare(batch))

    def _pass_on(self, sink: Sink, batches: Iterable[Batch]) -> None:
        """Give batches to a sink, through the lookback if any. A flight recorder has one sink."""
        for batch in batches:
            for part in [batch] if self.lookback is None else self.lookback.filter(batch):
                sink.take(part)

    def settle(self) -> None:
        run_all(sink.settle for sink in self.sinks)

    def release_held(self) -> None:
        for sink in self.sinks:
            self._pass_on(sink, sink.held_back())

    def save_lookback(self, reason: str) -> None:
        self.release_held()
        assert self.lookback is not None
        for part in self.lookback.release_all(reason):
            self.sinks[0].take(part)
        self.settle()

    def cut(self) -> None:
        """End the open episodes."""
        none = np.zeros(0, np.int64)
        event = Columns({KIND: np.array([PAUSE]), POSITION: np.array([0])})
        self.read(Rows(Columns(), none, none), Rows(event, none, none))
        self.release_held()

    def close(self) -> None:
        self._memory.release(self)
        run_all(sink.close for sink in self.sinks)
