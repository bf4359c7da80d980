"""Sub-envs in other processes are drawn and restored as those in this one are."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, ParallelEnv, StepCounter, TransformedEnv

from recordkit import TensorDictRecorder, find_divergence, open_recording, record
from recordkit.replay.script import Script
from tests.support.playing import DOT_STATE, SMALL, Dot, episodes_of, make_dot

POOLS = {
    "next step": (SyncVectorEnv, partial(AsyncVectorEnv, context="fork")),
    "same step": tuple(
        partial(kind, autoreset_mode="SameStep")
        for kind in (SyncVectorEnv, partial(AsyncVectorEnv, context="fork"))
    ),
    "SB3": (DummyVecEnv, partial(SubprocVecEnv, start_method="fork")),
}


def trained(batch, folder, **options):
    env, is_sb3 = record(batch, folder, video=False, **options), hasattr(batch, "env_method")
    env.action_space.seed(0)
    env.seed(4) and env.reset() if is_sb3 else env.reset(seed=4)
    for _ in range(30):
        sample = env.action_space.sample
        env.step(np.array([sample(), sample()]) if is_sb3 else sample())
    env.close()
    return episodes_of(folder)


def kept(episode):
    script = Script(episode)
    poses = [
        script.pose(position).get((), np.zeros(0)).tolist()
        for position in range(episode.length + 1)
    ]
    return script.start, script.recipe, poses, episode.names("observation")


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("name", ["Pendulum-v1", "LunarLander-v3", "Ant-v5", "FrozenLake-v1"])
def test_all_is_kept_as_in_one_process(tmp_path, pool, name):
    makers = [partial(gymnasium.make, name, max_episode_steps=limit) for limit in (4, 7)]
    here, there = (trained(kind(makers), tmp_path / str(n)) for n, kind in enumerate(POOLS[pool]))
    assert [kept(episode) for episode in there] == [kept(episode) for episode in here]
    assert [episode.seed for episode in there[:3]] == [4, 5, None]
    episode = there.where("env == 1")[2]
    assert len(list(episode.frames(size=32))) == episode.length + 1
    assert find_divergence(gymnasium.make(name, max_episode_steps=7), episode) is None


def test_a_step_takes_no_more_messages(tmp_path):
    batch = SubprocVecEnv([partial(gymnasium.make, "Hopper-v5", max_episode_steps=3, **SMALL)] * 2)
    env, sent = record(VecNormalize(batch), tmp_path, video=False), []
    env.reset()
    send = batch.remotes[0].send
    batch.remotes[0].send = lambda message: (sent.append(message[0]), send(message))
    for _ in range(9):
        infos = env.step(np.zeros((2, 3)))[3]
    assert sent == ["step"] * 9 and "replay" not in str(infos)
    env.close()
    episode = episodes_of(tmp_path)[3]
    episode.restore(plain := gymnasium.make("Hopper-v5"), 3)
    assert np.array_equal(plain.unwrapped.data.qpos, Script(episode).pose(3)[()][:6])


def test_the_users_state_is_read_in_the_workers(tmp_path):
    batch = AsyncVectorEnv([partial(Dot, shaky_from=0)] * 2, context="fork")
    episode = trained(batch, tmp_path, state=DOT_STATE)[1]
    frames = episode.frames(make_env=make_dot, state=DOT_STATE)
    places = [*episode["observation"][:, 0], episode["next", "observation"][-1, 0]]
    assert [frame[0, :, 0].argmax() for frame in frames] == [int(place) % 128 for place in places]


def counted(name):
    return TransformedEnv(GymEnv(name), StepCounter(5))


@pytest.mark.parametrize("name", ["CartPole-v1", "Hopper-v5"])
@pytest.mark.parametrize("in_collector", [False, True])
def test_a_parallel_env_of_torchrls(tmp_path, name, in_collector):
    batch = ParallelEnv(2, partial(counted, name), mp_start_method="fork")
    env = TransformedEnv(batch, TensorDictRecorder(tmp_path))
    if in_collector:
        collector = Collector(env, frames_per_batch=8, total_frames=32)
        list(collector), collector.shutdown()
    else:
        env.rollout(16, break_when_any_done=False), env.close()
    episodes = open_recording(tmp_path).where("env == 1")
    for episode in (episodes[0], episodes[2]):
        assert len(list(episode.frames(size=32))) == episode.length + 1 == 6
        assert find_divergence(counted(name), episode) is None
