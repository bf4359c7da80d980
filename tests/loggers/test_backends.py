"""What is particular to each backend."""

import io
import json
import os
import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchrl.record
from PIL import Image, ImageSequence
from torch.utils.tensorboard import SummaryWriter

import recordkit
from recordkit import (
    ConsoleLogger,
    CSVLogger,
    FormatError,
    InputError,
    Logger,
    MLFlowLogger,
    MultiLogger,
    RecordkitWarning,
    TensorboardLogger,
    TensorDictRecorder,
    VideoRecorder,
    WandbLogger,
    open_recording,
    open_run,
)
from recordkit.pictures import encoder
from tests.support.backends import (
    Backend,
    files_with,
    read_csv,
    read_mlflow,
    read_tensorboard,
    read_wandb,
    wandb_records,
)
from tests.support.gym_painted import play, vector
from tests.support.painted import VIDEO, Painted, episode, wrap
from tests.support.processes import eventually, python


def test_csv_has_torchrls_layout(tmp_path):
    for kind, name in ((CSVLogger, "ours"), (torchrl.record.CSVLogger, "theirs")):
        logger = kind(name, str(tmp_path), "pt")
        (
            logger.log_scalar("a/b", 0.1, 5),
            logger.log_video("v", VIDEO, 2),
            logger.log_hparams({"lr": 1}),
        )
        logger.experiment.add_text("note", "hello", 3)
        getattr(logger, "close", lambda: None)()  # TorchRL 0.13 has none.
    for name in ("scalars/a/b.csv", "texts/hparams0.txt", "texts/note3.txt"):
        assert (tmp_path / "ours" / name).read_bytes() == (tmp_path / "theirs" / name).read_bytes()
    assert torch.equal(torch.load(tmp_path / "ours/videos/v_2.pt"), VIDEO)
    run = open_run(tmp_path / "theirs")
    assert [each.tolist() for each in run.scalars("a/b")] == [[5], [0.1]] and run.texts("note") == [
        (3, "hello")
    ]
    assert np.array_equal(run.clips("v")[0][1].array(), VIDEO)
    with CSVLogger("theirs", tmp_path) as resumed:
        resumed.log_scalar("a/b", 7)
    assert run.scalars("a/b")[0].tolist() == [5, 6]


def test_open_run_names_what_is_there(logger):
    logger.log_scalar("loss", 1)
    with pytest.raises(KeyError, match="loss"):
        open_run(logger.run_dir).scalars("los")
    with pytest.raises(FormatError, match="runs inside it"):
        open_run(logger.run_dir.parent)


def test_many_tags_and_a_full_disk(tmp_path):
    result = python(
        """
        import errno, resource, signal, sys
        import numpy as np
        import recordkit
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        noise = np.random.default_rng(0).integers(0, 255, (30, 128, 128, 3), np.uint8)
        for kind in ("csv", "tensorboard"):
            logger = recordkit.get_logger(kind, ".", kind)
            logger.log_scalar("x", 0.125, 0)
            # A limit on file size makes real writes fail part-way, as a full disk does.
            resource.setrlimit(resource.RLIMIT_FSIZE, (5000, resource.RLIM_INFINITY))
            count = 1
            for call in ("scalar", "array", "video"):
                try:
                    while call == "scalar":
                        logger.log_scalar("x", 0.125, count)
                        count += 1
                    getattr(logger, f"log_{call}")("big", noise)
                except OSError as error:
                    assert str(logger.run_dir) in str(error), (call, error)
                else:
                    sys.exit(f"{call} raised nothing")
            assert not list(logger.run_dir.rglob("big*"))
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            logger.log_scalar("x", 0.125, count)
            for _ in range(2):
                logger.log_metrics({f"t/{index}": index for index in range(2000)})
            logger.close()
            print(count)
        """,
        tmp_path,
    )
    for kind, count in zip(("csv", "tensorboard"), map(int, result.stdout.split()), strict=True):
        run = SimpleNamespace(run_dir=tmp_path / kind)
        found = (read_csv if kind == "csv" else read_tensorboard)(run).scalars
        assert found["x"] == [(step, 0.125) for step in range(count + 1)]
        assert len(found) == 2001 and found["t/1999"] == [(0, 1999), (1, 1999)]


def test_the_view_command_is_quoted(tmp_path):
    logger = TensorboardLogger("it's $x", tmp_path)
    assert shlex.split(logger.view_command()) == ["tensorboard", "--logdir", str(logger.run_dir)]


def test_tensorboard_needs_no_torch_or_moviepy_and_bounds_its_gif(tmp_path):
    python(
        """
        import sys, numpy as np, recordkit
        sys.modules.update(torch=None, moviepy=None, torchvision=None)
        frames = np.random.default_rng(0).integers(0, 255, (500, 30, 40, 3), np.uint8).repeat(12, 1).repeat(12, 2)
        recordkit.TensorboardLogger("run", ".").log_video("v", frames, fps=50, preset="ultrafast")
        """,
        tmp_path,
    )
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    [event] = EventAccumulator(str(tmp_path / "run")).Reload().Images("v")
    gif = Image.open(io.BytesIO(event.encoded_image_string))
    assert (
        len(event.encoded_image_string) <= 8 << 20
        and max(gif.size) <= 320
        and 100 < gif.n_frames <= 240
    )
    assert sum(frame.info["duration"] for frame in ImageSequence.Iterator(gif)) == 10_000
    assert open_run(tmp_path / "run").clips("v")[0][1].info["frames"] == 500


def test_tensorboards_experiment_is_a_summary_writer(tmp_path):
    with TensorboardLogger("run", tmp_path) as logger:
        logger.experiment.add_scalar("direct", 2, 1)
    assert read_tensorboard(logger).scalars == {"direct": [(1, 2)]}


def test_a_resumed_tensorboard_run_keeps_what_only_its_events_had(tmp_path):
    with SummaryWriter(tmp_path / "run") as writer:
        writer.add_scalar("x", 1, 10), writer.add_histogram("h", np.ones(3), 4)
    for value in (2, 4):
        with TensorboardLogger("run", tmp_path) as logger:
            logger.log_scalar("x", value), logger.log_histogram("h", [1])
            logger.experiment.add_scalar("x", value + 1, 10 + value)
    found = read_csv(logger)
    assert found.scalars == {"x": [(10, 1), (11, 2), (12, 3), (13, 4), (14, 5)]}
    assert [(step, sum(counts)) for step, counts in found.histograms["h"]] == [
        (4, 3),
        (5, 1),
        (6, 1),
    ]


def test_two_wandb_loggers_are_two_runs(tmp_path):
    with pytest.warns(RecordkitWarning, match="offline=True"):
        first = WandbLogger("run", True, tmp_path, project="p", entity="e", anonymous="allow")
    second = WandbLogger("run", True, tmp_path, id="chosen", log_env_packages=False)
    first.log_scalar("x", 1), second.log_scalar("x", 2)
    assert (first.experiment.project, first.experiment.entity, first.experiment.name) == (
        "p",
        "e",
        "run",
    )
    assert second.experiment.id == "chosen" != first.id
    assert first.experiment.config["env"]["packages"]["numpy"] == np.__version__
    with pytest.raises(InputError, match="get_logger"):
        first.load_state_dict(second.state_dict())
    state = second.state_dict()
    first.close(), second.close()
    assert [read_wandb(each).scalars for each in (first, second)] == [
        {"x": [(0, 1)]},
        {"x": [(0, 2)]},
    ]
    assert recordkit.get_logger("wandb", "", "", state_dict=state).id == "chosen"


def test_wandb_under_a_sweep_agent(tmp_path):
    (tmp_path / "params.yaml").write_text("wandb_version: 1\nlr:\n  value: 0.5\n")
    script = """
        import recordkit
        with recordkit.WandbLogger("run", save_dir=".", log_env_packages=False) as logger:
            logger.log_hparams({"lr": 9, "size": 3})
            run = logger.experiment
            print("RESULT", run.id, run.config["lr"], run.config["size"], logger.run_dir.name)
    """
    agent = {"WANDB_SWEEP_ID": "sweep", "WANDB_SWEEP_PARAM_PATH": str(tmp_path / "params.yaml")}
    for trial, folder in (("one", "run"), ("two", "run_2")):
        assert (
            f"RESULT {trial} 0.5 3 {folder}\n"
            in python(script, tmp_path, WANDB_RUN_ID=trial, **agent).stdout
        )


def test_a_clip_is_encoded_once_and_recordings_are_uploaded(tmp_path, database, monkeypatch):
    opened, start = [], encoder.Mp4Writer.__init__
    monkeypatch.setattr(encoder.Mp4Writer, "__init__", lambda *args: opened.append(start(*args)))
    csv, wandb, mlflow = (
        Backend(name, tmp_path, database).make() for name in ("csv", "wandb", "mlflow")
    )
    with MultiLogger([csv, wandb, mlflow]) as logger:
        wrap(Painted(3), VideoRecorder(logger, "v"), TensorDictRecorder(logger)).rollout(9)
        (
            logger.log_video("direct", VIDEO),
            logger.log_array("a", [1], 10),
            logger.log_array("a", [2], 9),
        )
        logger.log_recording()
    assert len(opened) == 2
    [handed] = wandb.run_dir.glob("wandb/offline*/files/media/videos/v_*.mp4")
    assert handed.read_bytes() == (csv.run_dir / "videos/v_0.mp4").read_bytes()
    assert len(list(wandb.run_dir.glob("wandb/offline*/files/arrays/*.npy"))) == 2
    [artifact] = [record["artifact"] for _, record in wandb_records(wandb) if "artifact" in record]
    assert artifact["type"] == "recording" and "steps.bin" in str(artifact["manifest"])
    root = Path(mlflow.experiment.info.artifact_uri.removeprefix("file://"))
    assert open_recording(root / "episodes/episodes")[0].length == 3
    assert [np.load(path).item() for path in sorted((root / "arrays/a").iterdir())] == [2, 1]
    assert read_mlflow(mlflow).videos["v"] == [(0, episode(0, 0, 3))]


def test_mlflow_sends_in_the_background_and_ends_its_run(tmp_path, database, monkeypatch):
    monkeypatch.setattr("recordkit.loggers.mlflow.BATCH_SECONDS", 0.01)
    logger = MLFlowLogger("tagged", database.as_uri(), {"team": "a"}, log_dir=tmp_path)
    logger.log_scalar("x", 1), logger.log_hparams({"lr": 1}), logger.log_hparams({"lr": 2})
    assert eventually(lambda: read_mlflow(logger).scalars) == {"x": [(0, 1)]}
    logger.close()
    client = sys.modules["mlflow"].MlflowClient(logger.tracking_uri)
    run = client.get_run(logger.id)
    assert (run.info.status, run.data.params) == ("FINISHED", {"lr": "1", "lr.2": "2"})
    assert client.get_experiment(run.info.experiment_id).tags["team"] == "a"


def test_the_console(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ConsoleLogger() as logger:
        logger.log_metrics({"loss": 0.123456789, "[bold]\x1b": 12000}, 3)
    assert capsys.readouterr().out == "step 3\n  loss        0.123457\n  [bold]\\x1b     12000\n"
    assert read_csv(logger).scalars["loss"] == [(3, 0.123456789)]
    monkeypatch.setenv("FORCE_COLOR", "1")
    ConsoleLogger().log_metrics({"[bold]": 1})
    printed = capsys.readouterr().out
    assert "\x1b[" in printed and "[bold]" in printed


def test_programs_with_unnamed_consoles_are_neither_refused_nor_blended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for rate in (0.1, 0.5):
        with ConsoleLogger() as logger:
            logger.log_hparams({"lr": rate}), logger.log_scalar("x", rate)
        assert read_csv(logger).scalars == {"x": [(0, rate)]}


def test_multi_filters_and_serves_all_before_it_raises(tmp_path):
    class Broken(Logger):
        def write_scalars(self, points):
            raise LookupError("down")

    first, second = CSVLogger("a", tmp_path), torchrl.record.CSVLogger("b", str(tmp_path))
    logger = MultiLogger([Broken("broken", tmp_path), first]).add(
        second, include="eval/*", exclude="*/x"
    )
    with pytest.raises(LookupError, match="down"):
        logger.log_metrics({"eval": {"x": 1, "y": 2}, "loss": 3})
    logger.log_video("eval/v", VIDEO)
    assert list(read_csv(first).scalars) == ["eval/x", "eval/y", "loss"]
    assert open_run(tmp_path / "b").names() == ["eval/y"]
    assert torch.equal(torch.load(tmp_path / "b/videos/eval/v_0.pt"), VIDEO)


def test_a_subclass_written_for_torchrl(tmp_path):
    class Theirs(Logger):
        def __init__(self):
            super().__init__(exp_name="run", log_dir=str(tmp_path))

        def _create_experiment(self):
            return []

        def log_scalar(self, name, value, step=None):
            self.experiment.append((name, value, step))

        def log_video(self, name, video, step=None, **kwargs):
            self.experiment.append((name, tuple(video.shape), kwargs))

    with Theirs() as logger:
        logger.with_prefix("p").log_metrics({"a": torch.tensor(1)}, 4)
        wrap(Painted(3), VideoRecorder(logger, "v", fps=3)).rollout(9)
    assert logger.experiment == [("p/a", 1, 4), ("v", (1, 4, 3, 32, 48), {"fps": 3})]


@pytest.mark.parametrize("name", ["tensorboard", "wandb", "mlflow", "trackio"])
def test_a_missing_sdk_gives_the_install_command(name, tmp_path, monkeypatch):
    for module in [name, *(each for each in sys.modules if each.startswith(f"{name}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{name}\]"'):
        recordkit.get_logger(name, tmp_path, "run")


def test_names_and_types():
    name = recordkit.generate_exp_name("PPO", "ALE/Pong:v5")
    assert re.fullmatch(r"PPO_ALE-Pong_v5_\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d_[0-9a-f]{6}", name)
    assert recordkit.get_logger("", "a", "b") is None
    with pytest.raises(InputError, match="tensorboard"):
        recordkit.get_logger("board", "a", "b")


def test_a_real_process_group(tmp_path):
    python(
        """
        import os, torch.distributed as dist, recordkit
        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        with recordkit.CSVLogger("run", ".") as logger:
            logger.log_scalar("rank", rank)
        dist.barrier()
        os._exit(0) if rank else os.wait()
        """,
        tmp_path,
        GLOO_SOCKET_IFNAME="lo",
    )
    assert (tmp_path / "run/scalars/rank.csv").read_text() == "0,0.0\n"
    assert os.listdir(tmp_path / "run/scalars") == ["rank.csv"]


@pytest.mark.parametrize("name", ["wandb", "trackio"])
def test_episodes_that_end_at_one_step_are_all_sent(name, tmp_path, database):
    backend = Backend(name, tmp_path, database)
    logger = backend.make()
    play(recordkit.record(vector("NEXT_STEP", [2] * 3), logger, video=False, episodes=False), 2)
    sent, kept = backend.read(logger).scalars, read_csv(logger).scalars
    assert len(kept["train/return"]) == 3
    assert sorted(sent["train/return"]) == sorted(kept["train/return"])


def test_mlflow_keeps_files_of_one_step_apart(tmp_path, database):
    backend = Backend("mlflow", tmp_path, database)
    for steps in ({1: 0, 2: 1, 3: 0, 4: 0}, {5: 1}):  # The second start resumes the first.
        with backend.make() as logger:
            for value, step in steps.items():
                logger.log_array("a", [value], step)
                logger.log_str("t", str(value), step)
                logger.log_histogram("h", [value] * value, step=step)
    root = Path(logger.experiment.info.artifact_uri.removeprefix("file://"))
    arrays = [np.load(path).item() for path in (root / "arrays/a").iterdir()]
    texts = [int(path.read_text()) for path in (root / "texts/t").iterdir()]
    histograms = [json.loads(path.read_text()) for path in (root / "histograms/h").iterdir()]
    sizes = [sum(histogram["counts"]) for histogram in histograms]
    assert sorted(arrays) == sorted(texts) == sorted(sizes) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("name", ["wandb", "trackio"])
def test_a_key_in_an_sdks_config_is_hidden(name, tmp_path, database):
    backend = Backend(name, tmp_path, database)
    logger = backend.make(config={"api_key": "hunter2", "max_tokens": 5})
    logger.log_scalar("x", 1)
    config = dict(logger.experiment.config)
    assert (config["api_key"], config["max_tokens"]) == ("***", 5)
    logger.close()
    assert not files_with(b"hunter2", tmp_path)


@pytest.mark.parametrize("name", ["wandb", "trackio"])
def test_another_config_is_another_experiment(name, tmp_path, database):
    backend = Backend(name, tmp_path, database)
    backend.make(config={"lr": 0.1}).close()
    with pytest.raises(InputError, match=r"lr was 0\.1 and is now 0\.5"):
        backend.make(config={"lr": 0.5})
    with backend.make(config={"lr": 0.5}, if_exists="resume") as logger:
        assert logger.experiment.config["lr"] == 0.5


def test_another_wandb_id_is_another_experiment(tmp_path, database):
    backend = Backend("wandb", tmp_path, database)
    backend.make(id="first").close()
    with pytest.raises(InputError, match="holds the W&B run 'first'"):
        backend.make(id="second")
    with backend.make(id="second", if_exists="new") as logger:
        assert logger.id == "second" and logger.run_dir.name.endswith("_2")


def test_one_high_return_among_quick_episodes_reaches_wandb(tmp_path):
    with WandbLogger("run", True, tmp_path, log_env_packages=False) as logger:
        loop = recordkit.LoopRecorder(logger, video=False, episodes=False)
        for number in range(2000):
            loop.reset(0)
            loop.step(0, 0, 1000.0 if number == 1500 else 1.0, True, False)
        loop.close()
    sent = read_wandb(logger).scalars
    assert len(sent["train/return"]) < 2000
    assert (
        max(value for name in ("train/return", "train/return_max") for _, value in sent[name])
        == 1000
    )


def test_the_loggers_have_three_classes():
    for kind in (WandbLogger, MLFlowLogger, recordkit.TrackioLogger):
        assert [it.__name__ for it in kind.__mro__[1:]] == [
            "Hosted",
            "Logger",
            "AnyLogger",
            "object",
        ]


def test_a_new_wandb_run_with_rank_in_its_name_gives_no_warning(tmp_path):
    logger = WandbLogger("low_rank", True, tmp_path, resume="never", log_env_packages=False)
    assert logger.exp_name == "low_rank"
