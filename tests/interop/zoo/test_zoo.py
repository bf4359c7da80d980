"""rl-zoo's own commands, with the manual's YAML."""

import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

from recordkit import open_run
from tests.support.manual import recipe
from tests.support.processes import ROOT, environment

SHORT = ["--n-timesteps", "768", "--eval-freq", "256", "--eval-episodes", "3", "--seed", "1"]


def run_python(folder, *arguments):
    offline = environment(WANDB_MODE="disabled", HF_HUB_OFFLINE="1")
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=folder, env=offline, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    assert "Recordkit" not in result.stderr and "recordkit" not in result.stderr


def train(folder, *options):
    shutil.copy(ROOT / "examples/zoo_recording.py", folder)
    (folder / "zoo_recording.yml").write_text(recipe("rl-zoo", "yaml"))
    run_python(folder, *shlex.split(recipe("rl-zoo", "sh"))[1:], *SHORT, *options)


def assert_agrees_with_the_zoo(logs):
    run = open_run(logs / "recordkit")
    assert run.status == "finished" and not run.restarts
    trained, monitored = run.recordings("train"), []
    assert trained.values("length").sum() == 768
    for index in range(4):
        monitor = logs / f"{index}.monitor.csv"
        returns, lengths, _ = np.loadtxt(monitor, delimiter=",", skiprows=2, ndmin=2).T
        ended = trained.where(f"env = {index} and end != cut").sort("number")
        assert ended.values("return").tolist() == returns.tolist()
        assert ended.values("length").tolist() == lengths.tolist()
        monitored += zip(4 * lengths.cumsum(), returns, strict=True)
    assert sorted(zip(*run.scalars("train/return"), strict=True)) == sorted(monitored)

    evaluations, evaluated = np.load(logs / "evaluations.npz"), run.recordings("eval")
    assert evaluations["timesteps"].tolist() == [256, 512, 768]
    expected = [evaluations["timesteps"].repeat(3), evaluations["results"].ravel()]
    np.testing.assert_array_equal(run.scalars("eval/return"), expected)
    np.testing.assert_array_equal([evaluated.values("step"), evaluated.values("return")], expected)
    assert evaluated.values("length").tolist() == evaluations["ep_lengths"].ravel().tolist()


@pytest.mark.parametrize("vec_env", ["dummy", "subproc"])
def test_steps_and_returns_are_the_zoos_own(tmp_path, vec_env):
    train(tmp_path, "--vec-env", vec_env)
    assert_agrees_with_the_zoo(tmp_path / "logs/ppo/CartPole-v1_1")


def test_each_training_is_a_run_of_its_own_and_enjoy_adds_nothing(tmp_path):
    train(tmp_path), train(tmp_path, "--seed", "2")
    enjoy = "-m rl_zoo3.enjoy --algo ppo --env CartPole-v1 -f logs --no-render -n 100"
    run_python(tmp_path, *enjoy.split())
    for number in (1, 2):
        assert_agrees_with_the_zoo(tmp_path / f"logs/ppo/CartPole-v1_{number}")
