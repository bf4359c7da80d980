"""Runs the code in a page of the manual."""

import re
import shlex

from tests.support.processes import ROOT, cli, python, python_with_torchrl


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def recipe(heading, language="python"):
    """The code of this language under one heading of the recipes page."""
    sections = (ROOT / "docs/recipes.md").read_text().split("\n## ")
    [section] = [section for section in sections if section.startswith(f"{heading}\n")]
    return "\n".join(blocks(section, language))


def run_page(page, folder):
    """Its Python blocks run in order as one script, and then its ``recordkit`` commands."""
    text = page.read_text()
    source = "\n".join(blocks(text, "python"))
    # The README's code stays a whole start from nothing, with its imports in their own order.
    is_warm = "from torchrl" in source and page.name != "README.md"
    (python_with_torchrl if is_warm else python)(source, folder)
    for line in re.findall(r"(?m)^recordkit (?!view|demo)(.*)", "".join(blocks(text, "sh"))):
        result = cli(*shlex.split(line, comments=True), cwd=folder)
        assert result.returncode == 0, (line, result.stderr)


def read_with_numpy(shard):
    """By the reader on the format page."""
    [source], scope = blocks((ROOT / "docs/format.md").read_text(), "python"), {}
    exec(source, scope)
    return list(scope["read_shard"](shard))
