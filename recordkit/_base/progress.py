"""A progress bar, shown only to a person: in a terminal or a notebook."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[float, float | None], None]]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    is_hidden = not (console.is_terminal or console.is_jupyter)
    with Progress(console=console, transient=True, disable=is_hidden, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
