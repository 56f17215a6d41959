"""Rows that are not accepted: explains them, keeps them, and learns from them."""

import json
import re
import uuid
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fabric_assets.sales.job import fates
from fabric_assets.sales.job.contract import BadCell, Request, Rules
from fabric_assets.sales.job.formats.layout import ANY_DELIMITER
from fabric_assets.sales.job.formats.source import Source, Sources
from fabric_assets.sales.job.names import key, shorten
from fabric_assets.sales.job.rows import WORKING
from fabric_assets.sales.job.values.amounts import shapes_of
from fabric_assets.sales.job.values.text import TYPED, Array, flat, matches

SAMPLES = 3  # for each file, date and fate
SHOWN = 5  # in one message or report
MAX_NOTES = 10  # below the last sale
_MAX_EXAMPLES = 2000  # only a column of free text has more shapes
_LONGEST_ROW = 10_000  # characters
_LONGEST_EXAMPLE = 100
_LONGEST_VALUE = 40
# All that follows a delimiter. A comma within a number, or before a space, is none.
_FURTHER_FIELDS = r"(?s)(?:[;|\t\n]|,(?![-0-9 ])).+"
_TIME_OR_EXCESS = "[ T,]+[0-9]+:.*|(^.{22}).+"  # after a date
_NOT_IN_A_NAME = r'[\s_"\x{feff}]'


def one_value(text: str) -> str:
    """A cell's text for a message.

    Under another delimiter, one cell would be a whole row.
    """
    first_field = re.sub(_FURTHER_FIELDS, "...", text.replace(TYPED, ""))
    return shorten(first_field, _LONGEST_VALUE)


class Reject:
    """One row that was not accepted.

    Attributes:
        text: The whole row, which only a preview and the file of rejects may show.
        cell: Where the fault is.
        reason: The fault with its value, such as: unreadable amount in Total: '12x'
    """

    def __init__(
        self,
        row: Mapping[str, Any],
        sources: Sources,
        rules: Rules,
    ) -> None:
        self.source: int = row["_source"]
        self.line: int = row["_line"]
        self.fate: str = row["_fate"]
        self.date: str | None = row["order_date"] and str(row["order_date"])
        self.date_text: str = row["_date"] or ""
        self.amount: Decimal | None = row["amount"]
        self.has_blank_amount: bool = row["_amount_is_blank"]
        self.has_order_id = row["order_id"] is not None
        written = (row["_text"] or "").removesuffix("\n")
        self.text: str = written.replace(TYPED, "")[:_LONGEST_ROW]

        source = sources[self.source]
        self.delimiter = source.delimiter
        cause, column, value = _cause(row, rules)
        line = None if source.format == "Parquet" else self.line
        self.cell = BadCell(
            source.name,
            line,
            column,
            value and one_value(value),
        )
        self.reason = (
            cause if value is None else f"{cause}: '{self.cell.value}'"
        )


def _cause(
    row: Mapping[str, Any],
    rules: Rules,
) -> tuple[str, str | None, str | None]:
    """What is wrong with a row, and the column and the value that are at fault, if one is."""
    fate = row["_fate"]
    cause = fates.EXPLANATIONS.get(fate) or fates.undecodable(rules.encoding)
    if fate == fates.DATE:
        return (
            f"unreadable date in {rules.date_column}",
            rules.date_column,
            row["_date"] or "",
        )
    if fate in (fates.MOVED_BY_OFFSET, fates.UNCLEAR_ZONE):
        return cause, rules.date_column, row["_date"] or ""
    if fate == fates.AMOUNT:
        for column, factor in zip(
            rules.amount_columns,
            ("_first", "_second"),
            strict=False,
        ):
            if row[f"{factor}_factor"] is None:
                return (
                    f"unreadable amount in {column}",
                    column,
                    row[factor] or "",
                )
    if fate in (
        fates.ORDER_DISAGREES,
        fates.ORDER_WITHOUT_AMOUNT,
        fates.ROUNDED_ID,
    ):
        return cause, ",".join(rules.order_id_columns), row["order_id"]
    if fate == fates.CURRENCY:
        return cause, rules.currency_column, row["_currency"] or ""
    if fate == fates.FILTER_UNDECIDED:
        return cause, row["_tested_column"], None
    return cause, None, None


def _first_of_each(
    rows: pa.Table,
    keys: list[str],
    count: int,
) -> list[dict[str, Any]]:
    """The first few rows of each group."""
    numbered = rows.append_column("row", [np.arange(len(rows))])
    groups = numbered.group_by(keys, use_threads=False).aggregate(
        [("row", "list")],
    )
    firsts = pc.list_slice(flat(groups["row_list"]), 0, count)
    return list(rows.take(pc.list_flatten(firsts)).to_pylist())


@dataclass
class Unusual:
    """What was seen in the rows that were not accepted.

    Each tuple starts with the source.

    Attributes:
        last_undated: The last rows without a date, which may be notes below the sales.
        other_headers: The line of each second header.
        unread: Values that could not be read, each after whether it is a date.
        filtered: Values that SALES_FILTER turned down, each after its row's date.
    """

    samples: list[Reject] = field(default_factory=list)
    reject_files: list[Path] = field(default_factory=list)
    last_undated: list[Reject] = field(default_factory=list)
    other_headers: list[tuple[int, int]] = field(default_factory=list)
    unread: list[tuple[int, bool, str]] = field(default_factory=list)
    filtered: list[tuple[int, str | None, BadCell]] = field(
        default_factory=list,
    )

    def look_at(
        self,
        rows: pa.Table,
        sources: Sources,
        rules: Rules,
        scratch: Path,
    ) -> None:
        """Takes in a batch of such rows, and saves its rejects in `scratch`."""
        rows = rows.select(
            [*WORKING, "_fate", "order_date", "amount", "order_id"],
        )
        undated = rows.filter(rows["order_date"].is_null())
        is_filtered = pc.equal(rows["_fate"], fates.FILTERED)
        self.unread += _unread_values(rows, undated)
        self._note_filtered(rows.filter(is_filtered), sources)
        for source in pc.unique(undated["_source"]).to_pylist():
            own = undated.filter(pc.equal(undated["_source"], source))
            self._note_undated(own.sort_by("_line"), source, sources, rules)

        rejects = rows.filter(pc.invert(is_filtered))
        if len(rejects):
            for row in _first_of_each(
                rejects,
                ["_source", "order_date", "_fate"],
                SAMPLES,
            ):
                self.samples.append(Reject(row, sources, rules))
            path = scratch / f"rejects-{uuid.uuid4().hex}"
            pq.write_table(rejects, path)
            self.reject_files.append(path)

    def _note_filtered(self, rows: pa.Table, sources: Sources) -> None:
        tested = rows.filter(rows["_tested_column"].is_valid())
        keys = ["_source", "order_date", "_tested_column", "_tested"]
        different = tested.group_by(keys, use_threads=False).aggregate([])
        for row in _first_of_each(
            different,
            ["_source", "order_date"],
            SAMPLES,
        ):
            cell = BadCell(
                file=sources[row["_source"]].name,
                column=shorten(row["_tested_column"]),
                value=one_value(row["_tested"] or ""),
            )
            day = row["order_date"] and str(row["order_date"])
            self.filtered.append((row["_source"], day, cell))

    def _note_undated(
        self,
        rows: pa.Table,
        source: int,
        sources: Sources,
        rules: Rules,
    ) -> None:
        if header_lines := _lines_of_headers(rows, sources[source]):
            self.other_headers.append((source, header_lines[0]))
        rejects = rows.filter(pc.not_equal(rows["_fate"], fates.FILTERED))
        for row in rejects[-MAX_NOTES:].to_pylist():
            self.last_undated.append(Reject(row, sources, rules))


def _unread_values(
    rows: pa.Table,
    undated: pa.Table,
) -> Iterator[tuple[int, bool, str]]:
    """One value of each shape that was no date or no amount.

    The file's first rows may not have shown its order of day and month, or its decimal
    mark.
    """
    undated = undated.filter(undated["_fault"].is_null())
    days = pc.replace_substring_regex(undated["_date"], _TIME_OR_EXCESS, r"\1")
    for source, value in _examples(undated, "_date", days):
        yield source, True, value

    is_whole = pc.is_in(rows["_fault"], pa.array([None, fates.FILTER_FAILED]))
    no_amount = rows.filter(pc.and_(is_whole, rows["amount"].is_null()))
    for factor in ("_first", "_second"):
        shapes = shapes_of(flat(no_amount[factor]))
        for source, value in _examples(no_amount, factor, shapes):
            yield source, False, value


def _examples(
    rows: pa.Table,
    column: str,
    shapes: Array,
) -> Iterator[tuple[int, str]]:
    values = pa.table(
        {"source": rows["_source"], "shape": shapes, "value": rows[column]},
    )
    examples = values.group_by(["source", "shape"]).aggregate(
        [("value", "min")],
    )
    for row in examples[:_MAX_EXAMPLES].to_pylist():
        yield row["source"], (row["value_min"] or "")[:_LONGEST_EXAMPLE]


def _lines_of_headers(undated: pa.Table, source: Source) -> list[int]:
    """The lines that have the names of the date and the amount among their fields."""
    layout = source.layout
    names = [
        layout.file_header[index]
        for index in (*layout.dates_at, *layout.amounts_at)
    ]
    if not names:
        return []
    lines = pc.utf8_lower(
        pc.replace_substring_regex(undated["_text"], _NOT_IN_A_NAME, ""),
    )
    has_name = [
        matches(
            lines,
            rf"(^|{ANY_DELIMITER})\Q{key(name)}\E($|{ANY_DELIMITER})",
        )
        for name in names
    ]
    return list(undated["_line"].filter(np.all(has_name, axis=0)).to_pylist())


def keep(
    folder: Path,
    sources: Sources,
    request: Request,
    notes: Collection[object],
    path: Path,
) -> None:
    """Stores one file of rejects as JSON lines.

    It leaves out those of days that were not asked for, and `notes`, each a source and
    a line.
    """
    wanted_dates = {None, *request.days}
    lines = []
    for row in pq.read_table(path).to_pylist():
        source = sources[row["_source"]]
        reject = Reject(row, sources, request.rules)
        is_wanted = source.file.day or reject.date in wanted_dates
        if not is_wanted or (reject.source, reject.line) in notes:
            continue
        record = {
            "file": source.name,
            "line": reject.cell.line,
            "date": reject.date,
            "text": reject.text,
            "reason": reject.reason,
            "delimiter": source.delimiter,
            "columns": source.layout.file_header,
        }
        lines.append(json.dumps(record, ensure_ascii=False) + "\n")
    if lines:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{path.name}.json").write_text("".join(lines), "utf-8")
