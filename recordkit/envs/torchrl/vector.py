"""Undoes what TorchRL does to a vector env that resets itself, such as Gymnasium's or Isaac Lab's.

Its ``VecGymEnvTransform`` puts stand-ins, zeros or NaN, in place of a terminal step's observations,
and hands on what it took out as a partial reset. Isaac Lab's own wrapper has such stand-ins too.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torchrl.envs.transforms import VecGymEnvTransform

from recordkit._base.dtypes import Key, as_key, spelled
from recordkit._base.values import is_instance
from recordkit.envs.probe import EnvTraits
from recordkit.envs.torchrl import envs, private
from recordkit.tape.source import Row, Source


@dataclass(frozen=True)
class Swap:
    """An env's ``VecGymEnvTransform``, and the keys whose true values it takes out."""

    transform: Any
    restored: frozenset[Key]

    @property
    def has_swapped(self) -> bool:
        return private.swapped_out(self.transform) is not None

    def restore(self, step: Row) -> None:
        if (taken_out := private.swapped_out(self.transform)) is not None:
            for key in self.restored:
                if (value := taken_out.get(spelled(key), None)) is not None:
                    step["next", *key] = value


def follow_swap(env: Any, recorder: Any, traits: EnvTraits, source: Source) -> Swap | None:
    """If the env has such a transform, say in ``source`` how it really resets."""
    swaps = [each for each in envs.chain(env) if isinstance(each, VecGymEnvTransform)]
    base, earlier = envs.innermost(env), envs.before(env, recorder)
    is_isaacs = is_instance(base, "isaaclab_rl.torchrl.vecenv_wrapper", "IsaacLabTorchRLWrapper")
    if not (swaps or is_isaacs) or source.announces_resets:
        return None
    readers = vars(base).get("_info_dict_reader") or ()
    of_info = {name for reader in readers for name in reader.info_spec.keys()}  # noqa: SIM118
    own = {as_key(key) for key in base.observation_spec.keys(True, True)}
    false = {key for key in own if key[0] not in of_info}
    is_swapped = any(each is swap for each in earlier for swap in swaps[:1])
    restored: set[Key] = set()
    if traits.autoreset == "next_step":  # What it took out was the terminal observation.
        source.autoreset = "next_step"
        false = restored = false if is_swapped else set()
    else:
        source.resets_early = True
        if is_swapped and ("final", "observation") in own:  # Only this one is put back.
            false.discard(("observation",))
        if is_isaacs and getattr(base.unwrapped.cfg, "compute_final_obs", False):
            false.clear()
    for transform in earlier:
        if not false.isdisjoint(map(as_key, transform.in_keys or ())):
            written = set(map(as_key, transform.out_keys or ()))
            false, restored = false | written, restored - written
    source.blanked_keys = frozenset(false - restored)
    return Swap(swaps[0], frozenset(restored)) if swaps else None
