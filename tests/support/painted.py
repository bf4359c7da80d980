"""An env that paints (env, episode, step) into each frame, and ways to read that back."""

import av
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import Compose, EnvBase, TransformedEnv

import recordkit
from recordkit.pictures.colours import converter
from tests.support.frames import HEIGHT, WIDTH, painted_number, read


def paint(env, episode, step):
    """A cell for each bit of its number. The arguments may be tensors, for a batch of frames."""
    number = torch.as_tensor(painted_number(env, episode, step))
    bits = (number[..., None] >> torch.arange(24, device=number.device)) & 1
    cells = (bits * 255).to(torch.uint8).reshape(*number.shape, 4, 1, 6, 1, 1)
    return cells.expand(*number.shape, 4, 8, 6, 8, 3).reshape(*number.shape, HEIGHT, WIDTH, 3)


def read_grid(frame):
    return [
        read(frame[top : top + HEIGHT, left : left + WIDTH])
        for top in range(0, frame.shape[0], HEIGHT)
        for left in range(0, frame.shape[1], WIDTH)
    ]


def decode(path):
    with av.open(str(path)) as container:
        to_rgb = converter(format="rgb24")
        return [to_rgb(frame).to_ndarray() for frame in container.decode(video=0)]


def clips(logger, name="eval", reader=read):
    """What each clip of this name shows, in step order."""
    run = recordkit.open_run(getattr(logger, "run_dir", logger))
    found = run.clips(name) if name in run.names("clips") else []
    return [[reader(frame) for frame in clip.frames()] for _, clip in found]


def episode(env, number, steps):
    return [(env, number, step) for step in (range(steps + 1) if isinstance(steps, int) else steps)]


class Painted(EnvBase):
    """``lengths`` is a number for one env, or a list with a different length for each sub-env.

    The reward of step t (from 1) is ``t / 2 + env``. The pixels live in one reused buffer if
    ``reuses``. With ``native`` it resets itself, as Isaac Lab does.
    """

    def __init__(
        self, lengths=5, *, first=0, pixels=lambda x: x, reuses=False, native=False, device="cpu"
    ):
        lengths = torch.as_tensor(lengths, device=device)
        super().__init__(batch_size=lengths.shape, device=device)
        batch = self.batch_size
        self.lengths, self.view, self.reuses, self.native = lengths, pixels, reuses, native
        self.ids = first + torch.arange(lengths.numel(), device=device).reshape(batch)
        self.episodes, self.steps = torch.full_like(lengths, -1), torch.zeros_like(lengths)
        self.renders, self.shown = 0, None
        specs = {"observation": Unbounded((*batch, 3), device=device)}
        if pixels:
            example = pixels(paint(self.ids, self.steps, self.steps))
            specs["pixels"] = Unbounded(example.shape, dtype=example.dtype, device=device)
        self.observation_spec = Composite(specs, shape=batch, device=device)
        self.action_spec = Bounded(-1, 1, (*batch, 2), device=device)
        self.reward_spec = Unbounded((*batch, 1), device=device)
        flag = Categorical(2, (*batch, 1), dtype=torch.bool, device=device)
        self.full_done_spec = Composite(
            done=flag, terminated=flag.clone(), shape=batch, device=device
        )
        if native:
            self._torchrl_native_autoreset = True

    def _output(self, done):
        numbers = self.ids, self.episodes, self.steps
        data = {"observation": torch.stack(numbers, -1).float()}
        data |= {"done": done[..., None].clone(), "terminated": done[..., None].clone()}
        if self.view:
            pixels = self.view(paint(*numbers))
            self.shown = (
                self.shown.copy_(pixels) if self.reuses and self.shown is not None else pixels
            )
            data["pixels"] = self.shown
        return TensorDict(data, self.batch_size, device=self.device)

    def _restart(self, mask):
        self.episodes = self.episodes + mask
        self.steps = torch.where(mask, 0, self.steps)

    def _reset(self, tensordict=None, **kwargs):
        mask = None if tensordict is None else tensordict.get("_reset", None)
        everyone = torch.ones_like(self.lengths, dtype=torch.bool)
        self._restart(everyone if mask is None else mask.reshape(self.batch_size))
        return self._output(~everyone)

    def _step(self, tensordict):
        active = tensordict.get("_step", None)
        self.steps = self.steps + (1 if active is None else active.reshape(self.batch_size))
        done, reward = self.steps >= self.lengths, self.steps / 2 + self.ids
        if self.native:
            self._restart(done)
        return self._output(done).set("reward", reward[..., None])

    def _set_seed(self, seed):
        pass


class Rendered(Painted):
    """It has no pixel key, only ``render()``, which flips a reused array as MuJoCo does."""

    dt = 0.05

    def __init__(self, lengths=5, **options):
        super().__init__(lengths, pixels=None, **options)
        self.canvas = np.zeros((*self.batch_size, HEIGHT, WIDTH, 3), np.uint8)

    def render(self):
        self.renders += 1
        self.canvas[..., ::-1, :, :] = paint(self.ids, self.episodes, self.steps).cpu().numpy()
        return self.canvas[..., ::-1, :, :]


def wide(lengths, **options):
    """Its values are large enough to be written straight from the ring, and reset lane by lane."""
    return Painted(lengths, pixels=lambda x: x.repeat(1, 4, 4, 1), **options)


def wrap(env, *transforms):
    return TransformedEnv(env, Compose(*transforms))


def both(logger, base, *before, **options):
    """The env with a recorder of clips and one of episodes, on the same options."""
    return wrap(
        base,
        *before,
        recordkit.VideoRecorder(logger, "eval", **options),
        recordkit.TensorDictRecorder(logger, **options),
    )


def run(env, steps, policy=None):
    return env.rollout(steps, policy, break_when_any_done=False)


def total_reward(env, length):
    return sum(step / 2 + env for step in range(1, length + 1))


# Four steps as pictures, and as the video that `log_video` takes.
FRAMES = torch.stack([paint(0, 0, step) for step in range(4)])
VIDEO = FRAMES.permute(0, 3, 1, 2)[None]
