"""Finds sales that a day holds twice, in two files or in one.

Shops sell the same things at the same prices, so equal rows alone prove nothing. What does is more
agreement than chance gives, or agreement in everything that could tell two sales apart.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, permutations

import numpy as np

from fabric_assets.sales.job.contract import REPEATED_ROWS, SHARED_ORDER_IDS, Problem
from fabric_assets.sales.job.judging.evidence import Day
from fabric_assets.sales.job.names import names_an_id
from fabric_assets.sales.job.values.text import Array, all_differ, chance_of_equal, mixed

_FEW_PRICES = 0.25  # a few rows cannot show that equal values are rarer than this
_UNLIKELY_BITS, _PAIRS_TRIED = 24, 20
_FIRST_ID, _NO_NUMBER_OR_TIME = r"\D*0*1?\D*", r"[^-+\d\s.,:/TZ]"

Pairs = Iterator[tuple[Array, Array]]  # each is two sets of row numbers


def find(day: Day) -> Problem | None:
    if REPEATED_ROWS not in day.rules.allow:
        for first, second in chain(_same_orders(day), _same_rows(day)):
            return _problem(day, first, second)
    return None if SHARED_ORDER_IDS in day.rules.allow else _shared_ids(day)


def _same_orders(day: Day) -> Pairs:
    """Two exports repeat each other if the orders that they share are the same sales."""
    keys: dict[str | None, Array] = {column: day.hashes(column) for column in day.ids}
    if day.has_times and day.ids != ["order_id"]:
        keys[None] = mixed(day.minutes)  # the sales of a minute stand for an order
    for column, ids in keys.items():
        for values in () if all_differ(ids) else (day.minutes, day.amounts):
            key = mixed(ids, values)
            for parts in chain(_files_that_share(day, key), _file_that_starts_over(day, ids, key)):
                a, b = (p[np.isin(ids[p], ids[q]) & (ids[p] != 0)] for p, q in permutations(parts))
                if len(a) and _are_same(day, column, ids, a, b):
                    yield a, b


def _files_that_share(day: Day, keys: Array) -> Pairs:
    """Those that share the most. Each file is set against the last one before it with the key."""
    order = np.argsort(keys, kind="stable") if len(day.spans) > 1 else np.arange(0)
    files, keys = day.files[order], keys[order]
    shared = np.flatnonzero((np.diff(keys) == 0) & (np.diff(files) != 0) & (keys[1:] != 0))
    pairs = Counter(zip(files[shared].tolist(), files[shared + 1].tolist(), strict=True))
    for (first, second), _ in pairs.most_common(_PAIRS_TRIED):
        yield np.r_[day.spans[first]], np.r_[day.spans[second]]


def _file_that_starts_over(day: Day, ids: Array, keys: Array) -> Pairs:
    """Its parts, cut at the longest run of known keys, if the shared ids stand together in each."""
    for span in day.spans.values():
        starts = span.start + np.flatnonzero(np.diff(ids[span], prepend=0))  # of the orders
        new = np.append(np.sort(np.unique(keys[starts], return_index=True)[1]), len(starts))
        if np.diff(new).max(initial=0) > 2:
            parts = np.split(ids[starts], [cut := new[np.diff(new).argmax()] + 1])
            places = (np.flatnonzero(np.isin(p, q)) for p, q in permutations(parts))
            if all(len(shared) > 0.75 * (np.ptp(shared) + 1) for shared in places):
                yield np.r_[span.start : starts[cut]], np.r_[starts[cut] : span.stop]


def _are_same(day: Day, column: str | None, ids: Array, *parts: Array) -> bool:
    """`parts` are two exports' rows of the ids that both have."""
    orders = [np.unique(ids[rows], return_index=True, return_inverse=True) for rows in parts]
    a, b = (rows[order[1]] for rows, order in zip(parts, orders, strict=True))  # their first lines
    totals = [np.bincount(o[2], day.amounts[rows]) for rows, o in zip(parts, orders, strict=True)]
    texts = {n: (day.hashes(n)[a], day.hashes(n)[b]) for n in day.text_columns if n != column}
    texts = {name: pair for name, pair in texts.items() if pair[0].any() and pair[1].any()}
    tops = (day.spans[day.files[b[0]]].start, b.min())
    from_1 = {n for n in day.ids for at in tops if re.fullmatch(_FIRST_ID, str(day.rows[n][at]))}
    words = {n for n in texts if re.search(_NO_NUMBER_OR_TIME, str(day.rows[n][a[0]]))}
    for ours, theirs in (texts[n] for n in texts if n in words or n in {*day.ids} - from_1):
        if len(a) > 2 and chance_of_equal(ours) < 0.3 and np.isin(ours, theirs).mean() < 0.1:
            return False  # a status moves on, but a customer does not
    differing = sum(np.any(ours != theirs) for ours, theirs in texts.values())
    changed, files = np.count_nonzero(totals[0] - totals[1]), day.files[[a[0], b[0]]]
    # An order's refund comes under its id too, and further down its file so may its fees.
    are_fees = ~np.isclose(totals[0], totals[1], 0.3) * (differing > 0 and files[0] == files[1])
    if np.mean(are_fees | (totals[0] * totals[1] < 0)) > 0.5:
        return False
    if column and day.has_times:
        is_equal = np.array_equal(day.minutes[a], day.minutes[b]) and not changed and differing <= 1
        return bool(is_equal or _agree(day.minutes[a], day.minutes[b], 0.02))
    is_named = column is not None and names_an_id(column)
    is_one_series = column not in from_1 and sum(map(len, parts)) == np.isin(day.files, files).sum()
    is_nearly_equal = changed <= (max(1, len(a) / 10) if len(a) > 2 else 0)
    if is_named and not differing and (is_nearly_equal or (is_one_series and len(a) >= 5)):
        return True
    signs = [texts[name] for name in words if is_named or not differing]
    return any(_agree(ours, theirs) for ours, theirs in (totals, *signs))


def _agree(ours: Array, theirs: Array, least_chance: float = _FEW_PRICES) -> bool:
    chance, same = max(chance_of_equal(ours), least_chance), ours == theirs
    return bool(same.mean() >= max(0.75, (1 + chance) / 2) and chance ** same.sum() < 1e-3)


def _same_rows(day: Day) -> Pairs:
    """Rows repeat if they come again in their order, or in any order but nearly all of them."""
    sales = mixed(day.minutes, day.amounts, *map(day.hashes, day.ids[:1]))
    if day.ids and all_differ(sales):
        return
    rows = mixed(sales, day.details(day.text_columns))
    for span in day.spans.values():
        counts = np.unique(rows[span], return_counts=True)[1]
        if len(counts) >= 12 and np.mean(counts % 2 == 0) >= 0.95 and counts.min() <= 2:
            doubled = span.start + rows[span].argsort(kind="stable")
            yield doubled[::2], doubled[1::2]
    kinds = np.unique(rows, return_inverse=True)[1]
    contents = np.concatenate([np.full_like(rows[s], rows[s].sum()) for s in day.spans.values()])
    for a, b in chain(_files_that_share(day, contents), _files_that_share(day, rows)):
        ours, theirs = (np.bincount(kinds[part], minlength=len(rows)) for part in (a, b))
        share_most = np.sum(ours * theirs == 1) >= max(8, 0.75 * min(len(a), len(b)))
        if share_most or np.abs(ours - theirs).sum() <= (len(a) > 20):
            yield a[theirs[kinds[a]] > 0], b[ours[kinds[b]] > 0]
    padded = np.pad(mixed(day.files, rows), (0, 7))
    eights = mixed(*(padded[n:][: len(rows)] for n in range(8)))  # so many together serve as an id
    for parts in _file_that_starts_over(day, eights, eights) if day.ids or day.has_times else ():
        a, b = (p[np.isin(eights[p], eights[q])] for p, q in permutations(parts))
        if len(a) == len(b) > 16:  # fewer may be a basket bought twice, and more a pattern
            yield np.r_[a[0] : a[-1] + 8], np.r_[b[0] : b[-1] + 8]
    yield from _runs(day, rows, is_whole_row=True)
    yield from () if day.ids else _runs(day, sales, is_whole_row=False)


def _runs(day: Day, values: Array, *, is_whole_row: bool) -> Pairs:
    """A file's first rows, where they stand again up to the end of either place."""
    _, kinds, counts = np.unique(values, return_inverse=True, return_counts=True)
    surprise = np.log2(len(values) / counts[kinds]) + 6 * day.has_times
    bits = np.append(0, np.cumsum(surprise * (np.diff(values, prepend=0) != 0)))
    triples = mixed(values[:-2], values[1:-1], values[2:])
    for top, stop in ((s.start, s.stop) for s in day.spans.values() if s.stop - s.start > 2):
        at = np.flatnonzero(triples == triples[top])
        begin, end = (np.searchsorted(day.files, day.files[at], s) for s in ("left", "right"))
        size = np.minimum(end - at, np.where(is_own := begin == top, at, stop) - top)
        fits = (size > 2) & (bits[top + size] > bits[top + 1])
        for step in (((size - 1) * part).astype(int) for part in (1, 0.5, 0.25, 0.75, 0.1, 0.9)):
            fits &= values[at + step] == values[top + step]  # a few looks rule out nearly all
        # In one file, a few rows may be a second round, and what comes again and again a pattern.
        is_long = (size > 7) | (day.minutes[top + size - 1] != day.minutes[top])
        fits &= ~is_own | (is_long & (np.sum(fits & is_own) < 3))
        is_unlikely = bits[top + size] - bits[top] > _UNLIKELY_BITS + np.log2(len(bits)) * ~is_own
        is_end = is_whole_row & ~is_own & (size >= 5) & ((at == begin) | (end - at == stop - top))
        for n in np.flatnonzero(fits & (is_unlikely | is_end))[:5]:
            if np.array_equal(values[top:][: size[n]], values[at[n] :][: size[n]]):
                yield top + np.arange(size[n]), at[n] + np.arange(size[n])


def _problem(day: Day, *parts: Array) -> Problem:
    files = [int(day.files[rows[0]]) for rows in parts]
    whole = [f for f, rows in zip(files, parts, strict=True) if len(rows) == np.sum(day.files == f)]
    what = f"{' and '.join(sorted(map(day.name_of, files)))} repeat each other"
    remedy = "Remove the older file" if whole else "Take those rows out of the older file"
    is_known, instead = day.is_whole and day.rules.amount_per != "order", ""
    if files[0] == files[1]:
        line = day.rows["_line"][int(parts[1].min())]
        what = f"{day.name_of(files[0])} repeats its own rows, such as line {line}"
        remedy = "Export the file again"
    elif len(whole) == 1:
        [other] = set(files) - set(whole)
        ages = [day.sources[file].path.stat().st_mtime for file in (*whole, other)]
        older = "the older file, " * (ages[0] <= ages[1])
        remedy = f"Remove {older}{day.name_of(whole[0])}, all of whose sales are in the other"
        rest = day.giving(day.amounts[day.spans[other]].sum(), is_known=is_known)
        instead = f" If it is a correction that drops sales, remove the other instead{rest}."
    count = f"{'at least ' * (not day.is_whole)}{min(map(len, parts)):,} row(s)"
    once = day.giving(*(day.amounts[rows].sum() for rows in parts), is_known=is_known)
    otherwise = f"If they really are different sales{day.giving()}, set SALES_ALLOW={REPEATED_ROWS}"
    return Problem(f"{what}: {count} would count twice. {remedy}{once}.{instead} {otherwise}.")


def _shared_ids(day: Day) -> Problem | None:
    """Where orders are counted by id, two files must not use one for different orders."""
    ids = day.hashes("order_id") * (day.amounts >= 0)  # a refund may come in another file
    # One order may be cut in two where an export goes on in the next file.
    may_share = 0 if day.rules.amount_per == "order" else 1
    for parts in _files_that_share(day, ids) if day.rules.order_id_columns else ():
        ours, theirs = (np.setdiff1d(ids[rows], np.uint64(0)) for rows in parts)
        count = len(np.intersect1d(ours, theirs))
        if count > may_share or count * 2 > min(len(ours), len(theirs)):
            names = " and ".join(sorted(day.name_of(day.files[rows[0]]) for rows in parts))
            return Problem(
                f"{names} use {count:,} of the same order ids for different sales, which would "
                "count two orders as one. If ids restart in each file, name several columns in "
                "SALES_ORDER_ID_COLUMN, such as shop,receipt or source_file,receipt. If one file "
                "is a corrected export, remove the older. If an order's lines really are spread "
                f"over files, set SALES_ALLOW={SHARED_ORDER_IDS}."
            )
    return None
