"""Holds aggregated_sales and sales_breakdown to their schemas, and to a recount."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date

import pandera.polars as pa
import polars as pl

from fabric_assets.checks.validation import Violation, violation
from fabric_assets.lakehouse.days import DAY
from fabric_assets.lakehouse.ledger import in_chunks, is_in_days, split_by_day
from fabric_assets.publish.outcomes import Audit, Draft
from fabric_assets.sales.audit import recount
from fabric_assets.sales.audit.late_rows import with_shared_orders_once
from fabric_assets.sales.feed import Feed
from fabric_assets.sales.stored_rows import RawRows
from fabric_assets.sales.tables import RAW, Counting, RawFacts

PREVIEW_ROWS = 5


@dataclass(frozen=True)
class TotalsAudit:
    """The audit of the derived tables, once the raw rows have passed theirs."""

    feed: Feed
    raw: RawRows
    sums: pl.DataFrame  # of the raw rows, by file, date and currency
    are_live: bool  # then orders that days share have been counted once already

    def of_table(
        self,
        table: str,
        drafts: Mapping[str, Draft],
    ) -> dict[str, Draft]:
        """Returns the drafts with this table's audit.

        Raises AuditFailed at the first fault.
        """
        alike: dict[Counting, dict[str, int]] = defaultdict(dict)
        for day, draft in drafts.items():
            if content := draft.contents.get(table):
                alike[Counting.of(content.entry)][day] = content.entry.rows
        audited = dict(drafts)
        for counting, rows in alike.items():
            for days in in_chunks(rows):
                stored = self._checked(
                    table,
                    counting,
                    {day: drafts[day] for day in days},
                )
                by_day = split_by_day(stored)
                for day in days:
                    audited[day] = self._passed(
                        table,
                        drafts[day],
                        by_day.get(day, stored.clear()),
                    )
        return audited

    def _checked(
        self,
        table: str,
        counting: Counting,
        drafts: Mapping[str, Draft],
    ) -> pl.DataFrame:
        """The drafts' rows of one table, after they have been held to a recount."""
        sources = [
            draft.contents[self.feed.raw.name] for draft in drafts.values()
        ]
        files = [file for source in sources for file in source.files]
        if counting.groups:
            new_columns = {
                name for source in sources for name in source.columns
            }
            expected = recount.breakdown(
                self.raw,
                files,
                counting,
                sorted(new_columns),
            )
        else:
            expected = recount.totals(
                self.raw,
                files,
                self.sums.filter(is_in_days(drafts)),
                counting,
            )
        if self.are_live:
            for draft in drafts.values():
                expected = with_shared_orders_once(
                    self.raw,
                    expected,
                    draft.contents[table].entry,
                )
        stored = _rows(table, drafts).collect()
        require(table, totals_schema(counting.keys), stored)
        require_equal(table, stored, expected, counting.keys, "the raw data's")
        if counting.groups:
            self._require_same_totals(table, counting, stored, drafts)
        return stored

    def _require_same_totals(
        self,
        table: str,
        counting: Counting,
        stored: pl.DataFrame,
        drafts: Mapping[str, Draft],
    ) -> None:
        """Holds a breakdown's sums to those of aggregated_sales.

        Those are the totals that are about to be published or, failing that, that are.
        """
        name = self.feed.aggregated.name
        if all(name in draft.contents for draft in drafts.values()):
            days = list(drafts)
            totals = _rows(name, drafts)
        elif state := self.feed.state_of(self.feed.aggregated):
            attempts = {
                day: entry.attempt for day, entry in state.ledger.items()
            }
            days = [
                day
                for day, draft in drafts.items()
                if attempts.get(day) == draft.contents[table].entry.attempt
            ]
            totals = state.rows_of(days)
        else:
            return
        keys = Counting(by_currency=counting.by_currency).keys

        def summed(rows: pl.LazyFrame) -> pl.DataFrame:
            return (
                rows.group_by(keys).agg(pl.col("total_amount").sum()).collect()
            )

        breakdown = stored.lazy().filter(is_in_days(days))
        require_equal(
            table,
            summed(breakdown),
            summed(totals),
            keys,
            f"that of {name}",
        )

    def _passed(self, table: str, draft: Draft, rows: pl.DataFrame) -> Draft:
        """The draft, with the audit and the facts of a table that has passed."""
        content = draft.contents[table]
        late_dates = RawFacts.of(
            draft.contents[self.feed.raw.name].entry,
        ).late_dates
        entry = RawFacts(late_dates=late_dates).recorded_in(content.entry)

        figures = draft.figures
        preview = None  # a breakdown gets none, since its groups may be people
        if table == self.feed.aggregated.name:
            preview = rows.drop(DAY).sort("date", "currency").tail(PREVIEW_ROWS)
            orders = int(rows["orders"].sum())
            figures = figures.model_copy(update={"counts": {"orders": orders}})
        return replace(
            draft,
            contents={**draft.contents, table: replace(content, entry=entry)},
            figures=figures,
            audits={
                **draft.audits,
                table: Audit(rows=rows.height, preview=preview),
            },
        )


def _rows(table: str, drafts: Mapping[str, Draft]) -> pl.LazyFrame:
    contents = (draft.contents[table] for draft in drafts.values())
    return pl.concat(
        content.rows for content in contents if content.rows is not None
    )


_PLAUSIBLE_DATE = pa.Check.in_range(date(1900, 1, 1), date(2199, 12, 31))

RAW_SCHEMA = pa.DataFrameSchema(
    {
        "order_date": pa.Column(pl.Date, _PLAUSIBLE_DATE),
        "amount": pa.Column(pl.Decimal(18, 6)),
        "source_file": pa.Column(pl.String, pa.Check.ne("")),
    },
    name=RAW,
)


def totals_schema(keys: Sequence[str]) -> pa.DataFrameSchema:
    """What a derived table's rows must be, with one row for each of `keys`."""
    return pa.DataFrameSchema(
        {
            "date": pa.Column(pl.Date, _PLAUSIBLE_DATE),
            "total_amount": pa.Column(pl.Decimal(28, 6)),
            # Late lines of orders that are counted already add none.
            "orders": pa.Column(pl.Int64, pa.Check.ge(0)),
        },
        unique=list(keys),
    )


def agreement_schema(
    name: str,
    measures: Sequence[str],
    other: str,
) -> pa.DataFrameSchema:
    """A schema in which each measure equals the column `<measure>_expected`."""
    checks = [
        pa.Check(
            lambda data, measure=measure: data.lazyframe.select(
                pl.col(measure).eq_missing(pl.col(f"{measure}_expected")),
            ),
            error=f"{measure} equals {other}",
        )
        for measure in measures
    ]
    return pa.DataFrameSchema(checks=checks, name=name)


class AuditFailed(Exception):
    """A table's rows break a rule."""

    def __init__(self, table: str, violation: Violation) -> None:
        self.table = table
        self.violation = violation


def fault(table: str, cause: str) -> AuditFailed:
    """The failure of a whole table, for a cause that no row shows."""
    return AuditFailed(
        table,
        Violation.of_all_rows(f"{table} failed its check: {cause}"),
    )


def require(
    table: str,
    schema: pa.DataFrameSchema,
    frame: pl.DataFrame,
) -> None:
    """Raises AuditFailed unless the rows fit the schema."""
    if broken := violation(schema, frame, name=table):
        raise AuditFailed(table, broken)


def require_equal(
    table: str,
    stored: pl.DataFrame,
    expected: pl.DataFrame,
    keys: Sequence[str],
    other: str,
) -> None:
    """Raises AuditFailed unless both have the same rows. `other` names the expected side."""
    measures = [name for name in expected.columns if name not in keys]
    both = stored.join(
        expected,
        keys,
        "full",
        suffix="_expected",
        coalesce=True,
        nulls_equal=True,
    )
    broken = violation(agreement_schema(table, measures, other), both)
    if not broken:
        return
    shown = ["date"]
    differences = []
    for name in measures:
        shown += [name, f"{name}_expected"]
        differences.append(pl.col(name).ne_missing(pl.col(f"{name}_expected")))
    sample = both.filter(pl.any_horizontal(differences)).select(shown)
    raise AuditFailed(table, replace(broken, sample=sample.head(PREVIEW_ROWS)))
