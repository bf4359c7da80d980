"""The page in headless Chromium, which shares the machine with the server."""

from benchmarks.harness import megabytes, report, scratch, timed  # isort: skip

import random
import statistics

import torch

import recordkit
from benchmarks.envs import Hook, Playback, drive, with_transforms
from benchmarks.episodes import record_episodes
from benchmarks.video import frames_of
from tests.support.browser import chromium, viewer

SEEK = """async (at) => {
  const [started, scrubber] = [performance.now(), document.querySelector("input[type=range]")];
  const shown = new Promise((done) => new MutationObserver(done).observe(position, { attributes: true }));
  scrubber.value = at;
  scrubber.dispatchEvent(new Event("input"));
  await shown;
  return performance.now() - started;
}"""


def record_long_episode(folder):
    base = Playback("pixels", torch.from_numpy(frames_of("mujoco")))

    def spike(_, output):
        output.update(
            {"reward": torch.rand(1) - 50 * (base.count == 7777), "state": torch.randn(17)}
        )

    with recordkit.CSVLogger("long", folder) as logger:
        keys = ["action", "reward", "state"]
        recorders = (
            recordkit.VideoRecorder(logger, "v"),
            recordkit.TensorDictRecorder(logger, in_keys=keys),
        )
        drive(with_transforms(base, Hook(spike), *recorders), 10_000)


def main():
    with scratch() as folder, chromium() as browser:
        record_episodes(f"{folder}/many", 100_000), record_long_episode(folder)
        with viewer(folder) as (url, pid):
            page = browser.new_page()
            page.goto(f"{url}#/clips"), page.wait_for_selector("video"), page.goto("about:blank")
            before = megabytes(pid)
            seconds = timed(
                lambda: (page.goto(f"{url}#/episodes?rec=many"), page.wait_for_selector("circle"))
            )
            report("First page of 100,000 episodes", f"{seconds:.2f} s", "under 1 s", seconds < 1)
            episode = recordkit.open_run(f"{folder}/long").recordings("episodes")[0]
            address = f"{url}#/episode?rec=long/episodes/episodes&id={episode.id}"
            seconds = timed(
                lambda: (page.goto(address), page.wait_for_selector(".plot path", state="attached"))
            )
            has_spike = "-40" in page.locator(".plot").first.text_content()
            report(
                "Opening 10,000 steps",
                f"{seconds:.2f} s, spike kept: {has_spike}",
                "under 1 s",
                seconds < 1 and has_spike,
            )
            seeks = sorted(
                page.evaluate(SEEK, at) for at in random.Random(0).sample(range(1, 10_000), 200)
            )
            figures = f"median {statistics.median(seeks):.0f} ms, 95% {seeks[189]:.0f} ms, worst {seeks[-1]:.0f} ms"
            report("Seeking in a 480x480 clip", figures, "under 100 ms", seeks[189] < 100)
            middle = megabytes(pid)
            record_episodes(f"{folder}/more", 1_000_000)
            page.goto(f"{url}#/episodes?rec=more"), page.wait_for_selector("circle")
            after = megabytes(pid)
            figures = f"{before:.0f} MB at first, {middle:.0f} MB after all that, {after:.0f} MB after a million episodes"
            report("Server memory", figures, "doesn't grow", after < middle + 20)


if __name__ == "__main__":
    main()
