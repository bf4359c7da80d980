"""The commands that make or change a run."""

from __future__ import annotations

import os
import re
import shutil
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from recordkit._base.names import printable, shell_command
from recordkit._base.progress import progress_bar
from recordkit.analysis import film as filming
from recordkit.cli import shared
from recordkit.cli.inspect import ls
from recordkit.cli.shared import Best, Env, Ids, PathArgument, SizeOption, StateOption, Where, Worst
from recordkit.errors import InputError
from recordkit.loggers.csv import CSVLogger
from recordkit.reading.folders import find_indexed_runs, find_recordings, home_of, shard_folders
from recordkit.reading.query.syntax import named_literal
from recordkit.runs import pruning
from recordkit.runs.run import open_run
from recordkit.runs.stock import open_shard


def demo(
    folder: Annotated[Path, typer.Argument(help="Where to put the run.")] = Path("runs"),
    episodes: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    """Record a few CartPole episodes. It needs no display, FFmpeg or account."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    print("Loading TorchRL...", flush=True)
    import torch
    from torchrl.envs import GymEnv

    from recordkit.envs.one_line import record

    def wobbly(observation: torch.Tensor) -> torch.Tensor:
        """Pushes toward the pole's lean, with noise that differs from episode to episode."""
        lean = observation[2:] @ torch.tensor([1.0, 0.4]) + noise * torch.randn(())
        return (lean > 0).long()

    with CSVLogger("demo", folder, if_exists="new", quiet=True) as logger:
        env = GymEnv("CartPole-v1", render_mode="rgb_array", categorical_action_encoding=True)
        names = {"observation": ["x", "speed", "angle", "spin"], "action": ["left", "right"]}
        env = record(env, logger, tag="cartpole", when=None, names=names)
        env.set_seed(0)
        torch.manual_seed(0)
        for number in range(episodes):
            noise = 1.5 / (1 + number)
            steps = len(env.rollout(300, wobbly))
            print(f"Episode {number + 1} of {episodes}: {steps} steps", flush=True)
        env.close()
    print(f"\nThe clips are in {logger.run_dir / 'videos'}")
    for _, clip in open_run(logger.run_dir).clips("cartpole"):
        print(f"  {clip.path.name}  {clip.info['frames']} frames")
    print()
    ls(logger.run_dir)
    program = Path(sys.argv[0])
    command = "recordkit" if shutil.which("recordkit") or program.stem != "recordkit" else program
    view = shell_command(command, "view", logger.run_dir)
    print(f"\nTo see why a pole fell, click Open worst on this page:\n  {view}")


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
