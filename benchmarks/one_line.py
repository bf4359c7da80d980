"""``record()`` on real Gymnasium envs with no ``render_mode``, beside the bare env and a floor."""

from benchmarks.harness import medians, report, scratch  # isort: skip

import queue
import statistics
import sys
import threading
import time
import zlib
from functools import partial

import gymnasium
import numpy as np
import zstandard

import recordkit

# Each env, the steps of one turn, and the share of its speed that it should keep.
ENVS = {
    "CartPole": (partial(gymnasium.make, "CartPole-v1"), 100_000, 0.5),
    "HalfCheetah": (partial(gymnasium.make, "HalfCheetah-v5"), 25_000, 0.85),
    "Breakout": (partial(gymnasium.make, "ale_py:ALE/Breakout-v5"), 20_000, 0.75),
    "8 CartPoles": (partial(gymnasium.make_vec, "CartPole-v1", 8, "sync"), 15_000, 0.65),
    "1,024 CartPoles": (partial(gymnasium.make_vec, "CartPole-v1", 1024), 8000, 0.5),
}


class Floor:
    """The least that recording can do: assign into columns, and have a thread write each chunk.

    It finds no episodes, logs nothing and films nothing.
    """

    def __init__(self, env, folder):
        self.env, self.row = env, 0
        lanes = (env.num_envs,) if hasattr(env, "num_envs") else ()
        seen, action = env.observation_space.sample(), np.asarray(env.action_space.sample())
        self.rows = min(4096, (4 << 20) // seen.nbytes)
        self.compress = zstandard.ZstdCompressor(level=1).compress if seen.ndim == 3 else None
        examples = (seen, action, np.zeros(lanes, "f4"), *np.zeros((2, *lanes), bool))
        self.free, self.full = queue.SimpleQueue(), queue.SimpleQueue()
        for _ in range(4):
            self.free.put([np.zeros((self.rows, *each.shape), each.dtype) for each in examples])
        self.columns = self.free.get()
        self.thread = threading.Thread(target=self.write, args=[f"{folder}/floor.bin"])
        self.thread.start()
        self.reset = env.reset

    def step(self, action):
        result = self.env.step(action)
        row, (seen, actions, rewards, terminated, truncated) = self.row, self.columns
        seen[row], rewards[row], terminated[row], truncated[row], _ = result
        actions[row], self.row = action, row + 1
        if self.row == self.rows:
            self.full.put((self.columns, self.row))
            self.columns, self.row = self.free.get(), 0
        return result

    def write(self, path):
        with open(path, "wb") as file:
            for columns, rows in iter(self.full.get, None):
                seen, *others = (column[:rows] for column in columns)
                pieces = map(self.compress, seen) if self.compress else [seen]
                for piece in (*pieces, *others, others[1].cumsum(0)):
                    zlib.crc32(piece)
                    file.write(piece)
                self.free.put(columns)

    def close(self):
        self.full.put((self.columns, self.row))
        self.full.put(None)
        self.thread.join()
        self.env.close()


def seconds(make, wrap, steps):
    """From the first reset to the end of ``close()``."""
    with scratch() as folder:
        env = make()
        env.action_space.seed(0)
        actions = [env.action_space.sample() for _ in range(1000)] * (steps // 1000)
        is_vector, env = hasattr(env, "num_envs"), wrap(env, folder)
        started = time.perf_counter()
        env.reset(seed=0)
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if not is_vector and (terminated or truncated):
                env.reset()
        env.close()
        return time.perf_counter() - started


def shares(make, steps):
    """One turn each: the bare env's µs per step, and the share of its speed that the others keep."""
    before, ours, floor, after = (
        seconds(make, wrap, steps)
        for wrap in (lambda env, _: env, recordkit.record, Floor, lambda env, _: env)
    )
    bare = statistics.mean([before, after])
    return bare / steps * 1e6, bare / ours, bare / floor


def main():
    for name in sys.argv[1:] or ENVS:
        make, steps, target = ENVS[name]
        seconds(make, recordkit.record, 1000)  # For the imports.
        bare, ours, floor = medians({name: partial(shares, make, steps)}, rounds=5)[name]
        figures = f"keeps {ours:.0%} of the speed of a {bare:.0f} µs step, the floor {floor:.0%}"
        report(name, figures, f"at least {target:.0%}", ours >= target)


if __name__ == "__main__":
    main()
