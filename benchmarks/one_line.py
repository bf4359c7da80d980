"""``record()`` on real Gymnasium envs with no ``render_mode``, beside the bare env and a floor.

python -m benchmarks.one_line [CartPole] [HalfCheetah] ["8 CartPoles"] ["1,024 CartPoles"] [Breakout] [LoopRecorder]
"""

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

# A turn lasts about as long as a recorder goes between commits, so its flush stands for one.
TURNS = 25
# Each env, the steps of one turn, and the share of its speed that it should keep.
ENVS = {
    "CartPole": (partial(gymnasium.make, "CartPole-v1"), 32_000, 0.65),
    "HalfCheetah": (partial(gymnasium.make, "HalfCheetah-v5"), 6000, 0.87),
    "8 CartPoles": (partial(gymnasium.make_vec, "CartPole-v1", 8, "sync"), 3000, 0.82),
    "1,024 CartPoles": (partial(gymnasium.make_vec, "CartPole-v1", 1024), 3000, 0.58),
}
# Breakout is filmed, so each round has a fresh recorder, which pays for its first clip.
BREAKOUT_STEPS, BREAKOUT_ROUNDS, BREAKOUT_TARGET = 4000, 5, 0.75
# The most time that LoopRecorder may add to a step, as a multiple of what the floor adds.
LOOP_TARGET = 2


class Floor:
    """The least that recording can do: assign into columns, and have a thread write each chunk.

    It copies the action before the env steps, since an env may change its action in place.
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
        row, (seen, actions, rewards, terminated, truncated) = self.row, self.columns
        actions[row] = action
        result = self.env.step(action)
        seen[row], rewards[row], terminated[row], truncated[row], _ = result
        self.row = row + 1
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
        self.hand_over()
        self.full.put(None)
        self.thread.join()
        self.env.close()


class OwnLoop:
    """An env whose calls go to a ``LoopRecorder``, through one method as the floor's do."""

    def __init__(self, env, folder):
        self.env, self.recorder = env, recordkit.LoopRecorder(folder)
        self.dump = self.recorder.dump

    def reset(self, **options):
        result = self.env.reset(**options)
        self.recorder.reset(result[0])
        return result

    def step(self, action):
        observation, reward, terminated, truncated, _ = result = self.env.step(action)
        self.recorder.step(action, observation, reward, terminated, truncated)
        return result

    def close(self):
        self.recorder.close()
        self.env.close()


def sample_actions(env, steps):
    env.action_space.seed(0)
    return [env.action_space.sample() for _ in range(steps)]


def play(env, actions, is_vector=False):
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if not is_vector and (terminated or truncated):
            env.reset()


def take_turn(env, actions, is_vector):
    """A turn ends with a dump, so that no work spills into another's turn."""
    play(env, actions, is_vector)
    if hasattr(env, "dump"):
        env.dump()


def seconds(make, steps, turns, record=recordkit.record):
    """A column each for the bare env, ours and the floor.

    The rows are the first reset, each turn, and ``close()``.
    """
    with scratch() as folder:
        bare = make()
        actions, is_vector = sample_actions(bare, steps), hasattr(bare, "num_envs")
        envs = [bare, record(make(), folder), Floor(make(), folder)]
        times = [[timed(partial(env.reset, seed=0)) for env in envs]]
        for _ in range(turns):
            times.append([timed(partial(take_turn, env, actions, is_vector)) for env in envs])
        times.append([timed(env.close) for env in envs])
        return np.array(times)


def seconds_from_fresh(make, steps, record):
    """The time from the making of a recorder to its ``close()``, with no dump to cut a clip short."""
    with scratch() as folder:
        env = make()
        actions = sample_actions(env, steps)

        def run():
            recorded = record(env, folder)
            recorded.reset(seed=0)
            play(recorded, actions)
            recorded.close()

        return timed(run)


def report_speed(name, times, steps, target):
    """The machine's speed drifts, so each row of times is compared within itself."""
    ours, floor = np.median(times[:, :1] / times[:, 1:], 0)
    step = f"{np.median(times[:, 0]) / steps * 1e6:.0f} µs step"
    figures = f"keeps {ours:.0%} of the speed of a {step}, the floor {floor:.0%}"
    report(name, figures, f"at least {target:.0%}", ours >= target)


def by_turn(times):
    """The turns, each with its share of the first reset and of ``close()``."""
    return times[1:-1] + (times[0] + times[-1]) / TURNS


def measure_env(name):
    make, steps, target = ENVS[name]
    seconds(make, steps // 10, 1)  # For the imports.
    report_speed(name, by_turn(seconds(make, steps, TURNS)), steps, target)


def measure_breakout():
    make = partial(gymnasium.make, "ale_py:ALE/Breakout-v5")
    recorders = [lambda env, folder: env, recordkit.record, Floor]
    seconds_from_fresh(make, 100, recordkit.record)  # For the imports.
    times = [
        [seconds_from_fresh(make, BREAKOUT_STEPS, record) for record in recorders]
        for _ in range(BREAKOUT_ROUNDS)
    ]
    name = f"Breakout, {BREAKOUT_STEPS:,} steps from a fresh recorder"
    report_speed(name, np.array(times), BREAKOUT_STEPS, BREAKOUT_TARGET)


def measure_loop():
    make, steps, _ = ENVS["CartPole"]
    seconds(make, steps // 10, 1, OwnLoop)  # For the imports.
    times = by_turn(seconds(make, steps, TURNS, OwnLoop))
    ours, floor = np.median(times[:, 1:] - times[:, :1], 0) / steps * 1e6
    report(
        "LoopRecorder.step for one numpy env (CartPole), added time against the floor's added time",
        f"{ours / floor:.1f}x: ours {ours:.2f} µs, the floor {floor:.2f} µs",
        f"at most {LOOP_TARGET}x",
        ours <= LOOP_TARGET * floor,
    )


def main():
    measures = {name: partial(measure_env, name) for name in ENVS}
    measures |= {"Breakout": measure_breakout, "LoopRecorder": measure_loop}
    for name in sys.argv[1:] or measures:
        measures[name]()


if __name__ == "__main__":
    main()
