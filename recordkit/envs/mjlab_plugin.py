"""Makes mjlab's own ``train`` record, if ``RECORDKIT_DIR`` is set. mjlab imports this as it starts.

Without that variable, this module imports and changes nothing.
"""

from __future__ import annotations

import functools
import importlib
import os
from pathlib import Path
from typing import Any

# How many sub-envs have all their episodes stored. The others have only the flight recorder.
_FULL_ENVS = 32
_LOOKBACK_STEPS = 100
_LOOKBACK_BYTES = 256 << 20


def record_training(runner: Any, root: Path) -> Any:
    """Return the runner's env, recorded into a folder under ``root`` named like mjlab's log."""
    from recordkit._base.values import flatten
    from recordkit.envs.one_line import record
    from recordkit.tape.context import EnvContext

    base, log_dir = runner.env.unwrapped, runner.logger.log_dir
    if log_dir is None or EnvContext.find(base) is not None:  # The user has called record().
        return None
    step_bytes = sum(value.nbytes for value in flatten(base.obs_buf, "/").values())
    frames_per_iteration = runner.cfg["num_steps_per_env"] * base.num_envs * runner.gpu_world_size
    env = record(
        base,
        root.joinpath(*Path(log_dir).parts[-2:]),
        video=False,
        episode_envs=range(min(_FULL_ENVS, base.num_envs)),
        episode_lookback=max(min(_LOOKBACK_STEPS, _LOOKBACK_BYTES // step_bytes), 1),
        hparams=runner.cfg,
        if_exists="resume",  # The folder is this training's alone, but each rank has its own seed.
        start_step=runner.current_learning_iteration * frames_per_iteration or None,
    )
    env._recordkit.join_after_reset(base.obs_buf)
    return env


def _install(root: Path) -> None:
    runner_class = importlib.import_module("rsl_rl.runners").OnPolicyRunner
    learn = runner_class.learn

    @functools.wraps(learn)
    def record_and_learn(runner: Any, *args: object, **kwargs: object) -> object:
        record_training(runner, root)
        return learn(runner, *args, **kwargs)

    runner_class.learn = record_and_learn


if folder := os.environ.get("RECORDKIT_DIR"):
    _install(Path(folder).expanduser().absolute())
