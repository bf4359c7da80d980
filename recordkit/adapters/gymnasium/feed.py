"""Turns Gymnasium's ``reset`` and ``step`` into a recorder's ``begin`` and ``step``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from recordkit._util.dtypes import Array, Key, key_name, spelled
from recordkit.adapters.probe import LocalPeek, probe
from recordkit.capture.tensors import as_tensor
from recordkit.pipeline.source import Clock, Source
from recordkit.recorders.base import Recorder
from recordkit.recorders.video.options import PIXELS
from recordkit.recorders.video.recorder import ClipRecorder

Leaves = dict[Key, Any]


def is_image(space: Any) -> bool:
    shape: Sequence[int] = getattr(space, "shape", None) or ()
    return len(shape) == 3 and shape[-1] == 3 and space.dtype == np.uint8


class _Moment:
    continues, is_autoreset = True, False

    def __init__(self, feed: GymFeed, build: Callable[[], Leaves]) -> None:
        self._feed = feed
        self.leaves = functools.cache(build)

    def get(self, key: Key) -> Any | None:
        return self.leaves().get(key)

    def groups(self) -> dict[Key, dict[str, Any]]:
        return {}

    def tensordict(self) -> Any:
        from tensordict import TensorDict

        tensors = {spelled(k): v for k, v in self.leaves().items() if isinstance(v, torch.Tensor)}
        return TensorDict(tensors, batch_size=self._feed.recorder.source.batch)

    def renderer(self) -> Callable[[Sequence[int]], Any] | None:
        return self._feed.render if self._feed.can_render else None


class GymFeed:
    def __init__(
        self,
        env: Any,
        recorder: Recorder[Any],
        info_keys: Sequence[str],
        prefers_render: bool = False,
    ) -> None:
        self.recorder = recorder
        self.is_vector = hasattr(env, "num_envs") and hasattr(env, "single_observation_space")
        self._env = env
        self._count = env.num_envs if self.is_vector else 1
        self._info_keys = [info_keys] if isinstance(info_keys, str) else list(info_keys)
        prefix = "single_" if self.is_vector else ""
        self._spaces = {
            kind: getattr(env, f"{prefix}{kind}_space") for kind in ("observation", "action")
        }
        facts = probe(LocalPeek(env))
        self.can_render = facts.renderer != "none"
        self._hides_pixels = prefers_render and self.can_render
        self._mode = facts.autoreset if self.is_vector else "none"
        self._previous: Any = None
        self._resetting: Array | None = None
        self._pictures: Any = None
        # Only a render is spoilt by the env resetting itself: observations are put right here.
        spoilt = self._mode == "same_step" and self._hides_pixels
        specs = {
            kind: {key_name(k): {"space": str(s)} for k, s in self._leaf_spaces(kind)}
            for kind in self._spaces
        }
        recorder.bind(
            Source(
                batch=(self._count,) if self.is_vector else (),
                done_keys=(("next", "done"),),
                terminated_keys=(("next", "terminated"),),
                reward_keys=(("next", "reward"),),
                autoreset="same_step" if spoilt else "none",
                fps=facts.fps,
                clock=Clock.of(env.unwrapped),
                description={"env": facts.name or type(env.unwrapped).__name__, "specs": specs},
            )
        )

    def _root(self, kind: str) -> Key:
        """As in TorchRL: a dict's entries go to the root, and a picture is called "pixels"."""
        space = self._spaces[kind]
        if kind == "observation" and isinstance(space, Mapping):
            return ()
        return PIXELS if kind == "observation" and is_image(space) else (kind,)

    def _leaf_spaces(self, kind: str) -> list[tuple[Key, Any]]:
        return [(key, space) for key, space, _ in _walk(self._root(kind), self._spaces[kind], None)]

    def _values(self, kind: str, value: Any) -> Leaves:
        leaves = _walk(self._root(kind), self._spaces[kind], value)
        found = {
            key: self._leaf(each, getattr(space, "dtype", None)) for key, space, each in leaves
        }
        if self._hides_pixels:
            found.pop(PIXELS, None)
        return found

    def _leaf(self, value: Any, dtype: Any = None) -> Any:
        if isinstance(value, torch.Tensor):
            return value
        try:
            array = np.asarray(value)
        except ValueError:  # Ragged.
            array = np.empty(0, object)
        if array.dtype.kind not in "biufc" or (dtype is None and not array.size):
            return list(value) if self.is_vector else [value]
        # A space fixes the dtype, so that an action given as 1 and then as 0.5 is one column.
        return as_tensor(
            array if dtype is None or dtype.kind not in "biuf" else array.astype(dtype, copy=False)
        )

    def _outputs(
        self, observation: Any, info: Mapping[str, Any], terminated: Any, truncated: Any
    ) -> Leaves:
        found = self._values("observation", observation)
        for name in self._info_keys:
            for key, value in _info_leaves((name,), info[name]) if name in info else ():
                leaf = self._leaf(value)
                # Info often starts as the int 0 and goes on as a float.
                is_int = isinstance(leaf, torch.Tensor) and leaf.dtype in (torch.int64, torch.int32)
                is_float = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
                found[key] = (
                    leaf.double() if is_float or (is_int and leaf.ndim <= self.is_vector) else leaf
                )
        flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        return found | {(name,): self._column(flag, bool) for name, flag in flags.items()}

    def _column(self, value: Any, dtype: Any) -> torch.Tensor:
        return torch.from_numpy(np.array(value, dtype).reshape((-1, 1) if self.is_vector else 1))

    def render(self, envs: Sequence[int]) -> Any:
        if self._pictures is None:
            subs = getattr(self._env.unwrapped, "envs", None) if self.is_vector else None
            if subs is not None and type(self._env).render is type(self._env.unwrapped).render:
                pictures = [subs[index].render() for index in envs]
            else:
                drawn = self._env.render()
                is_listed = self.is_vector and isinstance(drawn, list | tuple)
                pictures = [drawn[index] for index in envs] if is_listed else [drawn]
            self._pictures = [
                each[-1] if isinstance(each, list) and each else each for each in pictures
            ]
        return self._pictures

    def before_reset(self) -> None:
        """If the latest step went unrendered, this is the last chance."""
        if isinstance(self.recorder, ClipRecorder) and self.recorder.owes_frame:
            self.recorder.render_late(_Moment(self, dict))

    def reset(self, observation: Any, info: Mapping[str, Any], mask: Array | None) -> None:
        self._pictures, self._previous = None, observation
        self._resetting = (
            None if mask is None or self._resetting is None else self._resetting & ~mask
        )
        self._begin(observation, info, mask)

    def _begin(self, observation: Any, info: Mapping[str, Any], mask: Array | None) -> None:
        no = np.zeros(self._count, bool)
        moment = _Moment(self, lambda: self._outputs(observation, info, no, no))
        self.recorder.begin(moment, None if mask is None or mask.all() else as_tensor(mask))

    def step(
        self,
        action: Any,
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Mapping[str, Any],
    ) -> None:
        previous, self._previous, self._pictures = self._previous, observation, None
        restarted, done = self._resetting, None
        if self._mode != "none":
            done = np.asarray(terminated | truncated)
            done = done if done.any() else None
            self._resetting = done if self._mode == "next_step" else None
        if restarted is not None:  # For these lanes this was no step, but the reset itself.
            self._begin(observation, info, restarted)
        if (restarted is None or not restarted.all()) and self.recorder.wants_step():

            def build() -> Leaves:
                outputs = self._outputs(observation, info, terminated, truncated)
                if done is not None and self._mode == "same_step":
                    outputs |= self._terminal(outputs, info, done)
                outputs["reward",] = self._column(reward, np.float32)
                return self._inputs(previous, outputs, action) | {
                    ("next", *k): v for k, v in outputs.items()
                }

            self.recorder.step(
                _Moment(self, build), None if restarted is None else as_tensor(~restarted)
            )
        if done is not None and self._mode == "same_step":
            self._begin(observation, info, done)

    def _inputs(self, previous: Any, outputs: Leaves, action: Any) -> Leaves:
        inputs = self._values("action", action)
        if previous is not None and self.recorder.needs_inputs:
            # If the env reuses its array, the previous observation is gone: leave it out.
            for key, value in self._values("observation", previous).items():
                if type(value) is list or value.data_ptr() != outputs[key].data_ptr():
                    inputs[key] = value
        return inputs

    def _terminal(self, outputs: Leaves, info: Mapping[str, Any], done: Array) -> Leaves:
        """The terminal values, which an env in same-step mode moves into ``info``."""
        mended = {
            key: value.copy() if type(value) is list else value.clone()
            for key, value in outputs.items()
        }
        for lane in done.nonzero()[0].tolist():
            final = _walk(
                self._root("observation"), self._spaces["observation"], info["final_obs"][lane]
            )
            for key, _, value in final:
                if key in mended:
                    mended[key][lane] = value if type(mended[key]) is list else as_tensor(value)
        no = np.zeros(self._count, bool)
        for key, value in self._outputs(self._previous, info.get("final_info", {}), no, no).items():
            if key[0] in self._info_keys and isinstance(value, torch.Tensor):
                mended[key] = mended.get(key, torch.zeros_like(value))
                mended[key][done] = value[done]
        return mended


def _walk(key: Key, space: Any, value: Any) -> list[tuple[Key, Any, Any]]:
    """The leaves of Dict and Tuple spaces, each with its part of ``value``."""
    if not isinstance(space, Mapping | Sequence):
        return [(key, space, value)]
    names = space.keys() if isinstance(space, Mapping) else range(len(space))
    return [
        leaf
        for name in names
        for leaf in _walk((*key, str(name)), space[name], None if value is None else value[name])
    ]


def _info_leaves(key: Key, value: Any) -> list[tuple[Key, Any]]:
    if not isinstance(value, Mapping):
        return [(key, value)]
    # A vector env adds a mask "_name" beside each entry.
    names = [name for name in value if not (str(name)[:1] == "_" and str(name)[1:] in value)]
    return [leaf for name in names for leaf in _info_leaves((*key, str(name)), value[name])]
