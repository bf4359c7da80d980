"""The page in headless Chromium, which shares the machine with the server."""

from benchmarks.harness import megabytes, report, scratch, timed  # isort: skip

import os
import random
import statistics
import tempfile
import threading
from pathlib import Path
from urllib.parse import quote

import numpy as np
import torch

import recordkit
from benchmarks.envs import Hook, Playback, drive, with_transforms
from benchmarks.episodes import record_episodes
from benchmarks.video import frames_of
from tests.support.browser import CHROMIUM, chromium, fetch, serving, view_command
from tests.support.page import slow_down

ROUNDS, FPS, ROUND_TRIP_MS = 3, 30, 100
# Each gives the seconds since the page was asked for, once all that it waits for is on the screen.
WHEN = """(condition) => new Promise((done, fail) => {
  setTimeout(() => fail(new Error(`Never: ${condition}`)), 60_000);
  const look = () => (condition() ? requestAnimationFrame(() => done(performance.now() / 1000)) : setTimeout(look, 10));
  look();
})"""
TABLE = "document.querySelector('tbody tr') && document.querySelector('.chart[data-range]')"
EPISODE = "document.querySelector('#position[data-at]') && document.querySelectorAll('.plot .labels .y').length > 6"
SAMPLED = "document.querySelector('.plot[data-is-whole]')"
WHOLE = "document.querySelector('.plot[data-is-whole=true]')"
SEEK = """async (at) => {
  const [started, scrubber] = [performance.now(), document.querySelector("input[type=range]")];
  const shown = new Promise((done) => new MutationObserver(done).observe(position, { attributes: true }));
  scrubber.value = at;
  scrubber.dispatchEvent(new Event("input"));
  await shown;
  return performance.now() - started;
}"""
PLAY = """async (seconds) => {
  const [first, seen] = [Number(position.dataset.at), new Set()];
  new MutationObserver(() => seen.add(position.dataset.at)).observe(position, { attributes: true });
  document.querySelector(".transport .primary").click();
  await new Promise((done) => setTimeout(done, seconds * 1000));
  document.querySelector(".transport .primary").click();
  return [position.dataset.at - first, seen.size];
}"""


def record_long_episode(folder):
    base = Playback("pixels", torch.from_numpy(frames_of("mujoco")))

    def add_values(_, output):
        output.update({"reward": torch.rand(1), "state": torch.randn(350)})

    with recordkit.CSVLogger("long", folder) as logger:
        video = recordkit.VideoRecorder(logger, "v", fps=FPS)
        episodes = recordkit.TensorDictRecorder(logger, in_keys=["action", "reward", "state"])
        drive(with_transforms(base, Hook(add_values), video, episodes), 10_000)
    return recordkit.open_run(logger.run_dir).recordings("episodes")[0]


def write_curves(folder):
    for run in range(20):
        values = (run + np.random.default_rng(run).normal(size=1_000_000)).tolist()
        path = Path(folder, f"run{run}/scalars/return.csv")
        path.parent.mkdir(parents=True)
        path.write_text("".join(f"{step},{value!r}\n" for step, value in enumerate(values)))


def opening(browser, folder, address, *conditions, is_first_visit=True):
    """The median seconds until each condition holds, with a new server and a new browser cache."""
    rounds = []
    for _ in range(ROUNDS):
        if is_first_visit:
            os.environ["RECORDKIT_CACHE"] = tempfile.mkdtemp(prefix=".cache", dir=folder)
        with serving(*view_command(folder)) as (url, _), browser.new_context() as context:
            page = context.new_page()
            fetch(url, "/")  # It has started.
            page.goto(url + address, wait_until="commit")
            rounds.append([page.evaluate(f"({WHEN})(() => {each})") for each in conditions])
    return np.median(rounds, 0)


def seek_and_play(browser, url, address):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(url + address)
        page.evaluate(f"({WHEN})(() => {EPISODE})")
        targets = random.Random(0).sample(range(1, 9000), 200)
        seeks = sorted(page.evaluate(SEEK, at) for at in targets)
        figures = f"median {statistics.median(seeks):.0f} ms, 95% {seeks[189]:.0f} ms"
        report("Seeking in a 480x480 clip", figures, "95% under 100 ms", seeks[189] < 100)

        slow_down(page, ROUND_TRIP_MS)
        steps, shown = page.evaluate(PLAY, 20)
        speed = steps / (20 * FPS)
        figures = f"{speed:.1%} of real time, with {shown} of {steps} steps shown"
        report(f"Playing at a round trip of {ROUND_TRIP_MS} ms", figures, "real time", speed > 0.97)


def wait_beside(url, name, slow_path):
    """How long a small request takes while a slow one runs."""
    slow = threading.Thread(target=fetch, args=(url, slow_path))
    waits = []
    slow.start()
    while slow.is_alive():
        waits.append(timed(lambda: fetch(url, "/runs?runs=long")))
    figures = f"median {np.median(waits) * 1e3:.0f} ms, worst {max(waits) * 1e3:.0f} ms"
    report(f"A request during {name} of {sum(waits):.1f} s", figures, "0.5 s", max(waits) < 0.5)


def main():
    with scratch() as folder, chromium(CHROMIUM) as browser:
        record_episodes(f"{folder}/many", 100_000)
        [seconds] = opening(browser, folder, "#/episodes?rec=many", TABLE)
        report("First page of 100,000 episodes", f"{seconds:.2f} s", "under 1 s", seconds < 1)

        address = f"#/episode?rec=long/episodes/episodes&id={record_long_episode(folder).id}"
        [seconds] = opening(browser, folder, address, EPISODE)
        report("10,000 steps of 350 dimensions", f"{seconds:.2f} s", "under 1 s", seconds < 1)

        write_curves(f"{folder}/sweep")
        sampled, whole = opening(browser, f"{folder}/sweep", "#/curves", SAMPLED, WHOLE)
        report("20 runs of a million points, sampled", f"{sampled:.2f} s", "under 2 s", sampled < 2)
        report("The same with every point", f"{whole:.1f} s")
        [again] = opening(browser, f"{folder}/sweep", "#/curves", WHOLE, is_first_visit=False)
        report("The same on a second visit", f"{again:.2f} s", "under 2 s", again < 2)
        os.environ["RECORDKIT_CACHE"] = f"{folder}/.cache"

        record_episodes(f"{folder}/more", 1_000_000)
        with serving(*view_command(folder)) as (url, pid):
            fetch(url, "/")
            before = megabytes(pid)
            seek_and_play(browser, url, address)
            query = quote(" or ".join(f"max(next/reward) > {9 + n}" for n in range(40)))
            wait_beside(url, "a query", f"/episodes?rec=more&where={query}")
            runs = "%0A".join(f"sweep/run{run}" for run in range(20))
            wait_beside(url, "a reading of curves", f"/trends?name=return&runs={runs}")
            report(
                "Server memory", f"{before:.0f} MB at first, {megabytes(pid):.0f} MB after these"
            )


if __name__ == "__main__":
    main()
