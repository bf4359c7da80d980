"""Runs tests/interop, on the stacks and trainers that are too large for CI.

python -m faults.interop [GROUP ...] [PYTEST OPTIONS]

Each folder there is a group with a virtual env of its own, since their pins disagree. A group lists
its packages in requirements.txt, and in without-dependencies.txt those that pip takes --no-deps.

Without a GPU, ManiSkill needs a recent lavapipe, which is taken from conda-forge with micromamba
unless VK_ICD_FILENAMES names a driver already. LeRobot gets an env from there too.
"""

import os
import subprocess
import sys
import venv
from itertools import takewhile
from pathlib import Path

ROOT = Path(__file__).parent.parent
TESTS = ROOT / "tests/interop"
ENVS = ROOT / ".venv"
GROUPS = sorted(path.parent.name for path in TESTS.glob("*/requirements.txt"))
LEROBOT_NEEDS = [
    *("datasets<5", "av<16", "draccus<0.12", "pandas<3", "huggingface-hub<2", "jsonlines"),
    *("termcolor", "einops", "safetensors", "gymnasium", "opencv-python-headless"),
]


def vulkan_driver():
    prefix = ENVS / "lavapipe"
    if not prefix.exists():
        command = ["micromamba", "create", "-q", "-y", "-p", prefix, "-c", "conda-forge"]
        subprocess.run([*command, "mesa-lavapipe"], check=True)
    return str(next(prefix.glob("share/vulkan/icd.d/lvp_icd*.json")))


def lerobot_python():
    """LeRobot needs Python 3.12, and a torchvision that loads beside its torch."""
    prefix = ENVS / "lerobot"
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


def python_of(group):
    """The Python of a group's virtual env, which is installed again when its lists change."""
    folder = ENVS / "interop" / group
    python, ready = folder / "bin/python", folder / ".ready"
    needed, bare = TESTS / group / "requirements.txt", TESTS / group / "without-dependencies.txt"
    lists = "".join(
        path.read_text() for path in (needed, bare, ROOT / "pyproject.toml") if path.exists()
    )
    if not ready.exists() or ready.read_text() != lists:
        lock = (ROOT / "requirements-dev.lock").read_text().splitlines()
        torch = next(line for line in lock if line.startswith("torch=="))
        venv.create(folder, with_pip=True)
        install = [python, "-m", "pip", "install", "-q"]
        for_tests = ["hypothesis", "pytest", "pytest-timeout"]
        subprocess.run([*install, "-e", ROOT, torch, *for_tests, "-r", needed], check=True)
        if bare.exists():
            options = ["--no-deps", "--ignore-requires-python"]
            subprocess.run([*install, *options, "-r", bare], check=True)
        ready.write_text(lists)
    return str(python)


def passes(group, options):
    variables = dict(os.environ)
    if group == "stacks":
        variables["VK_ICD_FILENAMES"] = os.environ.get("VK_ICD_FILENAMES") or vulkan_driver()
        variables["PYTHON_WITH_LEROBOT"] = lerobot_python()
    command = [python_of(group), "-m", "pytest", TESTS / group, *options]
    return subprocess.run(command, cwd=ROOT, env=variables).returncode == 0


if __name__ == "__main__":
    chosen = list(takewhile(lambda word: not word.startswith("-"), sys.argv[1:]))
    if unknown := set(chosen) - set(GROUPS):
        sys.exit(
            f"There is no group {', '.join(sorted(unknown))}. Choose from {', '.join(GROUPS)}."
        )
    failed = [group for group in chosen or GROUPS if not passes(group, sys.argv[1 + len(chosen) :])]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
