"""Gives the product input that is far past each limit in the manual, under a memory cap.

Each must get one of our own errors within a second. ``--untimed`` checks only the errors.
"""

import functools
import json
import resource
import shutil
import sys
import tempfile
import time
import warnings
import zlib
from pathlib import Path

import gymnasium
import numpy as np
import psutil

import recordkit

GOLDEN = Path(__file__).parents[1] / "tests/golden"
ROOM_BYTES = 1 << 30


def huge(*shape, dtype=np.uint8):
    """An array that takes no memory until it is copied."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def nested(depth):
    return functools.reduce(lambda inner, _: {"a": inner}, range(depth), np.zeros(1))


def record(folder, observation, frame=None, num_envs=None, **options):
    options = {"video": frame is not None, "num_envs": num_envs, "autoreset": "none", **options}
    zeros = np.zeros(num_envs or (), bool)
    with recordkit.LoopRecorder(folder, **options) as recorder:
        recorder.reset(observation, frame=frame)
        recorder.step(zeros, observation, 1.0 * zeros, zeros, zeros, frame=frame)


def old(folder):
    return recordkit.open_recording(shutil.copytree(GOLDEN / "v1/episodes/episodes", folder))


def open_edited(folder, name, edit):
    """Open a recording in which one file has been rewritten, and committed again."""
    [shard] = old(folder).path.glob("*.shard")
    (shard / name).write_bytes(data := edit((shard / name).read_bytes()))
    commit = json.loads((shard / "commits.log").read_bytes().splitlines()[-1][9:])
    if name in commit["files"]:
        commit["files"][name] = [len(data), zlib.crc32(data)]
    line = json.dumps(commit).encode() + b"\n"
    (shard / "commits.log").write_bytes(b"%08x %s" % (zlib.crc32(line), line))
    recordkit.open_recording(folder)


def with_columns(count, **changes):
    def edit(data):
        entries = [json.loads(line) for line in data.splitlines()]
        columns = [each for each in entries if "column" in each]
        model, numbers = columns[0], range(len(columns), len(columns) + count)
        more = (model | {"column": it, "key": [str(it)]} | changes for it in numbers)
        return data + "".join(f"{json.dumps(each)}\n" for each in more).encode()

    return edit


def log(folder, method, *args, **kwargs):
    with recordkit.CSVLogger("run", folder, quiet=True) as logger:
        getattr(logger, method)(*args, **kwargs)


def draw(folder, size):
    env = recordkit.record(gymnasium.make("CartPole-v1"), folder, video=False)
    env.reset()
    env.step(0)
    env.close()
    list(recordkit.open_recording(folder / "episodes/train")[0].frames(size=size))


ONE, PICTURE = np.zeros(1), huge(32, 32, 3)
# By limit: what goes past it, given a new folder.
CASES = {
    "A query's length": lambda at: old(at).where("length > 1 and " * 10**6 + "1"),
    "A query's depth": lambda at: old(at).where("(" * 4000 + "1" + ")" * 4000),
    "A label's length": lambda at: old(at)[0].label(why="x" * 10**8),
    "Writing: columns": lambda at: record(at, {f"k{it}": ONE for it in range(30_000)}),
    "Writing: a key's levels": lambda at: record(at, nested(100)),
    "Writing: a key's levels, past Python's stack": lambda at: record(at, nested(100_000)),
    "Writing: a value's bytes": lambda at: record(at, huge(1 << 36)),
    "Writing: a value's bytes, with a large ring": lambda at: record(at, huge(1 << 31), buffer_bytes=1 << 34),
    "Writing: the header": lambda at: record(at, ONE, metadata={"text": "x" * 10**8}),
    "Writing: the metadata's levels": lambda at: record(at, ONE, metadata=nested(100_000)),
    "Writing: the names": lambda at: record(at, ONE, names={"observation": ["x" * 10**8]}),
    "Reading: the header": lambda at: open_edited(at, "header.json", lambda it: it + b" " * 10**8),
    "Reading: the header's levels": lambda at: open_edited(at, "header.json", lambda _: b"[" * 10**6),
    "Reading: keys.jsonl": lambda at: open_edited(at, "keys.jsonl", lambda it: b" " * 10**8 + it),
    "Reading: columns": lambda at: open_edited(at, "keys.jsonl", with_columns(30_000)),
    "Reading: a key's levels": lambda at: open_edited(at, "keys.jsonl", with_columns(1, key=["a"] * 10**6)),
    "Reading: a value's axes": lambda at: open_edited(at, "keys.jsonl", with_columns(1, shape=[1] * 10**6)),
    "Reading: a value's bytes": lambda at: open_edited(at, "keys.jsonl", with_columns(1, shape=[1 << 40])),
    "The memory budget": lambda at: record(at, huge(4096, 1 << 24), num_envs=4096),
    "The memory budget, for video": lambda at: record(at, np.zeros((200, 1)), huge(200, 2000, 2000, 3), 200, envs=range(200), make_grid=False),
    "Clips at once": lambda at: record(at, np.zeros((5000, 1)), huge(5000, 8, 8, 3), 5000, envs=range(5000), make_grid=False),
    "Lookback": lambda at: record(at, ONE, huge(480, 480, 3), lookback=10**9, when=None),
    "A frame's side": lambda at: record(at, ONE, huge(8, 100_000, 3)),
    "A frame's side, by size=": lambda at: record(at, ONE, PICTURE, size=(100_000, 100_000)),
    "A logged video's side": lambda at: log(at, "log_video", "v", huge(1, 2, 3, 50_000, 50_000), fps=5),
    "A drawn picture's side": lambda at: draw(at, 100_000),
    "A vector's curves": lambda at: log(at, "log_metrics", {"v": huge(10**9, dtype=np.float32)}),
    "A histogram's bins": lambda at: log(at, "log_histogram", "h", ONE, bins=10**10),
}  # fmt: skip


def attempt(case):
    """The seconds that it took, and what it raised."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        try:
            case(Path(folder, "new"))
        except Exception as error:
            return time.perf_counter() - started, error
        return time.perf_counter() - started, None


def main():
    warnings.simplefilter("ignore")
    for warm_up in (lambda at: record(at, ONE, PICTURE), lambda at: old(at).where("length > 1")):
        _, error = attempt(warm_up)  # For the imports.
        assert error is None, error
    cap = psutil.Process().memory_info().data + ROOM_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    failed = []
    for name, case in CASES.items():
        seconds, error = attempt(case)
        print(f"{name}: {seconds:.2f} s, {type(error).__name__}: {error!s:.200}", flush=True)
        is_ours = isinstance(error, recordkit.RecordkitError) and "Out of memory" not in str(error)
        if not is_ours or (seconds > 1 and "--untimed" not in sys.argv):
            failed.append(name)
    sys.exit(f"Failed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
