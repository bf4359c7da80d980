"""``annotate(env, ...)`` and ``label(env, ...)``, which find the recorders under any wrappers."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from recordkit._base.arrays import as_numpy, own_copy
from recordkit._base.dtypes import Array, Key
from recordkit._base.values import is_tensor
from recordkit.envs.leaves import for_each_env, value_leaves
from recordkit.errors import InputError
from recordkit.replay.layers import layers
from recordkit.sinks.episodes.tape import EpisodeTape
from recordkit.store.labels import Changes, Label, checked_labels
from recordkit.tape.context import EnvContext
from recordkit.tape.source import RESERVED, Row

# What the libraries' batches call the list of their sub-envs.
_SUB_ENVS = ("envs", "_envs", "workers")
# The way down to a sub-env: in each batch, its index and the number of sub-envs.
Path = tuple[tuple[int, int], ...]
Target = tuple[EnvContext, Path]


def annotate(env: Any, /, **values: Any) -> None:
    """Store the policy's own values with the next step, beside its action.

    Args:
        env: a recorded env under any wrappers, or a ``LoopRecorder``.
        **values: numbers, arrays or tensors on any device, or dicts of them. Each is copied now,
            and becomes a key of that name. For a batch, the first axis is the sub-envs'.
    """
    leaves = dict(value_leaves(values))
    for context, share in _shares(_targets(env, "annotate()"), leaves):
        context.annotate({key: _checked(context, key, value) for key, value in share.items()})


class Annotator:
    """``annotate`` for a trainer's integration, named ``caller``. It finds the recorders once.

    The user cannot choose its names, so one that the env has taken gets the prefix ``policy_``.
    """

    def __init__(self, env: Any, caller: str) -> None:
        self._targets = _targets(env, caller)
        self._taken: set[str] = set()
        for context, _ in self._targets:
            entries = (key for it in context.recorders for key in it.selection.info_keys)
            self._taken.update(key[0] for key in (*context.source.observation_keys, *entries))

    def give(self, values: Mapping[str, Array]) -> None:
        """Each value has a row for each sub-env, and must not change until the step is over."""
        leaves: Row = {
            (f"policy_{name}" if name in self._taken else name,): value
            for name, value in values.items()
        }
        for context, share in _shares(self._targets, leaves) if leaves else ():
            context.annotate(share)


def label(env: Any, /, envs: Any = None, **labels: Label | None) -> None:
    """Label the running episode. One that has just ended still counts, until the env is reset.

    Args:
        env: a recorded env under any wrappers, or a ``LoopRecorder``.
        envs: the sub-envs whose episodes are meant, as indices or a mask. By default all.
        **labels: each is text, a number or a bool, as for ``Episode.label``.
    """
    if not _label(env, envs, checked_labels(labels)):
        raise InputError(
            f"This {type(env).__name__} has no recorder of episodes in this process that label() "
            "can reach. Pass the env that record() returned, or a wrapper of it, after its first "
            "reset. If its sub-envs run in other processes, call record() on the whole batch."
        )


def _label(env: Any, envs: Any, labels: Changes) -> bool:
    contexts, subs = _reach(env)
    recorders = [recorder for context in contexts for recorder in context.recorders]
    tapes = [it for recorder in recorders for it in recorder.tapes if isinstance(it, EpisodeTape)]
    for tape in tapes:
        tape.label(_mask(envs, tape.lanes.total), labels)
    if tapes or not subs:
        return bool(tapes)
    chosen = _mask(envs, len(subs))
    return all([_label(sub, None, labels) for sub in itertools.compress(subs, chosen)])  # noqa: C419


def _mask(envs: Any, count: int) -> Array:
    mask = np.full(count, envs is None)
    given = as_numpy(envs) if is_tensor(envs) else np.asarray([] if envs is None else envs)
    try:
        mask[given.reshape(-1) if given.size else []] = True
    except IndexError:
        raise InputError(
            f"envs must be indices or a mask of {count} sub-envs, got {envs!r}."
        ) from None
    return mask


def _reach(env: Any) -> tuple[set[EnvContext], list[Any]]:
    """The contexts of an env and of what it wraps, and its sub-envs if they are in this process."""
    chain = list(layers(env))
    own = getattr(chain[-1], "__dict__", {})
    subs: list[Any] = next((own[name] for name in _SUB_ENVS if isinstance(own.get(name), list)), [])
    return set(filter(None, map(EnvContext.find, chain))), subs


def _targets(env: Any, caller: str) -> list[Target]:
    if targets := list(_find_targets(env, ())):
        return targets
    raise InputError(
        f"This {env.__class__.__name__} has no recorder in this process that {caller} can reach. "
        "Use the env that record() returned, or a wrapper of it, after its first reset. If its "
        "sub-envs run in other processes, call record() on the whole batch."
    )


def _find_targets(env: Any, path: Path) -> Iterator[Target]:
    contexts, subs = _reach(env)
    yield from ((context, path) for context in contexts)
    for index, sub in enumerate(() if contexts else subs):
        yield from _find_targets(sub, (*path, (index, len(subs))))


def _shares(targets: Sequence[Target], leaves: Row) -> Iterator[tuple[EnvContext, Row]]:
    """Each context, with its own sub-env's part of the values."""
    for context, path in targets:
        share = leaves
        for index, count in path:
            share = {key: for_each_env(value, (count,))[index] for key, value in share.items()}
        yield context, share


def _checked(context: EnvContext, key: Key, value: Any) -> Any:
    batch, name = context.source.batch, key[0]
    outputs = (*context.source.observation_keys, *context.outputs_seen)
    if name in RESERVED or name in map(operator.itemgetter(0), outputs):
        raise InputError(f"The env's steps have a key {name!r} already. Annotate under another.")
    shape = tuple(getattr(value, "shape", ()))
    if shape and shape[: len(batch)] != batch:
        raise InputError(
            f"{name!r} has shape {list(shape)}, but it must have a value for each sub-env: a shape "
            f"that begins with {list(batch)}."
        )
    return for_each_env(own_copy(value), batch)
