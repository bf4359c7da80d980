"""A recorder's ring, stages and files, from its first row until it is closed."""

from __future__ import annotations

import abc
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from recordkit._base import lifecycle
from recordkit._base.arrays import Value
from recordkit._base.dtypes import Key
from recordkit._base.worker import Inbox, Job
from recordkit.errors import InputError, warn
from recordkit.loggers import feeders
from recordkit.loggers.any_logger import AnyLogger
from recordkit.loggers.home import Home
from recordkit.tape.batch import DOUBT, MASK
from recordkit.tape.chunk import RESETS
from recordkit.tape.copiers import MisfitError
from recordkit.tape.counting import Count
from recordkit.tape.gates import Gate
from recordkit.tape.keep import Keeper
from recordkit.tape.lanes import Lanes
from recordkit.tape.ring import Limits, Ring
from recordkit.tape.rollouts import Rollouts
from recordkit.tape.rows import Arrays, extended
from recordkit.tape.selection import Selection, info_spellings
from recordkit.tape.source import Keys, Row, Source
from recordkit.tape.stages import Sink, Stages
from recordkit.tape.tape import Tape

SinkT = TypeVar("SinkT", bound=Sink)

# A batch's arrays are worked on whole, and beyond this many steps of lanes they leave the cache.
_CHUNK_CELLS = 1 << 17
_CHUNK_ROWS = 4096


class Resources(abc.ABC, Generic[SinkT]):
    """The half of a recorder that opens, fills, waits and closes. It opens at its first row."""

    advice = (
        "Record less (envs=, in_keys=, when=; under record(), episode_envs= and episode_keys=), or "
        "write to a faster disk."
    )
    # Keys besides the rewards whose sum over each episode the sink wants.
    summed_keys: tuple[Key, ...] = ()
    encodes = False

    def __init__(
        self, selection: Selection, logger: AnyLogger | None, tag: str, home: Home | None = None
    ) -> None:
        self.selection = selection
        self.logger = logger
        self.home = home or (Home(None) if logger is None else logger._home())
        self.full_tag = tag if logger is None else logger._full_name(tag)
        self.count = Count(self.home, self.full_tag, selection.start_step)
        self.lock = threading.RLock()
        self.inbox = Inbox()
        self.source = Source()
        self.tape = Tape()
        self._worker = self.tape.worker
        self.lanes = Lanes((), None)
        self._sink: SinkT | None = None
        self._stages: Stages | None = None
        self._ring: Ring | None = None
        # These three outlast a close().
        self._keeper: Keeper | None = None
        self._ranking: list[float] = []
        self._rollouts: Rollouts | None = None
        self._own_env_id: str | None = None
        self._frames = 0
        # Set while this recorder shares its copy with a neighbour, to a SharedCopy.
        self.shared_copy: Any = None
        self._waited = 0.0
        self._needs_converting = False

    @abc.abstractmethod
    def _make_sink(self) -> SinkT: ...

    @abc.abstractmethod
    def _gate_for_worker(self) -> Gate | None: ...

    def _limits(self) -> Limits:
        rows = min(max(_CHUNK_CELLS // self.lanes.count, 1), _CHUNK_ROWS)
        steps_per_reset = 4 if self.lanes.total == 1 else 1
        asked = self.selection.buffer_bytes
        return Limits(rows, self.advice, asked, steps_per_reset=steps_per_reset)

    def _attach(self, source: Source, tape: Tape) -> None:
        self.lanes = Lanes(source.batch, self.selection.envs)
        self.source, self.tape, self._own_env_id = source, tape, None
        self._arrays = Arrays(source, self.lanes, self.inbox)
        self._needs_converting = not self.lanes.is_everything
        may_be_slow = self.encodes or callable(self.selection.keep)
        self._worker = tape.add_worker() if may_be_slow else tape.worker
        tape.listen(self.inbox)
        tape.source = source
        if self.selection.keep is not None:
            self._keeper = Keeper(
                self.selection.keep, source, self.lanes.envs, self._ranking, self.inbox
            )
        if not source.is_rollouts:
            self._rollouts = None
        elif self._rollouts is None or self._rollouts.batch != source.batch:
            self._rollouts = Rollouts(source, self.lanes.count)

    def _rename(self, env_id: str) -> None:
        self._own_env_id = env_id
        if self._stages is not None:
            self._stages.env_id = env_id

    @property
    def is_open(self) -> bool:
        return self._ring is not None

    def open_sink(self) -> SinkT:
        if self._sink is None:
            lifecycle.register(self, lifecycle.Stage.RECORDER)
            if self.logger is not None:
                feeders.attach(self.logger, self)
            self._sink = self._make_sink()
        return self._sink

    def _open(self) -> Ring:
        self._stages = stages = Stages(
            self.open_sink(),
            self.source,
            self.lanes,
            self._arrays,
            self.selection,
            self.tape.memory,
            self._gate_for_worker(),
            self._keeper,
            self._rollouts,
            self.summed_keys,
            self.count.next_number,
            partial(self.count.save_before_batch, self.tape),
        )
        stages.env_id = self._own_env_id or self.tape.id
        if self.shared_copy is not None:
            stages.guest_sink = self.shared_copy.guest.open_sink()
        self._ring = Ring(stages, self._limits(), self._worker, self.inbox, self.lock)
        return self._ring

    def _write_event(self, kind: int, row: Row, mask: Value | None = None) -> None:
        keys, values = row
        if mask is not None:
            keys, values = extended(keys, (MASK,)), [*values, mask]
        ring = self._ring or self._open()
        try:
            if self._needs_converting:
                values = self._arrays.convert(keys, values)
            ring.write_reset(keys, values, (kind,))
        except MisfitError:
            ring.write_reset(keys, self._fit(RESETS, keys, values), (kind,))

    def doubt_terminal(self) -> None:
        """The episodes that the latest step ended may have been reset within it."""
        with self.lock:
            if self.is_open:
                self._write_event(DOUBT, ((), ()))

    def _fit(self, table: int, keys: Keys, values: Sequence[Any]) -> Sequence[Value]:
        """Convert values that the ring has refused, and give it columns for them."""
        assert self._ring is not None
        if not self._needs_converting:
            values = self._arrays.convert(keys, values)
        fields = self._arrays.fields(keys, values)
        if keys and fields.items() <= self._ring.fields[table].items():
            self._needs_converting = True  # Such values will come again.
        self._ring.fit(table, fields)
        return values

    def _exclusive(self) -> threading.RLock:
        """The lock, for a call that will wait for the worker."""
        if self._worker.is_current:
            raise InputError(
                "keep= runs on the recorder's own thread, where only pause(), resume() and "
                "trigger() can be called. Set a flag there, and call the recorder from your loop."
            )
        self.tape.run_requests()
        return self.lock

    def _catch_up(self, *jobs: Job) -> None:
        """Run ``jobs`` on the worker once it has seen every row, and wait for that."""
        if self.shared_copy is not None and self.shared_copy.guest is self:
            with self.shared_copy.host.lock:
                self.shared_copy.host._catch_up(*jobs)
        elif self._ring is not None:
            self._ring.flush()
            for job in jobs:
                self._worker.submit(job, inbox=self.inbox)
            self._worker.wait()

    def _wait_for_logger(self) -> None:
        """Return once the logger has what the sink has sent it."""

    def commit(self) -> None:
        """Return once the worker has dealt with every step so far. Open episodes stay open."""
        with self._exclusive():
            self._catch_up()
        self._wait_for_logger()
        self.inbox.deliver()

    def trigger(self, reason: str) -> None:
        if self.selection.lookback is None:
            raise InputError("trigger() needs a flight recorder: pass lookback=n to the recorder.")
        if self.tape.is_on_worker:
            self.tape.request(lambda: self.trigger(reason))
            return
        with self.lock:
            if (stages := self._stages) is not None:
                self._catch_up(lambda: stages.save_lookback(str(reason)))
            elif self._frames:
                warn("trigger() saved nothing, because closing discarded the steps. Call it first.")
        self.commit()

    def close(self) -> None:
        """Deliver everything and free the buffers. Recording starts afresh with the next step."""
        with self._exclusive():
            if self.shared_copy is not None:
                self.shared_copy.end()
            ring, stages = self._ring, self._stages
            if ring is not None and stages is not None:
                self._catch_up(stages.cut, stages.close)
                ring.close()
                self._waited += ring.waited_seconds
                self._warn_of_unseen_info()
            self._forget_open()
            self.count.close()
            self._wait_for_logger()
            lifecycle.unregister(self)
            try:
                if self.logger is not None:
                    feeders.detach(self.logger, self)
            except OSError as error:
                self.inbox.fail(error)
        self.inbox.deliver()

    def _warn_of_unseen_info(self) -> None:
        """Only now, since an entry may come as rarely as a success does."""
        for name in self.selection.info_keys:
            if self._frames and self.tape.outputs_seen.isdisjoint(info_spellings(name)):
                self.inbox.warn_once_for_env(
                    f"info {name}",
                    f"info_keys names {name!r}, but no recorded step had it. Check its spelling "
                    "against the env's info.",
                )

    def _forget_open(self) -> None:
        self._ring = self._stages = self._sink = None

    def stats(self) -> dict[str, float]:
        ring, stages = self._ring, self._stages
        return {
            "frames": (self if self.shared_copy is None else self.shared_copy.host)._frames,
            "queued_bytes": ring.queued_bytes if ring else 0,
            "buffer_bytes": ring.nbytes if ring else 0,
            "memory_bytes": ring.nbytes + stages.nbytes if ring and stages else 0,
            "waited_seconds": self._waited + (ring.waited_seconds if ring else 0.0),
        }

    def _at_exit(self) -> None:
        self.close()

    def _after_fork(self) -> None:
        lifecycle.abandon((self._ring, self._stages))
        if self._stages is not None:
            self.tape.memory.release(self._stages)
        self._forget_open()
        self.lock = threading.RLock()
        self.inbox.clear()
