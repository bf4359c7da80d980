"""Random queries on random recordings give what plain Python gives."""

import math
import operator
import random

import numpy as np
import pytest

from recordkit import Keep, Recording, TensorDictRecorder, open_recording
from tests.support.painted import Painted, run, wrap
from tests.support.scripted import record_random

SIGNS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, "=": operator.eq, "!=": operator.ne}
ONE = ["action", "next/reward", "next/extra", "observation[0]", "next/observation[-1]"]
MANY = ["observation", "next/observation", "next/observation[1:]"]
INDEXES = {"": slice(None), "0]": slice(1), "-1]": slice(-1, None), "1:]": slice(1, None)}


def is_true(value):
    return bool(value) and not math.isnan(value)


def finite_or_not(function):
    return lambda values: function([v for v in values if not math.isnan(v)], default=math.nan)


REDUCE = {
    "min": finite_or_not(min),
    "max": finite_or_not(max),
    "sum": lambda values: sum(values) if values else math.nan,
    "mean": lambda values: sum(values) / len(values) if values else math.nan,
    "any": lambda values: any(map(is_true, values)),
    "all": lambda values: bool(values) and all(map(is_true, values)),
    "nonfinite": lambda values: not all(map(math.isfinite, values)),
}


def mapped(text, inner, function):
    return text, lambda step: [function(entry) for entry in inner(step)]


def of_step(dice, names):
    """A query's text, and a function that gives its entries at a step: none, if it is missing."""
    text = dice.choice(names)
    key, _, index = text.partition("[")
    value = lambda step: step.get(key, [])[INDEXES[index]]  # noqa: E731
    if dice.random() < 0.3:
        text, value = mapped(f"abs({text} - 0.5)", value, lambda entry: abs(entry - 0.5))
    if dice.random() < 0.2:
        left = value
        text, value = (
            f"{text} * next/reward",
            lambda step: [v * step["next/reward"][0] for v in left(step)],
        )
    return text, value


def condition_of_step(dice, names):
    (text, value), sign, limit = of_step(dice, names), dice.choice(list(SIGNS)), dice.randint(0, 2)
    return mapped(f"{text} {sign} {limit}", value, lambda entry: SIGNS[sign](entry, limit))


def of_episode(dice):
    function = dice.choice([*REDUCE, "first", "last", "first_step"])
    is_condition = function in ("any", "all", "first_step") or dice.random() < 0.2
    names = ONE if function in ("first", "last") else ONE + MANY
    text, value = (condition_of_step if is_condition else of_step)(dice, names)

    def compute(steps):
        if function == "first_step":
            return next(
                (s.get("number", t) for t, s in enumerate(steps) if any(value(s))), math.nan
            )
        if function in ("first", "last"):
            return (value(steps[0 if function == "first" else -1]) or [math.nan])[0]
        return REDUCE[function]([entry for step in steps for entry in value(step)])

    return f"{function}({text})", compute


def condition(dice, depth=2):
    kind = dice.choice(["and", "or", "not", "compare"]) if depth else "compare"
    if kind == "compare":
        (text, value), sign = of_episode(dice), dice.choice(list(SIGNS))
        return f"{text} {sign} 1", lambda steps: SIGNS[sign](value(steps), 1)
    (a, first), (b, second) = condition(dice, depth - 1), condition(dice, depth - 1)
    if kind == "not":
        return f"not ({a})", lambda steps: not first(steps)
    join = all if kind == "and" else any
    return f"({a}) {kind} ({b})", lambda steps: join([first(steps), second(steps)])


def check(episodes, truth, seed):
    dice = random.Random(seed)
    for _ in range(40):
        order = dice.choices(range(len(episodes)), k=dice.randint(1, len(episodes)))
        chosen, expected = episodes[order], [truth[at] for at in order]
        text, value = of_episode(dice)
        np.testing.assert_allclose(chosen.values(text), list(map(value, expected)), err_msg=text)
        text, holds = condition(dice)
        assert list(chosen.where(text)) == [episodes[at] for at in order if holds(truth[at])], text


@pytest.fixture(autouse=True, params=[7, 1 << 16], ids=["small blocks", "one block"])
def block_size(request, monkeypatch):
    monkeypatch.setattr("recordkit.reading.query.scopes._BLOCK_STEPS", request.param)
    monkeypatch.setattr("recordkit.store.index._ROWS_AT_ONCE", request.param)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"envs": 1},
        {"autoreset": "same_step"},
        {"compress": ["observation"]},
        {"episode_envs": [2, 0]},
    ],
    ids=str,
)
def test_one_shard(tmp_path, options):
    check(*record_random(tmp_path, len(str(options)), **options), seed=str(options))


def test_several_shards_of_which_one_lacks_a_key(tmp_path):
    first, truth = record_random(tmp_path / "a", 1)
    second, more = record_random(tmp_path / "b", 2, autoreset="same_step", info_keys=[])
    more = [[{k: v for k, v in s.items() if k != "next/extra"} for s in steps] for steps in more]
    check(Recording.join([first, second]), truth + more, seed=0)


@pytest.mark.parametrize(
    "options", [{"skip": 3}, {"keep": Keep.best(4)}], ids=["thinned", "packed"]
)
def test_selective_recordings(tmp_path, options, monkeypatch):
    """Here the truth is what each episode gives when it is read alone."""
    monkeypatch.setattr(f"{__name__}.ONE", ["action[0]", "next/reward", "observation[0]"])
    env = wrap(Painted([2, 7, 5]), TensorDictRecorder(tmp_path, **options))
    run(env, 30), env.close()
    episodes = open_recording(tmp_path)

    def steps_of(episode):
        keys = ["observation", "action", "next/observation", "next/reward"]
        for at, number in enumerate(episode.steps):
            has = [key for key in keys if episode.present(key)[at]]
            yield {k: np.ravel(episode.read(k, at)).tolist() for k in has} | {"number": number}

    check(episodes, [list(steps_of(episode)) for episode in episodes], seed=1)
