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
from recordkit._base.dtypes import Array, Key
from recordkit.errors import InputError
from recordkit.replay import recipes
from recordkit.replay.hooks import hook
from recordkit.replay.poses import State
from recordkit.replay.tracking import (
    Find,
    LocalTracker,
    Pose,
    Tracker,
    WrappedSimulator,
    simulators_of,
)
from recordkit.store.format import POSE

_SHARED_MEMORY = "/dev/shm"
_LENGTH_BYTES = 8
# By the processes of a pool, and what it keeps.
_INSTALLED: dict[Any, list[_Mailbox]] = {}


class Pool(NamedTuple):
    """A batch's processes, in the order of its sub-envs.

    ``send`` gives each worker one object, as the name of an attribute to ask about. ``find`` is for
    the env in a worker, and ``seeds_apart`` as for a tracker.
    """

    owner: Any
    processes: Sequence[Any]
    send: Callable[[Any], object]
    find: Find = simulators_of
    seeds_apart: bool = False


def pool_of(base: Any) -> Pool | None:
    """That of Gymnasium's ``AsyncVectorEnv``, or of Stable-Baselines3's ``SubprocVecEnv``."""
    own = getattr(base, "__dict__", {})
    if "processes" in own and "parent_pipes" in own:
        return Pool(base, base.processes, functools.partial(base.call, "has_wrapper_attr"))
    if "processes" in own and "remotes" in own and hasattr(base, "has_attr"):
        return Pool(base, base.processes, base.has_attr)
    return None


class _Slot:
    """One value that a worker writes and its parent reads, never at the same time."""

    def __init__(self, path: Path, mode: str) -> None:
        self._file = path.open(mode, buffering=0)
        weakref.finalize(self, self._file.close)
        self._map: Any = b""

    def write(self, value: Any) -> None:
        content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        if (size := _LENGTH_BYTES + len(content)) > len(self._map):
            self._file.seek(0, os.SEEK_END)
            self._file.write(bytes(size + 4096))  # A hole in a full disk would be a crash later.
            self._map = mmap.mmap(self._file.fileno(), 0)
        self._map[:size] = size.to_bytes(_LENGTH_BYTES) + content

    def read(self) -> Any:
        if not self._map or (size := int.from_bytes(self._map[:_LENGTH_BYTES])) > len(self._map):
            self._map = mmap.mmap(self._file.fileno(), 0)
            size = int.from_bytes(self._map[:_LENGTH_BYTES])
        return pickle.loads(self._map[_LENGTH_BYTES:size])


class _Mailbox:
    """What one worker says: ``about`` its env once, its ``start`` at a reset, and each ``call``."""

    def __init__(self, folder: str, pid: int, mode: str) -> None:
        paths = (Path(folder, f"{pid}.{name}") for name in ("call", "start", "about"))
        self.call, self.start, self.about = (_Slot(path, mode) for path in paths)


class _Reporter:
    """The worker's side. It takes the calls of the worker's env, and must never make one fail."""

    def __init__(self, env: Any, mailbox: _Mailbox, tracker: LocalTracker) -> None:
        self._mailbox, self._tracker = mailbox, tracker
        self._pose: Any = None
        self._starts = self._sent_models = 0
        self._start: Any = None
        self._has_stepped = False
        self._read_pose = tracker.pose
        tracker.watch()
        tracker.on_joining()
        self._report(is_reset=False)
        hook(env, "step", self._step), hook(env, "reset", self._reset)

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._tracker.before_step()
        result = step(*args, **kwargs)
        self._tracker.after_step()
        self._report(is_reset=False)
        self._has_stepped = True
        return result

    def _reset(self, reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = reset(*args, **kwargs)
        self._tracker.on_resets(None)
        self._report(is_reset=True)
        self._has_stepped = False
        return result

    def _report(self, is_reset: bool) -> None:
        tracker, last_pose = self._tracker, self._pose if is_reset and self._has_stepped else None
        try:
            self._pose = tracker.pose_as_bytes()
        except Exception as error:  # As before the env's first reset.
            self._pose = str(error) if isinstance(error, InputError) else None
        start = None if tracker.starts is None else tracker.starts.item()
        if start is not self._start or len(tracker.models) > self._sent_models:
            names = list(tracker.models)[self._sent_models :]
            self._start, self._starts, self._sent_models = (
                start,
                self._starts + 1,
                len(tracker.models),
            )
            models = {name: tracker.models[name]() for name in names}
            self._mailbox.start.write((start, tracker.amended.item(), models))
        resets, note = tracker.simulator_resets, tracker.notes.item()
        self._mailbox.call.write((self._starts, resets, self._pose, last_pose, note))


def _install(folder: str, settings: bytes) -> str:
    """It runs as the worker's loop reads a request, and that loop calls its env ``env``."""
    with contextlib.suppress(Exception):  # The parent sees that there is no mailbox.
        frames = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe(1)))
        env = next(names["env"] for names in frames if "env" in names)
        find, state, seeds_apart = pickle.loads(settings)
        tracker = LocalTracker(find(env), (), state, seeds_apart=seeds_apart)
        mailbox = _Mailbox(folder, os.getpid(), "x+b")
        _Reporter(env, mailbox, tracker)
        about = tracker.description, tracker.names, tracker.starts is not None, tracker.renders
        mailbox.about.write((*about, mailbox.start.read()[2] if tracker.models else {}))
    return "render"


class _Installer(NamedTuple):
    folder: str
    settings: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _install, (self.folder, self.settings)


def install(pool: Pool, state: State | None) -> list[_Mailbox]:
    """A mailbox for each worker, or none if any of them cannot be followed."""
    pids = tuple(process.pid for process in pool.processes)
    if (pids, state) not in _INSTALLED:
        _INSTALLED[pids, state] = []
        weakref.finalize(pool.owner, _INSTALLED.pop, (pids, state))
        place = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None
        folder = tempfile.mkdtemp(prefix="recordkit-workers-", dir=place)
        try:
            pool.send(_Installer(folder, cloudpickle.dumps((pool.find, state, pool.seeds_apart))))
            if all(os.path.getsize(os.path.join(folder, f"{pid}.about")) for pid in pids):
                _INSTALLED[pids, state] = [_Mailbox(folder, pid, "r+b") for pid in pids]
        except FileNotFoundError:
            pass
        finally:
            shutil.rmtree(folder, ignore_errors=True)  # Open files outlive their names.
    return _INSTALLED[pids, state]


class WorkerTracker(Tracker):
    """The parent's side. ``around`` has the wrappers around the pool."""

    is_checked_after_steps = True

    def __init__(
        self, mailboxes: list[_Mailbox], around: WrappedSimulator, batch: tuple[int, ...]
    ) -> None:
        super().__init__(batch)
        self._mailboxes = mailboxes
        descriptions, names, has_starts, renders, models = zip(
            *(it.about.read() for it in mailboxes), strict=True
        )
        for found in models:
            self._add_models(found)
        self.renders = all(renders)
        own = [it["recipes"][0] for it in descriptions if it["recipes"]]
        kinds = {it["pose"] for it in descriptions}
        self._describe(
            [recipes.within(recipe, around.outer, around.repeat) for recipe in own]
            if len(own) == len(mailboxes)
            else [],
            kinds.pop() if len(kinds) == 1 else None,
            names[0] if names[1:] == names[:-1] else {},
        )
        if all(has_starts):
            self._keep_starts(may_hide_resets=True)
        self._serials, self._resets = [0] * len(mailboxes), [0] * len(mailboxes)
        self._poses: list[Any] = []
        self._last_poses: list[Any] = []
        self._refresh(is_in_step=False)

    def _add_models(self, contents: dict[str, bytes]) -> None:
        new = contents.keys() - self.models.keys()
        self.models.update({name: functools.partial(bytes, contents[name]) for name in new})

    def _refresh(self, is_in_step: bool) -> None:
        serials, resets, poses, last_poses, notes = zip(
            *[it.call.read() for it in self._mailboxes], strict=True
        )
        self._poses, self._last_poses = list(poses), list(last_poses)
        if self.has_notes or any(notes):
            self.has_notes, self.notes.flat[:] = True, np.array(notes, object)
        if list(serials) == self._serials:
            return
        for lane, mailbox in enumerate(self._mailboxes):
            if serials[lane] != self._serials[lane] and self.starts is not None:
                self.starts.flat[lane], self.amended.flat[lane], models = mailbox.start.read()
                self.has_notes |= bool(self.amended.flat[lane])
                self._add_models(models)
            if is_in_step and resets[lane] != self._resets[lane] and self.reset_counts is not None:
                self.reset_counts.flat[lane] += 1
        self._serials, self._resets = list(serials), list(resets)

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

    def pose_reader(
        self, may_be_bytes: bool
    ) -> tuple[Callable[[], Any], dict[Key, tuple[Any, ...]]]:
        if may_be_bytes and POSE in self.pose() and self.description["pose"] != "state":
            return lambda: b"".join([pose[1] for pose in self._poses]), {POSE: ()}
        return super().pose_reader(may_be_bytes)

    def keep_last_poses(self) -> None:
        self.keeps_last_poses = True

    def last_pose(self) -> tuple[Pose, Array] | None:
        if (any_pose := next(filter(None, self._last_poses), None)) is None:
            return None
        has_one = np.array([*map(bool, self._last_poses)]).reshape(self._batch)
        return self._joined([pose or any_pose for pose in self._last_poses]), has_one

    def _joined(self, poses: list[Any]) -> Pose:
        if errors := [pose for pose in poses if isinstance(pose, str)]:
            raise InputError(errors[0])
        if not all(poses) or self.description["pose"] is None:
            return {}
        rows = [it if isinstance(it, dict) else {POSE: np.frombuffer(it[1], it[0])} for it in poses]
        return self._stacked([{key: as_numpy(leaf) for key, leaf in row.items()} for row in rows])


def tracker_for(
    env: Any,
    batch: tuple[int, ...],
    find: Find = simulators_of,
    pool_in: Callable[[Any], Pool | None] = pool_of,
    **traits: bool,
) -> Callable[[State | None, bool], Tracker]:
    """A ``Source.track`` that doesn't keep the env alive."""
    reference = weakref.ref(env)

    @functools.cache
    def track(state: State | None, keeps_replay: bool) -> Tracker:
        simulators = find(reference())
        pool = pool_in(simulators[0].base) if keeps_replay and len(simulators) == 1 else None
        if pool and len(pool.processes) == np.prod(batch) and (mailboxes := install(pool, state)):
            return WorkerTracker(mailboxes, simulators[0], batch)
        return LocalTracker(simulators, batch, state, keeps_replay, is_apart=bool(pool), **traits)

    return track
