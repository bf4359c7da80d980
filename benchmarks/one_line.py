"""``record()`` on real Gymnasium envs with no ``render_mode``, beside the bare env and a floor."""

from benchmarks.harness import report, scratch, timed  # isort: skip

import queue
import sys
import threading
import zlib
from functools import partial

import gymnasium
import numpy as np
import zstandard

import recordkit

TURNS = 30
# Each env, the steps of one turn, and the share of its speed that it should keep.
ENVS = {
    "CartPole": (partial(gymnasium.make, "CartPole-v1"), 8000, 0.5),
    "HalfCheetah": (partial(gymnasium.make, "HalfCheetah-v5"), 2000, 0.85),
    "Breakout": (partial(gymnasium.make, "ale_py:ALE/Breakout-v5"), 400, 0.75),
    "8 CartPoles": (partial(gymnasium.make_vec, "CartPole-v1", 8, "sync"), 1200, 0.65),
    "1,024 CartPoles": (partial(gymnasium.make_vec, "CartPole-v1", 1024), 1000, 0.5),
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
        self.free, self.full = queue.SimpleQueue(), queue.Queue()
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
            self.hand_over()
        return result

    def hand_over(self):
        self.full.put((self.columns, self.row))
        self.columns, self.row = self.free.get(), 0

    def dump(self):
        self.hand_over()
        self.full.join()

    def write(self, path):
        with open(path, "wb") as file:
            for columns, rows in iter(self.full.get, None):
                seen, *others = (column[:rows] for column in columns)
                pieces = map(self.compress, seen) if self.compress else [seen]
                for piece in (*pieces, *others, others[1].cumsum(0)):
                    zlib.crc32(piece)
                    file.write(piece)
                self.free.put(columns)
                self.full.task_done()

    def close(self):
        self.full.put(None)
        self.thread.join()
        self.env.close()


def play(env, actions, is_vector):
    """One turn. It ends with a dump, so that no work spills into another's turn."""
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if not is_vector and (terminated or truncated):
            env.reset()
    if hasattr(env, "dump"):
        env.dump()


def seconds(make, steps, turns):
    """For the bare env, ours and the floor: all their turns, the first reset and ``close()``."""
    with scratch() as folder:
        bare = make()
        bare.action_space.seed(0)
        actions = [bare.action_space.sample() for _ in range(steps)]
        envs = [bare, recordkit.record(make(), folder), Floor(make(), folder)]
        times = [[timed(partial(env.reset, seed=0)) for env in envs]]
        for _ in range(turns):
            times.append(
                [timed(partial(play, env, actions, hasattr(bare, "num_envs"))) for env in envs]
            )
        times.append([timed(env.close) for env in envs])
        return np.sum(times, 0)


def main():
    for name in sys.argv[1:] or ENVS:
        make, steps, target = ENVS[name]
        seconds(make, steps, 1)  # For the imports.
        bare, ours, floor = seconds(make, steps, TURNS)
        step = f"{bare / steps / TURNS * 1e6:.0f} µs step"
        figures = f"keeps {bare / ours:.0%} of the speed of a {step}, the floor {bare / floor:.0%}"
        report(name, figures, f"at least {target:.0%}", bare / ours >= target)


if __name__ == "__main__":
    main()
