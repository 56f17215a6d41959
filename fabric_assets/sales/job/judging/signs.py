"""Finds a column that says debit or credit beside amounts that have no signs.

The refunds would then be added to the sales. For example:

    order_date,amount,Soll/Haben
    2026-08-13,750.00,H
    2026-08-13,400.00,S
"""

import re

import numpy as np
import pyarrow.compute as pc

from fabric_assets.sales.job.contract import UNSIGNED_AMOUNTS, Problem
from fabric_assets.sales.job.judging import advice
from fabric_assets.sales.job.judging.evidence import DayRows
from fabric_assets.sales.job.names import named_in, shorten
from fabric_assets.sales.job.rejects import one_value
from fabric_assets.sales.job.values.text import Array, flags

_PAIRS_OF_SIDES = [
    {"s", "h"},
    {"d", "c"},
    {"h", "d"},
    {"k", "d"},
    {"c", "db"},
    {"+", "-"},
    {"dr", "cr"},
    {"dbit", "crdt"},
    {"debit", "credit"},
    {"soll", "haben"},
    {"debe", "haber"},
    {"af", "bij"},
    {"débito", "crédito"},
    {"débit", "crédit"},
    {"dare", "avere"},
    {"sale", "refund"},
    {"sale", "return"},
    {"invoice", "credit note"},
]
# These are looked for in a column's snake_case name.
_NAMES_A_SIDE = r"soll|_(s_?h|d_?c|c_?d|dr_?cr|cr_?dr|sign|side|sens|direction)($|_)|it_(or_)?[cd]"
_SAYS_A_SIDE = (
    "(debit|debito|debe|soll|dare)_?(or_|und_|oder_)?(credit|haber|haben|avere)"
    "|credit_?(or_)?debit|_(dr_?cr|cr_?dr|d_c|c_d|s_h|shkzg)($|_)"
    "|^text_(is_)?(debit|credit)(_(note|memo))?_(flag|ind|indicator|marker)$"
    "|^text_is_(debit|credit)(_(note|memo))?$"
)
_NAMES_A_KIND = "typ|kind|_ind|_[hdk]_[hdk]$"
_NAMES_A_CARD = "pay|paid|pag|card|cart|tarjeta|tender|method|funding|zahl"

_ROWS_LOOKED_AT = 100  # to pass quickly over a column of many values
_MOST_SPELLINGS = 5  # among those rows
_MOST_SIDES = 5  # that a message goes through
_MOST_VALUES = 3  # two sides, and one more such as "Memo"


def find(day: DayRows) -> Problem | None:
    """The first such column, with the setting for each side that may be the refunds."""
    if UNSIGNED_AMOUNTS in day.rules.allow:
        return None
    for column in day.text_columns:
        header = day.header_of(column, day.files[0])
        says_so = _says_debit_or_credit(column)
        has_many_values = (
            len(pc.unique(day.rows[column][:_ROWS_LOOKED_AT])) > _MOST_SPELLINGS
        )
        is_dealt_with = named_in(day.rules.sql, [header])
        if is_dealt_with or (has_many_values and not says_so):
            continue
        cells = pc.utf8_lower(pc.utf8_trim(day.rows[column], " .")).fill_null(
            "",
        )
        all_values = set(pc.unique(cells).tolist())
        values = all_values - {""}
        candidates = _sides_among(values, column)
        if says_so and len(all_values) > 1:
            candidates.append(all_values)
        for sides in candidates:
            amounts = {
                side: _amounts_of(day, cells, side)
                for side in sorted(sides)[:_MOST_SIDES]
            }
            if not any(map(_are_mostly_negative, amounts.values())):
                return _problem(day, header, amounts, values)
    return None


def _says_debit_or_credit(column: str) -> bool:
    """Whether its name alone does, as `Debit/Credit ind` and `is_credit` do, and no card's."""
    return bool(
        re.search(_SAYS_A_SIDE, column)
        and not re.search(_NAMES_A_CARD, column),
    )


def _sides_among(values: set[str], column: str) -> list[set[str]]:
    """The pairs of sides that a column's values may stand for.

    Single letters may be zones or grades, and "Debit" and "Credit" kinds of card, so
    for these the column's name counts too.
    """
    if not 0 < len(values) <= _MOST_VALUES:
        return []
    fitting = []
    for sides in _PAIRS_OF_SIDES:
        are_words = len(min(sides)) > 1
        has_both = sides <= values and (
            are_words or re.search(_NAMES_A_KIND, column)
        )
        is_named = values <= sides and re.search(_NAMES_A_SIDE, column)
        if is_named or (has_both and not re.search(_NAMES_A_CARD, column)):
            fitting.append(sides)
    return fitting


def _amounts_of(day: DayRows, cells: Array, side: str) -> Array:
    return day.amounts[flags(pc.equal(cells, side))]


def _are_mostly_negative(amounts: Array) -> bool:
    """Then the amounts have their signs already.

    A few negative ones are only corrections.
    """
    return bool(np.sign(amounts).sum() < 0)


def _problem(
    day: DayRows,
    header: str,
    amounts: dict[str, Array],
    values: set[str],
) -> Problem:
    file = day.name_of(day.files[0])
    sentences = [
        f"{file}: '{shorten(header)}' says debit or credit, and the amounts do not.",
    ]
    for side, own in amounts.items():
        total = day.giving(2 * own.sum(), is_known=day.is_whole)
        others = set(sorted(values - {side})[:_MOST_SIDES])
        has_reversals = (own < 0).any()
        setting = advice.negating(
            header,
            side,
            others,
            has_reversals,
            day.rules,
        )
        shown = f"'{one_value(side).title()}'" if side else "a blank"
        sentences.append(f"If {shown} is a refund{total}, set {setting}.")
    sentences.append(f"If it is no sign, set SALES_ALLOW={UNSIGNED_AMOUNTS}.")
    return Problem(" ".join(sentences))
