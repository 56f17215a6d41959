"""Reads and writes a dataset's files, with the options that Fabric's editor has for them."""

import codecs
import csv
import gzip
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import polars as pl
import pyarrow as pa
import pyarrow.csv

from fabric_assets.expressions.values import as_text
from fabric_assets.pipelines.conversion import as_records, as_strings
from fabric_assets.pipelines.options import ActivityOptions
from fabric_assets.pipelines.results import ActivityFailed
from fabric_assets.pipelines.stores import CopyDataset

JsonRows = list[dict[str, Any]]  # JSON's rows, which may be nested
Rows = pl.DataFrame | JsonRows
# In parts, of which there is at least one.
Read = Callable[[IO[bytes]], Iterator[Rows]]
Write = Callable[[Rows], bytes]

_CHARACTERS_AT_ONCE = 8_000_000
_END_MARK = "\x00"


def unpacker_of(dataset: CopyDataset) -> Callable[[bytes], bytes]:
    return gzip.decompress if _is_gzipped(dataset) else bytes


def packer_of(dataset: CopyDataset) -> Callable[[bytes], bytes]:
    return gzip.compress if _is_gzipped(dataset) else bytes


def _is_gzipped(dataset: CopyDataset) -> bool:
    """Whether a dataset's files are gzipped. Parquet's own codec is within the file."""
    options = dataset.options
    options.ignore("compressionLevel")
    if dataset.format == "Parquet":
        options.ignore("compressionCodec")
    compression = options.part("compression")
    compression.ignore("level")
    kinds = (
        compression.choice("type", "none", "gzip"),
        options.choice("compressionCodec", "none", "gzip"),
    )
    return "gzip" in kinds


def reader_of(
    dataset: CopyDataset,
    settings: ActivityOptions,
) -> Callable[[Path], Iterator[Rows]]:
    """A function that reads one of the dataset's files, in parts.

    `settings` are the source's `formatSettings`.
    """
    settings.ignore("type")
    options = dataset.options
    read: Read
    match dataset.format:
        case "DelimitedText":
            read = _Delimited.of(
                options,
                int(settings.take("skipLineCount", 0)),
            ).read
        case "Json":
            read = partial(_json_parts, _encoding(options))
        case "Parquet":
            read = _parquet_parts
        case "Excel":
            read = _Workbook.of(options).read
        case other:
            options.refuse(f"type: {other}")
    opener: Any = gzip.open if _is_gzipped(dataset) else open

    def parts(path: Path) -> Iterator[Rows]:
        with opener(path, "rb") as file:
            yield from read(file)

    return parts


def in_parts(rows: pl.LazyFrame) -> Iterator[pl.DataFrame]:
    """Yields the rows in batches. Without rows there is still one, which has the columns."""
    is_empty = True
    for part in rows.collect_batches():
        is_empty = False
        yield part
    if is_empty:
        yield pl.DataFrame(schema=rows.collect_schema())


def writer_of(
    dataset: CopyDataset,
    settings: ActivityOptions,
) -> tuple[Write, str]:
    """A function that encodes rows as the dataset's file, and the usual extension of one."""
    settings.ignore("type", "enableVertiParquet")
    options = dataset.options
    write: Write
    match dataset.format:
        case "DelimitedText":
            if not settings.take("quoteAllText", True):
                settings.refuse("quoteAllText: false")
            write = _Delimited.of(options).write
            extension = settings.take("fileExtension", ".txt")
        case "Json":
            pattern = settings.choice(
                "filePattern",
                "setOfObjects",
                "arrayOfObjects",
            )
            is_array = pattern == "arrayOfObjects"
            encoding = _encoding(options)
            write = lambda rows: _write_json(rows, is_array).encode(encoding)  # noqa: E731
            extension = ".json"
        case "Parquet":
            write = _write_parquet
            extension = ".parquet"
        case other:
            options.refuse(f"type: {other}")
    pack = packer_of(dataset)
    return (lambda rows: pack(write(rows))), extension


def _encoding(options: ActivityOptions) -> str:
    name = (
        str(options.take("encodingName", "utf-8"))
        .lower()
        .removesuffix(" without bom")
    )
    try:
        return codecs.lookup(name).name
    except LookupError:
        options.refuse(f"encodingName: {name}")


def _decoded(content: bytes, encoding: str) -> str:
    return content.decode(encoding).removeprefix("\ufeff")


def _column_names(header: list[str] | None, width: int) -> list[str]:
    names = [
        name or f"Prop_{position}"
        for position, name in enumerate(header or [""] * width)
    ]
    if len(set(names)) < len(names):
        raise ActivityFailed("Two columns of the header have one name.")
    return names


@dataclass(frozen=True)
class _Delimited:
    """Reads and writes delimited text, such as CSV."""

    delimiter: str
    line_end: str
    quote: str
    escape: str
    has_header: bool
    null: str
    encoding: str
    skipped_lines: int

    @classmethod
    def of(
        cls,
        options: ActivityOptions,
        skipped_lines: int = 0,
    ) -> "_Delimited":
        text = cls(
            delimiter=options.take("columnDelimiter", ","),
            line_end=options.take("rowDelimiter") or "\r\n",
            quote=options.take("quoteChar", '"'),
            escape=options.take("escapeChar", "\\"),
            has_header=bool(options.take("firstRowAsHeader", False)),
            null=options.take("nullValue", ""),
            encoding=_encoding(options),
            skipped_lines=skipped_lines,
        )
        if len(text.delimiter.encode()) != 1:
            options.refuse(
                "columnDelimiter, of other than one plain character,",
            )
        if text.line_end not in ("\r\n", "\n", "\r"):
            options.refuse("rowDelimiter, other than a line end,")
        return text

    def read(self, file: IO[bytes]) -> Iterator[pl.DataFrame]:
        """Yields a file's rows in parts, with every column as text."""
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        with io.TextIOWrapper(file, encoding, newline="") as stream:
            filled_lines = (line for line in stream if line.strip("\r\n"))
            for _ in islice(filled_lines, self.skipped_lines):
                pass
            text = (
                self._next_lines(stream).removeprefix("\ufeff").lstrip("\r\n")
            )
            if not text:
                yield pl.DataFrame()
                return
            names = self._names(text)
            has_header = self.has_header
            while text:
                try:
                    rows = self._parsed(text, names, has_header)
                except ValueError:
                    # Perhaps only because the text ends within quotes.
                    more = self._next_lines(stream, at_least=len(text))
                    if not more:
                        raise
                    text += more
                else:
                    yield rows
                    text = self._next_lines(stream)
                    has_header = False

    def _next_lines(self, stream: IO[str], at_least: int = 0) -> str:
        """Reads the next chunk of whole lines.

        If it has an escaped quote it reads all the rest, since only the whole text then tells
        which line ends a row.
        """
        text = (
            stream.read(max(at_least, _CHARACTERS_AT_ONCE)) + stream.readline()
        )
        is_escaped = (
            self.escape not in ("", self.quote)
            and self.escape + self.quote in text
        )
        return text + stream.read() if self.quote and is_escaped else text

    def _names(self, text: str) -> list[str]:
        quoting: Any = (
            {"quotechar": self.quote}
            if self.quote
            else {"quoting": csv.QUOTE_NONE}
        )
        lines = io.StringIO(self._with_doubled_quotes(text), newline="")
        first = next(csv.reader(lines, delimiter=self.delimiter, **quoting))
        return _column_names(first if self.has_header else None, len(first))

    def _parsed(
        self,
        text: str,
        names: list[str],
        has_header: bool,
    ) -> pl.DataFrame:
        """Parses a chunk of text. Raises ValueError if it ends within quotes.

        Arrow takes a quote that is never closed, so a last row is added, and must come back.
        """
        last_line = self.delimiter.join([_END_MARK] * len(names))
        content = f"{self._with_doubled_quotes(text)}\n{last_line}\n".encode()
        table = pyarrow.csv.read_csv(
            io.BytesIO(content),
            pyarrow.csv.ReadOptions(
                column_names=names,
                skip_rows_after_names=int(has_header),
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char=self.quote or False,
                newlines_in_values=True,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[self.null],
                strings_can_be_null=True,
            ),
        )
        rows = pl.DataFrame(table)
        if rows.is_empty() or set(rows.row(-1)) != {_END_MARK}:
            raise ValueError("a quote is never closed")
        return rows.head(-1)

    def _with_doubled_quotes(self, text: str) -> str:
        """Rewrites escaped quotes as doubled ones, which Arrow understands.

        The escape character counts only within quotes, and Arrow would take it anywhere.
        """
        uses_escapes = self.quote and self.escape and self.escape != self.quote
        if not uses_escapes or self.escape not in text:
            return text
        delimiter, quote, escape = map(
            re.escape,
            (self.delimiter, self.quote, self.escape),
        )
        within = rf"(?:{escape}.|{quote}{quote}|[^{quote}{escape}])*"
        field = rf"(?s)(?<![^{delimiter}\r\n]){quote}{within}{quote}"
        pairs = re.compile(f"{escape}([{quote}{escape}])")

        def plain(pair: re.Match[str]) -> str:
            escaped = pair[1]
            return escaped * 2 if escaped == self.quote else escaped

        return re.sub(field, lambda match: pairs.sub(plain, match[0]), text)

    def write(self, rows: Rows) -> bytes:
        """Encodes rows as a file. Text is always quoted, and the header only where it must be."""
        assert isinstance(rows, pl.DataFrame)
        cells = []
        for position, kind in enumerate(rows.dtypes):
            cell = pl.nth(position)
            if kind == pl.String:
                cell = self._quoted(cell)
            cells.append(cell.fill_null(self.null))
        joined = pl.concat_str(cells, separator=self.delimiter)
        lines = as_strings(rows).select(joined).to_series().to_list()
        if self.has_header:
            lines.insert(
                0,
                self.delimiter.join(map(self._header_cell, rows.columns)),
            )
        return "".join(line + self.line_end for line in lines).encode(
            self.encoding,
        )

    def _header_cell(self, name: str) -> str:
        if self.delimiter not in name:
            return name
        return str(pl.select(self._quoted(pl.lit(name))).item())

    def _quoted(self, text: pl.Expr) -> pl.Expr:
        if not self.quote:
            return text
        escape = self.escape or self.quote
        escaped = text.str.replace_many(
            {escape: escape * 2, self.quote: escape + self.quote},
        )
        return pl.concat_str(pl.lit(self.quote), escaped, pl.lit(self.quote))


def _json_parts(encoding: str, file: IO[bytes]) -> Iterator[Rows]:
    """A JSON file is read whole, so it has one part."""
    return iter([_read_json(_decoded(file.read(), encoding))])


def _parquet_parts(file: IO[bytes]) -> Iterator[Rows]:
    return in_parts(pl.scan_parquet(file))


def _read_json(text: str) -> JsonRows:
    """Parses an array of objects, or objects one after another."""
    decoder = json.JSONDecoder()
    space = re.compile(r"\s*")
    records: list[Any] = []
    position = len(text) - len(text.lstrip())
    while position < len(text):
        value, end = decoder.raw_decode(text, position)
        records += value if isinstance(value, list) else [value]
        position = space.match(text, end).end()  # type: ignore[union-attr]
    if not all(isinstance(record, dict) for record in records):
        raise ActivityFailed("The JSON holds something other than objects.")
    return records


def _write_json(rows: Rows, is_array: bool) -> str:
    lines = (
        _json_lines(rows)
        if isinstance(rows, pl.DataFrame)
        else map(as_text, rows)
    )
    if is_array:
        return "[" + ",\n".join(lines) + "]"
    return "".join(f"{line}\n" for line in lines)


def _json_lines(rows: pl.DataFrame) -> Iterator[str]:
    """Yields each row as a JSON object, in which a decimal keeps all its digits."""

    def member(name: str, plain: Any, exact: Any) -> str:
        value = (
            f"{exact:f}"
            if isinstance(exact, Decimal)
            else as_text([plain])[1:-1]
        )
        return f"{json.dumps(name, ensure_ascii=False)}:{value}"

    for record, row in zip(as_records(rows), rows.iter_rows(), strict=True):
        yield "{" + ",".join(map(member, record, record.values(), row)) + "}"


def _write_parquet(rows: Rows) -> bytes:
    assert isinstance(rows, pl.DataFrame)
    file = io.BytesIO()
    rows.write_parquet(file)
    return file.getvalue()


@dataclass(frozen=True)
class _Workbook:
    """Reads one sheet of an Excel file."""

    sheet: str | int
    cells: str | None  # such as A3:H5, or A3 for all from there
    has_header: bool
    null: str

    @classmethod
    def of(cls, options: ActivityOptions) -> "_Workbook":
        name = options.take("sheetName")
        index = int(options.take("sheetIndex", 0))
        has_header = bool(options.take("firstRowAsHeader", False))
        return cls(
            name or index,
            options.take("range"),
            has_header,
            options.take("nullValue", ""),
        )

    def read(self, file: IO[bytes]) -> Iterator[pl.DataFrame]:
        yield self._rows(file.read())

    def _rows(self, content: bytes) -> pl.DataFrame:
        """Reads the chosen cells of an Excel file, with every column as text."""
        import openpyxl
        from openpyxl.utils import range_boundaries

        book = openpyxl.load_workbook(io.BytesIO(content), data_only=True)
        sheets = dict(enumerate(book.worksheets)) | {
            sheet.title: sheet for sheet in book.worksheets
        }
        if self.sheet not in sheets:
            raise ActivityFailed(f"The workbook has no sheet {self.sheet}.")
        sheet = sheets[self.sheet]
        left, top, right, bottom = range_boundaries(
            self.cells or sheet.dimensions,
        )
        if self.cells and ":" not in self.cells:
            right = None
            bottom = None
        values = sheet.iter_rows(top, bottom, left, right, values_only=True)
        rows = [
            list(map(as_text, row))
            for row in values
            if any(cell is not None for cell in row)
        ]
        if not rows:
            return pl.DataFrame()
        names = _column_names(
            rows[0] if self.has_header else None,
            len(rows[0]),
        )
        body = rows[1:] if self.has_header else rows
        frame = pl.DataFrame(
            body,
            dict.fromkeys(names, pl.String),
            orient="row",
        )
        return frame.select(pl.all().replace(list({"", self.null}), None))
