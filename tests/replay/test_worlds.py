"""Whatever is changed in an env, and whenever: the live picture and the live step, or a refusal."""

import os
from functools import partial

import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import recordkit
import recordkit.gym
from recordkit import ReplayError, run_again
from recordkit.replay.libraries.mujoco import arrange
from recordkit.replay.script import Script
from tests.support.playing import SMALL, Dot, assert_equal_pictures, episodes_of, play, recorded
from tests.support.worlds import MODEL, Workshop, differing_pixels, picture

STEPS = 5
SEEDS = int(os.environ.get("SEEDS", 6))
OF_MODEL = """
body_pos body_quat body_mass body_inertia body_gravcomp jnt_pos jnt_stiffness dof_damping dof_armature
geom_pos geom_quat geom_size geom_rgba geom_friction geom_solref site_pos site_size site_rgba cam_pos
cam_quat cam_fovy light_pos light_dir light_diffuse mat_rgba mat_texrepeat mat_emission tendon_rgba
tendon_width tendon_stiffness actuator_gear actuator_gainprm hfield_size qpos0 opt.gravity opt.timestep
opt.viscosity opt.wind vis.headlight.ambient vis.map.znear geom_group geom_matid geom_contype
light_active tex_data mesh_vert hfield_data
"""
OF_DATA = "qpos qvel mocap_pos xfrc_applied qfrc_applied site_xpos geom_xpos cam_xpos"
FIELDS = [
    *(f"model.{name}" for name in OF_MODEL.split()),
    *(f"data.{name}" for name in OF_DATA.split()),
    "effort",
]
NOT_KEPT = ("data.geom_xpos", "data.cam_xpos", "effort")
BULK = ("model.tex_data", "model.mesh_vert", "model.hfield_data")


def change(base, field, random):
    *path, name = field.split(".")
    for part in path:
        base = getattr(base, part)
    value = np.array(getattr(base, name))
    if value.dtype.kind == "f":
        value = value * random.uniform(0.6, 1.4, value.shape) + random.uniform(
            0, 0.1, value.shape
        ) * (name != "timestep")
        value /= np.linalg.norm(value, axis=-1, keepdims=True) if name.endswith("quat") else 1
    else:
        value = random.integers(0, {"tex_data": 255, "geom_group": 4}.get(name, 2), value.shape)
    if value.shape:
        getattr(base, name)[...] = value
    else:
        setattr(base, name, value.item())


def lived(env, field, moment, random):
    """Two episodes. ``moment`` is a step of the second to change it before, or -1 for its reset."""
    actions = random.uniform(-1, 1, (STEPS, 1))
    env.reset(seed=0), env.step(actions[0])
    if moment < 0:
        change(env.unwrapped, field, random)
    env.reset()
    pictures, observations = [], []
    for step, action in enumerate(actions):
        if step == moment:
            change(env.unwrapped, field, random)
        pictures.append(picture(env))
        observations.append(env.step(action)[0])
    pictures.append(picture(env))
    env.close()
    return pictures, actions, observations


def refusals_of(folder, field, moment, seed=0):
    """Asserts that all that is not refused is as it was live."""
    env = recordkit.record(Workshop(folder), folder, video=False)
    pictures, actions, observations = lived(env, field, moment, np.random.default_rng(seed))
    episode, refused = episodes_of(folder)[1], {}
    try:
        for step, frame in enumerate(episode.frames()):
            assert differing_pixels(frame, pictures[step]) <= 2, (field, moment, step)
    except ReplayError as error:
        refused["frames"] = str(error)
    for step in {0, max(moment, 0), STEPS - 1}:
        try:
            episode.restore(other := Workshop(folder), step)
        except ReplayError as error:
            refused["restore"] = str(error)
            continue
        after = other.step(actions[step])[0]
        np.testing.assert_allclose(
            after, observations[step], 1e-4, 1e-4, err_msg=f"{field} {moment} {step}"
        )
    return refused


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_field_changes_at_a_random_moment(tmp_path, seed):
    random = np.random.default_rng(seed)
    for field in random.choice(FIELDS, 8, replace=False).tolist():
        moment = int(random.integers(-1, STEPS))
        (folder := tmp_path / field).mkdir()
        refused = refusals_of(folder, field, moment, seed)
        is_kept = field not in NOT_KEPT and (moment <= 0 or field not in BULK)
        assert not (is_kept and refused), (field, moment)


@pytest.mark.parametrize("moment", [-1, 0], ids=["before the reset", "just after it"])
@pytest.mark.parametrize("field", ["model.tex_data", "model.geom_rgba", "model.opt.gravity"])
def test_randomisation_at_a_reset_is_kept(tmp_path, field, moment):
    assert not refusals_of(tmp_path, field, moment)


@pytest.mark.parametrize(
    ("field", "what", "named"),
    [
        ("model.tex_data", "frames", "tex_data"),
        ("data.geom_xpos", "frames", "geom_xpos"),
        ("effort", "restore", "departs at step 2"),
    ],
)
def test_what_is_not_kept_is_refused_by_name(tmp_path, field, what, named):
    class Inside(gymnasium.Wrapper):
        def step(self, action):
            result = self.env.step(action)
            if self.unwrapped.data.time == pytest.approx(0.06):
                change(self.unwrapped, field, np.random.default_rng(0))
            return result

    if field.endswith("xpos"):
        episode = recorded(Inside(Workshop(tmp_path)), tmp_path)[1]
        with pytest.raises(ReplayError, match=named):
            list(episode.frames())
    else:
        assert named in refusals_of(tmp_path, field, 2)[what]


@pytest.mark.parametrize("moment", [0, 2])
@pytest.mark.parametrize("field", ["qpos", "qvel", "site_xpos", "mocap_pos"])
def test_a_pose_that_is_set_between_steps_is_kept(tmp_path, field, moment):
    assert not refusals_of(tmp_path, f"data.{field}", moment)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "HalfCheetah-v5"])
def test_a_state_that_is_set_after_the_reset_is_where_the_episode_begins(tmp_path, name):
    size = {"camera_name": "track", **SMALL} if "Cheetah" in name else {}
    make = partial(gymnasium.make, name, render_mode="rgb_array", **size)
    env, action = recordkit.record(make(), tmp_path, video=False), make().action_space.sample()
    env.reset(seed=0)
    if size:
        env.unwrapped.set_state(np.full(9, 0.3), np.zeros(9))
    else:
        env.unwrapped.state = env.unwrapped.state + 0.1
    live, after = env.render(), env.step(action)[0]
    env.close()
    [episode] = episodes_of(tmp_path)
    assert np.array_equal(next(episode.frames()), live)
    episode.restore(other := make())
    assert np.allclose(other.step(action)[0], after)
    [again] = run_again(episode, lambda _: action, tmp_path, max_steps=1)
    assert np.allclose(again["next", "observation"][0], after)


def test_no_step_of_a_long_fall_under_rk4_is_refused(tmp_path):
    base = gymnasium.make("Ant-v5").unwrapped
    for episode in recorded(gymnasium.make("Ant-v5"), tmp_path, [1000] * 12):
        script = Script(episode)
        for position in range(episode.length + 1):
            arrange(base.model, base.data, script, position)
        assert np.array_equal(base.data.qpos[2:], episode["next", "observation"][-1, :13])


class Changing(gymnasium.Wrapper):
    """It recolours the arm for each reset, moves the goal at each step, and flashes at the last."""

    def reset(self, **kwargs):
        self.unwrapped.model.material("paint").rgba[:3] = np.random.default_rng().random(3)
        self.age, result = 0, self.env.reset(**kwargs)
        self.films = [*getattr(self, "films", []), [picture(self)]]
        return result

    def step(self, action):
        *result, _, info = self.env.step(action)
        self.age += 1
        self.unwrapped.data.site("goal").xpos[0] = self.age / 10
        if self.age >= 3:
            self.unwrapped.model.material("paint").rgba[:3] = self.age == 4
        self.films[-1].append(picture(self))
        return *result, self.age == 4, info


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
@pytest.mark.parametrize(
    "kind", [SyncVectorEnv, partial(AsyncVectorEnv, context="spawn")], ids=["sync", "async"]
)
def test_a_world_that_changes_at_every_step_of_a_batch(tmp_path, kind, mode):
    batch = kind([lambda: Changing(Workshop(tmp_path))], autoreset_mode=mode)
    env = recordkit.record(batch, tmp_path, video=False)
    env.reset(seed=0)
    for _ in range(25):
        env.step(np.ones((1, 1)))
    [films] = env.get_attr("films")
    env.close()
    for episode in episodes_of(tmp_path)[:5]:
        assert_equal_pictures(episode.frames(), films[episode.number])


def test_the_last_steps_of_a_flight_recording_have_the_changes_from_before_them(tmp_path):
    env = recordkit.gym.RecordEpisodes(base := Workshop(tmp_path), tmp_path / "flight", lookback=2)
    env.reset(seed=0)
    live = []
    for step in range(9):
        if step == 2:
            base.model.geom("arm").size[0] = 0.2
        env.step(np.ones(1))
        live.append(picture(env))
    env.trigger(), env.close()
    assert_equal_pictures(recordkit.open_recording(tmp_path / "flight")[0].frames(), live[-3:])


def test_an_env_that_builds_a_new_model_for_each_episode(tmp_path):
    class Growing(Workshop):
        def reset(self, **kwargs):
            more = f'<geom size=".1" pos="0 -1 {self.np_random.random()}"/>'
            self.model = mujoco.MjModel.from_xml_string(MODEL.replace("<light", more + "<light"))
            self.data = mujoco.MjData(self.model)
            return super().reset(**kwargs)

    env = Growing(tmp_path)
    live = play(recordkit.record(env, tmp_path, video=False), (2, 2), lambda: picture(env))
    for episode, film in zip(episodes_of(tmp_path), live, strict=True):
        assert_equal_pictures(episode.frames(), film)


def push_left(observation):
    return 0


@pytest.mark.parametrize("moment", ["before record", "before the reset", "after the reset"])
def test_the_gravity_of_cartpole_is_the_recorded_one(tmp_path, moment):
    def reach(now):
        if now == moment:
            env.unwrapped.gravity, env.unwrapped.length = 1.0, 1.5

    env = gymnasium.make("CartPole-v1")
    reach("before record")
    env = recordkit.record(env, tmp_path)
    reach("before the reset")
    env.reset(seed=0)
    reach("after the reset")
    while not env.step(0)[2]:
        pass
    env.close()
    [episode] = episodes_of(tmp_path)
    [again] = run_again(episode, push_left, tmp_path)
    assert np.array_equal(again["next", "observation"], episode["next", "observation"])
    assert np.array_equal(list(again.frames()), list(episode.frames()))
    episode.restore(other := gymnasium.make("CartPole-v1", render_mode="rgb_array"))
    assert other.unwrapped.gravity == 1 and np.array_equal(other.render(), next(episode.frames()))


def test_the_gravity_of_mujoco_is_the_recorded_one(tmp_path):
    env = gymnasium.make("Hopper-v5")
    env.unwrapped.model.opt.gravity[2] = -1
    episode = recorded(env, tmp_path)[1]
    episode.restore(other := gymnasium.make("Hopper-v5"))
    assert other.unwrapped.model.opt.gravity[2] == -1
    actions = iter(episode["action"])
    [again] = run_again(episode, lambda _: next(actions), tmp_path, max_steps=episode.length)
    assert np.array_equal(again["next", "observation"], episode["next", "observation"])
    with pytest.raises(ReplayError, match="differ in"):
        episode.restore(gymnasium.make("Walker2d-v5"))


def test_a_difference_that_nothing_keeps_shows_from_step_0(tmp_path):
    class Windy(Dot):
        def __init__(self, wind):
            super().__init__()
            self.wind = lambda: wind

        def step(self, action):
            self.place += self.wind()
            return super().step(action)

    episode = recorded(Windy(5), tmp_path)[0]
    with pytest.raises(ReplayError, match="departs at step 0"):
        episode.restore(Windy(0))
    with pytest.raises(ReplayError, match="departs at step 0"):
        run_again(episode, push_left, tmp_path, make_env=lambda: Windy(0))
    # Noise is no sign of another world.
    assert len(run_again(episode, push_left, tmp_path, make_env=lambda: Windy(5))) == 1
    noisy = recorded(Dot(shaky_from=0), tmp_path / "noisy")[0]
    assert len(run_again(noisy, push_left, tmp_path / "noisy", make_env=Dot)) == 1


class Maze(Dot):
    """No observation shows its lava."""

    def __init__(self, render_mode=None):
        super().__init__(render_mode)
        self.density, self.tint = 0.1, [200, 0, 0]
        self.api_key, self.folder = "abcdefgh", "/home/someone/mazes"

    def reset(self, **kwargs):
        result = super().reset(**kwargs)
        self.lava = self.np_random.random(128) < self.density
        return result

    def render(self):
        frame = super().render()
        frame[:4, self.lava] = self.tint
        return frame


def test_a_curriculum_and_edits_between_steps_are_drawn(tmp_path):
    maze = Maze("rgb_array")
    env, live = recordkit.record(maze, tmp_path, video=False), []
    env.reset(seed=0), env.step(0)
    maze.density = 0.8
    env.reset()
    for step in range(5):
        if step in (0, 2):
            maze.colour = 100 + step
        if step == 3:
            maze.tint[1] = 200
        live.append(env.render())
        env.step(1)
    env.close()
    assert_equal_pictures(episodes_of(tmp_path)[1].frames(make_env=Maze), [*live, env.render()])
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"density" in stored and b"abcdefgh" not in stored and b"someone" not in stored


def test_a_large_attribute_that_is_edited_through_a_shallow_copy_is_noted(tmp_path):
    maze = Maze("rgb_array")
    maze.grid = [[0] * 40 for _ in range(40)]
    env = recordkit.record(maze, tmp_path, video=False)
    env.reset(seed=0)
    for step in range(5):
        if step == 4:
            maze.grid = maze.grid.copy()
            maze.grid[3][4] = 1
        env.step(1)
    env.close()
    assert "grid" in Script(episodes_of(tmp_path)[0]).changes(4)["edits"]


def test_atari_is_restored_or_its_sticky_actions_are_named(tmp_path):
    import ale_py  # noqa: F401

    make = partial(gymnasium.make, "ALE/Breakout-v5")
    seeded, later = recorded(make(), tmp_path, (60, 60))
    assert np.array_equal(seeded.restore(make(), 59), seeded["pixels"][59])
    with pytest.raises(
        ReplayError, match=r"from entry.*sticky actions.*repeat_action_probability=0"
    ):
        later.restore(make(), 59)
    later = recorded(make(repeat_action_probability=0), tmp_path / "advised", (60, 60))[1]
    assert np.array_equal(later.restore(make(repeat_action_probability=0), 59), later["pixels"][59])


def test_run_again_keeps_the_names_the_info_and_the_training_step(tmp_path):
    options = {"names": {"action": ["hip", "knee", "foot"]}, "info_keys": ["x_position"]}
    episodes = recorded(gymnasium.make("Hopper-v5"), tmp_path, start_step=5000, **options)
    again = run_again(episodes, lambda _: np.zeros(3), tmp_path, max_steps=3)
    assert (
        [episode.global_step for episode in again]
        == [episode.global_step for episode in episodes]
        == [5000, 5006]
    )
    assert (
        again[1].names("action") == ["hip", "knee", "foot"] and ("next", "x_position") in again[1]
    )
