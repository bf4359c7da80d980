import base64
import csv
import re

import gymnasium
import minari
import numpy as np
import pytest
from PIL import Image, ImageSequence
from tensordict import TensorDict
from torchrl.envs import GymEnv

from recordkit import (
    InputError,
    RecordkitWarning,
    TensorDictRecorder,
    export,
    open_recording,
)
from recordkit.gym import RecordEpisodes
from recordkit.reading.verify import verify
from tests.support.episodes import assert_same
from tests.support.painted import Painted, decode, episode, read, run, wrap
from tests.support.processes import cli


def joined(episodes, key):
    return np.concatenate([each[key] for each in episodes])


@pytest.mark.parametrize("camera", ["pixels", "film"])
def test_pictures(episodes, tmp_path, camera):
    chosen, expected = episodes.best(2), [episode(1, 0, 3), episode(1, 1, 3)]
    if camera == "film":  # A grid has no frame for the reset of one tile.
        expected[1] = expected[1][1:]
    options = {"camera": camera, "overlay": False}
    assert [
        read(frame) for frame in decode(export(chosen, tmp_path / "all.mp4", **options))
    ] == expected[0] + expected[1]
    gifs = sorted(export(chosen, tmp_path / "gifs", "gif", **options).iterdir())
    assert [
        [read(np.array(f.convert("RGB"))) for f in ImageSequence.Iterator(Image.open(p))]
        for p in gifs
    ] == expected
    stills = [
        np.array(Image.open(p))
        for p in sorted(export(chosen[0], tmp_path / "png", "png", camera=camera).glob("*/*"))
    ]
    assert [read(frame[:160]) for frame in stills] == expected[0]
    assert len({frame[160:].tobytes() for frame in stills}) == 4


def test_npz(episodes, tmp_path):
    with pytest.warns(RecordkitWarning, match="note"):
        arrays = np.load(export(episodes, tmp_path / "a.npz"))
    for key in (("observation",), ("next", "pixels"), ("action",), ("half",)):
        np.testing.assert_array_equal(arrays["/".join(key)], joined(episodes, key).astype(float))
    assert arrays["episode"].tolist() == [
        n for n, each in enumerate(episodes) for _ in range(each.length)
    ]


def test_csv(episodes, tmp_path):
    with pytest.warns(RecordkitWarning, match="pixels"):
        path = export(episodes, tmp_path / "a.csv")
    rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
    assert [np.float32(row["action/1"]) for row in rows] == joined(episodes, "action")[
        :, 1
    ].tolist()
    assert (rows[0]["episode"], rows[1]["step"], rows[0]["note"], rows[0]["half"]) == (
        episodes[0].id,
        "1",
        "'=1+1",
        "0.5",
    )


def test_tensordict(episodes, tmp_path):
    loaded = TensorDict.load_memmap(
        export(episodes, tmp_path / "td", "tensordict", keys=["pixels", "action"])
    )
    np.testing.assert_array_equal(loaded["next", "pixels"], joined(episodes, ("next", "pixels")))
    assert loaded["collector", "traj_ids"].bincount().tolist() == [each.length for each in episodes]


@pytest.mark.parametrize("framework", ["torchrl", "gymnasium"])
def test_minari_loads_it(tmp_path, monkeypatch, framework):
    if framework == "torchrl":
        env = wrap(GymEnv("CartPole-v1"), TensorDictRecorder(tmp_path / "r"))
        run(env, 60)
    else:
        env = RecordEpisodes(gymnasium.make("CartPole-v1"), tmp_path / "r")
        env.reset(), [env.step(1) for _ in range(4)]
    env.close()
    source = open_recording(tmp_path / "r")
    export(source, tmp_path / "sets/pole-v0", "minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))
    dataset = minari.load_dataset("pole-v0")
    assert (
        dataset.action_space == gymnasium.spaces.Discrete(2)
        and dataset.total_steps == source.summary()["length"].sum()
    )
    for loaded, each in zip(dataset.iterate_episodes(), source, strict=True):
        np.testing.assert_array_equal(loaded.observations[:-1], each["observation"])
        assert (loaded.rewards.sum(), loaded.terminations[-1]) == (
            each.total_reward,
            each.end == "terminated",
        )
        assert (
            loaded.actions.tolist()
            == (each["action"].argmax(-1) if framework == "torchrl" else each["action"]).tolist()
        )


def test_merging_trimming_and_compressing(episodes, tmp_path):
    thinned = wrap(Painted([7, 9]), TensorDictRecorder(tmp_path / "other", skip=2))
    thinned.rollout(5), thinned.transform.dump()
    result = cli(
        "export",
        episodes.path,
        tmp_path / "other",
        "-o",
        tmp_path / "new",
        "-f",
        "recording",
        "--where",
        "env=1",
        "--compress",
        "pixels",
    )
    assert result.returncode == 0, result.stderr
    sources, merged = (
        [*episodes.filter(env=1), open_recording(tmp_path / "other")[1]],
        open_recording(tmp_path / "new"),
    )
    for copy, source in zip(merged, sources, strict=True):
        for name in (
            "length",
            "total_reward",
            "end",
            "env",
            "number",
            "start_time",
            "thinned",
        ):
            assert getattr(copy, name) == getattr(source, name)
        process = source.worker.partition(":")[2]
        assert copy.provenance == source.provenance | {"worker": f"***:{process}"}
        assert_same(copy.tensordict(), source.tensordict())
    assert (
        not verify(merged.path).damage
        and merged[0]._shard.columns["steps", ("next", "pixels")].encoding == "zstd"
    )


def test_it_never_overwrites_or_touches_its_source(episodes, tmp_path):
    target, run_dir = tmp_path / "a.mp4", episodes.path.parent.parent
    before = {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}
    target.write_text("mine")
    refused = cli("export", run_dir, "--worst", 1, "-o", target)
    assert (refused.returncode, target.read_text()) == (2, "mine") and "--force" in refused.stderr
    with pytest.raises(InputError, match="camera"):
        export(episodes, target, force=True, camera="wrist")
    assert target.read_text() == "mine"
    assert (
        cli("export", run_dir, "--worst", 1, "-o", target, "--force").returncode == 0
        and len(decode(target)) == 3
    )
    for inside in (episodes.path, episodes.path / "x", run_dir, run_dir / "videos/film_0.mp4"):
        with pytest.raises(InputError, match="source"):
            export(episodes, inside, "recording", force=True)
    assert before == {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.mp4", "source"]


def test_notebooks_and_moviepy(episodes, tmp_path):
    [encoded] = re.findall(r'<video .*base64,([^"]+)"', episodes.best()._repr_html_())
    (tmp_path / "shown.mp4").write_bytes(base64.b64decode(encoded))
    assert [read(frame[:160]) for frame in decode(tmp_path / "shown.mp4")] == episode(1, 0, 3)
    clip = episodes.best().to_moviepy()
    assert clip.duration == pytest.approx(4 / 30) and read(clip.get_frame(2.5 / 30)) == (1, 0, 2)


def test_logging_an_episode_as_a_video(episodes, logger):
    path = logger.log_video("best", episodes.best())
    assert [read(frame) for frame in decode(path)] == episode(1, 0, 3)
    with pytest.raises(InputError, match="the episode itself"):
        logger.log_video("best", episodes.best().frames())
