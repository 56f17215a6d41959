"""Tells the notes and totals below a file's last sale from sales that are damaged.

A note has no date, and no number but the sum or the count of the sales. For example,
the last two lines here are notes:

    2026-08-13,Tea,5.00
    Total,,5.00
    Exported by the till
"""

import csv
import re
from decimal import ROUND_HALF_UP, Decimal

from fabric_assets.sales.job import fates
from fabric_assets.sales.job.judging.thinning import TOTAL_WORD
from fabric_assets.sales.job.names import grouped
from fabric_assets.sales.job.output import ReadReport, Tally, counts
from fabric_assets.sales.job.reading import Reading
from fabric_assets.sales.job.rejects import MAX_NOTES, Reject
from fabric_assets.sales.job.values.amounts import is_a_number
from fabric_assets.sales.job.values.date_forms import LOOKS_LIKE_DATE

_STARTS_AS_TOTAL = re.compile(rf"(?i)^\W*{TOTAL_WORD}\b")
# A spreadsheet shows ##### in a narrow column.
_STARTS_AS_DATE = re.compile(r"\W*[0-9#]")
_FATES_OF_NOTES = (fates.DATE, fates.FEW_FIELDS, fates.CUT_OFF)
# What a database's client or a report prints where its export has failed or was cut.
_TELLS_OF_A_FAULT = re.compile(
    r"(?i)\b(truncated|error|exception|timed out|ORA-[0-9]{5})\b",
)
_COUNTS_ROWS = re.compile(r"(?i)\W*([0-9]+) rows?( affected| selected)?\W*")


def set_notes_aside(reading: Reading) -> set[tuple[int, int]]:
    """Counts each file's notes as filtered and not as rejected, and gives their files and lines."""
    report = reading.report
    dated = grouped(
        (tally for tally in report.tallies if tally.date),
        lambda tally: tally.source,
    )
    request = reading.request
    # With a quantity and a price, or in a sample, a total cannot be compared with the
    # sales.
    can_check_totals = (
        len(request.rules.amount_columns) == 1 and not request.sample
    )

    notes = []
    for source, rows in grouped(
        report.last_undated,
        lambda row: row.source,
    ).items():
        notes += _notes_among(
            rows,
            dated[source],
            can_check_totals=can_check_totals,
        )
    for note in notes:
        _count_as_filtered(report, note)

    places = {(note.source, note.line) for note in notes}
    # The notes may have been all of a file's samples, so its other undated rows take
    # their place.
    rejects = (
        [*report.samples, *report.last_undated] if notes else report.samples
    )
    by_place = {(row.source, row.line): row for row in rejects}
    report.samples = [
        by_place[place] for place in sorted(by_place.keys() - places)
    ]
    return places


def _notes_among(
    rows: list[Reject],
    sales: list[Tally],
    *,
    can_check_totals: bool,
) -> list[Reject]:
    """`rows` are a file's last undated ones."""
    last_sale = max((tally.last_line for tally in sales), default=0)
    below = [row for row in rows if row.line > last_sale]
    if len(below) >= MAX_NOTES:
        return []
    if not last_sale:  # then only a total is sure to be no damaged sale
        candidates = [row for row in below if _STARTS_AS_TOTAL.match(row.text)]
    else:
        candidates = below
    return [
        row
        for row in candidates
        if not _is_a_damaged_sale(row, is_alone=len(below) == 1)
        and _has_no_amount_of_its_own(
            row,
            sales,
            can_check_totals=can_check_totals,
        )
        and not _says_that_sales_are_missing(
            row,
            sales if can_check_totals else None,
        )
    ]


def _is_labelled_total(row: Reject) -> bool:
    return bool(
        _STARTS_AS_TOTAL.match(row.date_text)
        or _STARTS_AS_TOTAL.match(row.text),
    )


def _is_a_damaged_sale(row: Reject, *, is_alone: bool) -> bool:
    """Example: `2026-08-,Tea,`, or a last line that stops in the middle of a word."""
    if row.fate not in _FATES_OF_NOTES:
        return True
    if _is_labelled_total(row):
        return False
    has_date_in_place = row.fate == fates.DATE or re.search(
        LOOKS_LIKE_DATE,
        row.date_text,
    )
    if has_date_in_place and _STARTS_AS_DATE.match(row.date_text):
        return True
    reads_as_a_note = ":" in row.text  # as in "Account: 7"
    return row.fate == fates.CUT_OFF and is_alone and not reads_as_a_note


def _has_no_amount_of_its_own(
    row: Reject,
    sales: list[Tally],
    *,
    can_check_totals: bool,
) -> bool:
    """It has none, or it has the sum or the number of the file's sales."""
    is_total = _is_labelled_total(row)
    has_every_field = row.fate == fates.DATE
    if row.amount is None:
        has_no_amount = row.has_blank_amount or not has_every_field
        return is_total or (has_no_amount and not _has_a_number(row, sales))

    accepted, _, _ = counts(sales)
    if has_every_field and not is_total and (row.has_order_id or accepted == 1):
        return False  # a sale may well cost what those before it do
    total = sum((tally.total for tally in sales), Decimal(0))
    if row.amount in (total, total.quantize(Decimal("0.01"), ROUND_HALF_UP)):
        return True
    if not has_every_field and row.amount == sum(tally.rows for tally in sales):
        return True
    # Only in the date's place, since "Total Care toothpaste" with a price is a sale.
    return not can_check_totals and bool(_STARTS_AS_TOTAL.match(row.date_text))


def _has_a_number(row: Reject, sales: list[Tally]) -> bool:
    """Whether a field may be an amount that has slipped into another column.

    The number of the file's sales is none, as in `Rows,3`.
    """
    count = str(sum(tally.rows for tally in sales))
    [fields] = csv.reader(
        [row.text.replace("\n", " ")],
        delimiter=row.delimiter,
    )
    if any(map(_holds_a_whole_sale, fields)):
        return True
    return any(
        is_a_number(field) and field.strip() != count for field in fields
    )


def _holds_a_whole_sale(field: str) -> bool:
    """Whether one field is a row with another delimiter, as `A3;2026-08-13;5.00` is."""
    for delimiter in ",;|\t":
        parts = [part.strip(' "') for part in field.split(delimiter)]
        has_a_date = any(
            re.search(LOOKS_LIKE_DATE, part) and part[0].isdigit()
            for part in parts
        )
        if len(parts) > 1 and has_a_date and any(map(is_a_number, parts)):
            return True
    return False


def _says_that_sales_are_missing(
    row: Reject,
    sales: list[Tally] | None,
) -> bool:
    """Whether a note tells of a fault, or counts more rows than there are.

    `sales` is None where they cannot be counted.
    """
    if _TELLS_OF_A_FAULT.search(row.text):
        return True
    stated = _COUNTS_ROWS.fullmatch(row.text)
    if not stated or sales is None:
        return False
    return int(stated[1]) > sum(tally.rows for tally in sales)


def _count_as_filtered(report: ReadReport, note: Reject) -> None:
    kinds = [(tally.source, tally.date, tally.fate) for tally in report.tallies]
    rejected = report.tallies.pop(kinds.index((note.source, None, note.fate)))
    if rejected.rows > 1:
        report.tallies.append(rejected._replace(rows=rejected.rows - 1))
    report.tallies.append(rejected._replace(fate=fates.FILTERED, rows=1))
