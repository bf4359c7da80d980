"""A tape: one ring, with the choice of what goes into it and the sinks that read it."""

from __future__ import annotations

import abc
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from recordkit._base.arrays import Value, as_numpy, stack, without_waiting
from recordkit._base.dtypes import TRAJECTORY, Array, Key
from recordkit._base.worker import Job
from recordkit.tape import rollouts
from recordkit.tape.batch import (
    AGED,
    ALARM,
    ENDED,
    FINAL,
    GAP,
    GIVEN,
    MARKS,
    MASK,
    NUMBER,
    PAUSE,
    RESET,
    RESET_COUNT,
    TIME,
    Batch,
)
from recordkit.tape.boundaries import Boundaries
from recordkit.tape.chunk import RESETS, STEPS, Count
from recordkit.tape.gates import Gate, Keeper, Stretches, Turns
from recordkit.tape.lookback import Alarms, GetRow, GetStep, Lookback, ask_trigger
from recordkit.tape.maker import Call, CannotMakeError, Leaf, Observe, Own
from recordkit.tape.resets import ResetStage
from recordkit.tape.ring import Limits, Ring
from recordkit.tape.rollouts import SKIPPED, VALID, Rollouts
from recordkit.tape.rows import RowConverter
from recordkit.tape.selection import Selection
from recordkit.tape.source import Keys, Lanes, Row, Source
from recordkit.tape.stages import Sink, Stages

if TYPE_CHECKING:
    from recordkit.tape.recorder import Recorder

# A batch's arrays are worked on whole, so this many steps of lanes bound the worker's memory.
_CHUNK_CELLS = 1 << 18
_CHUNK_ROWS = 1 << 14
_MAX_CHOICES = 64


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

    advice = (
        "Record less (envs=, in_keys=, when=; under record(), episode_envs= and episode_keys=), or "
        "write to a faster disk."
    )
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
            key: rollouts.of_lanes(key, value, self.lanes, self._converter)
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

    def wait_for_logger(self) -> None:  # noqa: B027 - optional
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
        if self.ring is not None:
            return self.ring
        recorder, source, count = self.recorder, self.source, self.lanes.count
        recorder.register()
        when, gate, lookback = self.selection.when, None, None
        is_decided = self.turns is not None or self.stretches is not None  # By the env's thread.
        if when is not None and not is_decided:
            gate = Gate(when, count, self.inbox)
        if self.selection.lookback:
            alarms = Alarms(self.selection, count, self._entry_names(), self._on_alarm)
            lookback = Lookback(self.selection.lookback, count, alarms)
        self.stages = Stages(
            self._make_sinks(),
            self.selection,
            count,
            self._converter,
            ResetStage(source, count, self._hides_terminal, self._rollouts, self.inbox),
            Boundaries(source, count, gate, self.is_summed, self._next_number),
            self._keeper,
            lookback,
            recorder.context.memory,
            lambda: recorder.clock.env_id,
            self._on_batch,
            recorder.count.in_run,
        )
        self.ring = Ring(
            self.stages, self._limits(), self.worker, self.inbox, recorder.call_attention
        )
        return self.ring

    def _on_batch(self, next_number: int) -> None:
        self._next_number = max(self._next_number, next_number)
        self.recorder.count.save_before_batch(self.recorder.context)

    def catch_up(self, *jobs: Job) -> None:
        """Run ``jobs`` on the worker once it has seen every row, and wait for that."""
        if self.ring is not None:
            self.ring.flush()
            for job in jobs:
                self.worker.submit(job, inbox=self.inbox)
            self.worker.wait()

    def dump(self, suffix: str | None, step: int | None) -> None:
        """Have the sinks pass on all that they can. The arguments are for a clip that this ends."""
        self.catch_up()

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
        steps = range(self.recorder.steps, self.recorder.steps + length)
        is_paused = self.recorder.is_paused
        marks = rollouts.marks_of(steps, is_new_call, is_paused, self._is_following, self.stretches)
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
        for rows in rollouts.worth_copying(marks):
            part = {key: value[rows] for key, value in chosen.items()}
            ring.write_block(part, rows.stop - rows.start, count.after(rows.start))
            self._earlier_frames -= self.lanes.count * int(np.count_nonzero(marks[rows] & SKIPPED))
        self._is_following = not marks[-1] & SKIPPED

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
