"""The writer says what is a picture, an action or a reward term, and every reader believes it."""

import json
import re
import shutil
from pathlib import Path

import av
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack
from tensordict import TensorDict

import recordkit
from recordkit import export, open_recording, plot_reward_sources, record
from recordkit.analysis.dataset_map import sample
from recordkit.page.encoding import overview, stored_cameras
from recordkit.reading.meanings import KeyMeanings
from tests.support.playing import episodes_of

LEVELS = [20, 60, 100, 140]
BRUSH, ATTENTION = 250, 200
CANVAS = (16, 16, 3)
INFO = {
    "screw_angle": 0.5,
    "rewarding": 1.0,
    "reward_ctrl": -2.0,
    "reward_map": np.ones(5),
    "reward_given": True,
    "episode_reward": 9.0,
    "stats": {"reward": 7.0},
}
GOLDEN = Path(__file__).parents[1] / "golden"


class Brightening(gymnasium.Env):
    """Its observation is one shade, which goes through LEVELS. Its info has look-alike keys."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, shape=CANVAS, action_space=None, name=None, render_mode=None):
        self.shape, self.name, self.render_mode = shape, name, render_mode
        space = spaces.Box(0, 255, shape, np.uint8)
        self.observation_space = spaces.Dict({name: space}) if name else space
        self.action_space = action_space or spaces.Discrete(2)

    def observe(self):
        values = np.full(self.shape, LEVELS[self.steps], np.uint8)
        return {self.name: values} if self.name else values

    def render(self):
        return np.full((32, 32, 3), LEVELS[self.steps], np.uint8)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), 1.0, self.steps == 3, False, dict(INFO)


def shades(frames):
    """The shade of each frame, which must be one gray all over."""
    frames = [np.asarray(frame, int) for frame in frames]
    assert all(frame.shape[-1] == 3 and np.ptp(frame) <= 4 for frame in frames)
    return pytest.approx([frame.mean() for frame in frames], abs=3)


def decoded(path):
    with av.open(str(path)) as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]


def described(episode):
    """The viewer's description of each key, by its name."""
    about = overview(episode, stored_cameras(episode), None, episode.schema)
    return {key["name"]: (key["kind"], key["role"]) for key in about["described"]}


def camera_names(episode):
    return [camera.name for camera in episode.cameras()]


@pytest.fixture
def painting(tmp_path):
    """An episode whose observation, action and annotation all look like pictures."""
    env = Brightening(action_space=spaces.Box(0, 255, CANVAS, np.uint8), name="canvas")
    env = record(env, tmp_path / "run", video=False, info_keys=list(INFO))
    env.reset()
    for _ in range(3):
        recordkit.annotate(env, attention=np.full(CANVAS, ATTENTION, np.uint8))
        env.step(np.full(CANVAS, BRUSH, np.uint8))
    env.close()
    return episodes_of(tmp_path / "run")[0]


@pytest.fixture(params=[3, 4])
def stacked(request, tmp_path):
    """An episode of Stable-Baselines3's stack of gray frames, which looks like RGB or RGBA."""
    env = VecFrameStack(DummyVecEnv([lambda: Brightening((84, 84, 1))]), request.param)
    env = record(env, tmp_path / "run", video=False)
    env.reset()
    for _ in range(3):
        env.step(np.zeros(1, int))
    env.close()
    return episodes_of(tmp_path / "run")[0]


def test_the_header_says_what_each_key_means(painting):
    keys = dict(painting.provenance["keys"])
    assert set(map(tuple, keys.pop("known"))) == set(painting.schema)
    assert keys == {
        "rewards": [["next", "reward"]],
        "actions": [["action"]],
        "pictures": [["canvas"], ["attention"]],
        "picture_layouts": ["HWC", "HWC"],
        "reward_terms": [["next", "reward_ctrl"], ["next", "stats", "reward"]],
        "observations": [["canvas"]],
    }


def test_the_observation_is_the_camera_and_the_action_is_none(painting, tmp_path):
    assert camera_names(painting) == ["canvas", "attention"]
    assert shades(painting.frames()) == LEVELS
    assert shades(painting.frames("attention")) == [ATTENTION] * 3
    assert described(painting)["action"] == ("number", "action")
    assert described(painting)["canvas"] == ("picture", "observation")
    export(painting, tmp_path / "a.mp4", overlay=False)
    assert shades(decoded(tmp_path / "a.mp4")) == LEVELS
    export(painting, tmp_path / "a.html")
    embedded = re.search('id="episodes".*?>(.*?)</script>', (tmp_path / "a.html").read_text())
    [about] = json.loads(embedded[1])
    assert about["cameras"] == ["canvas", "attention"]


def test_lerobot_gets_an_action_that_looks_like_a_picture(painting, tmp_path):
    with pytest.warns(match="left out: attention"):
        export(painting, tmp_path / "out", "lerobot")
    features = json.loads((tmp_path / "out/meta/info.json").read_text())["features"]
    assert features["action"]["shape"] == [16 * 16 * 3]
    videos = [name for name, feature in features.items() if feature["dtype"] == "video"]
    assert videos == ["observation.images.canvas"]


def test_a_reward_term_is_a_number_that_is_named_so_by_a_whole_word(painting):
    terms = [name for name, (_, role) in described(painting).items() if role == "term"]
    assert terms == ["next/reward_ctrl", "next/stats/reward"]
    lines = plot_reward_sources(painting.path).axes[0].lines
    curves = {line.get_label(): list(line.get_ydata()) for line in lines[:-1]}
    assert curves == {"reward_ctrl": [-6], "stats/reward": [21], "return": [3]}


def test_an_entry_of_info_called_reward_is_not_added_to_the_reward(painting):
    assert painting.reward_keys == [("next", "reward")]
    assert painting.rewards.tolist() == [1, 1, 1]
    assert sample(painting, 3, 0, False).rewards.tolist() == [1, 1, 1]
    assert recordkit.ReplayEnv(painting).reward_keys == ["reward"]


@pytest.mark.parametrize(
    ("name", "is_term"),
    [
        *((name, True) for name in ("ctrl_reward", "pos_rew", "forwardReward", "rewards/alive")),
        ("log/Episode_Reward/alive", True),
        *((name, False) for name in ("screw", "crew_size", "rewind", "unrewarded", "prev_reward")),
    ],
)
def test_the_names_of_reward_terms(name, is_term):
    for key in (("next", name), ("next", *name.split("/"))):
        meanings = KeyMeanings.from_header({}, {key: ((), np.dtype("f4"))}, {})
        assert meanings.reward_terms == [key] * is_term


def test_a_stack_of_gray_frames_shows_its_newest(stacked, tmp_path):
    assert stacked.provenance["keys"]["picture_layouts"] == ["HWS"]
    assert shades(stacked.frames()) == LEVELS
    [camera] = stored_cameras(stacked)
    assert shades(camera.picture(position)[0] for position in range(4)) == LEVELS
    export(stacked, tmp_path / "a.mp4", overlay=False)
    assert shades(decoded(tmp_path / "a.mp4")) == LEVELS
    with pytest.warns(match="there is the newest frame"):
        export(stacked, tmp_path / "out", "lerobot")
    [video] = (tmp_path / "out").rglob("*.mp4")
    assert shades(decoded(video)) == LEVELS[:3]


@pytest.mark.parametrize("format", ["recording", "hdf5", "minari"])
def test_copies_and_imports_keep_the_layout(stacked, tmp_path, format):
    path = tmp_path / ("out.hdf5" if format == "hdf5" else "out-v0")
    export(stacked, path, format)
    if format != "recording":
        recordkit.import_dataset(path, path := tmp_path / "imported")
    [copy] = open_recording(path)
    assert copy.provenance["keys"]["picture_layouts"] == ["HWS"]
    assert shades(copy.frames()) == LEVELS


def test_an_import_decides_as_a_recorder_does(tmp_path):
    def pictures(levels):
        return np.stack([np.full(CANVAS, level, np.uint8) for level in levels])

    dataset = {
        "actions": pictures([BRUSH] * 3),
        "attention": pictures([ATTENTION] * 3),
        "observations": {"depth": pictures([9] * 4)[..., 0], "front": pictures(LEVELS)},
        "rewards": np.ones(3),
        "infos": {"screw_angle": np.ones(3), "reward_ctrl": np.ones(3)},
        "terminals": np.arange(3) == 2,
    }
    recordkit.import_dataset([dataset], tmp_path / "imported")
    [episode] = open_recording(tmp_path / "imported")
    assert camera_names(episode) == ["front", "depth", "attention"]
    assert shades(episode.frames()) == LEVELS
    assert episode.provenance["keys"]["reward_terms"] == [["next", "infos", "reward_ctrl"]]


def test_keys_that_first_appear_in_mid_run_get_the_same_rule(tmp_path):
    env = record(Brightening(name="canvas"), tmp_path, video=False)
    env.reset(), env.step(0), env.dump()
    recordkit.annotate(env, attention=np.full(CANVAS, ATTENTION, np.uint8), expert={"action": 1})
    env.step(0), env.step(0), env.close()
    [episode] = episodes_of(tmp_path)
    assert ["attention"] not in episode.provenance["keys"]["known"]
    assert camera_names(episode) == ["canvas", "attention"]
    assert ("expert", "action") in episode and episode.action_keys == [("action",)]


def test_an_annotation_does_not_displace_the_clip(tmp_path):
    env = record(Brightening((2,), render_mode="rgb_array"), tmp_path, overlay=False)
    env.reset()
    for _ in range(3):
        recordkit.annotate(env, attention=np.full(CANVAS, ATTENTION, np.uint8))
        env.step(0)
    env.close()
    [episode] = episodes_of(tmp_path)
    assert camera_names(episode)[1:] == ["attention"]
    assert shades(episode.frames()) == LEVELS


def test_three_agents_gray_views_lie_side_by_side(tmp_path):
    views = torch.tensor(LEVELS[:3], dtype=torch.uint8)[:, None, None].expand(2, 3, 16, 16)
    numbers = torch.ones(2, 3, 1)
    outputs = {"view": views, "reward": numbers, "pos_rew": numbers}
    batch = {
        "agents": TensorDict({"view": views, "action": numbers}, [2, 3]),
        "next": {"agents": TensorDict(outputs, [2, 3]), "done": torch.tensor([[False], [True]])},
    }
    recorder = recordkit.TensorDictRecorder(tmp_path)
    recorder.add(TensorDict(batch, [2]))
    recorder.close()
    [episode] = open_recording(tmp_path)
    assert episode.provenance["keys"]["picture_layouts"] == ["NHW"]
    assert shades(np.split(next(episode.frames()), 3, axis=1)) == LEVELS[:3]
    assert described(episode)["next/agents/pos_rew"] == ("number", "term")


def test_readers_believe_the_header_over_the_rule(painting):
    header_keys = {"pictures": [["attention"]], "picture_layouts": ["HWS"], "reward_terms": []}
    header = {"keys": painting.provenance["keys"] | header_keys}
    forms = {key: (info.shape, info.dtype) for key, info in painting.schema.items()}
    meanings = KeyMeanings.from_header(header, forms, {})
    assert (meanings.pictures, meanings.reward_terms) == ({("attention",): "HWS"}, [])


@pytest.mark.parametrize(
    "keys",
    [
        None,
        3,
        {"known": 3, "actions": [3, [], [[]]], "pictures": [["canvas"]], "picture_layouts": [{}]},
    ],
)
def test_a_header_that_says_nothing_usable_gets_the_writers_rule(painting, keys):
    forms = {key: (info.shape, info.dtype) for key, info in painting.schema.items()}
    meanings = KeyMeanings.from_header(painting.provenance | {"keys": keys}, forms, {})
    assert list(meanings.pictures.items()) == [(("canvas",), "HWC"), (("attention",), "HWC")]
    assert meanings.actions == [("action",)]


def test_shards_of_the_first_release_get_the_writers_rule(tmp_path):
    shutil.copytree(GOLDEN / "v1-kinds", tmp_path, dirs_exist_ok=True)
    roles = {
        name: role for name, (_, role) in described(episodes_of(tmp_path / "agents")[0]).items()
    }
    assert {name: role for name, role in roles.items() if role not in ("observation", "other")} == {
        "agents/action": "action",
        "next/agents/reward": "reward",
        "next/agents/info/pos_rew": "term",
        "next/agents/info/final_rew": "term",
    }
    assert camera_names(episodes_of(tmp_path / "compressed")[0])[0] == "pixels"
