"""The recorders as Gymnasium wrappers, for single and vector envs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from gymnasium import Env
from gymnasium.vector import VectorEnv

from recordkit.envs.gymnasium import Recorded
from recordkit.envs.options import (
    EpisodesOptions,
    KeysOption,
    VideoOptions,
    episodes_setup,
    stats_setup,
    video_setup,
)
from recordkit.loggers.csv import logger_for
from recordkit.loggers.foreign import LoggerOrFolder
from recordkit.tape.selection import GlobalStep
from recordkit.tape.source import Autoreset

__all__ = ["RecordEpisodes", "RecordStats", "RecordVideo"]


class RecordVideo(Recorded):
    """A Gymnasium wrapper that records a video clip of each episode.

    Args:
        env: a single or vector env.
        logger: a logger, or a folder for a ``CSVLogger``.
        tag: the name under which the clips are logged.
        episode_trigger: a function of the episode's number that says whether to record it.
        step_trigger: a function of the step count that says whether a clip starts at that step. The
            clip lasts until the episode ends, or for ``video_length`` steps across resets.
        video_length: the most frames in a clip, or 0 for no limit.
        in_keys: the observations to film. By default the env is rendered, or if it cannot be, the
            pictures among its observations are filmed.
        info_keys: the entries of ``info`` that ``overlay``, ``keep`` or ``trigger`` may use.
        autoreset: how the env resets, if it doesn't say: ``"none"`` if it waits for a reset,
            ``"same_step"`` within an episode's last step, or ``"next_step"`` in the step after it.
        **options: the options of ``VideoRecorder`` except ``out_keys``, such as ``when``, ``keep``,
            ``skip`` and ``size``.
    """

    def __init__(
        self,
        env: Env | VectorEnv,
        logger: LoggerOrFolder,
        tag: str = "video",
        *,
        autoreset: Autoreset | None = None,
        **options: Unpack[VideoOptions],
    ) -> None:
        is_visit = options.get("global_step") == "latest"
        setup = video_setup(logger_for(logger, is_visit=is_visit), tag, options)
        super().__init__(env, replace(setup, autoreset=autoreset))


class RecordEpisodes(Recorded):
    """A Gymnasium wrapper that records every transition, under TorchRL's keys.

    Args:
        env: a single or vector env.
        path_or_logger: the recording's folder, or a logger for ``<run_dir>/episodes/<tag>``.
        tag: the recording's name within a logger's run.
        episode_trigger: a function of the episode's number that says whether to record it.
        step_trigger: a function of the step count that says whether recording starts at that step.
            It lasts until the episode ends, or for ``video_length`` steps across resets.
        video_length: how many steps ``step_trigger`` records each time, or 0 for no limit.
        in_keys: the keys to store, each with its counterpart under ``"next"``. By default all.
        info_keys: the entries of ``info`` to store, each as a key of that name under ``"next"``.
        autoreset: how the env resets, if it doesn't say: ``"none"`` if it waits for a reset,
            ``"same_step"`` within an episode's last step, or ``"next_step"`` in the step after it.
        **options: the options of ``TensorDictRecorder`` except ``skip_reset``, such as ``when``,
            ``keep``, ``compress`` and ``max_bytes``.
    """

    def __init__(
        self,
        env: Env | VectorEnv,
        path_or_logger: LoggerOrFolder,
        *,
        tag: str = "episodes",
        autoreset: Autoreset | None = None,
        **options: Unpack[EpisodesOptions],
    ) -> None:
        super().__init__(
            env, replace(episodes_setup(path_or_logger, tag, options), autoreset=autoreset)
        )


class RecordStats(Recorded):
    """A Gymnasium wrapper that logs ``<tag>/return`` and ``<tag>/length`` for each episode.

    Args:
        env: a single or vector env.
        logger: a logger, or a folder for a ``CSVLogger``.
        tag: the prefix of the logged names.
        reward_keys: the entries of ``info`` to sum over each episode, as ``<tag>/reward/<key>``.
        window: log the mean of this many episodes, with ``_min``, ``_max`` and ``_std``. By default
            each episode is logged, but with over 64 sub-envs the window is their number.
        envs: the indices of the sub-envs to record. By default all.
        global_step: the step to log at: a function that returns the training step, or ``"latest"``
            for the highest step that the run has logged. By default the frames so far.
        info_keys: the entries of ``info`` whose last value to log, as ``<tag>/last/<key>``.
        autoreset: how the env resets, if it doesn't say: ``"none"`` if it waits for a reset,
            ``"same_step"`` within an episode's last step, or ``"next_step"`` in the step after it.
        start_step: the frame count to start from. By default, where this tag last stopped.
    """

    def __init__(
        self,
        env: Env | VectorEnv,
        logger: LoggerOrFolder,
        tag: str = "episode",
        *,
        reward_keys: KeysOption = (),
        window: int | None = None,
        envs: Sequence[int] | None = None,
        global_step: GlobalStep = None,
        info_keys: KeysOption = (),
        autoreset: Autoreset | None = None,
        start_step: int | None = None,
    ) -> None:
        options: dict[str, object] = {"reward_keys": reward_keys, "window": window, "envs": envs}
        options |= {"info_keys": info_keys, "global_step": global_step, "start_step": start_step}
        setup = stats_setup(logger_for(logger, is_visit=global_step == "latest"), tag, options)
        super().__init__(env, replace(setup, autoreset=autoreset))
