"""Checks each day's raw rows with pandera, and its totals against a recount outside
Spark.
"""

from collections.abc import Mapping, Sequence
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
    """Checks all days in one scan.

    On a failure, halves them until it has the days at fault.
    """

    def in_halves(days: list[str]) -> dict[str, Draft]:
        try:
            return _Audit(feed, raw, {day: drafts[day] for day in days}, are_live).run()
        except AuditFailed as failed:
            if len(days) > 1:
                return in_halves(days[: len(days) // 2]) | in_halves(
                    days[len(days) // 2 :]
                )
            draft = drafts[days[0]]
            passed = {
                feed.raw.name: Audit(rows=draft.contents[feed.raw.name].entry.rows)
            }
            return {
                days[0]: replace(
                    draft, audits={**passed, failed.table: Audit(failed.found)}
                )
            }

    audited = in_halves(sorted(drafts)) if drafts else {}
    return check_users_rules(raw, audited, users_schema) if users_schema else audited


@dataclass(frozen=True)
class _Audit:
    """Of several days together.

    Raises AuditFailed at the first fault in any of them.
    """

    feed: Feed
    raw: RawRows
    drafts: Mapping[str, Draft]
    are_live: bool

    def _files(self, days: Sequence[str]) -> list[DataFile]:
        return [
            f
            for day in days
            for f in self.drafts[day].contents[self.feed.raw.name].files
        ]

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
                        recount.sums_by_file(self.raw, [file], lambda batch: None)
                except Unreadable:
                    return f"{file.path} cannot be read"
        return "a file cannot be read"

    def _raw_rows(self) -> tuple[pl.DataFrame, dict[str, Draft]]:
        table = self.feed.raw
        files = self._files(list(self.drafts))
        heads = [self.raw.scan([], *recount.CHECKED).collect()]

        def inspect(batch: pl.DataFrame) -> None:
            require(table.name, RAW_SCHEMA, batch)
            # Gathered, because a slice would keep its whole batch in memory.
            heads.append(
                batch.filter(pl.int_range(pl.len()).over("_path") < PREVIEW_ROWS)
            )

        sums = recount.sums_by_file(self.raw, files, inspect)
        rows = dict(sums.group_by("_path").agg(pl.col("rows").sum()).iter_rows())
        shown = pl.concat(heads).select(
            self.raw.day_of_rows(files), *RAW_SCHEMA.columns
        )
        previews = split_by_day(shown)
        facts = self._facts(sums)
        audited = {}
        for day, draft in self.drafts.items():
            content = draft.contents[table.name]
            counted = [
                replace(f, rows=rows.get(table.address(f.path), 0))
                for f in content.files
            ]
            if (held := sum(file.rows for file in counted)) != content.entry.rows:
                raise fault(
                    table.name,
                    f"its files hold {held:,} rows, not {content.entry.rows:,}.",
                )
            known = RawFacts(
                **{"totals": self._no_totals(), "late_dates": [], **facts.get(day, {})}
            )
            if not self.feed.settings.currencies and conflicting(known.currencies):
                raise fault(
                    table.name,
                    "it holds several currencies. List them in SALES_CURRENCIES.",
                )
            entry = known.recorded_in(content.entry)
            totals = known.totals
            preview = previews.get(day, shown.clear()).drop(DAY).head(PREVIEW_ROWS)
            audited[day] = replace(
                draft,
                contents={
                    **draft.contents,
                    table.name: replace(content, entry=entry, files=counted),
                },
                figures=draft.figures.model_copy(
                    update={"rows": held, "totals": totals}
                ),
                audits={table.name: Audit(rows=held, preview=preview)},
            )
        return sums, audited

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
        by_currency = sums.group_by(DAY, "currency").agg(pl.col("total_amount").sum())
        for day, currency, total in by_currency.iter_rows():
            found = facts[str(day)]
            totals = found.setdefault("totals", self._no_totals())
            unit = ONE_UNIT if ONE_UNIT in totals else currency or "unknown"
            totals[unit] = str(Decimal(totals.get(unit, 0)) + total)
        # Only a file of many days can be a rolling export.
        if days := [
            day
            for day, draft in self.drafts.items()
            if RawFacts.of(draft.contents[self.feed.raw.name].entry).export_end
        ]:
            files = self._files(days)
            starts = (
                self.raw.scan(files, "sale_time")
                .group_by("_path")
                .min()
                .collect(engine="streaming")
            )
            by_start = starts.group_by(self.raw.day_of_rows(files)).agg(
                pl.col("sale_time").min()
            )
            for day, start in by_start.drop_nulls().iter_rows():
                facts[str(day)]["first_time"] = start.isoformat()
        return facts


def check_users_rules(
    raw: RawRows, drafts: Mapping[str, Draft], schema: Schema
) -> dict[str, Draft]:
    table = raw.state.table
    checked = dict(drafts)
    for day, draft in drafts.items():
        content = draft.contents[table.name]
        if first_violation(draft.audits) or not content.entry.rows:
            continue
        types = {**dict.fromkeys(content.columns, pl.String()), **raw.state.schema}
        del types[DAY]
        rows = table.scan(content.files, types).drop("_path")
        if found := violation(schema, rows, name=table.name, day=day, from_text=True):
            checked[day] = replace(draft, audits={table.name: Audit(found)})
        elif doubt := warning(schema, rows, day=day, from_text=True):
            audit = replace(draft.audits[table.name], warning=doubt)
            checked[day] = replace(draft, audits={**draft.audits, table.name: audit})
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
    judged: dict[str, Draft | Failed] = {}
    files = raw.state.files_by_day
    live = {
        day: Draft(
            {
                feed.raw.name: Content(raw.state.ledger[day], files.get(day, [])),
                table: rows,
            }
        )
        for day, rows in recounted.items()
    }
    for day, found in audit_days(feed, raw, live, are_live=True).items():
        if broken := first_violation(found.audits):
            judged[day] = Failed("data", broken.message, audits=found.audits)
            continue
        draft = drafts.get(day, found)
        judged[day] = Draft(
            {**draft.contents, table: found.contents[table]},
            draft.figures.model_copy(
                update={"counts": draft.figures.counts | found.figures.counts}
            ),
            {**draft.audits, table: found.audits[table]},
        )
    return judged
