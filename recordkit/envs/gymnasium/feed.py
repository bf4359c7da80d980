"""Makes Gymnasium's ``reset`` and ``step``, and tells a recorder what they did."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recordkit._base.arrays import as_value, device_of
from recordkit._base.values import is_tensor
from recordkit.envs.autoreset import Mode
from recordkit.envs.describe import description
from recordkit.envs.feed import Feed
from recordkit.envs.gymnasium import envs
from recordkit.envs.leaves import Leaves, SpaceLeaves, ValueLeaves, own_copy
from recordkit.envs.probe import LocalInspector, probe
from recordkit.envs.rendering import renderer
from recordkit.envs.tracking import tracker_for
from recordkit.sinks.group import Group
from recordkit.tape.recorder import Recorder
from recordkit.tape.source import Source
from recordkit.tape.tape import Tape

_ENDED = np.ones(1, bool)


def _nothing() -> None:
    return None


class GymFeed(Feed):
    """A feed that makes Gymnasium's calls itself.

    The env may be single, a vector env, or a batched simulator that looks like one env.
    """

    def __init__(
        self,
        env: Any,
        recorder: Recorder[Any] | Group,
        info_keys: Sequence[str],
        prefers_render: bool = False,
        autoreset: Mode | None = None,
    ) -> None:
        traits, batch = probe(LocalInspector(env)), envs.batch_of(env)
        self._is_simulator = envs.is_simulator(env)
        # A weak reference to the wrapper inside this one, while its recorder shares our copy.
        self.bypassed: Callable[[], Any] = _nothing
        self._trusts_final = envs.trusts_final(env)
        holder, prefix = env.unwrapped if self._is_simulator else env, "single_" if batch else ""
        observations = SpaceLeaves("observation", getattr(holder, f"{prefix}observation_space"))
        actions = SpaceLeaves("action", getattr(holder, f"{prefix}action_space"))
        # ManiSkill takes the action of a batch of one without that batch's axis.
        is_one = self._is_simulator and batch == (1,) and actions.is_one_value
        self._lone_action_shape = holder.single_action_space.shape if is_one else None
        resetting = envs.resetting_of(env, traits, autoreset)
        source = Source(
            batch,
            fps=traits.fps,
            render=None if traits.renderer == "none" else renderer(env, envs.draw_for(env, batch)),
            prefers_render=prefers_render,
            may_lack_terminal=self._is_simulator and resetting.hides_terminal,
            track=tracker_for(env, batch),
            description=description(env, traits, observations.spaces, actions.spaces),
        )
        leaves: tuple[Leaves, Leaves] = observations, actions
        if self._is_simulator:  # Its spaces are the unwrapped env's, and say float32 of everything.
            leaves = ValueLeaves("observation", batch), ValueLeaves("action", batch)
        super().__init__(recorder, Tape.of(env.unwrapped), source, leaves, resetting, info_keys)

    def _bind(self, observation: Any) -> None:
        source = self.source
        is_asked = self._is_simulator and source.prefers_render
        # Isaac Lab 3 still takes a render_mode, but draws nothing.
        if is_asked and source.render is not None and source.render([0]) is None:
            self.source = replace(source, render=None)
        super()._bind(observation)

    def reset_env(self, env: Any, *args: Any, **kwargs: Any) -> Any:
        mask = self._reset_mask(kwargs)
        self.before_reset(mask)
        observation, info = result = (env.env if env is self.bypassed() else env).reset(
            *args, **kwargs
        )
        self.reset(observation, info, mask)
        return result

    def _reset_mask(self, arguments: Mapping[str, Any]) -> Any:
        """The sub-envs that a reset is for: each stack has its own way to say so."""
        options = arguments.get("options") or {}
        if not self._batch:
            return None
        if (mask := options.get("reset_mask")) is not None:
            return own_copy(mask)  # The vector env removes it.
        ids = arguments.get("env_ids", options.get("env_idx") if self._is_simulator else None)
        if ids is None:
            return None
        if is_tensor(ids) and device_of(ids) is not None:
            return ids.new_zeros(self._batch).index_fill_(0, ids.long().reshape(-1), 1)
        mask = np.zeros(self._batch, bool)
        mask[ids if isinstance(ids, slice) else np.asarray(ids, np.int64)] = True
        return mask

    def step_env(self, env: Any, action: Any) -> Any:
        keys, recorder = self._plain_keys, self.recorder
        is_quick = keys and not self._batch and self._resetting.mode == "none"
        if not is_quick or self._ended is not None or self._is_unfinished:
            self.before_step(self._with_batch_axis(action))
            result = (env.env if env is self.bypassed() else env).step(action)
            self._record_step(*result)
            return result
        # The commonest case by far, and so short that each call saved here shows in its speed.
        is_wanted = recorder.before_step(self.observe)
        given, self.observation = own_copy(action), None
        result = (env.env if env is self.bypassed() else env).step(action)
        observation, reward, terminated, truncated, info = result
        done = terminated | truncated
        if done and ("final_obs" in info or "final_observation" in info):
            self._is_wanted, self._is_reset, self._inputs = is_wanted, False, (given, None)
            self._record_step(*result)
            return result
        self.observation, self._is_unfinished = observation, done
        if is_wanted:
            recorder.step(keys, (given, observation, terminated, truncated, done, reward))  # type: ignore[arg-type]
        else:
            recorder.pass_step()
        if done:
            self._remember_end(_ENDED)
            self._is_unfinished = False
        return result

    def _with_batch_axis(self, action: Any) -> Any:
        shape = self._lone_action_shape
        is_lone = shape is not None and getattr(action, "shape", None) == shape
        return as_value(action)[None] if is_lone else action

    def _record_step(
        self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> None:
        final = final_info = None
        if info and (self._resetting.mode == "same_step" or not self._resetting.is_sure):
            final = info.get("final_obs", info.get("final_observation"))
            final_info = info.get("final_info")
            if final is not None and not self._trusts_final:
                self._resetting.settle_on_same_step()
                final = None
        self.step(observation, reward, terminated, truncated, info, final, final_info)

    def hand_back(self, inner: GymFeed) -> None:
        """Give the bypassed wrapper's feed the state of this one, and call that wrapper again."""
        vars(inner).update({name: getattr(self, name) for name in self._STATE})
        inner._resetting, self.bypassed = copy.copy(self._resetting), _nothing
