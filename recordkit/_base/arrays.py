"""What numpy arrays and torch tensors have in common. Torch is imported only for a tensor."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from recordkit._base.dtypes import Array, name_of, numpy_dtype
from recordkit._base.values import is_tensor

if TYPE_CHECKING:
    import torch

# A numpy array, or a tensor on any device.
Value = Any


class Form(NamedTuple):
    """A value's shape, the name of its dtype, and its device, which is ``None`` for the host."""

    shape: tuple[int, ...]
    dtype: str
    device: torch.device | None = None

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.dtype)


def device_of(value: Value) -> torch.device | None:
    """The device that a read of ``value`` would have to wait for, if any."""
    return None if getattr(value, "is_cpu", True) else value.device


def dtype_name(value: Value) -> str:
    return str(value.dtype).removeprefix("torch.") if is_tensor(value) else name_of(value.dtype)


def form_of(value: Value) -> Form:
    return Form(tuple(value.shape), dtype_name(value), device_of(value))


def as_value(value: object) -> Value:
    return value if is_tensor(value) else np.asarray(value)


def as_numpy(value: Value) -> Array:
    """The value as a numpy array: a view if it is on the host, or else a copy, which waits."""
    if isinstance(value, np.ndarray):
        return value
    try:
        return value.numpy(force=True)  # type: ignore[no-any-return]
    except TypeError:  # numpy has no such dtype of its own, so the bits are passed on.
        import torch

        integer_dtype = getattr(torch, f"int{8 * value.element_size()}")
        bits = value.detach().resolve_conj().resolve_neg().view(integer_dtype)
        return bits.numpy(force=True).view(numpy_dtype(dtype_name(value)))  # type: ignore[no-any-return]


def as_tensor(value: object) -> torch.Tensor:
    """A tensor that shares an array's memory, unless that is read-only or has negative strides."""
    import torch

    if isinstance(value, torch.Tensor):
        return value
    array = np.asarray(value)
    if not array.flags.writeable or any(stride < 0 for stride in array.strides):
        array = array.copy()
    return torch.from_numpy(array)


def without_waiting(value: Value) -> Value:
    """A numpy array if the value is on the host, and else the tensor itself."""
    return as_numpy(value) if device_of(value) is None else value


def own_copy(value: Any) -> Any:
    """A copy that the env cannot change. A number is immutable, and is returned as it is."""
    if type(value) is np.ndarray:
        return value.copy()
    if isinstance(value, np.generic | int | float):
        return value
    if isinstance(value, Mapping):
        return {name: own_copy(inner) for name, inner in value.items()}
    if type(value) is tuple:
        return tuple(map(own_copy, value))
    return value.detach().clone() if is_tensor(value) else copy.deepcopy(value)


def stack(values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0][None]
    if not is_tensor(values[0]):
        return np.stack(values)
    import torch

    return torch.stack(list(values))
