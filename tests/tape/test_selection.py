"""when, keep and overlay, which mean the same for clips and for episodes."""

import tempfile
import traceback
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recordkit import (
    CSVLogger,
    Every,
    InputError,
    Keep,
    Overlay,
    TensorDictRecorder,
    VideoRecorder,
    open_run,
)
from recordkit.gym import RecordEpisodes
from recordkit.pictures.overlay import bar_heights
from recordkit.tape.recorder import Recorder
from tests.support.episodes import assert_same, observed, split, stored
from tests.support.gym_painted import GymPainted
from tests.support.painted import (
    Painted,
    Rendered,
    both,
    clips,
    episode,
    read,
    read_grid,
    run,
    wrap,
)


@pytest.mark.parametrize(
    ("when", "numbers"),
    [
        (Every.episodes(3), [0, 3, 6]),
        (lambda n: n in (1, 2, 5), [1, 2, 5]),
        (Every.steps(5), [0, 3, 5]),
        (Every.seconds(3600), [0]),
    ],
)
def test_when(logger, when, numbers):
    env = both(logger, Rendered(2), when=when)
    run(env, 14), env.close()
    assert clips(logger) == observed(logger) == [episode(0, number, 2) for number in numbers]
    assert [episode.number for episode in stored(logger)] == numbers
    assert env.base_env.renders == 3 * len(numbers)
    assert [recorder.stats()["frames"] for recorder in env.transform] == [2 * len(numbers)] * 2


def test_every_seconds_follows_the_clock(logger, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("recordkit.tape.gates.time", SimpleNamespace(time=lambda: clock[0]))
    env = both(logger, Painted(2), when=Every.seconds(10))
    for clock[0] in (0, 9, 11, 20, 21.5):
        env.rollout(2)
    env.close()
    assert clips(logger) == observed(logger) == [episode(0, number, 2) for number in (0, 2, 4)]


def test_a_reset_without_a_step_does_not_use_up_a_turn(logger):
    env = both(logger, Painted(2), when=Every.episodes(2))
    for _ in range(3):
        env.reset(), env.rollout(2)
    env.close()
    assert clips(logger) == observed(logger) == [episode(0, 1, 2), episode(0, 5, 2)]


@pytest.mark.parametrize("on_host", [True, False])
def test_when_counts_per_sub_env(logger, on_host, monkeypatch):
    if not on_host:  # As on a GPU: the worker decides, since the masks cannot be read before.
        bind = Recorder.bind
        monkeypatch.setattr(
            Recorder,
            "bind",
            lambda self, source, tape: bind(self, replace(source, resets_on_host=False), tape),
        )
    env = both(logger, Painted([2, 5]), when=Every.episodes(2))
    rollout = run(env, 15)
    env.close()
    assert clips(logger, "eval_env0") == [episode(0, n, 2) for n in (0, 2, 4, 6)]
    assert clips(logger, "eval_env1") == [episode(1, n, 5) for n in (0, 2)]
    assert len(stored(logger)) == 6
    for recorded in stored(logger):
        assert_same(recorded.tensordict(), split(rollout)[recorded.env, recorded.number])


def test_stretches_of_steps_span_resets(logger):
    env = both(logger, Painted(3), when=Every.steps(10), max_frames=4)
    run(env, 20), env.close()
    assert clips(logger) == [episode(0, 0, 3), [(0, 3, 2), (0, 3, 3), (0, 4, 0), (0, 4, 1)]]
    assert observed(logger) == [
        episode(0, 0, 3),
        episode(0, 1, 1),
        episode(0, 3, [1, 2, 3]),
        episode(0, 4, 2),
    ]
    assert [episode.from_reset for episode in stored(logger)] == [True, True, False, True]


def test_stretches_of_a_grid_at_the_training_step(logger):
    env = wrap(
        Painted([3, 4]),
        VideoRecorder(logger, "eval", when=Every.steps(6), max_frames=2, global_step="frames"),
    )
    run(env, 14), env.close()
    assert [step for step, _ in open_run(logger.run_dir).clips("eval")] == [0, 12, 24]
    assert clips(logger, reader=read_grid)[1] == [[(0, 2, 1), (1, 1, 3)], [(0, 2, 2), (1, 1, 4)]]


def test_the_users_own_training_step(logger):
    step = [100]
    env = both(logger, Painted(2), global_step=lambda: step[0])
    for step[0] in (100, 250):
        env.rollout(2)
    env.close()
    assert [at for at, _ in open_run(logger.run_dir).clips("eval")] == [100, 250]
    assert [episode.global_step for episode in stored(logger)] == [100, 250]


def test_pause_and_resume(logger):
    env = both(logger, Rendered(9))
    state = env.reset()
    for step in range(8):
        for recorder in env.transform:
            {2: recorder.pause, 6: recorder.resume}.get(step, int)()
        _, state = env.step_and_maybe_reset(env.rand_action(state))
    env.close()
    assert clips(logger) == [episode(0, 0, 2), episode(0, 0, [7, 8])] and env.base_env.renders == 5
    assert observed(logger) == [episode(0, 0, 2), episode(0, 0, [6, 7, 8])]


@pytest.mark.parametrize(
    ("keep", "lengths"),
    [
        (lambda e: e.length > 3 and e.end == "cut", [5, 4, 6]),
        (lambda e: e.total_reward == 1.5, [2]),
        (lambda e: e.last["next", "observation"][2] == 4 and e.last["action"].shape == (2,), [4]),
        (Keep.best(2), [3, 5, 4, 6]),
        (Keep.worst(1), [3, 2, 1]),
    ],
)
def test_keep(logger, keep, lengths):
    env = both(logger, Painted(9), keep=keep)
    for length in (3, 5, 2, 4, 1, 6):
        env.rollout(length), env.transform.dump()
    env.close()
    assert (
        clips(logger) == observed(logger) and [len(clip) - 1 for clip in clips(logger)] == lengths
    )
    assert len(list((logger.run_dir / "videos").iterdir())) == len(lengths)
    assert stored(logger)[0]._shard.count["steps"] == sum(lengths)


def test_keep_on_a_batch_that_spills_to_disk(logger, monkeypatch):
    monkeypatch.setattr("recordkit.sinks.episodes.parts.IN_MEMORY", 10_000)
    monkeypatch.setattr("recordkit.sinks.episodes.parts._SEGMENT", 50_000)
    env = both(logger, Painted([2, 7, 3]), keep=lambda e: e.env > 0 and e.number % 2)
    rollout = run(env, 21)
    env.close()
    assert sorted((e.env, e.number) for e in stored(logger)) == [(1, 1), (2, 1), (2, 3), (2, 5)]
    assert clips(logger, "eval_env1") == [episode(1, 1, 7)] and not clips(logger, "eval_env0")
    for recorded in stored(logger):
        assert_same(recorded.tensordict(), split(rollout)[recorded.env, recorded.number])
        assert not recorded["next", "pixels"].flags.owndata


@pytest.mark.parametrize("kind", [VideoRecorder, TensorDictRecorder])
@pytest.mark.parametrize("option", ["keep", "when", "trigger"])
def test_a_function_that_raises_is_reported_and_loses_nothing(logger, kind, option):
    def broken(argument):
        raise LookupError("mine")

    env = wrap(
        Painted(1),
        kind(
            logger, tag="episodes", **{option: broken}, lookback=5 if option == "trigger" else None
        ),
    )
    state, raised = env.reset(), []
    for call in (lambda: env.rand_step(state), env.close):
        try:
            call()
        except LookupError as error:
            raised.append(error.__traceback__)
            call()
    [trace] = raised
    assert traceback.extract_tb(trace)[-1].name == "broken"
    assert clips(logger, "episodes") + observed(logger) == [episode(0, 0, 1)]


@pytest.mark.parametrize("kind", [VideoRecorder, TensorDictRecorder])
@pytest.mark.parametrize(
    "options",
    [
        {"trigger": "nonfinite"},
        {"lookback": 3, "keep": Keep.best(1)},
        {"lookback": 3, "trigger": "nan"},
        {"when": 5},
        {"when": Every.counter("frames", 5)},
        {"keep": "best"},
        {"keep": Keep.best(1), "when": Every.steps(9), "max_frames": 3},
    ],
)
def test_contradictions_are_refused(logger, kind, options):
    with pytest.raises(InputError, match=next(reversed(options))):
        kind(logger, tag="x", **options)


def test_contradictions_for_video(logger):
    for options in ({"make_grid": True}, {"dump_on_reset": False}):
        with pytest.raises(InputError, match=next(iter(options))):
            VideoRecorder(logger, "x", keep=Keep.best(1), **options)
    with pytest.raises(InputError, match="lookback"):
        VideoRecorder(logger, "x").trigger()


def test_the_overlay(exact):
    def policy(td):
        return td.update(
            {"action": torch.tensor([[0.0, 1.0]] * 2), "probs": torch.tensor([[1.0, 0.5]] * 2)}
        )

    overlay = Overlay(keys=["observation"], probs="probs", hold=0.1)
    env = wrap(Painted([3, 3]), VideoRecorder(exact, "eval", overlay=overlay))
    env.rollout(3, policy)
    env.close()
    frames = list(open_run(exact.run_dir).clips("eval")[0][1].frames())
    assert [read(frame[:160, 240:]) for frame in frames] == episode(1, 0, [0, 1, 2, 3, 3, 3, 3])
    assert len({frame[160:, :240].tobytes() for frame in frames}) == 4
    assert frames[1][160:, :240].tobytes() != frames[1][160:, 240:].tobytes()
    other, chosen = (
        (frames[1][160:, :240] == colour).all(-1).any(1).sum()
        for colour in ((86, 180, 233), (230, 159, 0))
    )
    assert chosen == pytest.approx(other / 2, abs=1) and other > 30
    with pytest.raises(InputError, match=r"overlay names 'speed'.*action"):
        wrap(Painted(), VideoRecorder(exact, "eval", overlay=["speed"])).rollout(1)


def test_bar_heights():
    np.testing.assert_allclose(
        bar_heights(np.array([0, np.log(3), -np.inf]), is_logits=True), [0.25, 0.75, 0]
    )
    np.testing.assert_allclose(
        bar_heights(np.array([-4.0, 6, np.nan]), is_logits=False), [0.1, 1, 0]
    )


@given(
    st.sampled_from([7, [4, 7]]),
    st.integers(1, 4),
    st.sampled_from(
        [
            {},
            {"make_grid": False},
            {"max_frames": 3},
            {"when": Every.episodes(2)},
            {"dump_on_reset": False},
        ]
    ),
    st.lists(
        st.sampled_from(["step"] * 12 + ["pause", "resume", "resume", "dump"]),
        min_size=9,
        max_size=60,
    ),
)
def test_rendering_on_demand_gives_the_clips_that_a_pixel_key_gives(lengths, skip, options, script):
    results = []
    for make in (Painted, Rendered):
        with tempfile.TemporaryDirectory() as folder, CSVLogger("run", folder, "memmap") as logger:
            recorder = VideoRecorder(logger, "eval", skip=skip, **options)
            env = wrap(make(lengths), recorder)
            state = env.reset()
            for move in [*script, "dump"]:
                if move == "step":
                    _, state = env.step_and_maybe_reset(env.rand_action(state))
                else:
                    getattr(recorder, move)()
            names = open_run(logger.run_dir).names("clips")
            results.append([clips(logger, name, read_grid) for name in names])
    assert results[0] == results[1]


def test_rendered_stretches_with_skip_are_whole(logger):
    env = wrap(
        Rendered(25), VideoRecorder(logger, "eval", when=Every.steps(20), max_frames=4, skip=3)
    )
    run(env, 80), env.close()
    assert clips(logger)[3] == episode(0, 2, [11, 13, 16, 19])


@pytest.mark.parametrize("commits", [False, True])
def test_keep_is_shown_only_what_the_last_step_had(tmp_path, commits):
    """The reset that ends the episode may reach the worker with its last step, or after it."""

    class EarlyBonus(GymPainted):
        def step(self, action):
            *outputs, info = super().step(action)
            return *outputs, info if self.steps == 1 else {}

    lasts = []
    env = RecordEpisodes(
        EarlyBonus(9),
        tmp_path,
        info_keys=["bonus"],
        keep=lambda outcome: lasts.append(outcome.last),
    )
    for length in (1, 2, 1):
        env.reset()
        for _ in range(length):
            env.step(0)
            if commits:
                env.dump()
    env.close()
    assert [last.get(("next", "bonus")) for last in lasts] == [1.5, None, 1.5]


@pytest.mark.parametrize("commits", [False, True])
def test_keep_is_shown_a_number_whose_dtype_has_changed_as_a_number(tmp_path, commits):
    class WholeAtFirst(GymPainted):
        def step(self, action):
            return *super().step(action)[:4], {"bonus": 1 if self.steps == 1 else 2.5}

    lasts = []
    env = RecordEpisodes(
        WholeAtFirst(9), tmp_path, info_keys=["bonus"], keep=lambda it: lasts.append(it.last)
    )
    env.reset()
    for _ in range(2):
        env.step(0)
        if commits:
            env.dump()
    env.reset(), env.close()
    bonus = lasts[0]["next", "bonus"]
    assert (type(bonus), bonus) == (np.float64, 2.5)


@pytest.mark.parametrize("make", [TensorDictRecorder, partial(VideoRecorder, tag="eval")])
@pytest.mark.parametrize("native", [False, True])
@pytest.mark.filterwarnings("ignore:The env resets within its step")
def test_keep_is_never_shown_the_next_episodes_observation(logger, make, native):
    ended = []
    env = wrap(Painted([2, 3], native=native), make(logger, keep=ended.append))
    run(env, 4), env.close()
    seen = [outcome.last.get(("next", "observation")) for outcome in ended]
    assert [outcome.end for outcome in ended] == ["terminated"] * 3 + ["cut"]
    terminal = [None] * 3 if native else [[0, 0, 2], [1, 0, 3], [0, 1, 2]]
    assert [None if observation is None else observation.tolist() for observation in seen] == [
        *terminal,
        [1, 1, 1],
    ]
    assert all(("next", "reward") in outcome.last for outcome in ended)


def test_keep_may_pause_its_recorder_but_not_wait_for_it(logger):
    recorder = TensorDictRecorder(logger, keep=lambda episode: recorder.pause() or recorder.dump())
    env = wrap(Painted(2), recorder)
    with pytest.raises(InputError, match="only pause"):
        env.rollout(2), recorder.dump()
    run(env, 9), env.close()
    assert len(stored(logger)) == 1


def test_the_ranking_outlives_a_close(logger):
    env = both(logger, Painted(2), keep=Keep.best(1))
    for _ in range(3):
        env.rollout(2), env.close()
    assert len(stored(logger)) == len(clips(logger)) == 1
