"""A real viewer process, and a real browser."""

import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))))
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=flags) as browser,
    ):
        yield browser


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
            yield (
                next(
                    m[0]
                    for line in process.stdout
                    if (m := re.search(r"http://127\.0\.0\.1:\d+/", line))
                ),
                process.pid,
            )
        finally:
            process.kill()


def viewer(path):
    return serving("recordkit", "view", path, "--no-browser", "--port", 0)
