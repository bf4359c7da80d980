"""The page while the folder changes under it: live runs, kills, damage, and what it cannot read."""

import os
import re
import shutil

import gymnasium
from playwright.sync_api import expect

import recordkit
from recordkit import CSVLogger, TensorDictRecorder, VideoRecorder
from recordkit.pictures.clip import count_frames
from tests.support.browser import viewer
from tests.support.page import address, at, block, open_episode, played, plot, values, write_curve
from tests.support.painted import Rendered, run, wrap
from tests.support.playing import episodes_of
from tests.support.processes import eventually, started


def record(folder, steps, first=0):
    with CSVLogger(folder.name, folder.parent) as logger:
        env = wrap(
            Rendered(300, first=first), VideoRecorder(logger, "v"), TensorDictRecorder(logger)
        )
        run(env, steps)
        env.close()
    return episodes_of(folder, "episodes")


def test_a_live_run_and_then_damage(page, tmp_path):
    with viewer(tmp_path) as (url, _):
        page.goto(url)
        expect(page.locator(".empty")).to_contain_text("recordkit.record(")
        logger = CSVLogger("run", tmp_path)
        env = wrap(Rendered(9), VideoRecorder(logger, "v"), TensorDictRecorder(logger))
        state = env.step_mdp(env.rollout(3)[-1])
        page.click("tbody tr")
        expect(page.locator(".side")).to_contain_text("3 steps · open")
        page.keyboard.press("End")
        env.rollout(6, auto_reset=False, tensordict=state)
        env.close()
        expect(page.locator(".side")).to_contain_text("9 steps · terminated")
        expect(page.locator("figcaption")).to_have_text("v")
        assert at(page, 9) == [(0, 0, 9)]

        env.rollout(2)
        env.close()
        first, _ = sorted(logger.run_dir.glob("episodes/episodes/*"))
        shutil.copytree(first, first.with_name("0.shard"))
        (first.with_name("0.shard") / "header.json").write_text("junk")
        (logger.run_dir / "videos/v_1.mp4").write_bytes(b"junk")
        page.click("nav >> text=Episodes")
        expect(page.get_by_role("alert")).to_contain_text("0.shard")
        expect(page.locator("#count")).to_have_text("2 episodes")
        page.click("tbody tr:has-text('cut')")
        expect(page.locator("figcaption.alarm")).to_contain_text("v_1.mp4")
        expect(values(page, "observation")).to_have_text(["0", "1", "0"])
        page.click("nav >> text=Clips")
        expect(page.get_by_role("alert")).to_contain_text("v_1.mp4")
        expect(page.locator("video")).to_have_count(1)
    expect(page.locator("#offline")).to_be_visible()


def test_a_run_that_is_deleted_and_recorded_again(page, served, tmp_path):
    record(tmp_path / "run", 310)
    page.goto(served)
    expect(page.locator("#count")).to_have_text("2 episodes")
    page.click("nav >> text=Clips")
    assert played(page.locator("video").first)[:2] == (0, 0)
    shutil.rmtree(tmp_path / "run")
    record(tmp_path / "run", 7, first=5)
    expect(page.locator(".clip")).to_have_count(1)
    expect(page.locator(".clip")).to_contain_text("return 49")
    assert played(page.locator("video"))[:2] == (5, 0)
    page.click("nav >> text=Episodes")
    expect(page.locator("#count")).to_have_text("1 episode")
    page.click("tbody tr")
    assert at(page, 0) == [(5, 0, 0)]
    shutil.rmtree(tmp_path / "run")
    expect(page.get_by_role("alert")).to_contain_text("does not exist")


def test_a_clip_and_a_shard_that_are_cut_while_they_are_open(page, served, tmp_path):
    [episode], [other] = record(tmp_path / "run", 300), record(tmp_path / "other", 5, first=2)
    open_episode(page, served, tmp_path, episode)
    assert at(page, 0) == [(0, 0, 0)]
    os.truncate(tmp_path / "run/videos/v_0.mp4", 100)
    expect(page.locator("figcaption.alarm")).to_contain_text("v_0.mp4")
    page.keyboard.press("End")
    expect(values(page, "next/observation")).to_have_text(["0", "0", "300"])

    os.truncate(next(episode.path.glob("*.shard/steps.bin")), 24)
    expect(page.get_by_role("alert").first).to_contain_text("steps.bin")
    page.goto(address(served, "episodes", rec="run/episodes/episodes"))
    expect(page.get_by_role("alert")).to_contain_text("steps.bin")
    open_episode(page, served, tmp_path, other, step=3)
    assert at(page, 3) == [(2, 0, 3)]


def test_a_chosen_run_that_is_deleted_leaves_the_other_curves(page, served, tmp_path):
    for name in ("kept", "gone"):
        write_curve(tmp_path / name, "loss", [0, 1], [1, 2])
    page.goto(address(served, "curves", runs="kept\ngone"))
    expect(plot(page, "loss").locator(".legend button")).to_have_count(2)
    shutil.rmtree(tmp_path / "gone")
    expect(page.get_by_role("alert")).to_have_text(
        f"There is no run at {tmp_path / 'gone'}: it is not a folder."
    )
    expect(plot(page, "loss").locator(".legend button")).to_have_count(0)
    expect(plot(page, "loss").locator(".labels .y").last).to_have_text("2.0")


def test_the_clip_of_a_killed_recorder_is_shown_and_used(page, served, tmp_path):
    script = """
    import recordkit
    from tests.support.painted import Rendered, run, wrap

    logger = recordkit.CSVLogger("run", ".")
    recorders = recordkit.VideoRecorder(logger, "v", skip=2), recordkit.TensorDictRecorder(logger)
    env = wrap(Rendered(400), *recorders)
    run(env, 790)
    print("recorded", flush=True)
    input()
    """
    with started(script, tmp_path) as process:
        assert process.stdout.readline() == "recorded\n"
        eventually(
            lambda: (
                [each.length for each in episodes_of(tmp_path / "run", "episodes")] == [400, 390]
            )
        )
        eventually(
            lambda: [count_frames(it) > 100 for it in tmp_path.rglob("*.partial.m4v")] == [True]
        )
    page.goto(address(served, "clips"))
    unfinished = page.locator(".clip", has_text="unfinished")
    assert played(unfinished.locator("video"))[:2] == (0, 1)
    open_episode(page, served, tmp_path, episodes_of(tmp_path / "run", "episodes")[1], step=151)
    assert at(page, 151) == [(0, 1, 150)]
    expect(page.locator("figcaption")).to_have_text("v (unfinished clip): the frame of step 150")


def test_what_cannot_be_shown_has_its_true_reason(page, tmp_path):
    [episode] = record(tmp_path / "elsewhere", 5)
    root = tmp_path / "viewed"
    (root / "sb3").mkdir(parents=True)
    (root / "sb3/progress.csv").write_text("time/fps\n100\n")
    (root / "latest").symlink_to(tmp_path / "elsewhere")
    with CSVLogger("logs", root) as logger:
        logger.log_scalar("loss", 1)
    with viewer(root) as (url, _):
        page.goto(address(url, "episodes"))
        expect(page.locator(".note")).to_contain_text(
            [
                f"latest is a link to {tmp_path / 'elsewhere'}",
                "sb3/progress.csv is another tool's log",
            ]
        )
        expect(page.locator(".empty")).to_contain_text("logged values but stored no episodes")
    with viewer(episode.path) as (url, _):
        open_episode(page, url, episode.path, episode)
        expect(page.locator(".side .empty")).to_contain_text("view its run, and not the recording")


def test_a_running_episode_is_drawn_and_keeps_its_place_while_it_grows(page, served, tmp_path):
    env = gymnasium.wrappers.FrameStackObservation(gymnasium.make("Pendulum-v1"), 60)
    env = recordkit.record(env, tmp_path / "run", video=False)

    def take(steps):
        for _ in range(steps):
            env.step(env.action_space.sample())
        env.dump()

    env.reset(seed=0)
    take(5)
    [early] = episodes_of(tmp_path / "run")
    camera = early.camera()
    open_episode(page, served, tmp_path, early, step=2)
    block(page, "observation").locator("summary").click()
    expect(page.locator("figure canvas")).to_have_attribute("data-is-exact", "true", timeout=60_000)
    page.locator(".values").evaluate("it => it.scrollTop = 200")
    take(4)
    expect(page.locator(".side")).to_contain_text("9 steps")
    assert page.locator(".values").evaluate("it => it.scrollTop") == 200
    assert len(list(camera.frames())) == 6, "a drawing that began before the episode grew"

    page.goto(address(served, "episodes", show="gallery"))
    expect(page.locator(".tile")).to_contain_text("9 steps")
    with page.expect_response(re.compile("/frames")) as answer:
        page.reload()
    assert b'"step":9,' in answer.value.body()
    with page.expect_response(re.compile("/frames")) as answer:
        take(3)
    assert b'"step":12,' in answer.value.body()
    env.close()
