"""A batched env that steps and renders on the device, recorded without ever waiting for it.

python examples/gpu_env.py [FOLDER]
"""

import sys

import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase

from recordkit import CSVLogger, EpisodeStats, TensorDictRecorder, VideoRecorder


class Balls(EnvBase):
    """Each sub-env pushes a ball about for 100 to 199 steps, and then resets itself.

    ``render()`` draws the first ``cameras`` sub-envs. ``substeps`` sets how slow a step is.
    """

    dt = 0.02

    def __init__(self, count=4096, cameras=16, substeps=1, device="cpu"):
        super().__init__(batch_size=[count], device=device)
        self._torchrl_native_autoreset = True  # As TorchRL marks Isaac Lab's envs.
        self.cameras, self.substeps = cameras, substeps
        self.observation_spec = Composite(
            observation=Unbounded((count, 48)), shape=[count], device=device
        )
        self.action_spec = Bounded(-1, 1, (count, 8), device=device)
        self.reward_spec = Unbounded((count, 1), device=device)
        self.lengths = 100 + torch.arange(count, device=device)[:, None] % 100
        self.mixing = torch.randn(48, 48, device=device) / 7
        self.axis = torch.linspace(-1, 1, 128, device=device)
        self.colours = torch.randint(90, 256, (cameras, 1, 1, 3), dtype=torch.uint8, device=device)

    def _output(self, done):
        return TensorDict(
            observation=self.state,
            done=done,
            terminated=done.clone(),
            batch_size=self.batch_size,
            device=self.device,
        )

    def _reset(self, tensordict=None, **kwargs):
        self.state = torch.randn(len(self.lengths), 48, device=self.device) / 3
        self.age = torch.zeros_like(self.lengths)
        return self._output(self.age < 0)

    def _step(self, tensordict):
        for _ in range(self.substeps):
            self.state = torch.lerp(
                self.state, (self.state @ self.mixing).tanh(), 0.05 / self.substeps
            )
        self.state[:, :8] += 0.05 * tensordict["action"]
        reward, done = -self.state[:, :2].norm(dim=1, keepdim=True), self.age + 1 >= self.lengths
        self.age = torch.where(done, 0, self.age + 1)
        self.state = torch.where(done, torch.randn_like(self.state) / 3, self.state)
        return self._output(done).set("reward", reward)

    def pictures(self):
        x, y = self.state[: self.cameras, :2, None, None].unbind(1)
        inside = (self.axis - x) ** 2 + (self.axis[:, None] - y) ** 2 < 0.02
        return inside[..., None] * self.colours

    def render(self):
        return list(self.pictures())

    def _set_seed(self, seed):
        torch.manual_seed(seed)


if __name__ == "__main__":
    env = Balls(device="cuda" if torch.cuda.is_available() else "cpu")
    with CSVLogger("balls", sys.argv[1] if sys.argv[1:] else "runs") as logger:
        video = VideoRecorder(logger, "grid", envs=range(16))
        env = env.append_transform(video).append_transform(EpisodeStats(logger))
        env.append_transform(TensorDictRecorder(logger, envs=range(256)))
        state = env.reset()
        for _ in range(250):
            _, state = env.step_and_maybe_reset(env.rand_action(state))
        env.close()
        print(video.stats())
