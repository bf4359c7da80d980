"""The HTML export, and the pages in Firefox."""

import json
import re

import gymnasium
import numpy as np
import pytest
from playwright.sync_api import expect

import recordkit
from recordkit.errors import RecordkitWarning
from tests.service.isolated import run_isolated
from tests.support.page import TEXT, WATCH, at, hover, pixels, plot, until, values, wait_for_step
from tests.support.playing import Dot, psnr, recorded
from tests.support.processes import cli


def test_one_file_has_the_video_plots_and_values_with_no_network(page, painted, tmp_path):
    done = cli("export", painted.path, "--worst", 2, "-o", tmp_path / "episodes.html")
    assert done.returncode == 0, done.stderr
    assert [each.name for each in tmp_path.iterdir()] == ["episodes.html"]
    assert str(painted.path.parent.parent) not in (tmp_path / "episodes.html").read_text()
    page.context.set_offline(True)
    page.goto((tmp_path / "episodes.html").as_uri())
    page.click("text=First non-finite")
    assert sorted(at(page, 170)) == [(1, 0, 168), (1, 0, 170), (1, 0, 170)]
    expect(values(page, "next/reward")).to_have_text("-99,914")
    expect(page.locator(".values .text:visible").first).to_have_text(TEXT)
    expect(hover(plot(page, "observation"), 0.25).locator(".row")).to_have_text(
        ["env1", "episode0", "step50"]
    )
    page.evaluate(WATCH)
    page.click("text=Play")
    until(page, "seen.some(([step]) => step < 100)")
    assert [each for each in page.evaluate("seen") if len(set(each)) > 1] == []
    page.keyboard.press("n")
    expect(page.locator(".about")).to_contain_text("40 steps")
    assert at(page, 0)[0][0] == 0 and page.title() == "recordkit"


def test_unfilmed_episodes_are_drawn_into_it_and_keys_can_be_left_out(page, tmp_path):
    pole = recorded(gymnasium.make("CartPole-v1"), tmp_path / "a")[0]
    without_rate = Dot()
    without_rate.metadata = {}
    dot = recorded(without_rate, tmp_path / "b")[0]
    with pytest.warns(RecordkitWarning, match="without pictures"):
        file = recordkit.export([pole, dot], tmp_path / "both.html", keys=["reward", "action"])
    page.goto(f"{file.as_uri()}#/episode?step=5")
    wait_for_step(page, 5)
    shown = pixels(page.locator("figure canvas"))[..., :3]
    closeness = [psnr(shown, frame) for frame in pole.frames()]
    assert np.argmax(closeness) == 5 and closeness[5] > 35
    expect(page.locator(".plot h3")).to_have_text(["next/reward", "action"])
    expect(page.locator(".transport")).not_to_contain_text("rate unknown")
    page.click("text=Next")
    expect(page.locator(".side .empty")).to_contain_text("none can be drawn")
    expect(page.locator(".transport")).to_contain_text("rate unknown")


IN_FIREFOX = """
import sys
from pathlib import Path
import numpy as np
from tests.service.isolated import enter
from tests.support.browser import firefox, viewer
from tests.support.page import FIRST_FRAME, PIXELS
from tests.support.painted import read
from tests.support.processes import eventually

def painted(function, selector):
    height, width, data = browser.evaluate(f"({{function}})(document.querySelector('{{selector}}'))")
    return read(np.reshape(data, (height, width, 4)))

enter()
with viewer({root!r}) as (url, _), firefox() as browser:
    browser.goto(url + "#/clips?tag=each_env1")
    eventually(lambda: browser.evaluate("document.querySelector('video')?.readyState >= 2"))
    browser.evaluate("document.querySelector('.primary').click()")
    eventually(lambda: browser.evaluate("[...document.querySelectorAll('video')].every(it => it.currentTime > 0.2)"))
    print(painted(FIRST_FRAME, "video")[:2])
    for page in (url + "#/episode?rec=a/episodes/episodes&id={episode}&step=77", Path("one.html").absolute().as_uri() + "#/episode?step=77"):
        browser.goto(page)
        eventually(lambda: browser.evaluate("document.querySelector('#position')?.dataset.at == 77 && !!document.querySelector('.labels .x')"))
        print(painted(PIXELS, "figure canvas"))
    browser.goto(url + "#/curves")
    eventually(lambda: browser.evaluate("document.querySelectorAll('.plot[data-is-whole]').length == 2"))
"""


def test_clips_the_player_and_the_export_work_in_firefox(root, painted, tmp_path):
    recordkit.export(painted.worst(), tmp_path / "one.html")
    script = IN_FIREFOX.format(root=str(root), episode=painted.worst().id)
    assert run_isolated(script, tmp_path).stdout.splitlines() == [
        "(1, 0)",
        "(1, 0, 77)",
        "(1, 0, 77)",
    ]


def test_a_key_that_is_left_out_leaves_no_trace(painted, tmp_path):
    text = recordkit.export(painted.worst(), tmp_path / "one.html", keys=["action"]).read_text()
    [about] = json.loads(re.search('id="episodes".*?>(.*)</script>', text)[1])
    assert "speed" not in json.dumps(about) and "pixels" not in about["cameras"]
    assert [key["name"] for key in about["described"]] == ["action"] and about["cameras"]


def test_the_pairs_of_a_comparison_play_side_by_side(page, tmp_path):
    a, b = (
        recordkit.evaluate(policy, "CartPole-v1", tmp_path / "run", tag=tag, starts=3)
        for tag, policy in (("a", lambda _: 0), ("b", lambda seen: int(seen[2] > 0)))
    )
    pairs = recordkit.compare(a, b).better(2)
    page.goto(f"{recordkit.export(pairs, tmp_path / 'pairs.html').as_uri()}#/episode?step=8")
    wait_for_step(page, 8)
    for side, episode in enumerate(pairs[0]):
        shown = pixels(page.locator("figure canvas").nth(side))[..., :3]
        assert np.argmax([psnr(shown, frame) for frame in episode.frames()]) == 8
    page.keyboard.press("j")
    for side, episode in enumerate(pairs[1]):
        expect(page.locator(".about").nth(side)).to_contain_text(f"{episode.length} steps")
