import copy
import pickle
import statistics

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from recordkit import (
    InputError,
    RecordkitWarning,
    TrainingLog,
    log_evaluation,
    watch_model,
)
from recordkit.analysis.report import plot_actions
from tests.support.backends import read_csv
from tests.support.painted import Painted, clips, episode, read, run, total_reward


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


def test_watch_and_report_on_every_backend(backend):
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
    returns = [total_reward(0, 2), total_reward(1, 3), total_reward(2, 4)]  # Each sub-env once.
    assert report == pytest.approx(
        {
            "return_mean": statistics.mean(returns),
            "return_std": statistics.pstdev(returns),
            "episodes": 4,
        }
        | {"return_min": min(returns), "return_max": max(returns), "length_mean": 3}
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
    assert not (logger.run_dir / "index.jsonl").exists()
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
