"""``LoopRecorder``, which records any env from the user's own loop."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, Unpack

import numpy as np

from recordkit._base.arrays import as_numpy, as_value, device_of
from recordkit._base.values import is_instance
from recordkit.envs.controls import EnvControls
from recordkit.envs.feed import Feed
from recordkit.envs.keywords import RunOptions
from recordkit.envs.leaves import Splitter, as_flags, check_flags, value_leaves
from recordkit.envs.options import run_setup
from recordkit.envs.rendering import one_picture
from recordkit.envs.rollouts import RolloutFeed
from recordkit.errors import InputError, whole_number
from recordkit.loggers.foreign import LoggerOrFolder
from recordkit.replay.spaces import spaces_description
from recordkit.replay.tracking import LocalTracker
from recordkit.tape.context import EnvContext
from recordkit.tape.source import AUTORESET_ADVICE, Autoreset, Source

_STEP_PARAMETERS = "action, observation, reward, terminated, truncated"


class LoopRecorder(EnvControls):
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
            observation. ``"next_step"``: its next step is the reset. Without it, the first
            step that could mean two things is refused: one after an end with no ``reset()``.
        observation_space, action_space: Gymnasium's, of one sub-env, for the recording's header.
        tag, **options: as for ``record``. ``fps`` is also stored as the env's speed.
    """

    def __init__(
        self,
        folder: LoggerOrFolder,
        num_envs: int | None = None,
        autoreset: Autoreset | None = None,
        *,
        tag: str = "train",
        observation_space: Any = None,
        action_space: Any = None,
        **options: Unpack[RunOptions],
    ) -> None:
        batch = () if num_envs is None else (whole_number("num_envs", num_envs),)
        self._setup = setup = run_setup(folder, tag, autoreset, options)
        self._recorder = setup.make_recorder()
        self._recorder.check_envs(batch)
        self._recorder.holds_news = True
        self._spaces = {"observation": observation_space, "action": action_space}
        spaces = [splitter.spaces for splitter in self._splitters(batch)]
        fps = options.get("fps")
        self._source = Source(
            batch,
            autoreset=autoreset,
            may_lack_final=True,
            fps=fps and fps * options.get("skip", 1),
            prefers_render=setup.prefers_render,
            track=lambda state, replay: LocalTracker((), batch, state, replay),
            description=spaces_description(*spaces),
        )
        self._context = EnvContext.of(self)
        self._context.source = self._source
        self._feed: Feed | RolloutFeed | None = None
        # The frame of the call that is being recorded. It shows the env after that call.
        self._frame: Any = None

    def _splitters(self, batch: tuple[int, ...]) -> tuple[Splitter, Splitter]:
        observations, actions = (Splitter(kind, batch, it) for kind, it in self._spaces.items())
        return observations, actions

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
            info: the env's info, as for ``step``.
            frame: a picture to film, one for each sub-env, or a function that gives them.
        """
        _refuse_tracers("reset", "observation, mask", observation, mask)
        if mask is not None:
            mask = as_flags("mask", mask, self._source.batch, may_be_numbers=False)
        feed = self._feed_for(frame)
        try:
            feed.before_reset(mask)
            self._frame = frame
            feed.reset(observation, info, mask)
        finally:
            self._frame = None
        if self._context.has_news:
            self._context.deliver()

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
        mask: Any = None,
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
            info: the env's info. Its success, its reward terms and ``info_keys`` are stored.
            mask: a flag for each sub-env, if the step counts for only some, as in an evaluation
                that waits for the slowest. Each of the others must be reset before it counts again.
        """
        recorder = self._recorder
        if mask is not None:
            mask = self._partial_mask(mask)
        is_plain = (
            mask is None
            and recorder.ready_at == recorder.clock.steps
            and (frame is None or self._source.render is not None)
            and (recorder.done is False or recorder.source.autoreset or self._has_no_end())
            and recorder.made_step(
                action, observation, reward, terminated, truncated, info, final_observation
            )
        )
        if not is_plain:
            step = (action, observation, reward, terminated, truncated, info, final_observation)
            self._general_step(step, frame, mask)
        elif recorder.keeps_observation:
            self._feed.hold(observation)  # type: ignore[union-attr]

    def _has_no_end(self) -> bool:
        return not np.count_nonzero(as_numpy(as_value(self._recorder.done)))

    def _partial_mask(self, mask: Any) -> Any:
        """The mask as bools, or None if it can be seen to leave no sub-env out."""
        _refuse_tracers("step", _STEP_PARAMETERS, mask)
        if self._setup.autoreset is None:
            raise InputError(f"A step with a mask needs autoreset=. {AUTORESET_ADVICE}")
        mask = as_flags("mask", mask, self._source.batch, may_be_numbers=False).reshape(-1)
        return None if device_of(mask) is None and mask.all() else mask

    def _general_step(self, step: tuple[Any, ...], frame: Any, mask: Any) -> None:
        *_, terminated, truncated, _, final_observation = step
        recorder, batch = self._recorder, self._source.batch
        _refuse_tracers("step", _STEP_PARAMETERS, *step[:5])
        check_flags("terminated", terminated, batch)
        check_flags("truncated", truncated, batch)
        if final_observation is not None and self._setup.autoreset in ("none", "next_step"):
            raise InputError(
                "final_observation is for an env that resets within its step. Drop it, or pass "
                "autoreset='same_step'."
            )
        try:
            feed = self._feed_for(frame)
            if feed.source.autoreset is None and final_observation is None:
                self._refuse_if_unclear(terminated)
            feed.before_step()
            self._frame = frame
            if mask is None:
                feed.step(*step)
            else:
                feed.general_step(*step, active=mask)
        except BaseException:
            recorder.has_raised = True
            raise
        finally:
            self._frame = None
        if self._context.has_news:
            self._context.deliver()

    def _refuse_if_unclear(self, terminated: Any) -> None:
        """Nothing has said how the env resets, so each end must be followed by ``reset()``."""
        if self._source.batch and device_of(terminated) is not None:
            raise InputError(
                "These flags are on a device, where the recorder cannot see an episode end "
                f"without making the env wait. {AUTORESET_ADVICE}"
            )
        if self._recorder.done is not False and not self._has_no_end():
            raise InputError(
                "This step follows the end of an episode with no reset() between, so it may be a "
                f"reset or a step of either episode. It is not recorded. {AUTORESET_ADVICE}"
            )

    def add(self, rollout: Mapping[str, Any]) -> None:
        """Record many steps at once, as ``jax.lax.scan`` or a rollout buffer has them.

        Args:
            rollout: values of shape ``[T, N, ...]``, or ``[T, ...]`` for one env: ``observation``,
                ``action`` and any of the policy's own, and under ``"next"`` the ``observation``,
                ``reward``, and ``done`` or ``terminated`` and ``truncated``. An episode goes on
                from one rollout into the next if its observation does. If any episode ends in it,
                the recorder must have been given ``autoreset``.
        """
        _refuse_tracers("add", "rollout", rollout)
        if not isinstance(self._feed, RolloutFeed):
            self._recorder.call_attention()
            self._feed = RolloutFeed(self._recorder, self._setup, self._context, self._source)
        self._feed.add(rollout)
        self._context.deliver()

    def _feed_for(self, frame: Any) -> Feed:
        """The feed of single steps, which renders from the first call that has a ``frame``."""
        feed = self._feed
        if not isinstance(feed, Feed):
            splitters, source = self._splitters(self._source.batch), replace(self._source)
            feed = self._feed = Feed(self._recorder, self._setup, self._context, source, splitters)
            feed.warns_if_unfilmed = feed.may_hold_observation = False
        if frame is not None and self._source.render is None:
            self._source.render = self._render
            feed.start_rendering(self._render)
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
        self._close_recorder()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _refuse_tracers(method: str, parameters: str, *arguments: Any) -> None:
    """A function that JAX traces runs once, on placeholders that have no values to record."""
    if "jax" not in sys.modules:
        return
    leaves = (leaf for argument in arguments for leaf in value_leaves(argument))
    if any(is_instance(value, "jax.core", "Tracer") for _, value in leaves):
        raise InputError(
            f"{method}() was called inside jax.jit, vmap or scan, where arrays have no values yet. "
            "Have JAX call it when they do: "
            f"jax.experimental.io_callback(recorder.{method}, None, {parameters}, ordered=True). "
            "Then call jax.effects_barrier() before close(). For a vmap over seeds, see "
            "docs/recipes.md."
        )
