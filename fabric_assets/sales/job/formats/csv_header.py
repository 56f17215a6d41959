"""Finds the header and the shape of the rows from the first lines of a CSV file."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NoReturn

from fabric_assets.sales.job.contract import Refusal, Rules
from fabric_assets.sales.job.formats import layout as columns
from fabric_assets.sales.job.formats.layout import (
    Layout,
    check_header,
    columns_of,
    is_derived,
)
from fabric_assets.sales.job.names import key
from fabric_assets.sales.job.values.amounts import marks_that_fit
from fabric_assets.sales.job.values.date_forms import LOOKS_LIKE_DATE

MAX_TITLE_LINES = 100
SAMPLE_ROWS = 200
# As Excel reads.
_SEP_LINE = re.compile(rf'(?i)"?sep=({columns.ANY_DELIMITER})"?[,;\s]*')
_IS_NO_NAME = re.compile(
    f"@|[0-9]{{4}}|{LOOKS_LIKE_DATE.removeprefix('(?i)')}",
    re.IGNORECASE,
)
_NUMBER_WITH_A_COMMA = re.compile(r"-?[0-9]+,[0-9]{1,3}(\.[0-9]+)?")
_ROWS_SEARCHED_FOR_NUMBERS = 20

Row = list[str]


@dataclass(frozen=True)
class CsvShape:
    """How a CSV file's rows are written."""

    delimiter: str = ","
    padded: bool = False  # a space follows each delimiter
    width: int = 0  # fields in a usual row, empty trailing ones included
    min_width: int = 0  # a row with fewer fields is a reject
    lines_above: int = 0  # down to the end of the header


@dataclass(frozen=True)
class _Header:
    names: Row
    delimiter: str
    start: int  # its first line
    end: int  # the line after its last


def read_head(
    lines: list[str],
    folders: Collection[str],
    rules: Rules,
    delimiters: Sequence[str],
) -> tuple[Layout, CsvShape, list[Row]]:
    """Gives a file's layout and shape, and those of its first rows that have that shape."""
    header = _find_header(lines, folders, rules, delimiters)
    check_header(header.names, folders, rules)
    layout = columns_of(header.names, folders, rules)
    for number, line in enumerate(lines[: header.start], 1):
        if _is_sale(_rows([line], header.delimiter)[0], layout, rules):
            raise Refusal(
                "has sales above its header. Move the header to the top.",
                number,
            )

    standard_lines = (
        _as_standard(line, header) for line in lines[header.end :]
    )
    rows = list(filter(any, _rows(standard_lines, header.delimiter)))
    widths = Counter(len(row) for row in rows)
    usual_width = min(
        widths,
        key=lambda width: (-widths[width], width),
        default=0,
    )
    last_amount = max(layout.amounts_at, default=len(header.names) - 1)
    real_width = _real_width(header.names, rows, usual_width, last_amount)
    width = min(max(real_width, usual_width), columns.MAX_COLUMNS)
    regular = [
        row
        for row in rows
        if real_width <= len(row) <= width and not any(row[real_width:])
    ]

    min_width = real_width
    if _may_lose_last_fields(regular, last_amount):
        min_width = max((*layout.dates_at, last_amount)) + 1
    shape = CsvShape(
        header.delimiter,
        _is_padded(lines, header),
        width,
        min_width,
        header.end,
    )
    return columns_of(header.names[:real_width], folders, rules), shape, regular


def _as_standard(line: str, header: _Header) -> str:
    """The line without backslashes before its quotes, if it then fits the header."""
    if '\\"' not in line:
        return line
    mended = without_backslashes(line)
    [fields] = _rows([mended], header.delimiter, 1)
    return mended if len(fields) == len(header.names) else line


def _real_width(
    names: Row,
    rows: list[Row],
    usual_width: int,
    last_amount: int,
) -> int:
    """The number of columns, without unnamed ones at the end that the rows do not fill.

    A split number does not count as filling one: a spreadsheet that opens and saves
    `1,250.50` without quotes pads the header to fit.
    """
    usual_rows = [
        row
        for row in rows
        if len(row) == usual_width and not _may_be_split(row, last_amount)
    ]

    def is_real(index: int) -> bool:
        is_filled = index < usual_width and any(
            row[index].strip() for row in usual_rows
        )
        return bool(names[index].strip()) or is_filled

    width = len(names)
    while not is_real(width - 1):
        width -= 1
    return width


def _may_be_split(row: Row, index: int) -> bool:
    """Whether two fields may be one number, as `1` and `250.50` may."""
    return bool(
        _NUMBER_WITH_A_COMMA.fullmatch(",".join(row[index : index + 2])),
    )


def _may_lose_last_fields(rows: list[Row], last_amount: int) -> bool:
    """Whether a short row can be trusted.

    It has lost its empty last fields, or else a field in the middle. Then later fields
    have moved left, which only goes unnoticed if a number can land in an amount's
    place.
    """
    later_cells = {
        cell
        for row in rows[:_ROWS_SEARCHED_FOR_NUMBERS]
        for cell in row[last_amount + 1 :]
    }
    return bool(rows) and not any(map(marks_that_fit, later_cells))


def _is_padded(lines: list[str], header: _Header) -> bool:
    first_lines = lines[header.start : max(header.end, header.start + 1)]
    sample = lines[header.start : header.end + SAMPLE_ROWS]
    has_spaces_in_header = f"{header.delimiter} " in "".join(first_lines)
    has_spaces_before_quotes = f'{header.delimiter} "' in "\n".join(sample)
    return has_spaces_in_header or has_spaces_before_quotes


def _rows(
    lines: Iterable[str],
    delimiter: str,
    count: int = SAMPLE_ROWS,
) -> list[Row]:
    ended_lines = (f"{line}\n" for line in lines)
    reader = csv.reader(ended_lines, delimiter=delimiter, skipinitialspace=True)
    return list(islice(reader, count))


def _find_header(
    lines: list[str],
    folders: Collection[str],
    rules: Rules,
    delimiters: Sequence[str],
) -> _Header:
    """The first row that has the columns, or else SALES_COLUMNS. Refuses a file with neither."""
    declared = _SEP_LINE.fullmatch(lines[0]) if lines else None
    first_line = 0
    if declared:
        delimiters = [declared[1]]
        first_line = 1

    candidates = []
    for candidate in _candidates(lines, first_line, delimiters):
        if columns.has_columns(candidate.names, folders, rules):
            return candidate
        candidates.append(candidate)
    if not rules.columns:
        nothing = _Header([], delimiters[0], 0, 0)
        _refuse_the_likeliest(candidates or [nothing], lines, folders, rules)
    names = rules.columns

    def fit(delimiter: str) -> int:
        widths = map(len, _rows(lines[first_line:], delimiter))
        return sum(
            (width >= len(names)) + (width == len(names)) for width in widths
        )

    return _Header(names, max(delimiters, key=fit), first_line, first_line)


def _candidates(
    lines: list[str],
    first_line: int,
    delimiters: Sequence[str],
) -> Iterator[_Header]:
    """Each line near the top, under each delimiter. A quoted name may span lines."""
    for start in range(first_line, min(len(lines), MAX_TITLE_LINES + 1)):
        for delimiter in delimiters:
            [names] = _rows(
                lines[start : start + MAX_TITLE_LINES],
                delimiter,
                1,
            )
            line_breaks = "".join(names).count("\n")
            yield _Header(
                names,
                delimiter,
                start,
                min(start + 1 + line_breaks, len(lines)),
            )


def _refuse_the_likeliest(
    candidates: list[_Header],
    lines: list[str],
    folders: Collection[str],
    rules: Rules,
) -> NoReturn:
    """Says what the row lacks that has the most of the columns."""
    wanted = {key(name) for _, name in columns.required_columns(rules, folders)}

    def known_names(header: _Header) -> int:
        return len(wanted.intersection(map(key, header.names)))

    best = max(
        candidates,
        key=lambda header: (known_names(header), len(header.names)),
    )
    below = list(filter(any, _rows(lines[best.end :], best.delimiter, 2)))
    is_header = _is_surely_header(
        best.names,
        below,
        has_known_name=known_names(best) > 0,
    )
    check_header(best.names, folders, rules, may_be_data=not is_header)
    raise Refusal("has no header with a column that SALES_DERIVED names.")


def _is_surely_header(
    row: Row,
    below: list[Row],
    *,
    has_known_name: bool,
) -> bool:
    """It has only words: one that we look for, or all above rows as wide that hold a number."""
    if _has_a_value(row):
        return False
    is_filled = len(row) > 1 and all(cell.strip() for cell in row[1:-1])
    fits_below = all(
        len(other) == len(row) and _has_a_value(other) for other in below
    )
    return has_known_name or (is_filled and bool(below) and fits_below)


def _has_a_value(row: Row) -> bool:
    return any(_IS_NO_NAME.search(cell) or marks_that_fit(cell) for cell in row)


def _is_sale(row: Row, layout: Layout, rules: Rules) -> bool:
    """Whether a row has a date and an amount in their places.

    What a derived column makes of its cells is unknown here, so any digit will do for
    them.
    """
    needed = (*layout.dates_at, *layout.amounts_at)
    if not needed or len(row) <= max(needed):
        return False
    date_form = (
        "[0-9]" if is_derived(rules.date_column, rules) else LOOKS_LIKE_DATE
    )
    if not all(re.search(date_form, row[index]) for index in layout.dates_at):
        return False
    amounts = [row[index] for index in layout.amounts_at]
    if any(is_derived(name, rules) for name in rules.amount_columns):
        return all(re.search("[0-9]", cell) for cell in amounts)
    return all(map(marks_that_fit, amounts))


def without_backslashes(line: str) -> str:
    """A line in which a backslash escapes a quote, as standard CSV would write it."""
    return re.sub(r'\\(\\)|\\(")', r"\1\2\2", line)
