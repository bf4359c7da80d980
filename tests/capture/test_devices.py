"""The device path, proved without a device."""

import threading

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.utils._python_dispatch import TorchDispatchMode

from recordkit import (
    EpisodeStats,
    Every,
    InputError,
    Keep,
    TensorDictRecorder,
    VideoRecorder,
    open_recording,
)
from recordkit._util.values import to_host
from recordkit.capture import transfer
from recordkit.recorders.video.sink import ClipSink
from recordkit.video import encoder
from tests.support.episodes import assert_holds
from tests.support.painted import Painted, clips, episode, read_grid, run, wrap

SYNCHRONISING = (
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "equal",
    "unique",
    "is_nonzero",
    "allclose",
)


class NoWaiting(TorchDispatchMode):
    """Fails on any operator that would make a GPU wait, and counts copies to the host."""

    def __init__(self):
        super().__init__()
        self.to_host = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        assert not any(word in name for word in SYNCHRONISING), operator
        if name.startswith("index") and isinstance(args[1], list):
            assert not any(each is not None and each.dtype == torch.bool for each in args[1]), (
                operator
            )
        if name == "_to_copy" and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            self.to_host += 1
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        return operator(*args, **kwargs)


class Late(transfer.PlainTransfer):
    """Copies only when the worker waits for it, so a slot that was reused early gives wrong data."""

    copies, gate = [], threading.Event()

    def start(self, buffer, mirror, parts):
        mirror.fill_(77)
        self.copies.append(len(parts))

        def arrive():
            assert self.gate.wait(60)
            transfer.PlainTransfer.start(self, buffer, mirror, parts)

        return arrive


class Blind(transfer.PlainTransfer):
    """For the meta device, whose tensors have no values: any attempt to read one fails."""

    def start(self, buffer, mirror, parts):
        return lambda: None


@pytest.fixture
def late(monkeypatch):
    Late.copies.clear(), Late.gate.set()
    monkeypatch.setattr(transfer, "transfer_for", Late)
    return Late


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
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("pixels", [lambda x: x, lambda x: x.movedim(-1, -3) / 255])
def test_no_operator_on_the_step_path_waits(logger, monkeypatch, device, native, pixels):
    recorders = [VideoRecorder(logger, "eval", **options) for options in VIDEO_OPTIONS]
    recorders += [TensorDictRecorder(logger, **options) for options in EPISODE_OPTIONS]
    env = wrap(
        Painted([2, 3, 4, 5], pixels=pixels, native=native), *recorders, EpisodeStats(logger)
    )
    steps = run(Painted([2, 3, 4, 5], pixels=pixels), 12).to(device).unbind(1)
    masks = [TensorDict(_reset=step["next", "done"], batch_size=[4]) for step in steps]
    monkeypatch.setattr(transfer, "transfer_for", Blind if device == "meta" else transfer.Transfer)
    monkeypatch.setattr("recordkit._util.worker.Inbox.warn_once", lambda *args: None)
    reset = env.transform._reset_on_native_autoreset if native else env.transform._reset
    env.reset_keys, env.observation_spec, env.state_keys  # noqa: B018 - cached, as in a real run
    with NoWaiting() as watcher:
        env.transform._reset(steps[0].empty(), steps[0].exclude("next", "action"))
        for step, mask in zip(steps, masks, strict=True):
            env.transform._step(step.exclude("next"), step["next"])
            reset(mask, step["next"].exclude("reward"))
    assert not watcher.to_host and all(each.stats()["frames"] for each in recorders)
    env.close()


@pytest.mark.parametrize("buffer_bytes", [40_000, 400_000])
def test_a_transfer_that_completes_late(logger, late, buffer_bytes):
    recorders = (
        VideoRecorder(logger, "eval", make_grid=False, buffer_bytes=buffer_bytes),
        TensorDictRecorder(logger, buffer_bytes=buffer_bytes),
    )
    env, rollouts = wrap(Painted([2, 3, 7]), *recorders), []
    late.gate.clear()
    stepping = threading.Thread(target=lambda: rollouts.append(run(env, 42)))
    stepping.start()
    stepping.join(0.5)
    assert stepping.is_alive()  # The ring is full, and it waits instead of reusing a slot.
    assert all(0 < each.stats()["buffer_bytes"] <= buffer_bytes for each in recorders[:1])
    late.gate.set()
    stepping.join()
    assert all(each.stats()["buffer_bytes"] <= buffer_bytes for each in recorders)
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
def test_too_many_cameras(logger, make_grid):
    big = lambda x: x[:, :1, :1].expand(-1, 128, 128, -1)  # noqa: E731
    with pytest.raises(InputError, match=r"budget.*envs=.*size=" if make_grid else r"envs=.*size="):
        wrap(
            Painted([2] * 4096, pixels=big), VideoRecorder(logger, "eval", make_grid=make_grid)
        ).reset()


def test_out_of_device_memory(logger, monkeypatch):
    def refuse(self, nbytes):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(transfer.Transfer, "allocate", refuse)
    with pytest.raises(InputError, match=r"33,554,432 bytes.*envs=.*size=.*buffer_bytes"):
        wrap(Painted(), VideoRecorder(logger, "eval")).reset()


def test_hardware_encoding_is_used_only_if_a_trial_opens(tmp_path):
    writer = encoder.open_mp4(
        tmp_path / "a.mp4", (256, 256), 30, encoder.Encoding(), try_hardware=True
    )
    works = encoder._opens(encoder.Encoding("h264_nvenc"), 256, 256)
    assert writer._stream.codec_context.name == ("h264_nvenc" if works else "libx264")
    writer.write(np.zeros((256, 256, 3), np.uint8)), writer.close()
