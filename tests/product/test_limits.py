"""Input past each limit. ``make fuzz`` runs the same with a clock."""

import subprocess
import sys

from tests.support.processes import ROOT


def test_each_gets_our_own_error_under_a_memory_cap():
    command = [sys.executable, "-m", "faults.limits", "--untimed"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
