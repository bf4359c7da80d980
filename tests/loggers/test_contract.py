"""One meaning on every backend, read back from the real SDK's files."""

import argparse
import copy
import dataclasses
import math
import pickle
import re
import shutil

import numpy as np
import pytest
import scipy.stats
import torch
import torchrl.record
from matplotlib.figure import Figure
from moviepy.video.io.ImageSequenceClip import ImageSequenceClip
from omegaconf import OmegaConf
from tensordict import TensorDict

from recordkit import ClosedError, Histogram, InputError, ServiceError, VideoRecorder, open_run
from recordkit._base.values import flatten
from tests.support.painted import FRAMES, VIDEO, Painted, episode, wrap

HARD_NAMES = [
    "a/b",
    "../x",
    "/abs/olute",
    "CON",
    "n" * 300,
    "n" * 301,
    "line\nbreak",
    "=1+1",
    "Loss",
    "loss",
    "損失",
    "a(b)",
    "a.csv/b",
    "a",
]


def test_scalars_and_steps(backend):
    logger = backend.make()
    logger.log_scalar("train/loss", 1, 100)
    logger.log_scalar("eval/return", 2, step=20)
    logger.log_video("eval/clip", VIDEO, 20)
    logger.log_scalar("train/loss", 3)
    for value in range(3):
        logger.log_scalar("plain", value)
    logger.log_scalar("typed", 1, torch.tensor(7)), logger.log_scalar("typed", 2, np.int32(8))
    kinds = [
        True,
        torch.tensor(2.5).bfloat16(),
        torch.ones(1, requires_grad=True) * 3,
        np.array([[4]]),
    ]
    for value in [*kinds, math.nan, math.inf, -math.inf]:
        logger.log_scalar("kinds", value)
    for value in (None, "3", [1, 2]):
        with pytest.raises(InputError, match="'bad'"):
            logger.log_scalar("bad", value)
    with pytest.raises(InputError, match="step"):
        logger.log_scalar("bad", 1, 1.5)
    found = backend.read(logger)
    kinds = [value for _, value in sorted(found.scalars.pop("kinds"))]
    assert kinds[:4] == [1, 2.5, 3, 4] and math.isnan(kinds[4])
    assert kinds[5] > 1e308 and kinds[6] < -1e308  # MLflow stores the largest float instead.
    assert {name: sorted(points) for name, points in found.scalars.items()} == {
        "train/loss": [(100, 1), (101, 3)],
        "eval/return": [(20, 2)],
        "plain": [(0, 0), (1, 1), (2, 2)],
        "typed": [(7, 1), (8, 2)],
    }
    assert found.videos == {"eval/clip": [(20, episode(0, 0, 3))]}
    with pytest.raises((ClosedError, ServiceError)):
        logger.log_scalar("late", 1)


def test_metrics_and_axes(backend):
    logger = backend.make(x_axis="TotalEnvSteps", additional_x_axes=["Itr"])
    logger.log_metrics({"a": {"b": 1}, "agents": torch.tensor([[5.0], [6.0]])}, 2)
    flat = logger.with_prefix("p").log_metrics(TensorDict(a=TensorDict(b=2.0)), step=3)
    assert flat == {"p/a/b": 2}
    with pytest.raises(InputError, match="'x/y'"):
        logger.log_metrics({"fine": 1, "x": {"y": "text"}})
    logger.log_metrics({"TotalEnvSteps": 1000, "Itr": 4, "Loss": 0.5, "h": Histogram([1, 1, 2])})
    found = backend.read(logger)
    assert found.scalars == {
        "a/b": [(2, 1)],
        "agents/0": [(2, 5)],
        "agents/1": [(2, 6)],
        "p/a/b": [(3, 2)],
        "TotalEnvSteps": [(1000, 1000)],
        "Itr": [(1000, 4)],
        "Loss": [(1000, 0.5)],
        "Loss/Itr": [(4, 0.5)],
    }
    assert found.histograms == {"h": [(1000, [2, 1])]}


def test_media(backend, tmp_path):
    logger = backend.make()
    first = logger.log_video("v", VIDEO / 255)
    shutil.copy(first, tmp_path / "mine.mp4")
    for video in (
        FRAMES.numpy(),
        tmp_path / "mine.mp4",
        ImageSequenceClip(list(FRAMES.numpy()), fps=5),
    ):
        logger.log_video("v", video)
    (tmp_path / "mine.mp4").write_bytes(b"reused")
    env = wrap(
        Painted(3),
        VideoRecorder(logger, "v"),
        torchrl.record.VideoRecorder(logger, "theirs", skip=1),
    )
    env.rollout(9), env.transform.dump()
    figure = Figure((2, 1), dpi=50)
    logger.log_image("i", VIDEO[0, 0], 5), logger.log_image("i", figure)
    array = np.random.default_rng(0).normal(size=1000)
    logger.log_array("array", array, 9), logger.log_array("array", torch.arange(3))
    logger.log_histogram("h", torch.tensor([0.0, 1.0, 1.0, torch.nan]), 2)
    state = torch.get_rng_state()
    logger.log_histogram("h", scipy.stats.uniform(), bins=4)
    logger.log_histogram("h", torch.distributions.Bernoulli(0.25))
    assert torch.equal(state, torch.get_rng_state())
    logger.log_str("note", "<b>é</b>", 6)
    found = backend.read(logger)
    clip = episode(0, 0, 3)
    assert found.videos == {"v": [(step, clip) for step in range(5)], "theirs": [(0, clip)]}
    (step, image), (later, drawn) = found.images["i"]
    assert (step, later, drawn.shape) == (5, 6, (50, 100, 3)) and np.array_equal(image, FRAMES[0])
    assert found.histograms["h"][:2] == [(2, [1, 2]), (3, [1024] * 4)]
    assert found.histograms["h"][2][1][1] == pytest.approx(1024, abs=150)
    assert found.texts["note"] == [(6, "<b>é</b>")] and "array" not in found.histograms
    (step, stored), (later, whole) = open_run(logger.run_dir).arrays("array")
    assert (step, later, whole.dtype) == (9, 10, np.int64) and np.array_equal(stored, array)
    assert not list(logger.run_dir.rglob("*.partial.*"))


def test_hparams(backend):
    @dataclasses.dataclass
    class Optimiser:
        lr: float = 0.5
        betas: tuple = (1, 2)

    logger = backend.make()
    logger.log_scalar("first", 1), logger.flush()
    logger.log_hparams({"optim": Optimiser(), "none": None})
    logger.log_hparams({"optim": {"decay": 0}})
    logger.log_hparams(argparse.Namespace(env="CartPole"))
    logger.log_hparams(OmegaConf.create({"net": {"size": 0.25, "again": "${net.size}"}}))
    with pytest.raises(InputError, match="dataclass"):
        logger.log_hparams([1])
    found = {name: str(value) for name, value in flatten(backend.read(logger).hparams, "/").items()}
    wanted = {"optim/lr": "0.5", "optim/betas": "[1, 2]", "env": "CartPole", "net/again": "0.25"}
    assert wanted.items() <= found.items() and "none" in found


def test_hard_names_stay_apart_and_inside(backend):
    logger = backend.make()
    for index, name in enumerate(HARD_NAMES):
        (
            logger.log_scalar(name, index),
            logger.log_array(name, [index]),
            logger.log_video(name, VIDEO),
        )
    found, run = backend.read(logger), open_run(logger.run_dir)
    assert sorted(found.scalars.values()) == [[(0, index)] for index in range(len(HARD_NAMES))]
    assert len(found.videos) == len(HARD_NAMES)
    assert [run.arrays(name)[0][1].item() for name in HARD_NAMES] == list(range(len(HARD_NAMES)))
    assert list(backend.folder.iterdir()) == [logger.run_dir]
    files = [path.relative_to(logger.run_dir) for path in logger.run_dir.glob("[sav]*/**/*.*")]
    assert len({str(path).casefold() for path in files}) == len(files)
    for part in (part for path in files for part in path.parts):
        assert len(part) < 160 and not re.search(r'[\n:*?"<>|]|^CON(\.|_\d)|^=|[. ]$', part)


def test_resuming(backend, capfd, monkeypatch):
    monkeypatch.delenv("RECORDKIT_QUIET")
    logger = backend.make()
    logger.log_scalar("x", 1, 10), logger.log_video("v", VIDEO)
    state = logger.state_dict()
    snapshot = copy.deepcopy(state)
    logger.log_scalar("x", 2)
    logger.close()
    assert state == snapshot and len(pickle.dumps(state)) < 600
    assert f"Logging to {logger.run_dir}. To view it: " in capfd.readouterr().err
    with pytest.raises(FileExistsError, match="if_exists"):
        backend.make(if_exists="error")
    again = backend.make()
    assert f"Resuming the run in {logger.run_dir}" in capfd.readouterr().err
    again.load_state_dict(state)
    again.log_scalar("x", 3), again.log_video("v", VIDEO)
    found = backend.read(again)
    assert found.scalars == {"x": [(10, 1), (11, 2), (12, 3)]}
    assert [step for step, _ in found.videos["v"]] == [0, 1]
    fresh = backend.make(if_exists="new", quiet=True)
    fresh.log_scalar("x", 4)
    assert backend.read(fresh).scalars == {"x": [(0, 4)]} and fresh.run_dir != logger.run_dir
    assert "To view it" not in capfd.readouterr().err


def test_other_ranks_write_only_what_their_recorders_give(backend, monkeypatch):
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    with backend.make() as logger:
        logger.log_scalar("x", 1), logger.log_hparams({"a": 1}), logger.log_video("v", VIDEO)
        env = wrap(Painted(), VideoRecorder(logger, "v"))
        env.rollout(3)
    run = open_run(logger.run_dir)
    assert (run.names(), run.hparams, len(run.clips("v"))) == ([], {}, 1)
    logger = backend.make(all_ranks=True)
    logger.log_scalar("x", 1)
    assert backend.read(logger).scalars == {"x": [(0, 1)]} and logger.run_dir.name.endswith(
        "_rank1"
    )


def test_a_deleted_run_folder(backend):
    logger = backend.make()
    logger.log_scalar("x", 1), logger.log_str("t", "a")
    shutil.rmtree(logger.run_dir)
    with pytest.raises(OSError, match=logger.run_dir.name):
        logger.flush()
    logger.log_array("a", [1]), logger.log_scalar("y", 2)
    assert open_run(logger.run_dir).arrays("a")[0][0] == 0
    if backend.name != "wandb":  # Offline, its own log was in that folder.
        assert backend.read(logger).scalars["y"] == [(0, 2)]


def test_torchrl_takes_it_for_its_own(backend):
    logger = backend.make()
    assert isinstance(logger, torchrl.record.loggers.Logger)
    assert isinstance(logger.with_prefix("a"), torchrl.record.loggers.Logger)
    assert isinstance(logger, torchrl.record.WandbLogger) == (backend.name == "wandb")
