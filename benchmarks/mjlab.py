"""The training speed that mjlab's Go1 keeps under rsl_rl, with the plugin's defaults.

It runs in the virtual env of `make interop ONLY=mjlab`, on a GPU if there is one.
"""

import contextlib
import importlib.util
import io
import os
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np

from benchmarks.harness import report, scratch, timed
from faults.interop import python_of

TASK, TURNS = "Mjlab-Velocity-Flat-Unitree-Go1", 5


def main():
    """Two runners train alike, in turns of one update, since the machine drifts."""
    import mjlab.tasks  # noqa: F401
    import torch
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
    from mjlab.tasks.registry import load_env_cfg, load_rl_cfg

    from recordkit.envs import mjlab_plugin

    device, count = ("cuda:0", 4096) if torch.cuda.is_available() else ("cpu", 64)

    def runner_in(folder):
        cfg = load_env_cfg(TASK)
        cfg.scene.num_envs, cfg.seed = count, 0
        agent = asdict(load_rl_cfg(TASK)) | {"logger": "tensorboard", "upload_model": False}
        env = RslRlVecEnvWrapper(ManagerBasedRlEnv(cfg, device))
        return MjlabOnPolicyRunner(env, agent, folder, device)

    def turn(runner, number):
        torch.manual_seed(number)
        runner.learn(1)
        if runner is runners[1]:
            recorded.dump()

    with scratch() as folder, contextlib.redirect_stdout(io.StringIO()):
        runners = [runner_in(f"{folder}/logs/{name}") for name in ("bare", "recorded")]
        recorded = mjlab_plugin.record_training(runners[1], Path(folder, "runs"))
        times = np.zeros((TURNS + 1, 2))
        for number, row in enumerate(times):
            for which in np.roll(range(2), number):
                row[which] = timed(lambda: turn(runners[which], number))  # noqa: B023
        recorded.close()
        steps = runners[1].cfg["num_steps_per_env"]
        nbytes = sum(it.stat().st_size for it in Path(folder, "runs").rglob("*.bin"))
        model = sum(it.stat().st_size for it in Path(folder).glob("runs/**/train/*.model"))
    share, step = np.median(times[1:, 0] / times[1:, 1]), np.median(times[1:, 0]) / steps
    figures = (
        f"keeps {share:.1%} of its speed, at {step * 1e3:.0f} ms for a step of all and its training"
    )
    report(f"rsl_rl on {count} Go1s, {device}", figures, "at least 97%", share >= 0.97)
    report("A stored step of one Go1", f"{nbytes / (32 * steps * len(times)):.0f} bytes")
    report("Go1's model", f"{model / 1e6:.1f} MB", "under 5 MB", model < 5e6)


if __name__ == "__main__":
    if importlib.util.find_spec("rsl_rl") is None:
        python = python_of("mjlab")
        os.execv(python, [python, "-m", "benchmarks.mjlab", *sys.argv[1:]])
    main()
