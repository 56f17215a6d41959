"""The accepted forms of amounts."""

import re
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fabric_assets.sales.job.values import text as texts
from fabric_assets.sales.job.values.currencies import CURRENCY_CODES
from fabric_assets.sales.job.values.text import (
    NO_TEXT,
    TYPED,
    Array,
    bytes_of,
    from_bytes,
)

MONEY = pa.decimal128(18, 6)
# A quantity or a price, whose product is rounded.
FACTOR = pa.decimal128(24, 12)
CENT = 10_000  # in millionths
_WHOLE_DIGITS = 12
_EXACT = Context(40, ROUND_HALF_UP)
_TO_SHAPE = bytes.maketrans(b"12345678", b"99999999")
_CODE = "|".join(CURRENCY_CODES)
_SIGN = r"[A-Z]{0,3}[$€£¥￥₹₩₽₺₪₫₴₦₱฿₡₲₵₸]|kr\.?|zł|Kč|Ft|Fr\.?|lei|Rs\.?|Rp|RM|TL|R|円|元"
CURRENCY = f"(?:{_SIGN}|(?i:{_CODE}))"
# A currency may stand before or after the number, inside or outside its sign or
# brackets.
CURRENCY_BEFORE = rf"^([-+( ]*+)(?![.,0-9])({CURRENCY}) ?(?=[-+( .,0-9])"
CURRENCY_AFTER = rf"(?<=[-) 0-9])(?![-.,() 0-9])({CURRENCY})([-) ]*)$"


# Exports write '-44, so that a spreadsheet takes no cell for a formula.
_GUARD_AGAINST_FORMULAS = re.compile("^'(?=[-+])")


def grouping(mark: str) -> str:
    """The characters that may group digits when `mark` is the decimal mark."""
    return ("," if mark == "." else ".") + " '"


def amount_pattern(mark: str | None) -> str:
    """The pattern of an amount without its currency.

    With no decimal mark, it takes only what reads the same under both.
    """
    fraction = rf"(?:[{mark}][0-9]+|[{mark}]$)?" if mark else ""
    exponent = "(?:[eE][-+]?[0-9]{1,3})?"
    separators = grouping(mark) if mark else " '"
    grouped = []
    for separator in separators:
        three_digits = f"[{separator}][0-9]{{3}}"
        two_digits = f"[{separator}][0-9]{{2}}"
        grouped.append(f"[1-9][0-9]{{0,2}}(?:{three_digits})++")  # 1,234,567
        # 12,34,567.
        grouped.append(f"[1-9][0-9]?(?:{two_digits}){{1,6}}{three_digits}")

    forms = [
        f"[0-9]+{fraction}{exponent}",
        f"(?:{'|'.join(grouped)}){fraction}",
    ]
    if mark:
        forms.append(f"[{mark}][0-9]+")  # .50
    number = f"(?:{'|'.join(forms)})"
    signed = [f"[-+]? *{number}", f"{number} *-", rf"\( *{number} *\)", "-"]
    return f"^ *(?:{'|'.join(signed)}) *$"


_AMOUNT = {mark: re.compile(amount_pattern(mark)) for mark in (".", ",", None)}


@lru_cache(100_000)
def parse(text: str, mark: str | None) -> tuple[Decimal | None, str | None]:
    """An amount's number, and its currency as it is written.

    Both are None if it is none.

    Example:
        parse("(1.204,50 €)", mark=",") == (Decimal("-1204.50"), "€")
    """
    if text.startswith(TYPED):
        text = text.removeprefix(TYPED)
        mark = "."
    text = _GUARD_AGAINST_FORMULAS.sub("", texts.plain(text))
    bare, currencies = _without_currencies(text)
    if not _AMOUNT[mark].match(bare):
        return None, None
    signs_and_grouping = rf"^[-+( ]+|[-) ]+$|[{grouping(mark or '.')}]"
    digits = re.sub(signs_and_grouping, "", bare).replace(",", ".")
    sign = "-" if re.search(r"^ *[-(]|- *$", bare) else ""
    return Decimal(f"{sign}0{digits}"), " ".join(currencies) or None


def _without_currencies(text: str) -> tuple[str, list[str]]:
    """Splits `-$5 USD` into `-5` and the currencies before and after it."""
    currencies: list[str] = []
    if not re.search("[^-+().,' 0-9]", text):
        return text, currencies
    if before := re.search(CURRENCY_BEFORE, text):
        sign, currency = before.groups()
        currencies.append(currency)
        text = sign + text[before.end() :]
    if after := re.search(CURRENCY_AFTER, text):
        currency, sign = after.groups()
        currencies.append(currency)
        text = text[: after.start()] + sign
    return text, currencies


def marks_that_fit(text: str) -> set[str]:
    """The decimal marks under which `text` is an amount."""
    return {mark for mark in ".," if parse(shape_of(text), mark)[0] is not None}


def is_a_number(text: str) -> bool:
    """Whether a cell could be an amount, under either decimal mark.

    A lone dash is no number.
    """
    return bool(re.search("[0-9]", text) and marks_that_fit(text))


def shape_of(text: str) -> str:
    """The text with 9 for each digit but 0, so that `1,204.50` is `9,909.90`.

    A column has few shapes, however many values it has.
    """
    return text.encode().translate(_TO_SHAPE).decode()


def shapes_of(text: Array) -> Array:
    """`shape_of` for a whole column."""
    content, starts = bytes_of(text.fill_null(""))
    return from_bytes(content.tobytes().translate(_TO_SHAPE), starts)


def read_amounts(
    text: Array,
    mark: str | None,
    kind: pa.DataType = MONEY,
) -> tuple[Array, Array]:
    """Each cell's number, which is null if it is none, and its currency as written.

    Python parses each shape once. Arrow then multiplies each cell's digits by its
    shape's factor. Only rare forms, such as `1.2E3`, are parsed value by value.
    """
    text = text.fill_null("")
    factors, is_rare, currencies = texts.by_value(
        shapes_of(text),
        partial(_read_shape, mark),
        pa.int64(),
        pa.bool_(),
        pa.string(),
    )
    digits = _digits_of(text)
    if factors.null_count:
        digits = pc.if_else(factors.is_valid(), digits, NO_TEXT)
    millionths = pc.multiply(digits.cast(pa.int64()), factors)
    numbers = _as_money(millionths).cast(kind)
    if texts.any_true(is_rare):
        [rare_numbers] = texts.by_value(
            text.filter(is_rare),
            lambda value: [_rounded(value, mark, kind)],
            kind,
        )
        numbers = pc.replace_with_mask(numbers, is_rare, rare_numbers)
    return numbers, currencies


def _read_shape(
    mark: str | None,
    shape: str,
) -> tuple[int | None, bool, str | None]:
    """The factor from a shape's digits to millionths, whether it is rare, and its currency.

    Example:
        For `-9,909.90` the factor is -10,000.
    """
    number, currency = parse(shape, mark)
    if number is None:
        return None, False, None
    decimals = -int(number.as_tuple().exponent)
    digits = len(re.findall("[0-9]", shape))
    is_rare = (
        re.search("[0-9][eE][-+0-9]|[０-９]", shape)
        or not digits
        or decimals > MONEY.scale
        or digits - decimals > _WHOLE_DIGITS
    )
    if is_rare:
        return None, True, currency
    sign = -1 if number.is_signed() else 1
    return sign * 10 ** (MONEY.scale - decimals), False, currency


def _digits_of(text: Array) -> Array:
    """Each cell without all that is no digit."""
    content, starts = bytes_of(text)
    is_digit = content - ord("0") < 10  # a byte below "0" wraps around
    digits_before = np.zeros(len(content) + 1, np.int32)
    np.cumsum(is_digit, out=digits_before[1:])
    return from_bytes(content[is_digit], digits_before[starts])


def _as_money(millionths: Array) -> Array:
    """Whole millionths as decimals, each of which Arrow stores as two 64-bit halves."""
    low = millionths.fill_null(0).to_numpy()
    high = low >> 63  # all ones for a negative number, else all zeros
    halves = pa.py_buffer(np.column_stack([low, high]))
    validity = millionths.buffers()[0]
    return pa.Array.from_buffers(MONEY, len(low), [validity, halves])


def in_millionths(money: Array) -> Array:
    """The reverse of `_as_money`, as numpy's integers. A null is 0."""
    halves = np.frombuffer(money.buffers()[1] or b"", np.int64)
    low = halves[money.offset * 2 :: 2][: len(money)]
    return np.where(texts.flags(money.is_valid()), low, 0)


def _rounded(text: str, mark: str | None, kind: pa.DataType) -> Decimal | None:
    """One cell's number, rounded half up to `kind`.

    None if it is none, or too large.
    """
    number, _ = parse(text, mark)
    if number is None or abs(number) > 10**_WHOLE_DIGITS:
        return None
    rounded = number.quantize(Decimal(10) ** -kind.scale, context=_EXACT)
    return rounded if abs(rounded) < 10**_WHOLE_DIGITS else None


def product(quantity: Array, price: Array) -> Array:
    """Each row's amount, from two factors."""
    wide = pa.decimal256(FACTOR.precision, FACTOR.scale)
    return to_money(pc.multiply(quantity.cast(wide), price.cast(wide)))


def to_money(numbers: Array) -> Array:
    """Numbers as amounts, rounded half up. One that is too large becomes null."""
    rounded = pc.round(numbers, MONEY.scale, round_mode="half_towards_infinity")
    fits = pc.less(pc.abs(rounded), pa.scalar(Decimal(10**_WHOLE_DIGITS)))
    return pc.if_else(fits, rounded, pa.scalar(None, rounded.type)).cast(MONEY)


def money(millionths: int) -> str:
    """An amount for a message, with at least two decimals.

    Example:
        money(12_500_000) == "12.50"
    """
    with_six_decimals = f"{Decimal(int(millionths)).scaleb(-6):.6f}"
    return re.sub(r"(\.\d\d\d*?)0*$", r"\1", with_six_decimals)
