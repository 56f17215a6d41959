"""Columns of text, as Arrow arrays in which a blank cell may be null or empty."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Array = Any  # pyarrow's or numpy's; the former has no types
NO_TEXT = pa.scalar(None, pa.string())
# Starts a cell that its file holds as a number or a date, which no setting may
# reinterpret.
TYPED = "\ue000"
# Typographic spaces, minus signs, apostrophes and full-width digits. Direction marks
# are dropped.
TYPOGRAPHIC = "\t\u00a0\u202f\u2009\u2007−–—‐‑‒－’０１２３４５６７８９．，\u200e\u200f\ufeff"
PLAIN = "     -------'0123456789.,"
_TO_PLAIN = str.maketrans(
    TYPOGRAPHIC[: len(PLAIN)],
    PLAIN,
    TYPOGRAPHIC[len(PLAIN) :],
)
_WORD = 8  # bytes
_BYTES_HASHED = 64
# In 64 bits. It spreads near numbers far apart.
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def plain(text: str) -> str:
    """The text with ASCII in the place of typographic characters, and trimmed."""
    return text.translate(_TO_PLAIN).strip(" ")


def literal(value: object, kind: Any, count: int) -> Array:
    """A column that has one value `count` times."""
    if value is None:
        return pa.nulls(count, kind)
    return pa.repeat(pa.scalar(value, kind), count)


def flat(column: Array) -> Array:
    """A column in one piece."""
    if isinstance(column, pa.ChunkedArray):
        return (
            column.chunk(0)
            if column.num_chunks == 1
            else column.combine_chunks()
        )
    return column


def flags(column: Array) -> Array:
    """A column of conditions as numpy's booleans, in which null is false."""
    return flat(column).fill_null(False).to_numpy(zero_copy_only=False)


def any_true(column: Array) -> bool:
    """Whether any row is true. In pyarrow 14, `true_count` can crash the process."""
    return bool(pc.any(column).as_py())


def or_null(text: Array) -> Array:
    """The column with null for each empty text."""
    is_empty = pc.equal(pc.binary_length(text), 0)
    return pc.if_else(is_empty, NO_TEXT, text) if any_true(is_empty) else text


def trimmed(text: Array) -> Array:
    """The column without spaces around its values, and with null where that leaves nothing."""
    return or_null(pc.ascii_trim(text, " "))


def is_blank(text: Array) -> Array:
    """Whether each cell is empty, or is the `--` that reports write for that."""
    return pc.is_in(
        pc.ascii_trim(text, " ").fill_null(""),
        pa.array(["", "--"]),
    )


def first_of(cases: Sequence[tuple[Array, Any]], count: int) -> Array:
    """For each row, the text of the first case that holds, as SQL's CASE gives it."""
    chosen = pa.nulls(count, pa.string())
    for holds, text in reversed(cases):
        if any_true(holds):
            chosen = pc.if_else(holds.fill_null(False), text, chosen)
    return chosen


def by_value(
    text: Array,
    read: Callable[[str], Sequence[Any]],
    *kinds: Any,
) -> list[Array]:
    """Calls `read` once for each distinct value, and gives a column for each of its results.

    Example:
        [lengths] = by_value(names, lambda name: [len(name)], pa.int64())
    """
    coded = pc.dictionary_encode(text.fill_null(""))
    results = [read(value) for value in coded.dictionary.to_pylist()]
    columns = []
    for index, kind in enumerate(kinds):
        for_each_value = pa.array([result[index] for result in results], kind)
        columns.append(for_each_value.take(coded.indices))
    return columns


def bytes_of(text: Array) -> tuple[Array, Array]:
    """All values' bytes end to end, and where each starts.

    The last start is the end.
    """
    _, offsets, content = text.buffers()
    # An array may be a slice of a larger one, whose buffers it shares.
    skipped_bytes = text.offset * np.dtype(np.int32).itemsize
    starts = np.frombuffer(
        offsets,
        np.int32,
        count=len(text) + 1,
        offset=skipped_bytes,
    )
    all_bytes = np.frombuffer(content or b"", np.uint8)
    return all_bytes[starts[0] : starts[-1]], starts - starts[0]


def from_bytes(content: Array, starts: Array) -> Array:
    """The reverse of `bytes_of`."""
    offsets = pa.py_buffer(starts.astype(np.int32, copy=False))
    return pa.StringArray.from_buffers(
        len(starts) - 1,
        offsets,
        pa.py_buffer(content),
    )


def matches(text: Array, pattern: str) -> Array:
    """Whether each cell has the pattern in it, as numpy's booleans."""
    return flags(pc.match_substring_regex(text, pattern))


def spans(keys: Array) -> dict[int, slice]:
    """Where each of these sorted numbers stands.

    Example:
        spans(np.array([4, 4, 7])) == {4: slice(0, 2), 7: slice(2, 3)}
    """
    changes = np.diff(keys, prepend=keys[:1] - 1)
    starts = np.flatnonzero(changes).tolist()
    bounds = pairwise([*starts, len(keys)])
    return {int(keys[start]): slice(start, end) for start, end in bounds}


def mixed(*columns: Array) -> Array:
    """One 64-bit hash for each row of these integers."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes = (hashes ^ column.astype(np.uint64)) * _GOLDEN_RATIO
        hashes ^= hashes >> np.uint64(32)
    return hashes


def hashed(text: Array) -> Array:
    """A hash of each value's length and its last 64 bytes. A blank's is 0.

    All values are hashed together, eight bytes at a time, from their ends backwards.
    """
    content, starts = bytes_of(flat(text).fill_null(""))
    lengths = np.diff(starts)
    ends = starts[1:]
    # A view in which `word_before[n]` is the eight bytes that end at position n.
    padded = np.concatenate([np.zeros(_WORD, np.uint8), content])
    word_before = np.ndarray(
        len(content) + 1,
        np.uint64,
        buffer=padded,
        strides=(1,),
    )

    hashes = lengths.astype(np.uint64)
    longest = min(lengths.max(initial=0), _BYTES_HASHED)
    for done in range(0, longest, _WORD):
        own_bytes = np.clip(lengths - done, 1, _WORD)
        bits_of_the_value_before = (8 * (_WORD - own_bytes)).astype(np.uint64)
        word = (
            word_before[np.maximum(ends - done, 0)] >> bits_of_the_value_before
        )
        hashes = np.where(lengths > done, mixed(hashes, word), hashes)
    return hashes


def chance_of_equal(values: Array) -> float:
    """The chance that two rows, picked at random, have the same value."""
    rows = len(values)
    if rows < 2:
        return 0.0
    _, counts = np.unique(values, return_counts=True)
    counts = counts.astype(float)
    equal_pairs = float(counts @ (counts - 1))
    return equal_pairs / (rows * (rows - 1))


def all_differ(values: Array) -> bool:
    """Whether no two rows have the same value."""
    # Several times as fast as np.unique.
    return bool(np.diff(np.sort(values)).all())
