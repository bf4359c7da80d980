"""Finds the files that a run's index lists, such as the clips of a recording."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from recordkit._base.journal import read_lines

INDEX, STATE, DROPPED = "index.jsonl", "run.json", "dropped.jsonl"
HPARAMS = "hparams.json"
INDEX_VERSION = 1


def stored_files(run: Path) -> dict[str, dict[str, Any]]:
    """The index's entry for each file that was logged, and has not been dropped since."""
    found = {}
    for entry in read_lines(run / INDEX):
        if "file" in entry and isinstance(entry.get("step"), int):
            found[str(entry["file"])] = entry
        elif "dropped" in entry:
            found.pop(str(entry["dropped"]), None)
    return found
