"""Only the printed address opens the viewer, and it outlives a restart."""

import os
import shutil
import webbrowser
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from playwright.sync_api import expect

from recordkit import open_recording
from recordkit.viewer.routes import Routes
from recordkit.viewer.server import open_browser, token_for
from tests.support.browser import fetch, viewer
from tests.support.page import at, open_episode


def test_no_route_answers_without_the_token(page, root, painted, tmp_path):
    shutil.copytree(root / "a", tmp_path / "a")
    target = f"rec=a/episodes/episodes&id={painted[0].id}&set=a=1"
    names = ["", "index.html", *(name for name in vars(Routes) if not name.startswith("_"))]
    with viewer(tmp_path, "--edit") as (url, _):
        bare = url.partition("?")[0]
        for wrong in ("", "?token=", "?token=%C3%A9", f"?token={token_for(root)}"):
            for name in names:
                status, body = fetch(
                    bare + wrong, f"/{name}?{target}", "POST" if name == "label" else "GET"
                )
                assert status == 403 and b"token" in body, name
        page.goto(bare)
        expect(page.locator("body")).to_contain_text("Open the whole address")
        assert not open_recording(tmp_path / "a/episodes/episodes").labels
        assert fetch(url, f"/label?{target}", "POST") == (200, b'{"a":1}')


def test_a_bookmark_outlives_a_restart_and_needs_no_cookie(browser, page, root, painted):
    with viewer(root) as (url, _):
        open_episode(page, url, root, painted.worst(), step=7)
        at(page, 7)
        page.keyboard.press("ArrowRight")
        page.wait_for_url(lambda address: "step=8" in address)
        bookmark = page.url
        assert not page.context.cookies()
    with viewer(root, "--port", urlsplit(url).port), browser.new_context() as fresh:
        later = fresh.new_page()
        later.goto(bookmark)
        assert at(later, 8)[0] == (1, 0, 8)


def test_the_key_is_private_and_each_user_has_another(tmp_path, monkeypatch):
    before = token_for(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert token_for(tmp_path) == token_for(tmp_path) != before
    folder = tmp_path / "recordkit"
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_with_nowhere_to_keep_the_key_each_start_has_its_own_token(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    assert token_for(tmp_path) != token_for(tmp_path)
    assert "will change at the next start" in capsys.readouterr().out


def test_the_browser_is_opened_without_the_token_on_its_command_line(
    page, url, monkeypatch, tmp_path
):
    opened = []
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(webbrowser, "open", opened.append)
    open_browser(url, urlsplit(url).port)
    assert url.partition("=")[2] not in opened[0]
    assert Path(url2pathname(urlsplit(opened[0]).path)).parent.stat().st_mode & 0o777 == 0o700
    page.goto(opened[0], wait_until="commit")
    expect(page.locator("nav a").first).to_have_text("Episodes")
