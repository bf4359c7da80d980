"""The token that a request must have, and how a browser gets it."""

from __future__ import annotations

import hmac
import html
import os
import secrets
import webbrowser
from pathlib import Path

import platformdirs

from recordkit._base.leases import locked
from recordkit._base.private import private_folder, temporary_folder

_KEY_BYTES = 32


def token_for(root: Path) -> str:
    """The same at each start, so that bookmarks last, and of no use for any other folder."""
    try:
        key = _users_key()
    except OSError as error:
        print(f"This address will change at the next start, since no key can be kept: {error}")
        key = secrets.token_bytes(_KEY_BYTES)
    return hmac.digest(key, os.fsencode(root.resolve()), "sha256").hex()[:32]


def _users_key() -> bytes:
    path = private_folder(platformdirs.user_state_path("recordkit")) / "viewer-key"
    with locked(path):
        path.touch(0o600)
        if len(key := path.read_bytes()) != _KEY_BYTES:
            path.write_bytes(key := secrets.token_bytes(_KEY_BYTES))
    return key


def open_browser(url: str, port: int) -> None:
    """Through a private file, since every user can read the browser's command line."""
    link = html.escape(url)
    page = temporary_folder() / f"viewer-{port}.html"
    page.write_text(f'<meta http-equiv="refresh" content="0; url={link}"><a href="{link}">Open</a>')
    webbrowser.open(page.as_uri())
