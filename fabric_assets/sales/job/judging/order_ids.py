"""Which of a file's columns may hold the order's id, where no setting says so."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fabric_assets.sales.job import names
from fabric_assets.sales.job.rows import TEXT
from fabric_assets.sales.job.values.text import Array, hashed, matches

_MOST_COLUMNS = 3  # each costs a pass of every rule
_ROWS_LOOKED_AT = 10_000
_VALUES_LOOKED_AT = 20
# On average. A column with fewer values than that allows is a kind.
_MOST_LINES_IN_AN_ORDER = 10

_WITHOUT_A_DIGIT = r"^\D*$"
_DECIMAL_NUMBER = r"^\W*\d*[.,]\d+\W*$"
_TIME = r"\d:\d\d"
_DATE = r"^\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}$"
_DATE_WITH_A_MONTH = (
    r"(?i)^\d{1,2}\W\pL{3,9}\W+\d{2,4}$|^\pL{3,9}\W+\d{1,2}\W+\d{4}$"
)
_WORDS = r"\pL{2} +\pL{2}|@"  # as in a name, a street or an e-mail address
_NO_CODE = "|".join(
    [
        _WITHOUT_A_DIGIT,
        _DECIMAL_NUMBER,
        _TIME,
        _DATE,
        _WORDS,
        _DATE_WITH_A_MONTH,
    ],
)
_DATE_IN_DIGITS = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$"

# The last word of a name says what the column holds: `order_total` is an amount.
_NAMES_NO_ID = re.compile(
    "_(date|datum|fecha|data|day|time|at|on"
    "|amount|total|subtotal|net|netto|gross|brutto|tax|taxed|untaxed|vat|price|cost|value|sum"
    "|discount|fee|betrag|importe|valor|montant|quantity|qty|units|menge|cents"
    "|customer|client|kunde|cliente|(customer|client|first|last|full|billing|buyer)_name)(_\\d+)?$",
)
_WHOLE_NUMBER = r"^-?[0-9]{1,15}$"
# As a correlation. An id says nothing of how much was sold.
_FOLLOWS_THE_AMOUNT = 0.9


def id_columns(rows: pa.Table) -> list[str]:
    """The order id if most rows have one, else the columns of codes that tell many rows apart.

    The likeliest comes first. A date, an amount, a product or a customer's name is
    never one.

    Example:
        Of `receipt` (1001, 1002), `sku` (A1, B7) and `store` (Faro, Faro), only `receipt`.
    """
    if rows["order_id"].null_count * 2 < len(rows):
        return ["order_id"]
    first_rows = rows[:_ROWS_LOOKED_AT]
    ranks = {}
    for name in first_rows.column_names:
        if (
            not name.startswith(TEXT)
            or names.names_a_product(name)
            or _NAMES_NO_ID.search(name)
        ):
            continue
        values = pc.unique(first_rows[name]).drop_null()
        tells_rows_apart = len(values) * _MOST_LINES_IN_AN_ORDER >= len(
            first_rows,
        )
        signs = tells_rows_apart + names.names_an_id(name)
        if (
            signs
            and _are_codes(values)
            and not _holds_dates_or_amounts(first_rows, name)
        ):
            ranks[name] = (-signs, -len(values), name)
    return sorted(ranks, key=ranks.__getitem__)[:_MOST_COLUMNS]


def _are_codes(values: Array) -> bool:
    return (
        len(values) > 0
        and not matches(values[:_VALUES_LOOKED_AT], _NO_CODE).any()
    )


def _holds_dates_or_amounts(rows: pa.Table, column: str) -> bool:
    """Whole numbers may be either, as 20260813 and a net amount in cents are."""
    if names.names_an_id(column):
        return False
    rows = rows.select([column, "amount"]).drop_null()
    if matches(rows[column], _DATE_IN_DIGITS).all():
        return True
    if not matches(rows[column], _WHOLE_NUMBER).all():
        return False
    numbers = rows[column].cast(pa.float64()).to_numpy()
    amounts = rows["amount"].cast(pa.float64()).to_numpy()
    both_vary = np.ptp(numbers) > 0 and np.ptp(amounts) > 0
    return bool(
        both_vary and np.corrcoef(numbers, amounts)[0, 1] > _FOLLOWS_THE_AMOUNT,
    )


def hash_of_ids(ids: Array) -> Array:
    """A hash of each value, which is the same for 1001, 001001 and #1001.

    A blank's is 0.
    """
    bare = pc.ascii_ltrim(pc.ascii_rtrim(ids, " "), " #0")
    return hashed(bare)
