"""Reaches the recorders inside batched envs and collectors."""

from __future__ import annotations

from typing import Any

from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv

from recordkit.envs.torchrl import private
from recordkit.envs.torchrl.envs import WorkerInspector
from recordkit.errors import InputError


def dump_all(target: Any, *, suffix: str | None = None, step: int | None = None) -> None:
    """Call ``dump()`` on every recorder of an env or collector, including those in its workers.

    It returns when they have all finished.

    Args:
        target: a TorchRL env or collector.
        suffix: text to add, after ``_``, to the names of the clips that this call ends.
        step: the step at which to log those clips.
    """
    options = {"suffix": suffix, "step": step}
    if isinstance(target, TransformedEnv):
        target.transform.dump(**options)
        dump_all(target.base_env, suffix=suffix, step=step)
    elif isinstance(target, SerialEnv):
        for env in private.sub_envs(target):
            dump_all(env, suffix=suffix, step=step)
    elif isinstance(target, ParallelEnv):
        # Asking a worker for something that it lacks would end it.
        if not target.is_closed and "base_env" in WorkerInspector(target).names(()):
            if not private.shares_buffers(target):
                raise InputError("A ParallelEnv with use_buffers=False cannot be dumped. Close it.")
            private.call_workers(target, ("transform", "dump"), **options)
    elif isinstance(target, EnvBase):
        return
    elif isinstance(getattr(target, "env", None), EnvBase):
        dump_all(target.env, suffix=suffix, step=step)
    elif hasattr(target, "map_fn"):
        count = getattr(target, "num_collectors", None) or target.num_workers
        target.map_fn("env.transform.dump", [()] * count, [options] * count)
    else:
        raise InputError(f"dump_all takes a TorchRL env or collector, got {type(target).__name__}.")
