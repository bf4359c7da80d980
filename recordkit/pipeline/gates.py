"""Applies a selection: which episodes and steps are due, which fire, and which are kept."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from recordkit._util.dtypes import Array
from recordkit._util.worker import Inbox
from recordkit.capture.tensors import Lanes, as_tensor
from recordkit.errors import InputError
from recordkit.pipeline.events import End, Outcome
from recordkit.pipeline.selection import Selection
from recordkit.pipeline.source import Moment
from recordkit.schedules import Every, Keep
from recordkit.store.format import ENDINGS


def ask(function: Callable[[Any], Any], argument: Any, inbox: Inbox) -> bool:
    """Call a user's predicate. If it raises, report that and say yes, so that nothing is lost."""
    try:
        return bool(function(argument))
    except Exception as error:
        inbox.fail(error)
        return True


class Gate:
    """Decides at each reset whether a lane's new episode is due."""

    def __init__(self, when: Every | Callable[[int], bool], lanes: int, inbox: Inbox) -> None:
        self._when = when
        self._inbox = inbox
        # Replaced and never changed, because rows in the ring refer to them.
        self.schedule: tuple[Array, Array] = (np.zeros(lanes, bool), np.full(lanes, -1))
        self._began_at = np.full(lanes, -1)
        self._next = np.full(lanes, -np.inf)

    def begin(self, mask: Array | None, env_step: int, now: float) -> None:
        # A reset that no step follows starts no episode, so the next one takes over its verdict.
        fresh = self._began_at < env_step
        lanes = np.flatnonzero(fresh if mask is None else fresh & mask)
        due, numbers = (each.copy() for each in self.schedule)
        self._began_at[lanes] = env_step
        numbers[lanes] += 1
        when = self._when
        if not isinstance(when, Every):
            due[lanes] = [ask(when, number, self._inbox) for number in numbers[lanes].tolist()]
        elif when.kind == "episodes":
            due[lanes] = numbers[lanes] % when.interval == 0
        else:
            clock = env_step if when.kind == "steps" else now
            due[lanes] = clock >= self._next[lanes]
            overshoot = clock % when.interval if when.kind == "steps" else 0
            self._next[lanes[due[lanes]]] = clock - overshoot + when.interval
        self.schedule = (due, numbers)


class Windows:
    """Opens and closes stretches of steps, which run across resets."""

    def __init__(self, selection: Selection, inbox: Inbox) -> None:
        self._selection = selection
        self._inbox = inbox
        self._end = 0
        self._checked = -1

    def move(self, step: int, *, is_reset: bool) -> tuple[bool, bool]:
        """Whether a stretch begins with the step that comes next, and whether one goes on."""
        selection = self._selection
        when, length = selection.when, selection.max_frames
        is_new, self._checked = self._checked < step, step
        if is_reset and is_new and length is None:
            self._end = 0  # With no length, it lasts for the episode.
        goes_on = self._end > step
        if is_new and selection.step_trigger is not None:
            opens = ask(selection.step_trigger, step, self._inbox)
        else:
            opens = is_new and isinstance(when, Every) and step % when.interval == 0
        if opens:
            self._end = step + (length * selection.skip if length else 2**62)
        return opens, goes_on and not opens


def fired(trigger: Callable[[Any], Any], moment: Moment, lanes: Lanes, inbox: Inbox) -> Tensor:
    """The lanes for which a user's ``trigger`` holds, on its own device."""
    try:
        hits = as_tensor(trigger(moment.tensordict())).bool()
        if hits.numel() == 1:
            return hits.reshape(1).expand(lanes.count)
        if hits.shape[: len(lanes.batch)] != lanes.batch:
            raise InputError(
                f"trigger returned shape {list(hits.shape)}. It must return one bool, or one "
                f"per sub-env: shape {list(lanes.batch)}."
            )
        return lanes.pick_flat(hits.reshape(lanes.total, -1).any(1))
    except Exception as error:  # Fire, so that the steps that broke the function are kept.
        inbox.fail(error)
        return as_tensor(np.ones(lanes.count, bool))


class Judge:
    """Applies ``keep`` to finished episodes."""

    def __init__(self, keep: Keep | Callable[[Outcome], bool], envs: Sequence[int], inbox: Inbox):
        self._keep = keep
        self._envs = envs
        self._inbox = inbox
        self._ranks: list[float] = []

    def kept(self, end: End) -> Array:
        """A mask over all lanes."""
        mask = np.zeros(len(self._envs), bool)
        if isinstance(self._keep, Keep):
            mask[end.lanes] = [self._ranks_high(self._keep, total) for total in end.totals.tolist()]
        else:
            outcomes = (self._outcome(end, index) for index in range(len(end.lanes)))
            mask[end.lanes] = [ask(self._keep, outcome, self._inbox) for outcome in outcomes]
        return mask

    def _ranks_high(self, keep: Keep, total: float) -> bool:
        total = -math.inf if math.isnan(total) else total  # No return is worse than NaN.
        score = total if keep.kind == "best" else -total
        if len(self._ranks) < keep.k:
            heapq.heappush(self._ranks, score)
            return True
        return heapq.heappushpop(self._ranks, score) < score

    def _outcome(self, end: End, index: int) -> Outcome:
        return Outcome(
            length=int(end.lengths[index]),
            total_reward=float(end.totals[index]),
            end=ENDINGS[end.endings[index]],
            env=self._envs[end.lanes[index]],
            number=int(end.starts["number"][index]),
            last={
                key[0] if len(key) == 1 else key: value[index] for key, value in end.last.items()
            },
        )
