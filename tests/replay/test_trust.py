"""A recording is data: whatever its header says, nothing is imported, opened or written for it."""

from fractions import Fraction

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

import recordkit
from recordkit import ReplayError, open_recording
from recordkit.replay import plain
from recordkit.store.copying import copy_episodes
from tests.support.playing import Dot, episodes_of, play, recorded

TASK = {"domain": "planted", "task": {}, "n_sub_steps": 1, "step_limit": 9}
TASK |= dict.fromkeys(["visualize_reward", "flat_observation"], False)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Neither can be drawn without building its env, and the second not without its wrappers."""
    envs = (
        gymnasium.make("InvertedPendulum-v5", visual_options={0: True}),
        gymnasium.make("FrozenLake-v1"),
    )
    return [recorded(env, tmp_path_factory.mktemp("run"))[0] for env in envs]


def with_recipe(episode, folder, **changes):
    """A sound copy, but for these entries."""
    episodes = open_recording(episode.path)[:1]
    [shard] = episodes._places.shards
    shard.header["replay"]["recipes"][0].update(changes)
    copy_episodes(episodes._places, folder, shard.schema, None, lambda done: None)
    return open_recording(folder)[0]


def arguments(**values):
    return plain.encode(values)


def wrapper(name, **values):
    return [{"name": name, "arguments": arguments(**values)}]


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"id": "planted:FrozenLake-v1"}, "No env is registered"),
        ({"id": "Planted-v0", "package": "planted"}, "No env is registered"),
        ({"wrappers": wrapper("planted:Wrapper")}, "only Gymnasium's own"),
        ({"wrappers": wrapper("RecordVideo", video_folder="made")}, "only Gymnasium's own"),
        ({"wrappers": wrapper("__import__")}, "only Gymnasium's own"),
        ({"arguments": arguments(config="planted:thing")}, "a file or a module"),
        ({"arguments": arguments(module="planted")}, "a file or a module"),
        ({"arguments": arguments(more=[{"a": "../planted.py"}])}, "a file or a module"),
        ({"arguments": {"dict": {"x": {"dtype": "O", "array": []}}}}, "cannot hold"),
        ({"arguments": arguments(maps={"/planted.py": 1})}, "a file or a module"),
        ({"arguments": arguments(files={"a": "planted"})}, "a file or a module"),
        ({"arguments": arguments(xml_file="planted.xml")}, "a file or a module"),
        ({"arguments": 3}, "Nothing says"),
        ({"wrappers": [3]}, "Nothing says"),
        ({"dm_control": {"domain": "planted"}}, "Nothing says"),
        ({"dm_control": TASK}, "no such task"),
    ],
)
def test_a_header_that_names_a_module_is_refused(tmp_path, monkeypatch, originals, changes, words):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'made')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    episode = with_recipe(originals[1], tmp_path / "copy", **changes)
    with pytest.raises(ReplayError, match=words):
        list(episode.frames())
    with pytest.raises(ReplayError, match=words):
        recordkit.run_again(episode, lambda observation: 0, tmp_path / "again")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", ["{}/own.xml", "../own.xml", "~/own.xml", "sub/../../own.xml"])
def test_a_header_that_names_a_foreign_file_is_refused(tmp_path, originals, name):
    changes = arguments(xml_file=name.format(tmp_path))
    episode = with_recipe(originals[0], tmp_path / "copy", arguments=changes)
    with pytest.raises(ReplayError, match=r"own\.xml' as 'xml_file'.*make_env="):
        episode.frames()


def test_attributes_replace_no_method_and_name_no_file(tmp_path, originals):
    planted = {"step": 1, "__class__": 1, "folder": "/etc", "np_random": 1, "nrow": 7}
    episode = with_recipe(originals[1], tmp_path, attributes=planted)
    env = gymnasium.make("FrozenLake-v1").unwrapped
    episode.restore(env)
    assert env.nrow == 7 and not {"step", "__class__", "folder", "np_random"} & set(vars(env))


def test_the_users_function_is_trusted_instead(tmp_path, originals):
    episode = with_recipe(originals[1], tmp_path, id="planted:FrozenLake-v1")
    frames = episode.frames(make_env=lambda: gymnasium.make("FrozenLake-v1"))
    assert np.array_equal(list(frames), list(originals[1].frames()))


def test_a_function_among_the_arguments_is_named(tmp_path):
    episode = recorded(gymnasium.make("Dot-v0", notes=print), tmp_path)[0]
    with pytest.raises(ReplayError, match="as 'notes', which a recording cannot hold"):
        episode.frames()
    assert len(list(episode.frames(make_env=Dot))) == 7


def test_options_that_name_a_file_are_refused(tmp_path):
    env = recordkit.record(gymnasium.make("Dot-v0", notes="left"), tmp_path, video=False)
    play(env, [2], options={"direction": "left"}), play(env, [2], options={"map": "/etc/hosts"})
    plain_word, path = episodes_of(tmp_path)
    assert len(list(plain_word.frames())) == 3
    with pytest.raises(ReplayError, match="The reset took '/etc/hosts'"):
        path.frames()
    with pytest.raises(ReplayError, match="The reset took"):
        recordkit.run_again(path, lambda observation: 0, tmp_path)


def test_only_the_registered_default_stands_in_for_an_object(tmp_path, monkeypatch):
    spec = EnvSpec("Noted-v0", Dot, kwargs={"notes": Fraction(1, 2)})
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert len(list(recorded(gymnasium.make(spec.id), tmp_path / "a")[0].frames())) == 7
    other = recorded(gymnasium.make(spec.id, notes=Fraction(1, 3)), tmp_path / "b")[0]
    with pytest.raises(ReplayError, match="took a Fraction"):
        other.frames()


def test_large_values_are_left_out_as_a_whole():
    assert len(str(plain.encode([np.zeros((100, 99))] * 100))) < 60_000


def test_plain_values_come_back_as_they_were():
    value = {"a": (1, [2.5, None, "x"]), "b": np.float32(0.1), "c": np.int16, "d": {"tuple": 1}}
    back = plain.decode(plain.encode(value | {"e": np.eye(2, dtype=np.uint8)}))
    assert back.pop("e").dtype == np.uint8
    assert repr(back) == repr(value)
