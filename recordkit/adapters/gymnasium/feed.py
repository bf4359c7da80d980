"""Makes Gymnasium's ``reset`` and ``step``, and tells a recorder what they did."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recordkit._util.dtypes import Array, Key, key_name, spelled
from recordkit._util.values import is_tensor
from recordkit.adapters.gymnasium.spaces import RESERVED, SpaceLeaves, info_leaves, own_copy
from recordkit.adapters.probe import LocalPeek, probe
from recordkit.capture.arrays import as_numpy, as_tensor
from recordkit.pipeline.batch import RESTARTED
from recordkit.pipeline.rows import as_numbers, extended
from recordkit.pipeline.source import Keys, Objects, Row, Source
from recordkit.pipeline.tape import Tape
from recordkit.recorders.base import NOTHING, Recorder
from recordkit.recorders.ride import Ride
from recordkit.recorders.video.options import PIXELS

_FLAGS: Keys = (("terminated",), ("truncated",), ("done",))
_REWARD: Key = ("next", "reward")
# What a feed knows of its env.
_STATE = ("_observation", "_restarting", "_is_unfinished", "_is_blind")


def _under_next(keys: Sequence[Key]) -> Keys:
    return tuple(("next", *key) for key in keys)


class GymFeed:
    def __init__(
        self,
        env: Any,
        recorder: Recorder[Any],
        info_keys: Sequence[str],
        prefers_render: bool = False,
    ) -> None:
        self.recorder = recorder
        self.is_vector = hasattr(env, "num_envs") and hasattr(env, "single_observation_space")
        self._env = env
        self._batch = (env.num_envs,) if self.is_vector else ()
        self._info_keys = [info_keys] if isinstance(info_keys, str) else list(info_keys)
        facts = probe(LocalPeek(env))
        renders = prefers_render and facts.renderer != "none"
        prefix = "single_" if self.is_vector else ""
        space = getattr(env, f"{prefix}observation_space")
        self._observations = SpaceLeaves("observation", space, PIXELS if renders else None)
        self._actions = SpaceLeaves("action", getattr(env, f"{prefix}action_space"))
        self._mode = facts.autoreset if self.is_vector else "none"
        self._not_done = (np.zeros(self._batch, bool),) * len(_FLAGS)
        self._reset_keys = self._observations.keys + _FLAGS
        self._step_keys = (*self._actions.keys, *_under_next(self._reset_keys), _REWARD)
        self._taken_names = RESERVED | {key[0] for key in self._observations.keys}
        self._has_trigger = callable(recorder.selection.trigger)
        is_simple = self._observations.is_one_value and self._actions.is_one_value
        self._is_simple = is_simple and not self._info_keys and not self._has_trigger
        # The env's latest observation, unless a call did not finish.
        self._observation: Any = None
        # In next-step mode, the sub-envs for which the coming step is a reset.
        self._restarting: Array | None = None
        self._is_unfinished = False
        # After a step that did not finish, nothing says which sub-envs the next one resets.
        self._is_blind = False
        # The wrapper inside this one, if this feed does its work: see Ride.
        self._carried: Any = None
        recorder.bind(self._describe(facts, renders), Tape.of(env.unwrapped))
        self._restart_keys = (*self._step_keys, RESTARTED)
        has_one_form = self._is_simple and bool(self._observations.dtypes)
        self._passes_restarts = (
            self._mode == "next_step" and has_one_form and recorder.finds_restarts
        )

    def _describe(self, facts: Any, renders: bool) -> Source:
        scalars = dict.fromkeys(_FLAGS + _under_next(_FLAGS), np.dtype(bool)) | {
            _REWARD: np.dtype("f4")
        }
        observed = self._observations.dtypes
        kinds = {"observation": self._observations, "action": self._actions}
        specs = {
            kind: {key_name(key): {"space": str(space)} for key, space in leaves.spaces.items()}
            for kind, leaves in kinds.items()
        }
        return Source(
            batch=self._batch,
            done_keys=(("next", "done"),),
            terminated_keys=(("next", "terminated"),),
            reward_keys=(_REWARD,),
            observation_keys=frozenset(self._reset_keys),
            dtypes={("next", *k): d for k, d in observed.items()}
            | observed
            | self._actions.dtypes
            | scalars,
            scalar_keys=frozenset(scalars),
            # Only a render is spoilt by the env resetting itself: observations are put right here.
            autoreset="same_step" if self._mode == "same_step" and renders else "none",
            fps=facts.fps,
            render=None if facts.renderer == "none" else self._render,
            description={"env": facts.name or type(self._env.unwrapped).__name__, "specs": specs},
        )

    def carry(self, wrapper: Any, inner: GymFeed) -> None:
        """Do the work of the ``wrapper`` inside this one too, if its recorder can ride on ours."""

        def hand_back() -> None:
            vars(inner).update({name: getattr(self, name) for name in _STATE})
            self._carried = None

        if Ride.suits(self.recorder, inner.recorder):
            self._carried = wrapper
            Ride(self.recorder, inner.recorder, hand_back)

    def _render(self, envs: Sequence[int]) -> Any:
        env = self._env
        subs = getattr(env.unwrapped, "envs", None) if self.is_vector else None
        if subs is not None and type(env).render is type(env.unwrapped).render:
            pictures = [subs[index].render() for index in envs]
        else:
            drawn = env.render()
            is_listed = self.is_vector and isinstance(drawn, list | tuple)
            pictures = [drawn[index] for index in envs] if is_listed else [drawn]
        return [each[-1] if isinstance(each, list) and each else each for each in pictures]

    def _observe(self, info: Mapping[str, Any] | None = None) -> Row:
        if self._observation is None:
            return NOTHING
        values = [*self._observations.split(self._observation), *self._not_done]
        if not (info and self._info_keys):
            return self._reset_keys, values
        extra = self._info(info)
        return extended(self._reset_keys, tuple(extra)), [*values, *extra.values()]

    def _info(self, info: Mapping[str, Any]) -> dict[Key, Any]:
        return info_leaves(info, self._info_keys, self.is_vector, self._taken_names)

    def _begin(self, info: Mapping[str, Any], mask: Array | None) -> None:
        self.recorder.reset(functools.partial(self._observe, info), mask)

    def reset(self, env: Any, seed: Any, options: dict[str, Any] | None) -> Any:
        mask = (options or {}).get("reset_mask") if self.is_vector else None
        mask = None if mask is None else as_numpy(mask).copy()  # The vector env removes it.
        if self.recorder.ride is not None and env is not self._carried:
            self.recorder.ride.end()
        if self._is_unfinished:
            self._recover(warns=mask is not None)
        self.recorder.before_reset(mask)
        env = env.env if env is self._carried else env
        self._observation = None
        observation, info = env.reset(seed=seed, options=options)
        self._observation = observation
        if mask is None or mask.all():
            self._restarting, self._is_blind = None, False
        elif self._restarting is not None:
            self._restarting = self._restarting & ~mask
        self._begin(info, mask)
        return observation, info

    def step(self, env: Any, action: Any) -> Any:
        recorder = self.recorder
        if recorder.ride is not None and env is not self._carried:
            recorder.ride.end()  # The rider is called directly, or the chain has changed.
        if not self._is_simple or self._mode != "none":
            return self._step_in_full(env, action)
        is_wanted = recorder.before_step(self._observe)
        given, self._observation = own_copy(action), None
        result = (env.env if env is self._carried else env).step(action)
        self._observation, reward, terminated, truncated, _ = result
        if is_wanted:
            values = (given, result[0], terminated, truncated, terminated | truncated, reward)
            recorder.step(self._step_keys, values)
        else:
            recorder.pass_step()
        return result

    def _inputs(self, action: Any) -> Any:
        """Copies, since the env may change its action, or reuse its observation's array."""
        if self._is_simple:
            return own_copy(action)
        seen = self._observation if self._has_trigger else None
        observed = [] if seen is None else self._observations.split(seen)
        return [own_copy(each) for each in (*self._actions.split(action), *observed)]

    def _step_in_full(self, env: Any, action: Any) -> Any:
        if self._is_unfinished:
            self._recover(warns=True)
        recorder, restarting, is_blind = self.recorder, self._restarting, self._is_blind
        is_reset = restarting is not None and np.count_nonzero(restarting) == len(restarting)
        if is_reset and not is_blind:
            recorder.before_reset()
            is_wanted = False
        else:
            is_wanted = recorder.before_step(self._observe)
        given = self._inputs(action) if is_wanted else None
        self._observation, self._is_unfinished = None, True
        result = (env.env if env is self._carried else env).step(action)
        self._observation, _, terminated, truncated, info = result
        flags = terminated | truncated
        done = as_numpy(flags) if is_tensor(flags) else flags
        ended = done if self._mode != "none" and np.count_nonzero(done) else None
        if is_blind:
            recorder.lose_call()
        elif is_reset:
            self._begin(info, None)
        elif is_wanted and self._passes_restarts and type(result[0]) is np.ndarray:
            restarted = self._not_done[0] if restarting is None else restarting
            values = (given, result[0], terminated, truncated, done, result[1], restarted)
            recorder.step_with_restarts(self._restart_keys, values)
        else:
            active = None if restarting is None else ~restarting
            if not is_wanted:
                recorder.pass_step(active)
            else:
                self._record(given, result, done, active)
            if (fresh := ended if self._mode == "same_step" else restarting) is not None:
                self._begin(info, fresh)
        self._restarting = ended if self._mode == "next_step" else None
        self._is_unfinished = self._is_blind = False
        return result

    def _recover(self, warns: bool) -> None:
        """A step was interrupted, perhaps after the recorder heard of it but not of its resets."""
        self.recorder.lose_call(warns)
        self._is_blind, self._is_unfinished = self._mode == "next_step", False

    def _record(self, given: Any, result: Any, done: Any, active: Array | None) -> None:
        observation, reward, terminated, truncated, info = result
        has_final = self._mode == "same_step" and np.count_nonzero(done)
        if self._is_simple and not has_final:
            values = (given, observation, terminated, truncated, done, reward)
            self.recorder.step(self._step_keys, values, active)
            return
        given, count = [given] if self._is_simple else given, len(self._actions.keys)
        observed = self._observations.split(observation)
        extra = self._info(info)
        if has_final:
            observed, extra = self._terminal(observed, extra, info, done)
        keys = extended(self._step_keys, _under_next(list(extra)))
        row = [*given[:count], *observed, terminated, truncated, done, reward, *extra.values()]
        for_trigger = None
        if self._has_trigger:
            inputs = zip(self._observations.keys, given[count:], strict=False)
            for_trigger = functools.partial(
                self._tensordict, dict(inputs) | dict(zip(keys, row, strict=True))
            )
        self.recorder.step(keys, row, active, for_trigger)

    def _terminal(
        self, observed: list[Any], extra: dict[Key, Any], info: Mapping[str, Any], done: Array
    ) -> tuple[list[Any], dict[Key, Any]]:
        """The terminal values, which an env in same-step mode moves into ``info``."""
        observed = [list(each) if isinstance(each, tuple) else own_copy(each) for each in observed]
        for lane in done.nonzero()[0].tolist():
            finals = self._observations.split(info["final_obs"][lane])
            for mended, final in zip(observed, finals, strict=True):
                mended[lane] = as_tensor(final) if is_tensor(mended) else final
        for key, final in self._info(info.get("final_info", {})).items():
            if type(final) is Objects:
                lanes = zip(done, final, extra.get(key, [None] * len(done)), strict=True)
                extra[key] = Objects(last if is_done else now for is_done, last, now in lanes)
            else:
                extra[key] = own_copy(extra[key]) if key in extra else np.zeros_like(final)
                extra[key][done] = final[done]
        return observed, extra

    def _tensordict(self, step: dict[Key, Any]) -> Any:
        """The step as a ``trigger`` function gets it, which is as on TorchRL."""
        from tensordict import TensorDict

        source, tensors = self.recorder.source, {}
        for key, value in step.items():
            if not is_tensor(value) and type(value) is not Objects:
                value = as_numbers(value, source.dtypes.get(key), self.is_vector)
            if type(value) is not Objects:
                value = value.reshape(*self._batch, 1) if key in source.scalar_keys else value
                tensors[spelled(key)] = as_tensor(value)
        return TensorDict(tensors, batch_size=self._batch)
