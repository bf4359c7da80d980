"""Records EnvPool's synchronous form, whose rows are always the same sub-envs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from recordkit._base.dtypes import Array
from recordkit.envs.options import Setup
from recordkit.envs.simulators import Simulator
from recordkit.errors import InputError

_ADVICE = (
    "record() takes EnvPool's synchronous form only: env_type='gymnasium', no batch_size, and "
    "step() for all sub-envs. For another, give its rows to a recordkit.LoopRecorder."
)


class EnvPool(Simulator):
    """The adapter for EnvPool. Its partial reset returns only the rows of the reset sub-envs."""

    CALLS = ("reset", "step", "send", "recv", "async_reset", "xla")

    def __init__(self, env: Any, setup: Setup) -> None:
        base = getattr(env, "unwrapped", env)
        is_gymnasium = hasattr(base, "single_observation_space")
        if base.is_async or base.config.get("max_num_players", 1) > 1 or not is_gymnasium:
            raise InputError(_ADVICE)
        super().__init__(env, replace(setup, autoreset=setup.autoreset or "next_step"))

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        count = self.env.num_envs
        ids = args[0] if args else kwargs.get("env_id")
        if (reset_mask := (kwargs.get("options") or {}).get("reset_mask")) is not None:
            ids = np.flatnonzero(reset_mask)
        if ids is None:
            return super().reset(*args, **kwargs)
        mask = np.isin(np.arange(count), ids)
        with self._calling():
            self._feed.before_reset(mask)
            last_observation = self._recorder.observation
            observation, info = result = self.env.reset(*args, **kwargs)
            rows = info["env_id"]
            full_observation = _scattered(observation, rows, count, last_observation)
            names = {entry[0] for entry in self.setup.info_entries}
            entries = {name: info[name] for name in names if name in info}
            self._feed.reset(full_observation, _scattered(entries, rows, count, None), mask)
        return result

    def step(self, action: object, env_id: ArrayLike | None = None) -> Any:
        if env_id is not None and not np.array_equal(env_id, self.env.all_env_ids):
            raise InputError(_ADVICE)
        return super().step(action)

    def send(self, *args: object, **kwargs: object) -> NoReturn:
        raise InputError(_ADVICE)

    recv = async_reset = xla = send


def _scattered(value: Any, rows: Array, count: int, others: Any) -> Any:
    """Return a value for all sub-envs: ``value`` in ``rows``, and ``others`` or zeros elsewhere."""
    if isinstance(value, Mapping):
        return {
            name: _scattered(inner, rows, count, None if others is None else others[name])
            for name, inner in value.items()
        }
    batch = np.zeros((count, *value.shape[1:]), value.dtype) if others is None else others.copy()
    batch[rows] = value
    return batch
