"""A file that is ready to be read, in pieces that need nothing of one another."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import pyarrow as pa

from fabric_assets.sales.job.contract import InputFile
from fabric_assets.sales.job.formats.layout import Layout
from fabric_assets.sales.job.values.clues import Clues
from fabric_assets.sales.job.values.text import Array

# What each record has beside its cells. `_text` is the record as it is written.
RECORD = {
    "_line": pa.int64(),
    "_lines": pa.int64(),
    "_text": pa.string(),
    "_fault": pa.string(),
}
_PIECES_OF_A_LARGE_TASK = 32


@dataclass(frozen=True)
class Piece:
    """Bytes of a text file, or row groups of a Parquet file."""

    start: int
    end: int
    size: int
    lines: int = 0  # counted apart from the reading; for Parquet, rows
    first_line: int = 1


@dataclass
class Source(ABC):
    """An opened file, or member of an archive. Each format has a subclass."""

    file: InputFile
    name: str  # of the file, and then of its member if it is an archive
    path: Path  # of the file, or of a plain copy
    layout: Layout
    format: str  # for a preview

    def __post_init__(self) -> None:
        self.clues = Clues(self.file.day)
        self.pieces: list[Piece] = []
        self.date_order: str | None = None
        self.decimal_mark: str | None = None
        self.preamble: list[str] = []  # the lines down to the end of the header
        self.delimiter = ","  # of the fields in a record's text
        self.marks_types = True  # its dates and amounts may start with TYPED

    @property
    def kind(self) -> object:
        """Equal for sources whose records are typed alike."""
        return (
            self.layout,
            *self.preamble,
            self.marks_types,
            self.date_order,
            self.decimal_mark,
        )

    @abstractmethod
    def cut(self, size: int) -> list[Piece]:
        """Pieces of about this many bytes."""

    @abstractmethod
    def records(self, piece: Piece) -> Iterator[pa.Table]:
        """Those of RECORD's columns, then `cell_0` and so on.

        Each line is in one record.
        """

    def count_lines(self, piece: Piece) -> int:
        return piece.lines

    def number_lines(self, counts: list[int]) -> None:
        """Gives each piece its count of lines, and the number of its first."""
        first_lines = accumulate(counts, initial=len(self.preamble) + 1)
        self.pieces = [
            replace(piece, lines=count, first_line=first_line)
            for piece, count, first_line in zip(
                self.pieces,
                counts,
                first_lines,
                strict=False,
            )
        ]


def record_table(about: list[Array], cells: list[Array]) -> pa.Table:
    """A table of records, from the columns of RECORD and then those of the cells."""
    return pa.table(
        [*about, *cells],
        [*RECORD, *(f"cell_{i}" for i in range(len(cells)))],
    )


Sources = Mapping[int, Source]
ReadTask = list[tuple[int, Piece]]  # each with the number of its source


def plan_tasks(
    sources: Sources,
    cores: int,
    piece_bytes: int,
) -> list[ReadTask]:
    """Gives every core equal work, in parts that make Parquet files of a good size."""
    in_order = sorted(
        sources,
        key=lambda number: (sources[number].file.day or "", number),
    )
    bytes_by_day: Counter[str | None] = Counter()
    for source in sources.values():
        bytes_by_day[source.file.day] += sum(
            piece.size for piece in source.pieces
        )
    all_bytes = bytes_by_day.total()
    bytes_in_a_round = cores * piece_bytes * _PIECES_OF_A_LARGE_TASK
    rounds = 1 + all_bytes // bytes_in_a_round
    bytes_in_a_task = max(all_bytes / (cores * rounds), piece_bytes / 2)

    tasks: list[ReadTask] = []
    planned_bytes = 0
    last_day = None
    for number in in_order:
        day = sources[number].file.day
        for piece in sources[number].pieces:
            # A small day stays in one task, and so in one file.
            may_cut = day != last_day or bytes_by_day[last_day] > piece_bytes
            is_full = planned_bytes + piece.size / 2 > bytes_in_a_task * len(
                tasks,
            )
            if not tasks or (may_cut and is_full):
                tasks.append([])
            tasks[-1].append((number, piece))
            planned_bytes += piece.size
            last_day = day
    return tasks
