"""Which files are a day's input, and whether they have all arrived.

Without any, made-up ones.
"""

import hashlib
import random
import re
from collections import defaultdict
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
from fabric_assets.sales.job.names import shorten

PATTERN = "Files/sales/{date}.csv"
_STORES = ("Lisboa", "Porto", "Évora", "Faro")
_CENTS = {"Coffee, 250 g": 649, "Tea": 380, "Kettle": 2999, "Mug": 850, "Grinder": 5400}

_SIBLING_DAYS = 31
_MAX_SIBLINGS = 62


def sample_csv(day: date) -> bytes:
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
            f"c{(day.toordinal() + number * number) % 97:02}"
        )
    return "\n".join([*lines, ""]).encode()


@dataclass(frozen=True)
class Inputs:
    """A day with no files and nothing missing is one on which the shop was closed."""

    days: dict[str, DayInput]
    files_of_day: dict[str, list[InputFile]]
    siblings: list[InputFile] = field(default_factory=list)
    is_delta: bool = False  # then which file a row lies in means nothing

    def files(self, days: Sequence[str]) -> list[InputFile]:
        return list(
            dict.fromkeys(file for day in days for file in self.files_of_day[day])
        )


def complete_rules(rules: Rules, *, is_delta: bool) -> Rules:
    """Adds other languages' words.

    In a Delta table, an order's lines may lie in any files.
    """
    allow = sorted({*rules.allow, SHARED_ORDER_IDS}) if is_delta else rules.allow
    return replace(
        rules,
        allow=allow,
        month_names=month_names(),
        weekday_names=weekday_names(),
        currency_names=currency_names(),
    )


def input_pattern(settings: FeedConfig) -> Pattern:
    if settings.input is None and not settings.uses_sample:
        raise SettingsError(
            "SALES_INPUT: set it on Fabric, such as Files/sales/{date}.csv"
        )
    return Pattern(settings.input or PATTERN)


def without_date(name: str, pattern: str, day: date) -> str:
    """A daily file's name with `{date}` for its day, which makes it the name of its
    source.
    """
    forms = [
        form or "%Y-%m-%d" for form in re.findall(r"\{date(?::([^}]*))?\}", pattern)
    ]
    for text in sorted({day.strftime(form) for form in forms}, key=len, reverse=True):
        name = re.sub(re.escape(text), "{date}", name, flags=re.IGNORECASE)
    return name


def find_inputs(
    settings: FeedConfig, lakehouse: Lakehouse, days: Sequence[str]
) -> Inputs:
    pattern = input_pattern(settings)
    offset = timedelta(settings.file_day_offset)
    named = {day: date.fromisoformat(day) + offset for day in days}
    if settings.uses_sample:
        have = {match.day for match in pattern.find(lakehouse)}
        for day, name in named.items():
            if name not in have:
                lakehouse.create(
                    pattern.render(name), sample_csv(date.fromisoformat(day))
                )

    first = min(named.values())
    last = max(named.values())
    margin = timedelta(_SIBLING_DAYS)
    near = set(map(date.fromisoformat, days_between(first - margin, last + margin)))
    matches = sorted(pattern.find(lakehouse, near), key=lambda match: match.name)

    def to_file(match: Match) -> InputFile:
        return InputFile(
            match.uri,
            match.name,
            match.file.size,
            str(match.day - offset) if match.day else None,
            match.folder_values,
            *delta_facts(match.file),
        )

    def describe(found: list[Match], wanted: str) -> DayInput:
        facts = [
            (m.name, m.file.size, m.file.modified.timestamp(), m.file.etag)
            for m in found
        ]
        return DayInput(
            hashlib.sha256(repr(facts).encode()).hexdigest()[:16],
            [
                StoredFile(path=m.name, size=m.file.size, modified=m.file.modified)
                for m in found
            ],
            _missing(found, wanted, settings, may_be_closed),
            holds_many_days=not pattern.is_daily,
        )

    # Where no day has a file, the path is wrong; that must not pass for closed days.
    may_be_closed = (
        settings.missing_day == "empty"
        and pattern.is_daily
        and bool(matches or next(pattern.find(lakehouse), None))
    )
    is_delta = bool(matches) and all(
        isinstance(match.file, DeltaFile) for match in matches
    )
    if not pattern.is_daily:
        files = list(map(to_file, matches))
        return Inputs(
            dict.fromkeys(days, describe(matches, pattern.text)),
            dict.fromkeys(days, files),
            is_delta=is_delta,
        )
    by_day = defaultdict(list)
    for match in matches:
        by_day[match.day].append(match)
    others = sorted(
        near.intersection(by_day) - set(named.values()),
        key=lambda d: (abs(d - last), d),
    )
    siblings = [
        to_file(m) for day in others for m in by_day[day] if m.file.size and not m.fault
    ]
    return Inputs(
        {
            day: describe(by_day[name], pattern.render(name))
            for day, name in named.items()
        },
        {day: list(map(to_file, by_day[name])) for day, name in named.items()},
        siblings[:_MAX_SIBLINGS],
        is_delta,
    )


def _missing(
    found: list[Match], wanted: str, settings: FeedConfig, may_be_closed: bool
) -> str | None:
    if not found:
        if may_be_closed:
            return None
        advice = (
            "Add the file, or check SALES_INPUT, which is absolute or within the"
            " lakehouse."
        )
        if settings.missing_day == "fail" and wanted != settings.input:
            advice += " If closed days have no file, set SALES_MISSING_DAY=empty."
        return f"Input is missing: no file matches {wanted}. {advice}"
    if faults := [match.fault for match in found if match.fault]:
        return faults[0]
    if empty := [match.name for match in found if not match.file.size]:
        return (
            f"Input is missing: {shorten(empty[0], 200)} is empty (zero bytes). Upload"
            " it again."
        )
    if found[0].day and len(found) < settings.min_files:
        return (
            f"Input is missing: {len(found)} of the {settings.min_files} files that "
            f"SALES_MIN_FILES asks for match {wanted}."
        )
    return None


def delta_facts(file: File) -> tuple[dict[str, str], str | None]:
    return (
        (dict(file.column_names), file.deleted_rows)
        if isinstance(file, DeltaFile)
        else ({}, None)
    )
