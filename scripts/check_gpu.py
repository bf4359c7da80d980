"""Exits with a message unless this Python can run ``make gpu``. It installs nothing."""

import re
import sys
from importlib import metadata
from pathlib import Path

# What the CUDA tests and the benchmark import besides recordkit's own dependencies.
TOOLS = ["hypothesis", "psutil", "pytest"]


def missing_packages() -> list[str]:
    import tomllib

    settings = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
    required = [re.split(r"[^\w.-]", line)[0] for line in settings["project"]["dependencies"]]
    return [name for name in required + TOOLS if not any(metadata.distributions(name=name))]


def problems() -> list[str]:
    if sys.version_info < (3, 11):  # noqa: UP036 - the machine's own Python may be older.
        return ["It is older than Python 3.11."]
    missing = missing_packages()
    messages = []
    if missing:
        messages.append(f"It lacks {', '.join(missing)}. Install them, or add them to PYTHONPATH.")
    if "torch" not in missing:
        import torch

        if not torch.cuda.is_available():
            build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
            messages.append(f"Its torch {torch.__version__}, built {build}, finds no CUDA device.")
    return messages


if __name__ == "__main__":
    if messages := problems():
        heading = f"make gpu cannot run with {sys.executable}:"
        advice = "On a machine with an NVIDIA GPU, name its Python: make gpu PYTHON=/path/to/python"
        sys.exit("\n  ".join([heading, *messages]) + f"\n{advice}")
