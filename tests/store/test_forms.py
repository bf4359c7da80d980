"""Every value is stored with the dtype and shape that it came in, also when those change."""

import json

import numpy as np
import pytest
import torch

import recordkit
from recordkit import FormatError, InputError, Keep, TensorDictRecorder, open_recording
from recordkit.page import encoding
from recordkit.page.encoding import overview
from recordkit.reading.likeness import first_difference, same_start
from recordkit.reading.verify import verify
from tests.support.episodes import Edit, size
from tests.support.forms import GOLDEN, GROWING, assert_as_given, described, write
from tests.support.manual import read_with_numpy
from tests.support.painted import Painted, wrap
from tests.support.processes import ROOT, cli


def with_actions(*actions):
    return {"observation": list(np.zeros((len(actions) + 1, 2))), "action": list(actions)}


WIDENING = [with_actions(np.int64(1), np.int64(2)), with_actions(np.int64(0), np.float64(0.5))]
RESHAPING = [
    {"observation": GROWING, "action": [*np.int64([0, 1]), "wait", {"a": 1}, *np.float32([2, 3])]},
    {"observation": GROWING[::-1], "action": [np.float64(0.5), *GROWING[1:6]]},
]


def test_the_golden_shard_of_version_3():
    episodes = open_recording(ROOT / "tests/golden/v3")
    assert_as_given(episodes, GOLDEN)
    assert episodes[0].provenance["version"] == 3 and not verify(episodes.path).damage
    assert episodes[0].tensordict()["next", "observation"].dtype == torch.float32


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("compress", [None, ["observation", "action"]])
def test_each_value_comes_back_as_it_came_and_so_does_a_copy(tmp_path, batch, compress):
    given = RESHAPING + WIDENING
    episodes = write(tmp_path / "a", given, batch=batch, compress=compress)
    assert_as_given(episodes, given)
    assert list(map(described, episodes[0]["observation"])) == list(map(described, GROWING[:-1]))
    recordkit.export(episodes[::-1], tmp_path / "b", "recording")
    assert_as_given(open_recording(tmp_path / "b"), given[::-1])
    assert not verify(tmp_path / "b").damage


def test_the_reader_with_numpy_alone_and_the_commands(tmp_path):
    write(tmp_path, RESHAPING)
    [shard] = tmp_path.glob("*.shard")
    for values, given in zip(read_with_numpy(shard), RESHAPING, strict=True):
        assert list(map(described, values["action",])) == list(map(described, given["action"]))
    assert json.loads(cli("info", tmp_path, "--json").stdout)
    assert "changes" in cli("info", tmp_path).stdout
    assert cli("prune", tmp_path, "--where", "number = 0", "--yes").returncode == 0
    assert_as_given(open_recording(tmp_path), RESHAPING[1:])


def test_an_episode_has_the_dtype_that_holds_its_own_values(tmp_path):
    large = with_actions(np.int64(2**60 + 1), np.float64(0.5))
    episodes = write(tmp_path, [*WIDENING, large])
    assert described(episodes[0]["action"]) == ("int64", (2,), [1, 2])
    assert not episodes[0]["action"].flags.owndata
    assert described(episodes[1]["action"]) == ("float64", (2,), [0, 0.5])
    assert episodes[1].read("action", slice(1)).dtype == np.float64
    assert [value.item() for value in episodes[2]["action"]] == [2**60 + 1, 0.5]
    assert episodes[:1].storage()[:]["action"].dtype == torch.int64
    assert episodes[:2].storage()[:]["action"].tolist() == [1, 2, 0, 0.5]
    with pytest.raises(InputError, match="'action' differs in dtype: float64 and int64"):
        episodes.storage()


def test_a_list_that_grows_at_every_step_takes_few_files_and_little_room(tmp_path):
    entities = [np.full(step, step % 200, np.uint8) for step in range(1001)]
    [episode] = episodes = write(tmp_path, [{"observation": entities}], batch=1)
    assert len(list(tmp_path.glob("*/*"))) < 20
    assert size(tmp_path) < sum(value.nbytes for value in entities) + 100 * len(entities)
    assert [len(value) for value in episode["observation"]] == list(range(1000))
    assert episodes.values("sum(next/observation)") == sum(int(v.sum()) for v in entities)


def test_a_late_form_reads_as_a_plain_array_where_an_episode_has_no_other(tmp_path):
    given = [{"observation": [value] * 3} for value in GROWING]
    episodes = write(tmp_path, given)
    assert described(episodes[6]["observation"]) == described(np.stack([GROWING[6]] * 2))
    assert episodes[6:].values("max(next/observation[5, 0])").tolist() == [10]
    assert episodes[6:].dataset()[1]["observation"].tolist() == [GROWING[6].tolist()]


def test_a_damaged_entry_is_named(tmp_path):
    episodes = write(tmp_path, [{"observation": GROWING}])
    [file] = (path for path in tmp_path.glob("*/*.bin") if b'["int16",[6,2]' in path.read_bytes())
    file.write_bytes(file.read_bytes().replace(b'"int16",[6,2]', b'"int16",[9,9]'))
    with pytest.raises(FormatError, match="damaged"):
        episodes[0]["next", "observation"]


def test_pictures_that_change_size_under_video(tmp_path):
    sides = [16, 16, 32, 16, 24, 40, 48, 56, 32]
    pictures = [np.full((side, side, 3), 20 * step, np.uint8) for step, side in enumerate(sides)]
    episodes = write(tmp_path / "a", [{"observation": pictures}], compress={"observation": "video"})
    recordkit.export(episodes, tmp_path / "b", "recording")
    for [episode] in (episodes, open_recording(tmp_path / "b")):
        assert episode.schema["observation",].is_lossy
        for read, picture in zip(episode["next", "observation"], pictures[1:], strict=True):
            assert read.shape == picture.shape and abs(read.astype(int) - picture).max() < 4


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, range(8)),
        ({"compress": ["x"]}, range(8)),
        ({"keep": Keep.best(1)}, range(8)),
        ({"skip": 2}, [0, 2, 4, 6, 7]),
        ({"lookback": 5, "trigger": lambda step: step["next", "done"]}, range(3, 8)),
    ],
    ids=["plain", "compress", "keep", "skip", "lookback"],
)
def test_through_a_recorder(tmp_path, options, steps):
    edit = Edit(lambda data, step: data.set("x", torch.full((step + 1,), step)))
    env = wrap(Painted(8), edit, TensorDictRecorder(tmp_path, **options))
    state = env.reset()
    for _ in range(8):
        state = env.step_mdp(env.rand_step(state))
    env.close()
    [episode] = open_recording(tmp_path)
    assert [value.tolist() for value in episode["next", "x"]] == [[s + 1] * (s + 2) for s in steps]


def test_keep_holds_a_first_observation_while_later_ones_have_another_form(tmp_path):
    width = [1]
    edit = Edit(lambda data, step: data.set("x", torch.ones(2, width[0])))
    recorder = TensorDictRecorder(tmp_path, keep=Keep.best(9))
    env = wrap(Painted([2, 5]), edit, recorder)
    state = env.reset()
    for step in range(5):
        stepped = env.rand_step(state)
        recorder.dump()
        width[0] = 1 if step < 1 else 3
        state = env.maybe_reset(env.step_mdp(stepped).exclude("x"))
    env.close()
    [episode] = open_recording(tmp_path).where("env = 1 and number = 0")
    assert episode.read("x", 0).tolist() == [1]
    assert episode.read("next/x", 4).tolist() == [1, 1, 1]


def test_queries_take_each_step_as_it_is(tmp_path):
    episodes = write(tmp_path, RESHAPING + WIDENING)
    assert episodes.values("max(observation)").tolist() == [9, 11, 0, 0]
    assert episodes.values("first_step(max(next/observation) > 4)")[:2].tolist() == [2, 0]
    assert episodes[1:].values("sum(action)").tolist() == [95.5, 3, 0.5]
    assert episodes[[0, 2, 3]].values("last(action)").tolist() == [3, 2, 0.5]
    assert episodes[[0, 2]].values("any(action = 'wait')").tolist() == [True, False]
    assert episodes.values("any(action > 2)").tolist() == [True, True, False, False]
    with pytest.raises(InputError, match=r"'observation' has shape \[0, 2\] at some steps"):
        episodes.values("max(observation[1])")


def test_a_tensordict_is_stacked_lazily(tmp_path):
    steps = write(tmp_path, RESHAPING)[0].tensordict()
    assert [step["observation"].tolist() for step in steps] == [v.tolist() for v in GROWING[:-1]]
    assert steps[2]["action"] == "wait" and steps[5]["action"].dtype == torch.float32


def test_a_replay_env_gives_each_step_its_own_value(tmp_path):
    env = recordkit.ReplayEnv(write(tmp_path, RESHAPING[1:])[0])
    steps = env.rollout(9, return_contiguous=False)
    assert [len(step["next", "observation"]) for step in steps] == [5, 4, 3, 2, 1, 0]


def test_rewards_that_change_shape(tmp_path):
    given = with_actions(*np.int64([0, 0])) | {"reward": [np.float32([1]), np.float64([2, 3])]}
    episodes = write(tmp_path, [with_actions(np.int64(0)), given])
    assert episodes[1].rewards.tolist() == [1, 5]
    assert [episode.returns["reward"].shape for episode in episodes] == [(1,), (2,)]


@pytest.mark.filterwarnings("ignore:In the lerobot export")
@pytest.mark.parametrize("format", ["npz", "csv", "tensordict", "minari", "hdf5", "lerobot"])
def test_an_export_of_arrays_refuses_by_name_and_widens_where_it_can(tmp_path, format):
    reshaping = write(tmp_path / "a", [with_actions(np.int64(0), np.int64([1, 2]))])
    rate = {"fps": 10} if format == "lerobot" else {}
    with pytest.raises(InputError, match=r"'action' differs in shape: \[2\] and \[\].*keys="):
        recordkit.export(reshaping, tmp_path / "refused", format, **rate)
    widening = write(tmp_path / "b", WIDENING)
    target = tmp_path / {"npz": "c.npz", "hdf5": "c.hdf5"}.get(format, "c")
    recordkit.export(widening, target, format, **rate)
    if format == "csv":
        assert "0.5" in target.read_text()
        return
    recordkit.import_dataset(target, tmp_path / "back")
    back = open_recording(tmp_path / "back")
    assert [episode["action"].ravel().tolist() for episode in back] == [[1, 2], [0, 0.5]]


def test_the_page_shows_them_as_text(tmp_path):
    episode = write(tmp_path, RESHAPING)[0]
    kinds = {
        it["name"]: it["kind"] for it in overview(episode, [], None, episode.schema)["described"]
    }
    assert kinds["action"] == kinds["observation"] == "text"
    assert encoding.texts(episode, ("action",), range(4)) == ["0", "1", "wait", "{'a': 1}"]
    with pytest.raises(InputError, match="'action' is no table"):
        list(encoding.rectangle(episode, ("action",), range(2), range(1)))


def test_episodes_are_compared_value_by_value(tmp_path):
    other = RESHAPING[0] | {"observation": [*GROWING[:3], GROWING[2], *GROWING[4:]]}
    episodes = write(tmp_path, [*RESHAPING, RESHAPING[0], other])
    assert same_start(episodes[0], episodes) == [episodes[3], episodes[2]]
    assert first_difference(episodes[0], episodes[2]) is None
    assert first_difference(episodes[0], episodes[3]) == (2, ("next", "observation"), 0)
