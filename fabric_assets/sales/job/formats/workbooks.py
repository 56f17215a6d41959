"""Copies the sheet of a workbook that has the sales to CSV, a line for each row."""

import csv
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time
from functools import lru_cache
from itertools import islice
from pathlib import Path

from fabric_assets.sales.job import fates
from fabric_assets.sales.job.contract import Refusal, Rules
from fabric_assets.sales.job.formats.csv_header import (
    MAX_TITLE_LINES,
    SAMPLE_ROWS,
)
from fabric_assets.sales.job.formats.csv_text import LINE_BREAK, on_one_line
from fabric_assets.sales.job.formats.layout import (
    MAX_COLUMNS,
    Layout,
    columns_of,
    has_columns,
)
from fabric_assets.sales.job.formats.sheets import (
    NO_VALUE,
    Merge,
    Sheet,
    SheetCell,
)
from fabric_assets.sales.job.names import key, listed, named_in, shorten
from fabric_assets.sales.job.values.amounts import CURRENCY, is_a_number
from fabric_assets.sales.job.values.text import TYPED

MAX_ROWS = 1_048_576  # Excel's own
_SHEETS_NAMED = 30
_DIGITS_THAT_EXCEL_KEEPS = 15

# A number format has up to four sections: for positive and negative numbers, zero and
# text.
_SECTION = r'(?:"[^"]*"|\\.|[^;])+'
_DOLLAR_OF_A_LOCALE = r"\[\$\$-0*(\w+)\]"
_DOLLARS = {
    "409": "USD",
    "1009": "CAD",
    "C09": "AUD",
    "1409": "NZD",
    "80A": "MXN",
    "4809": "SGD",
}
# Colours, conditions, padding and the like. Of `[$€-407]`, the first group keeps the
# sign.
_NOT_SHOWN = r"\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].|General|E[-+]"
_SIDE_OR_CURRENCY = rf"(?<![A-Za-z])(?:(?i:[DC]r)|{CURRENCY})(?![A-Za-z])"
_SHOWS_A_MINUS = r"[^0#]*[-(].*[0#]|.*[0#] *-\s*$"

FolderValues = Mapping[str, str | None]


def copy_sheet(
    sheets: Sequence[Sheet],
    target: Path,
    folders: FolderValues,
    rules: Rules,
) -> str:
    """Writes the sheet that has the sales at `target`, and gives its name."""
    sheet = _chosen(sheets, folders, rules)
    header_row, names = _header_of(sheet, folders, rules) or (
        -1,
        rules.columns or [],
    )
    layout = columns_of(names, folders, rules)
    typed = {*layout.dates_at, *layout.amounts_at}
    used_by_sql = set(named_in(rules.sql, names)) - typed
    whole_numbers = _columns_of_whole_numbers(sheet) - typed
    merged = _MergedCells(sheet, header_row, layout, rules)

    with target.open("w", encoding="utf-8", newline="") as file:
        lines = csv.writer(file)
        for number, row in enumerate(sheet.rows(True)):
            cells = [
                _text(
                    cell,
                    is_typed=index in typed,
                    is_amount=index in layout.amounts_at,
                )
                for index, cell in enumerate(row)
            ]
            for index in whole_numbers:
                if index < len(row) and type(row[index].value) is int:
                    cells[index] = str(row[index].value)
            while cells and not cells[-1]:
                cells.pop()
            if len(cells) > MAX_COLUMNS or number >= MAX_ROWS:
                limit = f"{MAX_COLUMNS:,} columns or {MAX_ROWS:,} rows"
                raise Refusal(f"is past the limit of {limit}.", number + 1)
            cells += [""] * (len(names) - len(cells))
            if any(cells[index] == NO_VALUE for index in used_by_sql):
                advice = "Open it in a spreadsheet, and save it."
                raise Refusal(
                    f"has a formula without a value. {advice}",
                    number + 1,
                )
            merged.fill_in(cells, number)
            lines.writerow(names if number == header_row else cells)
    return sheet.name


class _MergedCells:
    """A cell that is merged down several rows holds for each, unless it is the amount."""

    def __init__(
        self,
        sheet: Sheet,
        header_row: int,
        layout: Layout,
        rules: Rules,
    ) -> None:
        self._by_first_row = defaultdict(list)
        for merge in sheet.merges():
            if (
                merge.first_row > header_row
                and merge.end_row > merge.first_row + 1
            ):
                self._by_first_row[merge.first_row].append(merge)
        # One amount for several rows would count on each.
        self._counted_on_each = (
            layout.amounts_at if rules.amount_per != "order" else ()
        )
        # By column, with the text for its rows.
        self._open: dict[int, tuple[Merge, str]] = {}

    def fill_in(self, cells: list[str], row: int) -> None:
        """Call it for each row in turn."""
        for column, (merge, text) in self._open.items():
            if row < merge.end_row and column < len(cells) and any(cells):
                cells[column] = text
        for merge in self._by_first_row.get(row, ()):
            text = cells[merge.column] if merge.column < len(cells) else ""
            is_the_amount = self._counted_on_each == (merge.column,)
            self._open[merge.column] = (
                merge,
                fates.MERGED_AMOUNT if is_the_amount else text,
            )


def _chosen(
    sheets: Sequence[Sheet],
    folders: FolderValues,
    rules: Rules,
) -> Sheet:
    """The one that SALES_SHEET names, or else the one visible sheet with the columns."""
    if rules.sheet:
        for sheet in sheets:
            if key(sheet.name) == key(rules.sheet):
                return sheet
        raise Refusal(
            f"has no sheet '{rules.sheet}'; found {_names(sheets)}. Check SALES_SHEET.",
        )

    filled = [
        sheet for sheet in sheets if sheet.is_visible and _is_filled(sheet)
    ]
    fitting = [sheet for sheet in filled if _header_of(sheet, folders, rules)]
    if len(fitting) > 1:
        raise Refusal(
            f"has sales on several sheets: {_names(fitting)}. Name one in SALES_SHEET.",
        )
    if not fitting and len(filled) > 1:
        raise Refusal(
            "has no sheet with the columns of SALES_DATE_COLUMN and"
            " SALES_AMOUNT_COLUMN. To see a sheet's, name it in SALES_SHEET:"
            f" {_names(filled)}.",
        )
    chosen = (fitting or filled or sheets)[0]
    others = [
        sheet
        for sheet in filled
        if sheet is not chosen and _has_a_number(sheet)
    ]
    if others:
        raise Refusal(
            f"has sales on the sheet {_names([chosen])}, and numbers on"
            f" {_names(others)}, which would be left out. If those are sales too, save"
            " each sheet as a file of its own, with the same header. If not, set"
            f" SALES_SHEET={shorten(chosen.name)}.",
        )
    return chosen


def _names(sheets: Sequence[Sheet]) -> str:
    return listed([sheet.name for sheet in sheets[:_SHEETS_NAMED]])


def _is_filled(sheet: Sheet) -> bool:
    return any(cell.value for row in sheet.rows(False) for cell in row)


def _has_a_number(sheet: Sheet) -> bool:
    """A sheet of words alone, such as a cover or a legend, can hold no sale."""
    cells = (cell for row in sheet.rows(True) for cell in row)
    return any(
        cell.value == NO_VALUE or is_a_number(_text(cell)) for cell in cells
    )


def _columns_of_whole_numbers(sheet: Sheet) -> set[int]:
    """Those with more digits than Excel keeps.

    Another program wrote them, and rounded nothing.
    """
    return {
        index
        for row in islice(sheet.rows(False), MAX_TITLE_LINES + SAMPLE_ROWS)
        for index, cell in enumerate(row)
        if type(cell.value) is int
        and len(str(cell.value).strip("-0")) > _DIGITS_THAT_EXCEL_KEEPS
    }


def _header_of(
    sheet: Sheet,
    folders: FolderValues,
    rules: Rules,
) -> tuple[int, list[str]] | None:
    """The number and the names of the first row that has the columns."""
    for number, row in enumerate(
        islice(sheet.rows(False), MAX_TITLE_LINES + 1),
    ):
        names = [_text(cell).replace(LINE_BREAK, " ") for cell in row]
        if has_columns(names, folders, rules):
            return number, names
    return None


def _text(
    cell: SheetCell,
    *,
    is_typed: bool = False,
    is_amount: bool = False,
) -> str:
    """A cell as CSV has it.

    A number or date in the column of a date or amount is marked TYPED.
    """
    value = cell.value
    mark = TYPED if is_typed else ""
    if value is None or isinstance(value, str):
        return on_one_line(value or "")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        number_format = (cell.number_format or "") if is_amount else ""
        sign, unit = _shown_beside(number_format, is_negative=value < 0)
        return f"{mark}{sign}{value:.{_DIGITS_THAT_EXCEL_KEEPS}G}{unit}"
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return f"{mark}{value}" if isinstance(value, date) else str(value)


@lru_cache(1000)
def _shown_beside(number_format: str, *, is_negative: bool) -> tuple[str, str]:
    """What a format adds to a number: a sign that the number lacks, and a currency, Dr or Cr.

    Example:
        _shown_beside("-0.00 [$€-407]", is_negative=False) == ("-", " €")
    """
    sections = re.findall(_SECTION, number_format) or [""]
    section = sections[1] if is_negative and len(sections) > 1 else sections[0]
    section = re.sub(
        _DOLLAR_OF_A_LOCALE,
        lambda sign: f'"{_DOLLARS.get(sign[1], "$")}"',
        section,
    )
    section = re.sub(_NOT_SHOWN, r" \1 ", section)
    shown = re.sub(r'["\\]', "", section)

    unit = re.search(_SIDE_OR_CURRENCY, shown)
    adds_a_minus = not is_negative and re.match(_SHOWS_A_MINUS, shown)
    return "-" if adds_a_minus else "", f" {unit[0]}" if unit else ""
