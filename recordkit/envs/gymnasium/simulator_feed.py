"""The feed of a batched simulator that looks like one env: Isaac Lab, mjlab or ManiSkill."""

from __future__ import annotations

import weakref
from typing import Any

from recordkit._base.arrays import as_value
from recordkit._base.dtypes import key_name
from recordkit._base.values import is_instance
from recordkit.envs import managers
from recordkit.envs.feed import NO_INFO, Feed
from recordkit.envs.leaves import Splitter
from recordkit.envs.options import Setup
from recordkit.tape.batch import AGED
from recordkit.tape.context import EnvContext
from recordkit.tape.maker import Call, Leaf
from recordkit.tape.recorder import Recorder
from recordkit.tape.source import Source


class SimulatorFeed(Feed):
    """A feed that also reads the env's managers. It ignores the spaces, which say float32 of all.

    ``base`` is the simulator under any wrappers.
    """

    def __init__(self, recorder: Recorder, setup: Setup, source: Source, base: Any) -> None:
        splitters = (Splitter("observation", source.batch), Splitter("action", source.batch))
        super().__init__(recorder, setup, EnvContext.of(base), source, splitters)
        self._base = weakref.proxy(base)
        self._terms = terms = managers.Terms.of(base)
        if terms is not None:
            source.term_keys, source.cause_keys = terms.reward_keys, terms.cause_keys
            source.description["names"] = managers.entry_names(base)
        if is_instance(base, "mjlab.envs", "ManagerBasedRlEnv"):
            source.warns_of_terminal_frames = source.warns_of_terminal_observations = False
        # ManiSkill takes the action of a batch of one without that batch's axis.
        is_lone = source.batch == (1,)
        self._lone_action_shape = base.single_action_space.shape if is_lone else None
        self._may_be_aged = False
        # The sub-envs whose episode was given an age, until the first step after that is recorded.
        self._aged: Any = None

    def bind(self, observation: Any = None) -> None:
        source = self.source
        # Isaac Lab 3 still takes a render_mode, but draws nothing.
        if source.prefers_render and source.render is not None and source.render([0]) is None:
            source.render = None
        super().bind(observation)

    def reset(self, observation: Any, info: Any = NO_INFO, mask: Any = None) -> None:
        super().reset(observation, info, mask)
        if mask is None and hasattr(self._base, "episode_length_buf"):
            self._may_be_aged = True
            self.recorder.call_attention()

    def before_step(self) -> None:
        """To spread out time-outs, rsl_rl and some envs give the first episodes a random age."""
        super().before_step()
        self._aged = self._base.episode_length_buf != 0 if self._may_be_aged else None
        if self._may_be_aged:
            self._may_be_aged = False
            self.recorder.call_attention()

    def general_step(self, action: Any, *results: Any, **options: Any) -> None:
        shape = self._lone_action_shape
        is_lone = shape is not None and getattr(action, "shape", None) == shape
        super().general_step(as_value(action)[None] if is_lone else action, *results, **options)

    def _add_own(self, call: Call) -> None:
        if self._aged is not None:
            call.row[AGED], self._aged = self._aged, None
        if self._terms is not None:
            for key, value in self._terms.read().items():
                call.put(key, value, Leaf(self._terms.read, (key,)))

    def _info(self, info: Any, leaf: Leaf) -> Call:
        """One number for the whole batch, as in ``extras["log"]``, is no sub-env's own."""
        call = super()._info(info, leaf)
        for key in [key for key, place in call.leaves.items() if callable(place.path[-1])]:
            call.empty.append(call.leaves.pop(key).parent.parent)
            del call.row[key]
            self.recorder.inbox.warn_once_for_env(
                f"info {next((it for it in self._info_entries if it == key[: len(it)]), key)}",
                f"{key_name(key)!r} in the env's info describes the whole batch, and no one "
                "sub-env, so it is not stored. Drop it from info_keys. The terms of a reward or "
                "termination manager are stored for each sub-env without being named.",
            )
        return call
