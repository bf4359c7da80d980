"""The boundary finder by itself, beside a loop over each step."""

import math
import random
import sys

import numpy as np
import pytest

from recordkit.store.format import CUT, TERMINATED
from recordkit.tape.batch import GAP, RESET, Columns, Resets
from recordkit.tape.boundaries import Boundaries, Moves, Times
from recordkit.tape.source import Source

DONE, REWARD = ("next", "done"), ("next", "reward")
SOURCE = Source(done_keys=(DONE,), terminated_keys=(DONE,), reward_keys=(REWARD,))


def read(finder, count, script):
    """A script has ``(active, done, reward)`` for a step, and ``(kind, mask)`` for an event."""
    steps, events = [], []
    for entry in script:
        if len(entry) == 3:
            steps.append(entry)
        else:
            events.append((*entry, len(steps)))

    def column(rows, index, dtype):
        return np.array([row[index] for row in rows], dtype).reshape(len(rows), count)

    active, done = column(steps, 0, bool), column(steps, 1, bool)
    columns = Columns({DONE: done[..., None], REWARD: column(steps, 2, float)[..., None]})
    kind, position = (np.array([event[index] for event in events], int) for index in (0, 2))
    resets = Resets.of(kind, position, column(events, 1, bool), kind * 0, Columns())
    moves = Moves(columns, resets, active, done & active)
    return finder.read(moves, Times(*[np.arange(len(steps))] * 3))


def by_loop(script, lane):
    """The lane's ``(number, step, return)`` at each of its steps, and the episodes that ended."""
    cells, ends, number, length, total, is_whole = [], [], -1, 0, 0.0, False
    for entry in script:
        is_step = len(entry) == 3
        if is_step and entry[0][lane]:
            number += not length
            length, total = length + 1, total + entry[2][lane]
            cells.append((number, length - 1, total))
        is_done = is_step and entry[0][lane] and entry[1][lane]
        if is_done or (not is_step and (entry[0] == GAP or entry[1][lane])):
            if length:
                ends.append((number, length, total, TERMINATED if is_done else CUT, is_whole))
            length, total, is_whole = 0, 0.0, not is_done and entry[1][lane]
    return cells, ends


@pytest.mark.parametrize("count", [1, 2, 5])
def test_any_script_in_any_chunks_gives_what_a_loop_gives(count):
    draw = random.Random(count)

    def mask(chance):
        return [draw.random() < chance for _ in range(count)]

    for _ in range(150):
        chance = draw.choice([1, 0.7])
        script = [
            (mask(chance), mask(0.15), [draw.randint(-9, 9) for _ in range(count)])
            if draw.random() < 0.7
            else (draw.choice([RESET, RESET, GAP]), mask(0.4))
            for _ in range(draw.randint(1, 60))
        ]
        finder, results, start = Boundaries(SOURCE, count), [([], []) for _ in range(count)], 0
        while start < len(script):
            batch = read(finder, count, script[start : (start := start + draw.randint(1, 20))])
            episodes = batch.episodes
            for cell in zip(*batch.active.nonzero(), strict=True):
                number = episodes.number[batch.episode[cell]]
                results[cell[1]][0].append((number, batch.step[cell], batch.total[cell]))
            for index in batch.ends:
                fields = (
                    episodes.number,
                    episodes.length,
                    episodes.total,
                    episodes.ending,
                    episodes.whole,
                )
                results[episodes.lane[index]][1].append(tuple(field[index] for field in fields))
        assert results == [by_loop(script, lane) for lane in range(count)]


@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e300])
def test_one_reward_spoils_no_later_episode(poison):
    script = [([True], [at % 2], [reward]) for at, reward in enumerate([poison, 1, 2, 3, 4, 5])]
    batch = read(Boundaries(SOURCE, 1), 1, script)
    assert batch.episodes.total[batch.ends][1:].tolist() == [5, 9]


def calls_for(rows, count, length):
    phases = np.arange(count) % length
    script = []
    for row in range(rows):
        done = phases == row % length
        script += [(np.ones(count), done, np.ones(count)), (RESET, done)]
    finder, calls = Boundaries(SOURCE, count), []
    counted = finder.read

    def counting(*args):
        sys.setprofile(lambda frame, event, argument: calls.append(event))
        try:
            return counted(*args)
        finally:
            sys.setprofile(None)

    finder.read = counting
    assert len(read(finder, count, script).ends) >= rows * (count // length)
    return len(calls)


def test_python_calls_do_not_grow_with_the_steps_or_the_resets():
    assert calls_for(8, 4, 4) == calls_for(2000, 4, 4) == calls_for(200, 512, 4) > 0
