"""Follows sub-envs that run in other processes, with no message beyond the pool's own.

Each worker gets a tracker of its own, which writes what it sees into memory that the parent reads
once the pool's call has returned. The tracker is installed as the worker unpickles a harmless
request, since no pool has a way to run a function there.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import pickle
import shutil
import sys
import tempfile
import traceback
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from recordkit._base.arrays import Value, as_numpy
from recordkit._base.dtypes import Array
from recordkit.errors import InputError
from recordkit.replay import recipes
from recordkit.replay.poses import State
from recordkit.replay.starts import hook
from recordkit.replay.tracking import (
    FindSimulators,
    LocalTracker,
    Pose,
    PoseReader,
    Tracker,
    WrappedSimulator,
    simulators_of,
)
from recordkit.store.format import POSE

_SHARED_MEMORY = "/dev/shm"
_COUNT_BYTES = 8
# The mailboxes of a pool's workers, by their process ids and the `state=` that they keep.
_INSTALLED: dict[tuple[tuple[int, ...], State | None], list[_Mailbox]] = {}


class Pool(NamedTuple):
    """The worker processes of a batch, in the order of its sub-envs.

    ``owner`` is the batch. ``send`` gives each worker one object, as the name of an attribute to
    ask about. ``find`` gives the simulators within a worker's env. ``seeding_resets`` is as for a
    ``LocalTracker``.
    """

    owner: object
    processes: Sequence[Any]
    send: Callable[[object], object]
    find: FindSimulators = simulators_of
    seeding_resets: bool = False


def pool_of(base: Any) -> Pool | None:
    """The pool of Gymnasium's ``AsyncVectorEnv`` or Stable-Baselines3's ``SubprocVecEnv``."""
    own = getattr(base, "__dict__", {})
    if "processes" in own and "parent_pipes" in own:
        return Pool(base, base.processes, functools.partial(base.call, "has_wrapper_attr"))
    if "processes" in own and "remotes" in own and hasattr(base, "has_attr"):
        return Pool(base, base.processes, base.has_attr)
    return None


class _Slot:
    """Memory that a worker writes and its parent reads, never at the same time."""

    def __init__(self, path: Path, mode: str) -> None:
        self._file = path.open(mode, buffering=0)
        weakref.finalize(self, self._file.close)
        self._map = memoryview(bytearray())

    def view(self, size: int) -> memoryview:
        if size > len(self._map):
            if size > self._file.seek(0, os.SEEK_END):
                self._file.write(bytes(size + 4096))  # On a full disk, a sparse file would crash.
            self._map = memoryview(mmap.mmap(self._file.fileno(), 0))
        return self._map[:size]

    def write(self, value: object) -> None:
        content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        size = _COUNT_BYTES + len(content)
        self.view(size)[:] = size.to_bytes(_COUNT_BYTES) + content

    def read(self) -> Any:
        return pickle.loads(self.view(int.from_bytes(self.view(_COUNT_BYTES)))[_COUNT_BYTES:])


class _Mailbox:
    """The slots through which one worker reports to its parent.

    ``about`` describes the env, once, and ``start`` has each new start. A plain step writes only
    the bytes of its ``pose``. Any other call writes a ``status`` too, and raises the count in
    ``serial``.
    """

    def __init__(self, folder: str, pid: int, mode: str) -> None:
        names = ("about", "start", "pose", "status", "serial")
        slots = (_Slot(Path(folder, f"{pid}.{name}"), mode) for name in names)
        self.about, self.start, self.pose, self.status, serial = slots
        self.serial = serial.view(_COUNT_BYTES)


class _Packed(NamedTuple):
    """A pose that is one array, as its dtype and its bytes."""

    dtype: str
    content: bytes | memoryview = b""


# A pose as a worker reports it. Text is the error that reading the pose raised.
_Reported = Pose | _Packed | str


class _Reporter:
    """The worker's side. It intercepts the env's steps and resets, and must never make one fail."""

    def __init__(self, env: object, mailbox: _Mailbox, tracker: LocalTracker) -> None:
        self._mailbox, self._tracker = mailbox, tracker
        self._serial = self._start_count = self._sent_models = 0
        self._start: bytes | None = None
        self._pose: _Reported = {}
        self._pose_memory = memoryview(b"")
        self._read_bytes = tracker.bytes_reader()
        self._has_stepped = False
        tracker.watch()
        tracker.on_joining()
        self._report(is_reset=False)
        hook(env, "step", self._step)
        hook(env, "reset", self._reset)

    def _step(self, step: Callable[..., object], *args: object, **kwargs: object) -> object:
        tracker = self._tracker
        tracker.before_step()
        result = step(*args, **kwargs)
        tracker.after_step()
        if self._read_bytes and self._has_stepped and not (tracker.has_notes or tracker.pending):
            try:
                self._pose_memory[:] = self._read_bytes()
                return result
            except Exception:  # For example, the pose has another size now.
                pass
        self._report(is_reset=False)
        self._has_stepped = True
        return result

    def _reset(self, reset: Callable[..., object], *args: object, **kwargs: object) -> object:
        result = reset(*args, **kwargs)
        self._tracker.on_resets(None)
        self._report(is_reset=True)
        self._has_stepped = False
        return result

    def _report(self, is_reset: bool) -> None:
        tracker, mailbox = self._tracker, self._mailbox
        last_pose = self._pose if is_reset and self._has_stepped else None
        if isinstance(last_pose, _Packed):
            last_pose = _Packed(last_pose.dtype, bytes(self._pose_memory))
        try:
            self._pose = tracker.pose()
        except Exception as error:  # There may be no pose before the env's first reset.
            self._pose = str(error) if isinstance(error, InputError) else {}
        content = b""
        if self._pose and isinstance(self._pose, dict) and self._read_bytes is not None:
            content, self._pose = self._pose[POSE].tobytes(), _Packed(self._pose[POSE].dtype.char)
        self._pose_memory = mailbox.pose.view(len(content))
        self._pose_memory[:] = content
        start = None if tracker.starts is None else tracker.starts.item()
        if start is not self._start or len(tracker.models) > self._sent_models:
            unsent = list(tracker.models)[self._sent_models :]
            models = {name: tracker.models[name]() for name in unsent}
            self._start, self._sent_models = start, len(tracker.models)
            self._start_count += 1
            mailbox.start.write((start, tracker.amended.item(), models))
        resets, note, size = tracker.simulator_resets, tracker.notes.item(), len(self._pose_memory)
        mailbox.status.write((self._start_count, resets, self._pose, size, last_pose, note))
        self._serial += 1
        mailbox.serial[:] = self._serial.to_bytes(_COUNT_BYTES)


def _install(folder: str, settings: bytes) -> str:
    """Give this worker a tracker. It runs within the worker's loop, which has a local ``env``."""
    with contextlib.suppress(Exception):  # The parent sees that there is no mailbox.
        frames = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe(1)))
        env = next(names["env"] for names in frames if "env" in names)
        find, state, seeding_resets = pickle.loads(settings)
        tracker = LocalTracker(find(env), (), state, seeding_resets=seeding_resets)
        mailbox = _Mailbox(folder, os.getpid(), "x+b")
        _Reporter(env, mailbox, tracker)
        about = tracker.description, tracker.names, tracker.starts is not None, tracker.renders
        mailbox.about.write((*about, mailbox.start.read()[2] if tracker.models else {}))
    return "render"  # The worker takes this for the name of the attribute that it is asked about.


class _Installer(NamedTuple):
    """A request that calls ``_install`` in the process that unpickles it."""

    folder: str
    settings: bytes

    def __reduce__(self) -> tuple[object, ...]:
        return _install, (self.folder, self.settings)


def install(pool: Pool, state: State | None) -> list[_Mailbox]:
    """Give each worker a tracker, once. Returns their mailboxes, or none if any worker failed."""
    pids = tuple(process.pid for process in pool.processes)
    if (pids, state) not in _INSTALLED:
        _INSTALLED[pids, state] = []
        weakref.finalize(pool.owner, _INSTALLED.pop, (pids, state))
        parent = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None
        folder = tempfile.mkdtemp(prefix="recordkit-workers-", dir=parent)
        try:
            pool.send(
                _Installer(folder, cloudpickle.dumps((pool.find, state, pool.seeding_resets)))
            )
            if all(os.path.getsize(os.path.join(folder, f"{pid}.about")) for pid in pids):
                _INSTALLED[pids, state] = [_Mailbox(folder, pid, "r+b") for pid in pids]
        except FileNotFoundError:
            pass
        finally:
            shutil.rmtree(folder, ignore_errors=True)  # Open files outlive their names.
    return _INSTALLED[pids, state]


class WorkerTracker(Tracker):
    """The parent's side, which reads the mailboxes. ``around`` has the pool's wrappers."""

    is_checked_after_steps = True

    def __init__(
        self, mailboxes: list[_Mailbox], around: WrappedSimulator, batch: tuple[int, ...]
    ) -> None:
        super().__init__(batch)
        self._mailboxes = mailboxes
        reports = [mailbox.about.read() for mailbox in mailboxes]
        descriptions, names, has_starts, renders, models = zip(*reports, strict=True)
        for contents in models:
            self._add_models(contents)
        self.renders = all(renders)
        inner = [about["recipes"][0] for about in descriptions if about["recipes"]]
        wrapped = [recipes.wrapped_in(recipe, around.outer, around.repeat) for recipe in inner]
        kinds = {about["pose"] for about in descriptions}
        self._describe(
            wrapped if len(wrapped) == len(mailboxes) else [],
            kinds.pop() if len(kinds) == 1 else None,
            names[0] if names[1:] == names[:-1] else {},
        )
        if all(has_starts):
            self._keep_starts(may_hide_resets=True)
        count = len(mailboxes)
        self._serials = [mailbox.serial for mailbox in mailboxes]
        self._joined_serials, self._read_serials = b"", [b""] * count
        self._start_counts, self._resets = [0] * count, [0] * count
        self._pose_memories = [memoryview(b"")] * count
        self._poses: list[_Reported] = [{}] * count
        self._last_poses: list[_Reported | None] = [None] * count
        self._refresh(is_in_step=False)

    def _add_models(self, contents: dict[str, bytes]) -> None:
        new = contents.keys() - self.models.keys()
        self.models.update({name: functools.partial(bytes, contents[name]) for name in new})

    def _refresh(self, is_in_step: bool) -> None:
        if b"".join(self._serials) == self._joined_serials:
            return
        self._joined_serials = b"".join(self._serials)
        for lane, serial in enumerate(self._serials):
            if serial != self._read_serials[lane]:
                self._read_serials[lane] = bytes(serial)
                self._read_status(lane, is_in_step)

    def _read_status(self, lane: int, is_in_step: bool) -> None:
        mailbox = self._mailboxes[lane]
        starts, resets, pose, size, self._last_poses[lane], note = mailbox.status.read()
        self._pose_memories[lane] = memory = mailbox.pose.view(size)
        self._poses[lane] = _Packed(pose.dtype, memory) if isinstance(pose, _Packed) else pose
        self.notes.flat[lane] = note
        if starts != self._start_counts[lane] and self.starts is not None:
            self.starts.flat[lane], self.amended.flat[lane], models = mailbox.start.read()
            self._add_models(models)
        self.has_notes |= bool(note or self.amended.flat[lane])
        if is_in_step and resets != self._resets[lane] and self.reset_counts is not None:
            self.reset_counts.flat[lane] += 1
        self._start_counts[lane], self._resets[lane] = starts, resets

    def on_resets(self, mask: Value | None) -> None:
        self._refresh(is_in_step=False)

    def on_joining(self) -> None:
        self._refresh(is_in_step=False)

    def on_step(self, env_step: int, begins: Array | None) -> None:
        self._refresh(is_in_step=True)

    def after_step(self) -> bool:
        self._refresh(is_in_step=True)
        return self.keeps_last_poses and any(self._last_poses)

    def pose(self) -> Pose:
        return self._joined(self._poses)

    def pose_reader(self, may_be_bytes: bool) -> PoseReader:
        if may_be_bytes and POSE in self.pose() and self.description["pose"] != "state":
            return functools.partial(b"".join, self._pose_memories), {POSE: ()}
        return super().pose_reader(may_be_bytes)

    def keep_last_poses(self) -> None:
        self.keeps_last_poses = True

    def last_pose(self) -> tuple[Pose, Array] | None:
        if (any_pose := next(filter(None, self._last_poses), None)) is None:
            return None
        has_pose = np.array([*map(bool, self._last_poses)]).reshape(self._batch)
        return self._joined([pose or any_pose for pose in self._last_poses]), has_pose

    def _joined(self, poses: list[_Reported]) -> Pose:
        rows: list[Pose] = []
        for pose in poses:
            if isinstance(pose, str):
                raise InputError(pose)
            if isinstance(pose, _Packed):
                pose = {POSE: np.frombuffer(bytes(pose.content), pose.dtype)}
            rows.append(pose)
        if not all(rows) or self.description["pose"] is None:
            return {}
        return self._stacked([{key: as_numpy(leaf) for key, leaf in row.items()} for row in rows])


def tracker_for(
    env: object,
    batch: tuple[int, ...],
    find: FindSimulators = simulators_of,
    pool_in: Callable[[Any], Pool | None] = pool_of,
    **traits: bool,
) -> Callable[[State | None, bool], Tracker]:
    """A ``Source.track`` that doesn't keep the env alive. ``traits`` go to ``LocalTracker``."""
    reference = weakref.ref(env)

    @functools.cache
    def track(state: State | None, keeps_replay: bool) -> Tracker:
        simulators = find(reference())
        pool = pool_in(simulators[0].base) if keeps_replay and len(simulators) == 1 else None
        if pool and len(pool.processes) == np.prod(batch) and (mailboxes := install(pool, state)):
            return WorkerTracker(mailboxes, simulators[0], batch)
        return LocalTracker(
            simulators, batch, state, keeps_replay, in_other_processes=bool(pool), **traits
        )

    return track
