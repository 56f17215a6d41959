"""Copies JSON Lines, or the list of sales in a JSON document, to CSV, a record to a line."""

import csv
import json
import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from fabric_assets.sales.job import fates
from fabric_assets.sales.job.contract import InputFile, Refusal, Rules
from fabric_assets.sales.job.formats import layout as columns
from fabric_assets.sales.job.formats.csv_header import CsvShape
from fabric_assets.sales.job.formats.csv_text import CsvSource, on_one_line
from fabric_assets.sales.job.formats.json_replies import (
    check_for_errors,
    check_reply,
)
from fabric_assets.sales.job.formats.layout import (
    check_header,
    columns_of,
    has_columns,
)
from fabric_assets.sales.job.names import (
    key,
    listed,
    named_in,
    positions,
    shorten,
)
from fabric_assets.sales.job.values.text import TYPED

# A document is held in memory, at several times its size.
MAX_DOCUMENT_BYTES = 256 << 20
MAX_DEPTH = 64
_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels."
_RECORDS_LOOKED_AT = 1000  # to tell whether a list has the columns
_LISTS_NAMED = 30
_MOST_KINDS_OF_RECORDS = 10_000
_NAMES_AN_ERROR = re.compile("(?i)error|message|fault")
_NAMES_A_CURRENCY = re.compile("(?i)currency(_?code)?$")
_FIELDS_NAMED = 5


class _Number(str):
    """A number as it is written, so that no digit is lost."""


_decode = json.JSONDecoder(
    parse_float=_Number,
    parse_int=_Number,
    parse_constant=str,
).decode


def open_json(
    file: InputFile,
    name: str,
    path: Path,
    target: Path,
    rules: Rules,
) -> CsvSource:
    """Writes the copy at `target`, and gives it as a source."""
    try:
        with target.open(
            "w",
            encoding="utf-8",
            errors="replace",
            newline="",
        ) as copy:
            lines = csv.writer(copy)
            table = _Table(file, rules)
            for number, record in enumerate(_records(path, file, rules), 1):
                if not isinstance(record, dict | None):
                    raise Refusal(
                        "has a record that is no JSON object.",
                        number,
                    )
                lines.writerow(table.cells_of(_flattened(record or {}), number))
    except RecursionError:
        raise Refusal(_TOO_DEEP) from None
    except UnicodeDecodeError:
        raise Refusal(fates.undecodable(rules.encoding)) from None

    header = table.header()
    check_header(header, file.folder_values, rules)
    table.check_records_without_a_sale()
    layout = columns_of(header, file.folder_values, rules)
    return CsvSource(
        file,
        name,
        target,
        layout,
        "JSON",
        CsvShape(width=len(header)),
    )


class _Table:
    """Gives each field a column when it is first seen.

    A line has only those known by then.
    """

    def __init__(self, file: InputFile, rules: Rules) -> None:
        self._folders = file.folder_values
        self._rules = rules
        self._header: list[str] = []
        self._places: dict[str, int] = {}  # by each spelling of a field's name
        self._dates_and_amounts: set[int] = set()
        # For each set of fields that a record has had, the first such record and its
        # number.
        self._kinds: dict[tuple[str, ...], tuple[int, dict[str, Any]]] = {}

    def cells_of(self, fields: dict[str, Any], number: int) -> list[str]:
        if not fields.keys() <= self._places.keys():
            self._add_columns(fields)
        if len(self._kinds) < _MOST_KINDS_OF_RECORDS:
            self._kinds.setdefault(tuple(fields), (number, fields))
        cells = [""] * len(self._header)
        for name, value in fields.items():
            place = self._places[name]
            if cells[place]:
                raise Refusal(
                    f"has both '{shorten(self._header[place])}' and '{shorten(name)}' in "
                    "one record, and only one of them in others. Rename one.",
                    number,
                )
            if type(value) is str:
                cells[place] = on_one_line(value)
            elif value is not None:
                mark = TYPED if place in self._dates_and_amounts else ""
                cells[place] = mark + _as_json(value)
        return cells

    def _add_columns(self, fields: dict[str, Any]) -> None:
        """`orderDate` goes on in the column of `order_date`, if it takes its place."""
        vacant = {
            key(name): place
            for place, name in enumerate(self._header)
            if name not in fields
        }
        for name in fields:
            if name in self._places:
                continue
            if key(name) in vacant:
                self._places[name] = vacant.pop(key(name))
            else:
                self._places[name] = len(self._header)
                self._header.append(name)
        names = self._header
        if len(names) > columns.MAX_COLUMNS:
            check_header(names, self._folders, self._rules)
        layout = columns_of(names, self._folders, self._rules)
        self._dates_and_amounts = {*layout.dates_at, *layout.amounts_at}

    def check_records_without_a_sale(self) -> None:
        """Refuses a record that lacks the date or the amount, if it is no mere blank.

        It may tell of an error, or have a value under a new name. It would look like a
        note, or like a row without an amount, which a filter may leave out.
        """
        needed = self._date_and_amount()
        fields_of_sales: set[str] = set()
        for names in self._kinds:
            if all(positions(names, column) for _, column in needed):
                fields_of_sales.update(names)

        for names, (number, fields) in self._kinds.items():
            missing = [pair for pair in needed if not positions(names, pair[1])]
            if not missing:
                continue
            new_fields = {
                name: fields[name]
                for name in names
                if name not in fields_of_sales
            }
            check_for_errors(new_fields, self._rules, number)
            renamed = [
                name for name, value in new_fields.items() if _has_digits(value)
            ]
            if renamed and not self._may_lack_a_sale(names):
                setting, name = missing[0]
                raise Refusal(
                    f"has a record without '{shorten(name)}', but with "
                    f"{listed(renamed[:_FIELDS_NAMED])}, as when fields are renamed. Join "
                    "the two with SALES_DERIVED, as in coalesce(old, new), under the name "
                    f"in {setting}.",
                    number,
                )

    def _date_and_amount(self) -> list[tuple[str, str]]:
        """The fields that make a record a sale, each after the setting that names it."""
        wanted = {self._rules.date_column, *self._rules.amount_columns}
        required = columns.required_columns(self._rules, self._folders)
        return [(setting, name) for setting, name in required if name in wanted]

    def _may_lack_a_sale(self, names: tuple[str, ...]) -> bool:
        """Whether the filter decides about such a record, or it may be an order's line."""
        rules = self._rules
        tested = {
            self._header[index]
            for index in named_in(rules.filter or "", self._header)
        }
        if tested and tested <= set(names):
            return True
        has_id = all(positions(names, name) for name in rules.order_id_columns)
        return rules.amount_per == "order" and has_id

    def header(self) -> list[str]:
        """An empty list is a day without sales, and is taken to have the needed columns."""
        if self._header:
            return self._header
        needed = [
            name
            for _, name in columns.required_columns(self._rules, self._folders)
        ]
        return list(dict.fromkeys(map(key, [*needed, *self._rules.group_by])))


def _records(path: Path, file: InputFile, rules: Rules) -> Iterator[Any]:
    """Each record of the file, with None for a blank line."""
    with path.open(encoding="utf-8-sig") as text:
        first_two = list(
            islice(filter(None, map(str.strip, _lines_of(text))), 2),
        )
        text.seek(0)
        has_a_record_in_a_line = len(first_two) == 2 and re.fullmatch(
            r"\{.*\}",
            first_two[0],
        )
        if has_a_record_in_a_line:
            for number, line in enumerate(_lines_of(text), 1):
                if len(line) > fates.MAX_LINE_BYTES:
                    raise Refusal(fates.EXPLANATIONS[fates.TOO_LONG], number)
                yield _parsed(line, number) if line.strip() else None
        elif path.stat().st_size > MAX_DOCUMENT_BYTES:
            limit = f"{MAX_DOCUMENT_BYTES >> 20} MiB, the limit for one JSON document"
            raise Refusal(f"is over {limit}. Save it as JSON Lines.")
        else:
            yield from _sales_in(_parsed(text.read()), file, rules)


def _lines_of(text: TextIO) -> Iterator[str]:
    """A line past the limit is cut just after it, so that it never fills the memory."""
    return iter(partial(text.readline, fates.MAX_LINE_BYTES + 1), "")


def _parsed(text: str, line: int | None = None) -> Any:
    try:
        return _decode(text)
    except json.JSONDecodeError as error:
        message = (
            "is not valid JSON, as when an upload is cut off. Upload it again."
        )
        raise Refusal(message, line or error.lineno) from None


def _sales_in(document: Any, file: InputFile, rules: Rules) -> list[Any]:
    """The document itself, or the one list in it whose records have the columns."""

    def are_sales(records: list[Any]) -> bool:
        names = [
            name
            for record in records[:_RECORDS_LOOKED_AT]
            for name in _flattened(record)
        ]
        return has_columns(
            list(dict.fromkeys(names)),
            file.folder_values,
            rules,
        )

    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or are_sales([document]):
        return [document]

    fields = _flattened(document)
    lists = [
        name for name, value in fields.items() if _is_a_list_of_records(value)
    ]
    of_sales = [name for name in lists if are_sales(fields[name])]
    if len(of_sales) > 1:
        names = listed(of_sales[:_LISTS_NAMED])
        raise Refusal(f"has sales in several lists: {names}. Keep only one.")
    # An error's answer may have an empty list too, so one counts only if there is no
    # other.
    is_error = any(
        _NAMES_AN_ERROR.match(name) and value for name, value in fields.items()
    )
    if not of_sales and (len(lists) != 1 or is_error):
        check_for_errors(fields, rules)
        return [document]
    sales = fields.pop((of_sales or lists)[0])
    check_reply(fields, len(sales), rules)
    currencies = {
        name: value
        for name, value in fields.items()
        if _NAMES_A_CURRENCY.search(name)
    }
    return [currencies | record for record in sales]


def _has_digits(value: Any) -> bool:
    return isinstance(value, str) and any(map(str.isdigit, value))


def _is_a_list_of_records(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, dict) for item in value
    )


def _flattened(
    record: Mapping[str, Any],
    path: str = "",
    depth: int = 1,
) -> dict[str, Any]:
    """The record's fields, of which a nested one is named with dots.

    A list stays one value.
    """
    if depth > MAX_DEPTH:
        raise Refusal(_TOO_DEEP)
    fields: dict[str, Any] = {}
    for name, value in record.items():
        if isinstance(value, dict):
            fields |= _flattened(value, f"{path}{name}.", depth + 1)
        else:
            fields[path + name] = value
    return fields


def _as_json(value: Any) -> str:
    """As json.dumps would give it, but with each number as it was written."""
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    if isinstance(value, dict):
        members = (
            f"{_as_json(name)}: {_as_json(inner)}"
            for name, inner in value.items()
        )
        return f"{{{', '.join(members)}}}"
    return (
        value
        if isinstance(value, _Number)
        else json.dumps(value, ensure_ascii=False)
    )
