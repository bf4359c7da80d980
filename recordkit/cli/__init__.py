"""The ``recordkit`` command.

Exit codes: 0 for success, 1 if ``verify`` found damage or ``compare --fail-if`` applies, 2 for a
mistake in the call or a path that cannot be read.
"""

from __future__ import annotations

import sys
import warnings
from typing import Any

import typer

from recordkit._base.names import printable
from recordkit.cli import convert, inspect, upkeep
from recordkit.errors import RecordkitError, RecordkitWarning

app = typer.Typer(
    help="Inspect, export and plot what recordkit has recorded.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    upkeep.demo,
    inspect.ls,
    inspect.info,
    inspect.verify,
    inspect.view,
    inspect.compare,
    inspect.explain,
    upkeep.label,
    upkeep.film,
    convert.export,
    convert.import_,
    convert.plot,
    upkeep.prune,
    upkeep.sync,
):
    app.command(command.__name__.rstrip("_"))(command)


def main() -> None:
    show = warnings.showwarning

    def show_briefly(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if issubclass(category, RecordkitWarning):
            print(f"Warning: {printable(str(message))}", file=sys.stderr)
        else:
            show(message, category, *args, **kwargs)

    warnings.showwarning = show_briefly
    try:
        app()
    except (RecordkitError, OSError, ImportError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
