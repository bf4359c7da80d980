import dataclasses
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from recordkit import (
    ClosedError,
    CSVLogger,
    InputError,
    MultiLogger,
    ProcessLogger,
    ServiceError,
    TensorboardLogger,
    open_run,
)
from recordkit.loggers.service.host import Host
from tests.support.hosted import Custom, Plain, count_up
from tests.support.processes import eventually, python, started


@pytest.fixture
def owner(tmp_path):
    return Custom(
        "run", tmp_path, service_backend="process", service_backend_options={"max_queue_size": 16}
    )


def values(folder, name):
    return open_run(folder).scalars(name)[1].tolist()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_calls_return_results_and_errors(owner):
    client = owner.client()
    client.with_prefix("a").log_scalar("x", 1.5)
    assert values(owner.run_dir, "a/x") == [1.5]
    assert client.log_facts() == {"pid": owner._process.pid, "has_torch": False}
    assert client.log_echo(b"x" * 5_000_000) == b"x" * 5_000_000
    assert os.listdir(owner._address.folder) == ["socket"]
    with pytest.raises(ValueError, match="bad value") as caught:
        client.log_failure("value")
    assert type(caught.value) is ValueError and "hosted.py" in caught.value.__notes__[0]
    with pytest.raises(RuntimeError, match="Odd: 1 2"):
        client.log_failure("odd")
    assert not any(hasattr(client, name) for name in ("state_dict", "experiment"))
    client.close()  # Only the owner ends the run.
    assert isinstance(owner, CSVLogger) and (owner.service_backend, owner.is_alive) == (
        "process",
        True,
    )
    owner.shutdown()
    assert not owner.is_alive and not owner._address.folder.exists()
    with pytest.raises(ServiceError, match="gone"):
        client.log_scalar("x", 1)


def test_any_class_can_be_hosted(tmp_path):
    import torch

    class Local(Plain):
        pass

    with ProcessLogger(Local, mp_context="spawn") as owner:
        owner.log_metrics({"a": torch.ones(1)}, 3), owner.log_video("v", torch.zeros(1, 2, 3, 8, 8))
        assert owner.log_calls() == [("a", 1, 3), ("v", (1, 2, 3, 8, 8), 0)]
    outputs = [lambda: CSVLogger("run", tmp_path), lambda: TensorboardLogger("run", tmp_path)]
    with MultiLogger(outputs, service_backend="process") as owner:
        owner.log_scalar("x", 2)
    assert values(tmp_path / "run", "x") == [2] and list(tmp_path.glob("run/events.*"))


def test_a_failed_start_raises_its_own_error(tmp_path):
    before = set(psutil.Process().children())
    with pytest.raises(InputError, match="video_format"):
        CSVLogger("run", tmp_path, "avi", service_backend="process")
    assert set(psutil.Process().children()) <= before
    with pytest.raises(InputError, match="max_queue_size"):
        CSVLogger("run", tmp_path, service_backend="process", service_backend_options={"size": 1})


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_one_client_in_four_workers(owner, method, wait):
    context, client = multiprocessing.get_context(method), owner.client(wait=wait)
    client.log_scalar("parent", 0)  # So that the copies are of a client that is in use.
    signals = [context.Event() for _ in range(4)]
    workers = [
        context.Process(target=count_up, args=(client, f"w{i}", 300, go))
        for i, go in enumerate(signals)
    ]
    for worker in workers:
        worker.start()
    for index, go in enumerate(signals):  # Each starts when the one before is under way.
        go.set()
        eventually((owner.run_dir / f"scalars/w{index}.csv").exists)
    for worker in workers:
        worker.join()
    owner.flush()
    assert [values(owner.run_dir, f"w{i}") for i in range(4)] == [list(range(300))] * 4
    assert values(owner.run_dir, "parent") == [0]


@pytest.mark.parametrize("wait", [True, False])
def test_one_client_in_many_threads(owner, wait):
    client = owner.client(wait=wait)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda index: count_up(client, f"t{index}", 200), range(8)))
    owner.close()
    assert [values(owner.run_dir, f"t{i}") for i in range(8)] == [list(range(200))] * 8


def test_a_client_in_a_separately_started_process(owner, tmp_path):
    (tmp_path / "client").write_bytes(pickle.dumps(owner.client()))
    python("import pickle; pickle.load(open('client', 'rb')).log_scalar('x', 4)", tmp_path)
    assert values(owner.run_dir, "x") == [4]


def test_batching_is_bounded_and_reports_errors_later(owner, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    client = owner.client(wait=False)
    client.log_blocked(tmp_path / "pipe")
    with open(tmp_path / "pipe", "w"):  # Opens once the service is inside that call.
        caller = threading.Thread(target=count_up, args=(client, "x", 40))
        caller.start()
        eventually(lambda: len(client._batcher._requests) == 16)
        assert caller.is_alive()
    caller.join()
    client.log_failure("value")
    with pytest.raises(ValueError, match="bad value"):
        eventually(lambda: client.log_scalar("y", 1))
    owner.flush()
    assert values(owner.run_dir, "x") == list(range(40))


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_frozen_service(tmp_path, blow):
    owner = ProcessLogger(Custom, "run", tmp_path)
    used, fresh = owner.client(), pickle.loads(pickle.dumps(owner.client()))
    count_up(used, "x", 5)
    os.kill(owner._process.pid, blow)
    os.waitid(os.P_PID, owner._process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    if blow == signal.SIGSTOP:  # Only now, so that the calls before had time enough.
        owner._timeout = 0.02
        for each in (owner, used, fresh):
            each._connection = dataclasses.replace(each._connection, timeout=0.02)
    for client in (used, fresh):
        with pytest.raises(ServiceError):
            client.log_echo(b"x" * 3_000_000)
    assert values(owner.run_dir, "x") == list(range(5))
    if blow == signal.SIGKILL:
        owner.start()
        used.log_scalar("x", 5)
        assert open_run(owner.run_dir).scalars("x")[0].tolist() == list(range(6))
        owner.close()
    else:
        pid = owner._process.pid
        with pytest.raises(ServiceError):
            owner.close()
        assert is_gone(pid)
    assert not owner._address.folder.exists()


def test_a_call_that_overtakes_a_restart():
    worked, error = pickle.loads(Host().handle(pickle.dumps(("log_scalar", ("x", 1), {}))))
    assert not worked and isinstance(error, ServiceError)


def test_a_client_killed_in_mid_call(owner, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    worker = multiprocessing.get_context("fork").Process(
        target=owner.client().log_blocked, args=[tmp_path / "pipe"]
    )
    worker.start()
    with open(tmp_path / "pipe", "w"):
        worker.kill(), worker.join()
    assert owner.client().log_echo(3) == 3


def test_a_peer_without_the_key_is_never_unpickled(owner, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    assert stat.S_IMODE(owner._address.folder.stat().st_mode) == 0o700
    with pytest.raises(multiprocessing.AuthenticationError):
        multiprocessing.connection.Client(owner._address.name, authkey=b"wrong")
    with multiprocessing.connection.Client(owner._address.name) as silent:
        assert owner.client().log_echo(1) == 1
        silent.send_bytes(b"i" + pickle.dumps(Marker()))
        with pytest.raises((EOFError, ConnectionError)):
            while True:
                silent.recv_bytes()
    assert not (tmp_path / "unpickled").exists()


OWNER = """
import select, sys, recordkit
owner = recordkit.TensorboardLogger("run", ".", service_backend="process")
owner.log_video("v", [[[[0, 0, 0]] * 8] * 8] * 3)
client = owner.client(wait=sys.argv[1] == "kill")
for value in range(500):
    client.log_scalar("x", value)
try:
    print(owner._process.pid, owner._address.folder, flush=True)
    if sys.argv[1] == "raise":
        raise LookupError
    # A signal that lands just before a blocking call does not end it, so each wait is short.
    while sys.argv[1] != "exit" and not select.select([sys.stdin], [], [], 0.1)[0]:
        pass
except KeyboardInterrupt:
    client.log_scalar("x", 500)
"""


@pytest.mark.parametrize("ending", ["exit", "raise", "kill", "interrupt"])
def test_however_the_owner_ends(tmp_path, ending):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with started(OWNER, tmp_path, ending) as process:
        pid, folder = process.stdout.readline().split()
        if ending == "kill":
            process.kill()
        elif ending == "interrupt":
            os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == {"raise": 1, "kill": -signal.SIGKILL}.get(ending, 0)
    eventually(lambda: is_gone(int(pid)))
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    assert [each.value for each in events.Scalars("x")] == list(
        range(500 + (ending == "interrupt"))
    )
    assert len(events.Images("v")) == 1 and not os.path.exists(folder)


def refused(logger):
    with pytest.raises(ClosedError, match='service_backend="process"'):
        logger.log_scalar("x", 1)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_direct_logger_in_a_worker(tmp_path, method):
    context, csv = multiprocessing.get_context(method), CSVLogger("csv", tmp_path)
    csv.log_scalar("x", 9)
    assert csv.client() is csv
    for target, args in (
        (count_up, (csv, "x", 3)),
        (refused, (TensorboardLogger("tb", tmp_path),)),
    ):
        worker = context.Process(target=target, args=args)
        worker.start(), worker.join()
        assert worker.exitcode == 0
    assert values(csv.run_dir, "x") == [9, 0, 1, 2]
