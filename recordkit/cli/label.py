"""``label``."""

from __future__ import annotations

from typing import Annotated

import typer

from recordkit.cli import shared
from recordkit.cli.shared import Best, Ids, PathArgument, Where, Worst
from recordkit.reading.query.syntax import named_literal


def label(
    path: PathArgument,
    labels: Annotated[
        list[str] | None,
        typer.Argument(
            help="NAME=VALUE. A number is text if it is in quotes, or written as 1.10 or 007."
        ),
    ] = None,
    where: Where = "",
    best: Best = None,
    worst: Worst = None,
    ids: Ids = None,
    every: Annotated[bool, typer.Option("--all", help="Label every episode.")] = False,
    remove: Annotated[
        list[str] | None, typer.Option(help="A label to remove. May be repeated.")
    ] = None,
) -> None:
    """Label chosen episodes. Their shards don't change."""
    changes = dict.fromkeys(remove or ()) | dict(map(named_literal, labels or ()))
    shared.require_choice(where, best, worst, ids, every)
    episodes = shared.choose([path], where, best, worst, ids)
    episodes.label(**changes)
    print(f"Labelled {len(episodes):,} episode(s)")
