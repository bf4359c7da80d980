"""``film``."""

from __future__ import annotations

from typing import Annotated

import typer

from recordkit._base.names import printable
from recordkit._base.progress import progress_bar
from recordkit.analysis import film as filming
from recordkit.cli import shared
from recordkit.cli.shared import Best, Env, Ids, PathArgument, SizeOption, StateOption, Where, Worst
from recordkit.errors import InputError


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
    options = shared.drawing_options(env, state)
    options["size"] = shared.parsed_size(size)
    episodes = shared.choose([path], where, best, worst, ids)
    if not len(episodes):
        raise InputError("There are no episodes to film. Loosen the filter.")
    with progress_bar("Drawing") as progress:
        clips = filming.film(episodes, camera=camera, overlay=overlay, progress=progress, **options)
    for episode, clip in zip(episodes, clips, strict=True):
        print(printable(f"{episode.id} (return {episode.total_reward:.6g}): {clip}"))
