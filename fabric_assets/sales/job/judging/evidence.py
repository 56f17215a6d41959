"""A day's accepted rows with all their columns, for the rules that compare rows with one another.

A day of many rows is thinned to those whose order id has a hash that a stride divides. That keeps
each order whole, and keeps the same orders in every file. Rows that a rule cannot do without get
the key 0, which every stride divides.
"""

import re
import uuid
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fabric_assets.sales.job import names
from fabric_assets.sales.job.contract import Request
from fabric_assets.sales.job.formats.source import Sources
from fabric_assets.sales.job.judging.order_ids import hash_of_ids, id_columns
from fabric_assets.sales.job.rows import TEXT
from fabric_assets.sales.job.values.amounts import in_millionths, money
from fabric_assets.sales.job.values.currencies import conflicting
from fabric_assets.sales.job.values.date_forms import LOOKS_LIKE_DATE
from fabric_assets.sales.job.values.text import Array, flat, mixed, spans

_ALWAYS_KEPT = 0  # as a row's key
_LARGEST_KEPT = 20  # amounts, since a row of totals is among them
_ENDS_KEPT = 200  # rows at each end of a file, since that is where two exports overlap
# A column whose first rows have so few values may say debit or credit. One debit among a million
# credits counts, so the first row of each of its values is kept.
_ROWS_LOOKED_AT = 100
_FEW_VALUES = 3
_VALUES_KEPT = 5
_LEAST_ROWS_SAVED = 10_000  # of one batch, however few are wanted of the day

_MICROSECONDS_IN_A_MINUTE = 60_000_000
_MINUTES_IN_A_DAY = 1440


def save(rows: pa.Table, seen: int, request: Request, folder: Path) -> Path:
    """Writes the share of one batch of a day's rows that the rules need, and gives the file.

    `seen` counts the day's rows so far, with this batch.
    """
    if names.positions(request.rules.order_id_columns, "source_file"):
        # An id that holds the file's name would hide a copy of that file.
        no_ids = pa.nulls(len(rows), pa.string())
        rows = rows.drop(["order_id"]).append_column("order_id", no_ids)
    rows = rows.append_column("_key", [_keys_of(rows)])
    rows = _thinned(rows, seen, request)

    most_rows = max(2 * request.evidence_rows, _LEAST_ROWS_SAVED)
    path = folder / f"evidence-{uuid.uuid4().hex}"
    with path.open("wb") as file, pa.ipc.new_stream(file, rows.schema) as stream:
        stream.write(rows[:most_rows])
    return path


def _keys_of(rows: pa.Table) -> Array:
    """The hash by which each row is kept or left out: of its id, or else of its time and amount."""
    amounts = in_millionths(flat(rows["amount"]))
    ids = id_columns(rows)
    keys = hash_of_ids(rows[ids[0]]) if ids else mixed(_minutes(rows), amounts)

    by_size = np.argpartition(-np.abs(amounts), min(_LARGEST_KEPT, len(rows) - 1))
    keys[by_size[:_LARGEST_KEPT]] = _ALWAYS_KEPT
    if ids:
        for file in spans(rows["_source"].to_numpy()).values():
            keys[file][:_ENDS_KEPT] = _ALWAYS_KEPT
            keys[file][-_ENDS_KEPT:] = _ALWAYS_KEPT
    for name in _text_columns(rows):
        cells = rows[name]
        if len(pc.unique(cells[:_ROWS_LOOKED_AT])) <= _FEW_VALUES:
            first_rows = pc.index_in(pc.unique(cells)[:_VALUES_KEPT], cells)
            keys[first_rows.to_numpy()] = _ALWAYS_KEPT
    return keys


def _thinned(rows: pa.Table, count: int, request: Request) -> pa.Table:
    """The stride is a power of two, so a later and larger one keeps a part of the same rows."""
    times_too_many = (count - 1) // request.evidence_rows
    stride = 1 << times_too_many.bit_length()
    if stride == 1:
        return rows
    return rows.filter(rows["_key"].to_numpy() % np.uint64(stride) == 0)


def _text_columns(rows: pa.Table) -> list[str]:
    return [name for name in rows.column_names if name.startswith(TEXT)]


def _minutes(rows: pa.Table) -> Array:
    """Each sale's time without its seconds, which a spreadsheet drops when it saves a file."""
    midnight = flat(rows["order_date"]).cast(pa.timestamp("us")).cast(pa.int64())
    times = flat(rows["sale_time"]).cast(pa.int64())
    return pc.coalesce(times, midnight).to_numpy() // _MICROSECONDS_IN_A_MINUTE


class DayRows:
    """One day's rows, in the order of the files and their lines.

    Each array has a value for each row. Amounts are in millionths.

    Attributes:
        total: The day's, also of the rows that were left out here.
        is_whole: Whether none was left out.
        files: The number of each row's file.
        spans: Where each file's rows lie, by its number.
        ids: The columns that may hold the order's id, the likeliest first.
        hashes: Gives a column's values as hashes, of which a blank's is 0.
        text_columns: The file's other columns that say something about a sale.
        columns: Those and the order id, by name.
    """

    def __init__(
        self, sources: Sources, request: Request, saved: list[Path], count: int, total: int
    ) -> None:
        self.sources = sources
        self.rules = request.rules
        self.total = total
        self.is_whole = count <= request.evidence_rows

        batches = (pa.ipc.open_stream(path.read_bytes()).read_all() for path in saved)
        rows = pa.concat_tables(_thinned(batch, count, request) for batch in batches)
        rows = rows.combine_chunks().sort_by([("_source", "ascending"), ("_line", "ascending")])
        self.rows = rows
        self.files = rows["_source"].to_numpy()
        self.spans = spans(self.files)
        self.ids = id_columns(rows)
        self.amounts = in_millionths(flat(rows["amount"]))
        self.minutes = _minutes(rows)
        self.hashes = cache(lambda name: hash_of_ids(rows[name]))

        # A time that is the same on all rows is only how the date is written.
        all_have_times = not rows["sale_time"].null_count
        self.has_times = all_have_times and np.ptp(self.minutes % _MINUTES_IN_A_DAY) > 0

        factors = {TEXT + names.snake_case(name) for name in self.rules.amount_columns}
        self.text_columns = [
            name
            for name in _text_columns(rows)
            if name not in factors and not self._says_when_it_was_exported(name)
        ]
        self.columns = {name: rows[name] for name in ("order_id", *self.text_columns[::-1])}

    def _says_when_it_was_exported(self, column: str) -> bool:
        """Whether it holds a date that is the same throughout each file."""
        first_value = self.rows[column][0].as_py() or ""
        if not re.search(LOOKS_LIKE_DATE, first_value):
            return False
        is_within_a_file = np.diff(self.files) == 0
        changes = np.diff(self.hashes(column))
        return not changes[is_within_a_file].any()

    def details(self, columns: Iterable[str]) -> Array:
        """One hash for each row, of these columns in any order and under any names."""
        zeros = np.zeros(len(self.rows), np.uint64)
        return sum(map(self.hashes, columns), zeros)

    def line_of(self, row: int) -> int:
        """The number of a row's line in its file."""
        return int(self.rows["_line"][int(row)].as_py())

    def name_of(self, file: int) -> str:
        """A file's name, made fit for a message."""
        return names.printable(self.sources[file].name)

    def header_of(self, column: str, file: int) -> str:
        """What the file calls the column. In the table, a name that was taken has a number."""
        name = column.removeprefix(TEXT)
        header = self.sources[file].layout.header
        as_written = {names.snake_case(written): written for written in header}
        without_number = re.sub(r"_\d+$", "", name)
        return as_written.get(name) or as_written.get(without_number, name)

    def giving(self, *left_out: int, is_known: bool = True) -> str:
        """The end of a sentence, with the day's total without each of these sums.

        It is empty if the total is not known, or if the day mixes currencies.

        Example:
            day.giving(5_000_000) == ", for a total of 95.00"
        """
        currencies = pc.unique(self.rows["sale_currency"]).drop_null().tolist()
        if not is_known or conflicting(currencies):
            return ""
        totals = dict.fromkeys(money(self.total - part) for part in left_out or [0])
        return f", for a total of {' or '.join(totals)}"
