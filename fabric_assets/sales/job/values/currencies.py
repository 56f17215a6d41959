"""Whether the currency signs and codes of a day can all mean one currency."""

from collections.abc import Iterable, Mapping, Sequence

_CODES = """
AED AFN ALL AMD ANG AOA ARS AUD AWG AZN BAM BBD BDT BGN BHD BIF BMD BND BOB BRL BSD BTN BWP BYN BZD
CAD CDF CHF CLP CNY COP CRC CUP CVE CZK DJF DKK DOP DZD EGP ERN ETB EUR FJD FKP GBP GEL GHS GIP GMD
GNF GTQ GYD HKD HNL HRK HTG HUF IDR ILS INR IQD IRR ISK JMD JOD JPY KES KGS KHR KMF KRW KWD KYD KZT
LAK LBP LKR LRD LSL LYD MAD MDL MGA MKD MMK MNT MOP MRU MUR MVR MWK MXN MYR MZN NAD NGN NIO NOK NPR
NZD OMR PAB PEN PGK PHP PKR PLN PYG QAR RMB RON RSD RUB RWF SAR SBD SCR SDG SEK SGD SLE SOS SRD SSP
STN SYP SZL THB TJS TMT TND TOP TRY TTD TWD TZS UAH UGX USD UYU UZS VES VND VUV WST XAF XCD XOF XPF
YER ZAR ZMW ZWG
"""
CURRENCY_CODES = _CODES.split()
# The codes that each sign, in capitals and without a final dot, may stand for.
MEANINGS = {
    "$": "USD CAD AUD NZD SGD HKD TWD MXN ARS CLP COP BRL UYU",
    "£": "GBP EGP",
    "¥": "JPY CNY",
    "US$": "USD",
    "C$": "CAD",
    "CA$": "CAD",
    "A$": "AUD",
    "AU$": "AUD",
    "R$": "BRL",
    "€": "EUR",
    "₹": "INR",
    "₩": "KRW",
    "RS": "INR PKR LKR NPR",
    "KR": "SEK NOK DKK ISK",
    "ZŁ": "PLN",
    "KČ": "CZK",
    "FT": "HUF",
    "FR": "CHF",
    "R": "ZAR",
}
# Codes that are words or names too. A column of nothing else holds products, sizes or
# people.
_WORDS = {
    "ALL",
    "AMD",
    "BAM",
    "BOB",
    "CUP",
    "GEL",
    "MAD",
    "MOP",
    "PEN",
    "RON",
    "SOS",
    "TOP",
}


def meanings(word: str) -> list[str]:
    """The codes that a sign or a code may stand for, the likeliest first.

    Example:
        meanings("kr.") == ["SEK", "NOK", "DKK", "ISK"]
    """
    form = word.upper().replace(".", "")
    return MEANINGS.get(form, form).split()


def conflicting(written: Iterable[str]) -> list[str]:
    """The currencies as written, if no one currency fits them all. Else an empty list.

    Example:
        `$` and `USD` do not conflict, but `$` and `EUR` do.
    """
    written = set(written)
    if len(written) < 2:
        return []
    names = sorted({name for text in written for name in text.split()})
    fitting_all = set.intersection(*(set(meanings(name)) for name in names))
    return [] if fitting_all else names


def _as_known(text: str, names: Mapping[str, str]) -> str:
    """A name that is spelt out becomes its code or sign."""
    return names.get(text.strip().lower(), text.strip())


def are_currencies(values: Iterable[str], names: Mapping[str, str]) -> bool:
    """Whether a column with these distinct values says which currency its row is in."""
    filled = {_as_known(value, names).upper() for value in values} - {
        "",
        "-",
        "--",
        "N/A",
    }
    return all(map(_is_code_or_sign, filled)) and not filled <= _WORDS


def _is_code_or_sign(text: str) -> bool:
    """Letters such as R or FT are too common to count as signs here."""
    return text in CURRENCY_CODES or (text in MEANINGS and not text.isalpha())


def currency_of(
    written: str,
    listed: Sequence[str],
    names: Mapping[str, str],
) -> str | None:
    """The one code that `written` can mean.

    Its parts, such as `$` and `USD`, are on a line each.

    Failing that it is the text as written or, if only `listed` codes may occur, None.
    """
    parts = (_as_known(part, names) for part in written.split("\n"))
    words = [word for part in parts if part != "--" for word in part.split()]
    if not words:
        return listed[0] if len(listed) == 1 else None
    codes = set(listed or CURRENCY_CODES).intersection(*map(meanings, words))
    if len(codes) == 1:
        return codes.pop()
    return None if listed else " ".join(words)
