"""One task's output: the raw files of its days, its rejects, and a report of what it saw."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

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
from fabric_assets.sales.job.rows import ORIGIN, OURS, TEXT, aligned, fate_of, text_columns
from fabric_assets.sales.job.values.text import flat, spans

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
    """Accepted, filtered and rejected rows."""
    rows = Counter[str | None]()
    for tally in tallies:
        rows[tally.fate] += tally.rows
    others = rows[None] + rows[fates.FILTERED] + rows[fates.BLANK]
    return rows[None], rows[fates.FILTERED], rows.total() - others


@dataclass
class Report(Unusual):
    tallies: list[Tally] = field(default_factory=list)
    raw_files: list[tuple[str, Path]] = field(default_factory=list)  # each with its day
    evidence: list[tuple[str, Path]] = field(default_factory=list)


def _tallies(rows: pa.Table, sources: Sources) -> Iterator[Tally]:
    keys = ["_source", "order_date", "_fate", "sale_currency", "_currency_columns", "_is_early"]
    measures = [("_lines", "count"), ("_lines", "sum"), ("_line", "max")]
    measures += [("amount", how) for how in ("sum", "min", "max")]
    # Each key costs time, and most are null throughout.
    groups = rows.group_by([k for k in keys if rows[k].null_count < len(rows)], use_threads=False)
    for group in groups.aggregate(measures).to_pylist():
        source, day, fate, *kinds = map(group.get, keys)
        *lines, total, least, most = (group[f"{name}_{how}"] for name, how in measures)
        date, sums = str(day) if day and fate != fates.BLANK else None, (total or Decimal(0))
        values: tuple[Any, ...] = source, date, fate, *kinds, *lines, sums, not (least or most)
        yield Tally(sources[source].name, *values)


def write(
    request: Request, sources: Sources, raw: Path, scratch: Path, tables: Iterable[pa.Table]
) -> Report:
    with ExitStack() as files:
        output = _Output(request, sources, raw, scratch, files)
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
    files: ExitStack

    def __post_init__(self) -> None:
        self.report, self._seen, self._chance = Report(), Counter[str](), np.random.default_rng(0)
        numbered = map(self.sources.get, range(max(self.sources) + 1))
        self._names = pa.array([source.name if source else "" for source in numbered])
        self._layouts: dict[str | None, dict[Layout, None]] = defaultdict(dict)  # by a file's day
        for source in self.sources.values():
            self._layouts[source.file.day][source.layout] = None
        self._waiting: dict[str, list[pa.Table]] = defaultdict(list)
        self._fullness = 0.0
        self._writers: dict[str, pq.ParquetWriter] = {}

    def add(self, rows: pa.Table) -> None:
        if self.request.sample:
            rows = rows.filter(self._chance.random(len(rows)) < self.request.sample)
        if not len(rows):
            return
        fate = fate_of(rows, self.request.rules)
        rows = rows.append_column("_fate", fate)
        self.report.tallies += _tallies(rows, self.sources)
        if fate.null_count < len(rows):
            others = rows.filter(pc.not_equal(fate, fates.BLANK))
            self.report.look_at(others, self.sources, self.request.rules, self.scratch)
            rows = rows.filter(fate.is_null())
        rows = rows.select([n for n in rows.column_names if n in _PLACE or not n.startswith("_")])
        for day, own in self._by_day(rows):
            self._waiting[day].append(own)
            self._fullness += max(len(own) / ROW_GROUP, own.nbytes / _BUFFER_BYTES)
        if self._fullness >= 1:
            self.flush()

    def _by_day(self, rows: pa.Table) -> Iterator[tuple[str, pa.Table]]:
        """Only the days that were asked for."""
        is_daily, wanted = None not in self._layouts, set(self.request.days)
        keys = flat(rows["_source" if is_daily else "order_date"].cast(pa.int32())).to_numpy()
        if np.any(keys[1:] < keys[:-1]):
            order = np.argsort(keys, kind="stable")
            rows, keys = rows.take(order), keys[order]
        for key, span in spans(keys).items():
            day = self.sources[key].file.day if is_daily else str(rows["order_date"][span.start])
            if day and (day in wanted or not wanted):
                yield day, rows[span]

    def flush(self, *, is_last: bool = False) -> None:
        for day, parts in self._waiting.items():
            layouts = list(self._layouts.get(day) or self._layouts[None])
            types = _PLACE | OURS | text_columns(layouts, self.request)
            rows = pa.concat_tables(aligned(part, types) for part in parts)
            self._seen[day] += len(rows)
            path = thinning.save(rows, self._seen[day], self.request, self.scratch)
            self.report.evidence.append((day, path))
            self._write(day, self._as_stored(rows, layouts))
            if is_last or len(self._writers) > _OPEN_FILES:
                self._writers.pop(day).close()
        self._waiting, self._fullness = defaultdict(list), 0

    def _as_stored(self, rows: pa.Table, layouts: list[Layout]) -> pa.Table:
        request = self.request
        stored = {request.own_names.get(name, name): rows[name] for name in OURS}
        if not (request.rules.order_id_columns or is_kept(request.rules, "order_id")):
            stored["order_id"] = pa.nulls(len(rows), pa.string())
        stored["source_file"] = pa.DictionaryArray.from_arrays(flat(rows["_source"]), self._names)
        kept = (name for layout in layouts for name in kept_columns(layout, request))
        return pa.table(stored | {name: rows[TEXT + name] for name in kept})

    def _write(self, day: str, rows: pa.Table) -> None:
        if day not in self._writers:
            path = self.raw / f"batch_date={day}" / f"part-{uuid.uuid4().hex}.parquet"
            path.parent.mkdir(parents=True, exist_ok=True)
            self.report.raw_files.append((day, path))
            coded = [name for name in rows.column_names if name not in ("amount", "order_id")]
            options = {"use_dictionary": coded, "write_statistics": ["order_date"]}
            writer = pq.ParquetWriter(path, rows.schema, store_schema=False, **options)
            self._writers[day] = self.files.enter_context(writer)
        self._writers[day].write_table(rows, 2 * ROW_GROUP)
