"""Curves, clips and logged media, in headless Chromium."""

import io
import re
import socket

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from recordkit import (
    CSVLogger,
    MultiLogger,
    TensorboardLogger,
    TensorDictRecorder,
    VideoRecorder,
    open_run,
)
from tests.support.browser import serving
from tests.support.page import (
    TEXT,
    address,
    at,
    drag,
    drawn,
    hover,
    pixels,
    played,
    plot,
    shown_range,
    until,
    write_curve,
)
from tests.support.painted import VIDEO, Painted, read, run, wrap


def test_six_noisy_runs_are_six_trends(page, served, tmp_path):
    noise = np.random.default_rng(0).normal(0, 3, (6, 20_000))
    for index in range(6):
        write_curve(tmp_path / f"run{index}", "return", range(20_000), index + noise[index])
    page.goto(served)
    ink = pixels(drawn(page, "return").locator("canvas"))[..., 3] > 0
    for across in (0.2, 0.5, 0.8):
        assert (np.diff(ink[:, int(across * ink.shape[1])].astype(int), prepend=0) == 1).sum() == 6
    texts = hover(plot(page, "return"), 0.5).locator(".row b")
    expect(texts).to_have_count(6)
    said = plot(page, "return").locator(".tip small").first.text_content().replace(",", "")
    first, last = map(int, re.match(r"mean of \d+ values in steps (\d+) to (\d+)", said).groups())
    means = np.arange(6) + noise[:, first : last + 1].mean(1)
    assert [float(each) for each in texts.all_text_contents()] == pytest.approx(means, abs=1e-3)
    page.get_by_label("Smoothing").fill("0")
    expect(plot(page, "return").locator(".remark")).to_be_empty()


def test_colours_are_distinct_and_stay_when_a_run_appears(page, served, tmp_path):
    for index in range(1, 13):
        write_curve(tmp_path / f"run{index:02}", "loss", [0, 1], [index, index])
    colours = "rows => Object.fromEntries(rows.map(row => [row.title, row.querySelector('i').style.background]))"
    page.goto(served)
    rows = page.locator(".run-list label")
    expect(rows).to_have_count(12)
    before = rows.evaluate_all(colours)
    write_curve(tmp_path / "run00", "loss", [0, 1], [0, 0])
    expect(rows).to_have_count(13)
    page.reload()
    expect(rows).to_have_count(13)
    after = rows.evaluate_all(colours)
    assert before.items() < after.items() and len(set(after.values())) == 13
    line = hover(drawn(page, "loss"), 0.5).locator(".row", has_text="run07")
    expect(line.locator("i")).to_have_css("background-color", after["run07"])


def test_what_is_not_finite_and_a_lone_point_are_marked(page, served, tmp_path):
    values = np.ones(100_000)
    values[[31_337, 77_000]] = np.nan, np.inf
    write_curve(tmp_path, "long", range(100_000), values)
    write_curve(tmp_path, "lone", [5], [3])
    write_curve(tmp_path, "only", [5], [np.nan])
    page.goto(served)
    titles = "marks => marks.map(mark => mark.title).sort()"
    marks = drawn(page, "long").locator(".mark")
    assert marks.evaluate_all(titles) == ["not finite at step 31,337", "not finite at step 77,000"]
    assert (pixels(drawn(page, "lone").locator("canvas"))[..., 3] > 0).sum() > 20
    expect(drawn(page, "only").locator(".mark")).to_have_count(1)


@pytest.mark.parametrize(
    ("steps", "low", "high"),
    [
        ((100_000, 100_020), -0.001245, -0.001235),
        ((0, 3 * 10**9), 100_000, 100_020),
        ((0, 5), -3e-9, 1e-9),
    ],
)
def test_ticks_are_true_and_distinct(page, served, tmp_path, steps, low, high):
    write_curve(tmp_path, "it", steps, [low, high])
    page.goto(served)
    chart = drawn(page, "it")
    canvas = chart.locator("canvas").bounding_box()
    units = {"K": 1e3, "M": 1e6, "G": 1e9}
    first, last = shown_range(chart)
    for side in "xy":
        labels = chart.locator(f".labels .{side}").all()
        assert len({each.text_content() for each in labels}) == len(labels) >= 2
        for label in labels:
            text, bounds = label.text_content().replace(",", ""), label.bounding_box()
            said = float(text.rstrip("KMG")) * units.get(text[-1], 1)
            if side == "x":
                share = (bounds["x"] + bounds["width"] / 2 - canvas["x"]) / canvas["width"]
                assert said == pytest.approx(
                    first + share * (last - first), abs=(last - first) / 100
                )
            else:
                share = 1 - (bounds["y"] + bounds["height"] / 2 - canvas["y"] - 5) / (
                    canvas["height"] - 10
                )
                assert said == pytest.approx(low + share * (high - low), abs=(high - low) / 50)
                assert label.evaluate("it => it.scrollWidth <= it.clientWidth"), text


def test_zooming_reaches_the_points_of_a_long_curve_and_the_scale_can_be_log(
    page, served, tmp_path
):
    steps = np.arange(100_000)
    write_curve(tmp_path, "loss", steps, 10.0 ** (-steps / 25_000) * (1 + steps % 2))
    page.goto(address(served, "curves", smooth=0, log=1))
    chart = drawn(page, "loss")
    expect(chart.locator(".labels .y")).to_have_text(["0.001", "0.01", "0.1", "1"])
    for _ in range(3):
        before = chart.locator(".chart").get_attribute("data-range")
        with page.expect_response(re.compile("trends.*start=")):
            drag(chart, 0.5, 0.55)
        expect(chart.locator(".chart")).not_to_have_attribute("data-range", before)
    until(page, "document.querySelector('.plot .labels .y')?.textContent < 0.02")
    value, title = hover(drawn(page, "loss"), 0.5).locator("b, small").all_text_contents()
    step = int(title.split()[1].replace(",", ""))
    assert float(value) == pytest.approx(10 ** (-step / 25_000) * (1 + step % 2), rel=1e-3)


def test_seeds_are_grouped_by_the_hyperparameters_that_differ(page, served, tmp_path):
    for rate in (1, 10):
        for seed in range(3):
            with CSVLogger(f"{rate}-{seed}", tmp_path) as logger:
                logger.log_hparams(
                    {
                        "optimiser": {"rate": rate},
                        "seed": seed,
                        "same": 1,
                        "title": f"{rate} {seed}",
                    }
                )
                for step in range(0, 100 - 20 * seed, 5 + seed):
                    logger.log_scalar("return", rate + seed, step)
    page.goto(served)
    expect(page.locator(".hparams summary")).to_have_text(
        "Hyperparameters that differ: optimiser.rate, seed, title"
    )
    page.click(".hparams summary")
    expect(page.locator(".hparams tr").last).to_have_text("10-210210 2")
    page.get_by_label("Group seeds").check()
    chart = drawn(page, "return")
    expect(chart.locator(".legend button")).to_have_text(
        ["optimiser.rate=1 (3 runs)", "optimiser.rate=10 (3 runs)"]
    )
    expect(hover(chart, 0.3).locator("b")).to_have_text(["2", "11"])
    expect(hover(chart, 0.7).locator(".row").first).to_contain_text(
        "1.5mean of the lines of 2 runs at step 66, from 1 to 2"
    )
    page.get_by_label("optimiser.rate", exact=True).uncheck()
    expect(chart.locator(".legend button")).to_have_text(["all runs (6 runs)"])


def test_a_tensorboard_run_has_its_restart_its_histograms_and_its_media(page, served, tmp_path):
    for steps in (range(6), range(3, 9)):
        with TensorboardLogger("run", tmp_path) as logger:
            for step in steps:
                logger.log_scalar("loss", steps.start, step)
            logger.log_histogram("weights", np.linspace(0, 1, 480), steps[-1], bins=48)
            logger.log_image("map", np.full((8, 8, 3), 40 * steps.start, np.uint8), steps[-1])
            logger.log_str("note", f"{TEXT} {steps.start}", steps[-1])
    page.goto(address(served, "curves", smooth=0))
    chart = drawn(page, "loss")
    expect(chart.locator(".restart")).to_have_attribute("title", "restarted at step 5")
    expect(hover(chart, 0.5).locator("b")).to_have_text(["0", "3"])
    expect(chart.locator(".remark")).to_contain_text("pale")
    page.get_by_label("Hide what a restart repeated").check()
    expect(chart.locator(".remark")).to_be_empty()
    drawn(page, "loss")
    expect(hover(chart, 0.5).locator("b")).to_have_text("3")

    page.click("nav >> text=Media")
    expect(page.locator("pre")).to_have_text(f"{TEXT} 3")
    page.get_by_label("Step of note").fill("0")
    expect(page.locator("pre")).to_have_text(f"{TEXT} 0")
    shot = np.array(Image.open(io.BytesIO(page.locator("img").screenshot())))
    assert shot[len(shot) // 2, shot.shape[1] // 2, 0] == 120
    expect(hover(page.locator(".media", has_text="weights"), 0.9, 0.99)).to_have_text(
        "step 80 to 0.0208about 2.08%"
    )
    page.evaluate("() => { window.removeEventListener = (kind) => (window.removed = kind); }")
    page.get_by_placeholder("Filter by name").fill("note")
    expect(page.locator(".media")).to_have_count(1)
    assert page.evaluate("window.removed") == "themechange"  # The hidden chart has been let go.


def test_clips_are_a_grid_of_runs_by_steps_that_play_together(page, served, tmp_path):
    for index, name in enumerate(("one", "two")):
        with CSVLogger(name, tmp_path) as logger:
            env = wrap(Painted(20 + 10 * index, first=index), VideoRecorder(logger, "film"))
            run(env, 3 * (20 + 10 * index))
            env.close()
    page.goto(address(served, "clips"))
    expect(page.locator(".run-name")).to_have_text(["one", "two"])
    expect(page.locator(".step-name")).to_have_text(["step 0", "step 1", "step 2"])
    page.get_by_label("Newest first").check()
    expect(page.locator(".step-name")).to_have_text(["step 2", "step 1", "step 0"])
    videos = page.locator("video").all()
    places = [
        (round(box["y"]), round(box["x"])) for box in (each.bounding_box() for each in videos)
    ]
    assert len({y for y, _ in places}) == 2 and len({x for _, x in places}) == 3
    assert [played(each)[:2] for each in videos] == [
        (run, number) for run in (0, 1) for number in (2, 1, 0)
    ]
    page.evaluate(
        "window.starts = []; addEventListener('seeking', (event) => starts.push([...document.querySelectorAll('video')].every(it => !it.paused)), true)"
    )
    page.click("text=Play all")
    until(page, "starts.length >= 12")
    assert all(page.evaluate("starts")), "whenever one starts again, all do"


def test_clips_that_are_loading_leave_connections_for_the_next_page(page, url):
    held = []
    page.route("**/clip?*", lambda route: held.append(route))
    page.goto(address(url, "clips"))
    expect(page.locator("video")).to_have_count(11)
    assert TEXT in page.locator("h3").all_text_contents()
    with page.expect_response(re.compile("/grid")):
        pass
    assert 0 < len(held) <= 3
    with page.expect_event("requestfailed"):
        page.click("nav >> text=Episodes")
    expect(page.locator("#count")).to_have_text("8 episodes")
    page.unroute_all(behavior="ignoreErrors")
    page.click("nav >> text=Clips")
    page.click("text=Play all")
    until(
        page, "[...document.querySelectorAll('video')].filter(it => it.currentTime > 0).length >= 8"
    )
    assert page.evaluate(
        "[...document.querySelectorAll('video[src]')].every(it => it.src.startsWith('blob:'))"
    )


@pytest.mark.parametrize("options", [{"video_format": "pt"}, {"video_format": "memmap"}, {}])
def test_raw_and_lossless_clips_play(page, served, tmp_path, options):
    with CSVLogger("run", tmp_path, **options) as logger:
        env = wrap(
            Painted(5, first=3),
            VideoRecorder(logger, "film", **({} if options else {"codec": "mpeg4"})),
        )
        env.rollout(5)
        env.close()
    page.goto(address(served, "clips"))
    assert played(page.locator("video"))[:2] == (3, 0)


def test_a_clip_under_two_outputs_is_shown_once(page, served, tmp_path):
    with MultiLogger([CSVLogger("run", tmp_path), TensorboardLogger("run", tmp_path)]) as logger:
        env = wrap(Painted(5), VideoRecorder(logger, "film"))
        env.rollout(5)
        env.close()
        logger.log_video("by hand", VIDEO, fps=5)
    assert len(list(tmp_path.rglob("*.mp4"))) == 4
    page.goto(address(served, "clips"))
    expect(page.locator(".clip h3")).to_have_text(["by hand", "film"])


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


def test_a_clip_opens_its_own_episode_and_a_distant_step_has_its_own_column(page, served, tmp_path):
    with CSVLogger("one", tmp_path) as logger:
        for first, tag in enumerate(("eval", "train")):
            recorders = VideoRecorder(logger, tag), TensorDictRecorder(logger, tag=tag)
            env = wrap(Painted(5, first=first), *recorders)
            run(env, 10)
            env.close()
    with CSVLogger("two", tmp_path) as logger:
        logger.log_video("train", VIDEO, step=1000, fps=5)
    page.goto(address(served, "clips", tag="train"))
    expect(page.locator(".step-name")).to_have_text(["step 0", "step 1", "step 1,000"])
    page.get_by_role("button", name="#1").click()
    assert at(page, 0) == [(1, 1, 0)] * 2


def test_algorithms_are_not_grouped_as_seeds(page, served, tmp_path):
    for name in ("ppo", "sac", "td3"):
        with CSVLogger(name, tmp_path) as logger:
            logger.log_hparams({"algo": name, "run_name": f"{name}-1"})
            logger.log_scalar("return", 1)
    page.goto(served)
    page.get_by_label("Group seeds").check()
    expect(page.locator(".legend button")).to_have_text(
        [f"algo={name} (1 run)" for name in ("ppo", "sac", "td3")]
    )
