"""Where drawn pictures go: exports, loggers, notebooks, the run, and the cache."""

import base64
import importlib
import multiprocessing
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.envs.registration import EnvSpec

import recordkit
import recordkit.gym
from recordkit import Clip, RecordkitWarning, open_recording, open_run
from recordkit.replay.drawn import Studio
from tests.support.playing import DOT_STATE, Dot, episodes_of, play, psnr, recorded
from tests.support.processes import environment


def command(*words, check=True, **variables):
    variables = {name: value for name, value in environment(**variables).items() if value}
    result = subprocess.run(
        [sys.executable, "-m", "recordkit", *map(str, words)],
        env=variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == (0 if check else 2), result.stderr
    return result.stdout + result.stderr


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RECORDKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def place(frame):
    return int(frame[4].sum(1).argmax())


def places(episode):
    seen = [episode["observation"][0], *episode["next/observation"]]
    return [int(observation[0]) % 128 for observation in seen]


def test_exports_loggers_and_notebooks_draw_and_say_so(tmp_path, logger):
    episodes, calls = recorded(gymnasium.make("Dot-v0"), tmp_path / "dots"), []
    before = psutil.Process().children()
    folder = recordkit.export(
        episodes, tmp_path / "out", "mp4", overlay=False, progress=lambda *it: calls.append(it)
    )
    assert psutil.Process().children() == before
    assert calls == sorted(calls) and len(calls) > 16 and calls[-1] == (2, 2)
    for episode, path in zip(episodes, sorted(folder.iterdir()), strict=True):
        assert path.name.endswith("_drawn.mp4")
        assert list(map(place, Clip(path, 10).frames())) == places(episode)
    logger.log_video("worst", episodes[1], 5)
    [(_, clip)] = open_run(logger.run_dir).clips("worst")
    assert clip.info["drawn"] and list(map(place, clip.frames())) == places(episodes[1])
    page = episodes[0]._repr_html_()
    (tmp_path / "page.mp4").write_bytes(base64.b64decode(re.search('base64,(.*?)"', page)[1]))
    assert "drawn afterwards" in page and len(list(Clip(tmp_path / "page.mp4", 10).frames())) == 7


def test_film_adds_clips_with_no_display_and_no_render_mode(tmp_path):
    episodes = recorded(gymnasium.make("HalfCheetah-v5"), tmp_path, (3, 4, 5))
    shards = {path: path.read_bytes() for path in tmp_path.rglob("*.shard/*")}
    bare = dict.fromkeys(["MUJOCO_GL", "DISPLAY", "SDL_VIDEODRIVER", "PYOPENGL_PLATFORM"], "")
    words = ("film", tmp_path, "--worst", 2, "--size", "96x128", "--camera", "track")
    output = command(*words, "--no-overlay", **bare)
    assert command(*words, "--no-overlay", **bare) == output
    clips = open_run(tmp_path).clips("train/drawn_track_96x128")
    assert len(clips) == 2 and all(clip.info["drawn"] == "poses" for _, clip in clips)
    assert sum(bool(episode.cameras()) for episode in episodes) == 2
    for episode in episodes.worst(2):
        [camera] = episode.cameras()
        exact = list(episode.frames("track", size=(96, 128)))
        assert camera.is_drawn and episode.id in output
        assert min(psnr(*pair) for pair in zip(camera.frames(), exact, strict=True)) > 25
    assert shards == {path: path.read_bytes() for path in tmp_path.rglob("*.shard/*")}
    assert "ok" in command("verify", tmp_path)


def test_film_with_the_users_own_env_and_a_plain_recording(tmp_path):
    play(recordkit.gym.RecordEpisodes(Dot(shaky_from=0), tmp_path, state=DOT_STATE), (4, 5))
    assert "Choose episodes" in command("film", tmp_path, check=False)
    assert "--env module:function" in command("film", tmp_path, "--all", check=False)
    assert "cannot be imported" in command("film", tmp_path, "--all", "--env", "a:b", check=False)
    assert "HEIGHTxWIDTH" in command("film", tmp_path, "--all", "--size", "big", check=False)
    own = "tests.support.playing"
    options = ("--env", f"{own}:make_dot", "--state", f"{own}:DOT_STATE", "--no-overlay")
    command("film", tmp_path, "--all", *options)
    for episode in open_recording(tmp_path):
        assert list(map(place, episode.frames())) == places(episode)


def test_live_pictures_come_before_drawn_ones_and_an_overlay_marks_those(tmp_path):
    play(recordkit.record(gymnasium.make("Dot-v0", render_mode="rgb_array"), tmp_path), (4, 5))
    first, second = episodes_of(tmp_path)
    recordkit.film([first, second])
    assert [camera.is_drawn for camera in first.cameras()] == [False, True]
    heights = [next(episode.frames()).shape[0] for episode in (first, second)]
    assert heights[1] > heights[0] + 10  # The line that says so.


def test_the_cache_spares_the_process_and_mends_itself(tmp_path, cache, monkeypatch):
    episode = recorded(gymnasium.make("CartPole-v1"), tmp_path / "run")[1]
    files = sorted((tmp_path / "run").rglob("*"))
    drawn = list(episode.frames())
    assert files == sorted((tmp_path / "run").rglob("*"))
    with monkeypatch.context() as patch:
        patch.delattr(Studio, "draw")
        assert np.array_equal(list(episode.frames()), drawn)
    [file] = cache.iterdir()
    whole = file.read_bytes()
    for damaged in (whole[:-9], whole[:30] + b"\xff" * 9 + whole[39:], b"\0" * 99):
        file.write_bytes(damaged)
        assert np.array_equal(list(episode.frames()), drawn)


def test_an_edit_to_an_asset_of_make_env_is_noticed(tmp_path):
    class Skinned(Dot):
        def render(self):
            return super().render() // int((tmp_path / "asset").read_text())

    episode = recorded(Dot(), tmp_path / "run")[1]
    for divisor in (1, 5):
        (tmp_path / "asset").write_text(str(divisor))
        assert next(episode.frames(make_env=Skinned)).max() == 255 // divisor


def test_the_cache_is_bounded_and_may_be_unwritable(tmp_path, cache, monkeypatch):
    episodes = recorded(gymnasium.make("Dot-v0"), tmp_path / "run", [8] * 5 + [20])
    monkeypatch.setenv("RECORDKIT_CACHE_BYTES", "1000")
    folder = recordkit.export(episodes, tmp_path / "out", "png", overlay=False)
    assert len(list(folder.rglob("*.png"))) == 5 * 9 + 21
    assert 500 < sum(path.stat().st_size for path in cache.iterdir()) <= 1000
    monkeypatch.setenv("RECORDKIT_CACHE", str(next(folder.rglob("*.png"))))
    with pytest.warns(RecordkitWarning, match="not cached"):
        assert list(map(place, episodes[0].frames())) == places(episodes[0])


def test_an_edit_to_a_registered_env_is_noticed(tmp_path, monkeypatch):
    module = tmp_path / "edited_env.py"
    source = (
        "from tests.support.playing import Dot\n"
        "class make(Dot): render = lambda self: Dot.render(self).clip(0, {})"
    )
    episode = recorded(gymnasium.make("Dot-v0"), tmp_path / "run")[0]
    monkeypatch.setitem(gymnasium.registry, "Dot-v0", EnvSpec("Dot-v0", "edited_env:make"))
    monkeypatch.syspath_prepend(tmp_path)
    clips = []
    for colour in (99, 200):
        module.write_text(source.format(colour))
        importlib.invalidate_caches()
        assert next(episode.frames("drawn afterwards")).max() == colour
        clips += recordkit.film(episode)
    assert clips[0] != clips[1] and episode.cameras()[0].clips[0].path == clips[1]


def test_what_the_env_starts_ends_with_the_drawing(tmp_path):
    def make_env():
        worker = multiprocessing.get_context("fork").Process(target=signal.pause)
        worker.start()
        (tmp_path / "pid").write_text(str(worker.pid))
        return Dot()

    recordkit.film(recorded(Dot(), tmp_path / "run")[0], make_env=make_env)
    with suppress(psutil.NoSuchProcess):
        worker = psutil.Process(int((tmp_path / "pid").read_text()))
        while worker.status() != psutil.STATUS_ZOMBIE:  # The test's own time limit ends this.
            os.sched_yield()
    assert open_run(tmp_path / "run").names("clips") == ["train/drawn"]
