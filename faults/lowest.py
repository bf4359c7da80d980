"""Runs the tests in a new virtual env, on the lowest versions that pyproject.toml allows.

python -m faults.lowest [PYTEST ARGUMENTS]
"""

import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parent.parent

if __name__ == "__main__":
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    wanted = project["dependencies"] + [
        each for extra in project["optional-dependencies"].values() for each in extra
    ]
    floors = [re.sub(r">=([^,]+).*", r"==\1", each) for each in wanted if ">=" in each]
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        python = [str(Path(folder, "bin/python")), "-m"]
        packages = ["-e", f"{ROOT}[all]", *floors, *settings["dependency-groups"]["dev"]]
        subprocess.run([*python, "pip", "install", "-q", *packages], check=True)
        sys.exit(subprocess.run([*python, "pytest", "-n", "2", *sys.argv[1:]], cwd=ROOT).returncode)
