"""Runs in LeRobot's own Python. It writes what the real library sees as .npz files.

python with_lerobot.py read|merge|write FOLDER ...
"""

import sys
import time
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset


def opened(root, **options):
    return LeRobotDataset("local/data", root=root, video_backend="pyav", **options)


def read(root, output):
    camera, fps = "observation.images.front", opened(root).fps
    dataset = opened(root, delta_timestamps={camera: [-1 / fps, 0], "action": [0, 1 / fps]})
    items = [dataset[index] for index in range(len(dataset))]
    np.savez(output, **{key: np.array([np.asarray(it[key]) for it in items]) for key in items[0]})


def merge(first, second, output):
    from lerobot.datasets.dataset_tools import merge_datasets

    merge_datasets([opened(first), opened(second)], "local/merged", Path(output))


def write(root, arrays, codec=None):
    """``arrays`` has ``frames`` and ``lengths``. Prints the seconds that writing took."""
    from lerobot.configs.video import RGBEncoderConfig

    frames, lengths = (np.load(arrays)[name] for name in ("frames", "lengths"))
    vector = {"dtype": "float32", "shape": (2,), "names": ["a", "b"]}
    picture = {"shape": frames.shape[1:], "names": ["height", "width", "channels"]}
    features = {"observation.state": vector, "action": vector}
    features["observation.images.front"] = {"dtype": "video", **picture}
    options = {}
    if codec:  # As recordkit's, and by the library's quickest way.
        options["rgb_encoder"] = RGBEncoderConfig(vcodec=codec, g=10, crf=24, preset="veryfast")
        options["streaming_encoding"] = sys.argv[-1] == "streaming"
    else:
        features["observation.images.wrist"] = {"dtype": "image", **picture}
    started, pictures = time.perf_counter(), iter(frames)
    dataset = LeRobotDataset.create("local/data", 20, features, root=root, **options)
    for number, length in enumerate(lengths):
        for step in range(length):
            frame = dict.fromkeys([name for name in features if "images" in name], next(pictures))
            frame["observation.state"] = np.array([number, step], np.float32)
            dataset.add_frame(frame | {"action": np.float32([step, 0]), "task": f"task {number}"})
        dataset.save_episode()
    dataset.finalize()
    print(time.perf_counter() - started)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:5])
