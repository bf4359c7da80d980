"""The step that each name of a run takes when a call gives none."""

from __future__ import annotations

from collections.abc import Callable, Mapping


class Steps:
    """``first`` gives the step with which a name not yet seen begins."""

    def __init__(self, known: dict[tuple[str, str], int], first: Callable[[str, str], int]) -> None:
        self._next = known
        self._first = first

    def take(self, kind: str, name: str, step: int | None) -> int:
        following = self._next.get((kind, name))
        if following is None:
            following = self._first(kind, name)
        if step is None:
            step = following
        self._next[kind, name] = following if following > step else step + 1
        return step

    def save(self) -> dict[str, int]:
        return {f"{kind}/{name}": step for (kind, name), step in self._next.items()}

    def load(self, saved: Mapping[str, int]) -> None:
        """No counter goes back, so nothing is logged twice at one step."""
        for joined, step in saved.items():
            kind, _, name = joined.partition("/")
            known = self._next.get((kind, name), 0)
            self._next[kind, name] = max(known, step, self._first(kind, name))
