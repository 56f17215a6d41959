"""The names of months, weekdays and currencies in the reader's languages, from Babel."""

import unicodedata
from collections import defaultdict
from functools import cache
from typing import Any

from fabric_assets.sales.job.values.currencies import CURRENCY_CODES

_LOCALES = ("es", "es_MX", "pt", "pt_PT", "fr", "fr_CA", "de", "de_AT", "it")
_SHORTEST = 3


def _spellings(name: str) -> list[str]:
    """A name in lower case, with and without accents, and without a final dot."""
    name = name.lower().rstrip(".")
    return [
        name,
        unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode(),
    ]


def _names(kind: str) -> list[tuple[int, str]]:
    """Each spelling of each of the `months` or `days`, with its number."""
    from babel import Locale

    calendars: list[Any] = [
        getattr(Locale.parse(name), kind) for name in _LOCALES
    ]
    return [
        (number, spelling)
        for calendar in calendars
        for context in ("format", "stand-alone")
        for width in ("wide", "abbreviated")
        for number, name in calendar[context][width].items()
        for spelling in _spellings(name)
    ]


@cache
def month_names() -> dict[str, int]:
    """Each month's names, with its number.

    Spreadsheets cut names to three letters, so those count too where they tell.
    """
    meanings = defaultdict(set)
    for number, name in _names("months"):
        meanings[name].add(number)
        meanings[name[:_SHORTEST]].add(number)
    return {
        name: min(numbers)
        for name, numbers in sorted(meanings.items())
        if len(numbers) == 1
    }


@cache
def weekday_names() -> list[str]:
    return sorted({name for _, name in _names("days")})


@cache
def currency_names() -> dict[str, str]:
    """Each name in lower case, with its code, or with its sign if several currencies share it."""
    from babel import Locale

    names: dict[str, str] = {}
    for locale in map(Locale.parse, ("en", *_LOCALES)):
        for code in CURRENCY_CODES:
            spelt = [
                locale.currencies.get(code, code),
                *locale._data["currency_names_plural"].get(code, {}).values(),
            ]
            names |= {
                spelling: code
                for name in spelt
                for spelling in _spellings(name)
            }
    short = {
        "$": "dollar dólar dolar",
        "£": "pound libra",
        "GBP": "sterling",
        "JPY": "yen",
        "BRL": "reais real",
        "CHF": "franken",
        "kr": "krone kroner krona kronor",
        "Rs": "rupee",
        "PLN": "zloty",
    }
    names |= {
        word + end: sign
        for sign, words in short.items()
        for word in words.split()
        for end in ("", "s", "es")
    }
    return names | {"pound sterling": "GBP", "pounds sterling": "GBP"}
