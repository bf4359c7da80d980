"""Builds the site into build/site, or with --notebook writes the tutorial as a notebook."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat

ROOT = Path(__file__).resolve().parent.parent
NOTEBOOK = ROOT / "examples/tutorial.ipynb"
LIVE_PAGE = """# A live episode

This is what `recordkit export RUN --worst 2 -o episode.html` writes: [one file](episode.html) that
needs nothing installed. These episodes were never filmed. Press Space, or click a plot.

<iframe src="episode.html" title="Two episodes" width="100%" height="900"></iframe>
"""


def tutorial_notebook():
    """Each Python block of the tutorial is a cell, and so is the text between two of them."""
    text = (ROOT / "docs/tutorial.md").read_text()
    text = re.sub(r" It is also \[a notebook\]\(.*?\)\.", "", text)
    parts = [part.strip() for part in re.split(r"```python\n(.*?)```", text, flags=re.DOTALL)]
    kinds = nbformat.v4.new_markdown_cell, nbformat.v4.new_code_cell
    cells = [kinds[index % 2](part, id=f"cell-{index}") for index, part in enumerate(parts) if part]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})


def reference_page():
    """It has every name in the package's stub, each from the module that defines it."""
    import recordkit.gym

    stub = (ROOT / "recordkit/__init__.pyi").read_text()
    paths = [f"{module}.{name}" for module, name in re.findall(r"from \.(\S+) import (\w+)", stub)]
    paths.sort(key=lambda path: path.rpartition(".")[2].lower())
    paths += ["sb3.Callback", *(f"gym.{name}" for name in recordkit.gym.__all__)]
    return "# Reference\n\n" + "".join(f"::: recordkit.{path}\n\n" for path in paths)


def export_episodes(output):
    import recordkit

    def hasty(observation):
        return int(observation[2] > 0)

    with tempfile.TemporaryDirectory() as folder:
        logger = recordkit.CSVLogger("pole", folder, quiet=True)
        with logger:
            episodes = recordkit.evaluate(hasty, "CartPole-v1", logger, starts=5)
        recordkit.export(episodes.worst(2), output)


def build_site():
    """The pages keep their places, so that a link works both in the repository and on the site."""
    pages = ROOT / "build/pages"
    shutil.rmtree(pages, ignore_errors=True)
    for name in ("docs", "examples"):
        shutil.copytree(ROOT / name, pages / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md"):
        shutil.copy(ROOT / name, pages)
    (pages / "docs/reference.md").write_text(reference_page())
    (pages / "docs/live.md").write_text(LIVE_PAGE)
    export_episodes(pages / "docs/episode.html")
    return subprocess.run([sys.executable, "-m", "mkdocs", "build"], cwd=ROOT).returncode


if __name__ == "__main__":
    if sys.argv[1:] == ["--notebook"]:
        nbformat.write(tutorial_notebook(), NOTEBOOK)
    else:
        sys.exit(build_site())
