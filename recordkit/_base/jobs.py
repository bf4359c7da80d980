"""Which job this process is part of, and its rank in it."""

from __future__ import annotations

import hashlib
import multiprocessing
import os
import sys
from types import ModuleType

from recordkit._base.leases import machine


def rank() -> int:
    """This process's rank in a ``torch.distributed`` job, or 0."""
    if (distributed := _initialized_distributed()) is not None:
        return int(distributed.get_rank())
    # torchrun sets these before the process group exists.
    number = os.environ.get("RANK", "")
    return int(number) if number.isdecimal() and "WORLD_SIZE" in os.environ else 0


def job() -> str:
    """A name that the ranks of a job share, or else a process and the workers that it starts."""
    if "WORLD_SIZE" in os.environ or _initialized_distributed() is not None:
        names = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")
        parts: list[object] = [os.environ.get(name) for name in names]
    else:
        main_process = multiprocessing.parent_process() or multiprocessing.current_process()
        parts = [machine(), main_process.pid]
    return os.environ.get("RECORDKIT_JOB") or hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def variables() -> dict[str, str]:
    """The environment that gives another process this one's job and rank."""
    ranks = {"RANK": str(rank()), "WORLD_SIZE": str(rank() + 1)} if rank() else {}
    return {"RECORDKIT_JOB": job(), **ranks}


def _initialized_distributed() -> ModuleType | None:
    distributed = sys.modules.get("torch.distributed")
    has_group = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed if has_group else None
