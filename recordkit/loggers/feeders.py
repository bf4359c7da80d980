"""Keeps track of what feeds each logger, so that it is closed first and loses nothing."""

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
    if (own := logger._made_for_recorders()) is not None:
        lifecycle.register(own, lifecycle.Stage.LOGGER)
        own._begin()


def detach(logger: AnyLogger, feeder: Feeder) -> None:
    """A logger that was made for recorders lets go of its files with the last of them."""
    for token in logger._tokens():
        _feeders[token].discard(feeder)
        if not _feeders[token]:
            del _feeders[token]
            if (own := logger._made_for_recorders()) is not None and own._token == token:
                own._release_until_reused()


def attach_to(token: str, feeder: Feeder) -> None:
    _feeders[token].add(feeder)


def of(token: str) -> list[Feeder]:
    return list(_feeders.get(token, ()))


def commit(tokens: Iterable[str]) -> None:
    found = {id(feeder): feeder for token in tokens for feeder in of(token)}
    run_all(feeder.commit for feeder in found.values() if hasattr(feeder, "commit"))
