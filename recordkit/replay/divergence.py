"""Checks a real env against a recorded episode."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from recordkit._base.arrays import as_tensor
from recordkit._base.dtypes import as_key, key_name
from recordkit.errors import InputError
from recordkit.reading.episode import Episode
from recordkit.replay.layers import is_dm_env, is_gymnasium, is_torchrl
from recordkit.replay.player import Departure, Exactness, Player
from recordkit.replay.script import Script


@dataclass(frozen=True)
class Divergence:
    """The first difference that ``find_divergence`` found between an env and an episode.

    Attributes:
        step: the index of the step.
        key: the key that differs. One without ``"next"`` means that the reset differed.
        recorded, actual: the stored value and the env's, as tensors.
    """

    step: int
    key: Any
    recorded: Any
    actual: Any

    def __str__(self) -> str:
        name = key_name(as_key(self.key))
        return (
            f"Diverges at step {self.step} in {name!r}: recorded {self.recorded}, got {self.actual}"
        )


def find_divergence(
    env: Any, episode: Episode, *, seed: int | None = None, atol: float = 0.0, rtol: float = 0.0
) -> Divergence | None:
    """Reset a real env, step it with the recorded actions, and report the first difference.

    Every number that both have is compared, and the env is never corrected. It returns None if
    nothing differs.

    Args:
        env: a single env of TorchRL, Gymnasium or dm_env.
        episode: one that is stored whole, from its reset.
        seed: to reset with. By default the env starts as the episode did, if the recording says
            how; if not, bring the env to the same point first.
        atol, rtol: the difference that is allowed, as for ``numpy.allclose``.
    """
    if episode.thinned or not episode.from_reset:
        raise InputError(f"Episode {episode.id} lacks some of its steps, so it cannot be replayed.")
    if not episode.stored_steps:
        raise InputError(f"Episode {episode.id} has no stored steps.")
    if not (is_gymnasium(env) or is_dm_env(env) or (is_torchrl(env) and not env.batch_size)):
        raise InputError("find_divergence needs a single TorchRL or Gymnasium env, not a batch.")
    script = Script(episode)
    if seed is not None:
        if is_dm_env(env):
            raise InputError("A dm_env is seeded when it is made. Drop seed=.")
        options = {name: script.start[name] for name in {"options"} & set(script.start)}
        script.start, script.pose_kind = options | {"seed": seed}, None
        # TorchRL's set_seed does a reset of its own, so the two libraries start a seed differently.
        if is_torchrl(env):
            env.set_seed(seed)
            script.start = {}
    player = Player(env, script, None, Exactness(atol, rtol))
    try:
        player.begin()
        while player.position < episode.length:
            player.step()
    except Departure as found:
        assert found.step is not None
        return Divergence(found.step, found.key, as_tensor(found.recorded), as_tensor(found.actual))
    return None
