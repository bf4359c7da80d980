"""Says which steps a clip shows while it is being written, so that a kill leaves it usable.

A finished clip's ``info`` is in its run's index. Until then it is in a file of lines beside the
clip: first that ``info``, and then a line whenever the spacing of the frames' env steps changes.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from recordkit._base.journal import append_unshared, read_lines
from recordkit.errors import FormatError
from recordkit.pictures.clip import DEFAULT_FPS, Clip, count_frames, progress_file


class ProgressLog:
    """The file beside an unfinished clip that says which steps it shows.

    If the disk refuses a line, the log is removed: a wrong one would be worse than none.
    """

    def __init__(self, clip: Path, info: dict[str, Any]) -> None:
        self._path: Path | None = progress_file(clip)
        self._latest: tuple[int, int] | None = None
        self._append(info)

    def note(self, ticks: list[list[int]]) -> None:
        """``ticks`` has the runs of ``[first, stride, count]`` so far."""
        first, stride, _ = ticks[-1]
        if self._latest != (len(ticks), stride):
            self._latest = len(ticks), stride
            frame = sum(count for _, _, count in ticks[:-1])
            self._append({"frame": frame, "tick": first, "stride": stride})

    def _append(self, entry: dict[str, Any]) -> None:
        if self._path is not None:
            try:
                append_unshared(self._path, entry)
            except OSError:
                self.remove()

    def remove(self) -> None:
        path, self._path = self._path, None
        if path is not None:
            with suppress(OSError):
                path.unlink()


def read_unfinished(path: Path) -> Clip:
    """The clip so far. Its ``info`` has ``unfinished``, and whatever its log says."""
    info: dict[str, Any] = {}
    with suppress(OSError, ValueError, KeyError, TypeError, FormatError):
        described, *lines = read_lines(progress_file(path))
        count = count_frames(path)
        runs = {line["frame"]: line for line in lines if line["frame"] < count}
        ticks = [
            [run["tick"], run["stride"], stop - start]
            for (start, run), stop in zip(runs.items(), [*list(runs)[1:], count], strict=False)
        ]
        info = described | {"frames": count, "ticks": ticks}
    return Clip(path, info.get("fps", DEFAULT_FPS), info | {"unfinished": True})
