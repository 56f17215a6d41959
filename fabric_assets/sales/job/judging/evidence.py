"""A day's accepted rows with all their columns, for the rules that compare rows with one another.

A day of many rows is thinned to those whose order id has a hash that a stride divides. That keeps
each order whole, and keeps the same orders in every file.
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
from fabric_assets.sales.job.rows import TEXT
from fabric_assets.sales.job.values.amounts import in_millionths, money
from fabric_assets.sales.job.values.currencies import conflicting
from fabric_assets.sales.job.values.date_forms import LOOKS_LIKE_DATE
from fabric_assets.sales.job.values.text import Array, flat, hashed, matches, mixed, spans

_MAX_IDS, _LARGEST_KEPT, _ENDS_KEPT = 3, 20, 200
# Without a digit; a decimal number; a time; a date.
_NO_CODE = r"^\D*$|^\W*\d*[.,]\d+\W*$|\d:\d\d|^\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}$"


def _hashed(text: Array) -> Array:
    """One export writes 1001, and another 001001 or #1001."""
    return hashed(pc.ascii_ltrim(pc.ascii_rtrim(text, " "), " #0"))


def _id_columns(rows: pa.Table) -> list[str]:
    """The order id if there is one, else the columns of codes that tell many rows apart."""
    if rows["order_id"].null_count * 2 < len(rows):
        return ["order_id"]
    some, ranks = rows[:10_000], {}
    for n in (n for n in some.column_names if n.startswith(TEXT) and not names.names_a_product(n)):
        values = pc.unique(some[n]).drop_null()
        signs = (len(values) * 10 >= len(some)) + names.names_an_id(n)
        if signs and len(values) and not matches(values[:20], _NO_CODE).any():
            ranks[n] = -signs, -len(values), n
    return sorted(ranks, key=ranks.__getitem__)[:_MAX_IDS]


def _minutes(rows: pa.Table) -> Array:
    """Without seconds, which a spreadsheet drops when it saves a file again."""
    midnight = flat(rows["order_date"]).cast(pa.timestamp("us")).cast(pa.int64())
    return pc.coalesce(flat(rows["sale_time"]).cast(pa.int64()), midnight).to_numpy() // 60_000_000


def _thinned(rows: pa.Table, count: int, request: Request) -> pa.Table:
    stride = 1 << ((count - 1) // request.evidence_rows).bit_length()
    return rows.filter(rows["_key"].to_numpy() % np.uint64(stride) == 0) if stride > 1 else rows


def save(rows: pa.Table, seen: int, request: Request, folder: Path) -> Path:
    """`seen` counts the day's rows so far."""
    if names.positions(request.rules.order_id_columns, "source_file"):  # that would hide a copy
        rows = rows.drop(["order_id"]).append_column("order_id", pa.nulls(len(rows), pa.string()))
    amounts, ids = in_millionths(flat(rows["amount"])), _id_columns(rows)
    key = _hashed(rows[ids[0]]) if ids else mixed(_minutes(rows), amounts)
    largest = np.argpartition(-np.abs(amounts), min(_LARGEST_KEPT, len(rows) - 1))
    key[largest[:_LARGEST_KEPT]] = 0  # a row of totals is among them
    for span in spans(rows["_source"].to_numpy()).values() if ids else ():
        key[span][:_ENDS_KEPT] = key[span][-_ENDS_KEPT:] = 0  # where exports overlap
    for cells in (rows[name] for name in rows.column_names if name.startswith(TEXT)):
        if len(pc.unique(cells[:100])) < 4:  # one debit among a million credits counts
            key[pc.index_in(pc.unique(cells)[:5], cells).to_numpy()] = 0
    rows = _thinned(rows.append_column("_key", [key]), seen, request)
    path = folder / f"evidence-{uuid.uuid4().hex}"
    with path.open("wb") as file, pa.ipc.new_stream(file, rows.schema) as stream:
        stream.write(rows[: max(2 * request.evidence_rows, 10_000)])
    return path


class Day:
    """In the order of the files and their lines. Each array has a value for each row."""

    def __init__(
        self, sources: Sources, request: Request, saved: list[Path], count: int, total: int
    ) -> None:
        self.sources, self.rules, self.total = sources, request.rules, total  # in millionths
        self.is_whole = count <= request.evidence_rows
        parts = (pa.ipc.open_stream(path.read_bytes()).read_all() for path in saved)
        rows = pa.concat_tables(_thinned(p, count, request) for p in parts).combine_chunks()
        self.rows = rows = rows.sort_by([("_source", "ascending"), ("_line", "ascending")])
        self.files, self.ids = rows["_source"].to_numpy(), _id_columns(rows)
        self.spans, self.amounts = spans(self.files), in_millionths(flat(rows["amount"]))
        self.minutes = _minutes(rows)
        # A time that is the same on all rows is only how the date is written.
        self.has_times = not rows["sale_time"].null_count and np.ptp(self.minutes % 1440) > 0
        self.hashes = cache(lambda name: _hashed(rows[name]))
        # But for those that only say when the export was made, or that the amount is made of.
        factors = {TEXT + names.snake_case(name) for name in self.rules.amount_columns}
        texts = (name for name in rows.column_names if name.startswith(TEXT))
        self.text_columns = [n for n in texts if n not in factors and not self._is_stamp(n)]
        self.columns = {name: rows[name] for name in ("order_id", *self.text_columns[::-1])}

    def _is_stamp(self, name: str) -> bool:
        is_date = re.search(LOOKS_LIKE_DATE, self.rows[name][0].as_py() or "")
        return bool(is_date) and not np.diff(self.hashes(name))[np.diff(self.files) == 0].any()

    def details(self, columns: Iterable[str]) -> Array:
        """A hash of these columns, in any order and under any names."""
        return sum(map(self.hashes, columns), np.zeros(len(self.rows), np.uint64))

    def name_of(self, source: int) -> str:
        return names.printable(self.sources[source].name)

    def header_of(self, column: str, source: int) -> str:
        """What the file calls the column. In the table, a name that was taken has a number."""
        name, header = column.removeprefix(TEXT), self.sources[source].layout.header
        own = {names.snake_case(written): written for written in header}
        return own.get(name) or own.get(re.sub(r"_\d+$", "", name), name)

    def giving(self, *left_out: int, is_known: bool = True) -> str:
        """For a message: the total without each of these sums. Mixed currencies have none."""
        if not is_known or conflicting(pc.unique(self.rows["sale_currency"]).drop_null().tolist()):
            return ""
        totals = dict.fromkeys(money(self.total - part) for part in left_out or [0])
        return f", for a total of {' or '.join(totals)}"
