"""What all the recorders of one env share: its clock, worker, memory budget and errors."""

from __future__ import annotations

import uuid
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from recordkit._base import forks
from recordkit._base.dtypes import Key
from recordkit._base.worker import Inbox, Job, Worker
from recordkit.errors import InputError
from recordkit.runs.counts import Counter
from recordkit.tape.selection import Selection
from recordkit.tape.source import Row, Source

if TYPE_CHECKING:
    from recordkit.tape.recorder import Recorder

DEFAULT_MEMORY_BYTES = 2 << 30
# The part of the budget that encoders may spend on smaller files. Advice leaves room for it.
SPARE_SHARE = 1 / 16


def _new_env_id() -> str:
    return uuid.uuid4().hex[:16]


class Memory:
    """One budget for all that an env's recorders hold: rings, encoders, lookback and writers."""

    def __init__(self) -> None:
        # For each tape: what it has reserved, its memory_bytes and its buffer_bytes.
        self._claims: weakref.WeakKeyDictionary[object, tuple[int, int, int]]
        self._claims = weakref.WeakKeyDictionary()

    def reserve(
        self,
        owner: object,
        nbytes: int,
        selection: Selection,
        advise: Callable[[float], str],
    ) -> None:
        """Reserve ``nbytes``, or raise with ``advise(the share of them that would fit)``."""
        claim = (nbytes, selection.memory_bytes or 0, selection.buffer_bytes or 0)
        claims = dict(self._claims) | {owner: claim}
        reserved, budgets, buffers = zip(*claims.values(), strict=True)
        needed, budget = sum(reserved), max(budgets) or DEFAULT_MEMORY_BYTES + 2 * sum(buffers)
        if needed > budget:
            share = max(budget * (1 - SPARE_SHARE) - (needed - nbytes), 0) / nbytes
            raise InputError(
                f"This env's recorders would need {needed:,} bytes of memory, over their budget of "
                f"{budget:,}. {advise(share)}, or pass memory_bytes={needed + needed // 4:_}."
            )
        self._claims[owner] = claim

    def release(self, owner: object) -> None:
        self._claims.pop(owner, None)


class Clock:
    """The count of an env's steps, by which the clips of one recorder find another's episodes.

    Each recorder in a chain sets it as a step ends. One that finds it ahead has missed a step.
    """

    def __init__(self, env_id: str, steps: int = 0) -> None:
        self.env_id = env_id
        self.steps = steps
        self.set_by: Recorder | None = None
        # The policy's own values, under the count of steps at which it gave them.
        self.annotations: dict[int, Row] = {}

    def annotate(self, values: Row) -> None:
        """Add values to the coming step."""
        earlier = self.annotations.get(self.steps, {})
        self.annotations.clear()
        self.annotations[self.steps] = earlier | values


class EnvContext:
    """What the recorders of one env share, and how their errors reach the caller.

    An error from the background is raised by the first recorder to hear that a step or reset is
    coming, so that the env doesn't move and no recorder loses a step.
    """

    _of_env: ClassVar[weakref.WeakValueDictionary[int, EnvContext]] = weakref.WeakValueDictionary()

    def __init__(self, env: object = None) -> None:
        self.clock = Clock(_new_env_id())
        # A wrapper between two recorders may repeat or drop steps. Then they count apart.
        self.side_clocks: dict[str, Clock] = {}
        self.recorders: weakref.WeakSet[Recorder] = weakref.WeakSet()
        self.has_pending = False
        self.source = Source()
        # The keys under "next" that any step has had.
        self.outputs_seen: set[Key] = set()
        self.memory = Memory()
        self.counters: dict[tuple[Path | None, str, int | None], Counter] = {}  # See RunCount.
        self._workers: weakref.WeakSet[Worker] = weakref.WeakSet()
        self.worker = self.add_worker()
        self._env = None if env is None else weakref.ref(env)
        self._requests: deque[Job] = deque()
        self._warned: set[str] = set()

    @classmethod
    def find(cls, env: object) -> EnvContext | None:
        context = cls._of_env.get(id(env))
        return context if context is not None and context._env and context._env() is env else None

    @classmethod
    def of(cls, env: object) -> EnvContext:
        context = cls.find(env)
        if context is None:
            context = cls._of_env[id(env)] = cls(env)
        return context

    def side_clock(self, clock: Clock, steps: int) -> Clock:
        """A clock for the recorders that have counted ``steps`` where ``clock`` says otherwise."""
        env_id = f"{clock.env_id}-{clock.steps}-{steps}"
        return self.side_clocks.setdefault(env_id, Clock(env_id, steps))

    def annotate(self, values: Row) -> None:
        for clock in (self.clock, *self.side_clocks.values()):
            clock.annotate(values)

    def add_worker(self) -> Worker:
        """Make a worker for a tape that may be slow, so that other tapes' commits need not wait."""
        worker = Worker("record", Inbox())
        self._workers.add(worker)
        return worker

    @property
    def is_on_worker(self) -> bool:
        return any(worker.is_current for worker in list(self._workers))

    def add(self, recorder: Recorder) -> None:
        self.recorders.add(recorder)
        recorder.inbox.on_pending, recorder.inbox.warned_of_env = self._announce, self._warned
        self.has_pending |= recorder.inbox.has_pending

    def _announce(self) -> None:
        self.has_pending = True
        for recorder in list(self.recorders):
            recorder.call_attention()

    def request(self, job: Job) -> None:
        """Have the env's thread run ``job`` before its next step or reset."""
        self._requests.append(job)
        self._announce()

    def run_requests(self) -> None:
        while self._requests and not self.is_on_worker:
            self._requests.popleft()()

    def deliver(self) -> None:
        """Run what was requested, emit the warnings, and raise the first error."""
        self.has_pending = False
        try:
            self.run_requests()
            for recorder in list(self.recorders):
                if recorder.inbox.has_pending:
                    recorder.inbox.deliver()
        except BaseException:
            self._announce()  # Other recorders may have pending errors too.
            raise


@forks.in_child
def _give_new_env_ids() -> None:
    """A forked child's env is another env, whose clips must not be linked to the parent's."""
    for context in list(EnvContext._of_env.values()):
        for clock in (context.clock, *context.side_clocks.values()):
            clock.env_id = _new_env_id()
        context.counters.clear()
        for recorder in list(context.recorders):
            recorder.count_apart()
