"""Comparisons, reasons and rates, in headless Chromium."""

import re

import pytest
from playwright.sync_api import expect

import recordkit
from recordkit.viewer import answers
from recordkit.viewer.library import Library
from tests.support.browser import viewer
from tests.support.page import address, enter, hover, point_in, scrolls_sideways


def lean(seen):
    return int(seen[2] > 0)


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    """Two checkpoints under one tag. The later is worse on some starts, and better on most."""
    root = tmp_path_factory.mktemp("evaluated")
    policies = {100: lean, 200: lambda seen: int(seen[2] + seen[3] * (seen[0] > -0.02) > 0)}
    a, b = (
        recordkit.evaluate(policy, "CartPole-v1", root / "run", starts=20, step=step, max_steps=500)
        for step, policy in policies.items()
    )
    with viewer(root) as (url, _):
        yield url, recordkit.compare(a, b)


def shows(page, pair):
    for side, episode in enumerate(pair):
        expect(page.locator(".about").nth(side)).to_contain_text(
            f"#{episode.number}at training step {episode.global_step}"
        )


def check_answer(page, result, pairs):
    expect(page.locator(".summary h2")).to_have_text("step 200 is better than step 100 in return")
    low, high = result.interval
    expect(page.locator(".figures")).to_contain_text(f"{low:+.4g} to {high:+.4g}")
    expect(page.locator("tbody tr")).to_have_count(len(pairs))
    tip = hover(page.locator(".plot"), 0.9 / 20.8, 0.975)
    expect(tip.locator("b")).to_have_text(f"{pairs.differences[0]:g}")
    page.mouse.click(*point_in(page.locator(".plot"), 0.9 / 20.8, 0.975))
    for key, index in (("j", 0), ("j", 1), ("k", 2), ("Escape", 1)):
        shows(page, pairs[index])
        page.keyboard.press(key)
    expect(page.locator(".summary")).to_be_visible()


def test_two_evaluations_give_a_verdict_and_pairs_to_walk(page, evaluated):
    url, result = evaluated
    page.goto(url)
    page.click("nav >> text=Compare")
    check_answer(page, result, result.pairs[result.pairs.differences.argsort(kind="stable")])
    page.click("text=Swap")
    enter(page, "Compare on", "length > 100")
    page.reload()
    expect(page.locator(".summary h2")).to_have_text(
        "step 100 is worse than step 200 in length > 100"
    )
    enter(page, "Filter of A", "step = 200 and seed < 15")
    expect(page.locator(".summary .note")).to_contain_text(["5 of 35 starts have no partner"])
    page.set_viewport_size({"width": 380, "height": 720})
    expect(page.locator(".summary")).to_be_visible()
    page.wait_for_function("() => document.querySelector('.plot canvas').clientWidth < 380")
    assert not scrolls_sideways(page)
    enter(page, "Compare on", "lenght")
    expect(page.get_by_role("alert")).to_contain_text("'length'")
    expect(page.locator(".summary")).to_be_hidden()


def test_the_exported_page_has_the_verdict_and_its_pairs(page, evaluated, tmp_path):
    _, result = evaluated
    pairs = result.pairs[result.pairs.differences.argsort(kind="stable")[:3]]
    page.context.set_offline(True)
    page.goto(recordkit.export(pairs, tmp_path / "pairs.html", size=48).as_uri())
    check_answer(page, result, pairs)
    page.goto(recordkit.export(pairs.b[:2], tmp_path / "two.html", size=48).as_uri())
    page.get_by_label("Compare with").select_option("1")
    shows(page, pairs.b[:2])


def test_next_moves_both_episodes_of_the_same_start(page, evaluated):
    url, result = evaluated
    page.goto(address(url, "episodes", where="step = 100", sort="seed"))
    page.click("tbody tr")
    page.get_by_label("Compare with the same start").select_option("0")
    for pair in result.pairs[:3]:
        shows(page, pair)
        page.keyboard.press("j")


def test_a_filter_has_its_share_and_its_reasons(page, served, tmp_path):
    with recordkit.LoopRecorder(tmp_path, video=False) as recorder:
        for number in range(200):
            is_tilted = number % (2 if number < 100 else 10) == 0
            recorder.reset([number % 7 / 100 + is_tilted])
            recorder.step(0, [0.0], -float(is_tilted), True, False)
    page.goto(address(served, "episodes", where="return < 0"))
    expect(hover(page.locator(".share"), 0.03).locator("b")).to_have_text("50%")
    expect(hover(page.locator(".share"), 0.97).locator(".row")).to_contain_text("10%of 10 episodes")
    page.click("text=What sets these apart?")
    page.reload()
    reason = page.locator(".reason").first
    expect(reason).to_contain_text(re.compile(r"first\(observation\) > .*100% of those it picks"))
    query = reason.locator("code").text_content()
    reason.get_by_role("button").click()
    expect(page.get_by_label("Filter")).to_have_value(query)
    expect(page.locator("#count")).to_have_text("60 of 200 episodes")


def test_a_second_evaluation_is_noticed_b_takes_labels_and_damage_is_named(page, tmp_path):
    def evaluated_at(step):
        return recordkit.evaluate(lean, "CartPole-v1", tmp_path / "run", starts=3, step=step)

    a = evaluated_at(1)
    with viewer(tmp_path, "--edit") as (url, _):
        page.goto(address(url, "compare"))
        expect(page.locator(".empty")).to_contain_text("Choose two evaluations")
        b = evaluated_at(2)
        expect(page.locator("tbody tr")).to_have_count(3)
        page.keyboard.type("jlfell\n")
        expect(page.locator(".about").last).to_contain_text("fell=true")
        assert list(b.labels) == ["fell"] and not a.labels
        page.keyboard.press("Escape")
        shard = evaluated_at(3)[0]._shard.path
        (shard / "header.json").write_text("{")
        expect(page.locator(".summary").get_by_role("alert")).to_contain_text(shard.name)
        expect(page.locator(".summary h2")).to_contain_text("step 2 and step 1")


def test_listing_evaluations_again_opens_only_the_recordings_that_changed(tmp_path, monkeypatch):
    def evaluate(run, step):
        recordkit.evaluate(lean, "CartPole-v1", tmp_path / run, starts=2, step=step)

    def listed():
        return [(entry["title"], entry["step"]) for entry in answers.evaluations(library)]

    def open_and_count(path, **options):
        opened.append(path.relative_to(library.root).parts[0])
        return recordkit.open_recording(path, **options)

    library, opened = Library(tmp_path), []
    monkeypatch.setattr(answers, "open_recording", open_and_count)
    evaluate("b", 1)
    evaluate("a", 2)
    assert listed() == listed() == [("b · eval", 1), ("a · eval", 2)]
    evaluate("b", 3)
    assert listed() == [("b · eval", 1), ("a · eval", 2), ("b · eval", 3)]
    assert opened == ["a", "b", "b"]
