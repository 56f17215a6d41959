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
Read = Callable[[IO[bytes]], Iterator[Rows]]  # in parts, of which there is at least one
Write = Callable[[Rows], bytes]

_CHARACTERS_AT_ONCE = 8_000_000
_END_MARK = "\x00"


def unpacker_of(dataset: CopyDataset) -> Callable[[bytes], bytes]:
    return gzip.decompress if _is_gzipped(dataset) else bytes


def packer_of(dataset: CopyDataset) -> Callable[[bytes], bytes]:
    return gzip.compress if _is_gzipped(dataset) else bytes


def _is_gzipped(dataset: CopyDataset) -> bool:
    """Parquet's codec is within the file, and changes no value."""
    options = dataset.options
    options.ignore(
        "compressionLevel", *["compressionCodec"] * (dataset.format == "Parquet")
    )
    compression = options.part("compression")
    compression.ignore("level")
    kinds = (
        compression.choice("type", "none", "gzip"),
        options.choice("compressionCodec", "none", "gzip"),
    )
    return "gzip" in kinds


def reader_of(
    dataset: CopyDataset, settings: ActivityOptions
) -> Callable[[Path], Iterator[Rows]]:
    """`settings` are the source's `formatSettings`."""
    settings.ignore("type")
    options = dataset.options
    read: Read
    match dataset.format:
        case "DelimitedText":
            read = _Delimited.of(options, int(settings.take("skipLineCount", 0))).read
        case "Json":
            encoding = _encoding(options)
            read = lambda file: iter([_read_json(_decoded(file.read(), encoding))])  # noqa: E731
        case "Parquet":
            read = lambda file: in_parts(pl.scan_parquet(file))  # noqa: E731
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
    """Without rows there is still one part, which has the columns."""
    is_empty = True
    for part in rows.collect_batches():
        is_empty = False
        yield part
    if is_empty:
        yield pl.DataFrame(schema=rows.collect_schema())


def writer_of(dataset: CopyDataset, settings: ActivityOptions) -> tuple[Write, str]:
    """Also gives the extension for a file whose name Fabric makes up."""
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
            is_array = (
                settings.choice("filePattern", "setOfObjects", "arrayOfObjects")[0]
                == "a"
            )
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
        str(options.take("encodingName", "utf-8")).lower().removesuffix(" without bom")
    )
    try:
        return codecs.lookup(name).name
    except LookupError:
        options.refuse(f"encodingName: {name}")


def _decoded(content: bytes, encoding: str) -> str:
    return content.decode(encoding).removeprefix("\ufeff")


def _column_names(header: list[str] | None, width: int) -> list[str]:
    names = [name or f"Prop_{n}" for n, name in enumerate(header or [""] * width)]
    if len(set(names)) < len(names):
        raise ActivityFailed("Two columns of the header have one name.")
    return names


@dataclass(frozen=True)
class _Delimited:
    delimiter: str
    line_end: str
    quote: str
    escape: str
    has_header: bool
    null: str
    encoding: str
    skipped_lines: int

    @classmethod
    def of(cls, options: ActivityOptions, skipped_lines: int = 0) -> "_Delimited":
        text = cls(
            options.take("columnDelimiter", ","),
            options.take("rowDelimiter") or "\r\n",
            options.take("quoteChar", '"'),
            options.take("escapeChar", "\\"),
            bool(options.take("firstRowAsHeader", False)),
            options.take("nullValue", ""),
            _encoding(options),
            skipped_lines,
        )
        if len(text.delimiter.encode()) != 1:
            options.refuse("columnDelimiter, of other than one plain character,")
        if text.line_end not in ("\r\n", "\n", "\r"):
            options.refuse("rowDelimiter, other than a line end,")
        return text

    def read(self, file: IO[bytes]) -> Iterator[pl.DataFrame]:
        """Every column is text."""
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        with io.TextIOWrapper(file, encoding, newline="") as stream:
            filled_lines = (line for line in stream if line.strip("\r\n"))
            for _ in islice(filled_lines, self.skipped_lines):
                pass
            text = self._next_lines(stream).removeprefix("\ufeff").lstrip("\r\n")
            if not text:
                yield pl.DataFrame()
                return
            names = self._names(text)
            has_header = self.has_header
            while text:
                try:
                    rows = self._parsed(text, names, has_header)
                except ValueError:  # perhaps only because the text ends within quotes
                    if not (more := self._next_lines(stream, len(text))):
                        raise
                    text += more
                else:
                    yield rows
                    text = self._next_lines(stream)
                    has_header = False

    def _next_lines(self, stream: IO[str], at_least: int = 0) -> str:
        """Where quotes are escaped, only the whole text tells which line ends a row."""
        text = stream.read(max(at_least, _CHARACTERS_AT_ONCE)) + stream.readline()
        is_escaped = (
            self.escape not in ("", self.quote) and self.escape + self.quote in text
        )
        return text + stream.read() if self.quote and is_escaped else text

    def _names(self, text: str) -> list[str]:
        quoting: Any = (
            {"quotechar": self.quote} if self.quote else {"quoting": csv.QUOTE_NONE}
        )
        lines = io.StringIO(self._with_doubled_quotes(text), newline="")
        first = next(csv.reader(lines, delimiter=self.delimiter, **quoting))
        return _column_names(first if self.has_header else None, len(first))

    def _parsed(self, text: str, names: list[str], has_header: bool) -> pl.DataFrame:
        """Arrow takes a quote that is never closed, so a last row is added, and must come back."""
        last_line = self.delimiter.join([_END_MARK] * len(names))
        content = f"{self._with_doubled_quotes(text)}\n{last_line}\n".encode()
        table = pyarrow.csv.read_csv(
            io.BytesIO(content),
            pyarrow.csv.ReadOptions(
                column_names=names, skip_rows_after_names=int(has_header)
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
        """The escape character counts only within quotes, and Arrow would take it anywhere."""
        if (
            not (self.quote and self.escape)
            or self.escape == self.quote
            or self.escape not in text
        ):
            return text
        delimiter, quote, escape = map(
            re.escape, (self.delimiter, self.quote, self.escape)
        )
        within = rf"(?:{escape}.|{quote}{quote}|[^{quote}{escape}])*"
        field = rf"(?s)(?<![^{delimiter}\r\n]){quote}{within}{quote}"
        pairs = re.compile(f"{escape}([{quote}{escape}])")

        def plain(pair: re.Match[str]) -> str:
            return pair[1] * (2 if pair[1] == self.quote else 1)

        return re.sub(field, lambda found: pairs.sub(plain, found[0]), text)

    def write(self, rows: Rows) -> bytes:
        """Text is always quoted, and the header only where it must be."""
        assert isinstance(rows, pl.DataFrame)
        cells = []
        for position, kind in enumerate(rows.dtypes):
            cell = (
                self._quoted(pl.nth(position))
                if kind == pl.String
                else pl.nth(position)
            )
            cells.append(cell.fill_null(self.null))
        lines = (
            as_strings(rows)
            .select(pl.concat_str(cells, separator=self.delimiter))
            .to_series()
        )
        header = self.delimiter.join(
            (
                pl.select(self._quoted(pl.lit(name))).item()
                if self.delimiter in name
                else name
            )
            for name in rows.columns
        )
        everything = [header] * self.has_header + lines.to_list()
        return "".join(line + self.line_end for line in everything).encode(
            self.encoding
        )

    def _quoted(self, text: pl.Expr) -> pl.Expr:
        if not self.quote:
            return text
        escape = self.escape or self.quote
        escaped = text.str.replace_many(
            {escape: escape * 2, self.quote: escape + self.quote}
        )
        return pl.concat_str(pl.lit(self.quote), escaped, pl.lit(self.quote))


def _read_json(text: str) -> JsonRows:
    """An array of objects, or objects one after another."""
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
    lines = list(
        _json_lines(rows) if isinstance(rows, pl.DataFrame) else map(as_text, rows)
    )
    return (
        "[{}]".format(",\n".join(lines))
        if is_array
        else "".join(f"{line}\n" for line in lines)
    )


def _json_lines(rows: pl.DataFrame) -> Iterator[str]:
    """A decimal keeps all its digits."""

    def member(name: str, plain: Any, exact: Any) -> str:
        value = f"{exact:f}" if isinstance(exact, Decimal) else as_text([plain])[1:-1]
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
        """Every column is text."""
        import openpyxl
        from openpyxl.utils import range_boundaries

        book = openpyxl.load_workbook(io.BytesIO(content), data_only=True)
        sheets = dict(enumerate(book.worksheets)) | {
            sheet.title: sheet for sheet in book.worksheets
        }
        if self.sheet not in sheets:
            raise ActivityFailed(f"The workbook has no sheet {self.sheet}.")
        sheet = sheets[self.sheet]
        left, top, right, bottom = range_boundaries(self.cells or sheet.dimensions)
        if self.cells and ":" not in self.cells:
            right = bottom = None
        values = sheet.iter_rows(top, bottom, left, right, values_only=True)
        rows = [
            list(map(as_text, row)) for row in values if any(v is not None for v in row)
        ]
        if not rows:
            return pl.DataFrame()
        names = _column_names(rows[0] if self.has_header else None, len(rows[0]))
        frame = pl.DataFrame(
            rows[self.has_header :], dict.fromkeys(names, pl.String), orient="row"
        )
        return frame.select(pl.all().replace(list({"", self.null}), None))
