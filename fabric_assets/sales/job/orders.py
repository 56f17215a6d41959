"""SALES_AMOUNT_PER=order: an order's amount counts once, however its lines state it."""

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from fabric_assets.sales.job import fates

_LINES_OF_A_FILE = 10**12


def with_orders_joined(lines: DataFrame) -> DataFrame:
    """Leaves each order's amount on its first line that states it, and zero on the others.

    A line that leaves the date, the currency or the filter's verdict open takes its order's. A
    line without an id is an order of its own. `_file_day` keeps the days' orders apart.
    """
    place = F.col("_source").cast("long") * _LINES_OF_A_FILE + F.col("_line")
    lines = lines.withColumn("_alone", F.when(F.col("order_id").isNull(), place))
    order = Window.partitionBy("_file_day", "order_id", "_alone")
    amount, passes, is_blank = F.col("amount"), F.col("_passes"), F.col("_amount_is_blank")
    is_sound = F.col("_fault").isNull()
    states_amount = is_sound & amount.isNotNull()

    verdict = F.max(F.when(states_amount, passes)).over(order)
    own_first = F.when(states_amount, F.coalesce(passes, verdict))
    inherited = {"_passes": own_first.otherwise(F.coalesce(verdict, passes))}
    for name in ("order_date", "sale_time"):
        earliest = F.min(F.when(is_sound, F.col(name))).over(order)
        inherited[name] = F.when(F.col("_date_is_blank"), earliest).otherwise(F.col(name))
    currency = F.max(F.when(states_amount, F.col("sale_currency"))).over(order)
    currency = F.coalesce(F.when(F.col("_currency").isNull(), currency), "sale_currency")
    lines = lines.withColumns({**inherited, "sale_currency": currency})

    counts = is_sound & F.coalesce(passes, F.lit(True))
    stated, dates = F.when(counts, amount), F.when(counts, F.col("order_date"))
    priced = F.when(stated != 0, stated)  # a free gift's line says nothing of the order's amount
    carrier = F.coalesce(
        *(F.min(F.when(v.isNotNull(), place)).over(order) for v in (priced, stated))
    )
    differ = [F.min(values).over(order) != F.max(values).over(order) for values in (priced, dates)]
    has_none = carrier.isNull() & is_blank & F.col("order_id").isNotNull()
    fault = F.when(differ[0] | differ[1], fates.ORDER_DISAGREES)
    fault = F.coalesce("_late_fault", fault.when(has_none, fates.ORDER_WITHOUT_AMOUNT))
    follows = (carrier != place) & (amount.isNotNull() | is_blank)
    once = F.when(follows, F.lit(0).cast("decimal(18,6)")).otherwise(amount)
    return lines.withColumns({"amount": once, "_late_fault": fault}).drop("_alone")
