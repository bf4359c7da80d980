"""What a type checker says of a user's program."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

# Each line that must be an error ends with the error's code.
PROGRAM = """
from pathlib import Path
from typing import assert_type

import recordkit
from recordkit import Every, Keep, LoopRecorder, record


class Maze:
    def solve(self) -> int:
        return 0


env = Maze()
assert_type(record(env, "runs/a"), Maze)
assert_type(recordkit.record(env, Path("runs/a"), video=False).solve(), int)
record(env, recordkit.CSVLogger("a"), tag="eval", autoreset="same_step", stats=True, fps=30)
record(env, "a", episode_keys=("observation", "action"), info_keys=["success", ("log", "x")])
record(env, "a", when=Every.seconds(60), envs=range(4), episode_envs=[0], size=(64, 64))
record(env, "a", keep=Keep.best(3), lookback=100, trigger="nonfinite", global_step="latest")
record(env, "a", episode_trigger=lambda number: number % 2 == 0, overlay=False, skip=2)
record(env, "a", compress={"pixels": "video"}, max_bytes=10**9, on_full="drop_oldest")
LoopRecorder("a", 8, "next_step", video=False, names={"action": ["left", "right"]})

record(env, "a", vidoe=False)  # call-arg
record(env, "a", video="no")  # arg-type
record(env, "a", lookback="100")  # arg-type
record(env, "a", autoreset="samestep")  # arg-type
record(env, "a", on_full="drop")  # arg-type
record(env, 3)  # arg-type
record(env, "a").slove()  # attr-defined
LoopRecorder("a", vidoe=False)  # call-arg
LoopRecorder("a", episodes=1.5)  # arg-type
"""
# The large libraries take minutes to check, and none of these options has a type of theirs.
CONFIG = """
[mypy]
strict = True
follow_imports = silent
[mypy-torch.*,torchrl.*,tensordict.*,gymnasium.*,matplotlib.*,pandas.*,pyarrow.*,wandb.*,mlflow.*,trackio.*,ray.*,tensorboard.*,minari.*,jax.*]
follow_imports = skip
follow_imports_for_stubs = True
"""


@pytest.mark.slow
def test_mypy_catches_wrong_options_and_the_env_keeps_its_type(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(CONFIG)
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "program.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    errors = re.findall(r"^program.py:(\d+): error: .*\[([\w-]+)\]$", checked.stdout, re.MULTILINE)
    lines = enumerate(PROGRAM.splitlines(), 1)
    expected = [(str(number), line.partition("  # ")[2]) for number, line in lines if "#" in line]
    assert errors == expected, checked.stdout + checked.stderr
    assert 'Unexpected keyword argument "vidoe" for "record"' in checked.stdout
