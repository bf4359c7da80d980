"""Episodes that were never filmed, in headless Chromium."""

import urllib.error
import urllib.request

import gymnasium
import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, viewer
from tests.support.playing import Dot, recorded

PIXELS = "c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data.filter((_, i) => i % 4 == 0)].reduce((a, b) => a + b)"


def test_an_unfilmed_episode_is_drawn_or_the_page_says_why_not(tmp_path):
    lander = recorded(gymnasium.make("LunarLander-v3"), tmp_path / "a", [50])[0]
    dot = recorded(Dot(), tmp_path / "b")[0]
    with viewer(tmp_path) as (url, _), chromium() as browser:
        page = browser.new_page()
        page.goto(f"{url}#/episode?rec=a/episodes/train&id={lander.id}&step=40")
        expect(page.locator("#position")).to_have_text("40 / 50", timeout=60_000)
        expect(page.locator("figcaption")).to_have_text("drawn afterwards")
        expected = lander.camera().picture(40)[0][..., 0].sum(dtype=int)
        assert page.locator("figure canvas").evaluate(PIXELS) == expected
        page.goto(f"{url}#/episode?rec=b/episodes/train&id={dot.id}")
        expect(page.locator(".side .empty")).to_contain_text("--env module:function")
        # As an <img> on another site would ask.
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(f"{url}picture?rec=a/episodes/train&id={lander.id}")
