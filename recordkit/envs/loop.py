"""``LoopRecorder``, which records any env from the user's own loop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from recordkit._base.arrays import as_value
from recordkit.envs.autoreset import Resetting
from recordkit.envs.controls import GroupControls
from recordkit.envs.feed import NO_INFO, Feed
from recordkit.envs.leaves import SpaceLeaves, ValueLeaves, as_flags, own_copy
from recordkit.envs.parts import Parts
from recordkit.envs.rendering import one_picture
from recordkit.envs.rollouts import RolloutFeed
from recordkit.envs.tracking import EnvTracker
from recordkit.errors import InputError, whole_number
from recordkit.loggers.foreign import LoggerOrFolder
from recordkit.simulation.spaces import spaces_description
from recordkit.tape.source import Source
from recordkit.tape.tape import Tape


class LoopRecorder(GroupControls):
    """A recorder for any env that your own loop calls. It writes the run folder of ``record``.

    Call it after the env, with what the env returned: numpy arrays, torch tensors on any device,
    JAX arrays, or dicts of them. Each call copies its values, so the env may reuse them. An error
    from the background is raised at the end of a call, once that call's values are safe.

    Args:
        folder: the run's folder, or a logger.
        num_envs: the length of every value's first axis. By default there is one env, and no such
            axis.
        autoreset: what the env does when an episode ends. ``"none"``: it waits for a reset.
            ``"same_step"``: it resets within that step, and returns the next episode's first
            observation. ``"next_step"``: its next step is the reset. By default it is taken to
            wait, with a warning if the steps show otherwise.
        observation_space, action_space: Gymnasium's, of one sub-env, for the recording's header.
        tag, **options: as for ``record``. ``fps`` is also stored as the env's speed.
    """

    def __init__(
        self,
        folder: LoggerOrFolder,
        num_envs: int | None = None,
        autoreset: str | None = None,
        *,
        tag: str = "train",
        observation_space: Any = None,
        action_space: Any = None,
        **options: Any,
    ) -> None:
        batch = () if num_envs is None else (whole_number("num_envs", num_envs),)
        self._parts = Parts(folder, tag, options | {"autoreset": autoreset})
        self._group = self._parts.group(warns_of_no_pictures=False)
        self._group.check_envs(batch)
        given = {"observation": observation_space, "action": action_space}
        spaces = [{} if v is None else SpaceLeaves(k, v).spaces for k, v in given.items()]
        self._source = Source(
            batch,
            may_lack_terminal=autoreset == "same_step",
            fps=options.get("fps") and options["fps"] * options.get("skip", 1),
            prefers_render=self._parts.prefers_render,
            track=lambda state: EnvTracker((), batch, state),
            description=spaces_description(*spaces),
        )
        self._tape = Tape.of(self)
        self._tape.source = self._source
        self._feed: Feed | RolloutFeed | None = None
        self._frame: Any = None

    def reset(
        self,
        observation: Any,
        mask: Any = None,
        *,
        info: Mapping[str, Any] | None = None,
        frame: Any = None,
    ) -> None:
        """Record a reset, after the env has done it. One that it does by itself needs no call.

        Args:
            observation: of all sub-envs, also those that were not reset.
            mask: a flag for each sub-env, if only some were reset.
            info: the env's info, of which the entries in ``info_keys`` are stored.
            frame: a picture to film, one for each sub-env, or a function that gives them.
        """
        if mask is not None:
            mask = as_flags("mask", mask, self._source.batch, may_be_numbers=False)
        with self._call(frame) as feed:
            feed.before_reset(mask)
            feed.reset(observation, info or NO_INFO, mask)

    def step(
        self,
        action: Any,
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any = False,
        final_observation: Any = None,
        frame: Any = None,
        *,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        """Record one step, after the env has taken it.

        Args:
            action: what the env was given.
            observation, reward: what it returned.
            terminated, truncated: a flag for each sub-env, or one for all.
            final_observation: in same-step mode, the observations from before the reset. Only those
                of the sub-envs that are done count. Without it, these are marked missing.
            frame: a picture to film, or one for each sub-env. It is not stored with the episode.
                Pass a function, such as ``env.render``, and it is called only when a clip is due.
            info: the env's info, of which the entries in ``info_keys`` are stored.
        """
        batch, info = self._source.batch, info or NO_INFO
        flags = as_flags("terminated", terminated, batch)
        flags = (flags, as_flags("truncated", truncated, batch, beside=flags))
        if final_observation is not None and self._parts.options.autoreset in ("none", "next_step"):
            raise InputError(
                "final_observation is for an env that resets within its step. Drop it, or pass "
                "autoreset='same_step'."
            )
        with self._call(frame) as feed:
            feed.before_step(action)
            feed.step(observation, reward, *flags, info, final_observation, info.get("final_info"))

    def add(self, rollout: Mapping[str, Any]) -> None:
        """Record many steps at once, as ``jax.lax.scan`` or a rollout buffer has them.

        Args:
            rollout: values of shape ``[T, N, ...]``, or ``[T, ...]`` for one env: ``observation``,
                ``action`` and any of the policy's own, and under ``"next"`` the ``observation``,
                ``reward``, and ``done`` or ``terminated`` and ``truncated``. An episode goes on
                from one rollout into the next if its observation does.
        """
        if not isinstance(self._feed, RolloutFeed):
            self._feed = RolloutFeed(self._group, self._tape, self._source, self._parts)
        with self._tape.holding_news():
            self._feed.add(rollout)
        self._tape.deliver()

    @contextmanager
    def _call(self, frame: Any) -> Iterator[Feed]:
        feed = self._feed_for(has_frame=frame is not None)
        self._frame = frame
        try:
            with self._tape.holding_news():
                yield feed
        except BaseException:
            self._group.give_up_lead()
            raise
        finally:
            self._frame = None
        # The next call comes after the env's, which may have written over this observation.
        is_needed = self._group.has_trigger or self._group.members[0].paused
        feed.observation = own_copy(feed.observation) if is_needed else None
        if self._tape.has_news:
            self._tape.deliver()

    def _feed_for(self, has_frame: bool) -> Feed:
        feed, parts, batch = self._feed, self._parts, self._source.batch
        if has_frame and self._source.render is None:
            self._source = replace(self._source, render=self._render)
            if isinstance(feed, Feed):
                feed.start_rendering(self._render)
        if not isinstance(feed, Feed):
            leaves = ValueLeaves("observation", batch), ValueLeaves("action", batch)
            resetting = Resetting(parts.options.autoreset)
            feed = Feed(self._group, self._tape, self._source, leaves, resetting, parts.info_keys)
            self._feed = feed
        return feed

    def _render(self, envs: Sequence[int]) -> Any:
        drawn = self._frame() if callable(self._frame) else self._frame
        if drawn is None:
            return []
        if not self._source.batch:
            return [one_picture(drawn)]
        is_listed = isinstance(drawn, list | tuple)
        return [one_picture(drawn[index]) for index in envs] if is_listed else as_value(drawn)

    def close(self) -> None:
        """Deliver everything. It is also done at exit."""
        self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
