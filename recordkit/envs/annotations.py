"""``annotate(env, ...)`` and ``label(env, ...)``, which find the recorders under any wrappers."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from recordkit._base.arrays import Value, as_numpy, own_copy
from recordkit._base.dtypes import Array, Key
from recordkit._base.values import is_tensor
from recordkit.envs.leaves import for_each_env, value_leaves
from recordkit.errors import InputError
from recordkit.replay.layers import layers
from recordkit.sinks.episodes.tape import EpisodeTape
from recordkit.store.labels import Changes, Label, checked_labels
from recordkit.tape.context import EnvContext
from recordkit.tape.source import RESERVED, Row

# The attributes in which the libraries' vector envs keep the list of their sub-envs.
_SUB_ENVS = ("envs", "_envs", "workers")
# The way down to a sub-env: for each vector env around it, its index and the number of sub-envs.
SubEnvPath = tuple[tuple[int, int], ...]
Target = tuple[EnvContext, SubEnvPath]


def annotate(env: object, /, **values: object) -> None:
    """Store the policy's own values, such as a log-probability, with the env's next step.

    Args:
        env: a recorded env under any wrappers, or a ``LoopRecorder``.
        **values: numbers, arrays or tensors on any device, or dicts of them. Each is copied now,
            and stored under its name. For a vector env, the first axis runs over the sub-envs.
    """
    leaves = dict(value_leaves(values))
    for context, own_values in _values_by_context(_targets(env, "annotate()"), leaves):
        context.annotate({key: _checked(context, key, value) for key, value in own_values.items()})


class Annotator:
    """``annotate`` for a trainer's integration, which looks for the env's recorders only once.

    The user cannot choose the values' names, so a name that the env also uses gets the prefix
    ``policy_``. ``caller`` names the integration in error messages.
    """

    def __init__(self, env: object, caller: str) -> None:
        self._targets = _targets(env, caller)
        self._env_names: set[str] = set()
        for context, _ in self._targets:
            self._env_names.update(key[0] for key in context.source.observation_keys)
            for recorder in context.recorders:
                self._env_names.update(key[0] for key in recorder.selection.info_keys)

    def annotate(self, values: Mapping[str, Array]) -> None:
        """Annotate the next step. Each value has a row for each sub-env.

        The values are not copied, so they must not change until that step is over.
        """
        leaves: Row = {
            (f"policy_{name}" if name in self._env_names else name,): value
            for name, value in values.items()
        }
        for context, own_values in _values_by_context(self._targets, leaves) if leaves else ():
            context.annotate(own_values)


def label(env: object, /, envs: Value | ArrayLike | None = None, **labels: Label | None) -> None:
    """Attach labels to the running episode, or to the one that has just ended, until the reset.

    Args:
        env: a recorded env under any wrappers, or a ``LoopRecorder``.
        envs: the sub-envs whose episodes to label, as indices or a mask. By default all.
        **labels: the labels by name. Each is text, a number or a bool, as for ``Episode.label``.
    """
    if not _label(env, envs, checked_labels(labels)):
        raise InputError(
            f"This {type(env).__name__} has no recorder of episodes in this process that label() "
            "can reach. Pass the env that record() returned, or a wrapper of it, after its first "
            "reset. If its sub-envs run in other processes, call record() on the whole batch."
        )


def _label(env: object, envs: Value | ArrayLike | None, labels: Changes) -> bool:
    """Label the episodes of these sub-envs, and return whether all of them have a recorder."""
    contexts, sub_envs = _contexts_and_sub_envs(env)
    recorders = [recorder for context in contexts for recorder in context.recorders]
    all_tapes = [tape for recorder in recorders for tape in recorder.tapes]
    tapes = [tape for tape in all_tapes if isinstance(tape, EpisodeTape)]
    for tape in tapes:
        tape.label(_mask(envs, tape.lanes.total), labels)
    if tapes or not sub_envs:
        return bool(tapes)
    chosen = itertools.compress(sub_envs, _mask(envs, len(sub_envs)))
    were_labelled = [_label(sub_env, None, labels) for sub_env in chosen]
    return all(were_labelled)


def _mask(envs: Value | ArrayLike | None, count: int) -> Array:
    mask = np.full(count, envs is None)
    index = as_numpy(envs) if is_tensor(envs) else np.asarray([] if envs is None else envs)
    try:
        mask[index.reshape(-1) if index.size else []] = True
    except IndexError:
        raise InputError(
            f"envs must be indices or a mask of {count} sub-envs, got {envs!r}."
        ) from None
    return mask


def _contexts_and_sub_envs(env: object) -> tuple[set[EnvContext], list[object]]:
    """The contexts of an env and of what it wraps, and its sub-envs if they are in this process."""
    chain = list(layers(env))
    attributes = getattr(chain[-1], "__dict__", {})
    lists = (attributes[name] for name in _SUB_ENVS if isinstance(attributes.get(name), list))
    return set(filter(None, map(EnvContext.find, chain))), next(lists, [])


def _targets(env: object, caller: str) -> list[Target]:
    if targets := list(_find_targets(env, ())):
        return targets
    raise InputError(
        f"This {env.__class__.__name__} has no recorder in this process that {caller} can reach. "
        "Use the env that record() returned, or a wrapper of it, after its first reset. If its "
        "sub-envs run in other processes, call record() on the whole batch."
    )


def _find_targets(env: object, path: SubEnvPath) -> Iterator[Target]:
    contexts, sub_envs = _contexts_and_sub_envs(env)
    yield from ((context, path) for context in contexts)
    for index, sub_env in enumerate(() if contexts else sub_envs):
        yield from _find_targets(sub_env, (*path, (index, len(sub_envs))))


def _values_by_context(targets: Sequence[Target], leaves: Row) -> Iterator[tuple[EnvContext, Row]]:
    """Yield each context with the part of the values that belongs to its sub-env."""
    for context, path in targets:
        own_values = leaves
        for index, count in path:
            own_values = {
                key: for_each_env(value, (count,))[index] for key, value in own_values.items()
            }
        yield context, own_values


def _checked(context: EnvContext, key: Key, value: object) -> Value:
    """Return a copy of an annotation, or raise if its name is taken or its shape is wrong."""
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
