"""One experiment in a run: what each start was given, and the refusal of another.

A *fact* is a hyperparameter, a piece of metadata, or something that tells one env from another.
Facts belong to a *subject*: the run's hyperparameters, or a tag.
"""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from recordkit._base import jobs, journal
from recordkit._base.disk import if_there_is_room
from recordkit._base.leases import locked
from recordkit._secrets import without_secrets
from recordkit.errors import InputError
from recordkit.reading.folders import HPARAMS
from recordkit.runs.folder import read_json, recording_folder
from recordkit.store import format as fmt

EXPERIMENTS = "experiments.jsonl"
Facts = dict[str, object]
# These say how an env is shown or where it runs, and not what it does.
_INCIDENTAL = re.compile(r"render.*|camera_.*|default_camera_config|width|height|device")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_MAX_NAMED = 5


class Claim(NamedTuple):
    """What a writer says of its experiment. Without a ``tag``, the facts are hyperparameters."""

    facts: Facts
    tag: str | None = None
    # Whether the user has said that this is a resume, whatever has changed.
    is_resume: bool = False


def _dotted_leaves(tree: Mapping[str, object], prefix: str) -> Iterator[tuple[str, object]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _dotted_leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def as_facts(tree: Mapping[str, Any]) -> Facts:
    """The leaves of nested dicts, without what differs from one process to the next."""
    return dict(_dotted_leaves(_reproducible(tree), ""))


def _reproducible(value: object) -> Any:
    """A value as JSON holds it, without secrets or memory addresses."""
    return json.loads(_ADDRESS.sub("", json.dumps(without_secrets(value), default=repr)))


def env_facts(description: Mapping[str, Any], metadata: object) -> Facts:
    """The facts that tell one env from another, given the env's part of a shard's header."""
    facts = as_facts({"metadata": metadata or {}})
    if description.get("env"):
        facts["the env"] = description["env"]
    if isinstance(spec := description.get("env_spec"), dict):
        arguments = (spec.get("kwargs") or {}).items()
        kwargs = {name: value for name, value in arguments if not _INCIDENTAL.fullmatch(name)}
        facts["the env's arguments"] = _reproducible(kwargs)
        facts["the env's max_episode_steps"] = spec.get("max_episode_steps")
    for kind, spaces in (description.get("spaces") or {}).items():
        for name, space in spaces.items():
            if (size := space.get("n", space.get("shape"))) is not None:
                facts[f"the size of the {kind} space {name!r}"] = size
    return facts


def _unlogged_facts(run: Path, tag: str | None) -> Facts:
    """The facts in the files of a run that is older than the log of experiments."""
    if tag is None:
        return as_facts(read_json(run / HPARAMS))
    headers = recording_folder(run, tag).glob(f"*{fmt.SHARD_SUFFIX}/{fmt.HEADER}")
    header = read_json(newest) if (newest := max(headers, default=None)) else {}
    return env_facts(header | {"spaces": None}, header.get("metadata"))


def _is_same(first: object, second: object) -> bool:
    return bool(first == second or json.dumps(first) == json.dumps(second))  # NaN equals NaN.


class Experiment:
    """One logger's view of its run's log of experiments. ``token`` identifies the logger."""

    def __init__(self, run: Path, token: str, made_at: float) -> None:
        self._run, self._token, self._made_at = run, token, made_at

    def _lines(self, tag: str | None) -> list[journal.Entry]:
        lines = journal.read_lines(self._run / EXPERIMENTS)
        of_subject = (line for line in lines if line.get("tag") == tag)
        # Each rank has hyperparameters of its own, since its seed or its device may differ.
        return [line for line in of_subject if tag or line.get("rank") == jobs.rank()]

    def _changes(self, claim: Claim, start: int) -> list[tuple[str, object]]:
        """The facts of a claim, made in this start, that differ from the run's, with old values.

        A fact may have any value that it has had since it was last allowed to change. A logger may
        change what it has said itself, and the workers of one job may have different envs.
        """
        lines = self._lines(claim.tag)
        if not lines and (claim.tag or not jobs.rank()):
            lines = [{"facts": _unlogged_facts(self._run, claim.tag)}]
        changes = []
        for name, value in claim.facts.items():
            stating = [line for line in lines if name in line.get("facts", ())]
            if any(line.get("logger") == self._token for line in stating):
                continue
            changed_in = [line["start"] for line in stating if name in line.get("changed", ())]
            since = max(changed_in, default=0)
            stating = [line for line in stating if line.get("start", 0) >= since]
            known = [line["facts"][name] for line in stating]
            are_peers = claim.tag and all(self._is_peer(line, start) for line in stating)
            if known and not are_peers and not any(_is_same(old, value) for old in known):
                changes.append((name, known[-1]))
        return changes

    def _is_peer(self, line: journal.Entry, start: int) -> bool:
        """Whether a line is from another worker of this job and start.

        In one process, a peer is a sub-env that was first reset after this one was built.
        """
        is_same_job = (line.get("start"), line.get("job")) == (start, jobs.job())
        is_elsewhere = (line.get("pid"), line.get("rank")) != (os.getpid(), jobs.rank())
        return is_same_job and (is_elsewhere or line.get("time", 0) > self._made_at)

    def check(self, claim: Claim, start: int) -> list[str]:
        """Refuse a claim that differs, unless it is a resume. Returns the facts that it changes."""
        changes = self._changes(claim, start)
        if changes and not claim.is_resume:
            named = [
                f"{name} was {old!r:.200} and is now {claim.facts[name]!r:.200}"
                for name, old in changes[:_MAX_NAMED]
            ]
            more = f"; and {len(changes) - _MAX_NAMED} more" if changes[_MAX_NAMED:] else ""
            where = f" under the tag {claim.tag!r}" if claim.tag else ""
            raise InputError(
                f"The run {self._run} holds another experiment{where}: {'; '.join(named)}{more}. "
                "For a run of its own, choose another folder or name, or pass if_exists='new'. If "
                "this does go on from that one, pass if_exists='resume'. Both are options of "
                "record() and of every logger."
            )
        return [name for name, _ in changes]

    def note(self, claim: Claim, start: int) -> None:
        """Check a claim, and add it to the log."""
        path = self._run / EXPERIMENTS
        with if_there_is_room(), locked(path):
            line: journal.Entry = {"start": start, "tag": claim.tag, "facts": claim.facts}
            line |= {"changed": self.check(claim, start), "logger": self._token}
            line |= {"job": jobs.job(), "rank": jobs.rank(), "pid": os.getpid()}
            is_noted = any(noted | line == noted for noted in self._lines(claim.tag))
            if claim.facts and not is_noted:
                journal.append_unshared(path, line | {"time": time.time()})


def hparams_by_start(run: Path) -> dict[int, Facts]:
    """The hyperparameters that the lowest rank logged in each start, by their dotted names."""
    lines = [line for line in journal.read_lines(run / EXPERIMENTS) if line.get("tag") is None]
    lowest = min((line.get("rank", 0) for line in lines), default=0)
    by_start: dict[int, Facts] = {}
    for line in lines:
        match line:
            case {"rank": rank, "start": int(start), "facts": dict(facts)} if rank == lowest:
                by_start[start] = by_start.get(start, {}) | facts
    return by_start
