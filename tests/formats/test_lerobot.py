"""LeRobot's layout, checked with pyarrow. tests/interop has the real library."""

import io
import json
import shutil

import av
import gymnasium
import numpy as np
import pandas
import pyarrow
import pyarrow.parquet as parquet
import pytest
from PIL import Image

import recordkit
from recordkit import (
    FormatError,
    InputError,
    LoopRecorder,
    RecordkitWarning,
    export,
    import_dataset,
    open_recording,
)
from recordkit.formats import lerobot_out
from recordkit.pictures.clip import write_clip
from recordkit.pictures.encoder import Encoding
from tests.support.painted import decode, paint, read
from tests.support.playing import episodes_of, recorded
from tests.support.processes import cli
from tests.support.robot import LENGTHS, robot_episodes

pytestmark = pytest.mark.filterwarnings("ignore:In the lerobot export")


@pytest.fixture
def robot(tmp_path):
    return robot_episodes(tmp_path / "run")


def test_the_layout(robot, tmp_path):
    with pytest.warns(RecordkitWarning, match="left out: depth.*terminal observation"):
        root = export(robot, tmp_path / "out", "lerobot", task="tidy up")
    info = json.loads((root / "meta/info.json").read_text())
    features, total = info["features"], sum(LENGTHS)
    assert (info["fps"], info["total_frames"], info["splits"]) == (20, total, {"train": "0:3"})
    names = ["shoulder", "elbow", "gripper"]
    assert features["observation.state"] == {"dtype": "float32", "shape": [3], "names": names}
    assert features["observation.images.front"]["shape"] == [32, 48, 3]
    file = parquet.ParquetFile(root / "data/chunk-000/file-000.parquet")
    data = file.read().to_pandas()
    assert file.num_row_groups == 3
    assert set(data) == {name for name, each in features.items() if each["dtype"] != "video"}
    state = np.stack(data["observation.state"])
    assert state[:, :2].tolist() == data[["episode_index", "frame_index"]].to_numpy().tolist()
    assert data["index"].tolist() == list(range(total))
    assert data["timestamp"].dtype == np.float32 and np.allclose(
        data["timestamp"], state[:, 1] / 20
    )
    assert data["next.done"].sum() == 3 and data["next.truncated"].sum() == 1
    assert data["next.success"].sum() == 2 and (data["next.reward"] == state[:, 1]).all()
    tasks = pandas.read_parquet(root / "meta/tasks.parquet")
    assert tasks["task_index"].to_dict() == {"tidy up": 0, "open the drawer": 1}
    stats = json.loads((root / "meta/stats.json").read_text())
    for name, expected in (
        ("mean", state.mean(0)),
        ("std", state.std(0)),
        ("q90", np.quantile(state, 0.9, 0)),
    ):
        assert np.allclose(stats["observation.state"][name], expected, atol=1e-5)
    video = root / "videos/observation.images.front/chunk-000/file-000.mp4"
    frames = decode(video)
    assert [list(read(each)[1:]) for each in frames] == state[:, :2].tolist()
    mean = np.array(stats["observation.images.front"]["mean"])
    assert mean.shape == (3, 1, 1) and np.allclose(mean, np.mean(frames) / 255, atol=0.02)
    episodes = pandas.read_parquet(root / "meta/episodes/chunk-000/file-000.parquet")
    starts = episodes["videos/observation.images.front/from_timestamp"] * 20
    assert starts.round(6).tolist() == episodes["dataset_from_index"].tolist() == [0, 7, 32]
    with av.open(str(video)) as container:
        pictures = list(container.decode(video=0))
    assert all(pictures[at].key_frame for at in (0, 7, 32))
    assert av.video.frame.PictureType.B not in {each.pict_type for each in pictures}
    assert np.allclose([each.time for each in pictures], np.arange(total) / 20, atol=1e-6)


def assert_is_robot(episodes, numbers=(0, 1, 2)):
    assert [each.length for each in episodes] == [LENGTHS[number] for number in numbers]
    for number, each in zip(numbers, episodes, strict=True):
        assert [read(it) for it in each["front"]] == [(0, number, n) for n in range(each.length)]
        assert each["observation"][:, :2].tolist() == [[number, n] for n in range(each.length)]
        assert each["action"][:, 0].tolist() == list(range(each.length))
        assert each.lacks_terminal("next/front") and each.fps == 20


def test_a_round_trip_over_several_files(robot, tmp_path, monkeypatch):
    monkeypatch.setattr(lerobot_out, "_EPISODES_PER_FILE", 2)
    monkeypatch.setattr(lerobot_out, "_VIDEO_SECONDS", 1.5)
    root = export(robot, tmp_path / "out", "lerobot", task="tidy up")
    assert [len(list(root.glob(f"{it}/**/file-*"))) for it in ("data", "meta", "videos")] == [2] * 3
    back = import_dataset(root, tmp_path / "back")
    assert_is_robot(back)
    assert back.schema["front",].is_lossy and back[0].names("observation")[2] == "gripper"
    assert [each.end for each in back] == [each.end for each in robot]
    assert [each.total_reward for each in back] == [each.total_reward for each in robot]
    assert back[1].labels == robot[1].labels and back[0].labels["task"] == "tidy up"
    assert back.values("success").tolist() == robot.values("success").tolist()
    result = cli("import", root, "-o", tmp_path / "some", "--episodes", "2,0-0")
    assert result.returncode == 0, result.stderr
    assert_is_robot(open_recording(tmp_path / "some"), (2, 0))


def test_features_by_option_and_what_is_refused(robot, tmp_path):
    words = ("--feature", "observation.environment_state=gripper", "--feature")
    result = cli(
        "export",
        robot.path,
        "-o",
        tmp_path / "a",
        "-f",
        "lerobot",
        *words,
        "observation.images.top=front",
    )
    assert "episodes with no label 'task'" in result.stderr
    features = json.loads((tmp_path / "a/meta/info.json").read_text())["features"]
    observed = {name: it["shape"] for name, it in features.items() if name.startswith("obs")}
    assert observed == {
        "observation.environment_state": [1],
        "observation.state": [2],
        "observation.images.top": [32, 48, 3],
    }
    for features, words in (
        ({"a/b": "joints"}, "cannot name"),
        ({"action": "nothing"}, "none of"),
        ({"observation.images.x": "depth"}, "no depth"),
    ):
        with pytest.raises(InputError, match=words):
            export(robot, tmp_path / "b", "lerobot", features=features)
    assert not (tmp_path / "b").exists()


def test_an_env_that_was_never_filmed_is_drawn(tmp_path):
    episodes = recorded(gymnasium.make("Dot-v0"), tmp_path / "run")
    root = export(episodes, tmp_path / "out", "lerobot", size=(16, 128))
    back = import_dataset(root, tmp_path / "back")[1]
    assert (
        back["drawn"][:, 4].sum(2).argmax(1).tolist()
        == episodes[1]["observation"][:, 0].astype(int).tolist()
    )
    assert np.array_equal(back["action"], episodes[1]["action"])


def test_other_keys_keep_their_digits_and_their_names(tmp_path):
    with LoopRecorder(tmp_path, video=False, fps=10) as recorder:
        recorder.reset({"observation": np.zeros(2), "arm": np.ones(2)})
        recordkit.annotate(recorder, clock=1.7e9 + 1)
        recorder.step(
            0, {"observation": np.zeros(2), "arm": np.ones(2)}, np.array([1.0, 2.0]), True
        )
    root = export(
        episodes_of(tmp_path), tmp_path / "a", "lerobot", features={"observation.state": "arm"}
    )
    [episode] = import_dataset(root, tmp_path / "b")
    assert (episode["clock"][0], episode["observation"][0, 0]) == (1.7e9 + 1, 1)
    assert episode["source_observation_observation"][0, 0] == 0 and episode.total_reward == 3


def test_the_statistics_of_many_rows(tmp_path):
    values = np.random.default_rng(0).normal(5, 2, (40, 9000, 3))
    with LoopRecorder(tmp_path, None, "none", video=False, stats=False, fps=10) as recorder:
        for rows in values:
            done = np.arange(8999) == 8998
            outputs = {"observation": rows[1:], "reward": done * 1.0, "done": done}
            recorder.add({"observation": rows[:-1], "action": done, "next": outputs})
    root = export(episodes_of(tmp_path), tmp_path / "out", "lerobot")
    stats = json.loads((root / "meta/stats.json").read_text())["observation.state"]
    flat = values[:, :-1].reshape(-1, 3)
    assert np.allclose([stats["min"], stats["std"]], [flat.min(0), flat.std(0)], atol=1e-5)
    assert np.allclose(stats["q10"], np.quantile(flat, 0.1, 0), atol=0.05)


def version_2(root):
    """An imitation of v2.1, which the library that runs here no longer writes."""
    picture = {"shape": [32, 48, 3], "names": ["height", "width", "channel"]}
    features = {
        "observation.state": {"dtype": "float32", "shape": [2], "names": {"motors": ["a", "b"]}},
        "action": {"dtype": "float32", "shape": [2], "names": None},
        "observation.images.front": {"dtype": "video", **picture},
        "observation.images.wrist": {"dtype": "image", **picture},
    }
    stem = "chunk-{episode_chunk:03d}/%sepisode_{episode_index:06d}"
    paths = {
        "data_path": f"data/{stem % ''}.parquet",
        "video_path": f"videos/{stem % '{video_key}/'}.mp4",
    }
    info = {"codebase_version": "v2.1", "fps": 20, "chunks_size": 2, "features": features, **paths}
    (root / "meta").mkdir(parents=True)
    (root / "meta/info.json").write_text(json.dumps(info | {"total_episodes": 3}))
    lines = []
    for number, length in enumerate(LENGTHS):
        fields = {"episode_chunk": number // 2, "episode_index": number}
        data, video = (
            root / it.format(**fields, video_key="observation.images.front")
            for it in paths.values()
        )
        frames, steps, pngs = (
            [paint(0, number, n).numpy() for n in range(length)],
            range(length),
            [],
        )
        for frame in frames:
            Image.fromarray(frame).save(buffer := io.BytesIO(), "PNG")
            pngs.append({"bytes": buffer.getvalue(), "path": None})
        columns = {
            "observation.state": [[float(number), n] for n in steps],
            "action": [[n, 0.5] for n in steps],
        }
        columns |= {"timestamp": [n / 20 for n in steps], "episode_index": [number] * length}
        for path in (data, video):
            path.parent.mkdir(parents=True, exist_ok=True)
        parquet.write_table(pyarrow.table(columns | {"observation.images.wrist": pngs}), data)
        write_clip(video, frames, 20, Encoding(preset="medium"))  # With B-frames.
        lines.append(json.dumps({"episode_index": number, "tasks": ["wave"], "length": length}))
    (root / "meta/episodes.jsonl").write_text("\n".join(lines))
    return root


def test_version_2(tmp_path):
    back = import_dataset(version_2(tmp_path / "old"), tmp_path / "back")
    assert_is_robot(back)
    assert (
        np.array_equal(back[1]["wrist"][9], paint(0, 1, 9)) and not back.schema["wrist",].is_lossy
    )
    assert back[2].labels == {"task": "wave"} and back[0].names("observation") == ["a", "b"]


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def change_info(root, **changes):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def shorten_video(root):
    path = next(root.rglob("*.mp4"))
    write_clip(path, decode(path)[:20], 20, Encoding())


def rewrite(path, change):
    parquet.write_table(change(parquet.read_table(path)), path)


def drop_times(root):
    name = "videos/observation.images.front/from_timestamp"
    rewrite(next(root.glob("meta/episodes/*/*")), lambda table: table.drop_columns(name))


def swap_rows(root):
    rewrite(next(root.glob("data/*/*")), lambda table: table.take([1, 0, *range(2, len(table))]))


def drop_row(root):
    rewrite(next(root.glob("data/*/*")), lambda table: table[:-1])


@pytest.mark.parametrize(
    "damage, words",
    [
        (lambda root: cut(next(root.glob("data/*/*"))), "parquet is damaged"),
        (lambda root: cut(next(root.rglob("*.mp4"))), "mp4"),
        (lambda root: cut(root / "meta/info.json"), "info.json is damaged"),
        (lambda root: shutil.rmtree(root / "videos"), "is missing"),
        (lambda root: shutil.rmtree(root / "meta/episodes"), "partial download"),
        (lambda root: change_info(root, codebase_version="v9.0"), "not v2 or v3"),
        (lambda root: change_info(root, data_path="../x.parquet"), "outside itself"),
        (shorten_video, "no frame at 1.000 s"),
        (drop_times, "from_timestamp"),
        (swap_rows, "out of order"),
        (drop_row, "should have 4 rows.*has 3"),
    ],
)
def test_damage_is_named_and_leaves_no_output(robot, tmp_path, damage, words):
    root = export(robot, tmp_path / "out", "lerobot")
    damage(root)
    with pytest.raises(FormatError, match=words):
        import_dataset(root, tmp_path / "new/back")
    assert not list(tmp_path.glob("new/*"))
