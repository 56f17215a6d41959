"""The settings that a message advises.

It names only one that can help, and has not just failed.
"""

import json
import re
from collections.abc import Sequence

from fabric_assets.sales.job import fates
from fabric_assets.sales.job.contract import Rules
from fabric_assets.sales.job.formats.layout import is_derived
from fabric_assets.sales.job.names import shorten
from fabric_assets.sales.job.rejects import Reject
from fabric_assets.sales.job.values import date_forms
from fabric_assets.sales.job.values.amounts import marks_that_fit

_SERIAL_NUMBER = r"[0-9]{5}(\.[0-9]+)?"  # a spreadsheet's days since 1899
_SECONDS_SINCE_1970 = r"1[0-9]{9}"
_STARTS_AS_DATE = r"\W*[0-9#]"
# Without a digit, or as a spreadsheet's `#DIV/0!`, a cell holds no value that a setting
# could read.
_HOLDS_A_VALUE = "(?s)(?!#).*[0-9]"
_DASH_FOR_CENTS = r"[-0-9.' ]+[.,]--?"  # such as 12,-
_ENDS_IN_A_SIDE = "(?i)[0-9] ?(CR|DR)[.]?$"
_DIGITS_OF_A_WHOLE_DATE = (6, 8)  # as in 260813 and 20260813
_LONGEST_SETTING = 600  # characters


def for_rejects(
    samples: Sequence[Reject],
    rejected: int,
    rows: int,
    rules: Rules,
) -> str:
    """What to do about a day's rejects.

    A value in a form of its own is a real sale, so allowing rejects is no advice for
    it.
    """
    for sample in samples:
        if advice := _for_reject(sample, rules):
            return advice
    are_most = rejected * 2 > rows
    if rules.max_rejected or are_most:
        return "Correct the file."
    return (
        "Correct the file or, to leave such rows out, set SALES_MAX_REJECTED."
    )


def leaving_out(column: str, values: list[str], rules: Rules) -> str:
    """The filter that leaves out the rows with one of these values.

    Example:
        SALES_FILTER=coalesce(`product`, '') not in ('Total')
    """
    condition = f"coalesce(`{column}`, '') not in ({_literals(values)})"
    return shorten(_filter_with(condition, rules), _LONGEST_SETTING)


def negating(
    column: str,
    value: str,
    others: set[str],
    has_reversals: bool,
    rules: Rules,
) -> str:
    """The derived amount that has a minus where the column has this value.

    A side or a minus that the file has not shown so far makes its row a reject.
    """
    side = f"lower(btrim(coalesce(`{column}`, ''), '.'))"
    is_other_side = f"{side} in ({_literals(list({'', *others} - {value}))})"
    sign = (
        f"if({side} = {_literals([value])}, '-', if({is_other_side}, '', '?'))"
    )
    sql = f"concat({sign}, {{}})"
    if has_reversals:
        sql = f"replace({sql}, '--', '')"
    return _derived_with(rules.amount_columns[0], sql, rules)


def for_undecided_filter(column: str | None, rules: Rules) -> str:
    """What to do about rows for which SALES_FILTER is null."""
    cause = (
        f"'{column}' is blank, or cannot be compared"
        if column
        else "it gives null"
    )
    advice = (
        f"{cause}. To leave such rows out, set SALES_FILTER=coalesce({rules.filter},"
        f" false); to count them, coalesce({rules.filter}, true)."
    )
    if rules.order_id_columns and rules.amount_per != "order":
        advice += (
            " If it is filled on an order's first line only, neither is right: take the"
            " order's total as the amount, with SALES_AMOUNT_PER=order."
        )
    return advice


def _derived_with(column: str, sql: str, rules: Rules) -> str:
    """The user's SALES_DERIVED, with this column too.

    In `sql`, `{}` is what it has been so far.
    """
    so_far = rules.derived.get(column, f"`{column}`")
    derived = rules.derived | {column: sql.replace("{}", so_far)}
    return f"SALES_DERIVED={json.dumps(derived, ensure_ascii=False)}"


def _filter_with(condition: str, rules: Rules) -> str:
    """The user's SALES_FILTER, with this condition too."""
    if rules.filter:
        return f"SALES_FILTER=({rules.filter}) and {condition}"
    return f"SALES_FILTER={condition}"


def _literals(values: list[str]) -> str:
    escaped = (re.sub(r"['\\]", r"\\\g<0>", value.strip()) for value in values)
    return ", ".join(f"'{value}'" for value in sorted(escaped))


def _for_reject(sample: Reject, rules: Rules) -> str | None:
    """None if no setting would make a sale of it, or set it aside."""
    if sample.fate == fates.ORDER_DISAGREES:
        return (
            "If ids are used again, add what tells their orders apart to"
            " SALES_ORDER_ID_COLUMN. If each line has an amount of its own, set"
            " SALES_AMOUNT_PER=line."
        )
    if sample.fate == fates.DISAGREE:
        return (
            "Say which is meant in SALES_DATE_COLUMN or SALES_AMOUNT_COLUMN: by its"
            " exact name, or by its name with _1 for the first and _2 for the second."
        )
    value = (sample.cell.value or "").strip()
    if value == fates.MERGED_AMOUNT:
        return (
            "If it is the total of the order on those rows, set SALES_AMOUNT_PER=order,"
            " and name the order's id in SALES_ORDER_ID_COLUMN. If not, give each row"
            " its own amount."
        )
    column = sample.cell.column or ""
    may_be_date = re.match(_STARTS_AS_DATE, value) or re.search(
        date_forms.LOOKS_LIKE_DATE,
        value,
    )
    has_no_date = sample.fate == fates.DATE and not may_be_date
    if sample.has_blank_amount or has_no_date:
        is_sound = sample.fate in (fates.DATE, fates.AMOUNT, fates.FEW_FIELDS)
        return _for_blank(sample, rules) if is_sound else None
    if sample.fate not in (fates.DATE, fates.AMOUNT) or not re.match(
        _HOLDS_A_VALUE,
        value,
    ):
        return None
    if is_derived(column, rules):
        return f"Correct the file, or the expression that derives {column}."
    if sample.fate == fates.DATE:
        return _for_date(value, column, rules)
    return _for_amount(value, column, rules)


def _for_blank(sample: Reject, rules: Rules) -> str:
    """A filter is advised, since unlike SALES_MAX_REJECTED it lets no damaged value through."""
    what = "amount" if sample.date else "date"
    column = "amount" if sample.date else "order_date"
    setting = _filter_with(f"{column} is not null", rules)
    advice = (
        f"If rows with no {what} are headings, subtotals or notes, set {setting}. "
        "If they are sales, correct the file."
    )
    may_have_an_id = sample.has_order_id or not rules.order_id_columns
    is_settled = rules.amount_per or len(rules.amount_columns) > 1
    if is_settled or not (sample.has_blank_amount and may_have_an_id):
        return advice
    by_order = "SALES_AMOUNT_PER=order"
    if not rules.order_id_columns:
        by_order += " and name its id in SALES_ORDER_ID_COLUMN"
    return f"If an order's amount is on its first line only, set {by_order}. {advice}"


def _for_amount(value: str, column: str, rules: Rules) -> str:
    if rules.decimal_mark and marks_that_fit(value):
        return f"Correct the file, unless its decimal mark is not '{rules.decimal_mark}'."
    if re.fullmatch(_DASH_FOR_CENTS, value):
        sql = "regexp_replace({}, '(?<=[.,])--?$', '00')"
        return f"Set {_derived_with(column, sql, rules)}."
    if re.search(_ENDS_IN_A_SIDE, value):
        credit = _derived_with(
            column,
            _minus_for(refund="CR", sale="DR"),
            rules,
        )
        debit = _derived_with(column, _minus_for(refund="DR", sale="CR"), rules)
        return f"If Cr marks a refund, set {credit}. If Dr does, set {debit}."
    return (
        "Correct the file, or turn such values into numbers with SALES_DERIVED."
    )


def _minus_for(*, refund: str, sale: str) -> str:
    without_sale = f"regexp_replace({{}}, '(?i) ?{sale}[.]?$', '')"
    return f"regexp_replace({without_sale}, '(?i) ?{refund}[.]?$', '-')"


def _for_date(value: str, column: str, rules: Rules) -> str:
    if re.fullmatch(_SERIAL_NUMBER, value):
        setting = _derived_with(
            column,
            "date_add('1899-12-30', int(double({})))",
            rules,
        )
        return f"If it is a spreadsheet's serial number, set {setting}."
    if re.fullmatch(_SECONDS_SINCE_1970, value):
        setting = _derived_with(column, "timestamp_seconds(long({}))", rules)
        return f"If it counts seconds since 1970, set {setting}."
    if rules.date_format:
        return (
            f"It does not fit {rules.date_format}. Correct the file, or use"
            " SALES_DERIVED."
        )
    numbers = re.findall("[0-9]+", value)
    has_three_parts = (
        len(numbers) >= 3 or len(numbers[0]) in _DIGITS_OF_A_WHOLE_DATE
    )
    is_iso = re.match(f"{date_forms.YEAR}-", value)
    if has_three_parts and not (date_forms.date_words(value) or is_iso):
        return "Correct the file, or set SALES_DATE_FORMAT."
    return "Correct the file, or make a whole date of its columns with SALES_DERIVED."
