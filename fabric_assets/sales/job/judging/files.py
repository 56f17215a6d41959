"""Judges each file as a whole, and reports how it was read."""

from fabric_assets.sales.job import fates
from fabric_assets.sales.job.contract import BadCell, FileReport
from fabric_assets.sales.job.formats.source import Source
from fabric_assets.sales.job.names import grouped, shorten
from fabric_assets.sales.job.output import counts
from fabric_assets.sales.job.reading import Reading
from fabric_assets.sales.job.rejects import SHOWN

_ADVICE = {
    fates.MOVED_BY_OFFSET: (
        ". Set SALES_TIMEZONE to the zone in which your days end, such as"
        " America/New_York, or to UTC."
    ),
    fates.UNCLEAR_ZONE: (
        ". Put its offset in its place with SALES_DERIVED, such as "
        """{"when": "replace(date_column, 'CST', '-06:00')"}, and name that in SALES_DATE_COLUMN."""
    ),
    fates.ROUNDED_ID: (
        ", so different orders would count as one. Export the file again without saving"
        " it from a spreadsheet, or name another column in SALES_ORDER_ID_COLUMN."
    ),
}
_SECOND_HEADER = "has a second header with other columns. Save each export as a file of its own."
_LONGEST_REASON = 200  # characters, in a preview
_LONGEST_ROW = 300


def refuse_fatal(reading: Reading) -> None:
    """Refuses each file with a fault that spoils other rows too, such as a quote left open.

    Allowing such a reject, or filtering it out, would not make the file right.
    """
    for source, line in reading.report.other_headers:
        name = reading.sources[source].name
        reading.refuse(name, _SECOND_HEADER, BadCell(name, line))
    for row in reading.report.samples:
        if row.fate in fates.FATAL:
            reading.refuse(
                row.cell.file,
                row.reason + _ADVICE.get(row.fate, ""),
                row.cell,
            )


def reports(reading: Reading) -> dict[str, FileReport]:
    """How each file was read, by its name. Only a preview's hold whole rows."""
    reports = {
        name: FileReport(problem=reading.refused.get(name))
        for name in reading.files
    }
    tallies = grouped(reading.report.tallies, lambda tally: tally.source)
    for number, source in reading.sources.items():
        dates = [tally.date for tally in tallies[number] if tally.date]
        report = reports[source.name]
        report.rows, report.filtered, report.rejected = counts(tallies[number])
        report.first_date = min(dates, default=None)
        report.last_date = max(dates, default=None)
        report.layout = _layout_of(source)

    if reading.request.task == "preview":
        for row in reading.report.samples:
            shown = reports[row.cell.file].reject_samples
            if len(shown) < SHOWN:
                reason = shorten(row.reason, _LONGEST_REASON)
                shown.append(f"{reason} | {shorten(row.text, _LONGEST_ROW)}")
    return reports


def _layout_of(source: Source) -> dict[str, str]:
    return {
        "format": source.format,
        "lines above the data": str(len(source.preamble)),
        "columns": ", ".join(shorten(name) for name in source.layout.header),
        "date order": source.date_order or "not needed",
        "decimal mark": source.decimal_mark or "not needed",
    }


def rows_by_date(reading: Reading) -> dict[str, int]:
    """The number of accepted rows on each date, in the files of many days."""
    accepted = (
        tally
        for tally in reading.report.tallies
        if tally.fate is None and not reading.sources[tally.source].file.day
    )
    by_date = grouped(accepted, lambda tally: str(tally.date))
    return {
        date: sum(tally.rows for tally in by_date[date])
        for date in sorted(by_date)
    }
