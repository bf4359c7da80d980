"""A verdict is given where it is warranted, and each fault of an evaluation is told."""

import json
from functools import partial

import av
import gymnasium
import numpy as np
import pytest
from typer.testing import CliRunner

from recordkit import (
    InputError,
    LoopRecorder,
    compare,
    evaluate,
    export,
    open_run,
    record,
    run_again,
)
from recordkit.analysis.inference import difference, share_interval
from recordkit.cli import app
from tests.support.outcomes import Dice


@pytest.fixture
def roll(tmp_path):
    def run(skill, noise=0.0, env=Dice, **options):
        def policy(_):
            return [
                skill
                + noise
                * np.random.default_rng([round(skill * 1e3) % 999, np.random.randint(1e9)]).normal()
            ]

        return evaluate(policy, env, tmp_path, **{"tag": f"skill{skill}", "starts": 40} | options)

    return run


def test_the_reference_values():
    assert share_interval(9, 10) == pytest.approx((0.596, 0.982), abs=5e-4)
    result = difference(np.arange(80) < 48, np.arange(70) < 56, is_paired=False)
    assert result.interval == pytest.approx((0.0524, 0.3339), abs=5e-5)
    gains = np.repeat([1.0, 0, 0], [9, 1, 30]), np.repeat([0, 1.0, 0], [9, 1, 30])
    assert difference(*gains, is_paired=True).p_value == pytest.approx(22 / 1024)
    assert difference(np.zeros(8), np.arange(1.0, 9), is_paired=True).p_value == 2 / 256


@pytest.mark.parametrize("is_paired", [True, False])
def test_equal_policies_with_skewed_returns_are_seldom_called_different(is_paired):
    random = np.random.default_rng(0)
    results = [difference(*random.lognormal(size=(2, 20)), is_paired) for _ in range(100)]
    assert sum(result.is_clear for result in results) <= 7


def test_pairs_see_what_the_luck_of_the_start_hides(roll):
    a, b = roll(0, 0.05), roll(0.1, 0.05, starts=range(39, -1, -1))
    result = compare(a, b)
    assert (result.verdict, len(result.pairs), result.checks) == ("better", 40, [])
    assert result.interval[0] < 0.1 < result.interval[1] < 0.15 and result.p_value < 0.001
    assert result.difference == pytest.approx(b.values("return").mean() - a.values("return").mean())
    assert all(x.seed == y.seed for x, y in result.pairs)
    assert compare(b, a).verdict == compare(a, b, "-return").verdict == "worse"
    changes = sorted(y.total_reward - x.total_reward for x, y in result.pairs)
    assert result.better(3).differences == pytest.approx(changes[:-4:-1])
    assert result.worse(40).differences == pytest.approx(
        [change for change in changes if change < 0]
    )
    assert [line.split()[0] for line in str(result).split("\n")] == [
        "n",
        "skill0",
        "skill0.1",
        "difference",
        "Better",
    ]

    apart = compare(a, roll(0.1, 0.05, starts=range(100, 140)))
    assert apart.verdict == "unclear" and not apart.pairs and "unpaired" in apart.checks[0]
    assert f"to {apart.interval[1]:+.4g} could hide" in str(apart)
    with pytest.raises(InputError, match="no pairs"):
        apart.worse()


def test_a_policy_that_never_succeeded_has_no_key_for_it(roll):
    result = compare(roll(-9), roll(0.5), "success")
    assert (result.verdict, result.test, result.means[0]) == ("better", "exact McNemar", 0)


def test_where_nothing_differs_it_says_how_much_still_may(roll):
    assert "up to 9% of all starts" in str(compare(roll(1), roll(1, tag="same")))


def test_repeated_starts_count_once(roll):
    result = compare(*(roll(skill, starts=[5] * 30) for skill in (0, 0.1)))
    assert (result.verdict, result.counts) == ("unclear", (1, 1)) and "29 of 30" in result.checks[0]
    fixed = compare(*(roll(skill, env=partial(Dice, spread=0)) for skill in (0, 0.1)))
    assert fixed.verdict == "better" and "it ignores its seed" in fixed.checks[0]


def test_starts_that_do_not_match_are_not_paired(roll):
    result = compare(*(roll(skill, env=partial(Dice, heeds_seed=False)) for skill in (0, 3)))
    assert not result.pairs and "40 of 40 starts don't match" in result.checks[0]
    assert result.verdict == "better"


def test_starts_that_were_chosen_by_their_outcome_give_no_verdict(roll, tmp_path):
    a = roll(0, 3, starts=100)
    again = run_again(a.worst(15), lambda _: [0.0], tmp_path, make_env=Dice)
    for side in (a, a.worst(15)):
        result = compare(side, again)
        assert result.p_value < 0.01 and result.verdict == "unclear"
        assert "chosen by their outcome" in str(result)
    assert "chosen" not in str(compare(a[20:35], roll(1, starts=100)))
    by_seeds = roll(0.01, starts=[episode.seed for episode in a.worst(15)])
    both_again = roll(0, 3, tag="twice", starts=a.worst(15)), again
    assert all(
        "chosen by their outcome" in str(compare(*sides)) for sides in ((a, by_seeds), both_again)
    )


def test_a_filter_on_the_start_alone_is_fair(roll):
    a, b = (roll(skill).where("first(observation) > 0") for skill in (-9, 0))
    result = compare(a, b, "success")
    assert (result.verdict, result.checks) == ("better", [])
    assert compare(a[[0, 1, 2]], b[[0, 1, 2]], "success").difference == 1


def test_the_end_of_a_batchs_training_is_no_fair_sample(tmp_path):
    env, random = record(gymnasium.make_vec("CartPole-v1", 64), tmp_path), np.random.default_rng(0)
    seen = env.reset(seed=0)[0]
    for _ in range(400):
        seen = env.step(
            np.where(random.random(64) < 0.5, random.integers(2, size=64), seen[:, 3] > 0)
        )[0]
    env.close()
    episodes = open_run(tmp_path).recordings("train")
    result = compare(episodes[:100], episodes[-100:])
    assert result.verdict == "unclear" and "no fair sample" in str(result)


def test_cut_episodes_are_left_out_unless_all_had_that_horizon(tmp_path):
    def run(tag, **options):
        return evaluate(lambda _: [0.0], "Pendulum-v1", tmp_path, tag=tag, starts=3, **options)

    short = run("short", max_steps=5)
    assert "cut, but count" in str(compare(short, run("other", max_steps=5)))
    with pytest.raises(InputError, match="3 of 3 in short were cut short"):
        compare(short, run("whole"))


def test_sub_envs_that_ran_unequal_numbers_count_alike(tmp_path, roll):
    with LoopRecorder(tmp_path, num_envs=2, autoreset="same_step", video=False) as recorder:
        recorder.reset(np.array([[0.0], [0.5]]))
        for step in range(1, 41):
            ends = np.array([step % 2 == 0, step % 20 == 0])
            seen, flags = np.array([[step], [step + 0.5]]), (ends, ends & False)
            recorder.step(np.zeros(2), seen, np.ones(2), *flags, final_observation=-seen)
    result = compare(open_run(tmp_path).recordings("train"), roll(0))
    assert result.means[0] == 11 and "18 of 22" in result.checks[0]


def test_another_gravity_is_told(tmp_path):
    def on_the_moon():
        (env := gymnasium.make("CartPole-v1")).unwrapped.gravity = 1.6
        return env

    a, b = (evaluate(lambda _: 0, env, tmp_path, starts=3) for env in ("CartPole-v1", on_the_moon))
    assert compare(a, b).checks == ["The envs differ in their gravity."]


def test_pairs_are_exported_side_by_side(tmp_path):
    a = evaluate(lambda _: 0, "CartPole-v1", tmp_path / "run", tag="a", starts=4)
    b = evaluate(
        lambda observation: int(observation[2] > 0),
        "CartPole-v1",
        tmp_path / "run",
        tag="b",
        starts=4,
    )
    pairs = compare(a, b).better(2)
    with av.open(export(pairs, tmp_path / "pairs.mp4", overlay=False)) as clip:
        frames = [frame.to_ndarray(format="rgb24") for frame in clip.decode(video=0)]
    assert len(frames) == sum(pairs.b.values("length") + 1) and frames[0].shape == (400, 1204, 3)
    for half, episode in zip((np.s_[:, :600], np.s_[:, 604:]), pairs[1], strict=True):
        first, *_, last = (
            np.abs(frames[-1][half] - frame.astype(int)).mean() for frame in episode.frames()
        )
        assert last < 1.5 and last < first
    assert len(list(export(pairs, tmp_path / "each", "gif").iterdir())) == 2


def test_the_command_is_a_regression_test(roll):
    good, bad = (str(roll(skill).path) for skill in (1, -1))

    def run(*words):
        return CliRunner().invoke(app, ["compare", *words, "--on", "success"])

    failed = run(good, bad, "--fail-if", "worse")
    assert failed.exit_code == 1 and "Worse (exact McNemar test, 40 pairs)" in failed.output
    assert run(bad, good, "--fail-if", "worse").exit_code == run(good, bad).exit_code == 0
    assert run(good, good, "--fail-if", "not-better").exit_code == 1
    assert json.loads(run(bad, good, "--json", "--where-a", "seed < 30").output)["pairs"] == 30
