"""Works out the observation that a step starts from, which the env's thread doesn't copy."""

from __future__ import annotations

import math

import numpy as np

from recordkit._base.dtypes import Array, Key
from recordkit._base.worker import Inbox
from recordkit.tape.batch import HIDDEN, PAUSE, Batch
from recordkit.tape.columns import Columns, alike
from recordkit.tape.source import TERMINAL_WARNING, Source


class Observations:
    """The worker's record of what each lane observed before each step.

    That is the output of the lane's latest reset or step. If it wasn't seen, it is absent.
    """

    def __init__(self, source: Source, count: int, on_every_step: bool, inbox: Inbox) -> None:
        self._inbox = inbox
        self._source = source
        self._count = count
        self._on_every_step = on_every_step
        # The shape and dtype of each key that a reset has had.
        self._forms: dict[Key, tuple[tuple[int, ...], np.dtype]] = {}
        # What each lane observed at the end of the previous batch.
        self._latest = Columns()

    @property
    def nbytes(self) -> int:
        return self._latest.nbytes

    def no_rows(self) -> Columns:
        """Every key that a first observation can have."""
        forms = self._forms.items()
        return Columns({key: np.zeros((0, *shape), dtype) for key, (shape, dtype) in forms})

    def complete(self, batch: Batch) -> None:
        """Add each episode's first observation, and each step's if it cannot be derived later."""
        count, episodes, everyone = self._count, batch.episodes, np.arange(self._count)
        for key, value in batch.resets.values.values.items():
            if key[0]:
                self._forms[key] = (value.shape[2:], value.dtype)
        steps = batch.steps.values
        for key in self._source.observation_keys - self._forms.keys() - steps.keys():
            if (output := steps.get(("next", *key))) is not None:  # The recorder joined late.
                self._forms[key] = (output.shape[2:], output.dtype)
        firsts = episodes.first_row[count:], episodes.lane[count:]
        batch.firsts = self._before(batch, *firsts)
        if self._on_every_step:
            found = self._before(batch, *np.divmod(np.arange(len(batch) * count), count))
            inputs = found.only(
                lambda key: ("next", *key) in steps or (*HIDDEN, "next", *key) in steps
            )
            inputs = inputs.map(lambda each: each.reshape(len(batch), count, *each.shape[1:]))
            for key in [key for key in inputs.values if key not in batch.steps.values]:
                batch.steps.put(key, inputs.values[key], inputs.present.get(key, np.ones(1, bool)))
        self._latest = self._before(batch, everyone * 0 + len(batch), everyone)
        is_hidden = any((*HIDDEN, "next", *key) in steps for key in self._source.observation_keys)
        if is_hidden and self._source.warns_of_terminal_observations:
            self._inbox.warn_once_for_env("terminal", TERMINAL_WARNING)

    def _before(self, batch: Batch, rows: Array, lanes: Array) -> Columns:
        """The observations before the given steps, which may be one past the last."""
        resets, steps, width = batch.resets, batch.steps, len(batch) + 1
        step = rows - 1
        if not self._on_every_step and len(batch):  # Then each row follows a whole episode.
            step = np.where(rows > 0, batch.episodes.last_row[batch.episode[step, lanes]], -1)
        elif not batch.active.all():
            taken = np.where(batch.active, np.arange(len(batch))[:, None], -1)
            step = np.where(rows > 0, np.maximum.accumulate(taken)[rows - 1, lanes], -1)
        shows = resets.cuts & (resets.kind != PAUSE)[:, None]
        event_lanes, events = np.divmod(np.flatnonzero(shows.T), max(len(resets.kind), 1))
        places = np.append(-1, event_lanes * width + resets.position[events])
        latest = places.searchsorted(lanes * width + rows, "right") - 1
        is_reset = places[latest] > lanes * width + step
        from_reset = is_reset.nonzero()[0]
        from_step = (~is_reset & (step >= 0)).nonzero()[0]
        from_before = (~is_reset & (step < 0)).nonzero()[0]
        # Flat indices, since `take` is several times faster than indexing by rows and lanes.
        in_resets = resets.slot[events[latest[from_reset] - 1]] * self._count + lanes[from_reset]
        in_steps = step[from_step] * self._count + lanes[from_step]

        found = Columns()
        for key, (shape, dtype) in self._forms.items():
            present, pieces = np.zeros(len(rows), bool), []
            for targets, columns, name, index, axes in (
                (from_reset, resets.values, key, in_resets, 2),
                (from_step, steps, ("next", *key), in_steps, 2),
                (from_before, self._latest, key, lanes[from_before], 1),
            ):
                if (source := columns.values.get(name)) is not None and len(targets):
                    cells = source.reshape(math.prod(source.shape[:axes]), *source.shape[axes:])
                    has = columns.present.get(name)
                    present[targets] = True if has is None else has.flat[index]
                    pieces.append((targets, cells.take(index, 0)))
            # A reset may give another dtype or shape than a step does.
            arrays = alike([array for _, array in pieces] or [np.zeros((0, *shape), dtype)], 1)
            value = np.zeros((len(rows), *arrays[0].shape[1:]), arrays[0].dtype)
            for (targets, _), array in zip(pieces, arrays, strict=False):
                value[targets] = array
            found.put(key, value, present)
        return found
