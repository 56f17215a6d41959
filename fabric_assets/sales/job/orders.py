"""SALES_AMOUNT_PER=order: an order's amount counts once, however its lines state it."""

from pyspark.sql import Column, DataFrame, Window, WindowSpec
from pyspark.sql import functions as F

from fabric_assets.sales.job import fates

_LINES_OF_A_FILE = 10**12


def with_orders_joined(lines: DataFrame) -> DataFrame:
    """Leaves each order's amount on its first line that states it, and zero on the others.

    A line without an id is an order of its own. `_file_day` keeps the days' orders
    apart.
    """
    place = F.col("_source").cast("long") * _LINES_OF_A_FILE + F.col("_line")
    lines = lines.withColumn(
        "_alone",
        F.when(F.col("order_id").isNull(), place),
    )
    order = Window.partitionBy("_file_day", "order_id", "_alone")
    lines = lines.withColumns(_inherited(order))
    return lines.withColumns(_counted_once(order, place)).drop("_alone")


def _inherited(order: WindowSpec) -> dict[str, Column]:
    """A line that leaves the date, the currency or the filter's verdict open takes its order's."""
    is_sound = F.col("_fault").isNull()
    states_amount = is_sound & F.col("amount").isNotNull()

    passes = F.col("_passes")
    order_passes = F.max(F.when(states_amount, passes)).over(order)
    own_verdict_first = F.coalesce(passes, order_passes)
    orders_verdict_first = F.coalesce(order_passes, passes)
    columns = {
        "_passes": (
            F.when(states_amount, own_verdict_first).otherwise(
                orders_verdict_first,
            )
        ),
    }

    for name in ("order_date", "sale_time"):
        earliest = F.min(F.when(is_sound, F.col(name))).over(order)
        columns[name] = F.when(F.col("_date_is_blank"), earliest).otherwise(
            F.col(name),
        )

    order_currency = F.max(F.when(states_amount, F.col("sale_currency"))).over(
        order,
    )
    taken_over = F.when(F.col("_currency").isNull(), order_currency)
    columns["sale_currency"] = F.coalesce(taken_over, "sale_currency")
    return columns


def _counted_once(order: WindowSpec, place: Column) -> dict[str, Column]:
    """Each line's amount, and the fault of an order whose lines disagree or have no amount."""
    amount = F.col("amount")
    is_blank = F.col("_amount_is_blank")
    counts = F.col("_fault").isNull() & F.coalesce(
        F.col("_passes"),
        F.lit(True),
    )
    stated = F.when(counts, amount)
    # A free gift's line says nothing of the order's amount.
    priced = F.when(stated != 0, stated)
    dates = F.when(counts, F.col("order_date"))

    def first_line_with(values: Column) -> Column:
        return F.min(F.when(values.isNotNull(), place)).over(order)

    def differ(values: Column) -> Column:
        return F.min(values).over(order) != F.max(values).over(order)

    carrier = F.coalesce(first_line_with(priced), first_line_with(stated))
    has_no_amount = carrier.isNull() & is_blank & F.col("order_id").isNotNull()
    fault = F.when(differ(priced) | differ(dates), fates.ORDER_DISAGREES)
    fault = fault.when(has_no_amount, fates.ORDER_WITHOUT_AMOUNT)

    follows_carrier = (carrier != place) & (amount.isNotNull() | is_blank)
    zero = F.lit(0).cast("decimal(18,6)")
    return {
        "amount": F.when(follows_carrier, zero).otherwise(amount),
        "_late_fault": F.coalesce("_late_fault", fault),
    }
