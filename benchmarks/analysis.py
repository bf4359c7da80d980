"""How often ``compare`` and ``explain`` are wrong, in seeded simulations, and what ``explain`` costs.

python -m benchmarks.analysis [errors] [power] [causes] [shuffled] [cost]
"""

from benchmarks.harness import report, scratch, timed  # isort: skip

import sys
import tracemalloc

import numpy as np

from recordkit.analysis.inference import difference
from tests.support.outcomes import CAUSES, f1, planted

BAD = "return < 0"


def successes(random, count, gain):
    """Policies that succeed 70% of the time and ``gain`` more, and disagree on 14% of the starts."""
    gained, lost = (0.14 + gain) / 2, (0.14 - gain) / 2
    kind = random.choice(4, count, p=[gained, lost, 0.7 - lost, 0.3 - gained])
    return np.isin(kind, (1, 2)) * 1.0, np.isin(kind, (0, 2)) * 1.0, gain


def skewed(random, count, gain):
    """Log-normal returns, of which half the variance is the start's. b's are larger by a factor."""
    start, *own = random.normal(0, 0.5**0.5, (3, count))
    return np.exp(start + own[0]), (1 + 5 * gain) * np.exp(start + own[1]), 5 * gain * np.exp(0.5)


def errors():
    for kind, trials in ((successes, 2000), (skewed, 400)):
        for count in (20, 100, 500):
            random, called, missed = np.random.default_rng(count), 0, 0
            for _ in range(trials):
                called += difference(*kind(random, count, 0)[:2], is_paired=True).is_clear
                a, b, truth = kind(random, count, 0.1)
                low, high = difference(a, b, is_paired=True).interval
                missed += not low <= truth <= high
            figures = (
                f"equal policies called different {called / trials:.1%}, "
                f"intervals that miss {missed / trials:.1%}, in {trials} trials"
            )
            is_met = max(called, missed) / trials <= 0.05 + 2 * (0.05 * 0.95 / trials) ** 0.5
            report(f"{kind.__name__}, {count} pairs", figures, "about 5% at most", is_met)


def power():
    random = np.random.default_rng(0)
    found = [difference(*successes(random, 130, 0.1)[:2], is_paired=True) for _ in range(4000)]
    share = np.mean([it.is_clear and it.mean > 0 for it in found])
    report("80% told from 70% in 130 pairs", f"{share:.1%} of trials", "80%", share >= 0.8)


def causes():
    for name, is_bad in CAUSES.items():
        with scratch() as folder:
            sets = [planted(f"{folder}/{seed}", is_bad, seed=seed) for seed in range(6)]
            scores = [f1(sets[0], episodes.explain(BAD)[0], BAD) for episodes in sets[1:]]
        figures = f"F1 on new episodes, at worst of {len(scores)}: {min(scores):.2f}"
        report(f"A planted cause: {name}", figures, "0.9", min(scores) >= 0.9)


def shuffled(trials=200):
    with scratch() as folder:
        episodes, random, explained = (
            planted(folder, CAUSES["a start"]),
            np.random.default_rng(0),
            0,
        )
        for trial in range(trials):
            chosen = episodes[np.sort(random.permutation(1000)[: (100, 200, 400, 1000)[trial % 4]])]
            chosen.label(drawn=False), chosen[random.random(len(chosen)) < 0.3].label(drawn=True)
            explained += bool(chosen.explain("drawn"))
    figures = f"explained in {explained} of {trials} trials, of 100 to 1,000 episodes"
    report("Shuffled outcomes", figures, "5% at most", explained <= 0.05 * trials)


def cost():
    with scratch() as folder:
        episodes = planted(folder, CAUSES["two at once"], count=10_000, steps=200)
        seconds = timed(lambda: episodes.explain(BAD))
        tracemalloc.start()
        episodes.explain(BAD)
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
    figures, is_met = f"{seconds:.1f} s and {peak:.0f} MB", seconds < 10 and peak < 500
    report("explain on 10,000 episodes of 200 steps", figures, "10 s and 500 MB", is_met)


if __name__ == "__main__":
    measures = {it.__name__: it for it in (errors, power, causes, shuffled, cost)}
    for name in sys.argv[1:] or measures:
        measures[name]()
