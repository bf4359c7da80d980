"""Tells a recorder of a loop's resets and steps, however the env resets itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recordkit._base.arrays import Value, as_numpy, as_tensor, as_value, device_of
from recordkit._base.dtypes import Key, key_name, spelled
from recordkit._base.values import is_tensor
from recordkit.envs import terminal
from recordkit.envs.autoreset import UNDECLARED_WARNING, Resetting
from recordkit.envs.leaves import (
    Leaves,
    SpaceLeaves,
    cameras_among,
    info_leaves,
    own_copy,
)
from recordkit.sinks.group import Group
from recordkit.tape.batch import ABSENT, FRAME, RESTARTED
from recordkit.tape.recorder import NOTHING, Recorder
from recordkit.tape.rows import as_numbers, extended
from recordkit.tape.source import RESERVED, Keys, Objects, Row, Source
from recordkit.tape.tape import Tape

FLAGS: Keys = (("terminated",), ("truncated",), ("done",))
REWARD: Key = ("next", "reward")
NO_INFO: Mapping[str, Any] = {}


def under_next(keys: Sequence[Key]) -> Keys:
    return tuple(("next", *key) for key in keys)


def with_flags(source: Source) -> Source:
    """The same env, with one reward and one set of done flags, under TorchRL's keys."""
    scalars = dict.fromkeys(FLAGS + under_next(FLAGS), np.dtype(bool)) | {REWARD: np.dtype("f4")}
    return replace(
        source,
        done_keys=(("next", "done"),),
        terminated_keys=(("next", "terminated"),),
        reward_keys=(REWARD,),
        action_keys=(("action",),),
        dtypes={**source.dtypes, **scalars},
        scalar_keys=frozenset(scalars),
    )


@functools.lru_cache(64)
def _step_keys(actions: Keys, observations: Keys) -> Keys:
    return (*actions, *under_next(observations + FLAGS), REWARD)


class Feed:
    """The translator of an env's nested values and own resets into a recorder's rows and calls.

    An adapter calls ``before_reset`` and ``reset``, or ``before_step`` and ``step``, around each of
    the env's calls. It gives the values as the env does, nested and on any device.

    ``source`` needs only what the values cannot tell: the batch, the speed and how to render.
    """

    # What a feed knows of its env's latest call.
    _STATE = ("observation", "_ended", "_at_end", "_is_unfinished", "_is_blind", "_resetting")

    def __init__(
        self,
        recorder: Recorder[Any] | Group,
        tape: Tape,
        source: Source,
        leaves: tuple[Leaves, Leaves],
        resetting: Resetting,
        info_keys: Sequence[str],
    ) -> None:
        self.recorder, self.tape = recorder, tape
        self.source = tape.source = source
        # The env's latest observation, unless a call did not finish.
        self.observation: Any = None
        self._observations, self._actions = leaves
        self._resetting = resetting
        self._info_keys = info_keys
        self._batch = source.batch
        self._not_done = (np.zeros(source.batch, bool),) * len(FLAGS)
        self._has_trigger = recorder.has_trigger
        self._is_bound = self._is_wanted = self._is_reset = False
        # Where the masks are kept, if reading them would make the env wait.
        self._device: Any = None
        # The sub-envs whose episode has ended, and that have not been reset since.
        self._ended: Value | None = None
        # A copy of the observation at that end, while it may turn out to begin the next episode.
        self._at_end: Any = None
        self._is_unfinished = False
        # After a step that did not finish, nothing says which sub-envs the next one resets.
        self._is_blind = False
        self._inputs: tuple[Any, Any] = (None, None)
        # With one plain array for each, the keys of every step are the same.
        self._plain_keys: Keys | None = None
        if isinstance(self._observations, SpaceLeaves):
            self._bind(None)

    def _bind(self, observation: Any) -> None:
        """Without a space, this has to wait for the first observation."""
        observations, actions = self._observations, self._actions
        shapes, observed = observations.shapes(observation), observations.dtypes
        if self._batch and observation is not None:
            devices = map(device_of, observations.split(observation)[1])
            self._device = next(filter(None, devices), None)
        if self._device is not None and not self._resetting.is_sure:
            self._resetting.settle_on_same_step()  # The one guess that invents no transition.
        self._taken_names = RESERVED | {key[0] for key in shapes}
        is_rendered = self.source.prefers_render and self.source.render is not None
        source = replace(
            with_flags(self.source),
            observation_keys=frozenset((*shapes, *FLAGS)),
            cameras={**cameras_among(shapes), **self.source.cameras},
            # Only a render is always spoilt by the env resetting itself: observations are mended.
            autoreset="same_step" if self._resetting.hides_terminal and is_rendered else "none",
            resets_on_host=self._device is None,
        )
        source.dtypes = {
            **dict(zip(under_next(list(observed)), observed.values(), strict=True)),
            **observed,
            **actions.dtypes,
            **source.dtypes,
        }
        self.recorder.bind(source, self.tape)
        self.source, self._is_bound = source, True
        is_plain = observations.is_one_value and actions.is_one_value
        if is_plain and not (self._info_keys or self._has_trigger):
            self._plain_keys = _step_keys(actions.keys, observations.keys)  # type: ignore[union-attr]
            self._restart_keys = (*self._plain_keys, RESTARTED)
        has_one_form = self._plain_keys and all(each.kind != "O" for each in observed.values())
        finds_restarts = isinstance(self.recorder, Recorder) and self.recorder.finds_restarts
        self._passes_restarts = bool(has_one_form and observed and self._batch and finds_restarts)

    def start_rendering(self, render: Callable[[Sequence[int]], Any]) -> None:
        """Film what this draws from now on, in place of any cameras."""
        self.source = replace(self.source, render=render)
        if self._is_bound and isinstance(self.recorder, Group):
            self.recorder.bind_video(self.source, self.tape)

    def _as_mask(self, flags: Any) -> Value:
        """One flag for each sub-env, on the device if the env is."""
        if self._device is not None:
            return as_tensor(flags).to(self._device, non_blocking=True).reshape(-1) != 0
        return np.array(as_numpy(flags) if is_tensor(flags) else flags, bool).reshape(-1)

    def _info(self, info: Mapping[str, Any]) -> terminal.Values:
        return info_leaves(info, self._info_keys, self._batch, self._taken_names)

    # Resets.

    def observe(self, info: Mapping[str, Any] = NO_INFO, mask: Value | None = None) -> Row:
        """The observations now, and the entries of ``info`` that the sub-envs in ``mask`` gave."""
        if self.observation is None:
            return NOTHING
        keys, values = self._observations.split(self.observation)
        keys, values = extended(keys, FLAGS), [*values, *self._not_done]
        if not (info and self._info_keys):
            return keys, values
        more, absent = self._info(info)
        for key, lacks in absent.items():
            if isinstance(mask, np.ndarray) and lacks[mask].all():
                del more[key]
            else:
                more[(*ABSENT, *key)] = lacks
        return extended(keys, tuple(more)), [*values, *more.values()]

    def before_reset(self, mask: Any = None) -> None:
        """``mask`` has the sub-envs that will be reset, if not all will."""
        self.observation = None
        if self._is_unfinished:
            self._recover(warns=mask is not None)
        if self._is_bound:
            self.recorder.before_reset(None if mask is None else self._as_mask(mask))

    def reset(self, observation: Any, info: Mapping[str, Any] = NO_INFO, mask: Any = None) -> None:
        if not self._is_bound:
            self._bind(observation)
            self.before_reset(mask)
        self.observation, mask = observation, None if mask is None else self._as_mask(mask)
        if mask is None or (self._device is None and mask.all()):
            self._ended, self._is_blind = None, False
        elif self._ended is not None:
            self._ended = self._some(self._ended & ~mask)
        self.recorder.reset(functools.partial(self.observe, info, mask), mask)

    def _some(self, mask: Value) -> Value | None:
        """``None`` if it is known, without waiting, that no sub-env is in the mask."""
        return mask if self._device is not None or np.count_nonzero(mask) else None

    def _recover(self, warns: bool) -> None:
        """A step was interrupted, perhaps after the recorder heard of it but not of its resets."""
        self.recorder.lose_call(warns)
        self._is_blind = self._resetting.mode == "next_step"
        self._is_unfinished, self._ended = False, None

    # Steps.

    def before_step(self, action: Any) -> None:
        if self._is_unfinished:
            self._recover(warns=True)
        ended, resetting = self._ended, self._resetting
        self._is_reset = (
            ended is not None
            and resetting.is_sure
            and self._device is None
            and np.count_nonzero(ended) == len(ended)
        )
        if self._is_reset:
            self.recorder.before_reset()
            self._is_wanted, self.tape.annotation = False, None
        else:
            self._is_wanted = not self._is_bound or self.recorder.before_step(self.observe)
        if self._is_wanted or (ended is not None and not resetting.is_sure):
            # Copies, since the env may change its action, or reuse its observation's array.
            seen = own_copy(self.observation) if self._has_trigger else None
            self._inputs = (own_copy(action), seen)
        self.observation, self._is_unfinished = None, True

    def step(
        self,
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Mapping[str, Any] = NO_INFO,
        final: Any = None,
        final_info: Mapping[str, Any] | None = None,
        reset_info: Mapping[str, Any] | None = None,
    ) -> None:
        """``final`` and ``final_info`` are the terminal values of an env that has reset since.

        ``reset_info`` is that reset's info, if ``info`` is not.
        """
        recorder, resetting = self.recorder, self._resetting
        final_info = final_info if isinstance(final_info, Mapping) else None
        if not self._is_bound:
            self._bind(observation)
            self._is_wanted = recorder.before_step(self.observe)
        flags = terminated | truncated
        is_mask = type(flags) is np.ndarray and flags.ndim == 1 and flags.dtype == bool
        done = flags if is_mask and self._device is None else self._as_mask(flags)
        ended = self._some(done)
        if not resetting.is_sure:
            self._watch(reward, done, has_final=ended is not None and final is not None)
        restarting = self._ended if resetting.mode == "next_step" else None
        self.observation = observation
        if self._is_blind:
            recorder.lose_call()
        elif self._is_reset:
            recorder.reset(functools.partial(self.observe, info))
        elif (
            self._is_wanted
            and self._passes_restarts
            and resetting.mode == "next_step"
            and not resetting.hides_terminal
            and type(observation) is np.ndarray
        ):
            restarted = self._not_done[0] if restarting is None else restarting
            values = (self._inputs[0], observation, terminated, truncated, done, reward, restarted)
            recorder.step_with_restarts(self._restart_keys, values)  # type: ignore[union-attr]
        else:
            active = None if restarting is None else ~restarting
            if self._is_wanted:
                hidden = ended if resetting.hides_terminal else None
                outputs = (terminated, truncated, flags, reward)
                self._record(outputs, info, active, hidden, final, final_info)
            else:
                recorder.pass_step(active)
            if (fresh := ended if resetting.mode == "same_step" else restarting) is not None:
                info = info if reset_info is None else reset_info
                recorder.reset(functools.partial(self.observe, info, fresh), fresh)
        self._remember_end(ended)
        self._is_unfinished = self._is_blind = False

    def cancel_step(self) -> None:
        """The step that ``before_step`` announced turned out to be a reset."""
        self.recorder.cancel_step()
        self._is_unfinished = False

    def _remember_end(self, ended: Value | None) -> None:
        resetting = self._resetting
        self._ended = ended if resetting.mode == "next_step" or not resetting.is_sure else None
        if ended is not None and not resetting.is_sure:
            self._at_end = own_copy(self.observation)

    def _watch(self, reward: Any, done: Value, has_final: bool) -> None:
        """Learn from this step how the env resets."""
        recorder, resetting, ended = self.recorder, self._resetting, self._ended
        if has_final:
            resetting.settle_on_same_step()
        if resetting.is_sure or ended is None or not resetting.revise(ended, reward, done):
            return
        with self.tape.holding_news():
            recorder.inbox.warn_once_for_env("terminal", UNDECLARED_WARNING)
            recorder.doubt_terminal()
            if resetting.mode == "same_step":  # So the reset came before this step.
                self.observation = self._at_end
                recorder.cancel_step()
                recorder.reset(self.observe, ended)
                self._is_wanted = recorder.before_step(self.observe)

    def _record(
        self,
        outputs: tuple[Any, ...],
        info: Mapping[str, Any],
        active: Value | None,
        hidden: Value | None,
        final: Any,
        final_info: Mapping[str, Any] | None,
    ) -> None:
        """``hidden`` has the sub-envs whose observation is already of their next episode."""
        action, seen = self._inputs
        if self._plain_keys is not None and hidden is None:
            self.recorder.step(self._plain_keys, (action, self.observation, *outputs), active)
            return
        action_keys, actions = self._actions.split(action)
        keys, observed = self._observations.split(self.observation)
        extra, absent = self._info(info) if self._info_keys else ({}, {})
        more: dict[Key, Any] = {}
        if hidden is not None:
            if final_info is not None:
                finals = self._info(final_info)
                extra, absent = terminal.final_info((extra, absent), finals, hidden, self._batch)
            mended, unseen = terminal.final_observations(
                dict(zip(keys, observed, strict=True)),
                final,
                hidden,
                self._observations,
                self._batch,
                self._warn_of_misfit,
            )
            observed, absent = list(mended.values()), absent | unseen
            more[(*ABSENT, *FRAME)] = hidden
        more |= {("next", *key): value for key, value in extra.items()}
        more |= {(*ABSENT, "next", *key): mask for key, mask in absent.items()}
        keys = extended(_step_keys(action_keys, keys), tuple(more))
        row = [*actions, *observed, *outputs, *more.values()]
        for_trigger = None
        if self._has_trigger:
            inputs = NOTHING if seen is None else self._observations.split(seen)
            step = dict(zip((*inputs[0], *keys), (*inputs[1], *row), strict=True))
            for_trigger = functools.partial(as_tensordict, step, self.source)
        self.recorder.step(keys, row, active, for_trigger)

    def _warn_of_misfit(self, key: Key) -> None:
        self.recorder.inbox.warn_once_for_env(
            "terminal",
            f"The final observation has no {key_name(key)!r} of the observation's own shape, so "
            "the terminal value is marked missing. It must have a row for every sub-env, and have "
            "passed through the same wrappers.",
        )


def as_tensordict(step: dict[Key, Any], source: Source) -> Any:
    """The step as a ``trigger`` function gets it, which is as on TorchRL."""
    from tensordict import TensorDict

    tensors = {}
    for key, value in step.items():
        dtype = source.dtypes.get(key)
        if not is_tensor(value) and type(value) is not Objects:
            value = as_numbers(value, dtype, source.batch)
        if key[0] and type(value) is not Objects:
            value = value if is_tensor(value) else as_value(value).astype(dtype or value.dtype)
            value = value.reshape(*source.batch, -1) if key in source.scalar_keys else value
            tensors[spelled(key)] = as_tensor(value)
    return TensorDict(tensors, batch_size=source.batch)
