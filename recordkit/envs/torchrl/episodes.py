"""``TensorDictRecorder`` and ``EpisodeStats``: episodes and statistics as TorchRL transforms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from tensordict import TensorDictBase

from recordkit.envs.options import (
    KeysOption,
    Setup,
    TransformOptions,
    episodes_setup,
    refuse_unknown,
    stats_setup,
)
from recordkit.envs.torchrl.base import RecorderTransform, setting
from recordkit.envs.torchrl.batches import add_batch
from recordkit.loggers.foreign import LoggerLike, LoggerOrFolder
from recordkit.tape.selection import GlobalStep


class TensorDictRecorder(RecorderTransform):
    """A transform that records every transition into a folder that ``open_recording`` reads.

    Steps are committed in the background within about a second, and at ``dump()``, on close and at
    exit. If the process is killed, only the steps that are not yet committed are lost.

    Args:
        out_file_base: the recording's folder, or a logger for ``<run_dir>/episodes/<tag>``.
        skip_reset: has no effect. A reset is never a step of its own, and its observation is kept.
        skip: store every ``skip``-th step and the terminal one. Lengths and returns stay exact.
        in_keys: the keys to store, each with its counterpart under ``"next"``. By default all.
        tag: the recording's name within a logger's run.
        envs: the indices of the sub-envs to record. By default all.
        when: which episodes to record: an ``Every``, or a function of the episode's number. By
            default all.
        max_frames: with ``when=Every.steps(n)``, record stretches of this many stored steps, across
            resets, instead of episodes.
        keep: which finished episodes to keep: a ``Keep``, or a function of an ``Outcome``, which
            runs on a background thread.
        lookback: hold this many recent steps in memory, and save them only when triggered.
        trigger: what saves the ``lookback``, besides ``trigger()``: ``"nonfinite"`` (the default)
            for a NaN or an infinity, a function of the step's tensordict that returns true, or
            ``"manual"`` for nothing else.
        global_step: each episode's ``global_step``: a function that returns the training step, or
            ``"latest"`` for the highest step that the run has logged. By default the frames so far.
        compress: the keys to compress losslessly with zstd, step by step, or True for every
            picture. ``{"pixels": "video"}`` stores that key as video instead, which is lossy.
        compress_crf: the quality of a key that is stored as video, from 1 (best) to 51. By default
            24, or 18 for small pictures.
        durable: whether to flush each commit to the disk itself, so that it survives a power cut.
        max_bytes: the most bytes to store. At that size, recording stops with a warning.
        on_full: with ``"drop_oldest"``, the run's oldest episodes and clips are deleted instead, to
            stay within ``max_bytes``.
        start_step: the frame count to start from. By default, where this tag last stopped.
        metadata: anything that JSON can hold. It is read as ``episode.provenance["metadata"]``.
        names: for a key, the names of the entries on its last axis, or of the values that it takes.
            The agents' names go under ``"agents"``.
        replay: whether to store seeds, random states and poses, to draw episodes from afterwards.
        state: a pair of functions. ``get(env)`` returns the simulator's state as arrays or tensors,
            which is stored with each step, and ``set(env, state)`` restores that state.
        buffer_bytes: the size of the buffer in which steps wait to be written. When it is full the
            env waits.
        memory_bytes: the memory budget of all the env's recorders together. By default 2 GiB.
    """

    skip = setting("skip")

    def __init__(
        self,
        out_file_base: LoggerOrFolder,
        skip_reset: bool = True,  # For users of torchrl.record.
        skip: int = 1,
        in_keys: KeysOption = None,
        *,
        tag: str = "episodes",
        **options: Unpack[TransformOptions],
    ) -> None:
        refuse_unknown(options.keys() - TransformOptions.__annotations__.keys())
        settings = {**options, "skip": skip, "in_keys": in_keys}
        settings |= {"target": out_file_base, "tag": tag}
        super().__init__(self._setup_for(settings))
        self._settings = settings
        self.out_file_base, self.tag, self.skip_reset = out_file_base, tag, skip_reset

    @staticmethod
    def _setup_for(settings: Mapping[str, Any]) -> Setup:
        options = dict(settings)
        return episodes_setup(options.pop("target"), options.pop("tag"), options)

    def add(self, batch: TensorDictBase) -> None:
        """Record a collector's batch, or a rollout, with time as its last batch axis.

        An episode continues from one batch to the next, unless it is done or its trajectory id
        changes. A rollout has no ids. It continues the last rollout if its first observation is
        that one's last, and otherwise begins at a reset, as ``env.rollout()`` does.
        """
        add_batch(self._shared.link(None).recorder, batch)


class EpisodeStats(RecorderTransform):
    """A transform that logs ``<tag>/return`` and ``<tag>/length`` for each finished episode.

    It logs in the background. With several agents it also logs ``<tag>/return/<group>/<agent>``.
    If the steps have a ``success`` or ``is_success``, it also logs ``<tag>/success_rate``.

    Args:
        logger: a recordkit logger, or any object with ``log_scalar(name, value, step)``.
        tag: the prefix of the logged names.
        reward_keys: the env's output keys to sum over each episode, as ``<tag>/reward/<key>``.
        window: log the mean of this many episodes, with ``_min``, ``_max`` and ``_std``. By default
            each episode is logged, but with over 64 sub-envs the window is their number.
        envs: the indices of the sub-envs to record. By default all.
        global_step: the step to log at: a function that returns the training step, or ``"latest"``
            for the highest step that the run has logged. By default the frames so far.
        info_keys: the env's output keys whose last value to log, as ``<tag>/last/<key>``.
        start_step: the frame count to start from. By default, where this tag last stopped.
    """

    def __init__(
        self,
        logger: LoggerLike,
        tag: str = "episode",
        *,
        reward_keys: KeysOption = None,
        window: int | None = None,
        envs: Sequence[int] | None = None,
        global_step: GlobalStep = None,
        info_keys: KeysOption = (),
        start_step: int | None = None,
    ) -> None:
        options: dict[str, object] = {"reward_keys": reward_keys, "window": window, "envs": envs}
        options |= {"info_keys": info_keys, "global_step": global_step, "start_step": start_step}
        super().__init__(stats_setup(logger, tag, options))
