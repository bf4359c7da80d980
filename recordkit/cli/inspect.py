"""The commands that report on recordings, and write nothing."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from recordkit._base.dtypes import Array, key_name
from recordkit._base.journal import read_lines
from recordkit._base.names import printable
from recordkit._base.progress import progress_bar
from recordkit.cli import shared
from recordkit.cli.shared import Best, Json, PathArgument, Where, Worst, print_json, print_table
from recordkit.errors import InputError, one_of, require
from recordkit.reading import verify as checks
from recordkit.reading.folders import (
    DROPPED,
    find_indexed_runs,
    find_recordings,
    home_of,
    shard_folders,
)
from recordkit.reading.recording import Recording, open_recording, sorted_by
from recordkit.replay.drawn import Drawing
from recordkit.runs.stock import open_shard
from recordkit.store.files import Folder

_HEADINGS = {
    "id": "id",
    "return": "total_reward",
    "length": "length",
    "end": "end",
    "env": "env",
    "step": "global_step",
}
OneRecording = Annotated[Path, typer.Argument(help="A recording, or a run that has only one.")]
_FAILING = {"worse": ("worse",), "not-better": ("worse", "unclear")}
_FIGURES = ("on", "verdict", "difference", "interval", "p_value", "test", "means", "counts")


def ls(
    path: PathArgument,
    where: Where = "",
    best: Best = None,
    worst: Worst = None,
    sort: Annotated[
        str | None, typer.Option(help="A field or a query; with a leading '-', descending.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=0, help="0 for all. By default 50, or all with --json.")
    ] = None,
    as_json: Json = False,
    column: Annotated[
        list[str] | None, typer.Option(help="A query to show, as 'max(action)'. May be repeated.")
    ] = None,
) -> None:
    """List episodes."""
    limit = (0 if as_json else 50) if limit is None else limit

    def table_of(recording: Recording) -> tuple[int, dict[str, Array], dict[str, Array]]:
        episodes = shared.ranked_first(recording.where(where), best, worst)
        shown = (sorted_by(episodes, sort) if sort else episodes)[: limit or None]
        table = {"id": shown.values("id")} | shown.summary(*column or ())
        return len(episodes), table, shown.labels

    recordings = shared.open_together(shared.recordings_in(path))
    listed, tables = [], {folder: table_of(recording) for folder, recording in recordings.items()}
    for folder, (count, table, labels) in tables.items():
        if as_json:
            for at, row in enumerate(_rows(table)):
                values = {name: labels[name][at] for name in labels if labels[name][at] is not None}
                listed.append({"recording": str(folder), **row, "labels": values})
            continue
        shown = len(table["id"])
        more = f", showing {shown} (--limit 0 shows all)" if shown < count else ""
        print(f"{printable(str(folder))}: {count:,} episodes{more}")
        columns = {heading: table[name] for heading, name in _HEADINGS.items()}
        columns |= {name: table[name] for name in ("success", *(column or ())) if name in table}
        columns |= {f"label.{name}": values for name, values in labels.items()}
        print_table(list(columns), (list(row.values()) for row in _rows(columns)))
    if as_json:
        print_json(listed)


def _rows(table: dict[str, Array]) -> Iterator[dict[str, object]]:
    for values in zip(*(column.tolist() for column in table.values()), strict=True):
        yield dict(zip(table, values, strict=True))


def info(path: PathArgument, as_json: Json = False) -> None:
    """Describe recordings: their size, returns, keys and provenance."""
    emptied = filter(Path.is_dir, _dropped_episodes(path))
    folders = sorted({*find_recordings(path), *emptied})
    described = [_describe(folder) for folder in folders or [path]]
    if as_json:
        print_json(described)
        return
    for recording in described:
        _print_description(recording)


def _print_description(recording: dict[str, Any]) -> None:
    header, returns = recording["provenance"], recording["return"] or {}
    ends = "".join(f", {count:,} {end}" for end, count in recording["ends"].items())
    created, versions = header.get("created"), header.get("versions", {})
    lines = {
        "episodes": f"{recording['episodes']:,}{ends}",
        "steps": f"{recording['steps']:,}" + (" (thinned)" if recording["thinned"] else ""),
        "return": ", ".join(f"{name} {value:.6g}" for name, value in returns.items()),
        "size": f"{recording['bytes'] / 1e6:,.2f} MB in {recording['shards']} shard(s)",
        "dropped": recording["dropped"] and f"{recording['dropped']:,} episodes",
        "env": header.get("env"),
        "rate": f"{header['fps']:g} steps a second" if header.get("fps") else "unknown",
        "created": created and f"{datetime.fromisoformat(created).astimezone():%c}",
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "metadata": header.get("metadata"),
    }
    print(printable(recording["recording"]))
    print_table(None, ([name, value] for name, value in lines.items() if value))
    print()
    rows = []
    for name, key in recording["keys"].items():
        dtype = key["dtype"] + " (changes)" * ("changes" in key)
        rows.append([name, dtype, key["shape"], key["encoding"] + " (lossy)" * ("lossy" in key)])
    print_table(["key", "dtype", "shape", "encoding"], rows)


def _dropped_episodes(run: Path) -> Counter[Path]:
    """How many episodes ``prune`` and budgets have dropped from each of a run's recordings."""
    counts = Counter[Path]()
    for entry in read_lines(run / DROPPED):
        if "episodes" in entry:
            counts[(run / str(entry.get("path"))).parent] += entry["episodes"]
    return counts


def _describe(folder: Path) -> dict[str, Any]:
    recording = open_recording(folder)
    summary = recording.summary()
    every_shard = list(filter(None, map(open_shard, shard_folders(recording.path))))
    shards = [shard for shard in every_shard if shard.header]
    returns, spread = summary["total_reward"], None
    if len(returns):
        with np.errstate(all="ignore"):
            spread = {name: float(getattr(returns, name)()) for name in ("min", "mean", "max")}
    return {
        "recording": str(folder),
        "episodes": len(recording),
        "steps": int(summary["length"].sum()),
        "ends": dict(Counter(summary["end"].tolist())),
        "return": spread,
        "thinned": any(shard.header.get("skip", 1) != 1 for shard in shards),
        "shards": len(every_shard),
        "dropped": _dropped_episodes(home_of(folder.absolute()))[folder.absolute()],
        "bytes": Folder(folder).size(),
        "keys": {
            key_name(key): {"dtype": form.dtype, "shape": [*form.shape], "encoding": form.encoding}
            | ({"lossy": True} if form.encoding == "video" else {})
            | ({"changes": True} if key in shard.changing_keys else {})
            for shard in shards
            for (table, key), form in sorted(shard.columns.items())
            if table != "ends" and key in shard.schema
        },
        "provenance": shards[0].header if shards else {},
    }


def verify(path: PathArgument, as_json: Json = False) -> None:
    """Check every committed byte, and that no clip is gone. Damage gives the exit code 1."""
    reports, runs = {}, find_indexed_runs(path)
    for folder in find_recordings(path) if runs else shared.recordings_in(path):
        with progress_bar("Verifying") as progress:
            reports[folder] = checks.verify(folder, progress)
    has_recordings = bool(reports)
    for run in runs:
        if (missing := checks.missing_files(run)) or not has_recordings:
            reports.setdefault(run, checks.Report(str(run))).damage += missing
    if as_json:
        print_json(
            [dataclasses.asdict(report) | {"ok": not report.damage} for report in reports.values()]
        )
    else:
        for report in reports.values():
            _print_report(report)
    raise typer.Exit(int(any(report.damage for report in reports.values())))


def _print_report(report: checks.Report) -> None:
    verdict = "DAMAGED" if report.damage else "ok"
    print(
        f"{printable(report.path)}: {verdict}, {report.episodes:,} episodes, "
        f"{report.checked_bytes:,} bytes"
    )
    for line in report.damage:
        print(f"  {printable(line)}")
    for name in report.unclosed:
        print(f"  {printable(name)} is still being written, or its writer was killed")


def view(
    path: PathArgument,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="By default 8765, or a free one.")
    ] = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Its traffic is not encrypted.")
    ] = "127.0.0.1",
    browser: Annotated[bool, typer.Option(help="Open the page.")] = True,
    camera: Annotated[
        str | None, typer.Option(help="MuJoCo's camera for episodes that are drawn afterwards.")
    ] = None,
    env: shared.Env = None,
    state: shared.StateOption = None,
    edit: Annotated[bool, typer.Option("--edit", help="Let the page label episodes.")] = False,
) -> None:
    """Browse episodes, clips and curves in a local page."""
    require("starlette", "viewer")
    require("uvicorn", "viewer")
    from recordkit.viewer.routes import Routes
    from recordkit.viewer.server import serve

    make_env, get_and_set = shared.named_env(env), shared.named_state(state)

    def new_drawing(viewpoint: str) -> Drawing:
        return Drawing(viewpoint or camera, make_env, get_and_set, at_once=2)

    options = {"camera": camera, "env": env, "state": state}
    flags = [f"--{name}={value}" for name, value in options.items() if value]
    serve(path, Routes(path, new_drawing, flags, may_edit=edit), host, port, opens_browser=browser)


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
