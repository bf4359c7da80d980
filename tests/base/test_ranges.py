"""The ranges that ``recordkit import --episodes`` takes."""

import pytest

from recordkit import InputError
from recordkit.cli.convert import _positions


def test_a_backward_range_is_refused_and_not_left_out():
    assert list(_positions("5, 1-2,0-0")) == [5, 1, 2, 0]
    with pytest.raises(InputError, match="0-9,20"):
        _positions("5,9-3")
