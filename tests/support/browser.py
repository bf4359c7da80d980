"""A real viewer process, and real browsers."""

import http.client
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

from playwright.sync_api import sync_playwright
from websockets.sync.client import connect

from tests.support.warm import forked

CHROMIUM = ("chromium", "chromium-browser", "google-chrome")


@contextmanager
def chromium(names=("chromium-headless-shell", *CHROMIUM)):
    """The headless shell is Chromium without its window, and opens a page five times as fast."""
    path = next(filter(None, map(shutil.which, names)))
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=flags) as browser,
    ):
        yield browser


def _address_in(output):
    matches = (re.search(r"http://127\.0\.0\.1:\d+/(\?token=\w+)?", line) for line in output)
    return next(filter(None, matches))[0]


@contextmanager
def serving(*command):
    """Start a server that prints its URL. Yields that, and its process id."""
    with subprocess.Popen(
        [sys.executable, "-m", *map(str, command)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield _address_in(process.stdout), process.pid
        finally:
            process.kill()


def view_command(path, *flags):
    return "recordkit", "view", path, "--no-browser", "--port", 0, *flags


@contextmanager
def viewer(path, *flags):
    """As ``serving``, for ``recordkit view``, in a process that has imported it beforehand."""
    modules, arguments = ("recordkit.cli", "recordkit.viewer.server"), view_command(path, *flags)
    reading, writing = os.pipe()
    with (
        open(reading) as output,
        open(writing, "w") as sink,
        forked(modules, ["-m", *arguments], sink, sink, ".", os.environ) as child,
    ):
        sink.close()
        yield _address_in(output), child.pid


def route(url, path):
    """The path of a request, with the token of the address if that has one."""
    return f"{path}{'&' if '?' in path else '?'}{urlsplit(url).query}"


def fetch(url, path, method="GET", **headers):
    """A request that is not from the page. Returns its status and body."""
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request(method, route(url, path), headers=headers)
        response = connection.getresponse()
        return response.status, response.read()


class Firefox:
    """Playwright cannot drive Debian's Firefox, so this speaks WebDriver BiDi."""

    def __init__(self, connection):
        self._connection, self._numbers = connection, itertools.count()
        self._call("session.new", capabilities={})
        self._tab = self._call("browsingContext.create", type="tab")["context"]

    def _call(self, method, **parameters):
        number = next(self._numbers)
        self._connection.send(json.dumps({"id": number, "method": method, "params": parameters}))
        replies = map(json.loads, self._connection)
        reply = next(each for each in replies if each.get("id") == number)
        assert reply["type"] == "success", reply
        return reply["result"]

    def goto(self, url):
        self._call("browsingContext.navigate", context=self._tab, url=url, wait="complete")

    def evaluate(self, expression):
        """Its value, which may be in a promise, through JSON."""
        found = self._call(
            "script.evaluate",
            expression=f"Promise.resolve({expression}).then((value) => JSON.stringify(value ?? null))",
            target={"context": self._tab},
            awaitPromise=True,
        )
        assert found["type"] == "success", found
        return json.loads(found["result"]["value"])


@contextmanager
def firefox():
    """It calls its maker's hosts as it starts, so use it only in ``run_isolated``."""
    path = next(filter(None, map(shutil.which, ("firefox-esr", "firefox"))))
    with tempfile.TemporaryDirectory() as profile:
        command = [path, "--headless", "--profile", profile, "--remote-debugging-port", "0"]
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, text=True, **pipes) as process:
            try:
                address = next(
                    m[0] for line in process.stderr if (m := re.search(r"ws://\S+", line))
                )
                threading.Thread(target=process.stderr.read, daemon=True).start()
                with connect(f"{address}/session", max_size=None, proxy=None) as connection:
                    yield Firefox(connection)
            finally:
                process.terminate()
