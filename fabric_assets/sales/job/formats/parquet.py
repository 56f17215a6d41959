"""Reads a Parquet file, which may be one of a Delta table's."""

import base64
import json
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fabric_assets.sales.job import fates
from fabric_assets.sales.job.contract import InputFile, Refusal, Rules
from fabric_assets.sales.job.formats.layout import (
    check_header,
    columns_of,
    is_derived,
)
from fabric_assets.sales.job.formats.source import Piece, Source, record_table
from fabric_assets.sales.job.names import positions
from fabric_assets.sales.job.values.text import TYPED, Array, first_of

_BATCH_ROWS = 250_000
MAX_CHUNK_BYTES = 1 << 30  # of one column of one row group, unpacked
_SPARKS_MARK = b"org.apache.spark.sql.parquet.row.metadata"
_DIGITS_OF_A_SECOND = {"ms": 3, "us": 6}
_FIRST_PYARROW_WITH_CHECKSUMS = 15
_MAGIC = b"PAR1"  # ends every Parquet file


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    """Opens a file, and turns damage that shows while it is open into a Refusal."""
    checks = {}
    if int(pa.__version__[:2]) >= _FIRST_PYARROW_WITH_CHECKSUMS:
        checks["page_checksum_verification"] = True
    try:
        with path.open("rb") as file:
            yield pq.ParquetFile(
                file,
                coerce_int96_timestamp_unit="us",
                **checks,
            )
    except (pa.ArrowException, OSError) as error:
        # The storage's fault, and not the file's.
        if getattr(error, "errno", None):
            raise
        raise Refusal(fates.EXPLANATIONS[fates.DAMAGED]) from None


@dataclass
class ParquetSource(Source):
    stored_names: list[str]  # of the header's columns
    groups: list[tuple[int, int]]  # each row group's bytes and rows
    # The columns of INT96 times that are in UTC, and not as on the wall clock.
    instants: set[str]

    def cut(self, size: int) -> list[Piece]:
        """Each row group is a piece, whatever its size."""
        return [
            Piece(start=number, end=number + 1, size=group_size, lines=rows)
            for number, (group_size, rows) in enumerate(self.groups)
        ]

    def records(self, piece: Piece) -> Iterator[pa.Table]:
        is_deleted = self._deleted_rows()
        line = piece.first_line
        try:
            with _opened(self.path) as parquet:
                batches = parquet.iter_batches(
                    _BATCH_ROWS,
                    row_groups=[piece.start],
                    use_threads=False,
                )
                for batch in batches:
                    first_row = line - 1
                    yield self._records(
                        batch,
                        line,
                        is_deleted[first_row : first_row + len(batch)],
                    )
                    line += len(batch)
        except Refusal:
            cells = [pa.nulls(1, pa.string())] * len(self.stored_names)
            yield record_table([[line], [1], [""], [fates.DAMAGED]], cells)

    def _deleted_rows(self) -> Array:
        """A flag for each row up to the last that a Delta table's deletion vector hides."""
        bits = b""
        if self.file.deleted_rows:
            bits = zlib.decompress(base64.b64decode(self.file.deleted_rows))
        return np.unpackbits(np.frombuffer(bits, np.uint8)).astype(bool)

    def _records(
        self,
        batch: pa.RecordBatch,
        line: int,
        deleted: Array,
    ) -> pa.Table:
        count = batch.num_rows
        typed = {*self.layout.dates_at, *self.layout.amounts_at}
        cells = []
        for index, name in enumerate(self.stored_names):
            # A table's older files lack the columns that it has gained.
            column = pa.nulls(count)
            if name in batch.schema.names:
                column = batch.column(name if self.file.column_names else index)
            if name in self.instants:
                column = column.cast(pa.timestamp("us", "UTC"))
            cells.append(_as_text(column, is_marked=index in typed))
        text = pc.binary_join_element_wise(*cells, ",", null_handling="replace")
        is_too_long = pc.greater(pc.binary_length(text), fates.MAX_LINE_BYTES)
        is_deleted = pa.array(np.pad(deleted, (0, count - len(deleted))))
        fault = first_of(
            [(is_deleted, fates.BLANK), (is_too_long, fates.TOO_LONG)],
            count,
        )
        lines = np.arange(line, line + count)
        return record_table([lines, np.ones_like(lines), text, fault], cells)


def _as_text(column: Array, *, is_marked: bool) -> Array:
    """A column as the text that a CSV file would have.

    With `is_marked`, a number or a date starts with TYPED.
    """
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if pa.types.is_nested(kind):
        return _spelt(
            column,
            partial(json.dumps, default=str, ensure_ascii=False),
        )
    if "binary" in str(kind):
        return _spelt(column, partial(bytes.decode, errors="replace"))

    if pa.types.is_timestamp(kind):
        # Without its zone, Arrow spells a time in UTC, and needs no database of zones.
        text = column.cast(pa.timestamp(kind.unit)).cast(pa.string())
        no_fraction = "." + "0" * _DIGITS_OF_A_SECOND.get(kind.unit, 9)
        text = pc.replace_substring(text, no_fraction, "")
        text = pc.binary_join_element_wise(text, "Z" if kind.tz else "", "")
    else:
        text = column.cast(pa.string())
    if is_marked and "string" not in str(kind):
        return pc.binary_join_element_wise(TYPED, text, "")
    return text


def _spelt(column: Array, spell: Callable[[Any], str]) -> Array:
    texts = (
        None if value is None else spell(value) for value in column.to_pylist()
    )
    return pa.array(texts, pa.string())


def open_parquet(
    file: InputFile,
    name: str,
    path: Path,
    rules: Rules,
) -> ParquetSource:
    """Reads a Parquet file's footer. Raises a Refusal if the file cannot be used."""
    with path.open("rb") as stream:
        stream.seek(-len(_MAGIC), os.SEEK_END)
        if stream.read() != _MAGIC:
            raise Refusal("is a cut-off Parquet file. Upload it again.")
    with _opened(path) as parquet:
        schema = parquet.schema_arrow
        footer = parquet.metadata
    groups = list(map(footer.row_group, range(footer.num_row_groups)))
    _check_sizes(groups)

    stored_names = list(file.column_names or schema.names)
    header = [file.column_names.get(stored, stored) for stored in stored_names]
    check_header(header, file.folder_values, rules)
    _check_types_of_amounts(schema, file, rules)

    instants = set()
    if _SPARKS_MARK in (footer.metadata or {}):
        instants = {
            column.path
            for column in parquet.schema
            if column.physical_type == "INT96"
        }
    sizes = [(group.total_byte_size, group.num_rows) for group in groups]
    layout = columns_of(header, file.folder_values, rules)
    return ParquetSource(
        file,
        name,
        path,
        layout,
        "Parquet",
        stored_names,
        sizes,
        instants,
    )


def _check_sizes(groups: list[pq.RowGroupMetaData]) -> None:
    chunks = (
        group.column(index)
        for group in groups
        for index in range(group.num_columns)
    )
    if any(chunk.total_uncompressed_size > MAX_CHUNK_BYTES for chunk in chunks):
        raise Refusal(
            f"has a column longer than the limit of {MAX_CHUNK_BYTES >> 30} GiB in one"
            " row group. Look for a huge value, or export it with smaller row groups.",
        )


def _check_types_of_amounts(
    schema: pa.Schema,
    file: InputFile,
    rules: Rules,
) -> None:
    amounts = [
        name for name in rules.amount_columns if not is_derived(name, rules)
    ]
    for field in schema:
        column = file.column_names.get(field.name, field.name)
        kind = str(field.type).partition("[")[0]
        if positions(amounts, column) and kind.startswith(
            ("date", "time", "binary"),
        ):
            raise Refusal(f"holds {kind} values in '{column}', not amounts.")
