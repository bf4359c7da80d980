"""Reads ``step,value`` rows, as we and TorchRL write them or as a spreadsheet saves them again."""

from __future__ import annotations

import csv
import io
import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.errors import FormatError, warn

ROW = b"%d,%a\n"
_OUR_ROW = re.compile(rb"-?\d+,-?(\d+\.\d+(e[-+]\d\d+)?|\de[-+]\d\d+|nan|inf)")
_START_OF_ROW = re.compile(rb"-?\d*(,[-+.\deinaf]*)?")
_TAIL_BYTES = 1 << 16
_UTF_16 = (b"\xff\xfe", b"\xfe\xff")
_ROW = np.dtype([("step", np.int64), ("value", np.float64)])
# Before 2.3, numpy would read a step of 1.5 as 1.
_READS_FRACTIONS = np.lib.NumpyVersion(np.__version__) < "2.3.0"
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([,. '\u00a0\u202f]\d{3})+")


def _cut_bytes(tail: bytes, is_ours: bool, is_running: bool) -> int:
    """The length of a last row that a crash has cut, given the end of a file.

    A file that was saved by hand may lack its last newline too. So the rows before must be as we
    write them, and a row that could be whole counts as cut only if its logger never closed.
    """
    *rows, last = tail.split(b"\n")
    rows = rows[len(tail) == _TAIL_BYTES :][-20:]
    if b"\0" in last:
        return len(last)
    is_by_program = is_ours or any(row.endswith(b".0") for row in rows)
    if not (is_by_program and _START_OF_ROW.fullmatch(last) and all(map(_OUR_ROW.fullmatch, rows))):
        return 0
    return 0 if _OUR_ROW.fullmatch(last) and not (is_ours and is_running) else len(last)


def _tail(path: Path) -> bytes:
    with suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        if file.read(2) not in _UTF_16:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            return file.read()
    return b""


def remove_cut_row(path: Path, is_ours: bool, is_running: bool) -> None:
    """Before more is added, which would make it look whole."""
    if cut := _cut_bytes(_tail(path), is_ours, is_running):
        os.truncate(path, path.stat().st_size - cut)


def last_step(path: Path) -> int | None:
    """The highest among the last whole rows."""
    return max(
        map(int, re.findall(rb"(?:^|[\r\n])(-?\d{1,18}),[^\0\r\n]+(?![^\r\n])", _tail(path))),
        default=None,
    )


def read_scalars(
    path: Path, is_ours: bool = False, is_running: bool = False
) -> tuple[Array, Array]:
    """``is_ours`` says that a logger of ours wrote it, and ``is_running`` that it never closed."""
    data = path.read_bytes()
    is_wide = data[:2] in _UTF_16
    if not is_wide:
        whole = data[: len(data) - _cut_bytes(data[-_TAIL_BYTES:], is_ours, is_running)]
        whole = re.sub(rb"(?m)^.*\0.*\n?", b"", whole) if b"\0" in whole else whole
        if len(whole) < len(data):
            warn(f"{path} has a row that was cut short, as by a crash. It is left out.")
        data = whole
    text = data.decode("utf-16" if is_wide else "utf-8-sig", "replace")
    with suppress(ValueError):
        return parse_rows(text.encode())
    rows = np.array(_read_leniently(path, text), _ROW)
    return rows["step"].copy(), rows["value"].copy()


def parse_rows(data: bytes) -> tuple[Array, Array]:
    """Steps and values, quickly, from rows as a logger writes them. Others give a ValueError."""
    if not data[:1].isdigit() or (_READS_FRACTIONS and re.search(rb"(?m)^-?\d*[^-\d,\r\n]", data)):
        raise ValueError("these are not plain rows")
    rows = np.loadtxt(io.BytesIO(data), _ROW, delimiter=",", comments=None, ndmin=1)
    return rows["step"].copy(), rows["value"].copy()


def _read_leniently(path: Path, text: str) -> list[tuple[int, float]]:
    rows: list[tuple[int, float]] = []
    for number, line in enumerate(text.splitlines(), 1):
        # Chosen per line, because a resumed run appends commas to whatever the file has become.
        delimiter = next((each for each in ";\t|" if each in line), ",")
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        cells = [cell.strip().replace("\u2212", "-") for cell in cells if cell.strip()]
        if not cells or not (rows or any(re.match(r"[-+]?\d", cell) for cell in cells[:2])):
            continue  # An empty row, a title or a header.
        try:
            step, value = cells
            rows.append((_step(step), _value(value, decimal_comma=delimiter != ",")))
        except (ValueError, OverflowError):
            raise FormatError(
                f"Line {number} of {path} is {line[:60]!r}. Each row must be a whole step and a "
                "number without thousands separators, such as 1000,0.25."
            ) from None
    if not rows and any(each.isdigit() for each in text):
        raise FormatError(f"{path} has no rows of a step and a number, such as 1000,0.25.")
    return rows


def _step(cell: str) -> int:
    if _GROUPED.fullmatch(cell) and not re.fullmatch(r"-?\d+[.,]000", cell):
        return int(re.sub(r"[^-\d]", "", cell))
    if re.fullmatch(r"[-+]?\d{1,18}", cell):
        return int(cell)
    step = float(cell.replace(",", "."))
    if not step.is_integer() or abs(step) > 2**53 or _GROUPED.fullmatch(cell):
        raise ValueError  # The last is "1,000", which may be one or a thousand.
    return int(step)


def _value(cell: str, *, decimal_comma: bool) -> float:
    if not decimal_comma and re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell):
        raise ValueError  # In a file of commas, "1,234" is ambiguous.
    return float(cell.replace(",", "."))
