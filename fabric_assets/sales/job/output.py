"""One task's output: the raw files of its days, its rejects, and a report of what it saw."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fabric_assets.sales.job import fates
from fabric_assets.sales.job.contract import Request
from fabric_assets.sales.job.formats.layout import Layout, is_kept, kept_columns
from fabric_assets.sales.job.formats.source import Sources
from fabric_assets.sales.job.judging import thinning
from fabric_assets.sales.job.rejects import Unusual
from fabric_assets.sales.job.rows import (
    ORIGIN,
    OURS,
    TEXT,
    aligned,
    fate_of,
    text_columns,
)
from fabric_assets.sales.job.values.text import Array, flat, spans

ROW_GROUP = 1_000_000
_BUFFER_BYTES = 128 << 20
_OPEN_FILES = 400
_PLACE = {name: ORIGIN[name] for name in ("_source", "_line")}


class Tally(NamedTuple):
    """Rows of one source that share a date, a fate and a currency."""

    name: str
    source: int
    date: str | None
    fate: str | None
    currency: str | None
    currency_columns: str | None
    is_early: bool | None  # sold in the small hours
    rows: int
    lines: int
    last_line: int
    total: Decimal
    is_zero: bool  # each of its amounts


def counts(tallies: Iterable[Tally]) -> tuple[int, int, int]:
    """The numbers of accepted, filtered and rejected rows."""
    by_fate = Counter[str | None]()
    for tally in tallies:
        by_fate[tally.fate] += tally.rows
    accepted = by_fate[None]
    filtered = by_fate[fates.FILTERED]
    rejected = by_fate.total() - accepted - filtered - by_fate[fates.BLANK]
    return accepted, filtered, rejected


@dataclass
class ReadReport(Unusual):
    """What one task saw and wrote, or all tasks together."""

    tallies: list[Tally] = field(default_factory=list)
    # Each with its day.
    raw_files: list[tuple[str, Path]] = field(default_factory=list)
    evidence: list[tuple[str, thinning.SavedBatch]] = field(
        default_factory=list
    )

    def evidence_by_day(self) -> dict[str, list[thinning.SavedBatch]]:
        """The batches that were saved of each day. A day without any has an empty list."""
        by_day = defaultdict(list)
        for day, batch in self.evidence:
            by_day[day].append(batch)
        return by_day


def _tallies(rows: pa.Table, sources: Sources) -> Iterator[Tally]:
    keys = [
        "_source",
        "order_date",
        "_fate",
        "sale_currency",
        "_currency_columns",
        "_is_early",
    ]
    # Each key costs time, and most are null throughout.
    filled_keys = [key for key in keys if rows[key].null_count < len(rows)]
    groups = rows.group_by(filled_keys, use_threads=False).aggregate(
        [
            ("_lines", "count"),
            ("_lines", "sum"),
            ("_line", "max"),
            ("amount", "sum"),
            ("amount", "min"),
            ("amount", "max"),
        ],
    )
    for group in groups.to_pylist():
        day = group.get("order_date")
        fate = group.get("_fate")
        yield Tally(
            name=sources[group["_source"]].name,
            source=group["_source"],
            date=str(day) if day and fate != fates.BLANK else None,
            fate=fate,
            currency=group.get("sale_currency"),
            currency_columns=group.get("_currency_columns"),
            is_early=group.get("_is_early"),
            rows=group["_lines_count"],
            lines=group["_lines_sum"],
            last_line=group["_line_max"],
            total=group["amount_sum"] or Decimal(0),
            is_zero=not (group["amount_min"] or group["amount_max"]),
        )


def write(
    request: Request,
    sources: Sources,
    raw: Path,
    scratch: Path,
    returning: dict[str, Array],
    tables: Iterable[pa.Table],
) -> ReadReport:
    """Writes one task's typed rows, and gives its report.

    `returning` has, by day, the orders to keep beside a large day's sample.
    """
    with ExitStack() as files:
        output = _Output(request, sources, raw, scratch, returning, files)
        for rows in tables:
            output.add(rows)
        output.flush(is_last=True)
    return output.report


@dataclass
class _Output:
    request: Request
    sources: Sources
    raw: Path
    scratch: Path
    returning: dict[str, Array]
    files: ExitStack

    def __post_init__(self) -> None:
        self.report = ReadReport()
        self._seen = Counter[str]()  # rows of each day
        self._chance = np.random.default_rng(0)  # for a sample run
        numbered = map(self.sources.get, range(max(self.sources) + 1))
        self._names = pa.array(
            [source.name if source else "" for source in numbered],
        )
        # By a file's day. The inner dictionaries are sets that keep their order.
        self._layouts: dict[str | None, dict[Layout, None]] = defaultdict(dict)
        for source in self.sources.values():
            self._layouts[source.file.day][source.layout] = None
        self._waiting: dict[str, list[pa.Table]] = defaultdict(list)
        # Of the buffer of waiting rows, which is written at 1.
        self._fullness = 0.0
        self._writers: dict[str, pq.ParquetWriter] = {}

    def add(self, rows: pa.Table) -> None:
        """Tallies a batch of typed rows, notes its rejects, and buffers its accepted rows."""
        if self.request.sample:
            rows = rows.filter(
                self._chance.random(len(rows)) < self.request.sample,
            )
        if not len(rows):
            return
        fate = fate_of(rows, self.request.rules)
        rows = rows.append_column("_fate", fate)
        self.report.tallies += _tallies(rows, self.sources)
        if fate.null_count < len(rows):
            not_accepted = rows.filter(pc.not_equal(fate, fates.BLANK))
            self.report.look_at(
                not_accepted,
                self.sources,
                self.request.rules,
                self.scratch,
            )
            rows = rows.filter(fate.is_null())

        kept = [
            name
            for name in rows.column_names
            if name in _PLACE or not name.startswith("_")
        ]
        for day, own_rows in self._by_day(rows.select(kept)):
            self._waiting[day].append(own_rows)
            self._fullness += max(
                len(own_rows) / ROW_GROUP,
                own_rows.nbytes / _BUFFER_BYTES,
            )
        if self._fullness >= 1:
            self.flush()

    def _by_day(self, rows: pa.Table) -> Iterator[tuple[str, pa.Table]]:
        """The rows of each day that was asked for."""
        is_daily = None not in self._layouts
        wanted = set(self.request.days)
        column = rows["_source"] if is_daily else rows["order_date"]
        keys = flat(column.cast(pa.int32())).to_numpy()
        if np.any(keys[1:] < keys[:-1]):
            order = np.argsort(keys, kind="stable")
            rows = rows.take(order)
            keys = keys[order]
        for key, span in spans(keys).items():
            if is_daily:
                day = self.sources[key].file.day
            else:
                day = str(rows["order_date"][span.start])
            if day and (day in wanted or not wanted):
                yield day, rows[span]

    def flush(self, *, is_last: bool = False) -> None:
        """Writes the waiting rows, and saves what the rules will need of them."""
        for day, parts in self._waiting.items():
            layouts = list(self._layouts.get(day) or self._layouts[None])
            types = _PLACE | OURS | text_columns(layouts, self.request)
            rows = pa.concat_tables(aligned(part, types) for part in parts)
            self._seen[day] += len(rows)
            saved = thinning.save(
                rows,
                self._seen[day],
                self.returning.get(day, np.empty(0, np.uint64)),
                self.request,
                self.scratch,
            )
            self.report.evidence.append((day, saved))
            self._write(day, self._as_stored(rows, layouts))
            if is_last or len(self._writers) > _OPEN_FILES:
                self._writers.pop(day).close()
        self._waiting = defaultdict(list)
        self._fullness = 0

    def _as_stored(self, rows: pa.Table, layouts: list[Layout]) -> pa.Table:
        """The rows with the columns and names that raw_sales has."""
        request = self.request
        stored = {
            request.own_names.get(name, name): rows[name] for name in OURS
        }
        if not (
            request.rules.order_id_columns or is_kept(request.rules, "order_id")
        ):
            stored["order_id"] = pa.nulls(len(rows), pa.string())
        stored["source_file"] = pa.DictionaryArray.from_arrays(
            flat(rows["_source"]),
            self._names,
        )
        kept = (
            name for layout in layouts for name in kept_columns(layout, request)
        )
        return pa.table(stored | {name: rows[TEXT + name] for name in kept})

    def _write(self, day: str, rows: pa.Table) -> None:
        if day not in self._writers:
            path = (
                self.raw
                / f"batch_date={day}"
                / f"part-{uuid.uuid4().hex}.parquet"
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            self.report.raw_files.append((day, path))
            repetitive = [
                name
                for name in rows.column_names
                if name not in ("amount", "order_id")
            ]
            writer = pq.ParquetWriter(
                path,
                rows.schema,
                store_schema=False,
                use_dictionary=repetitive,
                write_statistics=["order_date"],
            )
            self._writers[day] = self.files.enter_context(writer)
        self._writers[day].write_table(rows, row_group_size=2 * ROW_GROUP)
