"""Options and output that several commands have in common."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from recordkit._base.names import printable
from recordkit.errors import InputError
from recordkit.reading.folders import find_recordings
from recordkit.reading.recording import Recording, open_recording
from recordkit.replay.named import Named
from recordkit.replay.poses import State

PathArgument = Annotated[Path, typer.Argument(help="A recording, a run, or a folder of runs.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON for scripts.")]
Where = Annotated[str, typer.Option(help="A query, such as 'return<0 and max(action)>0.9'.")]
Best = Annotated[int | None, typer.Option(min=1, help="Only the N highest returns.")]
Worst = Annotated[int | None, typer.Option(min=1, help="Only the N lowest returns.")]
Ids = Annotated[list[str] | None, typer.Option("--id", help="An episode's id. May be repeated.")]
Env = Annotated[
    str | None,
    typer.Option("--env", help="module:function that makes the env, if the recording cannot."),
]
StateOption = Annotated[
    str | None, typer.Option("--state", help="module:name of the (get, set) that was recorded.")
]
SizeOption = Annotated[
    str | None, typer.Option("--size", help="HEIGHTxWIDTH of pictures that are drawn afterwards.")
]


def named_env(text: str | None) -> Named | None:
    return None if text is None else Named.of("--env", text)


def named_state(text: str | None) -> State | None:
    return None if text is None else (Named.of("--state", text, 0), Named.of("--state", text, 1))


def parsed_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if (match := re.fullmatch("([0-9]{1,9})(?:x([0-9]{1,9}))?", text)) is None:
        raise InputError(f"Write --size as HEIGHTxWIDTH, such as 240x320, got {text!r}.")
    return int(match[1]), int(match[2] or match[1])


def recordings_in(path: Path) -> list[Path]:
    """The recordings below ``path``, or else ``path`` itself, so that opening it says why not."""
    return find_recordings(path) or [path]


def open_together(folders: Sequence[Path]) -> dict[Path, Recording]:
    """Open recordings that know one another's names, so a label that one lacks is merely unset."""
    opened = {folder: open_recording(folder) for folder in folders}
    joined, start = Recording.join(opened.values()), 0
    for folder, recording in opened.items():
        opened[folder], start = joined[start : start + len(recording)], start + len(recording)
    return opened


def ranked_first(episodes: Recording, best: int | None, worst: int | None) -> Recording:
    if best and worst:
        raise InputError("Pass --best or --worst, not both.")
    return episodes.best(best) if best else episodes.worst(worst) if worst else episodes


def choose(
    paths: Sequence[Path], where: str, best: int | None, worst: int | None, ids: list[str] | None
) -> Recording:
    """The episodes that the options pick, of all the recordings together."""
    folders = [folder for path in paths for folder in recordings_in(path)]
    episodes = Recording.join(map(open_recording, dict.fromkeys(folders))).where(where)
    episodes = ranked_first(episodes, best, worst)
    if not ids:
        return episodes
    if unknown := [identifier for identifier in ids if identifier not in episodes]:
        raise InputError(f"No chosen episode has the id {unknown[0]!r}. `recordkit ls` lists them.")
    return Recording.join(episodes[identifier] for identifier in ids)


def require_choice(
    where: str, best: int | None, worst: int | None, ids: list[str] | None, every: bool
) -> None:
    """A command that changes a run takes all its episodes only when it is told to."""
    if not (where.strip() or best or worst or ids or every):
        raise InputError("Choose episodes with --worst, --best, --where or --id, or pass --all.")


def print_json(value: object) -> None:
    """Print strict JSON, in which NaN and infinity are null."""
    strict = json.loads(json.dumps(value), parse_constant=lambda name: None)
    print(json.dumps(strict, indent=1))


def print_table(headings: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_header=bool(headings), show_edge=False)
    for heading in headings or ():
        table.add_column(_cell(heading))
    for row in rows:
        table.add_row(*map(_cell, row))
    for column in table.columns:
        column.overflow = "fold"
    console = Console()
    console.width = console.width if console.is_terminal else 10_000
    console.print(table)


def _cell(value: object) -> Text:
    if value is None or isinstance(value, bool):
        return Text("" if value is None else str(value).lower())
    if isinstance(value, int | float):
        return Text(f"{value:,}" if isinstance(value, int) else f"{value:.6g}", justify="right")
    return Text(printable(str(value)))
