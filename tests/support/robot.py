"""A recording like a robot's, whose pictures and joints both say their episode and step."""

import numpy as np

import recordkit
from tests.support.frames import frame

LENGTHS = (7, 25, 4)


def observation(number, step):
    return {
        "joints": np.array([number, step], np.float32),
        "gripper": np.array([step / 2]),
        "front": frame(0, number, step),
        "depth": np.full((16, 16), step, np.float32),
    }


def robot_episodes(folder):
    """The last is truncated, and the others succeed. The second has labels."""
    names = {"joints": ["shoulder", "elbow"]}
    options = {"video": False, "fps": 20, "info_keys": ["success"], "names": names}
    with recordkit.LoopRecorder(folder, **options) as recorder:
        for number, length in enumerate(LENGTHS):
            recorder.reset(observation(number, 0))
            for step in range(length):
                is_last, action = step == length - 1, np.array([step, -1], np.float32)
                flags = (is_last and number < 2, is_last and number == 2)
                seen = observation(number, step + 1)
                recorder.step(action, seen, float(step), *flags, info={"success": flags[0]})
    episodes = recordkit.open_recording(folder / "episodes/train")
    episodes[1].label(task="open the drawer", good=True)
    return episodes
