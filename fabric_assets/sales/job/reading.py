"""Reads the input in one pass, writing raw Parquet as it goes.

A file is read as its first rows suggest. If its rejects then show another order of day
and month or another decimal mark, or if it was cut inside quotes, the pass is made
again. So it is if a large day has a few orders twice, which the rules must then see.
"""

import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from fabric_assets.sales.job import fates, output
from fabric_assets.sales.job.cluster import Cluster
from fabric_assets.sales.job.contract import (
    BadCell,
    InputFile,
    Problem,
    Refusal,
    Request,
)
from fabric_assets.sales.job.formats.opening import Opened, Opener
from fabric_assets.sales.job.formats.source import (
    Piece,
    ReadTask,
    Source,
    plan_tasks,
)
from fabric_assets.sales.job.judging import thinning
from fabric_assets.sales.job.names import key, printable, shorten
from fabric_assets.sales.job.rows import records_of, typed
from fabric_assets.sales.job.users_sql import SparkRows
from fabric_assets.sales.job.values import clues
from fabric_assets.sales.job.values.text import Array

# A look at a packed file, or at a workbook, copies all of it.
_MAX_SIBLING_BYTES = 64 << 20


@dataclass
class Reading:
    """One pass over a request's files, and what it has learnt of them.

    Attributes:
        sources: Each file, or member of an archive, that could be opened, by its
            number.
        files: The input file of each source, even a refused one, by the source's name.
        refused: Why a source cannot be used, by its name.
        report: The tallies, rejects and raw files of all that was read.
    """

    cluster: Cluster
    request: Request
    locate: Callable[[str], Path]
    raw: Path
    scratch: Path

    def __post_init__(self) -> None:
        self.sources: dict[int, Source] = {}
        self.files: dict[str, InputFile] = {}
        self.refused: dict[str, Problem] = {}
        self.report = output.ReadReport()
        self._returning: dict[str, Array] = {}  # orders, by day
        self._spark_rows = SparkRows(self.cluster, self.request, self.refuse)

    def refuse(
        self,
        name: str,
        message: str,
        cell: BadCell | None = None,
    ) -> None:
        """Notes that a file cannot be used.

        `message` is written to follow the file's name.

        A file's first refusal stands.
        """
        where = printable(name)
        if cell and cell.line:
            where += f", line {cell.line:,},"
        problem = Problem(f"{where} {message}", [cell] if cell else [])
        self.refused.setdefault(name, problem)

    def day_of(self, source: int, date: str | None) -> str | None:
        """The day that a row belongs to: its file's, or else that of its own date."""
        return self.sources[source].file.day or date

    def read(self) -> None:
        """Reads every file, and writes its raw rows.

        A first pass may show that a file was read wrongly: a piece of it began inside quotes,
        or a late row told the order of day and month, or the decimal mark. Then all is read again.
        """
        self._open_files()
        self._settle_forms()
        while True:
            self._write()
            if self._mend_cuts():
                continue
            has_other_forms = self._settle_forms()
            if not has_other_forms:
                break
        if self._find_returning_orders():
            self._write()
        self._refuse_guesses()
        self._refuse_miscounted()

    def _opened(self, files: Sequence[InputFile]) -> list[list[Opened]]:
        """Opens the files on the executors. An archive gives several sources."""

        def open_file(work: tuple[Opener, Path]) -> list[Opened]:
            opener, path = work
            return list(opener.sources(path, opener.file.name))

        work = [
            (Opener(file, self.request, self.scratch), self.locate(file.uri))
            for file in files
        ]
        return self.cluster.spread(open_file, work)

    def _open_files(self) -> None:
        files = self.request.files
        for file, members in zip(files, self._opened(files), strict=True):
            for name, opened in members:
                self.files[name] = file
                if isinstance(opened, Refusal):
                    cell = BadCell(name, opened.line) if opened.line else None
                    self.refuse(name, str(opened), cell)
                else:
                    self.sources[len(self.sources)] = opened
        self._number_lines()

    def _number_lines(self) -> None:
        """Counts the lines of each piece of the large files, so that each knows its first."""

        def count_lines(work: tuple[Source, Piece]) -> int:
            source, piece = work
            return source.count_lines(piece)

        large = [
            source for source in self.sources.values() if len(source.pieces) > 1
        ]
        work = [(source, piece) for source in large for piece in source.pieces]
        counts = iter(self.cluster.spread(count_lines, work))
        for source in large:
            source.number_lines([next(counts) for _ in source.pieces])

    @cached_property
    def _nearby(self) -> list[Source]:
        """The files of nearby days, as many as are cheap to open."""
        affordable = []
        copied_bytes = 0
        for file in self.request.siblings:
            if not file.name.lower().endswith(".csv"):
                copied_bytes += file.size
            if copied_bytes < _MAX_SIBLING_BYTES:
                affordable.append(file)
        return [
            opened
            for members in self._opened(affordable)
            for _, opened in members
            if isinstance(opened, Source)
        ]

    def _siblings(self, source: Source) -> Iterator[clues.Clues]:
        """The clues in the same export's files of other days."""
        for other in (*self.sources.values(), *self._nearby):
            if other.file.day != source.file.day and _export_of(
                other,
            ) == _export_of(source):
                yield other.clues

    def _settle_forms(self) -> bool:
        """Sets each file's order of day and month, and decimal mark, by all that is known now.

        Returns whether any file must be read anew.
        """
        for number, is_date, value in sorted(set(self.report.unread)):
            if is_date:
                self.sources[number].clues.see_dates([value])
            else:
                self.sources[number].clues.see_amounts([value])

        rules = self.request.rules
        has_changed = False
        for source in self.sources.values():
            order = clues.date_order(
                source.clues,
                rules,
                partial(self._siblings, source),
            )
            mark = clues.decimal_mark(source.clues, rules)
            # A file that has come to allow neither reading is refused as it is.
            has_changed |= order not in (None, source.date_order)
            has_changed |= mark not in (None, source.decimal_mark)
            source.date_order = order
            source.decimal_mark = mark
        return has_changed

    def _mend_cuts(self) -> bool:
        """Joins each piece that ended inside quotes with the next.

        Returns whether any did.
        """
        first_faults: dict[int, str] = {}
        for sample in self.report.samples:
            if sample.fate in (*fates.FATAL, fates.CUT_IN_QUOTES):
                first_faults.setdefault(sample.source, sample.fate)
        # After any other fault the file is refused, and what follows it need not make
        # sense.
        cuts = [
            sample
            for sample in self.report.samples
            if sample.fate
            == first_faults.get(sample.source)
            == fates.CUT_IN_QUOTES
        ]
        for cut in reversed(cuts):
            pieces = self.sources[cut.source].pieces
            index = max(
                index
                for index, piece in enumerate(pieces)
                if piece.first_line <= cut.line
            )
            first = pieces[index]
            second = pieces.pop(index + 1)
            pieces[index] = replace(
                first,
                end=second.end,
                size=first.size + second.size,
                lines=first.lines + second.lines,
            )
        return bool(cuts)

    def _find_returning_orders(self) -> bool:
        """Notes the orders that the sample of each large day must have.

        Returns whether there are any.
        """
        if self.request.sample:
            return False  # a trial compares no rows
        for day, batches in self.report.evidence_by_day().items():
            orders = thinning.orders_to_keep(batches, self.request)
            if len(orders):
                self._returning[day] = orders
        return bool(self._returning)

    def _write(self) -> None:
        """Reads all sources that are not refused, and writes their raw files afresh."""
        shutil.rmtree(self.raw, ignore_errors=True)
        request = self.request
        sources = {
            number: source
            for number, source in self.sources.items()
            if source.pieces and source.name not in self.refused
        }
        write = partial(
            output.write,
            request,
            sources,
            self.raw,
            self.scratch,
            self._returning,
        )

        def read(task: ReadTask) -> output.ReadReport:
            tables = records_of(task, sources, request.rules)
            return write(typed(records, sources, request) for records in tables)

        if request.rules.needs_spark:
            reports = self._spark_rows.consume(sources, write)
        else:
            tasks = plan_tasks(sources, self.cluster.cores, request.piece_bytes)
            reports = self.cluster.spread(read, tasks)

        self.report = output.ReadReport()
        for report in reports:
            for name, items in vars(self.report).items():
                items.extend(getattr(report, name))
        self.report.samples.sort(
            key=lambda sample: (sample.source, sample.line),
        )

    def _refuse_guesses(self) -> None:
        """Refuses each file whose dates or amounts could be read in two ways."""
        rules = self.request.rules
        dates_read = defaultdict[int, set[str]](set)
        for tally in self.report.tallies:
            if tally.date:
                dates_read[tally.source].add(tally.date)

        for number, source in self.sources.items():
            seen = source.clues
            if doubt := clues.unsettled(seen, source.date_order, rules):
                self.refuse(source.name, doubt)
            if rules.date_format or not seen.short_year:
                continue
            wanted = {seen.own_day} if seen.own_day else set(self.request.days)
            if clues.year_may_come_first(
                dates_read[number],
                source.date_order,
                wanted,
            ):
                self.refuse(
                    source.name,
                    f"has dates such as '{shorten(seen.short_year)}' whose year may"
                    " come first. Set SALES_DATE_FORMAT, such as %y-%m-%d or"
                    " %d-%m-%y.",
                )

    def _refuse_miscounted(self) -> None:
        """Refuses a file unless each of its lines is in one record: a row, a reject or a blank."""
        if self.request.sample:
            return
        lines_read = Counter[int]()
        for tally in self.report.tallies:
            lines_read[tally.source] += tally.lines
        given_up = {
            sample.source
            for sample in self.report.samples
            if sample.fate in fates.FATAL
        }
        for number, source in self.sources.items():
            lines = sum(piece.lines for piece in source.pieces)
            if lines_read[number] != lines and number not in given_up:
                self.refuse(
                    source.name,
                    f"has {lines:,} lines below its header, but {lines_read[number]:,}"
                    " were read, so a sale may be lost or doubled. If it was still"
                    " being written, run the day again.",
                )


def _export_of(source: Source) -> tuple[str, ...]:
    """The same for files with one header, whose names differ only in their digits."""
    return re.sub("[0-9]+", "0", source.name), *map(key, source.layout.header)
