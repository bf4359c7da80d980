"""Translates resets and steps with Gymnasium's values, which may be nested, for a recorder.

A terminal observation or final info goes into the step's row, beside what the step returned. The
worker later puts it in its place.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from recordkit._base.arrays import Value, as_numpy, as_tensor, as_value, device_of, own_copy
from recordkit._base.dtypes import FLAGS, Key, key_name, spelled
from recordkit._base.values import is_tensor
from recordkit.envs.leaves import (
    Splitter,
    cameras_among,
    info_call,
    is_stored_unnamed,
    stored_entries,
)
from recordkit.envs.options import Setup
from recordkit.envs.rendering import Render
from recordkit.sinks.video.tape import ClipTape
from recordkit.tape.batch import FINAL, GIVEN
from recordkit.tape.context import EnvContext
from recordkit.tape.maker import Call, Leaf
from recordkit.tape.recorder import Recorder
from recordkit.tape.rows import as_numbers, for_all_envs
from recordkit.tape.source import (
    DONE,
    FLAG_KEYS,
    RESERVED,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Objects,
    Row,
    Source,
)

if TYPE_CHECKING:
    import torch
    from tensordict import TensorDict

# The arguments of a made step, and of a made reset.
_ACTION, _OBSERVATION, _REWARD, _TERMINATED, _TRUNCATED, _INFO, _FINAL = map(Leaf, range(7))
_RESET_OBSERVATION, _RESET_INFO = map(Leaf, range(2))
_MAX_INFO_NAMES = 4096
_FINAL_NAMES = ("final_obs", "final_observation")


def with_flags(source: Source, dtypes: Mapping[str, str]) -> Source:
    """Return a copy of ``source`` that has one reward and one set of flags, under TorchRL's keys.

    ``dtypes`` has the dtype that the env's spaces declare for each key, by the key's name.
    """
    return replace(
        source,
        done_keys=(DONE if source.ends_at_termination else TRUNCATED,),
        terminated_keys=(TERMINATED,),
        reward_keys=(REWARD,),
        action_keys=(("action",),),
        scalar_keys=frozenset((DONE, TERMINATED, TRUNCATED, REWARD, *FLAG_KEYS)),
        lacks_done=True,
        description=source.description | {"dtypes": {"reward": "float32", **dtypes}},
    )


class Feed:
    """The translator of an env's nested values into a recorder's rows.

    An adapter calls ``before_reset`` and ``reset``, or ``before_step`` and ``step``, around each of
    the env's calls. ``source`` needs only what the values cannot tell: the batch, the speed, and
    how the env renders and resets. ``info_entries`` are the entries of the info to store, by
    default the setup's. A success or a reward term is added to them when it first appears.
    """

    def __init__(
        self,
        recorder: Recorder,
        setup: Setup,
        context: EnvContext,
        source: Source,
        splitters: tuple[Splitter, Splitter],
        info_entries: Sequence[Key] | None = None,
    ) -> None:
        self.recorder = recorder
        self.source = context.source = source
        self.is_bound = False
        self.warns_if_unfilmed = True
        # False if the final observations that the env gives are known to be wrong.
        self.trusts_final = True
        # False if the env has moved on by the next call, and so may have written over its arrays.
        self.may_hold_observation = True
        self._setup = setup
        self._context = context
        self._observations, self._actions = splitters
        self._info_entries = setup.info_entries if info_entries is None else info_entries
        self._considered_names: set[object] = set()
        # The env's device, where masks stay because reading them would make the env wait.
        self._device: torch.device | None = None

    def bind(self, observation: object = None) -> None:
        """Describe the env to the recorder. An env without spaces needs its first observation."""
        source, observations, actions = self.source, self._observations, self._actions
        shapes = observations.shapes(observation)
        if source.batch and observation is not None:
            devices = (device_of(value) for _, value, _ in observations.split(observation))
            self._device = next(filter(None, devices), None)
        self.source = replace(
            with_flags(source, observations.dtypes | actions.dtypes),
            observation_keys=frozenset((*shapes, *FLAG_KEYS)),
            object_keys=observations.object_keys | actions.object_keys,
            cameras={**cameras_among(shapes), **source.cameras},
            resets_on_host=self._device is None,
        )
        self.recorder.bind(self.source, self._context)
        self.is_bound = True
        if self.warns_if_unfilmed:
            self._setup.say_what_can_be_watched(self.source)

    def start_rendering(self, render: Render) -> None:
        """From now on, film what ``render`` draws in place of any pictures that are observed."""
        self.source.render = render
        for tape in self.recorder.all_tapes if self.is_bound else ():
            if isinstance(tape, ClipTape):
                self.recorder.rebind(tape)

    def _as_mask(self, flags: Value) -> Value:
        """Return one bool for each sub-env, on the env's device if it has one."""
        if self._device is not None:
            return as_tensor(flags).to(self._device, non_blocking=True).reshape(-1) != 0
        return np.array(as_numpy(flags) if is_tensor(flags) else flags, bool).reshape(-1)

    def hold(self, observation: object) -> None:
        """Keep the env's latest observation, for a tape that joins before the next step."""
        recorder = self.recorder
        recorder.observation = observation if self.may_hold_observation else None
        if recorder.keeps_observation:
            recorder.observation = own_copy(observation)

    def _add_observation(self, call: Call, prefix: Key, observation: object, leaf: Leaf) -> Row:
        """Put an observation's values into ``call`` under ``prefix``, and return them by key."""
        observed = {}
        for key, value, place in self._observations.split(observation, leaf, empty=call.empty):
            observed[key] = value
            call.put((*prefix, *key), value, place)
        if not observed.keys() <= self.source.observation_keys:
            self.source.observation_keys |= observed.keys()
        return observed

    def _info_call(self, info: object, leaf: Leaf) -> Call:
        env_names = RESERVED | {key[0] for key in self.source.observation_keys}
        if isinstance(info, Mapping) and not self._considered_names.issuperset(info.keys()):
            self._adopt_default_entries(info)
        return info_call(info, leaf, self._info_entries, self.source.batch, env_names)

    def _adopt_default_entries(self, info: Mapping[str, object]) -> None:
        """Start to store the info's new entries that need not be named, such as a success."""
        considered, known = self._considered_names, self._info_entries
        if len(considered) > _MAX_INFO_NAMES:
            considered.clear()
        names = [name for name in info.keys() if name not in considered]  # noqa: SIM118
        new = {
            name: info[name] for name in filter(is_stored_unnamed, names) if (name,) not in known
        }
        # An entry that is None may yet become a number, so it is considered again.
        considered.update(set(names) - {name for name in new if new[name] is None})
        self._info_entries = stored_entries(new, known, self.source.batch)
        if len(self._info_entries) > len(known):
            self.recorder.forget_plans()

    def _add_info(self, call: Call, prefix: Key, info: object, leaf: Leaf) -> Row:
        entries = self._info_call(info, leaf)
        call.lacking |= {leaf: []} | entries.lacking
        call.considered[leaf] = self._considered_names
        call.empty += entries.empty
        for key, value in entries.row.items():
            mask_prefix = GIVEN if key[:2] == GIVEN else ()
            call.put((*mask_prefix, *prefix, *key[len(mask_prefix) :]), value, entries.leaves[key])
        return entries.row

    # Resets.

    def observe(self) -> Call:
        """The observations that the coming step starts from, if they are known."""
        observation = self.recorder.observation
        return Call() if observation is None else self._reset_call(observation, None)

    def _reset_call(self, observation: object, info: object) -> Call:
        call = Call(arguments=(observation, info))
        self._add_observation(call, (), observation, _RESET_OBSERVATION)
        self._add_info(call, (), info, _RESET_INFO)
        return call

    def before_reset(self, mask: Value | None = None) -> None:
        """Announce a reset. If it is not for all sub-envs, ``mask`` says for which."""
        if self.is_bound:
            self.recorder.before_reset(None if mask is None else self._as_mask(mask))

    def reset(self, observation: object, info: object = None, mask: Value | None = None) -> None:
        if not self.is_bound:
            self.bind(observation)
            self.before_reset(mask)
        recorder, mask = self.recorder, None if mask is None else self._as_mask(mask)
        self.hold(observation)
        observe = functools.partial(self._reset_call, observation, info)
        recorder.reset(observe, mask, observation, info)

    # Steps.

    def before_step(self) -> None:
        if self.is_bound:
            self.recorder.before_step(self.observe)

    def step(self, *arguments: object) -> None:
        """Record a step, by the made step if it can. The arguments are as for ``general_step``."""
        if self.recorder.made_step(*arguments):
            self.hold(arguments[1])
        else:
            self.general_step(*arguments)

    def general_step(
        self,
        action: object,
        observation: object,
        reward: object,
        terminated: object,
        truncated: object,
        info: object,
        final: object = None,
        *,
        active: Value | None = None,
    ) -> None:
        """Record a step on the general path. ``action`` must be a copy from before the step.

        ``final`` is the terminal observation of an env that has reset, unless ``info`` has it.
        ``active`` is a flat mask of the sub-envs that have stepped, if not all have.
        """
        recorder = self.recorder
        if not self.is_bound:
            self.bind(observation)
            self.before_step()
        call = Call(arguments=(action, observation, reward, terminated, truncated, info, final))
        for key, value, leaf in self._actions.split(action, _ACTION, empty=call.empty):
            call.put(key, value, leaf)
        observed = self._add_observation(call, ("next",), observation, _OBSERVATION)
        call.put(TERMINATED, terminated, _TERMINATED)
        call.put(TRUNCATED, truncated, _TRUNCATED)
        call.put(REWARD, reward, _REWARD)
        info_row = self._add_info(call, ("next",), info, _INFO)
        has_final_info = self._add_finals(call, observed, info_row)
        self._add_side_values(call)
        for_trigger = None
        if recorder.has_trigger:
            for_trigger = functools.partial(
                as_tensordict, self.observe().row | call.row, self.source
            )
        # After a reset within the step, the info is the reset's only if there is a final info too.
        is_reset_info = has_final_info or self.source.autoreset == "next_step"
        observe = functools.partial(self._reset_call, observation, info if is_reset_info else None)
        recorder.observation = None
        recorder.step(call, observe, active, for_trigger)
        self.hold(observation)

    def _add_side_values(self, call: Call) -> None:
        """Add the values that the env has about its step, but does not return from it."""

    # Terminal values of an env that resets within its step.

    def _add_finals(self, call: Call, observed: Row, info_row: Row) -> bool:
        """Add the final observation and the final info, and return whether that info exists."""
        *_, terminated, truncated, info, final = call.arguments
        source, leaf = self.source, _FINAL
        if final is None:
            call.lacking[_FINAL] = []
        if source.autoreset not in ("same_step", None):
            return False
        lacking = call.lacking.setdefault(_INFO, [])
        for name in _FINAL_NAMES if final is None else ():
            if info is None or name not in info:
                lacking.append(name)
            elif final is None:
                final, leaf = info[name], _INFO.at(name)
        if final is not None and source.autoreset is None:
            self.recorder.declare("same_step")
        if final is not None and self.trusts_final:
            is_listed = isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object)
            if source.batch and is_listed:
                self._add_final_by_env(call, observed, final)
            else:
                self._add_final_batch(call, observed, final, leaf)
        final_info = info.get("final_info") if isinstance(info, Mapping) else None
        if not isinstance(final_info, Mapping):
            lacking.append("final_info")
            return False
        final_row = self._info_call(final_info, _INFO.at("final_info")).row
        _add_final_info(call, info_row, final_row, (terminated, truncated))
        call.leaves.clear()  # Which entries a final info has differs from step to step.
        return True

    def _add_final_batch(self, call: Call, observed: Row, final: object, leaf: Leaf) -> None:
        """Add a final observation of the whole batch. Only the rows that are done will count."""
        parts = self._observations.split(final, leaf, empty=call.empty)
        finals = {key: (value, place) for key, value, place in parts}
        for key in observed | finals:
            if key in finals and _fits(finals[key][0], getattr(observed.get(key), "shape", None)):
                call.put((*FINAL, "next", *key), *finals[key])
            else:
                self._warn_of_misfit(key)

    def _add_final_by_env(self, call: Call, observed: Row, final: Iterable[object]) -> None:
        """Add each sub-env's own final observation, which is None unless the sub-env is done.

        The values take the dtype of the batch's observations, as the vector env's other values do.
        """
        splitter, batch = self._observations, self.source.batch
        finals_by_env = {
            env: {key: value for key, value, _ in splitter.split(observation, is_one_env=True)}
            for env, observation in enumerate(final)
            if observation is not None
        }
        only_in_final = {
            key: for_all_envs(as_value(value), batch)
            for finals in finals_by_env.values()
            for key, value in finals.items()
            if key not in observed
        }
        for key, value in (observed | only_in_final).items() if finals_by_env else ():
            if not is_tensor(value):
                value = as_numbers(value, batch, is_object=key in splitter.object_keys)
            is_objects, has_final = type(value) is Objects, np.zeros(batch, bool)
            rows = Objects(value) if is_objects else _zeros_like(value)
            for env, finals in finals_by_env.items():
                if key in finals and _fits(finals[key], None if is_objects else value.shape[1:]):
                    rows[env] = as_tensor(finals[key]) if is_tensor(value) else finals[key]
                    has_final[env] = True
                elif key in observed:
                    self._warn_of_misfit(key)
            call.put((*FINAL, "next", *key), rows)
            call.put((*GIVEN, *FINAL, "next", *key), has_final)

    def _warn_of_misfit(self, key: Key) -> None:
        self.recorder.inbox.warn_once_for_env(
            "terminal",
            f"The final observation has no {key_name(key)!r} of the observation's own shape, so "
            "the terminal value is marked missing. It must have a row for every sub-env, and have "
            "passed through the same wrappers.",
        )


def _zeros_like(value: Value) -> Value:
    return value.new_zeros(value.shape) if is_tensor(value) else np.zeros(value.shape, value.dtype)


def _fits(final: object, shape: tuple[int, ...] | None) -> bool:
    return shape is None or getattr(final, "shape", shape) == shape


def _add_final_info(call: Call, info_row: Row, final_row: Row, flags: tuple[Value, Value]) -> None:
    """Add the final info's entries, and mask the step's other entries where an episode has ended.

    In the sub-envs that ``flags`` end, those other entries describe the reset and not the step.
    """
    for key, value in final_row.items():
        mask_prefix = GIVEN if key[:2] == GIVEN else ()
        call.put((*mask_prefix, *FINAL, "next", *key[len(mask_prefix) :]), value)
    for key in info_row.keys() - final_row.keys():
        if key[0] and not is_tensor(flags[0]):
            done = np.logical_or(*(as_numpy(as_value(flag)) for flag in flags))
            call.row[(*GIVEN, "next", *key)] = ~done & info_row.get((*GIVEN, *key), True)
            call.leaves.pop((*GIVEN, "next", *key), None)


def as_tensordict(step: Row, source: Source) -> TensorDict:
    """Convert a step for a ``trigger`` function, which gets the same tensordict on every stack."""
    from tensordict import TensorDict

    tensors = {}
    for key, value in step.items():
        if key[0] and not is_tensor(value) and type(value) is not Objects:
            is_object = key[key[0] == "next" :] in source.object_keys
            value = as_numbers(False if value is None else value, source.batch, is_object)
        if key[0] and type(value) is not Objects:
            value = as_tensor(value)
            if key in source.scalar_keys:
                value = value if value.ndim else for_all_envs(value, source.batch)
                value = (value.bool() if key[-1] in FLAGS else value).reshape(*source.batch, -1)
            tensors[key] = value
    tensors[DONE] = tensors[TERMINATED] | tensors[TRUNCATED].to(tensors[TERMINATED].device)
    return TensorDict(
        {spelled(key): tensor for key, tensor in tensors.items()}, batch_size=source.batch
    )
