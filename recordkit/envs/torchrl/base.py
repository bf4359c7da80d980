"""Turns a transform's hooks into a recorder's calls."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
import torchrl.collectors.distributed.ray  # noqa: F401 - so that the guard below finds it
from tensordict import TensorDict
from torchrl.envs import Transform

from recordkit._base import ray_collector
from recordkit._base.arrays import Value, as_tensor, without_waiting
from recordkit._base.dtypes import Key
from recordkit._base.worker import run_all
from recordkit.envs.controls import Controls
from recordkit.envs.probe import EnvTraits
from recordkit.envs.torchrl import envs, private, simulators
from recordkit.envs.torchrl.leaves import TensorDictLeaves
from recordkit.errors import InputError
from recordkit.tape.recorder import NOTHING, Recorder
from recordkit.tape.source import Row
from recordkit.tape.tape import Tape

RecorderT = TypeVar("RecorderT", bound=Recorder[Any])
HookT = TypeVar("HookT", bound=Callable[..., Any])

ray_collector.guard()


def untraced(hook: HookT) -> HookT:
    """Keep ``torch.compile`` out of a hook, where it would compile every helper in turn."""
    return torch.compiler.disable(hook)  # type: ignore[no-untyped-call,no-any-return]


class Link(Generic[RecorderT]):
    """A recorder and the env that it follows."""

    def __init__(self, recorder: RecorderT, base: Any) -> None:
        self.recorder = recorder
        self.base = None if base is None else weakref.ref(base)
        self.batch: torch.Size | None = None
        self.device: torch.device | None = None
        self.traits = EnvTraits()
        self.leaves = TensorDictLeaves({})
        self.reset_keys: list[Any] = []
        self.changed_later: frozenset[Key] = frozenset()
        self.drops_finished_rows = self.may_be_captured = self.may_skip_steps = False
        self.finished: torch.Tensor | None = None
        # What the coming step is given, and whether the recorder wants that step.
        self.given: Any = None
        self.is_wanted = self.awaits_step = False

    def render(self, chosen: Sequence[int]) -> Any:
        base = self.base and self.base()
        return None if base is None else envs.render(base, self.traits, chosen)

    def observe(self) -> Row:
        """The observations that the coming step is given, as far as they are the recorder's own."""
        if self.recorder.lost_at == self.recorder.steps:
            return NOTHING  # The caller never got the lost call's result, so `given` may be stale.
        known = self.recorder.source.observation_keys - self.changed_later
        row = {k: v for k, v in zip(*self.leaves.of_reset(self.given), strict=True) if k in known}
        return tuple(row), [*row.values()]

    def notice_skipped_step(self) -> None:
        """TorchRL calls no hook for a step that an earlier transform has masked out."""
        if self.awaits_step and self.recorder.is_in_call:
            self.recorder.cancel_step()
        self.awaits_step = False

    def is_being_captured(self) -> bool:
        """A CUDA graph would replay the copies into one row for ever, and run no Python."""
        if not torch.cuda.is_current_stream_capturing():
            return False
        self.recorder.inbox.warn_once(
            "lost",
            "The env's step is being captured in a CUDA graph. Steps that are replayed from it are "
            "not recorded: record their results with TensorDictRecorder.add() instead.",
        )
        self.recorder.inbox.emit_warnings()
        self.recorder.is_in_call = True  # So the next step that runs in Python begins with a gap.
        return True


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
        link = Link(self._recorder(), base)
        self.links.append(link)
        return link

    def _recorder(self) -> RecorderT:
        recorder = self.factory()
        if self.is_paused:
            recorder.pause()
        return recorder

    def renew(self, factory: Callable[[], RecorderT]) -> None:
        """Go on with other options, in place of recorders that have been closed."""
        self.factory = factory
        for link in self.links:
            recorder = self._recorder()
            recorder.go_on_from(link.recorder)
            link.recorder, link.batch = recorder, None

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


def setting(name: str) -> Any:
    """An option that can be changed while recording. What is in progress ends there."""

    def change(self: RecorderTransform[Any], value: Any) -> None:
        factory = self._make_factory(**self._settings | {name: value})
        for recorder in self._recorders():
            recorder.pause()  # Unlike closing, this can still render a last frame.
        self.close()
        self._settings[name] = value
        self._shared.renew(factory)

    about = f"The option ``{name}``. Setting it ends what is being recorded, and goes on anew."
    return property(lambda self: self._settings[name], change, doc=about)


class RecorderTransform(Controls, Transform, Generic[RecorderT]):
    """The base of the recorders that are TorchRL transforms.

    TorchRL calls ``_inv_call`` before a step and ``_reset_env_preprocess`` before a reset.
    """

    def __init__(
        self,
        make_factory: Callable[..., Callable[[], RecorderT]],
        settings: dict[str, Any],
        **keys: Any,
    ) -> None:
        shared = Shared(make_factory(**settings))
        Transform.__init__(self, **keys)
        self.__dict__.update(_make_factory=make_factory, _settings=settings)
        self.__dict__.update(_shared=shared, _cached_link=None)
        pairs = zip(self.in_keys, self.out_keys, strict=True)
        self.__dict__.update(_copies=[pair for pair in pairs if pair[0] != pair[1]])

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
        """Deliver everything and free the buffers. Recording starts afresh with the next step."""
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
            if private.is_throwaway():
                return None
            self._bind(link, data)
        return link

    def _bind(self, link: Link[RecorderT], data: Any) -> None:
        env = envs.env_of(self)
        if env is None:
            raise InputError(f"This {type(self).__name__} is not attached to an env.")
        link.traits = envs.traits_of(env)
        base, source = envs.innermost(env), envs.describe(env, self, link.traits, data, link.render)
        source.track = simulators.tracker(env, self, source.batch)
        link.recorder.bind(source, Tape.of(base))
        link.leaves = TensorDictLeaves(source.groups)
        link.reset_keys, link.changed_later = list(env.reset_keys), envs.changed_later(env, self)
        link.may_skip_steps = envs.may_skip_steps(env, self)
        link.drops_finished_rows = not env.batch_locked and data.batch_size.numel() > 1
        link.may_be_captured = any(getattr(v, "is_cuda", False) for v in data.values(True, True))
        link.batch, link.device = data.batch_size, base.device

    def empty_cache(self) -> None:
        """TorchRL calls this when the chain of transforms changes."""
        super().empty_cache()
        link, env = self.__dict__.get("_cached_link"), envs.env_of(self)
        if link is not None and env is not None:
            link.changed_later = envs.changed_later(env, self)
            link.may_skip_steps = envs.may_skip_steps(env, self)

    @untraced
    def _reset_env_preprocess(self, tensordict: Any) -> Any:
        link = self._cached_link
        if link is None and (env := envs.env_of(self)) is not None:
            link = self._shared.link(envs.innermost(env))
        if (
            link is None
            or link.batch is None
            or (link.may_be_captured and link.is_being_captured())
        ):
            return tensordict
        link.notice_skipped_step()
        has_batch = tensordict is not None and tensordict.batch_size == link.batch
        link.recorder.before_reset(_reset_mask(tensordict, link) if has_batch else None)
        return tensordict

    @untraced
    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        self._copy_keys(tensordict_reset)
        if (link := self._link(tensordict_reset)) is None:
            return tensordict_reset
        if link.may_be_captured and link.is_being_captured():
            return tensordict_reset
        base = link.base() if link.base else None
        has_moved = base is not None and base.device != link.device
        if has_moved or tensordict_reset.batch_size != link.batch:
            self._bind(link, tensordict_reset)
        mask = _reset_mask(tensordict, link)
        if link.finished is not None:
            link.finished = None if mask is None else link.finished & ~as_tensor(mask)
        link.recorder.reset(functools.partial(link.leaves.of_reset, tensordict_reset), mask)
        return tensordict_reset

    @untraced
    def _reset_on_native_autoreset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        return self._reset(tensordict, tensordict_reset)

    @untraced
    def _inv_call(self, tensordict: Any) -> Any:
        link = self._cached_link
        if link is None or link.batch is None:
            link = None if envs.env_of(self) is None else self._link(tensordict)
        if link is None:  # It is in a replay buffer, or in an env that is only probed.
            return tensordict
        if link.may_be_captured and link.is_being_captured():
            return tensordict
        active = _step_mask(tensordict)
        if active is None or link.drops_finished_rows or active.any():  # Else TorchRL won't step.
            if link.awaits_step:
                link.notice_skipped_step()
            _before_step(link, tensordict)
            link.awaits_step = link.may_skip_steps
        return tensordict

    @untraced
    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        link = self._cached_link
        if self._copies:
            self._copy_keys(next_tensordict)
        if (link is None or link.batch is None) and (link := self._link(next_tensordict)) is None:
            return next_tensordict
        if link.may_be_captured and link.is_being_captured():
            return next_tensordict
        recorder, given, output, active = link.recorder, tensordict, next_tensordict, None
        link.awaits_step = False
        if not recorder.is_in_call:
            _before_step(link, given)
        if recorder.lanes.total > 1:
            active = _step_mask(given)
            if link.drops_finished_rows:
                given, output, active = _restore_rows(link, given, output, active)
            active = None if active is None else active.reshape(-1)
        if not link.is_wanted:
            recorder.pass_step(active)
        elif callable(recorder.selection.trigger):
            keys, values = link.leaves.of_step(given, output)
            recorder.step(keys, values, active, lambda: given.copy().set("next", output))
        else:
            recorder.step(*link.leaves.of_step(given, output), active)
        return next_tensordict

    def _copy_keys(self, data: Any) -> Any:
        for source, target in self._copies:
            if (value := data.get(source, None)) is not None:
                data.set(target, value)
        return data

    def _call(self, next_tensordict: Any) -> Any:
        return next_tensordict

    def forward(self, tensordict: Any) -> Any:
        return tensordict


def _before_step(link: Link[Any], given: Any) -> None:
    link.given = given
    link.is_wanted = link.recorder.before_step(link.observe)
    link.given = None


def _step_mask(given: Any) -> Any:
    return (private.entries(given) if type(given) is TensorDict else given).get("_step", None)


def _reset_mask(tensordict: Any, link: Link[Any]) -> Value | None:
    mask, recorder = None, link.recorder
    if recorder.lanes.total == 1 and recorder.source.autoreset != "native":
        return None  # If a lone env is reset at all, its mask is true: no need to ask its device.
    for key in link.reset_keys if tensordict is not None else ():
        if (flags := tensordict.get(key, None)) is not None:
            flags = without_waiting(flags).reshape(recorder.lanes.total, -1)
            flags = flags[:, 0] if flags.shape[1] == 1 else flags.any(1)
            if key == "_reset":
                return flags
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
