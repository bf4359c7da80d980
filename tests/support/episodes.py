"""Edits what an env returns, and compares a recording with its rollout."""

import torch
from torchrl.envs import Transform

from recordkit import open_recording


class Edit(Transform):
    """Changes the env's outputs with a function of (data, step), where step 0 is the reset."""

    def __init__(self, edit):
        super().__init__()
        self.edit = edit

    def _call(self, data):
        self.edit(data, int(data["observation"].reshape(-1, 3)[0, 2]))
        return data

    def _reset(self, tensordict, data):
        return self._call(data)


def assert_same(actual, expected):
    ours, theirs = set(actual.keys(True, True)), set(expected.keys(True, True))
    assert ours == theirs, ours ^ theirs
    assert actual.batch_size == expected.batch_size
    for key, value in expected.items(True, True):
        torch.testing.assert_close(actual[key], value, rtol=0, atol=0, equal_nan=True, msg=str(key))


def split(rollout):
    """The episodes of a batched rollout, by (env, number)."""
    found = {}
    for env, row in enumerate(rollout.reshape(-1, rollout.shape[-1])):
        ends = [0, *(row["next", "done"][:-1, 0].nonzero()[:, 0] + 1).tolist(), len(row)]
        found |= {(env, n): row[ends[n] : ends[n + 1]] for n in range(len(ends) - 1)}
    return found


def assert_holds(folder, rollout):
    expected, recording = split(rollout), open_recording(folder)
    assert sorted((each.env, each.number) for each in recording) == sorted(expected)
    for each in recording:
        assert_same(each.tensordict(), expected[each.env, each.number])
    return recording


def stored(logger):
    folder = logger.run_dir / "episodes/episodes"
    return open_recording(folder) if folder.exists() else []


def observed(logger):
    """Each episode's observations, first to last, in the form of a clip."""
    return [
        [tuple(map(int, row)) for row in (each["observation"][0], *each["next", "observation"])]
        for each in stored(logger)
    ]


def size(run):
    """The bytes that count against a disk budget."""
    return sum(
        path.stat().st_size
        for part in ("episodes", "videos")
        for path in (run / part).rglob("*")
        if path.is_file()
    )
