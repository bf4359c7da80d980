"""Records random episodes through ``LoopRecorder``, and keeps them in lists as the truth."""

import math
import warnings

import numpy as np

from recordkit import LoopRecorder, RecordkitWarning, open_recording


def record_random(folder, seed, envs=3, steps=40, autoreset="none", **options):
    """Gives the recording, and for each of its episodes a list of steps, each a dict of lists.

    Some values are NaN, ``next/extra`` comes and goes, and ``same_step`` hides terminal states.
    """
    random = np.random.default_rng(seed)

    def states():
        values = random.integers(-8, 9, (envs, 3)) / 4
        return np.where(random.random((envs, 3)) < 0.03, math.nan, values).astype(np.float32)

    truth, numbers, before = {}, [0] * envs, states()
    options = {"video": False, "stats": False, "info_keys": ["extra"]} | options
    with warnings.catch_warnings(), LoopRecorder(folder, envs, autoreset, **options) as recorder:
        warnings.filterwarnings("ignore", ".*(missing|extra)", RecordkitWarning)
        recorder.reset(before)
        for _ in range(steps):
            action, after, fresh = random.integers(0, 3, envs), states(), states()
            reward, done = random.integers(-4, 5, envs) / 2, random.random(envs) < 0.25
            info = {"extra": random.integers(0, 9, envs) / 1} if random.random() < 0.6 else {}
            for env in range(envs):
                step = {
                    "observation": before[env].tolist(),
                    "action": [int(action[env])],
                    "next/reward": [float(reward[env])],
                    "next/done": [bool(done[env])],
                }
                step |= {"next/extra": [float(info["extra"][env])]} if info else {}
                if autoreset == "none" or not done[env]:
                    step["next/observation"] = after[env].tolist()
                truth.setdefault((env, numbers[env]), []).append(step)
                numbers[env] += int(done[env])
            before = np.where(done[:, None], fresh, after)
            recorder.step(action, after if autoreset == "none" else before, reward, done, info=info)
            if autoreset == "none" and done.any():
                recorder.reset(before, done)
        recorder.close()
    episodes = open_recording(folder / "episodes" / options.get("tag", "train"))
    return episodes, [truth.get((each.env, each.number)) for each in episodes]
