"""Episodes that were never filmed, in headless Chromium."""

import socket

import gymnasium
import numpy as np
from playwright.sync_api import expect

from tests.support.browser import fetch, serving, viewer
from tests.support.page import address, block, open_episode, pixels, wait_for_step
from tests.support.playing import Dot, episodes_of, recorded
from tests.support.processes import ROOT, cli

# Notes every caption that is shown.
WATCH = """window.captions = new Set();
new MutationObserver(() => document.querySelectorAll("figcaption:has(progress)").forEach((it) => captions.add(it.textContent))).observe(document, { subtree: true, childList: true });"""


def test_an_unfilmed_episode_is_drawn_with_progress_or_the_page_says_why_not(
    page, served, tmp_path
):
    lander = recorded(gymnasium.make("LunarLander-v3"), tmp_path / "a", [50])[0]
    dot = recorded(Dot(), tmp_path / "b")[0]
    page.add_init_script(WATCH)
    open_episode(page, served, tmp_path, lander, step=40)
    expect(page.locator("figure canvas")).to_have_attribute("data-is-exact", "true", timeout=60_000)
    expect(page.locator("#position")).to_have_text("40 / 50")
    expect(page.locator("figcaption")).to_have_text("drawn afterwards")
    assert any("Drawing…" in each for each in page.evaluate("[...captions]"))
    assert np.array_equal(
        pixels(page.locator("figure canvas"))[..., :3], lander.camera().picture(40)[0]
    )

    page.goto(address(served, "episodes", rec="a/episodes/train"))
    expect(page.locator("tbody tr")).to_contain_text("on demand")
    page.click("text=Gallery")
    expect(page.locator(".tile canvas")).to_have_count(1)
    page.goto(address(served, "episodes", rec="b/episodes/train"))
    expect(page.locator("tbody tr").first).to_contain_text("none")
    open_episode(page, served, tmp_path, dot)
    expect(page.locator(".side .empty")).to_contain_text("--env module:function")


def test_a_drawing_that_hangs_blocks_no_other_request(page, tmp_path, monkeypatch):
    episode = recorded(gymnasium.make("Dot-v0"), tmp_path / "runs/a")[0]
    with socket.create_server(("127.0.0.1", 0)) as gate:
        (tmp_path / "held.py").write_text(
            "import contextlib, socket\nfrom tests.support.playing import Dot\n\n"
            "def make():\n    with contextlib.suppress(ConnectionError):\n"
            f"        socket.create_connection({gate.getsockname()}).recv(1)\n"
            "    return Dot('rgb_array')\n"
        )
        monkeypatch.setenv("PYTHONPATH", str(ROOT))
        monkeypatch.chdir(tmp_path)
        with viewer(tmp_path / "runs", "--env", "held:make") as (url, _):
            open_episode(page, url, tmp_path / "runs", episode, step=2)
            with gate.accept()[0], gate:  # The env is being made, until these close.
                expect(page.locator("figcaption")).to_contain_text("Drawing…")
                expect(page.locator(".headline b")).to_have_text("Step 2")
                assert fetch(url, "/episodes?rec=a/episodes/train")[0] == 200
                numbers = (
                    f'/numbers?rec=a/episodes/train&id={episode.id}&parts=[["action",0,1,0,1]]'
                )
                assert fetch(url, numbers)[0] == 200
            expect(page.locator("figcaption")).to_have_text("drawn afterwards")


def test_open_worst_in_the_demo_shows_a_pole_that_falls(page, tmp_path):
    assert cli("demo", cwd=tmp_path).returncode == 0
    with viewer(tmp_path / "runs/demo") as (url, _):
        page.goto(url)
        page.click("text=Open worst")
        expect(page.locator(".side")).to_contain_text("terminated")
        wait_for_step(page, 0)
        upright = pixels(page.locator("figure canvas"))
        page.keyboard.press("End")
        angle = block(page, "next/observation").locator(".pair", has_text="angle").locator(".value")
        expect(page.get_by_text("Seen at the end")).to_be_visible()
        assert abs(float(angle.text_content())) > 0.2
        assert (pixels(page.locator("figure canvas")) != upright).mean() > 0.005


def test_a_gallery_of_replays_fills_in_two_tabs_and_an_error_is_whole(page, tmp_path, monkeypatch):
    recorded(gymnasium.make("Dot-v0"), tmp_path / "runs/a", [30] * 6)
    # By this viewer's clock each step takes 20 ms, so a replay needs several turns.
    (tmp_path / "steps").touch()
    (tmp_path / "clocked.py").write_text(
        "import os, runpy\nfrom unittest import mock\n\n"
        "with mock.patch('recordkit.replay.drawn.time') as clock:\n"
        "    clock.monotonic = lambda: 0.02 * os.path.getsize('steps')\n"
        "    runpy.run_module('recordkit', run_name='__main__')\n"
    )
    (tmp_path / "counted.py").write_text(
        "from tests.support.playing import Dot\n\n"
        "class Counted(Dot):\n    def step(self, action):\n"
        "        print(end='.', file=open('steps', 'a'), flush=True)\n"
        "        return super().step(action)\n\n"
        "def make():\n    return Counted('rgb_array')\n\n"
        "def broken():\n    raise ValueError('words ' * 60 + 'the advice')\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.chdir(tmp_path)
    episodes = episodes_of(tmp_path / "runs/a")
    flags = "--no-browser", "--port", 0, "--env", "counted:make"
    with serving("clocked", "view", tmp_path / "runs", *flags) as (url, _):
        tabs = page, page.context.new_page()
        for tab, sort in zip(tabs, ("number", "-number"), strict=True):
            tab.goto(address(url, "episodes", show="gallery", sort=sort))
        for tab in tabs:
            expect(tab.locator(".tile canvas")).to_have_count(6, timeout=90_000)
        tabs[1].close()
    assert len((tmp_path / "steps").read_text()) < 1.5 * episodes.values("length").sum()
    is_whole = "it => it.scrollHeight <= it.clientHeight && it.innerText.endsWith('the advice')"
    with viewer(tmp_path / "runs", "--env", "counted:broken") as (url, _):
        page.goto(address(url, "episodes", show="gallery", where="number = 0"))
        expect(page.locator(".thumbnail")).to_contain_text("the advice")
        assert page.locator(".thumbnail").evaluate(is_whole)
        page.click(".tile")
        expect(page.locator("figcaption")).to_contain_text("the advice")
        assert page.locator("figcaption").evaluate(is_whole)
