"""``ls``, ``info``, ``verify`` and ``view``."""

from __future__ import annotations

import dataclasses
from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from recordkit._util.dtypes import key_name
from recordkit._util.names import printable
from recordkit.cli import shared
from recordkit.cli.shared import Best, Json, PathArgument, Where, Worst, print_json, print_table
from recordkit.errors import require
from recordkit.reading import verify as checks
from recordkit.reading.episode import Episode, open_recording
from recordkit.reading.query import field_named
from recordkit.reading.recording import FIELDS
from recordkit.store.writer import Folder


def ls(
    path: PathArgument,
    where: Where = "",
    best: Best = None,
    worst: Worst = None,
    sort: Annotated[
        str | None, typer.Option(help="A field; with a leading '-', descending.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=0, help="0 for all. By default 50, or all with --json.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List episodes."""
    listed = []
    limit = (0 if as_json else 50) if limit is None else limit
    for folder in shared.recordings_in(path):
        episodes = shared.choose(folder, where, best, worst)
        if sort:
            episodes = episodes.sort(field_named(sort.lstrip("-")), reverse=sort.startswith("-"))
        shown = episodes[: limit or None]
        if as_json:
            listed += [{"recording": str(folder), **_fields(episode)} for episode in shown]
            continue
        more = f", showing {len(shown)} (--limit 0 shows all)" if len(shown) < len(episodes) else ""
        print(f"{printable(str(folder))}: {len(episodes):,} episodes{more}")
        print_table(
            ["id", "return", "length", "end", "env", "step"],
            ([e.id, e.total_reward, e.length, e.end, e.env, e.global_step] for e in shown),
        )
    if as_json:
        print_json(listed)


def _fields(episode: Episode) -> dict[str, Any]:
    return {name: getattr(episode, name) for name in ("id", *FIELDS)}


def info(path: PathArgument, as_json: Json = False) -> None:
    """Describe recordings: their size, returns, keys and provenance."""
    described = [_describe(folder) for folder in shared.recordings_in(path)]
    if as_json:
        print_json(described)
        return
    for each in described:
        header, returns = each["provenance"], each["return"]
        print(printable(each["recording"]))
        facts = {
            "episodes": f"{each['episodes']:,}"
            + "".join(f", {n:,} {end}" for end, n in each["ends"].items()),
            "steps": f"{each['steps']:,}" + (" (thinned)" if each["thinned"] else ""),
            "return": returns
            and ", ".join(f"{name} {value:.6g}" for name, value in returns.items()),
            "size": f"{each['bytes'] / 1e6:,.2f} MB in {each['shards']} shard(s)",
            "env": header.get("env"),
            "created": header.get("created")
            and f"{datetime.fromisoformat(header['created']).astimezone():%c}",
            "versions": ", ".join(
                f"{name} {it}" for name, it in header.get("versions", {}).items()
            ),
            "metadata": header.get("metadata"),
        }
        print_table(None, ([name, value] for name, value in facts.items() if value))
        print()
        print_table(
            ["key", "dtype", "shape", "encoding"],
            ([k, *v.values()] for k, v in each["keys"].items()),
        )


def _describe(folder: Path) -> dict[str, Any]:
    recording = open_recording(folder)
    summary, shards = recording.summary(), [shard for shard in recording._shards if shard.header]
    returns = summary["total_reward"]
    with np.errstate(all="ignore"):
        spread = (
            {f.__name__: float(f(returns)) for f in (np.min, np.mean, np.max)}
            if len(returns)
            else None
        )
    return {
        "recording": str(folder),
        "episodes": len(recording),
        "steps": int(summary["length"].sum()),
        "ends": dict(Counter(summary["end"].tolist())),
        "return": spread,
        "thinned": any(shard.header.get("skip", 1) != 1 for shard in shards),
        "shards": len(recording._shards),
        "bytes": Folder(folder).size(),
        "keys": {
            key_name(key): {"dtype": it.dtype, "shape": list(it.shape), "encoding": it.encoding}
            for shard in shards
            for (table, key), it in sorted(shard.columns.items())
            if table != "ends"
        },
        "provenance": shards[0].header if shards else {},
    }


def verify(path: PathArgument, as_json: Json = False) -> None:
    """Check every committed byte. The exit code is 1 if anything is damaged."""
    reports = []
    for folder in shared.recordings_in(path):
        with shared.progress_bar("Verifying") as progress:
            reports.append(checks.verify(folder, progress))
    if as_json:
        print_json([dataclasses.asdict(report) | {"ok": not report.damage} for report in reports])
    for report in () if as_json else reports:
        verdict = "DAMAGED" if report.damage else "ok"
        print(
            f"{printable(report.path)}: {verdict}, {report.episodes:,} episodes, "
            f"{report.checked_bytes:,} bytes"
        )
        for line in report.damage:
            print(f"  {printable(line)}")
        for name in report.unclosed:
            print(f"  {printable(name)} is still being written, or its writer was killed")
    raise typer.Exit(int(any(report.damage for report in reports)))


def view(
    path: PathArgument,
    port: Annotated[int | None, typer.Option(help="By default 8765, or a free one.")] = None,
    host: Annotated[
        str, typer.Option(help="Anyone who can reach this address can read PATH.")
    ] = "127.0.0.1",
    browser: Annotated[bool, typer.Option(help="Open the page.")] = True,
) -> None:
    """Browse episodes, clips and curves in a local page."""
    require("starlette", "viewer")
    require("uvicorn", "viewer")
    from recordkit.viewer.server import serve

    serve(path, host, port, opens_browser=browser)
