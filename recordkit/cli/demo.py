"""``demo``."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from recordkit._base.names import shell_command
from recordkit.cli.inspect import ls
from recordkit.loggers.csv import CSVLogger
from recordkit.runs.run import open_run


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
