"""Lets a recorder take rollouts, many steps at a time. The worker finds the resets among them."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from recordkit._base.arrays import Value, as_numpy, form_of, stack, without_waiting
from recordkit._base.dtypes import TRAJECTORY, Array, Key
from recordkit.tape.batch import ALARM, MARKS
from recordkit.tape.chunk import STEPS, Field
from recordkit.tape.gates import Stretches
from recordkit.tape.lookback import ask_trigger
from recordkit.tape.recorder import Recorder
from recordkit.tape.resources import SinkT
from recordkit.tape.rollouts import AFTER_GAP, NEW_CALL, SKIPPED, VALID
from recordkit.tape.source import Objects


class RolloutRecorder(Recorder[SinkT]):
    """A recorder that can also be bound to a source of rollouts, and then takes ``add``."""

    def add(
        self,
        steps: dict[Key, Any],
        length: int,
        is_new_call: bool,
        for_trigger: Callable[[int], Any],
    ) -> None:
        """Each value is ``[*batch, length, ...]``. ``for_trigger`` gives one step of them."""
        self.tape.deliver()
        self.start_counting()
        self.count.forget_latest()
        with self.lock:
            keys, env_steps = self._rollout_keys(steps), range(self.steps, self.steps + length)
            marks = _mark_rows(
                env_steps, is_new_call, self.paused, self._is_following, self._stretches
            )
            self.steps, self._is_following = env_steps.stop, False
            if self.is_stopped:
                return
            values = {key: self._by_row(key, steps[key], length) for key in keys}
            if callable(trigger := self.selection.trigger):
                getters = (functools.partial(for_trigger, row) for row in range(length))
                fired = [ask_trigger(trigger, get, self.lanes, self.inbox) for get in getters]
                is_mixed = len(set(map(type, fired))) > 1
                values[ALARM] = stack([as_numpy(each) for each in fired] if is_mixed else fired)
            values[MARKS], rows = marks, _rows_to_copy(marks)
            if len(rows) < length:
                values = {key: value[rows.tolist()] for key, value in values.items()}
            self._write_rows(values, env_steps.start + rows)
            self._is_following = not marks[-1] & SKIPPED
            self._frames += self.lanes.count * int((marks & SKIPPED == 0).sum())
        self.inbox.emit_warnings()

    def _rollout_keys(self, step: dict[Key, Any]) -> list[Key]:
        """The worker also needs the keys that show where episodes begin."""
        inputs = [] if TRAJECTORY in step else [key for key in step if ("next", *key) in step]
        outputs = [("next", *key) for key in inputs]
        needed = {*self._meet_step_keys(step), TRAJECTORY, VALID, *inputs, *outputs}
        return [key for key in step if key in needed]

    def _by_row(self, key: Key, value: Any, length: int) -> Value:
        """``[*batch, length, ...]`` as ``[length, ...]``, each row as a step would be copied."""
        lanes = self.lanes
        if type(value) is Objects:
            value = self._arrays.as_json(key, value).reshape(*lanes.batch, length)
        value = lanes.pick(without_waiting(value)).swapaxes(0, 1)
        return (
            value.reshape(length, *lanes.batch, *value.shape[2:]) if lanes.is_everything else value
        )

    def _write_rows(self, values: dict[Key, Value], steps: Array) -> None:
        ring = self._ring or self._open()
        forms = {key: form_of(value) for key, value in values.items()}
        rows = {key: form._replace(shape=form.shape[1:]) for key, form in forms.items()}
        ring.fit(STEPS, {key: Field(form, is_tensor=False) for key, form in rows.items()})
        global_steps = self.count.first_step + steps * self.lanes.total
        if self.selection.asks_step:
            global_steps[:] = self._global_step = self._ask_global_step()
        now = [time.time()] * len(steps)
        ring.write_steps(values, list(zip(steps.tolist(), now, global_steps.tolist(), strict=True)))

    def _write_gap(self) -> None:
        if self.source.is_rollouts and self._stages is not None:
            self._catch_up(self._stages.cut, self._stages.settle)
        else:
            super()._write_gap()


def _mark_rows(
    steps: range, is_new_call: bool, is_paused: bool, follows: bool, stretches: Stretches | None
) -> Array:
    """``follows`` says whether the row before the first was recorded, with no gap since."""
    skipped, opens = np.full(len(steps), is_paused), np.zeros(len(steps), bool)
    if stretches is not None:
        for row, step in enumerate(steps):
            opens[row] = stretches.opens(step)
            skipped[row] |= not stretches.covers(step)
    after_gap = opens | (skipped != np.append(not follows, skipped[:-1]))
    marks = skipped * SKIPPED + after_gap * AFTER_GAP
    marks[0] |= NEW_CALL * is_new_call
    return np.asarray(marks, np.uint8)


def _rows_to_copy(marks: Array) -> Array:
    """The rows worth copying: those to record, their neighbours, and the last."""
    is_recorded = marks & SKIPPED == 0
    return np.flatnonzero(is_recorded | (marks & AFTER_GAP > 0) | np.append(is_recorded[1:], True))
