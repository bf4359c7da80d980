"""Merged rows of statistics, against the same statistics of the episodes themselves."""

import numpy as np
import pytest

from recordkit.loggers.records import Series
from recordkit.loggers.wandb import Thinner


def test_merged_windows_give_the_statistics_of_all_their_episodes():
    returns = np.random.default_rng(0).normal(size=100).cumsum()
    windows = np.split(returns, [1, 70, 75])
    measures = {"return": np.mean, "return_min": np.min, "return_max": np.max}
    measures |= {"return_std": np.std, "episodes": len}
    values = {f"t/{name}": list(map(measure, windows)) for name, measure in measures.items()}
    [merged] = Thinner(1, 0).add(Series(values, [1, 2, 3, 4]))
    assert merged.steps == [4]
    for name, measure in measures.items():
        assert merged.values[f"t/{name}"] == [pytest.approx(measure(returns))]


def test_a_nan_hides_no_extreme():
    [merged] = Thinner(1, 0).add(Series({"x": [1, np.nan, 9]}, [1, 2, 3]))
    assert (merged.values["x_min"], merged.values["x_max"]) == ([1], [9])
    assert np.isnan(merged.values["x"]).all()
