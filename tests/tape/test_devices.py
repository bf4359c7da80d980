"""The device path, proved without a device."""

import threading

import pytest
import torch
from tensordict import TensorDict
from torchrl.envs import step_mdp

from recordkit import (
    EpisodeStats,
    Every,
    InputError,
    Keep,
    RecordkitWarning,
    TensorDictRecorder,
    VideoRecorder,
    open_recording,
    open_run,
    record,
)
from recordkit._base.values import to_host
from recordkit.pictures import encoder
from recordkit.sinks.video.sink import ClipSink, RangeCheck
from recordkit.tape import transfer
from recordkit.tape.ring import Ring
from tests.support.devices import Blind, NoWaiting, imitated_cuda, imitated_device
from tests.support.episodes import assert_holds, stored
from tests.support.painted import Painted, Rendered, clips, episode, read_grid, run, wrap
from tests.support.processes import eventually, python_with_torchrl


@pytest.fixture
def late():
    with imitated_device() as late:
        yield late


def test_the_watcher_notices_a_wait():
    for wait in (bool, torch.Tensor.item, torch.nonzero, lambda x: x[x > 0]):
        with pytest.raises(AssertionError), NoWaiting():
            wait(torch.ones(1))


VIDEO_OPTIONS = [
    {},
    {"envs": [3, 0, 1], "size": 24, "center_crop": 30, "skip": 2, "overlay": True},
    {"make_grid": False, "when": Every.episodes(2), "keep": Keep.best(2)},
    {"lookback": 3, "trigger": lambda step: step["next", "reward"] > 2},
]
EPISODE_OPTIONS = [{}, {"envs": [3, 0], "skip": 2, "when": Every.episodes(2)}, {"lookback": 3}]


@pytest.mark.filterwarnings("ignore:Every frame")
@pytest.mark.parametrize(("device", "native"), [("cpu", False), ("cpu", True), ("meta", True)])
@pytest.mark.parametrize("pixels", [lambda x: x, lambda x: x.movedim(-1, -3) / 255])
def test_no_operator_on_the_step_path_waits(logger, monkeypatch, device, native, pixels):
    """Unless an env resets itself, TorchRL has read its masks, so the recorder may do so too."""
    recorders = [VideoRecorder(logger, "eval", **options) for options in VIDEO_OPTIONS]
    recorders += [TensorDictRecorder(logger, **options) for options in EPISODE_OPTIONS]
    env = wrap(
        Painted([2, 3, 4, 5], pixels=pixels, native=native), *recorders, EpisodeStats(logger)
    )
    steps = run(Painted([2, 3, 4, 5], pixels=pixels), 12).to(device).unbind(1)
    masks = [TensorDict(_reset=step["next", "done"], batch_size=[4]) for step in steps]
    monkeypatch.setattr(transfer, "transfer_for", Blind if device == "meta" else transfer.Transfer)
    monkeypatch.setattr("recordkit._base.worker.Inbox.warn_once", lambda *args: None)
    if device == "meta":  # What arrives is noise, whose range means nothing.
        monkeypatch.setattr(RangeCheck, "filter", lambda self, batches, final=False: batches)
    reset = env.transform._reset_on_native_autoreset if native else env.transform._reset
    env.reset_keys, env.observation_spec, env.state_keys  # noqa: B018 - cached, as in a real run
    with NoWaiting() as watcher:
        env.transform._reset(steps[0].empty(), steps[0].exclude("next", "action"))
        for step, mask in zip(steps, masks, strict=True):
            env.transform._step(env.transform._inv_call(step.exclude("next")), step["next"])
            reset(mask, step["next"].exclude("reward"))
    assert not watcher.to_host and all(recorder.stats()["frames"] for recorder in recorders)
    env.close()


@pytest.mark.parametrize("buffer_bytes", [40_000, 400_000])
def test_a_transfer_that_completes_late(logger, late, buffer_bytes, monkeypatch):
    recorders = (
        VideoRecorder(logger, "eval", make_grid=False, buffer_bytes=buffer_bytes),
        TensorDictRecorder(logger, buffer_bytes=buffer_bytes),
    )
    env, rollouts = wrap(Painted([2, 3, 7]), *recorders), []
    is_full, wait = threading.Event(), Ring._wait_until
    monkeypatch.setattr(
        Ring, "_wait_until", lambda ring, ready: (ready() or is_full.set(), wait(ring, ready))
    )
    late.gate.clear()
    stepping = threading.Thread(target=lambda: rollouts.append(run(env, 42)))
    stepping.start()
    assert is_full.wait(60) and not rollouts  # It waits instead of reusing a slot.
    late.gate.set()
    stepping.join()
    assert all(recorder.stats()["buffer_bytes"] <= buffer_bytes for recorder in recorders)
    env.close()
    assert_holds(logger.run_dir / "episodes/episodes", rollouts[0])
    assert clips(logger, "eval_env2") == [episode(2, number, 7) for number in range(6)]


def test_many_small_keys_move_in_one_copy(tmp_path, late):
    rollout = Painted(9, pixels=None).rollout(9)
    rollout.update({f"key{index}": torch.full([9, 2], index) for index in range(200)})
    recorder = TensorDictRecorder(tmp_path)
    recorder.add(rollout), recorder.close()
    assert set(late.copies) == {1}
    assert_holds(tmp_path, rollout)


def test_a_dict_of_device_tensors_moves_with_one_wait():
    dtypes = torch.float32, torch.bool, torch.int64, torch.bfloat16
    values = {
        str(n): torch.empty(n % 3 * [3], dtype=dtypes[n % 4], device="meta") for n in range(50)
    }
    with NoWaiting() as watcher:
        moved = to_host(values)
    assert watcher.to_host == 1
    assert all(
        moved[n].is_cpu and (moved[n].shape, moved[n].dtype) == (v.shape, v.dtype)
        for n, v in values.items()
    )


def test_going_in_and_out_of_inference_mode(logger):
    env = wrap(
        Painted([2, 2, 2], pixels=lambda x: x / 255),
        VideoRecorder(logger, "eval", envs=[2, 0]),
        TensorDictRecorder(logger),
    )
    for mode in (True, False, True):
        with torch.inference_mode(mode):
            env.rollout(2)
    env.to("cpu").close()
    assert [clip[-1] for clip in clips(logger, reader=read_grid)] == [
        [(2, n, 2), (0, n, 2)] for n in range(3)
    ]
    assert len(open_recording(logger.run_dir / "episodes/episodes")) == 9


def test_sixty_four_clips_share_a_few_threads(logger, monkeypatch):
    import psutil

    counts, take = [], ClipSink.take
    monkeypatch.setattr(
        ClipSink, "take", lambda *args: (take(*args), counts.append(psutil.Process().num_threads()))
    )
    before = psutil.Process().num_threads()
    env = wrap(Painted([9] * 64), VideoRecorder(logger, "eval", make_grid=False))
    env.rollout(9), env.close()
    assert max(counts) - before <= 6
    assert [clips(logger, f"eval_env{i}") for i in range(64)] == [
        [episode(i, 0, 9)] for i in range(64)
    ]


@pytest.mark.parametrize("make_grid", [True, False])
@pytest.mark.slow
def test_too_many_cameras(logger, make_grid):
    big = lambda x: x[:, :1, :1].expand(-1, 128, 128, -1)  # noqa: E731
    with pytest.raises(InputError, match=r"budget.*envs=.*size=" if make_grid else r"envs=.*size="):
        wrap(
            Painted([2] * 4096, pixels=big), VideoRecorder(logger, "eval", make_grid=make_grid)
        ).reset()


def test_out_of_device_memory(logger, monkeypatch, late):
    def refuse(self, nbytes):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(transfer.Transfer, "allocate", refuse)
    with pytest.raises(InputError, match=r"33,554,432 bytes.*envs=.*size=.*buffer_bytes"):
        wrap(Painted(), VideoRecorder(logger, "eval")).reset()


def test_x264_is_the_default_even_once_cuda_has_started(logger, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    env = wrap(Painted(2, pixels=lambda x: x.repeat(8, 8, 1)), VideoRecorder(logger, "eval"))
    env.rollout(2)
    assert b"x264 - core" in env.transform[0].dump().read_bytes()


@pytest.mark.parametrize(("crf", "expected"), [(0, {"qp": "0"}), (30, {"cq": "30"})])
def test_crf_keeps_its_meaning_for_nvenc(crf, expected):
    options = encoder.Encoding("h264_nvenc", crf)._resolved(256, 256, threads=1)[2]
    assert {name: options[name] for name in options.keys() & {"qp", "cq"}} == expected


def renders_under_record(folder, native):
    env = record(Rendered(30, native=native), folder)
    run(env, 600)
    env.close()
    return env.base_env.renders


def test_an_env_on_a_device_is_rendered_no_more_than_on_the_cpu(tmp_path, late):
    assert renders_under_record(tmp_path, native=False) == 31 and late.copies


@pytest.mark.filterwarnings("ignore:.*lack their terminal frames")
def test_an_env_that_resets_itself_on_a_device_is_filmed_in_stretches(tmp_path, late):
    assert renders_under_record(tmp_path, native=True) <= 301
    [(_, clip)] = open_run(tmp_path).clips("train")
    assert clip.info["frames"] == 300


def test_two_rollouts_on_a_device_are_two_episodes(tmp_path, late):
    env, recorder = Painted(99), TensorDictRecorder(tmp_path)
    for _ in range(2):
        recorder.add(env.rollout(5))
    recorder.close()
    assert [episode.length for episode in open_recording(tmp_path)] == [5, 5] and late.copies


def test_the_last_column_of_a_device_tensor_is_logged(logger):
    with NoWaiting():
        assert logger.log_metrics({"x": torch.empty(1, 5, device="meta")[:, -1]}) == {"x": 0}


def test_the_mirror_is_on_the_host_whatever_the_default_device():
    with imitated_cuda() as cuda, torch.device("meta"):
        for kind in (transfer.Transfer, transfer.CudaTransfer):
            assert kind(cuda.own).allocate(8)[1].is_cpu


def test_the_worker_stays_on_its_own_gpu_and_never_waits_for_it(tmp_path, monkeypatch):
    with imitated_device(), imitated_cuda() as cuda:
        monkeypatch.setattr(transfer, "transfer_for", transfer.CudaTransfer)
        env = wrap(Painted([2, 3]), TensorDictRecorder(tmp_path))
        rollout = run(env, 6)
        # The worker itself sends a chunk that doesn't fill.
        eventually(lambda: open_recording(tmp_path).summary()["length"].sum() == 12)
        env.close()
        monkeypatch.undo()
    assert_holds(tmp_path, rollout)
    assert cuda.contexts == {cuda.own.index} and len(cuda.sending_threads - {threading.get_ident()})
    assert not cuda.waits


def test_steps_in_a_cuda_graph_leave_a_gap_and_a_warning(logger, monkeypatch):
    env, is_capturing = wrap(Painted(9), TensorDictRecorder(logger)), []
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: bool(is_capturing))
    state = step_mdp(env.rollout(2)[-1])
    [recorder] = env.transform[0]._recorders()
    recorder.source.is_on_cuda = True
    recorder.forget_plans()
    state = step_mdp(env.rand_step(step_mdp(env.rand_step(state))))
    is_capturing.append(True)
    with pytest.warns(RecordkitWarning, match=r"CUDA graph.*add\(\)"):
        state = step_mdp(env.rand_step(state))
    is_capturing.clear()
    env.rand_step(state)
    env.close()
    steps = [episode["next", "observation"][:, 2].tolist() for episode in stored(logger)]
    assert steps == [[1, 2, 3, 4], [6]]


COMPILED = """
import sys, torch
from torch._dynamo import convert_frame
from recordkit import TensorDictRecorder, record
from torchrl.envs import step_mdp
from tests.support.episodes import assert_holds
from tests.support.painted import Painted, wrap

traced, compile_frame = [], convert_frame._compile
convert_frame._compile = lambda code, *a, **k: traced.append(code.co_filename) or compile_frame(code, *a, **k)
is_whole = sys.argv[1] == "fullgraph"
env = Painted([99, 99]) if is_whole else record(Painted([99, 99]), "run")
step, state, steps = torch.compile(env.step, backend="eager", fullgraph=is_whole), env.reset(), []
for _ in range(4):
    steps.append(step(env.rand_action(state)))
    state = step_mdp(steps[-1])
if is_whole:
    env = TensorDictRecorder("run/episodes/train")
    env.add(torch.stack(steps, -1))
env.close()
assert_holds("run/episodes/train", torch.stack(steps, -1))
import recordkit
assert traced and not [name for name in traced if name.startswith(recordkit.__path__[0])], traced
"""


@pytest.mark.parametrize("mode", ["default", "fullgraph"])
@pytest.mark.slow
def test_torch_compile_does_not_trace_the_recorder(tmp_path, mode):
    python_with_torchrl(COMPILED, tmp_path, mode)
