"""Pictures that are stored as video."""

import json
import shutil

import numpy as np
import pytest
from torchrl.data import ReplayBuffer, SliceSampler

import recordkit
from recordkit import (
    FormatError,
    InputError,
    LoopRecorder,
    RecordkitWarning,
    TensorDictRecorder,
    export,
    open_recording,
)
from tests.support.painted import Painted, paint, read, run, wrap
from tests.support.playing import episodes_of, psnr
from tests.support.processes import ROOT, cli, started

VIDEO = {"pixels": "video"}


def assert_on_own_steps(episodes):
    assert len(episodes)
    for each in episodes:
        for key in ("pixels", "next/pixels"):
            seen = each[key.replace("pixels", "observation")].astype(int).tolist()
            assert [list(read(frame)) for frame in each[key]] == seen
        assert each.schema["pixels",].is_lossy and not each.schema["observation",].is_lossy


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"buffer_bytes": 400_000},
        {"skip": 3},
        {"envs": [2]},
        {"keep": lambda outcome: outcome.length > 3},
        {"when": lambda number: number % 2 == 0},
        {"lookback": 20},
    ],
    ids=lambda options: next(iter(options), "plain"),
)
def test_every_picture_is_on_its_own_step_also_in_a_copy(tmp_path, options):
    recorder = TensorDictRecorder(tmp_path / "r", compress=VIDEO, **options)
    env = wrap(Painted([2, 7, 30]), recorder)
    run(env, 45)
    if "lookback" in options:
        recorder.trigger()
    env.close()
    episodes = open_recording(tmp_path / "r")
    assert_on_own_steps(episodes)
    longest = episodes.sort("length")[-1]
    whole = longest["next/pixels"]
    for step in np.random.default_rng(0).permutation(longest.stored_steps):
        assert np.array_equal(longest.read("next/pixels", step), whole[step])
    # A copy moves the packets, and loses nothing more.
    copied = open_recording(export(episodes[::-1], tmp_path / "copy", "recording", compress=[]))
    assert_on_own_steps(copied)
    assert np.array_equal(copied[longest.id]["next/pixels"], whole)


def test_compacting_and_the_commands_and_samplers(folder, tmp_path):
    small = tmp_path / "small"
    words = ("--compress", "pixels=video", "--crf", 20)
    assert cli("export", folder, "-o", small, "-f", "recording", *words).returncode == 0
    episodes = open_recording(small)
    assert_on_own_steps(episodes)
    assert episodes[0].schema["action",].encoding == "zstd"
    assert "video (lossy)" in cli("info", small).stdout and cli("verify", small).returncode == 0
    versions = [json.loads(next(it.rglob("header.json")).read_text()) for it in (folder, small)]
    assert [each["version"] for each in versions] == [3, 3]
    sampler = SliceSampler(slice_len=2, traj_key=("collector", "traj_ids"))
    batch = ReplayBuffer(storage=episodes.storage(), sampler=sampler).sample(20)
    assert [list(read(it)) for it in batch["pixels"]] == batch["observation"].tolist()
    item = episodes.where("length >= 3").dataset(length=3)[2]
    assert [list(read(it)) for it in item["pixels"]] == item["observation"].tolist()
    assert [read(it)[2] for it in episodes.best().frames()] == list(
        range(episodes.best().length + 1)
    )


def scene(step, height=33, width=47):
    rows, columns = np.mgrid[:height, :width]
    waves = [np.sin((columns + step) / 9 + colour) * np.cos(rows / 11) for colour in range(3)]
    return (128 + 90 * np.stack(waves, -1)).astype(np.uint8)


def cameras(step):
    rgb = scene(step)
    return {
        "eyes": {
            "rgb": rgb,
            "planes": rgb.transpose(2, 0, 1),
            "stack": np.stack([scene(step - 9), rgb]),
            "depth": rgb[..., :1].astype(np.float32),
            "segmentation": rgb // 40,
            "depths": {"left": rgb},
            "unnamed": rgb[..., 0],
            "rgbd": np.concatenate([rgb, rgb[..., :1]], -1),
        },
        "gray": rgb[..., 1],
    }


def record_cameras(folder, **options):
    with LoopRecorder(folder, video=False, **options) as recorder:
        recorder.reset(cameras(0))
        for step in range(20):
            recorder.step(0, cameras(step + 1), 0.0, False)
    return episodes_of(folder)[0]


def test_layouts_and_what_stays_exact(tmp_path):
    episode = record_cameras(tmp_path, compress={"eyes": "video", "gray": "video"})
    lossy = {key[-1] for key, info in episode.schema.items() if info.is_lossy}
    assert lossy == {"rgb", "planes", "stack", "gray"}
    truth = cameras(15)
    truth["eyes"]["depths/left"] = truth["eyes"].pop("depths")["left"]
    for name, value in [*truth["eyes"].items(), ("gray", truth["gray"])]:
        key = name if name == "gray" else f"eyes/{name}"
        assert psnr(episode.read(key, 15), value) >= (29 if name in lossy else np.inf), name
        assert episode.schema[tuple(key.split("/"))].encoding in ("video", "zstd")


def test_quality_and_bad_options(tmp_path):
    scores = [
        psnr(
            record_cameras(tmp_path / str(crf), compress={"gray": "video"}, compress_crf=crf)[
                "gray"
            ][9],
            cameras(9)["gray"],
        )
        for crf in (10, 45)
    ]
    assert scores[0] > scores[1] + 8
    with pytest.warns(RecordkitWarning, match="'eyes/depth'.*stored exactly"):
        record_cameras(tmp_path / "d", compress={("eyes", "depth"): "video"})
    for options, words in (
        ({"compress": {"gray": "mp4"}}, "'zstd', 'video'"),
        ({"compress_crf": 20}, "is for video"),
        ({"compress": VIDEO, "compress_crf": 99}, "between 1"),
    ):
        with pytest.raises(InputError, match=words):
            LoopRecorder(tmp_path, **options)


@pytest.mark.filterwarnings("ignore:The env resets within its step", "ignore:The env is waiting")
def test_with_missing_terminal_pictures_and_a_budget(tmp_path):
    def frames(step):
        return paint(np.arange(2), step // 9, step % 9).numpy()

    options = {"compress": VIDEO, "max_bytes": 300_000, "on_full": "drop_oldest"}
    with LoopRecorder(tmp_path, 2, "same_step", video=False, stats=False, **options) as recorder:
        recorder.reset(frames(0))
        recordkit.label(recorder, spared=True)
        for step in range(1, 1000):
            recorder.step(np.zeros(2), frames(step), np.ones(2), np.full(2, step % 9 == 0))
    episodes = episodes_of(tmp_path)
    assert len(episodes) < 200 and len(episodes.where("label.spared")) == 2
    for each in episodes.where("end == terminated"):
        assert [read(it) for it in each["pixels"]] == [(each.env, each.number, n) for n in range(9)]
        assert each.lacks_terminal("next/pixels")


def test_a_kill_loses_nothing_that_was_committed(tmp_path):
    script = """
        import sys, recordkit
        from tests.support.painted import paint
        from recordkit.tape import ring
        from recordkit.sinks.episodes import sink
        ring.SEAL_SECONDS = sink.SEAL_SECONDS = 0.001
        recorder = recordkit.LoopRecorder("run", video=False, compress={"pixels": "video"})
        recorder.reset(paint(0, 0, 0).numpy())
        for step in range(1, 31):
            recorder.step(0, paint(0, 0, step).numpy(), 0.0, False)
        print("stepped", flush=True)
        sys.stdin.read()
    """
    with started(script, tmp_path) as process:
        process.stdout.readline()
        while (
            not list(tmp_path.rglob("commits.log"))
            or sum(episodes_of(tmp_path / "run").stored_steps) < 30
        ):
            assert process.poll() is None
        process.kill()
    assert [read(it)[2] for it in episodes_of(tmp_path / "run")[0].frames()] == list(range(31))


def test_damaged_packets_give_our_own_error(tmp_path):
    folder = shutil.copytree(ROOT / "tests/golden/v2", tmp_path / "copy")
    shard = open_recording(folder)._places.shards[0]
    file = shard.path / shard.columns["steps", ("next", "pixels")].data_file
    for filler in (b"\0", b"\xff", b"\x01\0\0\0"):
        file.write_bytes((filler * file.stat().st_size)[: file.stat().st_size])
        with pytest.raises(FormatError, match="damaged"):
            open_recording(folder)[0]["next/pixels"]


def test_the_golden_recording_of_version_2_opens():
    episodes = open_recording(ROOT / "tests/golden/v2")
    assert [(each.env, each.length) for each in episodes] == [(0, 14), (1, 16), (0, 2)]
    assert_on_own_steps(episodes)
