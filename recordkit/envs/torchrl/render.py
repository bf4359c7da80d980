"""``PixelRenderTransform``, which puts an env's rendered pictures into its data."""

from __future__ import annotations

import contextlib
import copy
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Composite, NonTensor, Unbounded
from torchrl.data.utils import CloudpickleWrapper
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, Transform

from recordkit._base.arrays import as_tensor
from recordkit._base.dtypes import as_key, as_keys, spelled
from recordkit.envs.torchrl import envs, private
from recordkit.errors import InputError, one_of, warn, whole_number
from recordkit.sinks.video.tape import ClipTape
from recordkit.tape.recorder import Recorder


@dataclass
class RenderState:
    """The switch and the latest picture of a ``PixelRenderTransform``, shared with its clones."""

    enabled: bool = True
    # The steps since the last reset of all sub-envs.
    steps: int = 0
    latest: Any = None
    # By the id of the base env: an example picture, from which the spec and placeholders come.
    examples: dict[int, Any] = field(default_factory=dict)

    def __reduce__(self) -> tuple[object, ...]:
        return RenderState, (self.enabled,)


class PixelRenderTransform(Transform):
    """A transform that calls the env's ``render()`` and writes the picture into the tensordict.

    ``VideoRecorder`` renders by itself, so this is needed only when the pixels belong in the data,
    or when ``render`` takes arguments.

    Args:
        out_keys: the key to write, by default ``"pixels"``.
        preproc: a function to apply to what the render method returns.
        as_non_tensor: whether to write the picture as non-tensor data. By default that is done only
            when a batched env returns one picture for all its sub-envs.
        render_method: the name of the env's method that renders.
        pass_tensordict: whether to pass the tensordict to that method, as a stateless env needs.
        skip: render every ``skip``-th step and terminal steps. The others repeat the last picture.
        **kwargs: further arguments for the render method.
    """

    def __init__(
        self,
        out_keys: Sequence[object] | None = None,
        preproc: Callable[[Any], Any] | None = None,
        as_non_tensor: bool | None = None,
        render_method: str = "render",
        pass_tensordict: bool = False,
        *,
        skip: int = 1,
        **kwargs: object,
    ) -> None:
        keys = as_keys("pixels" if out_keys is None else out_keys)
        if len(keys) != 1:
            raise InputError(f"out_keys must be exactly one key, got {out_keys!r}.")
        super().__init__(in_keys=[], out_keys=[spelled(keys[0])])
        self.preproc = None if preproc is None else CloudpickleWrapper(preproc)
        self.as_non_tensor = as_non_tensor
        self.render_method = render_method
        self.pass_tensordict = pass_tensordict
        self.skip = whole_number("skip", skip)
        self.kwargs = kwargs
        self.state = RenderState()

    @property
    def enabled(self) -> bool:
        """Whether the transform renders. Change it with ``switch``."""
        return self.state.enabled

    # For users of torchrl.record.
    def switch(self, mode: str | bool | None = None) -> None:
        """Turn rendering on or off. ``mode`` is ``"on"``, ``"off"`` or a bool; by default it flips.

        While rendering is off, the key holds a black placeholder, because a collector cannot cope
        with a key that comes and goes. A ``VideoRecorder`` on the same env ignores the placeholder.
        """
        one_of("mode", mode, (None, "on", "off", True, False))
        self.state.enabled = not self.enabled if mode is None else mode in ("on", True)
        self.state.latest = None

    def set_container(self, container: Transform | EnvBase) -> None:
        super().set_container(container)
        base = envs.innermost(envs.env_of(self))
        if base is not None and not isinstance(base, ParallelEnv | SerialEnv):
            self._method(base)

    def _method(self, base: EnvBase) -> Callable[..., Any]:
        method = getattr(base, self.render_method, None)
        if not callable(method):
            raise InputError(
                f"{type(base).__name__} has no method {self.render_method!r}. Name the one that "
                "draws it with render_method=."
            )
        return method  # type: ignore[no-any-return]

    def _draw(self, base: EnvBase, data: TensorDictBase | None) -> Any:
        method, args = self._method(base), (data,) if self.pass_tensordict else ()
        preproc = self.preproc or (lambda picture: picture)
        is_vmas = type(private.wrapped_env(base)).__module__.startswith("vmas.")
        if is_vmas and self.render_method == "render" and "env_index" not in self.kwargs:
            options = {"mode": "rgb_array", **self.kwargs}
            picture = [
                preproc(method(*args, env_index=index, **options))
                for index in range(base.batch_size.numel())
            ]
        else:
            picture = method(*args, **self.kwargs)
            if picture is not None:
                picture = preproc(picture)
        has_gap = isinstance(picture, list | tuple) and any(part is None for part in picture)
        if picture is None or has_gap:
            raise InputError(
                f"{self.render_method}() returned None. Create the env with "
                "render_mode='rgb_array'."
            )
        return picture

    def _copied(self, picture: Any, batch: torch.Size) -> Any:
        """Copy a picture, as envs reuse their arrays. It becomes a tensor if it fits the batch."""
        if self.as_non_tensor:
            return copy.deepcopy(picture)
        if isinstance(picture, list | tuple):
            tensor = torch.stack([as_tensor(part) for part in picture])
        else:
            tensor = as_tensor(picture).detach().clone(memory_format=torch.contiguous_format)
        if not batch:
            return tensor
        is_one_picture = tensor.ndim == 3 and tensor.shape[-1] in (3, 4)
        if not is_one_picture and tensor.shape[: len(batch)] == batch:
            return tensor
        if not is_one_picture and len(tensor) == batch.numel():
            return tensor.reshape(*batch, *tensor.shape[1:])
        if self.as_non_tensor is False:
            raise InputError(
                f"The picture has shape {list(tensor.shape)}, which doesn't start with the batch "
                f"size {list(batch)}. Reshape it with preproc=, or pass as_non_tensor=True."
            )
        return tensor.numpy(force=True)

    def _is_tensor(self, picture: object) -> bool:
        return isinstance(picture, torch.Tensor) and not self.as_non_tensor

    def _write(self, data: TensorDictBase, *, is_due: bool) -> TensorDictBase:
        state, base = self.state, envs.innermost(envs.env_of(self))
        if not state.enabled:
            picture = self._example(base)
            if self._is_tensor(picture):
                picture = picture.new_zeros(
                    (*data.batch_size, *picture.shape[len(base.batch_size) :])
                )
        elif is_due or state.latest is None:
            picture = self._copied(self._draw(base, data), data.batch_size)
            state.latest = copy.deepcopy(picture) if self.skip > 1 else None
        else:
            picture = copy.deepcopy(state.latest)
        if self._is_tensor(picture):
            data.set(self.out_keys[0], picture)
        else:
            data.set_non_tensor(self.out_keys[0], picture)
        return data

    def _reset(
        self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        mask = None if tensordict is None or self.skip == 1 else tensordict.get("_reset", None)
        # A partial reset leaves the count alone, so that all sub-envs render on the same steps.
        if mask is None or not mask.is_cpu or mask.all():
            self.state.steps = 0
        return self._write(tensordict_reset, is_due=True)

    def _reset_on_native_autoreset(
        self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        return tensordict_reset

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        self.state.steps += 1
        is_due = self.state.steps % self.skip == 0
        if not is_due:
            done = next_tensordict.get("done", None)
            is_due = done is not None and done.is_cpu and bool(done.any())
        return self._write(next_tensordict, is_due=is_due)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        picture = self._example(envs.innermost(envs.env_of(self)))
        device = observation_spec.device
        if self._is_tensor(picture):
            spec = Unbounded(picture.shape, dtype=picture.dtype, device=device or picture.device)
        else:
            spec = NonTensor(observation_spec.shape, device=device, example_data=picture)
        observation_spec[self.out_keys[0]] = spec
        return observation_spec

    def _example(self, base: EnvBase) -> Any:
        if id(base) not in self.state.examples:
            with _undisturbed():
                picture = self._copied(self._draw_unseen(base), base.batch_size)
            is_array = isinstance(picture, torch.Tensor | np.ndarray)
            self.state.examples[id(base)] = picture * 0 if is_array else picture
        return self.state.examples[id(base)]

    def _draw_unseen(self, base: EnvBase) -> Any:
        """Draw a picture for the spec, without resetting the env that the experiment uses."""
        if isinstance(base, ParallelEnv | SerialEnv):
            # A worker whose render() fails is lost, so ask a spare sub-env, as TorchRL does.
            spare = base.create_env_fn[0](**base.create_env_kwargs[0])
            try:
                data = spare.reset()
                args = (data,) if self.pass_tensordict else ()
                picture = self._method(spare)(*args, **self.kwargs)
            finally:
                spare.close(raise_if_closed=False)
            pictures = [picture] * base.num_workers
            stand_in = SimpleNamespace(**{self.render_method: lambda *args, **kwargs: pictures})
            return self._draw(stand_in, None)
        try:
            return self._draw(
                base, base.full_observation_spec.zero().update(base.full_state_spec.zero())
            )
        except InputError:
            raise
        except Exception:  # Most likely it must be reset first.
            try:
                spare = copy.deepcopy(base)
            except Exception:
                spare = base
                warn(
                    "PixelRenderTransform had to reset the env to learn the size of its pictures, "
                    "since it can neither render yet nor be copied. Seed the env after this."
                )
        return self._draw(spare, spare.reset())


def follow_switches(recorder: Recorder, env: EnvBase) -> None:
    """Keep the recorder from filming the placeholders of a transform that is switched off."""
    for tape in recorder.tapes:
        if isinstance(tape, ClipTape):
            switches = [
                transform.state
                for transform in envs.chain(env)
                if isinstance(transform, PixelRenderTransform)
                if as_key(transform.out_keys[0]) in tape.options.conversions
            ]
            if switches:
                tape.has_pictures = partial(_are_on, switches)


def _are_on(switches: Sequence[RenderState]) -> bool:
    return all(switch.enabled for switch in switches)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Put the global random generators back afterwards, as they were."""
    states = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
