"""Turns a transform's hooks into a recorder's calls.

Its ``VecGymEnvTransform`` puts stand-ins, zeros or NaN, in place of a terminal step's observations,
and hands on what it took out as a partial reset. Isaac Lab's own wrapper has such stand-ins too.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torchrl.collectors.distributed.ray  # noqa: F401 - so that the guard below finds it
from tensordict import TensorDict
from torchrl.envs import Transform
from torchrl.envs.transforms import VecGymEnvTransform

from recordkit._base import arrays, ray_collector
from recordkit._base.arrays import Value, as_tensor, without_waiting
from recordkit._base.dtypes import Key, as_key, spelled
from recordkit._base.values import is_instance
from recordkit._base.worker import run_all
from recordkit.envs.controls import Controls
from recordkit.envs.options import Setup
from recordkit.envs.probe import EnvTraits
from recordkit.envs.torchrl import envs, private
from recordkit.envs.torchrl.leaves import reset_call, step_call
from recordkit.errors import InputError
from recordkit.replay.starts import Watch
from recordkit.tape.context import EnvContext
from recordkit.tape.maker import Call
from recordkit.tape.recorder import ATTENTION, Recorder
from recordkit.tape.source import Row, Source


@dataclass(frozen=True)
class Swap:
    """An env's ``VecGymEnvTransform``, and the keys whose true values it takes out."""

    transform: Any
    restored: frozenset[Key]

    @property
    def has_swapped(self) -> bool:
        return private.swapped_out(self.transform) is not None

    def restore(self, step: Row) -> None:
        if (taken_out := private.swapped_out(self.transform)) is not None:
            for key in self.restored:
                if (value := taken_out.get(spelled(key), None)) is not None:
                    step["next", *key] = value


def follow_swap(env: Any, recorder: Any, traits: EnvTraits, source: Source) -> Swap | None:
    """If the env has such a transform, say in ``source`` how it really resets."""
    swaps = [each for each in envs.chain(env) if isinstance(each, VecGymEnvTransform)]
    base, earlier = envs.innermost(env), envs.before(env, recorder)
    is_isaacs = is_instance(base, "isaaclab_rl.torchrl.vecenv_wrapper", "IsaacLabTorchRLWrapper")
    if not (swaps or is_isaacs) or source.announces_resets:
        return None
    readers = vars(base).get("_info_dict_reader") or ()
    of_info = {name for reader in readers for name in reader.info_spec.keys()}  # noqa: SIM118
    own = {as_key(key) for key in base.observation_spec.keys(True, True)}
    false = {key for key in own if key[0] not in of_info}
    is_swapped = any(each is swap for each in earlier for swap in swaps[:1])
    restored: set[Key] = set()
    if traits.autoreset == "next_step":  # What it took out was the terminal observation.
        source.autoreset = "next_step"
        false = restored = false if is_swapped else set()
    else:
        source.resets_early = True
        if is_swapped and ("final", "observation") in own:  # Only this one is put back.
            false.discard(("observation",))
        if is_isaacs and getattr(base.unwrapped.cfg, "compute_final_obs", False):
            false.clear()
    for transform in earlier:
        if not false.isdisjoint(map(as_key, transform.in_keys or ())):
            written = set(map(as_key, transform.out_keys or ()))
            false, restored = false | written, restored - written
    source.blanked_keys = frozenset(false - restored)
    return Swap(swaps[0], frozenset(restored)) if swaps else None


HookT = TypeVar("HookT", bound=Callable[..., Any])

ray_collector.guard()


def untraced(hook: HookT) -> HookT:
    """Keep ``torch.compile`` out of a hook, where it would compile every helper in turn."""
    return torch.compiler.disable(hook)  # type: ignore[no-untyped-call,no-any-return]


class Link:
    """A recorder and the env that it follows."""

    def __init__(self, recorder: Recorder, base: Any) -> None:
        self.recorder = recorder
        self.base = None if base is None else weakref.ref(base)
        self.batch: torch.Size | None = None
        self.device: torch.device | None = None
        self.traits = EnvTraits()
        self.swap: Swap | None = None
        self.reset_keys: list[Any] = []
        self.changed_later: frozenset[Key] = frozenset()
        self.drops_finished_rows = self.may_skip_steps = self.awaits_step = False
        self.finished: torch.Tensor | None = None
        # What the coming step is given.
        self.given: Any = None

    def render(self, chosen: Sequence[int]) -> Any:
        base = self.base and self.base()
        return None if base is None else envs.render(base, self.traits, chosen)

    def observe(self) -> Call:
        """The observations that the coming step is given, as far as they are the recorder's own."""
        recorder = self.recorder
        if recorder.lost_at == recorder.env_step:
            return Call()  # The caller never got the lost call's result, so `given` may be stale.
        known = recorder.source.observation_keys - self.changed_later
        row = reset_call(self.given, recorder.source.groups).row
        return Call({key: value for key, value in row.items() if key in known})

    def before_step(self, given: Any) -> None:
        self.given = given
        self.recorder.before_step(self.observe)
        self.given = None

    def notice_skipped_step(self) -> None:
        """TorchRL calls no hook for a step that an earlier transform has masked out."""
        if self.awaits_step and self.recorder.call == "step":
            self.recorder.cancel_step()
        self.awaits_step = False

    def is_false_reset(self, mask: Value | None) -> bool:
        """Whether TorchRL only plays at a reset, which the env will do in its next step."""
        is_next_step = self.recorder.source.autoreset == "next_step"
        return is_next_step and mask is not None and not mask.all()

    def general_step(self, given: Any, output: Any) -> None:
        recorder, active = self.recorder, None
        if recorder.source.env_count > 1:
            active = given.get("_step", None)
            if self.drops_finished_rows:
                given, output, active = _restore_rows(self, given, output, active)
            active = None if active is None else active.reshape(-1)
        call = step_call(given, output, recorder.source.groups)
        if self.swap is not None:
            self.swap.restore(call.row)
        observe = functools.partial(reset_call, output, recorder.source.groups)
        recorder.step(call, observe, active, lambda: given.copy().set("next", output))


class Shared:
    """What a transform and its clones have in common: TorchRL clones transforms silently.

    Clones on one env share a recorder. A pickled or deep-copied transform has the settings only.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.is_paused = False
        self.links: list[Link] = []
        # Held from before the recorder learns of its env, since set_seed passes no transform.
        self._watches: list[Watch] = []
        weakref.finalize(self, _close_dropped, self.links, self._watches).atexit = False

    def watch_resets(self, env: Any, starts_env: bool) -> None:
        if env is not None and self.setup.episodes and self.setup.episodes[1].replay:
            for watch in envs.watches(env, starts_env, self.setup.episodes[1].state):
                watch.hold(self._watches)
                self._watches.append(watch)

    def stop_watching(self) -> None:
        _let_go(self._watches)

    def link(self, base: Any) -> Link:
        for link in self.links:
            if (link.base is None and base is None) or (
                link.base and base is link.base() is not None
            ):
                return link
        link = Link(self._recorder(), base)
        self.links.append(link)
        return link

    def _recorder(self) -> Recorder:
        recorder = self.setup.make_recorder()
        if self.is_paused:
            recorder.pause()
        return recorder

    def renew(self, setup: Setup) -> None:
        """Go on with other options, in place of recorders that have been closed."""
        self.setup = setup = replace(setup, unused=self.setup.unused)
        for link in self.links:
            recorder = self._recorder()
            recorder.go_on_from(link.recorder)
            link.recorder, link.batch = recorder, None

    def __reduce__(self) -> tuple[Any, ...]:
        return Shared, (self.setup,), {"is_paused": self.is_paused}

    def __deepcopy__(self, memo: dict[int, Any]) -> Shared:
        twin = Shared(self.setup)
        twin.is_paused = self.is_paused
        return twin


def _let_go(watches: list[Watch]) -> None:
    while watches:
        watches.pop().let_go(watches)


def _close_dropped(links: list[Link], watches: list[Watch]) -> None:
    """An env that was never closed has been collected."""
    _let_go(watches)
    for link in links:
        link.recorder.close_in_background()


def setting(name: str) -> Any:
    """An option that can be changed while recording. What is in progress ends there."""

    def change(self: RecorderTransform, value: Any) -> None:
        setup = self._setup_for(self._settings | {name: value})
        for recorder in self._recorders():
            recorder.pause()  # Unlike closing, this can still render a last frame.
        self._close()
        self._settings[name] = value
        self._shared.renew(setup)

    about = f"The option ``{name}``. Setting it ends what is being recorded, and goes on anew."
    return property(lambda self: self._settings[name], change, doc=about)


class RecorderTransform(Controls, Transform):
    """The base of the recorders that are TorchRL transforms.

    TorchRL calls ``_inv_call`` before a step and ``_reset_env_preprocess`` before a reset.
    """

    def __init__(self, settings: dict[str, Any], **keys: Any) -> None:
        shared = Shared(self._setup_for(settings))
        Transform.__init__(self, **keys)
        self.__dict__.update(_settings=settings)
        self.__dict__.update(_shared=shared, _cached_link=None)
        pairs = zip(self.in_keys, self.out_keys, strict=True)
        self.__dict__.update(_copies=[pair for pair in pairs if pair[0] != pair[1]])

    def _setup_for(self, settings: Mapping[str, Any]) -> Setup:
        raise NotImplementedError

    def _recorders(self) -> list[Recorder]:
        return [link.recorder for link in self._shared.links]

    def _is_paused(self) -> bool:
        return bool(self._shared.is_paused)

    def pause(self) -> None:
        self._shared.is_paused = True
        super().pause()

    def resume(self) -> None:
        self._shared.is_paused = False
        super().resume()

    def trigger(self, reason: str = "manual") -> None:
        if not self._shared.links:  # Nothing to save yet, but a missing lookback is still an error.
            self._shared.setup.make_recorder().trigger(reason)
        super().trigger(reason)

    def close(self) -> None:
        """Deliver everything and free the buffers. Recording starts afresh with the next step."""
        self._close()
        self._shared.setup.unused.give()

    def _close(self) -> None:
        self._shared.stop_watching()
        run_all(recorder.close for recorder in self._recorders())

    def set_container(self, container: Any) -> None:
        super().set_container(container)
        self._shared.watch_resets(envs.env_of(self), starts_env=False)

    def clone(self) -> Any:
        twin = super().clone()
        twin.__dict__["_cached_link"] = None
        return twin

    def reset_parent(self) -> None:
        super().reset_parent()
        self.__dict__["_cached_link"] = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cached_link": None}

    def _link(self, data: Any) -> Link | None:
        link: Link | None = self._cached_link
        if link is None:
            link = self._shared.link(envs.innermost(envs.env_of(self)))
            self.__dict__["_cached_link"] = link
        if link.batch is None:
            if private.is_throwaway():
                return None
            self._bind(link, data)
        return link

    def _bind(self, link: Link, data: Any) -> None:
        env = envs.env_of(self)
        if env is None:
            raise InputError(f"This {type(self).__name__} is not attached to an env.")
        link.traits = envs.traits_of(env)
        base, values = envs.innermost(env), reset_call(data, {}).row.values()
        is_on_device = any(arrays.device_of(value) is not None for value in values)
        source = envs.describe(env, self, link.traits, tuple(data.batch_size), is_on_device)
        source.is_on_cuda = any(getattr(value, "is_cuda", False) for value in values)
        source.render = None if link.traits.renderer == "none" else link.render
        source.track = envs.tracker(env, self, source.batch)
        link.swap = follow_swap(env, self, link.traits, source)
        self._complete(source, env)
        link.recorder.bind(source, EnvContext.of(base))
        link.reset_keys, link.changed_later = list(env.reset_keys), envs.changed_later(env, self)
        link.may_skip_steps = envs.may_skip_steps(env, self)
        link.drops_finished_rows = not env.batch_locked and data.batch_size.numel() > 1
        link.batch, link.device = data.batch_size, base.device

    def _complete(self, source: Source, env: Any) -> None:
        """Add what this kind of recorder wants to know of its env."""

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
            self._shared.watch_resets(env, starts_env=True)
            link = self._shared.link(envs.innermost(env))
        if link is None or link.batch is None:
            return tensordict
        if link.awaits_step:
            link.notice_skipped_step()
        has_batch = tensordict is not None and tensordict.batch_size == link.batch
        mask = _reset_mask(tensordict, link) if has_batch else None
        if not link.is_false_reset(mask):
            link.recorder.before_reset(mask)
        return tensordict

    @untraced
    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        self._copy_keys(tensordict_reset)
        if (link := self._link(tensordict_reset)) is None:
            return tensordict_reset
        base = link.base() if link.base else None
        has_moved = base is not None and base.device != link.device
        if has_moved or tensordict_reset.batch_size != link.batch:
            self._bind(link, tensordict_reset)
        mask, recorder = _reset_mask(tensordict, link), link.recorder
        if link.finished is not None:
            link.finished = None if mask is None else link.finished & ~as_tensor(mask)
        if not link.is_false_reset(mask):
            observe = functools.partial(reset_call, tensordict_reset, recorder.source.groups)
            recorder.reset(observe, mask, tensordict_reset)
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
        given = private.entries(tensordict) if type(tensordict) is TensorDict else tensordict
        active = given.get("_step", None)
        if active is None or link.drops_finished_rows or active.any():  # Else TorchRL won't step.
            if link.awaits_step:
                link.notice_skipped_step()
            recorder = link.recorder
            if recorder.ready_at == recorder.clock.steps:  # As Recorder.before_step, with no call.
                recorder.ready_at, recorder.call = ATTENTION, "step"
                if recorder.look_at_world is not None:
                    recorder.look_at_world()
            else:
                link.before_step(tensordict)
            link.awaits_step = link.may_skip_steps
        return tensordict

    @untraced
    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        link = self._cached_link
        if self._copies:
            self._copy_keys(next_tensordict)
        if (link is None or link.batch is None) and (link := self._link(next_tensordict)) is None:
            return next_tensordict
        recorder, link.awaits_step = link.recorder, False
        if recorder.call != "step":
            link.before_step(tensordict)
        is_plain = (
            type(tensordict) is TensorDict
            and "_step" not in private.entries(tensordict)
            and not (link.drops_finished_rows or (link.swap and link.swap.has_swapped))
        )
        if not (is_plain and recorder.made_step(tensordict, next_tensordict)):
            link.general_step(tensordict, next_tensordict)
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


def _reset_mask(tensordict: Any, link: Link) -> Value | None:
    mask, recorder = None, link.recorder
    if recorder.source.env_count == 1 and not recorder.source.announces_resets:
        return None  # If a lone env is reset at all, its mask is true: no need to ask its device.
    for key in link.reset_keys if tensordict is not None else ():
        if (flags := tensordict.get(key, None)) is not None:
            flags = without_waiting(flags).reshape(recorder.source.env_count, -1)
            flags = flags[:, 0] if flags.shape[1] == 1 else flags.any(1)
            if key == "_reset":
                return flags
            mask = flags if mask is None else mask | flags
    return mask


def _restore_rows(link: Link, given: Any, output: Any, active: Any) -> tuple[Any, Any, Any]:
    """An env that isn't batch-locked passes only the rows that step, and doesn't say which."""
    total = link.recorder.source.env_count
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
