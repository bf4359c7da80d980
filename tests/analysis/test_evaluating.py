"""An evaluation is the same whoever runs it, and changes nothing around it."""

import random
from functools import partial
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tensordict.nn import TensorDictModule
from torchrl.envs import PendulumEnv

from recordkit import InputError, RecordkitError, compare, evaluate, open_run, record
from tests.support.outcomes import Dice


def balance(observation):
    return int(observation[2] + observation[3] > 0)


def shaky(observation):
    return int(np.random.rand() + random.random() + torch.rand(()).item() > 1.5)


def steps_of(episodes):
    return [episode["next", "observation"].tolist() for episode in episodes]


def test_each_seed_gives_the_episode_that_a_plain_loop_does(tmp_path, capfd, monkeypatch):
    monkeypatch.delenv("RECORDKIT_QUIET", raising=False)
    seeds = [*range(30, 8, -1)]
    episodes = evaluate(lambda _: 0, "CartPole-v1", tmp_path, tag="left", starts=seeds, step=700)
    assert episodes.values("seed").tolist() == seeds and set(episodes.values("step")) == {700}
    env, lengths = gymnasium.make("CartPole-v1"), []
    for seed in seeds:
        env.reset(seed=seed)
        lengths.append(next(n for n in range(1, 99) if env.step(0)[2]))
    assert episodes.values("length").tolist() == lengths
    steps, means = open_run(tmp_path).scalars("left/return")
    assert steps.tolist() == [700] and means == pytest.approx([np.mean(lengths)])
    assert capfd.readouterr().err.count("can be drawn later") == 1


def test_the_step_is_the_runs_latest_and_the_run_stays_finished(tmp_path):
    env = record(gymnasium.make("CartPole-v1"), tmp_path, start_step=5000)
    env.reset(seed=0), env.step(0), env.close()
    episodes = evaluate(balance, "CartPole-v1", tmp_path, starts=2, max_steps=5)
    assert set(episodes.values("step")) == {5001} and open_run(tmp_path).status == "finished"


def test_any_number_of_workers_gives_the_same_and_the_callers_chance_is_left_alone(tmp_path):
    def chance():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, threads = chance(), torch.get_num_threads()
    alone = evaluate(shaky, "CartPole-v1", tmp_path, tag="alone", starts=25)
    assert chance() == before and torch.get_num_threads() == threads
    shared = evaluate(shaky, "CartPole-v1", tmp_path, tag="shared", starts=25, workers=2)
    assert steps_of(shared) == steps_of(alone) and len(set(shared.values("worker"))) == 2
    assert len({episode["action"].tobytes() for episode in alone}) == 25


def test_a_workers_error_reaches_the_caller(tmp_path):
    with pytest.raises(RecordkitError, match="ZeroDivisionError"):
        evaluate(lambda _: 1 // 0, lambda: gymnasium.make("CartPole-v1"), tmp_path, workers=2)


def test_recorded_episodes_are_starts(tmp_path):
    env = record(gymnasium.make("CartPole-v1"), tmp_path)
    for _ in range(8):
        env.reset()
        while not env.step(0)[2]:
            pass
    env.close()
    trained = open_run(tmp_path).recordings("train")
    again = evaluate(balance, None, tmp_path, starts=trained)
    assert again.labels["original"].tolist() == trained.values("id").tolist()
    result = compare(trained, again)
    assert (len(result.pairs), result.verdict, result.checks) == (8, "better", [])


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_a_model_acts_through_its_vec_normalize(tmp_path, algorithm):
    venv = VecNormalize(DummyVecEnv([partial(gymnasium.make, "CartPole-v1")]))
    sizes = {"n_steps": 64, "n_epochs": 1} if algorithm is PPO else {"buffer_size": 100}
    model = algorithm("MlpPolicy", venv, seed=0, **sizes).learn(64)
    venv.obs_rms.mean[:], venv.obs_rms.var[:], count = 0, 1e-4, venv.obs_rms.count

    def by_hand(observation):
        return int(model.predict(venv.normalize_obs(observation), deterministic=True)[0])

    def played(policy, **options):
        return steps_of(
            evaluate(policy, "CartPole-v1", tmp_path, starts=11, max_steps=30, **options)
        )

    with mock.patch.object(model.policy, "predict", wraps=model.policy.predict) as predict:
        assert played(model) == played(by_hand)
    assert np.abs(predict.call_args_list[0].args[0]).max() > 1  # A start is within 0.05.
    assert venv.obs_rms.count == count
    if algorithm is PPO:
        model.save(tmp_path / "model")
        with pytest.raises(InputError, match=r"\(model, VecNormalize.load"):
            played(loaded := PPO.load(tmp_path / "model"))
        assert played((loaded, venv), workers=2) == played(model) != played((loaded, None))


def test_a_module_of_torchrls_pairs_with_a_function(tmp_path):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Dropout(), torch.nn.Tanh())
    module = TensorDictModule(network, ["observation"], ["action"])
    run = partial(evaluate, env="Pendulum-v1", folder=tmp_path, starts=3, max_steps=9)
    a = run(module, tag="module")
    assert network.training
    b = run(lambda seen: network[0](torch.as_tensor(seen)).tanh().detach().numpy(), tag="function")
    np.testing.assert_allclose(steps_of(a), steps_of(b), atol=1e-5)
    assert len(compare(a, b).pairs) == 3


@pytest.mark.parametrize("stack", ["dm_env", "TorchRL"])
def test_envs_whose_reset_takes_no_seed(tmp_path, stack):
    from dm_control import suite

    make = partial(suite.load, "reacher", "easy") if stack == "dm_env" else PendulumEnv

    def act(seen):
        return np.zeros(2) if stack == "dm_env" else seen.set("action", torch.zeros(1))

    a, b = (
        evaluate(act, make, tmp_path, starts=seeds, max_steps=2) for seeds in ([1, 2, 3], [3, 1, 2])
    )
    result = compare(a, b)
    assert [a.index(x) for x, _ in result.pairs] == [0, 1, 2] and result.difference == 0
    assert [b.index(y) for _, y in result.pairs] == [1, 2, 0]


def test_a_success_that_is_reported_only_when_there_is_one(tmp_path):
    episodes = evaluate(lambda _: [-0.5], Dice, tmp_path, starts=40)
    share = (episodes.values("return") > 0).mean()
    assert 0 < share < 0.5 and episodes.values("success").mean() == share
    assert open_run(tmp_path).scalars("eval/success_rate")[1] == pytest.approx([share])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policy": "model.zip"}, "policy must be"),
        ({"env": Dice()}, "an id, or a function"),
        ({"env": None}, "which env"),
        ({"env": partial(gymnasium.make_vec, "CartPole-v1", 2)}, "single env"),
        ({"starts": 0}, "starts must be"),
        ({"starts": [1.5]}, "seed must be"),
        ({"workers": 0}, "workers must be"),
    ],
)
def test_mistakes(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate(**{"policy": balance, "env": "CartPole-v1", "folder": tmp_path} | arguments)
