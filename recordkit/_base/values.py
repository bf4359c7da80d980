"""Validates and converts what users log. Torch is recognised here, but never imported."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import numbers
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, key_name, standard
from recordkit._secrets import without_secrets
from recordkit.errors import InputError


def is_instance(value: object, module: str, name: str) -> bool:
    """``isinstance`` with no import: a library that isn't loaded cannot have made the value."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and isinstance(value, cls)


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def as_name(name: object) -> str:
    if isinstance(name, tuple) and name and all(isinstance(part, str) for part in name):
        return key_name(name)
    if not isinstance(name, str) or not name:
        raise InputError(f"A name must be a non-empty string, got {name!r}.")
    return name


def as_step(step: object) -> int | None:
    if step is None or (type(step) is int and abs(step) < 2**63):
        return step
    try:
        number = step.item() if hasattr(step, "item") else step
        if isinstance(number, numbers.Real) and int(number) == number and abs(int(number)) < 2**63:  # type: ignore[call-overload]
            return int(number)  # type: ignore[call-overload,no-any-return]
    except (ValueError, RuntimeError, OverflowError):
        pass
    raise InputError(f"step must be a whole number, got {step!r}.")


def as_array(name: str, value: Any) -> Array:
    """A numeric array on the host, with the same values."""
    if is_tensor(value):
        tensor = value.detach().cpu()
        try:
            return np.asarray(tensor.numpy(force=True))
        except TypeError:  # bfloat16 and float8, all of whose values float32 has.
            return np.asarray(tensor.float().numpy())
    try:
        if isinstance(value, list | tuple) and any(map(is_tensor, value)):
            value = [as_array(name, item) for item in value]
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name!r} is not an array of numbers: {error}") from error
    array = array.astype(standard(array.dtype), copy=False)
    if array.dtype.kind not in "biufc":
        raise InputError(
            f"{name!r} must be numeric, got {type(value).__name__} {str(value)[:40]!r}. "
            "Log text with log_str."
        )
    return array


def as_scalar(name: str, value: Any) -> float:
    """One real number. An integer stays an ``int``, for loggers that tell it from a float."""
    if isinstance(value, float | int):
        return value if type(value) is int and abs(value) < 2**63 else float(value)
    if is_tensor(value) and value.numel() == 1 and not value.is_complex():
        return as_scalar(name, value.item())
    array = as_array(name, value)
    if array.size != 1 or array.dtype.kind == "c":
        raise InputError(
            f"{name!r} must be one real number, got {array.dtype} of shape {list(array.shape)}. "
            "Use log_metrics for one curve per element, or log_array or log_histogram."
        )
    number = array.item()
    return as_scalar(name, number) if type(number) is int else float(number)


def flatten(tree: Any, separator: str, prefix: str = "") -> dict[str, Any]:
    """The leaves of nested dicts and TensorDicts, by joined name."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if type(key) is not str:
            key = separator.join(map(str, key)) if isinstance(key, tuple) else str(key)
        name = prefix + key
        is_branch = type(value) is not float and (
            isinstance(value, Mapping) or is_instance(value, "tensordict", "TensorDictBase")
        )
        leaves = flatten(value, separator, name + separator) if is_branch else {name: value}
        if not flat.keys().isdisjoint(leaves):
            clash = next(leaf for leaf in leaves if leaf in flat)
            raise InputError(f"Two entries are both called {clash!r} once flattened. Rename one.")
        flat |= leaves
    return flat


def to_host(values: dict[str, Any]) -> dict[str, Any]:
    """Bring every device tensor to the host, waiting once per device and not once per tensor."""
    torch = sys.modules.get("torch")
    if torch is None:
        return values
    by_device: dict[object, dict[str, Any]] = {}
    for name, value in values.items():
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            by_device.setdefault(value.device, {})[name] = value.detach()
    moved = {}
    for tensors in by_device.values():
        # As bytes, so that one copy serves all dtypes. The widest go first, which keeps alignment.
        names = sorted(tensors, key=lambda name: -tensors[name].element_size())
        flats = [tensors[name].contiguous().view(-1) for name in names]
        # contiguous() leaves a single element its old stride, and view() would refuse that.
        parts = [flat.as_strided(flat.shape, [1]).view(torch.uint8) for flat in flats]
        pieces = torch.cat(parts).cpu().split([len(part) for part in parts])
        for name, piece in zip(names, pieces, strict=True):
            moved[name] = piece.view(tensors[name].dtype).reshape(tensors[name].shape)
    return values | moved if moved else values


def as_hparams(config: object) -> dict[str, Any]:
    """A dict, dataclass, Namespace or OmegaConf config as nested dicts of JSON values and tuples.

    Passwords and keys are hidden.
    """
    plain = without_secrets(_plain(config))
    if not isinstance(plain, dict):
        raise InputError(
            "log_hparams takes a dict, a dataclass, an argparse Namespace or an OmegaConf config; "
            f"got {type(config).__name__}."
        )
    return plain


def merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: merged(old.get(key), value) for key, value in new.items()}


def _plain(value: Any) -> object:
    if is_instance(value, "omegaconf", "Container"):
        value = sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=True)
    elif isinstance(value, argparse.Namespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        # A named tuple's secrets are known by its field names, which a plain tuple loses.
        items = without_secrets(value) if hasattr(value, "_fields") else value
        return (list if isinstance(value, list) else tuple)(map(_plain, items))
    if isinstance(value, set | frozenset):  # Its order differs from one process to the next.
        return sorted(map(_plain, value), key=repr)
    if isinstance(value, enum.Enum):
        return value.name
    if is_tensor(value) or isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
