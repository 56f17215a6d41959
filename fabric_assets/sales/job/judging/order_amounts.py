"""Finds a file that has the whole order's amount on each of the order's lines.

Adding the lines would then count an order several times. For example:

    receipt,product,amount
    1001,Teapot,96.30
    1001,Cup,96.30

One such order may be chance, so the evidence is counted in bits, and days of one export
add up.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from fabric_assets.sales.job.contract import Problem
from fabric_assets.sales.job.judging.evidence import DayRows
from fabric_assets.sales.job.names import names_an_id, shorten
from fabric_assets.sales.job.rejects import one_value
from fabric_assets.sales.job.values.amounts import (
    CENT,
    in_millionths,
    money,
    read_amounts,
)
from fabric_assets.sales.job.values.text import Array, all_differ, flat, mixed

SURE_BITS = 5.6  # a chance of 1 in 50

_NAMES_A_PERSON = (
    "customer|client|kunde|member|user|buyer|cashier|employee|phone|zip|post"
)
_NAMES_A_PRICE = "^(?!.*(total|order)).*(price|prec[io]|prix|preis|prezzo)"
_LOOKS_LIKE_A_NUMBER = r"\D{0,4}[0-9][0-9.,' ]*\D{0,4}"

# An export is one way or the other, so few orders may have amounts that differ by line.
_REPEATING_FOR_EACH_EXCEPTION = 9
# That two lines cost the same, however rare their amount is that day.
_LEAST_CHANCE = 0.01
_CHANCE_WITH_PROOF = 1e-9  # once other columns are seen to add up to the amount
_MOST_COLUMNS_MULTIPLIED = 10
_MILLIONTHS = 1e6


@dataclass(frozen=True)
class Finding:
    """How far a day shows that its amounts are whole orders'.

    Negative bits speak against it.
    """

    bits: float = 0
    problem: Problem | None = None


def find(day: DayRows) -> Finding:
    """By the first of the day's possible ids that says anything either way."""
    is_settled = day.rules.amount_per or len(day.rules.amount_columns) > 1
    if is_settled:
        return Finding()
    for column in _advisable_ids(day):
        finding = _by_id(day, column)
        if finding.bits:
            return finding
    return Finding()


def _advisable_ids(day: DayRows) -> list[str]:
    """The message names the column, so it must be no customer's, and none beside a better one."""
    columns = [
        column for column in day.ids if not re.search(_NAMES_A_PERSON, column)
    ]
    return list(filter(names_an_id, columns)) or columns


class _Orders:
    """A day's lines, grouped by file, id and minute.

    Each array has a value for each order.
    """

    def __init__(self, rows: Array, keys: Array) -> None:
        _, first_lines, self._order_of_line, self.sizes = np.unique(
            keys,
            return_index=True,
            return_inverse=True,
            return_counts=True,
        )
        self._rows = rows
        self.first_rows = rows[first_lines]

    def rows_of(self, order: int) -> Array:
        return self._rows[self._order_of_line == order]

    def sum_of(self, values: Array) -> Array:
        """`values` has one for each row of the day."""
        return np.bincount(self._order_of_line, values[self._rows])

    def spread_of(self, values: Array) -> Array:
        """How far an order's lines are from its first, which is 0 if they all have one value."""
        of_first_line = values[self.first_rows][self._order_of_line]
        return np.bincount(
            self._order_of_line,
            np.abs(values[self._rows] - of_first_line),
        )


def _by_id(day: DayRows, column: str) -> Finding:
    # A refund under the order's id says nothing either way, nor does a free order.
    rows = np.flatnonzero((day.hashes(column) != 0) & (day.amounts > 0))
    keys = mixed(day.files, day.hashes(column), day.minutes)[rows]
    if all_differ(keys):
        return Finding()
    orders = _Orders(rows, keys)
    if not _may_be_the_id(day, column, keys, len(orders.sizes)):
        return Finding()

    has_line_amounts = orders.spread_of(day.amounts) > 0
    exceptions = has_line_amounts.sum()
    is_worth_a_closer_look = 2 * exceptions < np.sum(orders.sizes > 1)
    numbers = dict(_number_columns(day)) if is_worth_a_closer_look else {}
    repeats_amount = (
        _have_different_lines(day, orders, numbers) & ~has_line_amounts
    )
    if repeats_amount.sum() <= _REPEATING_FOR_EACH_EXCEPTION * exceptions:
        return Finding(-SURE_BITS * exceptions)

    amounts = day.amounts[orders.first_rows]
    chances = _chances_of_equal_lines(amounts)[repeats_amount]
    if _lines_add_up(orders, numbers, amounts, repeats_amount):
        chances[:] = _CHANCE_WITH_PROOF
    elif _lines_have_one_price(orders, numbers, repeats_amount):
        return Finding()
    problem = _problem(
        day,
        column,
        orders,
        repeats_amount,
        is_exact=not exceptions,
    )
    return Finding(-np.log2(chances).sum(), problem)


def _may_be_the_id(
    day: DayRows,
    column: str,
    keys: Array,
    count_of_orders: int,
) -> bool:
    """A guess at the id needs a fitting name, or lines that have one time or stand together."""
    stand_together = np.count_nonzero(np.diff(keys)) < count_of_orders
    return bool(day.has_times or names_an_id(column) or stand_together)


def _have_different_lines(
    day: DayRows,
    orders: _Orders,
    numbers: dict[str, Array],
) -> Array:
    """Lines that are equal are equal sales, even if a column numbers them 1, 2, 3."""
    spread_of_a_counter = orders.sizes * (orders.sizes - 1) / 2
    counters = {
        name
        for name, values in numbers.items()
        if np.all(orders.spread_of(values) == spread_of_a_counter)
    }
    return orders.spread_of(day.details({*day.text_columns} - counters)) > 0


def _chances_of_equal_lines(amounts: Array) -> Array:
    """For each order, that another line has its amount by chance: the share of others that do."""
    _, kinds, counts = np.unique(
        amounts,
        return_inverse=True,
        return_counts=True,
    )
    other_orders = max(len(amounts) - 1, 1)
    return np.maximum((counts[kinds] - 1) / other_orders, _LEAST_CHANCE)


def _lines_add_up(
    orders: _Orders,
    numbers: dict[str, Array],
    amounts: Array,
    which: Array,
) -> bool:
    """Whether a column of the lines, or a quantity times a price, sums to most orders' amounts."""
    columns = list(numbers.values())
    products = (
        a * b for a, b in combinations(columns[:_MOST_COLUMNS_MULTIPLIED], 2)
    )
    for line_values in (*columns, *products):
        fits = np.abs(orders.sum_of(line_values) * _MILLIONTHS - amounts) < CENT
        if np.mean(fits[which]) > 1 / 2:
            return True
    return False


def _lines_have_one_price(
    orders: _Orders,
    numbers: dict[str, Array],
    which: Array,
) -> bool:
    """Then they rightly have one amount."""
    return any(
        re.search(_NAMES_A_PRICE, name)
        and not orders.spread_of(values)[which].any()
        for name, values in numbers.items()
    )


def _number_columns(day: DayRows) -> Iterator[tuple[str, Array]]:
    """Each text column that holds only numbers, with their values."""
    for name in day.text_columns:
        cells = flat(day.rows[name])
        if not re.fullmatch(_LOOKS_LIKE_A_NUMBER, cells[0].as_py() or "0"):
            continue
        for decimal_mark in ".,":
            numbers, _ = read_amounts(cells, decimal_mark)
            if numbers.null_count == cells.null_count:
                yield name, in_millionths(numbers) / _MILLIONTHS
                break


def _problem(
    day: DayRows,
    column: str,
    orders: _Orders,
    repeats_amount: Array,
    *,
    is_exact: bool,
) -> Problem:
    first_line, second_line = orders.rows_of(np.flatnonzero(repeats_amount)[0])[
        :2
    ]
    file = day.files[first_line]
    order = one_value(day.rows[column][int(first_line)].as_py())
    setting = "SALES_AMOUNT_PER=order"
    if not day.rules.order_id_columns:
        setting += (
            f" and SALES_ORDER_ID_COLUMN={shorten(day.header_of(column, file))}"
        )
    surplus = (day.amounts[orders.first_rows] * (orders.sizes - 1)).sum()
    counted_once = day.giving(surplus, is_known=day.is_whole and is_exact)
    return Problem(
        f"{day.name_of(file)} has the same amount on each line of an order, such as"
        f" {money(day.amounts[first_line])} on lines {day.line_of(first_line)} and"
        f" {day.line_of(second_line)} of '{order}'. If it is the order's total, set"
        f" {setting} to count it once{counted_once}. Where other shops or refunds use"
        " the same ids, name what tells them apart too, as in shop,receipt. If each"
        f" line has an amount of its own{day.giving()}, set SALES_AMOUNT_PER=line.",
    )
