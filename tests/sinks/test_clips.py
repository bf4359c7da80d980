"""Which frames end up in which clip."""

import copy
import gc
import pickle
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import ParallelEnv, SerialEnv, StepCounter, TransformedEnv, check_env_specs

from recordkit import CSVLogger, InputError, RecordkitWarning, VideoRecorder, open_run
from recordkit.pictures import encoder
from recordkit.tape.ring import Ring
from tests.support.painted import (
    Painted,
    Rendered,
    clips,
    decode,
    episode,
    paint,
    read,
    read_grid,
    run,
    wrap,
)
from tests.support.processes import eventually

both_sources = pytest.mark.parametrize("make", [Painted, Rendered])


def batched(kind, make, lengths=(2, 3, 5)):
    if kind == "native":
        return make(list(lengths))
    makers = [partial(make, length, first=index) for index, length in enumerate(lengths)]
    if kind == "serial":
        return SerialEnv(len(makers), makers)
    return ParallelEnv(len(makers), makers, mp_start_method="fork")


@both_sources
def test_an_episode_of_n_steps_has_n_plus_one_frames(logger, make):
    env = TransformedEnv(make(5), VideoRecorder(logger, "eval"))
    run(env, 12)
    env.close()
    assert clips(logger) == [episode(0, 0, 5), episode(0, 1, 5), episode(0, 2, 2)]
    assert sorted(path.name for path in (logger.run_dir / "videos").iterdir()) == [
        f"eval_{step}.mp4" for step in range(3)
    ]


@both_sources
@pytest.mark.parametrize("ends_later", [False, True])
def test_skip_keeps_the_first_and_the_terminal_frame(logger, make, ends_later):
    recorder = VideoRecorder(logger, "eval", skip=3)
    env = wrap(make(99), recorder, StepCounter(7)) if ends_later else wrap(make(7), recorder)
    run(env, 14)
    recorder.dump()
    assert clips(logger) == [episode(0, number, [0, 3, 6, 7]) for number in (0, 1)]


def test_it_renders_only_what_it_keeps_and_adds_nothing(logger):
    base = Rendered(20)
    rollout = wrap(base, VideoRecorder(logger, "eval", skip=5)).rollout(99)
    assert base.renders == 5
    assert set(rollout.keys(True, True)) == set(Rendered(20).rollout(99).keys(True, True))


@both_sources
def test_max_frames_caps_each_clip(logger, make):
    env = wrap(make(9), VideoRecorder(logger, "eval", max_frames=3))
    run(env, 18)
    env.close()
    assert clips(logger) == [episode(0, 0, 2), episode(0, 1, 2)]
    assert env.base_env.renders <= 8


def test_a_reset_that_no_step_follows_leaves_no_clip(logger):
    recorder = VideoRecorder(logger, "eval")
    env = wrap(Painted(), recorder)
    env.reset(), env.reset()
    assert recorder.dump() is None
    env.close()
    assert not list((logger.run_dir / "videos").iterdir())


def test_dump_names_the_clip_and_returns_it(logger):
    recorder = VideoRecorder(logger, "eval")
    env = wrap(Painted(4), recorder)
    env.rollout(9)
    path = recorder.dump(suffix="best", step=torch.tensor(70))
    assert path == logger.run_dir / "videos" / "eval_best_70.mp4"
    assert [read(frame) for frame in decode(path)] == episode(0, 0, 4)
    assert recorder.dump() is None


def test_without_dump_on_reset_there_is_one_clip_per_dump(logger):
    env = wrap(Painted(2), VideoRecorder(logger, "eval", dump_on_reset=False))
    for _ in range(2):
        run(env, 4)
        env.transform.dump(step=None)
    assert clips(logger) == [episode(0, n, 2) + episode(0, n + 1, 2) for n in (0, 2)]


def test_dump_on_done_delivers_without_a_reset(logger, quick_seal):
    env = wrap(Painted(3), VideoRecorder(logger, "eval", dump_on_done=True, dump_on_reset=False))
    env.rollout(9)
    assert eventually(lambda: clips(logger)) == [episode(0, 0, 3)]


def test_delivery_on_reset_never_waits_for_the_logger():
    release, lengths = threading.Event(), []

    class Stuck:
        def log_video(self, name, video, step):
            assert release.wait(60)
            lengths.append(video.shape[1])

    env = wrap(Painted(2), VideoRecorder(Stuck(), "eval", buffer_bytes=20_000))
    run(env, 40)
    assert not lengths
    release.set()
    env.close()
    assert lengths == [3] * 20


@both_sources
@pytest.mark.parametrize("kind", ["native", "serial", "parallel"])
def test_a_grid_shows_one_frame_per_step_under_staggered_resets(logger, kind, make):
    env = wrap(batched(kind, make), VideoRecorder(logger, "eval"))
    run(env, 11)
    env.close()
    [grid] = clips(logger, reader=read_grid)
    for index, length in enumerate((2, 3, 5)):
        steps = [(index, step // length, step % length + 1) for step in range(11)]
        assert [tiles[index] for tiles in grid] == [(index, 0, 0), *steps]
    assert all(tiles[3] is None for tiles in grid)


@both_sources
@pytest.mark.parametrize("kind", ["native", "serial", "parallel"])
def test_each_sub_env_gets_a_clip_per_episode(logger, kind, make):
    recorder = VideoRecorder(logger, "eval", make_grid=False, envs=[2, 0])
    env = wrap(batched(kind, make), recorder)
    run(env, 6)
    assert [path.name for path in recorder.dump()] == ["eval_env0_2.mp4", "eval_env2_1.mp4"]
    env.close()
    assert clips(logger, "eval_env0") == [episode(0, number, 2) for number in range(3)]
    assert clips(logger, "eval_env2") == [episode(2, 0, 5), episode(2, 1, 1)]
    assert open_run(logger.run_dir).names("clips") == ["eval_env0", "eval_env2"]


@both_sources
def test_sub_envs_skip_in_their_own_rhythm(logger, make):
    env = wrap(make([3, 5]), VideoRecorder(logger, "eval", make_grid=False, skip=2))
    run(env, 15)
    env.close()
    assert clips(logger, "eval_env0") == [episode(0, n, [0, 2, 3]) for n in range(5)]
    assert clips(logger, "eval_env1") == [episode(1, n, [0, 2, 4, 5]) for n in range(3)]


def test_partial_steps_add_no_frames_to_finished_sub_envs(logger):
    env = wrap(batched("serial", Painted), VideoRecorder(logger, "eval", make_grid=False))
    env.rollout(9, break_when_any_done=False, break_when_all_done=True)
    env.close()
    assert [clips(logger, f"eval_env{i}") for i in range(3)] == [
        [episode(index, 0, length)] for index, length in enumerate((2, 3, 5))
    ]


def test_a_grid_that_never_resets_together_comes_in_parts(logger):
    env = wrap(Painted([7, 11]), VideoRecorder(logger, "eval", part_frames=10))
    run(env, 25)
    env.close()
    parts = clips(logger, reader=read_grid)
    assert [len(part) for part in parts] == [10, 10, 6]
    assert [tiles[1][2] for part in parts for tiles in part] == [0] + [
        n % 11 + 1 for n in range(25)
    ]


def test_a_batch_with_two_axes(logger):
    env = wrap(Painted([[4, 4], [4, 4]]), VideoRecorder(logger, "eval", envs=[3, 1]))
    env.rollout(2)
    env.close()
    assert clips(logger, reader=read_grid) == [[[(3, 0, t), (1, 0, t)] for t in range(3)]]


def test_recorders_inside_a_serial_env_keep_apart_even_as_clones(logger):
    recorder = VideoRecorder(logger, "eval")
    makers = [lambda i=i: wrap(Painted(2 + i, first=i), recorder.clone()) for i in range(2)]
    env = SerialEnv(2, makers)
    run(env, 6)
    env.close()
    expected = [episode(0, n, 2) for n in range(3)] + [episode(1, n, 3) for n in range(2)]
    assert sorted(clips(logger)) == expected


def test_a_collector_that_cuts_trajectories_steps_a_clone(logger):
    recorder = VideoRecorder(logger, "eval")
    env = TransformedEnv(Painted(99), recorder)
    collector = Collector(env, frames_per_batch=9, total_frames=9, max_frames_per_traj=3)
    list(collector)
    assert recorder.dump().exists()
    collector.shutdown()
    assert [[step for _, _, step in clip] for clip in clips(logger)] == [[0, 1, 2, 3]] * 3


def test_dump_on_the_original_reaches_its_clone(logger):
    recorder = VideoRecorder(logger, "eval")
    env = TransformedEnv(Painted(2), recorder.clone())
    for _ in range(3):
        env.rollout(5)
        recorder.dump()
    assert clips(logger) == [episode(0, number, 2) for number in range(3)]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_of_a_running_env_has_the_settings_only(logger, duplicate):
    env = TransformedEnv(Rendered(9), VideoRecorder(logger, "eval", skip=2))
    env.rollout(2)
    twin = duplicate(env)
    twin.rollout(4)
    twin.close(), env.close()
    assert clips(logger) == [episode(0, 1, [0, 2, 4]), episode(0, 0, [0, 2])]


def test_an_env_that_is_dropped_unclosed_delivers(logger):
    wrap(Painted(3), VideoRecorder(logger, "eval")).rollout(9)
    gc.collect()
    assert eventually(lambda: clips(logger)) == [episode(0, 0, 3)]


def test_closing_the_logger_first_loses_nothing(tmp_path):
    with CSVLogger("run", tmp_path) as logger:
        env = wrap(Painted(3), VideoRecorder(logger.with_prefix("a"), "eval"))
        env.rollout(9)
    assert clips(logger, "a/eval") == [episode(0, 0, 3)]


def test_a_reused_buffer_still_gives_each_frame(logger):
    env = wrap(Painted(40, reuses=True), VideoRecorder(logger, "eval"))
    env.rollout(99)
    env.close()
    assert clips(logger) == [episode(0, 0, 40)]


def test_a_slow_encoder_and_the_smallest_buffer_drop_nothing(logger, monkeypatch):
    write, wait = encoder.Mp4Writer.write, Ring._wait_until
    recorder = VideoRecorder(logger, "eval", buffer_bytes=32 * 48 * 3 + 16)
    env_waits, clock = threading.Event(), [0.0]

    def waiting(ring, is_ready):
        env_waits.set()
        wait(ring, is_ready)
        env_waits.clear()

    def slowly(self, frame):
        """Each of the first frames takes a second by the ring's clock, while the env waits."""
        if clock[0] < 40:
            assert env_waits.wait(60)
            clock[0] += 1
        write(self, frame)

    monkeypatch.setattr("recordkit.tape.ring.time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(Ring, "_wait_until", waiting)
    monkeypatch.setattr(encoder.Mp4Writer, "write", slowly)
    env = wrap(Painted(49), recorder)
    with pytest.warns(RecordkitWarning, match="encoder.*skip=") as caught:
        env.rollout(99)
    assert [it.filename for it in caught if "skip=" in str(it.message)] == [__file__]
    env.close()
    assert clips(logger) == [episode(0, 0, 49)]
    assert recorder.stats()["frames"] == 49 and recorder.stats()["waited_seconds"] > 1


def test_nothing_is_overwritten(tmp_path):
    for _ in range(2):
        with CSVLogger("run", tmp_path) as logger:
            env = wrap(Painted(2), VideoRecorder(logger, "eval"), VideoRecorder(logger, "eval"))
            for _ in range(2):
                env.rollout(5)
                env.transform.dump(step=7)
    assert [step for step, _ in open_run(logger.run_dir).clips("eval")] == [7] * 8
    assert sorted(clips(logger)) == [episode(0, 0, 2)] * 4 + [episode(0, 1, 2)] * 4


def test_a_replay_buffer_records_what_is_sampled(logger):
    recorder = VideoRecorder(logger, "eval", in_keys=[("next", "pixels")])
    buffer = ReplayBuffer(storage=LazyTensorStorage(9), transform=recorder, batch_size=6)
    buffer.extend(Painted(9).rollout(9))
    sample = buffer.sample()
    recorder.dump()
    assert clips(logger) == [[read(frame) for frame in sample["next", "pixels"]]]


def test_standalone_with_a_grid(logger):
    recorder = VideoRecorder(logger, "eval", make_grid=True)
    for step in range(3):
        recorder(TensorDict(pixels=paint(torch.arange(2), 0, step), batch_size=[2]))
    recorder.dump()
    assert clips(logger, reader=read_grid) == [[[(0, 0, t), (1, 0, t)] for t in range(3)]]


def test_out_keys_are_in_the_specs(logger):
    env = wrap(Painted(), VideoRecorder(logger, "eval", out_keys=["copy"]))
    check_env_specs(env)
    rollout = env.rollout(3)
    assert torch.equal(rollout["next", "copy"], rollout["next", "pixels"])


def test_settings_can_be_changed_as_in_torchrl(logger):
    recorder = VideoRecorder(logger, "eval")
    env = wrap(Painted(4), recorder)
    env.rollout(9)
    recorder.skip = 2
    env.rollout(9)
    env.close()
    assert (recorder.skip, recorder.tag, recorder.logger) == (2, "eval", logger)
    assert clips(logger) == [episode(0, 0, 4), episode(0, 1, [0, 2, 4])]


@pytest.mark.parametrize("has_logger", [False, True])
def test_to_animation(logger, has_logger):
    recorder = VideoRecorder(logger, "eval") if has_logger else VideoRecorder(None, None)
    with pytest.raises(RuntimeError, match="recorded frame"):
        recorder.to_animation()
    env = wrap(Painted(3), recorder)
    env.rollout(9)
    animation = recorder.to_animation(title="x")
    assert [read(image.get_array()) for (image,) in animation.new_frame_seq()] == episode(0, 0, 3)
    assert "img" in animation.to_jshtml()
    recorder.dump()
    assert clips(logger) == [episode(0, 0, 3)] * has_logger


def test_envs_out_of_range(logger):
    with pytest.raises(InputError, match=r"envs=\[5\].*2 sub-env"):
        wrap(Painted([2, 3]), VideoRecorder(logger, "eval", envs=[5])).reset()


@pytest.mark.filterwarnings("ignore:.*lack their terminal frames")
@pytest.mark.parametrize("skip", [1, 2])
def test_a_grid_of_an_env_that_resets_itself_is_drawn_once_a_step(logger, skip):
    env = wrap(Rendered([3, 3], native=True), VideoRecorder(logger, "eval", skip=skip))
    run(env, 8), env.close()
    assert clips(logger, reader=read_grid) == [
        [[(0, number, step), (1, number, step)] for step in range(0, 3, skip)]
        for number in range(3)
    ]
    assert env.base_env.renders == (9 if skip == 1 else 6)
