"""The sheets of an .xlsx or .xls workbook, in one form for both."""

import io
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from fabric_assets.sales.job.contract import Refusal

# In memory: an .xls whole, and the shared text and styles of an .xlsx.
MAX_HELD_BYTES = 256 << 20
NO_VALUE = "#formula without a value"

_NOT_HELD = "worksheets/[^/]+$|pivotCache|media/"
_FORMULA = rb"<(?:\w+:)?f[ >/]"
_MERGED_RANGE = rb'mergeCell +ref="([A-Z]+[0-9]+:[A-Z]+[0-9]+)"'
_BYTES_SEARCHED_AT_ONCE = 4 << 20
_LONGEST_TAG = 1000

SheetCell = Any  # has a `value` and a `number_format`


class Merge(NamedTuple):
    """Cells that are merged down a column. All are counted from 0."""

    first_row: int
    end_row: int  # the one after the last
    column: int


@dataclass(frozen=True)
class Sheet:
    name: str
    is_visible: bool
    # Takes whether to look at formulas.
    rows: Callable[[bool], Iterator[Sequence[SheetCell]]]
    merges: Callable[[], list[Merge]]


def xlsx_sheets(path: Path) -> list[Sheet]:
    """Their rows are read as they are asked for, so that a large sheet is never held."""
    book = _Xlsx(path)
    return [
        Sheet(
            name=sheet.title,
            is_visible=sheet.sheet_state == "visible",
            rows=partial(book.rows, sheet),
            merges=partial(book.merges, sheet),
        )
        for sheet in book.load(data_only=True).worksheets
    ]


class _Xlsx:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._archive = zipfile.ZipFile(path)
        held = [
            part
            for part in self._archive.infolist()
            if not re.search(_NOT_HELD, part.filename)
        ]
        if sum(part.file_size for part in held) > MAX_HELD_BYTES:
            limit = f"{MAX_HELD_BYTES >> 20} MiB"
            raise Refusal(
                f"has over {limit} of text and styles. Save it as CSV.",
            )
        # Libraries that cannot calculate write 0, and ask whoever opens the file to do
        # it.
        settings = self._archive.read("xl/workbook.xml")
        awaits_calculation = re.search(rb'fullCalcOnLoad="(1|true)"', settings)
        self._no_results = (None, 0) if awaits_calculation else (None,)

    def load(self, **options: bool) -> Any:
        import openpyxl

        file = self._path.open("rb")
        return openpyxl.load_workbook(
            file,
            read_only=True,
            keep_links=False,
            **options,
        )

    def rows(
        self,
        sheet: Any,
        with_formulas: bool,
    ) -> Iterator[Sequence[SheetCell]]:
        """With formulas, one that nothing has calculated has the value NO_VALUE."""
        has_formulas = with_formulas and any(self._search(sheet, _FORMULA))
        as_written = (
            _cells_of(self.load()[sheet.title]) if has_formulas else repeat(())
        )
        for row, written_row in zip(_cells_of(sheet), as_written, strict=False):
            for cell, written in zip(row, written_row, strict=False):
                has_no_result = (
                    cell.data_type == "n" and cell.value in self._no_results
                )
                if written.data_type == "f" and has_no_result:
                    cell._value = NO_VALUE
            yield row

    def merges(self, sheet: Any) -> list[Merge]:
        from openpyxl.utils import range_boundaries

        ranges = self._search(sheet, _MERGED_RANGE)
        bounds: Any = (range_boundaries(cells.decode()) for cells in ranges)
        return [
            Merge(top - 1, bottom, left - 1) for left, top, _, bottom in bounds
        ]

    def _search(self, sheet: Any, pattern: bytes) -> Iterator[bytes]:
        """Looks in the sheet's XML, for what openpyxl tells only of a sheet that it holds."""
        with self._archive.open(sheet._worksheet_path) as xml:
            unfinished_tag = b""
            while part := xml.read(_BYTES_SEARCHED_AT_ONCE):
                text = unfinished_tag[-_LONGEST_TAG:] + part
                whole_tags, end, unfinished_tag = text.rpartition(b">")
                yield from re.findall(pattern, whole_tags + end)


def _cells_of(sheet: Any) -> Any:
    sheet.reset_dimensions()  # programs other than Excel state them wrongly
    return sheet.iter_rows()


def xls_sheets(path: Path) -> list[Sheet]:
    """The whole file is held in memory."""
    import xlrd

    if path.stat().st_size > MAX_HELD_BYTES:
        raise Refusal(
            f"is over {MAX_HELD_BYTES >> 20} MiB, the limit for .xls. Save it as CSV.",
        )
    book = xlrd.open_workbook(
        file_contents=path.read_bytes(),
        formatting_info=True,
        ragged_rows=True,
        logfile=io.StringIO(),
    )

    def as_openpyxl_has_it(cell: Any) -> SheetCell:
        value = cell.value
        if cell.ctype == xlrd.XL_CELL_DATE:
            moment = xlrd.xldate_as_datetime(value, book.datemode)
            value = moment.time() if value < 1 else moment
        elif cell.ctype == xlrd.XL_CELL_ERROR:
            value = xlrd.error_text_from_code.get(value, "#ERROR")
        elif cell.ctype == xlrd.XL_CELL_BOOLEAN:
            value = bool(value)
        style = book.xf_list[cell.xf_index or 0]
        number_format = book.format_map.get(style.format_key)
        return SimpleNamespace(
            value=value,
            number_format=number_format and number_format.format_str,
        )

    def rows(sheet: Any, with_formulas: bool) -> Iterator[Sequence[SheetCell]]:
        return (list(map(as_openpyxl_has_it, row)) for row in sheet.get_rows())

    def merges(sheet: Any) -> list[Merge]:
        return [
            Merge(top, end, left) for top, end, left, _ in sheet.merged_cells
        ]

    return [
        Sheet(
            sheet.name,
            not sheet.visibility,
            partial(rows, sheet),
            partial(merges, sheet),
        )
        for sheet in book.sheets()
    ]
