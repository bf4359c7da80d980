"""Writes episodes whose values are given one by one, each in any dtype and shape."""

import json

import numpy as np

from recordkit import open_recording
from recordkit.store import format as fmt
from recordkit.store.compression import Compression
from recordkit.store.files import Folder
from recordkit.store.writer import ShardWriter

GROWING = [np.arange(2 * size, dtype=np.int16).reshape(size, 2) for size in range(7)]
GOLDEN = [
    {
        "observation": [np.float32([0, 0]), *(np.float64([step, 0.1]) for step in range(1, 8))],
        "action": [np.int64(0), np.float64(0.5), np.int64([1, 2]), "wait", *np.int64([3, 4, 5])],
        "entities": GROWING,
        "packed": GROWING,
    }
]


def stored(value):
    return value if isinstance(value, np.ndarray | np.generic) else json.dumps(value).encode()


def rows(values):
    """One array if the values are alike, and else an object array of them."""
    values = list(map(stored, values))
    forms = {(v.dtype, v.shape) if hasattr(v, "dtype") else None for v in values}
    if len(forms) == 1 and None not in forms:
        return np.stack(values)
    return np.fromiter(values, object, len(values))


def write(folder, episodes, *, header=None, compress=None, batch=3):
    """Each episode is a list of values by key. "observation" has one more, from the reset."""
    compression = Compression.of(compress)
    writer = ShardWriter(Folder(folder), header or {}, compression.names, video=compression)
    for number, given in enumerate(episodes):
        first, *later = given["observation"]
        count = len(later)
        values = {(name,): listed for name, listed in given.items() if name != "observation"}
        values["next", "observation"] = later
        values["next", "reward"] = values.pop(("reward",), [np.float64([1])] * count)
        values["next", "done"] = [np.array([step == count - 1]) for step in range(count)]
        start, end = (np.zeros(1, fmt.TABLES[table]) for table in ("starts", "ends"))
        start["number"], start["row"] = number, writer.rows["steps"]
        start["stride"] = start["whole"] = 1
        writer.append("starts", start, {("observation",): rows([first])})
        steps = np.zeros(count, fmt.TABLES["steps"])
        steps["episode"], steps["step"] = number, range(count)
        steps["total_reward"] = np.cumsum([np.sum(reward) for reward in values["next", "reward"]])
        for step in range(0, count, batch):
            part = slice(step, step + batch)
            writer.append("steps", steps[part], {k: rows(v[part]) for k, v in values.items()})
        end["episode"], end["end"], end["length"] = number, fmt.TERMINATED, count
        end["stop"], end["total_reward"] = writer.rows["steps"], steps["total_reward"][-1]
        writer.append("ends", end, {("next", "reward"): rows([sum(values["next", "reward"])])})
    writer.commit(closed=True)
    return open_recording(folder)


def described(value):
    """All that is to be the same of two values."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.name, value.shape, value.tolist()
    return value


def assert_as_given(recording, episodes):
    for episode, given in zip(recording, episodes, strict=True):
        expected = given | {"observation": given["observation"][:-1]}
        expected["next/observation"] = given["observation"][1:]
        for name, values in expected.items():
            read = [episode.read(name, step) for step in range(episode.length)]
            assert list(map(described, read)) == list(map(described, values)), name
