import pytest
from playwright.sync_api import expect

from recordkit import open_recording
from tests.support.browser import chromium, viewer
from tests.support.page import record_painted_run

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    record_painted_run(root)
    return root


@pytest.fixture(scope="package")
def painted(root):
    return open_recording(root / "a/episodes/episodes")


@pytest.fixture(scope="package")
def url(root):
    """A viewer without --edit, which must leave every file as it was."""
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    with viewer(root) as (address, _):
        yield address
    assert before == {path: path.stat().st_mtime_ns for path in root.rglob("*")}


@pytest.fixture(scope="module")
def browser():
    with chromium() as found:
        yield found


@pytest.fixture
def page(browser):
    """It must raise no error, and ask no other host for anything."""
    errors = []

    def check(request):
        if not request.url.startswith(("http://127.0.0.1:", "data:", "blob:", "file:")):
            errors.append(request.url)

    with browser.new_context(viewport={"width": 1280, "height": 720}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", check)
        yield page
    assert not errors


@pytest.fixture
def served(tmp_path):
    """The address of a viewer on the test's own folder."""
    with viewer(tmp_path) as (address, _):
        yield address
