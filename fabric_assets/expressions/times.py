"""Timestamps, which are text in the language, with .NET's formats and Windows' zones."""

import calendar
import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from fabric_assets.expressions.values import (
    LONGEST_VALUE_SHOWN,
    ExpressionError,
)

_TICKS_PER_MICROSECOND = 10
_MONTHS = (
    "January February March April May June July August September October November"
    " December"
)
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_TIME = (
    r"(?:[T"
    r" ]\s*(?P<hour>\d\d?):(?P<minute>\d\d?)(?::(?P<second>\d\d?)(?:\.(?P<fraction>\d+))?)?"
    r"\s*(?P<half>[AP]M)?)?\s*(?P<zone>Z|[-+]\d\d(?::?\d\d)?)?"
)
_FORMS = (
    re.compile(
        rf"(?i)(?P<year>\d{{4}})[-/](?P<month>\d\d?)[-/](?P<day>\d\d?){_TIME}",
    ),
    re.compile(
        rf"(?i)(?P<month>\d\d?)[-/](?P<day>\d\d?)[-/](?P<year>\d{{4}}){_TIME}",
    ),
)
# A format of one letter stands for one of these, as the culture en-US has them.
_STANDARD_FORMATS = {
    "o": "yyyy-MM-ddTHH:mm:ss.fffffffK",
    "s": "yyyy-MM-ddTHH:mm:ss",
    "u": "yyyy-MM-dd HH:mm:ssZ",
    "r": "ddd, dd MMM yyyy HH:mm:ss 'GMT'",
    "d": "M/d/yyyy",
    "D": "dddd, MMMM d, yyyy",
    "t": "h:mm tt",
    "T": "h:mm:ss tt",
    "f": "dddd, MMMM d, yyyy h:mm tt",
    "F": "dddd, MMMM d, yyyy h:mm:ss tt",
    "U": "dddd, MMMM d, yyyy h:mm:ss tt",
    "g": "M/d/yyyy h:mm tt",
    "G": "M/d/yyyy h:mm:ss tt",
    "m": "MMMM d",
    "y": "MMMM yyyy",
}
_SPECIFIER = re.compile(r"""'[^']*'|"[^"]*"|\\.|%|K|([yMdhHmsfFtzg])\1*""")
_SECONDS = {
    "second": 1,
    "minute": 60,
    "hour": 3600,
    "day": 86_400,
    "week": 604_800,
}
_DECIMALS = 7  # of a second, in .NET


@dataclass(frozen=True)
class Moment:
    """A timestamp, as .NET holds one."""

    clock: datetime  # without a zone
    is_utc: bool  # else its zone is not said, and it is written without Z
    extra_ticks: int = 0  # .NET keeps one more decimal than Python

    @classmethod
    def of(cls, time: datetime) -> "Moment":
        return cls(time.astimezone(UTC).replace(tzinfo=None), is_utc=True)

    @classmethod
    def parse(cls, text: str) -> "Moment":
        """Parses ISO 8601, or a date with the month first. An offset is converted to UTC."""
        matches = (form.fullmatch(text.strip()) for form in _FORMS)
        parts = next(filter(None, matches), None)
        if parts is None:
            raise ExpressionError(
                f"'{text[:LONGEST_VALUE_SHOWN]}' is not a timestamp",
            )
        names = ("year", "month", "day", "hour", "minute", "second")
        year, month, day, hour, minute, second = (
            int(parts[name] or 0) for name in names
        )
        if parts["half"]:
            hour %= 12
            if parts["half"].upper() == "PM":
                hour += 12
        ticks = int((parts["fraction"] or "").ljust(_DECIMALS, "0")[:_DECIMALS])
        microseconds, extra_ticks = divmod(ticks, _TICKS_PER_MICROSECOND)
        # Python parses an offset only as part of a time.
        offset = (parts["zone"] or "Z").upper()
        zone = datetime.fromisoformat(f"2000-01-01T00:00{offset}").tzinfo
        time = datetime(
            year,
            month,
            day,
            hour,
            minute,
            second,
            microseconds,
            zone,
        )
        return cls(
            cls.of(time).clock,
            is_utc=bool(parts["zone"]),
            extra_ticks=extra_ticks,
        )

    @property
    def ticks(self) -> int:
        microseconds = (self.clock - self.clock.min) // timedelta(
            microseconds=1,
        )
        return microseconds * _TICKS_PER_MICROSECOND + self.extra_ticks

    def plus(self, count: int, unit: str) -> "Moment":
        """Adds a number of units, from seconds to years. A day that a month lacks is its last."""
        unit = unit.lower()
        if unit in _SECONDS:
            return replace(
                self,
                clock=self.clock + timedelta(seconds=count * _SECONDS[unit]),
            )
        if unit not in ("month", "year"):
            raise ExpressionError(f"'{unit}' is no unit of time")
        added_months = count * 12 if unit == "year" else count
        months = self.clock.year * 12 + (self.clock.month - 1) + added_months
        year = months // 12
        month = months % 12 + 1
        day = min(self.clock.day, calendar.monthrange(year, month)[1])
        return replace(self, clock=self.clock.replace(year, month, day))

    def start_of(self, unit: str) -> "Moment":
        """The start of its hour, day or month."""
        clock = self.clock.replace(minute=0, second=0, microsecond=0)
        if unit != "hour":
            clock = clock.replace(hour=0)
        if unit == "month":
            clock = clock.replace(day=1)
        return Moment(clock, self.is_utc)

    def moved(self, source: str, destination: str) -> "Moment":
        """Converts the moment from one Windows time zone to another."""
        source_zone = _zone(source)
        destination_zone = _zone(destination)
        if self.is_utc and source.upper() != "UTC":
            raise ExpressionError(
                f"a timestamp that ends in Z is not in the zone {source}",
            )
        # Of an hour that comes twice, .NET takes the second.
        time = self.clock.replace(tzinfo=source_zone, fold=1).astimezone(
            destination_zone,
        )
        return Moment(
            time.replace(tzinfo=None),
            destination.upper() == "UTC",
            self.extra_ticks,
        )

    def written(self, form: str = "o") -> str:
        """The moment as text in a .NET format, such as `yyyy-MM-dd` or the letter `o`."""
        if len(form) <= 1:
            letter = form or "o"
            if letter in "ORMY":  # these mean the same in either case
                letter = letter.lower()
            if letter not in _STANDARD_FORMATS:
                raise ExpressionError(
                    f"'{form}' is no standard format of a time",
                )
            form = _STANDARD_FORMATS[letter]
        return _SPECIFIER.sub(lambda match: self._part(match[0]), form)

    def _part(self, specifier: str) -> str:
        """The text for one specifier of a .NET format, such as `yyyy` or `MMM`."""
        clock = self.clock
        letter = specifier[0]
        length = len(specifier)
        fraction = f"{clock.microsecond:06}{self.extra_ticks}"
        numbers = {
            "M": clock.month,
            "d": clock.day,
            "H": clock.hour,
            "h": clock.hour % 12 or 12,
            "m": clock.minute,
            "s": clock.second,
        }
        if letter in "Md" and length > 2:
            month = _MONTHS.split()[clock.month - 1]
            day = _DAYS.split()[clock.weekday()]
            name = month if letter == "M" else day
            return name[:3] if length == 3 else name
        if letter in numbers:
            return str(numbers[letter]).zfill(min(length, 2))
        if letter in "fF" and length > len(fraction):
            raise ExpressionError("a time has at most seven decimals")
        others = {
            "y": str(clock.year % 100 if length <= 2 else clock.year).zfill(
                length,
            ),
            "f": fraction[:length],
            "F": fraction[:length].rstrip("0"),
            "t": ("AM" if clock.hour < 12 else "PM")[:length],
            "z": ("+0", "+00", "+00:00")[min(length, 3) - 1],
            "K": "Z" if self.is_utc else "",
            "g": "A.D.",
            "%": "",
            "\\": specifier[1:],
        }
        # Anything else is text in quotes.
        return others.get(letter, specifier[1:-1])


def _zone(windows_name: str) -> ZoneInfo:
    from babel.core import get_global

    zones = {
        name.lower(): zone
        for name, zone in get_global("windows_zone_mapping").items()
    }
    if windows_name.lower() not in zones:
        raise ExpressionError(
            f"'{windows_name}' is not the name of a Windows time zone",
        )
    return ZoneInfo(zones[windows_name.lower()])
