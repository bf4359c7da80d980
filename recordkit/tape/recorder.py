"""The recorder: it follows an env's calls, and gives them to its tapes."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal

import numpy as np

from recordkit._base import forks, lifecycle
from recordkit._base.arrays import Value, as_numpy, as_tensor, device_of, without_waiting
from recordkit._base.disk import RecorderInbox
from recordkit._base.values import is_tensor
from recordkit._base.worker import Job, run_all
from recordkit.errors import InputError, warn
from recordkit.loggers.any_logger import AnyLogger
from recordkit.loggers.run_dir import RunDir
from recordkit.replay.poses import State
from recordkit.replay.tracking import Tracker
from recordkit.tape.batch import RESET_COUNT
from recordkit.tape.context import EnvContext
from recordkit.tape.counting import RunCount
from recordkit.tape.gates import GetRow, GetStep
from recordkit.tape.maker import Call, Leaf, Observe, Own, Plans, is_capturing, never
from recordkit.tape.resets import self_resets
from recordkit.tape.rows import env_key
from recordkit.tape.selection import Selection, info_spellings
from recordkit.tape.source import Autoreset, Lanes, Row, Source
from recordkit.tape.tape import Tape
from recordkit.tape.unused import UnusedWarning

# What `ready_at` and `limit` are while the next call must take the general path.
ATTENTION = -1


class Recorder:
    """The one recorder, on every stack. Its tapes, and so its sinks, are fixed when it is made.

    An adapter calls ``bind``, and then a pair of methods around each of the env's calls:
    ``before_reset`` and ``reset``, or ``before_step`` and ``made_step``. If ``made_step`` returns
    False, the adapter translates the step for ``step``, the general path. ``add`` takes a rollout.

    Errors are raised by the first of a pair, so that the env doesn't move. If the second never
    comes, because of Ctrl-C or an error in the env, the open episodes are cut there.

    ``selection`` has the options that all its tapes share: how steps are counted, and the entries
    of the info. With ``replay``, the env's starts and poses are followed. ``admit`` raises if the
    env is not the run's. It is called at ``bind``, and with ``True`` at the env's first call.
    """

    def __init__(
        self,
        make_tapes: Callable[[Recorder], Sequence[Tape]],
        selection: Selection,
        logger: AnyLogger | None,
        tag: str,
        admit: Callable[[RunDir, Source, bool], None],
        unused: UnusedWarning,
        run_dir: RunDir | None = None,
        replay: bool = False,
        state: State | None = None,
    ) -> None:
        self.selection = selection
        self.logger = logger
        self.admit = admit
        self.unused = unused
        self.run_dir = run_dir or (RunDir(None) if logger is None else logger._run_dir())
        self.full_tag = tag if logger is None else logger._full_name(tag)
        self.count = RunCount(self)
        self.lock = threading.RLock()
        self.inbox = RecorderInbox()
        self.source = Source()
        self.context = EnvContext()
        self.clock = self.context.clock
        self.tracker: Tracker | None = None
        # What an adapter must call before each step, if anything.
        self.look_at_world: Callable[[], None] | None = None
        self._replay, self._state = replay, state
        self.is_bound = self.is_paused = False
        # Set by an adapter that hears of a call only after the env, and raises errors after it.
        self.holds_pending = False

        # The env's steps on its clock, and how many of those came before this recorder's first.
        self.env_step = self._unseen_steps = 0
        # The clock's count at which the next call needs no preparing.
        self.ready_at = ATTENTION
        # The env step before which the made functions may be used.
        self.limit = ATTENTION
        self.made_step: Callable[..., bool] = never
        self.made_reset: Callable[..., bool] = never
        # The call that has begun and not ended, and whether it is known to have raised.
        self.call: Literal["step", "reset"] | None = None
        self.has_raised = False
        # The env step at which a call was last lost, unless a reset of all has made up for it.
        self.lost_at: int | None = None
        # The env's latest observation, kept by its adapter for a tape that joins in mid-episode.
        self.observation: Any = None
        # Whether a tape may join after the next step, so that the observation is worth a copy.
        self.keeps_observation = False
        # Masks of the sub-envs whose episode ended at the latest step, and at the one before. Each
        # is False for none, or if the env never resets itself.
        self.done: Value | bool = False
        self.done_before: Value | bool = False
        # The env step of the latest reset from outside, and its sub-envs: True for all, or a mask.
        self._reset_at: tuple[int, Value | bool] = (-1, False)
        # After a lost step in next-step mode, nothing says which sub-envs the next one resets.
        self._resets_unknown = False
        self._has_started = False
        self.closed_at = -1

        self.all_tapes = tuple(make_tapes(self))
        # The tapes that follow this env. The tape of video does only if the env has pictures.
        self.tapes: Sequence[Tape] = ()
        self._plans = Plans(self)
        self.has_trigger = any(callable(tape.selection.trigger) for tape in self.all_tapes)
        for tape in self.all_tapes:
            tape.is_stopped = logger is not None and logger._is_muted

    # Following an env.

    def check_envs(self, batch: tuple[int, ...]) -> None:
        """Raise now if an option names a sub-env that there isn't."""
        for tape in self.all_tapes:
            Lanes(batch, tape.selection.envs)

    def bind(self, source: Source, context: EnvContext) -> None:
        """Start to follow an env. What was recorded of another is delivered first."""
        self.admit(self.run_dir, source, False)
        if self.is_bound:
            self.close()
        steps, fresh = self.steps, False if self.is_bound else self.fresh_envs()
        self.is_bound, self.tapes = False, ()
        self.context.recorders.discard(self)
        self.source, self.context, self.clock = source, context, context.clock
        self.env_step, self._unseen_steps = self.clock.steps, self.clock.steps - steps
        self._reset_at, self.done, self.done_before = (self.env_step, fresh), False, False
        context.source = source
        context.add(self)
        self.tracker = self.look_at_world = None
        if source.track is not None and (self._replay or self.follows_self_resets):
            tracker = source.track(self._state, self._replay)
            self.tracker = tracker if self._replay or tracker.reset_counts is not None else None
            self.look_at_world = tracker.before_step if tracker.worlds else None
            source.description["names"] = {**tracker.names, **source.description.get("names", {})}
        for tape in self.all_tapes:
            tape.bind(source)
        self._choose_tapes()
        self.is_bound = True
        self.unused.give_when_dropped()

    def rebind(self, tape: Tape) -> None:
        """Have one tape start afresh, because the source has changed for it."""
        with self.exclusive():
            tape.close()
            tape.bind(self.source)
            self._choose_tapes()

    def _choose_tapes(self) -> None:
        self.tapes = [tape for tape in self.all_tapes if tape.is_bound]
        self.forget_plans()
        self._choose_to_keep_observation()

    def forget_plans(self) -> None:
        """Drop the made functions, because what a tape takes of a step has changed."""
        self.call_attention()
        self._plans = Plans(self)
        self.made_step = self.made_reset = never

    def _choose_to_keep_observation(self) -> None:
        may_join = any(tape.stretches for tape in self.tapes) and self.source.resets_on_host
        self.keeps_observation = self.is_paused or self.has_trigger or may_join

    def declare(self, autoreset: Autoreset) -> None:
        """Set how the env resets, once it has shown that. Earlier steps are read as before."""
        with self.exclusive():
            for tape in self.tapes:
                tape.catch_up()
            self.source.autoreset = autoreset
            self.forget_plans()

    def go_on_from(self, other: Recorder) -> None:
        """Take the place of a closed recorder with other options, on the same env."""
        self.env_step, self._unseen_steps = other.env_step, other._unseen_steps
        self._reset_at = (self.env_step, other.fresh_envs())
        other.context.recorders.discard(other)
        for tape, old_tape in zip(self.all_tapes, other.all_tapes, strict=True):
            tape.go_on_from(old_tape)
        self.count.go_on_from(other.count)

    @property
    def steps(self) -> int:
        """The env's steps since this recorder joined it, whether recorded or not."""
        return self.env_step - self._unseen_steps

    @property
    def follows_self_resets(self) -> bool:
        """Whether the env resets itself, and only its done flags say when."""
        source = self.source
        is_told = source.announces_resets or source.is_rollouts
        return source.autoreset in ("same_step", "next_step") and not is_told

    @property
    def follows_ends(self) -> bool:
        """Whether ``done`` is kept up to date."""
        return self.follows_self_resets or self.source.autoreset is None

    def ended_envs(self) -> Value:
        """A mask of the sub-envs that have ended an episode and not been reset, or False."""
        return self._as_mask(self.done) if self.source.autoreset != "same_step" else False

    def fresh_envs(self) -> Value:
        """A mask of the sub-envs that have been reset since their last step, or False."""
        by_env = self._as_mask(self_resets(self.source.autoreset, self.done, self.done_before)[1])
        env_step, mask = self._reset_at
        by_caller = self._as_mask(mask if env_step == self.env_step else False)
        if by_env is False or by_caller is False:
            return by_caller if by_env is False else by_env
        return _to_device_of(by_env, by_caller) | by_caller

    def _as_mask(self, flags: Value | bool) -> Value:
        return np.ones(self.source.batch or 1, bool).reshape(-1) if flags is True else flags

    def count_apart(self) -> None:
        """In a forked child: drop the parent's counter, since the child is another writer."""
        self.count.counter, self._has_started = None, False
        self.call_attention()

    # The env's calls.

    def call_attention(self) -> None:
        """Send the next call, or the end of this one, down the general path. Any thread may."""
        self.ready_at = self.limit = ATTENTION

    def leave_made_path(self) -> None:
        """End a made call that is the last before the general path. Its row has been written."""
        self.ready_at = ATTENTION
        if self.limit == ATTENTION:  # A ring's timer may have run out during the copy.
            for tape in self.tapes:
                if (ring := tape.ring) is not None:
                    ring.start_timer()

    def _prepare_call(self, warns: bool) -> None:
        """Begin a call on the general path: notice lost calls, and raise pending errors."""
        context, clock = self.context, self.clock
        self.call_attention()
        if self._has_started:
            lifecycle.watch_sigterm()
        else:
            self.count.start()
            if self.tracker is not None:
                self.tracker.watch()
            self._has_started = True
        if self.call is not None:
            self.lose_call(warns)
        if context.has_pending and not self.holds_pending:
            callers = [other for other in list(context.recorders) if other.call is not None]
            if all(other.has_raised for other in callers):  # Else an outer one is in its call.
                context.deliver()
        if clock.steps == self.env_step:
            return
        if clock.set_by is not None and clock.set_by.call and not clock.set_by.has_raised:
            # A wrapper between that recorder and this one has dropped steps.
            self._leave_clock(self.env_step)
        else:
            self.lose_call(missed=clock.steps - self.env_step)

    def _leave_clock(self, steps: int) -> None:
        self.clock = self.context.side_clock(self.clock, steps)
        self.forget_plans()

    def before_reset(self, mask: Value | None = None) -> None:
        if self.ready_at != self.clock.steps or self._plans.watches_resets:
            self._prepare_call(warns=mask is not None)
            for tape in self.tapes:
                tape.before_reset(mask)
        self.ready_at, self.call, self.has_raised = ATTENTION, "reset", False

    def reset(self, observe: Observe, mask: Value | None = None, *arguments: object) -> None:
        """The sub-envs in ``mask``, or all, were reset.

        ``observe`` gives the reset's output, which a made reset finds in ``arguments``.
        """
        self.call = "reset"
        if mask is not None and device_of(mask) is None:
            mask = as_numpy(mask)
            mask = None if np.count_nonzero(mask) == len(mask) else mask
        if self.tracker is not None:
            self.tracker.on_resets(mask)
        is_plain = mask is None and self.limit > self.env_step == self.clock.steps
        if is_plain and self.made_reset(*arguments):
            self._note_reset(None)
            if self.limit == ATTENTION:
                self.leave_made_path()
        else:
            self._general_reset(observe, mask, len(arguments))
        self.call = None
        self.ready_at = self.env_step if self.env_step < self.limit else ATTENTION
        if not is_plain:
            self._report_first_errors()

    def _general_reset(self, observe: Observe, mask: Value | None, argument_count: int) -> None:
        with self.lock:
            if not self._has_started:  # An adapter may learn of its env only from the first reset.
                self.call = None
                self._prepare_call(warns=False)
                self.call = "reset"
            if self._is_being_captured():
                return
            self._skip_to(self.clock.steps)  # A wrapper within may step the env as it resets.
            self.count.forget_latest()
            if self._plans.watches_resets:
                self.call_attention()
            self._on_tapes(self.tapes, lambda tape: tape.reset(observe, mask))
            self._note_reset(mask)
            if mask is None and argument_count:
                self._plans.learn_reset(observe, argument_count)

    def _note_reset(self, mask: Value | None) -> None:
        if mask is None:
            self._reset_at, self.lost_at, self._resets_unknown = (self.env_step, True), None, False
            self.done = self.done_before = False
            return
        env_step, fresh = self._reset_at
        if env_step != self.env_step or fresh is False:
            fresh = mask.copy() if isinstance(mask, np.ndarray) else mask
        elif fresh is not True:
            fresh = fresh | mask
        self._reset_at = (self.env_step, fresh)
        if self.done is not False and self.source.autoreset != "same_step":
            self.done = _to_device_of(self._as_mask(self.done), mask) & ~mask

    def before_step(self, observe: Observe) -> None:
        """Announce a step. ``observe`` gives the observations that the step starts from."""
        if self.ready_at != self.clock.steps:
            self._prepare_step(observe)
        self.ready_at, self.call = ATTENTION, "step"
        if self.look_at_world is not None:
            self.look_at_world()

    def _prepare_step(self, observe: Observe) -> None:
        self._prepare_call(warns=True)
        with self.lock:
            self.has_raised = False
            if self._is_being_captured():
                return
            self._on_tapes(self.tapes, lambda tape: tape.before_step(observe))
            self._choose_to_keep_observation()
            if self.selection.asks_step and any(tape.is_wanted for tape in self.tapes):
                self.count.ask_step()
            if not self._resets_unknown:
                self._plans.arm()
            if self.context.has_pending:
                self.call_attention()
        self._report_first_errors()

    def cancel_step(self) -> None:
        """The step that ``before_step`` announced was not taken."""
        self.call = None

    def step(
        self,
        call: Call,
        observe: Observe,
        active: Value | None = None,
        for_trigger: GetStep | None = None,
    ) -> None:
        """The sub-envs in ``active``, or all, have stepped. ``observe`` gives what they see now."""
        self.unused.call_off()
        with self.lock:
            had_plan = self.limit > self.env_step
            self.call_attention()
            values = call.row.values()
            self.source.is_on_cuda |= any(getattr(value, "is_cuda", False) for value in values)
            if self._is_being_captured():
                return
            if self.clock.steps > self.env_step + 1:  # A wrapper within has repeated the step.
                self._leave_clock(self.env_step)
            is_first = not self.steps or self.closed_at == self.env_step
            done = self._done_in(call.row) if self.follows_ends else False
            if self._resets_unknown:
                self.lose_call()
                self.done, self._resets_unknown = done, False
                return
            self._add_own_values(call)
            restarts, begins = self_resets(self.source.autoreset, done, self.ended_envs())
            is_on_host = self.follows_self_resets and isinstance(begins, np.ndarray)
            if self.tracker is not None:
                self.tracker.on_step(self.env_step, begins if is_on_host else None)
            self._step_tapes(call.row, active, for_trigger, restarts)
            if active is None:
                self._plans.learn_step(call, had_plan)
            self.env_step += 1
            self.clock.steps, self.clock.set_by = self.env_step, self
            self.done_before, self.done, self.call = self.ended_envs(), done, "reset"
            forecasting = [tape for tape in self.tapes if tape.forecasts]
            if is_on_host and begins.any():
                mask = None if begins.all() else begins
                self._on_tapes(forecasting, lambda tape: tape.reset(observe, mask))
            elif self.source.autoreset is None and isinstance(done, np.ndarray) and done.any():
                self._on_tapes(forecasting, lambda tape: tape.end_turns(done))
            self.call = None
        if is_first:
            self.inbox.emit_warnings()
        self._report_first_errors()

    def _add_own_values(self, call: Call) -> None:
        """Add the values that no adapter has: annotations, and the counts of resets."""
        row, index = call.row, len(call.arguments)
        outputs = (key[1:] for key in map(env_key, row) if key[0] == "next")
        self.context.outputs_seen.update(outputs)
        annotations = self.clock.annotations.get(self.env_step)
        call.arguments = (*call.arguments, annotations)
        if annotations is None:
            call.lacking[Leaf(index)] = []
        for key, value in (annotations or {}).items():
            call.put(key, value, Leaf(index, (key,)))
        counts = self.tracker.reset_counts if self.tracker is not None else None
        if counts is not None and self.follows_self_resets:
            call.put(RESET_COUNT, counts, Leaf(Own(counts)))

    def _step_tapes(
        self, row: Row, active: Value | None, for_trigger: GetStep | None, restarts: Value
    ) -> None:
        """Give the row to each tape. To one that forecasts, a sub-env's own reset is no step."""
        count, stepped = self.count.coming(), active
        if isinstance(restarts, np.ndarray) and restarts.any():
            stepped = ~restarts if active is None else as_numpy(active) & ~restarts
        self._on_tapes(
            self.tapes,
            lambda tape: tape.step(row, stepped if tape.forecasts else active, for_trigger, count),
        )

    def _done_in(self, row: Row) -> Value:
        """Return a flat mask of the done sub-envs, which stays on a device to avoid a wait."""
        count, source = self.source.env_count, self.source
        flags = [row[key] for key in source.ending_keys if row.get(key) is not None]
        masks = [without_waiting(flag) if is_tensor(flag) else np.asarray(flag) for flag in flags]
        done: Value = np.zeros(count, bool)
        for mask in masks:
            mask = (as_numpy(mask) if source.resets_on_host else mask).reshape(-1) != 0
            done = _to_device_of(done, mask) | _to_device_of(mask, done)
        return done

    def add(self, block: Row, length: int, is_new_call: bool, at_row: GetRow) -> None:
        """Take a rollout, whose values are ``[length, *batch, ...]``."""
        self._prepare_call(warns=False)
        self.unused.call_off()
        self.count.forget_latest()
        with self.lock:
            self.context.outputs_seen.update(key[1:] for key in block if key[0] == "next")
            if self.selection.asks_step:
                self.count.ask_step()
            count = self.count.coming()
            try:
                run_all(
                    partial(tape.add, block, length, is_new_call, at_row, count)
                    for tape in self.tapes
                )
            finally:
                self.env_step = self.clock.steps = self.env_step + length
        self.inbox.emit_warnings()

    # Gaps.

    def _on_tapes(self, tapes: Sequence[Tape], job: Callable[[Tape], object]) -> None:
        """Run ``job`` on each tape. A tape that fails loses the row, and the others keep it."""
        for tape in tapes:
            try:
                job(tape)
            except Exception as error:
                self.call_attention()
                tape.lose_row()
                tape.reports_now = not tape.frames
                self.inbox.fail(error)

    def _report_first_errors(self) -> None:
        """Raise at once for a tape that has copied no step: its options are probably at fault."""
        for tape in self.tapes:
            if tape.reports_now:
                tape.reports_now = False
                self.inbox.deliver()
        if not self.steps:
            self.inbox.emit_warnings()

    def _is_being_captured(self) -> bool:
        if not (self.source.is_on_cuda and is_capturing()):
            return False
        self.lose_call()
        self.inbox.warn_once(
            "lost",
            "The env's step is being captured in a CUDA graph. Steps that are replayed from it are "
            "not recorded: give their results to the add() of a TensorDictRecorder or "
            "LoopRecorder.",
        )
        self.inbox.emit_warnings()
        return True

    def lose_call(self, warns: bool = False, missed: int = 0) -> None:
        """Cut the open episodes, as a call went unseen. ``missed`` counts steps known as lost."""
        with self.lock:
            self.call_attention()
            if warns and any(tape.is_recording for tape in self.tapes):
                self.inbox.warn_once(
                    "lost",
                    "A step or reset did not finish, so the episodes that were being recorded were "
                    "cut there. Recording goes on from the next step.",
                )
            for tape in self.tapes:
                tape.lose_row()
            self._resets_unknown = self.source.autoreset == "next_step"
            self.observation, self.done, self.done_before = None, False, False
            self._reset_at = (-1, False)
            self._skip_to(self.env_step + missed)
            self.env_step, self.call = self.env_step + (self.call == "step"), None
            self.lost_at = self.env_step
            if self.clock.steps < self.env_step:
                self.clock.steps, self.clock.set_by = self.env_step, None

    def _skip_to(self, env_step: int) -> None:
        if env_step != self.env_step:
            self.call_attention()
            self._unseen_steps, self.env_step = env_step - self.steps, env_step

    # The controls. One that a keep= function calls on a worker is passed to the env's thread.

    def pause(self) -> None:
        if self.context.is_on_worker:
            self.context.request(self.pause)
            return
        with self.lock:
            self.call_attention()
            self.is_paused = self.keeps_observation = True
            for tape in self.tapes:
                tape.interrupt(may_render=self.call is None)

    def resume(self) -> None:
        if self.context.is_on_worker:
            self.context.request(self.resume)
            return
        self.context.run_requests()
        self.is_paused = False
        self.call_attention()

    def trigger(self, reason: str) -> None:
        flight_tapes = [tape for tape in self.all_tapes if tape.selection.lookback]
        if not flight_tapes:
            raise InputError("trigger() needs a flight recorder: pass lookback=n to the recorder.")
        if self.context.is_on_worker:
            self.context.request(lambda: self.trigger(reason))
            return
        with self.lock:
            for tape in flight_tapes:
                if tape.stages is not None:
                    tape.catch_up(partial(tape.stages.save_lookback, str(reason)))
                elif tape.frames:
                    warn(
                        "trigger() saved nothing, because closing discarded the steps. Call it "
                        "first."
                    )
        self.commit()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Hold the lock, for a call that will wait for a worker."""
        if any(tape.worker.is_current for tape in self.tapes):
            raise InputError(
                "keep= runs on the recorder's own thread, where only pause(), resume() and "
                "trigger() can be called. Set a flag there, and call the recorder from your loop."
            )
        self.context.run_requests()
        with self.lock:
            yield

    def _run_and_wait(self, jobs: Sequence[Job]) -> None:
        with self.exclusive():
            run_all(jobs)
        for tape in self.all_tapes:
            tape.wait_for_logger()
        self.inbox.deliver()

    def commit(self) -> None:
        """Return once the workers have dealt with every step so far. Open episodes stay open."""
        self._run_and_wait([tape.catch_up for tape in self.all_tapes])

    def dump(self, suffix: str | None = None, step: int | None = None) -> None:
        """Commit, and also end the open clips and log every finished episode."""
        self._run_and_wait([partial(tape.dump, suffix, step) for tape in self.all_tapes])

    def register(self) -> None:
        """Have the recorder closed at exit and before its logger, now that a tape has opened."""
        lifecycle.register(self, lifecycle.Stage.RECORDER)
        if self.logger is not None:
            self.logger._attach(self)

    @property
    def is_open(self) -> bool:
        return any(tape.ring is not None for tape in self.all_tapes)

    def close(self) -> None:
        """Deliver everything and free the buffers. Recording starts afresh with the next step."""
        with self.exclusive():
            was_open = self.is_open
            self.forget_plans()
            run_all(tape.close for tape in self.all_tapes)
            if was_open:
                self._warn_of_unseen_info()
            self.closed_at, self._has_started = self.env_step, False
            if self.tracker is not None:
                self.tracker.stop_watching()
            self.count.close()
            lifecycle.unregister(self)
            try:
                if self.logger is not None:
                    self.logger._detach(self)
            except OSError as error:
                self.inbox.fail(error)
        self.inbox.deliver()

    def close_when_dropped(self, owner: object) -> None:
        """Close once ``owner``, which stands for the env, has been collected without a close."""
        weakref.finalize(owner, _close_if_alive, weakref.ref(self)).atexit = False

    def close_in_background(self) -> None:
        """Close on a new thread, since a finalizer may be running on one of the workers."""
        if self.is_open:
            # If no thread can start, the process is ending, and closes the recorder itself.
            with suppress(RuntimeError):
                threading.Thread(target=self.close, name="recordkit-close").start()

    def _warn_of_unseen_info(self) -> None:
        """Warn of ``info_keys`` that never came. Only closing tells, since an entry may be rare."""
        seen = self.context.outputs_seen
        for entry in self.selection.info_keys if seen else ():
            if not any(key[: len(name)] == name for key in seen for name in info_spellings(entry)):
                self.inbox.warn_once_for_env(
                    f"info {entry}",
                    f"info_keys names {'/'.join(entry)!r}, but no recorded step had it. Check its "
                    "spelling against the env's info.",
                )

    def stats(self) -> dict[str, float]:
        """Return the sums of the tapes' counts, except for ``frames``, which is their largest."""
        counts = [tape.stats() for tape in self.all_tapes]
        names = dict.fromkeys(name for count in counts for name in count)
        sums = {name: sum(count.get(name, 0) for count in counts) for name in names}
        return sums | {"frames": max(count["frames"] for count in counts)}

    def _at_exit(self) -> None:
        self.close()

    def _after_fork(self) -> None:
        forks.abandon([self._plans, *((tape.ring, tape.stages) for tape in self.all_tapes)])
        self.forget_plans()
        for tape in self.all_tapes:
            tape.after_fork()
        self.closed_at = self.env_step
        self.lock = threading.RLock()
        self.inbox.clear()


def _close_if_alive(reference: weakref.ref[Recorder]) -> None:
    if (recorder := reference()) is not None:
        recorder.close_in_background()


def _to_device_of(mask: Value, other: Value) -> Value:
    """Return ``mask`` on the device of ``other``, if only ``other`` is a tensor."""
    if is_tensor(other) and not is_tensor(mask):
        return as_tensor(mask).to(other.device, non_blocking=True)
    return mask
