"""Queries are exact on large whole numbers, and consistent on rounded floats and on text."""

import itertools
import operator

import numpy as np
import pytest

from recordkit import InputError, Recording
from recordkit.reading.query import step_in_question
from recordkit.reading.query.syntax import literal
from tests.support.forms import write
from tests.support.processes import cli

BIG = 2**60
SIGNS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
SIGNS |= {"=": operator.eq, "!=": operator.ne}


def recorded(folder, *episodes, **options):
    """Each episode is a dict of lists, with a value for each step."""
    counts = [len(next(iter(episode.values()))) for episode in episodes]
    observations = [{"observation": [np.zeros(1)] * (count + 1)} for count in counts]
    return write(folder, list(map(operator.or_, observations, episodes)), **options)


def numbers(episodes, query):
    return episodes.where(query).values("number").tolist()


@pytest.mark.parametrize("block", [1, 1 << 16])
@pytest.mark.parametrize(("dtype", "base"), [("int64", BIG), ("int64", -BIG), ("uint64", 2**63)])
def test_large_whole_numbers_are_as_in_python(tmp_path, monkeypatch, dtype, base, block):
    monkeypatch.setattr("recordkit.reading.query.scopes._BLOCK_STEPS", block)
    rows = [[base + 1] * 3, [base] * 3, [3, base + 2, base + 1], [base + 1, base + 2, 0], [1, 2, 3]]
    observations = ({"x": np.array(row, dtype), "all": np.array([row] * 3, dtype)} for row in rows)
    episodes = recorded(tmp_path, *observations)
    for episode, row in zip(episodes, rows, strict=True):
        episode.label(seed=row[0])
    functions = {
        "min(x)": min,
        "max(x)": max,
        "sum(x)": sum,
        "first(x)": lambda row: row[0],
        "last(x)": lambda row: row[-1],
        "seed": lambda row: row[0],
        "last(max(all))": max,
        "first(sum(all))": sum,
        "max(abs(x - 1) + 1)": lambda row: max(abs(x - 1) + 1 for x in row),
        "-min(-x * 1)": max,
        "max(x - seed) + seed": max,
    }
    for query, function in functions.items():
        expected = list(map(function, rows))
        assert episodes.values(query).tolist() == expected, query
        order = sorted(range(5), key=expected.__getitem__)
        assert episodes.sort(query).values("number").tolist() == order, query
        for sign, test in SIGNS.items():
            matching = [at for at in range(5) if test(expected[at], base + 1)]
            assert numbers(episodes, f"{query} {sign} {base + 1}") == matching, (query, sign)
    assert numbers(episodes, f"any(x = {base + 2})") == [2, 3]
    assert numbers(episodes, f"mean(x) = {base + 1}") == [0]
    assert numbers(episodes, "min(x) < mean(x) < max(x) and mean(x) = max(mean(all))") == [2, 3, 4]
    assert step_in_question(episodes[3]._places, "max(abs(x))") == (1 if base > 0 else 0)


def test_a_large_number_that_some_episodes_lack(tmp_path):
    episodes = recorded(tmp_path, {"x": np.int64([BIG + 1])}, {"y": [1]}, {"x": np.int64([BIG])})
    episodes[0].label(hash=2**70 + 1), episodes[2].label(hash=2**70)
    for query, base in (("max(x)", BIG), ("last(x)", BIG), ("mean(x)", BIG), ("hash", 2**70)):
        assert episodes.values(query).tolist() == [base + 1, None, base]
        assert episodes.sort(query).values("number").tolist() == [1, 2, 0]
        assert numbers(episodes, f"{query} > {base}") == [0]


@pytest.mark.parametrize("number", [0.1, 0.3, 0.7, -0.3])
def test_every_way_to_ask_finds_a_rounded_float_equal(tmp_path, number):
    """Episodes of three precisions are in one selection."""
    parts = [
        recorded(tmp_path / dtype, {"x": np.full((7, 3), number, dtype)})
        for dtype in ("float16", "float32", "float64")
    ]
    episodes = Recording.join(parts)
    episodes.label(limit=number)
    queries = ["min(x)", "max(x)", "mean(x)", "first(x[0])", "last(mean(x))", "max(x * 1)"]
    for query, other, (sign, test) in itertools.product(queries, (number, "limit"), SIGNS.items()):
        for text in (f"{query} {sign} {other}", f"{other} - {query} {sign} 0"):
            assert episodes.values(text).tolist() == [test(0, 0)] * 3, text
    assert len(episodes.where(f"all(x = {number}) and all(x + {-number} = 0)")) == 3


def test_a_mean_is_never_past_a_limit_that_no_value_passes(tmp_path):
    near = np.float32(0.3) + np.arange(-1, 2, dtype=np.float32) * np.spacing(np.float32(0.3))
    rows = list(itertools.combinations_with_replacement(near, 4))
    episodes = recorded(tmp_path, *({"x": np.array(row)} for row in rows))
    assert numbers(episodes, "max(x) > 0.3") == [n for n, row in enumerate(rows) if near[2] in row]
    assert not episodes.where("mean(x) > 0.3 and not max(x) > 0.3")
    assert not episodes.where("mean(x) < 0.3 and not min(x) < 0.3")
    assert 0 in numbers(episodes, "mean(x) < 0.3") and 14 in numbers(episodes, "mean(x) > 0.3")


def test_a_return_is_compared_as_its_rewards_are(tmp_path):
    episodes = recorded(tmp_path, {"reward": np.float32([[0.3]])}, {"reward": np.float32([[0.4]])})
    for query in ("return", "sum(next/reward)", "max(next/reward)"):
        assert numbers(episodes, f"{query} > 0.3") == [1]


def test_a_word_that_names_a_label_or_a_key_means_that(tmp_path):
    steps = ({"said": ["cat", word], "shown": ["cat", "dog"]} for word in ("dog", "fox", "dog"))
    episodes = recorded(tmp_path, *steps, header={"metadata": {"target": "dog"}})
    for episode, guess, answer in zip(
        episodes, ["cat", "dog", "good"], ["cat", "cat", "end"], strict=True
    ):
        episode.label(guess=guess, answer=answer, good=True)
    assert numbers(episodes, "guess != answer") == [1, 2]
    assert numbers(episodes, "guess = answer") == [0]
    assert numbers(episodes, "guess = target") == numbers(episodes, "any(said != shown)") == [1]
    assert numbers(episodes, "guess = good") == numbers(episodes, "answer = end") == [2]
    episodes[2].label(guess="answer")
    with pytest.raises(InputError, match="Write `answer` for the name, or 'answer' for the text"):
        episodes[:1].where("guess = answer")
    assert numbers(episodes, "guess = `answer`") == [0]
    assert numbers(episodes, "guess = 'answer'") == [2]


def test_a_typed_label_reads_back_as_it_was_typed():
    for text in ["1.10", "007", "1e3", "1,000", "1_000", "+5", "-0", ".5", "0.1234567890123456789"]:
        assert literal(text) == text
    for number in [1.1, 7, -3, 0, 2.0, 1e-05, BIG + 1]:
        assert literal(str(number)) == number and type(literal(str(number))) is type(number)


def test_labels_that_spell_numbers_are_found_as_typed(tmp_path):
    episodes = recorded(tmp_path, *[{"x": [0]}] * 3)
    for number, typed in enumerate(
        [("v=1.10", "run=007", "lr=1e-4"), ("v=1.1", "run=7", "lr=0.01"), ("v=-0.50", "lr=3e-5")]
    ):
        assert cli("label", tmp_path, "--where", f"number={number}", *typed).returncode == 0
    assert episodes[0].labels == {"v": "1.10", "run": "007", "lr": "1e-4"}
    for query, expected in [
        ("v = 1.10", [0]),
        ("1.10 != v", [1, 2]),
        ("v = 1.1", [1]),
        ("v = -0.50", [2]),
        ("run = 007", [0]),
        ("run = 7", [1]),
        ("lr < 0.001", [0, 2]),
        ("lr * 100 = 1", [1]),
        ("lr = 0.010", [1]),
    ]:
        assert numbers(episodes, query) == expected, query
    assert not episodes[1:].where("v = 1.10")
    assert episodes.sort("lr").values("number").tolist() == [2, 0, 1]
