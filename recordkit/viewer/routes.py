"""The routes. Each is a method of ``Routes`` that turns a request's parameters into an answer."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from starlette.responses import FileResponse, HTMLResponse, Response

from recordkit._base.dtypes import Key, key_names
from recordkit._base.names import finished_suffix, shell_command
from recordkit.errors import InputError
from recordkit.page import encoding
from recordkit.page.encoding import size_of, totals
from recordkit.pictures.clip import RAW_SUFFIX
from recordkit.reading.episode import Episode
from recordkit.reading.query import completions, step_in_question
from recordkit.reading.query.syntax import named_literal, parse_order
from recordkit.replay.drawn import Drawing, scene_page
from recordkit.replay.scene import POLICY
from recordkit.store.labels import Label
from recordkit.viewer import answers, curves, media
from recordkit.viewer.library import Library
from recordkit.viewer.opened import Opened, OpenEpisodes, picture_batch

_BINARY = "application/octet-stream"
_MOST_VALUES = 1 << 25


@dataclass(frozen=True)
class Query:
    """A request's parameters."""

    parameters: Mapping[str, str]

    def text(self, name: str) -> str:
        return self.parameters.get(name, "")

    def lines(self, name: str) -> list[str]:
        return [line for line in self.text(name).split("\n") if line]

    def number(self, name: str, most: int = 2**40) -> int:
        return min(_whole(name, self.text(name) or "0"), most)

    def real(self, name: str, default: float) -> float:
        try:
            return float(self.text(name) or default)
        except ValueError:
            raise InputError(f"{name} must be a number, got {self.text(name)!r}.") from None

    @property
    def selection(self) -> tuple[str, str]:
        return self.text("where"), self.text("sort").strip() or "-time"


def _whole(name: str, text: object) -> int:
    if not str(text).isdecimal() or len(str(text)) > 15:
        raise InputError(f"{name} must be a whole number, got {text!r}.")
    return int(str(text))


def _key(episode: Episode, name: object) -> Key:
    for key, text in key_names(episode.schema).items():
        if text == name:
            return key
    raise InputError(f"This episode has no key {name!r}.")


class Routes:
    """The viewer's routes, a public method each. Any number of threads may call them at once."""

    def __init__(
        self,
        root: Path,
        new_drawing: Callable[[str], Drawing],
        flags: Sequence[str],
        may_edit: bool,
    ) -> None:
        """``new_drawing`` draws from a viewpoint, and ``flags`` are its options for a command."""
        self._library, self._may_edit, self._flags = Library(root), may_edit, flags
        self._episodes = OpenEpisodes(self._library, new_drawing)
        self._scene = functools.lru_cache(2)(
            lambda sides, is_dark: scene_page([opened.episode for opened in sides], is_dark)
        )

    def contents(self, query: Query) -> object:
        return self._library.contents() | {"mayEdit": self._may_edit}

    # Finding episodes.

    def episodes(self, query: Query) -> object:
        snapshot, columns = self._library.snapshot(query.text("rec")), query.lines("columns")
        rows = answers.table(snapshot, *query.selection, query.number("page"), tuple(columns))
        return rows | {"commands": self._commands(snapshot.episodes.path, query)}

    def _commands(self, recording: Path, query: Query) -> dict[str, str]:
        """For each format, the command that exports the selection as it is shown."""
        where, sort = query.selection
        chosen = [str(recording), *[f"--where={where}"] * bool(where.strip()), f"--sort={sort}"]
        viewpoint = query.text("viewpoint")
        drawing = [flag for flag in self._flags if not (viewpoint and flag.startswith("--camera="))]
        drawing += [f"--camera={viewpoint}"] * bool(viewpoint)
        outputs = {name: [*drawing, "-o", f"episodes.{name}"] for name in ("html", "mp4")}
        outputs |= {name: ["-o", f"episodes.{name}"] for name in ("hdf5", "npz", "parquet", "csv")}
        for name in ("lerobot", "recording"):
            outputs[name] = ["-f", name, "-o", f"episodes-{name}"]
        return {
            format: shell_command("recordkit", "export", *chosen, *output)
            for format, output in outputs.items()
        }

    def reasons(self, query: Query) -> object:
        return answers.reasons(self._library.snapshot(query.text("rec")), query.text("where"))

    def rate(self, query: Query) -> object:
        return answers.rate(self._library.snapshot(query.text("rec")), query.text("where"))

    def completions(self, query: Query) -> object:
        return completions(self._library.recording(query.text("rec"))._places)

    def filmed(self, query: Query) -> object:
        """For each of some episodes, where its pictures come from, or why it has none."""
        recording, sources = self._library.recording(query.text("rec")), {}
        for identifier in query.lines("ids")[: answers.PAGE_ROWS]:
            if identifier in recording:
                opened = self._episodes.open_once(recording[identifier])
                source = "stored" if opened.stored else "on demand" if opened.cameras else "none"
                sources[identifier] = {"source": source, "why": opened.obstacle}
        return sources

    def neighbours(self, query: Query) -> object:
        snapshot = self._library.snapshot(query.text("rec"))
        return answers.neighbours(snapshot, *query.selection, query.text("id"))

    def telling(self, query: Query) -> object:
        """The step that the filter, or else the order, is about."""
        episode, (where, sort) = self._open(query).episode, query.selection
        for text in (where, parse_order(sort)[0]):
            try:
                if (step := step_in_question(episode._places, text)) is not None:
                    return {"step": step, "query": text}
            except InputError:  # It names what this episode's shard lacks.
                continue
        return {}

    def label(self, query: Query) -> object:
        if not self._may_edit:
            raise PermissionError("The viewer is read-only. To label, start it with --edit.")
        episode = self._open(query).episode
        changes: dict[str, Label | None] = dict.fromkeys(query.lines("remove"))
        changes |= dict(map(named_literal, query.lines("set")))
        for name, value in map(named_literal, query.lines("toggle")):
            changes[name] = None if episode.labels.get(name) == value else value
        episode.label(**changes)
        return episode.labels

    # One episode.

    def _open(self, query: Query, *, fresh: bool = False) -> Opened:
        return self._episodes.get(
            query.text("rec"), query.text("id"), query.text("viewpoint"), fresh=fresh
        )

    def _open_other(self, query: Query) -> Opened:
        return self._episodes.get(query.text("rec2"), query.text("id2"), query.text("viewpoint"))

    def episode(self, query: Query) -> object:
        return self._open(query, fresh=True).overview()

    def numbers(self, query: Query) -> Response:
        """The bytes of the rectangles in ``parts``: a key or null for totals, steps and entries."""
        episode, chunks, count = self._open(query).episode, [], 0
        try:
            listed = json.loads(query.text("parts"))
            parts = [(name, start, stop, first, last) for name, start, stop, first, last in listed]
        except (ValueError, TypeError) as error:
            raise InputError(f"parts is malformed: {error}.") from None
        for name, *bounds in parts:
            start, stop, first, last = (_whole("A bound", bound) for bound in bounds)
            if stop > episode.stored_steps:
                raise InputError(f"The episode has only {episode.stored_steps:,} steps now.")
            if name is None:
                chunks.append(totals(episode, range(start, stop)))
                continue
            key = _key(episode, name)
            rows, entries = range(start, stop), range(first, min(last, size_of(episode, key)))
            count += len(rows) * len(entries)
            if count > _MOST_VALUES or episode.schema[key].encoding == "json":
                raise InputError(f"Ask for numbers only, and for at most {_MOST_VALUES:,} at once.")
            chunks += encoding.rectangle(episode, key, rows, entries)
        return Response(b"".join(chunks), media_type=_BINARY)

    def texts(self, query: Query) -> object:
        episode = self._open(query).episode
        rows = range(query.number("start"), query.number("stop", episode.stored_steps))
        return encoding.texts(episode, _key(episode, query.text("key")), rows)

    def frames(self, query: Query) -> Response:
        opened = self._open(query, fresh=bool(query.text("fresh")))
        last = opened.episode.stored_steps
        positions = [min(_whole("at", text), last) for text in query.lines("at")]
        options = query.number("side"), bool(query.text("exact"))
        batch = picture_batch(opened, query.number("camera"), positions, *options)
        return Response(batch, media_type=_BINARY)

    # Two episodes.

    def offers(self, query: Query) -> object:
        return answers.offers(self._library, self._open(query).episode)

    def difference(self, query: Query) -> object:
        return answers.difference(self._open(query).episode, self._open_other(query).episode)

    def partner(self, query: Query) -> object:
        current, other = self._open(query).episode, self._open_other(query).episode
        successor = self._episodes.get(query.text("rec"), query.text("successor")).episode
        among = self._library.recording(query.text("rec2"))
        return answers.partner(current, other, successor, among)

    def scene(self, query: Query) -> object:
        """The 3D page of an episode or a pair. With ``prepare``, it is only made ready."""
        opened = self._open(query), *([self._open_other(query)] if query.text("id2") else [])
        page = self._scene(opened, bool(query.text("dark")))
        policy = {"Content-Security-Policy": f"{POLICY}; frame-ancestors 'self'"}
        return {} if query.text("prepare") else HTMLResponse(page, headers=policy)

    # Two evaluations.

    def evaluations(self, query: Query) -> object:
        return answers.evaluations(self._library)

    def comparison(self, query: Query) -> object:
        a, b = (self._library.snapshot(query.text(side)) for side in "ab")
        on = query.text("on") or "return"
        return answers.comparison(a, query.text("whereA"), b, query.text("whereB"), on)

    # Runs.

    def runs(self, query: Query) -> object:
        return {name: curves.describe_run(self._library, name) for name in query.lines("runs")}

    def trends(self, query: Query) -> object:
        bounds = query.real("start", -math.inf), query.real("stop", math.inf)
        options = bounds, bool(query.text("latest")), bool(query.text("sample"))
        name = query.text("name")
        return [curves.trend(self._library, run, name, *options) for run in query.lines("runs")]

    def grid(self, query: Query) -> object:
        runs, tag, page = query.lines("runs"), query.text("tag"), query.number("page")
        return media.grid(self._library, runs, tag, page, bool(query.text("newest")))

    def clip(self, query: Query) -> Response:
        if not query.text("convert"):
            return FileResponse(self._file(query, ".mp4"), media_type="video/mp4")
        path = self._file(query, ".mp4", ".pt", RAW_SUFFIX)
        return Response(media.converted(path, query.real("fps", 0)), media_type="video/mp4")

    def origin(self, query: Query) -> object:
        return media.episode_of(self._library, query.text("run"), query.text("file"))

    def media(self, query: Query) -> object:
        return media.listing(self._library, query.lines("runs"))

    def logged(self, query: Query) -> object:
        run, kind, name = query.text("run"), query.text("kind"), query.text("name")
        return media.read(self._library, run, kind, name, query.number("at"))

    def image(self, query: Query) -> Response:
        return FileResponse(self._file(query, ".png"), media_type="image/png")

    def _file(self, query: Query, *suffixes: str) -> Path:
        path = self._library.inside(query.text("file"))
        if finished_suffix(path) not in suffixes or not path.is_file():
            raise FileNotFoundError(f"There is no such file at {path}.")
        return path
