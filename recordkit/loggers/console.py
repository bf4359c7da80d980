"""A logger that prints to the terminal."""

from __future__ import annotations

import os
from pathlib import Path
from typing import IO, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from recordkit._base.names import printable
from recordkit._base.values import flatten
from recordkit.loggers.base import Logger
from recordkit.loggers.steps import Point
from recordkit.runs.histogram import Histogram


class ConsoleLogger(Logger):
    """A logger that prints an aligned table for each call, plain when piped.

    The table is rounded, and ``run_dir`` has every value in full.

    Args:
        exp_name: the run's name. With the default one, each logger takes a new numbered folder.
        log_dir: the folder that holds the run's folder.
        file: where to print. By default the standard output.
        options: the other arguments of :class:`Logger`.
    """

    def __init__(
        self,
        exp_name: str = "console",
        log_dir: str | os.PathLike[str] = "console_logs",
        *,
        file: IO[str] | None = None,
        **options: Any,
    ) -> None:
        self._console = Console(file=file, highlight=False)
        options.setdefault("quiet", True)
        if exp_name == "console":  # Unrelated programs share this name.
            options["if_exists"] = options.get("if_exists") or "new"
        super().__init__(exp_name, log_dir, **options)

    def _print_table(self, heading: str, rows: list[tuple[str, str]]) -> None:
        rows = [(printable(name), printable(value)) for name, value in rows]
        if self._console.is_terminal:
            table = Table(heading, "", box=box.SIMPLE_HEAD, pad_edge=False)
            table.columns[0].overflow, table.columns[1].justify = "fold", "right"
            for name, value in rows:
                table.add_row(Text(name, "cyan"), Text(value))
            self._console.print(table)
            return
        left, right = (max((len(row[side]) for row in rows), default=0) for side in (0, 1))
        lines = [f"  {name:<{left}}  {value:>{right}}" for name, value in rows]
        print(heading, *lines, sep="\n", file=self._console.file, flush=True)

    def write_scalars(self, points: list[Point]) -> None:
        by_step: dict[int, list[tuple[str, str]]] = {}
        for name, value, step in points:
            by_step.setdefault(step, []).append((name, _rounded(value)))
        for step, rows in by_step.items():
            self._print_table(f"step {step}", rows)

    def write_histogram(self, name: str, histogram: Histogram, step: int) -> None:
        self._print_table(f"step {step}", [(name, repr(histogram))])

    def write_file(self, kind: str, name: str, path: Path, step: int) -> None:
        self._print_table(f"step {step}", [(name, str(path))])

    def write_text(self, name: str, text: str, step: int) -> None:
        self._print_table(f"step {step}", [(name, text)])

    def write_hparams(self, hparams: dict[str, Any]) -> None:
        rows = [(name, str(value)) for name, value in flatten(hparams, "/").items()]
        self._print_table("hparams", rows)


def _rounded(value: float) -> str:
    return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.6g}"
