"""MuJoCo episodes in 3D, and with a chosen camera."""

import base64
import io
import re
import sys

import gymnasium
import msgspec
import mujoco
import numpy as np
import psutil
import pytest
import zstandard
from PIL import Image
from playwright.sync_api import expect

import recordkit
from recordkit.errors import InputError, ReplayError
from recordkit.replay import scene
from recordkit.replay.script import Script
from tests.support.page import address, open_episode, pixels, wait_for_step
from tests.support.playing import episodes_of, recorded
from tests.support.processes import eventually


def messages(html):
    """What viser's client is told, each with its time."""
    packed = base64.b64decode(re.search('__VISER_EMBED_DATA__="([^"]+)"', html)[1])
    plain = zstandard.decompress(packed[8:])
    return msgspec.msgpack.decode(plain[8 : 8 + int.from_bytes(plain[:8], "little")])["messages"]


def latest(told, kind, field, time):
    return {it["name"]: it[field] for at, it in told if it["type"] == kind and at <= time + 1e-9}


def test_every_shape_is_where_mujoco_had_it_with_no_opengl(tmp_path, monkeypatch):
    env = recordkit.record(gymnasium.make("HalfCheetah-v5"), tmp_path / "run", video=False)
    model, data = env.unwrapped.model, env.unwrapped.data
    env.reset(seed=0)
    env.action_space.seed(0)
    live = [(data.geom_xpos.copy(), data.geom_xmat.copy())]
    for step in range(20):
        if step == 10:
            model.geom_rgba[2] = 0, 1, 0, 1
        env.step(env.action_space.sample())
        live.append((data.geom_xpos.copy(), data.geom_xmat.copy()))
    env.close()
    monkeypatch.setenv("MUJOCO_GL", "a backend that is not there")
    [episode] = episodes_of(tmp_path / "run")
    told = messages(recordkit.export(episode, tmp_path / "one.html", "3d").read_text())
    for step, (places, turns) in enumerate(live):
        time = step / episode.fps
        shown = latest(told, "SetPositionMessage", "position", time)
        turned = latest(told, "SetOrientationMessage", "wxyz", time)
        for index in range(1, model.ngeom):
            mujoco.mju_quat2Mat(matrix := np.zeros(9), np.array(turned[f"/world/a/geom{index}"]))
            assert shown[f"/world/a/geom{index}"] == pytest.approx(places[index], abs=1e-4)
            assert matrix == pytest.approx(turns[index], abs=1e-4)
        colour = latest(told, "MeshMessage", "props", time)["/world/a/geom2"]["color"]
        assert (list(colour) == [0, 255, 0]) == (step >= 10)


@pytest.mark.filterwarnings("ignore:Queued a", "ignore:Inertia matrix")
def test_nothing_listens_while_the_scene_is_built(tmp_path, monkeypatch):
    def ports():
        return {it.laddr for it in psutil.Process().net_connections() if it.status == "LISTEN"}

    [episode] = recorded(gymnasium.make("Hopper-v5"), tmp_path, [3])
    before, during, show = ports(), [], scene.Figure.show
    monkeypatch.setattr(scene.Figure, "show", lambda *it: during.append(ports()) or show(*it))
    scene.page([Script(episode)], [0], 30, is_dark=False)
    assert during == [before] * 4


def test_what_cannot_be_shown_in_3d_is_refused(tmp_path, monkeypatch):
    hoppers = recorded(gymnasium.make("Hopper-v5"), tmp_path / "a", [2, 2])
    with pytest.raises(InputError, match="one episode or one pair"):
        recordkit.export(hoppers, tmp_path / "a.html", "3d")
    with pytest.raises(ReplayError, match="no stored MuJoCo model"):
        recordkit.export(
            recorded(gymnasium.make("CartPole-v1"), tmp_path / "b")[0], tmp_path / "a.html", "3d"
        )
    monkeypatch.setitem(sys.modules, "viser", None)
    with pytest.raises(ImportError, match=re.escape('pip install ".[3d]"')):
        recordkit.export(hoppers[0], tmp_path / "a.html", "3d")
    assert not (tmp_path / "a.html").exists()


def hues(place):
    """How many pixels are of the hopper's brown, and of the ghost's blue."""
    shot = np.array(Image.open(io.BytesIO(place.screenshot())).convert("RGB")).astype(int)[:-90]
    warmth = shot[..., 0] - shot[..., 2]
    return (warmth > 30).sum(), (warmth < -30).sum()


def test_a_pair_opens_in_3d_in_the_viewer_and_from_one_file(page, served, tmp_path):
    page.set_viewport_size({"width": 960, "height": 540})
    a, b = (
        recordkit.evaluate(
            lambda _, push=push: np.full(3, push), "Hopper-v5", tmp_path / "run", tag=tag, starts=1
        )
        for tag, push in (("a", -0.1), ("b", 0.1))
    )
    page.goto(address(served, "compare"))
    page.click("tbody tr")
    page.get_by_role("button", name="3D").click()
    expect(page.locator(".instead")).to_contain_text(re.compile("Ghost: run · a.*Solid: run · b"))
    eventually(lambda: min(hues(page.locator("iframe"))) > 200)
    file = recordkit.export(recordkit.compare(a, b).pairs, tmp_path / "pair.html", "3d")
    assert str(tmp_path) not in file.read_text()
    page.context.set_offline(True)
    page.goto(file.as_uri())
    expect(page.get_by_role("combobox")).to_have_value("1x")  # The timeline's speed.
    eventually(lambda: min(hues(page)) > 200)


def test_the_camera_is_chosen_for_each_recording(page, served, tmp_path):
    first, second = recorded(gymnasium.make("Hopper-v5"), tmp_path / "a", [3, 3])
    [other] = recorded(gymnasium.make("Hopper-v5"), tmp_path / "b", [3])

    def shows(episode, camera):
        expect(page.get_by_label("Camera", exact=True)).to_have_value(camera or "")
        expect(page.locator("h2")).to_have_text(
            f"{episode.path.parent.parent.name} #{episode.number}"
        )
        wait_for_step(page, 0)
        expect(page.locator("figure canvas")).to_have_attribute("data-is-exact", "true")
        wanted = episode.camera(camera).picture(0)[0]
        assert np.array_equal(pixels(page.locator("figure canvas"))[..., :3], wanted)

    open_episode(page, served, tmp_path, first)
    page.get_by_label("Camera", exact=True).select_option("free")
    shows(first, "free")
    open_episode(page, served, tmp_path, other)
    shows(other, None)
    open_episode(page, served, tmp_path, second)
    shows(second, "free")
    assert "camera=free" in page.url
