"""Situations in which two features meet, each of which works alone."""

import gc
import sys

import gymnasium
import numpy as np
import pytest
import torch
from torchrl.envs import step_mdp

from recordkit import Every, Keep, TensorDictRecorder, VideoRecorder, open_run, record
from recordkit.gym import RecordEpisodes, RecordStats, RecordVideo
from recordkit.tape.tape import Stages
from tests.support.episodes import observed, stored
from tests.support.gym_painted import GymPainted, vector
from tests.support.painted import Painted, Rendered, clips, episode, read, read_grid, run, wrap
from tests.support.processes import python


def play(env, steps):
    for _ in range(steps):
        env.step(np.zeros(env.num_envs, int) if hasattr(env, "num_envs") else 0)


@pytest.mark.parametrize("has_pixels", [False, True])
def test_skip_keeps_its_beat_in_next_step_mode(exact, has_pixels):
    env = RecordVideo(vector("NEXT_STEP", [40, 25], has_pixels), exact, "eval", envs=[0], skip=4)
    env.reset()
    play(env, 3 * 41 - 1)
    env.close()
    assert clips(exact) == [episode(0, number, range(0, 41, 4)) for number in range(3)]


def test_skip_keeps_its_beat_when_a_sub_env_sits_out(exact):
    env = wrap(Rendered([40, 99]), VideoRecorder(exact, "eval", envs=[0], skip=4))
    state = env.reset()
    for step in range(81):
        step_input = env.rand_action(state).set("_step", torch.tensor([step != 6, True]))
        state = env.step_and_maybe_reset(step_input)[1].exclude("_step")
    env.close()
    assert clips(exact) == [episode(0, number, range(0, 41, 4)) for number in range(2)]


@pytest.mark.parametrize("make", [GymPainted, Rendered])
def test_an_env_that_is_wrapped_after_its_reset(exact, make):
    base = make(4)
    state = base.reset()
    env = record(base, exact, tag="episodes", when=None, overlay=None)
    for _ in range(3):
        for _ in range(4):
            state = env.step(0) if make is GymPainted else step_mdp(env.rand_step(state))
        state = env.reset()
    env.close()
    assert len(stored(exact)) == 3
    for number, recorded in enumerate(stored(exact)):
        shown = [read(frame) for frame in recorded.frames()]
        assert shown == episode(0, number, range(number == 0, 5))
        [camera] = recorded.cameras()
        assert [(at, read(frame)[2]) for at, frame in camera.pictures()][-2:] == [(3, 3), (4, 4)]


class Careless(GymPainted):
    """It scales its action in place, and returns one array again and again."""

    action_space = gymnasium.spaces.Box(-99, 99, (2,))
    reused = np.zeros(3, np.float32)

    def _observe(self):
        self.reused[:] = super()._observe()
        return self.reused

    def step(self, action):
        action *= 10
        return super().step(action)


def test_the_action_is_stored_as_it_was_given(logger):
    env = RecordEpisodes(Careless(), logger)
    env.reset()
    env.step(action := np.ones(2, np.float32))
    env.close()
    assert stored(logger)[0]["action"].tolist() == [[1, 1]] and action.tolist() == [10, 10]


def test_a_reused_array_with_skip_and_a_pause(logger):
    env = RecordEpisodes(Careless(99), logger, skip=2)
    env.reset()
    for step in range(10):
        {3: env.pause, 6: env.resume}.get(step, int)()
        env.step(np.ones(2, np.float32))
    env.close()
    pairs = [
        (episode["observation"][:, 2].tolist(), episode["next", "observation"][:, 2].tolist())
        for episode in stored(logger)
    ]
    assert pairs == [([0, 2], [1, 3]), ([6, 8], [7, 9])]


def test_a_rendered_grid_keeps_its_last_frame_across_a_partial_reset(exact):
    env = wrap(Rendered([9, 9]), VideoRecorder(exact, "eval", skip=4))
    state = step_mdp(env.rollout(5)[:, -1])
    env.reset(state.set("_reset", torch.tensor([[True], [False]])))
    env.transform.dump()
    assert [tiles[1] for tiles in clips(exact, reader=read_grid)[0]] == episode(1, 0, [0, 4, 5])


@pytest.mark.filterwarnings("ignore:.*lack their terminal frames")
@pytest.mark.parametrize("length", [4, 5, 6])
def test_same_step_mode_shows_no_episode_that_is_not_due(exact, length):
    options = {"envs": [0], "when": Every.episodes(2), "skip": 3, "dump_on_reset": False}
    env = RecordVideo(vector("SAME_STEP", [length, 7]), exact, "eval", **options)
    env.reset()
    play(env, 3 * length + 1)
    env.close()
    [clip] = clips(exact, "eval_env0")
    assert {number for _, number, _ in clip} == {0, 2}


def test_an_episode_that_began_during_a_pause_is_whole(logger):
    env = wrap(Painted(3), TensorDictRecorder(logger))
    env.transform[0].pause()
    state = env.reset()
    env.transform[0].resume()
    env.rollout(3, auto_reset=False, tensordict=state)
    env.close()
    assert [episode.from_reset for episode in stored(logger)] == [True]
    assert observed(logger) == [episode(0, 0, 3)]


def test_two_resets_of_one_sub_env_use_up_one_turn(logger):
    env = wrap(Painted([2, 99]), TensorDictRecorder(logger, when=Every.episodes(2)))
    state = env.reset()
    for _ in range(6):
        _, state = env.step_and_maybe_reset(env.rand_action(state))
        if not state["observation"][0, 2]:
            state = env.reset(state.set("_reset", torch.tensor([[True], [False]])))
    env.close()
    episodes = stored(logger).filter(env=0)
    assert [(episode.number, episode["observation"][0, 1]) for episode in episodes] == [
        (0, 0),
        (2, 4),
    ]


def test_a_setting_that_changes_keeps_a_pause_and_is_applied(logger):
    video, episodes = VideoRecorder(logger, "eval"), TensorDictRecorder(logger)
    env = wrap(Painted(4), video, episodes)
    env.rollout(4)
    video.pause()
    video.fps, episodes.skip = 10, 2
    env.rollout(4)
    video.resume()
    env.rollout(4)
    env.close()
    assert clips(logger) == [episode(0, 0, 4), episode(0, 2, 4)]
    assert [clip.fps for _, clip in open_run(logger.run_dir).clips("eval")] == [30, 10]
    assert [episode.steps.tolist() for episode in stored(logger)] == [
        [0, 1, 2, 3],
        [0, 2, 3],
        [0, 2, 3],
    ]


@pytest.mark.parametrize("frames", [1, 2, 3, 30])
def test_x265_takes_clips_of_any_length(logger, frames):
    env = wrap(Painted(99), VideoRecorder(logger, "eval", codec="libx265", max_frames=frames))
    for _ in range(3):
        env.rollout(30)
    env.close()
    assert clips(logger) == [episode(0, number, frames - 1) for number in range(3)]


def worker_calls(logger, monkeypatch, count, **options):
    """The Python calls that the worker makes for one chunk of 60 steps."""
    calls, read_chunk = [], Stages.read

    def counting(*args):
        gc.disable()  # A collection would run other objects' finalisers on this thread.
        sys.setprofile(lambda frame, event, argument: calls.append(event))
        try:
            read_chunk(*args)
        finally:
            sys.setprofile(None)
            gc.enable()

    with monkeypatch.context() as patch:
        patch.setattr("recordkit.tape.ring.SEAL_SECONDS", 600)
        patch.setattr("recordkit.sinks.episodes.sink.SEAL_SECONDS", 600)
        patch.setattr(Stages, "read", counting)
        recorder = TensorDictRecorder(logger, **options)
        env = wrap(Painted(torch.arange(count) % 16 + 2, pixels=None), recorder)
        run(env, 60)
        recorder.dump()
    env.close()
    return len(calls)


@pytest.mark.parametrize(
    "options", [{}, {"skip": 2}, {"when": Every.episodes(2)}, {"keep": Keep.worst(2)}]
)
def test_the_worker_makes_no_more_calls_for_more_episodes(logger, monkeypatch, options):
    # The first time also pays for imports.
    _, few, many = (worker_calls(logger, monkeypatch, n, **options) for n in (16, 16, 256))
    assert 0 < many < 1.1 * few


@pytest.mark.parametrize("paused", ["episodes", "statistics"])
@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP"])
def test_neighbours_can_be_paused_apart(logger, paused, mode):
    statistics = RecordStats(vector(mode, [5, 99]), logger)
    env = RecordEpisodes(statistics, logger)
    env.reset()
    play(env, 2)
    (env if paused == "episodes" else statistics).pause()
    play(env, 9)
    env.close()
    run = open_run(logger.run_dir)
    lengths = [episode.length for episode in stored(logger).filter(env=0)]
    if paused == "episodes":
        assert lengths == [2] and run.scalars("episode/return")[1].tolist() == [7.5, 7.5]
    else:
        assert lengths[:2] == [5, 5] and not run.names()


def test_a_gymnasium_process_never_imports_torch(tmp_path):
    source = """
    import sys, gymnasium, recordkit
    from recordkit.gym import RecordEpisodes, RecordVideo
    env = gymnasium.make_vec("CartPole-v1", 3, "sync", render_mode="rgb_array")
    env = recordkit.record(env, "run", size=64, center_crop=300, skip=2)
    env = RecordEpisodes(env, "best", keep=recordkit.Keep.best(1))
    env = RecordVideo(env, "flight", lookback=3, envs=[1])
    env.reset(seed=0)
    for _ in range(30):
        env.step(env.action_space.sample())
    env.trigger()
    env.close()
    assert recordkit.open_recording("best").worst().length and recordkit.open_run("flight").names("clips")
    assert not {"torch", "tensordict", "torchrl"} & set(sys.modules)
    """
    python(source, tmp_path)
