"""What pixel pipelines produce, and how it is encoded."""

import os

import av
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.envs import CatFrames, GrayScale, RenameTransform, ToTensorImage

from recordkit import InputError, RecordkitWarning, VideoRecorder, open_run
from recordkit.pictures.encoder import Encoding, Mp4Writer
from tests.support.painted import Painted, clips, decode, episode, paint, read_grid, wrap
from tests.support.warned import our_count

RGB = torch.randint(
    256, (6, 20, 28, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
)
GRAY = RGB[..., :1].expand(-1, -1, -1, 3)


def film(logger, frames, key="pixels", **options):
    recorder = VideoRecorder(logger, "eval", in_keys=[key], **options)
    for frame in frames:
        recorder(TensorDict({key: frame}))
    recorder.dump()
    return np.stack(list(open_run(logger.run_dir).clips("eval")[-1][1].frames()))


def chw(frames):
    return frames.movedim(-1, -3)


@pytest.mark.parametrize(
    ("frames", "options", "expected"),
    [
        (RGB, {}, RGB),
        (chw(RGB), {}, RGB),
        (RGB / 255, {}, RGB),
        (chw(RGB / 255).double(), {}, RGB),
        ((RGB / 255).half(), {}, RGB),
        (RGB.float(), {}, RGB),
        (RGB.long(), {}, RGB),
        ((RGB / 255).requires_grad_(), {}, RGB),
        (RGB / 127.5 - 1, {"value_range": (-1, 1)}, RGB),
        (RGB[..., 0], {}, GRAY),
        (RGB[..., :1], {}, GRAY),
        (chw(RGB[..., :1]), {}, GRAY),
        (RGB[..., 0] > 99, {}, (GRAY > 99) * 255),
        (torch.cat([RGB, RGB[..., :1]], -1), {}, RGB),
        (chw(torch.cat([RGB, RGB[..., :1]], -1)), {"layout": "CHW"}, RGB),
        (chw(RGB[..., [2, 1, 1, 0]]), {"layout": "SHW"}, GRAY),
        (RGB[..., [2, 1, 1, 0]], {"layout": "HWS"}, GRAY),
        (chw(torch.cat([RGB // 2, RGB], -1)), {"layout": "SCHW"}, RGB),
        (torch.cat([RGB // 2, RGB], -1), {"layout": "HWSC"}, RGB),
        (torch.stack([RGB // 2, RGB], 1), {"layout": "SHWC"}, RGB),
        (torch.stack([RGB, GRAY], 1), {"layout": "NHWC"}, torch.cat([RGB, GRAY], 2)),
        (RGB[:, :3, :3], {"layout": "HWC"}, RGB[:, :3, :3]),
        (chw(RGB[:, :3, :3]), {"layout": "CHW"}, RGB[:, :3, :3]),
        (RGB, {"center_crop": 10}, RGB[:, 5:15, 9:19]),
        (RGB, {"size": 56}, RGB.repeat_interleave(2, 1).repeat_interleave(2, 2)),
        (RGB[..., 0] / 51 + 1, {"value_range": (1, 6)}, GRAY),
        ((RGB[..., 0].int() * 257).to(torch.uint16), {"value_range": (0, 65535)}, GRAY),
    ],
)
def test_the_picture_is_right(exact, frames, options, expected):
    np.testing.assert_array_equal(film(exact, frames, **options), expected)


@pytest.mark.parametrize("dark", [0.0, 1.0])
def test_a_dark_start_does_not_pass_for_the_unit_range(exact, dark):
    frames = RGB.float()
    frames[:3] = dark
    np.testing.assert_array_equal(film(exact, frames, buffer_bytes=2000), frames.byte())


def test_the_range_is_decided_once(exact):
    frames = RGB.float()
    frames[3:] = 1
    np.testing.assert_array_equal(film(exact, frames), frames.byte())


def test_leaving_the_unit_range_later_is_an_error(exact):
    recorder = VideoRecorder(exact, "eval")
    recorder(TensorDict(pixels=RGB / 255, batch_size=[6])), recorder.dump()
    with pytest.raises(InputError, match=r"reached 255.*value_range"):
        recorder(TensorDict(pixels=RGB.float(), batch_size=[6])), recorder.dump()


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ([ToTensorImage()], {}),
        ([ToTensorImage(), GrayScale()], {}),
        ([ToTensorImage(), GrayScale(), CatFrames(4, -3, ["pixels"])], {"layout": "SHW"}),
    ],
)
def test_torchrl_pipelines(logger, steps, options):
    env = wrap(Painted(4), *steps, VideoRecorder(logger, "eval", **options))
    env.rollout(9)
    env.close()
    assert clips(logger) == [episode(0, 0, 4)]


def test_the_batch_size_tells_three_gray_frames_from_one_rgb(logger):
    env = wrap(Painted([2, 2, 2], pixels=lambda x: x[..., 0]), VideoRecorder(logger, "eval"))
    env.rollout(9)
    env.close()
    assert clips(logger, reader=read_grid)[0][-1] == [(0, 0, 2), (1, 0, 2), (2, 0, 2), None]


def test_depth_and_ids_through_colours(exact):
    import matplotlib

    depth = film(exact, RGB[..., 0] / 25.5, "depth", value_range=(0, 10), colormap="viridis")
    np.testing.assert_array_equal(
        depth, matplotlib.colormaps["viridis"](RGB[..., 0].numpy(), bytes=True)[..., :3]
    )
    ids = RGB[..., 0].int() % 9 - 1
    shown = film(exact, ids, colormap="palette")
    assert (
        len(
            {
                (i, *rgb)
                for i, rgb in zip(
                    ids.flatten().tolist(), shown.reshape(-1, 3).tolist(), strict=True
                )
            }
        )
        == 9
    )
    assert len(np.unique(shown.reshape(-1, 3), axis=0)) == 9


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda x: x / 127.5 - 1, "value_range"),
        (lambda x: x.long() * 9, "value_range"),
        (lambda x: x[..., 0].to(torch.uint16), "value_range"),
        (lambda x: x[..., 0].int(), "colormap='palette'"),
        (lambda x: chw(x[..., [0, 0, 0, 0]]), "layout="),
        (lambda x: x[:3, :3], "layout="),
        (lambda x: x[0, 0], "not a picture"),
    ],
)
def test_what_cannot_be_shown_is_refused_at_the_first_frame(logger, view, message):
    with pytest.raises(InputError, match=message):
        wrap(Painted(pixels=view), VideoRecorder(logger, "eval")).reset()


def test_depth_in_metres_is_not_taken_for_a_dark_picture(logger):
    with pytest.raises(InputError, match=r"looks like depth.*value_range"):
        film(logger, RGB[..., 0] / 25.3)


@pytest.mark.parametrize(("height", "width"), [(33, 47), (1, 1)])
def test_odd_sizes_are_padded(logger, height, width):
    frames = torch.full((3, height, width, 3), 40, dtype=torch.uint8)
    frames[:, -1], frames[:, :, -1] = 220, 220
    shown = film(logger, frames)
    assert shown.shape == (3, height + 1, width + 1, 3)
    assert np.abs(shown[:, :height, :width] - frames.int().numpy()).max() < 16
    with av.open(str(logger.run_dir / "videos/eval_0.mp4")) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")


def test_colours_are_tagged_as_they_were_converted(logger):
    for colour in ([0, 200, 0], [200, 30, 90], [255, 255, 255]):
        frames = torch.tensor(colour, dtype=torch.uint8).expand(2, 32, 32, 3)
        assert np.abs(film(logger, frames) - frames.int().numpy()).max() <= 3
    with av.open(str(logger.run_dir / "videos/eval_0.mp4")) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.colorspace, codec.color_range, codec.color_primaries) == (6, 1, 1)


def test_two_cameras_of_different_sizes(logger):
    env = wrap(
        Painted(3),
        RenameTransform(["pixels"], [("wrist", "rgb")], create_copy=True),
        VideoRecorder(
            logger, "eval", in_keys=["pixels", ("wrist", "rgb")], size={"pixels": (16, 24)}
        ),
    )
    env.rollout(9)
    paths = env.transform[-1].dump()
    assert [decode(path)[0].shape for path in paths] == [(16, 24, 3), (32, 48, 3)]
    assert clips(logger, "eval_pixels") == clips(logger, "eval_wrist_rgb") == [episode(0, 0, 3)]


def test_a_change_of_size_keeps_every_frame(logger):
    frames = [paint(0, 0, t).repeat_interleave(1 + (t > 2), 0) for t in range(5)]
    with pytest.warns(RecordkitWarning, match=r"changed from \(32, 48\) to \(64, 48\)") as caught:
        film(logger, frames)
    assert our_count(caught) == 1
    assert clips(logger) == [episode(0, 0, 2), episode(0, 0, [3, 4])]


def test_nan_pixels(exact):
    frames = RGB / 255
    frames[2:, 0, 0] = torch.nan
    with pytest.warns(RecordkitWarning, match="NaN") as caught:
        shown = film(exact, frames)
    assert our_count(caught) == 1
    np.testing.assert_array_equal(shown, (frames.nan_to_num() * 255).round())


def test_a_black_clip_is_written_with_a_warning(logger):
    with pytest.warns(
        RecordkitWarning, match=r"'eval' \(episode 0 of sub-env 0\) is black"
    ) as caught:
        assert len(film(logger, RGB * 0)) == 6
    assert our_count(caught) == 1


def test_lossless(logger):
    np.testing.assert_array_equal(film(logger, RGB[:, :19], lossless=True), RGB[:, :19])


@pytest.mark.parametrize("codec", ["libx265", "libvpx-vp9", "mpeg4"])
def test_other_codecs(logger, codec):
    film(logger, [paint(0, 0, step) for step in range(4)], codec=codec)
    assert clips(logger) == [episode(0, 0, 3)]


def test_av1_makes_no_thread_real_time(tmp_path):
    writer = Mp4Writer(tmp_path / "clip.mp4", 256, 256, 30, Encoding("libsvtav1"), threads=1)
    policies = {os.sched_getscheduler(int(it)) for it in os.listdir("/proc/self/task")}
    writer.write(np.zeros((256, 256, 3), np.uint8)), writer.close()
    assert os.SCHED_FIFO not in policies


def test_quality_and_preset_take_effect(logger):
    errors = [
        np.abs(film(logger, GRAY, **options) - GRAY.int().numpy()).mean()
        for options in ({"crf": 5}, {"preset": "slow", "crf": 25}, {"options": {"crf": "45"}})
    ]
    assert errors == sorted(set(errors))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codec": "libnothing"}, "libnothing.*libx264"),
        ({"preset": "warp"}, "ultrafast"),
        ({"crf": 99}, "crf"),
        ({"lossless": True, "crf": 3}, "lossless"),
        ({"skip": 0}, "skip"),
        ({"fps": -1}, "fps"),
        ({"max_frames": 0}, "max_frames"),
        ({"envs": [1, 1]}, "envs"),
        ({"layout": "XYZ"}, "layout"),
        ({"value_range": (1, 0)}, "value_range"),
        ({"colormap": "nope"}, "palette"),
        ({"size": (1, 2, 3)}, "size"),
        ({"size": {"other": 3}}, "in_keys"),
        ({"out_keys": ["a", "b"]}, "out_keys"),
        ({"logger": "a/folder"}, "log_video"),
        ({"tag": ""}, "tag"),
    ],
)
def test_bad_options_are_refused_at_construction(logger, options, message):
    with pytest.raises(InputError, match=message):
        VideoRecorder(**{"logger": logger, "tag": "eval"} | options)


def test_a_mistyped_option_is_refused(logger):
    with pytest.raises(TypeError, match="looseless"):
        VideoRecorder(logger, "eval", looseless=True)


def test_the_longest_side(logger):
    def film(side):
        env = wrap(
            Painted(2, pixels=lambda x: x[:16, :1].expand(16, side, 3)),
            VideoRecorder(logger, "eval"),
        )
        env.rollout(2)
        return env.transform[0].dump()

    assert np.shape(decode(film(16_384))) == (3, 16, 16_384, 3)
    with pytest.raises(InputError, match=r"16 by 16386 .* size="):
        film(16_386)


@pytest.mark.filterwarnings("ignore:Every frame")
def test_the_float_range_outlasts_a_change_of_batch(exact):
    recorder = VideoRecorder(exact, "eval", make_grid=True)
    for count, value in ((1, 200.0), (4, 1.0)):
        recorder(TensorDict(pixels=torch.full((count, 3, 8, 8), value), batch_size=[count]))
    recorder.close()
    assert clips(exact, reader=np.max) == [[200], [1]]
