"""The pictures that ``record()`` finds, compresses and films."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from torchrl.envs import GymWrapper

from recordkit import record
from tests.support.gym_painted import Giving, GymPainted, play
from tests.support.painted import HEIGHT, WIDTH, clips, episode, paint, read
from tests.support.truth import recording


def encodings(episodes):
    return {
        key[-1]: column.encoding
        for (table, key), column in episodes._shard.columns.items()
        if table == "steps"
    }


@pytest.mark.parametrize("stack", ["gymnasium", "torchrl"])
def test_cameras_in_a_dict_are_compressed_and_filmed(tmp_path, stack):
    picture = spaces.Box(0, 255, (HEIGHT, WIDTH, 3), np.uint8)
    gray, depth = (
        spaces.Box(0, 255, (HEIGHT, WIDTH, 1), np.uint8),
        spaces.Box(0, 9, (HEIGHT, WIDTH)),
    )
    seen = [
        {
            "front": paint(0, 0, t).numpy(),
            "wrist": paint(1, 0, t).numpy()[..., :1],
            "depth": np.full(depth.shape, 2.5, "f4"),
            "joints": np.zeros(3, "f4"),
        }
        for t in range(3)
    ]
    env = Giving(
        spaces.Dict(front=picture, wrist=gray, depth=depth, joints=spaces.Box(0, 1, (3,))), seen
    )
    if stack == "gymnasium":
        play(record(env, tmp_path, overlay=False), 2)
    else:
        env = record(GymWrapper(env), tmp_path, overlay=False)
        env.rollout(2)
        env.close()
    assert clips(tmp_path, "train_front") == [episode(0, 0, 2)] and clips(
        tmp_path, "train_wrist"
    ) == [episode(1, 0, 2)]
    first = recording(tmp_path)[0]
    assert {name for name, kind in encodings(first).items() if kind == "zstd"} == {
        "front",
        "wrist",
        "depth",
    }
    assert sorted(first.provenance["keys"]["pictures"]) == [["depth"], ["front"], ["wrist"]]


@pytest.mark.parametrize(
    "stacked",
    [
        lambda frame: frame[..., :1],
        lambda frame: np.stack([frame[..., 0] * 0, *[frame[..., 0]] * 3]),
        lambda frame: np.stack([frame * 0, frame]),
    ],
)
def test_gray_and_stacked_frames(tmp_path, stacked):
    seen = [stacked(paint(0, 0, t).numpy()) for t in range(3)]
    play(
        record(Giving(spaces.Box(0, 255, seen[0].shape, np.uint8), seen), tmp_path, overlay=False),
        2,
    )
    assert clips(tmp_path, "train") == [episode(0, 0, 2)]
    assert encodings(recording(tmp_path)[0])["observation"] == "zstd"


def test_compression_can_be_chosen(tmp_path):
    play(record(GymPainted(has_pixels=True), tmp_path, compress=False))
    assert set(encodings(recording(tmp_path)[0]).values()) == {"raw"}


class Drawn(GymPainted):
    def __init__(self, mode, draw):
        super().__init__()
        self.render_mode, self.draw = mode, draw

    def render(self):
        return self.draw(super().render())


@pytest.mark.parametrize("stack", ["gymnasium", "torchrl"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: Drawn("rgbd_tuple", lambda frame: (frame, frame[..., 0] / 9)),
        lambda: Drawn("rgb_array", lambda frame: frame[None]),
    ],
    ids=["rgbd", "a batch of one"],
)
def test_render_modes(tmp_path, make, stack):
    if stack == "gymnasium":
        play(record(make(), tmp_path, overlay=False), 3)
    else:
        env = record(GymWrapper(make()), tmp_path, overlay=False)
        env.rollout(3)
        env.close()
    assert [step for _, _, step in clips(tmp_path, "train")[0]] == [0, 1, 2, 3]


@pytest.mark.parametrize("stack", ["single", "sync", "async", "torchrl"])
def test_a_list_of_frames_is_left_whole(tmp_path, stack):
    def make():
        return gymnasium.wrappers.RenderCollection(GymPainted(9))

    kinds = {
        "sync": gymnasium.vector.SyncVectorEnv,
        "async": lambda makers: gymnasium.vector.AsyncVectorEnv(makers, context="fork"),
    }
    base = kinds[stack]([make]) if stack in kinds else make()
    env = record(GymWrapper(base) if stack == "torchrl" else base, tmp_path, overlay=False)
    if stack == "torchrl":
        env.rollout(2)
    else:
        env.reset()
        for _ in range(2):
            env.step(env.action_space.sample())
    frames = base.render()[0] if stack in kinds else base.render()
    env.close()
    assert [read(frame) for frame in frames] == clips(tmp_path, "train")[0] and len(frames) == 3
