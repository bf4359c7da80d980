"""A control or an option of ``record`` reaches every part, and the env keeps all that it had."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from recordkit import InputError, RecordkitWarning, open_run, record
from tests.support.gym_painted import GymPainted, play, vector
from tests.support.painted import HEIGHT, WIDTH, clips, paint
from tests.support.stacks import LENGTH, STACKS, PettingZoo, Script
from tests.support.truth import assert_painted, recording
from tests.support.warned import our_count

PICTURES = Script(
    lambda tick: paint(0, 0, tick).numpy(), space=spaces.Box(0, 255, (HEIGHT, WIDTH, 3), np.uint8)
)


def filmed_ticks(folder):
    names = open_run(folder).names("clips")
    return [[tick for *_, tick in clip] for name in names for clip in clips(folder, name)]


def stored_ticks(played):
    """The reward of each step is its tick."""
    return [episode.rewards.tolist() for episode in played.episodes()]


def logged_returns(played):
    return open_run(played.folder).scalars("train/return")[1].tolist()[:: played.lanes]


@pytest.mark.parametrize("stack", STACKS)
def test_pause_stops_episodes_statistics_and_video(tmp_path, stack):
    played = stack(tmp_path, PICTURES, when=None, overlay=False).run(3 * LENGTH)
    played.env.pause()
    played.run(2 * LENGTH - 1).env.resume()
    played.run(LENGTH + 1).close()
    whole = [list(range(first, first + 5)) for first in (0, 5, 10, 25)]
    stored = [ticks[1:] for ticks in whole]
    assert stored_ticks(played) == [*stored[:3], [24], stored[3]]
    assert [episode.from_reset for episode in played.episodes()] == [True] * 3 + [False, True]
    assert logged_returns(played) == [sum(ticks) for ticks in stored]
    filmed = filmed_ticks(tmp_path)
    assert all(clip in filmed for clip in whole)
    assert not {tick for clip in filmed for tick in clip} & set(range(16, 23))


@pytest.mark.parametrize("stack", STACKS)
def test_trigger_saves_the_latest_frames(tmp_path, stack):
    played = stack(tmp_path, PICTURES, lookback=2, overlay=False).run(10 * LENGTH + 3)
    played.env.trigger("asked")
    assert [clip[-2:] for clip in filmed_ticks(tmp_path)] == [[52, 53]]
    played.close()
    assert len(filmed_ticks(tmp_path)) == 1
    assert sum(map(len, stored_ticks(played))) == 10 * LENGTH + 3


@pytest.mark.parametrize("stack", STACKS)
def test_a_paused_flight_recorder_takes_nothing(tmp_path, stack):
    played = stack(tmp_path, PICTURES, lookback=100, overlay=False).run(LENGTH + 2)
    played.env.pause()
    played.run(3 * LENGTH).env.trigger()
    played.close()
    assert all(tick <= 7 for clip in filmed_ticks(tmp_path) for tick in clip)
    assert stored_ticks(played) == [[1, 2, 3, 4], [6, 7]]
    assert logged_returns(played) == [10]


@pytest.mark.parametrize("stack", STACKS)
def test_dump_delivers_every_part_and_stats_counts_them(tmp_path, stack):
    played = stack(tmp_path, PICTURES, when=None, overlay=False).run(LENGTH + 2)
    assert played.env.dump().is_file()
    assert filmed_ticks(tmp_path) == [[0, 1, 2, 3, 4], [5, 6, 7]]
    assert stored_ticks(played) == [[1, 2, 3, 4], [6, 7]]
    assert logged_returns(played) == [10]
    assert played.env.stats()["clips"] == 2
    with pytest.raises(InputError, match="lookback="):
        played.env.trigger()


@pytest.mark.parametrize(
    "choice",
    [{"when": bool}, {"episode_trigger": bool}, {"step_trigger": bool}, {"video_length": 5}],
    ids=lambda choice: next(iter(choice)),
)
@pytest.mark.parametrize("make", [gymnasium.make, gymnasium.make_vec])
def test_a_choice_of_clips_with_no_render_mode_is_warned_of(tmp_path, make, choice):
    with pytest.warns(RecordkitWarning, match="no video.*render_mode") as caught:
        play(record(make("CartPole-v1"), tmp_path, **choice))
    assert our_count(caught) == 1
    assert not open_run(tmp_path).names("clips") and len(recording(tmp_path))


@pytest.mark.parametrize("stack", STACKS)
def test_episode_trigger_chooses_the_clips_as_when_does(tmp_path, stack):
    for option in ("when", "episode_trigger"):
        choice = {option: lambda number: number == 1}
        played = stack(tmp_path / option, PICTURES, overlay=False, **choice).run(3 * LENGTH).close()
        assert filmed_ticks(tmp_path / option) == [[5, 6, 7, 8, 9]]
        assert len(played.episodes()) == 3


@pytest.mark.parametrize("spell", [tuple, list])
@pytest.mark.parametrize("stack", [stack for stack in STACKS if stack is not PettingZoo])
def test_episode_keys_may_be_a_tuple_of_keys(tmp_path, stack, spell):
    keys = spell(("observation", "action"))
    played = stack(tmp_path, video=False, episode_keys=keys).run(2 * LENGTH).close()
    for key, first in (("observation", 5), ("action", 6), ("next/observation", 6)):
        assert played.episodes()[1][key][:, 0].tolist() == list(range(first, first + LENGTH))


def test_a_tuple_that_is_a_nested_key_stays_one_key(tmp_path):
    played = PettingZoo(tmp_path, video=False, episode_keys=("solo", "action")).run(LENGTH).close()
    [episode] = played.episodes()
    assert ("solo", "action") in episode and ("solo", "observation") not in episode


def test_info_keys_may_be_a_tuple_of_keys(tmp_path):
    env = gymnasium.wrappers.RecordEpisodeStatistics(GymPainted(3))
    play(record(env, tmp_path, video=False, info_keys=("bonus", "episode")), 3)
    [episode] = recording(tmp_path)
    assert episode["next", "bonus"].tolist() == [1.5, 3, 4.5]
    assert episode["next", "episode", "l"].tolist() == [None, None, 3]


def asynchronous(mode, lengths):
    makers = vector(mode, lengths).env_fns
    mode = gymnasium.vector.AutoresetMode[mode]
    return gymnasium.vector.AsyncVectorEnv(makers, context="fork", autoreset_mode=mode)


@pytest.mark.parametrize("make", [vector, asynchronous])
def test_a_vector_env_keeps_all_that_it_had(tmp_path, make):
    bare = make("NEXT_STEP", [2, 3])
    env = record(bare, tmp_path, video=False)
    env.reset()
    public = [name for name in dir(bare) if not name.startswith("_") and hasattr(bare, name)]
    assert [name for name in public if not hasattr(env, name)] == []
    assert hasattr(env, "envs") == hasattr(bare, "envs") and not hasattr(env, "no_such_name")
    assert getattr(env, "envs", None) is getattr(bare, "envs", None)
    assert env.get_attr("length") == (2, 3)
    env.set_attr("length", [4, 1])
    assert bare.get_attr("length") == (4, 1)
    # This is how skrl renders.
    np.testing.assert_array_equal(env.call("render"), [paint(0, 0, 0), paint(1, 0, 0)])
    for _ in range(5):
        env.step(env.action_space.sample())
    env.close()
    assert {(episode.env, episode.length) for episode in assert_painted(tmp_path)} == {
        (0, 4),
        (1, 1),
    }
    assert env.closed and bare.closed


def test_an_async_vector_env_is_recorded_when_it_is_stepped_in_two_halves(tmp_path):
    env = record(asynchronous("SAME_STEP", [2, 3]), tmp_path, video=False)
    env.reset_async()
    env.reset_wait()
    for _ in range(12):
        env.step_async(env.action_space.sample())
        env.step_wait()
    env.close()
    assert_painted(tmp_path, at_least=10)
