"""Which of a file's columns may hold the order's id, where no setting says so."""

import pyarrow as pa
import pyarrow.compute as pc

from fabric_assets.sales.job import names
from fabric_assets.sales.job.rows import TEXT
from fabric_assets.sales.job.values.text import Array, hashed, matches

_MOST_COLUMNS = 3  # each costs a pass of every rule
_ROWS_LOOKED_AT = 10_000
_VALUES_LOOKED_AT = 20
_MOST_LINES_IN_AN_ORDER = 10  # on average. A column with fewer values than that allows is a kind

_WITHOUT_A_DIGIT = r"^\D*$"
_DECIMAL_NUMBER = r"^\W*\d*[.,]\d+\W*$"
_TIME = r"\d:\d\d"
_DATE = r"^\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}$"
_NO_CODE = f"{_WITHOUT_A_DIGIT}|{_DECIMAL_NUMBER}|{_TIME}|{_DATE}"


def id_columns(rows: pa.Table) -> list[str]:
    """The order id if most rows have one, else the columns of codes that tell many rows apart.

    The likeliest comes first.

    Example:
        Of `receipt` (1001, 1002), `sku` (A1, B7) and `store` (Faro, Faro), only `receipt`.
    """
    if rows["order_id"].null_count * 2 < len(rows):
        return ["order_id"]
    first_rows = rows[:_ROWS_LOOKED_AT]
    ranks = {}
    for name in first_rows.column_names:
        if not name.startswith(TEXT) or names.names_a_product(name):
            continue
        values = pc.unique(first_rows[name]).drop_null()
        tells_rows_apart = len(values) * _MOST_LINES_IN_AN_ORDER >= len(first_rows)
        signs = tells_rows_apart + names.names_an_id(name)
        if signs and _are_codes(values):
            ranks[name] = (-signs, -len(values), name)
    return sorted(ranks, key=ranks.__getitem__)[:_MOST_COLUMNS]


def _are_codes(values: Array) -> bool:
    return len(values) > 0 and not matches(values[:_VALUES_LOOKED_AT], _NO_CODE).any()


def hash_of_ids(ids: Array) -> Array:
    """A hash of each value, which is the same for 1001, 001001 and #1001. A blank's is 0."""
    bare = pc.ascii_ltrim(pc.ascii_rtrim(ids, " "), " #0")
    return hashed(bare)
