"""Decides when a recorder's step and reset are made, and when they may be used."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from recordkit._base.arrays import device_of
from recordkit._base.values import is_tensor
from recordkit.tape.chunk import RESETS, STEPS, Forms
from recordkit.tape.maker import Call, CannotMakeError, Made, Maker, Observe, is_capturing, never
from recordkit.tape.source import TERMINATED, TRUNCATED
from recordkit.tape.tape import Tape

if TYPE_CHECKING:
    from recordkit.tape.recorder import Recorder

_NO_LIMIT = 2**62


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
        chunks, count = [ring.open_chunk() for ring in rings], recorder.next_count()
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
        maker = Maker(call, STEPS, recorder=recorder, clock=recorder.clock)
        if recorder.source.is_on_cuda:
            maker.refuse_if(f"{maker.bind(is_capturing, 'is_capturing')}()")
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
            maker = Maker(call, RESETS)
            if self._recorder.source.is_on_cuda:
                maker.refuse_if(f"{maker.bind(is_capturing, 'is_capturing')}()")
            maker.check_structure()
            for tape, tape_forms in zip(tapes, forms, strict=True):
                maker.copy_into(tape_forms, tape.lanes, tape.reset_leaves(call))
            reset = maker.make("reset", argument_count)
        self._reset.replace(reset, forms)
        self._recorder.call_attention()
