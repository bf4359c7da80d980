import av
import gymnasium
import numpy as np
import pytest
import torch
from torchrl.envs import (
    FrameSkipTransform,
    GymEnv,
    GymWrapper,
    ParallelEnv,
    SerialEnv,
    StepCounter,
    check_env_specs,
)

from recordkit import (
    CSVLogger,
    EpisodeStats,
    InputError,
    PixelRenderTransform,
    RecordkitWarning,
    TensorDictRecorder,
    VideoRecorder,
    open_run,
)
from tests.support.gym_painted import vector
from tests.support.painted import Painted, Rendered, clips, decode, episode, read, run, wrap
from tests.support.processes import python


def cartpole():
    return GymEnv("CartPole-v1", render_mode="rgb_array")


def seconds(path):
    with av.open(str(path)) as container:
        return container.duration / av.time_base


@pytest.mark.parametrize("skip", [1, 4])
def test_clips_play_at_the_speed_of_dt(logger, skip):
    recorder = VideoRecorder(logger, "eval", skip=skip, size=64)
    wrap(GymEnv("Pendulum-v1", render_mode="rgb_array"), recorder).rollout(200)
    assert seconds(recorder.dump()) == pytest.approx(10 + skip * 0.05)


@pytest.mark.parametrize(
    ("own", "loggers", "expected"), [(7, 12, 7), (None, 12, 12), (None, None, 20)]
)
def test_whose_fps_wins(tmp_path, own, loggers, expected):
    recorder = VideoRecorder(CSVLogger("run", tmp_path, video_fps=loggers), "eval", fps=own)
    wrap(Rendered(9), recorder).rollout(9)
    assert seconds(recorder.dump()) == pytest.approx(10 / expected, abs=1e-3)


@pytest.mark.parametrize(
    ("make", "fps"),
    [
        (lambda: GymEnv("Pendulum-v1", render_mode="rgb_array", frame_skip=2), 10),
        (lambda: wrap(Rendered(99), FrameSkipTransform(4)), 5),
        (lambda: SerialEnv(2, cartpole), 50),
        (
            lambda: ParallelEnv(2, lambda: wrap(cartpole(), StepCounter()), mp_start_method="fork"),
            50,
        ),
    ],
)
def test_the_speed_of_wrapped_envs(logger, make, fps):
    env = make().append_transform(VideoRecorder(logger, "eval", size=64))
    env.rollout(2)
    env.close()
    assert open_run(logger.run_dir).clips("eval")[0][1].fps == pytest.approx(fps)


@pytest.mark.parametrize(
    ("name", "options", "fps"),
    [
        ("CartPole-v1", {"render_mode": "rgb_array"}, 50),
        ("ALE/Breakout-v5", {"from_pixels": True, "frame_skip": 4}, 15),
        ("HalfCheetah-v5", {"render_mode": "rgb_array", "width": 128, "height": 128}, 20),
    ],
)
def test_the_last_frame_is_the_envs_last_picture(logger, name, options, fps):
    gymnasium.register_envs(__import__("ale_py"))
    recorder = VideoRecorder(logger, "eval")
    env = wrap(GymEnv(name, **options), recorder)
    steps = len(env.rollout(6))
    path, picture = recorder.dump(), env.render()
    env.close()
    assert len(decode(path)) == steps + 1
    assert seconds(path) == pytest.approx((steps + 1) / fps, abs=1e-3)
    assert np.abs(decode(path)[-1] - picture.astype(int)).mean() < 6


def test_recording_does_not_change_a_seeded_rollout(logger):
    def rollout(*transforms):
        torch.manual_seed(0)
        env = wrap(cartpole(), *transforms)
        env.set_seed(0)
        return run(env, 60).exclude("pixels", ("next", "pixels")), torch.rand(1)

    recorders = (
        VideoRecorder(logger, "eval", skip=9),
        TensorDictRecorder(logger),
        EpisodeStats(logger),
    )
    (plain, draw), (recorded, same_draw) = (
        rollout(),
        rollout(PixelRenderTransform(skip=9), *recorders),
    )
    assert (plain == recorded).all() and draw == same_draw


@pytest.mark.parametrize(
    "make",
    [
        lambda: Painted(pixels=None),
        lambda: GymEnv("CartPole-v1"),
        lambda: ParallelEnv(2, lambda: Painted(pixels=None), mp_start_method="fork"),
        type("Blank", (Rendered,), {"render": lambda self: None}),
    ],
)
def test_no_pixels_and_no_render(logger, make):
    env = wrap(make(), VideoRecorder(logger, "eval"))
    with pytest.raises(InputError, match=r"keys present are: done, observation.*render_mode"):
        env.reset()
    env.close()


def test_a_vector_envs_state_is_never_filmed(logger):
    env = GymEnv("CartPole-v1", num_envs=4, from_pixels=True)
    env = env.append_transform(VideoRecorder(logger, "eval"))
    env.rollout(2)
    env.close()
    assert decode(logger.run_dir / "videos/eval_0.mp4")[0].shape == (800, 1200, 3)


@pytest.mark.parametrize("source", ["render", "pixels"])
@pytest.mark.parametrize("mode", ["DISABLED", "NEXT_STEP", "SAME_STEP"])
def test_gymnasium_vector_envs(logger, mode, source):
    inner = vector(mode, [3, 20], has_pixels=source == "pixels")
    # GymWrapper refuses this mode, though GymEnv(num_envs=) uses it, and in the same way.
    inner.autoreset_mode, real = (
        type(inner.autoreset_mode)[mode.replace("NEXT", "SAME")],
        inner.autoreset_mode,
    )
    env = GymWrapper(inner)
    inner.autoreset_mode = real
    keys = (
        list({"pixels", "observation"} & set(env.observation_keys)) if source == "pixels" else None
    )
    env = env.append_transform(VideoRecorder(logger, "eval", keys, make_grid=False, envs=[0]))
    # TorchRL restores the terminal value of a plain "observation" key.
    lacks_terminal = mode == "SAME_STEP" and source == "render"
    if lacks_terminal:
        with pytest.warns(RecordkitWarning, match="lack their terminal frames"):
            run(env, 8), env.close()
    else:
        run(env, 8), env.close()
    shown = clips(logger, "eval_env0")
    first = shown[0][0][1]
    assert shown[:2] == [episode(0, first + n, 3 - lacks_terminal) for n in (0, 1)]


@pytest.mark.slow
def test_vmas_shows_each_env(tmp_path):
    python(
        """
        import numpy as np
        from torchrl.envs import VmasEnv, check_env_specs
        from recordkit import *

        logger = CSVLogger("run", ".", video_format="memmap")
        base = VmasEnv("navigation", num_envs=4, n_agents=2, seed=0)
        recorder = VideoRecorder(logger, "eval", make_grid=False)
        base.append_transform(recorder).rollout(2)
        recorder.dump()
        pictures = [base._env.render(mode="rgb_array", env_index=i) for i in range(4)]
        assert len({each.tobytes() for each in pictures}) == 4
        for index, picture in enumerate(pictures):
            [(_, clip)] = open_run("run").clips(f"eval_env{index}")
            assert clip.fps == 10 and np.array_equal(list(clip.frames())[-1], picture)

        env = base.append_transform(PixelRenderTransform(mode="rgb_array"))
        check_env_specs(env)
        last = env.rollout(2)["next", "pixels"][:, -1]
        assert all(np.array_equal(last[i], base._env.render("rgb_array", i)) for i in range(4))
        """,
        tmp_path,
        prefix=["xvfb-run", "-a"],
    )


@pytest.mark.parametrize(
    "make",
    [
        cartpole,
        lambda: Rendered([2, 3]),
        lambda: SerialEnv(2, cartpole),
        lambda: ParallelEnv(2, cartpole, mp_start_method="fork"),
        lambda: GymWrapper(vector("DISABLED", [3, 4], has_pixels=False)),
    ],
)
def test_pixel_render_passes_check_env_specs(make):
    env = make().append_transform(PixelRenderTransform())
    check_env_specs(env)
    pixels = env.rollout(2)["next", "pixels"]
    assert pixels.shape[:-3] == (*env.batch_size, 2) and pixels.dtype == torch.uint8
    env.close()


def test_pixel_render_neither_resets_nor_aliases():
    env = wrap(Rendered(3), PixelRenderTransform())
    env.append_transform(StepCounter())
    assert env.observation_spec["pixels"].shape == (32, 48, 3)
    assert [read(frame) for frame in env.rollout(9)["next", "pixels"]] == episode(0, 0, [1, 2, 3])


def test_pixel_render_asks_a_copy_if_the_env_needs_a_reset():
    class Strict(Rendered):
        def render(self):
            assert self.episodes >= 0
            return super().render()

    assert read(wrap(Strict(), PixelRenderTransform()).rollout(1)["pixels"][0]) == (0, 0, 0)


def test_pixel_render_skip_repeats_the_last_picture():
    env = wrap(Rendered(5), PixelRenderTransform(skip=3))
    assert [read(frame)[2] for frame in env.rollout(9)["next", "pixels"]] == [0, 0, 3, 3, 5]


def test_pixel_render_switch(logger):
    render = PixelRenderTransform()
    env = wrap(Rendered(2), render, VideoRecorder(logger, "eval"))
    env.rollout(9)
    render.switch()
    before = env.base_env.renders
    assert not render.enabled and not env.rollout(9)["pixels"].any()
    assert env.base_env.renders == before
    render.switch("on")
    env.rollout(9)
    env.close()
    assert clips(logger) == [episode(0, 0, 2), episode(0, 2, 2)]
    with pytest.raises(InputError, match="mode"):
        render.switch("maybe")


def test_pixel_render_arguments(logger):
    class Stateless(Rendered):
        def draw(self, data, gain):
            return np.full((8, 8, 3), data["observation"][0, 2].item() * gain, np.uint8)

    render = PixelRenderTransform(("a", "b"), lambda x: x + 20, None, "draw", True, gain=50)
    recorder = VideoRecorder(logger, "eval", in_keys=[("a", "b")], lossless=True)
    env = wrap(Stateless([3, 3]), render, recorder)
    env.rollout(9)
    assert [frame[0, 0, 0] for frame in decode(recorder.dump())] == [20, 70, 120, 170]
    with pytest.raises(InputError, match="render_method"):
        wrap(Painted(), PixelRenderTransform())
    with pytest.raises(InputError, match="render_mode"):
        wrap(GymEnv("CartPole-v1"), PixelRenderTransform()).reset()
