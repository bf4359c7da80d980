"""Feeds a recorder from finished batches instead of from an env."""

from __future__ import annotations

from typing import Any

import torch

from recordkit._util.dtypes import Key
from recordkit.adapters.torchrl.moments import TensorDictMoment
from recordkit.errors import InputError
from recordkit.pipeline.source import Source, flag_keys
from recordkit.recorders.base import Recorder

_TRAJECTORY: Key = ("collector", "traj_ids")
_VALID: Key = ("collector", "mask")


class _First(TensorDictMoment):
    """What a reset would have returned: those inputs of a step that are also outputs."""

    def __init__(self, step: Any, outputs: list[Key]) -> None:
        super().__init__(None, step)
        self._keys = set(outputs)

    def leaves(self) -> dict[Key, Any]:
        return {key: value for key, value in super().leaves().items() if key in self._keys}


class BatchFeed:
    def __init__(self, recorder: Recorder[Any]) -> None:
        self._recorder = recorder
        self._finished: torch.Tensor | None = None
        self._trajectories: torch.Tensor | None = None
        self._outputs: dict[Key, torch.Tensor] = {}

    def add(self, batch: Any) -> None:
        if not getattr(batch, "batch_size", None) or "next" not in batch.keys():  # noqa: SIM118
            raise InputError(
                "Expected a tensordict of transitions, with a 'next' entry and time as its last "
                "batch axis, as a collector or env.rollout() gives."
            )
        recorder, previous = self._recorder, None
        # An episode of one step may really be followed by its twin; a longer one cannot.
        is_long: Any = None
        for step in batch.unbind(-1) if batch.batch_size.numel() else ():
            moment = TensorDictMoment(step, step.get("next"))
            if previous is None:
                outputs = [key[1:] for key in moment.leaves() if key[0] == "next"]
                self._bind(step, outputs)
            total, ids, starts = recorder.lanes.total, moment.get(_TRAJECTORY), self._finished
            if starts is not None and ids is not None and self._trajectories is not None:
                starts = starts | (ids.reshape(total) != self._trajectories)
            elif starts is not None and previous is None and starts.is_cpu:
                # Without ids, only the data can tell a new rollout from the rest of the last one.
                for key, value in self._outputs.items():
                    if (given := moment.get(key)) is not None and given.shape == value.shape:
                        starts = starts | (given != value).reshape(total, -1).any(1)
            if starts is None or _maybe(starts):
                recorder.begin(_First(step, outputs), starts)
            # A batch may have been edited or shuffled, so an input is derived only where that is
            # right.
            moment.continues = previous is not None and _follows(previous, moment, outputs, starts)
            active, done = moment.get(_VALID), self._done(moment)
            if (
                starts is not None
                and ids is None
                and previous is not None
                and _maybe(starts & is_long)
            ):
                active = ~(starts & is_long & done & _repeats(previous, moment, outputs, total))
            if active is not None:
                active = active.reshape(total)
            is_long = torch.zeros_like(done) if starts is None else ~starts
            is_long = is_long if active is None else is_long | ~active
            if recorder.wants_step():
                recorder.step(moment, active if active is not None and _maybe(~active) else None)
            self._finished, previous = done, moment
            self._trajectories = None if ids is None else ids.reshape(total).clone()
        self._outputs = {
            key[1:]: value.clone()
            for key, value in (previous.leaves() if previous else {}).items()
            if key[0] == "next" and isinstance(value, torch.Tensor) and key[-1] != "reward"
        } or self._outputs

    def _bind(self, step: Any, outputs: list[Key]) -> None:
        recorder = self._recorder
        if recorder.is_bound and recorder.source.batch == step.batch_size:
            return
        keys = flag_keys(outputs, [key for key in outputs if key[-1] == "reward"])
        if not keys["done_keys"]:
            raise InputError("The batch needs ('next', 'done'), which says where its episodes end.")
        on_host = step.get(keys["done_keys"][0]).is_cpu
        recorder.bind(Source(tuple(step.batch_size), resets_on_host=on_host, **keys))
        self._finished = self._trajectories = None

    def _done(self, moment: TensorDictMoment) -> torch.Tensor:
        flags: list[Any] = [moment.get(key) for key in self._recorder.source.done_keys]
        return torch.cat([flag.reshape(self._recorder.lanes.total, -1) for flag in flags], 1).all(1)


def _maybe(mask: torch.Tensor) -> bool:
    """Whether any may be set. Asking a device would wait for it."""
    return not mask.is_cpu or bool(mask.any())


def _repeats(
    previous: TensorDictMoment, moment: TensorDictMoment, keys: list[Key], total: int
) -> Any:
    """``break_when_all_done`` pads a finished sub-env by repeating its last transition."""
    now, before = moment.leaves(), previous.leaves()
    same = [
        (now[key] == before[key]).reshape(total, -1).all(1)
        for output in keys
        for key in (output, ("next", *output))
        if isinstance(now.get(key), torch.Tensor) and key in before
    ]
    return torch.stack(same).all(0)


def _follows(
    previous: TensorDictMoment,
    moment: TensorDictMoment,
    keys: list[Key],
    starts: torch.Tensor | None,
) -> bool:
    if starts is None or not starts.is_cpu:
        return False
    inputs, outputs = moment.leaves(), previous.leaves()
    for key in keys:
        given, output = inputs.get(key), outputs.get(("next", *key))
        if isinstance(given, torch.Tensor) and isinstance(output, torch.Tensor):
            if not given.is_cpu or given.shape != output.shape:
                return False
            if not ((given == output).reshape(len(starts), -1).all(1) | starts).all():
                return False
        elif given is not None and repr(given) != repr(output):
            return False
    return True
