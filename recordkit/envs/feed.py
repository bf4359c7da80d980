"""Tells a recorder of resets and steps that have Gymnasium's values, nested as they may be.

They go into the step's row beside what it returned. The worker puts them in their place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recordkit._base.arrays import as_numpy, as_tensor, as_value, device_of, own_copy
from recordkit._base.dtypes import FLAGS, Key, key_name, spelled
from recordkit._base.values import is_tensor
from recordkit.envs.leaves import Splitter, cameras_among, info_call, is_number_for_each
from recordkit.envs.options import Setup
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


def add_final_observation(
    call: Call,
    observed: Row,
    final: Any,
    leaf: Leaf,
    splitter: Splitter,
    batch: tuple[int, ...],
    on_misfit: Callable[[Key], None],
) -> None:
    """``final`` is a whole batch, of which only the rows that are done count, or each env's own."""
    if batch and (isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object)):
        _add_lane_by_lane(call, observed, final, splitter, batch, on_misfit)
        return
    found = splitter.split(final, leaf, empty=call.empty)
    finals = {key: (value, place) for key, value, place in found}
    for key in observed | finals:
        if key in finals and _fits(finals[key][0], getattr(observed.get(key), "shape", None)):
            call.put((*FINAL, "next", *key), *finals[key])
        else:
            on_misfit(key)


def _add_lane_by_lane(
    call: Call,
    observed: Row,
    final: Any,
    splitter: Splitter,
    batch: tuple[int, ...],
    on_misfit: Callable[[Key], None],
) -> None:
    """Each takes the dtype of the batch's observations, as the vector env gives it to the rest."""
    by_lane = {
        lane: {key: value for key, value, _ in splitter.split(own, is_one_env=True)}
        for lane, own in enumerate(final)
        if own is not None
    }
    own_keys = {
        key: for_all_envs(as_value(value), batch)
        for finals in by_lane.values()
        for key, value in finals.items()
        if key not in observed
    }
    for key, value in (observed | own_keys).items() if by_lane else ():
        if not is_tensor(value):
            value = as_numbers(value, batch, is_object=key in splitter.object_keys)
        is_objects, given = type(value) is Objects, np.zeros(batch, bool)
        whole = Objects(value) if is_objects else _zeros_like(value)
        for lane, finals in by_lane.items():
            if key in finals and _fits(finals[key], None if is_objects else value.shape[1:]):
                whole[lane] = as_tensor(finals[key]) if is_tensor(value) else finals[key]
                given[lane] = True
            elif key in observed:
                on_misfit(key)
        call.put((*FINAL, "next", *key), whole)
        call.put((*GIVEN, *FINAL, "next", *key), given)


def _zeros_like(value: Any) -> Any:
    return value.new_zeros(value.shape) if is_tensor(value) else np.zeros(value.shape, value.dtype)


def _fits(final: Any, shape: tuple[int, ...] | None) -> bool:
    return shape is None or getattr(final, "shape", shape) == shape


def add_final_info(call: Call, now: Row, final: Row, flags: tuple[Any, Any]) -> None:
    """``now`` and ``final`` have the entries of the step's info and of the final one.

    An entry that the final info lacks is the reset's, in the sub-envs that the ``flags`` end.
    """
    for key, value in final.items():
        mark = GIVEN if key[:2] == GIVEN else ()
        call.put((*mark, *FINAL, "next", *key[len(mark) :]), value)
    for key in now.keys() - final.keys():
        if key[0] and not is_tensor(flags[0]):
            done = np.logical_or(*(as_numpy(as_value(flag)) for flag in flags))
            call.row[(*GIVEN, "next", *key)] = ~done & now.get((*GIVEN, *key), True)
            call.leaves.pop((*GIVEN, "next", *key), None)


NO_INFO: Mapping[str, Any] = {}
# The arguments of a made step, and of a made reset.
_ACTION, _OBSERVATION, _REWARD, _TERMINATED, _TRUNCATED, _INFO, _FINAL = map(Leaf, range(7))
_RESET_OBSERVATION, _RESET_INFO = map(Leaf, range(2))
_MAX_INFO_NAMES = 4096
_FINAL_NAMES = ("final_obs", "final_observation")


def with_flags(source: Source, dtypes: Mapping[str, str]) -> Source:
    """The same env, with one reward and one set of done flags, under TorchRL's keys.

    ``dtypes`` are those that its spaces declare, by the name of the key.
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
    how to render and reset. ``info_entries`` are those to take of the info, by default the setup's.
    Its success and its reward terms are added to them when they first appear.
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
        # Whether to warn if there is nothing to film, and whether a final observation is believed.
        self.warns_if_unfilmed = self.trusts_final = True
        # False if the env has moved on by the next call, and so may have written over its arrays.
        self.may_hold_observation = True
        self._setup = setup
        self._context = context
        self._observations, self._actions = splitters
        self._info_entries = setup.info_entries if info_entries is None else info_entries
        self._considered_names: set[Any] = set()
        # Where the masks are kept, if reading them would make the env wait.
        self._device: Any = None

    def bind(self, observation: Any = None) -> None:
        """Without a space, this has to wait for the first observation."""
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

    def start_rendering(self, render: Callable[[Sequence[int]], Any]) -> None:
        """Film what this draws from now on, in place of any cameras."""
        self.source.render = render
        for tape in self.recorder.all_tapes if self.is_bound else ():
            if isinstance(tape, ClipTape):
                self.recorder.rebind(tape)

    def _as_mask(self, flags: Any) -> Any:
        """One flag for each sub-env, on the device if the env is."""
        if self._device is not None:
            return as_tensor(flags).to(self._device, non_blocking=True).reshape(-1) != 0
        return np.array(as_numpy(flags) if is_tensor(flags) else flags, bool).reshape(-1)

    def hold(self, observation: Any) -> None:
        """Keep the env's latest observation, for a tape that joins before the next step."""
        recorder = self.recorder
        recorder.observation = observation if self.may_hold_observation else None
        if recorder.keeps_observation:
            recorder.observation = own_copy(observation)

    def _add_observation(self, call: Call, prefix: Key, observation: Any, leaf: Leaf) -> Row:
        observed = {}
        for key, value, place in self._observations.split(observation, leaf, empty=call.empty):
            observed[key] = value
            call.put((*prefix, *key), value, place)
        if not observed.keys() <= self.source.observation_keys:
            self.source.observation_keys |= observed.keys()
        return observed

    def _info(self, info: Any, leaf: Leaf) -> Call:
        taken = RESERVED | {key[0] for key in self.source.observation_keys}
        if isinstance(info, Mapping) and not self._considered_names.issuperset(info.keys()):
            self._consider(info)
        return info_call(info, leaf, self._info_entries, self.source.batch, taken)

    def _consider(self, info: Mapping[Any, Any]) -> None:
        """Add the entries that are kept without being named. A None may yet become a number."""
        considered = self._considered_names
        if len(considered) > _MAX_INFO_NAMES:
            considered.clear()
        names = [name for name in info.keys() if name not in considered]  # noqa: SIM118
        entries = [it for it in self._setup.info_entries_in(names) if it[0] in names]
        usual = [entry for entry in entries if len(entry) == 1 and entry not in self._info_entries]
        considered.update(set(names) - {name for (name,) in usual if info[name] is None})
        batch = self.source.batch
        if new := [entry for entry in usual if is_number_for_each(info[entry[0]], batch)]:
            self._info_entries = (*self._info_entries, *new)
            self.recorder.forget_plans()

    def _add_info(self, call: Call, prefix: Key, info: Any, leaf: Leaf) -> Row:
        entries = self._info(info, leaf)
        call.lacking |= {leaf: []} | entries.lacking
        call.considered[leaf] = self._considered_names
        call.empty += entries.empty
        for key, value in entries.row.items():
            mark = GIVEN if key[:2] == GIVEN else ()
            call.put((*mark, *prefix, *key[len(mark) :]), value, entries.leaves[key])
        return entries.row

    # Resets.

    def observe(self) -> Call:
        """The observations that the coming step starts from, if they are known."""
        observation = self.recorder.observation
        return Call() if observation is None else self._reset_call(observation, None)

    def _reset_call(self, observation: Any, info: Any) -> Call:
        call = Call(arguments=(observation, info))
        self._add_observation(call, (), observation, _RESET_OBSERVATION)
        self._add_info(call, (), info, _RESET_INFO)
        return call

    def before_reset(self, mask: Any = None) -> None:
        """``mask`` has the sub-envs that will be reset, if not all will."""
        if self.is_bound:
            self.recorder.before_reset(None if mask is None else self._as_mask(mask))

    def reset(self, observation: Any, info: Any = NO_INFO, mask: Any = None) -> None:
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

    def step(self, *arguments: Any) -> None:
        """Takes the arguments of ``general_step``. The action is a copy from before the step."""
        if self.recorder.made_step(*arguments):
            self.hold(arguments[1])
        else:
            self.general_step(*arguments)

    def general_step(
        self,
        action: Any,
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any,
        final: Any = None,
        *,
        active: Any = None,
    ) -> None:
        """``final`` is the terminal observation of an env that has reset, unless in ``info``.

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
        entries = self._add_info(call, ("next",), info, _INFO)
        has_finals = self._add_finals(call, observed, entries)
        self._add_own(call)
        for_trigger = None
        if recorder.has_trigger:
            for_trigger = functools.partial(
                as_tensordict, self.observe().row | call.row, self.source
            )
        # After a reset within the step, the info is that reset's only if there is a final one.
        is_of_reset = has_finals or self.source.autoreset == "next_step"
        observe = functools.partial(self._reset_call, observation, info if is_of_reset else None)
        recorder.observation = None
        recorder.step(call, observe, active, for_trigger)
        self.hold(observation)

    def _add_own(self, call: Call) -> None:
        """Add what the env knows of its step, and does not return."""

    def _add_finals(self, call: Call, observed: Row, entries: Row) -> bool:
        """Returns whether the env gave a final info."""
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
            add_final_observation(
                call, observed, final, leaf, self._observations, source.batch, self._warn_of_misfit
            )
        if not isinstance(info, Mapping) or not isinstance(
            final_info := info.get("final_info"), Mapping
        ):
            lacking.append("final_info")
            return False
        finals = self._info(final_info, _INFO.at("final_info")).row
        add_final_info(call, entries, finals, (terminated, truncated))
        call.leaves.clear()  # Which entries a final info has differs from step to step.
        return True

    def _warn_of_misfit(self, key: Key) -> None:
        self.recorder.inbox.warn_once_for_env(
            "terminal",
            f"The final observation has no {key_name(key)!r} of the observation's own shape, so "
            "the terminal value is marked missing. It must have a row for every sub-env, and have "
            "passed through the same wrappers.",
        )


def as_tensordict(step: Row, source: Source) -> Any:
    """The step as a ``trigger`` function gets it, which is as on TorchRL."""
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
    return TensorDict({spelled(key): it for key, it in tensors.items()}, batch_size=source.batch)
