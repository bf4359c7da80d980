"""Turns a transform's hooks into a recorder's calls.

TorchRL's ``VecGymEnvTransform`` swaps a terminal step's observations for stand-ins, zeros or NaN,
and passes the originals on as a partial reset. Isaac Lab's own wrapper has such stand-ins too.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torchrl.collectors.distributed.ray  # noqa: F401 - so that the guard below finds it
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, Transform
from torchrl.envs.transforms import VecGymEnvTransform

from recordkit._base import arrays, ray_collector
from recordkit._base.arrays import Value, as_tensor, without_waiting
from recordkit._base.dtypes import Key, as_key, spelled
from recordkit._base.values import is_instance
from recordkit._base.worker import run_all
from recordkit.envs.controls import CONTROLS, Controls
from recordkit.envs.leaves import cameras_among
from recordkit.envs.options import Setup
from recordkit.envs.probe import EnvTraits
from recordkit.envs.torchrl import envs, private
from recordkit.envs.torchrl.batches import reset_call, step_call
from recordkit.envs.torchrl.render import follow_switches
from recordkit.errors import InputError
from recordkit.pictures.layout import PIXELS
from recordkit.replay.starts import Watch
from recordkit.tape.context import EnvContext
from recordkit.tape.maker import Call
from recordkit.tape.recorder import ATTENTION, Recorder
from recordkit.tape.source import Row, Source


@dataclass(frozen=True)
class Swap:
    """An env's ``VecGymEnvTransform``, and the keys whose true values are put back after it."""

    transform: VecGymEnvTransform
    restored: frozenset[Key]

    @property
    def has_swapped(self) -> bool:
        return private.swapped_out(self.transform) is not None

    def restore(self, step: Row) -> None:
        if (taken_out := private.swapped_out(self.transform)) is not None:
            for key in self.restored:
                if (value := taken_out.get(spelled(key), None)) is not None:
                    step["next", *key] = value


def follow_swap(
    env: EnvBase, transform: Transform, traits: EnvTraits, source: Source
) -> Swap | None:
    """Return the env's swap, if it has one, and note in ``source`` how the env really resets."""
    swaps = [swap for swap in envs.chain(env) if isinstance(swap, VecGymEnvTransform)]
    base, earlier_transforms = envs.innermost(env), envs.transforms_before(env, transform)
    is_isaac = is_instance(base, "isaaclab_rl.torchrl.vecenv_wrapper", "IsaacLabTorchRLWrapper")
    if not (swaps or is_isaac) or source.announces_resets:
        return None
    readers = vars(base).get("_info_dict_reader") or ()
    info_names = {name for reader in readers for name in reader.info_spec.keys()}  # noqa: SIM118
    observation_keys = {as_key(key) for key in base.observation_spec.keys(True, True)}
    # The keys that hold a stand-in at a terminal step, and those of them that can be put back.
    stand_ins = {key for key in observation_keys if key[0] not in info_names}
    restored: set[Key] = set()
    is_after_swap = bool(swaps) and any(earlier is swaps[0] for earlier in earlier_transforms)
    if traits.autoreset == "next_step":  # What the swap took out is the terminal observation.
        source.autoreset = "next_step"
        stand_ins = restored = stand_ins if is_after_swap else set()
    else:
        source.resets_early = True
        if is_after_swap and ("final", "observation") in observation_keys:
            stand_ins.discard(("observation",))  # TorchRL itself puts back this key, and no other.
        if is_isaac and getattr(base.unwrapped.cfg, "compute_final_obs", False):
            stand_ins.clear()
    for earlier in earlier_transforms:  # What is computed from a stand-in is one too.
        if not stand_ins.isdisjoint(map(as_key, earlier.in_keys or ())):
            written = set(map(as_key, earlier.out_keys or ()))
            stand_ins, restored = stand_ins | written, restored - written
    source.blanked_keys = frozenset(stand_ins - restored)
    return Swap(swaps[0], frozenset(restored)) if swaps else None


HookT = TypeVar("HookT", bound=Callable[..., object])

ray_collector.guard()


def untraced(hook: HookT) -> HookT:
    """Keep ``torch.compile`` out of a hook, where it would compile every helper in turn."""
    return torch.compiler.disable(hook)  # type: ignore[no-untyped-call,no-any-return]


class Link:
    """A recorder and the base env that it follows, which is None if it is given batches."""

    def __init__(self, recorder: Recorder, base: EnvBase | None) -> None:
        self.recorder = recorder
        self.base = None if base is None else weakref.ref(base)
        self.batch: torch.Size | None = None
        self.device: torch.device | None = None
        self.traits = EnvTraits()
        self.swap: Swap | None = None
        self.reset_keys: list[NestedKey] = []
        self.changed_later: frozenset[Key] = frozenset()
        self.drops_finished_rows = self.may_skip_steps = self.awaits_step = False
        # The sub-envs that are done, in an env that passes on only the rows that still step.
        self.finished: torch.Tensor | None = None

    def render(self, indices: Sequence[int]) -> object:
        base = self.base and self.base()
        return None if base is None else envs.render(base, self.traits, indices)

    def _observe(self, inputs: TensorDictBase) -> Call:
        """Return the observations in the coming step's inputs that no later transform changes."""
        recorder = self.recorder
        if recorder.lost_at == recorder.env_step:
            return Call()  # The caller never got the lost call's result, so `inputs` may be stale.
        unchanged = recorder.source.observation_keys - self.changed_later
        row = reset_call(inputs, recorder.source.groups).row
        return Call({key: value for key, value in row.items() if key in unchanged})

    def before_step(self, inputs: TensorDictBase) -> None:
        self.recorder.before_step(functools.partial(self._observe, inputs))

    def notice_skipped_step(self) -> None:
        """Cancel a step that an earlier transform masked out, for which TorchRL calls no hook."""
        if self.awaits_step and self.recorder.call == "step":
            self.recorder.cancel_step()
        self.awaits_step = False

    def is_false_reset(self, mask: Value | None) -> bool:
        """Whether TorchRL only pretends to reset, while the env will do so in its next step."""
        is_next_step = self.recorder.source.autoreset == "next_step"
        return is_next_step and mask is not None and not mask.all()

    def general_step(self, inputs: TensorDictBase, output: TensorDictBase) -> None:
        recorder, active = self.recorder, None
        if recorder.source.env_count > 1:
            active = inputs.get("_step", None)
            if self.drops_finished_rows:
                inputs, output, active = _restore_rows(self, inputs, output, active)
            active = None if active is None else active.reshape(-1)
        call = step_call(inputs, output, recorder.source.groups)
        if self.swap is not None:
            self.swap.restore(call.row)
        observe = functools.partial(reset_call, output, recorder.source.groups)
        recorder.step(call, observe, active, lambda: inputs.copy().set("next", output))


class Shared:
    """The state that a transform shares with its clones, which TorchRL makes silently.

    Clones on one env share a recorder. A pickled or deep-copied transform has the settings only.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.is_paused = False
        self.links: list[Link] = []
        # These start before the recorder meets its env, since no transform hears of `set_seed`.
        self._watches: list[Watch] = []
        weakref.finalize(self, _close_dropped, self.links, self._watches).atexit = False

    def watch_resets(self, env: EnvBase | None, starts_env: bool) -> None:
        if env is not None and self.setup.episodes and self.setup.episodes[1].replay:
            for watch in envs.watches(env, starts_env, self.setup.episodes[1].state):
                watch.hold(self._watches)
                self._watches.append(watch)

    def stop_watching(self) -> None:
        _let_go(self._watches)

    def link(self, base: EnvBase | None) -> Link:
        """Return the link to this base env, which is made at the first call."""
        for link in self.links:
            is_without_env = base is None and link.base is None
            if is_without_env or (base is not None and link.base and link.base() is base):
                return link
        link = Link(self._make_recorder(), base)
        self.links.append(link)
        return link

    def _make_recorder(self) -> Recorder:
        recorder = self.setup.make_recorder()
        if self.is_paused:
            recorder.pause()
        return recorder

    def renew(self, setup: Setup) -> None:
        """Replace the recorders, which have been closed, by ones with these options."""
        self.setup = setup = replace(setup, unused=self.setup.unused)
        for link in self.links:
            recorder = self._make_recorder()
            recorder.go_on_from(link.recorder)
            link.recorder, link.batch = recorder, None

    def __reduce__(self) -> tuple[object, ...]:
        return Shared, (self.setup,), {"is_paused": self.is_paused}

    def __deepcopy__(self, memo: dict[int, object]) -> Shared:
        twin = Shared(self.setup)
        twin.is_paused = self.is_paused
        return twin


def _let_go(watches: list[Watch]) -> None:
    while watches:
        watches.pop().release(watches)


def _close_dropped(links: list[Link], watches: list[Watch]) -> None:
    """Close the recorders of a transform that has been collected without being closed."""
    _let_go(watches)
    for link in links:
        link.recorder.close_in_background()


def setting(name: str) -> Any:
    """Return a property for an option that can be changed while recording.

    The transform must keep its options in ``_settings``, and have a ``_setup_for(settings)``.
    """

    def change(self: RecorderTransform, value: object) -> None:
        setup = self._setup_for(self._settings | {name: value})
        for recorder in self._recorders():
            recorder.pause()  # Unlike closing, this can still render a last frame.
        self._close()
        self._settings[name] = value
        self._shared.renew(setup)

    doc = f"The option ``{name}``. Setting it ends what is being recorded, and starts anew."
    return property(lambda self: self._settings[name], change, doc=doc)


class RecorderTransform(Controls, Transform):
    """The base of the recorders that are TorchRL transforms.

    TorchRL calls ``_inv_call`` before a step and ``_reset_env_preprocess`` before a reset.
    """

    def __init__(self, setup: Setup, **keys: Sequence[NestedKey]) -> None:
        Transform.__init__(self, **keys)
        pairs = zip(self.in_keys, self.out_keys, strict=True)
        copies = [(in_key, out_key) for in_key, out_key in pairs if in_key != out_key]
        self.__dict__.update(_shared=Shared(setup), _cached_link=None, _copies=copies)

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
        """Finish writing and free the buffers. Recording starts afresh with the next step."""
        self._close()
        self._shared.setup.unused.give()

    def _close(self) -> None:
        self._shared.stop_watching()
        run_all(recorder.close for recorder in self._recorders())

    def set_container(self, container: Transform | EnvBase) -> None:
        super().set_container(container)
        self._shared.watch_resets(envs.env_of(self), starts_env=False)

    def clone(self) -> Transform:
        twin = super().clone()
        twin.__dict__["_cached_link"] = None
        return twin

    def reset_parent(self) -> None:
        super().reset_parent()
        self.__dict__["_cached_link"] = None

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_cached_link": None}

    def _link(self, data: TensorDictBase) -> Link | None:
        """Return the bound link to this transform's env, or None if that env is a throwaway."""
        link: Link | None = self._cached_link
        if link is None:
            link = self._shared.link(envs.innermost(envs.env_of(self)))
            self.__dict__["_cached_link"] = link
        if link.batch is None:
            if private.is_throwaway():
                return None
            self._bind(link, data)
        return link

    def _bind(self, link: Link, data: TensorDictBase) -> None:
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
        self._complete_source(source, env)
        link.recorder.bind(source, EnvContext.of(base))
        link.reset_keys, link.changed_later = list(env.reset_keys), envs.changed_later(env, self)
        link.may_skip_steps = envs.may_skip_steps(env, self)
        link.drops_finished_rows = not env.batch_locked and data.batch_size.numel() > 1
        link.batch, link.device = data.batch_size, base.device
        follow_switches(link.recorder, env)

    def _complete_source(self, source: Source, env: EnvBase) -> None:
        """Add to ``source`` what this kind of recorder needs to know about its env."""

    def empty_cache(self) -> None:
        """TorchRL calls this when the chain of transforms changes."""
        super().empty_cache()
        link, env = self.__dict__.get("_cached_link"), envs.env_of(self)
        if link is not None and env is not None:
            link.changed_later = envs.changed_later(env, self)
            link.may_skip_steps = envs.may_skip_steps(env, self)

    @untraced
    def _reset_env_preprocess(self, tensordict: TensorDictBase | None) -> TensorDictBase | None:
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
    def _reset(
        self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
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
    def _reset_on_native_autoreset(
        self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        return self._reset(tensordict, tensordict_reset)

    @untraced
    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        link = self._cached_link
        if link is None or link.batch is None:
            link = None if envs.env_of(self) is None else self._link(tensordict)
        if link is None:  # It is in a replay buffer, or in an env that is only probed.
            return tensordict
        entries = private.entries(tensordict) if type(tensordict) is TensorDict else tensordict
        active = entries.get("_step", None)
        if active is None or link.drops_finished_rows or active.any():  # Else TorchRL won't step.
            if link.awaits_step:
                link.notice_skipped_step()
            recorder = link.recorder
            if recorder.ready_at == recorder.clock.steps:  # This is Recorder.before_step, inlined.
                recorder.ready_at, recorder.call = ATTENTION, "step"
                if recorder.look_at_world is not None:
                    recorder.look_at_world()
            else:
                link.before_step(tensordict)
            link.awaits_step = link.may_skip_steps
        return tensordict

    @untraced
    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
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

    def _copy_keys(self, data: TensorDictBase) -> TensorDictBase:
        for in_key, out_key in self._copies:
            if (value := data.get(in_key, None)) is not None:
                data.set(out_key, value)
        return data

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return next_tensordict

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict


def _reset_mask(tensordict: TensorDictBase | None, link: Link) -> Value | None:
    """Return the mask of the sub-envs that a reset is for, or None for all."""
    mask, recorder = None, link.recorder
    if tensordict is None:
        return None
    if recorder.source.env_count == 1 and not recorder.source.announces_resets:
        return None  # If a lone env is reset at all, its mask is true: no need to ask its device.
    for key in link.reset_keys:
        if (flags := tensordict.get(key, None)) is not None:
            flags = without_waiting(flags).reshape(recorder.source.env_count, -1)
            flags = flags[:, 0] if flags.shape[1] == 1 else flags.any(1)
            if key == "_reset":
                return flags
            mask = flags if mask is None else mask | flags
    return mask


def _restore_rows(
    link: Link, inputs: TensorDictBase, output: TensorDictBase, active: Value | None
) -> tuple[TensorDictBase, TensorDictBase, Value | None]:
    """Pad a step to the whole batch, and return it with the mask of the sub-envs that stepped.

    An env that isn't batch-locked passes on only the rows that step, and doesn't say which.
    """
    total = link.recorder.source.env_count
    if output.batch_size != link.batch:
        active = None if link.finished is None else ~link.finished
        if active is None or int(active.sum()) != output.batch_size.numel():
            raise InputError(
                f"The env was reset with batch size {list(link.batch or ())} but stepped with "
                f"{list(output.batch_size)}, and not because the other rows are done, so the "
                "recorder cannot tell which sub-envs these are. Reset before changing the batch."
            )
        full = [data.new_zeros(torch.Size([total])) for data in (inputs, output)]
        full[0][active], full[1][active] = inputs, output
        inputs, output = (data.reshape(link.batch) for data in full)
    if (done := output.get("done", None)) is not None:
        done = done.reshape(total, -1).any(1)
        link.finished = done if active is None else done | ~active.reshape(-1)
    return inputs, output, active


class Recorded(RecorderTransform):
    """The transform that ``record`` appends, for an env's episodes, statistics and video."""

    def _complete_source(self, source: Source, env: EnvBase) -> None:
        if PIXELS not in source.observation_keys and source.render is None:
            source.cameras = {**cameras_among(envs.observation_shapes(env)), **source.cameras}
        elif PIXELS not in source.observation_keys:
            source.prefers_render = self._shared.setup.prefers_render


def append_recorder(env: EnvBase, setup: Setup) -> EnvBase:
    if setup.autoreset is not None:
        raise InputError("A TorchRL env says for itself how it resets. Drop autoreset=.")
    base = envs.innermost(env)
    if isinstance(base, ParallelEnv | SerialEnv) and base.is_closed:
        base.start()
    setup.say_what_can_be_watched(_outline(env))
    recorder = Recorded(setup)
    env = env.append_transform(recorder)
    vars(env).update({name: getattr(recorder, name) for name in CONTROLS})
    return env


def _outline(env: EnvBase) -> Source:
    """Return just enough of a source to tell whether the env can be filmed, now or afterwards."""
    shapes, batch = envs.observation_shapes(env), tuple(env.batch_size)
    has_pixels = "pixels" in env.observation_spec.keys()  # noqa: SIM118
    source = Source(batch, action_keys=(("action",),), cameras=cameras_among(shapes))
    source.observation_keys = frozenset((*shapes, *[PIXELS] * has_pixels))
    if not has_pixels and envs.traits_of(env).renderer != "none":
        source.render = lambda indices: None
    source.track = envs.tracker(env, None, batch)
    return source
