"""Reads the viewer's page as a user sees it, and records runs for it to show."""

import re
from urllib.parse import urlencode

import numpy as np
import torch
from playwright.sync_api import expect

import recordkit
from tests.support.episodes import Edit
from tests.support.painted import Painted, read, run, wrap

TEXT = '<img src=x onerror="document.title=1"></script>'
PIXELS = "c => [c.height, c.width, Array.from(c.getContext('2d').getImageData(0, 0, c.width, c.height).data)]"

FIRST_FRAME = """async video => {
  if (video.readyState < 2) await new Promise((done) => video.addEventListener("loadeddata", done));
  const shown = new Promise((done) => video.requestVideoFrameCallback(done));
  await video.play();
  await shown;
  const canvas = Object.assign(document.createElement("canvas"), { width: video.videoWidth, height: video.videoHeight });
  canvas.getContext("2d").drawImage(video, 0, 0);
  return [canvas.height, canvas.width, Array.from(canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data)];
}"""
# Notes each step that is shown, with the step that its first picture and its values are of.
WATCH = """() => {
  window.seen = [];
  const painted = (canvas) => [14, 15, 16, 17, 18, 19, 20, 21, 22, 23].reduce((sum, cell) => sum + ((canvas.getContext("2d").getImageData((cell % 6) * 8 + 4, Math.floor(cell / 6) * 8 + 4, 1, 1).data[0] > 127) << (cell - 14)), 0);
  const value = () => Number([...document.querySelectorAll("section:not([hidden]) [data-key$=observation] .value")][2].textContent);
  new MutationObserver(() => seen.push([Number(position.dataset.at), painted(document.querySelector("figure canvas")), value()])).observe(position, { attributes: true });
}"""


def until(page, expression):
    """Playwright's own wait for an expression needs ``eval``, which the page forbids."""
    page.wait_for_function(f"() => {expression}")


def address(url, view, **state):
    return f"{url}#/{view}?{urlencode(state)}"


def open_episode(page, url, root, episode, **state):
    rec = episode.path.relative_to(root).as_posix()
    page.goto(address(url, "episode", rec=rec, id=episode.id, **state))


def pixels(canvas):
    """``[H, W, 4]``."""
    height, width, data = canvas.evaluate(PIXELS)
    return np.reshape(np.array(data, np.uint8), (height, width, 4))


def played(video):
    height, width, data = video.evaluate(FIRST_FRAME)
    return read(np.reshape(data, (height, width, 4)))


def wait_for_step(page, step):
    expect(page.locator("#position")).to_have_attribute("data-at", str(step))
    expect(page.locator(".cursor").first).to_have_attribute("data-at", str(step))


def at(page, step):
    """Wait for a step, and return the numbers that are painted in each picture."""
    wait_for_step(page, step)
    return [read(pixels(canvas)) for canvas in page.locator("figure canvas").all()]


def block(page, key):
    return page.locator(f".values section:visible .block[data-key~='{key}']")


def values(page, key):
    return block(page, key).locator(".value")


def plot(page, title):
    return page.locator(".plot", has=page.locator(f"h3:text-is('{title}')"))


def point_in(chart, across, down=0.5):
    """The place on the screen of a point, given as shares of a chart's width and height."""
    expect(chart.locator(".chart")).to_have_attribute("data-range", re.compile("."))
    canvas = chart.locator("canvas")
    canvas.scroll_into_view_if_needed()
    bounds = canvas.bounding_box()
    return bounds["x"] + across * bounds["width"], bounds["y"] + down * bounds["height"]


def hover(chart, across, down=0.5):
    chart.page.mouse.move(*point_in(chart, across, down))
    return chart.locator(".tip")


def drag(chart, start, stop):
    mouse = chart.page.mouse
    mouse.move(*point_in(chart, start))
    mouse.down()
    mouse.move(*point_in(chart, stop), steps=3)
    mouse.up()


def shown_range(chart):
    return [float(each) for each in chart.locator(".chart").get_attribute("data-range").split()]


def enter(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def write_curve(run_folder, name, steps, values):
    (run_folder / "scalars").mkdir(parents=True, exist_ok=True)
    rows = (f"{step},{float(value)!r}\n" for step, value in zip(steps, values, strict=True))
    (run_folder / f"scalars/{name}.csv").write_text("".join(rows))


def _bad_step(data, _):
    is_bad = (data["observation"] == torch.tensor([1, 0, 170])).all(-1)
    data["speed"] = torch.where(is_bad, torch.nan, 1.0)
    data.set_non_tensor("note", TEXT)
    if "reward" in data:
        data["reward"] -= 1e5 * is_bad[:, None]


def record_painted_run(root):
    """Sub-env 0 has six episodes of 40 steps. Sub-env 1 has one of 200, whose step 169 goes wrong, and one of 40."""
    with recordkit.CSVLogger("a", root) as logger:
        films = (
            recordkit.VideoRecorder(logger, "each", make_grid=False, skip=3),
            recordkit.VideoRecorder(logger, TEXT, part_frames=150),
        )
        episodes = recordkit.TensorDictRecorder(
            logger, names={"observation": ["env", "episode", "step"]}
        )
        run(wrap(Painted([40, 200]), Edit(_bad_step), *films, episodes), 240)
        logger.log_scalar("loss", 1)
        logger.log_scalar("loss", 2)
        logger.log_scalar(TEXT, 1)
    return recordkit.open_run(logger.run_dir).recordings("episodes")


def record_arrays(folder, observations, actions=None, **options):
    """One episode, in which ``observations`` has each key's values for the reset and then for each step."""
    count = len(next(iter(observations.values()))) - 1
    actions = np.zeros((count, 1), np.float32) if actions is None else actions
    with recordkit.LoopRecorder(folder, video=False, **options) as recorder:
        recorder.reset({name: each[0] for name, each in observations.items()})
        for step in range(count):
            seen = {name: each[step + 1] for name, each in observations.items()}
            recorder.step(actions[step], seen, float(step), step == count - 1, False)
    return recordkit.open_recording(folder / "episodes/train")[-1]


def drawn(page, name):
    """A curve's chart, once all its points are on the screen."""
    expect(plot(page, name)).to_have_attribute("data-is-whole", "true")
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return plot(page, name)


def slow_down(page, milliseconds):
    """Add a round trip to every request."""
    link = {"latency": milliseconds, "downloadThroughput": -1, "uploadThroughput": -1}
    protocol = page.context.new_cdp_session(page)
    protocol.send("Network.enable")
    protocol.send("Network.emulateNetworkConditions", link | {"offline": False})
