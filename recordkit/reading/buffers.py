"""A recording in a TorchRL replay buffer: as a storage over its files, or as a copy."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import LazyMemmapStorage, ReplayBuffer, TensorStorage

from recordkit._base.dtypes import FLAGS, Array, Key, KeySpelling, as_key, key_name
from recordkit.errors import InputError, warn
from recordkit.reading.transitions import Batch, Entry, Transitions, checked_positions


def _refuse_writing(*args: object, **kwargs: object) -> NoReturn:
    raise InputError(
        "This storage is read-only, since it is the recording's own files. For a buffer that can "
        "be changed, use to_replay_buffer()."
    )


class FileStorage(TensorStorage):
    """A read-only TorchRL storage that reads each batch from a recording's files.

    It derives from ``TensorStorage`` so that a ``ReplayBuffer`` returns each batch as it is.
    """

    set = _empty = _max_size_along_dim0 = _refuse_writing
    # In a storage that is full, samplers let a trajectory wrap around the end.
    _is_full = False

    def __init__(self, transitions: Transitions) -> None:
        super().__init__(None, len(transitions.index))
        self.initialized = True
        self._transitions, self._all = transitions, _AllSteps(transitions)
        self._latest: tuple[bytes, Batch] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return FileStorage, (self._transitions,)

    def __len__(self) -> int:
        return int(self.max_size)

    def __repr__(self) -> str:
        return f"FileStorage(steps={len(self)}, keys={list(map(key_name, self._transitions.keys))})"

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self.max_size])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple) and len(index) == 1 and getattr(index[0], "ndim", 0) == 1:
            # ``SliceSampler`` indexes like this to read only a batch's done flags.
            positions = checked_positions(index[0], len(self))
            return _LazySteps(self._transitions, self._batch(positions))
        return self.get(index)

    def _batch(self, positions: Array) -> Batch:
        """The batch at these positions. The latest is kept: ``SliceSampler`` asks twice."""
        latest, asked = self._latest, positions.tobytes()
        if latest is None or latest[0] != asked:
            latest = self._latest = asked, self._transitions.batch(positions.copy())
        return latest[1]

    def get(self, index: Any) -> Any:
        if isinstance(index, str) or (isinstance(index, tuple) and isinstance(index[0], str)):
            return self._all[index]
        if isinstance(index, tuple) and len(index) == 1:
            index = index[0]
        if isinstance(index, slice):
            if index == slice(None):
                return self._all
            index = np.arange(*index.indices(len(self)))
        positions = checked_positions(index, len(self))
        steps = self._transitions.tensordict(self._batch(positions.reshape(-1)))
        if positions.ndim == 1:
            return steps
        return steps.reshape(positions.shape) if positions.ndim else steps[0]

    # The steps stay in the files, so there is nothing to checkpoint and no memory to share.

    def state_dict(self) -> dict[str, object]:
        return {}

    def load_state_dict(self, *args: object, **kwargs: object) -> None:
        pass

    dumps = loads = load_state_dict

    def _content_leaves(self) -> list[torch.Tensor]:
        return []


class _LazySteps:
    """A stand-in for a tensordict of steps, which reads only the key that a sampler asks for.

    Any other use reads all the keys, and is passed on to the real tensordict.
    """

    set_ = set_at_ = update_ = __setitem__ = _refuse_writing

    def __init__(self, transitions: Transitions, batch: Batch) -> None:
        self._transitions, self._batch = transitions, batch

    def __len__(self) -> int:
        return len(self._batch)

    def __contains__(self, key: KeySpelling) -> bool:
        return self._transitions.value(self._transitions.batch(range(1)), as_key(key)) is not None

    def _read(self, key: Key) -> Entry | None:
        return self._transitions.value(self._batch, key)

    def _tensordict(self) -> TensorDictBase:
        return self._transitions.tensordict(self._batch)

    def get(self, key: KeySpelling, default: object = None) -> object:
        return default if (value := self._read(as_key(key))) is None else value

    def __getitem__(self, key: Any) -> object:
        parts = key if isinstance(key, tuple) else (key,)
        if not all(isinstance(part, str | tuple) for part in parts):
            return self._tensordict()[key]
        if (value := self.get(key)) is None:
            raise KeyError(f"This storage has no {key!r}.")
        return value

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._tensordict(), name)


class _AllSteps(_LazySteps):
    """The result of ``storage[:]``. It caches the ids and flags by which a sampler slices."""

    def __init__(self, transitions: Transitions) -> None:
        self._transitions = transitions
        self._kept: dict[Key, Entry | None] = {}

    def __len__(self) -> int:
        return len(self._transitions.index)

    def _tensordict(self) -> TensorDictBase:
        return self._transitions.tensordict(self._transitions.batch(range(len(self))))

    def _read(self, key: Key) -> Entry | None:
        value = self._kept[key] if key in self._kept else self._transitions.column(key)
        if key[-1] in FLAGS or key == self._transitions.trajectory_key:
            self._kept[key] = value
        return value


def fill_buffer(
    steps: Transitions,
    buffer: ReplayBuffer | None,
    needs_all_keys: bool,
    trajectory_key: KeySpelling,
) -> ReplayBuffer:
    """Copy the steps into a buffer, block by block, so that they needn't fit in memory."""
    if needs_all_keys and (absent := ", ".join(map(key_name, steps.absent_keys))):
        raise InputError(f"None of these episodes has {absent}. Leave it out of keys.")
    count, steps.trajectory_key = len(steps.index), as_key(trajectory_key)
    if buffer is None:
        buffer = ReplayBuffer(storage=LazyMemmapStorage(count))
    elif count > buffer.storage.max_size:
        warn(f"The buffer holds {buffer.storage.max_size:,} of the {count:,} steps: the last.")
    left_out = _fit_to(buffer.storage[:], steps) if len(buffer) else []
    for _, piece in steps.pieces(buffer.storage.max_size):
        buffer.extend(piece.exclude(*left_out))
    return buffer


def _fit_to(old_rows: TensorDictBase, steps: Transitions) -> list[Key]:
    """Make ``steps`` match the rows that a buffer has: the same masks, and new trajectory ids.

    Returns the keys that must not be added. Those are flags, which would be false in the earlier
    rows, and values that some steps lack. Zeros need no mask at a terminated step, but anywhere
    else they would pass for a value.
    """

    def holds(key: Key) -> bool:
        return old_rows.get(key, None) is not None

    if holds(steps.trajectory_key):
        steps.ids = steps.ids + int(old_rows[steps.trajectory_key].max()) + 1
    steps.marked = [key for key in steps.keys if holds(steps.mask_of(key))]
    lacking = steps.trajectories.lacking - steps.trajectories.lacking_terminal
    unmarked = [key for key in steps.keys if lacking[key] and key not in steps.marked]
    if names := ", ".join(map(key_name, filter(holds, unmarked))):
        raise InputError(
            f"Some steps lack {names}, and this buffer has no mask under 'present' to say which. "
            "Fill an empty buffer, which gets one, or choose episodes that have it at every step."
        )
    lacks_terminated = holds(("next", "done")) and not holds(("next", "terminated"))
    if lacks_terminated and not steps.trajectories.is_terminated.all():
        raise InputError(
            "This buffer has next/done but no next/terminated, so a loss would take a truncated "
            "episode for a terminated one. Add that key to its rows, or fill an empty buffer."
        )
    flags = [(*group, name) for group in steps.flag_shapes for name in FLAGS]
    return unmarked + [key for key in flags if not holds(key)]
