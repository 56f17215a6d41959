"""Stops a day that is sound in itself from spoiling what is published."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile

import polars as pl

from fabric_assets.lakehouse.days import consecutive, shifted
from fabric_assets.lakehouse.ledger import Ledger
from fabric_assets.lakehouse.reading import Unreadable, reading
from fabric_assets.lakehouse.replacing import Content
from fabric_assets.lakehouse.tables import DataFile
from fabric_assets.publish.outcomes import Draft, Failed, Kept
from fabric_assets.sales.audit import late_rows
from fabric_assets.sales.feed import Feed
from fabric_assets.sales.job.contract import Rules
from fabric_assets.sales.job.names import shorten
from fabric_assets.sales.job.values.currencies import conflicting
from fabric_assets.sales.stored_rows import RawRows
from fabric_assets.sales.tables import RawFacts

MAX_TABLE_COLUMNS = 1000
# Of a lost file's sales, which new files must hold to replace it.
_MIN_REPLACED_SHARE = 0.75
Verdicts = dict[str, Kept | Failed]
# The new raw rows of the days that no guard has stopped.
Days = Mapping[str, Content]
_FILES_NAMED = 5
_LONGEST_LIST = 300


@dataclass
class Export:
    """What the reader saw of an input of many days as a whole."""

    rows_by_date: Mapping[str, int] = field(default_factory=dict)
    described: str = "the input has no rows"


@dataclass(frozen=True)
class Guards:
    """The rules that compare sound drafts with what is published.

    Each takes the days that are still to be published, and gives those that it stops.
    """

    feed: Feed
    rules: Rules
    raw: RawRows
    drafts: Mapping[str, Draft]
    export: Export
    is_automatic: bool
    is_forced: bool
    how_to_force: str
    # Of the same backfill or command.
    days_of_other_runs: Callable[[], set[str]]

    def verdicts(self, *, restores: bool) -> Verdicts:
        """The days that must not be published, each with its reason.

        If Monday is refused, its old rows stay, and Tuesday may now repeat them. So the
        guards judge again until nothing changes.
        """
        guards = []
        if not restores:  # a restore is meant to undo what came since
            guards += [
                self._undone,
                self._leaving_a_rolling_export,
                self._absent,
                self._losing_rows,
            ]
        guards += [
            self._cut_differently,
            self._in_another_currency,
            self._too_many_columns,
            self._repeating_another_day,
        ]
        remaining = {
            day: draft.contents[self.feed.raw.name]
            for day, draft in sorted(self.drafts.items())
        }
        stopped: Verdicts = {}
        while remaining:
            verdicts = next(
                filter(None, (guard(remaining) for guard in guards)),
                None,
            )
            if verdicts is None:
                break
            stopped |= verdicts
            remaining = {
                day: rows
                for day, rows in remaining.items()
                if day not in stopped
            }
        return stopped

    @property
    def _published(self) -> Ledger:
        return self.raw.state.ledger

    def _refusal(self, day: str, message: str) -> Failed:
        return Failed("data", message, self.drafts[day].figures)

    def _or_allow(self, guard: str) -> str:
        return (
            f"If that is right, run again with {self.how_to_force}, or set"
            f" SALES_ALLOW={guard}."
        )

    @cached_property
    def _facts(self) -> dict[str, RawFacts]:
        return {
            day: RawFacts.of(entry) for day, entry in self._published.items()
        }

    def _undone(self, days: Days) -> Verdicts:
        """Keeps a restored day, if automation brings back the very rows that were undone.

        That happens when the bad file is merely saved again.
        """
        if not self.is_automatic:
            return {}
        verdicts: Verdicts = {}
        for day in days.keys() & self._facts.keys():
            undone = self._facts[day].undone
            if not undone:
                continue
            of_all_columns, of_our_columns = self.raw.digests(days[day])
            # Blanked columns cannot agree.
            if RawFacts.of(days[day].entry).erased:
                is_the_same = of_our_columns == undone[1]
            else:
                is_the_same = of_all_columns == undone[0]
            if is_the_same:
                verdicts[day] = Kept(
                    "The input still holds the rows that a restore has undone.",
                )
        return verdicts

    def _leaving_a_rolling_export(self, days: Days) -> Verdicts:
        """Keeps the published days that an export has cut short at its start, as it moved on.

        Example:
            An export of the last 30 days now begins at noon on 1 March, which stays as it is.
        """
        rows_by_date = self.export.rows_by_date
        if not rows_by_date:
            return {}
        published = [
            day for day, entry in sorted(self._published.items()) if entry.rows
        ]
        cut_short = list(
            takewhile(lambda day: self._is_cut_short(day, days), published),
        )
        last_date = max(rows_by_date)
        end = (last_date, rows_by_date[last_date])

        moved_on = "The export has moved on, and no longer holds all of the day"
        verdicts: Verdicts = {}
        for day in cut_short:
            end_then = self._facts[day].export_end or ("", 0)
            has_moved_on = end > end_then or cut_short[0] not in rows_by_date
            is_wanted_anyway = self.is_forced and day in rows_by_date
            if (
                day not in days
                or day >= last_date
                or not has_moved_on
                or is_wanted_anyway
            ):
                continue
            if self._has_other_settings(day) and not self.is_automatic:
                verdicts[day] = self._refusal(
                    day,
                    f"{moved_on}, so it keeps the totals of the earlier settings. "
                    "Put back an export that holds it, and run the day again.",
                )
            else:
                verdicts[day] = Kept(f"{moved_on}.")
        return verdicts

    def _has_other_settings(self, day: str) -> bool:
        """Whether a day was published under settings that would give other rows."""
        return self._published[day].settings_version not in (
            None,
            self.feed.rows_version,
        )

    def _is_cut_short(self, day: str, days: Days) -> bool:
        """Whether the export now has less of a published day than it had."""
        rows_by_date = self.export.rows_by_date
        old = self._published[day]
        then = self._facts[day]
        now = RawFacts.of(days[day].entry) if day in days else RawFacts()
        if day in days and self._has_other_settings(day):
            # A new filter leaves fewer rows too, so all that was read is compared.
            read_now = (
                days[day].entry.rows + (now.filtered or 0) + (now.rejected or 0)
            )
            read_then = old.rows + (then.filtered or 0) + (then.rejected or 0)
            return day <= min(rows_by_date) and read_now < read_then
        if (
            now.first_time
            and then.first_time
            and now.first_time > then.first_time
        ):
            return True
        return rows_by_date.get(day, 0) < old.rows

    def _absent(self, days: Days) -> Verdicts:
        """Fails a day of which a file of many days has no sale."""
        verdicts: Verdicts = {}
        for day, content in days.items():
            if not RawFacts.of(content.entry).absent:
                continue
            # Then `shrinking` judges it.
            is_filtered = bool(RawFacts.of(content.entry).filtered)
            if (
                day in self._published
                and (rows := self._published[day].rows)
                and not is_filtered
            ):
                message = (
                    f"Input is missing, and the day's {rows:,} published rows are kept."
                    " Restore its file."
                )
            elif self.feed.settings.missing_day == "fail":
                message = (
                    f"Input is missing: no sale is dated {day}; "
                    f"{self.export.described}. "
                    "If days without sales are usual, set SALES_MISSING_DAY=empty."
                )
            else:
                continue
            verdicts[day] = self._refusal(day, message)
        return verdicts

    def _cut_differently(self, days: Days) -> Verdicts:
        """Fails days whose neighbour was cut by another rule, such as another time zone.

        Sales near midnight would count twice, or never.
        """
        if "mixed_cuts" in self.rules.allow:
            return {}
        verdicts: Verdicts = {}
        for span in consecutive(days):
            cut = RawFacts.of(days[span[0]].entry).cut
            others = {
                day
                for day, facts in self._facts.items()
                if facts.cut not in (None, cut)
            }
            neighbours = others & {shifted(span[0], -1), shifted(span[-1], 1)}
            if neighbours:
                # Those are about to be cut anew too.
                neighbours -= self.days_of_other_runs()
            if not neighbours:
                continue
            neighbour = min(neighbours)
            whole = next(
                run for run in consecutive({*others, *span}) if span[0] in run
            )
            message = (
                f"{neighbour} was cut into a day by '{self._facts[neighbour].cut}', and"
                f" today's settings cut by '{cut}', so sales at the boundary would"
                f" count twice or not at all. Backfill {whole[0]} to {whole[-1]}"
                " together or, to accept that, set SALES_ALLOW=mixed_cuts."
            )
            verdicts |= dict.fromkeys(span, Failed("configuration", message))
        return verdicts

    def _losing_rows(self, days: Days) -> Verdicts:
        """Fails a published day that would lose half its rows, or one of its files."""
        verdicts: Verdicts = {}
        for day in days.keys() & self._published.keys():
            if message := self._shrinking(day, days[day]) or self._losing_files(
                day,
                days[day],
            ):
                verdicts[day] = self._refusal(day, message)
        return verdicts

    def _shrinking(self, day: str, content: Content) -> str | None:
        before = self._published[day].rows
        after = content.entry.rows
        if after * 2 >= before or "shrinking" in self.rules.allow:
            return None
        return (
            f"The day would shrink from {before:,} rows to {after:,}, under half. "
            f"{self._or_allow('shrinking')}"
        )

    def _losing_files(self, day: str, content: Content) -> str | None:
        then = self._facts[day]
        now = RawFacts.of(content.entry)
        lost = sorted(set(then.sources) - set(now.sources))
        is_comparable = self._published[day].rows and now.cut == then.cut
        if not (lost and is_comparable) or "lost_files" in self.rules.allow:
            return None
        if self._are_replaced(day, content, lost):
            return None
        names = shorten(", ".join(lost[:_FILES_NAMED]), _LONGEST_LIST)
        return f"The day would lose its rows from {names}. {self._or_allow('lost_files')}"

    def _are_replaced(
        self,
        day: str,
        content: Content,
        lost: list[str],
    ) -> bool:
        """Whether new files hold most sales of each lost one, as a later export does."""
        new_names = set(RawFacts.of(content.entry).sources) - set(
            self._facts[day].sources,
        )
        with suppress(Unreadable), reading():
            new_rows = self._rows_from(content.files, sorted(new_names))
            old_files = self.raw.state.files_by_day[day]
            return all(
                _holds_most(new_rows, self._rows_from(old_files, [name]))
                for name in lost
            )
        return False

    def _rows_from(
        self,
        files: Sequence[DataFile],
        inputs: list[str],
    ) -> pl.DataFrame:
        """The raw rows that came from these input files, with their times to the minute."""
        source = pl.col("source_file")
        is_wanted = pl.lit(False)
        for name in inputs:
            # An archive's members are named below it.
            is_wanted |= (source == name) | source.str.starts_with(f"{name}/")
        return (
            self.raw.scan(
                files,
                "source_file",
                "order_id",
                "sale_time",
                "amount",
            )
            .filter(is_wanted)
            .with_columns(pl.col("sale_time").dt.truncate("1m"))
            .collect(engine="streaming")
        )

    def _in_another_currency(self, days: Days) -> Verdicts:
        """Fails a day whose currency is not the feed's.

        The feed's is that of its other published days, or else that of most new ones.
        """
        if self.rules.currencies:
            return {}
        staying = (
            facts for day, facts in self._facts.items() if day not in days
        )
        known = {name for facts in staying for name in facts.currencies}
        new = {
            day: tuple(RawFacts.of(content.entry).currencies)
            for day, content in days.items()
        }
        verdicts: Verdicts = {}
        for names, _ in Counter(filter(None, new.values())).most_common():
            if not conflicting({*known, *names}):
                known.update(names)
                continue
            message = (
                f"The day is in {shorten(', '.join(names))}, and the feed's other days"
                f" are in {shorten(', '.join(sorted(known)))}; they cannot be added."
                " Convert the amounts, or list the currencies in SALES_CURRENCIES,"
                " which keeps a total for each."
            )
            verdicts |= {
                day: self._refusal(day, message)
                for day in days
                if new[day] == names
            }
        return verdicts

    def _too_many_columns(self, days: Days) -> Verdicts:
        """Fails a day that would give raw_sales more columns than it may have."""
        columns = set(self.raw.state.schema)
        verdicts: Verdicts = {}
        for day, content in days.items():
            wider = columns | content.columns.keys()
            if len(wider) <= max(MAX_TABLE_COLUMNS, len(columns)):
                columns = wider
                continue
            message = (
                f"{self.feed.raw.name} would have {len(wider):,} columns; the limit is"
                f" {MAX_TABLE_COLUMNS:,}. Name the ones that you need in"
                " SALES_KEEP_COLUMNS."
            )
            verdicts[day] = self._refusal(day, message)
        return verdicts

    def _repeating_another_day(self, days: Days) -> Verdicts:
        """Stops a day if late rows repeat the sales that another day holds.

        Of two new days, the one with the late rows is stopped. Otherwise the new one is.
        """
        if "repeated_rows" in self.rules.allow:
            return {}
        ledger = dict(self._published)
        dates = set(days)
        for day, content in days.items():
            ledger[day] = content.entry
            dates.update(late_rows.late_dates(content.entry))
        holders = late_rows.late_holders(ledger, dates)
        if not holders:
            return {}

        files: dict[str, Sequence[DataFile]] = dict(self.raw.state.files_by_day)
        files.update((day, content.files) for day, content in days.items())
        text = self.raw.text_columns(
            name for content in days.values() for name in content.columns
        )
        verdicts: Verdicts = {}
        for sales_date, late, other in _pairs_that_share_a_date(holders):
            stopped = late if late in days else other
            is_settled = late in verdicts or other in verdicts
            if stopped not in days or is_settled or not files.get(other):
                continue
            try:
                with reading():
                    count = late_rows.count_repeats(
                        self.raw,
                        sales_date,
                        files.get(late, ()),
                        files[other],
                        text,
                    )
            except Unreadable:
                damaged = other if stopped == late else late
                verdicts[stopped] = Failed(
                    "configuration",
                    f"A published file of {damaged} is damaged, so late rows"
                    " cannot be checked. Run that day again.",
                )
                continue
            if count:
                verdicts[stopped] = self._repeat(
                    stopped,
                    late,
                    other,
                    sales_date,
                    count,
                )
        return verdicts

    def _repeat(
        self,
        stopped: str,
        late: str,
        other: str,
        sales_date: str,
        count: int,
    ) -> Failed:
        message = (
            f"The input of {late} repeats {count:,} sale(s) dated {sales_date} that"
            f" {other} holds too, which would count twice. Take them out and run {late}"
            " again, or drop all late rows with SALES_FILTER=order_date = batch_date."
            " If they are different sales, set SALES_ALLOW=repeated_rows."
        )
        # Once the other day is mended, this one can pass with the input that it has.
        return (
            self._refusal(stopped, message)
            if stopped == late
            else Failed("configuration", message)
        )


def _pairs_that_share_a_date(
    holders: Mapping[str, list[str]],
) -> Iterator[tuple[str, str, str]]:
    """Each date, a day that has late rows of it, and another day that has rows of it."""
    for sales_date, late_days in holders.items():
        for position, late in enumerate(late_days):
            for other in (sales_date, *late_days[:position]):
                yield sales_date, late, other


def _holds_most(new: pl.DataFrame, old: pl.DataFrame) -> bool:
    """Whether the new rows have most of the old sales.

    Their amounts may have been corrected, if times tell the sales apart.
    """
    keys = [["order_id", "sale_time", "amount"]]
    if old["sale_time"].n_unique() > 1:
        keys.append(["order_id", "sale_time"])
    enough = _MIN_REPLACED_SHARE * old.height
    return any(late_rows.shared_rows(old, new, key) >= enough for key in keys)
