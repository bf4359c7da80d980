"""Records EnvPool's synchronous form, whose rows are always the same sub-envs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.envs.options import Setup
from recordkit.envs.simulators import Simulator
from recordkit.errors import InputError

_ADVICE = (
    "record() takes EnvPool's synchronous form only: env_type='gymnasium', no batch_size, and "
    "step() for all sub-envs. For another, give its rows to a recordkit.LoopRecorder."
)


class EnvPool(Simulator):
    """The adapter for EnvPool: a Gymnasium vector env whose partial reset gives only its rows."""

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
        if (asked := (kwargs.get("options") or {}).get("reset_mask")) is not None:
            ids = np.flatnonzero(asked)
        if ids is None:
            return super().reset(*args, **kwargs)
        mask = np.isin(np.arange(count), ids)
        with self._calling():
            self._feed.before_reset(mask)
            earlier = self._recorder.observation
            observation, info = result = self.env.reset(*args, **kwargs)
            rows = info["env_id"]
            whole = _scattered(observation, rows, count, earlier)
            names = {entry[0] for entry in self.setup.info_entries}
            entries = {name: info[name] for name in names if name in info}
            self._feed.reset(whole, _scattered(entries, rows, count, None), mask)
        return result

    def step(self, action: Any, env_id: Any = None) -> Any:
        if env_id is not None and not np.array_equal(env_id, self.env.all_env_ids):
            raise InputError(_ADVICE)
        return super().step(action)

    def send(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(_ADVICE)

    recv = async_reset = xla = send


def _scattered(value: Any, rows: Array, count: int, others: Any) -> Any:
    """A value for all sub-envs, from one for ``rows`` and, if known, one for the others."""
    if isinstance(value, Mapping):
        return {
            name: _scattered(inner, rows, count, None if others is None else others[name])
            for name, inner in value.items()
        }
    whole = np.zeros((count, *value.shape[1:]), value.dtype) if others is None else others.copy()
    whole[rows] = value
    return whole
