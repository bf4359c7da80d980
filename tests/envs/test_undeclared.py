"""Where nothing says how an env resets, no episode is made up from the values of its steps."""

import warnings

import gymnasium
import numpy as np
import pytest

from recordkit import InputError, LoopRecorder, RecordkitWarning, open_run, record
from tests.support.gym_painted import GymPainted, vector
from tests.support.truth import recording
from tests.support.warned import our_messages


def logged(folder, name):
    run = open_run(folder)
    return run.scalars(f"train/{name}")[1].tolist() if f"train/{name}" in run.names() else []


def sparse(mode, lengths):
    """Its rewards are 0 but at an episode's end, so most steps look like a next-step reset."""

    class Sparse(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            observation, _, terminated, truncated, _ = self.env.step(actions)
            return observation, terminated.astype(float), terminated, truncated

    return Sparse(vector(mode, lengths))


def loop(recorder, env, steps):
    for _ in range(steps):
        action = np.zeros(env.num_envs, int)
        recorder.step(action, *env.step(action))


@pytest.mark.parametrize("length", [1, 3, 60])
@pytest.mark.parametrize("mode", ["SAME_STEP", "NEXT_STEP"])
def test_a_loop_is_refused_at_the_first_step_after_an_end(tmp_path, mode, length):
    env = sparse(mode, [99, length])
    with LoopRecorder(tmp_path, 2, video=False) as recorder:
        recorder.reset(env.reset()[0])
        loop(recorder, env, length)
        for _ in range(2):
            with pytest.raises(InputError, match="autoreset="):
                loop(recorder, env, 1)
    stored = [
        (episode.env, episode.length, episode.end) for episode in recording(tmp_path).sort("env")
    ]
    assert stored == [(0, length, "cut"), (1, length, "terminated")]
    assert logged(tmp_path, "length") == [length]


def test_a_loop_that_resets_by_hand_is_refused_only_once_it_forgets(tmp_path):
    env = GymPainted(3)
    with LoopRecorder(tmp_path, video=False) as recorder:
        for _ in range(20):
            recorder.reset(env.reset()[0])
            for _ in range(3):
                recorder.step(0, *env.step(0)[:4])
        with pytest.raises(InputError, match="autoreset="):
            recorder.step(0, *env.step(0)[:4])
        recorder.reset(env.reset()[0])
        recorder.step(0, *env.step(0)[:4])
    assert [episode.length for episode in recording(tmp_path)] == [3] * 20 + [1]
    assert logged(tmp_path, "length") == [3] * 20


def test_a_reset_of_other_sub_envs_does_not_excuse_the_step(tmp_path):
    env = sparse("SAME_STEP", [2, 2])
    with LoopRecorder(tmp_path, 2, video=False) as recorder:
        recorder.reset(first := env.reset()[0])
        loop(recorder, env, 2)
        recorder.reset(first, np.array([True, False]))
        with pytest.raises(InputError, match="autoreset="):
            loop(recorder, env, 1)


@pytest.mark.filterwarnings("ignore:The env resets within its step")
@pytest.mark.parametrize(("mode", "steps"), [("SAME_STEP", 60), ("NEXT_STEP", 79)])
def test_a_loop_that_takes_the_advice_has_the_true_lengths(tmp_path, mode, steps):
    env = sparse(mode, [3, 3])
    with LoopRecorder(tmp_path, 2, mode.lower(), video=False) as recorder:
        recorder.reset(env.reset()[0])
        loop(recorder, env, steps)
    assert [episode.length for episode in recording(tmp_path)] == [3] * 40
    assert logged(tmp_path, "length") == [3] * 40 and logged(tmp_path, "return") == [1] * 40


def rollouts(env, steps, seed=None):
    """Rollouts of ``steps`` steps, each of which goes on from the one before."""
    before = env.reset(seed=seed)[0]
    while True:
        rows = []
        for _ in range(steps):
            action = np.zeros(env.num_envs, int)
            after, reward, terminated, truncated, *_ = env.step(action)
            rows.append((before, action, after, reward, terminated | truncated))
            before = after
        seen, actions, following, rewards, dones = map(np.stack, zip(*rows, strict=True))
        outcome = {"observation": following, "reward": rewards, "done": dones}
        yield {"observation": seen, "action": actions, "next": outcome}


@pytest.mark.parametrize("mode", ["SAME_STEP", "NEXT_STEP"])
@pytest.mark.parametrize("length", [5, 6], ids=["within it", "in its last row"])
def test_a_rollout_with_an_end_is_refused_whole(tmp_path, mode, length):
    batches = rollouts(sparse(mode, [length, 99]), 3)
    with LoopRecorder(tmp_path, 2, video=False) as recorder:
        recorder.add(next(batches))
        with pytest.raises(InputError, match="autoreset="):
            recorder.add(next(batches))
    assert [(episode.length, episode.end) for episode in recording(tmp_path)] == [(3, "cut")] * 2
    assert logged(tmp_path, "length") == []


@pytest.mark.parametrize("steps", [1, 3, 4, 12])
def test_next_step_rollouts_that_say_so_have_the_true_lengths(tmp_path, steps):
    batches = rollouts(sparse("NEXT_STEP", [3, 3]), steps)
    with LoopRecorder(tmp_path, 2, "next_step", video=False) as recorder:
        for _ in range(24 // steps):
            recorder.add(next(batches))
    for episode in recording(tmp_path):
        assert episode["observation"][:, 2].tolist() == [0, 1, 2]
        assert episode["next", "observation"][:, 2].tolist() == [1, 2, 3]
    assert logged(tmp_path, "length") == [3] * 12


@pytest.mark.filterwarnings("ignore:The env resets within its step")
@pytest.mark.parametrize("episodes", [True, False], ids=["all parts", "statistics alone"])
@pytest.mark.parametrize("steps", [7, 10, 11, 25])
@pytest.mark.parametrize("mode", ["SAME_STEP", "NEXT_STEP"])
def test_the_rollouts_of_two_seeds_in_turn_give_only_whole_episodes(
    tmp_path, mode, steps, episodes
):
    """Each true episode lasts 5 or 4 steps, by its seed, and has a reward of 1 for each."""

    def of_seed(seed, length):
        env = gymnasium.make_vec(
            "CartPole-v1", 2, "sync", {"autoreset_mode": mode.title().replace("_", "")},
            max_episode_steps=length,
        )  # fmt: skip
        return rollouts(env, steps, seed)

    seeds = [of_seed(0, 5), of_seed(10, 4)]
    with (
        pytest.warns(RecordkitWarning, match="do not join") as caught,
        LoopRecorder(tmp_path, 2, mode.lower(), video=False, episodes=episodes) as recorder,
    ):
        for turn in range(12):
            recorder.add(next(seeds[turn % 2]))
    assert sum("do not join" in str(warning.message) for warning in caught) == 1
    returns = logged(tmp_path, "return")
    assert returns and set(returns) <= {4, 5} and logged(tmp_path, "length") == returns
    if episodes:
        whole = [
            episode.length
            for episode in recording(tmp_path)
            if episode.from_reset and episode.end != "cut"
        ]
        assert sorted(whole) == sorted(returns)


class Frozen(gymnasium.Wrapper):
    """Repeats its last step from an episode's end until it is reset, as evaluation loops like."""

    def reset(self, **arguments):
        self.last = None
        return self.env.reset(**arguments)

    def step(self, action):
        if self.last is None or not self.last[2]:
            observation, reward, terminated, truncated, _ = self.env.step(action)
            succeeds = terminated and self.unwrapped.length < 5
            self.last = observation, reward, terminated, truncated, {"success": succeeds}
        return self.last


class SlowestEnds(gymnasium.vector.VectorEnv):
    """A batch of frozen envs. It has no ``autoreset_mode`` unless one is given."""

    def __init__(self, lengths, mode=None):
        self.envs = [Frozen(GymPainted(length, index)) for index, length in enumerate(lengths)]
        self.num_envs, self.metadata = len(lengths), {"autoreset_mode": mode} if mode else {}
        self.single_observation_space = self.envs[0].observation_space
        self.single_action_space = self.envs[0].action_space

    def reset(self, *, seed=None, options=None):
        return np.stack([env.reset()[0] for env in self.envs]), {}

    def step(self, actions):
        *values, infos = zip(*(env.step(0) for env in self.envs), strict=True)
        return *map(np.stack, values), {"success": np.array([info["success"] for info in infos])}


LENGTHS, ROUNDS = [1, 2, 9, 30], 3


def evaluate(env, recorder=None):
    for _ in range(ROUNDS):
        observation, _ = env.reset()
        if recorder:
            recorder.reset(observation)
        for _ in range(max(LENGTHS)):
            *outcome, info = env.step(action := np.zeros(len(LENGTHS), int))
            if recorder:
                recorder.step(action, *outcome, info=info)
    (recorder or env).close()


def assert_only_true_episodes_count(folder, has_episodes=True):
    assert logged(folder, "length") == LENGTHS * ROUNDS
    assert logged(folder, "last/success") == [1, 1, 0, 0] * ROUNDS
    if has_episodes:
        episodes = recording(folder)
        assert sorted(episode.length for episode in episodes if episode.from_reset) == sorted(
            LENGTHS * ROUNDS
        )
        assert sum(episode.length for episode in episodes) == ROUNDS * len(LENGTHS) * max(LENGTHS)


@pytest.mark.parametrize("episodes", [True, False], ids=["all parts", "statistics alone"])
@pytest.mark.parametrize("says", ["nothing", "its metadata", "autoreset=", "a loop"])
def test_steps_of_finished_sub_envs_are_in_no_statistic(tmp_path, says, episodes):
    mode = gymnasium.vector.AutoresetMode.DISABLED if says == "its metadata" else None
    env = SlowestEnds(LENGTHS, mode)
    options = {"video": False, "info_keys": ["success"], "episodes": episodes}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RecordkitWarning)
        if says == "a loop":
            evaluate(env, LoopRecorder(tmp_path, len(LENGTHS), "none", **options))
        else:
            autoreset = "none" if says == "autoreset=" else None
            evaluate(record(env, tmp_path, autoreset=autoreset, **options))
    messages = our_messages(caught)
    assert len(messages) <= 1
    assert says != "nothing" or "autoreset=" in messages[0]
    assert_only_true_episodes_count(tmp_path, episodes)


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP"])
def test_a_wrapper_that_keeps_a_vector_envs_resets_from_its_sub_envs(tmp_path, mode):
    """The vector env resets a finished sub-env, but the wrapper lets only seeded resets through."""

    class UntilSeeded(Frozen):
        def reset(self, *, seed=None, options=None):
            return (self.last[0], {}) if seed is None else super().reset(seed=seed)

    makers = [lambda length=length: UntilSeeded(GymPainted(length)) for length in LENGTHS]
    mode = gymnasium.vector.AutoresetMode[mode]
    env = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)
    env = record(env, tmp_path, video=False, info_keys=["success"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RecordkitWarning)
        for seed in range(ROUNDS):
            env.reset(seed=seed)
            for _ in range(max(LENGTHS)):
                env.step(np.zeros(len(LENGTHS), int))
        env.close()
    assert logged(tmp_path, "length") == LENGTHS * ROUNDS
    assert logged(tmp_path, "last/success") == [1, 1, 0, 0] * ROUNDS


@pytest.mark.parametrize(
    ("mode", "steps", "longer"), [("SAME_STEP", 24, 16), ("NEXT_STEP", 48, 24)]
)
def test_a_wrapper_that_lets_every_reset_through_loses_no_episode(tmp_path, mode, steps, longer):
    makers = [lambda index=index: Frozen(GymPainted(1 + 2 * index, index)) for index in range(2)]
    mode = gymnasium.vector.AutoresetMode[mode]
    env = record(gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode), tmp_path, video=False)
    for seed in range(2):
        env.reset(seed=seed)
        for _ in range(steps):
            env.step(np.zeros(2, int))
    env.close()
    assert sorted(logged(tmp_path, "length")) == [1] * 48 + [3] * longer
