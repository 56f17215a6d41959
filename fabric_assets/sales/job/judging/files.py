"""Judges each file as a whole: the notes below its last sale, and the faults that refuse it."""

import re
from decimal import ROUND_HALF_UP, Decimal

from fabric_assets.sales.job import fates
from fabric_assets.sales.job.contract import BadCell, FileReport
from fabric_assets.sales.job.judging.meaning import TOTAL_WORD
from fabric_assets.sales.job.names import grouped, shorten
from fabric_assets.sales.job.output import Tally, counts
from fabric_assets.sales.job.reading import Reading
from fabric_assets.sales.job.rejects import MAX_NOTES, SHOWN, Reject
from fabric_assets.sales.job.values.date_forms import LOOKS_LIKE_DATE

_STARTS_AS_TOTAL = re.compile(rf"(?i)^\W*{TOTAL_WORD}\b")
_ADVICE = {
    fates.MOVED_BY_OFFSET: ". Set SALES_TIMEZONE to the zone in which your days end, such as "
    "America/New_York, or to UTC.",
    fates.UNCLEAR_ZONE: ". Put its offset in its place with SALES_DERIVED, such as "
    """{"when": "replace(date_column, 'CST', '-06:00')"}, and name that in SALES_DATE_COLUMN.""",
    fates.ROUNDED_ID: ", so different orders would count as one. Export the file again without "
    "saving it from a spreadsheet, or name another column in SALES_ORDER_ID_COLUMN.",
}


def _is_note(row: Reject, sales: list[Tally], is_product: bool, is_alone: bool) -> bool:
    """It has no date, and either no amount or the sum of the file's."""
    is_total = bool(_STARTS_AS_TOTAL.match(row.date_text) or _STARTS_AS_TOTAL.match(row.text))
    if row.fate not in (fates.DATE, fates.FEW_FIELDS, fates.CUT_OFF):
        return False
    is_in_place = row.fate == fates.DATE or re.search(LOOKS_LIKE_DATE, row.date_text)
    if is_in_place and re.match(r"\W*[0-9#]", row.date_text) and not is_total:
        return False  # a damaged date
    if row.fate == fates.CUT_OFF and is_alone and not (is_total or ":" in row.text):
        return False
    if row.amount is None:
        return row.has_blank_amount or is_total or row.fate != fates.DATE
    if not is_total and row.fate == fates.DATE and (row.has_order_id or counts(sales)[0] == 1):
        return False  # a sale may well cost what those before it do
    total = sum((tally.total for tally in sales), Decimal(0))
    if row.amount in (total, total.quantize(Decimal("0.01"), ROUND_HALF_UP)):
        return True
    is_count = row.fate != fates.DATE and row.amount == sum(tally.rows for tally in sales)
    # "Total Care toothpaste" with a price and no date is a sale, and so a reject.
    return is_count or (is_product and bool(_STARTS_AS_TOTAL.match(row.date_text)))


def set_notes_aside(reading: Reading) -> set[tuple[int, int]]:
    """Counts the notes and totals below each file's last sale as filtered. Returns their places."""
    found, notes = reading.found, []
    dated = grouped((tally for tally in found.tallies if tally.date), lambda tally: tally.source)
    # In a sample, as with a quantity and a price, a total cannot be checked.
    is_product = len(reading.request.rules.amount_columns) > 1 or bool(reading.request.sample)
    for source, rows in grouped(found.last_undated, lambda row: row.source).items():
        last_sale = max((tally.last_line for tally in dated[source]), default=0)
        below = [row for row in rows if row.line > last_sale]
        for row in below if len(below) < MAX_NOTES else ():
            # Without any sale, only a total is sure to be no damaged one.
            is_sure = last_sale or _STARTS_AS_TOTAL.match(row.text)
            if is_sure and _is_note(row, dated[source], is_product, len(below) == 1):
                notes.append(row)
    for note in notes:
        kinds = [(tally.source, tally.date, tally.fate) for tally in found.tallies]
        tally = found.tallies.pop(kinds.index((note.source, None, note.fate)))
        found.tallies += [tally._replace(rows=tally.rows - 1)] * (tally.rows > 1)
        found.tallies.append(tally._replace(fate=fates.FILTERED, rows=1))
    places = {(note.source, note.line) for note in notes}
    others = {(r.source, r.line): r for r in found.samples + found.last_undated * bool(notes)}
    found.samples = [others[place] for place in sorted(others.keys() - places)]
    return places


def refuse_fatal(reading: Reading) -> None:
    """Allowing such a reject, or filtering it out, would read other rows wrongly."""
    for source, line in reading.found.other_headers:
        fault = "has a second header with other columns. Save each export as a file of its own."
        reading.refuse(name := reading.sources[source].name, fault, BadCell(name, line))
    for row in reading.found.samples:
        if row.fate in fates.FATAL:
            reading.refuse(row.cell.file, row.reason + _ADVICE.get(row.fate, ""), row.cell)


def reports(reading: Reading) -> dict[str, FileReport]:
    reports = {name: FileReport(problem=reading.refused.get(name)) for name in reading.files}
    tallies = grouped(reading.found.tallies, lambda tally: tally.source)
    for number, source in reading.sources.items():
        report, dates = reports[source.name], [t.date for t in tallies[number] if t.date]
        report.rows, report.filtered, report.rejected = counts(tallies[number])
        report.first_date, report.last_date = min(dates, default=None), max(dates, default=None)
        report.layout = {
            "format": source.format,
            "lines above the data": str(len(source.preamble)),
            "columns": ", ".join(shorten(name) for name in source.layout.header),
            "date order": source.date_order or "not needed",
            "decimal mark": source.decimal_mark or "not needed",
        }
    for row in reading.found.samples if reading.request.task == "preview" else ():
        if len(shown := reports[row.cell.file].reject_samples) < SHOWN:
            shown.append(f"{shorten(row.reason, 200)} | {shorten(row.text, 300)}")
    return reports


def rows_by_date(reading: Reading) -> dict[str, int]:
    """Of the files of many days."""
    own = (t for t in reading.found.tallies if not (t.fate or reading.sources[t.source].file.day))
    dated = grouped(own, lambda tally: str(tally.date))
    return {date: counts(dated[date])[0] for date in sorted(dated)}
