"""Brax's own PPO, with the manual's recipe."""

import shutil

import pytest

from tests.support.processes import ROOT, python


@pytest.mark.parametrize(("devices", "resets_per_eval"), [(1, 0), (2, 2)])
def test_steps_and_returns_are_the_trainers_own(tmp_path, devices, resets_per_eval):
    shutil.copy(ROOT / "examples/brax_recording.py", tmp_path)
    script = (
        f"from tests.interop.brax.with_brax import compare; compare({devices}, {resets_per_eval})"
    )
    on_cpu = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    python(script, tmp_path, **on_cpu, JAX_DISABLE_MOST_OPTIMIZATIONS="1")  # It compiles sooner.
