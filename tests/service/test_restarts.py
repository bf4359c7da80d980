"""A service that is started again, and what reaches a hosted logger."""

import os
import select
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from recordkit import CSVLogger, MultiLogger, ProcessLogger, open_run
from recordkit.loggers.service import wire
from tests.support.hosted import Theirs


def kill(owner):
    owner._process.kill(), owner._process.wait()


@pytest.mark.parametrize("policy", ["new", "error", "in a MultiLogger"])
def test_a_restart_keeps_the_run_and_loses_no_first_call(tmp_path, policy):
    (tmp_path / "used").mkdir()
    if policy == "in a MultiLogger":
        owner = MultiLogger(
            [lambda: CSVLogger("used", tmp_path, if_exists="new")], service_backend="process"
        )
    else:
        owner = CSVLogger(
            "used" if policy == "new" else "run",
            tmp_path,
            if_exists=policy,
            service_backend="process",
        )
    client = owner.client()
    client.log_scalar("x", 0)
    kill(owner), owner.start()
    client.log_scalar("x", 1)
    assert len(list(tmp_path.iterdir())) == 2
    assert [each.tolist() for each in open_run(client.run_dir).scalars("x")] == [[0, 1], [0, 1]]


def test_a_call_that_overtakes_a_restart_waits_for_the_logger(tmp_path, monkeypatch):
    owner = CSVLogger("run", tmp_path, service_backend="process")
    client, create, refused = owner.client(), owner._create, threading.Event()
    kill(owner)
    clock = type("Clock", (), {"monotonic": lambda: 0, "sleep": lambda _: refused.set()})
    monkeypatch.setattr("recordkit.loggers.service.client.time", clock)

    def create_late(channel, timeout):
        channel._connect(wire.time.monotonic() + timeout).close()
        calls.append(pool.submit(client.log_scalar, "x", 1))
        assert refused.wait(60)
        create(channel, timeout)

    with ThreadPoolExecutor(1) as pool:
        calls, owner._create = (
            [],
            lambda channel, timeout: when_listening(create_late, channel, timeout),
        )
        owner.start(), calls[0].result()
    assert open_run(owner.run_dir).scalars("x")[1].tolist() == [1]


def when_listening(create, channel, timeout):
    try:
        create(channel, timeout)
    except (FileNotFoundError, ConnectionRefusedError) as error:
        raise wire.ServiceError from error


def test_a_hosted_logger_gets_its_own_timeout_and_what_it_was_sent(tmp_path):
    options = {"service_backend": "process", "service_backend_options": {"timeout": 50}}
    for owner, deadline in (
        (Theirs(tmp_path, timeout=7, **options), 50),
        (ProcessLogger(Theirs, tmp_path, timeout=7), 60),
    ):
        with owner:
            owner.log_scalar("a", 3), owner.log_metrics({"b": torch.tensor(4), "c": 0.5})
            owner.log_hparams({"betas": (1, 2)})
            assert repr(owner.log_calls()) == "[7, 3, 4, 0.5, {'betas': (1, 2)}]"
            assert owner._connection.timeout == deadline and isinstance(owner, Theirs)


def test_more_clients_than_windows_waits_on_at_once(monkeypatch):
    """An imitation: no ``poll``, and a wait that refuses more than 63 handles."""
    wait, pipes = wire.ipc.wait, [wire.ipc.Pipe() for _ in range(130)]

    def limited(connections, seconds):
        assert len(connections) <= 63
        return wait(connections, seconds)

    monkeypatch.delattr(select, "poll"), monkeypatch.setattr(wire.ipc, "wait", limited)
    pipes[-1][1].send(1)
    assert wire._readable([near for near, _ in pipes], 9) == [pipes[-1][0]]


def test_the_service_does_not_wait_on_its_standard_input(tmp_path):
    """On Windows that would hang its imports."""
    with CSVLogger("run", tmp_path, service_backend="process") as owner:
        assert os.readlink(f"/proc/{owner._process.pid}/fd/0") == os.devnull


def test_a_service_has_the_rank_that_only_its_owners_process_group_knows(tmp_path, monkeypatch):
    monkeypatch.setattr("recordkit._base.jobs.rank", lambda: 3)
    with CSVLogger("run", tmp_path, all_ranks=True, service_backend="process") as owner:
        assert owner.exp_name == "run_rank3"
