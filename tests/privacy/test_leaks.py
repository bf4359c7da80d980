"""A password, a host's name and a path are planted everywhere, and looked for in all we write."""

import json
import os
import socket
import tempfile
import warnings
from typing import NamedTuple

import gymnasium
import h5py
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import recordkit
from recordkit._base.disk import temporary_folder
from recordkit.errors import InputError, RecordkitWarning, ReplayError, warn
from recordkit.formats.exporting import FORMATS
from recordkit.loggers.media import RAW_INTAKE
from recordkit.replay.cache import FrameCache
from recordkit.store import privacy
from tests.privacy.searching import files_with
from tests.support.processes import cli

PASSWORD, HOST, HOME = "hunter2", "login-node-7", "/home/alice"
URL = f"https://bob:{PASSWORD}@example.org/sim"
SECRETS = {"url": URL, "api_key": PASSWORD, "max_tokens": 5}
PLACES = {"model": f"{HOME}/models/pole.xml", "note": f"trained on {HOST}"}
# In each format that keeps labels, this one shows that the search reaches them.
HARMLESS = "wobbled-and-fell"


class Login(NamedTuple):
    user: str = "bob"
    password: str = PASSWORD


class Client:
    def __repr__(self):
        return f"Client(token={PASSWORD!r}, cache={HOME + '/.cache/client'!r})"


class Remote(CartPoleEnv):
    def __init__(self, render_mode=None, **settings):
        super().__init__(render_mode=render_mode)
        self.screen_width, self.screen_height = 64, 48


class Reporting(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    def __init__(self, env, **settings):
        gymnasium.utils.RecordConstructorArgs.__init__(self, **settings)
        super().__init__(env)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    for name, defaults in (("Remote-v0", {}), ("Keyed-v0", {"api_key": PASSWORD})):
        spec = gymnasium.envs.registration.EnvSpec(name, f"{__name__}:Remote", kwargs=defaults)
        monkeypatch.setitem(gymnasium.registry, name, spec)


def play(env, options=None):
    with env:
        env.reset(seed=0, options=options)
        while not any(env.step(0)[2:4]):
            pass


def record_planted(folder, planted):
    """Returns the episodes of a filmed run that was given ``planted`` in every way."""
    env = gymnasium.make(
        "Remote-v0", render_mode="rgb_array", client=Client(), database=Login(), **planted
    )
    texts = {f"about_{name}": text for name, text in planted.items() if name != "api_key"}
    with recordkit.CSVLogger("run", folder) as logger:
        logger.log_hparams({"env": planted, "client": Client(), "database": Login()})
        env = Reporting(env, nested={"settings": (planted,)})
        play(
            recordkit.record(env, logger, video=True, metadata=planted | {"database": Login()}),
            options=planted,
        )
    episodes = recordkit.open_recording(folder / "run/episodes/train")
    episodes.label(why=HARMLESS, task=" ".join(map(str, texts.values())), **texts)
    return episodes


def export_every_format(episodes, folder):
    formats = set(FORMATS) - {"3d"}  # That takes MuJoCo, and has only shapes and their places.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Each format says what it cannot hold.
        for format in formats:
            recordkit.export(episodes, folder / f"out.{format}", format)
    with_labels = {name.split("/")[0] for name in files_with(HARMLESS, folder)}
    assert with_labels == {f"out.{name}" for name in formats if name not in ("mp4", "gif", "png")}


def test_no_password_is_in_the_run_or_in_any_export(tmp_path):
    episodes = record_planted(tmp_path, SECRETS)
    export_every_format(episodes, tmp_path / "exports")
    assert not files_with(PASSWORD, tmp_path)
    kept = {"url": "https://bob:***@example.org/sim", "api_key": "***", "max_tokens": 5}
    header = episodes[0].provenance
    assert header["metadata"] == kept | {"database": ["bob", "***"]}
    assert kept.items() <= header["env_spec"]["kwargs"].items()
    assert recordkit.open_run(tmp_path / "run").hparams["env"] == kept


def test_no_password_reaches_a_backend(backend):
    with backend.make() as logger:
        logger.log_hparams(SECRETS)
        logger.log_str("config", f"{SECRETS}")
    written = backend.read(logger)
    assert written.hparams["url"] == "https://bob:***@example.org/sim"
    assert PASSWORD not in str(vars(written)) and not files_with(PASSWORD, backend.folder)


def test_a_recording_that_has_passwords_neither_shows_nor_exports_them(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:  # An imitation of the releases that hid nothing.
        earlier.setattr("recordkit.store.writer.cleaned_header", dict)
        earlier.setattr("recordkit.store.labels.cleaned_labels", dict)
        earlier.setattr("recordkit.replay.plain.cleaned_arguments", lambda encoded: encoded)
        path = record_planted(tmp_path, SECRETS).path
    assert len(files_with(PASSWORD, path)) == 3  # The header, the starts and the labels.
    export_every_format(recordkit.open_recording(path), tmp_path / "exports")
    assert not files_with(PASSWORD, tmp_path / "exports")
    shown = cli("info", path, "--json").stdout
    assert "max_tokens" in shown and PASSWORD not in shown


def test_no_export_has_a_hosts_name_or_an_absolute_path(tmp_path, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: f"{HOST}.cluster.example")
        episodes = record_planted(tmp_path / "runs", PLACES)
    run = (tmp_path / "runs/run").rename(tmp_path / f"runs/Dec30_{HOST}")
    assert files_with(HOST, run) and files_with(HOME, run)
    episodes = recordkit.open_recording(run / "episodes/train")
    export_every_format(episodes, tmp_path / "exports")
    for private in (HOST, "cluster.example", "alice", str(tmp_path), os.getcwd()):
        assert not files_with(private, tmp_path / "exports"), private
    [copy] = recordkit.open_recording(tmp_path / "exports/out.recording")
    shared = copy.provenance["metadata"]
    assert (shared["model"], shared["note"]) == ("***/pole.xml", "trained on ***")
    assert copy.id == episodes[0].id and copy.camera().clips


def test_a_page_does_not_say_where_the_model_of_an_undrawn_env_is(tmp_path):
    play(recordkit.record(gymnasium.make("Remote-v0", **PLACES), tmp_path / "run", video=False))
    episodes = recordkit.open_recording(tmp_path / "run/episodes/train")
    with pytest.warns(RecordkitWarning, match="without pictures"):
        recordkit.export(episodes, tmp_path / "exports/page.html")
    assert files_with("pole.xml", tmp_path / "exports")
    assert not files_with("alice", tmp_path / "exports")


def test_an_imported_files_password_is_not_kept(tmp_path):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        file["data/demo_0/actions"] = np.zeros((3, 1))
        file["data"].attrs["env_args"] = json.dumps({"env_name": "Lift", "env_kwargs": SECRETS})
        file["data/demo_0"].attrs["labels"] = json.dumps({"source": URL})
    recordkit.import_dataset(tmp_path / "demos.hdf5", tmp_path / "imported")
    assert len(files_with("example.org", tmp_path / "imported")) == 2
    assert not files_with(PASSWORD, tmp_path / "imported")


def test_keys_that_are_named_like_secrets_keep_their_values_and_names(tmp_path):
    names = {"token": ["first", "second"]}
    with recordkit.LoopRecorder(tmp_path, video=False, names=names) as recorder:
        recorder.reset({"token": np.array([1, 2])})
        recorder.step(0, {"token": np.array([3, 4])}, 0.0, True, False)
    [episode] = recordkit.open_recording(tmp_path / "episodes/train")
    assert episode["next", "token"].tolist() == [[3, 4]]
    assert episode.provenance["names"]["token"] == names["token"]


def test_an_env_whose_recipe_lost_a_secret_is_drawn_only_with_make_env(tmp_path):
    play(recordkit.record(gymnasium.make("Remote-v0", api_key=PASSWORD), tmp_path, video=False))
    [episode] = recordkit.open_recording(tmp_path / "episodes/train")
    with pytest.raises(ReplayError, match=f"{privacy.WITHHELD} as 'api_key'.* Pass make_env="):
        episode.camera()
    camera = episode.camera(make_env=lambda: Remote("rgb_array", api_key=PASSWORD))
    assert camera.picture(0)[0].shape == (48, 64, 3)


def test_an_env_that_is_registered_with_its_secret_is_still_drawn(tmp_path):
    play(recordkit.record(gymnasium.make("Keyed-v0"), tmp_path, video=False))
    [episode] = recordkit.open_recording(tmp_path / "episodes/train")
    assert episode.camera().picture(0)[0].shape == (48, 64, 3)
    assert not files_with(PASSWORD, tmp_path)


def test_a_reset_that_lost_a_secret_is_not_replayed_without_it(tmp_path):
    play(recordkit.record(gymnasium.make("FrozenLake-v1"), tmp_path, video=False), {"url": URL})
    [episode] = recordkit.open_recording(tmp_path / "episodes/train")
    with pytest.raises(ReplayError, match=f"{privacy.WITHHELD} among its options"):
        episode.restore(gymnasium.make("FrozenLake-v1"), 1)


def test_errors_and_warnings_do_not_repeat_a_password(logger):
    with pytest.raises(InputError, match=r"bob:\*\*\*@"):
        logger.log_scalar("loss", 1.0, step=URL)
    with pytest.warns(RecordkitWarning, match=r"bob:\*\*\*@"):
        warn(f"{URL} does not answer.")


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def test_cached_pictures_are_the_users_alone(tmp_path, monkeypatch, open_umask):
    monkeypatch.setenv("RECORDKIT_CACHE", str(cache := tmp_path / "cache"))
    play(recordkit.record(gymnasium.make("Remote-v0"), tmp_path / "run", video=False))
    recordkit.open_recording(tmp_path / "run/episodes/train")[0].camera().picture(0)
    assert [path.stat().st_mode & 0o777 for path in (cache, *cache.iterdir())] == [0o700, 0o600]
    # What an earlier release left open is closed as soon as anything is drawn.
    (cache / "earlier.frames").touch(0o644)
    FrameCache("new").put(0, np.zeros((2, 2, 3), np.uint8))
    assert [path.stat().st_mode & 0o777 for path in cache.iterdir()] == [0o600] * 3


def test_clips_that_wait_outside_the_run_are_the_users_alone(tmp_path, monkeypatch, open_umask):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    spool = RAW_INTAKE.spool
    assert spool.parent == tmp_path and spool.stat().st_mode & 0o777 == 0o700


def test_a_temporary_folder_that_another_user_made_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    with pytest.raises(PermissionError, match="belongs to another user"):
        temporary_folder()
