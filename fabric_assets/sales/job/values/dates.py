"""Reads dates and times. Python reads each distinct hour, and Arrow adds the rest."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, timedelta, timezone
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from fabric_assets.sales.job import fates
from fabric_assets.sales.job.contract import Rules
from fabric_assets.sales.job.values import date_forms as forms
from fabric_assets.sales.job.values.text import (
    TYPED,
    Array,
    any_true,
    by_value,
    plain,
)

INSTANT = pa.timestamp("us", "UTC")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_HOUR = timedelta(hours=1)
_MICROSECOND = timedelta(microseconds=1)
_LARGEST_OFFSET = timedelta(hours=18)
_END_OF_SMALL_HOURS = 6
_LONGEST_TEXT = 100
_LONGEST_BARE_DATE = len("2026-08-13")
_AFTER_THE_HOUR = (
    r"^(?P<minutes>[0-5][0-9])"
    r"(?::(?P<seconds>[0-5][0-9](?:\.[0-9]+)?))?"
    r"(?P<rest>$|[^:.,0-9].*)"
)


class ParsedTime(NamedTuple):
    """What one cell says. Times are microseconds since 1970."""

    # On the clock of SALES_TIMEZONE; midnight if no time is known.
    wall: int | None = None
    utc: int | None = None
    fault: str | None = None
    # On its own clock, if it has a zone and SALES_TIMEZONE is unset.
    as_written: int | None = None


def _micros(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


def _on_the_wall(moment: datetime) -> int:
    """What the clock shows, whatever its zone, in microseconds since 1970."""
    return _micros(moment.replace(tzinfo=UTC))


class DateReader:
    """Reads the dates of one file. `parse` remembers its answers.

    `order` says whether the day or the month comes first, if that is known.
    """

    def __init__(self, order: str | None, rules: Rules) -> None:
        self._rules = [
            (re.compile(form), rewrite)
            for form, rewrite in forms.date_rules(order)
        ]
        self._format = rules.date_format
        self._months = rules.month_names
        self._zone = ZoneInfo(rules.timezone or "UTC")
        self._is_zone_set = bool(rules.timezone)
        self._month = (
            rf"(?<![^\W\d_])({_any_of(rules.month_names)})(?![^\W\d_])\.?"
        )
        # `mar` is Tuesday only if a day and a month follow.
        day_and_month = (
            rf"[0-9]{{1,2}}(?:[^0-9]{{1,6}}{self._month}|[-/.][0-9]+[-/.])"
        )
        self._weekday = (
            rf"^(?:{_any_of(rules.weekday_names)})\.?,? +(?={day_and_month})"
        )
        self.parse = lru_cache(200_000)(self._parse)

    def _in_english(self, text: str) -> str:
        """Turns `jueves, 13 de agosto de 2026 a las 9:15` into `13 aug 2026 9:15`."""
        text = re.sub(self._weekday, "", text)
        # As in 1er and 1.º.
        text = re.sub(r"^([0-9]{1,2})(?:\.?[º°]|er)", r"\1", text)
        text = re.sub(r" del?(?= )| (?:uhr|h|hs|hrs)\.?(?= |$)", "", text)
        words_before_the_time = (
            r"(?<=[0-9]{2}),? (?:[^\W\d_]+ )+(?=[0-9]{1,2}:)"
        )
        text = re.sub(words_before_the_time, " ", text)
        return re.sub(
            self._month,
            lambda name: forms.MONTHS[self._months[name[1]] - 1],
            text,
        )

    def _day(self, text: str) -> date | None:
        """The date by the first form that fits, or None if none does or there is no such day."""
        for form, rewrite in self._rules:
            if match := form.match(text):
                year, month, day = match.expand(rewrite).split("-")
                try:
                    return date(
                        forms.whole_year(int(year)),
                        _month_number(month),
                        int(day),
                    )
                except ValueError:
                    return None
        return None

    def _parse(self, written: str) -> ParsedTime:
        text = plain(written.removeprefix(TYPED)[:_LONGEST_TEXT]).lower()
        if not forms.date_words(text).issubset(forms.ZONES):
            text = self._in_english(text)
        if self._format and not written.startswith(TYPED):
            pattern, rewrite = forms.format_rule(self._format)
            text = re.sub(pattern, rewrite, text)

        clock = (
            forms.TIME.search(text) if len(text) > _LONGEST_BARE_DATE else None
        )
        day = self._day(text[: clock.start()] if clock else text)
        if day is None:
            return ParsedTime()
        midnight = datetime(day.year, day.month, day.day, tzinfo=self._zone)
        if clock is None:
            return ParsedTime(wall=_on_the_wall(midnight))

        hour, minute, second, half_of_day, zone_name, offset = clock.groups()
        local = midnight + _time_of_day(hour, minute, second, half_of_day)
        if offset:
            return self._moved(local, [offset])
        if zone_name:
            return self._moved(local, forms.ZONES[zone_name])
        return ParsedTime(wall=_on_the_wall(local), utc=_micros(local))

    def _moved(self, local: datetime, offsets: Sequence[str]) -> ParsedTime:
        """Moves a time into our own zone, from the offset that its zone stands for.

        A name with several meanings, such as CST, has the one within an hour of our own
        zone. Failing that the time is unknown, and so is the day unless all meanings
        agree on it.
        """
        shifts = [_shift_of(offset) for offset in offsets]
        if any(abs(shift) > _LARGEST_OFFSET for shift in shifts):
            return ParsedTime()
        meanings = [local.replace(tzinfo=timezone(shift)) for shift in shifts]
        as_written = None if self._is_zone_set else _on_the_wall(local)

        nearest = min(meanings, key=lambda meaning: abs(meaning - local))
        if len(meanings) == 1 or abs(nearest - local) <= _HOUR:
            wall = _on_the_wall(nearest.astimezone(self._zone))
            return ParsedTime(wall, _micros(nearest), as_written=as_written)

        # `local` stands for its whole hour, so both ends of that hour must agree.
        midnights = set()
        for meaning in meanings:
            for minute in (0, 59):
                here = meaning.replace(minute=minute).astimezone(self._zone)
                midnights.add(here.replace(hour=0, minute=0, fold=0))
        if len(midnights) > 1:
            return ParsedTime(fault=fates.UNCLEAR_ZONE)
        return ParsedTime(_on_the_wall(midnights.pop()), as_written=as_written)


def _any_of(names: Iterable[str]) -> str:
    """A pattern that tries the longest name first.

    With no names, it matches nothing.
    """
    longest_first = sorted(names, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"


def _month_number(month: str) -> int:
    return int(month) if month.isdigit() else forms.MONTHS.index(month[:3]) + 1


def _time_of_day(
    hour: str,
    minute: str | None,
    second: str | None,
    half_of_day: str | None,
) -> timedelta:
    """`half_of_day` is the a of AM, or the p of PM."""
    hours = int(hour)
    if half_of_day:
        hours = hours % 12 + (12 if half_of_day == "p" else 0)
    seconds = float((second or "0").replace(",", "."))
    if seconds >= 60:
        seconds = 59  # a leap second stays in its minute
    return timedelta(hours=hours, seconds=60 * int(minute or 0) + seconds)


def _shift_of(offset: str) -> timedelta:
    """Reads `+5`, `-0400` or `+05:30`."""
    [(hours, minutes)] = re.findall("([0-9]{1,2}?):?([0-9]{2})?$", offset)
    shift = timedelta(hours=int(hours), minutes=int(minutes or 0))
    return -shift if offset.startswith("-") else shift


@lru_cache(20)
def _reader(order: str | None, rules: Rules) -> DateReader:
    return DateReader(order, rules)


def read_dates(text: Array, order: str | None, rules: Rules) -> list[Array]:
    """Reads a column of dates, and gives four columns.

    They are each cell's date, its time in UTC, what is wrong with its zone, and whether
    it lies in the small hours.
    """
    coded = pc.dictionary_encode(text.fill_null(""))
    hours, past_the_hour = _whole_hours(coded.dictionary)
    parse = _reader(order, rules).parse
    wall, utc, fault, as_written = by_value(
        hours,
        parse,
        pa.int64(),
        pa.int64(),
        pa.string(),
        pa.int64(),
    )
    wall = pc.add(wall, past_the_hour).cast(pa.timestamp("us"))
    as_written = pc.add(as_written, past_the_hour).cast(pa.timestamp("us"))
    time = pc.add(utc, past_the_hour).cast(INSTANT)
    day = wall.cast(pa.date32())

    is_moved = pc.not_equal(day, as_written.cast(pa.date32())).fill_null(False)
    fault = pc.if_else(is_moved, fates.MOVED_BY_OFFSET, fault)

    is_after_midnight = pc.not_equal(wall, day.cast(wall.type))
    is_early = pc.and_(
        pc.less(pc.hour(wall), _END_OF_SMALL_HOURS),
        is_after_midnight,
    )
    if not any_true(is_early):
        # A column of nulls costs nothing to group by.
        is_early = pa.nulls(len(day), pa.bool_())
    return [
        column.take(coded.indices) for column in (day, time, fault, is_early)
    ]


def _whole_hours(values: Array) -> tuple[Array, Array]:
    """Splits times into their whole hours, which are few, and the microseconds past those.

    Example:
        `3:05:09 PM` gives `3:00:00 PM`, and five minutes and nine seconds.
    """
    # With a colon added, every value splits in two at its first one.
    with_colon = pc.binary_join_element_wise(values, "", ":")
    halves = pc.split_pattern(with_colon, ":", max_splits=1)
    before_colon = pc.list_element(halves, 0)
    starts = pc.dictionary_encode(before_colon)
    ends = pc.dictionary_encode(pc.list_element(halves, 1))

    without_added_colon = pc.utf8_slice_codeunits(ends.dictionary, 0, -1)
    minutes, seconds, rest = pc.extract_regex(
        without_added_colon,
        _AFTER_THE_HOUR,
    ).flatten()
    past_the_hour = _in_microseconds(minutes, seconds).take(ends.indices)

    # The form stays as it is, so that it still fits SALES_DATE_FORMAT.
    precision = pc.min_element_wise(pc.divide(pc.binary_length(seconds), 2), 2)
    zero_seconds = pc.choose(precision, "", ":00", ":00.0")
    ending = pc.binary_join_element_wise(":00", zero_seconds, rest, "").take(
        ends.indices,
    )
    hours = pc.binary_join_element_wise(before_colon, ending, "")

    # Where no hour stands before the first colon, it is that of an offset.
    follows_an_hour = pc.match_substring_regex(
        starts.dictionary,
        "(^|[ Tt,])[0-9]{1,2}$",
    )
    is_split = pc.and_(
        follows_an_hour.take(starts.indices),
        past_the_hour.is_valid(),
    )
    return pc.if_else(is_split, hours, values), pc.if_else(
        is_split,
        past_the_hour,
        0,
    )


def _in_microseconds(minutes: Array, seconds: Array) -> Array:
    """Of two columns of text. The seconds may be empty, or have a fraction."""
    seconds = pc.binary_join_element_wise("0", seconds, "").cast(pa.float64())
    total = pc.add(pc.multiply(minutes.cast(pa.float64()), 60), seconds)
    # A little is added, since a float may lie just below the whole microsecond.
    return pc.floor(pc.add(pc.multiply(total, 1e6), 1e-3)).cast(pa.int64())
