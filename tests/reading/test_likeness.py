"""Episodes with the same start, where two part, and the step that a query is about."""

import math

import numpy as np
import pytest

from recordkit import LoopRecorder, open_recording
from recordkit.reading.likeness import first_difference, same_start
from recordkit.reading.query import completions, step_in_question


def record(folder, paths, **options):
    """Each path has an episode's observations, from the reset on."""
    with LoopRecorder(folder, video=False, **options) as recorder:
        for path in paths:
            recorder.reset(np.array(path[0], float))
            for step, observation in enumerate(path[1:], 2):
                recorder.step(0, np.array(observation, float), 1, step == len(path), False)
    return open_recording(folder / "episodes/train")


@pytest.mark.parametrize("compress", [False, ["observation"]])
def test_the_same_start_is_found_in_another_recording(tmp_path, compress):
    start, other = [1, math.nan], [1, 2]
    [episode] = record(tmp_path / "a", [[start, other]])
    among = record(
        tmp_path / "b", [[start, start], [other, other], [start, other]], compress=compress
    )
    assert [other.number for other in same_start(episode, among)] == [2, 0]
    assert [other.number for other in same_start(among[0], among)] == [2]


def test_two_episodes_part_at_the_first_value_that_differs(tmp_path):
    path = np.tile([0, math.nan, 0], (600, 1))
    changed = path.copy()
    changed[400:, 2] = 1
    first, second, shorter = record(tmp_path, [path, changed, changed[:400]])
    assert first_difference(first, second) == (399, ("next", "observation"), 2)
    assert first_difference(first, first) is None
    assert first_difference(first, shorter).step == 398, "the one ends where the other goes on"


@pytest.fixture(scope="module")
def climbing(tmp_path_factory):
    path = [[0], [1], [5], [9], [2], [-3], [math.nan], [0]]
    return record(tmp_path_factory.mktemp("run"), [path], names={"observation": ["the height"]})


@pytest.mark.parametrize(
    ("query", "step"),
    [
        ("max(next/observation) > 4", 2),
        ("4 < max(next/observation)", 2),
        ("max(next/observation) < 100", 3),
        ("min(next/observation)", 5),
        ("-min(next/observation)", 5),
        ("length > 1 and any(next/observation = 2)", 4),
        ("max(next/observation) > 50 or nonfinite(next/observation)", 6),
        ("not all(next/observation > 0)", 5),
        ("last(next/observation) = 0", 7),
        ("Return<10", None),
        ("mean(next/reward) > 0", None),
        ("", None),
    ],
)
def test_the_step_that_a_query_is_about(climbing, query, step):
    assert step_in_question(climbing[0]._places, query) == step


def test_every_completion_can_be_used_as_it_is_written(climbing):
    climbing.label(**{"looks odd": 1})
    offered = dict(completions(climbing._places))
    assert {"observation['the height']", "label.`looks odd`", "max("} <= offered.keys()
    for text, kind in offered.items():
        is_of_a_step = kind.startswith(("key", "entry"))
        if kind != "function":
            assert len(climbing.values(f"max({text})" if is_of_a_step else text)) == 1


def test_floats_are_compared_at_the_lower_precision(tmp_path):
    episodes = []
    for dtype, last in ((np.float32, 0.3), (np.float64, 0.3), (np.float64, 0.31)):
        with LoopRecorder(tmp_path / str(len(episodes)), video=False) as recorder:
            recorder.reset(dtype(0.1))
            recorder.step(0, dtype(0.2), dtype(0.1), False)
            recorder.step(0, dtype(0.2), dtype(last), True)
        episodes += open_recording(tmp_path / str(len(episodes)) / "episodes/train")
    assert first_difference(episodes[0], episodes[1]) is None
    assert first_difference(episodes[0], episodes[2]) == (1, ("next", "reward"), 0)
