import gymnasium
import numpy as np
import pytest
import torch
from pettingzoo.classic import rps_v2
from skrl.agents.torch.ppo import PPO
from skrl.envs.wrappers.torch import wrap_env
from skrl.memories.torch import RandomMemory
from skrl.models.torch import CategoricalMixin, DeterministicMixin, Model
from skrl.trainers.torch import SequentialTrainer
from skrl.utils import set_seed

from recordkit import open_run, record
from tests.support.painted import decode
from tests.support.truth import recording

TIMESTEPS = 64
OPTIONS = {"render_mode": "rgb_array", "max_episode_steps": 15}


def network(mixin, outputs, spaces):
    class Network(mixin, Model):
        def __init__(self):
            Model.__init__(self, **spaces)
            mixin.__init__(self)
            self.layer = torch.nn.Linear(4, outputs)

        def compute(self, inputs, role):
            return self.layer(inputs["observations"]), {}

    return Network()


def train(env, folder):
    """Returns the agent, and what the trainer's own calls of ``render`` gave."""
    set_seed(0)
    env, rendered = wrap_env(env), []
    render = env.render
    env.render = lambda: rendered.append(render())
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    models = {"policy": network(CategoricalMixin, 2, spaces)}
    models["value"] = network(DeterministicMixin, 1, spaces)
    experiment = {"directory": str(folder), "write_interval": 1000, "checkpoint_interval": 0}
    agent = PPO(
        models=models,
        memory=RandomMemory(memory_size=16, num_envs=env.num_envs),
        cfg={"learning_epochs": 2, "experiment": experiment},
        **spaces,
    )
    settings = {"timesteps": TIMESTEPS, "render_interval": 16, "close_environment_at_exit": False}
    SequentialTrainer(env=env, agents=agent, cfg=settings | {"disable_progressbar": True}).train()
    env.close()
    return agent, rendered


@pytest.mark.parametrize(
    ("mode", "autoreset"),
    [(None, None), ("sync", "NextStep"), ("sync", "SameStep"), ("async", "NextStep")],
)
@pytest.mark.filterwarnings("ignore:The env resets within its step")
def test_steps_returns_and_pictures_are_the_trainers(tmp_path, mode, autoreset):
    def make():
        if mode is None:
            return gymnasium.make("CartPole-v1", **OPTIONS)
        how = {"autoreset_mode": autoreset} | ({"context": "fork"} if mode == "async" else {})
        return gymnasium.make_vec("CartPole-v1", 3, mode, how, **OPTIONS)

    twin, twins_pictures = train(make(), tmp_path / "twin")
    agent, pictures = train(record(make(), tmp_path / "run"), tmp_path / "skrl")
    assert torch.equal(agent.policy.layer.weight, twin.policy.layer.weight)
    assert len(pictures) == 4 and np.shape(pictures)[-3:] == (400, 600, 3)
    np.testing.assert_array_equal(pictures, twins_pictures)

    run, episodes = open_run(tmp_path / "run"), recording(tmp_path / "run")
    returns = run.scalars("train/return")[1]
    assert len(returns) > 3 and list(returns) == np.ravel(agent._track_rewards).tolist()
    # skrl counts the call in which a sub-env resets itself as a step of its next episode.
    resets = sum(episode.number > 0 for episode in episodes) if autoreset == "NextStep" else 0
    missing = TIMESTEPS * (3 if mode else 1) - episodes.summary()["length"].sum() - resets
    assert 0 <= missing <= (3 if autoreset == "NextStep" else 0)
    _, clip = run.clips("train_env0" if mode else "train")[0]
    first = next(episode for episode in episodes if episode.env == 0)
    assert len(decode(clip.path)) == first.length + (autoreset != "SameStep")


def test_a_parallel_env_of_pettingzoo_is_known_for_one(tmp_path):
    env = wrap_env(record(rps_v2.parallel_env(max_cycles=3), tmp_path, video=False))
    assert type(env).__name__ == "PettingZooWrapper"
    env.reset()
    while env.agents:
        env.step({agent: torch.tensor([[index]]) for index, agent in enumerate(env.agents)})
    env.close()
    assert recording(tmp_path)[0].returns["player_1", "reward"] == 3
