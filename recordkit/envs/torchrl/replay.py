"""``ReplayEnv``, which plays a recorded episode back as a TorchRL env."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import is_non_tensor
from torchrl.data import Categorical, Composite, NonTensor, Unbounded
from torchrl.envs import EnvBase

from recordkit._base.dtypes import FLAGS, Key
from recordkit.errors import InputError
from recordkit.reading.episode import Episode
from recordkit.reading.tensordicts import to_tensordict


def _step_of(episode: Episode, index: int, keys: list[Key]) -> TensorDictBase:
    return to_tensordict(episode, slice(index, index + 1), keys)[0].clone()


def _keys_in_every_step(episode: Episode) -> list[Key]:
    if not episode.stored_steps:
        raise InputError(f"Episode {episode.id} has no stored steps.")
    return [
        key for key in episode.schema if episode.present(key).all() or episode.lacks_terminal(key)
    ]


class ReplayEnv(EnvBase):
    """A TorchRL env that returns an episode's recorded outputs, whatever actions it is given.

    Transforms and policies can be run over it. Without a policy, a rollout takes the recorded
    actions. An episode that was cut short ends as truncated.

    Args:
        episode: the episode to play. Keys that only some of its steps have are left out.
    """

    def __init__(self, episode: Episode) -> None:
        super().__init__(batch_size=(), device=None)
        keys = _keys_in_every_step(episode)
        self.episode = episode
        self._actions = [key for key in episode.action_keys if key in keys]
        outputs = [key[1:] for key in keys if key[0] == "next"]
        self._rewards = [key for key in outputs if ("next", *key) in episode.reward_keys]
        self._observed = [key for key in outputs if key in keys and key not in self._actions]
        self._outputs = [("next", *key) for key in (*self._observed, *self._rewards)]
        self._position = 0
        step = _step_of(episode, 0, [*self._actions, *self._outputs])
        flags = [key for key in self._observed if key[-1] in FLAGS]
        output = step.get("next", step.empty())
        self.observation_spec = _spec(
            output.select(*(key for key in self._observed if key not in flags))
        )
        self.full_action_spec = _spec(step.select(*self._actions))
        if self._rewards:
            self.full_reward_spec = _spec(output.select(*self._rewards))
        done = _spec(output.select(*flags))
        for name in FLAGS:
            done[name] = Categorical(2, (1,), dtype=torch.bool)
        self.full_done_spec = done

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: object) -> TensorDictBase:
        self._position = 0
        first = _step_of(self.episode, 0, self._observed)
        return first.update(self.full_done_spec.zero())

    def _step(self, tensordict: TensorDictBase) -> Any:
        count = self.episode.stored_steps
        if self._position >= count:
            raise InputError(f"The episode has ended after {count} steps. Reset to play it again.")
        step = _step_of(self.episode, self._position, self._outputs)
        output = self.full_done_spec.zero().update(step.get("next", {}))
        if not self._rewards:
            output.update(self.full_reward_spec.zero())
        self._position += 1
        if self._position == count and not output["done"].all():
            ending = "terminated" if self.episode.end == "terminated" else "truncated"
            output.update({name: torch.ones(1, dtype=torch.bool) for name in ("done", ending)})
        return output

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Return the recorded action of the coming step, in ``tensordict`` if one is passed."""
        action = _step_of(
            self.episode, min(self._position, self.episode.stored_steps - 1), self._actions
        )
        return action if tensordict is None else tensordict.update(action)

    def _set_seed(self, seed: int | None) -> None:
        """A recording has no randomness."""


def _spec(data: Any) -> Composite:
    spec = Composite(shape=data.batch_size)
    for name, value in data.items():
        if is_non_tensor(value):
            spec[name] = NonTensor(data.batch_size, example_data=value.data)
        elif not isinstance(value, torch.Tensor):
            spec[name] = _spec(value)
        elif value.dtype == torch.bool:
            spec[name] = Categorical(2, value.shape, dtype=torch.bool)
        else:
            spec[name] = Unbounded(value.shape, dtype=value.dtype)
    return spec
