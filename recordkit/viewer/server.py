"""Serves the page and its routes, to this machine's browser and to no other site."""

from __future__ import annotations

import socket
import threading
import warnings
import webbrowser
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from recordkit.errors import RecordkitError, RecordkitWarning
from recordkit.page import STATIC
from recordkit.page.encoding import as_json
from recordkit.reading.drawn import Drawing
from recordkit.reading.folders import refuse_foreign
from recordkit.viewer.library import Library
from recordkit.viewer.routes import Query, Routes

_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_PORT = 8765
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; media-src blob:; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
# The page sends this header. A browser lets no other site send it.
_FROM_PAGE = "x-recordkit"
# The one route that writes, and so takes POST and not GET.
_WRITING = "label"


def _json(value: Any, status: int = 200) -> Response:
    return Response(as_json(value), status, media_type="application/json")


def _is_own_name(host: str, bound: str) -> bool:
    """A foreign name here means that another site has pointed its DNS at this machine."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    if name in ("localhost", "127.0.0.1", "::1", bound.lower()):
        return True
    is_address = ":" in name or name.replace(".", "").isdecimal()
    return bound in ("0.0.0.0", "::") and (is_address or name == socket.gethostname().lower())


def make_app(
    root: Path,
    host: str = "127.0.0.1",
    may_edit: bool = False,
    flags: Sequence[str] = (),
    **drawing: Any,
) -> Starlette:
    """``drawing`` has ``camera``, ``make_env`` and ``state``, for unfilmed episodes.

    ``flags`` say the same on a command line.
    """
    routes = Routes(Library(root), Drawing(**drawing, at_once=2), may_edit, flags)
    files = {path.name: path for path in STATIC.iterdir() if path.suffix in _TYPES}

    def answer(request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        if not _is_own_name(request.headers.get("host", ""), host):
            return _json(
                {"error": "Open this page as localhost, or by the address given to --host."}, 403
            )
        if (request.method == "POST") != (name == _WRITING):
            return _json({"error": f"This route does not take {request.method}."}, 405)
        if name in files:
            return FileResponse(files[name], media_type=_TYPES[files[name].suffix])
        if name.startswith("_") or name not in vars(Routes):
            return _json({"error": "There is no such page."}, 404)
        try:
            result = getattr(routes, name)(
                Query(request.query_params, _FROM_PAGE in request.headers)
            )
        except PermissionError as error:
            return _json({"error": str(error)}, 403)
        except KeyError as error:
            return _json({"error": error.args[0]}, 404)
        except (RecordkitError, OSError) as error:
            return _json(
                {"error": str(error)}, 404 if isinstance(error, FileNotFoundError) else 400
            )
        return result if isinstance(result, Response) else _json(result)

    def endpoint(request: Request) -> Response:
        response = answer(request)
        response.headers.update(_HEADERS)
        return response

    named = Route("/{name}", endpoint, methods=["GET", "POST"])
    return Starlette(routes=[Route("/", endpoint), named])


def serve(root: Path, host: str, port: int | None, *, opens_browser: bool, **options: Any) -> None:
    """``options`` are those of ``make_app``."""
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
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
    print(f"Viewing {root} at {url} (Ctrl-C stops it)", flush=True)
    if opens_browser:
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
    warnings.simplefilter("ignore", RecordkitWarning)  # Damage is shown on the page.
    uvicorn.Server(uvicorn.Config(make_app(root, host, **options), log_level="warning")).run(
        [listener]
    )
