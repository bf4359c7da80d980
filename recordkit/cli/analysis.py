"""``compare`` and ``explain``."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from recordkit._base.names import printable
from recordkit.cli import shared
from recordkit.cli.shared import Json, Where, print_json, print_table
from recordkit.errors import InputError, one_of
from recordkit.reading.recording import Recording, open_recording

OneRecording = Annotated[Path, typer.Argument(help="A recording, or a run that has only one.")]
_FAILING = {"worse": ("worse",), "not-better": ("worse", "unclear")}
_FIGURES = ("on", "verdict", "difference", "interval", "p_value", "test", "means", "counts")


def _open_one(path: Path, where: str) -> Recording:
    if len(folders := shared.recordings_in(path)) > 1:
        raise InputError(f"{path} has several recordings. Name one: {', '.join(map(str, folders))}")
    return open_recording(folders[0]).where(where)


def compare(
    a: OneRecording,
    b: OneRecording,
    on: Annotated[str, typer.Option(help="A query, of which more is better.")] = "return",
    where_a: Annotated[
        str, typer.Option(help="A query that chooses among A, as 'step=5000'.")
    ] = "",
    where_b: Annotated[str, typer.Option(help="The same for B.")] = "",
    fail_if: Annotated[
        str | None, typer.Option(help="Exit with 1 if B is 'worse', or if it is 'not-better'.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Say whether the episodes of B are better than those of A."""
    from recordkit.analysis import comparison

    if fail_if is not None:
        one_of("--fail-if", fail_if, _FAILING)
    result = comparison.compare(_open_one(a, where_a), _open_one(b, where_b), on)
    if as_json:
        figures = {name: getattr(result, name) for name in (*_FIGURES, "checks")}
        print_json(figures | {"pairs": len(result.pairs)})
    else:
        print("\n".join(map(printable, repr(result).split("\n"))))
    if fail_if is not None and result.verdict in _FAILING[fail_if]:
        raise typer.Exit(1)


def explain(
    path: OneRecording,
    condition: Annotated[str, typer.Argument(help="A query, such as 'return < 100'.")],
    where: Where = "",
    as_json: Json = False,
) -> None:
    """Find what tells the episodes that meet a condition from the rest."""
    reasons = _open_one(path, where).explain(condition)
    if as_json:
        print_json([dataclasses.asdict(reason) for reason in reasons])
    elif not reasons:
        print("Nothing that sets them apart holds up on episodes that the search did not see.")
    else:
        rows = ([rule.query, f"{rule.precision:.0%}", f"{rule.recall:.0%}"] for rule in reasons)
        print_table(["reason", "precision", "recall"], rows)
        print(
            f"Tested on {reasons[0].tested:,} episodes that the search did not see, of which "
            f"{reasons[0].base_rate:.0%} meet the condition."
        )
