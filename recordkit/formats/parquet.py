"""Writes a row for each step, for DuckDB, Polars and pandas."""

from __future__ import annotations

import itertools

from recordkit.errors import InputError, require
from recordkit.formats.job import Job
from recordkit.formats.sharing import label_columns
from recordkit.reading.tables import Table, chosen_keys


def write_parquet(job: Job, has_chosen_keys: bool) -> None:
    keys = list(job.schema) if has_chosen_keys else chosen_keys(job.episodes, None)
    table = Table(job.episodes, keys, label_columns(job.episodes))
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
