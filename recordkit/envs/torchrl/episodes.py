"""``TensorDictRecorder`` and ``EpisodeStats``: episodes and statistics as TorchRL transforms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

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

    Steps are committed in the background within about a second, and at ``dump()``, close and exit.
    A kill loses only what is not yet committed.

    Args:
        out_file_base: a folder, or a logger, which means ``<run_dir>/episodes/<tag>``.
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
        lookback: hold this many steps in memory, and save them only when a trigger fires.
        trigger: when it fires, besides on ``trigger()``: ``"nonfinite"`` (the default) on NaN or
            infinity, a function of the step's tensordict where it returns true, and ``"manual"``
            never.
        global_step: for each episode's ``global_step``: a function that returns the training step,
            or ``"latest"`` for the highest that the run has logged. By default the frames so far.
        compress: keys to compress with zstd, losslessly and step by step; True for every picture.
            ``{"pixels": "video"}`` stores that key as video instead, which is lossy.
        compress_crf: that video's quality, from 1 (best) to 51. By default 24, or 18 if small.
        durable: flush each commit to the disk itself, so that it survives a power cut.
        max_bytes: stop recording, with a warning, before the folder outgrows this.
        on_full: ``"drop_oldest"`` instead holds the run's episodes and clips within ``max_bytes``.
        start_step: the step to count on from. By default, where this tag has stopped.
        metadata: anything that JSON can hold, for ``episode.provenance["metadata"]``.
        names: a list of names by key, for its last axis or its values, or under ``"agents"``.
        replay: False keeps no seed, random state or pose, so nothing can be drawn afterwards.
        state: ``(get, set)``, where ``get(env)`` gives a simulator's state as arrays or tensors, to
            keep at each step, and ``set(env, state)`` puts it back.
        buffer_bytes: the size of the buffer in which steps wait to be written. When it is full the
            env waits.
        memory_bytes: the budget of all the env's recorders together. By default 2 GiB.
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
        super().__init__(settings | {"target": out_file_base, "tag": tag})
        self.out_file_base, self.tag, self.skip_reset = out_file_base, tag, skip_reset

    def _setup_for(self, settings: Mapping[str, Any]) -> Setup:
        given = dict(settings)
        return episodes_setup(given.pop("target"), given.pop("tag"), given)

    def add(self, batch: Any) -> None:
        """Record a collector's batch, or a rollout, with time as its last batch axis.

        Episodes carry on from one batch to the next, unless they are done or their trajectory id
        changes. A rollout has no ids: it goes on from the one before if its observation does, and
        else begins at a reset, as ``env.rollout()`` does.
        """
        add_batch(self._shared.link(None).recorder, batch)


class EpisodeStats(RecorderTransform):
    """A transform that logs ``<tag>/return`` and ``<tag>/length`` for each finished episode.

    It logs in the background. With several agents it also logs ``<tag>/return/<group>/<agent>``,
    and where the steps have a ``success`` or ``is_success``, ``<tag>/success_rate``.

    Args:
        logger: one of recordkit's, or any object with ``log_scalar(name, value, step)``.
        tag: the prefix of the names.
        reward_keys: keys of the env's output, each summed into ``<tag>/reward/<key>``.
        window: log the mean, with ``_min``, ``_max`` and ``_std``, once this many episodes have
            ended. By default each episode is logged, or above 64 sub-envs a window of that many.
        envs: the indices of the sub-envs to record. By default all.
        global_step: the step to log at: a function that returns the training step, or ``"latest"``
            for the highest that the run has logged. By default the frames so far.
        info_keys: keys of the env's output, whose last value in an episode is ``<tag>/last/<key>``.
        start_step: the step to count on from. By default, where this tag has stopped.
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
        settings: dict[str, Any] = {"logger": logger, "tag": tag, "reward_keys": reward_keys}
        settings |= {"window": window, "envs": envs, "global_step": global_step}
        super().__init__(settings | {"info_keys": info_keys, "start_step": start_step})

    def _setup_for(self, settings: Mapping[str, Any]) -> Setup:
        given = dict(settings)
        return stats_setup(given.pop("logger"), given.pop("tag"), given)
