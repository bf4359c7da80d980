"""The process service on CSV, beside TorchRL's."""

from benchmarks.harness import medians, megabytes, report, scratch, timed  # isort: skip

import multiprocessing
import time
from functools import partial

import recordkit

FORK = multiprocessing.get_context("fork")


def start_and_rate(kind, calls):
    with scratch() as folder:
        started = time.perf_counter()
        owner = kind("run", folder, service_backend="process")
        client = owner.client()
        client.log_scalar("x", 0.5, 0)
        first = time.perf_counter() - started
        rate = calls / timed(lambda: count_up(client, "x", calls))
        owner.shutdown()
    return first, rate


def count_up(client, name, count):
    for value in range(count):
        client.log_scalar(name, value, value)


def bare_pipe(calls=20_000):
    here, there = FORK.Pipe()
    echo = FORK.Process(target=lambda: [there.send(there.recv()) for _ in range(calls)])
    echo.start()
    seconds = timed(lambda: [(here.send(("x", 0.5, step)), here.recv()) for step in range(calls)])
    echo.join()
    return 0, calls / seconds


def many_clients():
    with (
        scratch() as folder,
        recordkit.CSVLogger("run", folder, service_backend="process") as owner,
    ):
        count_up(owner, "warm", 1000)
        before = megabytes(owner._process.pid)
        workers = [
            FORK.Process(target=count_up, args=(owner.client(), f"c{i}", 6250)) for i in range(16)
        ]
        seconds = timed(
            lambda: ([each.start() for each in workers], [each.join() for each in workers])
        )
        growth, run = megabytes(owner._process.pid) - before, recordkit.open_run(owner.run_dir)
        is_whole = all(run.scalars(f"c{i}")[1].tolist() == list(range(6250)) for i in range(16))
        figures = f"{seconds:.1f} s, complete and in order: {is_whole}, the service grew by {growth:.1f} MB"
        report(
            "16 clients, 100,000 values", figures, "none lost, memory flat", is_whole and growth < 5
        )


def main():
    import torchrl.record

    jobs = {
        "ours": partial(start_and_rate, recordkit.CSVLogger, 20_000),
        "theirs": partial(start_and_rate, torchrl.record.CSVLogger, 500),
        "bare": bare_pipe,
    }
    (first, rate), (peer_first, peer_rate), (_, bare) = medians(jobs).values()
    figures = f"ours {rate:,.0f}/s, TorchRL {peer_rate:,.0f}/s, a bare pipe {bare:,.0f}/s"
    report("Acknowledged scalar calls", figures, "at least 15x", rate >= 15 * peer_rate)
    report(
        "Time to the first value",
        f"ours {first:.2f} s, TorchRL {peer_first:.1f} s",
        "at most 1/5",
        first <= peer_first / 5,
    )
    many_clients()


if __name__ == "__main__":
    main()
