"""Reads ``step,value`` rows, as we and TorchRL write them or as a spreadsheet saves them again."""

from __future__ import annotations

import csv
import io
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.errors import FormatError, warn

ROW = b"%d,%a\n"
_LOGGED_ROW = re.compile(rb"-?\d+,-?(\d+\.\d+(e[-+]\d\d+)?|\de[-+]\d\d+|nan|inf)")
_START_OF_ROW = re.compile(rb"-?\d*(,[-+.\deinaf]*)?")
# A file system fills with zeros what it had not yet written at a crash.
_ZEROED_ROW = re.compile(rb"(?m)^.*\0\0.*\n?")
_TAIL_BYTES = 1 << 16
_ROW_DTYPE = np.dtype([("step", np.int64), ("value", np.float64)])
# Before 2.3, numpy would read a step of 1.5 as 1.
_READS_FRACTIONS = np.lib.NumpyVersion(np.__version__) < "2.3.0"
_GROUPED_DIGITS = re.compile(r"-?[1-9]\d{0,2}([,. '\u00a0\u202f]\d{3})+")
_STEP_HEADING = re.compile(r"(global)?[_ ]?steps?")


class _Header(NamedTuple):
    """Which of a file's columns have the steps and the values, and how many columns it has."""

    step: int
    value: int
    width: int
    delimiter: str


def _cut_row_length(tail: bytes) -> int:
    """The length of a last row that has been cut, given the end of a file.

    A logger ends every row with a newline. Without it, even ``8.5`` may be the start of
    ``8.5e-05``. A spreadsheet may leave it out, but then the other rows are not a logger's either.
    """
    *rows, last = tail.split(b"\n")
    is_logged = all(map(_LOGGED_ROW.fullmatch, rows[len(tail) == _TAIL_BYTES :][-20:]))
    is_cut = b"\0\0" in last or (is_logged and _START_OF_ROW.fullmatch(last.rstrip(b"\0")))
    return len(last) if is_cut else 0


def _head_and_tail(path: Path) -> tuple[bytes, bytes]:
    """A file's first line and its last bytes."""
    with suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        first = file.readline(_TAIL_BYTES)
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        return first, file.read()
    return b"", b""


def _is_plain(first_line: bytes) -> bool:
    """Whether a file has no header: it is empty, or begins as a logger's does."""
    return not first_line or bool(re.fullmatch(rb"-?\d+,[-+.\deinaf]*\s*", first_line))


def prepare_for_rows(path: Path) -> None:
    """Make a file fit to be appended to, whatever a crash or a spreadsheet has done to it."""
    first_line, tail = _head_and_tail(path)
    if cut := _cut_row_length(tail):  # More rows would make the cut one look whole.
        os.truncate(path, path.stat().st_size - cut)
    if not _is_plain(first_line):
        with suppress(FormatError):
            if _read_leniently(path, _whole_rows(path.read_bytes()))[1] is not None:
                with path.open("ab") as file:
                    file.write(b"\nstep,value\n")


def last_step(path: Path) -> int | None:
    """The highest step among a file's last rows, or None if it has no rows."""
    first_line, tail = _head_and_tail(path)
    if not _is_plain(first_line):
        with suppress(FormatError):
            rows, _ = _read_leniently(path, _whole_rows(path.read_bytes()))
            return max((step for step, _ in rows), default=None)
    steps = re.findall(rb"(?:^|[\r\n])(-?\d{1,18}),[^\0\r\n]+(?![^\r\n])", tail)
    return max(map(int, steps), default=None)


def _whole_rows(data: bytes) -> bytes:
    data = data[: len(data) - _cut_row_length(data[-_TAIL_BYTES:])]
    return _ZEROED_ROW.sub(b"", data) if b"\0\0" in data else data


def cut_warning(path: Path) -> str:
    return (
        f"{path} is damaged: a row was cut short, as by a crash or an unfinished copy, and is "
        "left out. If you edited the file and its last row is whole, end it with a newline."
    )


def read_scalars(path: Path) -> tuple[Array, Array]:
    """A file's steps and values. A damaged row is left out, with a warning."""
    data = path.read_bytes()
    whole = _whole_rows(data)
    if len(whole) < len(data):
        warn(cut_warning(path))
    with suppress(ValueError):
        return parse_rows(whole)
    rows = np.array(_read_leniently(path, whole)[0], _ROW_DTYPE)
    return rows["step"].copy(), rows["value"].copy()


def parse_rows(data: bytes) -> tuple[Array, Array]:
    """Steps and values, quickly, from rows as a logger writes them. Others give a ValueError."""
    if not data[:1].isdigit() or (_READS_FRACTIONS and re.search(rb"(?m)^-?\d*[^-\d,\r\n]", data)):
        raise ValueError("these are not plain rows")
    rows = np.loadtxt(io.BytesIO(data), _ROW_DTYPE, delimiter=",", comments=None, ndmin=1)
    return rows["step"].copy(), rows["value"].copy()


def _read_leniently(path: Path, data: bytes) -> tuple[list[tuple[int, float]], _Header | None]:
    """Parse an edited file. Returns its rows, and its last header unless that is step,value."""
    text = data.decode("utf-8-sig", "replace")
    if "\0" in text:
        raise FormatError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.")
    rows: list[tuple[int, float]] = []
    header = None
    for number, line in enumerate(text.splitlines(), 1):
        # Chosen per line, because a resumed run appends commas to whatever the file has become.
        delimiter = next((mark for mark in ";\t|" if mark in line), ",")
        if header is not None and line != "step,value":
            delimiter = header.delimiter
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            cells = [cell.strip().replace("\u2212", "-") for cell in cells]
            filled = [cell for cell in cells if cell]
            if not any(re.match(r"[-+]?\d", cell) for cell in filled):
                headings = [cell.casefold() for cell in cells]
                if "value" in headings or any(map(_STEP_HEADING.fullmatch, headings)):
                    header = _as_header(f"Line {number} of {path}", headings, delimiter)
                    continue
                if not (filled and rows):
                    continue  # An empty row, a title, or a header with other names.
            if header is not None and not any(cells[header.width :]):
                filled = [cells[header.step], cells[header.value]]
            step, value = filled
            rows.append((_parse_step(step), _parse_value(value, decimal_comma=delimiter != ",")))
        except FormatError:
            raise
        except (ValueError, OverflowError, IndexError, csv.Error):
            raise FormatError(
                f"Line {number} of {path} is {line[:60]!r}. Each row must be a whole step and a "
                "number without thousands separators, such as 1000,0.25. Further columns need a "
                "header that names step and value."
            ) from None
    if not rows and any(character.isdigit() for character in text):
        raise FormatError(f"{path} has no rows of a step and a number, such as 1000,0.25.")
    return rows, header


def _as_header(place: str, headings: list[str], delimiter: str) -> _Header | None:
    """Find the step and value columns, or None for the usual ones. Of two, one name is enough."""
    named = [index for index, heading in enumerate(headings) if heading]
    steps = [index for index in named if _STEP_HEADING.fullmatch(headings[index])]
    values = [index for index in named if headings[index] == "value"]
    steps = steps or [index for index in named if index not in values]
    values = values or [index for index in named if index not in steps]
    if len(named) == 1:  # A title.
        return None
    if len(steps) != 1 or len(values) != 1:
        raise FormatError(f"{place} must name one column step and one value, but has {headings}.")
    if [*steps, *values] == named == [0, 1]:
        return None
    return _Header(steps[0], values[0], len(headings), delimiter)


def _parse_step(cell: str) -> int:
    if _GROUPED_DIGITS.fullmatch(cell) and not re.fullmatch(r"-?\d+[.,]000", cell):
        return int(re.sub(r"[^-\d]", "", cell))
    if re.fullmatch(r"[-+]?\d{1,18}", cell):
        return int(cell)
    step = float(cell.replace(",", "."))
    if not step.is_integer() or abs(step) > 2**53 or _GROUPED_DIGITS.fullmatch(cell):
        raise ValueError  # Grouped digits here are like "1,000": one, or a thousand.
    return int(step)


def _parse_value(cell: str, *, decimal_comma: bool) -> float:
    if not decimal_comma and re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell):
        raise ValueError  # In a file of commas, "1,234" is ambiguous.
    return float(cell.replace(",", "."))
