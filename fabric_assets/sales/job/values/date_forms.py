"""The accepted forms of dates, times and zones, as patterns."""

import re

_NAMES_BY_OFFSET = """
-10 hst, -09 akst, -08 pst akdt, -07 pdt mst, -06 mdt cst, -05 cdt est cot pet, -04 edt ast clt,
-03:30 nst, -03 adt brt art clst, -02:30 ndt, +00 z utc gmt wet, +01 west cet mez bst ist wat,
+02 cest mesz eet ist sast, +03 eest msk ast idt trt eat, +04 gst, +05 pkt, +05:30 ist, +06 bst,
+07 ict wib, +08 cst hkt sgt myt pht awst, +09 jst kst, +09:30 acst, +10 aest, +10:30 acdt,
+11 aedt, +12 nzst, +13 nzdt"""
_OFFSETS = [entry.split() for entry in _NAMES_BY_OFFSET.split(",")]
# Each usual name of a zone, with every offset that it stands for.
ZONES = {
    name: [offset for offset, *its_names in _OFFSETS if name in its_names]
    for _, *names in _OFFSETS
    for name in names
}
DAY_FIRST = "day first"
MONTH_FIRST = "month first"
MONTHS = (
    "jan",
    "feb",
    "mar",
    "apr",
    "may",
    "jun",
    "jul",
    "aug",
    "sep",
    "oct",
    "nov",
    "dec",
)
_MONTH_NAME = (
    "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?"
)
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?"
YEAR = "(?:19|20|21)[0-9]{2}"
_ANY_YEAR = f"{YEAR}|[0-9]{{2}}"
_NUMBER = "[0-9]{1,2}"
_SEP = " ?[-/.] ?"
_WORD_SEP = r"[-/., ]*"
_ORDINAL = "(?:st|nd|rd|th)?"
_OFFSET = "[-+][0-9]{1,2}(?::?[0-9]{2})?"
_HALF = r"([ap])\.? ?m\.?"
# For lower-case text. Groups: hour, minute, second, a or p, zone name, offset.
TIME = re.compile(
    r"(?:(?<=[0-9])t|,? +(?:at +)?(?=[0-9]{1,2}(?::| ?[ap]\.? ?m)))"
    r"([01]?[0-9]|2[0-3])(?::?([0-5][0-9])(?::?([0-6][0-9](?:[.,][0-9]+)?))?)?"
    rf"(?: ?{_HALF})? ?({'|'.join(ZONES)})? ?(?:({_OFFSET})(?: \([^()]*\))?)?$",
)
_WEEKDAYS = "(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?"
_ENGLISH = re.compile(
    f"{_MONTH_NAME}|{_WEEKDAYS}|[apmtz]|[ap]m|at|st|nd|rd|th|utc|gmt",
)


def whole_year(year: int) -> int:
    """A year of two digits lies from 1969 to 2068, as for strptime."""
    if year >= 100:
        return year
    return year + (1900 if year >= 69 else 2000)


def date_words(text: str) -> set[str]:
    """The words in a date that plain English forms do not have."""
    return {
        word
        for word in re.findall(r"[^\W\d_]+", text.lower())
        if not _ENGLISH.fullmatch(word)
    }


NUMERIC_DATE = rf"^(?:{_WEEKDAY},? +)?({_NUMBER}){_SEP}({_NUMBER}){_SEP}({_ANY_YEAR})(?![0-9])"
# Either end could be the year: 25-12-01, 25-Dec-01.
SHORT_YEAR_DATE = (
    rf"^(?:{_WEEKDAY},? +)?[0-9]{{2}}"
    rf"(?:{_SEP}{_NUMBER}{_SEP}|{_WORD_SEP}[^\W\d_]{{3,}}{_WORD_SEP})"
    "[0-9]{2}(?![0-9])"
)


def date_rules(order: str | None) -> list[tuple[str, str]]:
    """Patterns for a date without its time, each with its rewrite to year-month-day."""
    numeric = {
        DAY_FIRST: (NUMERIC_DATE + r"\.?$", r"\3-\2-\1"),
        MONTH_FIRST: (NUMERIC_DATE + r"\.?$", r"\3-\1-\2"),
        None: (
            rf"^0?({_NUMBER}){_SEP}0?\1{_SEP}({_ANY_YEAR})\.?$",
            r"\2-\1-\1",
        ),
    }
    start = f"^(?:{_WEEKDAY},? +)?"
    day = f"({_NUMBER}){_ORDINAL}"
    month = f"({_MONTH_NAME})"
    return [
        numeric[order],
        (
            rf"{start}({YEAR}){_SEP}({_NUMBER}|{_MONTH_NAME}){_SEP}({_NUMBER})\.?$",
            r"\1-\2-\3",
        ),
        (rf"^({YEAR})([0-9]{{2}})([0-9]{{2}})$", r"\1-\2-\3"),
        (
            rf"{start}{day}{_WORD_SEP}{month}{_WORD_SEP}({_ANY_YEAR})$",
            r"\3-\2-\1",
        ),
        (rf"{start}{month}{_WORD_SEP}{day}[-/., ]+({_ANY_YEAR})$", r"\3-\1-\2"),
        (
            rf"^#({_ANY_YEAR})-(\w+)-({_NUMBER})$",
            r"\1-\2-\3",
        ),  # what format_rule writes
    ]


# For a quick look at a cell: could this be a date?
LOOKS_LIKE_DATE = (
    rf"(?i)[0-9]{_SEP}[0-9]{{1,2}}{_SEP}[0-9]|{YEAR}[01][0-9][0-3][0-9]"
    rf"|(?:{_MONTH_NAME}){_WORD_SEP}[0-9]|[0-9][-/. ]+(?:de )?[a-zà-ÿ]{{3,9}}[-/."
    rf" ]+(?:de )?{YEAR}"
)

_DIRECTIVES = {
    "Y": f"(?P<year>{YEAR})",
    "y": "(?P<year>[0-9]{2})",
    "m": "(?P<month>1[0-2]|0?[1-9])",
    **dict.fromkeys("bB", f"(?P<month>{_MONTH_NAME})"),
    "d": "(?P<day>3[01]|[12][0-9]|0?[1-9])",
    **dict.fromkeys("HI", f"(?P<hour>{_NUMBER})"),
    "M": "(?P<minute>[0-9]{2})",
    "S": "(?P<second>[0-9]{2})",
    "f": "(?P<fraction>[0-9]+)",
    "p": r"(?P<half>[ap]\.? ?m\.?)",
    "z": f"(?P<zone>z|{_OFFSET})",
    "Z": f"(?P<zone>[a-z]{{1,4}}(?:{_OFFSET})?)",
    **dict.fromkeys("aA", _WEEKDAY),
}


def format_rule(date_format: str) -> tuple[str, str]:
    """A pattern for a strftime format, with its rewrite to a form that `date_rules` reads."""
    pattern = ""
    for directive, literal in re.findall(r"%[-#]?(.)|(.)", date_format):
        if directive and directive not in _DIRECTIVES:
            known = " ".join(f"%{name}" for name in _DIRECTIVES)
            raise ValueError(f"%{directive} is not supported; use {known}")
        pattern += (
            _DIRECTIVES[directive] if directive else re.escape(literal.lower())
        )
    groups = re.findall(r"\(\?P<(\w+)>", pattern)
    if not {"year", "month", "day"} <= set(groups) or len(groups) != len(
        set(groups),
    ):
        raise ValueError(
            "needs the year, the month and the day once each, such as %d/%m/%Y",
        )
    rewrite = r"#\g<year>-\g<month>-\g<day>"
    if "hour" not in groups:
        return f"^{pattern}(?P<time>[t, ].*)?$", rewrite + r"\g<time>"
    return f"^{pattern}$", rewrite + _time_rewrite(groups)


def _time_rewrite(groups: list[str]) -> str:
    """The time, from those of its parts that a format has."""
    rewrite = r" \g<hour>:"
    rewrite += r"\g<minute>" if "minute" in groups else "00"
    if "second" in groups:
        rewrite += r":\g<second>"
        if "fraction" in groups:
            rewrite += r".\g<fraction>"
    for group in ("half", "zone"):
        if group in groups:
            rewrite += rf"\g<{group}>"
    return rewrite


def order_of_format(date_format: str) -> str | None:
    """What a format says of numeric dates that differ from it only in separators or year."""
    parts = "".join(re.findall("%[-#]?([dmyY])", date_format)).lower()
    return {"dmy": DAY_FIRST, "mdy": MONTH_FIRST}.get(parts)
