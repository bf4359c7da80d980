import multiprocessing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from pettingzoo.classic import tictactoe_v3
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import AsyncCollector, Batch, Collector, VectorReplayBuffer
from tianshou.env import (
    BaseVectorEnv,
    DummyVectorEnv,
    PettingZooEnv,
    ShmemVectorEnv,
    SubprocVectorEnv,
    VectorEnvNormObs,
)
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

import recordkit
from recordkit import InputError, annotate, find_divergence, open_run, record
from tests.support.gym_painted import GymPainted
from tests.support.manual import blocks
from tests.support.painted import clips, episode
from tests.support.processes import ROOT
from tests.support.truth import Truth, assert_painted, recording

KINDS = [DummyVectorEnv, SubprocVectorEnv, ShmemVectorEnv]
LENGTHS = (3, 5, 4)


@pytest.fixture(autouse=True)
def forking():
    """A spawned worker takes seconds to import Tianshou, and ShmemVectorEnv has no option."""
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(method, force=True)


def cartpoles(kind, count=3, **options):
    envs = kind([partial(gymnasium.make, "CartPole-v1", max_episode_steps=15)] * count, **options)
    envs.seed(0)
    return envs


def painted(kind, **options):
    return kind([partial(GymPainted, length, i) for i, length in enumerate(LENGTHS)], **options)


class Policy(DiscreteQLearningPolicy):
    def forward(self, batch, *args, **kwargs):
        """AsyncCollector fails by itself on a policy that has no state."""
        result = super().forward(batch, *args, **kwargs)
        result.state = np.zeros((len(batch), 1))
        return result


def dqn():
    torch.manual_seed(0), np.random.seed(0)
    actions = gymnasium.spaces.Discrete(2, seed=0)
    network = Net(state_shape=4, action_shape=2, hidden_sizes=[16])
    policy = Policy(model=network, action_space=actions, eps_training=0.5)
    return DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-3))


def keeping(kind):
    """A collector that keeps the returns which it reports."""

    class Keeping(kind):
        returns = ()

        def collect(self, *args, **kwargs):
            stats = super().collect(*args, **kwargs)
            self.returns = (*self.returns, *stats.returns)
            return stats

    return Keeping


def train(training_envs, test_envs):
    algorithm = dqn()
    training = keeping(Collector)(algorithm, training_envs, VectorReplayBuffer(3000, 3), True)
    testing = keeping(Collector)(algorithm, test_envs)
    parameters = OffPolicyTrainerParams(
        training_collector=training,
        test_collector=testing,
        max_epochs=2,
        epoch_num_steps=90,
        collection_step_num_env_steps=30,
        test_step_num_episodes=5,
        update_step_num_gradient_steps_per_sample=0.1,
        verbose=False,
        show_progress=False,
    )
    result = algorithm.run_training(parameters)
    training_envs.close(), test_envs.close()
    return algorithm, result, training, testing


def assert_as_in_buffer(folder, buffer, keys=("obs", "act", "rew", "obs_next")):
    names = {"obs": "observation", "act": "action"}
    names |= {"rew": ("next", "reward"), "obs_next": ("next", "observation")}
    truth = Truth()
    for env, own in enumerate(buffer.buffers):
        for step in own[: len(own)]:
            values = {names[key]: step[key] for key in keys}
            truth.step(env, values, step.terminated, step.truncated)
    return truth.assert_stored(folder)


@pytest.mark.parametrize("place", ["plain", "under", "over"])
@pytest.mark.parametrize("kind", KINDS)
def test_steps_and_returns_are_the_trainers(tmp_path, kind, place):
    def make(recorded):
        if place == "over":
            return recorded(VectorEnvNormObs(cartpoles(kind)))
        return (VectorEnvNormObs if place == "under" else lambda env: env)(
            recorded(cartpoles(kind))
        )

    twin, *_ = train(make(lambda env: env), make(lambda env: env))
    envs = [
        make(partial(record, folder=tmp_path, tag=tag, video=False)) for tag in ("train", "test")
    ]
    assert isinstance(envs[0], BaseVectorEnv) and len(envs[0]) == 3
    algorithm, result, training, testing = train(*envs)
    for ours, theirs in zip(algorithm.parameters(), twin.parameters(), strict=True):
        assert torch.equal(ours, theirs)
    run = open_run(tmp_path)
    assert (result.train_step, result.test_step) == (180, testing.collect_step)
    for tag, collector in (("train", training), ("test", testing)):
        assert run.recordings(tag).summary()["length"].sum() == collector.collect_step
        steps, returns = run.scalars(f"{tag}/return")
        assert sorted(returns) == sorted(collector.returns) and len(returns) > 5
        assert steps.max() < collector.collect_step + 3
    keys = ("act", "rew") if place == "under" else ("obs", "act", "rew", "obs_next")
    assert_as_in_buffer(tmp_path, training.buffer, keys)


@pytest.mark.filterwarnings("ignore:Using async setting")
@pytest.mark.parametrize("kind", KINDS)
def test_an_asynchronous_collector(tmp_path, kind):
    envs = record(cartpoles(kind, 4, wait_num=2), tmp_path, video=False)
    collector = keeping(AsyncCollector)(dqn(), envs, VectorReplayBuffer(4000, 4), True)
    collector.reset()
    collector.collect(n_step=150), collector.collect(n_episode=5)
    envs.close()
    stored = assert_as_in_buffer(tmp_path, collector.buffer)
    assert stored.summary()["length"].sum() == collector.collect_step
    steps, returns = open_run(tmp_path).scalars("train/return")
    assert sorted(returns) == sorted(collector.returns)
    assert collector.collect_step - 30 < steps.max() < collector.collect_step + 4


def play(envs, calls, after_call=lambda number: None):
    """Step the ready sub-envs in changing groups. Each action and value names its own step."""
    random, latest, ready = np.random.default_rng(0), {}, [2, 0, 1]
    for ids in ([2], [1, 0]):
        latest |= dict(zip(ids, envs.reset(ids)[0], strict=True))
    for number in range(calls):
        ids = random.permutation(ready)[: random.integers(1, len(ready) + 1)].tolist()
        annotate(envs, value=np.array([latest[i][2] if i in ids else -1 for i in range(3)]))
        actions = np.array([int(latest[i][2]) % 3 for i in ids])
        observations, _, terminated, _, infos = envs.step(actions, ids)
        returned = [info["env_id"] for info in infos]
        ready = [i for i in ready if i not in ids] + returned
        latest |= dict(zip(returned, observations, strict=True))
        if ended := np.array(returned)[terminated].tolist():
            latest |= dict(zip(ended, envs.reset(ended)[0], strict=True))
        after_call(number)
    while envs.waiting_id:
        envs.step(None)
    envs.close()


@pytest.mark.parametrize("wait_num", [None, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_calls_for_some_sub_envs(tmp_path, kind, wait_num):
    options = {"envs": [0, 1], "when": None, "overlay": False, "make_grid": False}
    play(record(painted(kind, wait_num=wait_num), tmp_path, info_keys=["bonus"], **options), 90)
    stored = assert_painted(tmp_path, at_least=10)
    for each in stored:
        assert each["value"].tolist() == list(range(each.length))
        assert each["action"].tolist() == [step % 3 for step in range(each.length)]
        assert each["next", "bonus"].tolist() == [1.5 * (step + 1) for step in range(each.length)]
    for env in (0, 1):
        lengths = [each.length for each in stored if each.env == env]
        expected = [episode(env, number, length) for number, length in enumerate(lengths)]
        assert clips(tmp_path, f"train_env{env}")[: len(lengths)] == expected


@pytest.mark.parametrize("wait_num", [None, 1])
@pytest.mark.parametrize("kind", [DummyVectorEnv, SubprocVectorEnv])
def test_the_controls_between_calls_for_some_sub_envs(tmp_path, kind, wait_num):
    envs = record(painted(kind, wait_num=wait_num), tmp_path, when=None, skip=2, envs=[0, 1])
    controls = [envs.dump, envs.pause, envs.stats, envs.resume, envs.stats, envs.dump, envs.stats]
    play(envs, 60, lambda number: controls[number % 7]())
    stored = recording(tmp_path)
    assert not all(each.from_reset for each in stored)
    for each in stored:
        before, after = each["observation"], each["next", "observation"]
        assert each.present("observation").all() and (before[:, 0] == each.env).all()
        assert (after - before == [0, 0, 1]).all()
        assert each["value"].tolist() == before[:, 2].tolist()


def test_seeding_cuts_the_episodes(tmp_path):
    envs = record(painted(DummyVectorEnv), tmp_path, video=False)
    envs.reset(), envs.step([0, 0, 0])
    envs.seed(0)
    envs.reset(1), envs.step([0, 0], [0, 1])
    envs.close()
    stored = {(each.env, each["next", "observation"][0, 1]): each for each in recording(tmp_path)}
    assert sorted(stored) == [(0, 0), (0, 1), (1, 0), (1, 2), (2, 0)]
    assert not stored[0, 1].from_reset and not stored[0, 1].present("observation").any()
    assert stored[1, 2].from_reset and stored[1, 2]["observation"].tolist() == [[1, 2, 0]]


class Nested(gymnasium.Wrapper):
    """It has dicts for observations and actions, and reports its success and a reward term."""

    def __init__(self, length, index):
        super().__init__(GymPainted(length, index))
        self.observation_space = gymnasium.spaces.Dict(state=self.env.observation_space)
        self.action_space = gymnasium.spaces.Dict(move=self.env.action_space)

    def reset(self, **kwargs):
        return {"state": self.env.reset(**kwargs)[0]}, {}

    def step(self, action):
        state, *outputs, _ = self.env.step(action["move"])
        return {"state": state}, *outputs, {"success": state[2] == 5, "reward_ctrl": -0.5}


@pytest.mark.parametrize("kind", KINDS)
def test_dicts_and_the_default_entries_of_the_info(tmp_path, kind):
    envs = record(kind([partial(Nested, 5 - i, i) for i in range(3)]), tmp_path, video=False)
    envs.reset()
    for ids in ([0, 1, 2], [0, 1, 2], [0, 1, 2], [1, 0], [0]):
        envs.step(Batch(move=np.array(ids)), ids)
    envs.close()
    stored = assert_painted(tmp_path, "state", at_least=3)
    assert all(each["action", "move"].tolist() == [each.env] * each.length for each in stored)
    assert [each.env for each in stored.where("success")] == [0]
    assert list(open_run(tmp_path).scalars("train/reward/reward_ctrl")[1]) == [-1.5, -2, -2.5]


def test_a_game_of_two_agents(tmp_path):
    envs = record(
        DummyVectorEnv([lambda: PettingZooEnv(tictactoe_v3.env())] * 2), tmp_path, video=False
    )
    envs.reset()
    for square in (0, 3, 1, 4, 2):
        _, rewards, terminated, *_ = envs.step([square], [1])
    envs.close()
    [game] = recording(tmp_path)
    assert terminated.all() and (game.env, game.length, game.end) == (1, 5, "terminated")
    assert game["next", "reward"][-1].tolist() == rewards[0].tolist() == [1, -1]
    assert list(game["agent_id"]) == ["player_1", "player_2"] * 2 + ["player_1"]


@pytest.mark.parametrize("is_normalized", [False, True])
def test_episodes_in_this_process_can_be_drawn_afterwards(tmp_path, is_normalized):
    envs = cartpoles(DummyVectorEnv)
    envs = record(VectorEnvNormObs(envs) if is_normalized else envs, tmp_path)
    collector = Collector(dqn(), envs)
    collector.collect(n_episode=5, reset_before_collect=True)
    envs.close()
    last = recording(tmp_path).filter(end="terminated")[-1]
    assert last.provenance["env"] == "CartPole-v1"
    assert len(list(last.frames())) == last.length + 1
    assert is_normalized or find_divergence(gymnasium.make("CartPole-v1"), last) is None


def test_a_list_of_frames_is_left_to_its_user(tmp_path):
    make = partial(gymnasium.make, "CartPole-v1", render_mode="rgb_array_list")
    envs = record(SubprocVectorEnv([make] * 2), tmp_path)
    envs.reset(), envs.step([0, 0]), envs.step([0, 0])
    assert [len(frames) for frames in envs.render()] == [3, 3]
    envs.close()
    [(_, clip)] = open_run(tmp_path).clips("train_env0")
    assert (clip.info["frames"], clip.fps) == (3, 50)


def test_another_way_of_resetting_is_refused(tmp_path):
    with pytest.raises(InputError, match="Drop autoreset"):
        record(painted(DummyVectorEnv), tmp_path, autoreset="same_step")


def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = blocks((ROOT / "docs/trainers.md").read_text(), "py")[0]
    scope = {"gymnasium": gymnasium, "recordkit": recordkit, "algorithm": dqn()}
    exec(code, scope)
    scope["training_collector"].collect(n_step=240, reset_before_collect=True)
    scope["training_envs"].dump()
    tested = scope["test_collector"].collect(n_episode=6, reset_before_collect=True)
    scope["training_envs"].close(), scope["test_envs"].close()
    run = open_run("runs/dqn")
    steps, returns = run.scalars("test/return")
    assert sorted(returns) == sorted(tested.returns) and set(steps) == {240}
    assert set(run.names("clips")) == {"train_env0", "test_env0"}
