"""Other programs' layouts and their variants. The files imitate what those programs' code writes."""

import io
import json
import re
import shutil

import gymnasium
import h5py
import minari
import numpy as np
import pyarrow
import pyarrow.parquet as parquet
import pytest
from PIL import Image

import recordkit
from recordkit import FormatError, InputError, RecordkitWarning, export, import_dataset, open_run
from recordkit.pictures.clip import write_clip
from recordkit.pictures.encoder import Encoding
from recordkit.runs import events
from tests.formats.test_importing import counting, imitation, write
from tests.formats.test_lerobot import assert_is_robot, change_info, rewrite, version_2
from tests.support.painted import decode, paint, read
from tests.support.playing import recorded
from tests.support.processes import cli
from tests.support.robot import robot_episodes

pytestmark = pytest.mark.filterwarnings("ignore:In the lerobot export")


def outcomes(episodes):
    return [(episode.length, episode.end) for episode in episodes]


# LeRobot.


@pytest.fixture
def lerobot(tmp_path):
    return export(robot_episodes(tmp_path / "run"), tmp_path / "lerobot", "lerobot")


def set_column(path, name, change):
    def changed(table):
        values = pyarrow.array(change(table[name].to_numpy()), table[name].type)
        return table.set_column(table.column_names.index(name), name, values)

    rewrite(path, changed)


def test_late_timestamps_get_the_episodes_own_frames_or_a_refusal(lerobot, tmp_path):
    rows = np.arange(36)
    set_column(next(lerobot.glob("data/*/*")), "timestamp", lambda it: it + 0.2 * (rows // 2 == 3))
    set_column(next(lerobot.glob("data/*/*")), "timestamp", lambda it: it - 0.2 * (rows == 7))
    assert_is_robot(import_dataset(lerobot, tmp_path / "a"))
    # With a frame more than it has rows, only the timestamps can say which is whose.
    name = "videos/observation.images.front/to_timestamp"
    set_column(next(lerobot.glob("meta/episodes/*/*")), name, lambda it: it + 0.05)
    with pytest.raises(FormatError, match=r"8 frames for an episode of 7 steps.*0\.500 s"):
        import_dataset(lerobot, tmp_path / "b")


def test_a_video_at_another_rate_than_its_dataset(tmp_path):
    root = version_2(tmp_path / "old")
    for path in root.rglob("*.mp4"):
        frames = decode(path)
        path.unlink()
        write_clip(path, frames, 50, Encoding())
    assert_is_robot(import_dataset(root, tmp_path / "back"))


@pytest.mark.parametrize("version", [2, 3])
def test_each_frame_keeps_its_own_task(lerobot, tmp_path, version):
    tasks = ["open"] * 3 + ["pour"] * 4
    if version == 2:
        root = version_2(tmp_path / "old")
        lines = [{"task_index": 1, "task": "pour"}, {"task_index": 0, "task": "open"}]
        (root / "meta/tasks.jsonl").write_text("\n".join(map(json.dumps, lines)))
        numbers = [[0] * 3 + [1] * 4]
        rewrite(min(root.glob("data/*/*")), lambda it: it.append_column("task_index", numbers))
    else:
        root, columns = lerobot, {"task_index": [0, 1], "__index_level_0__": ["open", "pour"]}
        parquet.write_table(pyarrow.table(columns), root / "meta/tasks.parquet")
        set_column(next(root.glob("data/*/*")), "task_index", lambda it: np.arange(36) > 2)
    episodes = import_dataset(root, tmp_path / "a")
    assert episodes[0]["task"].tolist() == tasks and "task" not in episodes[1]
    again = export(episodes, tmp_path / "again", "lerobot")
    names = parquet.read_table(again / "meta/tasks.parquet")["task"].to_pylist()
    numbers = parquet.read_table(next(again.glob("data/*/*")))["task_index"].to_pylist()
    assert [names[it] for it in numbers[:8]] == [*tasks, episodes[1].labels["task"]]


def rename_features(root, names):
    info = json.loads((root / "meta/info.json").read_text())
    change_info(root, features={names.get(k, k): it for k, it in info["features"].items()})
    for path in root.glob("data/*/*"):
        rewrite(path, lambda it: it.rename_columns([names.get(k, k) for k in it.column_names]))


def test_openpis_names_depth_as_tiff_and_videos_that_were_not_downloaded(tmp_path):
    root = version_2(tmp_path / "old")
    names = {"observation.state": "state", "action": "actions", "observation.images.wrist": "image"}
    rename_features(root, names)
    depth = np.arange(12, dtype=np.uint16).reshape(3, 4) * 5000
    Image.fromarray(depth).save(tiff := io.BytesIO(), "TIFF")
    for path in root.glob("data/*/*"):
        cell = {"bytes": tiff.getvalue(), "path": "frame.tiff"}
        rewrite(path, lambda table, it=cell: table.append_column("depth", [[it] * len(table)]))
    features = json.loads((root / "meta/info.json").read_text())["features"]
    change_info(root, features=features | {"depth": {"dtype": "image", "shape": [3, 4, 1]}})
    back = import_dataset(root, tmp_path / "a")
    assert_is_robot(back)
    assert read(back[1]["next/image"][8]) == (0, 1, 9) and np.array_equal(
        back[0]["depth"][2], depth
    )
    shutil.rmtree(root / "videos")
    with pytest.raises(FormatError, match=r"is missing.*keys="):
        import_dataset(root, tmp_path / "b")
    [episode] = import_dataset(root, tmp_path / "b", episodes=[0], keys=["observation", "action"])
    assert "front" not in episode and episode["observation"][:, 1].tolist() == list(range(7))
    with pytest.raises(InputError, match=r"keys names 'state'. The keys are: .*observation"):
        import_dataset(root, tmp_path / "c", keys="state")


@pytest.mark.parametrize(
    "given, names",
    [
        (["a", "b"], ["a", "b"]),
        ([["a", "b"]], ["a", "b"]),
        ({"left": ["a"], "right": ["b"]}, ["a", "b"]),
        ({"b": 1, "a": 0}, ["a", "b"]),
        (["state"], None),
        (None, None),
    ],
)
def test_the_names_of_dimensions_in_each_form(lerobot, tmp_path, given, names):
    features = json.loads((lerobot / "meta/info.json").read_text())["features"]
    features["action"]["names"] = given
    change_info(lerobot, features=features)
    assert import_dataset(lerobot, tmp_path / "a", episodes=[2])[0].names("action") == names


@pytest.mark.parametrize(
    "slip, words",
    [
        ({"total_episodes": "3"}, "'total_episodes' must be a number, but is '3'"),
        ({"total_episodes": 4}, "'total_episodes' is 4, but 3 are listed"),
        ({"fps": None}, "'fps' must be a number"),
        ({"fps": 0}, "'fps' must be above 0"),
        ({"video_path": None}, "'video_path' must be text"),
        ({"features": {"action": {"dtype": "float32", "shape": 2}}}, "'shape' must be a list"),
    ],
)
def test_a_slip_in_info_json_names_the_file_and_the_entry(lerobot, tmp_path, slip, words):
    change_info(lerobot, **slip)
    with pytest.raises(FormatError, match=rf"info\.json, {words}"):
        import_dataset(lerobot, tmp_path / "a")


# Rates.


def demo_file(path, arrays, env=None, **attributes):
    about = {"data": {"env_args": json.dumps(env or {}), **attributes}}
    return write(path, {f"data/demo_0/{name}": it for name, it in arrays.items()}, about)


@pytest.mark.parametrize(
    "env, fps",
    [
        ({"env_kwargs": {"control_freq": 20}}, 20),
        ({"sim_args": {"dt": 0.01, "decimation": 4}}, 25),
        ({"env_kwargs": {"sim_config": {"control_freq": 10}}}, 10),
        ({"env_name": "Lift"}, None),
    ],
)
def test_the_rate_is_the_sources(tmp_path, env, fps):
    path = demo_file(tmp_path / "a.h5", {"actions": counting(3), "obs/x": counting(3)}, env)
    assert import_dataset(path, tmp_path / "a")[0].fps == fps
    assert import_dataset(path, tmp_path / "b", fps=5)[0].fps == 5


def test_no_rate_is_made_up(tmp_path):
    pictures = np.stack([paint(0, 0, step).numpy() for step in range(4)])
    episodes = import_dataset([{"obs": pictures, "actions": counting(3)}], tmp_path / "r")
    assert re.search("^ *rate +unknown", cli("info", episodes.path).stdout, re.M)
    with pytest.raises(InputError, match=r"no known rate.*fps="):
        export(episodes, tmp_path / "a", "lerobot")
    root = export(episodes, tmp_path / "a", "lerobot", fps=12)
    back = import_dataset(root, tmp_path / "back")
    assert back[0].fps == 12
    with pytest.raises(InputError, match="one rate, and not 12 and 30"):
        export(back, tmp_path / "b", "lerobot", fps=30)
    (tmp_path / "logs/videos").mkdir(parents=True)
    with pytest.warns(RecordkitWarning, match="no known rate play at 30"):
        export(episodes, tmp_path / "logs/videos/unknown_0.mp4")
    export(episodes, tmp_path / "logs/videos/told_0.mp4", fps=12)
    # A run that doesn't say a clip's rate, as TorchRL's CSVLogger leaves one, has the file's own.
    assert open_run(tmp_path / "logs").clips("told")[0][1].fps == 12


# HDF5.


def contents(path):
    with h5py.File(path) as file:
        found = {}
        file.visititems(
            lambda name, it: found.update({name: it[()]} if hasattr(it, "shape") else {})
        )
        return found, dict(file.attrs), dict(file["data"].attrs), dict(file["data/demo_0"].attrs)


@pytest.mark.parametrize("version", [None, 1])
@pytest.mark.parametrize("by_way_of", [None, "npz"])
def test_isaac_labs_file_goes_out_as_it_came_in(tmp_path, version, by_way_of):
    pose, random = "articulation/robot/root_pose", np.random.default_rng(0)
    sizes = {"actions": 4, "processed_actions": 4, "obs/actions": 4, "obs/hand/joints": 4}
    sizes |= {f"states/{pose}": 4, f"initial_state/{pose}": 1, "initial_state/rigid/cube/pose": 1}
    arrays = {name: random.random((rows, 7), np.float32) for name, rows in sizes.items()}
    env = {"env_name": "Isaac-Stack-v0", "type": 2, "sim_args": {"dt": 0.01, "decimation": 5}}
    source = demo_file(tmp_path / "in.hdf5", arrays, env)
    with h5py.File(source, "a") as file:
        file.attrs.update({"format_version": version} if version else {})
        file["data/demo_0"].attrs.update(seed=3, success=True, num_samples=4)
    episodes = import_dataset(source, tmp_path / "r")
    if by_way_of:
        episodes = import_dataset(export(episodes, tmp_path / "a.npz"), tmp_path / "s")
    given, *given_attributes = contents(source)
    written, *attributes = contents(out := export(episodes, tmp_path / "out.hdf5"))
    flags = {f"data/demo_0/{name}" for name in ("dones", "terminated", "truncated")}
    assert written.keys() == given.keys() | flags | {"mask/success"}
    for name, values in given.items():
        assert written[name].dtype == values.dtype and np.array_equal(written[name], values), name
    assert attributes[0] == given_attributes[0]
    assert all(
        old.items() <= new.items() for old, new in zip(given_attributes, attributes, strict=True)
    )
    [again] = import_dataset(out, tmp_path / "t")
    assert (
        np.array_equal(again[f"next/states/{pose}"], arrays[f"states/{pose}"]) and again.fps == 20
    )
    with pytest.raises(InputError, match="format_version"):
        export([again, robot_episodes(tmp_path / "run")[0]], tmp_path / "mixed.hdf5")


def test_liberos_observations_follow_their_actions(tmp_path):
    arrays = {"actions": counting(4), "states": counting(4), "dones": np.arange(4) == 3}
    arrays |= {"obs/joints": counting(4, 1), "robot_states": counting(4, 1)}
    problem = json.dumps({"language_instruction": "open the door"})
    path = demo_file(tmp_path / "a.hdf5", arrays, problem_info=problem)
    episodes = import_dataset(path, tmp_path / "r", fps=20)
    [episode] = episodes
    for key in ("joints", "robot_states"):
        assert episode[key][:, 0].tolist() == [None, 1, 2, 3]
        assert episode["next", key][:, 0].tolist() == [1, 2, 3, 4]
    assert episode["states"][0] == 0 and episode.labels == {"task": "open the door"}
    for format, key in (("lerobot", "observation"), ("minari", "joints")):
        with pytest.warns(RecordkitWarning, match="first step that has no observation"):
            path = export(episodes, tmp_path / format, format, keys=["joints", "action"])
        [back] = import_dataset(path, tmp_path / f"from-{format}")
        assert back[key].tolist() == back["action"].tolist() == [[1], [2], [3]]
        assert not back.from_reset


@pytest.mark.parametrize("kind", ["aloha", "bytes"])
def test_jpeg_rows_are_pictures(tmp_path, kind):
    files = []
    for step in range(3):
        picture = np.full((24, 32, 3), (200, 10 * step, 0), np.uint8)
        picture[: 8 * step, :4] = 255  # So that the files differ in length.
        stored = picture[..., ::-1] if kind == "aloha" else picture  # As OpenCV encodes it.
        Image.fromarray(stored).save(file := io.BytesIO(), "JPEG", quality=95)
        files.append(file.getvalue())
    rows = np.array(files)
    arrays = {"action": counting(3), "observations/qpos": counting(3)}
    if kind == "aloha":
        arrays |= {"observations/images/top": rows.view(np.uint8).reshape(3, -1)}
        arrays |= {"compress_len": np.array([list(map(len, files))], np.float32)}
        path = write(tmp_path / "episode_0.hdf5", arrays, {"/": {"sim": False, "compress": True}})
    else:
        path = demo_file(tmp_path / "a.hdf5", arrays | {"observations/images/top": rows})
    [episode] = import_dataset(path, tmp_path / "r")
    assert episode["images/top"].shape == (3, 24, 32, 3) and episode.fps is None
    assert np.allclose(
        episode["images/top"][:, -1, -1], [[200, 10 * n, 0] for n in range(3)], atol=4
    )
    root = export(episode, tmp_path / "out", "lerobot", fps=50)
    features = json.loads((root / "meta/info.json").read_text())["features"]
    assert features["observation.state"]["shape"] == [1]


def test_maniskills_options_and_a_damaged_json_file(tmp_path):
    path = write(tmp_path / "m.h5", {"traj_0/actions": counting(3)})
    reset = {"episode_id": 0, "episode_seed": 4, "reset_kwargs": {"options": {"level": 2}}}
    path.with_suffix(".json").write_text(json.dumps({"episodes": [reset]}), "utf-8-sig")
    assert import_dataset(path, tmp_path / "a")[0].reset_options == {"level": 2}
    path.with_suffix(".json").write_text("{")
    with pytest.raises(FormatError, match=r"m\.json is no JSON object"):
        import_dataset(path, tmp_path / "b")


# Minari.


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_minaris_seeds_options_and_infos_both_ways(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    seed, options = 2**64 - 5, {"low": 0.01, "high": 0.02}
    collector = minari.DataCollector(gymnasium.make("CartPole-v1", max_episode_steps=3))
    collector.reset(seed=seed, options=options)
    for _ in range(3):
        collector.step(0)
    first = collector.create_dataset("pole-v0")[0].observations[0]
    with h5py.File(tmp_path / "pole-v0/data/main_data.hdf5", "a") as file:
        file["episode_0/infos/hand/cost"] = np.arange(3.0)
    episodes = import_dataset(tmp_path / "pole-v0", tmp_path / "r")
    [episode] = episodes
    assert (episode.seed, episode.reset_options) == (seed, options)
    assert episode["next/hand/cost"].tolist() == [0, 1, 2] and "hand/cost" not in episode
    assert np.array_equal(episode.restore(gymnasium.make("CartPole-v1")), first)
    again = minari.MinariDataset(export(episodes, tmp_path / "again-v0", "minari") / "data")
    [about] = again.storage.get_episode_metadata([0])
    assert (about["seed"], about["options"]) == (seed, options)
    assert again[0].infos["hand"]["cost"][1:].tolist() == [0, 1, 2]


def test_minari_gets_no_spec_of_one_env_for_the_episodes_of_several(tmp_path):
    both = [recorded(gymnasium.make("Pendulum-v1", g=g), tmp_path / str(g)) for g in (3.0, 9.0)]
    with pytest.warns(RecordkitWarning, match="no env spec.*several envs"):
        path = export(both, tmp_path / "a-v0", "minari")
    assert minari.MinariDataset(path / "data").env_spec is None


# Arrays with many episodes.


def flat(count, **flags):
    """Each flag is given as the rows at which it is set."""
    arrays = {
        "observations": counting(count),
        "actions": counting(count),
        "rewards": np.ones(count),
    }
    return arrays | {name: np.isin(np.arange(count), rows) for name, rows in flags.items()}


def with_resets(arrays, rows):
    """With next observations that don't go on at these rows."""
    following = counting(len(arrays["actions"]), 1)
    following[rows] = -1
    return arrays | {"next_observations": following}


TERMINATED, TRUNCATED = "terminated", "truncated"
AT_GOAL = range(12, 20)


@pytest.mark.parametrize(
    "arrays, options, expected",
    [
        (flat(7, episode_starts=[0, 3]), {}, [(3, TRUNCATED), (4, TRUNCATED)]),
        (flat(8), {"episode_length": 4}, [(4, TRUNCATED)] * 2),
        (
            flat(9, terminals=[1, 8]),
            {"episode_length": 4},
            [(2, TERMINATED), (4, TRUNCATED), (3, TERMINATED)],
        ),
        (with_resets(flat(6, terminals=[5]), [3]), {}, [(4, TRUNCATED), (2, TERMINATED)]),
        (flat(8, dones=[2, 5, 7]), {"episode_length": 3}, [(3, TRUNCATED)] * 2 + [(2, TERMINATED)]),
        (flat(7, dones=[2, 6]), {}, [(3, TERMINATED), (4, TERMINATED)]),
        (flat(4, over=[1, 3]), {"rename": {"over": "timeouts"}}, [(2, TRUNCATED)] * 2),
        (with_resets(flat(8, dones=[7]), [3, 7]), {}, [(4, TRUNCATED), (4, TERMINATED)]),
        (with_resets(flat(6, terminals=[], timeouts=[]), [2]), {}, [(3, "cut")] * 2),
        (flat(6, terminals=[], timeouts=[]), {"episode_length": 3}, [(3, TRUNCATED)] * 2),
        # AntMaze, whose terminals are no resets.
        (flat(20, terminals=AT_GOAL, timeouts=[19]), {}, [(20, TERMINATED)]),
        (flat(40, terminals=[5, 6, 30], timeouts=[19, 39]), {}, [(20, TRUNCATED)] * 2),
        (with_resets(flat(8, terminals=[1], timeouts=[3, 7]), [3]), {}, [(4, TRUNCATED)] * 2),
        # Terminals that are resets, also one step apart.
        (
            flat(8, terminals=[2, 3], timeouts=[7]),
            {},
            [(3, TERMINATED), (1, TERMINATED), (4, TRUNCATED)],
        ),
        (flat(8, terminals=[4], timeouts=[7]), {}, [(5, TERMINATED), (3, TRUNCATED)]),
        (
            with_resets(flat(8, terminals=[1], timeouts=[3, 7]), [1, 3]),
            {},
            [(2, TERMINATED), (2, TRUNCATED), (4, TRUNCATED)],
        ),
    ],
)
def test_episodes_end_where_the_arrays_or_the_user_say(tmp_path, arrays, options, expected):
    np.savez(tmp_path / "a.npz", **arrays)
    episodes = import_dataset(tmp_path / "a.npz", tmp_path / "r", **options)
    assert outcomes(episodes) == expected
    assert np.array_equal(np.concatenate([it["action"] for it in episodes]), arrays["actions"])


STACKED = {"obs": counting(10).reshape(2, 5, 1), "actions": counting(8).reshape(2, 4, 1)}


@pytest.mark.parametrize(
    "arrays, options, words",
    [
        (flat(10), {}, "no time-outs.*episode_length="),
        (flat(10, terminals=[3]), {}, "no time-outs.*episode_length="),
        (flat(6, dones=[2, 5]), {}, "several episodes of 3 steps.*episode_length="),
        (flat(30, terminals=[9, 10, 20], timeouts=[14, 25]), {}, "may be no resets.*rename="),
        (STACKED, {}, "which axis is time.*episode_length=4"),
        (STACKED, {"episode_length": 1000}, "which axis is time"),
        (STACKED | {"episode": np.arange(2)}, {}, "which axis is time"),
        (STACKED | {"rewards": np.ones((3, 4))}, {"episode_length": 4}, "3 rows for 2 actions"),
        (flat(6, dones=[2, 5], episode_starts=[0, 3]), {}, "several episodes of 3 steps"),
        (STACKED | {"dones": np.zeros((2, 4))}, {}, "which axis is time.*episode_length="),
        (STACKED | {"dones": np.ones((2, 4))}, {"episode_length": 4}, "before its end"),
        (flat(6, timeouts=[5]), {"episode_length": 4}, "episode 0 has 6 steps"),
        ({"obs": counting(3), "ctrl": counting(3)}, {}, "no actions.*rename="),
        (flat(6, timeouts=[5]), {"rename": {"ctrl": "done"}}, "rename names 'ctrl'"),
        (flat(6, timeouts=[5]), {"rename": {"rewards": "actions"}}, "name of another"),
    ],
)
def test_where_nothing_says_the_error_names_the_option(tmp_path, arrays, options, words):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=words):
        import_dataset(tmp_path / "a.npz", tmp_path / "r", **options)
    assert not (tmp_path / "r").exists()


def test_an_axis_of_episodes_and_the_options_of_the_command(tmp_path):
    np.savez(tmp_path / "a.npz", obs=STACKED["obs"], ctrl=STACKED["actions"], more=np.ones((2, 4)))
    options = ["--episode-length", 4, "--rename", "ctrl=actions", "--fps", 8]
    options += ["--key", "action", "--key", "observation"]
    result = cli("import", tmp_path / "a.npz", "-o", tmp_path / "r", *options)
    assert result.returncode == 0, result.stderr
    episode = recordkit.open_recording(tmp_path / "r")[1]
    assert episode["action"][:, 0].tolist() == [4, 5, 6, 7] and "more" not in episode
    assert episode["next/observation"][:, 0].tolist() == [6, 7, 8, 9] and episode.fps == 8


def test_imitations_terminal_says_only_that_the_episode_is_whole(tmp_path):
    path = imitation(tmp_path / "a.npz", terminal=[True, True, False])
    assert outcomes(import_dataset(path, tmp_path / "a")) == [
        (3, TRUNCATED),
        (50, TRUNCATED),
        (2, "cut"),
    ]
    told = import_dataset(path, tmp_path / "b", episode_length=50)
    assert outcomes(told) == [(3, TERMINATED), (50, TRUNCATED), (2, "cut")]


def test_a_file_that_ends_in_mid_episode_goes_on_to_minari(tmp_path):
    episodes = import_dataset(flat(10, terminals=[2], timeouts=[7]), tmp_path / "r")
    assert episodes[2].end == "cut" and episodes[2].lacks_terminal("next/observation")
    with pytest.warns(RecordkitWarning, match="loses its last step"):
        path = export(episodes, tmp_path / "a-v0", "minari")
    assert [len(it) for it in minari.MinariDataset(path / "data")] == [3, 4, 1]


# The options of an export.


def test_a_tuple_is_one_key(tmp_path):
    path = export(robot_episodes(tmp_path / "run"), tmp_path / "a.npz", keys=("next", "reward"))
    with np.load(path) as arrays:
        assert {name for name in arrays if "/" in name} == {"next/reward"}


@pytest.mark.parametrize(
    "format, option",
    [
        ("hdf5", {"compress": ["front"]}),
        ("npz", {"compress": ["front"]}),
        ("npz", {"size": 64}),
        ("csv", {"overlay": ["action"]}),
        ("minari", {"fps": 10}),
        ("mp4", {"keys": ["action"]}),
        ("mp4", {"compress_crf": 20}),
        ("3d", {"camera": "side"}),
        ("recording", {"task": "tidy up"}),
    ],
)
def test_an_option_that_the_format_cannot_honour_is_refused(tmp_path, format, option):
    episodes = import_dataset([flat(3)], tmp_path / "r")
    with pytest.raises(InputError, match=f"{next(iter(option))} is for .*and not {format}"):
        export(episodes, tmp_path / "out", format, **option)


def test_histograms_as_tensorflow_2_writes_them(tmp_path):
    from tensorboard.plugins.histogram.summary_v2 import histogram_pb

    samples = np.random.default_rng(0).normal(size=200)
    with (tmp_path / "events.out.tfevents.1").open("wb") as file:
        for step in range(2):
            summary = histogram_pb("weights", samples + step, buckets=8)
            if step:  # Only the first event names the plugin.
                summary.value[0].ClearField("metadata")
            event = events.event_class()(step=step)
            event.summary.ParseFromString(summary.SerializeToString())
            file.write(events.as_record(event.SerializeToString()))
    found = open_run(tmp_path).histograms("weights")
    assert [step for step, _ in found] == [0, 1]
    counts, edges = np.histogram(samples + 1, 8)
    assert found[1][1].counts.tolist() == counts.tolist() and np.allclose(found[1][1].edges, edges)
