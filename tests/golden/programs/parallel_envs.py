"""Parallel envs record through one shared logger client.

python examples/parallel_envs.py [FOLDER]
"""

import os
import sys
from functools import partial

from torchrl.envs import GymEnv, ParallelEnv

import recordkit

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")


def make_env(client):
    return recordkit.record(GymEnv("CartPole-v1", render_mode="rgb_array"), client)


if __name__ == "__main__":
    folder = sys.argv[1] if sys.argv[1:] else "runs"
    with recordkit.CSVLogger("parallel", folder, service_backend="process") as logger:
        env = ParallelEnv(2, partial(make_env, logger.client()))
        env.rollout(100, break_when_any_done=False)
        recordkit.dump_all(env)
        summary = recordkit.open_run(logger.run_dir).recordings("train").summary()
        print(f"{summary['length'].sum()} steps from {len(set(summary['worker']))} workers")
        env.close()
