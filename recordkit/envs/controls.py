"""The methods that users call on any recorder, whichever library it is attached to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from recordkit._base.worker import run_all
from recordkit.sinks.video.tape import ClipTape
from recordkit.tape.recorder import Recorder

CONTROLS = ("pause", "resume", "trigger", "stats", "dump")


class Controls:
    """The methods that every public recorder has. They act on episodes, statistics and video."""

    def _recorders(self) -> Sequence[Recorder]:
        """The recorders to control: one, unless a transform has been cloned onto several envs."""
        raise NotImplementedError

    def _is_paused(self) -> bool:
        return any(recorder.is_paused for recorder in self._recorders())

    def _clip_tapes(self) -> list[ClipTape]:
        tapes = (tape for recorder in self._recorders() for tape in recorder.all_tapes)
        return [tape for tape in tapes if isinstance(tape, ClipTape)]

    def pause(self) -> None:
        """Stop recording until ``resume()``. The episodes and clips in progress end here."""
        run_all(recorder.pause for recorder in self._recorders())

    def resume(self) -> None:
        """Record again from the next step, which may be in the middle of an episode."""
        run_all(recorder.resume for recorder in self._recorders())

    def trigger(self, reason: str = "manual") -> None:
        """Save the last ``lookback`` steps of every sub-env, and return once they are written.

        It is an error if the recorder was made without ``lookback``.

        Args:
            reason: text to store with the steps, as ``episode.reason`` or in a clip's ``info``.
        """
        for recorder in self._recorders():
            recorder.trigger(reason)

    def stats(self) -> dict[str, float]:
        """Return the recorder's counters, by name.

        - ``frames``: the frames taken so far.
        - ``queued_bytes``, ``buffer_bytes``: the bytes that wait in the buffers, and their size.
        - ``memory_bytes``: all the memory that the recorder holds.
        - ``waited_seconds``: how long the env has waited for the recorder.
        - ``clips``: the clips delivered so far, if video is recorded.
        """
        names = ("frames", "queued_bytes", "buffer_bytes", "memory_bytes", "waited_seconds")
        total = Counter(dict.fromkeys(names, 0))
        for recorder in self._recorders():
            total.update(recorder.stats())
        return dict(total)

    def dump(self, suffix: str | None = None, step: int | None = None) -> Path | list[Path] | None:
        """Wait until every step so far is committed, and every finished episode and clip is logged.

        The clip in progress is ended and logged too.

        Args:
            suffix: text to add, after ``_``, to the name of the clip that this call ends.
            step: the step at which to log that clip.

        Returns:
            The file of the latest clip since the last ``dump()``, or a list of files if several
            clips are recorded at once. None if there is no clip, or the logger names no file.
        """
        tapes = self._clip_tapes()
        try:
            run_all(partial(recorder.dump, suffix, step) for recorder in self._recorders())
        finally:
            paths = [path for tape in tapes for path in tape.take_paths()]
        if any(tape.track_count > 1 for tape in tapes):
            return paths
        return paths[-1] if paths else None


class EnvControls(Controls):
    """The controls of an env that has one recorder."""

    _recorder: Recorder

    def _recorders(self) -> Sequence[Recorder]:
        return [self._recorder]

    def _close_before(
        self, close_env: Callable[..., object], /, *args: object, **kwargs: object
    ) -> None:
        """Close the recorder before the env, since a clip may need its last frame rendered."""
        try:
            self._close_recorder()
        finally:
            close_env(*args, **kwargs)

    def _close_recorder(self) -> None:
        run_all([*(tape.render_last_frame for tape in self._clip_tapes()), self._recorder.close])
        self._recorder.unused.give()
