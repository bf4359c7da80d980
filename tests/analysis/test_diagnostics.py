import copy
import pickle
import statistics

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
    RecordkitWarning,
    TensorDictRecorder,
    TrainingLog,
    export,
    log_evaluation,
    open_recording,
    open_run,
    plot_dataset,
    plot_reward_sources,
    watch_model,
)
from recordkit.diagnostics.evaluation import plot_actions
from recordkit.plots import charts as plots
from recordkit.plots.datasets import sample
from tests.episodes.test_recorder import Edit
from tests.loggers.backends import read_csv
from tests.loggers.conftest import backend, database  # noqa: F401
from tests.painted import Painted, clips, episode, read, run, total_reward, wrap
from tests.processes import cli, python


def test_the_training_log(logger):
    log = TrainingLog(logger, 10, x_axis="both", exclude="debug*")
    updates = [
        TensorDict(
            {"loss": torch.tensor([1.0, 3.0]) * n, "[histogram]q": torch.tensor([0, n]), "debug": 1}
        )
        for n in (1, 2)
    ]
    group = {"[scalars]lr": {"actor": 1, "critic": 2}, "[scalars]alpha": torch.tensor([5, 6])}
    assert [
        i for i in range(0, 25, 3) if log([*updates, group], env_steps=100 * i, iteration=i)
    ] == [0, 12, 21]
    found = read_csv(logger)
    assert found.scalars["train/loss"] == [(0, 3), (1200, 3), (2100, 3)]
    assert found.scalars["train/loss/iterations"] == [(0, 3), (12, 3), (21, 3)]
    assert (found.scalars["train/lr/critic"][0], found.scalars["train/alpha/1"][0]) == (
        (0, 2),
        (0, 6),
    )
    assert found.histograms["train/q"][0] == (0, [2, 1, 1]) and "train/debug" not in found.scalars


def test_offline_training_and_throttled_calls_touch_nothing(logger):
    log = TrainingLog(logger, 2, include=["loss", "name"], prefix="")
    with pytest.warns(RecordkitWarning, match="'name' is not numeric"):
        for output in ({"loss": 1, "other": 2, "name": "x"}, object(), {"loss": float("nan")}):
            log(output)
    assert str(read_csv(logger).scalars["loss"]) == "[(0, 1.0), (2, nan)]"
    for call, message in (
        (lambda: TrainingLog(logger)([]), "non-empty"),
        (lambda: TrainingLog(logger, include="los")({"loss": 1}), "loss"),
        (lambda: TrainingLog(logger, x_axis="both")({"loss": 1}), "env_steps="),
    ):
        with pytest.raises(InputError, match=message):
            call()


def test_watch_and_report_on_every_backend(backend):  # noqa: F811
    logger, model = backend.make(), torch.nn.Linear(2, 1, bias=False)
    optimizer, other = torch.optim.SGD(model.parameters(), 0.0), torch.optim.SGD([torch.ones(1)])
    with watch_model(logger, model, every=2):
        for scale in (1, 2, 3):
            optimizer.zero_grad(), model(torch.tensor([3.0, 4.0]) * scale).backward()
            optimizer.step(), other.step()
        assert torch.equal(pickle.loads(pickle.dumps(copy.deepcopy(model))).weight, model.weight)
    optimizer.step(), optimizer.step()
    log_evaluation(logger, Painted(3).rollout(9), 7)
    found = backend.read(logger)
    assert (
        found.scalars["model/gradients_norm"]
        == found.scalars["model/gradients_norm/weight"]
        == [(0, 5), (2, 15)]
    )
    assert found.scalars["model/parameters_norm"][0][1] == pytest.approx(model.weight.norm().item())
    assert found.histograms["model/gradients/weight"] == [(0, [1, 1]), (2, [1, 0, 0, 1])]
    assert found.scalars["eval/return_mean"] == [(7, 3)]
    assert [
        each[0][0]
        for each in (
            found.videos["eval/replay"],
            found.images["eval/actions"],
            found.histograms["eval/returns"],
        )
    ] == [7] * 3


def test_an_evaluation_from_rollouts(logger):
    def policy(td):
        share = td["observation"][..., 2:] / 4
        return td.update({"action": torch.zeros(3, 2), "probs": torch.cat([share, 1 - share], -1)})

    report = log_evaluation(logger, [run(Painted([2, 3, 4]), 5, policy)], 9, show="best")
    returns = [total_reward(0, 2)] * 2 + [total_reward(1, 3), total_reward(2, 4)]
    assert report == pytest.approx(
        {
            "return_mean": statistics.mean(returns),
            "return_std": statistics.pstdev(returns),
            "episodes": 4,
        }
        | {"return_min": min(returns), "return_max": max(returns), "length_mean": 2.75}
    )
    for name in ("eval/replay", "eval/actions"):
        assert clips(logger, name, lambda frame: read(frame[:160])) == [episode(2, 0, 4)]
    [heights] = clips(logger, "eval/actions", lambda frame: (frame[200:, 50, 0] > 150).sum())
    assert list(heights[1:]) == sorted(set(heights[1:]))


def test_each_part_of_the_report_can_be_switched_off(logger, episodes):
    assert (
        log_evaluation(
            logger, episodes, stats=False, distribution=False, clip=False, actions=False
        )["episodes"]
        == 5
    )
    assert not [path for path in logger.run_dir.rglob("*") if path.is_file()]
    panels = plot_actions(episodes[1]).axes
    np.testing.assert_array_equal(
        [panel.lines[0].get_ydata() for panel in panels], episodes[1]["action"].T
    )
    for given, options, message in (
        ([], {}, "no episodes"),
        (episodes, {"scores_key": "q"}, "scores_key"),
        (Painted().rollout(2).exclude("action"), {}, "actions=False"),
    ):
        with pytest.raises(InputError, match=message):
            log_evaluation(logger, given, **options)
    rollout = Painted(2, pixels=None).rollout(2).set("logits", torch.zeros(2, 3))
    rollout["next", "reward"][0] = torch.nan
    assert np.isnan(log_evaluation(logger, rollout)["return_mean"])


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
    panel = plots.plot_returns([1, 1, 6, np.nan]).axes[0]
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


def test_plots_leave_no_matplotlib_state(sourced, tmp_path):
    script = """
        import sys, matplotlib, recordkit
        before = dict(dict.items(matplotlib.rcParams))
        recordkit.plot_reward_sources(sys.argv[1]).savefig("a.png")
        assert "matplotlib.pyplot" not in sys.modules and before == dict(dict.items(matplotlib.rcParams))
    """
    python(script, tmp_path, sourced, MPLBACKEND="")
