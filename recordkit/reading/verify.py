"""Checks every committed byte of a recording against its checksum."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from recordkit.errors import FormatError
from recordkit.reading.folders import copies_of, shard_folders, stored_files
from recordkit.store import format as fmt
from recordkit.store.files import Folder
from recordkit.store.joining import split_episodes
from recordkit.store.shard import NewerFormatError, Shard

_BLOCK = 4 << 20


@dataclass
class Report:
    """What ``verify`` checked in one recording, and the damage that it found."""

    path: str
    shards: int = 0
    episodes: int = 0
    checked_bytes: int = 0
    damage: list[str] = field(default_factory=list)
    # The shards whose writer is still running, or was killed. That is not damage.
    unclosed: list[str] = field(default_factory=list)


def verify(path: Path, progress: Callable[[int, int], object] = lambda done, total: None) -> Report:
    """Check a recording's files. ``progress`` is called with the bytes checked and the total."""
    report = Report(str(path))
    total, readable = Folder(path).size(), []
    folders = shard_folders(path)
    for folder in folders:
        try:
            shard = Shard(folder)
            report.damage += shard.problems
            _check_files(shard, report, lambda: progress(report.checked_bytes, total))
            _check_log(shard, report)
            report.damage += shard.labels.damage()
            report.episodes += len(shard.outcomes["end"])
        except NewerFormatError:
            raise
        except (FormatError, FileNotFoundError) as error:
            if not os.path.lexists(folder):  # It has just been dropped.
                folders += [copy for copy in copies_of(folder) if copy not in folders]
                continue
            report.damage.append(str(error).partition(" `recordkit verify`")[0])
        else:
            report.unclosed += [] if shard.is_closed else [folder.name]
            readable.append(shard)
        report.shards += 1
    with suppress(FormatError):  # The damage has been named above.
        report.episodes -= sum(len(pieces) - 1 for pieces in split_episodes(readable))
    return report


def missing_files(run: Path) -> list[str]:
    """The clips and other files that a run's index lists, and that are gone."""
    gone = [file for file in stored_files(run) if not os.path.lexists(run / file)]
    listed = stored_files(run) if gone else {}  # Some may have been dropped meanwhile.
    return [f"{run / file} was logged, but is gone" for file in gone if file in listed]


def _check_files(shard: Shard, report: Report, progress: Callable[[], object]) -> None:
    for name, (size, expected) in shard.files.items():
        path, crc = shard.path / name, 0
        with path.open("rb") as file:
            for start in range(0, size, _BLOCK):
                block = file.read(min(_BLOCK, size - start))
                crc = crc32(block, crc)
                report.checked_bytes += len(block)
                progress()
            if crc != expected:
                report.damage.append(f"{path} has changed: its checksum is wrong")
            elif shard.is_closed and file.read(1):
                report.damage.append(f"{path} has bytes after its end, which readers ignore")


def _check_log(shard: Shard, report: Report) -> None:
    path = shard.path / fmt.COMMITS
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(fmt.MAX_JSON_BYTES), b""), 1):
            # A kill may leave a torn last line, but not a whole one whose newline is another byte.
            is_whole = line.endswith(b"\n") or fmt.parse_commit(line[:-1] + b"\n") is not None
            if (is_whole or shard.is_closed) and fmt.parse_commit(line) is None:
                report.damage.append(f"{path} has a damaged commit on line {number}")
                return
