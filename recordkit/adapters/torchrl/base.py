"""Turns a transform's hooks into a recorder's ``begin`` and ``step``."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
import torchrl.collectors.distributed.ray  # noqa: F401 - so that the guard below finds it
from torchrl.envs import Transform

from recordkit._util import ray_collector
from recordkit.adapters.controls import Controls
from recordkit.adapters.probe import Facts
from recordkit.adapters.torchrl import envs
from recordkit.adapters.torchrl.batches import BatchFeed
from recordkit.adapters.torchrl.moments import Renderer, TensorDictMoment
from recordkit.errors import InputError
from recordkit.loggers.owner import run_all
from recordkit.recorders.base import Recorder

RecorderT = TypeVar("RecorderT", bound=Recorder[Any])

ray_collector.guard()


class Link(Generic[RecorderT]):
    """A recorder and the env that it follows."""

    def __init__(self, recorder: RecorderT, base: Any) -> None:
        self.recorder = recorder
        self.base = None if base is None else weakref.ref(base)
        self.batch: torch.Size | None = None
        self.device: torch.device | None = None
        self.facts = Facts()
        self.reset_keys: list[Any] = []
        self.drops_finished_rows = False
        self.finished: torch.Tensor | None = None
        self.batches = BatchFeed(recorder)

    @property
    def renderer(self) -> Renderer | None:
        return None if self.facts.renderer == "none" else self._render

    def _render(self, chosen: Sequence[int]) -> Any:
        base = self.base and self.base()
        return None if base is None else envs.render(base, self.facts, chosen)


class Shared(Generic[RecorderT]):
    """What a transform and its clones have in common: TorchRL clones transforms silently.

    Clones on one env share a recorder. A pickled or deep-copied transform has the settings only.
    """

    def __init__(self, factory: Callable[[], RecorderT]) -> None:
        self.factory = factory
        self.is_paused = False
        self.links: list[Link[RecorderT]] = []
        weakref.finalize(self, _close_dropped, self.links).atexit = False

    def link(self, base: Any) -> Link[RecorderT]:
        for link in self.links:
            if (link.base is None and base is None) or (
                link.base and base is link.base() is not None
            ):
                return link
        link = Link(self.factory(), base)
        if self.is_paused:
            link.recorder.pause()
        self.links.append(link)
        return link

    def __reduce__(self) -> tuple[Any, ...]:
        return Shared, (self.factory,), {"is_paused": self.is_paused}

    def __deepcopy__(self, memo: dict[int, Any]) -> Shared[RecorderT]:
        twin = Shared(self.factory)
        twin.is_paused = self.is_paused
        return twin


def _close_dropped(links: list[Link[Any]]) -> None:
    """An env that was never closed has been collected, perhaps on one of its own workers."""
    for link in links:
        if link.recorder.is_open:
            # If no thread can start, the process is ending, and closes the recorder itself.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=link.recorder.close, name="recordkit-close").start()


class RecorderTransform(Controls, Transform, Generic[RecorderT]):
    def __init__(self, factory: Callable[[], RecorderT], **keys: Any) -> None:
        Transform.__init__(self, **keys)
        self.__dict__.update(_shared=Shared(factory), _cached_link=None)

    def _recorders(self) -> list[RecorderT]:
        return [link.recorder for link in self._shared.links]

    def pause(self) -> None:
        self._shared.is_paused = True
        super().pause()

    def resume(self) -> None:
        self._shared.is_paused = False
        super().resume()

    def trigger(self, reason: str = "manual") -> None:
        if not self._shared.links:  # Nothing to save yet, but a missing lookback is still an error.
            self._shared.factory().trigger(reason)
        super().trigger(reason)

    def close(self) -> None:
        run_all(recorder.close for recorder in self._recorders())

    def clone(self) -> Any:
        twin = super().clone()
        twin.__dict__["_cached_link"] = None
        return twin

    def reset_parent(self) -> None:
        super().reset_parent()
        self.__dict__["_cached_link"] = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cached_link": None}

    def _link(self, data: Any) -> Link[RecorderT] | None:
        link: Link[RecorderT] | None = self._cached_link
        if link is None:
            link = self._shared.link(envs.innermost(envs.env_of(self)))
            self.__dict__["_cached_link"] = link
        if link.batch is None:
            if envs.is_throwaway():
                return None
            self._bind(link, data)
        return link

    def _bind(self, link: Link[RecorderT], data: Any) -> None:
        env = envs.env_of(self)
        if env is None:
            raise InputError(f"This {type(self).__name__} is not attached to an env.")
        link.facts = envs.facts_of(env)
        link.recorder.bind(envs.describe(env, self, link.facts, data))
        link.reset_keys = list(env.reset_keys)
        link.drops_finished_rows = not env.batch_locked and data.batch_size.numel() > 1
        link.batch, link.device = data.batch_size, envs.innermost(env).device

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        return self._begin(tensordict, tensordict_reset, is_autoreset=False)

    def _reset_on_native_autoreset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        return self._begin(tensordict, tensordict_reset, is_autoreset=True)

    def _begin(self, tensordict: Any, tensordict_reset: Any, *, is_autoreset: bool) -> Any:
        if (link := self._link(tensordict_reset)) is None:
            return tensordict_reset
        base = link.base() if link.base else None
        has_moved = base is not None and base.device != link.device
        if has_moved or tensordict_reset.batch_size != link.batch:
            self._bind(link, tensordict_reset)
        recorder = link.recorder
        # If a lone env is reset at all, its mask is true: no need to ask its device.
        is_single = recorder.lanes.total == 1 and recorder.source.autoreset != "native"
        mask = None if is_single else _reset_mask(tensordict, link)
        link.finished = None if mask is None or link.finished is None else link.finished & ~mask
        moment = TensorDictMoment(None, tensordict_reset, link.renderer)
        moment.is_autoreset = is_autoreset
        recorder.begin(moment if self._has_data() else None, mask)
        return tensordict_reset

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        if (link := self._link(next_tensordict)) is None:
            return next_tensordict
        recorder = link.recorder
        if not recorder.wants_step(self._has_data()):
            return next_tensordict
        given, output, active = tensordict, next_tensordict, None
        if recorder.lanes.total > 1:
            active = given.get("_step", None)
            if link.drops_finished_rows:
                given, output, active = _restore_rows(link, given, output, active)
        moment = TensorDictMoment(given, output, link.renderer)
        recorder.step(moment, None if active is None else active.reshape(-1))
        return next_tensordict

    def _has_data(self) -> bool:
        return True

    def _call(self, next_tensordict: Any) -> Any:
        return next_tensordict

    def forward(self, tensordict: Any) -> Any:
        return tensordict


def _reset_mask(tensordict: Any, link: Link[Any]) -> torch.Tensor | None:
    mask = None
    for key in link.reset_keys if tensordict is not None else ():
        if (flags := tensordict.get(key, None)) is not None:
            flags = flags.reshape(link.recorder.lanes.total, -1)
            flags = flags[:, 0] if flags.shape[1] == 1 else flags.any(1)
            if key == "_reset":
                return flags  # type: ignore[no-any-return]
            mask = flags if mask is None else mask | flags
    return mask


def _restore_rows(link: Link[Any], given: Any, output: Any, active: Any) -> tuple[Any, Any, Any]:
    """An env that isn't batch-locked passes only the rows that step, and doesn't say which."""
    total = link.recorder.lanes.total
    if output.batch_size != link.batch:
        active = None if link.finished is None else ~link.finished
        if active is None or int(active.sum()) != output.batch_size.numel():
            raise InputError(
                f"The env was reset with batch size {list(link.batch or ())} but stepped with "
                f"{list(output.batch_size)}, and not because the other rows are done, so the "
                "recorder cannot tell which sub-envs these are. Reset before changing the batch."
            )
        full = [each.new_zeros(total) for each in (given, output)]
        full[0][active], full[1][active] = given, output
        given, output = (each.reshape(link.batch) for each in full)
    if (done := output.get("done", None)) is not None:
        done = done.reshape(total, -1).any(1)
        link.finished = done if active is None else done | ~active.reshape(-1)
    return given, output, active
