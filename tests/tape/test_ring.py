"""The ring by itself, with a reader that makes lists."""

import threading

import numpy as np
import pytest

from recordkit import InputError
from recordkit._base.worker import Inbox, Worker
from recordkit.tape.batch import KIND, POSITION
from recordkit.tape.ring import RESETS, STEPS, Count, Limits, Ring, Table
from tests.support.processes import eventually


class Bench:
    """A ring and its reader. ``rows`` gets each row as ``(number, {name: list})``, in order."""

    def __init__(self, rows=4, **limits):
        self.rows, self.sizes, self.inbox = [], [], Inbox()
        self.may_read, self.settled = threading.Event(), threading.Event()
        self.may_read.set()
        self.worker = Worker("test", self.inbox)
        self.ring = Ring(self, Limits(rows, **limits), self.worker, self.inbox, lambda: None)

    def reserve(self, steps, resets, ring_bytes):
        pass

    def read(self, steps, resets):
        assert self.may_read.wait(60)
        events = resets.columns.values
        timeline = [
            (at, STEPS - 1, row, events[KIND][row], resets)
            for row, at in enumerate(events.get(POSITION, ()))
        ]
        timeline += [(row, STEPS, row, number, steps) for row, number in enumerate(steps.env_step)]
        for _, _, row, number, table in sorted(timeline, key=lambda entry: entry[:3]):
            columns = table.columns
            keys = [key for key in columns.values if key[0] and columns.has(key, row)]
            self.rows.append((number, {key[0]: columns.values[key][row].tolist() for key in keys}))
        self.sizes.append(len(steps.env_step))

    def settle(self):
        self.settled.set()

    def write(self, number, table=STEPS, **values):
        row = {(name,): value for name, value in values.items()}
        if table == STEPS:
            self.ring.write_step(row, Count(number))
        else:
            self.ring.write_event(number, row)

    def finish(self):
        self.ring.flush()
        self.worker.wait()
        self.ring.close()
        self.inbox.deliver()
        return self.rows


@pytest.mark.parametrize("size", [2, 600])
def test_rows_come_out_in_order_as_they_were_when_written(size):
    bench, reused, expected = Bench(), np.zeros(size), []
    for number in range(100):
        reused[:] = number
        bench.write(number, RESETS if number % 7 in (0, 1) else STEPS, x=reused)
        expected.append((number, {"x": [number] * size}))
    assert bench.finish() == expected and max(bench.sizes) == 4


def test_values_whose_bytes_are_not_in_order():
    grid = np.arange(900.0).reshape(30, 30)
    values = {"turned": grid.T, "flipped": grid[::-1], "spread": np.broadcast_to(1.0, 900)}
    bench = Bench()
    bench.write(0, **values)
    assert bench.finish() == [(0, {name: value.tolist() for name, value in values.items()})]


def test_keys_may_come_and_go_and_change_their_form():
    bench = Bench()
    rows = [{"a": [1]}, {"a": [2], "b": [3]}, {"b": [4]}, {"a": [5, 6]}, {"a": [7.5, 8]}, {}]
    for row in rows:
        bench.write(0, **{name: np.array(value) for name, value in row.items()})
    assert [row for _, row in bench.finish()] == rows


def test_a_full_ring_waits_and_drops_nothing():
    bench, is_waiting = Bench(rows=2), threading.Event()
    bench.may_read.clear()
    wait = bench.ring._wait_for_room
    bench.ring._wait_for_room = lambda: is_waiting.set() or wait()
    writer = threading.Thread(target=lambda: [bench.write(n, x=np.array(n)) for n in range(50)])
    writer.start()
    assert is_waiting.wait(60) and not bench.rows
    assert 0 < bench.ring.queued_bytes <= bench.ring.nbytes
    bench.may_read.set()
    writer.join()
    assert bench.finish() == [(n, {"x": n}) for n in range(50)] and bench.ring.waited_seconds > 0


def test_a_chunk_that_never_fills_leaves_by_itself(monkeypatch):
    monkeypatch.setattr("recordkit.tape.ring.SEAL_SECONDS", 0.001)
    bench = Bench()
    bench.write(0, x=np.array(1))
    eventually(lambda: bench.rows == [(0, {"x": 1})])
    assert bench.settled.wait(60)


def test_a_row_whose_copy_outlasts_the_timer_leaves_by_itself(monkeypatch):
    def slow_write(table, row):
        eventually(lambda: not bench.worker._deadlines)  # No timer is left to read this row.
        write(table, row)

    monkeypatch.setattr("recordkit.tape.ring.SEAL_SECONDS", 0.001)
    bench, write = Bench(), Table.write
    monkeypatch.setattr(Table, "write", slow_write)
    bench.write(0, x=np.array(1))
    eventually(lambda: bench.rows == [(0, {"x": 1})])


def test_a_reader_that_fails_costs_only_that_chunk():
    bench = Bench(rows=1)
    read = bench.read
    bench.read = lambda steps, resets: 1 / int(steps.env_step[0]) and read(steps, resets)
    for number in range(9):
        bench.write(number, x=np.array(number))
    with pytest.raises(ZeroDivisionError):
        bench.finish()
    assert [number for number, _ in bench.rows] == list(range(1, 9))


@pytest.mark.parametrize("budget", [800, 1000, 5000, 10**6])
def test_it_stays_within_its_bytes(budget):
    bench = Bench(rows=4096, asked_bytes=budget)
    for number in range(20):
        bench.write(number, x=np.full(100, number))
        assert 0 < bench.ring.nbytes <= budget
    with pytest.raises(InputError, match=f"budget of {budget:,}"):
        bench.write(0, x=np.zeros(budget))
    assert len(bench.finish()) == 20
