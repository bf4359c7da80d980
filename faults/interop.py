"""Runs tests/interop, on the stacks that are too large for CI, in a virtual env of their own.

python -m faults.interop [PYTEST ARGUMENTS]

Without a GPU, ManiSkill needs a recent lavapipe, which is taken from conda-forge with micromamba
unless VK_ICD_FILENAMES names a driver already. LeRobot gets an env from there too.
"""

import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / ".venv/interop"
# Their readers and writers of files run without the old simulators that they ask for.
WITHOUT_NEEDS = ["imitation==0.3.2", "robomimic==0.3.0"]
LEROBOT_NEEDS = [
    *("datasets<5", "av<16", "draccus<0.12", "pandas<3", "huggingface-hub<2", "jsonlines"),
    *("termcolor", "einops", "safetensors", "gymnasium", "opencv-python-headless"),
]


def vulkan_driver():
    prefix = FOLDER / "lavapipe"
    if not prefix.exists():
        command = ["micromamba", "create", "-q", "-y", "-p", prefix, "-c", "conda-forge"]
        subprocess.run([*command, "mesa-lavapipe"], check=True)
    return str(next(prefix.glob("share/vulkan/icd.d/lvp_icd*.json")))


def lerobot_python():
    """LeRobot needs Python 3.12, and a torchvision that loads beside its torch."""
    prefix = FOLDER.with_name("lerobot")
    python = prefix / "bin/python"
    if not (prefix / ".ready").exists():
        command = ["micromamba", "create", "-q", "-y", "-p", prefix, "-c", "conda-forge"]
        packages = ["python=3.12", "pip", "pytorch-cpu", "torchvision=*=cpu*"]
        subprocess.run([*command, *packages], check=True)
        install = [python, "-m", "pip", "install", "-q"]
        subprocess.run([*install, "--no-deps", "lerobot==0.6.1"], check=True)
        subprocess.run([*install, *LEROBOT_NEEDS], check=True)
        (prefix / ".ready").touch()
    return str(python)


if __name__ == "__main__":
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["interop"]
    lock = (ROOT / "requirements-dev.lock").read_text().splitlines()
    torch = next(line for line in lock if line.startswith("torch=="))
    venv.create(FOLDER, with_pip=True)
    python = [str(FOLDER / "bin/python"), "-m"]
    subprocess.run([*python, "pip", "install", "-q", "-e", ROOT, torch, *wanted], check=True)
    subprocess.run([*python, "pip", "install", "-q", "--no-deps", *WITHOUT_NEEDS], check=True)
    variables = os.environ | {
        "VK_ICD_FILENAMES": os.environ.get("VK_ICD_FILENAMES") or vulkan_driver(),
        "PYTHON_WITH_LEROBOT": lerobot_python(),
    }
    tests = [*python, "pytest", "tests/interop", *sys.argv[1:]]
    sys.exit(subprocess.run(tests, cwd=ROOT, env=variables).returncode)
