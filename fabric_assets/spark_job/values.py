"""Reads dates and amounts from text, as Spark columns that raise nothing under ANSI mode.

Plain values take one cheap match. A file that has shown nothing else gets no other rules, which
keeps Spark's generated code small enough for the JVM to compile. In other files the rest go
through an `odd` column, which is null for plain values so that the costly rules skip them.
"""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from fabric_assets.spark_job import forms
from fabric_assets.spark_job.layout import Layout


def try_cast(sql: str, kind: str) -> Column:
    return F.expr(f"try_cast({sql} as {kind})")


def plain(text: Column) -> Column:
    return F.trim(F.translate(text, forms.TYPOGRAPHIC, forms.PLAIN))


def _is(text: Column, pattern: str) -> Column:
    return text.rlike(rf"^{pattern}\z")


def with_date(
    frame: DataFrame, text: Column, layout: Layout, date_format: str | None, likely: Column
) -> DataFrame:
    """Adds `order_date`. A time with an offset moves into the session's zone.

    `likely` is an ISO date that most rows are expected to hold; they need not even be matched.
    """
    is_plain = _is(text, forms.PLAIN_DATE)
    plain_day = F.substring(text, 1, 10)
    if date_format and not date_format.startswith("%Y-%m"):
        is_plain = F.lit(False)
    elif not layout.odd_dates:
        frame = frame.withColumn("written", F.when(is_plain, plain_day))
        day = F.when(text == likely, likely.cast("date")).otherwise(try_cast("written", "date"))
        return frame.withColumn("order_date", day)

    tidy = F.lower(plain(text))
    if date_format:
        tidy = F.regexp_replace(tidy, *forms.format_rule(date_format))
    odd, day_text = F.col("odd_date"), F.col("day_text")
    # The date, then the five groups of TIME if it has a time.
    marked = F.regexp_replace(odd, forms.TIME, "\x01$1\x01$2\x01$3\x01$4\x01$5")
    clock = F.split(F.when(F.length(odd) > 10, marked).otherwise(odd), "\x01")
    has_offset = day_text.isNotNull() & (F.concat(F.get("clock", 4), F.get("clock", 5)) != "")
    moved = try_cast("instant", "timestamp").cast("date")
    return (
        frame.withColumn("odd_date", F.when(~is_plain, tidy))
        .withColumn("clock", clock)
        .withColumn("day_text", F.when(F.size("clock").isin(1, 6), F.get("clock", 0)))
        .withColumn("ymd", F.split(_rewritten(day_text, layout.date_order), "-"))
        .withColumn("written", F.when(odd.isNull(), plain_day).otherwise(_iso(F.col("ymd"))))
        .withColumn("instant", F.when(has_offset, _instant(F.col("written"), F.col("clock"))))
        .withColumn(
            "order_date",
            F.when(F.col("instant").isNull(), try_cast("written", "date")).otherwise(moved),
        )
    )


def _rewritten(day_text: Column, order: str | None) -> Column:
    rewritten = F.lit(None).cast("string")
    for pattern, rewrite in reversed(forms.date_rules(order)):
        matched = F.when(day_text.rlike(pattern), F.regexp_replace(day_text, pattern, rewrite))
        rewritten = matched.otherwise(rewritten)
    return rewritten


def _iso(ymd: Column) -> Column:
    year, month, day = (F.get(ymd, index) for index in range(3))
    century = F.when(F.length(year) == 4, "").when(year >= "69", "19").otherwise("20")
    months = F.array(*map(F.lit, forms.MONTHS))
    named = F.call_function("array_position", months, F.substring(month, 1, 3))
    month_number = F.when(F.length(month) > 2, named.cast("string")).otherwise(month)
    return F.concat(century, year, F.lit("-"), month_number, F.lit("-"), day)


def _instant(day: Column, clock: Column) -> Column:
    hour, minute, half, _, offset = (F.get(clock, index) for index in range(1, 6))
    hours = hour.cast("int")
    hours = F.when(half == "", hours).otherwise(hours % 12 + F.when(half == "p", 12).otherwise(0))
    time = F.concat_ws(":", hours.cast("string"), F.lpad(minute, 2, "0"), F.lit("00"))
    return F.concat(day, F.lit(" "), time, F.when(offset == "", "Z").otherwise(offset))


def with_number(frame: DataFrame, name: str, text: Column, layout: Layout, kind: str) -> DataFrame:
    """Adds the decimal `name`, and `name`_currency where the text gives one."""
    mark = layout.decimal_mark

    def pointed(number: Column) -> Column:
        return F.translate(number, ",", ".") if mark == "," else number

    is_plain = _is(text, forms.plain_amount(mark))
    canonical, currency = F.when(is_plain, pointed(text)), F.lit(None).cast("string")
    if layout.odd_amounts:
        odd, bare = F.col(f"{name}_odd"), F.col(f"{name}_bare")
        no_currency = F.regexp_replace(
            F.regexp_replace(odd, forms.CURRENCY_BEFORE, "$1"), forms.CURRENCY_AFTER, "$2"
        )
        frame = frame.withColumn(f"{name}_odd", F.when(~is_plain, plain(text))).withColumn(
            f"{name}_bare", F.when(odd.rlike("[^-+().,' 0-9]"), no_currency).otherwise(odd)
        )
        digits = F.regexp_replace(bare, rf"^[-+( ]+|[-) ]+$|[{forms.grouping(mark or '.')}]", "")
        sign = F.when(bare.rlike(r"^ *[-(]|- *$"), "-0").otherwise("0")
        canonical = F.when(odd.isNull(), pointed(text)).when(
            bare.rlike(forms.amount_pattern(mark)), F.concat(sign, pointed(digits))
        )
        before = F.regexp_extract(odd, forms.CURRENCY_BEFORE, 2)
        after = F.regexp_extract(odd, forms.CURRENCY_AFTER, 1)
        currency = F.when(odd != bare, F.trim(F.concat_ws(" ", before, after)))
    return frame.withColumn(f"{name}_text", canonical).withColumns(
        {name: try_cast(f"{name}_text", kind), f"{name}_currency": currency}
    )
