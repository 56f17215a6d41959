"""Reads UTF-8 CSV so that every line is in exactly one record.

CSV readers lose lines without a word: an unclosed quote swallows the rest of the file.
So Arrow's reader gets only the lines that are a well-formed row by themselves, and
Python takes the others.
"""

import codecs
import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pv

from fabric_assets.sales.job import fates
from fabric_assets.sales.job.contract import InputFile, Refusal, Rules
from fabric_assets.sales.job.formats.csv_header import (
    CsvShape,
    read_head,
    without_backslashes,
)
from fabric_assets.sales.job.formats.layout import DELIMITERS, is_derived
from fabric_assets.sales.job.formats.source import Piece, Source, record_table
from fabric_assets.sales.job.names import positions
from fabric_assets.sales.job.values.date_forms import LOOKS_LIKE_DATE
from fabric_assets.sales.job.values.text import (
    Array,
    first_of,
    flat,
    from_bytes,
    matches,
    trimmed,
)

HEAD_BYTES = 1 << 17
# Stands for a line break in a copy that must keep the row numbers of a workbook or of
# JSON.
LINE_BREAK = "\ue001"
_LINE_END = re.compile(rb"\r\n?|\n")
_QUOTED = '"(?:[^"]++|"")*+'  # a quoted field, without its closing quote
_NUMBER = re.compile(r"\W*[0-9][0-9.,]*\W*")
_LINES_TRIED_AS_A_START = 200
_LONGEST_UNREAD_TEXT = 1000
_LEAST_SHARE_OF_NULS = 1 / 3  # among the bytes of UTF-16 that is read as UTF-8
# To tell whether the last amount is cut off, it is compared with those just before it.
_TAIL_BYTES = 1 << 15
_LEAST_AMOUNTS_COMPARED = 2
# So many amounts with equally many decimals are no chance.
_SURELY_FIXED_DECIMALS = 50
_GROUPED_DIGITS = 3  # as in 1,250, which has no decimals
csv.field_size_limit(2 * fates.MAX_LINE_BYTES)


class OddRecord(NamedTuple):
    """A record that Python reads, because it is no well-formed row on one line."""

    first: int  # its line within the piece, from 0
    lines: int
    text: str
    fault: str | None
    fields: Sequence[str] = ()


def on_one_line(text: str) -> str:
    """The text with LINE_BREAK for each line end."""
    has_line_end = "\n" in text or "\r" in text
    return re.sub(r"\r\n?|\n", LINE_BREAK, text) if has_line_end else text


@dataclass
class CsvSource(Source):
    shape: CsvShape
    start: int = 0  # of the rows, in bytes

    def __post_init__(self) -> None:
        super().__post_init__()
        self.delimiter = self.shape.delimiter
        self._size = self.path.stat().st_size
        self._named_columns = len(self.layout.file_header)
        # Patterns. A quote inside a field that does not start with one is text.
        self._separator = re.escape(self.shape.delimiter)
        self._padding = " *+" if self.shape.padded else ""
        self._field = (
            rf'{self._padding}(?:{_QUOTED}" *+|(?!")[^{self._separator}\r\n]*+)'
        )

    def _bytes(self, start: int, length: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(length)

    def cut(self, size: int) -> list[Piece]:
        cuts = map(
            self._record_start,
            range(self.start + size, self._size, size),
        )
        bounds = sorted({self.start, *cuts, self._size})
        return [
            Piece(start, end, end - start) for start, end in pairwise(bounds)
        ]

    def _record_start(self, near: int) -> int:
        """The first line from there that three whole rows follow.

        The reading checks this guess.
        """
        window = self._bytes(near, HEAD_BYTES)
        line_ends = _LINE_END.finditer(window, 0, len(window) - 1)
        starts = [
            end.end() for end in islice(line_ends, _LINES_TRIED_AS_A_START)
        ]
        if not starts:
            return self._end_of_long_line(near)
        further_fields = (
            rf"(?:{self._separator}{self._field}){{{self.shape.width - 1}}}"
        )
        three_rows = re.compile(
            rf"(?:{self._field}{further_fields}(?:\r\n?|\n)){{3}}".encode(),
        )
        fitting = (start for start in starts if three_rows.match(window, start))
        return near + next(fitting, starts[0])

    def _end_of_long_line(self, near: int) -> int:
        window = self._bytes(near, fates.MAX_LINE_BYTES + 2)
        if end := re.search(rb"\n|\r(?=[^\n])", window):
            return near + end.end()
        if len(window) > fates.MAX_LINE_BYTES:
            raise Refusal(fates.EXPLANATIONS[fates.TOO_LONG])
        return self._size

    def check_last_amount(self) -> None:
        """Refuses a file that seems to be cut inside its last amount."""
        if self._named_columns - 1 not in self.layout.amounts_at:
            return
        start = max(self.start, self._size - _TAIL_BYTES)
        tail = self._bytes(start, _TAIL_BYTES).decode(errors="replace")
        *lines, last_line = re.split(r"\r\n?|\n", tail)
        if last_line.endswith('"') or not self._is_row(last_line):
            return
        rows = [*filter(self._is_row, lines), last_line]
        *others, last = (row.rpartition(self.delimiter)[2] for row in rows)
        if _is_cut_short(last, others):
            raise Refusal(
                "has no last line end, and its last amount alone lacks the decimals of"
                " the others, as in a cut-off upload. Upload it again or, if it is"
                " whole, end its last line.",
            )

    def count_lines(self, piece: Piece) -> int:
        content = self._bytes(piece.start, piece.size)
        count = int(
            np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")),
        )
        if b"\r" in content:
            count += content.count(b"\r") - content.count(b"\r\n")
        if content[-1:] not in b"\r\n":
            count += 1
        return count

    def records(self, piece: Piece) -> Iterator[pa.Table]:
        block = self._bytes(piece.start, piece.size)
        has_last_line_end = block.endswith((b"\n", b"\r"))
        if b"\r" in block:
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if not has_last_line_end:
            block += b"\n"
        if undecodable := _first_undecodable_line(block):
            yield self._odd_table([undecodable], piece)
            return

        line_ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
        starts = np.concatenate([[0], line_ends + 1])
        lines = from_bytes(block, starts)
        is_odd = np.diff(starts) > fates.MAX_LINE_BYTES
        if b'"' in block:
            with_quotes = np.flatnonzero(
                pc.match_substring(lines, '"').to_numpy(False),
            )
            is_odd[with_quotes] |= ~self._is_plainly_quoted(
                lines.take(with_quotes),
            )
        is_taken = np.zeros(len(lines), bool)
        odd = self._records_from(np.flatnonzero(is_odd), lines, is_taken, piece)

        numbers = np.flatnonzero(~is_taken)
        cells, misfits = self._split(
            lines.filter(pa.array(~is_taken)) if odd else lines,
        )
        odd += (
            self._record(int(line), [_text_of(lines, line)])
            for line in numbers[misfits]
        )
        numbers = np.delete(numbers, misfits)
        if not (has_last_line_end or self.marks_types):
            odd = [self._unless_cut_off(record, len(lines)) for record in odd]

        yield self._plain_table(
            numbers,
            lines.take(numbers) if odd else lines,
            cells,
            piece,
        )
        if odd:
            yield self._odd_table(odd, piece)

    def _unless_cut_off(
        self,
        record: OddRecord,
        count_of_lines: int,
    ) -> OddRecord:
        """For a file without a last line end, whose last record may lack fields."""
        is_last = record.first + record.lines == count_of_lines
        if is_last and 0 < len(record.fields) < self._named_columns:
            return record._replace(fault=fates.CUT_OFF)
        return record

    def _is_plainly_quoted(self, lines: Array) -> Array:
        """Whether Arrow reads a line's quotes as we would."""
        separator = self._separator
        bare = rf'(?:[^"{separator}][^{separator}]*)?'
        if self.shape.padded:
            bare = rf'[^"{separator}]*'
        field = rf'(?:"(?:[^"]|"")*"|{bare})'
        return matches(lines, rf"^{field}(?:{separator}{field})*\n$")

    def _split(self, lines: Array) -> tuple[list[Array], list[int]]:
        """The cells of the lines that have the usual number of fields, and the others' places."""
        names = [str(index) for index in range(self.shape.width)]
        misfits: list[int] = []
        if not len(lines):
            return [pa.array([], pa.string())] * len(names), misfits

        def set_aside(row: pv.InvalidRow) -> str:
            misfits.append(row.number - 1)
            return "skip"

        size = pc.sum(pc.binary_length(lines)).as_py()
        table = pv.read_csv(
            lines.buffers()[2][:size],
            pv.ReadOptions(
                use_threads=False,
                block_size=size + 1,
                column_names=names,
            ),
            pv.ParseOptions(
                delimiter=self.delimiter,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        cells = [flat(column) for column in table.columns]
        if self.shape.padded:
            cells = [pc.ascii_ltrim(column, " ") for column in cells]
        return cells, misfits

    def _records_from(
        self,
        firsts: Array,
        lines: Array,
        is_taken: Array,
        piece: Piece,
    ) -> list[OddRecord]:
        """The records that start at these lines.

        Marks each line of theirs in `is_taken`.
        """
        records = []
        for first in firsts.tolist():
            if not is_taken[first]:
                record = self._record_at(first, lines, piece)
                is_taken[first : first + record.lines] = True
                records.append(record)
        return records

    def _record_at(self, first: int, lines: Array, piece: Piece) -> OddRecord:
        """Takes further lines for as long as a quote is open."""
        parts = [_text_of(lines, first)]
        size = len(parts[0])

        def unread(fault: str) -> OddRecord:
            return OddRecord(
                first,
                len(parts),
                parts[0][:_LONGEST_UNREAD_TEXT],
                fault,
            )

        is_open = self._ends_in_quotes(parts[0]) and not self._with_backslashes(
            parts[0],
        )
        while is_open:
            if first + len(parts) == len(lines):
                return unread(
                    fates.CUT_IN_QUOTES
                    if piece.end < self._size
                    else fates.OPEN_QUOTE,
                )
            parts.append(_text_of(lines, first + len(parts)))
            size += len(parts[-1])
            if size > fates.MAX_LINE_BYTES:
                return unread(fates.TOO_LONG)
            if len(parts) > fates.MAX_RECORD_LINES:
                return unread(fates.OPEN_QUOTE)
            is_open = self._ends_in_quotes(f'"{parts[-1]}')
        return self._record(first, parts)

    def _ends_in_quotes(self, line: str) -> bool:
        separator = self._separator
        closed_field = (
            rf'{self._padding}(?:{_QUOTED}"|(?!"))[^{separator}]*+{separator}'
        )
        return bool(
            re.fullmatch(
                rf"(?:{closed_field})*+{self._padding}{_QUOTED}",
                line,
            ),
        )

    def _fields(self, text: str) -> list[str] | None:
        """None if text follows a closing quote."""
        if not re.fullmatch(
            f"{self._field}(?:{self._separator}{self._field})*+",
            text,
        ):
            return None
        rows = csv.reader(
            [text],
            delimiter=self.delimiter,
            skipinitialspace=self.shape.padded,
        )
        return next(rows)

    def _with_backslashes(self, line: str) -> list[str] | None:
        """The fields of a line that is a whole row if a backslash escapes its quotes."""
        if '\\"' not in line:
            return None
        fields = self._fields(without_backslashes(line))
        return fields if fields and len(fields) == self.shape.width else None

    def _record(self, first: int, parts: Sequence[str]) -> OddRecord:
        """The record of these lines, with its fault if it has one."""
        text = "\n".join(parts)
        if len(text.encode()) > fates.MAX_LINE_BYTES:
            return OddRecord(first, len(parts), "", fates.TOO_LONG)
        fields = self._with_backslashes(text) or self._fields(text)
        if len(parts) > 1:
            # Two stray quotes make well-formed CSV of the rows between them.
            swallows_rows = self._is_row(parts[0]) and self._is_row(parts[-1])
            if fields is None or swallows_rows:
                return OddRecord(first, len(parts), text, fates.OPEN_QUOTE)
        if fields is None:
            return OddRecord(
                first,
                1,
                text,
                fates.STRAY_QUOTE,
                text.split(self.delimiter),
            )
        return OddRecord(
            first,
            len(parts),
            text,
            self._fault_of_width(fields),
            fields,
        )

    def _fault_of_width(self, fields: list[str]) -> str | None:
        """An unquoted delimiter moves the real amount right, even when the surplus is empty."""
        last_amount = max(
            self.layout.amounts_at,
            default=self._named_columns - 1,
        )
        has_later_number = any(
            map(_NUMBER.fullmatch, fields[last_amount + 1 :]),
        )
        may_have_moved = len(fields) > self.shape.width and has_later_number
        surplus = "".join(fields[self._named_columns :]).strip(" ")
        if may_have_moved or surplus:
            return fates.EXTRA_FIELDS
        return fates.FEW_FIELDS if len(fields) < self.shape.min_width else None

    def _is_row(self, line: str) -> bool:
        """Whether a line would be a sale by itself: it has every field, and a date in its place."""
        fields = line.split(self.delimiter)
        if len(fields) < self._named_columns:
            return False
        dates_at = self.layout.dates_at
        form = LOOKS_LIKE_DATE if len(dates_at) == 1 else "[0-9]"
        return not dates_at or bool(re.search(form, fields[dates_at[0]]))

    def _plain_table(
        self,
        numbers: Array,
        texts: Array,
        cells: list[Array],
        piece: Piece,
    ) -> pa.Table:
        """Of the lines that Arrow has read.

        Their fields beyond the header's must be empty.
        """
        surplus = cells[self._named_columns :]
        faults = [
            (trimmed(column).is_valid(), fates.EXTRA_FIELDS)
            for column in surplus
        ]
        about = [
            numbers + piece.first_line,
            np.ones(len(numbers), np.int64),
            texts,
            first_of(faults, len(numbers)),
        ]
        return self._table(about, cells[: self._named_columns])

    def _odd_table(
        self,
        records: Sequence[OddRecord],
        piece: Piece,
    ) -> pa.Table:
        def column(index: int) -> Array:
            fields = (record.fields[index : index + 1] for record in records)
            return pa.array(
                ["".join(field) or None for field in fields],
                pa.string(),
            )

        about = [
            [record.first + piece.first_line for record in records],
            [record.lines for record in records],
            [record.text for record in records],
            pa.array([record.fault for record in records], pa.string()),
        ]
        return self._table(
            about,
            [column(index) for index in range(self._named_columns)],
        )

    def _table(self, about: list[Array], cells: list[Array]) -> pa.Table:
        if self.marks_types:
            cells = [
                pc.replace_substring(column, LINE_BREAK, "\n")
                for column in cells
            ]
        return record_table(about, cells)


def _decimals_of(amount: str) -> str:
    """The decimal mark and the digits after it, which is empty for a whole number."""
    decimals = re.search(r"([.,][0-9]+)[^0-9]*$", amount)
    return decimals[1] if decimals else ""


def _is_cut_short(last: str, others: list[str]) -> bool:
    """Whether the last amount lacks the decimals that all the others have.

    Example:
        `12.50`, `7.25` and `30.00`, and then `19` where `195.40` was.
    """
    # Many programs write a plain 0 among amounts with fixed decimals.
    decimals = [
        _decimals_of(amount)
        for amount in others
        if amount.strip() not in ("", "0")
    ]
    forms = {(ending[:1], len(ending) - 1) for ending in decimals}
    if len(decimals) < _LEAST_AMOUNTS_COMPARED or len(forms) > 1:
        return False
    [(mark, digits)] = forms
    if not mark or digits == _GROUPED_DIGITS:
        return False
    if last == "0" and "0" in others:
        return False
    if last == "-" or last.endswith(mark):
        return True
    # A program that drops the zero of 12.50 may well end a file with 19.
    keeps_zeros = any(ending.endswith("0") for ending in decimals)
    if not (keeps_zeros or len(decimals) >= _SURELY_FIXED_DECIMALS):
        return False
    own = _decimals_of(last)
    return not own.startswith(mark) or len(own) - 1 < digits


def _text_of(lines: Array, number: int) -> str:
    """One line, without its end."""
    return str(lines[number].as_py()[:-1])


def _first_undecodable_line(block: bytes) -> OddRecord | None:
    try:
        if not block.isascii():
            block.decode()
    except UnicodeDecodeError as error:
        return OddRecord(
            block.count(b"\n", 0, error.start),
            1,
            "",
            fates.UNDECODABLE,
        )
    return None


def open_csv(
    file: InputFile,
    name: str,
    path: Path,
    rules: Rules,
    copy_of: str | None = None,
) -> CsvSource:
    """Reads a file's head.

    `copy_of` names the format, if the file is our own copy of another.
    """
    with path.open("rb") as stream:
        head = stream.read(HEAD_BYTES)
    lines = _whole_lines_of(head, rules)
    delimiters = [","] if copy_of else list(DELIMITERS)
    layout, shape, rows = read_head(
        lines,
        file.folder_values,
        rules,
        delimiters,
    )

    start = sum(map(len, head.splitlines(keepends=True)[: shape.lines_above]))
    if not start and head.startswith(codecs.BOM_UTF8):
        start = len(codecs.BOM_UTF8)
    kind = copy_of or f"CSV, {DELIMITERS[shape.delimiter]}-separated"
    source = CsvSource(file, name, path, layout, kind, shape, start)
    source.preamble = lines[: shape.lines_above]
    source.marks_types = bool(copy_of)

    def first_values_of(*names: str) -> list[str]:
        values: set[str] = set()
        for name in names:
            places = (
                []
                if is_derived(name, rules)
                else positions(layout.file_header, name)
            )
            values.update(row[index] for index in places[:1] for row in rows)
        return sorted(values)

    if not copy_of:
        source.check_last_amount()
    source.clues.see_dates(first_values_of(rules.date_column))
    source.clues.see_amounts(first_values_of(*rules.amount_columns))
    return source


def _whole_lines_of(head: bytes, rules: Rules) -> list[str]:
    """Refuses a file that is blank, or is no text in this encoding."""
    is_whole_file = len(head) < HEAD_BYTES
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(
            head,
            final=is_whole_file,
        )
    except UnicodeDecodeError:
        raise Refusal(fates.undecodable(rules.encoding)) from None
    if text.count("\0") > len(text) * _LEAST_SHARE_OF_NULS:
        raise Refusal(fates.undecodable(rules.encoding))
    if not text.strip():
        raise Refusal(
            "is blank, as a failed export leaves a file. Export it again.",
        )

    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    if not is_whole_file or not lines[-1]:
        lines.pop()
    if not lines:
        raise Refusal(
            f"has a first line longer than the limit of {HEAD_BYTES >> 10} KiB.",
        )
    return lines
