"""Labels are what was typed, on the episode that was meant, however slow the link."""

import pytest
from playwright.sync_api import expect

import recordkit
from tests.support.browser import viewer
from tests.support.page import address, enter, slow_down
from tests.support.painted import Painted, run, wrap


@pytest.fixture
def editing(page, tmp_path):
    """Sixty episodes, whose table is open."""
    env = wrap(Painted(2), recordkit.TensorDictRecorder(tmp_path / "a"))
    run(env, 120)
    env.close()
    with viewer(tmp_path, "--edit") as (url, _):
        page.goto(address(url, "episodes", sort="number"))
        expect(page.locator("#count")).to_have_text("60 episodes")
        yield recordkit.open_recording(tmp_path / "a")


def stored(page, episodes):
    expect(page.locator(".labeller")).to_have_attribute("data-unsent", "0", timeout=120_000)
    return {each.number: each.labels for each in episodes if each.labels}


@pytest.mark.parametrize("is_open", [False, True])
def test_fifty_episodes_are_labelled_ahead_of_a_slow_link(page, editing, is_open):
    slow_down(page, 300)
    page.keyboard.type("j\n" if is_open else "j")
    page.keyboard.type("lwhy=sl")
    page.keyboard.press("Escape")
    page.keyboard.type("lwhy=fell\njlwhy=tilted\n" + "j1j2" * 24)
    wanted = {number: {"why": "tilted" if number % 2 else "fell"} for number in range(50)}
    assert stored(page, editing) == wanted


@pytest.mark.parametrize("latency", [0, 300])
def test_after_escape_a_digit_labels_the_episode_that_was_shown_last(page, editing, latency):
    slow_down(page, latency)
    page.keyboard.type("jlseen\n" + "j" * 48 + "\n")
    page.keyboard.type("JJJ")
    page.keyboard.press("Escape")
    page.keyboard.type("1")
    assert stored(page, editing) == {0: {"seen": True}, 51: {"seen": True}}
    expect(page.locator(".focused a")).to_have_text("#51")
    page.keyboard.type("\nkkk1")
    page.keyboard.press("Escape")
    page.keyboard.type("k\n1")
    assert stored(page, editing).keys() == {0, 47, 48, 51}


def test_a_tenth_label_moves_no_other_digit_and_capitals_work(page, editing):
    page.keyboard.type("J" + "".join(f"L{name}\n" for name in "abcdefghi") + "J1LTenth\nJ129")
    assert stored(page, editing)[2] == {"a": True, "Tenth": True, "i": True}


def test_a_failed_label_is_seen_from_the_end_of_the_table_and_stays(page, editing):
    page.keyboard.type("j" * 50 + "l=1\nlgood\n")
    assert stored(page, editing) == {49: {"good": True}} and page.evaluate("scrollY") > 300
    expect(page.get_by_role("alert")).to_contain_text("The label =1 was not changed")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)


def test_a_running_episodes_tile_keeps_the_focus(page, tmp_path):
    env = wrap(Painted(99), recorder := recordkit.TensorDictRecorder(tmp_path / "a"))
    data = env.reset()
    with viewer(tmp_path, "--edit") as (url, _):
        for count in (1, 2):
            data = env.step_mdp(env.rand_step(data))
            recorder.dump()
            if count == 1:
                page.goto(address(url, "episodes", show="gallery"))
            expect(page.locator(".tile")).to_contain_text(f"{count} step")
            page.keyboard.type("j" if count == 1 else "lseen\n")
        expect(page.locator(".tile")).to_contain_text("seen: true")
        expect(page.locator(".tile")).to_be_focused()
    env.close()


def test_labels_that_need_quotes_are_completed_and_explained(page, editing):
    editing[:2].label(**{"near-miss": True})
    editing[:3].label(why="fell over")
    for typed, completed, count in (
        ("near-mi", "label.`near-miss`", 2),
        ("why = fell ov", "why = 'fell over'", 3),
    ):
        page.get_by_label("Filter").fill("")
        page.get_by_label("Filter").press_sequentially(typed)
        expect(page.get_by_role("listbox").first.get_by_role("option")).to_have_count(1)
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Filter")).to_have_value(completed)
        expect(page.locator("#count")).to_have_text(f"{count} of 60 episodes")
    for typed, advice in (("near-miss", "`near-miss`"), ("why = fell over", "'fell over'")):
        enter(page, "Filter", typed)
        expect(page.get_by_role("alert")).to_contain_text(f"with its quotes: {advice}")
