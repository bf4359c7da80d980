"""The page, in headless Chromium."""

import http.client
import io
import json
import re
import shutil
import socket
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect
from torchrl.envs import VmasEnv

from recordkit import (
    CSVLogger,
    TensorboardLogger,
    TensorDictRecorder,
    VideoRecorder,
    open_recording,
    open_run,
)
from recordkit.viewer.pages import extremes
from tests.loggers.test_contract import VIDEO
from tests.support.browser import chromium, serving, viewer
from tests.support.episodes import Edit
from tests.support.painted import Painted, Rendered, read, run, wrap

TEXT = '<img src=x onerror="document.title=1">'
expect.set_options(timeout=30_000)


def bad_step(data, _):
    is_bad = (data["observation"] == torch.tensor([1, 0, 170])).all(-1)
    data["speed"] = torch.where(is_bad, torch.nan, 1.0)
    data.set_non_tensor("note", TEXT)
    if "reward" in data:
        data["reward"] -= 1e5 * is_bad[:, None]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    with CSVLogger("a", root) as logger:
        films = (
            VideoRecorder(logger, "each", make_grid=False, skip=3),
            VideoRecorder(logger, TEXT, part_frames=150),
        )
        run(wrap(Painted([40, 200]), Edit(bad_step), *films, TensorDictRecorder(logger)), 240)
        logger.log_scalar("loss", 1), logger.log_scalar("loss", 2), logger.log_scalar(TEXT, 1)
    with CSVLogger("b", root) as logger:
        wrap(VmasEnv("navigation", num_envs=1, n_agents=2), TensorDictRecorder(logger)).rollout(5)
        logger.log_scalar("loss", 3), logger.log_scalar("loss", 0)
    return root


@pytest.fixture(scope="module")
def url(root):
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    with viewer(root) as (address, _):
        yield address
    assert before == {path: path.stat().st_mtime_ns for path in root.rglob("*")}


@pytest.fixture(scope="module")
def browser():
    with chromium() as found:
        yield found


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on(
            "request",
            lambda request: (
                request.url.startswith(("http://127.0.0.1:", "data:")) or errors.append(request.url)
            ),
        )
        yield page
    assert not errors


def at(page, position):
    """Wait for a position, and return what each picture shows."""
    expect(page.locator("#position")).to_have_attribute("data-at", str(position))
    expect(page.locator(".cursor").first).to_have_attribute("data-at", str(position))
    pixels = "c => [c.height, c.width, Array.from(c.getContext('2d').getImageData(0, 0, c.width, c.height).data)]"
    shots = [canvas.evaluate(pixels) for canvas in page.locator("canvas").all()]
    return [read(np.reshape(data, (height, width, 4))) for height, width, data in shots]


def value(page, key):
    return page.locator(f".values tr:has(th:text-is('{key}')) td")


def test_from_the_folder_to_the_bad_step(page, url):
    page.goto(url)
    page.click("text=Open worst")
    page.click("text=Lowest reward")
    assert sorted(at(page, 169)) == [(1, 0, 168), (1, 0, 169), (1, 0, 169)]
    expect(value(page, "observation")).to_have_text("1.0, 0.0, 169.0")
    expect(value(page, "next/reward")).to_have_text("-99914.0")
    expect(value(page, "next/speed")).to_have_class("alarm")
    expect(value(page, "note")).to_have_text(TEXT)
    expect(page.locator("figcaption", has_text="each_env1")).to_contain_text(
        "the frame of step 168"
    )
    expect(page.locator(".plot").first.locator(".mark")).to_have_count(1)
    page.wait_for_url("**step=169*")
    page.reload()
    assert at(page, 169)[0] == (1, 0, 169) and page.title() == "recordkit"


def test_picture_cursor_and_values_agree_however_one_moves(page, url):
    page.goto(f"{url}#/episodes?rec=a/episodes/episodes&where=env%3D1&sort=number")
    page.click("tbody tr")
    assert at(page, 0) == [(1, 0, 0)] * 3
    for key, position in (
        ("ArrowRight", 1),
        ("Shift+ArrowRight", 11),
        ("End", 200),
        ("ArrowLeft", 199),
    ):
        page.keyboard.press(key)
        skipped = position if position == 200 else position - position % 3
        assert sorted(at(page, position)) == [(1, 0, skipped), (1, 0, position), (1, 0, position)]
        expect(value(page, "observation")).to_have_text(f"1.0, 0.0, {position}.0")
    page.locator("input[type=range]").fill("121")
    assert sorted(at(page, 121)) == [(1, 0, 120), (1, 0, 121), (1, 0, 121)]
    plot = page.locator(".plot svg").first
    plot.click(position={"x": 52 + (plot.bounding_box()["width"] - 72) / 4, "y": 40})
    assert at(page, 50)[0] == (1, 0, 50)
    page.get_by_label("Plot another key").select_option("next/speed")
    expect(page.locator(".plot h3").last).to_have_text("next/speed")
    page.get_by_label("Speed", exact=True).select_option("16")
    page.click("text=Play")
    assert at(page, 200) == [(1, 0, 200)] * 3
    expect(page.get_by_role("button", name="Play")).to_be_visible()


def test_sorting_filtering_points_and_comparing(page, url):
    page.goto(url)
    expect(page.locator("#count")).to_have_text("8 episodes")
    page.click("th >> text=Length"), page.click("th >> text=Length ↑")
    expect(page.locator("tbody tr").first.locator("td").nth(2)).to_have_text("200")
    page.get_by_label("Filter").fill("lenght>3"), page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("'length'")
    (
        page.get_by_label("Filter").fill("env=0 step>=400 end=terminated worker=Main"),
        page.keyboard.press("Enter"),
    )
    expect(page.locator("#count")).to_have_text("1 of 8 episodes")
    page.click("circle")
    assert at(page, 0) == [(0, 5, 0)] * 3
    page.click("text=Compare"), page.click("text=Open worst")
    expect(page.locator(".side")).to_have_count(2)
    page.locator("input[type=range]").fill("60")
    assert at(page, 60) == [(0, 5, 40)] * 3 + [(1, 0, 60)] * 3
    expect(page.locator(".plot").first.locator("path")).to_have_count(2)


def test_queries_filter_and_sort_and_labels_are_columns(page, folder):
    open_recording(folder).where("env = 1").label(verdict=TEXT)
    with viewer(folder) as (address, _):
        page.goto(address)
        page.get_by_label("Filter").fill("max(next/observation[2]) >= 3")
        page.keyboard.press("Enter")
        expect(page.locator("#count")).to_have_text("5 of 11 episodes")
        page.get_by_label("Sort by").fill("-sum(next/observation[2])"), page.keyboard.press("Enter")
        expect(page.locator("tbody td:last-child")).to_have_text(["15", "15", "6", "6", "6"])
        expect(page.locator("tbody td:nth-last-child(2)")).to_have_text(["", "", *[TEXT] * 3])
        page.get_by_label("Filter").fill("max(next/rewad) > 0"), page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("The nearest is 'next/reward'")


def test_agents_and_no_picture(page, url):
    page.goto(f"{url}#/episodes?rec=b/episodes/episodes")
    page.click("tbody tr")
    expect(page.locator(".side")).to_contain_text("agents/reward per agent")
    expect(page.locator(".side")).to_contain_text("No pictures")
    expect(page.locator(".plot").first.locator("path")).to_have_count(2)


def test_clips_play_curves_overlay_and_themes_switch(page, url):
    page.goto(f"{url}#/clips")
    expect(page.locator("video")).to_have_count(11)
    assert TEXT in page.locator("h3").all_text_contents()
    steps = [int(text.split()[1]) for text in page.locator(".card .muted").all_text_contents()]
    assert steps == sorted(steps)
    played = """async video => {
      await video.play();
      await new Promise(done => video.requestVideoFrameCallback(done));
      return [video.videoWidth, video.videoHeight];
    }"""
    assert page.locator("video").last.evaluate(played) == [48, 32]
    page.click("text=Curves")
    expect(page.locator(".plot", has_text="loss").locator("path")).to_have_count(2)
    page.get_by_label("b", exact=True).uncheck()
    expect(page.locator(".plot", has_text="loss").locator("path")).to_have_count(1)
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
    page.click("#theme"), page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 22, 26)")


def test_a_tensorboard_runs_restart_is_marked_and_its_repeats_can_be_hidden(page, tmp_path):
    for steps in (range(6), range(3, 9)):
        with TensorboardLogger("run", tmp_path) as logger:
            for step in steps:
                logger.log_scalar("loss", steps.start, step)
    with viewer(tmp_path) as (url, _):
        page.goto(f"{url}#/curves")
        expect(page.locator(".restart")).to_have_text("Restarted at step 5")
        expect(page.locator(".plot path")).to_have_attribute(
            "d", re.compile(r"^M[^L]*(L[^L]*){11}$")
        )
        page.get_by_label("Hide what a restart repeated").check()
        expect(page.locator(".plot path")).to_have_attribute(
            "d", re.compile(r"^M[^L]*(L[^L]*){8}$")
        )


def test_a_live_run_and_then_damage(page, tmp_path):
    with viewer(tmp_path) as (url, _):
        page.goto(url)
        expect(page.locator(".empty")).to_contain_text("recordkit.record(")
        logger = CSVLogger("run", tmp_path)
        env = wrap(Rendered(9), VideoRecorder(logger, "v"), TensorDictRecorder(logger))
        state = env.step_mdp(env.rollout(3)[-1])
        page.click("tbody tr")
        expect(page.locator(".side")).to_contain_text("3 steps · open")
        env.rollout(6, auto_reset=False, tensordict=state), env.close()
        expect(page.locator(".side")).to_contain_text("9 steps · terminated")
        expect(page.locator("canvas")).to_have_count(1)

        env.rollout(2), env.close()
        first, _ = sorted(logger.run_dir.glob("episodes/episodes/*"))
        shutil.copytree(first, first.with_name("0.shard"))
        (first.with_name("0.shard") / "header.json").write_text("junk")
        (logger.run_dir / "videos/v_1.mp4").write_bytes(b"junk")
        page.click("nav >> text=Episodes")
        expect(page.get_by_role("alert")).to_contain_text("0.shard")
        expect(page.locator("#count")).to_have_text("2 episodes")
        page.click("tbody tr:has-text('cut')")
        expect(page.locator("figcaption.alarm")).to_contain_text("v_1.mp4")
        expect(value(page, "observation")).to_have_text("0.0, 1.0, 0.0")
        page.click("nav >> text=Clips")
        expect(page.get_by_role("alert")).to_contain_text("v_1.mp4")
        expect(page.locator("video")).to_have_count(1)
    expect(page.locator("#offline")).to_be_visible()


def get(url, path, method="GET", **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    connection.request(method, path, headers=headers)
    response = connection.getresponse()
    return response.status, response.read()


def test_it_serves_only_what_is_inside(root, tmp_path):
    served = shutil.copytree(root / "b", tmp_path / "served")
    shutil.copy(root / "a/videos/each_env0_0.mp4", served / "videos/own.mp4")
    (served / "videos/link.mp4").symlink_to(root / "a/videos/each_env0_0.mp4")
    (served / "scalars/link.csv").symlink_to(root / "a/scalars/loss.csv")
    (served / "link").symlink_to(root / "a/episodes/episodes")
    shutil.copy(served / "videos/own.mp4", tmp_path / "outside.mp4")
    with viewer(served) as (url, _):
        assert get(url, "/clip?file=videos/own.mp4", Range="bytes=4-7") == (206, b"ftyp")
        outside = [
            "clip?file=../outside.mp4",
            f"clip?file={tmp_path}/outside.mp4",
            "clip?file=videos/link.mp4",
        ]
        for path in [
            *outside,
            "episodes?rec=link",
            "curve?run=.&name=link",
            "scalars?run=..",
            "clip?file=%00",
        ]:
            assert get(url, f"/{path}")[0] == 403, path
        assert get(url, "/clip?file=index.jsonl")[0] == get(url, "/../server.py")[0] == 404
        assert get(url, "/contents", Host="elsewhere.example")[0] == 403
        assert get(url, "/contents", "POST")[0] == 405
        assert json.loads(get(url, "/contents", Host="localhost:1")[1])["runs"] == ["."]


def test_thinning_a_plot_keeps_its_spikes():
    values = np.sin(np.arange(100_003) / 50)
    values[[7, 5000, 100_002]] = 9, np.nan, -9
    kept = extremes(values)
    assert {7, 100_002} <= set(kept) and len(kept) <= 1200


def test_the_animation_plays_in_tensorboard(page, tmp_path):
    with TensorboardLogger("run", tmp_path) as logger:
        logger.log_video("clip", VIDEO, fps=5)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--logdir", tmp_path, "--host", "127.0.0.1", "--port", port, "--load_fast", "false"]
    with serving("tensorboard.main", *options) as (url, _):
        page.goto(f"{url}#timeseries")
        image, seen = page.locator("image-card img").first, set()
        for _ in range(40):
            if image.is_visible() or not page.reload():
                break
            page.wait_for_load_state("networkidle")
        for _ in range(200):
            seen.add(read(np.array(Image.open(io.BytesIO(image.screenshot())).convert("RGB"))))
            if len(seen - {None}) > 2:
                break
    assert len(seen - {None}) > 2 and seen - {None} <= {(0, 0, step) for step in range(4)}
    assert open_run(logger.run_dir).clips("clip")
