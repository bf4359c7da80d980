"""``annotate(env, ...)``."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from recordkit._util.dtypes import Key
from recordkit.adapters.leaves import for_each_env, own_copy, value_leaves
from recordkit.errors import InputError
from recordkit.pipeline.source import RESERVED
from recordkit.pipeline.tape import Tape

# What the libraries' wrappers call the env that they wrap, and their batches the list of sub-envs.
_WRAPPED = frozenset(
    ("_recordkit", "env", "_env", "venv", "_venv", "base_env", "aec_env", "_environment", "gym_env")
)
_SUB_ENVS = ("envs", "_envs")


def annotate(env: Any, /, **values: Any) -> None:
    """Store the policy's own values with the next step, beside its action.

    Args:
        env: a recorded env under any wrappers, or a ``LoopRecorder``.
        **values: numbers, arrays or tensors on any device, or dicts of them. Each is copied now,
            and becomes a key of that name. For a batch, the first axis is the sub-envs'.
    """
    leaves = dict(value_leaves(values, (), is_batched=True))
    if not _give(env, leaves):
        raise InputError(
            f"This {type(env).__name__} has no recorder in this process that annotate() can reach. "
            "Pass the env that record() returned, or a wrapper of it, after its first reset. If "
            "its sub-envs run in other processes, call record() on the whole batch."
        )


def _give(env: Any, leaves: Mapping[Key, Any]) -> bool:
    layers = list(_layers(env))
    tapes = set(filter(None, map(Tape.find, layers)))
    for tape in tapes:
        tape.annotate({key: _checked(tape, key, value) for key, value in leaves.items()})
    own = getattr(layers[-1], "__dict__", {})
    subs: list[Any] = next((own[name] for name in _SUB_ENVS if isinstance(own.get(name), list)), [])
    if tapes or not subs:
        return bool(tapes)
    batched = {key: for_each_env(value, (len(subs),)) for key, value in leaves.items()}
    shares = ({key: value[index] for key, value in batched.items()} for index in range(len(subs)))
    return any([_give(sub, share) for sub, share in zip(subs, shares, strict=True)])  # noqa: C419


def _layers(env: Any) -> Iterator[Any]:
    """By their own attributes, since a wrapper may pass any other name on, or to a worker."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        own = getattr(env, "__dict__", {})
        own = own | own["_modules"] if "_modules" in own else own  # As a torch module has.
        env = next((own[name] for name in own if name in _WRAPPED and own[name] is not None), None)


def _checked(tape: Tape, key: Key, value: Any) -> Any:
    batch, name = tape.source.batch, key[0]
    is_observed = any(each[0] == name for each in tape.source.observation_keys)
    if name in RESERVED or name in tape.outputs_seen or is_observed:
        raise InputError(f"The env's steps have a key {name!r} already. Annotate under another.")
    shape = tuple(getattr(value, "shape", ()))
    if shape and shape[: len(batch)] != batch:
        raise InputError(
            f"{name!r} has shape {list(shape)}, but it must have a value for each sub-env: a shape "
            f"that begins with {list(batch)}."
        )
    # Python's numbers have no dtype of their own, and one often starts as the int 0.
    return for_each_env(float(value) if type(value) is int else own_copy(value), batch)
