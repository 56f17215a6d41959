"""Stops a day that is sound in itself from spoiling what is published."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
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
Days = Mapping[str, Content]  # the new raw rows of the days that no guard has stopped


@dataclass
class Export:
    """What the reader saw of an input of many days as a whole."""

    rows_by_date: Mapping[str, int] = field(default_factory=dict)
    described: str = "the input has no rows"


@dataclass(frozen=True)
class Guards:
    feed: Feed
    rules: Rules
    raw: RawRows
    drafts: Mapping[str, Draft]
    export: Export
    is_automatic: bool
    is_forced: bool
    how_to_force: str
    days_of_other_runs: Callable[[], set[str]]  # of the same backfill or command

    def verdicts(self, *, restores: bool) -> Verdicts:
        """The days that must not be published, each with its reason.

        If Monday is refused, its old rows stay, and Tuesday may now repeat them. So the
        guards judge again until nothing changes.
        """
        of_input = (
            self._undone,
            self._leaving_a_rolling_export,
            self._absent,
            self._losing_rows,
        )
        guards = (
            *(
                () if restores else of_input
            ),  # a restore is meant to undo what came since
            self._cut_differently,
            self._in_another_currency,
            self._too_many_columns,
            self._repeating_another_day,
        )
        stopped: Verdicts = {}
        while True:
            days = {
                day: draft.contents[self.feed.raw.name]
                for day, draft in sorted(self.drafts.items())
                if day not in stopped
            }
            if not days:
                return stopped
            verdicts = next(filter(None, (guard(days) for guard in guards)), None)
            if verdicts is None:
                return stopped
            stopped |= verdicts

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
        return {day: RawFacts.of(entry) for day, entry in self._published.items()}

    def _undone(self, days: Days) -> Verdicts:
        """A file that is merely saved again must not bring back the rows that a restore undid."""
        verdicts: Verdicts = {}
        if self.is_automatic:
            for day in days.keys() & self._facts.keys():
                if undone := self._facts[day].undone:
                    # Blanked columns cannot agree.
                    which = int(RawFacts.of(days[day].entry).erased)
                    if self.raw.digests(days[day])[which] == undone[which]:
                        verdicts[day] = Kept(
                            "The input still holds the rows that a restore has undone."
                        )
        return verdicts

    def _leaving_a_rolling_export(self, days: Days) -> Verdicts:
        """When an export has moved on, published days that it has cut short at its start stay."""
        if not (rows := self.export.rows_by_date):
            return {}
        held = [day for day, entry in sorted(self._published.items()) if entry.rows]

        def has_other_settings(day: str) -> bool:
            return self._published[day].settings_version not in (
                None,
                self.feed.rows_version,
            )

        def is_cut_short(day: str) -> bool:
            old = self._published[day]
            then = self._facts[day]
            now = RawFacts.of(days[day].entry) if day in days else RawFacts()
            # A new filter leaves fewer rows too.
            if day in days and has_other_settings(day):
                read_now = (
                    days[day].entry.rows + (now.filtered or 0) + (now.rejected or 0)
                )
                read_then = old.rows + (then.filtered or 0) + (then.rejected or 0)
                return day <= min(rows) and read_now < read_then
            starts_later = (now.first_time or "") > (then.first_time or "~")
            return rows.get(day, 0) < old.rows or starts_later

        start = list(takewhile(is_cut_short, held))
        end = (max(rows), rows[max(rows)])
        moved_on = "The export has moved on, and no longer holds all of the day"
        verdicts: Verdicts = {}
        for day in start:
            has_grown = (
                end > (self._facts[day].export_end or ("", 0)) or start[0] not in rows
            )
            if (
                day not in days
                or day >= end[0]
                or not has_grown
                or (self.is_forced and day in rows)
            ):
                continue
            verdicts[day] = Kept(f"{moved_on}.")
            if has_other_settings(day) and not self.is_automatic:
                advice = "Put back an export that holds it, and run the day again."
                verdicts[day] = self._refusal(
                    day,
                    f"{moved_on}, so it keeps the totals of the earlier settings."
                    f" {advice}",
                )
        return verdicts

    def _absent(self, days: Days) -> Verdicts:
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
        """Next to a day that was cut by another rule, sales near midnight count twice or never."""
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
            seams = others & {shifted(span[0], -1), shifted(span[-1], 1)}
            if seams and (seams := seams - self.days_of_other_runs()):
                whole = next(
                    run for run in consecutive({*others, *span}) if span[0] in run
                )
                seam = min(seams)
                message = (
                    f"{seam} was cut into a day by '{self._facts[seam].cut}', and"
                    f" today's settings cut by '{cut}', so sales at the boundary would"
                    f" count twice or not at all. Backfill {whole[0]} to {whole[-1]}"
                    " together or, to accept that, set SALES_ALLOW=mixed_cuts."
                )
                verdicts |= dict.fromkeys(span, Failed("configuration", message))
        return verdicts

    def _losing_rows(self, days: Days) -> Verdicts:
        verdicts: Verdicts = {}
        for day in days.keys() & self._published.keys():
            new = days[day].entry
            old = self._published[day]
            now = RawFacts.of(new)
            then = self._facts[day]
            lost = sorted(set(then.sources) - set(now.sources))
            same_files = now.cut == then.cut
            if new.rows * 2 < old.rows and "shrinking" not in self.rules.allow:
                message = (
                    f"The day would shrink from {old.rows:,} rows to {new.rows:,},"
                    " under half."
                )
                verdicts[day] = self._refusal(
                    day, f"{message} {self._or_allow('shrinking')}"
                )
            elif (
                lost
                and old.rows
                and same_files
                and "lost_files" not in self.rules.allow
                and not self._are_replaced(day, days[day], lost)
            ):
                message = (
                    "The day would lose its rows from"
                    f" {shorten(', '.join(lost[:5]), 300)}."
                )
                verdicts[day] = self._refusal(
                    day, f"{message} {self._or_allow('lost_files')}"
                )
        return verdicts

    def _are_replaced(self, day: str, content: Content, lost: list[str]) -> bool:
        """Whether new files hold most sales of each lost one, as a later export does."""
        known = self._facts[day].sources

        def rows(files: Sequence[DataFile], names: list[str]) -> pl.DataFrame:
            name = pl.col("source_file")  # an archive's members are named below it
            is_named = pl.any_horizontal(
                False, *((name == n) | name.str.starts_with(f"{n}/") for n in names)
            )
            scan = self.raw.scan(
                files, "source_file", "order_id", "sale_time", "amount"
            ).filter(is_named)
            return scan.with_columns(pl.col("sale_time").dt.truncate("1m")).collect(
                engine="streaming"
            )

        def is_replaced(old: pl.DataFrame, new: pl.DataFrame) -> bool:
            """Its amounts may have been corrected, if times tell its sales apart."""
            keys = [["order_id", "sale_time", "amount"], ["order_id", "sale_time"]]
            has_times = old["sale_time"].n_unique() > 1
            return any(
                late_rows.shared_rows(old, new, key) >= _MIN_REPLACED_SHARE * old.height
                for key in keys[: 1 + has_times]
            )

        with suppress(Unreadable), reading():
            new = rows(
                content.files,
                sorted(set(RawFacts.of(content.entry).sources) - set(known)),
            )
            return all(
                is_replaced(rows(self.raw.state.files_by_day[day], [name]), new)
                for name in lost
            )
        return False

    def _in_another_currency(self, days: Days) -> Verdicts:
        """A feed has one currency: that of its other published days, else that of most new ones."""
        if self.rules.currencies:
            return {}
        staying = (facts for day, facts in self._facts.items() if day not in days)
        known = {name for facts in staying for name in facts.currencies}
        new = {day: tuple(RawFacts.of(c.entry).currencies) for day, c in days.items()}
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
                day: self._refusal(day, message) for day in days if new[day] == names
            }
        return verdicts

    def _too_many_columns(self, days: Days) -> Verdicts:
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
        """Of two new days, the one with the late rows is at fault; else the new one is stopped."""
        if "repeated_rows" in self.rules.allow:
            return {}
        ledger = {
            **self._published,
            **{day: content.entry for day, content in days.items()},
        }
        dates = {
            *days,
            *(
                d
                for content in days.values()
                for d in late_rows.late_dates(content.entry)
            ),
        }
        holders = late_rows.late_holders(ledger, dates)
        if not holders:
            return {}
        files = {
            **self.raw.state.files_by_day,
            **{day: c.files for day, c in days.items()},
        }
        text = self.raw.text_columns(
            [name for c in days.values() for name in c.columns]
        )
        verdicts: Verdicts = {}
        for sales_date, late_days in holders.items():
            for position, late in enumerate(late_days):
                for other in (sales_date, *late_days[:position]):
                    stopped = late if late in days else other
                    if (
                        stopped not in days
                        or {late, other} & verdicts.keys()
                        or not files.get(other)
                    ):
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
                        message = (
                            f"A published file of {damaged} is damaged, so late rows"
                            " cannot be checked. Run that day again."
                        )
                        verdicts[stopped] = Failed("configuration", message)
                        continue
                    if count:
                        verdicts[stopped] = self._repeat(
                            stopped, late, other, sales_date, count
                        )
        return verdicts

    def _repeat(
        self, stopped: str, late: str, other: str, sales_date: str, count: int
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
