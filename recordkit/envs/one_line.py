"""``record(env, folder)``, which chooses the adapter for an env's stack."""

from __future__ import annotations

from functools import partial
from typing import Any, TypeVar, Unpack, cast

import gymnasium

from recordkit._base.values import is_instance
from recordkit.envs import dm_env, envpool, pettingzoo, sb3, simulators, tianshou
from recordkit.envs.gymnasium import wrappers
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
    """Have an env record episodes, statistics and video, and return the env to train on.

    Every transition is stored, with pictures compressed. The first sub-env is filmed, with an
    overlay, for its first episode and then for one a minute. The env gains ``pause``, ``resume``,
    ``trigger``, ``stats`` and ``dump``, each of which reaches all that is recorded.

    An env that gives no pictures, as without a ``render_mode``, is not filmed. That is a warning
    if a video option was given, or if its episodes cannot be drawn later by ``episode.frames()``.

    Args:
        env: of TorchRL, Gymnasium, Isaac Lab, mjlab, ManiSkill, Stable-Baselines3, Tianshou,
            PettingZoo, dm_env or EnvPool. For any other, there is ``LoopRecorder``.
        folder: the run's folder, or a logger.
        tag: the name of the recording and the clips, and the prefix of the statistics.
        video, episodes, stats: False leaves that part out.
        episode_keys: the keys to store, each with its counterpart under ``"next"``. By default all.
        episode_envs: the sub-envs to store. By default all.
        episode_lookback: also hold this many steps of every sub-env, and save those of one that
            meets a NaN or an infinity, as the recording ``<tag>-flight``.
        info_keys: entries of ``info`` to store. Statistics log each one's last value in an episode.
            ``success`` and ``is_success`` are stored without being named.
        reward_keys: entries of ``info`` to store, and to sum into ``<tag>/reward/<key>``. So are
            those whose names begin with ``reward_``, without being named.
        compress: the keys to compress losslessly, or False for none. By default every picture.
            ``{"pixels": "video"}`` stores that key as video instead, which is lossy.
        compress_crf: that video's quality, from 1 (best) to 51. By default 24, or 18 if small.
        durable: flush each commit to the disk itself, so that it survives a power cut.
        max_bytes: stop storing episodes, with a warning, before they outgrow this.
        on_full: ``"drop_oldest"`` instead holds the run's episodes and clips within ``max_bytes``.
        metadata: anything that JSON can hold, for ``episode.provenance["metadata"]``.
        names: a list of names by key, for its last axis or its values, or under ``"agents"``.
        replay: False keeps no seed, random state or pose, so nothing can be drawn afterwards.
        state: ``(get, set)``, where ``get(env)`` gives a simulator's state as arrays or tensors,
            to keep at each step, and ``set(env, state)`` puts it back.
        autoreset: ``"none"``, ``"same_step"`` or ``"next_step"``, if the env doesn't say.
        global_step: a function that returns the training step, or ``"latest"`` for the highest that
            the run has logged. By default the frames so far, which go on in a resumed run.
        start_step: the frames that there were already, for a job that resumes from a checkpoint.
        hparams: a dict, dataclass, Namespace or OmegaConf config, as for ``log_hparams``.
        if_exists: by default a run that exists is resumed, unless its env, hyperparameters or
            metadata differ. ``"resume"`` goes on whatever has changed, as ``start_step`` does.
            ``"new"`` takes a numbered folder, and ``"error"`` refuses.
        close_on_sigterm: False leaves SIGTERM alone. By default every file is finished first.
        buffer_bytes, memory_bytes: the size of the episodes' buffer and of the video's, and the
            memory budget of all three parts.
        **options: any other is the video's alone, as for ``VideoRecorder``: ``when``, ``envs``,
            ``skip``, ``in_keys``, ``size`` and so on. With ``keep`` or ``lookback``, ``when``
            is by default None, so that they see every episode.
    """
    setup = partial(run_setup, folder, tag, autoreset, options)
    if is_instance(env, "torchrl.envs", "EnvBase"):
        from recordkit.envs.torchrl.one_line import append_recorder

        return cast(EnvT, append_recorder(env, setup()))
    if (adapter := _adapter_for(env)) is not None:
        return cast(EnvT, proxy_for(adapter(env, setup())))
    if isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
        return cast(EnvT, wrappers.Recorded(env, setup()))
    raise InputError(
        "record() takes an env of TorchRL, Gymnasium, Isaac Lab, mjlab, ManiSkill, "
        "Stable-Baselines3, Tianshou, PettingZoo, dm_env or EnvPool, but got "
        f"{type(env).__name__}. With any other, give your loop's resets and steps to a "
        "recordkit.LoopRecorder."
    )


def _adapter_for(env: Any) -> type[Adapter] | None:
    """No stack is imported: one that isn't loaded cannot have made the env."""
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
        return envpool.EnvPool
    if is_instance(env, "dm_env", "Environment"):
        return dm_env.DmEnv
    return simulators.adapter_for(env)
