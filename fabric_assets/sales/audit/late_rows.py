"""Counts the orders of late rows once.

A late row lies in one day's file, and is dated on another day. So two days' totals may
have a row for one date, and an order may be in both.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import date

import polars as pl

from fabric_assets.lakehouse.days import DAY
from fabric_assets.lakehouse.ledger import Entry, TableState
from fabric_assets.lakehouse.replacing import Content
from fabric_assets.lakehouse.tables import DataFile
from fabric_assets.publish.outcomes import Draft
from fabric_assets.sales.audit import recount
from fabric_assets.sales.feed import Feed
from fabric_assets.sales.stored_rows import RawRows
from fabric_assets.sales.tables import Counting, RawFacts

_SAME_SALE = ("order_id", "amount")


def late_dates(entry: Entry | None) -> list[str]:
    """The other dates that a day's rows have."""
    return RawFacts.of(entry).late_dates if entry else []


def late_holders(
    ledger: Mapping[str, Entry],
    dates: Collection[str],
) -> dict[str, list[str]]:
    """For each of `dates` that has late rows, the days that hold them."""
    holders = defaultdict(list)
    for day, entry in sorted(ledger.items()):
        for late_date in late_dates(entry):
            if late_date in dates:
                holders[late_date].append(day)
    return dict(holders)


def count_repeats(
    raw: RawRows,
    sales_date: str,
    late: Sequence[DataFile],
    other: Sequence[DataFile],
    text: Sequence[str],
) -> int:
    """How many of one day's late rows for `sales_date` the other day holds too.

    A row with an id is a repeat if the id and the amount are there. Rows without one
    can match by chance, so they count only if most of them match, in every column.
    """
    is_on_date = pl.col("order_date") == date.fromisoformat(sales_date)

    def rows(
        files: Sequence[DataFile],
        columns: Sequence[str] = (),
    ) -> pl.LazyFrame:
        scan = raw.scan(
            files,
            "order_date",
            "sale_time",
            *_SAME_SALE,
            text=columns,
        )
        return scan.filter(is_on_date)

    def like(ours: pl.DataFrame, theirs: pl.LazyFrame) -> pl.DataFrame:
        matching = theirs.join(
            ours.lazy(),
            _SAME_SALE,
            "semi",
            nulls_equal=True,
        )
        return matching.collect(engine="streaming")

    late_rows = rows(late).collect(engine="streaming")
    matches = like(late_rows, rows(other))
    repeats_with_id = shared_rows(
        late_rows.drop_nulls("order_id"),
        matches,
        _SAME_SALE,
    )
    if repeats_with_id or matches["order_id"].null_count() == 0:
        return repeats_with_id

    has_no_id = pl.col("order_id").is_null()
    without_id = rows(late, text).filter(has_no_id).collect(engine="streaming")
    matches = like(without_id, rows(other, text))
    stamps = _stamps(raw, late, text) & _stamps(raw, other, text)
    details = [f"file.{name}" for name in text if name not in stamps]
    repeats = shared_rows(
        without_id,
        matches,
        [*_SAME_SALE, "sale_time", *details],
    )
    are_most = repeats * 2 > without_id.height
    return repeats if are_most else 0


def shared_rows(
    first: pl.DataFrame,
    second: pl.DataFrame,
    columns: Sequence[str],
) -> int:
    """How many rows can be paired off between the two, by these columns."""
    first_counts = first.group_by(columns).len("in_first")
    second_counts = second.group_by(columns).len("in_second")
    both = first_counts.join(second_counts, columns, nulls_equal=True)
    pairs = pl.min_horizontal("in_first", "in_second")
    return int(both.select(pairs.sum()).item())


def _stamps(
    raw: RawRows,
    files: Sequence[DataFile],
    text: Sequence[str],
) -> set[str]:
    """The columns with one value in each input file, such as `exported_at`.

    They tell nothing of a sale.
    """
    if not text:
        return set()
    is_constant = []
    for name in text:
        values = pl.col(f"file.{name}")
        is_constant.append(values.min().eq_missing(values.max()).alias(name))
    by_file = (
        raw.scan(files, "source_file", text=text)
        .group_by(_file="source_file")
        .agg(is_constant)
        .collect(engine="streaming")
    )
    return {name for name in text if by_file[name].all()}


def orders_of_late_rows(
    raw: RawRows,
    files: Mapping[str, Sequence[DataFile]],
    holders: Mapping[str, Sequence[str]],
    counting: Counting,
) -> pl.DataFrame:
    """The number of orders that each holder's late rows add to their date.

    An order counts on its date's own day if that has it, else on the first day that
    does.
    """
    days = set(holders).union(*holders.values())
    their_files = [file for day in days for file in files.get(day, ())]
    dates = pl.Series([date.fromisoformat(day) for day in holders]).implode()
    keys = counting.keys
    columns = list(dict.fromkeys([*keys, "order_id"]))
    same_order = [name for name in columns if name != DAY]
    rows = (
        recount.sales(raw, their_files, counting)
        .select(columns)
        .filter(pl.col("date").is_in(dates))
    )

    is_late = pl.col(DAY) != pl.col("date")
    has_id = pl.col("order_id").is_not_null()
    late = rows.filter(is_late).collect(engine="streaming")
    on_own_day = (
        rows.filter(~is_late, has_id)
        .join(late.lazy(), same_order, "semi", nulls_equal=True)
        .collect(engine="streaming")
    )
    is_first_holder = pl.col(DAY) == pl.col(DAY).min().over(same_order)
    only_late = late.join(on_own_day, same_order, "anti", nulls_equal=True)
    new_orders = only_late.filter(~has_id | is_first_holder)

    counted = recount.distinct_orders(
        new_orders.lazy(),
        keys,
        new_orders.height,
    )
    return (
        late.select(keys)
        .unique()
        .join(counted, keys, "left", nulls_equal=True)
        .with_columns(pl.col("orders").fill_null(0))
    )


def with_orders(rows: pl.DataFrame, orders: pl.DataFrame) -> pl.DataFrame:
    """The rows, with the counts of `orders` wherever that has their keys."""
    keys = [name for name in orders.columns if name != "orders"]
    both = rows.join(
        orders.rename({"orders": "_late"}),
        keys,
        "left",
        nulls_equal=True,
        maintain_order="left",
    )
    return both.with_columns(orders=pl.coalesce("_late", "orders")).drop(
        "_late",
    )


def with_shared_orders_once(
    raw: RawRows,
    rows: pl.DataFrame,
    entry: Entry,
) -> pl.DataFrame:
    """One day's totals, without the orders that another day of raw_sales counts."""
    holders = late_holders(raw.state.ledger, late_dates(entry))
    if not (holders and Counting.of(entry).by_order_id):
        return rows
    counting = Counting.of(entry)
    orders = orders_of_late_rows(raw, raw.state.files_by_day, holders, counting)
    return with_orders(rows, orders)


def count_shared_orders_once(
    feed: Feed,
    drafts: Mapping[str, Draft],
    state: TableState,
) -> dict[str, Content]:
    """New rows for each day whose count of orders changes when the drafts are published.

    That may be a draft, or a published day that shares a date with one.
    """
    table = state.table.name
    new_entries = {
        day: draft.contents[table].entry for day, draft in drafts.items()
    }
    touched_dates = set(drafts)
    for day, entry in new_entries.items():
        touched_dates.update(
            late_dates(entry),
            late_dates(state.ledger.get(day)),
        )
    ledger = {**state.ledger, **new_entries}
    days = {
        day
        for holders in late_holders(ledger, touched_dates).values()
        for day in holders
        if Counting.of(ledger[day]).by_order_id
    }
    if not days:
        return {}

    raw = feed.raw_rows()
    changed = {}
    for day in days:
        entry = ledger[day]
        source = raw.state.ledger.get(day)
        if entry.edited or source is None or source.attempt != entry.attempt:
            continue  # these totals are not those of the raw rows
        if day in drafts:
            content = drafts[day].contents[table]
        else:
            content = Content(entry, rows=state.rows_of([day]))
        assert content.rows is not None
        before = content.rows.collect()
        after = with_shared_orders_once(raw, before, entry)
        if not after.equals(before):
            changed[day] = replace(content, rows=after.lazy())
    return changed
