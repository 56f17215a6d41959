"""Tells whether a saved reply of an API says that it is an error, or only one page."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from fabric_assets.sales.job.contract import PARTIAL_REPLIES, Refusal, Rules
from fabric_assets.sales.job.names import shorten, snake_case
from fabric_assets.sales.job.values.date_forms import LOOKS_LIKE_DATE

# Of one JSON object, with nested ones named with dots.
Fields = Mapping[str, Any]

# Each is matched against the end of a field's name, in snake_case.
_HAS_MORE = r"has_(more|next)(_\w+)?|more(_records|_results|_available)?"
_IS_PARTIAL = r"has_(previous|prev)(_\w+)?|(is_)?truncated|timed_out"
_IS_COMPLETE = r"done|complete|is_last(_page)?|last_page"
_NEXT_PAGE = (
    r"next(_page)?(_(link|url|uri|href|token|cursor|offset|after|records_url))?"
    r"|continuation(_token)?|cursor|last_evaluated_key(_\w+)?"
)
_NUMBER_OF_PAGES = (
    r"total_pages|page_count|num_pages|number_of_pages|pages|last_page"
)
_NUMBER_OF_RECORDS = (
    r"(total|odata|records?|results?|rows?|orders?|sales)_count|records_total|nhits"
    r"|total_(size|records|results|items|entries|elements|rows)"
)
# Beside one of these, `total` counts records and is no amount.
_IS_ABOUT_PAGES = r"page|limit|offset|per_page|page_size"
_ERRORS = r"errors?|fault|error_(message|code|description)"
_OUTCOME = r"(status|result|state)(_code)?|code"
_SUCCESS = r"success|ok"

_FAILED = re.compile(
    r"(?i)error|fail(ed|ure)?|partial|incomplete|timeout|[45][0-9][0-9]",
)
_NOTHING = ("", "0", "null", "none", "false", "ok", "success", "no error")
_WITH_DECIMALS = re.compile(r"\W*[0-9][0-9., ]*[.,][0-9]{1,2}\W*")
_RECORDS_LOOKED_AT = 100


def check_for_errors(
    fields: Fields,
    rules: Rules,
    line: int | None = None,
) -> None:
    """Refuses a reply, or a record that is no sale, if it tells of an error.

    Example:
        {"errors": [{"message": "Throttled"}]}
    """
    if PARTIAL_REPLIES in rules.allow:
        return
    for name in _fields_of_errors(fields):
        raise Refusal(
            f"is a reply that tells of an error in '{shorten(name)}', so sales may be "
            "missing. Fetch it again or, if it is whole all the same, set "
            f"SALES_ALLOW={PARTIAL_REPLIES}.",
            line,
        )


def check_reply(fields: Fields, count: int, rules: Rules) -> None:
    """Refuses a reply whose list of `count` sales is not the whole answer.

    `fields` are those beside that list.

    Example:
        {"has_more": true}, or a second list of dated amounts.
    """
    check_for_errors(fields, rules)
    if PARTIAL_REPLIES in rules.allow:
        return
    for name in _fields_of_more_pages(fields, count):
        raise Refusal(
            f"says in '{shorten(name)}' that its {count:,} sale(s) are only a part of "
            "the answer. Fetch every page. If each is saved as a file of the day, set "
            f"SALES_ALLOW={PARTIAL_REPLIES}.",
        )
    for name, value in fields.items():
        if isinstance(value, list) and any(
            map(_has_a_dated_amount, value[:_RECORDS_LOOKED_AT]),
        ):
            raise Refusal(
                f"has dates and amounts in a second list, '{shorten(name)}', which would "
                "be left out. If those are sales or refunds, save them as a file of "
                "their own, with the same fields. If not, set "
                f"SALES_ALLOW={PARTIAL_REPLIES}.",
            )


def _has_a_dated_amount(record: Any) -> bool:
    if not isinstance(record, dict):
        return False
    texts = [value for value in record.values() if isinstance(value, str)]
    dates = [text for text in texts if re.search(LOOKS_LIKE_DATE, text)]
    others = (text for text in texts if text not in dates)
    return bool(dates) and any(map(_WITH_DECIMALS.fullmatch, others))


def _fields_of_errors(fields: Fields) -> Iterator[str]:
    for name, value in fields.items():
        is_in_an_error = any(
            _is_named(part, _ERRORS) for part in name.split(".")
        )
        signs = (
            is_in_an_error and _is_set(value),
            _is_named(name, _OUTCOME) and _FAILED.fullmatch(str(value)),
            _is_named(name, _SUCCESS) and value is False,
        )
        if any(signs):
            yield name


def _fields_of_more_pages(fields: Fields, count: int) -> Iterator[str]:
    # Some APIs give a cursor on their last page too, and say beside it that it is.
    is_last_page = any(
        _is_named(name, _HAS_MORE) and value is False
        for name, value in fields.items()
    )
    is_about_pages = any(_is_named(name, _IS_ABOUT_PAGES) for name in fields)
    for name, value in fields.items():
        number = (
            int(value) if isinstance(value, str) and value.isdecimal() else 0
        )
        counts_records = (
            name.rpartition(".")[2].lower() == "count"
            or _is_named(name, _NUMBER_OF_RECORDS)
            or (is_about_pages and _is_named(name, "total"))
        )
        signs = (
            _is_named(name, f"{_HAS_MORE}|{_IS_PARTIAL}") and value is True,
            _is_named(name, _IS_COMPLETE) and value is False,
            _leads_to_next_page(name, value) and not is_last_page,
            _is_named(name, _NUMBER_OF_PAGES) and number > 1,
            counts_records and number > count,
        )
        if any(signs):
            yield name


def _leads_to_next_page(name: str, value: Any) -> bool:
    """Whether a field is a link or a token by which to fetch more."""
    if isinstance(value, list):
        return any(
            isinstance(link, dict) and link.get("rel") == "next"
            for link in value
        )
    is_a_token = _is_named(name, "offset") and not str(value).isdecimal()
    return _is_set(value) and (is_a_token or _is_named(name, _NEXT_PAGE))


def _is_named(name: str, ending: str) -> bool:
    return bool(re.search(f"(^|_)({ending})$", snake_case(name)))


def _is_set(value: Any) -> bool:
    return bool(value) and str(value).lower() not in _NOTHING
