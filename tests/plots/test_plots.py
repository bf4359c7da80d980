"""The dataset map and the other figures."""

import pickle
import re

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer

from recordkit import (
    EpisodeStats,
    InputError,
    LoopRecorder,
    TensorDictRecorder,
    export,
    open_recording,
    open_run,
    plot_dataset,
    plot_reward_sources,
)
from recordkit.analysis import charts as plots
from recordkit.analysis.dataset_map import sample
from tests.support.episodes import Edit
from tests.support.painted import Painted, run, wrap
from tests.support.processes import cli, python

STATES = np.stack([np.arange(300), np.arange(300) % 7], 1).astype(np.float32)


TABLE = {"obs": STATES, "actions": np.arange(300) % 3, "rewards": np.arange(300) * 2.0}


def as_tensordict():
    done = torch.arange(300)[:, None] % 100 == 99
    output = {
        "observation": STATES + 1,
        "reward": TABLE["rewards"][:, None],
        "done": done,
        "terminated": done,
    }
    return TensorDict({"observation": STATES, "action": TABLE["actions"], "next": output}, [300])


def dataset(kind, folder):
    trajectories = [
        {key: values[start : start + 100] for key, values in TABLE.items()}
        for start in (0, 100, 200)
    ]
    path = folder / f"data.{kind.split('-')[0]}"
    if kind in ("recording", "minari", "memmap"):
        recorder = TensorDictRecorder(folder / "r")
        data = as_tensordict()
        data["next", "observation"][:-1] = data["observation"][1:].clone()
        recorder.add(data), recorder.close()
        formats = {"minari": "minari", "memmap": "tensordict"}
        return (
            export(open_recording(folder / "r"), path, formats[kind])
            if kind in formats
            else folder / "r"
        )
    if kind == "buffer":
        buffer = ReplayBuffer(storage=LazyTensorStorage(999))
        return buffer.extend(as_tensordict()) is None or buffer
    if kind.startswith("h"):
        with h5py.File(path, "w") as file:
            for index, each in enumerate(trajectories if kind == "hdf5" else [TABLE]):
                (file.create_group(f"data/demo_{index}") if kind == "hdf5" else file).update(each)
    elif kind.startswith("npz"):
        (np.savez_compressed if "small" in kind else np.savez)(
            path, observations=STATES, acts=TABLE["actions"], reward=TABLE["rewards"]
        )
    elif kind.startswith("pkl"):
        steps = [{key: values[index] for key, values in TABLE.items()} for index in range(300)]
        path.write_bytes(
            pickle.dumps(
                {"pkl": trajectories, "pkl-steps": steps, "pkl-lists": [steps[:9], steps[9:]]}[kind]
            )
        )
    return as_tensordict().reshape(3, 100) if kind == "tensordict" else path


@pytest.mark.parametrize(
    "kind",
    [
        "recording",
        "minari",
        "memmap",
        "tensordict",
        "buffer",
        "h5",
        "hdf5",
        "npz",
        "npz-small",
        "pkl",
        "pkl-steps",
        "pkl-lists",
    ],
)
def test_every_kind_of_dataset_gives_the_same_sample(kind, tmp_path):
    drawn = sample(dataset(kind, tmp_path), 40, 1, allow_pickle=True)
    rows = np.sort(np.random.default_rng(1).choice(300, 40, replace=False))
    assert drawn.total == 300 and np.array_equal(drawn.states, STATES[rows])
    assert np.array_equal(drawn.actions[:, 0], rows % 3) and np.array_equal(drawn.rewards, rows * 2)


def test_the_map_keeps_clusters_and_colours_together():
    cluster = np.arange(90) % 3
    states = np.random.default_rng(0).normal(size=(90, 4)) + 30 * np.eye(4)[cluster]
    first, second, third = plot_dataset(
        {"obs": states, "action": np.eye(3)[cluster], "reward": cluster * 10.0}
    ).axes[:3]
    for panel in (first, third):
        points, rewards = (
            np.array(panel.collections[0].get_offsets()),
            panel.collections[0].get_array(),
        )
        distances = np.linalg.norm(points[:, None] - points, axis=-1) + 1e9 * np.eye(90)
        assert (rewards[distances.argmin(1)] == rewards).all()
    points, rewards = first.collections[0].get_offsets(), first.collections[0].get_array()
    for action, dots in enumerate(second.collections):
        assert set(map(tuple, dots.get_offsets().tolist())) == set(
            map(tuple, points[rewards == 10 * action].tolist())
        )


def test_the_map_of_awkward_data(tmp_path):
    images = np.random.default_rng(0).integers(0, 255, (30, 84, 84, 3), np.uint8)
    actions = np.random.default_rng(0).normal(size=(30, 5))
    actions[3] = np.nan
    figure = plot_dataset({"pixels": images, "actions": actions, "rewards": np.ones(30)})
    assert (
        "29 of 30" in figure.get_suptitle()
        and "always 1" in figure.axes[0].get_legend().texts[0].get_text()
    )
    assert plot_dataset({"obs": np.zeros((2, 3)), "action": [0, 0], "reward": [0, 1]}).axes
    for given, message in (
        ([], "no transitions"),
        ({"obs": STATES, "rewards": TABLE["rewards"]}, "no actions.*obs"),
        (TABLE | {"obs": STATES[:5]}, "5 rows"),
        (dataset("pkl", tmp_path), "allow-pickle"),
    ):
        with pytest.raises(InputError, match=message):
            plot_dataset(given)


@pytest.fixture
def sourced(logger):
    edit = Edit(
        lambda data, step: data.update(
            {"reward_run": data["observation"][1] * 2.0, "$cost$": torch.tensor(-1.0)}
        )
    )
    env = wrap(
        Painted(3),
        edit,
        EpisodeStats(logger, reward_keys=["reward_run", "$cost$"]),
        TensorDictRecorder(logger),
    )
    run(env, 12), env.close()
    (
        logger.log_histogram("h", np.linspace(0, 100, 1001), bins=100),
        logger.log_histogram("h", [np.nan]),
    )
    return logger.run_dir


def test_reward_sources(sourced):
    expected = {r"\$cost\$": [-3] * 4, "reward_run": [0, 6, 12, 18], "return": [3] * 4}
    for figure in (
        plot_reward_sources(sourced),
        plot_reward_sources(sourced / "episodes/episodes", ["$cost$", "reward_run"]),
    ):
        assert {
            line.get_label(): list(line.get_ydata()) for line in figure.axes[0].lines[:3]
        } == expected
    with pytest.raises(InputError, match="reward_run"):
        plot_reward_sources(sourced, ["speed"])


def test_the_numbers_behind_the_other_plots(sourced):
    assert plots.plot_histograms(sourced).axes[0].lines[0].get_ydata()[0] == pytest.approx(
        50, abs=0.1
    )
    line = plots.plot_scalars(sourced, ["*/length"]).axes[0].lines[0]
    assert (
        line.get_xydata().tolist()
        == np.transpose(open_run(sourced).scalars("episode/length")).tolist()
    )
    panel = plots.plot_returns({"train": np.array([1, 1, 6, np.nan])}).axes[0]
    assert (
        panel.patches[0].get_data().values.tolist() == [2, 0, 0, 0, 1]
        and "1 not finite" in panel.get_title()
    )


@pytest.mark.parametrize(
    "kind", ["scalars", "histogram", "returns", "actions", "rewards", "dataset"]
)
def test_the_plot_command(sourced, tmp_path, kind):
    target = tmp_path / ("out.svg" if kind == "rewards" else "out.png")
    result = cli("plot", kind, sourced, "-o", target)
    assert result.returncode == 0, result.stderr
    assert (
        "<svg" in target.read_text()
        if kind == "rewards"
        else np.array(Image.open(target)).std() > 10
    )
    assert cli("plot", kind, sourced, "-o", target).returncode == 2


def test_the_returns_of_training_and_evaluation_are_plotted_apart(tmp_path):
    for tag, count in (("train", 3), ("eval", 2)):
        with LoopRecorder(tmp_path / "run", tag=tag) as recorder:
            for _ in range(count):
                recorder.reset(0.0), recorder.step(0, 1.0, 1, True)
    assert cli("plot", "returns", tmp_path / "run", "-o", tmp_path / "a.svg").returncode == 0
    titles = re.findall(r"(\w+): returns of (\d+)", (tmp_path / "a.svg").read_text())
    assert sorted(titles) == [("eval", "2"), ("train", "3")]


def test_plots_leave_no_matplotlib_state(sourced, tmp_path):
    script = """
        import sys, matplotlib, recordkit
        before = dict(dict.items(matplotlib.rcParams))
        recordkit.plot_reward_sources(sys.argv[1]).savefig("a.png")
        assert "matplotlib.pyplot" not in sys.modules and before == dict(dict.items(matplotlib.rcParams))
    """
    python(script, tmp_path, sourced, MPLBACKEND="")


def test_a_step_without_an_action_is_a_gap_in_its_plot(tmp_path):
    with LoopRecorder(tmp_path / "run", video=False) as recorder:
        recorder.reset(np.zeros(1))
        for step, action in enumerate([{"a": 1, "b": 2}, {"a": 1}, {"a": 1, "b": 3}]):
            recorder.step(action, np.zeros(1), 0.0, step == 2, False)
    [episode] = open_run(tmp_path / "run").recordings("train")
    [_, line] = [panel.lines[0].get_ydata() for panel in plots.plot_actions(episode).axes]
    np.testing.assert_array_equal(line, [2, np.nan, 3])
