"""What is kept for making an episode again: that it is hidden, harmless, and can be left out."""

import copy
import gc
import pickle
import shutil
import weakref
from pathlib import Path

import cloudpickle
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from torchrl.envs import GymEnv

import recordkit
from recordkit import InputError, LoopRecorder, ReplayError, TensorDictRecorder, open_recording
from recordkit.gym import RecordEpisodes
from tests.support.devices import NoWaiting, imitated_device
from tests.support.playing import DOT_STATE, Dot, episodes_of, make_dot, play, recorded
from tests.support.simulators import Balls, put_balls


def test_no_reader_or_export_shows_it(tmp_path):
    kept = recorded(gymnasium.make("Pendulum-v1"), tmp_path / "on")
    plain = recorded(gymnasium.make("Pendulum-v1"), tmp_path / "off", replay=False)
    assert [episode.seed for episode in kept] == [3, None] and plain[0].seed is None
    assert kept.schema == plain.schema and kept[1].keys() == plain[1].keys()
    assert (kept[1].tensordict() == plain[1].tensordict()).all()
    for name, episodes in (("on", kept), ("off", plain)):
        recordkit.export(episodes, tmp_path / f"{name}.npz")
    assert np.load(tmp_path / "on.npz").files == np.load(tmp_path / "off.npz").files


def test_keep_and_the_flight_recorder_dont_see_it(tmp_path):
    seen = set()
    state = (lambda env: np.nan, print)
    options = {"state": state, "lookback": 5, "trigger": "nonfinite"}
    play(RecordEpisodes(Dot(), tmp_path / "a", **options), [30])
    assert not list(tmp_path.glob("a/*.shard"))
    play(RecordEpisodes(Dot(), tmp_path, state=state, keep=lambda it: seen.update(it.last)), [30])
    assert "action" in seen and "replay" not in str(seen)


@pytest.mark.parametrize("name", ["CartPole-v1", "LunarLander-v3", "HalfCheetah-v5"])
def test_a_seeded_run_is_unchanged(tmp_path, name):
    bare, inner = gymnasium.make(name), gymnasium.make(name)
    play(bare, [30] * 3), play(recordkit.record(inner, tmp_path, video=False), [30] * 3)
    assert bare.np_random.bit_generator.state == inner.np_random.bit_generator.state
    assert np.array_equal(bare.reset()[0], inner.reset()[0])


def test_the_env_is_still_copied_checked_and_freed(tmp_path):
    env = recordkit.record(Dot(), tmp_path, video=False)
    env.reset(seed=1)
    data = pickle.dumps(env.unwrapped)
    assert b"recordkit" not in data
    for twin in (pickle.loads(data), copy.deepcopy(env.unwrapped), copy.copy(env.unwrapped)):
        before = env.unwrapped.place
        assert twin.reset(seed=2)[0] == twin.place != before == env.unwrapped.place
    check_env(env.unwrapped, skip_render_check=True)
    env.close()
    base = weakref.ref(env.unwrapped)
    recorder = env._recorder
    del env
    gc.collect()
    assert base() is None and not recorder.is_open


def test_it_survives_a_pause_some_sub_envs_and_a_copy(tmp_path):
    batch = gymnasium.make_vec("Dot-v0", 3, "sync")
    env = recordkit.record(batch, tmp_path, video=False, episode_envs=[2, 0])
    env.pause()
    env.reset(seed=10)
    env.resume()
    for step in range(70):
        env.step(np.ones(3, int))
        if step in (25, 30):
            (env.pause if step == 25 else env.resume)()
    env.close()
    copied = recordkit.export(episodes_of(tmp_path), tmp_path / "copy", "recording")
    episodes = open_recording(copied).where("env == 2")
    assert [(episode.seed, episode.from_reset) for episode in episodes] == [
        *((12, True), (None, True), (None, False), (None, True), (None, True))
    ]
    for episode in episodes:
        if episode.from_reset:
            assert recordkit.find_divergence(Dot(), episode) is None
    with pytest.raises(ReplayError, match="every step since the reset"):
        episodes[2].frames()


def test_each_sub_env_has_its_own_recipe(tmp_path):
    makers = [lambda colour=colour: gymnasium.make("Dot-v0", colour=colour) for colour in (50, 90)]
    env = recordkit.record(gymnasium.vector.SyncVectorEnv(makers), tmp_path, video=False)
    env.reset(), env.step(np.ones(2, int)), env.close()
    assert [next(episode.frames()).max() for episode in episodes_of(tmp_path)] == [50, 90]


def test_an_episode_with_no_reset_of_its_own_has_no_seed(tmp_path):
    class Lives(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=seed) if seed else (np.array([self.env.place]), {})

    assert [episode.seed for episode in recorded(Lives(Dot()), tmp_path)] == [3, None]


def test_the_reason_is_the_true_one(tmp_path):
    def reason(episode, **options):
        with pytest.raises(ReplayError, match="has no pictures stored") as info:
            episode.frames(**options)
        return str(info.value)

    assert "replay=False" in reason(recorded(Dot(), tmp_path / "off", replay=False)[0])
    assert "actions were not" in reason(recorded(Dot(), tmp_path / "k", episode_keys=["reward"])[0])
    pool = gymnasium.make_vec("CartPole-v1", 2, "async")
    pool.pids = vars(pool).pop("processes")  # As a pool of another make might have it.
    pool = recordkit.record(pool, tmp_path, video=False)
    pool.unwrapped.processes = pool.pids
    pool.reset(), pool.step(np.ones(2, int)), pool.close()
    assert "state=(get, set)" in reason(episodes_of(tmp_path)[0])
    added = TensorDictRecorder(tmp_path / "added")
    added.add(GymEnv("CartPole-v1").rollout(3)), added.close()
    assert "added in batches" in reason(open_recording(tmp_path / "added")[0])
    with LoopRecorder(tmp_path / "loop") as loop:
        loop.reset(np.zeros(2)), loop.step(0, np.ones(2), 1.0, True)
    assert "state=(get, set)" in reason(episodes_of(tmp_path / "loop")[0], make_env=make_dot)
    old = shutil.copytree(Path(__file__).parents[1] / "golden/v1", tmp_path / "old")
    episode = open_recording(next(old.rglob("*.shard")).parent)[0]
    with pytest.raises(ReplayError, match="release that recorded it"):
        episode.restore(Dot())

    class Blind(Dot):
        def render(self):
            return None

    unchecked = recorded(Dot(), tmp_path / "u", episode_keys=["action"])[0]
    with pytest.raises(ReplayError, match="cannot be checked"):
        list(unchecked.frames(make_env=make_dot))
    episode = recorded(Dot(), tmp_path / "d")[0]
    for make_env, words in (
        (Blind, "Blind draws no pictures"),
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: __import__("os")._exit(7), "ended with code 7"),
    ):
        with pytest.raises(ReplayError, match=words):
            list(episode.frames(make_env=make_env))


def test_a_class_that_is_pickled_whole_has_its_own_reset(tmp_path):
    class Local(Dot):
        def reset(self, seed=None, options=None):
            return super().reset(seed=seed, options=options)

    recorded(Local(), tmp_path)
    assert b"recordkit.replay" not in cloudpickle.dumps(Local())


def test_odd_envs_are_recorded_all_the_same(tmp_path):
    listing, hilly, blind = Dot(), gymnasium.make("MountainCar-v0"), gymnasium.make("Hopper-v5")
    listing.envs, hilly.unwrapped.goal_position = ["forest", "desert"], np.array([0.4])
    blind.unwrapped.mujoco_renderer = None
    for number, env in enumerate((listing, hilly, blind)):
        episode = recorded(env, tmp_path / str(number))[1]
        assert recordkit.find_divergence(env, episode) is None


def test_a_reset_that_tries_again_or_takes_its_seed_by_position(tmp_path):
    class Picky(Dot):
        def reset(self, seed=None, options=None):
            result = super().reset(seed=seed)
            return result if self.place > 18 else self.reset()

    class Positional(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed, options)

    episodes = recorded(Positional(Picky()), tmp_path, [2] * 4)
    assert episodes[0].seed == 3
    assert all(
        recordkit.find_divergence(Positional(Picky()), episode) is None for episode in episodes
    )


def test_bad_options(tmp_path):
    for options in ({"state": print}, {"replay": "no"}, {"replay": False, "state": DOT_STATE}):
        with pytest.raises(InputError, match=r"state|replay"):
            recordkit.record(Dot(), tmp_path, **options)
    env = recordkit.record(Dot(), tmp_path, video=False, state=(lambda env: env, print))
    with pytest.raises(InputError, match="returned a Dot"):
        env.reset()


@pytest.mark.filterwarnings("ignore:The env resets within its step")
def test_state_of_a_batch_on_an_imitated_device(tmp_path):
    state = (lambda env: (env.place, env.age), put_balls)
    with imitated_device():
        env = recordkit.record(Balls(3), tmp_path, video=False, state=state)
        env.reset()
        with NoWaiting():
            for _ in range(12):
                env.step(torch.full((3, 1), 5.0))
        env.close()
    episode = episodes_of(tmp_path).where("env == 2")[1]
    places = episode["observation"][:, 0].astype(np.uint8).tolist()
    # The pose at the end was never seen, so there is no picture of it.
    assert [frame[0, 0, 0] for frame in episode.frames(make_env=Balls, state=state)] == places
    with pytest.raises(ReplayError, match="Pass the same state="):
        episode.frames(make_env=Balls)
    other = Balls(2)
    seen = episode.restore(other, 3, state=state)
    assert seen.tolist() == other.place.tolist() == [episode["observation"][3].tolist()] * 2
    assert other.age.tolist() == [3, 3]


def test_state_from_a_loop(tmp_path):
    env = Dot("rgb_array", shaky_from=0)
    state = (lambda _: DOT_STATE[0](env), DOT_STATE[1])
    with LoopRecorder(tmp_path, state=state) as loop:
        loop.reset(env.reset()[0])
        loop.step(1, *env.step(1)[:4])
    last = list(episodes_of(tmp_path)[0].frames(make_env=make_dot, state=DOT_STATE))[-1]
    assert np.array_equal(last, env.render())
