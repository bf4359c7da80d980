"""Serves the page and its routes, to whoever has the token."""

from __future__ import annotations

import hmac
import html
import os
import secrets
import socket
import threading
import warnings
import webbrowser
from pathlib import Path
from urllib.parse import urlsplit

import platformdirs
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from recordkit._base.disk import private_folder, temporary_folder
from recordkit._base.leases import locked
from recordkit.errors import RecordkitError, RecordkitWarning
from recordkit.page import STATIC
from recordkit.page.encoding import as_json
from recordkit.reading.folders import refuse_foreign
from recordkit.store.dropped import repeated_after_drops
from recordkit.viewer.routes import Query, Routes

_KEY_BYTES = 32


def token_for(root: Path) -> str:
    """A token that is the same at each start, so bookmarks last, and opens no other folder."""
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
    """Open the page through a private file, since every user can read a browser's command line."""
    link = html.escape(url)
    page = temporary_folder() / f"viewer-{port}.html"
    page.write_text(f'<meta http-equiv="refresh" content="0; url={link}"><a href="{link}">Open</a>')
    webbrowser.open(page.as_uri())


_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_PORT = 8765
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; media-src blob:; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "private, no-cache",
}
_NO_TOKEN = "This needs the viewer's token. Open the whole address that `recordkit view` printed."
# The one route that writes, and so takes POST and not GET.
_WRITING = "label"


def _json(value: object, status: int = 200) -> Response:
    return Response(as_json(value), status, media_type="application/json")


def _is_own_name(host: str, bound: str) -> bool:
    """Whether a request's host names this server.

    Any other name means that another site has pointed its DNS at this machine.
    """
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    if name in ("localhost", "127.0.0.1", "::1", bound.lower()):
        return True
    is_address = ":" in name or name.replace(".", "").isdecimal()
    return bound in ("0.0.0.0", "::") and (is_address or name == socket.gethostname().lower())


def _make_app(routes: Routes, token: str, host: str) -> Starlette:
    files = {path.name: path.read_bytes() for path in STATIC.iterdir() if path.suffix in _TYPES}

    def answer(request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        if not _is_own_name(request.headers.get("host", ""), host):
            advice = "Open this page as localhost, or by the address given to --host."
            return _json({"error": advice}, 403)
        if (request.method == "POST") != (name == _WRITING):
            return _json({"error": f"This route does not take {request.method}."}, 405)
        # Not a cookie: a browser would send that to every port of this machine, whoever's it is.
        sent_token = request.query_params.get("token", "")
        has_token = hmac.compare_digest(sent_token.encode(), token.encode())
        if name == "index.html" and not has_token:
            return PlainTextResponse(_NO_TOKEN, 403)
        if name in files:  # The scripts and the style are the same for everyone.
            return Response(files[name], media_type=_TYPES[Path(name).suffix])
        if not has_token:
            return _json({"error": _NO_TOKEN}, 403)
        if name.startswith("_") or name not in vars(Routes):
            return _json({"error": "There is no such page."}, 404)
        try:
            result = repeated_after_drops(getattr(routes, name))(Query(request.query_params))
        except PermissionError as error:
            return _json({"error": str(error)}, 403)
        except KeyError as error:
            return _json({"error": error.args[0]}, 404)
        except (RecordkitError, OSError, ImportError) as error:
            status = 404 if isinstance(error, FileNotFoundError) else 400
            return _json({"error": str(error)}, status)
        return result if isinstance(result, Response) else _json(result)

    def endpoint(request: Request) -> Response:
        response = answer(request)
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    named = Route("/{name}", endpoint, methods=["GET", "POST"])
    return Starlette(routes=[Route("/", endpoint), named])


def serve(root: Path, routes: Routes, host: str, port: int | None, *, opens_browser: bool) -> None:
    """Serve ``routes`` until Ctrl-C. With no ``port``, it takes 8765 or else a free one."""
    refuse_foreign(root)
    if not root.is_dir():
        raise FileNotFoundError(
            f"{root} is not a folder. Give a recording, a run or a folder of runs."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, _PORT if port is None else port), family=family)
    except OSError:
        if port is not None:
            raise
        listener = socket.create_server((host, 0), family=family)
    # Connections inherit this. Without it, each small reply waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    port, token = listener.getsockname()[1], token_for(root)
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}/?token={token}"
    print(f"Viewing {root} at {url} (Ctrl-C stops it)", flush=True)
    if opens_browser:
        threading.Thread(target=open_browser, args=(url, port), daemon=True).start()
    warnings.simplefilter("ignore", RecordkitWarning)  # Damage is shown on the page.
    config = uvicorn.Config(_make_app(routes, token, host), log_level="warning")
    uvicorn.Server(config).run([listener])
