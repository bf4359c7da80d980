"""Every number on the pages of runs is one that was logged, and all damage is named."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from torchrl.record import CSVLogger as TorchRLLogger

from recordkit import CSVLogger, TensorboardLogger, VideoRecorder, open_run
from recordkit.analysis.charts import plot_scalars
from recordkit.viewer import curves
from tests.support.browser import fetch, viewer
from tests.support.page import (
    address,
    drag,
    drawn,
    hover,
    pixels,
    played,
    plot,
    shown_range,
    write_curve,
)
from tests.support.painted import VIDEO, Painted, run, wrap


def cut(path, count):
    path.write_bytes(path.read_bytes()[:-count])


def resumed(folder, kind, stride):
    """It logs 10 up to step 40,000, and then 2 from step 20,000 on."""
    for value, steps in ((10.25, range(0, 40_000, stride)), (2.25, range(20_000, 60_000, stride))):
        logger = kind("run", str(folder))
        for step in steps:
            logger.log_scalar("loss", value, step)
        logger.close() if kind is not TorchRLLogger else logger.experiment.__del__()


@pytest.mark.parametrize(
    ("kind", "stride"),
    [(CSVLogger, 10), (CSVLogger, 1), (TensorboardLogger, 10), (TorchRLLogger, 1)],
)
def test_each_attempt_of_a_resumed_run_is_its_own_line(page, served, tmp_path, kind, stride):
    resumed(tmp_path, kind, stride)
    page.goto(served)
    chart = drawn(page, "loss")
    ink = pixels(chart.locator("canvas"))[..., 3]
    assert ink[:12].any() and ink[-12:].any() and not ink[12:-12].any()
    assert ink[:12, ink.shape[1] // 2].max() < ink[:12, ink.shape[1] // 5].max() / 2, "it is pale"
    tip = hover(chart, 0.5)
    expect(tip.locator(".row span")).to_have_text(["run, attempt 1", "run, attempt 2"])
    expect(tip.locator("b")).to_have_text(["10.25", "2.25"])
    page.goto(address(served, "curves", group="*"))
    expect(chart.locator(".legend")).to_contain_text("all runs")
    assert not pixels(drawn(page, "loss").locator("canvas"))[12:-12, :, 3].any(0).mean() > 0.02
    lines = plot_scalars(tmp_path / "run").axes[0].lines
    curves = [set(line.get_ydata()) for line in lines if len(line.get_ydata()) > 2]
    assert {frozenset(each) for each in curves} == {frozenset([10.25]), frozenset([2.25])}


def test_hovering_gives_logged_values_each_with_its_step(page, served, tmp_path):
    write_curve(tmp_path / "a", "loss", [0, 1000, 2000], [1, 2, 3])
    write_curve(tmp_path / "b", "loss", [0, 1100, 2000], [4, 5, 6])
    write_curve(tmp_path / "c", "loss", range(2000), np.where(np.arange(2000) == 1002, 1000, 1))
    page.goto(served)
    tip = hover(drawn(page, "loss"), 0.501, 0.02)
    expect(tip).to_have_text(
        "a2step 1,000b5step 1,100"
        "c200.8mean of 5 values in steps 1,000 to 1,004 lowest 1 at 1,000, highest 1,000 at 1,002"
    )
    expect(plot(page, "loss").locator(".remark")).to_have_text("smoothed")


def test_cut_files_are_named_and_the_rest_is_shown(page, served, tmp_path):
    with CSVLogger("own", tmp_path) as logger:
        for step in range(3):
            logger.log_scalar("short", 8.5e-5, step)
            logger.log_histogram("weights", np.arange(9.0), step)
            logger.log_image(
                "map", np.random.default_rng(0).integers(0, 255, (9, 9, 3), "u1"), step
            )
    write_curve(tmp_path / "own", "long", range(70_000), [8.5e-5] * 70_000)
    with TensorboardLogger("board", tmp_path) as logger:
        for step in range(3):
            logger.log_scalar("event", step, step)
    own = open_run(tmp_path / "own")
    for path in (
        *(own.files(name)[0] for name in ("short", "long")),
        own.files("weights", "histograms")[0],
        *tmp_path.glob("board/*tfevents*"),
    ):
        cut(path, 5)
    cut(own.files("map", "images")[-1], 90)
    shutil.rmtree(tmp_path / "board/scalars")
    page.goto(served)
    for name, file in (("short", "short.csv"), ("long", "long.csv"), ("event", "tfevents")):
        expect(drawn(page, name).get_by_role("alert")).to_contain_text(file)
    expect(hover(plot(page, "short"), 0.98).locator(".row")).to_have_text("own8.5e-5step 1")
    page.click("nav >> text=Media")
    for name, file in (("weights", "weights.jsonl"), ("map", ".png")):
        expect(page.locator(".media", has_text=name).get_by_role("alert").first).to_contain_text(
            file
        )
    expect(page.locator(".media canvas")).to_be_visible()
    page.click("nav >> text=Curves")
    shutil.rmtree(tmp_path / "board")
    expect(page.get_by_role("alert").filter(has_text="There is no run at")).to_contain_text("board")
    expect(page.locator(".plot h3")).to_have_text(["long", "short"])


def test_clips_of_tensors_that_are_cut_float_or_several(page, served, tmp_path):
    (folder := tmp_path / "run/videos").mkdir(parents=True)
    video = torch.as_tensor(VIDEO)
    for name, tensor in (("cut", video), ("float", video / 255), ("two", torch.cat([video] * 2))):
        torch.save(tensor, folder / f"{name}_0.pt")
    cut(folder / "cut_0.pt", 99)
    page.goto(address(served, "clips"))
    expect(page.get_by_role("alert")).to_contain_text(["cut_0.pt is damaged", "holds float32"])
    expect(page.locator("video")).to_have_js_property("videoWidth", 2 * VIDEO.shape[-1])


def test_seeds_are_grouped_by_what_was_varied_in_torchrls_runs(page, served, tmp_path):
    def add(algo, rate, seed):
        name = f"a_long_name_of_a_sweep_{algo}_{rate}_on_the_big_machine_{seed}_x"
        logger = TorchRLLogger(name, str(tmp_path))
        logger.log_hparams(
            {
                "algo": algo,
                "optim": {"lr": rate, "seed": seed},
                "job_id": hash(name),
                "logdir": f"/runs/{rate}{algo}{seed}",
            }
        )
        logger.log_scalar("return", rate, 0)
        logger.experiment.__del__()

    for rate in (1, 2):
        for seed in (7, 8):
            add("ppo", rate, seed)
    page.goto(served)
    expect(page.locator(".run-list label")).to_have_text(
        ["…1_…7_…", "…1_…8_…", "…2_…7_…", "…2_…8_…"]
    )
    page.get_by_label("Group seeds").check()
    legend = page.locator(".legend button")
    expect(legend).to_have_text(["optim.lr=1 (2 runs)", "optim.lr=2 (2 runs)"])
    add("sac", 1, 7)
    expect(legend).to_have_count(3)
    expect(legend.last).to_have_text("algo=sac, optim.lr=1 (1 run)")
    colours = "all => all.map(it => it.style.background)"
    first, second, third = legend.locator("i").evaluate_all(colours)
    for place in (".run-list i", ".hparams i"):
        assert page.locator(place).evaluate_all(colours) == [first, first, second, second, third]


def test_a_clip_name_that_hides_every_clip_is_shown(page, served, tmp_path):
    for name in ("one", "two"):
        with CSVLogger(name, tmp_path) as logger:
            logger.log_video(f"of {name}", VIDEO, fps=5)
    page.goto(address(served, "clips", tag="of one"))
    page.get_by_label("one", exact=True).uncheck()
    expect(page.locator(".empty")).to_contain_text("no clip called of one")
    expect(page.get_by_label("Name", exact=True)).to_have_value("of one")
    page.get_by_label("Name", exact=True).select_option("")
    assert played(page.locator("video"))[:2] == (0, 0)


def test_an_unfinished_clip_is_under_its_own_step(page, served, tmp_path):
    with CSVLogger("two", tmp_path) as logger:
        logger.log_video("film", VIDEO, step=2, fps=5)
    with CSVLogger("one", tmp_path, video_format="memmap") as logger:
        logger.log_video("other", VIDEO, step=900, fps=5)
        env = wrap(Painted(300), VideoRecorder(logger, "film"))
        run(env, 850)
        page.goto(address(served, "clips", tag="film"))
        expect(page.locator(".clip", has_text="unfinished")).to_contain_text("training step 600")
        expect(page.locator(".step-name")).to_have_text(["step 0", "step 1", "step 2"])
        env.close()


def test_the_url_holds_zooms_hidden_lines_filters_and_the_runs_of_many(page, served, tmp_path):
    for index in range(25):
        write_curve(tmp_path / f"run{index:02}", "loss", range(100), range(index, index + 100))
    with CSVLogger("run00", tmp_path) as logger:
        for step in range(3):
            logger.log_str("note", f"text {step}", step)
        logger.log_str("other", "")
    page.goto(served)
    expect(page.locator(".note")).to_contain_text("20 of 25 runs are shown")
    write_curve(tmp_path / "a first one", "loss", [0], [0])
    page.reload()
    expect(page.locator(".note")).to_contain_text("20 of 26 runs")
    expect(page.get_by_label("a first one")).not_to_be_checked()

    page.goto(address(served, "curves", runs="run00\nrun01"))
    expect(page.locator(".legend button")).to_have_count(2)
    drag(drawn(page, "loss"), 0.25, 0.5)
    page.wait_for_url(re.compile("zoom"))
    page.locator(".legend button").first.click()
    before = shown_range(drawn(page, "loss"))
    page.reload()
    assert shown_range(drawn(page, "loss")) == before == pytest.approx([24, 49.5], abs=1)
    expect(page.locator(".legend button").first).to_have_attribute("aria-pressed", "false")

    page.click("nav >> text=Media")
    page.get_by_label("Step of note").fill("1")
    page.get_by_label("Filter").fill("no")
    page.reload()
    expect(page.locator("pre")).to_have_text(["text 1"])


def test_a_long_curve_is_read_once_and_again_only_if_it_is_edited(page, tmp_path, monkeypatch):
    write_curve(tmp_path, "loss", range(100_000), [1] * 100_000)
    path = tmp_path / "scalars/loss.csv"
    with viewer(tmp_path) as (url, _):
        page.goto(url)
        drawn(page, "loss")
        page.goto("about:blank")
    assert curves.LongFile(path).unread_bytes == 0

    def highest():
        (file := curves.LongFile(path)).catch_up()
        return file.attempts((0, 1e9), [])[0]["high"].max()

    path.write_bytes(path.read_bytes().replace(b"\n500,1.0", b"\n500,7.0"))
    assert highest() == 7
    with path.open("a") as file:
        file.write("100000,9.0\n")
    assert curves.LongFile(path).unread_bytes == 11 and highest() == 9


def test_a_long_curve_with_a_damaged_row_is_not_sampled_again_and_again(served, tmp_path):
    write_curve(tmp_path, "loss", range(70_000), [1] * 70_000)
    path = tmp_path / "scalars/loss.csv"
    path.write_bytes(path.read_bytes().replace(b"\n500,1.0", b"\n" + bytes(7)))
    for sample in ("", "1"):
        [found] = json.loads(fetch(served, f"/trends?runs=.&name=loss&sample={sample}")[1])
        assert "isSample" not in found and "loss.csv is damaged" in found["problems"][0]
