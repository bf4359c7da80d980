"""A planted cause is found, and where there is none, nothing is."""

import gymnasium
import numpy as np
import pytest
from typer.testing import CliRunner

from recordkit import InputError, evaluate
from recordkit.cli import app
from tests.support.outcomes import CAUSES, Dice, f1, planted

BAD = "return < 0"


@pytest.mark.parametrize("cause", CAUSES)
def test_a_planted_cause_comes_first_and_holds_on_new_episodes(tmp_path, cause):
    episodes, new = (planted(tmp_path / str(seed), CAUSES[cause], seed=seed) for seed in (0, 1))
    reason = episodes.explain(BAD)[0]
    assert f1(new, reason, BAD) >= 0.9 and "[x" in reason.query and len(reason.query) < 90
    assert min(reason.precision, reason.recall) > 0.85 and 499 <= reason.tested <= 500


def test_shuffled_outcomes_have_no_explanation(tmp_path):
    episodes, random = planted(tmp_path, CAUSES["a start"], count=500), np.random.default_rng(0)
    for trial in range(5):
        episodes[random.random(500) < 0.3].label(**{f"drawn{trial}": True})
        assert episodes.explain(f"drawn{trial}") == []


def test_repeated_starts_confirm_nothing(tmp_path):
    class Lottery(Dice):
        def step(self, action):
            return self.luck, self.np_random.normal(), True, False, {}

    parts = [evaluate(lambda _: [0], Lottery, tmp_path, starts=30, step=step) for step in range(6)]
    assert parts[0].join(parts).explain(BAD) == []


def test_the_condition_itself_is_no_reason(tmp_path):
    episodes = planted(tmp_path, CAUSES["a start"], count=500)
    assert episodes.explain("last(next/observation[x9]) > 0") == []
    episodes.where(BAD).label(**{"the robot's arm": "it's bent"})
    queries = [reason.query for reason in episodes.explain(BAD)]
    assert "label.`the robot's arm` = \"it's bent\"" in queries and "x7" in str(queries)
    with pytest.raises(InputError, match="at least 6"):
        episodes.explain("return > 100")
    printed = CliRunner().invoke(app, ["explain", str(tmp_path), BAD]).output
    assert all(query in printed for query in queries) and "did not see" in printed


def test_nor_is_the_length_or_the_reward_under_another_name(tmp_path):
    class Timed(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, np.inf, (2,), np.float64)
        action_space = gymnasium.spaces.Discrete(1)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.seen = np.zeros(2)
            return self.seen, {}

        def step(self, action):
            reward = self.np_random.random()
            self.seen = self.seen + np.array([1, reward])
            return self.seen, reward, self.np_random.random() < 0.2, False, {"reward_all": reward}

    episodes = evaluate(lambda _: 0, Timed, tmp_path, starts=100)
    assert [
        reason.query
        for reason in episodes.explain("return < 2")
        if not reason.query.startswith("min")
    ] == []


def test_the_rate_has_a_point_for_each_evaluation(tmp_path):
    parts = [
        evaluate(lambda _, n=n: [n], Dice, tmp_path, starts=10, step=100 * (n + 9))
        for n in (9, -9, 1)
    ]
    steps, share = rate = parts[0].join(parts).rate(BAD)
    assert steps.tolist() == [0, 1000, 1800] and rate.episodes.tolist() == [10] * 3
    assert share.tolist() == [1, (parts[2].values("return") < 0).mean(), 0]
    assert (rate.low[0], rate.high[2]) == pytest.approx((0.722, 0.278), abs=1e-3)
