"""Memory stays within its budget, ``stats()`` tells the truth of it, and closing gives it back."""

import copy
import gc
import json
import re
import tracemalloc

import numpy as np
import psutil
import pytest
import torch

from recordkit import (
    InputError,
    TensorDictRecorder,
    VideoRecorder,
    open_recording,
    open_run,
    record,
)
from recordkit.gym import RecordEpisodes
from tests.support.episodes import Edit
from tests.support.gym_painted import GymPainted
from tests.support.painted import Painted, clips, episode, run, wrap
from tests.support.processes import eventually, python


class Talkative(GymPainted):
    """Its ``info`` has ``always`` keys at every step, and ``sometimes`` more at random."""

    def __init__(self, always, sometimes=0):
        super().__init__(length=100)
        self.names = [f"key{number}" for number in range(always + sometimes)]
        self.chances = np.array([1] * always + [0.5] * sometimes)
        self.told, self.draw = [], np.random.default_rng(0)

    def step(self, action):
        self.told.append(has := self.draw.random(len(self.names)) < self.chances)
        info = {name: self.steps for name, is_told in zip(self.names, has, strict=True) if is_told}
        return *super().step(action)[:4], info


def play(env, steps):
    for step in range(steps):
        if step % 100 == 0:
            env.reset()
        env.step(0)


@pytest.mark.slow
def test_keys_that_come_and_go_in_ever_new_ways(tmp_path, monkeypatch):
    # With the real limit, the list of layouts is full after about 9,000 such steps.
    monkeypatch.setattr("recordkit.sinks.episodes.sink.MAX_JSON_BYTES", 1 << 20)
    monkeypatch.setattr("recordkit.tape.tape._CHUNK_ROWS", 100)
    base, sizes = Talkative(200, 20), []
    env = RecordEpisodes(base, tmp_path, info_keys=base.names)
    for _ in range(4):
        play(env, 500)
        env.dump()
        sizes.append(env.stats()["memory_bytes"])
    env.close()
    assert max(sizes) < 3e6
    recording = open_recording(tmp_path)
    assert len(list(tmp_path.iterdir())) > 2
    assert [episode.length for episode in recording] == [100] * 20
    has_last = [
        episode.present(("next", "key219")) if ("next", "key219") in episode else episode.steps < 0
        for episode in recording
    ]
    assert np.concatenate(has_last).tolist() == [has[-1] for has in base.told]


def test_what_no_reader_would_open_is_refused_at_once(tmp_path):
    deep = {}
    for _ in range(500):
        deep = {"inner": deep}
    with pytest.raises(InputError, match="levels"):
        TensorDictRecorder(tmp_path, metadata=deep)
    long_key = Edit(lambda data, step: data.set("k" * 17_000_000, torch.zeros(1)))
    with pytest.raises(InputError, match=r"17,000,000 characters.*in_keys"):
        wrap(Painted(), long_key, TensorDictRecorder(tmp_path)).reset()
    assert not list(tmp_path.iterdir())


def test_stats_tell_what_five_hundred_keys_hold(tmp_path):
    base = Talkative(500)
    env = RecordEpisodes(base, tmp_path, info_keys=base.names)
    tracemalloc.start()
    try:
        play(env, 200)
        env.dump()
        measured, told = tracemalloc.get_traced_memory()[0], env.stats()["memory_bytes"]
        env.close()
        left = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert told == pytest.approx(measured, rel=0.15) and told < 40e6 and left < measured / 10
    assert open_recording(tmp_path)[1]["next", "key499"].tolist() == list(range(100))


ENCODERS = """
import json, sys, numpy as np, psutil, gymnasium, av
from recordkit.gym import RecordVideo

class Noise(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (480, 480, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)
    picture = np.random.randint(0, 9, (999, 480, 3), np.uint8).cumsum(1, dtype=np.uint8)
    def reset(self, **options):
        self.steps = 0
        return self.picture[:480], {}
    def step(self, action):
        self.steps += 1
        return self.picture[self.steps : self.steps + 480], 0, False, False, {}

count = int(sys.argv[1])
env = RecordVideo(gymnasium.vector.SyncVectorEnv([Noise] * count, copy=False), "run", make_grid=False)
memory = lambda: (info := psutil.Process().memory_info()).rss - info.shared
env.env.reset()
before = memory()
env.reset()
for _ in range(40):
    env.step(np.zeros(count, int))
env._feed.recorder.commit()
print(json.dumps([memory() - before, env.stats()["memory_bytes"]]))
env.close()
"""


@pytest.mark.parametrize("count", [1, 4, 16])
@pytest.mark.slow
def test_stats_count_the_encoders(tmp_path, count):
    measured, told = json.loads(python(ENCODERS, tmp_path, count).stdout)
    assert told == pytest.approx(measured, rel=0.25)


def large(count):
    return Painted(
        [2] * count, pixels=lambda x: x.repeat_interleave(15, 1).repeat_interleave(10, 2)
    )


@pytest.mark.parametrize("advice", ["envs", "memory_bytes"])
def test_too_many_encoders_are_refused_with_advice_that_works(logger, advice):
    options = {"make_grid": False, "memory_bytes": 150_000_000}
    with pytest.raises(InputError, match="over their budget of 150,000,000") as caught:
        wrap(large(16), VideoRecorder(logger, "eval", **options)).rollout(2)
    number = int(re.search(rf"{advice}=(?:range\()?([\d_]+)", str(caught.value))[1])
    options[advice] = range(number) if advice == "envs" else number
    env = wrap(large(16), VideoRecorder(logger, "eval", **options))
    env.rollout(2)
    env.transform[0]._recorders()[0].commit()
    assert 0 < env.transform[0].stats()["memory_bytes"] <= options["memory_bytes"]
    env.close()
    assert clips(logger, "eval_env1") == [episode(1, 0, 2)]


@pytest.mark.slow
def test_the_advice_for_too_many_clips_does_not_lead_past_the_budget(logger):
    with pytest.raises(InputError, match=r"budget.*envs="):
        wrap(large(256), VideoRecorder(logger, "eval", make_grid=False)).reset()


def test_the_recorders_of_one_env_share_one_budget(logger):
    def recorders(count):
        options = {"memory_bytes": 100_000_000}
        return [TensorDictRecorder(logger, tag=str(index), **options) for index in range(count)]

    run(wrap(Painted(), *recorders(1)), 3)
    with pytest.raises(InputError, match="This env's recorders would need"):
        run(wrap(Painted(), *recorders(3)), 3)


@pytest.mark.parametrize("option", ["size", "center_crop"])
def test_an_absurd_size_is_refused_at_construction(logger, option):
    with pytest.raises(InputError, match=f"{option} can be at most 16,384"):
        VideoRecorder(logger, "eval", **{option: 10**6})


@pytest.mark.parametrize("stack", ["gymnasium", "torchrl"])
def test_closing_an_env_closes_the_logger_that_was_made_for_it(tmp_path, stack):
    counts = []
    for number in range(12):
        env = record(GymPainted(1) if stack == "gymnasium" else Painted(1), tmp_path / str(number))
        state = env.reset()
        env.step(0 if stack == "gymnasium" else env.rand_action(state))
        env.close()
        counts.append(psutil.Process().num_fds())
    assert counts[-1] <= counts[1]


@pytest.mark.slow
def test_deleting_a_closed_run_prints_no_loss(tmp_path):
    source = """
    import shutil, sys, gymnasium, recordkit
    env = recordkit.record(gymnasium.make("CartPole-v1", render_mode="rgb_array"), "run")
    env.reset(seed=0)
    while not env.step(0)[2]:
        pass
    env.close()
    run = recordkit.open_run("run")
    print(len(run.clips("train")), len(run.recordings("train")), len(run.scalars("train/return")[0]))
    shutil.rmtree("run")
    print("torch" in sys.modules)
    """
    result = python(source, tmp_path, PYGAME_HIDE_SUPPORT_PROMPT="1", PYTHONWARNINGS="ignore")
    assert (result.stdout.split(), result.stderr) == (["1", "1", "1", "False"], "")


def test_a_copy_that_is_dropped_without_a_close_is_delivered(tmp_path):
    env = record(GymPainted(9), tmp_path, video=False)
    twin = copy.deepcopy(env)
    twin.reset(), twin.step(0)
    [recorder] = twin._recorders()
    del twin
    gc.collect()
    eventually(lambda: not recorder.is_open)
    assert [episode.end for episode in open_run(tmp_path).recordings("train")] == ["cut"]
    env.close()
