"""The table and the gallery, in headless Chromium."""

import re
import shlex

import numpy as np
import pytest
from playwright.sync_api import expect

import recordkit
from recordkit import open_recording
from tests.support.browser import viewer
from tests.support.page import (
    TEXT,
    address,
    at,
    enter,
    open_episode,
    pixels,
    plot,
    point_in,
    record_arrays,
    record_painted_run,
    scrolls_sideways,
    until,
    values,
)
from tests.support.painted import Painted, read, run, wrap
from tests.support.processes import cli


def column(page, title):
    expect(page.locator("thead")).to_contain_text(title)
    titles = [
        each.split(" ↑")[0].split(" ↓")[0].rstrip("✕")
        for each in page.locator("thead th").all_text_contents()
    ]
    return page.locator(f"tbody td:nth-child({titles.index(title) + 1})")


def test_from_the_folder_to_the_bad_step(page, url):
    page.goto(url)
    page.click("text=Open worst")
    page.click("text=Lowest reward")
    assert sorted(at(page, 170)) == [(1, 0, 168), (1, 0, 170), (1, 0, 170)]
    expect(values(page, "observation")).to_have_text(["1", "0", "170"])
    expect(values(page, "next/reward")).to_have_text("-99,914")
    expect(values(page, "speed")).to_have_class("value alarm")
    expect(page.locator(".values .text:visible").first).to_have_text(TEXT)
    expect(page.locator("figcaption", has_text="each_env1")).to_contain_text(
        "the frame of step 168"
    )
    expect(plot(page, "speed").locator(".mark")).to_have_count(1)
    page.wait_for_url("**step=170*")
    page.reload()
    assert at(page, 170)[0] == (1, 0, 170) and page.title() == "recordkit"


def test_sorting_filtering_and_the_points_of_the_chart(page, url):
    page.goto(url)
    expect(page.locator("#count")).to_have_text("8 episodes")
    page.click("th >> text=Length")
    page.click("th >> text=Length ↑")
    expect(column(page, "Length").first).to_have_text("200")
    expect(column(page, "Pictures")).to_have_text(["stored"] * 8)
    enter(page, "Filter", "lenght>3")
    expect(page.get_by_role("alert")).to_contain_text("'length'")
    expect(page.locator("tbody tr:visible")).to_have_count(0)
    enter(page, "Filter", "env=0 step>=400 end=terminated worker=Main")
    expect(page.locator("#count")).to_have_text("1 of 8 episodes")
    expect(page.locator(".aside .chart")).to_have_attribute("data-range", "399 401")
    page.mouse.click(*point_in(page.locator(".aside"), 0.5))
    assert at(page, 0) == [(0, 5, 0)] * 3


def test_completion_own_columns_success_and_labels(page, folder):
    episodes = open_recording(folder)
    episodes.where("env = 1").label(verdict=TEXT)
    episodes.where("env = 2").label(success=True)
    with viewer(folder) as (url, _):
        page.goto(url)
        page.get_by_label("Filter").press_sequentially("max(xt/obs")
        expect(page.get_by_role("listbox").first.locator("li span:first-child")).to_have_text(
            ["next/observation"]
        )
        page.keyboard.press("Tab")
        page.keyboard.type("[2]) >= 3")
        page.keyboard.press("Enter")
        expect(page.locator("#count")).to_have_text("5 of 11 episodes")
        enter(page, "Sort by", "-sum(next/observation[2])")
        expect(page.locator("thead th").last).to_contain_text("sum(next")
        expect(column(page, "sum(next/observation[2])")).to_have_text(["15", "15", "6", "6", "6"])
        expect(column(page, "verdict")).to_have_text(["", "", *[TEXT] * 3])
        expect(column(page, "Success")).to_have_text(["yes", "yes", "", "", ""])
        enter(page, "Add a column", "last(next/reward)")
        expect(page.locator("thead")).to_contain_text("last(next/reward)")
        expect(column(page, "last(next/reward)")).to_have_text(["4.5", "4.5", "2.5", "2.5", "2.5"])
        enter(page, "Add a column", "max(next/rewad)")
        expect(page.get_by_role("alert")).to_contain_text("The nearest is 'next/reward'")
        page.get_by_label("Remove the column max(next/rewad)").click()
        expect(page.get_by_role("alert")).to_have_count(0)
        expect(page.locator("tbody tr")).to_have_count(5)


@pytest.mark.parametrize(
    ("state", "step"),
    [
        ({"where": "max(next/observation[step]) > 120"}, 121),
        ({"where": "max(observation[step]) > 150 or min(-observation[step]) < -30"}, 31),
        ({"where": "env = 1 and nonfinite(next/speed)"}, 170),
        ({"sort": "min(next/reward)"}, 170),
        ({"where": "length = 200"}, 0),
    ],
)
def test_an_episode_opens_at_the_step_that_the_query_is_about(page, url, state, step):
    page.goto(address(url, "episodes", **state))
    page.click("tbody tr:has-text('200')")
    assert at(page, step)[0] == (1, 0, step)


def test_the_gallery_has_each_last_frame_and_keys_walk_the_selection(page, url):
    page.goto(address(url, "episodes", where="env=0 number>=3", sort="-number"))
    page.click("text=Gallery")
    expect(page.locator(".tile canvas")).to_have_count(3)
    assert [read(pixels(it)) for it in page.locator(".tile canvas").all()] == [
        (0, number, 40) for number in (5, 4, 3)
    ]
    for key in ("j", "j", "Enter"):
        page.keyboard.press(key)
    for number, key in ((4, "n"), (3, "n"), (3, "p"), (4, "p"), (5, "Escape")):
        expect(page.locator("h2")).to_have_text(f"a #{number}")
        expect(page.locator(".tools")).to_contain_text(f"{6 - number} of 3")
        assert at(page, 0)[0] == (0, number, 0)
        page.keyboard.press(key)
    expect(page.locator(".tile")).to_have_count(3)


def test_labelling_from_the_keyboard_and_the_command_that_exports_them(page, tmp_path):
    episodes = record_painted_run(tmp_path / "it's $HOME")
    with viewer(tmp_path, "--edit") as (url, _):
        page.goto(address(url, "episodes", where="env=0 and label.why != slipped", sort="number"))
        page.click("tbody tr")
        expect(page.locator(".tools")).to_contain_text("1 of 6")
        page.keyboard.type("lwhy=slipped\n")
        expect(page.locator(".side .chip", has_text="why=slipped")).to_be_visible()
        # The label has taken it out of the selection, and the next one is still the next.
        page.keyboard.press("n")
        expect(page.locator("h2")).to_have_text("a #1")
        for count in (1, 0, 1):
            page.keyboard.press("1")
            expect(page.locator(".about .chip")).to_have_count(count)
        page.keyboard.press("Escape")
        expect(page.locator("#count")).to_have_text("4 of 8 episodes")
        page.keyboard.type("jjlscore=2\n")
        expect(page.locator("thead")).to_contain_text("score")
        labelled = {each.number: each.labels for each in episodes if each.labels}
        assert labelled == {0: {"why": "slipped"}, 1: {"why": "slipped"}, 3: {"score": 2}}

        enter(page, "Filter", "why = 'slipped'")
        expect(page.locator("#count")).to_have_text("2 of 8 episodes")
        page.click("text=Export…")
        command = shlex.split(page.locator("main code").text_content())
    assert command[:2] == ["recordkit", "export"]
    assert "Wrote 2 episode(s)" in cli(*command[1:], cwd=tmp_path).stdout


def test_without_edit_no_key_labels(page, url, root, painted):
    open_episode(page, url, root, painted[0])
    at(page, 0)
    expect(page.get_by_label("Label", exact=True)).to_have_count(0)
    status = page.evaluate(
        "id => fetch(`label?rec=a/episodes/episodes&id=${id}&set=a=1&${location.search.slice(1)}`, {method: 'POST'}).then(r => r.status)",
        painted[0].id,
    )
    assert status == 403 and not painted[0].labels


def test_a_filter_that_is_typed_and_then_a_click(page, url):
    page.goto(url)
    expect(page.locator("#count")).to_have_text("8 episodes")
    page.get_by_label("Filter").fill("env=0 number=3")
    page.click("text=Open worst")
    assert at(page, 0)[0] == (0, 3, 0)
    page.go_back()
    page.get_by_label("Filter").fill("env=1")
    # The filter's answer arrives between the press and the release.
    page.locator("th >> text=Length").hover()
    with page.expect_response(re.compile("where=env%3D1")):
        page.mouse.down()
    page.mouse.up()
    expect(column(page, "Length")).to_have_text(["40", "200"])
    expect(page.locator("th[aria-sort]")).to_have_text("Length ↑")


def test_back_during_playback_returns_to_the_table(page, url):
    table = address(url, "episodes", rec="a/episodes/episodes", where="length=200")
    page.goto(table)
    page.click("tbody tr")
    at(page, 0)
    page.click("text=Play")
    until(page, "position.dataset.at > 5")
    page.go_back()
    for _ in range(2):  # By the second time that it is asked for, the player's timers have run out.
        with page.expect_response(re.compile("/episodes")):
            pass
    assert page.url == table
    page.go_forward()
    expect(page.locator("h2")).to_have_text("a #0")


def test_moving_between_pages_keeps_the_choices_the_scroll_and_the_focus(page, served, tmp_path):
    for name in ("first", "second"):
        with recordkit.CSVLogger(name, tmp_path) as logger:
            logger.log_scalar("loss", 1)
            run(wrap(Painted(2), recordkit.TensorDictRecorder(logger)), 120)
    page.goto(served)
    page.get_by_label("Recording").select_option("second/episodes/episodes")
    enter(page, "Filter", "number > 4")
    expect(page.locator("#count")).to_have_text("55 of 60 episodes")
    expect(page.get_by_label("Filter")).to_be_focused()
    link = page.get_by_role("link", name="#15", exact=True)
    link.focus()
    scrolled = page.evaluate("scrollY")
    assert scrolled > 300
    page.keyboard.press("Enter")
    assert at(page, 0) == [(0, 15, 0)]
    page.go_back()
    expect(link).to_be_focused()
    assert page.evaluate("scrollY") == scrolled

    page.click("nav >> text=Curves")
    page.get_by_label("first", exact=True).uncheck()
    page.get_by_label("Filter").fill("los")
    page.click("nav >> text=Clips")
    expect(page.get_by_label("first", exact=True)).not_to_be_checked()
    page.click("nav >> text=Episodes")
    expect(page.get_by_label("Recording")).to_have_value("second/episodes/episodes")
    expect(page.get_by_label("Filter")).to_have_value("number > 4")
    page.click("nav >> text=Curves")
    expect(page.get_by_label("Filter")).to_have_value("los")
    expect(page.get_by_label("first", exact=True)).not_to_be_checked()


def test_what_a_user_may_type(page, served, tmp_path):
    long = "x" * 200
    with recordkit.CSVLogger("run", tmp_path) as logger:
        recorders = (
            recordkit.TensorDictRecorder(logger),
            recordkit.VideoRecorder(logger, long, when=recordkit.Every.episodes(400)),
        )
        env = wrap(Painted(2), *recorders)
        run(env, 1100)
        env.close()
        logger.log_scalar(long, 1)
        logger.log_str(long, long)
    (tmp_path / "run").rename(tmp_path / long)
    open_recording(tmp_path / long / "episodes/episodes").label(**{long: long})
    page.goto(address(served, "episodes", where="Return<10 step>1,000"))
    expect(page.locator("#count")).to_have_text("49 of 550 episodes")
    page.goto(address(served, "episodes", page=99))
    expect(page.locator(".pager")).to_contain_text("Page 11 of 11")
    expect(page.locator("tbody tr")).to_have_count(50)
    for width in (1280, 380):
        page.set_viewport_size({"width": width, "height": 720})
        for click, seen in (
            ("nav >> text=Episodes", "tbody tr"),
            ("tbody tr a", ".values .value:visible"),
            ("nav >> text=Curves", ".plot"),
            ("nav >> text=Clips", "video"),
            ("nav >> text=Media", "pre"),
        ):
            page.click(click)
            page.wait_for_selector(seen)
            assert not scrolls_sideways(page), (width, click)
    refused = cli("view", tmp_path, "--port", 99999)
    assert (
        refused.returncode == 2 and "65535" in refused.stderr and "Traceback" not in refused.stderr
    )


def test_themes_switch_and_stay(page, url):
    page.goto(url)
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
    page.click("#theme")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 22, 26)")


def test_a_label_that_takes_an_episode_out_of_the_table_keeps_the_place(page, tmp_path):
    episodes = record_painted_run(tmp_path)
    episodes.where("env=1 number=0").label(seen=False, why="constructor")
    with viewer(tmp_path, "--edit", "--camera", "each_env0") as (url, _):
        state = {"where": "not label.seen", "sort": "number", "columns": "label.seen"}
        page.goto(address(url, "episodes", **state))
        expect(column(page, "why")).to_contain_text(["constructor"])
        expect(column(page, "label.seen")).to_have_text(["", "false", *[""] * 6])
        assert "--camera=each_env0" in page.locator("main code").text_content()
        page.keyboard.type("jjjjjlseen\n")
        expect(page.locator("#count")).to_have_text("7 of 8 episodes")
        page.keyboard.type("j1")
        expect(page.locator("#count")).to_have_text("6 of 8 episodes")
    assert [each.number for each in episodes.where("label.seen")] == [2, 3]


def test_quick_presses_all_count_and_comparing_keeps_the_selection(page, url):
    page.goto(address(url, "episodes", where="env=0", sort="number"))
    held = []
    page.route("**/neighbours?*", lambda route: held.append(route), times=1)
    with page.expect_request(re.compile("/neighbours")):
        page.click("tbody tr")
    at(page, 0)
    page.keyboard.type("jjjjk")
    held[0].continue_()
    expect(page.locator("h2")).to_have_text("a #3")
    page.click("text=Compare…")
    page.click("tbody tr")
    page.click("text=Stop comparing")
    expect(page.locator(".tools")).to_contain_text("4 of 6")
    page.click("nav >> text=Episodes")
    expect(page.get_by_label("Filter")).to_have_value("env=0")
    expect(page.locator(".note")).to_have_count(0)


def test_a_reload_shows_the_same_recording_after_another_has_appeared(page, served, tmp_path):
    record_arrays(tmp_path / "m", {"x": np.zeros((4, 1))})
    page.goto(served)
    expect(column(page, "Length")).to_have_text(["3"])
    record_arrays(tmp_path / "a", {"x": np.zeros((9, 1))})
    page.reload()
    expect(page.get_by_label("Recording").locator("option")).to_have_count(2)
    expect(column(page, "Length")).to_have_text(["3"])


def test_sorting_is_arithmetic_and_the_command_exports_what_is_shown(page, url, tmp_path):
    page.goto(address(url, "episodes", where="number < 2", sort="-number + length"))
    expect(column(page, "-number + length")).to_have_text(["39", "39", "40", "200"])
    page.click("th >> text=-number + length")
    expect(column(page, "-number + length")).to_have_text(["200", "40", "39", "39"])
    page.click("text=Export…")
    page.get_by_label("Format").select_option("hdf5")
    expect(page.locator("main code")).to_contain_text("episodes.hdf5")
    assert (
        cli(*shlex.split(page.locator("main code").text_content())[1:], cwd=tmp_path).returncode
        == 0
    )
    exported = recordkit.import_dataset(tmp_path / "episodes.hdf5", tmp_path / "again")
    firsts = [tuple(each["observation"][0][:2]) for each in exported]
    assert firsts[:2] == [(1, 0), (0, 0)] and len(firsts) == 4
    enter(page, "Filter", "lenght > 3")
    expect(page.get_by_role("alert")).to_be_visible()
    expect(page.locator("main code")).to_be_hidden()


def test_tiles_that_were_loading_when_the_server_went_recover(page, url):
    page.route("**/frames?*", lambda route: route.abort("connectionreset"), times=3)
    page.goto(address(url, "episodes", show="gallery"))
    expect(page.locator(".tile canvas")).to_have_count(8)
