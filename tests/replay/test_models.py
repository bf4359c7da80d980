"""MuJoCo's model is stored once, and an episode is drawn from it with no env at all."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest

import recordkit
from recordkit import ReplayError, open_recording
from recordkit.replay.drawn import Drawing
from tests.support.playing import (
    SMALL,
    Dot,
    assert_equal_pictures,
    episodes_of,
    play,
    psnr,
    recorded,
)
from tests.support.processes import python
from tests.support.worlds import Workshop, picture

GOLDEN = Path(__file__).parents[1] / "golden/v1-replay"


def test_an_export_is_drawn_where_the_envs_code_and_files_are_gone(tmp_path):
    env = Workshop(tmp_path)
    live = play(recordkit.record(env, tmp_path / "run", video=False), (2, 4), lambda: picture(env))
    (tmp_path / "workshop.xml").unlink()
    recordkit.export(episodes_of(tmp_path / "run")[1], tmp_path / "shared", "recording")
    script = """
        import numpy, recordkit
        numpy.save("drawn.npy", list(recordkit.open_recording("shared")[0].frames()))
    """
    python(script, tmp_path, PYTHONPATH="")
    assert_equal_pictures(np.load(tmp_path / "drawn.npy"), live[1])


def test_a_run_has_each_file_once_whatever_its_tags_writers_and_restarts(tmp_path):
    for tag in ("train", "train", "eval"):
        env = gymnasium.make_vec("HalfCheetah-v5", 2, "async", {"context": "fork"})
        env = recordkit.record(env, tmp_path, tag=tag)
        env.reset(), env.step(np.zeros((2, 6))), env.close()
    files = list(tmp_path.rglob("*.model"))
    assert len(files) == 4 and len({file.stat().st_ino for file in files}) == 2


def test_a_missing_or_damaged_model_is_named(tmp_path):
    episode = recorded(Workshop(tmp_path), tmp_path)[0]
    first, second = episode.path.glob("*.model")
    first.write_bytes(second.read_bytes())
    with pytest.raises(ReplayError, match=f"{first.name} is damaged"):
        list(episode.frames())
    first.unlink()
    with pytest.raises(ReplayError, match=f"{first.name} is missing"):
        episode.restore(Workshop(tmp_path))


def test_an_env_that_draws_more_than_its_model_is_asked_for(tmp_path):
    class Framed(Workshop):
        def render(self):
            return np.pad(super().render(), ((4, 4), (4, 4), (0, 0)), constant_values=255)

    env = Framed(tmp_path)
    env.model.tex_data[:] //= 2
    live = play(recordkit.record(env, tmp_path, video=False), (2, 4), env.render)[1]
    episode = episodes_of(tmp_path)[1]
    with pytest.raises(ReplayError, match="make_env="):
        episode.frames()
    assert_equal_pictures(episode.frames(make_env=lambda: Framed(tmp_path)), live)


def test_the_default_camera_keeps_the_body_in_view(tmp_path):
    env = gymnasium.make("HalfCheetah-v5", **SMALL)
    env.unwrapped.model.geom_rgba[1:] = (1, 0, 0, 1)
    env.unwrapped.model.opt.gravity[0] = 15
    episode = recorded(env, tmp_path, [40])[0]

    def body_pixels(camera):
        frame = episode.camera(camera).picture(-1)[0].astype(int)
        return (frame[..., 0] > frame[..., 1] + 100).sum()

    assert body_pixels(None) > 200 and body_pixels("free") == 0


def test_the_viewers_camera_is_only_for_the_envs_that_have_it(tmp_path):
    drawing = Drawing("track", at_once=2)
    for name in ("CartPole-v1", "Reacher-v5"):
        episode = recorded(gymnasium.make(name), tmp_path / name)[0]
        assert np.array_equal(drawing.drawn(episode).picture(1)[0], episode.camera().picture(1)[0])
    drawing.close()


@pytest.mark.parametrize("name", ["BipedalWalker-v3", "BipedalWalkerHardcore-v3"])
def test_any_step_of_a_later_box2d_episode_is_drawn_alone_under_a_normaliser(tmp_path, name):
    inner = gymnasium.make(name, render_mode="rgb_array")
    env = recordkit.record(gymnasium.wrappers.NormalizeObservation(inner), tmp_path, video=False)
    live = play(env, (60, 60, 25), inner.render)[2]
    camera = episodes_of(tmp_path)[2].camera()
    assert camera.method == "poses"
    assert_equal_pictures(
        [camera.picture(at)[0] for at in (25, 3, 14)], [live[at] for at in (25, 3, 14)]
    )


def test_a_lander_is_restored_under_a_normaliser(tmp_path):
    def make():
        return gymnasium.wrappers.NormalizeObservation(gymnasium.make("LunarLander-v3"))

    env = make()
    episode = recorded(env, tmp_path, (9, 30))[1]
    place = env.unwrapped.lander.position.tuple
    episode.restore(other := make(), 30)
    assert other.unwrapped.lander.position.tuple == place


MUJOCO = "Ant HalfCheetah Hopper Humanoid HumanoidStandup InvertedPendulum InvertedDoublePendulum Pusher Reacher Swimmer Walker2d"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "name", [*(f"{family}-v5" for family in MUJOCO.split()), "Ant-v4", "Humanoid-v4", "Hopper-v4"]
)
def test_an_entry_that_is_named_after_a_joint_holds_that_joint(tmp_path, name):
    env = gymnasium.make(name)
    episode = recorded(env, tmp_path, [2])[0]
    entries = dict(
        zip(episode.names("observation"), episode["next", "observation"][-1], strict=True)
    )
    data, model, checked = env.unwrapped.data, env.unwrapped.model, 0
    for joint in (model.joint(index) for index in range(model.njnt)):
        short = (
            joint.name.removeprefix("r_").removesuffix("_joint") if "Pusher" in name else joint.name
        )
        for entry, value in (
            (short, data.joint(joint.id).qpos),
            (f"{short}_velocity", data.joint(joint.id).qvel),
        ):
            if entry in entries and "target" not in entry:
                assert entries[entry] == pytest.approx(value[0]) or abs(entries[entry]) == 10
                checked += 1
    assert checked >= 2 and len(entries) == env.observation_space.shape[0]
    assert "Humanoid" not in name or len(
        episodes_of(tmp_path).where("min(observation[right_knee]) < 9")
    )


def test_the_same_for_every_domain_of_dm_control(tmp_path):
    from dm_control import suite

    checked = 0
    for domain, task in dict(suite.BENCHMARKING).items():
        env = recordkit.record(suite.load(domain, task), tmp_path / domain, video=False)
        env.reset(), env.step(env.action_spec().maximum), env.close()
        episode, data = episodes_of(tmp_path / domain)[0], env.physics.named.data
        for key in episode.provenance["names"].keys() - {"action"}:
            joints = data.qvel if key == "velocity" else data.qpos
            for name, value in zip(episode.names(key), episode["next", key][0], strict=True):
                if name in joints.axes.row.names:
                    assert value == joints[name][0], (domain, key, name)
                    checked += 1
    assert checked > 100


@pytest.mark.parametrize(
    "name",
    [
        "CartPole-v1",
        "Acrobot-v1",
        "Pendulum-v1",
        "MountainCar-v0",
        "LunarLander-v3",
        "BipedalWalker-v3",
    ],
)
def test_other_observations_have_names_unless_a_wrapper_may_have_moved_them(tmp_path, name):
    env = gymnasium.make(name)
    assert (
        len(set(recorded(env, tmp_path)[0].names("observation"))) == env.observation_space.shape[0]
    )
    turned = gymnasium.wrappers.TransformObservation(gymnasium.make(name), np.flip, None)
    assert recorded(turned, tmp_path / "turned")[0].names("observation") is None


@pytest.mark.parametrize(
    ("make", "options", "line"),
    [
        (lambda: gymnasium.make("Hopper-v5"), {}, "Episodes can be drawn later."),
        (Dot, {}, "Episodes can be drawn later, given make_env=."),
        (Dot, {"replay": False}, "cannot be drawn later, since the recorder has replay=False"),
        (Dot, {"episode_keys": ["reward"]}, "its actions are not stored. Pass state=(get, set)"),
    ],
)
def test_the_first_lines_say_whether_episodes_can_be_drawn(
    tmp_path, monkeypatch, capsys, make, options, line
):
    monkeypatch.delenv("RECORDKIT_QUIET")
    episode = recorded(make(), tmp_path, **options)[0]
    assert line in capsys.readouterr().err
    if "can be" in line:
        assert next(episode.frames(size=32, make_env=Dot if "make_env" in line else None)).any()


def test_the_episodes_of_the_last_release_are_still_drawn_and_restored(tmp_path):
    for name in ("Reacher-v5", "CartPole-v1"):
        episode = open_recording(GOLDEN / name)[1]
        env = gymnasium.make(name, render_mode="rgb_array")
        assert np.allclose(episode.restore(env, 2), episode["observation"][2], atol=1e-4)
        assert psnr(episode.camera().picture(2)[0], env.render()) > 30
