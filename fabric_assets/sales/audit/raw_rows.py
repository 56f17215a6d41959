"""Checks each day's raw rows with pandera, and recounts its totals outside Spark."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import polars as pl

from fabric_assets.checks.validation import Schema, violation, warning
from fabric_assets.lakehouse.days import DAY
from fabric_assets.lakehouse.ledger import split_by_day
from fabric_assets.lakehouse.reading import Unreadable, reading
from fabric_assets.lakehouse.replacing import Content
from fabric_assets.lakehouse.tables import DataFile
from fabric_assets.publish.attempts import ONE_UNIT
from fabric_assets.publish.outcomes import Audit, Draft, Failed, first_violation
from fabric_assets.sales.audit import recount
from fabric_assets.sales.audit.totals import (
    PREVIEW_ROWS,
    RAW_SCHEMA,
    AuditFailed,
    TotalsAudit,
    fault,
    require,
)
from fabric_assets.sales.feed import Feed
from fabric_assets.sales.job.values.currencies import conflicting
from fabric_assets.sales.stored_rows import RawRows
from fabric_assets.sales.tables import RawFacts


def audit_days(
    feed: Feed,
    raw: RawRows,
    drafts: Mapping[str, Draft],
    users_schema: Schema | None = None,
    *,
    are_live: bool = False,
) -> dict[str, Draft]:
    """Gives each draft back with its audits, whether it passed or not.

    All days are checked in one scan. On a failure they are halved, until the days at
    fault are found.
    """

    def in_halves(days: list[str]) -> dict[str, Draft]:
        some = {day: drafts[day] for day in days}
        try:
            return _Audit(feed, raw, some, are_live).run()
        except AuditFailed as failure:
            if len(days) > 1:
                middle = len(days) // 2
                return in_halves(days[:middle]) | in_halves(days[middle:])
            [(day, draft)] = some.items()
            raw_rows = draft.contents[feed.raw.name].entry.rows
            audits = {feed.raw.name: Audit(rows=raw_rows)}
            audits[failure.table] = Audit(failure.violation)
            return {day: replace(draft, audits=audits)}

    audited = in_halves(sorted(drafts)) if drafts else {}
    if users_schema:
        return check_users_rules(raw, audited, users_schema)
    return audited


@dataclass(frozen=True)
class _Audit:
    """The audit of several days together. It raises AuditFailed at the first fault."""

    feed: Feed
    raw: RawRows
    drafts: Mapping[str, Draft]
    are_live: bool

    def _files(self, days: Iterable[str]) -> list[DataFile]:
        return [file for day in days for file in self._raw_content(day).files]

    def _raw_content(self, day: str) -> Content:
        return self.drafts[day].contents[self.feed.raw.name]

    def run(self) -> dict[str, Draft]:
        table = self.feed.raw.name
        try:
            with reading():
                sums, audited = self._raw_rows()
                totals = TotalsAudit(self.feed, self.raw, sums, self.are_live)
                for derived in reversed(self.feed.tables[1:]):
                    table = derived.name
                    audited = totals.of_table(table, audited)
                return audited
        except Unreadable as error:
            raise fault(table, f"{self._culprit(table)}: {error}") from error

    def _culprit(self, table: str) -> str:
        """Names the unreadable file, once the halving has come down to one day."""
        if table == self.feed.raw.name and len(self.drafts) == 1:
            for file in self._files(list(self.drafts)):
                try:
                    with reading():
                        recount.sums_by_file(
                            self.raw,
                            [file],
                            lambda batch: None,
                        )
                except Unreadable:
                    return f"{file.path} cannot be read"
        return "a file cannot be read"

    def _raw_rows(self) -> tuple[pl.DataFrame, dict[str, Draft]]:
        """Checks and sums the raw files. Gives the sums, and the drafts with their audit."""
        files = self._files(self.drafts)
        first_rows = [self.raw.scan([], *recount.CHECKED).collect()]

        def inspect(batch: pl.DataFrame) -> None:
            require(self.feed.raw.name, RAW_SCHEMA, batch)
            # Filtered, because a slice would keep its whole batch in memory.
            place_in_file = pl.int_range(pl.len()).over("_path")
            first_rows.append(batch.filter(place_in_file < PREVIEW_ROWS))

        sums = recount.sums_by_file(self.raw, files, inspect)
        rows_by_file = dict(
            sums.group_by("_path").agg(pl.col("rows").sum()).iter_rows(),
        )
        shown = pl.concat(first_rows).select(
            self.raw.day_of_rows(files),
            *RAW_SCHEMA.columns,
        )
        previews = split_by_day(shown)
        facts = self._facts(sums)

        audited = {}
        for day in self.drafts:
            preview = (
                previews.get(day, shown.clear()).drop(DAY).head(PREVIEW_ROWS)
            )
            audited[day] = self._recounted(
                day,
                rows_by_file,
                facts.get(day, {}),
                preview,
            )
        return sums, audited

    def _recounted(
        self,
        day: str,
        rows_by_file: Mapping[str, int],
        facts: Mapping[str, Any],
        preview: pl.DataFrame,
    ) -> Draft:
        """A day's draft with what was counted, if that is what Spark said it wrote."""
        table = self.feed.raw
        draft = self.drafts[day]
        content = self._raw_content(day)
        files = [
            replace(file, rows=rows_by_file.get(table.address(file.path), 0))
            for file in content.files
        ]
        rows = sum(file.rows for file in files)
        if rows != content.entry.rows:
            raise fault(
                table.name,
                f"its files hold {rows:,} rows, not {content.entry.rows:,}.",
            )

        of_empty_day: dict[str, Any] = {
            "totals": self._no_totals(),
            "late_dates": [],
        }
        known = RawFacts(**{**of_empty_day, **facts})
        if not self.feed.settings.currencies and conflicting(known.currencies):
            raise fault(
                table.name,
                "it holds several currencies. List them in SALES_CURRENCIES.",
            )

        content = replace(
            content,
            entry=known.recorded_in(content.entry),
            files=files,
        )
        return replace(
            draft,
            contents={**draft.contents, table.name: content},
            figures=draft.figures.model_copy(
                update={"rows": rows, "totals": known.totals},
            ),
            audits={table.name: Audit(rows=rows, preview=preview)},
        )

    def _no_totals(self) -> dict[str, str]:
        return dict.fromkeys(self.feed.settings.currencies or [ONE_UNIT], "0")

    def _facts(self, sums: pl.DataFrame) -> dict[str, dict[str, Any]]:
        """What the guards will want to know of each day that has rows."""
        late = pl.col("date").filter(pl.col("date") != pl.col(DAY))
        by_day = sums.group_by(DAY).agg(
            currencies=pl.col("currency").drop_nulls().unique().sort(),
            late_dates=late.unique().sort().cast(pl.String),
        )
        facts = {str(row.pop(DAY)): row for row in by_day.iter_rows(named=True)}

        by_currency = sums.group_by(DAY, "currency").agg(
            pl.col("total_amount").sum(),
        )
        for day, currency, total in by_currency.iter_rows():
            totals = facts[str(day)].setdefault("totals", self._no_totals())
            unit = ONE_UNIT if ONE_UNIT in totals else currency or "unknown"
            totals[unit] = str(Decimal(totals.get(unit, 0)) + total)

        for day, first_time in self._first_times():
            facts[str(day)]["first_time"] = first_time.isoformat()
        return facts

    def _first_times(self) -> list[tuple[Any, ...]]:
        """Each day with the time of its first sale, where it is from a file of many days.

        Only such a file can be a rolling export, which may start in the middle of a day.
        """
        days = [
            day
            for day in self.drafts
            if RawFacts.of(self._raw_content(day).entry).export_end
        ]
        if not days:
            return []
        files = self._files(days)
        by_file = (
            self.raw.scan(files, "sale_time")
            .group_by("_path")
            .min()
            .collect(engine="streaming")
        )
        by_day = by_file.group_by(self.raw.day_of_rows(files)).agg(
            pl.col("sale_time").min(),
        )
        return by_day.drop_nulls().rows()


def check_users_rules(
    raw: RawRows,
    drafts: Mapping[str, Draft],
    schema: Schema,
) -> dict[str, Draft]:
    """Holds each sound day's raw rows to the user's own pandera schema."""
    table = raw.state.table
    checked = dict(drafts)
    for day, draft in drafts.items():
        content = draft.contents[table.name]
        if first_violation(draft.audits) or not content.entry.rows:
            continue
        types = {
            **dict.fromkeys(content.columns, pl.String()),
            **raw.state.schema,
        }
        del types[DAY]
        rows = table.scan(content.files, types).drop("_path")
        if broken := violation(
            schema,
            rows,
            name=table.name,
            day=day,
            from_text=True,
        ):
            checked[day] = replace(draft, audits={table.name: Audit(broken)})
        elif doubt := warning(schema, rows, day=day, from_text=True):
            audit = replace(draft.audits[table.name], warning=doubt)
            checked[day] = replace(
                draft,
                audits={**draft.audits, table.name: audit},
            )
    return checked


def audit_recounted(
    feed: Feed,
    table: str,
    drafts: Mapping[str, Draft],
    recounted: Mapping[str, Content],
) -> dict[str, Draft | Failed]:
    """Audits a derived table's new rows against raw_sales as it is live."""
    if not recounted:
        return {}
    raw = feed.raw_rows()
    live = {}
    for day, content in recounted.items():
        files = raw.state.files_by_day.get(day, [])
        source = Content(raw.state.ledger[day], files)
        live[day] = Draft({feed.raw.name: source, table: content})

    judged: dict[str, Draft | Failed] = {}
    for day, audited in audit_days(feed, raw, live, are_live=True).items():
        if broken := first_violation(audited.audits):
            judged[day] = Failed("data", broken.message, audits=audited.audits)
            continue
        draft = drafts.get(day, audited)
        counts = draft.figures.counts | audited.figures.counts
        judged[day] = Draft(
            contents={**draft.contents, table: audited.contents[table]},
            figures=draft.figures.model_copy(update={"counts": counts}),
            audits={**draft.audits, table: audited.audits[table]},
        )
    return judged
