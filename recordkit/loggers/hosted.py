"""What the loggers for tracking servers share."""

from __future__ import annotations

import argparse
import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any

from recordkit._secrets import without_secrets
from recordkit.errors import InputError
from recordkit.loggers.base import Logger
from recordkit.loggers.steps import Point
from recordkit.runs.experiments import Claim, as_facts


def legal_name(name: str, forbidden: str, limit: int) -> str:
    """``name`` if an SDK's pattern and length allow it, or else a legible, unique substitute."""
    parts = [re.sub(forbidden, "_", part) for part in name.split("/") if part.strip(". ")]
    allowed = "/".join(parts)[:limit].rstrip("/")
    if allowed == name:
        return name
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"{allowed[: limit - 9]}-{digest}"


def rows_of(points: list[Point]) -> list[tuple[dict[str, float], int]]:
    """The points as ``(values by name, step)``, for an SDK that takes a row at a time."""
    rows: list[tuple[dict[str, float], int]] = []
    latest: dict[int, dict[str, float]] = {}
    for name, value, step in points:
        # Episodes that end at one step repeat their names, so each of them gets a row.
        if step not in latest or name in latest[step]:
            latest[step] = {}
            rows.append((latest[step], step))
        latest[step][name] = value
    return rows


def public_address(address: str) -> str:
    """A server's address without its user, password or token."""
    return str(without_secrets(re.sub(r"//.*@", "//", address, count=1))).rstrip("/")


def with_public_config(options: dict[str, Any]) -> dict[str, Any]:
    """The options for an SDK's ``init``, with the secrets in their ``config`` hidden."""
    config = options.get("config")
    if isinstance(config, argparse.Namespace):
        config = vars(config)
    return options | {"config": without_secrets(config)} if isinstance(config, Mapping) else options


def reason_of(error: BaseException) -> str:
    """An SDK's error as a short text, without the secrets of any address that it quotes."""
    return f"{without_secrets(f'{type(error).__name__}: {error}'):.300}"


def gap_of(state: Mapping[str, Any]) -> str | None:
    """Why the server may lack values for good, given the ``run.json`` of a run that has ended."""
    was_killed = state.get("ended", "") is None
    # MLflow's values wait in our own outbox, which outlives a kill.
    if was_killed and state.get("backend", {}).get("type") != "mlflow":
        return "the run was killed before the SDK had saved its last values"
    return state.get("gap")


class Hosted(Logger):
    """A logger for a tracking server.

    Since the run folder has every value, an error of the SDK is a warning, and training goes on.
    W&B and MLflow resume their run by its ``id``, which the folder keeps.
    """

    id: str | None = None

    def _admit_config(self, options: Mapping[str, object]) -> None:
        """Refuse another experiment's ``config``, before the SDK can change its run."""
        if isinstance(config := options.get("config"), Mapping):
            self._admit(Claim(as_facts(config)), is_final=True)

    def _remember_backend(self, kind: str, **options: object) -> None:
        """Save what ``recordkit sync`` needs to know. ``options`` must hold no secret."""
        backend = {"type": kind, "options": options}
        self._remember(name=self.exp_name, backend=backend, gap=gap_of(self._run_state), ended=None)

    def _finish(self, timeout: float | None) -> None:
        """Also save the outcome as ``ended``, since a later logger may change ``status``."""
        try:
            super()._finish(timeout)
        finally:
            if self.run_dir.exists() and not (self._is_muted or self._is_copy):
                self._remember(ended=self._outcome)

    def _forward(self, hook: Callable[..., object], *args: object) -> None:
        try:
            hook(*args)
        except Exception as error:
            self._report_gap(
                f"the SDK raised {type(error).__name__}",
                f"{self!r} could not pass a value on to its SDK: {reason_of(error)}. Logging goes "
                f"on, and every value is in {self.run_dir}.",
            )

    def _report_gap(self, reason: str, warning: str) -> None:
        """Warn that something will never reach the server, and save that for ``sync`` to say."""
        self._inbox.warn_once(reason, warning)
        if self._run_state.get("gap") != reason:
            self._remember(gap=reason)

    def _report_replaced(self, former: str, why: str) -> None:
        self._remember(former_ids=[*self._run_state.get("former_ids", ()), former])
        self._report_gap(
            f"the earlier values went to the run {former}",
            f"The run {former} {why}, so logging goes on in a new one.",
        )

    def _checkpoint_state(self) -> dict[str, Any]:
        return {"id": self.id}

    def _load_checkpoint_state(self, state_dict: Mapping[str, Any]) -> None:
        saved = state_dict.get("id")
        if saved and self.id and saved not in (self.id, *self._run_state.get("former_ids", ())):
            raise InputError(
                f"The checkpoint is from run {saved!r}, but this logger writes to {self.id!r}. "
                "Resume it with get_logger(..., state_dict=state)."
            )
