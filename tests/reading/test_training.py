"""Training straight from the files: ``storage()`` and ``dataset()``."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchrl.data import (
    RandomSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictReplayBuffer,
)

from recordkit import InputError, Recording, RecordkitWarning, TensorDictRecorder, open_recording
from tests.support.episodes import assert_same
from tests.support.painted import Painted, run, wrap
from tests.support.scripted import record_random

IDS = ("collector", "traj_ids")


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    """Two shards, one compressed. An observation is (sub-env, episode, step)."""
    folder = tmp_path_factory.mktemp("painted")
    for compress in ([], ["pixels", "observation"]):
        env = wrap(Painted([2, 5, 7]), TensorDictRecorder(folder, compress=compress))
        run(env, 21), env.close()
    return open_recording(folder)


def end_to_end(episodes):
    steps = [episode.tensordict().rename(None) for episode in episodes]
    for episode, rollout in zip(episodes, steps, strict=True):
        rollout["next", "done"][-1] = True
        rollout["next", "truncated"] = rollout["next", "done"] & (episode.end == "cut")
    return torch.cat(
        [rollout.set(IDS, torch.full(rollout.shape, n)) for n, rollout in enumerate(steps)]
    )


def test_the_storage_has_the_chosen_episodes_end_to_end(painted):
    chosen = painted.where("env != 1").sort("length", reverse=True)
    storage, expected = chosen.storage(), end_to_end(chosen)
    assert len(storage) == len(expected)
    square = torch.tensor([[0, 80], [3, 3]])
    for index in (slice(3, 60, 7), -1, [9, 2], square, expected["next", "done"][:, 0]):
        assert_same(storage[index], expected[index])
    assert_same(pickle.loads(pickle.dumps(storage))[:9], expected[:9])
    assert_same(ReplayBuffer(storage=storage)[:], expected)
    with pytest.raises(IndexError):
        storage[len(storage)]


@pytest.mark.parametrize("kind", [ReplayBuffer, TensorDictReplayBuffer])
@pytest.mark.parametrize("sampler", [RandomSampler, SamplerWithoutReplacement])
def test_random_batches(painted, kind, sampler):
    buffer = kind(storage=painted.storage(), sampler=sampler(), batch_size=32)
    batch, info = buffer.sample(return_info=True)
    assert_same(batch.exclude("index"), end_to_end(painted)[info["index"]])


@pytest.mark.parametrize(
    "options", [{"traj_key": IDS, "cache_values": True}, {"end_key": ("next", "done")}, {}]
)
@pytest.mark.parametrize("where", ["", "env = 2 and number = 0"])
def test_slices_stay_within_an_episode(painted, options, where):
    chosen = painted.where(where)[: 1 if where else None]
    buffer = ReplayBuffer(storage=chosen.storage(), sampler=SliceSampler(slice_len=4, **options))
    slices = buffer.sample(4 * 200).reshape(200, 4)
    assert (slices["observation"].diff(dim=1) == torch.tensor([0, 0, 1])).all()
    assert (slices[IDS].diff(dim=1) == 0).all()
    assert set(slices[IDS][:, 0].tolist()) == set(np.flatnonzero(chosen.stored_steps >= 4))


def test_a_buffer_over_the_files_cannot_change_them_but_can_be_saved(painted, tmp_path):
    buffer = ReplayBuffer(storage=painted.storage(keys=["action", "next/reward"]), batch_size=4)
    assert set(buffer.sample().keys(True, True)) == {"action", ("next", "reward"), IDS}
    for read in (buffer.storage.__getitem__, buffer.storage.get) * 2:
        assert (read(torch.arange(3))["action"].add_(99) < 101).all()
    flags = painted.storage(keys=["next/done"])
    for _ in range(2):
        assert flags[torch.arange(2)]["next", "done"].logical_not_()[:, 0].tolist() == [1, 0]
    for change in (lambda: buffer.extend(buffer.sample()), buffer.empty):
        with pytest.raises(InputError, match="read-only"):
            change()
    buffer.load_state_dict(buffer.state_dict())
    buffer.dumps(tmp_path), buffer.loads(tmp_path)
    assert len(buffer.sample()) == 4


def test_missing_values_are_marked_in_both(tmp_path):
    episodes, truth = record_random(tmp_path, 0, autoreset="same_step")
    steps = [step for episode in truth for step in episode]
    stored = episodes.storage()[: len(steps)]
    [loaded] = DataLoader(episodes.dataset(), len(steps))
    for name in ("extra", "observation"):
        has = [f"next/{name}" in step for step in steps]
        assert not all(has) and stored["present", "next", name].tolist() == has
        assert loaded["present"]["next"][name][:, 0].tolist() == has
        size = len(next(step[f"next/{name}"] for step in steps if f"next/{name}" in step))
        expected = [step.get(f"next/{name}", [0] * size) for step in steps]
        for values in (stored["next", name], loaded["next"][name]):
            np.testing.assert_array_equal(values.reshape(len(steps), -1), expected)


@pytest.mark.parametrize("context", [None, "fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_loader_gives_every_sequence_once(painted, context):
    chosen = painted.where("number < 2 and length >= 4")
    dataset = chosen.dataset(4, keys=["observation", "next/pixels"], stride=2)
    workers = {None: 0, "fork": 2, "spawn": 1}[context]
    batches = list(DataLoader(dataset, 3, num_workers=workers, multiprocessing_context=context))
    sequences = [
        (episode, slice(t, t + 4)) for episode in chosen for t in range(0, episode.length - 3, 2)
    ]
    for key, values in (
        ("observation", [batch["observation"] for batch in batches]),
        ("next/pixels", [batch["next"]["pixels"] for batch in batches]),
    ):
        np.testing.assert_array_equal(
            torch.cat(values), [episode[key][at] for episode, at in sequences]
        )


def test_a_live_recording_can_grow_while_workers_read_it(tmp_path):
    env = wrap(Painted([50]), TensorDictRecorder(tmp_path))
    data = env.rollout(5)[..., -1]["next"].exclude("reward")
    env.transform.dump()
    dataset = open_recording(tmp_path).dataset(5, keys=["observation"])
    env.rollout(5, auto_reset=False, tensordict=data), env.close()
    [item] = pickle.loads(pickle.dumps(dataset))
    assert item["observation"][:, 2].tolist() == [0, 1, 2, 3, 4]


def test_text_and_odd_dtypes(episodes):
    steps = episodes.storage()[:2]
    assert steps["next", "note"] == ["=1+1"] * 2 and steps["next", "half"].dtype == torch.bfloat16
    with pytest.warns(RecordkitWarning, match="numbers only.*note"):
        assert episodes.dataset(2)[0]["half"].dtype == torch.bfloat16


def test_mistakes_are_named(painted, tmp_path):
    for call, message in [
        (lambda: painted.dataset(8), "longest episode has 7"),
        (lambda: painted.dataset(0), "length"),
        (lambda: painted.storage(keys=["reward_"]), "no key 'reward_'.*next/reward"),
        (lambda: painted.where("length > 99").storage(), "no episodes"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    other, _ = record_random(tmp_path, 0, episode_keys=["action"])
    wide = wrap(Painted([2]), TensorDictRecorder(tmp_path / "wide"))
    wide.rollout(2), wide.close()
    mixed = Recording.join([other, open_recording(tmp_path / "wide")])
    with pytest.raises(InputError, match="differs in shape"):
        mixed.storage(keys=["action"])
    with pytest.raises(InputError, match="Only some of these episodes have next/reward"):
        mixed.storage(keys=["next/reward"])
