"""Lets the recorders in a ``RayCollector``'s workers finish before TorchRL kills them.

The collector does that by itself when its loop ends, with ``ray.kill``, which runs no clean-up. It
has no hook for this, so the one method that kills is wrapped.
"""

from __future__ import annotations

import functools
import sys
import time
from typing import Any

from recordkit.errors import warn

_TIMEOUT_SECONDS = 120.0


def guard() -> None:
    """Wrap ``RayCollector.stop_remote_collectors``, once, if TorchRL has loaded it."""
    cls = getattr(sys.modules.get("torchrl.collectors.distributed.ray"), "RayCollector", None)
    if cls is None or hasattr(stop := cls.stop_remote_collectors, "closes_recorders"):
        return

    @functools.wraps(stop)
    def close_then_stop(collector: Any) -> None:
        try:
            _close_workers(list(collector.remote_collectors))
        finally:
            stop(collector)

    close_then_stop.__dict__["closes_recorders"] = True
    cls.stop_remote_collectors = close_then_stop


def _close_workers(actors: list[Any]) -> None:
    # Local, so that it travels by value, and a worker that records nothing needs no recordkit.
    def close(worker: Any) -> None:
        if "recordkit" in sys.modules:
            env = getattr(worker, "env", None)
            worker.shutdown() if env is None else env.close(raise_if_closed=False)

    ray = sys.modules["ray"]
    if not actors or not ray.is_initialized():
        return
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    for pending in [actor.__ray_call__.remote(close) for actor in actors]:
        try:
            ray.get(pending, timeout=max(deadline - time.monotonic(), 0.1))
        except ray.exceptions.RayError as error:
            warn(f"A RayCollector's worker did not close, so its last steps may be lost: {error}")
