"""Routes and serving. The routes are private to the page."""

from __future__ import annotations

import json
import math
import socket
import threading
import warnings
import webbrowser
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from recordkit.errors import InputError, RecordkitError, RecordkitWarning
from recordkit.reading.drawn import Drawing, DrawnCamera
from recordkit.reading.folders import refuse_foreign
from recordkit.viewer import pages
from recordkit.viewer.library import Library

_STATIC = Path(__file__).parent / "static"
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_PORT = 8765
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
# The page sends this header. A browser lets no other site send it.
_FROM_PAGE = "x-recordkit"
# Other requests wait while one draws, so a long replay is done in turns.
_DRAWING_SECONDS = 0.5
Query = Mapping[str, str]


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so those travel as text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(_plain(value)), status, media_type="application/json")


def _number(query: Query, name: str, most: int = 2**40) -> int:
    text = query.get(name) or "0"
    if not text.isdecimal() or len(text) > 15:
        raise InputError(f"{name} must be a whole number, got {text!r}.")
    return min(int(text), most)


class Api:
    def __init__(self, library: Library) -> None:
        self._library = library

    def contents(self, query: Query) -> Any:
        return self._library.contents()

    def episodes(self, query: Query) -> Any:
        recording = self._library.recording(query.get("rec", ""))
        return pages.table(
            recording, query.get("where", ""), query.get("sort") or "-time", _number(query, "page")
        )

    def _episode(self, query: Query, *, fresh: bool = False) -> Any:
        return self._library.episode(query.get("rec", ""), query.get("id", ""), fresh=fresh)

    def episode(self, query: Query) -> Any:
        return pages.overview(*self._episode(query, fresh=True))

    def series(self, query: Query) -> Any:
        return pages.series(self._episode(query)[0], query.get("key", ""))

    def values(self, query: Query) -> Any:
        episode = self._episode(query).episode
        return pages.values_at(episode, _number(query, "at", episode.stored_steps))

    def picture(self, query: Query) -> Response:
        episode, cameras, obstacle = self._episode(query)
        if not cameras:
            raise InputError(f"This episode has no pictures. {obstacle}")
        camera = cameras[_number(query, "camera", len(cameras) - 1)]
        position = _number(query, "at", episode.stored_steps)
        if isinstance(camera, DrawnCamera):
            if not query.get(_FROM_PAGE):
                raise PermissionError("Only the viewer's own page may have pictures drawn.")
            if (reached := camera.draw_towards(position, _DRAWING_SECONDS)) < position:
                return _json({"reached": reached}, 202)
        found = pages.picture(camera, position)
        if found is None:
            return Response(status_code=204)
        return Response(found[0], media_type="image/png", headers={"X-Step": str(found[1])})

    def clips(self, query: Query) -> Any:
        return pages.clips(
            self._library, query.get("run", ""), query.get("tag", ""), _number(query, "page")
        )

    def clip(self, query: Query) -> Response:
        path = self._library.inside(query.get("file", ""))
        if path.suffix != ".mp4" or not path.is_file():
            raise FileNotFoundError(f"There is no clip at {path}.")
        return FileResponse(path, media_type="video/mp4")

    def scalars(self, query: Query) -> Any:
        return self._library.run(query.get("run", "")).names()

    def curve(self, query: Query) -> Any:
        run, name = query.get("run", ""), query.get("name", "")
        return pages.curve(self._library, run, name, latest_only=bool(query.get("latest")))

    def restarts(self, query: Query) -> Any:
        return [step for step, _ in self._library.run(query.get("run", "")).restarts]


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


def make_app(root: Path, host: str = "127.0.0.1", **drawing: Any) -> Starlette:
    """``drawing`` has ``camera``, ``make_env`` and ``state``, for unfilmed episodes."""
    api, lock = Api(Library(root, Drawing(**drawing, at_once=2))), threading.Lock()
    files = {path.name: path for path in _STATIC.iterdir() if path.suffix in _TYPES}

    def answer(request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        if not _is_own_name(request.headers.get("host", ""), host):
            return _json(
                {"error": "Open this page as localhost, or by the address given to --host."}, 403
            )
        if name in files:
            return FileResponse(files[name], media_type=_TYPES[files[name].suffix])
        if name.startswith("_") or name not in vars(Api):
            return _json({"error": "There is no such page."}, 404)
        method: Callable[[Query], Any] = getattr(api, name)
        try:
            with lock:
                result = method(
                    {**request.query_params, _FROM_PAGE: request.headers.get(_FROM_PAGE, "")}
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

    return Starlette(routes=[Route("/", endpoint), Route("/{name}", endpoint)])


def serve(root: Path, host: str, port: int | None, *, opens_browser: bool, **drawing: Any) -> None:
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
    uvicorn.Server(uvicorn.Config(make_app(root, host, **drawing), log_level="warning")).run(
        [listener]
    )
