"""Turns records into raw_sales rows, each with what became of it.

Up to five working columns go with the table's own. The Delta schema leaves them out.
- `_fate`: null if accepted, else a name from `faults`
- `_currency`: as written, if any
- `_identity`: equal for equal sales; only set when files could repeat each other
- `_labelled`: a cell calls the row a total; only set in files that have shown such a row
- `_reject`: the text of a row that is rejected or partly unread, and of its date and amounts
"""

import re

from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from fabric_assets.spark_job import faults, forms
from fabric_assets.spark_job.contract import Refusal, Rules
from fabric_assets.spark_job.layout import Layout
from fabric_assets.spark_job.names import OWN_COLUMNS, key, positions, shorten, table_names
from fabric_assets.spark_job.records import cell
from fabric_assets.spark_job.values import try_cast, with_date, with_number

MONEY = "decimal(18,6)"
_FACTOR = "decimal(24,12)"
_CURRENCY_NAMES = ("currency", "currency_code", "ccy")
_TEXT_LIMIT = 10_000


def _id_position(layout: Layout, rules: Rules) -> int | None:
    return next(iter(positions(layout.header, rules.order_id_column or "order_id")), None)


def _other_columns(layout: Layout, rules: Rules) -> dict[int, str]:
    own = [rules.date_column, *(rules.amount_columns if len(rules.amount_columns) == 1 else [])]
    used = {index for name in own for index in positions(layout.header, name)}
    if (index := _id_position(layout, rules)) is not None:
        used.add(index)
    return table_names(layout.header, used)


def _is_kept(rules: Rules, *names: str) -> bool:
    return rules.keep_columns is None or any(
        key(name) == key(kept) for name in names for kept in rules.keep_columns
    )


def kept_columns(layout: Layout, rules: Rules) -> dict[int, str]:
    """The other columns that reach raw_sales, by position."""
    others = _other_columns(layout, rules)
    return {i: name for i, name in others.items() if _is_kept(rules, name, layout.header[i])}


def _or_null(text: Column) -> Column:
    return F.when(text != "", text)


def _with_amount(frame: DataFrame, texts: list[Column], layout: Layout) -> DataFrame:
    if len(texts) == 1:
        return with_number(frame, "amount", texts[0], layout, MONEY)
    frame = with_number(frame, "factor_0", texts[0], layout, _FACTOR)
    frame = with_number(frame, "factor_1", texts[1], layout, _FACTOR)
    currency = F.coalesce("factor_1_currency", "factor_0_currency")
    product = try_cast("factor_0 * factor_1", MONEY)
    return frame.withColumns({"amount": product, "amount_currency": currency})


def _with_filter(frame: DataFrame, layout: Layout, rules: Rules) -> DataFrame:
    """Adds `passes`. The condition sees the file's columns, under either name, and ours."""
    if not rules.filter:
        return frame.withColumn("passes", F.lit(True))
    values = {index: _or_null(F.trim(cell(index))) for index in range(len(layout.header))}
    typed = ["amount"] if len(rules.amount_columns) == 1 else ["factor_0", "factor_1"]
    for name, column in zip(
        [rules.date_column, *rules.amount_columns], ["order_date", *typed], strict=True
    ):
        values[positions(layout.header, name)[0]] = F.col(column)
    scope = {name.lower(): values[i] for i, name in enumerate(layout.header) if name}
    scope |= {name: values[i] for i, name in _other_columns(layout, rules).items()}
    scope |= {name: F.col(name) for name in OWN_COLUMNS if name != "batch_date"}
    visible = frame.select(F.struct("*").alias("_row"), *(c.alias(n) for n, c in scope.items()))
    try:
        # A malformed row's cells are in the wrong places, and could make the condition raise.
        passes = F.when(F.col("_row.fault").isNull(), F.expr(rules.filter))
        filtered = visible.select("_row.*", passes.alias("passes"))
        if filtered.schema["passes"].dataType.typeName() == "boolean":
            return filtered
        cause = "it is not a condition"
    except AnalysisException as error:
        cause = shorten(str(error).strip().splitlines()[0], 300)
    raise Refusal(f"cannot be filtered by SALES_FILTER: {cause}")


def _is_blank_or_header(layout: Layout) -> Column:
    punctuation = rf'[\s\x{{a0}}\x{{feff}}\x1a_"\x{{{ord(layout.delimiter):x}}}]+'
    header = re.sub(f'[\\s\ufeff_"{re.escape(layout.delimiter)}]+', "", "".join(layout.header))
    return F.lower(F.regexp_replace("text", punctuation, "")).isin("", header.lower())


def _disagree(layout: Layout, rules: Rules) -> Column:
    differ = F.lit(False)
    for name in (rules.date_column, *rules.amount_columns):
        first, *repeats = positions(layout.header, name)
        for index in repeats:
            differ |= F.trim(cell(index)) != F.trim(cell(first))
    return differ


def _identity(layout: Layout, rules: Rules, date_text: Column) -> Column:
    """Survives a re-save: other column order, date form or number form."""
    factors = {i for name in rules.amount_columns for i in positions(layout.header, name)}
    others = sorted((n, i) for i, n in _other_columns(layout, rules).items() if i not in factors)
    time = F.regexp_extract(date_text, "0?([0-9]{1,2}:[0-9]{2})", 1)
    texts = (_or_null(F.trim(cell(index))) for _, index in others)
    return F.xxhash64("order_date", time, "amount", "order_id", *texts)


def to_rows(records: DataFrame, layout: Layout, rules: Rules, *, identify: bool) -> DataFrame:
    date_text = cell(positions(layout.header, rules.date_column)[0])
    amount_texts = [cell(positions(layout.header, name)[0]) for name in rules.amount_columns]
    id_at = _id_position(layout, rules)
    has_id = id_at is not None
    order_id = _or_null(F.trim(cell(id_at))) if id_at is not None else F.lit(None).cast("string")

    typed = with_date(records, date_text, layout, rules.date_format, likely=F.col("file_day"))
    typed = _with_amount(typed, amount_texts, layout).withColumn("order_id", order_id)
    typed = _with_filter(typed, layout, rules)

    fault, passes = F.col("fault"), F.col("passes")
    undated = F.col("order_date").isNull()
    fate = (
        F.when(
            undated & ~fault.eqNullSafe(faults.OPEN_QUOTE) & _is_blank_or_header(layout),
            faults.BLANK,
        )
        .when(fault.isNotNull(), fault)
        .when(_disagree(layout, rules), faults.DISAGREE)
        .when(~passes, faults.FILTERED)
        .when(undated, faults.DATE)
        .when(passes.isNull() & F.col("amount").isNotNull(), faults.FILTERED)
        .when(F.col("amount").isNull(), faults.AMOUNT)
    )
    reject = F.struct(
        F.substring("text", 1, _TEXT_LIMIT).alias("text"),
        F.substring(date_text, 1, 100).alias("date"),
        F.array(*(F.substring(text, 1, 100) for text in amount_texts)).alias("amounts"),
    )
    # A row filtered out on a value that could not be read may pass once the file is better known.
    unread = undated | F.col("amount").isNull()
    to_explain = (F.col("_fate") != faults.BLANK) & ((F.col("_fate") != faults.FILTERED) | unread)
    currency = F.col("amount_currency")
    currency_names = [rules.currency_column] if rules.currency_column else _CURRENCY_NAMES
    currency_columns = [i for name in currency_names for i in positions(layout.header, name)]
    for index in currency_columns:
        currency = _or_null(F.trim(F.concat_ws(" ", currency, F.trim(cell(index)))))
    keeps_id = has_id and (bool(rules.order_id_column) or _is_kept(rules, "order_id"))
    # Even a column of nulls takes time to write, so these are left out where they would be.
    optional = [_identity(layout, rules, date_text).alias("_identity")] if identify else []
    if layout.odd_amounts or currency_columns:
        optional.append(currency.alias("_currency"))
    if layout.label_at is not None:
        labelled = cell(layout.label_at).rlike(forms.TOTAL_LABEL).eqNullSafe(True)
        optional.append(labelled.alias("_labelled"))
        if layout.skips_labelled:
            fate = F.when(labelled & fate.isNull(), faults.BLANK).otherwise(fate)
    return typed.withColumn("_fate", fate).select(
        F.col("file_day").alias("_file_day"),
        "order_date",
        "amount",
        F.when(F.lit(keeps_id), F.col("order_id")).alias("order_id"),
        "source_file",
        *(_or_null(cell(i)).alias(name) for i, name in kept_columns(layout, rules).items()),
        "_fate",
        *optional,
        F.when(to_explain, reject).alias("_reject"),
    )
