"""Keeps track of what feeds each logger, so that the feeders close first and lose nothing."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

from recordkit._base import lifecycle
from recordkit._base.worker import run_all

if TYPE_CHECKING:
    from recordkit.loggers.any_logger import AnyLogger


class Feeder(Protocol):
    """Something that logs to a logger, such as a recorder. One that buffers also has ``commit``."""

    def close(self) -> None: ...


_feeders: dict[str, weakref.WeakSet[Feeder]] = defaultdict(weakref.WeakSet)


def attach(logger: AnyLogger, feeder: Feeder) -> None:
    for token in logger._tokens():
        attach_to(token, feeder)
    if (implicit := logger._made_for_recorders()) is not None:
        lifecycle.register(implicit, lifecycle.Stage.LOGGER)
        implicit._begin()


def detach(logger: AnyLogger, feeder: Feeder) -> None:
    """Forget a feeder. A logger that was made for recorders leaves its run with the last one."""
    for token in logger._tokens():
        _feeders[token].discard(feeder)
        if not _feeders[token]:
            del _feeders[token]
            if (implicit := logger._made_for_recorders()) is not None and implicit._token == token:
                implicit._release_until_reused()


def attach_to(token: str, feeder: Feeder) -> None:
    _feeders[token].add(feeder)


def of(token: str) -> list[Feeder]:
    return list(_feeders.get(token, ()))


def commit(tokens: Iterable[str]) -> None:
    distinct = dict.fromkeys(feeder for token in tokens for feeder in of(token))
    run_all(feeder.commit for feeder in distinct if hasattr(feeder, "commit"))
