"""Behaviour cloning from the best episodes that examples/ppo.py recorded.

python examples/cloning.py [runs/ppo]
"""

import sys
from pathlib import Path

import torch
from torchrl.data import ReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import MLP

import recordkit

run = Path(sys.argv[1] if sys.argv[1:] else "runs/ppo")
torch.manual_seed(0)
best = recordkit.open_run(run).recordings("train").best(20)
buffer = ReplayBuffer(storage=best.storage(keys=["observation", "action"]))  # Nothing is copied.
network = MLP(4, 2, num_cells=[64, 64])
optimizer = torch.optim.Adam(network.parameters(), 1e-3)

with (
    recordkit.CSVLogger("cloning", run.parent) as logger,
    recordkit.watch_model(logger, network, every=200),
):
    log = recordkit.TrainingLog(logger, every=20)
    for _ in range(1000):
        batch = buffer.sample(256)
        loss = torch.nn.functional.cross_entropy(
            network(batch["observation"]), batch["action"].argmax(-1)
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log({"loss": loss})

    def policy(observation):
        return torch.nn.functional.one_hot(network(observation).argmax(-1), 2)

    env = GymEnv("CartPole-v1")
    env.set_seed(1)
    report = recordkit.log_evaluation(logger, [env.rollout(500, policy) for _ in range(5)], 1000)
print("Mean return:", report["return_mean"])
