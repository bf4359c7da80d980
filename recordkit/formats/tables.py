"""Writes a row for each step, as CSV or as Parquet."""

from __future__ import annotations

import csv
import itertools
import json
import math
import re

import numpy as np

from recordkit._base.dtypes import Array, distinct, key_name, standard
from recordkit.errors import InputError, require
from recordkit.formats.job import Job, own_name
from recordkit.reading.tables import Table, chosen_keys

_MOST_VALUES = 256
_BLOCK_CELLS = 1 << 16
# A spreadsheet would run text that starts like a formula. Where it separates cells by semicolons or
# tabs, it doesn't heed our quotes, so a cell may also start after one of those, or on a new line.
_FORMULA = re.compile(r"""^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=[ "]*[-=+@])""")


def _cell(value: object) -> str:
    if isinstance(value, int | float):
        return json.dumps(value)
    return _FORMULA.sub("'", value if isinstance(value, str) else json.dumps(value))


def _cells(values: Array) -> Array:
    flat = np.ma.getdata(values).reshape(len(values), -1)
    if flat.dtype == object:
        texts = np.asarray(np.frompyfunc(_cell, 1, 1)(flat))
    else:  # numpy writes the shortest text that reads back as the same float32.
        texts = flat.astype(standard(flat.dtype)).astype(str).astype(object)
    texts[np.ma.getmaskarray(values).reshape(flat.shape)] = ""
    return texts


def write_csv(job: Job) -> None:
    job.require_one_form(job.schema)
    sizes = {key: math.prod(info.shape) for key, info in job.schema.items()}
    if large := ", ".join(key_name(key) for key, size in sizes.items() if size > _MOST_VALUES):
        job.lose(f"keys with over {_MOST_VALUES} values a step are left out: {large}")
    keys, taken = [key for key, size in sizes.items() if size <= _MOST_VALUES], set[str]()
    names = {
        key: [
            distinct(_cell(key_name((*key, *map(str, index)) if sizes[key] > 1 else key)), taken)
            for index in np.ndindex(job.schema[key].shape)
        ]
        for key in sorted(keys, key=len)
    }
    ids, envs = job.episodes.values("id"), job.episodes.values("env")
    labels = job.label_columns()
    heading = [own_name(name, taken) for name in ("episode", "env", "step")]
    heading += [name for key in keys for name in names[key]]
    heading += [own_name(_cell(f"label/{name}"), taken) for name in labels]
    texts = [np.ma.MaskedArray(label, np.equal(label, np.array(None))) for label in labels.values()]
    with job.draft.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(heading)
        for block in job.blocks(keys, max(_BLOCK_CELLS // len(heading), 1)):
            at = block.episode
            columns = [ids[at], envs[at], block.steps, *(block[key] for key in keys)]
            cells = [_cells(column) for column in (*columns, *(label[at] for label in texts))]
            writer.writerows(np.concatenate(cells, 1).tolist())


def write_parquet(job: Job, has_chosen_keys: bool) -> None:
    keys = list(job.schema) if has_chosen_keys else chosen_keys(job.episodes, None)
    table = Table(job.episodes, keys, job.label_columns())
    batches = map(table.batch, job.blocks(keys))
    if (first := next(batches, None)) is None:
        raise InputError("These episodes have no stored steps to export.")
    parquet = require("pyarrow.parquet", "tables")
    with (
        job.draft.open("wb") as file,
        parquet.ParquetWriter(file, first.schema, compression="zstd") as writer,
    ):
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)
