"""Keeps what a batched env returned in plain lists, to compare a recording with."""

from collections import defaultdict

import numpy as np

from recordkit import open_run


def recording(folder):
    return open_run(folder).recordings("train")


def rows(episode, key):
    """A key's values as tuples of whole numbers, with None where one is missing."""
    values = np.ma.getdata(episode[key])
    return [
        tuple(map(int, value)) if has else None
        for value, has in zip(values, episode.present(key), strict=True)
    ]


def assert_painted(folder, key="observation", lacks_terminal=False, at_least=1):
    """Every episode goes (env, number, 0), (env, number, 1) and so on, and has its true return."""
    found = recording(folder)
    for each in found:
        states = [(each.env, each.number, step) for step in range(each.length + 1)]
        if lacks_terminal and each.end != "cut":
            states[-1] = None
        assert rows(each, key) == [(each.env, each.number, step) for step in range(each.length)]
        assert rows(each, ("next", key)) == states[1:]
        assert each.total_reward == sum(t / 2 + each.env for t in range(1, each.length + 1))
        assert each.from_reset
    assert sum(each.end != "cut" for each in found) >= at_least
    return found


class Truth:
    """``step`` takes one sub-env's values by their stored keys."""

    def __init__(self):
        self.episodes, self.numbers, self.ends = defaultdict(list), defaultdict(int), {}

    def step(self, env, values, terminated=False, truncated=False):
        name = env, self.numbers[env]
        self.episodes[name].append({key: np.array(value) for key, value in values.items()})
        if terminated or truncated:
            self.ends[name] = "terminated" if terminated else "truncated"
            self.numbers[env] += 1

    def assert_stored(self, folder):
        found = recording(folder)
        assert sorted((each.env, each.number) for each in found) == sorted(self.episodes)
        assert self.ends
        for each in found:
            steps = self.episodes[each.env, each.number]
            assert (each.length, each.end) == (
                len(steps),
                self.ends.get((each.env, each.number), "cut"),
            )
            for key in {key for step in steps for key in step}:
                assert each.present(key).tolist() == [key in step for step in steps], key
                stored = np.ma.getdata(each[key])[each.present(key)]
                expected = np.stack([step[key] for step in steps if key in step])
                np.testing.assert_array_equal(
                    stored, expected.astype(stored.dtype).reshape(stored.shape), str(key)
                )
        return found
