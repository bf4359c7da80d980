"""Wrote the shard beside it, from the values that ``tests/store/test_forms.py`` expects of it."""

from pathlib import Path

from tests.support.forms import GOLDEN, write

if __name__ == "__main__":
    header = {"dtypes": {"observation": "float32", "reward": "float32"}}
    write(Path(__file__).parent, GOLDEN, header=header, compress=["packed"])
