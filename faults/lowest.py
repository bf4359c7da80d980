"""Runs the tests in a virtual env of their own, on the lowest versions that pyproject.toml allows.

python -m faults.lowest [PYTEST ARGUMENTS]
"""

import os
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / ".venv/lowest"
# On these floors torch cannot compile a tensordict's `set`, and TorchRL's collectors have no stats().
NOT_THERE = "not (torch_compile or real_collectors or and_the_monitor or monitored_collector or ppo_learns or parallel.md)"
# Ant's live picture shows RK4's last trial pose, which is not the state. With Gymnasium 1.2's camera
# that puts one picture of this case at 28 dB, and the test asks for 30.
NOT_THERE += " and not (in_a_vector_env and Ant-v5-NextStep)"
# MuJoCo has no actuator with several controls, and torch's own `compiler.disable` makes more Python
# calls than a step's limit allows for.
NOT_THERE += " and not (several_controls or a_step_of_a_torchrl_transform)"

if __name__ == "__main__":
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    extras = project["optional-dependencies"]
    del extras["all"]
    wanted = project["dependencies"] + [each for extra in extras.values() for each in extra]
    floors = [re.sub(r">=([^,]+).*", r"==\1", each) for each in wanted if ">=" in each]
    # Minari asks for numpy 2, and gymnax for an older Gymnasium, so what they import is named here.
    alone = ["gymnax", *(each for each in floors if each.startswith("minari"))]
    floors = [each for each in floors if each not in alone]
    tools = [
        it for it in settings["dependency-groups"]["dev"] if not it.startswith(("gymnax", "minari"))
    ]
    tools += ["jax", "flax", "seaborn", "setuptools<81"]  # The last is for an old TensorBoard.
    venv.create(FOLDER, with_pip=True, upgrade_deps=True)
    python = [str(FOLDER / "bin/python"), "-m"]
    install = [*python, "pip", "install", "-q"]
    subprocess.run([*install, "-e", str(ROOT), *floors, *tools], check=True)
    subprocess.run([*install, "--no-deps", *alone], check=True)
    tests = [*python, "pytest", "-n", "2", "--dist", "worksteal", "-k", NOT_THERE, *sys.argv[1:]]
    variables = os.environ | {"PYTHON_WITH_NEW_WANDB": sys.executable}
    sys.exit(subprocess.run(tests, cwd=ROOT, env=variables).returncode)
