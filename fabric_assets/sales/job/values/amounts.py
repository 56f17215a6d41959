"""The accepted forms of amounts."""

import re
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fabric_assets.sales.job.values import text as texts
from fabric_assets.sales.job.values.currencies import CURRENCY_CODES
from fabric_assets.sales.job.values.text import NO_TEXT, TYPED, Array, bytes_of, from_bytes

MONEY, FACTOR = pa.decimal128(18, 6), pa.decimal128(24, 12)
CENT = 10_000  # in millionths
_WHOLE_DIGITS = 12
_EXACT = Context(40, ROUND_HALF_UP)
_TO_SHAPE = bytes.maketrans(b"12345678", b"99999999")
_CODE = "|".join(CURRENCY_CODES)
_SIGN = r"[A-Z]{0,3}[$€£¥￥₹₩₽₺₪₫₴₦₱฿₡₲₵₸]|kr\.?|zł|Kč|Ft|Fr\.?|lei|Rs\.?|Rp|RM|TL|R|円|元"
CURRENCY = f"(?:{_SIGN}|(?i:{_CODE}))"
# A currency may stand before or after the number, inside or outside its sign or brackets.
CURRENCY_BEFORE = rf"^([-+( ]*+)(?![.,0-9])({CURRENCY}) ?(?=[-+( .,0-9])"
CURRENCY_AFTER = rf"(?<=[-) 0-9])(?![-.,() 0-9])({CURRENCY})([-) ]*)$"


# Exports write '-44, so that a spreadsheet takes no cell for a formula.
_GUARD_AGAINST_FORMULAS = re.compile("^'(?=[-+])")


def grouping(mark: str) -> str:
    """The characters that may group digits when `mark` is the decimal mark."""
    return ("," if mark == "." else ".") + " '"


def amount_pattern(mark: str | None) -> str:
    """An amount without its currency. With no mark, only what reads the same under both."""
    fraction = rf"(?:[{mark}][0-9]+|[{mark}]$)?" if mark else ""
    grouped = "|".join(
        rf"[1-9][0-9]{{0,2}}(?:[{sep}][0-9]{{3}})++|[1-9][0-9]?(?:[{sep}][0-9]{{2}}){{1,6}}"
        rf"[{sep}][0-9]{{3}}"
        for sep in (grouping(mark) if mark else " '")
    )
    number = rf"[0-9]+{fraction}(?:[eE][-+]?[0-9]{{1,3}})?|(?:{grouped}){fraction}"
    if mark:
        number += rf"|[{mark}][0-9]+"
    return rf"^ *(?:[-+]? *(?:{number})|(?:{number}) *-|\( *(?:{number}) *\)|-) *$"


_AMOUNT = {mark: re.compile(amount_pattern(mark)) for mark in (".", ",", None)}


@lru_cache(100_000)
def parse(text: str, mark: str | None) -> tuple[Decimal | None, str | None]:
    """The number, and the currency as it is written beside it."""
    if text.startswith(TYPED):
        text, mark = text[1:], "."
    bare, currencies = texts.plain(text), []
    bare = _GUARD_AGAINST_FORMULAS.sub("", bare)
    if re.search("[^-+().,' 0-9]", bare):
        if found := re.search(CURRENCY_BEFORE, bare):
            currencies.append(found[2])
            bare = found[1] + bare[found.end() :]
        if found := re.search(CURRENCY_AFTER, bare):
            currencies.append(found[1])
            bare = bare[: found.start()] + found[2]
    if not _AMOUNT[mark].match(bare):
        return None, None
    digits = re.sub(rf"^[-+( ]+|[-) ]+$|[{grouping(mark or '.')}]", "", bare).replace(",", ".")
    sign = "-" if re.search(r"^ *[-(]|- *$", bare) else ""
    return Decimal(f"{sign}0{digits}"), " ".join(currencies) or None


def marks_that_fit(text: str) -> set[str]:
    """The decimal marks under which `text` is an amount."""
    return {mark for mark in ".," if parse(shape_of(text), mark)[0] is not None}


def is_a_number(text: str) -> bool:
    """Whether a cell could be an amount, under either decimal mark. A lone dash is no number."""
    return bool(re.search("[0-9]", text) and marks_that_fit(text))


def shape_of(text: str) -> str:
    """`1,204.50` is `9,909.90`. A column has few shapes, however many values it has."""
    return text.encode().translate(_TO_SHAPE).decode()


def shapes_of(text: Array) -> Array:
    content, starts = bytes_of(text.fill_null(""))
    return from_bytes(content.tobytes().translate(_TO_SHAPE), starts)


def read_amounts(text: Array, mark: str | None, kind: pa.DataType = MONEY) -> tuple[Array, Array]:
    """Each cell's number, which is null if it is none, and its currency as written."""
    text = text.fill_null("")

    def of_shape(shape: str) -> tuple[int | None, bool, str | None]:
        """What turns its digits into millionths, if that is all that it takes."""
        number, currency = parse(shape, mark)
        if number is None:
            return None, False, None
        places, digits = -int(number.as_tuple().exponent), len(re.findall("[0-9]", shape))
        is_odd = re.search("[0-9][eE][-+0-9]|[０-９]", shape)
        if is_odd or not digits or places > MONEY.scale or digits - places > _WHOLE_DIGITS:
            return None, True, currency
        return (-1 if number.is_signed() else 1) * 10 ** (MONEY.scale - places), False, currency

    kinds = pa.int64(), pa.bool_(), pa.string()
    factors, is_rare, currencies = texts.by_value(shapes_of(text), of_shape, *kinds)
    digits = _digits_of(text)
    if factors.null_count:
        digits = pc.if_else(factors.is_valid(), digits, NO_TEXT)
    numbers = _as_money(pc.multiply(digits.cast(pa.int64()), factors)).cast(kind)
    if texts.any_true(is_rare):
        [rare] = texts.by_value(text.filter(is_rare), lambda v: [_rounded(v, mark, kind)], kind)
        numbers = pc.replace_with_mask(numbers, is_rare, rare)
    return numbers, currencies


def _digits_of(text: Array) -> Array:
    content, starts = bytes_of(text)
    is_digit = content - ord("0") < 10
    digits_before = np.zeros(len(content) + 1, np.int32)
    np.cumsum(is_digit, out=digits_before[1:])
    return from_bytes(content[is_digit], digits_before[starts])


def _as_money(millionths: Array) -> Array:
    """A decimal is stored as two 64-bit halves."""
    low = millionths.fill_null(0).to_numpy()
    halves = pa.py_buffer(np.column_stack([low, low >> 63]))
    return pa.Array.from_buffers(MONEY, len(low), [millionths.buffers()[0], halves])


def in_millionths(money: Array) -> Array:
    halves = np.frombuffer(money.buffers()[1] or b"", np.int64)
    return np.where(texts.flags(money.is_valid()), halves[money.offset * 2 :: 2][: len(money)], 0)


def _rounded(text: str, mark: str | None, kind: pa.DataType) -> Decimal | None:
    if (number := parse(text, mark)[0]) is None or abs(number) > 10**_WHOLE_DIGITS:
        return None
    rounded = number.quantize(Decimal(10) ** -kind.scale, context=_EXACT)
    return rounded if abs(rounded) < 10**_WHOLE_DIGITS else None


def product(quantity: Array, price: Array) -> Array:
    return to_money(pc.multiply(*(n.cast(pa.decimal256(24, 12)) for n in (quantity, price))))


def to_money(numbers: Array) -> Array:
    """Rounds half up. Null for a number that is too large."""
    rounded = pc.round(numbers, MONEY.scale, round_mode="half_towards_infinity")
    fits = pc.less(pc.abs(rounded), pa.scalar(Decimal(10**_WHOLE_DIGITS)))
    return pc.if_else(fits, rounded, pa.scalar(None, rounded.type)).cast(MONEY)


def money(millionths: int) -> str:
    """Every digit that is not zero, and at least two decimals."""
    return re.sub(r"(\.\d\d\d*?)0*$", r"\1", f"{Decimal(int(millionths)).scaleb(-6):.6f}")
