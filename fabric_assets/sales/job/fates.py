"""What can become of a record other than being accepted, and how each is explained."""

import codecs

MAX_LINE_BYTES = 1 << 20
MAX_RECORD_LINES = 1000
# Stands in a workbook's copy for an amount that is merged down several rows.
MERGED_AMOUNT = "#merged with the cell above"

NOT_SALES = BLANK, FILTERED = "blank", "filtered"
# A piece of a file was cut inside quotes, so it is read again together with the next.
CUT_IN_QUOTES = "cut_in_quotes"
# Rejects
DATE = "date"
AMOUNT = "amount"
CURRENCY = "currency"
DISAGREE = "disagree"
STRAY_QUOTE = "stray_quote"
EXTRA_FIELDS = "extra_fields"
FEW_FIELDS = "few_fields"
ORDER_DISAGREES = "order_disagrees"
ORDER_WITHOUT_AMOUNT = "order_without_amount"
# These fail their day, however many rejects are allowed.
FILTER_FAILED = "filter_failed"
FILTER_UNDECIDED = "filter_undecided"
# These refuse the whole file, because other rows may be lost or wrong too.
_BROKEN = DAMAGED, UNDECODABLE, TOO_LONG = "damaged", "undecodable", "too_long"
_UNFINISHED = OPEN_QUOTE, CUT_OFF = "open_quote", "cut_off"
_UNCLEAR = MOVED_BY_OFFSET, UNCLEAR_ZONE, ROUNDED_ID = (
    "moved",
    "unclear_zone",
    "rounded_id",
)
FATAL = _BROKEN + _UNFINISHED + _UNCLEAR

EXPLANATIONS = {
    FILTER_FAILED: "SALES_FILTER failed on a row of this date",
    FILTER_UNDECIDED: "SALES_FILTER is neither true nor false",
    ORDER_DISAGREES: "the lines of an order hold different amounts or dates",
    ORDER_WITHOUT_AMOUNT: "no line of an order holds its amount",
    MOVED_BY_OFFSET: "has a time that falls on another date in UTC",
    UNCLEAR_ZONE: "has a zone name with several meanings, which give different dates",
    AMOUNT: "amount too large",
    CURRENCY: "the currency is not exactly one of SALES_CURRENCIES",
    DISAGREE: "columns of the same name hold different dates or amounts",
    STRAY_QUOTE: 'text follows a closing quote (a quote inside quotes is written "")',
    EXTRA_FIELDS: (
        "more fields than the header (a value that holds the delimiter needs quotes)"
    ),
    ROUNDED_ID: "has an order id that a spreadsheet has rounded",
    DAMAGED: "is a damaged Parquet file. Export it again.",
    FEW_FIELDS: "fewer fields than the header",
    OPEN_QUOTE: (
        "has a quote that is not closed on its row, which would hide the rows after it."
        " Close the quote or, if the upload was cut off, upload the file again."
    ),
    CUT_OFF: "ends in the middle of a row, as a cut-off upload does. Upload it again.",
    TOO_LONG: f"has a row longer than the limit of {MAX_LINE_BYTES >> 20} MiB.",
}


def undecodable(encoding: str) -> str:
    tried = codecs.lookup(encoding).name
    others = " or ".join(
        [e for e in ("cp1252", "utf-8", "utf-16") if not tried.startswith(e)][
            :2
        ],
    )
    advice = f"Set SALES_ENCODING to the file's encoding, such as {others}."
    return f"holds bytes that are not {encoding}. {advice}"
