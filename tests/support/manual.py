"""Runs the code in a page of the manual."""

import re
import shlex

from tests.support.processes import ROOT, cli, python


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
    python("\n".join(blocks(text, "python")), folder)
    for line in re.findall(r"(?m)^recordkit (?!view|demo)(.*)", "".join(blocks(text, "sh"))):
        result = cli(*shlex.split(line, comments=True), cwd=folder)
        assert result.returncode == 0, (line, result.stderr)


def read_with_numpy(shard):
    """By the reader on the format page."""
    [source], scope = blocks((ROOT / "docs/format.md").read_text(), "python"), {}
    exec(source, scope)
    return list(scope["read_shard"](shard))
