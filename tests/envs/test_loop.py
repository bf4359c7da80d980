import contextlib
import itertools

import numpy as np
import pytest
import torch

from recordkit import (
    CSVLogger,
    InputError,
    LoopRecorder,
    RecordkitWarning,
    annotate,
    open_run,
    record,
)
from tests.support.devices import imitated_device
from tests.support.episodes import assert_same
from tests.support.gym_painted import GymPainted, vector
from tests.support.painted import clips, episode, paint
from tests.support.processes import python
from tests.support.truth import assert_painted, recording, rows

MODES = {"none": "DISABLED", "same_step": "SAME_STEP", "next_step": "NEXT_STEP"}
LIBRARIES = {"numpy": np.array, "torch": torch.tensor, "device": torch.tensor}


@pytest.fixture(params=LIBRARIES)
def convert(request):
    with imitated_device() if request.param == "device" else contextlib.nullcontext():
        yield LIBRARIES[request.param]


def finals(info, observation):
    finals = info.get("final_obs", [None] * len(observation))
    return np.stack(
        [
            now * np.nan if last is None else last
            for last, now in zip(finals, observation, strict=True)
        ]
    )


@pytest.mark.parametrize("mode", MODES)
def test_it_writes_what_record_does(tmp_path, mode, convert):
    env = record(vector(MODES[mode], [2, 3, 1]), tmp_path / "record", video=False)
    with LoopRecorder(tmp_path / "loop", 3, mode) as recorder:
        recorder.reset(convert(env.reset()[0]))
        for step in range(9):
            action = np.full(3, step % 3)
            observation, reward, terminated, truncated, info = env.step(action)
            final = convert(finals(info, observation)) if mode == "same_step" else None
            recorder.step(
                *map(convert, (action, observation, reward, terminated, truncated)), final
            )
            if mode == "none" and terminated.any():
                recorder.reset(
                    convert(env.reset(options={"reset_mask": terminated})[0]), convert(terminated)
                )
    env.close()
    ours, theirs = assert_painted(tmp_path / "loop"), recording(tmp_path / "record")
    for our_episode, their_episode in zip(ours, theirs, strict=True):
        stored = our_episode.tensordict().exclude("present")
        assert_same(stored.set("action", stored["action"].long()), their_episode.tensordict())
        assert (our_episode.env, our_episode.number, our_episode.global_step) == (
            their_episode.env,
            their_episode.number,
            their_episode.global_step,
        )
    logs = [open_run(tmp_path / name).scalars("train/return") for name in ("loop", "record")]
    np.testing.assert_array_equal(*logs)


def test_buffers_that_the_env_writes_over(tmp_path):
    """As PufferLib's are, which also gives no terminal observation. Brax's flags are floats."""
    env, seen, done = vector("SAME_STEP", [2, 3]), np.zeros((2, 3), "f4"), np.zeros(2, "f4")
    with (
        pytest.warns(RecordkitWarning, match="marked missing"),
        LoopRecorder(tmp_path, 2, "same_step") as recorder,
    ):
        seen[:] = env.reset()[0]
        recorder.reset({"state": seen})
        for step in range(10):
            if step in (3, 4):
                recorder.pause() if step == 3 else recorder.resume()
            seen[:], reward, done[:], _, _ = env.step(np.zeros(2, int))
            recorder.step([0, 0], {"state": seen}, reward, done)
    late = [episode for episode in recording(tmp_path) if not episode.from_reset]
    assert [(rows(episode, "state"), rows(episode, ("next", "state"))) for episode in late] == [
        ([(1, 1, 1), (1, 1, 2)], [(1, 1, 2), None])
    ]


def test_one_env_with_frames_and_a_first_observation_of_another_dtype(tmp_path):
    env = GymPainted(3)
    with LoopRecorder(
        tmp_path, overlay=False, fps=10, action_space=env.action_space, info_keys=["bonus"]
    ) as recorder:
        for _ in range(3):
            recorder.reset(env.reset()[0].astype(int), frame=env.render)
            for _ in range(3):
                annotate(recorder, value=0.5)
                *result, info = env.step(1)
                recorder.step(1, *result, frame=env.render, info=info)
    first = assert_painted(tmp_path, at_least=3)[0]
    assert clips(tmp_path, "train") == [episode(0, 0, 3)] and env.renders == 4
    assert first["value"].tolist() == [0.5] * 3 and first["next", "bonus"].tolist() == [1.5, 3, 4.5]
    assert (
        first.provenance["fps"] == 10 and first.provenance["spaces"]["action"]["action"]["n"] == 3
    )
    assert len(list(first.frames())) == 4


def test_frames_that_come_only_with_steps(tmp_path, convert):
    with LoopRecorder(tmp_path, 2, "none", overlay=False, envs=[1]) as recorder:
        recorder.reset(convert([0.0, 0.0]))
        for step in (1, 2, 3):
            frames = convert(paint(torch.arange(2), 0, step).numpy())
            recorder.step(convert([0, 0]), convert([1.0, 1.0]), 1.0, step == 3, frame=frames)
    assert clips(tmp_path, "train_env1") == [episode(1, 0, [1, 2, 3])]


def test_a_loop_that_never_resets_and_does_not_say_why(tmp_path):
    env = vector("SAME_STEP", [2, 3])
    with LoopRecorder(tmp_path, 2) as recorder:
        recorder.reset(env.reset()[0])
        for _ in range(2):
            recorder.step([0, 0], *env.step(np.zeros(2, int))[:4])
        with pytest.raises(InputError, match="autoreset="):
            recorder.step([0, 0], *env.step(np.zeros(2, int))[:4])
    assert [episode.length for episode in recording(tmp_path)] == [2, 2]


def test_an_error_from_the_background_costs_no_step(tmp_path):
    logger, steps = CSVLogger("run", tmp_path), iter([0, None, 2, 3, 4, 5, 6, 7])
    with LoopRecorder(
        logger, stats=False, video=False, global_step=lambda: next(steps) + 0
    ) as recorder:
        recorder.reset(0)
        recorder.step(0, 1, 1.0, False)
        with pytest.raises(TypeError):
            recorder.step(0, 2, 1.0, False)
        recorder.step(0, 3, 1.0, True)
    assert recording(logger.run_dir)[0]["next", "observation"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda recorder: recorder.reset({"joints": np.zeros(4)}), "'joints' has shape"),
        (lambda recorder: recorder.reset(np.zeros(3), mask=[0, 1, 2]), "mask must be flags"),
        (lambda recorder: recorder.step(np.zeros(3), np.zeros(3), 0.0, np.zeros(2)), "num_envs"),
        (
            lambda recorder: recorder.step(np.zeros(2), np.zeros(3), 0.0, False),
            "'action' has shape",
        ),
        (lambda recorder: recorder.step(0, 0, 0.0, False, final_observation=0), "same_step"),
        (lambda recorder: recorder.add({"action": np.zeros((5, 3))}), "no dict under 'next'"),
        (lambda recorder: recorder.add({"next": {"reward": np.zeros((5, 3))}}), "no 'done'"),
        (lambda recorder: recorder.add({"next": {"done": np.zeros((3, 5))}}), "num_envs"),
        (
            lambda recorder: recorder.add(
                {"action": np.zeros((4, 3)), "next": {"done": np.zeros((5, 3))}}
            ),
            "'action' has shape",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*seen no step")
def test_bad_input_is_named(tmp_path, call, message):
    with LoopRecorder(tmp_path, 3, "none") as recorder, pytest.raises(InputError, match=message):
        call(recorder)


def collect(mode, steps, gives_terminal=True, has_pixels=False):
    env, transitions = vector(MODES[mode], [2, 3, 4], has_pixels), []
    before = env.reset()[0]
    for _ in range(steps):
        after, reward, done, _, info = env.step(np.zeros(3, int))
        last = after.copy()
        for lane in np.flatnonzero(done) if mode == "same_step" and gives_terminal else ():
            last[lane] = info["final_obs"][lane]
        transitions.append((before, last, reward, done))
        before = after
    return [np.stack(column) for column in zip(*transitions, strict=True)]


def add_in_parts(recorder, columns, convert=np.array, edges=(0, 4, 5, 12)):
    for start, stop in itertools.pairwise(edges):
        before, after, reward, done = (convert(column[start:stop]) for column in columns)
        recorder.add(
            {
                "observation": before,
                "action": reward,
                "next": {"observation": after, "reward": reward, "done": done},
            }
        )


@pytest.mark.parametrize(
    ("mode", "declared"),
    [("same_step", "none"), ("same_step", "same_step"), ("next_step", "next_step")],
)
def test_rollouts(tmp_path, convert, mode, declared):
    gives_terminal = declared != "same_step"
    warns = (
        contextlib.nullcontext()
        if gives_terminal
        else pytest.warns(RecordkitWarning, match="marked missing")
    )
    with warns, LoopRecorder(tmp_path, 3, declared) as recorder:
        add_in_parts(recorder, collect(mode, 12, gives_terminal), convert)
    episodes = assert_painted(tmp_path, lacks_terminal=not gives_terminal, at_least=9)
    ended, (steps, returns) = (
        episodes.filter(end="terminated"),
        open_run(tmp_path).scalars("train/return"),
    )
    assert sorted(zip(steps, returns, strict=True)) == sorted(
        (episode.global_step + 3 * episode.length, episode.total_reward) for episode in ended
    )
    rewards = episodes[0]["next", "reward"], episodes[0].tensordict()["next", "reward"]
    assert [reward.dtype for reward in rewards] == [np.float64, torch.float32]
    assert rewards[0].shape == (2, 1)


@pytest.mark.parametrize(
    "options", [{"episodes": False}, {"episode_envs": [1]}, {"global_step": lambda: 5}]
)
def test_statistics_of_rollouts_need_no_episodes(tmp_path, options):
    with LoopRecorder(tmp_path, 3, "none", **options) as recorder:
        add_in_parts(recorder, collect("same_step", 12))
    assert sorted(open_run(tmp_path).scalars("train/length")[1]) == [2] * 6 + [3] * 4 + [4] * 3


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_the_pictures_of_rollouts_are_filmed(tmp_path, mode):
    declared = "none" if mode == "same_step" else mode
    with LoopRecorder(tmp_path, 3, declared, envs=[1], when=None, overlay=False) as recorder:
        add_in_parts(recorder, collect(mode, 12, has_pixels=True))
    assert clips(tmp_path, "train")[:3] == [episode(1, number, 3) for number in range(3)]
    second = recording(tmp_path).filter(env=1)[1]
    assert "pixels" in second and len(list(second.frames("train"))) == 4


def test_steps_and_rollouts_share_one_count(tmp_path):
    with LoopRecorder(tmp_path, 3, "none") as recorder:
        for _ in range(2):
            recorder.reset(np.zeros((3, 3), "f4"))
            recorder.step(np.zeros(3), np.ones((3, 3), "f4"), 1.0, True)
            add_in_parts(recorder, collect("same_step", 2), edges=(0, 2))
    assert [
        (episode.global_step, episode.length) for episode in recording(tmp_path).filter(env=0)
    ] == [
        (0, 1),
        (3, 2),
        (9, 1),
        (12, 2),
    ]
    assert sorted(set(open_run(tmp_path).scalars("train/return")[0])) == [3, 9, 12, 18]


@pytest.mark.slow
def test_gymnax(tmp_path):
    """In a process of its own, since JAX's threads make a later fork unsafe."""
    assert python("import tests.envs.with_gymnax", tmp_path).stdout == "compared\n"


@pytest.mark.parametrize("method", ["step", "add"])
@pytest.mark.parametrize("options", [{}, {"info_keys": ["depth"]}])
def test_success_and_reward_terms_are_kept_without_being_named(tmp_path, convert, method, options):
    steps = np.arange(8.0)[:, None].repeat(2, 1)
    info = {"is_success": steps == [3, 2], "reward_ctrl": -steps, "depth": steps}
    outputs = {"observation": steps + 1, "reward": steps, "terminated": steps % 4 == 3}
    with LoopRecorder(tmp_path, 2, "none", **options) as recorder:
        if method == "add":
            outputs, info = (
                {name: convert(value) for name, value in entries.items()}
                for entries in (outputs, info)
            )
            recorder.add({"observation": convert(steps), "next": outputs | {"info": info}})
        for step in range(8) if method == "step" else ():
            if step % 4 == 0:
                recorder.reset(convert(steps[step]))
            results = (convert(value[step]) for value in outputs.values())
            recorder.step(
                [0, 0], *results, info={name: convert(value[step]) for name, value in info.items()}
            )
    episodes, run = recording(tmp_path), open_run(tmp_path)
    assert [(episode.env, episode.number) for episode in episodes.where("success")] == [(0, 0)]
    assert episodes[0]["next", "is_success"].tolist() == [False, False, False, True]
    assert episodes[0]["next", "reward_ctrl"].tolist() == [0, -1, -2, -3]
    assert (("next", "depth") in episodes[0]) == bool(options)
    assert (("next", "info", "depth") in episodes[0]) == (method == "add" and not options)
    assert run.scalars("train/reward/reward_ctrl")[1].tolist() == [-6, -6, -22, -22]
    assert run.scalars("train/success_rate")[1][-1] == 0.25


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_a_step_counts_only_for_the_sub_envs_in_its_mask(tmp_path, convert, mode):
    env, lengths, numbers = vector(MODES[mode], [2, 7, 1]), np.array([2, 7, 1]), []
    warns = (
        pytest.warns(RecordkitWarning, match="terminal frames")
        if mode == "same_step"
        else contextlib.nullcontext()
    )
    with warns, LoopRecorder(tmp_path, 3, mode, when=None, overlay=False) as recorder:
        for _ in range(3):
            recorder.reset(convert(env.reset()[0]), frame=env.render)
            numbers.append([sub_env.episode for sub_env in env.envs])
            for step in range(7):
                *results, info = env.step(np.zeros(3, int))
                final = convert(finals(info, results[0])) if mode == "same_step" else None
                mask = convert(step < lengths)
                recorder.step([0] * 3, *map(convert, results), final, env.render, mask=mask)
    stored = {
        (episode.env, episode.number): rows(episode, ("next", "observation"))
        for episode in recording(tmp_path)
    }
    assert stored == {
        (env, batch): [(env, numbers[batch][env], step + 1) for step in range(lengths[env])]
        for batch, env in np.ndindex(3, 3)
    }
    assert open_run(tmp_path).scalars("train/length")[1].tolist() == [1, 2, 7] * 3
    frames = 1 if mode == "same_step" else 2  # Such an env has reset before it can be drawn.
    assert clips(tmp_path, "train") == [episode(0, batch[0], frames) for batch in numbers]


def test_a_mask_is_refused_unless_the_recorder_knows_how_the_env_resets(tmp_path):
    with LoopRecorder(tmp_path, 2) as recorder:
        recorder.step([0, 0], [0, 0], 1.0, False)
        with pytest.raises(InputError, match="mask needs autoreset="):
            recorder.step([0, 0], [0, 0], 1.0, False, mask=[True, False])
