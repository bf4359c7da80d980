"""The flight recorder, for clips and for episodes."""

import math

import pytest
import torch

from recordkit import (
    InputError,
    RecordkitWarning,
    VideoRecorder,
    open_recording,
    open_run,
)
from recordkit.gym import RecordEpisodes
from tests.support.episodes import Edit, observed, stored
from tests.support.gym_painted import GymPainted
from tests.support.painted import (
    Painted,
    Rendered,
    both,
    clips,
    episode,
    read,
    run,
    total_reward,
    wrap,
)


def poison(env, step):
    def edit(data, _):
        hit = (data["observation"][..., 0] == env) & (data["observation"][..., 2] >= step)
        data["speed"] = torch.where(hit, math.nan, 1.0)

    return Edit(edit)


def test_an_armed_flight_recorder_writes_nothing(logger):
    env = both(logger, Painted(50), lookback=5)
    run(env, 120), env.transform.dump(), env.close()
    assert not [path for path in logger.run_dir.glob("[!.]*/**/*") if path.is_file()]


def test_a_non_finite_value_saves_what_led_up_to_it(logger):
    env = both(logger, Painted([4, 30]), poison(1, 12), lookback=5)
    run(env, 20), env.close()
    assert clips(logger, "eval_env1") == [episode(1, 0, range(8, 13))] and not clips(
        logger, "eval_env0"
    )
    assert observed(logger) == [episode(1, 0, range(7, 13))]
    [saved], [(_, clip)] = stored(logger), open_run(logger.run_dir).clips("eval_env1")
    assert saved.reason == clip.info["reason"] == "non-finite value in next/speed"
    assert (saved.steps.tolist(), saved.length, saved.total_reward) == (
        [7, 8, 9, 10, 11],
        12,
        total_reward(1, 12),
    )
    assert [read(frame) for frame in saved.frames("eval_env1")] == episode(1, 0, range(8, 13))


def test_a_trigger_function_looks_back_across_a_reset(logger):
    def trigger(step):
        return (step["next", "observation"][..., 1:] == torch.tensor([2, 1])).all(-1)

    env = both(logger, Painted(4), lookback=3, trigger=trigger)
    run(env, 20), env.close()
    assert clips(logger) == [[(0, 1, 3), (0, 1, 4), (0, 2, 0), (0, 2, 1)]]
    assert observed(logger) == [episode(0, 1, [2, 3, 4]), episode(0, 2, 1)]
    assert [(episode.end, episode.reason) for episode in stored(logger)] == [
        ("terminated", "trigger"),
        ("cut", "trigger"),
    ]


def test_triggering_by_hand_saves_no_step_twice(logger):
    env = both(logger, Painted(99), poison(0, 1), lookback=4, trigger="manual")
    state = env.reset()
    for steps in (9, 2):
        for _ in range(steps):
            _, state = env.step_and_maybe_reset(env.rand_action(state))
        for recorder in env.transform[1], env.transform[2]:
            recorder.trigger("crash")
    assert clips(logger) == [episode(0, 0, range(6, 10)), episode(0, 0, [10, 11])]
    assert [(episode.steps.tolist(), episode.reason) for episode in stored(logger)] == [
        ([5, 6, 7, 8], "crash"),
        ([9, 10], "crash"),
    ]


def test_a_lookback_beyond_the_budget(logger):
    with pytest.raises(InputError, match=r"lookback=1000 needs.*buffer_bytes"):
        both(logger, Painted(), lookback=1000, buffer_bytes=100_000).rollout(2)


def test_the_step_that_fires_is_saved_whatever_skip_is(logger):
    env = both(logger, Rendered(30), poison(0, 7), lookback=6, skip=4)
    run(env, 12), env.close()
    assert clips(logger)[0][-1] == (0, 0, 7) and stored(logger)[0].steps.tolist() == [4, 6]
    with pytest.warns(RecordkitWarning, match="saved nothing"):
        env.transform[-1].trigger()


def test_a_flight_clip_is_logged_at_the_step_of_its_first_frame(logger):
    recorder = VideoRecorder(logger, "eval", lookback=5, trigger="manual", global_step="frames")
    run(wrap(Painted(99), recorder), 60), recorder.trigger()
    assert [step for step, _ in open_run(logger.run_dir).clips("eval")] == [55]


def test_a_trigger_before_the_first_step_stores_no_episode(tmp_path):
    env = RecordEpisodes(GymPainted(3), tmp_path, lookback=8)
    env.reset()
    env.trigger()
    env.step(0)
    env.trigger()
    env.close()
    assert [(episode.number, episode.length) for episode in open_recording(tmp_path)] == [(0, 1)]
