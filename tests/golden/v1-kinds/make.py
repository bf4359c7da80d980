"""Wrote this folder, in a checkout of the first release. ``read.json`` is what that release read."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np

import recordkit

FIELDS = ("id", "env", "number", "length", "total_reward", "end", "thinned", "global_step")


def digest(values):
    values = np.ma.filled(values, 0)
    return [
        str(values.dtype),
        list(values.shape),
        hashlib.sha256(values.tobytes()).hexdigest()[:16],
    ]


def read(folder):
    """Everything in a run, through calls that every release has."""
    run = recordkit.open_run(folder)
    found = {}
    for tag in run.names("recordings"):
        found[f"episodes/{tag}"] = [
            {name: getattr(episode, name) for name in FIELDS}
            | {"steps": episode.steps.tolist()}
            | {"returns": {str(key): np.ravel(it).tolist() for key, it in episode.returns.items()}}
            | {"values": {str(key): digest(episode[key]) for key in episode.keys()}}  # noqa: SIM118
            for episode in run.recordings(tag)
        ]
    for name in run.names("clips"):
        found[f"clips/{name}"] = [[step, len(list(it.frames()))] for step, it in run.clips(name)]
    for name in run.names():
        found[f"scalars/{name}"] = [each.tolist() for each in run.scalars(name)]
    return found


def record(kind):
    import gymnasium
    from tests.painted import Painted, run, wrap
    from torchrl.envs import VmasEnv

    logger = recordkit.CSVLogger(kind, ".")
    if kind == "gymnasium":
        env = recordkit.record(gymnasium.make_vec("CartPole-v1", 2, "sync"), logger, video=False)
        env.reset(seed=0)
        for _ in range(14):
            env.step(np.array([0, 1]))
        return env.close()
    if kind == "agents":
        base = VmasEnv("navigation", num_envs=2, n_agents=3, max_steps=4, seed=0)
        env = wrap(base, recordkit.TensorDictRecorder(logger, tag="train"))
        env.rollout(6, break_when_any_done=False)
        return env.close()
    options = {"compressed": {"compress": ["pixels"]}, "thinned": {"skip": 3}}.get(kind, {})
    options = (
        options
        if kind == "compressed"
        else options | {"in_keys": ["observation", "action", "reward", "done"]}
    )
    episodes = recordkit.TensorDictRecorder(logger, tag="train", **options)
    video = recordkit.VideoRecorder(logger, "film", make_grid=False, envs=[0])
    env = wrap(Painted([4, 8]), video, episodes, recordkit.EpisodeStats(logger, "train"))
    run(env, 10)
    if kind == "killed":
        threading.Event().wait(2)  # The steps are committed in the background.
        os.kill(os.getpid(), signal.SIGKILL)
    return env.close()


if __name__ == "__main__":
    if sys.argv[1:]:
        record(sys.argv[1])
    else:
        kinds = ("compressed", "thinned", "killed", "agents", "gymnasium")
        for kind in kinds:
            subprocess.run([sys.executable, __file__, kind])
        Path("read.json").write_text(json.dumps({kind: read(kind) for kind in kinds}) + "\n")
