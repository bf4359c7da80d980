"""The flight recorder that ``episode_lookback`` puts over all of a batch's sub-envs."""

from __future__ import annotations

from recordkit._base.dtypes import Array
from recordkit._base.names import shell_command
from recordkit.sinks.episodes.tape import EpisodeTape
from recordkit.tape.batch import Batch

_MAX_REPORTS = 10


class FlightTape(EpisodeTape):
    """A tape of episodes that saves into a recording of its own, and says when it has."""

    tag_suffix = "-flight"
    advice = "Lower the size of the batch, or drop episode_lookback."
    _reported: frozenset[str] = frozenset()

    def _on_alarm(self, batch: Batch, row: int, reason: str, lanes: Array) -> None:
        """Each reason is told once, since a sub-env that has blown up may never recover."""
        if reason in self._reported or len(self._reported) == _MAX_REPORTS:
            return
        self._reported |= {reason}
        first, *others = lanes.nonzero()[0].tolist()
        run = self.recorder.home.path
        assert run is not None
        self.inbox.warn_once(
            reason,
            f"Sub-env {self.lanes.envs[first]}{f' and {len(others):,} more' if others else ''} had "
            f"a {reason}. That was at step {batch.step[row, first]} of its episode, step "
            f"{batch.env_step[row]} of the env and training step {batch.global_step[row]}. Its "
            f"last {self.selection.lookback} steps are in the recording {self.tag!r}. See them "
            f"with: {shell_command('recordkit', 'view', run)}",
        )
