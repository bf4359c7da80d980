"""What the server answers, and to whom."""

import http.server
import io
import json
import shutil
import threading

import gymnasium
import numpy as np
from PIL import Image

from recordkit import open_recording
from recordkit.viewer import curves
from recordkit.viewer.answers import extremes
from recordkit.viewer.library import Library
from tests.support.browser import fetch, viewer
from tests.support.page import address, at, plot, until
from tests.support.painted import read
from tests.support.playing import recorded

EVERYTHING = (-np.inf, np.inf)


def test_the_routes_and_the_pages_urls_answer(page, url, painted):
    def get(path):
        status, body = fetch(url, path)
        assert status == 200, body
        return json.loads(body)

    rec = "rec=a/episodes/episodes"
    episode = f"{rec}&id={painted.worst().id}"
    assert (
        get("/contents").items() >= {"runs": ["a"], "recordings": ["a/episodes/episodes"]}.items()
    )
    table = get(f"/episodes?{rec}&where=env%3D1&sort=-length&page=0")
    assert [row["length"] for row in table["rows"]] == [200, 40] and table[
        "worst"
    ] == painted.worst().id
    assert table.keys() >= {"total", "matching", "pageRows", "points", "trend", "best", "problems"}
    about = get(f"/episode?{episode}")
    assert (about["count"], about["lowest"]) == (200, 170)
    assert [(fault["key"], fault["step"]) for fault in about["faults"]] == [("next/speed", 170)]
    assert about.keys() >= {"thinned", "name", "fps", "cameras", "described", "returns"}
    numbers = fetch(url, f'/numbers?{episode}&parts=[["observation",0,200,0,3]]')[1]
    observations = np.frombuffer(numbers, np.float32, 600).reshape(200, 3)
    assert observations.tolist() == [[1, 0, step] for step in range(200)]
    batch = fetch(url, f"/frames?{episode}&at=7&camera=0&exact=1")[1]
    picture = batch[4 + int.from_bytes(batch[:4], "little") :]
    assert read(np.array(Image.open(io.BytesIO(picture)))) == (1, 0, 7)
    [row] = get("/grid?runs=a&tag=each_env1")["rows"]
    cards = [card for cell in row["cells"] for card in cell]
    assert [card["step"] for card in cards] == [0, 1]
    assert fetch(url, f"/clip?file={cards[0]['file']}", Range="bytes=4-7") == (206, b"ftyp")
    assert "loss" in get("/runs?runs=a")["a"]["names"]
    [trend] = get("/trends?runs=a&name=loss")[0]["attempts"]
    assert (trend["x"], trend["mean"]) == ([0, 1], [1, 2])

    page.goto(f"{url}#/episode?{episode}&step=7&keys=next/speed%0Aaction")
    assert at(page, 7)[0] == (1, 0, 7)
    assert page.locator(".plot h3").all_text_contents() == ["next/speed", "action"]
    page.goto(address(url, "clips", run="a", tag="each_env1"))
    until(page, "document.querySelectorAll('video').length == 2")
    page.goto(address(url, "curves", runs="a", name="loss"))
    plot(page, "loss").wait_for()


def test_it_serves_only_what_is_inside(root, tmp_path):
    served = shutil.copytree(root / "a", tmp_path / "served")
    (served / "videos/link.mp4").symlink_to(root / "a/videos/each_env0_0.mp4")
    (served / "scalars/link.csv").symlink_to(root / "a/scalars/loss.csv")
    (served / "texts").mkdir(exist_ok=True)
    (served / "texts/link0.txt").symlink_to(root / "a/scalars/loss.csv")
    (served / "link").symlink_to(root / "a/episodes/episodes")
    shutil.copy(served / "videos/each_env0_0.mp4", tmp_path / "outside.mp4")
    outside = [
        "clip?file=../outside.mp4",
        f"clip?file={tmp_path}/outside.mp4",
        "clip?file=videos/link.mp4",
        "clip?file=%00",
        "image?file=../outside.png",
        "logged?run=.&kind=texts&name=link",
        "episodes?rec=link",
    ]
    with viewer(served) as (url, _):
        for path in outside:
            assert fetch(url, f"/{path}")[0] == 403, path
        # These routes take several runs, so each run's refusal is in its own part of the answer.
        for path in ("/trends?runs=.&name=link", "/trends?runs=..&name=loss"):
            [trend] = json.loads(fetch(url, path)[1])
            assert not trend["attempts"] and "outside" in trend["problems"][0], path
        parent = json.loads(fetch(url, "/runs?runs=..")[1])[".."]
        assert parent["names"] == [] and "outside" in parent["problems"][0]
        assert fetch(url, "/clip?file=index.jsonl")[0] == fetch(url, "/../server.py")[0] == 404
        assert fetch(url, "/contents", Host="elsewhere.example")[0] == 403
        assert fetch(url, "/contents", "POST")[0] == 405
        assert json.loads(fetch(url, "/contents", Host="localhost:1")[1])["runs"] == ["."]


def test_malformed_requests_get_a_reason(url, painted):
    episode = f"rec=a/episodes/episodes&id={painted[0].id}"
    parts = [
        "x",
        "5",
        "[[1]]",
        '[["action",0,999,0,1]]',
        '[["note",0,1,0,1]]',
        '[["none",0,1,0,1]]',
        '[["action",-1,1,0,1]]',
    ]
    paths = [f"numbers?{episode}&parts={each}" for each in parts]
    paths += [f"frames?{episode}&at=x", "trends?runs=a&name=loss&start=x", "logged?run=a&kind=x"]
    for path in paths:
        status, body = fetch(url, f"/{path}")
        assert status == 400 and json.loads(body)["error"], path


def test_another_sites_page_can_neither_label_nor_draw(page, tmp_path, monkeypatch):
    class Site(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"<p>another site")

    monkeypatch.setenv("RECORDKIT_CACHE", str(tmp_path / "cache"))
    episode = recorded(gymnasium.make("CartPole-v1"), tmp_path / "runs/a")[0]
    target = f"rec=a/episodes/train&id={episode.id}"
    attempts = """async ([url, target]) => {
      const paths = [`label?${target}&set=a=1`, `frames?${target}&at=0`];
      const ways = ["GET", "POST"].flatMap((method) => ["cors", "no-cors"].map((mode) => ({ method, mode })));
      for (const path of paths) for (const way of ways) await fetch(`${url.split("?")[0]}${path}&${location.search.slice(1)}`, way).catch(() => {});
    }"""
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site) as site,
        viewer(tmp_path / "runs", "--edit") as (url, _),
    ):
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        page.evaluate(attempts, [url, target])
        site.shutdown()
        assert not episode.labels and not (tmp_path / "cache").exists()
        # The same calls from the viewer's own page do both, so the check above can fail.
        page.goto(url)
        page.evaluate(attempts, [url, target])
        assert open_recording(episode.path)[0].labels == {"a": 1} and any(
            (tmp_path / "cache").iterdir()
        )


def test_thinning_keeps_spikes_and_what_is_not_finite():
    values = np.sin(np.arange(100_003) / 50)
    values[[7, 5000, 100_002]] = 9, np.nan, -9
    kept = extremes(values, 600)
    assert {7, 5000, 100_002} <= set(kept) and len(kept) <= 1201


def test_a_long_curve_is_followed_as_it_grows_is_cut_and_is_saved_again(tmp_path):
    path, library = tmp_path / "scalars/loss.csv", Library(tmp_path)
    path.parent.mkdir()

    def rows(steps, row="%d,%d.0\n"):
        return "".join(row % (step, step) for step in steps)

    def trend(span=EVERYTHING, may_sample=False):
        found = curves.trend(library, ".", "loss", span, False, may_sample)
        [attempt] = found["attempts"]
        return found | attempt | {"points": attempt["count"].sum()}

    path.write_text(rows(range(100_000)) + "1000")
    assert trend(may_sample=True)["isSample"]
    assert trend()["points"] == 100_000 and "isSample" not in trend(may_sample=True)
    with path.open("a") as file:
        file.write("00,100000.0\n" + rows(range(100_001, 100_777)))
    found = trend()
    assert (found["points"], found["low"][0], found["high"][-1]) == (100_777, 0, 100_776)
    np.testing.assert_allclose(found["mean"], found["x"])
    assert trend((99_990, 100_010))["mean"].tolist() == list(range(99_989, 100_012))
    path.write_text(rows(range(5, 90_000)))
    assert trend()["points"] == 89_995
    path.write_text("step;value\n" + rows(range(80_000), "%d;%d,5\r\n"))
    assert trend()["high"][-1] == 79_999.5
