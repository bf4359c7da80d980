"""Training under Stable-Baselines3, and whole rollouts given to a ``LoopRecorder``."""

from benchmarks.harness import medians, report, scratch, timed  # isort: skip

import sys

import numpy as np

import recordkit

TURNS, TURN_STEPS = 60, 64
STEPS, ENVS = 200, 4096


def ppo():
    """The models train alike, in short turns of one update and a flush, since the machine drifts.

    One has ``record()`` and the callback. A second bare model shows how far two equal ones differ.
    """
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)  # As SB3 advises for networks this small.
    unseen = {"render_mode": None}  # By default SB3 asks for pictures.
    with scratch() as folder:
        envs = [make_vec_env("CartPole-v1", 8, seed=0, env_kwargs=unseen) for _ in range(3)]
        envs[1] = recordkit.record(envs[1], folder)
        models = [PPO("MlpPolicy", env, n_steps=TURN_STEPS, seed=0) for env in envs]

        def turn(model):
            torch.manual_seed(model.num_timesteps)
            np.random.seed(model.num_timesteps)
            is_recorded = model is models[1]
            callback = recordkit.sb3.Callback() if is_recorded else None
            model.learn(8 * TURN_STEPS, callback, reset_num_timesteps=False)
            if is_recorded:
                model.env.dump()

        times = np.zeros((TURNS, 3))
        for index in range(TURNS):
            for side in np.roll(range(3), index):
                times[index, side] = timed(lambda side=side: turn(models[side]))
        envs[1].close()
    _, share, control = np.median(times[:, :1] / times, 0)
    step = np.median(times[:, 0]) / TURN_STEPS * 1e3
    figures = f"keeps {share:.1%} of its speed (a second bare one, {control:.1%}), at {step:.1f} ms for a step of all 8 and its training"
    report("SB3's PPO on 8 CartPoles, with the callback", figures, "at least 97%", share >= 0.97)


def rollout():
    """48-float states and 8-float actions, in staggered episodes of 200 steps."""
    random = np.random.default_rng(0)
    states = random.random((STEPS + 1, ENVS, 48), np.float32)
    done = (np.arange(STEPS)[:, None] + np.arange(ENVS)) % 200 == 199
    after = states[1:].copy()
    after[done] = 0
    outputs = {
        "observation": after,
        "reward": random.random((STEPS, ENVS), np.float32),
        "done": done,
    }
    states[0] = states[-1]  # So that one rollout goes on into the next.
    return {
        "observation": states[:-1],
        "action": random.random((STEPS, ENVS, 8), np.float32),
        "next": outputs,
    }


def add():
    given = rollout()
    arrays = [given["observation"], given["action"], *given["next"].values()]
    with (
        scratch() as folder,
        recordkit.LoopRecorder(folder, ENVS, "none") as recorder,
        open(f"{folder}/bare", "wb") as file,
    ):

        def ours():
            recorder.add(given)
            recorder.dump()

        def bare():
            for array in arrays:
                file.write(array.data)
            file.flush()

        ours()  # The first call allocates the ring.
        times = medians({"ours": lambda: timed(ours), "bare": lambda: timed(bare)}, rounds=7)
    ratio, size = times["ours"] / times["bare"], sum(each.nbytes for each in arrays) / 1e6
    figures = f"{times['ours'] * 1e3:.0f} ms until committed, {ratio:.2f}x a bare write of its {size:.0f} MB"
    report(f"add() of {STEPS} steps of {ENVS:,} envs", figures, "at most 2x", ratio <= 2)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("add", "ppo"):
        globals()[name]()
