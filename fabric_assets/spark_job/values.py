"""Reads dates and amounts from text, as Spark columns that raise nothing under ANSI mode.

Plain values take one cheap match. The rest go through `odd`, which is null for plain values, so
that the costly rules are skipped for them.
"""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from fabric_assets.spark_job import forms

_ISO = (
    rf"^{forms.YEAR}-[0-9]{{2}}-[0-9]{{2}}"
    r"(?:[ T](?:[01][0-9]|2[0-3]):[0-5][0-9](?::[0-5][0-9](?:\.[0-9]+)?)?)?\z"
)


def try_cast(name: str, kind: str) -> Column:
    return F.expr(f"try_cast({name} as {kind})")


def plain(text: Column) -> Column:
    return F.trim(F.translate(text, forms.TYPOGRAPHIC, forms.PLAIN))


def with_date(
    frame: DataFrame, text: Column, order: str | None, date_format: str | None
) -> DataFrame:
    """Adds `order_date`. A time with an offset moves into the session's zone."""
    odd, ymd = F.col("odd_date"), F.col("ymd")
    tidy = F.lower(plain(text))
    is_plain = text.rlike(_ISO)
    if date_format:
        tidy = F.regexp_replace(tidy, *forms.format_rule(date_format))
        if not date_format.startswith("%Y-%m"):
            is_plain = F.lit(False)

    rewritten = F.lit(None).cast("string")
    day_text = F.col("day_text")
    for pattern, rewrite in reversed(forms.date_rules(order)):
        matched = F.when(day_text.rlike(pattern), F.regexp_replace(day_text, pattern, rewrite))
        rewritten = matched.otherwise(rewritten)
    year, month, day = (F.get(ymd, index) for index in range(3))
    century = F.when(F.length(year) == 4, "").when(year >= "69", "19").otherwise("20")
    named = F.array_position(F.array(*map(F.lit, forms.MONTHS)), F.substring(month, 1, 3))
    month_number = F.when(F.length(month) > 2, named.cast("string")).otherwise(month)
    written = F.concat(century, year, F.lit("-"), month_number, F.lit("-"), day)

    hour, minute, half, zone, offset = (F.get("clock", index) for index in range(1, 6))
    hours = F.when(half == "", hour.cast("int")).otherwise(
        hour.cast("int") % 12 + F.when(half == "p", 12).otherwise(0)
    )
    instant = F.concat(
        F.col("written"),
        F.lit(" "),
        hours.cast("string"),
        F.lit(":"),
        F.lpad(minute, 2, "0"),
        F.lit(":00"),
        F.when(offset == "", "Z").otherwise(offset),
    )
    moved = try_cast("instant", "timestamp").cast("date")
    clock = F.split(F.regexp_replace(odd, forms.TIME, "\x01$1\x01$2\x01$3\x01$4\x01$5"), "\x01")
    return (
        frame.withColumn("odd_date", F.when(~is_plain, tidy))
        .withColumn("clock", clock)
        .withColumn("day_text", F.when(F.size("clock").isin(1, 6), F.get("clock", 0)))
        .withColumn("ymd", F.split(rewritten, "-"))
        .withColumn("written", F.when(odd.isNull(), F.substring(text, 1, 10)).otherwise(written))
        .withColumn(
            "instant", F.when(day_text.isNotNull() & (F.concat(zone, offset) != ""), instant)
        )
        .withColumn(
            "order_date",
            F.when(F.col("instant").isNull(), try_cast("written", "date")).otherwise(moved),
        )
    )


def with_number(
    frame: DataFrame, name: str, text: Column, mark: str | None, kind: str
) -> DataFrame:
    """Adds the decimal `name`, and `name`_currency where the text gives one."""
    odd, bare = F.col(f"{name}_odd"), F.col(f"{name}_bare")
    is_plain = text.rlike(rf"^-?[0-9]+(?:[{mark}][0-9]+)?\z" if mark else r"^-?[0-9]+\z")
    no_currency = F.regexp_replace(
        F.regexp_replace(odd, forms.CURRENCY_BEFORE, "$1"), forms.CURRENCY_AFTER, "$2"
    )
    currency = F.concat_ws(
        " ",
        F.regexp_extract(odd, forms.CURRENCY_BEFORE, 2),
        F.regexp_extract(odd, forms.CURRENCY_AFTER, 1),
    )

    def pointed(number: Column) -> Column:
        return F.translate(number, ",", ".") if mark == "," else number

    digits = F.regexp_replace(bare, rf"^[-+( ]+|[-) ]+$|[{forms.grouping(mark or '.')}]", "")
    sign = F.when(bare.rlike(r"^ *[-(]|- *$"), "-0").otherwise("0")
    canonical = F.when(odd.isNull(), pointed(text)).when(
        bare.rlike(forms.amount_pattern(mark)), F.concat(sign, pointed(digits))
    )
    return (
        frame.withColumn(f"{name}_odd", F.when(~is_plain, plain(text)))
        .withColumn(f"{name}_bare", no_currency)
        .withColumn(f"{name}_text", canonical)
        .withColumns(
            {
                name: try_cast(f"{name}_text", kind),
                f"{name}_currency": F.when(odd != bare, F.trim(currency)),
            }
        )
    )
