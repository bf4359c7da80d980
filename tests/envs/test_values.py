"""Every value is stored as it came: its dtype, its shape, and what it held at that moment.

A recorder makes a quick step for the values that it first sees, so each odd value is also given
after many ordinary ones.
"""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from recordkit import LoopRecorder, RecordkitWarning, open_run, record
from tests.support import gym_painted
from tests.support.stacks import (
    LENGTH,
    SAME_STEP,
    STACKS,
    Loop,
    Script,
    TorchRL,
    tick_of,
    vector_of,
)
from tests.support.truth import recording

STEPS = 11 * LENGTH
KEYS = {
    "observation": "next/observation",
    "action": "action",
    "reward": "next/reward",
    "bonus": "next/bonus",
    "annotation": "value",
}
# The ticks with an odd value. Tick 40 is a reset, and 44 is the end of that episode.
WHEN = {
    "always": range(1000),
    "late": [42],
    "at a reset": [40],
    "at an end": [44],
    "from late on": range(42, 1000),
}


def play(stack, folder, script, **options):
    info_keys = [] if "bonus" in stack.lacks else ["bonus"]
    return stack(folder, script, video=False, info_keys=info_keys, **options).run(STEPS).close()


def exactly(value):
    value = np.asarray(value)
    return value.dtype.name, value.tolist()


def assert_as_scripted(played, form=exactly):
    """Rewards are stored with a last axis of 1, as TorchRL has them."""
    script, ticks = played.script, [tick_of(step) for step in range(STEPS)]
    for lane in range(played.lanes):
        assert [episode.length for episode in played.episodes(lane)] == [LENGTH] * (STEPS // LENGTH)
        for name, key in KEYS.items():
            if name not in played.lacks and (give := getattr(script, name)):
                expected = [[give(tick)] if name == "reward" else give(tick) for tick in ticks]
                assert [*map(form, played.stored(key, lane))] == [*map(form, expected)], key
        before = [form(script.observation(tick - 1)) for tick in ticks]
        assert [*map(form, played.stored("observation", lane))] == before


def odd_at(ticks, odd, ordinary=vector_of):
    return lambda tick: odd(tick) if tick in ticks else ordinary(tick)


@pytest.mark.parametrize("when", WHEN)
@pytest.mark.parametrize("stack", STACKS)
def test_values_that_float32_would_round(tmp_path, stack, when):
    precise = odd_at(WHEN[when], lambda tick: np.float64([1_700_000_001 + tick, 0.1]))
    reward = odd_at(WHEN[when], lambda tick: np.float64(100_000_001 + tick), np.float32)
    script = Script(precise, precise, reward, precise, precise)
    form = exactly
    if stack in SAME_STEP and when in ("at a reset", "at an end"):
        # A final observation joins the batch that came with it: widened, or rounded as the env
        # has rounded that batch.
        is_rounded = when == "at an end" and not issubclass(stack, Loop)
        form = lambda value: np.asarray(value, "f4" if is_rounded else "f8").tolist()  # noqa: E731
    assert_as_scripted(play(stack, tmp_path, script), form)


@pytest.mark.parametrize("when", ["always", "late"])
@pytest.mark.parametrize("stack", STACKS)
def test_values_that_uint8_would_wrap(tmp_path, stack, when):
    wide = odd_at(WHEN[when], lambda tick: np.int64([300, -tick]), lambda tick: np.uint8([tick, 1]))
    script = Script(wide, wide, float, wide, wide, space=spaces.Box(0, 255, (2,), np.uint8))
    assert_as_scripted(play(stack, tmp_path, script))


@pytest.mark.parametrize("whole", [int, np.int64, np.float32])
@pytest.mark.parametrize("ticks", [(3, 2, 6, 7, 8), range(27, 52, 5)], ids=["early", "late"])
@pytest.mark.parametrize("stack", STACKS)
def test_a_whole_number_and_then_a_fraction(tmp_path, stack, ticks, whole):
    """Each value changes in a step of its own, so that no other gives the change away."""
    odd = dict(zip(KEYS, ticks, strict=True))
    script = Script(**{name: odd_at([odd[name]], lambda _: 0.1, whole) for name in KEYS})
    played = play(stack, tmp_path, script)
    # Python's numbers have no dtype, so they may take that of their column.
    assert_as_scripted(
        played, (lambda value: np.asarray(value).tolist()) if whole is int else exactly
    )


@pytest.mark.parametrize("shape", [(3,), (1,), (), (1, 2)], ids=str)
@pytest.mark.parametrize("stack", STACKS)
def test_a_shape_that_changes_is_not_broadcast(tmp_path, stack, shape):
    def reshaped(*ticks):
        return odd_at(ticks, lambda tick: np.full(shape, tick, np.float32))

    script = Script(reshaped(17, 39, 40), reshaped(23), float, reshaped(32), reshaped(48))
    assert_as_scripted(play(stack, tmp_path, script))


@pytest.mark.parametrize("stack", SAME_STEP)
def test_a_final_observation_of_another_shape_than_the_batchs_is_marked_missing(tmp_path, stack):
    """It cannot be told from one that has not passed through the same wrappers."""
    script = Script(odd_at([44], lambda tick: np.float32([tick])))
    with pytest.warns(RecordkitWarning, match="marked missing"):
        played = play(stack, tmp_path, script)
    stored = [value if value is None else value[0] for value in played.stored("next/observation")]
    assert stored == [None if tick == 44 else tick for tick in map(tick_of, range(STEPS))]


@pytest.mark.parametrize("stack", STACKS)
def test_values_are_copied_before_the_user_writes_over_them(tmp_path, stack):
    assert_as_scripted(play(stack, tmp_path, Script(annotation=vector_of, user_spoils=True)))


@pytest.mark.parametrize(
    "stack", [stack for stack in STACKS if not issubclass(stack, Loop | TorchRL)]
)
def test_the_action_is_copied_before_the_env_writes_over_it(tmp_path, stack):
    """A loop tells of a step afterwards, and on TorchRL the recording equals the rollout."""
    assert_as_scripted(play(stack, tmp_path, Script(env_spoils=True)))


@pytest.mark.parametrize("stack", STACKS)
def test_the_observation_that_recording_resumes_from_is_a_copy_too(tmp_path, stack):
    played = stack(tmp_path, Script(user_spoils=True), video=False).run(2 * LENGTH)
    played.env.pause()
    played.run(2).env.resume()
    played.run(2).close()
    assert [value[0] for value in played.stored("observation")[-2:]] == [12, 13]


@pytest.mark.parametrize("stack", STACKS)
def test_large_rewards_that_nearly_cancel(tmp_path, stack):
    script = Script(reward=lambda tick: [0, 100_000_001.0, -100_000_000.0, 0.0, 0.0][tick % 5])
    played = play(stack, tmp_path, script)
    assert {episode.total_reward for episode in recording(tmp_path)} == {1}
    returns = open_run(tmp_path).scalars("train/return")[1]
    assert returns.tolist() == [1] * (played.lanes * STEPS // LENGTH)


@pytest.mark.parametrize("stack", STACKS)
def test_a_tensordict_has_the_declared_dtype_where_that_only_rounds(tmp_path, stack):
    script = Script(lambda tick: np.float64([1_700_000_001 + tick, 0.1]))
    played = play(stack, tmp_path, script)
    # TorchRL's is what its rollout had, and the loops of several envs are given no space.
    is_declared = stack is not TorchRL and (stack is Loop or not issubclass(stack, Loop))
    observations = played.episodes()[0].tensordict()[played.key("observation")]
    assert observations.dtype == (torch.float32 if is_declared else torch.float64)


@pytest.mark.parametrize("when", ["always", "late", "at an end", "from late on"])
@pytest.mark.parametrize("stack", STACKS)
def test_a_key_that_the_dict_space_omits(tmp_path, stack, when):
    def observation(tick):
        extra = {"extra": np.int64([tick])} if tick in WHEN[when] else {}
        return {"state": vector_of(tick)} | extra

    space = spaces.Dict(state=spaces.Box(0, 255, (2,)))
    played = play(stack, tmp_path, Script(observation, space=space))
    ticks = [tick_of(step) for step in range(STEPS)]
    assert [value[0] for value in played.stored("next/state")] == ticks
    stored = [value if value is None else value[0] for value in played.stored("next/extra")]
    assert stored == [tick if tick in WHEN[when] else None for tick in ticks]


@pytest.mark.parametrize("when", ["always", "from late on"])
@pytest.mark.parametrize(
    "loose",
    [
        lambda is_last: (float(is_last), 0.0),
        lambda is_last: (int(is_last), 0),
        lambda is_last: (np.float32(is_last), np.False_),
        lambda is_last: (is_last, None),
    ],
    ids=["floats", "ints", "numpy", "truncated=None"],
)
@pytest.mark.parametrize("stack", [stack for stack in STACKS if "flags" not in stack.lacks])
def test_done_flags_that_are_no_bools(tmp_path, stack, loose, when):
    def flags(tick, is_last):
        return loose(is_last) if tick in WHEN[when] else (is_last, False)

    played = play(stack, tmp_path, Script(flags=flags))
    assert_as_scripted(played)
    for episode in recording(tmp_path):
        assert episode.end == "terminated"
        ends = ("bool", [[False]] * (LENGTH - 1) + [[True]])
        assert exactly(episode["next", "done"]) == exactly(episode["next", "terminated"]) == ends
        assert exactly(episode["next", "truncated"]) == ("bool", [[False]] * LENGTH)


def test_rollouts_keep_their_dtypes_and_are_copied(tmp_path):
    states = [np.float32([[0], [1], [2]]), np.float64([[1_700_000_001], [0.1], [0.2]])]
    actions, rewards = [np.int64([0, 1]), np.float64([0.5, 1])], [100_000_001, -100_000_000]
    with LoopRecorder(tmp_path, autoreset="none", video=False) as recorder:
        for state, action in zip(states, actions, strict=True):
            state, action, reward = state.copy(), action.copy(), np.array(rewards)
            outcome = {"observation": state[1:], "reward": reward, "done": np.float32([0, 1])}
            recorder.add({"observation": state[:-1], "action": action, "next": outcome})
            state[:] = action[:] = reward[:] = 77
    for episode, state, action in zip(recording(tmp_path), states, actions, strict=True):
        assert exactly(episode["observation"]) == exactly(state[:-1])
        assert exactly(episode["next", "observation"]) == exactly(state[1:])
        assert exactly(episode["action"]) == exactly(action)
        assert episode.total_reward == 1


class Logging(gym_painted.GymPainted):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"log": {"score": 7.0} if result[2] else {}}


def test_a_dict_that_was_empty_when_the_step_was_made(tmp_path):
    gym_painted.play(record(Logging(9), tmp_path / "info", video=False, info_keys=["log"]), 27)
    assert open_run(tmp_path / "info").scalars("train/last/log/score")[1].tolist() == [7] * 3
    with LoopRecorder(tmp_path) as recorder:
        recorder.reset({"x": 0.0, "seen": {}})
        for step in range(9):
            recorder.step(0, {"x": 0.0, "seen": {"y": 5.0} if step == 8 else {}}, 1.0, step == 8)
    assert recording(tmp_path)[0]["next", "seen", "y"].tolist() == [None] * 8 + [5]


def test_a_list_of_false_flags_ends_nothing_and_only_the_envs_flags_are_bools(tmp_path):
    with LoopRecorder(tmp_path, info_keys=["task"]) as recorder:
        recorder.reset(0.0)
        for step in range(9):
            info = {"task": {"done": 7 if step == 8 else False}}
            recorder.step(0, 0.0, 1.0, step == 8, [False] if step == 6 else False, info=info)
    [episode] = recording(tmp_path)
    assert episode.length == 9 and episode["next", "task", "done"][8] == 7
