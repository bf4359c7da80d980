"""Runs tests/interop, on the stacks that are too large for CI, in a virtual env of their own.

python -m faults.interop [PYTEST ARGUMENTS]

Without a GPU, ManiSkill needs a recent lavapipe, which is taken from conda-forge with micromamba
unless VK_ICD_FILENAMES names a driver already.
"""

import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / ".venv/interop"


def vulkan_driver():
    prefix = FOLDER / "lavapipe"
    if not prefix.exists():
        command = ["micromamba", "create", "-q", "-y", "-p", prefix, "-c", "conda-forge"]
        subprocess.run([*command, "mesa-lavapipe"], check=True)
    return str(next(prefix.glob("share/vulkan/icd.d/lvp_icd*.json")))


if __name__ == "__main__":
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["interop"]
    lock = (ROOT / "requirements-dev.lock").read_text().splitlines()
    torch = next(line for line in lock if line.startswith("torch=="))
    venv.create(FOLDER, with_pip=True)
    python = [str(FOLDER / "bin/python"), "-m"]
    subprocess.run([*python, "pip", "install", "-q", "-e", ROOT, torch, *wanted], check=True)
    variables = os.environ | {
        "VK_ICD_FILENAMES": os.environ.get("VK_ICD_FILENAMES") or vulkan_driver()
    }
    tests = [*python, "pytest", "tests/interop", *sys.argv[1:]]
    sys.exit(subprocess.run(tests, cwd=ROOT, env=variables).returncode)
