"""Options and output that several commands have in common."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from recordkit._util.names import printable
from recordkit.errors import InputError
from recordkit.reading.episode import Episode, open_recording
from recordkit.reading.query import select
from recordkit.reading.recording import Recording, find_recordings

PathArgument = Annotated[Path, typer.Argument(help="A recording, a run, or a folder of runs.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON for scripts.")]
Where = Annotated[str, typer.Option(help="Conditions, such as 'return<0 end=terminated'.")]
Best = Annotated[int | None, typer.Option(min=1, help="Only the N highest returns.")]
Worst = Annotated[int | None, typer.Option(min=1, help="Only the N lowest returns.")]


def recordings_in(path: Path) -> list[Path]:
    """With none below it, ``path`` itself, so that opening it says what is wrong."""
    return find_recordings(path) or [path]


def choose(path: Path, where: str, best: int | None, worst: int | None) -> Recording[Episode]:
    if best and worst:
        raise InputError("Pass --best or --worst, not both.")
    episodes = open_recording(path)
    episodes = episodes[select(episodes, where)]
    return episodes.best(best) if best else episodes.worst(worst) if worst else episodes


def print_json(value: Any) -> None:
    def strict(each: Any) -> Any:
        if isinstance(each, dict):
            return {key: strict(inner) for key, inner in each.items()}
        if isinstance(each, list | tuple):
            return [strict(inner) for inner in each]
        return None if isinstance(each, float) and not math.isfinite(each) else each

    print(json.dumps(strict(value), indent=1))


def print_table(headings: Sequence[str] | None, rows: Iterable[Sequence[Any]]) -> None:
    table = Table(*headings or (), box=box.SIMPLE_HEAD, show_header=bool(headings), show_edge=False)
    for row in rows:
        table.add_row(*map(_cell, row))
    for column in table.columns:
        column.overflow = "fold"
    console = Console()
    console.width = console.width if console.is_terminal else 10_000
    console.print(table)


def _cell(value: Any) -> Text:
    if isinstance(value, int | float):
        return Text(f"{value:,}" if isinstance(value, int) else f"{value:.6g}", justify="right")
    return Text(printable(str(value)))


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[float, float | None], None]]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
