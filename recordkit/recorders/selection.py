"""The options that decide what gets recorded, which all recorders share."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from recordkit.capture.tensors import checked_envs
from recordkit.dtypes import Array
from recordkit.errors import InputError, whole_number
from recordkit.recorders.events import End, Outcome
from recordkit.schedules import Every, Keep
from recordkit.store.format import ENDINGS
from recordkit.worker import Inbox

When = Every | Callable[[int], bool] | None
KeepRule = Keep | Callable[[Outcome], bool] | None
Trigger = Literal["nonfinite", "manual"] | Callable[[Any], Any] | None
GlobalStep = Literal["frames"] | Callable[[], int] | None


@dataclass(frozen=True)
class Selection:
    envs: Sequence[int] | None = None
    skip: int = 1
    when: When = None
    max_frames: int | None = None
    keep: KeepRule = None
    lookback: int | None = None
    trigger: Trigger = None
    global_step: GlobalStep = None
    buffer_bytes: int | None = None
    # A function of the step count that starts a recording, as Gymnasium's wrapper takes.
    step_trigger: Callable[[int], bool] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "envs", checked_envs(self.envs))
        whole_number("skip", self.skip)
        for name in ("max_frames", "lookback", "buffer_bytes"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
        scheduled = isinstance(self.when, Every) and self.when.kind != "counter"
        _expect(
            "when",
            self.when,
            scheduled,
            "Every.episodes(n), Every.steps(n), Every.seconds(n) or a function of the episode "
            "index",
        )
        _expect(
            "keep",
            self.keep,
            isinstance(self.keep, Keep),
            "Keep.best(k), Keep.worst(k) or a function of the finished episode",
        )
        _expect(
            "trigger",
            self.trigger,
            self.trigger in ("nonfinite", "manual"),
            "'nonfinite', 'manual' or a function of the step",
        )
        _expect(
            "global_step",
            self.global_step,
            self.global_step == "frames",
            "'frames' or a function that returns the training step",
        )
        if self.trigger is not None and self.lookback is None:
            raise InputError("trigger needs lookback, the number of steps to save when it fires.")
        if self.lookback and (self.keep or self.max_frames or self.step_trigger):
            raise InputError(
                "lookback saves the steps before a trigger, so it cannot be combined with keep, "
                "max_frames or step_trigger. Use a second recorder for those."
            )
        if self.keep and self.in_windows:
            raise InputError(
                "keep judges whole episodes, but these options record a fixed number of steps. "
                "Drop max_frames, or use when=Every.episodes(n)."
            )

    @property
    def in_windows(self) -> bool:
        """Whether stretches of steps are recorded, across resets, instead of episodes."""
        by_steps = isinstance(self.when, Every) and self.when.kind == "steps"
        return self.max_frames is not None and (by_steps or self.step_trigger is not None)

    @property
    def by_episode(self) -> bool:
        """Whether one lane may be recorded while another is not."""
        scheduled = self.when is not None and not self.in_windows
        return scheduled or self.keep is not None or self.lookback is not None

    @property
    def watches_numbers(self) -> bool:
        return self.lookback is not None and self.trigger in (None, "nonfinite")


def _expect(name: str, value: Any, is_known: bool, choices: str) -> None:
    if not (value is None or is_known or callable(value)):
        raise InputError(f"{name} must be {choices}; got {value!r}.")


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
