"""The recipes of the manual that need no virtual env of their own."""

from contextlib import nullcontext
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from recordkit import RecordkitWarning, open_run
from tests.support.gym_painted import GymPainted
from tests.support.manual import recipe
from tests.support.processes import python
from tests.support.truth import rows


@pytest.mark.parametrize("check", ["training", "tracers"])
@pytest.mark.slow
def test_inside_a_jit(tmp_path, check):
    """In a process of its own, since JAX's threads make a later fork unsafe."""
    python(f"from tests.envs import with_jit; with_jit.{check}()", tmp_path)


# By seed: the steps until the env terminates, and the only step that is a success.
TASKS = [(2, 2), (9, 3), (1, None), (4, 1), (3, None), (1, 1), (9, None), (2, 1)]
LIMIT = 6


class Task(GymPainted):
    """It never truncates. An episode with no seed, which must not count, succeeds at once."""

    _max_episode_steps = LIMIT

    def reset(self, *, seed=None, options=None):
        self.length, self.success_step = (1, 1) if seed is None else TASKS[seed % len(TASKS)]
        self.episode = 20 if seed is None else seed - 1
        return super().reset(seed=seed)[0], {"is_success": seed is None}

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"is_success": self.steps == self.success_step}


class Frozen(gymnasium.Wrapper):
    """It repeats an episode's last step until a reset with a seed, as lerobot's sub-envs may."""

    def reset(self, *, seed=None, options=None):
        if seed is None:
            return self.last[0], self.last[4]
        self.last = None
        return self.env.reset(seed=seed)

    def step(self, action):
        if self.last is None or not self.last[2]:
            self.last = self.env.step(action)
        return self.last


def make_task(index, is_frozen):
    return Frozen(Task(index=index)) if is_frozen else Task(index=index)


@pytest.mark.parametrize(
    ("kind", "mode", "is_frozen"),
    [
        (SyncVectorEnv, "SAME_STEP", False),
        (SyncVectorEnv, "NEXT_STEP", False),
        (AsyncVectorEnv, "NEXT_STEP", True),
    ],
)
def test_an_evaluation_like_lerobot_evals(tmp_path, monkeypatch, kind, mode, is_frozen):
    monkeypatch.chdir(tmp_path)
    exec(recipe("An evaluation like lerobot-eval's"), page := {})
    makers = [partial(make_task, index, is_frozen) for index in range(3)]
    envs = kind(makers, autoreset_mode=AutoresetMode[mode])
    is_same_step = mode == "SAME_STEP"
    with pytest.warns(RecordkitWarning, match="terminal frames") if is_same_step else nullcontext():
        returns, successes = page["evaluate"](envs, lambda _: np.zeros(3, int), "run", len(TASKS))
    envs.close()
    assert successes == [step is not None for _, step in TASKS]

    run = open_run("run")
    stored = sorted(run.recordings("eval"), key=lambda episode: episode["observation"][0, 1])
    assert [episode.total_reward for episode in stored] == returns
    for seed, ((length, _), episode) in enumerate(zip(TASKS, stored, strict=True)):
        states = [(seed % 3, seed, step) for step in range(min(length, LIMIT) + 1)]
        if is_same_step and length > LIMIT:  # The env gave no final observation.
            states[-1] = None
        assert rows(episode, "observation")[:1] + rows(episode, ("next", "observation")) == states
        assert (
            episode.end == ("truncated" if length > LIMIT else "terminated") and episode.from_reset
        )
        assert (episode.env, episode.number) == (seed % 3, seed // 3)
    succeeded = run.recordings("eval").where("success")
    assert sorted(episode["observation"][0, 1] for episode in succeeded) == [0, 1, 3, 5, 7]
    assert sorted(run.scalars("eval/return")[1]) == sorted(returns)
    assert run.scalars("eval/success_rate")[1][-1] == np.mean(successes)
    assert not [name for name in run.names("scalars") if "/cut/" in name]
    [(_, clip)] = run.clips("eval_env0")
    assert len(list(clip.frames())) == (2 if is_same_step else 3)
