"""TorchRL's losses, estimators and samplers get the right result from every training view."""

import itertools
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from mpe2 import simple_spread_v4
from pettingzoo.test.example_envs import generated_agents_parallel_v0
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.utils.data import DataLoader
from torchrl.data import Categorical, LazyTensorStorage, ReplayBuffer, SliceSampler
from torchrl.envs import VmasEnv
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate
from torchrl.objectives.value import GAE
from torchrl.objectives.value.functional import reward2go

import recordkit
from recordkit import InputError, LoopRecorder, Recording, RecordkitWarning, open_recording
from recordkit.gym import RecordEpisodes
from tests.support.episodes import assert_same
from tests.support.gym_painted import GymPainted, vector
from tests.support.painted import Painted, run, wrap
from tests.support.scripted import record_random
from tests.support.truth import recording
from tests.support.warned import our_count

pytestmark = pytest.mark.filterwarnings("ignore:The env resets within", "ignore:.*did not finish")
IDS, DONE, PADDING = ("collector", "traj_ids"), ("next", "done"), ("collector", "mask")
GOLDEN = Path(__file__).parents[1] / "golden"
GAMMA, LAMBDA = 0.9, 0.8


def hidden_terminals(folder):
    """Sub-env 0 terminates and 1 times out. Each observes (env, episode, step)."""
    state = np.float32([[0, 0, 0], [1, 0, 0]])
    with LoopRecorder(folder, 2, "same_step", video=False) as recorder:
        recorder.reset(state)
        for _ in range(11):
            state = state + np.float32([0, 0, 1])
            reward, done = state[:, 2].copy(), state[:, 2] == [3, 4]
            state[done] = state[done] * [1, 1, 0] + [0, 1, 0]
            recorder.step(
                np.array([0, 1]), state, reward, done & [True, False], done & [False, True]
            )
    return recording(folder)


def cut(folder):
    env = RecordEpisodes(GymPainted(5), folder)
    for steps in (3, 5, 1, 4):
        env.reset()
        for _ in range(steps):
            env.step(1)
    env.close()
    return open_recording(folder)


def still_open(folder):
    env = RecordEpisodes(vector("NEXT_STEP", [3, 9]), folder)
    env.reset(), [env.step(np.ones(2, int)) for _ in range(6)], env.dump()
    episodes = open_recording(folder)
    env.close()
    assert episodes.values("end").tolist().count("open") == 2
    return episodes


class Interrupted(GymPainted):
    def step(self, action):
        result = super().step(action)
        if (self.episode, self.steps) == (0, 3):
            raise KeyboardInterrupt
        return result


def interrupted(folder):
    env = RecordEpisodes(Interrupted(8), folder)
    env.reset(), env.step(0), env.step(0)
    with pytest.raises(KeyboardInterrupt):
        env.step(0)
    [env.step(1) for _ in range(5)], env.close()
    return open_recording(folder)


def thinned(folder):
    env = RecordEpisodes(vector("SAME_STEP", [8, 3]), folder, skip=3)
    env.reset(), [env.step(np.ones(2, int)) for _ in range(13)], env.close()
    return open_recording(folder)


def flight_recorder(folder):
    """It saves two windows of one episode, and one that reaches across a reset."""
    env = RecordEpisodes(GymPainted(12), folder, lookback=3, trigger="manual")
    env.reset()
    for step in range(1, 15):
        if env.step(2)[2]:
            env.reset()
        if step in (4, 9, 13):
            env.trigger("now")
    env.close()
    return open_recording(folder)


def split(folder):
    """The budget has dropped the first shard of a long episode, and its first observation."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("recordkit.sinks.episodes.shards.SHARD_BYTES", 1)
        env = RecordEpisodes(vector("SAME_STEP", [3, 12]), folder)
        env.reset()
        for step in range(14):
            env.step(np.ones(2, int))
            if step % 4 == 3:
                env.dump()
        env.close()
    first = min(folder.glob("*.shard"))
    first.rename(folder.parent / "dropped")
    return open_recording(folder)


def no_flags(folder):
    options = {"in_keys": ["observation", "action", "reward"]}
    env = RecordEpisodes(gymnasium.wrappers.TimeLimit(GymPainted(9), 4), folder, **options)
    for length in (3, 9):
        env.unwrapped.length = length
        env.reset(), [env.step(0) for _ in range(min(length, 4))]
    env.close()
    return open_recording(folder)


def first_release(kind):
    def opened(folder):
        return open_recording(GOLDEN / "v1-kinds" / kind / "episodes/train")

    opened.__name__ = f"golden {kind}"
    return opened


KINDS = [hidden_terminals, cut, still_open, interrupted, thinned, flight_recorder, split, no_flags]
KINDS += map(first_release, ["compressed", "thinned", "killed", "gymnasium"])


@pytest.fixture(scope="module", params=KINDS, ids=lambda make: make.__name__)
def episodes(request, tmp_path_factory):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RecordkitWarning)
        return request.param(tmp_path_factory.mktemp("run") / "episodes")


def trajectories(episodes):
    """By plain Python: lists of (observation, reward, next observation or None if terminated)."""
    runs = []
    for episode in episodes.filter(lambda episode: "observation" in episode):
        before, after = episode["observation"].tolist(), episode["next/observation"].tolist()
        latest = None
        for at, number in enumerate(episode.steps.tolist()):
            is_terminal = episode.end == "terminated" and number == episode.length - 1
            if before[at][0] is None or (after[at][0] is None and not is_terminal):
                continue
            if number - 1 != latest:
                runs.append([])
            step = before[at], float(episode.rewards[at]), None if is_terminal else after[at]
            runs[-1].append(step)
            latest = number
    return runs


def all_steps(episodes):
    storage = episodes.storage()
    return storage[0 : len(storage)]


@pytest.mark.filterwarnings("ignore:In the tensordict export")
def test_every_view_has_the_same_finite_steps(episodes, tmp_path):
    steps, expected = all_steps(episodes), trajectories(episodes)
    assert steps["observation"].tolist() == [
        step[0] for trajectory in expected for step in trajectory
    ]
    assert steps[IDS].unique_consecutive(return_counts=True)[1].tolist() == list(map(len, expected))
    assert len(steps[IDS].unique()) == len(expected)
    assert all(values.isfinite().all() for values in steps.values(True, True))
    flags = steps["next", "terminated"], steps["next", "truncated"]
    assert torch.equal(steps[DONE], flags[0] ^ flags[1])
    assert_same(episodes.to_replay_buffer()[:].exclude("index"), steps)
    [loaded] = DataLoader(episodes.dataset(), len(steps))
    assert_same(TensorDict(loaded, batch_size=[len(steps), 1])[:, 0], steps)
    exported = recordkit.export(episodes, tmp_path / "out", "tensordict")
    assert_same(TensorDict.load_memmap(exported), steps)


def test_the_blocks_in_which_steps_are_scanned_change_nothing(episodes, monkeypatch):
    expected = all_steps(episodes)
    monkeypatch.setattr("recordkit.reading.transitions.BLOCK_STEPS", 2)
    assert_same(all_steps(episodes), expected)


def test_returns_and_advantages(episodes):
    steps, returns, advantages = all_steps(episodes), [], []
    for trajectory in reversed(trajectories(episodes)):
        total = advantage = 0
        for before, reward, after in reversed(trajectory):
            total = reward + GAMMA * total
            error = reward + (0 if after is None else GAMMA * (sum(after) + 1)) - (sum(before) + 1)
            advantage = error + GAMMA * LAMBDA * advantage
            returns.insert(0, total), advantages.insert(0, advantage)
    to_go = reward2go(steps["next", "reward"], steps[DONE], GAMMA)
    assert to_go[:, 0].tolist() == pytest.approx(returns, rel=1e-5)
    critic = TensorDictModule(lambda seen: seen.sum(-1, True) + 1, "observation", "state_value")
    GAE(gamma=GAMMA, lmbda=LAMBDA, value_network=critic)(steps)
    assert steps["advantage"][:, 0].tolist() == pytest.approx(advantages, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("options", [{"end_key": DONE}, {"traj_key": IDS}], ids=["ends", "ids"])
@pytest.mark.parametrize("is_copy", [False, True], ids=["files", "copy"])
def test_slices_are_of_consecutive_steps(episodes, options, is_copy):
    torch.manual_seed(0)
    storage = episodes.to_replay_buffer().storage if is_copy else episodes.storage()
    buffer = ReplayBuffer(storage=storage, sampler=SliceSampler(slice_len=2, **options))
    slices = buffer.sample(2 * 400)["observation"].reshape(400, 2, -1).tolist()
    pairs = [
        [a[0], b[0]]
        for trajectory in trajectories(episodes)
        for a, b in itertools.pairwise(trajectory)
    ]
    assert set(map(str, slices)) == set(map(str, pairs))


def dqn():
    torch.manual_seed(0)
    actor = QValueActor(torch.nn.Linear(3, 3), spec=Categorical(3), action_space="categorical")
    loss = DQNLoss(actor, action_space="categorical")
    loss.make_value_estimator(gamma=GAMMA)
    return actor, loss, SoftUpdate(loss, eps=0.5)


def test_a_dqn_gets_the_right_loss_and_its_weights_stay_finite(tmp_path):
    episodes = hidden_terminals(tmp_path)
    (actor, loss, updater), errors = dqn(), []
    for before, reward, after in itertools.chain(*trajectories(episodes)):
        best = 0 if after is None else actor(torch.tensor(after))[1].max()
        errors.append(actor(torch.tensor(before))[1][int(before[0])] - reward - GAMMA * best)
    keys = ["observation", "action", "next/observation", "next/reward"]
    buffer = ReplayBuffer(storage=episodes.storage(keys=keys), batch_size=16)
    torch.testing.assert_close(loss(buffer[0:99])["loss"], torch.stack(errors).square().mean())
    optimizer = torch.optim.Adam(loss.parameters())
    for _ in range(10):
        optimizer.zero_grad(), loss(buffer.sample())["loss"].backward()
        optimizer.step(), updater.step()
    assert all(parameter.isfinite().all() for parameter in loss.parameters())


def test_a_learner_that_needs_no_next_observation_keeps_the_timed_out_steps(tmp_path):
    episodes = hidden_terminals(tmp_path)
    assert len(episodes.storage()) == 20
    assert len(episodes.storage(keys=["observation", "action"])) == 22


def test_an_interrupted_step_costs_one_transition(tmp_path):
    steps = interrupted(tmp_path).to_replay_buffer()[:]
    assert steps["observation"][:, 2].tolist() == [0, 1, 4, 5, 6, 7]
    assert steps["next", "truncated"][:, 0].tolist() == [0, 1, 0, 0, 0, 0]


def test_an_episodes_first_trajectory_has_its_position_as_its_id(tmp_path):
    episodes = thinned(tmp_path)[:2]
    assert [episode.steps.tolist() for episode in episodes] == [[0, 3, 6, 7], [0, 2]]
    assert episodes.storage()[:][IDS].tolist() == [0, 2, 3, 3, 1, 4]


def test_short_episodes_are_counted_or_padded(tmp_path):
    episodes = cut(tmp_path)
    with pytest.warns(RecordkitWarning, match="2 of 4 episodes .* pad=True") as caught:
        assert len(episodes.dataset(4)) == 3
    assert our_count(caught) == 1
    with pytest.raises(InputError, match=r"longest episode has 5.*pad=True"):
        episodes.dataset(20)
    for stride, expected in [(1, [3, 4, 4, 1, 4]), (4, [3, 4, 1, 1, 4]), (5, [3, 4, 1, 4])]:
        [batch] = DataLoader(episodes.dataset(4, stride=stride, pad=True), 99)
        assert batch["collector"]["mask"].sum(1).tolist() == expected
    [batch] = DataLoader(episodes.dataset(20, pad=True), 99)
    padded = TensorDict(batch, batch_size=[4, 20])
    assert torch.equal(padded.pop("priority_weight"), padded[PADDING].float())
    assert_same(padded[padded[PADDING]].exclude(PADDING), all_steps(episodes))
    to_go = reward2go(padded["next", "reward"], padded[DONE], 1.0)
    assert to_go[:, 0, 0].tolist() == pytest.approx(episodes.values("return").tolist())


def test_a_loss_heeds_the_mask_of_the_padding(tmp_path):
    episodes, (_, loss, _) = cut(tmp_path), dqn()
    [batch] = DataLoader(episodes.dataset(20, pad=True), 99)
    padded = TensorDict(batch, batch_size=[4, 20])
    torch.testing.assert_close(loss(padded)["loss"], loss(all_steps(episodes))["loss"])


def test_a_loss_that_reads_no_mask_gives_the_padding_no_weight(tmp_path):
    episodes, (_, loss, _) = cut(tmp_path), dqn()
    [batch] = DataLoader(episodes.dataset(20, pad=True), 99)
    unmasked = TensorDict(batch, batch_size=[4, 20]).exclude(PADDING)
    torch.testing.assert_close(loss(unmasked)["loss"], loss(all_steps(episodes))["loss"])


def test_every_group_of_agents_ends_truncated(tmp_path):
    base = VmasEnv("navigation", num_envs=2, n_agents=3, max_steps=4, seed=0)
    env = wrap(base, recordkit.TensorDictRecorder(tmp_path))
    run(env, 6), env.close()
    for episodes in (open_recording(tmp_path), first_release("agents")(None)):
        steps = all_steps(episodes)
        rewards = steps["next", "agents", "reward"]
        to_go = reward2go(rewards, steps[DONE][:, None].expand_as(rewards), 1.0, time_dim=0)
        expected = np.stack([episode.returns["agents", "reward"] for episode in episodes])
        np.testing.assert_allclose(to_go[[0, 4, 8, 10]], expected, atol=1e-5)
        assert "priority_weight" not in episodes.dataset(9, pad=True)[0]


@pytest.mark.filterwarnings("ignore::UserWarning:pettingzoo")
def test_agents_that_come_and_go_cost_no_step(tmp_path):
    env = recordkit.record(generated_agents_parallel_v0.parallel_env(), tmp_path, video=False)
    env.reset(seed=0)
    for _ in range(25):
        env.step({agent: env.action_space(agent).sample() for agent in env.agents})
    env.close()
    [episode] = episodes = recording(tmp_path)
    steps = episodes.to_replay_buffer()[:]
    assert len(steps) == 25 and len(episode.reward_keys) > 3
    for _, agent, _ in episode.reward_keys:
        rewards, seen = steps["next", agent, "reward"], episode["next", agent, "observation"]
        to_go = reward2go(rewards, steps["next", agent, "done"], 1.0)
        assert float(to_go[0]) == pytest.approx(episode.returns[agent, "reward"][0], abs=1e-4)
        assert steps["next", agent, "done"][-1]
        np.testing.assert_array_equal(steps["next", agent, "observation"], np.ma.filled(seen, 0))


@pytest.mark.filterwarnings("ignore::UserWarning:pettingzoo")
def test_every_turn_is_kept(tmp_path):
    env = recordkit.record(simple_spread_v4.env(max_cycles=2), tmp_path, video=False)
    env.reset(seed=0)
    for _ in env.agent_iter():
        env.step(None if env.last()[3] else 0)
    env.close()
    steps = all_steps(recording(tmp_path))
    assert steps["present", "agent_1", "observation"].tolist() == [0, 1, 0] * 3
    assert steps[DONE][:, 0].tolist() == [0] * 8 + [1]


def test_done_alone_does_not_make_a_cut_episode_terminated(tmp_path):
    env = wrap(Painted([3]), recordkit.TensorDictRecorder(tmp_path))
    run(env, 5), env.close()
    steps = open_recording(tmp_path).storage(keys=["next/done"])[0:5]
    assert steps["next", "terminated"][:, 0].tolist() == [0, 0, 1, 0, 0]
    buffer = ReplayBuffer(storage=LazyTensorStorage(99))
    buffer.extend(steps.select(DONE))
    with pytest.raises(InputError, match="no next/terminated"):
        open_recording(tmp_path).to_replay_buffer(buffer, keys=["next/done"])


def test_a_buffer_gets_no_unmarked_zeros(tmp_path):
    episodes, _ = record_random(tmp_path, 0)
    steps = episodes.to_replay_buffer()[:].exclude("present", "index")
    buffers = [ReplayBuffer(storage=LazyTensorStorage(999)) for _ in range(2)]
    buffers[0].extend(steps), buffers[1].extend(steps.exclude(("next", "extra")))
    with pytest.raises(InputError, match=r"lack next/extra.*no mask"):
        episodes.to_replay_buffer(buffers[0])
    assert episodes.to_replay_buffer(buffers[1])[:].get(("next", "extra"), None) is None


def test_episodes_that_observe_different_things_are_refused(tmp_path):
    for name, pixels in (("a", None), ("b", lambda picture: picture)):
        env = wrap(Painted([2], pixels=pixels), recordkit.TensorDictRecorder(tmp_path / name))
        run(env, 2), env.close()
    both = Recording.join([open_recording(tmp_path / name) for name in "ab"])
    with pytest.raises(InputError, match=r"Only some of these episodes have .*pixels.*keys="):
        both.storage()
    assert len(both.storage(keys=["observation", "next/observation"])) == 4
