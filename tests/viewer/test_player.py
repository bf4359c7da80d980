"""An episode's page, in headless Chromium."""

import re

import gymnasium
import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from torchrl.envs import VmasEnv

import recordkit
from recordkit.gym import RecordEpisodes
from tests.support.episodes import Edit
from tests.support.page import (
    WATCH,
    at,
    block,
    drag,
    hover,
    open_episode,
    pixels,
    plot,
    point_in,
    record_arrays,
    shown_range,
    until,
    values,
    wait_for_step,
)
from tests.support.painted import Painted, Rendered, wrap
from tests.support.playing import episodes_of, play, recorded


def test_picture_cursor_and_values_agree_however_one_moves(page, url, root, painted):
    open_episode(page, url, root, painted.worst())
    assert at(page, 0) == [(1, 0, 0)] * 3
    moves = ("ArrowRight", 1), ("Shift+ArrowRight", 11), ("End", 200), ("ArrowLeft", 199)
    for key, step in moves:
        page.keyboard.press(key)
        skipped = step if step == 200 else step - step % 3
        assert sorted(at(page, step)) == [(1, 0, skipped), (1, 0, step), (1, 0, step)]
        seen = values(page, "next/observation" if step == 200 else "observation")
        expect(seen).to_have_text(["1", "0", str(step)])
    page.get_by_label("Step", exact=True).fill("121")
    assert sorted(at(page, 121)) == [(1, 0, 120), (1, 0, 121), (1, 0, 121)]
    page.mouse.click(*point_in(plot(page, "next/reward"), 0.25))
    assert at(page, 50)[0] == (1, 0, 50)


def test_playback_loops_in_step_with_few_requests(page, url, root, painted):
    open_episode(page, url, root, painted.worst())
    at(page, 0)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.evaluate(WATCH)
    page.get_by_label("Speed", exact=True).select_option("2")
    page.click("text=Play")
    until(page, "seen.some(([step], index) => index && step < seen[index - 1][0])")
    until(page, "seen.length > 20")  # A busy machine passes over more steps in each round.
    page.get_by_label("Loop").uncheck()
    page.get_by_label("Speed", exact=True).select_option("16")
    expect(page.get_by_role("button", name="Play")).to_be_visible()
    assert at(page, 200) == [(1, 0, 200)] * 3
    seen = page.evaluate("seen")
    assert all(step == picture == value for step, picture, value in seen)
    for_steps = [
        each for each in requests if re.search(r"/(frames|numbers|texts|picture|values)\?", each)
    ]
    assert len(for_steps) < 50, "three cameras and 200 steps, twice"


def nan_at_step_12(data, step):
    data["speed"] = torch.tensor(torch.nan if step == 12 else float(step))


@pytest.mark.parametrize("base", [Painted, Rendered])
def test_a_thinned_episode_shows_one_step_and_compares_by_step(page, served, tmp_path, base):
    for name, skip in (("thinned", 4), ("whole", 1)):
        with recordkit.CSVLogger(name, tmp_path) as logger:
            films = [recordkit.VideoRecorder(logger, "film")] * (base is Rendered)
            env = wrap(
                base(30),
                Edit(nan_at_step_12),
                *films,
                recordkit.TensorDictRecorder(logger, skip=skip),
            )
            torch.manual_seed(0)
            env.rollout(30)
            env.close()
    thinned, whole = (episodes_of(tmp_path / name, "episodes")[0] for name in ("thinned", "whole"))
    open_episode(page, served, tmp_path, thinned)
    page.click("text=First non-finite")
    assert at(page, 12) == [(0, 0, 12)]
    expect(page.locator(".headline b")).to_have_text("Step 12")
    expect(page.locator(".headline")).to_contain_text("return 39")
    expect(values(page, "observation")).to_have_text(["0", "0", "12"])
    expect(values(page, "speed")).to_have_text("NaN")
    page.keyboard.press("ArrowRight")
    assert at(page, 16) == [(0, 0, 16)]
    open_episode(
        page, served, tmp_path, thinned, rec2="whole/episodes/episodes", id2=whole.id, step=20
    )
    assert at(page, 20) == [(0, 0, 20)] * 2
    expect(page.locator(".tools")).to_contain_text("the same in every step")


def test_the_reward_of_a_step_is_the_one_in_its_caption(page, url, root, painted):
    episode = painted.worst()
    open_episode(page, url, root, episode, step=13)
    at(page, 13)
    # An overlay's caption at step 13 has the reward of the 13th action, which is 13 / 2 + 1.
    expect(page.locator(".headline")).to_have_text("Step 13reached with reward 7.5, return 58.5")
    result = page.locator("section", has_text="On reaching step 13")
    expect(result.locator("[data-key='next/reward'] .value")).to_have_text("7.5")


@pytest.mark.parametrize(("size", "step", "entry"), [(3, 0, 1), (1080, 5, 1079), (350, 5, 348)])
def test_a_nan_is_found_with_its_key_and_index(page, served, tmp_path, size, step, entry):
    wide = np.random.default_rng(0).normal(size=(9, size)).astype(np.float32)
    wide[step, entry] = np.nan
    open_episode(page, served, tmp_path, record_arrays(tmp_path / "run", {"wide": wide}), step=2)
    key = "next/wide" if step else "wide"
    expect(page.locator(".faults")).to_have_text(f"Non-finite: {key}[{entry}] at step {step}")
    page.click("text=First non-finite")
    wait_for_step(page, step)
    expect(block(page, "wide").locator(".pair:has(.alarm)")).to_have_text(f"{entry}NaN")
    expect(block(page, "wide").locator(".alarm")).to_be_in_viewport()


def test_every_dimension_can_be_plotted_combined_hidden_and_hovered(page, served, tmp_path):
    steps = np.arange(101, dtype=np.float32)[:, None]
    joints = [f"joint {index}" for index in range(350)]
    observations = {
        "pose": 1000 * np.arange(350, dtype=np.float32) + steps,
        "near": (steps % 50 > 40),
    }
    episode = record_arrays(tmp_path / "run", observations, names={"pose": joints})
    open_episode(page, served, tmp_path, episode)
    expect(hover(plot(page, "pose"), 0.5, 0.999)).to_have_text("step 50pose[joint 349]349,050")
    flags = page.locator(".plot", has_text="next/near")
    row = flags.locator(".labels .y").all_text_contents().index("near")
    expect(hover(flags, 0.45, (row + 0.5) / flags.locator(".labels .y").count())).to_contain_text(
        "true"
    )
    lane = pixels(flags.locator("canvas"))[16 * row + 4, :, 3]
    assert [lane[int(len(lane) * share)] == 255 for share in (0.2, 0.45, 0.7, 0.95)] == [
        False,
        True,
        False,
        True,
    ]

    page.click("text=Add a plot")
    for sought, name in (("joint 348", "pose[joint 348]"), ("reward", "next/reward")):
        page.get_by_label("Find a series").fill(sought)
        page.get_by_role("checkbox", name=name, exact=True).check()
    page.get_by_role("button", name="Done", exact=True).click()
    page.reload()
    own = plot(page, "pose[joint 348], next/reward")
    expect(hover(own, 0.25).locator(".row")).to_have_text(["pose[joint 348]348,025", "reward24"])
    own.get_by_role("button", name="pose[joint 348]", exact=True).click()
    expect(own.locator(".labels .y").last).to_have_text(re.compile(r"^\d\d$"))
    expect(hover(own, 0.3).locator(".row")).to_have_text(["reward29"])

    drag(own, 0.2, 0.4)
    other = plot(page, "pose")
    expect(other.locator(".chart")).not_to_have_attribute("data-range", "0 100")
    assert shown_range(other) == pytest.approx([20, 40], abs=0.5)
    page.keyboard.down("Shift")
    drag(own, 0.75, 0.25)
    page.keyboard.up("Shift")
    until(
        page,
        "[...document.querySelectorAll('.chart')].every(it => it.dataset.range.split(' ')[0] > 29)",
    )
    assert shown_range(other) == pytest.approx([30, 50], abs=1)
    page.click("text=Zoom out")
    expect(other.locator(".chart")).to_have_attribute("data-range", "0 100")


def test_eight_agents_have_a_row_each_with_the_index_of_a_one_hot_action(page, served, tmp_path):
    base = VmasEnv(
        "navigation", num_envs=1, n_agents=8, continuous_actions=False, categorical_actions=False
    )
    env = wrap(base, recordkit.TensorDictRecorder(tmp_path / "run"))
    rollout = env.rollout(5)[0]
    env.close()
    open_episode(page, served, tmp_path, recordkit.open_recording(tmp_path / "run")[0], step=3)
    chosen = rollout["agents", "action"][3].argmax(-1).tolist()
    expect(block(page, "agents/action").locator("tr:has(td)")).to_have_text(
        [f"agent_{agent}{index}" for agent, index in enumerate(chosen)]
    )
    expect(hover(plot(page, "agents/action"), 0.6, 0.95)).to_contain_text(
        f"agents/action[agent_7]{chosen[7]}"
    )
    block(page, "agents/observation").locator("summary").click()
    last = values(page, "agents/observation").nth(8 * 18 - 15)
    expect(last).not_to_be_empty()
    assert float(last.text_content()) == pytest.approx(
        rollout["agents", "observation"][3, 7, 3].item(), rel=1e-3
    )
    expect(page.locator(".side")).to_contain_text("agents/reward per agent")
    expect(plot(page, "next/agents/reward").locator(".legend button")).to_have_text(
        [f"agent_{it}" for it in range(8)]
    )


def test_a_choice_has_its_meaning_and_probabilities_and_reward_terms_have_bars(
    page, served, tmp_path
):
    class Terms(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"reward_alive": 2.0, "reward_effort": -1.0}

    options = {
        "names": {"action": ["left", "right"]},
        "info_keys": ["reward_alive", "reward_effort"],
    }
    env = recordkit.record(
        Terms(gymnasium.make("CartPole-v1")), tmp_path / "run", video=False, **options
    )
    env.reset(seed=0)
    for action in (0, 1, 0):
        recordkit.annotate(env, probs=np.array([0.25, 0.75]))
        env.step(action)
    env.close()
    open_episode(page, served, tmp_path, episodes_of(tmp_path / "run")[0], step=1)
    expect(values(page, "action")).to_have_text("1 right")
    expect(plot(page, "action").locator(".legend > span")).to_have_text(["0 left", "1 right"])
    widths = "bars => bars.map(bar => bar.style.width)"
    expect(block(page, "probs").locator(".meters")).to_have_text("left0.25right0.75")
    assert block(page, "probs").locator(".meter i").evaluate_all(widths) == ["25%", "75%"]
    expect(block(page, "next/reward_alive")).to_have_text("reward_alive2reward_effort-1")
    assert block(page, "next/reward_alive").locator(".meter i").evaluate_all(widths) == [
        "100%",
        "50%",
    ]
    terms = plot(page, "next/reward_alive, next/reward_effort")
    expect(hover(terms, 0.4).locator(".row")).to_have_text(["reward_alive2", "reward_effort-1"])


def test_comparing_with_the_same_start_fits_one_screen(page, served, tmp_path):
    for name, turn in (("early", 99), ("late", 4)):
        env = recordkit.record(
            gymnasium.make("CartPole-v1", render_mode="rgb_array"), tmp_path / name, when=None
        )
        for seed in (1, 2)[:: 1 if name == "early" else -1]:
            env.reset(seed=seed)
            for step in range(7):
                env.step((step + (step >= turn)) % 2)
        env.close()
    open_episode(page, served, tmp_path, episodes_of(tmp_path / "early")[0])
    offers = page.get_by_label("Compare with the same start")
    expect(offers.locator("option").nth(1)).to_have_text("late #1, training step 7, return 7")
    expect(offers.locator("option")).to_have_count(2)
    offers.select_option("0")
    expect(page.locator(".about > .bar")).to_have_text(
        ["Aearly #0at training step 0", "Blate #1at training step 7"]
    )
    page.click("text=They first differ at step 4, in action")
    wait_for_step(page, 4)
    expect(values(page, "action")).to_have_text(["0", "1"])
    together = [page.locator("figure canvas"), values(page, "action"), page.locator(".plot").first]
    for each in (one for many in together for one in many.all()):
        expect(each).to_be_in_viewport(ratio=1)
    expect(plot(page, "next/reward").locator(".legend button")).to_have_text(["A", "B"])


def test_comparing_with_any_episode(page, url, root, painted):
    open_episode(page, url, root, painted.where("env=0 number=5")[0])
    page.click("text=Compare…")
    page.click("text=Open worst")
    expect(page.locator(".side")).to_have_count(2)
    page.get_by_label("Step", exact=True).fill("60")
    assert at(page, 60) == [(0, 5, 40)] * 3 + [(1, 0, 60)] * 3
    expect(page.locator(".tools")).to_contain_text("They first differ at step 0")
    page.click("text=Stop comparing")
    assert at(page, 40) == [(0, 5, 40)] * 3


def test_a_key_that_some_steps_lack_is_missing_there(page, served, tmp_path):
    env = recordkit.record(gymnasium.make("CartPole-v1"), tmp_path / "run", video=False)
    env.reset(seed=0)
    for step in range(4):
        if step == 2:
            recordkit.annotate(env, value=5.0)
        env.step(step % 2)
    env.close()
    open_episode(page, served, tmp_path, episodes_of(tmp_path / "run")[0], step=1)
    expect(values(page, "value")).to_have_text("missing")
    expect(page.locator(".faults, .mark")).to_have_count(0)
    page.keyboard.press("ArrowRight")
    expect(values(page, "value")).to_have_text("5")
    assert pixels(plot(page, "value").locator("canvas"))[..., 3].any(), "a lone point is a dot"


def test_a_thinned_episode_is_drawn_at_the_step_of_its_values(page, served, tmp_path):
    whole = recorded(gymnasium.make("Pendulum-v1"), tmp_path / "whole", [20])[0]
    play(RecordEpisodes(gymnasium.make("Pendulum-v1"), tmp_path / "thinned", skip=4), [20])
    [thinned] = recordkit.open_recording(tmp_path / "thinned")
    assert thinned.thinned
    step = int(thinned.steps[3])
    open_episode(page, served, tmp_path, thinned, step=step)
    expect(page.locator("figure canvas")).to_have_attribute("data-is-exact", "true", timeout=60_000)
    assert np.array_equal(
        pixels(page.locator("figure canvas"))[..., :3], whole.camera().picture(step)[0]
    )


def test_large_integers_are_exact_and_a_plot_reaches_the_last_observation(page, served, tmp_path):
    observations = {
        "clock": 2**53 + np.arange(5)[:, None],
        "height": np.array([[0.0], [1], [2], [3], [-7]]),
    }
    open_episode(page, served, tmp_path, record_arrays(tmp_path / "run", observations), step=3)
    expect(values(page, "clock")).to_have_text("9,007,199,254,740,995")
    expect(hover(plot(page, "height"), 0.99).locator("b")).to_have_text("-7")


def test_the_keys_still_work_after_a_speed_is_chosen_with_the_mouse(page, url, root, painted):
    open_episode(page, url, root, painted.worst())
    at(page, 0)
    speed = page.get_by_label("Speed", exact=True)
    speed.focus()
    speed.dispatch_event("pointerdown")
    speed.select_option("2")
    page.keyboard.press("ArrowRight")
    wait_for_step(page, 1)


def test_an_annotation_is_a_difference_too(page, served, tmp_path):
    env = recordkit.record(gymnasium.make("CartPole-v1"), tmp_path / "run", video=False)
    for odd in (1.0, 2.0):
        env.reset(seed=0)
        for step in range(4):
            recordkit.annotate(env, value=odd if step == 2 else 0.0)
            env.step(step % 2)
    env.close()
    first, second = episodes_of(tmp_path / "run")
    open_episode(page, served, tmp_path, first, rec2="run/episodes/train", id2=second.id)
    expect(page.locator(".tools")).to_contain_text("They first differ at step 2, in value")


def test_a_flight_recording_is_aligned_with_its_episode(page, served, tmp_path):
    with recordkit.CSVLogger("run", tmp_path) as logger:
        recorders = [
            recordkit.TensorDictRecorder(logger, tag=tag, lookback=lookback)
            for tag, lookback in (("whole", None), ("flight", 5))
        ]
        env = wrap(Painted(20), Edit(nan_at_step_12), *recorders)
        env.rollout(20)
        env.close()
    whole, flight = (episodes_of(tmp_path / "run", tag)[0] for tag in ("whole", "flight"))
    open_episode(page, served, tmp_path, whole, rec2="run/episodes/flight", id2=flight.id, step=10)
    assert at(page, 10) == [(0, 0, 10)] * 2
    expect(values(page, "observation")).to_have_text(["0", "0", "10"] * 2)
    expect(page.locator("figcaption")).to_have_text(["pixels"] * 2)
    expect(page.locator(".tools")).to_contain_text("the same in every step")


def test_only_what_is_for_each_action_has_the_actions_names(page, served, tmp_path):
    names = {"action": ["left", "right"]}
    with recordkit.LoopRecorder(tmp_path / "run", video=False, names=names) as recorder:
        recorder.reset({"shares": np.array([0.25, 0.75])})
        recordkit.annotate(recorder, logits=np.array([-1.0, 3.0]))
        recorder.step(1, {"shares": np.array([0.5, 0.5])}, 0.0, True, False)
    open_episode(page, served, tmp_path, episodes_of(tmp_path / "run")[0])
    expect(block(page, "logits").locator(".pair")).to_have_text(["left-1", "right3"])
    expect(block(page, "shares").locator(".meters")).to_have_text("00.2510.75")


def test_the_strips_of_a_thinned_episode_have_gaps(page, served, tmp_path):
    play(RecordEpisodes(gymnasium.make("MountainCar-v0"), tmp_path / "run", skip=5), [40])
    open_episode(page, served, tmp_path, recordkit.open_recording(tmp_path / "run")[0])
    strip = plot(page, "action")
    expect(hover(strip, 12.5 / 40).locator("b")).to_have_text("not stored")
    assert 0.15 < (pixels(strip.locator("canvas"))[4, :, 3] > 0).mean() < 0.3


def test_names_and_indices_are_readable_and_a_double_click_only_zooms_out(page, served, tmp_path):
    joints = [
        f"{side}_shoulder_{axis}_joint{at}"
        for side in ("left", "right")
        for axis in "xyz"
        for at in (1, 2)
    ]
    observations = {"pose": np.zeros((101, 12)), "plain": np.full((101, 6), 7.0)}
    episode = record_arrays(tmp_path / "run", observations, names={"pose": joints})
    open_episode(page, served, tmp_path, episode, step=30)
    wait_for_step(page, 30)
    labels = plot(page, "pose").locator(".labels .y")
    expect(labels).to_have_count(12)
    assert len(set(labels.all_text_contents())) == 12
    assert labels.evaluate_all("all => all.every(it => it.scrollWidth <= it.clientWidth)")
    name, value, neighbour = (
        it.bounding_box() for it in block(page, "plain").locator(".pair > *").all()[:3]
    )
    assert (
        value["x"] - name["x"] - name["width"] < (neighbour["x"] - value["x"] - value["width"]) / 3
    )

    chart = plot(page, "pose")
    drag(chart, 0.2, 0.6)
    chart.get_by_role("button", name="Lines").click()
    page.wait_for_url(re.compile("zoom="))
    page.reload()
    expect(chart.locator(".legend button")).to_have_count(12)
    page.clock.install()
    page.mouse.dblclick(*point_in(chart, 0.9))
    page.clock.run_for(1000)
    expect(chart.locator(".chart")).to_have_attribute("data-range", "0 100")
    expect(page.locator("#position")).to_have_text("30 / 100")
