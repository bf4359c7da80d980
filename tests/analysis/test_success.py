"""Success is counted rightly, and so is each mean of episodes."""

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict

from recordkit import CSVLogger, log_evaluation, open_run, plot_reward_sources, record
from tests.support.outcomes import Dice


class Reporting(Dice):
    """Three steps, of which those in ``options["at"]`` succeed."""

    def __init__(self, is_sparse):
        super().__init__()
        self.is_sparse = is_sparse

    def reset(self, *, seed=None, options=None):
        self.at, self.steps = options["at"], 0
        return super().reset(seed=seed)

    def step(self, action):
        self.steps += 1
        info = (
            {"is_success": self.steps in self.at}
            if self.steps in self.at or not self.is_sparse
            else {}
        )
        return self.luck, 1.0, self.steps == 3, False, info | {"reward_alive": 1.0}


def played(folder, successes, is_sparse=False, dumps=False, more_steps=0):
    env = record(Reporting(is_sparse), folder, video=False)
    for at in successes:
        env.reset(options={"at": at})
        for _ in range(3):
            env.step(np.zeros(1))
            dumps and env.dump()
    env.reset(options={"at": ()})
    for _ in range(more_steps):
        env.step(np.zeros(1))
    env.close()
    return open_run(folder)


@pytest.mark.parametrize("dumps", [False, True], ids=["in one batch", "a batch a step"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_at_the_last_step_and_at_any(tmp_path, is_sparse, dumps):
    run = played(tmp_path, [(), (), (), (3,), (), (1,), (2, 3), (2,)], is_sparse, dumps)
    assert run.scalars("train/success_rate")[1][-1] == 0.25
    assert run.scalars("train/success_once_rate")[1][-1] == 0.5
    episodes = run.recordings("train")
    assert episodes.values("success").tolist() == [0, 0, 0, 1, 0, 0, 1, 0]
    assert len(episodes.where("success = no")) == len(episodes.where("not success")) == 6


def test_a_label_that_says_no(tmp_path):
    episodes = played(tmp_path, [(3,), (3,), (), (), (3,)]).recordings("train")
    for episode, answer in zip(episodes, ["no", "maybe", True, "Yes"], strict=False):
        episode.label(success=answer)
    assert episodes.summary()["success"].tolist() == [0, 1, 1, 1, 1]


def test_a_cut_episode_is_in_no_mean_of_the_reward_sources(tmp_path):
    episodes = played(tmp_path, [()] * 4, more_steps=1).recordings("train")
    assert episodes[-1].end == "cut"
    lines = plot_reward_sources(episodes).axes[0].lines[:2]
    assert [set(line.get_ydata()) for line in lines] == [{3}, {3}]


def test_every_sub_env_of_an_evaluation_counts_alike(tmp_path):
    done, reward = torch.zeros(2, 20, 1, dtype=bool), torch.zeros(2, 20, 1)
    done[0, 1::2], done[1, -1], reward[1, -1] = True, True, 1
    outputs = {
        "observation": torch.zeros(2, 20, 1),
        "reward": reward,
        "done": done,
        "terminated": done,
    }
    rollout = TensorDict(
        observation=torch.zeros(2, 20, 1),
        action=torch.zeros(2, 20, 1),
        next=outputs,
        batch_size=[2, 20],
    )
    with CSVLogger("run", tmp_path) as logger:
        report = log_evaluation(logger, rollout.refine_names(None, "time"), actions=False)
    figures = [report[name] for name in ("return_mean", "length_mean", "episodes")]
    assert figures == pytest.approx([0.5, 11, 11])


def test_an_env_that_knows_no_success_has_none_beside_one_that_does(tmp_path):
    env = record(gymnasium.make("CartPole-v1", max_episode_steps=1), tmp_path, tag="pole")
    env.reset(), env.step(0), env.close()
    run = played(tmp_path, [(3,)])
    both = run.recordings("pole").join([run.recordings("pole"), run.recordings("train")])
    np.testing.assert_equal(both.values("success"), [np.nan, 1])
