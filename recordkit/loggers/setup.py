"""Decides where a run lives and whether this process writes it."""

from __future__ import annotations

import os
import sys
import uuid
from datetime import datetime
from pathlib import Path
from typing import Any

from recordkit._util.names import safe_stem
from recordkit.errors import InputError, one_of


def generate_exp_name(model_name: str, experiment_name: str) -> str:
    """A unique name that sorts by time and is valid on every system."""
    stem = safe_stem(f"{model_name}_{experiment_name}".replace("/", "-")).partition("~")[0]
    return f"{stem[:80]}_{datetime.now():%Y-%m-%d_%H-%M-%S}_{uuid.uuid4().hex[:6]}"


def rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    # torchrun sets these before the process group exists.
    number = os.environ.get("RANK", "")
    return int(number) if number.isdecimal() and "WORLD_SIZE" in os.environ else 0


def choose_run(log_dir: Path, exp_name: Any, if_exists: str) -> tuple[str, Path, bool]:
    """The run's name, its folder, and whether it is being resumed."""
    one_of("if_exists", if_exists, ("resume", "error", "new"))
    if not isinstance(exp_name, str) or not exp_name:
        raise InputError(f"exp_name must be a non-empty string, got {exp_name!r}.")
    name, count = exp_name, 1
    while True:
        path = log_dir / safe_stem(name)
        if if_exists == "resume":
            return (
                name,
                path,
                path.is_dir() and any(not e.name.startswith(".") for e in path.iterdir()),
            )
        try:
            path.mkdir(parents=True)  # Claimed at once, in case several jobs start together.
        except FileExistsError:
            if if_exists == "error":
                raise FileExistsError(
                    f"The run {path} exists. Choose another name, or pass if_exists='resume' or "
                    "'new'."
                ) from None
            count += 1
            name = f"{exp_name}_{count}"
        else:
            return name, path, False


class Nothing:
    """Stands in for the SDK's run on ranks that don't write. It accepts any call."""

    def __getattr__(self, name: str) -> Nothing:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        return None
