"""``record(env, folder)``, which chooses the adapter for an env's stack."""

from __future__ import annotations

from functools import partial
from typing import TypeVar, Unpack, cast

import gymnasium

from recordkit._base.values import is_instance
from recordkit.envs import dm_env, pettingzoo, sb3, simulators, tianshou
from recordkit.envs.gymnasium import Recorded
from recordkit.envs.options import RunOptions, run_setup
from recordkit.envs.proxy import Adapter, proxy_for
from recordkit.errors import InputError
from recordkit.loggers.foreign import LoggerOrFolder
from recordkit.tape.source import Autoreset

EnvT = TypeVar("EnvT")


def record(
    env: EnvT,
    folder: LoggerOrFolder,
    *,
    tag: str = "train",
    autoreset: Autoreset | None = None,
    **options: Unpack[RunOptions],
) -> EnvT:
    """Record an env's episodes, statistics and video, and return the env to train on.

    By default every transition is stored, with pictures compressed. The first sub-env is filmed,
    with an overlay, for its first episode and then for one episode a minute. The returned env also
    has the methods ``pause``, ``resume``, ``trigger``, ``stats`` and ``dump``.

    An env that gives no pictures, such as one without a ``render_mode``, is not filmed. That causes
    a warning if a video option was passed, or if ``episode.frames()`` cannot draw it later either.

    Args:
        env: an env of TorchRL, Gymnasium, Isaac Lab, mjlab, ManiSkill, Stable-Baselines3, Tianshou,
            PettingZoo, dm_env or EnvPool. For any other env, use ``LoopRecorder``.
        folder: the run's folder, or a logger.
        tag: the name of the recording and the clips, and the prefix of the statistics.
        video, episodes, stats: whether to record that part. By default all three are recorded.
        episode_keys: the keys to store, each with its counterpart under ``"next"``. By default all.
        episode_envs: the indices of the sub-envs whose episodes are stored. By default all.
        episode_lookback: also hold this many recent steps of every sub-env in memory. When a
            sub-env meets a NaN or an infinity, its steps are saved as ``<tag>-flight``.
        info_keys: the entries of ``info`` to store. The statistics log the last value that each has
            in an episode. ``success`` and ``is_success`` are stored without being named.
        reward_keys: the entries of ``info`` to store and to sum into ``<tag>/reward/<key>``. Those
            whose names begin with ``reward_`` are included without being named.
        compress: the keys to compress losslessly, or False for none. By default every picture.
            ``{"pixels": "video"}`` stores that key as video instead, which is lossy.
        compress_crf: the quality of a key that is stored as video, from 1 (best) to 51. By default
            24, or 18 for small pictures.
        durable: whether to flush each commit to the disk itself, so that it survives a power cut.
        max_bytes: the most bytes of episodes to store. At that size, storing stops with a warning.
        on_full: with ``"drop_oldest"``, the run's oldest episodes and clips are deleted instead, to
            stay within ``max_bytes``.
        metadata: anything that JSON can hold. It is read as ``episode.provenance["metadata"]``.
        names: for a key, the names of the entries on its last axis, or of the values that it takes.
            The agents' names go under ``"agents"``.
        replay: whether to store seeds, random states and poses, to draw episodes from afterwards.
        state: a pair of functions. ``get(env)`` returns the simulator's state as arrays or tensors,
            which is stored with each step, and ``set(env, state)`` restores that state.
        autoreset: how the env resets, if it doesn't say: ``"none"`` if it waits for a reset,
            ``"same_step"`` within an episode's last step, or ``"next_step"`` in the step after it.
        global_step: a function that returns the training step, or ``"latest"`` for the highest step
            that the run has logged. By default the frames so far, which a resumed run continues.
        start_step: the frame count to start from, for a job that resumes from a checkpoint.
        hparams: a dict, dataclass, Namespace or OmegaConf config, as for ``log_hparams``.
        if_exists: what to do if the run exists. By default it is resumed, unless its env,
            hyperparameters or metadata differ. ``"resume"`` resumes it whatever differs, as passing
            ``start_step`` does. ``"new"`` uses a numbered folder, and ``"error"`` raises.
        close_on_sigterm: False leaves SIGTERM alone. By default it first finishes every file.
        buffer_bytes: the size of the episodes' buffer, and of the video's buffer.
        memory_bytes: the memory budget of episodes, statistics and video together.
        **options: the options of ``VideoRecorder``, such as ``when``, ``envs``, ``skip``,
            ``in_keys`` and ``size``. They apply to the video only. With ``keep`` or ``lookback``,
            ``when`` is None by default, so that no episode is passed over.
    """
    make_setup = partial(run_setup, folder, tag, autoreset, options)
    if is_instance(env, "torchrl.envs", "EnvBase"):
        from recordkit.envs.torchrl.base import append_recorder

        return cast(EnvT, append_recorder(env, make_setup()))
    if (adapter_class := _adapter_for(env)) is not None:
        return cast(EnvT, proxy_for(adapter_class(env, make_setup())))
    if isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
        return cast(EnvT, Recorded(env, make_setup()))
    raise InputError(
        "record() takes an env of TorchRL, Gymnasium, Isaac Lab, mjlab, ManiSkill, "
        "Stable-Baselines3, Tianshou, PettingZoo, dm_env or EnvPool, but got "
        f"{type(env).__name__}. With any other, give your loop's resets and steps to a "
        "recordkit.LoopRecorder."
    )


def _adapter_for(env: object) -> type[Adapter] | None:
    """Choose an adapter, without importing a library: one that isn't loaded made no env."""
    if is_instance(env, "stable_baselines3.common.vec_env", "VecEnv"):
        return sb3.VecEnv
    if is_instance(env, "tianshou.env", "BaseVectorEnv"):
        return tianshou.VectorEnv
    if is_instance(env, "pettingzoo", "ParallelEnv"):
        return pettingzoo.Parallel
    if is_instance(env, "pettingzoo", "AECEnv"):
        return pettingzoo.TurnBased
    if type(env).__module__.startswith("supersuit.vector."):
        raise InputError(
            "SuperSuit's vector envs have Gymnasium's class, but not its spaces or infos. Call "
            "record() on the PettingZoo env before you vectorize it, or on what "
            "concat_vec_envs_v1 returns with base_class='stable_baselines3'."
        )
    if hasattr(type(env), "all_env_ids") and hasattr(type(env), "is_async"):
        return simulators.EnvPool
    if is_instance(env, "dm_env", "Environment"):
        return dm_env.DmEnv
    return simulators.adapter_for(env)
