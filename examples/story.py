"""Train without rendering, compare two checkpoints, see why one fails, and watch it.

python examples/story.py [--steps 819200] [--starts 100] [--folder runs/story]

The job runs its envs in subprocesses, and is stopped by SIGTERM and resumed. At the end a policy is
cloned from its best episodes. It needs Stable-Baselines3 and Box2D.
"""

import argparse
import multiprocessing
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv
from torch.utils.data import DataLoader, RandomSampler

import recordkit

ENV = "LunarLander-v3"
CHECKPOINTS = 8
CRASHED = "last(next/reward) = -100"


def latest_checkpoint(run, env=None):
    paths = sorted(run.glob("checkpoints/*.zip"))
    return PPO.load(paths[-1], env) if paths else None


def train(run, steps):
    """The job. It goes on from its latest checkpoint, if it has one."""
    (run / "checkpoints").mkdir(parents=True, exist_ok=True)
    model = latest_checkpoint(run)
    multiprocessing.set_forkserver_preload(["stable_baselines3"])  # Once, and not in each worker.
    # With a render_mode, which make_vec_env would set, the lander simulates its sparks as well.
    env = make_vec_env(ENV, 4, seed=0, env_kwargs={"render_mode": None}, vec_env_cls=SubprocVecEnv)
    env = recordkit.record(
        env,
        run,
        start_step=model.num_timesteps if model else 0,
        max_bytes=64 * steps,  # Too little for all the steps, so the oldest will go.
        on_full="drop_oldest",
    )
    settings = {"n_steps": 1024, "n_epochs": 4, "gamma": 0.999, "ent_coef": 0.01}
    model = latest_checkpoint(run, env) or PPO(
        "MlpPolicy", env, gae_lambda=0.98, seed=0, **settings
    )
    while model.num_timesteps < steps:
        model.learn(steps // CHECKPOINTS, reset_num_timesteps=False)
        model.save(run / f"checkpoints/{model.num_timesteps:09}.zip")
        print(model.num_timesteps, flush=True)
    env.close()


def train_stop_and_resume(run, steps):
    command = [sys.executable, __file__, "--train", f"--steps={steps}", f"--folder={run}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        reached = next(line for line in job.stdout if int(line) >= steps // 2)
        job.send_signal(signal.SIGTERM)  # As a scheduler does.
    print(f"Stopped after step: {int(reached)}", flush=True)
    print(f"Its status: {recordkit.open_run(run).status}", flush=True)
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)


def clone(episodes, updates):
    """The batches are read straight from the recording's files."""
    steps = episodes.dataset(length=1, keys=["observation", "action"])
    sampler = RandomSampler(steps, replacement=True, num_samples=256 * updates)
    layers = torch.nn.Linear(8, 128), torch.nn.Tanh(), torch.nn.Linear(128, 4)
    network = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for batch in DataLoader(steps, batch_size=256, sampler=sampler):
        logits = network(batch["observation"][:, 0])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, batch["action"].reshape(-1)).backward()
        optimizer.step()
    return lambda observation: int(network(torch.as_tensor(observation)).argmax())


def main(run, steps, starts):
    train_stop_and_resume(run, steps)

    # Is the last checkpoint better than an early one? Both get the same starts.
    checkpoints = sorted(run.glob("checkpoints/*.zip"))
    early, late = (
        recordkit.evaluate(PPO.load(path), ENV, run, tag=tag, starts=starts, step=int(path.stem))
        for tag, path in (("early", checkpoints[2]), ("late", checkpoints[-1]))
    )
    result = recordkit.compare(early, late)
    print(result)
    print(f"Verdict: {result.verdict}")

    # Why does the early one still fail? Then watch the pair that changed most, side by side.
    worse_third = f"return < {np.quantile(early.values('return'), 1 / 3):.0f}"
    for reason in early.explain(worse_third):
        print(f"{worse_third} goes with: {reason.query} ({reason.precision:.0%} of those)")
    changed = result.better(1) if result.difference > 0 else result.worse(1)
    recordkit.export(changed, run / "pair.mp4")

    # Find the crashes of the training itself, and watch one that was never filmed.
    episodes = recordkit.open_recording(run / "episodes/train")
    crashes = episodes.where(f"{CRASHED} and length > 60")
    print(f"Crashes: {len(crashes)} of the {len(episodes)} episodes that the budget kept")
    recordkit.export(crashes.worst(), run / "crash.mp4")

    # The last checkpoint takes over 60 steps before each crash.
    model = latest_checkpoint(run)

    def trained(observation):
        return model.predict(observation, deterministic=True)[0]

    retried = recordkit.run_again(crashes[:20], trained, run, step=-60, tag="retried")
    print(f"Crashes avoided: {len(retried.where(f'not {CRASHED}'))} of {len(retried)}")
    recordkit.export([crashes[0], retried[0]], run / "before_and_after.html")

    # Label the good episodes, which also keeps them from the budget. Then learn from them.
    episodes.best(max(len(episodes) // 20, 5)).label(good=True)
    good = episodes.where("good")
    print(f"Good episodes: {len(good)}, with a mean return of {good.values('return').mean():.0f}")
    cloned = recordkit.run_again(good[:10], clone(good, steps // 400), run, tag="cloned")
    print(f"The clone's mean return: {cloned.values('return').mean():.0f}")
    print("Exported:", recordkit.export(good, run / "good.npz"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=819_200)
    parser.add_argument("--starts", type=int, default=100, help="Episodes in each evaluation.")
    parser.add_argument("--folder", type=Path, default="runs/story")
    parser.add_argument("--train", action="store_true", help="Only run the training job.")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if args.train:
        train(args.folder, args.steps)
    else:
        main(args.folder, args.steps, args.starts)
