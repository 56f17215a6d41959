"""Decides, once per file, whether the day or the month comes first, and the decimal mark."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date

from fabric_assets.sales.job.contract import Rules
from fabric_assets.sales.job.names import shorten
from fabric_assets.sales.job.values import date_forms as forms
from fabric_assets.sales.job.values.amounts import marks_that_fit, shape_of
from fabric_assets.sales.job.values.text import TYPED, plain

_WEEKDAY = r"^[^\W\d][^\d ]* +"  # in any language


@dataclass
class Evidence:
    """The readings that values allow. Each is kept with one value that shows it."""

    only: dict[str, str] = field(default_factory=dict)
    either: str | None = None

    def add(self, value: str, readings: set[str]) -> None:
        """Notes a value that can be read in these ways."""
        if len(readings) == 1:
            [reading] = readings
            self.only.setdefault(reading, value)
        elif readings:
            self.either = self.either or value

    def doubt(self, question: str, setting: str, how: str) -> str | None:
        """The end of a message, if values contradict each other or one fits both readings."""
        asked = f"does not tell whether {question}"
        if len(self.only) > 1:
            both = " and ".join(
                f"'{shorten(value)}'" for value in self.only.values()
            )
            return (
                f"{asked}: it has both {both}. No one {setting} fits both, so correct"
                " the file."
            )
        if self.either:
            return f"{asked}: '{shorten(self.either)}' fits both. Set {setting}{how}."
        return None


@dataclass
class Clues:
    """What the values seen so far say about one file."""

    own_day: str | None
    dates: Evidence = field(default_factory=Evidence)
    amounts: Evidence = field(default_factory=Evidence)
    # Those that give a value that date.
    orders_of_own_day: set[str] = field(default_factory=set)
    short_year: str | None = None  # a date whose year has two digits

    def see_dates(self, values: Iterable[str]) -> None:
        """Notes what these cells say of the order of day and month."""
        for value in values:
            if re.match(f"{TYPED}|{forms.YEAR}", value):
                continue
            if re.match(forms.SHORT_YEAR_DATE, plain(value).lower()):
                self.short_year = self.short_year or value
            readings = _numeric_date_readings(value)
            is_the_same_both_ways = (
                len(readings) == 2 and len(set(readings.values())) == 1
            )
            if not readings or is_the_same_both_ways:
                continue
            self.dates.add(value, set(readings))
            for order, day in readings.items():
                if str(day) == self.own_day:
                    self.orders_of_own_day.add(order)

    def see_amounts(self, values: Iterable[str]) -> None:
        """Notes what these cells say of the decimal mark."""
        one_of_each_shape = {shape_of(value): value for value in values}
        for value in one_of_each_shape.values():
            marks = marks_that_fit(value)
            # The dot of "kr. 5" is no decimal mark.
            has_mark = re.search(
                "[0-9][.,][0-9]",
                plain(value),
            ) and not value.startswith(TYPED)
            if len(marks) == 1 or has_mark:
                self.amounts.add(value, marks)

    def own_orders(self) -> set[str]:
        """The orders of day and month that the file's values show, or else its own day."""
        return set(self.dates.only) or self.orders_of_own_day


def _numeric_date_readings(value: str) -> dict[str, date]:
    """The date that `01/02/2026` is under each order that gives one."""
    match = re.match(
        forms.NUMERIC_DATE,
        re.sub(_WEEKDAY, "", plain(value).lower()),
    )
    if not match:
        return {}
    first, second, year = map(int, match.groups())
    year = forms.whole_year(year)
    readings = {}
    with suppress(ValueError):
        readings[forms.DAY_FIRST] = date(year, month=second, day=first)
    with suppress(ValueError):
        readings[forms.MONTH_FIRST] = date(year, month=first, day=second)
    return readings


def _sole(options: Iterable[str]) -> str | None:
    options = list(options)
    return options[0] if len(options) == 1 else None


def date_order(
    clues: Clues,
    rules: Rules,
    siblings: Callable[[], Iterable[Clues]],
) -> str | None:
    """Whether the day or the month comes first in a file, or None if nothing tells.

    The setting decides, else the file's values, else its own date, else the same export
    on other days.
    """
    if rules.date_format:
        return forms.order_of_format(rules.date_format)
    orders = clues.own_orders()
    if not orders and clues.dates.either and clues.own_day:
        orders = {
            order for sibling in siblings() for order in sibling.own_orders()
        }
    return _sole(orders)


def decimal_mark(clues: Clues, rules: Rules) -> str | None:
    """A file's decimal mark, by the setting or else by its values."""
    return rules.decimal_mark or _sole(clues.amounts.only)


def unsettled(clues: Clues, order: str | None, rules: Rules) -> str | None:
    """Why the file cannot be read without a guess, or None if it can."""
    if not (rules.date_format or order):
        doubt = clues.dates.doubt(
            "the day or the month comes first",
            "SALES_DATE_FORMAT",
            how=", such as %d/%m/%Y or %m/%d/%Y",
        )
        if doubt:
            return doubt
    if decimal_mark(clues, rules):
        return None
    return clues.amounts.doubt(
        "the decimal mark is a point or a comma",
        "SALES_DECIMAL_MARK",
        how=" to '.' or ','",
    )


def year_may_come_first(
    read: set[str],
    order: str | None,
    wanted: set[str],
) -> bool:
    """Whether dates such as 25-12-01, `read` with the year last, fit better with it first.

    They do if they then lie closer together, or as close and on more of the `wanted`
    days.
    """
    with_year_last = []
    with_year_first = []
    for day in map(date.fromisoformat, read):
        # The three numbers, in the order in which they were written.
        numbers = [day.day, day.month, day.year % 100]
        if order == forms.MONTH_FIRST:
            numbers = [day.month, day.day, day.year % 100]
        with suppress(ValueError):
            with_year_first.append(
                date(2000 + numbers[0], numbers[1], numbers[2]),
            )
            with_year_last.append(day)

    def misfit(days: list[date]) -> tuple[int, int]:
        spread = (max(days) - min(days)).days
        hits = len(wanted.intersection(map(str, days)))
        return spread, -hits

    # A mistyped date or two must not hide the pattern.
    most_can_be_turned = len(with_year_first) * 2 > len(read)
    return most_can_be_turned and misfit(with_year_first) < misfit(
        with_year_last,
    )
