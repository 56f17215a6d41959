"""Tells whether a saved reply of an API says that it is an error, or only one page."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from fabric_assets.sales.job.contract import PARTIAL_REPLIES, Refusal, Rules
from fabric_assets.sales.job.names import shorten, snake_case

# Each is matched against the end of a field's name, in snake_case.
_HAS_MORE = (
    r"has_(more|next|previous|prev)(_\w+)?"
    r"|more(_records|_results|_available)?|(is_)?truncated"
)
_IS_COMPLETE = r"done|complete|is_last(_page)?|last_page"
_NEXT_PAGE = (
    r"next(_page)?(_(link|url|uri|href|token|cursor|offset|records_url))?"
    r"|continuation(_token)?"
)
_NUMBER_OF_PAGES = r"total_pages|page_count|num_pages|number_of_pages|pages|last_page"
_NUMBER_OF_RECORDS = r"count|total_(size|records|results|items|entries|elements|rows)"
_IS_ABOUT_PAGES = (  # beside these, `total` counts records
    r"page|limit|offset|per_page|page_size"
)
_ERRORS = r"errors?|fault|error_(message|code|description)"
_OUTCOME = r"status|result|state"
_SUCCESS = r"success|ok"
_FAILED = re.compile(
    r"(?i)error|fail(ed|ure)?|partial|incomplete|timeout|[45][0-9][0-9]"
)
_NOTHING = ("", "0", "null", "none", "false")


def check_reply(fields: Mapping[str, Any], count: int, rules: Rules) -> None:
    """Refuses a reply that does not hold the whole answer.

    `fields` are those beside its list of `count` sales, with nested ones named with
    dots.

    Example:
        {"has_more": true} and {"errors": [{"message": "Throttled"}]} are both refused.
    """
    if PARTIAL_REPLIES in rules.allow:
        return
    for name in _fields_of_errors(fields):
        raise Refusal(
            f"is a reply that tells of an error in '{shorten(name)}', so sales may be"
            " missing. Fetch it again or, if it is whole all the same, set"
            f" SALES_ALLOW={PARTIAL_REPLIES}."
        )
    for name in _fields_of_more_pages(fields, count):
        raise Refusal(
            f"says in '{shorten(name)}' that its {count:,} sale(s) are only a part of"
            " the answer. Fetch every page. If each is saved as a file of the day, set"
            f" SALES_ALLOW={PARTIAL_REPLIES}."
        )


def _fields_of_errors(fields: Mapping[str, Any]) -> Iterator[str]:
    for name, value in fields.items():
        is_in_an_error = any(_is_named(part, _ERRORS) for part in name.split("."))
        is_bad_outcome = _is_named(
            name, f"({_OUTCOME})(_code)?|code"
        ) and _FAILED.fullmatch(str(value))
        is_no_success = _is_named(name, _SUCCESS) and value is False
        if (is_in_an_error and _is_set(value)) or is_bad_outcome or is_no_success:
            yield name


def _fields_of_more_pages(fields: Mapping[str, Any], count: int) -> Iterator[str]:
    counts_records = _NUMBER_OF_RECORDS
    if any(_is_named(name, _IS_ABOUT_PAGES) for name in fields):
        counts_records += "|total"
    for name, value in fields.items():
        number = int(value) if isinstance(value, str) and value.isdecimal() else 0
        counts_other_things = _is_named(
            name, r"(page|error|item|line|customer|unit)s?_count"
        )
        signs = (
            _is_named(name, _HAS_MORE) and value is True,
            _is_named(name, _IS_COMPLETE) and value is False,
            _is_named(name, _NEXT_PAGE) and _is_set(value),
            _is_named(name, _NUMBER_OF_PAGES) and number > 1,
            _is_named(name, counts_records)
            and number > count
            and not counts_other_things,
        )
        if any(signs):
            yield name


def _is_named(name: str, ending: str) -> bool:
    return bool(re.search(f"(^|_)({ending})$", snake_case(name)))


def _is_set(value: Any) -> bool:
    return bool(value) and str(value).lower() not in _NOTHING
