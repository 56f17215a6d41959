"""Finds two exports that hold the same orders, even if a status or an amount has changed since.

Two shops may both number their receipts from 1, so shared ids prove nothing. What does
is that the orders with those ids also agree in their times, amounts or customers more
than chance allows.
"""

import re
from collections.abc import Iterator

import numpy as np

from fabric_assets.sales.job.judging.evidence import DayRows
from fabric_assets.sales.job.judging.exports import (
    Pair,
    exports_that_share,
    rows_of_shared_ids,
)
from fabric_assets.sales.job.names import names_an_id
from fabric_assets.sales.job.values.text import (
    Array,
    all_differ,
    chance_of_equal,
    mixed,
)

_FIRST_OF_A_SERIES = r"\D*0*1?\D*"  # such as 1, 0001 or R-1
_NOT_IN_A_NUMBER_OR_TIME = r"[^-+\d\s.,:/TZ]"

# Values agree if this share of them does, and if chance would hardly ever give that.
_LEAST_SHARE_AGREEING = 0.75
_HARDLY_EVER = 1e-3
# A few rows cannot show the chance of two equal values to be lower than these.
_LEAST_CHANCE = 0.25
_LEAST_CHANCE_OF_A_MINUTE = 0.02

_FEW_ORDERS = 2  # so few show nothing of how a column varies
# A column is, if two of its values are equal less often than this.
_VARIED = 0.3
_HARDLY_ANY_SHARED = 0.1  # of a varied column's values
_NEAR_THE_ORDERS_AMOUNT = 0.3  # a fee is not, as a share of it
_ORDERS_FOR_EACH_CORRECTION = 10
_LEAST_ORDERS_IN_A_SERIES = 5


def find(day: DayRows) -> Iterator[Pair]:
    """Each pair of exports that repeat each other, as their rows of the orders that they share."""
    candidates: dict[str | None, Array] = {
        column: day.hashes(column) for column in day.ids
    }
    if day.has_times and day.ids != ["order_id"]:
        # The sales of a minute stand for an order.
        candidates[None] = mixed(day.minutes)
    for column, ids in candidates.items():
        if all_differ(ids):
            continue
        for values in (day.minutes, day.amounts):
            keys = mixed(ids, values) * (ids != 0)
            for pair in exports_that_share(day, ids, keys):
                shared = rows_of_shared_ids(ids, pair)
                if _SharedOrders(day, column, ids, shared).are_the_same():
                    yield shared


class _SharedOrders:
    """The orders whose ids two exports both have.

    Each array has a value for each such order.
    """

    def __init__(
        self,
        day: DayRows,
        id_column: str | None,
        ids: Array,
        pair: Pair,
    ) -> None:
        self._day = day
        self._id_column = id_column
        self._count_of_rows = len(pair[0]) + len(pair[1])
        self._first_rows, self._totals = self._orders_of(ids, pair[0])
        self._other_first_rows, self._other_totals = self._orders_of(
            ids,
            pair[1],
        )
        self._count = len(self._first_rows)
        self._files = day.files[
            [self._first_rows[0], self._other_first_rows[0]]
        ]
        self._count_of_changed = np.count_nonzero(
            self._totals - self._other_totals,
        )

        self._details = dict(self._details_in_both())
        self._differing = {
            name
            for name, (ours, theirs) in self._details.items()
            if np.any(ours != theirs)
        }
        self._word_columns = set(filter(self._holds_words, self._details))
        self._counted_from_one = set(filter(self._starts_at_one, day.ids))

    def _orders_of(self, ids: Array, rows: Array) -> tuple[Array, Array]:
        """Each order's first row and its total, in the order of the ids."""
        _, firsts, order_of_row = np.unique(
            ids[rows],
            return_index=True,
            return_inverse=True,
        )
        return rows[firsts], np.bincount(order_of_row, self._day.amounts[rows])

    def _details_in_both(self) -> Iterator[tuple[str, Pair]]:
        for name in self._day.text_columns:
            if name == self._id_column:
                continue
            ours = self._day.hashes(name)[self._first_rows]
            theirs = self._day.hashes(name)[self._other_first_rows]
            if ours.any() and theirs.any():
                yield name, (ours, theirs)

    def _holds_words(self, column: str) -> bool:
        example = str(self._day.rows[column][self._first_rows[0]])
        return bool(re.search(_NOT_IN_A_NUMBER_OR_TIME, example))

    def _starts_at_one(self, column: str) -> bool:
        """Whether the second export's ids do, as a second shop's receipts would."""
        top_of_file = self._day.spans[self._files[1]].start
        tops = (top_of_file, self._other_first_rows.min())
        values = (str(self._day.rows[column][row]) for row in tops)
        return any(re.fullmatch(_FIRST_OF_A_SERIES, value) for value in values)

    def are_the_same(self) -> bool:
        if self._have_other_customers() or self._are_refunds_or_fees():
            return False
        if self._id_column and self._day.has_times:
            return self._agree_in_their_times()
        is_named_id = self._id_column is not None and names_an_id(
            self._id_column,
        )
        if (
            is_named_id
            and not self._differing
            and self._are_nearly_equal_or_one_series()
        ):
            return True
        compared = [(self._totals, self._other_totals)]
        if is_named_id or not self._differing:
            compared += [self._details[name] for name in self._word_columns]
        return any(_agree(ours, theirs) for ours, theirs in compared)

    def _have_other_customers(self) -> bool:
        """A status moves on between two exports, but a customer does not.

        One such column alone, beside totals that agree, may be a loader's own id.
        """
        identifying = self._word_columns | (
            {*self._day.ids} - self._counted_from_one
        )
        telling = self._differing & identifying
        if self._count <= _FEW_ORDERS:
            return False
        if len(telling) < 2 and _agree(self._totals, self._other_totals):
            return False
        for name in telling:
            ours, theirs = self._details[name]
            is_varied = chance_of_equal(ours) < _VARIED
            if is_varied and np.isin(ours, theirs).mean() < _HARDLY_ANY_SHARED:
                return True
        return False

    def _are_refunds_or_fees(self) -> bool:
        """An order's refund comes under its id too, and further down its file so may its fees."""
        are_other_lines = self._totals * self._other_totals < 0
        if self._differing and self._files[0] == self._files[1]:
            are_near = np.isclose(
                self._totals,
                self._other_totals,
                rtol=_NEAR_THE_ORDERS_AMOUNT,
            )
            are_other_lines |= ~are_near
        return bool(np.mean(are_other_lines) > 1 / 2)

    def _agree_in_their_times(self) -> bool:
        ours = self._day.minutes[self._first_rows]
        theirs = self._day.minutes[self._other_first_rows]
        is_unchanged = not self._count_of_changed and len(self._differing) < 2
        if is_unchanged and (ours == theirs).all():
            return True
        return _agree(ours, theirs, _LEAST_CHANCE_OF_A_MINUTE)

    def _are_nearly_equal_or_one_series(self) -> bool:
        """Two shops would hardly have the very same ids, unless both count from 1."""
        corrections_allowed: float = 0
        if self._count > _FEW_ORDERS:
            corrections_allowed = max(
                1,
                self._count / _ORDERS_FOR_EACH_CORRECTION,
            )
        if self._count_of_changed <= corrections_allowed:
            return True
        share_every_id = (
            self._count_of_rows == np.isin(self._day.files, self._files).sum()
        )
        is_one_series = (
            share_every_id and self._id_column not in self._counted_from_one
        )
        return bool(is_one_series and self._count >= _LEAST_ORDERS_IN_A_SERIES)


def _agree(
    ours: Array,
    theirs: Array,
    least_chance: float = _LEAST_CHANCE,
) -> bool:
    """Whether values are equal, pair by pair, more often than chance allows.

    Example:
        Twenty equal pairs of twenty different amounts do. Twenty pairs of 2.00 do not.
    """
    chance = max(chance_of_equal(ours), least_chance)
    is_equal = ours == theirs
    halfway_from_chance = (1 + chance) / 2
    are_most = is_equal.mean() >= max(
        _LEAST_SHARE_AGREEING,
        halfway_from_chance,
    )
    return bool(are_most and chance ** is_equal.sum() < _HARDLY_EVER)
