"""``export``, ``import`` and ``plot``."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from recordkit._base.dtypes import Array
from recordkit._base.names import printable
from recordkit._base.progress import progress_bar
from recordkit.cli import shared
from recordkit.cli.shared import Best, Env, Ids, SizeOption, StateOption, Where, Worst
from recordkit.errors import InputError, one_of
from recordkit.formats import exporting as exports
from recordkit.formats.drafts import check_target, drafting
from recordkit.formats.importing import import_dataset
from recordkit.reading.recording import Recording, sorted_by

Output = Annotated[Path, typer.Option("--output", "-o", help="The file or folder to write.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
Compress = Annotated[
    list[str] | None,
    typer.Option(help="A key to compress, or KEY=video, which is lossy. May be repeated."),
]
Crf = Annotated[float | None, typer.Option(help="That video's quality, from 1 (best) to 51.")]
Keys = Annotated[list[str] | None, typer.Option(help="A key to keep, as a/b. May be repeated.")]
Fps = Annotated[float | None, typer.Option(help="The steps a second, where they are not known.")]
AllowPickle = Annotated[
    bool, typer.Option("--allow-pickle", help="Read .pkl files, which can run code.")
]


def _compress(texts: list[str] | None) -> list[str] | dict[str, str] | None:
    """The argument ``compress`` that the options ``--compress`` stand for."""
    ways = {
        text.removesuffix("=video"): "video" if text.endswith("=video") else "zstd"
        for text in texts or ()
    }
    return ways if any(text.endswith("=video") for text in texts or ()) else texts or None


def _pairs(texts: list[str] | None, usage: str) -> list[tuple[str, str]]:
    if wrong := [text for text in texts or () if "=" not in text]:
        raise InputError(f"Write {usage}, got {wrong[0]!r}.")
    return [text.partition("=")[::2] for text in texts or ()]


def _features(texts: list[str] | None) -> dict[str, list[str]]:
    features = defaultdict(list)
    for name, key in _pairs(texts, "--feature as NAME=KEY"):
        features[name].append(key)
    return features


def export(
    paths: Annotated[list[Path], typer.Argument(help="Recordings or runs. Several are merged.")],
    output: Output,
    format: Annotated[
        str | None,
        typer.Option(
            "--format", "-f", help=f"{', '.join(exports.FORMATS)}. By default, the suffix."
        ),
    ] = None,
    where: Where = "",
    best: Best = None,
    worst: Worst = None,
    ids: Ids = None,
    sort: Annotated[
        str, typer.Option(help="A query that orders them. A minus before it descends.")
    ] = "",
    camera: Annotated[
        str | None, typer.Option(help="Which pictures, if there are several.")
    ] = None,
    overlay: Annotated[bool, typer.Option(help="Draw the step, reward and return.")] = True,
    key: Keys = None,
    compress: Compress = None,
    force: Force = False,
    size: SizeOption = None,
    env: Env = None,
    state: StateOption = None,
    crf: Crf = None,
    feature: Annotated[
        list[str] | None,
        typer.Option(help="For LeRobot, NAME=KEY. The keys of one NAME are joined, in order."),
    ] = None,
    task: Annotated[
        str | None, typer.Option(help="For LeRobot, the task where no label 'task' gives it.")
    ] = None,
    fps: Fps = None,
) -> None:
    """Write chosen episodes as video, data or a new recording."""
    episodes = shared.choose(paths, where, best, worst, ids)
    episodes = sorted_by(episodes, sort) if sort else episodes
    with progress_bar("Exporting") as progress:
        path = exports.export(
            episodes,
            output,
            format,
            force=force,
            camera=camera,
            overlay=overlay,
            keys=key or None,
            compress=_compress(compress),
            compress_crf=crf,
            features=_features(feature),
            task=task,
            fps=fps,
            progress=progress,
            size=shared.parsed_size(size),
            make_env=shared.named_env(env),
            state=shared.named_state(state),
        )
    print(f"Wrote {len(episodes):,} episode(s) to {printable(str(path))}")


def _positions(text: str) -> Iterable[int]:
    ranges = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,12})(?:-([0-9]{1,12}))?\s*", part)
        positions = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not positions:  # A range that runs backwards is empty.
            raise InputError(f"Write --episodes as positions from 0, such as 0-9,20, got {text!r}.")
        ranges.append(positions)
    return itertools.chain.from_iterable(ranges)


def import_(
    source: Annotated[Path, typer.Argument(help="A LeRobot or Minari folder, HDF5 or npz.")],
    output: Output,
    episodes: Annotated[
        str | None, typer.Option(help="Their positions from 0, such as 0-9,20. By default all.")
    ] = None,
    key: Keys = None,
    episode_length: Annotated[
        int | None, typer.Option(help="The env's time limit, where no time-outs are marked.")
    ] = None,
    fps: Fps = None,
    rename: Annotated[
        list[str] | None, typer.Option(help="OLD=NEW, such as ctrl=actions. May be repeated.")
    ] = None,
    compress: Compress = None,
    crf: Crf = None,
    allow_pickle: AllowPickle = False,
    force: Force = False,
) -> None:
    """Make a recording of a dataset in another tool's format."""
    with progress_bar("Importing") as progress:
        recording = import_dataset(
            source,
            output,
            episodes=None if episodes is None else _positions(episodes),
            keys=key or None,
            episode_length=episode_length,
            fps=fps,
            rename=dict(_pairs(rename, "--rename as OLD=NEW")),
            compress=_compress(compress) or True,
            compress_crf=crf,
            force=force,
            allow_pickle=allow_pickle,
            progress=progress,
        )
    print(f"Wrote {len(recording):,} episode(s) to {printable(str(recording.path))}")


def plot(
    kind: Annotated[
        str, typer.Argument(help="scalars, histogram, returns, actions, rewards or dataset.")
    ],
    path: Annotated[Path, typer.Argument(help="A run, a recording, or for 'dataset' any dataset.")],
    output: Output,
    name: Annotated[
        list[str] | None, typer.Option(help="Names or patterns to draw. May be repeated.")
    ] = None,
    where: Where = "",
    best: Best = None,
    worst: Worst = None,
    ids: Ids = None,
    samples: Annotated[int, typer.Option(min=2, help="Transitions in a dataset map.")] = 2000,
    seed: int = 0,
    allow_pickle: AllowPickle = False,
    force: Force = False,
    latest_only: Annotated[
        bool, typer.Option("--latest-only", help="Leave out the scalars that a restart repeated.")
    ] = False,
) -> None:
    """Draw a diagnostic into a PNG or SVG file."""
    one_of("KIND", kind, ("scalars", "histogram", "returns", "actions", "rewards", "dataset"))
    one_of("The output's suffix", output.suffix.lower(), (".png", ".svg"))
    from recordkit.analysis import charts, dataset_map

    check_target(output.absolute(), force)
    if output.is_dir():
        raise InputError(f"{output} is a folder. Name a file.")
    with progress_bar("Plotting") as progress:
        if kind == "dataset":
            figure = dataset_map.plot_dataset(
                path, samples=samples, seed=seed, allow_pickle=allow_pickle, progress=progress
            )
        elif kind == "scalars":
            figure = charts.plot_scalars(path, name, latest_only)
        elif kind == "histogram":
            figure = charts.plot_histograms(path, name)
        elif kind == "rewards":
            figure = charts.plot_reward_sources(path, name)
        else:
            episodes = shared.choose([path], where, best, worst, ids)
            if not episodes:
                raise InputError("There are no episodes to plot. Loosen the filter.")
            if kind == "returns":
                figure = charts.plot_returns(_returns_by_recording(episodes, path))
            else:
                figure = charts.plot_actions(episodes[0])
    with drafting(output.absolute(), force) as draft:
        figure.savefig(draft)
    print(f"Wrote {printable(str(output))}")


def _returns_by_recording(episodes: Recording, root: Path) -> dict[str, Array]:
    returns, root = defaultdict(list), root.expanduser().absolute()
    for episode in episodes:
        returns[episode.path].append(episode.total_reward)
    return {
        folder.name if folder == root else str(folder.relative_to(root)): np.array(values)
        for folder, values in returns.items()
    }
