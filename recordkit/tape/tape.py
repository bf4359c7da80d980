"""The tape: what all the recorders of one env share."""

from __future__ import annotations

import os
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from recordkit._base.dtypes import Key
from recordkit._base.worker import Inbox, Job, Worker
from recordkit.errors import InputError
from recordkit.store.counts import Counter
from recordkit.tape.rows import extended
from recordkit.tape.source import Keys, Row, Source

DEFAULT_MEMORY_BYTES = 2 << 30
# The part of the budget that encoders may spend on smaller files. Advice leaves room for it.
SPARE_SHARE = 1 / 16


def _new_env_id() -> str:
    return uuid.uuid4().hex[:16]


class Memory:
    """One budget for all that an env's recorders hold: rings, encoders, lookback and writers."""

    def __init__(self) -> None:
        # For each recorder: what it has reserved, its memory_bytes and its buffer_bytes.
        self._claims: weakref.WeakKeyDictionary[Any, tuple[int, int, int]]
        self._claims = weakref.WeakKeyDictionary()

    def reserve(
        self,
        owner: Any,
        nbytes: int,
        asked: tuple[int | None, int | None],
        advise: Callable[[float], str],
    ) -> None:
        """Set what ``owner`` may hold. ``advise`` is given the share of that which would fit."""
        claim = (nbytes, asked[0] or 0, asked[1] or 0)
        reserved, budgets, buffers = zip(
            *(dict(self._claims) | {owner: claim}).values(), strict=True
        )
        needed, budget = sum(reserved), max(budgets) or DEFAULT_MEMORY_BYTES + 2 * sum(buffers)
        if needed > budget:
            share = max(budget * (1 - SPARE_SHARE) - (needed - nbytes), 0) / nbytes
            raise InputError(
                f"This env's recorders would need {needed:,} bytes of memory, over their budget of "
                f"{budget:,}. {advise(share)}, or pass memory_bytes={needed + needed // 4:_}."
            )
        self._claims[owner] = claim

    def release(self, owner: Any) -> None:
        self._claims.pop(owner, None)


class Tape:
    """An env's step count, worker and memory budget, and its recorders' way back to the caller.

    A recorder copies values as they are at its own place in a chain, so each has a ring of its
    own on the tape. The first recorder to hear that a step or reset is coming leads that call: it
    raises every recorder's errors before the env moves, and counts the step for all.
    """

    _of_env: ClassVar[weakref.WeakValueDictionary[int, Tape]] = weakref.WeakValueDictionary()

    def __init__(self, env: object = None) -> None:
        self.id = _new_env_id()
        self.steps = 0
        self.leader: Any = None
        # The count when the lead last changed hands, or a call was lost.
        self.broken_at = -1
        self.has_news = False
        self._holds_news = False
        self.source = Source()
        # The policy's own values, and the step count at which it gave them.
        self.annotation: tuple[int, dict[Key, Any]] | None = None
        # The names under "next" that any recorded step has had.
        self.outputs_seen: set[str] = set()
        self.episode_recorders: weakref.WeakSet[Any] = weakref.WeakSet()
        self.memory = Memory()
        self.counters: dict[Any, Counter] = {}
        self._workers: weakref.WeakSet[Worker] = weakref.WeakSet()
        self.worker = self.add_worker()
        self._env = None if env is None else weakref.ref(env)
        self._inboxes: list[weakref.ref[Inbox]] = []
        self._requests: deque[Job] = deque()
        self._said: set[str] = set()

    @classmethod
    def find(cls, env: object) -> Tape | None:
        tape = cls._of_env.get(id(env))
        return tape if tape is not None and tape._env and tape._env() is env else None

    @classmethod
    def of(cls, env: object) -> Tape:
        tape = cls.find(env)
        if tape is None:
            tape = cls._of_env[id(env)] = cls(env)
        return tape

    def annotate(self, values: dict[Key, Any]) -> None:
        """Add values to the coming step."""
        steps, earlier = self.annotation or (-1, {})
        self.annotation = (self.steps, earlier | values if steps == self.steps else values)

    def annotated(self, keys: Keys, values: Sequence[Any]) -> Row:
        """The latest step, with the values that were given for it."""
        steps, given = self.annotation or (-1, {})
        if steps != self.steps - 1:
            return keys, values
        return extended(keys, tuple(given)), [*values, *given.values()]

    def add_worker(self) -> Worker:
        """Another worker, for a recorder that may be slow: the others' commits must not wait."""
        worker = Worker("record", Inbox())
        self._workers.add(worker)
        return worker

    @property
    def is_on_worker(self) -> bool:
        return any(worker.is_current for worker in list(self._workers))

    def lead(self, recorder: Any) -> None:
        if recorder is not self.leader:
            self.leader, self.broken_at = recorder, self.steps

    def listen(self, inbox: Inbox) -> None:
        self._inboxes = [each for each in self._inboxes if each() not in (None, inbox)]
        self._inboxes.append(weakref.ref(inbox))
        inbox.on_news, inbox.said_of_env = self._announce, self._said
        self.has_news |= inbox.has_news

    def _announce(self) -> None:
        self.has_news = True

    def request(self, job: Job) -> None:
        """Have the env's thread run ``job`` before its next step or reset."""
        self._requests.append(job)
        self.has_news = True

    def run_requests(self) -> None:
        while self._requests and not self.is_on_worker:
            self._requests.popleft()()

    @contextmanager
    def holding_news(self) -> Iterator[None]:
        """For calls that are made after the env has moved, where an error would lose the step."""
        held, self._holds_news = self._holds_news, True
        try:
            yield
        finally:
            self._holds_news = held

    def deliver(self) -> None:
        """Run what was requested, emit the warnings, and raise the first error."""
        if self._holds_news:
            return
        self.has_news = False
        try:
            self.run_requests()
            for reference in self._inboxes:
                if (inbox := reference()) is not None and inbox.has_news:
                    inbox.deliver()
        except BaseException:
            self.has_news = True  # Other recorders may have news too.
            raise


def _rename_all() -> None:
    """A forked child's env is another env, whose clips must not be linked to the parent's."""
    for tape in list(Tape._of_env.values()):
        tape.id = _new_env_id()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_rename_all)
