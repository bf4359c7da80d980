"""The commands that change a run: ``label``, ``film``, ``prune`` and ``sync``."""

from __future__ import annotations

import re
import time
from pathlib import Path
from typing import Annotated

import typer

from recordkit._base.names import printable
from recordkit._base.progress import progress_bar
from recordkit.analysis import film as filming
from recordkit.cli import shared
from recordkit.cli.shared import Best, Env, Ids, PathArgument, SizeOption, StateOption, Where, Worst
from recordkit.errors import InputError
from recordkit.reading.folders import find_indexed_runs, find_recordings, home_of, shard_folders
from recordkit.reading.query.syntax import named_literal
from recordkit.runs import pruning
from recordkit.runs.stock import open_shard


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


def film(
    path: PathArgument,
    where: Where = "",
    best: Best = None,
    worst: Worst = None,
    ids: Ids = None,
    every: Annotated[bool, typer.Option("--all", help="Film every episode.")] = False,
    size: SizeOption = None,
    camera: Annotated[
        str | None, typer.Option(help="The name or number of one of MuJoCo's cameras, or 'free'.")
    ] = None,
    overlay: Annotated[bool, typer.Option(help="Draw the step, reward and return.")] = True,
    env: Env = None,
    state: StateOption = None,
) -> None:
    """Draw chosen episodes afterwards, and add their clips to the run."""
    shared.require_choice(where, best, worst, ids, every)
    make_env, get_and_set = shared.named_env(env), shared.named_state(state)
    height_and_width = shared.parsed_size(size)
    episodes = shared.choose([path], where, best, worst, ids)
    if not len(episodes):
        raise InputError("There are no episodes to film. Loosen the filter.")
    with progress_bar("Drawing") as progress:
        clips = filming.film(
            episodes,
            size=height_and_width,
            camera=camera,
            overlay=overlay,
            make_env=make_env,
            state=get_and_set,
            progress=progress,
        )
    for episode, clip in zip(episodes, clips, strict=True):
        print(printable(f"{episode.id} (return {episode.total_reward:.6g}): {clip}"))


_BYTES = {"": 1, "b": 1} | {
    f"{prefix}{end}": (1024 if "i" in end else 1000) ** power
    for power, prefix in enumerate("kmgt", 1)
    for end in ("", "b", "ib")
}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def _amount(option: str, text: str, units: dict[str, int], example: str) -> float:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?(?:e\d\d?)?) ?([a-z]*)", text.strip().lower())
    if match is None or match[2] not in units:
        raise InputError(f"Write {option} as in {example}; got {text!r}.")
    return float(match[1]) * units[match[2]]


def prune(
    path: PathArgument,
    max_bytes: Annotated[
        str | None, typer.Option(help="Delete the oldest until each run fits, as in 10GB.")
    ] = None,
    older_than: Annotated[str | None, typer.Option(help="An age, as in 12h or 7d.")] = None,
    where: Where = "",
    spare: Annotated[
        bool, typer.Option(help="Keep flight recordings and labelled episodes.")
    ] = True,
    yes: Annotated[bool, typer.Option("--yes", help="Delete. Without it, only show.")] = False,
) -> None:
    """Delete the episodes and clips that meet all the conditions given."""
    if max_bytes is None and older_than is None and not where.strip():
        raise InputError("Say what to delete, with --max-bytes, --older-than or --where.")
    size = None if max_bytes is None else int(_amount("--max-bytes", max_bytes, _BYTES, "10GB"))
    age = None if older_than is None else _amount("--older-than", older_than, _SECONDS, "7d")
    rule = pruning.Rule(size, None if age is None else time.time() - age, where, spare)
    plans = _plans(path.absolute(), rule)
    rows = []
    for plan in plans:
        megabytes = round(plan.nbytes / 1e6, 2), round(plan.total_bytes / 1e6, 2)
        rows.append([str(plan.home), plan.episodes, len(plan.clips), *megabytes])
    shared.print_table(["in", "episodes", "clips", "MB", "of MB"], rows)
    if spared := sum(plan.spared for plan in plans):
        print(f"{spared:,} labelled or flight episode(s) stay. --no-spare deletes them too.")
    if in_use := sum(plan.in_use for plan in plans):
        print(f"{in_use:,} episode(s) stay, because their shards are still being written.")
    if yes:
        print(f"Deleted {sum(map(pruning.carry_out, plans)) / 1e6:,.2f} MB.")
    else:
        print("Nothing was deleted. To delete this, add --yes.")


def _plans(path: Path, rule: pruning.Rule) -> list[pruning.Plan]:
    recordings = find_recordings(path)
    homes = dict.fromkeys([*map(home_of, recordings), *find_indexed_runs(path)])
    if not homes:
        shard_folders(path)  # Its error says what the path is.
    folders = (folder for recording in recordings for folder in shard_folders(recording))
    known = list(filter(None, map(open_shard, folders))) if rule.where.strip() else []
    return [
        pruning.plan(home, rule, only, known)
        for home in homes
        for only in ([None] if home.is_relative_to(path) else recordings)
    ]


def sync(
    run: Annotated[Path, typer.Argument(help="The folder of a W&B, MLflow or Trackio run.")],
    tracking_uri: Annotated[
        str | None, typer.Option(help="The server's address, if it has moved or has a password.")
    ] = None,
) -> None:
    """Send what a run could not send to its server. No value is doubled."""
    from recordkit.loggers.sync import sync as send

    print(printable(send(run.absolute(), tracking_uri)))
