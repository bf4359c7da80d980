"""Ties a recorder or a monitor to its logger, so that it closes first and loses nothing."""

from __future__ import annotations

from recordkit.loggers.any_logger import AnyLogger, Feeder


def attach(logger: AnyLogger, feeder: Feeder) -> None:
    logger._attach(feeder)


def detach(logger: AnyLogger, feeder: Feeder) -> None:
    logger._detach(feeder)
