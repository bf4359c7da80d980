"""Resets and steps a live env of any library, with actions and results keyed as in a recording."""

from __future__ import annotations

import abc
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, Key, as_key, is_one_hot, key_name
from recordkit.errors import ReplayError
from recordkit.replay import trees
from recordkit.replay.layers import base_of, is_dm_env, is_gymnasium, is_torchrl, is_vector
from recordkit.replay.script import Values
from recordkit.replay.starts import reset_arguments, seed_dm_env


def stored_key(path: Key, stored: Collection[Key]) -> Key | None:
    """The stored key of the observation's leaf at ``path``, or None if it was not recorded."""
    prefixed = (f"observation_{path[0]}", *path[1:]) if path else ("observation",)
    spellings = (prefixed, path, ("observation", *path), () if path else ("pixels",))
    return next((key for key in spellings if key in stored), None)


def in_form_of(shape: tuple[int, ...], stored: Array) -> Array | None:
    """Fit a stored value to a shape, or None. TorchRL has one-hots where Gymnasium has indices."""
    size = math.prod(shape)
    if stored.size == size:
        return stored.reshape(shape)
    if stored.dtype.kind in "biu" and size == 1 and is_one_hot(stored.reshape(1, -1)):
        return np.asarray(stored.argmax()).reshape(shape)
    if stored.dtype.kind in "iu" and stored.size == 1 and 0 <= stored.item() < size:
        return np.asarray(np.arange(size) == stored.item()).reshape(shape)
    return None


def _given_arguments(start: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in reset_arguments(start).items() if value is not None}


def _action(actions: Values, key: Key, shape: tuple[int, ...]) -> Array:
    if (stored := actions.get(key, actions.get(key[1:]))) is None:
        raise ReplayError(
            f"The episode has no {key_name(key)!r}, which the env needs as an action."
        )
    if (fitted := in_form_of(shape, stored)) is None:
        raise ReplayError(
            f"{key_name(key)!r} was recorded with shape {list(stored.shape)}, but the env takes "
            f"{list(shape)}. Pass the kind of env that was recorded."
        )
    return np.array(fitted)


class Driver(abc.ABC):
    """Resets and steps a live env, with one subclass for each library.

    ``result`` is the latest observation, as the env's own ``reset`` would return it.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.base = env, base_of(env)
        self.result: Any = None
        # The latest step's reward and flags.
        self._outcome: dict[Key, object] = {}

    @property
    def is_batch(self) -> bool:
        return is_vector(self.base) or hasattr(self.base, "num_envs")

    @property
    def is_over(self) -> bool:
        return bool(np.all(trees.on_host(self._outcome.get(("done",), False))))

    @abc.abstractmethod
    def reset(self, start: Mapping[str, object]) -> None: ...

    def reset_with_seed(self, seed: int) -> None:
        if is_dm_env(self.base):
            seed_dm_env(self.base, seed)
        elif is_torchrl(self.base):
            self.env.set_seed(seed)
        self.reset({"seed": seed})

    @abc.abstractmethod
    def action(self, actions: Values) -> object:
        """The stored actions, as ``step`` takes them."""

    @abc.abstractmethod
    def step(self, action: object) -> None: ...

    def _observation(self) -> object:
        return self.result

    def latest_values(self, stored: Collection[Key]) -> dict[Key, object]:
        """What the latest reset or step gave for each of the ``stored`` keys that it has."""
        leaves = trees.leaves(self._observation())
        pairs = [(stored_key(path, stored), leaf) for path, leaf in leaves]
        pairs += self._outcome.items()
        return {key: value for key, value in pairs if key is not None and key in stored}


class GymnasiumDriver(Driver):
    """The driver of a single Gymnasium env, or of a batched simulator that is only reset."""

    def reset(self, start: Mapping[str, object]) -> None:
        self.result, self._outcome = self.env.reset(**_given_arguments(start))[0], {}

    def action(self, actions: Values) -> object:
        return self._action_of(self.env.action_space, ("action",), actions)

    def _action_of(self, space: Any, key: Key, actions: Values) -> object:
        spaces = getattr(space, "spaces", None)
        if isinstance(spaces, Mapping):
            return {n: self._action_of(s, (*key, str(n)), actions) for n, s in spaces.items()}
        if spaces is not None:
            return tuple(self._action_of(s, (*key, str(n)), actions) for n, s in enumerate(spaces))
        stored, counts = actions.get(key), getattr(space, "nvec", None)
        if stored is not None and counts is not None and stored.size == counts.sum() > counts.size:
            parts = np.split(stored, counts.cumsum()[:-1])  # TorchRL's one-hots, side by side.
            return np.array([part.argmax() for part in parts], space.dtype).reshape(space.shape)
        action = _action(actions, key, space.shape or ())
        return action.item() if type(space).__name__ in ("Discrete", "Text") else action

    def step(self, action: object) -> None:
        self.result, reward, terminated, truncated, _ = self.env.step(action)
        names = (("reward",), ("terminated",), ("truncated",), ("done",))
        values = (reward, terminated, truncated, terminated or truncated)
        self._outcome = dict(zip(names, values, strict=True))


class DmEnvDriver(Driver):
    """The driver of a dm_env. Its ``result`` is a ``TimeStep``."""

    def reset(self, start: Mapping[str, object]) -> None:
        self.result, self._outcome = self.env.reset(), {}

    def action(self, actions: Values) -> Array:
        return _action(actions, ("action",), self.env.action_spec().shape)

    def step(self, action: object) -> None:
        self.result = self.env.step(action)
        self._outcome = {("reward",): self.result.reward, ("done",): self.result.last()}

    def _observation(self) -> object:
        return self.result.observation


class TorchrlDriver(Driver):
    """The driver of a TorchRL env. Its ``result`` is the tensordict for the next step."""

    _output: Any = None

    @property
    def is_batch(self) -> bool:
        return bool(self.env.batch_size)

    def reset(self, start: Mapping[str, object]) -> None:
        arguments = _given_arguments(start) if is_gymnasium(self.base) else {}
        self.result = self._output = self.env.reset(**arguments)
        self._outcome = {}

    def action(self, actions: Values) -> object:
        for key in self.env.action_keys:
            zero = self.env.full_action_spec[key].zero()
            stored = _action(actions, as_key(key), tuple(zero.shape))
            self.result.set(key, trees.new_tensor(zero, stored))
        return self.result

    def step(self, action: object) -> None:
        stepped = self.env.step(action)
        self._output, self.result = stepped["next"], self.env.step_mdp(stepped)
        self._outcome = {("done",): self._output.get("done", False)}

    def latest_values(self, stored: Collection[Key]) -> dict[Key, object]:
        leaves = ((as_key(key), leaf) for key, leaf in self._output.items(True, True))
        return {key: leaf for key, leaf in leaves if key in stored and hasattr(leaf, "dtype")}


def driver_for(env: object) -> Driver:
    if is_torchrl(env):
        return TorchrlDriver(env)
    if is_dm_env(env):
        return DmEnvDriver(env)
    if is_gymnasium(env) or is_vector(env) or hasattr(env, "single_action_space"):
        return GymnasiumDriver(env)
    raise ReplayError(
        f"An episode is run again in an env of Gymnasium, TorchRL or dm_env, not in a "
        f"{type(env).__name__}."
    )
