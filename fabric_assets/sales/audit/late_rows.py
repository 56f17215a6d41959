"""Late rows: those of a daily file that are dated on another day, and so share their
date.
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
    return RawFacts.of(entry).late_dates if entry else []


def late_holders(
    ledger: Mapping[str, Entry], dates: Collection[str]
) -> dict[str, list[str]]:
    """For each of `dates` that has late rows, the days that hold them."""
    holders = defaultdict(list)
    for day, entry in sorted(ledger.items()):
        for found in late_dates(entry):
            if found in dates:
                holders[found].append(day)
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
    on_date = pl.col("order_date") == date.fromisoformat(sales_date)

    def rows(files: Sequence[DataFile], columns: Sequence[str] = ()) -> pl.LazyFrame:
        return raw.scan(
            files, "order_date", "sale_time", *_SAME_SALE, text=columns
        ).filter(on_date)

    ours = rows(late).collect(engine="streaming")
    alike = rows(other).join(ours.lazy(), _SAME_SALE, "semi", nulls_equal=True)
    matches = alike.collect(engine="streaming")
    if with_id := shared_rows(ours.drop_nulls("order_id"), matches, _SAME_SALE):
        return with_id
    if matches["order_id"].null_count() == 0:
        return 0

    ours = (
        rows(late, text)
        .filter(pl.col("order_id").is_null())
        .collect(engine="streaming")
    )
    alike = rows(other, text).join(ours.lazy(), _SAME_SALE, "semi", nulls_equal=True)
    stamps = _stamps(raw, late, text) & _stamps(raw, other, text)
    columns = [
        *_SAME_SALE,
        "sale_time",
        *(f"file.{name}" for name in text if name not in stamps),
    ]
    shared = shared_rows(ours, alike.collect(engine="streaming"), columns)
    return shared if shared * 2 > ours.height else 0


def shared_rows(
    first: pl.DataFrame, second: pl.DataFrame, columns: Sequence[str]
) -> int:
    counts = [frame.group_by(columns).len() for frame in (first, second)]
    both = counts[0].join(counts[1], columns, nulls_equal=True)
    return int(both.select(pl.min_horizontal("len", "len_right").sum()).item())


def _stamps(raw: RawRows, files: Sequence[DataFile], text: Sequence[str]) -> set[str]:
    """Columns with one value in each file, such as `exported_at`.

    They tell nothing of a sale.
    """
    if not text:
        return set()
    values = (pl.col(f"file.{name}") for name in text)
    constant = [
        column.min().eq_missing(column.max()).alias(name)
        for name, column in zip(text, values, strict=True)
    ]
    scan = raw.scan(files, "source_file", text=text)
    by_file = (
        scan.group_by(pl.col("source_file").alias("_file"))
        .agg(constant)
        .collect(engine="streaming")
    )
    return {name for name in text if by_file[name].all()}


def orders_of_late_rows(
    raw: RawRows,
    files: Mapping[str, Sequence[DataFile]],
    holders: Mapping[str, Sequence[str]],
    counting: Counting,
) -> pl.DataFrame:
    """The orders that each holder's late rows add to their date.

    An order counts on its date's own day if that has it, else on the first day that
    does.
    """
    days = {*holders, *(day for found in holders.values() for day in found)}
    read = [file for day in days for file in files.get(day, ())]
    dates = pl.Series(list(map(date.fromisoformat, holders))).implode()
    keys = counting.keys
    rows = (
        recount.sales(raw, read, counting)
        .select(list(dict.fromkeys([*keys, "order_id"])))
        .filter(pl.col("date").is_in(dates))
    )
    is_late = pl.col(DAY) != pl.col("date")
    order = list(dict.fromkeys([*keys[1:], "order_id"]))
    late = rows.filter(is_late).collect(engine="streaming")
    on_own_day = (
        rows.filter(~is_late, pl.col("order_id").is_not_null())
        .join(late.lazy(), order, "semi", nulls_equal=True)
        .collect(engine="streaming")
    )
    is_first = pl.col("order_id").is_null() | (
        pl.col(DAY) == pl.col(DAY).min().over(order)
    )
    new = late.join(on_own_day, order, "anti", nulls_equal=True).filter(is_first)
    counted = recount.distinct_orders(new.lazy(), keys, new.height)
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
    return both.with_columns(orders=pl.coalesce("_late", "orders")).drop("_late")


def with_shared_orders_once(
    raw: RawRows, rows: pl.DataFrame, entry: Entry
) -> pl.DataFrame:
    """One day's totals, given what raw_sales holds now for the other days."""
    holders = late_holders(raw.state.ledger, late_dates(entry))
    if not (holders and Counting.of(entry).by_order_id):
        return rows
    counting = Counting.of(entry)
    orders = orders_of_late_rows(raw, raw.state.files_by_day, holders, counting)
    return with_orders(rows, orders)


def count_shared_orders_once(
    feed: Feed, drafts: Mapping[str, Draft], state: TableState
) -> dict[str, Content]:
    """New rows for each of the drafts, and each neighbour, whose count of orders must
    change.
    """
    table = state.table.name
    entries = {day: draft.contents[table].entry for day, draft in drafts.items()}
    replaced = [*entries.values(), *(state.ledger.get(day) for day in drafts)]
    dates = {*drafts, *(date for entry in replaced for date in late_dates(entry))}
    ledger = {**state.ledger, **entries}
    days = {day for found in late_holders(ledger, dates).values() for day in found}
    if not (days := {day for day in days if Counting.of(ledger[day]).by_order_id}):
        return {}

    raw = feed.raw_rows()
    changed = {}
    for day in days:
        entry = ledger[day]
        draft = drafts.get(day)
        source = raw.state.ledger.get(day)
        if entry.edited or source is None or source.attempt != entry.attempt:
            continue
        content = (
            draft.contents[table]
            if draft
            else Content(entry, rows=state.rows_of([day]))
        )
        assert content.rows is not None
        before = content.rows.collect()
        after = with_shared_orders_once(raw, before, entry)
        if not after.equals(before):
            changed[day] = replace(content, rows=after.lazy())
    return changed
