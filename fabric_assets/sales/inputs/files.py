"""Which files are a day's input, and whether they have all arrived.

A feed without an input gets made-up files.
"""

import hashlib
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from decimal import Decimal

from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.catalog import DeltaFile
from fabric_assets.lakehouse.days import days_between
from fabric_assets.lakehouse.files import File, Lakehouse
from fabric_assets.lakehouse.patterns import Match, Pattern
from fabric_assets.publish.attempts import StoredFile
from fabric_assets.publish.store import DayInput
from fabric_assets.sales.config import FeedConfig
from fabric_assets.sales.inputs.languages import (
    currency_names,
    month_names,
    weekday_names,
)
from fabric_assets.sales.job.contract import SHARED_ORDER_IDS, InputFile, Rules
from fabric_assets.sales.job.names import grouped, shorten

PATTERN = "Files/sales/{date}.csv"
_STORES = ("Lisboa", "Porto", "Évora", "Faro")
_CENTS = {
    "Coffee, 250 g": 649,
    "Tea": 380,
    "Kettle": 2999,
    "Mug": 850,
    "Grinder": 5400,
}

_SIBLING_DAYS = 31
_MAX_SIBLINGS = 62
_LONGEST_NAME = 200


def sample_csv(day: date) -> bytes:
    """A day of made-up sales, which is the same each time."""
    chance = random.Random(day.toordinal())
    lines = ["order_id,order_date,store,product,quantity,amount,customer"]
    for number in range(chance.randint(180, 260)):
        product = chance.choice(list(_CENTS))
        quantity = chance.choices((1, 2, 3, -1), (70, 20, 8, 2))[0]
        amount = Decimal(quantity * _CENTS[product]).scaleb(-2)
        lines.append(
            f"{day:%y%m%d}-{number:03},{day}"
            f" {chance.randint(8, 20):02}:{chance.randint(0, 59):02},"
            f'{chance.choice(_STORES)},"{product}",{quantity},{amount},'
            f"c{(day.toordinal() + number * number) % 97:02}",
        )
    return "\n".join([*lines, ""]).encode()


@dataclass(frozen=True)
class Inputs:
    """The input of some days, and the nearby days' files that may tell how to read it.

    A day with no files and nothing missing is one on which the shop was closed.
    """

    days: dict[str, DayInput]
    files_of_day: dict[str, list[InputFile]]
    siblings: list[InputFile] = field(default_factory=list)
    is_delta: bool = False  # then which file a row lies in means nothing

    def files(self, days: Sequence[str]) -> list[InputFile]:
        """The files of these days, each once."""
        return list(
            dict.fromkeys(
                file for day in days for file in self.files_of_day[day]
            ),
        )


def complete_rules(rules: Rules, *, is_delta: bool) -> Rules:
    """Adds to the rules what the job cannot work out on Spark.

    That is other languages' words, and that in a Delta table an order's lines may lie in
    any files.
    """
    allow = (
        sorted({*rules.allow, SHARED_ORDER_IDS}) if is_delta else rules.allow
    )
    return replace(
        rules,
        allow=allow,
        month_names=month_names(),
        weekday_names=weekday_names(),
        currency_names=currency_names(),
    )


def input_pattern(settings: FeedConfig) -> Pattern:
    """SALES_INPUT as a pattern, or that of the sample data."""
    if settings.input is None and not settings.uses_sample:
        raise SettingsError(
            "SALES_INPUT: set it on Fabric, such as Files/sales/{date}.csv",
        )
    return Pattern(settings.input or PATTERN)


def without_date(name: str, pattern: str, day: date) -> str:
    """A daily file's name with `{date}` for its day, which names its source."""
    forms = [
        form or "%Y-%m-%d"
        for form in re.findall(r"\{date(?::([^}]*))?\}", pattern)
    ]
    for text in sorted(
        {day.strftime(form) for form in forms},
        key=len,
        reverse=True,
    ):
        name = re.sub(re.escape(text), "{date}", name, flags=re.IGNORECASE)
    return name


def find_inputs(
    settings: FeedConfig,
    lakehouse: Lakehouse,
    days: Sequence[str],
) -> Inputs:
    """Lists the input of these days."""
    pattern = input_pattern(settings)
    offset = timedelta(days=settings.file_day_offset)
    file_dates = {day: date.fromisoformat(day) + offset for day in days}
    if settings.uses_sample:
        _make_up_files(pattern, lakehouse, file_dates)

    first = min(file_dates.values())
    last = max(file_dates.values())
    margin = timedelta(days=_SIBLING_DAYS)
    near = set(
        map(date.fromisoformat, days_between(first - margin, last + margin)),
    )
    matches = sorted(
        pattern.find(lakehouse, near),
        key=lambda match: match.name,
    )
    is_delta = bool(matches) and all(
        isinstance(match.file, DeltaFile) for match in matches
    )

    # Where no day has a file, the path is wrong. That must not pass for closed days.
    may_be_closed = (
        settings.missing_day == "empty"
        and pattern.is_daily
        and bool(matches or next(pattern.find(lakehouse), None))
    )

    def input_files(matches: list[Match]) -> list[InputFile]:
        return [_input_file(match, offset) for match in matches]

    def day_input(matches: list[Match], wanted: str) -> DayInput:
        return DayInput(
            _version_of(matches),
            [_stored_file(match) for match in matches],
            _missing(matches, wanted, settings, may_be_closed),
            holds_many_days=not pattern.is_daily,
        )

    if not pattern.is_daily:
        return Inputs(
            days=dict.fromkeys(days, day_input(matches, pattern.text)),
            files_of_day=dict.fromkeys(days, input_files(matches)),
            is_delta=is_delta,
        )

    by_date = grouped(matches, lambda match: match.day)
    other_dates = near.intersection(by_date) - set(file_dates.values())
    nearest_first = sorted(
        other_dates,
        key=lambda other: (abs(other - last), other),
    )
    siblings = [
        match
        for other in nearest_first
        for match in by_date[other]
        if match.file.size and not match.fault
    ]
    inputs = {}
    files_of_day = {}
    for day, file_date in file_dates.items():
        inputs[day] = day_input(by_date[file_date], pattern.render(file_date))
        files_of_day[day] = input_files(by_date[file_date])
    return Inputs(
        inputs,
        files_of_day,
        input_files(siblings[:_MAX_SIBLINGS]),
        is_delta,
    )


def _make_up_files(
    pattern: Pattern,
    lakehouse: Lakehouse,
    file_dates: dict[str, date],
) -> None:
    """Writes sample data for each of the days that has none yet."""
    present = {match.day for match in pattern.find(lakehouse)}
    for day, file_date in file_dates.items():
        if file_date not in present:
            lakehouse.create(
                pattern.render(file_date),
                sample_csv(date.fromisoformat(day)),
            )


def _input_file(match: Match, offset: timedelta) -> InputFile:
    day = str(match.day - offset) if match.day else None
    column_names, deleted_rows = delta_facts(match.file)
    return InputFile(
        match.uri,
        match.name,
        match.file.size,
        day,
        match.folder_values,
        column_names,
        deleted_rows,
    )


def _stored_file(match: Match) -> StoredFile:
    return StoredFile(
        path=match.name,
        size=match.file.size,
        modified=match.file.modified,
    )


def _version_of(matches: list[Match]) -> str:
    """A hash that changes when any of the files does. Ledgers store it, so its form must stay."""
    facts = [
        (
            match.name,
            match.file.size,
            match.file.modified.timestamp(),
            match.file.etag,
        )
        for match in matches
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _missing(
    matches: list[Match],
    wanted: str,
    settings: FeedConfig,
    may_be_closed: bool,
) -> str | None:
    """Why a day's input is not all there, or None if it is."""
    if not matches:
        if may_be_closed:
            return None
        advice = (
            "Add the file, or check SALES_INPUT, which is absolute or within the"
            " lakehouse."
        )
        if settings.missing_day == "fail" and wanted != settings.input:
            advice += (
                " If closed days have no file, set SALES_MISSING_DAY=empty."
            )
        return f"Input is missing: no file matches {wanted}. {advice}"
    if faults := [match.fault for match in matches if match.fault]:
        return faults[0]
    if empty := [match.name for match in matches if not match.file.size]:
        return (
            f"Input is missing: {shorten(empty[0], _LONGEST_NAME)} is empty (zero bytes). Upload"
            " it again."
        )
    if matches[0].day and len(matches) < settings.min_files:
        return (
            f"Input is missing: {len(matches)} of the {settings.min_files} files that "
            f"SALES_MIN_FILES asks for match {wanted}."
        )
    return None


def delta_facts(file: File) -> tuple[dict[str, str], str | None]:
    """A file's mapped column names and deleted rows, which only a Delta table's can have."""
    if isinstance(file, DeltaFile):
        return dict(file.column_names), file.deleted_rows
    return {}, None
