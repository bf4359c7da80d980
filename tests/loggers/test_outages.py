"""No backend stops training or loses a value. Of the servers, only W&B's is imitated."""

import json
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import wandb

from recordkit import (
    CSVLogger,
    InputError,
    MLFlowLogger,
    RecordkitWarning,
    ServiceError,
    WandbLogger,
    open_run,
    record,
)
from recordkit.cli import main
from recordkit.loggers.sync import sync
from tests.support.backends import Backend, files_with, read_csv, read_wandb, wandb_records
from tests.support.gym_painted import play, vector
from tests.support.mlflow_server import MlflowServer
from tests.support.painted import VIDEO
from tests.support.processes import eventually, python, started
from tests.support.wandb_server import WandbServer
from tests.support.warned import our_count


@pytest.fixture(scope="module")
def idle_server(tmp_path_factory):
    server = MlflowServer(tmp_path_factory.mktemp("server"))
    yield server
    server.close()


@pytest.fixture
def server(idle_server, monkeypatch):
    monkeypatch.setattr("recordkit.loggers.mlflow.RETRY_SECONDS", 0.05)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", idle_server.uri)  # MLflow 3.1 uploads by this alone.
    idle_server.start()
    return idle_server


def count(logger, steps):
    for step in steps:
        logger.log_scalar("x", step / 2, step)


def counted(stop):
    return [(step, step / 2) for step in range(stop)]


@pytest.mark.parametrize("name", ["wandb", "mlflow", "trackio", "tensorboard", "console"])
def test_every_value_can_be_read_from_the_run_folder(name, tmp_path, database):
    with Backend(name, tmp_path, database).make() as logger:
        count(logger, range(3)), logger.log_histogram("h", [1, 1, 2], 5)
        logger.log_scalar("large", 123_456_789)
        play(record(vector("NEXT_STEP", [2]), logger, video=False), 2)
        assert [each.tolist() for each in open_run(logger.run_dir).scalars("x")] == [
            [0, 1, 2],
            [0, 0.5, 1],
        ]
    found = read_csv(logger)
    assert found.scalars["train/length"] == [(2, 2)]
    assert found.scalars["large"] == [(0, 123_456_789)]
    assert found.histograms == {"h": [(5, [2, 1])]}


def test_the_backlog_is_sent_when_the_server_is_back(server, tmp_path, monkeypatch):
    monkeypatch.setattr("recordkit.loggers.mlflow.BATCH_SECONDS", 0.05)
    logger = MLFlowLogger("back", server.uri, log_dir=tmp_path)
    count(logger, range(100)), logger.flush()
    server.kill()
    with pytest.warns(RecordkitWarning, match="recordkit sync") as caught:
        (
            count(logger, range(100, 1100)),
            logger.log_video("v", VIDEO, 7),
            logger.log_hparams({"a": 1}),
        )
        logger.flush(), logger.state_dict(), logger.flush()
    assert our_count(caught) == 1
    server.start()
    eventually(lambda: logger._outbox.is_empty)
    assert server.points(logger.id, "x") == counted(1100)
    logger.close()
    run = server.client().get_run(logger.id)
    assert (run.info.status, run.data.params) == ("FINISHED", {"a": "1"})
    assert list(server.artifacts.rglob(f"{logger.id}/artifacts/videos/v/step_*7.mp4"))
    assert not (logger.run_dir / "outbox").exists()


def test_an_outage_takes_no_memory(server, tmp_path):
    logger = MLFlowLogger("flat", server.uri, log_dir=tmp_path)
    server.kill()
    with pytest.warns(RecordkitWarning):
        count(logger, range(10)), logger.flush()
    tracemalloc.start()
    count(logger, range(30_000))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    logger.close()
    assert held < 500_000


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process, which has MLflow imported already."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["recordkit", *map(str, words)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as ended:
            warnings.simplefilter("default", RecordkitWarning)
            main()
        return subprocess.CompletedProcess(words, ended.value.code, *capsys.readouterr())

    return run


def test_a_run_that_starts_and_ends_in_an_outage_is_sent_by_sync(server, tmp_path, command):
    server.kill()
    with pytest.warns(RecordkitWarning, match="does not answer") as caught:
        logger = MLFlowLogger("late", server.uri.replace("//", "//me:secret@"), log_dir=tmp_path)
    count(logger, range(3000))
    with pytest.raises(InputError, match="being logged to"):
        sync(logger.run_dir)
    neighbour = CSVLogger("late", tmp_path)
    neighbour.log_scalar("y", 1), logger.close(), neighbour._end(None, "failed")
    assert not files_with(b"secret", tmp_path)
    assert "secret" not in f"{caught[0].message} {logger!r} {logger.view_command()}"
    refused = command("sync", logger.run_dir)
    assert refused.returncode == 2 and "is kept" in refused.stderr
    server.start()
    shutil.copytree(logger.run_dir / "outbox", tmp_path / "again")
    assert "has been sent" in command("sync", logger.run_dir).stdout
    # As if the sender had been killed after each request, before it could delete the file.
    shutil.copytree(tmp_path / "again", logger.run_dir / "outbox"), sync(logger.run_dir)
    client = server.client()
    [run] = client.search_runs([client.get_experiment_by_name("late").experiment_id])
    assert run.info.status == "FINISHED" and server.points(run.info.run_id, "x") == counted(3000)
    assert not open_run(logger.run_dir).restarts


CRASH = """
import os, signal, sys, recordkit
mlflow = recordkit.MLFlowLogger("crash", sys.argv[1], log_dir=".")
wandb = recordkit.WandbLogger("wandb", True, ".", log_env_packages=False)
recordkit.MultiLogger([mlflow, wandb]).log_metrics({"x": 0.0}, 0)
print(mlflow.id, flush=True)
if sys.argv[2] == "kill":
    wandb.close(), os.kill(os.getpid(), signal.SIGKILL)
raise LookupError
"""


@pytest.mark.parametrize("how", ["raise", "kill"])
def test_a_crashed_run_is_shown_as_failed(server, tmp_path, how):
    result = python(CRASH, tmp_path, server.uri, how, check=False)
    assert result.returncode == (1 if how == "raise" else -signal.SIGKILL)
    if how == "kill":
        sync(tmp_path / "crash")
    else:
        assert exit_codes(tmp_path / "wandb") == [1]
    run_id = result.stdout.split()[0]
    assert server.client().get_run(run_id).info.status == "FAILED"
    assert server.points(run_id, "x") == counted(1)


def exit_codes(run_dir):
    records = wandb_records(SimpleNamespace(run_dir=run_dir))
    return [record["exit"].get("exit_code", 0) for _, record in records if "exit" in record]


@pytest.mark.parametrize("service", ["direct", "process"])
def test_an_exception_in_a_with_block_fails_the_run(server, tmp_path, service):
    with (
        pytest.raises(LookupError),
        MLFlowLogger("with", server.uri, log_dir=tmp_path, service_backend=service) as logger,
    ):
        run_id = logger.state_dict()["local"]["id"]
        raise LookupError
    assert server.client().get_run(run_id).info.status == "FAILED"


def test_a_run_or_experiment_that_was_deleted(server, tmp_path):
    with MLFlowLogger("deleted", server.uri, log_dir=tmp_path) as first:
        state = first.state_dict()
    server.client().delete_run(first.id)
    with pytest.warns(RecordkitWarning, match="has been deleted") as caught:
        logger = MLFlowLogger("deleted", server.uri, log_dir=tmp_path)
    logger.load_state_dict(state)
    second = logger.id
    server.client().delete_experiment(logger.experiment.info.experiment_id)
    with pytest.warns(RecordkitWarning, match="has been deleted"):
        count(logger, range(3)), logger.close()
    assert our_count(caught) == 1 and len({first.id, second, logger.id}) == 3
    assert server.points(logger.id, "x") == counted(3)


def test_seeds_create_one_experiment_together(server, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        loggers = list(
            pool.map(lambda _: MLFlowLogger("seeds", server.uri, log_dir=tmp_path), range(3))
        )
    assert len({each.experiment.info.experiment_id for each in loggers}) == 1
    assert len({each.id for each in loggers}) == len({each.run_dir for each in loggers}) == 3


def test_a_file_that_is_gone_or_outside_holds_nothing_up(server, tmp_path):
    logger = MLFlowLogger("gone", server.uri, log_dir=tmp_path)
    (tmp_path / "private.txt").write_text("mine")
    with pytest.warns(RecordkitWarning, match="deleted first|outside the run") as caught:
        for file in ("videos/gone.mp4", "../private.txt"):
            logger._outbox.put({"file": file, "as": "texts/a.txt"})
        count(logger, range(2)), logger.close()
    assert our_count(caught) == 2 and server.points(logger.id, "x") == counted(2)
    assert not list(server.artifacts.rglob(f"{logger.id}/**/a.txt"))
    (tmp_path / "private.txt").unlink()
    with pytest.warns(RecordkitWarning, match="deleted first"):
        assert "may lack values" in sync(logger.run_dir)


@pytest.mark.parametrize("status", ["403 Forbidden", "413 Content Too Large"])
def test_a_refused_upload_is_given_up_with_its_reason(server, tmp_path, status, request):
    request.addfinalizer(lambda: server.refusal.unlink(missing_ok=True))
    server.refusal.write_text(status)
    logger = MLFlowLogger("store", server.uri, log_dir=tmp_path)
    with pytest.warns(RecordkitWarning, match=f"refused texts/note/.*{status[:3]}"):
        logger.log_str("note", "a"), logger.flush()
    assert logger._outbox.is_empty
    count(logger, range(2)), logger.close()
    assert server.points(logger.id, "x") == counted(2)
    with pytest.warns(RecordkitWarning), pytest.raises(ServiceError, match=f"1 item.*{status[:3]}"):
        sync(logger.run_dir)
    server.refusal.unlink()
    assert "has been sent" in sync(logger.run_dir)
    assert list(server.artifacts.rglob(f"{logger.id}/artifacts/texts/note/*.txt"))


def test_a_server_that_has_moved_gets_the_rest_of_the_same_run(server, tmp_path):
    logger = MLFlowLogger("moved", server.uri, log_dir=tmp_path)
    count(logger, range(2)), logger.flush(), server.kill()
    with pytest.warns(RecordkitWarning, match="takes no values"):
        count(logger, range(2, 4)), logger.close()
    server.start()
    assert "may lack" not in sync(logger.run_dir, server.uri.replace("127.0.0.1", "localhost"))
    assert server.points(logger.id, "x") == counted(4)


def test_closing_prints_nothing_that_a_windows_console_refuses(server, tmp_path):
    script = "import sys, recordkit; logger = recordkit.MLFlowLogger('cp', sys.argv[1]); logger.close(); print(logger.id)"
    [run_id] = python(script, tmp_path, server.uri, PYTHONIOENCODING="cp1252").stdout.split()
    assert server.client().get_run(run_id).info.status == "FINISHED"


def test_a_uri_without_slashes_goes_to_mlflow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Exception, match="arn:aws:sagemaker"):  # It takes a plugin that is not here.
        MLFlowLogger("run", "arn:aws:sagemaker:eu-west-1:1:mlflow-tracking-server/a")
    assert [path.name for path in tmp_path.iterdir()] == ["mlflow_logs"]


def offline(folder, **options):
    return WandbLogger("run", True, folder, log_env_packages=False, **options)


@pytest.fixture
def refusing(monkeypatch):
    """Imitates W&B's server: ``init`` fails for the options that a test names, and is else offline."""
    init = wandb.init

    def refuse(is_refused):
        def imitation(**options):
            if options.get("mode") != "offline" and is_refused(options):
                raise wandb.errors.CommError("timed out")
            return init(**options | {"mode": "offline"})

        monkeypatch.setattr(wandb, "init", imitation)

    return refuse


def test_wandb_with_a_deleted_run_or_no_server(tmp_path, refusing, monkeypatch):
    offline(tmp_path, id="old").close()
    refusing(lambda options: options.get("id") == "old")
    with pytest.warns(RecordkitWarning, match="goes on in a new one"):
        second = WandbLogger("run", save_dir=tmp_path)
    second.close()
    refusing(lambda options: True)
    with (
        pytest.warns(RecordkitWarning, match="logged offline"),
        WandbLogger("run", save_dir=tmp_path) as third,
    ):
        count(third, range(2))
    assert "old" != second.id == third.id and read_wandb(third).scalars == {"x": counted(2)}
    assert len(json.loads((third.run_dir / "run.json").read_text())["unsent"]) == 3


@pytest.fixture
def wandb_server(monkeypatch, tmp_path):
    """The SDK, in new processes, can reach only this server."""
    imitation = WandbServer()
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # A killed run would block ours at exit.
    monkeypatch.setenv("WANDB_BASE_URL", imitation.url)
    monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    yield imitation
    imitation.close()


TO_WANDB = """
import os, signal, sys, recordkit
from tests.support.processes import eventually
logger = recordkit.WandbLogger("run", sys.argv[1] == "offline", ".", log_env_packages=False)
for step in range(1000 if sys.argv[1] == "killed" else 3):
    logger.log_scalar("x", step / 2, step)
if sys.argv[1] == "killed":
    eventually(lambda: os.path.getsize(logger.experiment.settings.sync_file) > 1 << 15)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def received(server):
    return sorted({(row["step"], row["x"]) for row in server.rows})


@pytest.mark.slow
def test_sync_keeps_what_wandb_refuses(wandb_server, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    python(TO_WANDB, tmp_path, "offline")
    for wandb_server.refused in ("upsertBucket", "file_stream"):  # The run, and then its values.
        with pytest.raises(ServiceError, match=r"is kept.*(permission denied|Fatal error|Dropped)"):
            sync(tmp_path / "run")
    wandb_server.refused = None
    # The run goes to the server that it was made for, and not to whichever is the default now.
    monkeypatch.setenv("WANDB_BASE_URL", f"{wandb_server.url}/another")
    assert sync(tmp_path / "run") == "W&B's log of 1 start(s) has been sent."
    assert received(wandb_server) == counted(3)
    assert sync(tmp_path / "run") == "No log of W&B's is waiting."


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["killed", "refused", "finished"])
def test_sync_sends_what_an_online_wandb_run_did_not(wandb_server, tmp_path, ending):
    wandb_server.refused = None if ending == "finished" else "file_stream"
    python(TO_WANDB, tmp_path, ending, check=ending != "killed")
    wandb_server.refused = None
    said = sync(tmp_path / "run")
    assert ("has been sent" in said) == (ending != "finished")
    assert ("may lack values" in said) == (ending == "killed")
    assert received(wandb_server)[:3] == counted(3)
    assert "No log" in sync(tmp_path / "run")


@pytest.mark.parametrize("options", [{"resume": "never"}, {"fork_from": "old?_step=1"}], ids=str)
def test_wandb_is_asked_for_a_new_run_under_a_used_name(tmp_path, options):
    offline(tmp_path, id="old").close()
    with pytest.warns(RecordkitWarning, match="the new run is 'run_2'"):
        assert offline(tmp_path, **options).id != "old"


def test_wandb_keeps_the_users_env_config(tmp_path):
    config = WandbLogger("run", True, tmp_path, config={"env": {"name": "pole"}}).experiment.config
    assert config["env"] == {"name": "pole"} and "numpy" in config["python_env"]["packages"]


def test_an_sdk_that_raises_costs_one_warning_and_no_value(tmp_path):
    logger = offline(tmp_path)
    logger.experiment.finish()
    with pytest.warns(RecordkitWarning, match="every value is in") as caught:
        count(logger, range(5))
    assert our_count(caught) == 1 and read_csv(logger).scalars == {"x": counted(5)}
    assert "the SDK raised" in json.loads((logger.run_dir / "run.json").read_text())["gap"]


def test_offline_wandb_on_a_full_disk(tmp_path):
    script = """
        import resource, signal, recordkit
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        logger = recordkit.WandbLogger("run", True, ".", log_env_packages=False)
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, resource.RLIM_INFINITY))
        try:
            for step in range(3001):
                logger.log_scalar("x", 0.5, step)
        except OSError as error:
            print(step, error.filename)
    """
    step, file = python(script, tmp_path).stdout.split()
    assert file.endswith("x.csv") and len(open_run(tmp_path / "run").scalars("x")[0]) == int(step)


def test_statistics_stay_within_wandbs_guidance(tmp_path, monkeypatch):
    now = [0.0]
    clock = SimpleNamespace(**vars(time) | {"monotonic": lambda: now[0]})
    monkeypatch.setattr("recordkit.loggers.wandb.time", clock)
    with offline(tmp_path) as logger:
        env = record(vector("NEXT_STEP", [2] * 16), logger, video=False, episodes=False)
        env.reset()
        for _ in range(60):  # A minute, in which 9,600 episodes end.
            for _ in range(30):
                env.step(np.zeros(16, int))
            env.dump()
            now[0] += 1
    steps, returns = open_run(logger.run_dir).scalars("train/return")
    sent = read_wandb(logger).scalars["train/return"]
    assert len(steps) == 9600 and 500 < len(sent) < 1000 and sent[-1][0] == steps[-1]
    assert sent[-1][1] == pytest.approx(returns.mean(), rel=0.2)
    assert json.loads((logger.run_dir / "run.json").read_text())["status"] == "finished"


TRACKIO_SERVER = """
import sys, trackio
options = {"share": False, "open_browser": False, "block_thread": False}
address = trackio.show(host="127.0.0.1", server_port=int(sys.argv[1]), **options)[3]
print("ADDRESS", address, flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(remote client|could not be sent)")
def test_sync_sends_trackios_backlog_to_its_real_server(tmp_path, database, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("TRACKIO_SERVER_URL", f"http://127.0.0.1:{port}?write_token=hunter2")
    with Backend("trackio", tmp_path, database).make() as logger:
        count(logger, range(3))
    assert not files_with(b"hunter2", tmp_path)
    with pytest.raises(ServiceError, match="keeps it"):
        sync(logger.run_dir)
    monkeypatch.setenv("TRACKIO_DIR", str(tmp_path / "server"))  # This process has read its own.
    with started(TRACKIO_SERVER, tmp_path, port) as process:
        address = next(line for line in process.stdout if line.startswith("ADDRESS")).split()[1]
        assert sync(logger.run_dir, address) == "The backlog has been sent."
    with closing(sqlite3.connect(tmp_path / f"server/{logger.project}.db")) as taken:
        rows = taken.execute("SELECT step, metrics FROM metrics").fetchall()
    assert [(step, json.loads(metrics)["x"]) for step, metrics in rows] == counted(3)
