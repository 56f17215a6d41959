"""Finds sales that a day holds twice, in two files or in one.

Shops sell the same things at the same prices, so equal rows alone prove nothing. What does is more
agreement than chance gives, or agreement in everything that could tell two sales apart.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain

import numpy as np

from fabric_assets.sales.job.contract import REPEATED_ROWS, SHARED_ORDER_IDS, Problem
from fabric_assets.sales.job.judging.evidence import Day
from fabric_assets.sales.job.names import names_an_id
from fabric_assets.sales.job.values.text import Array, all_differ, chance_of_equal, mixed

_PAIRS_TRIED = 20
_FIRST_ID, _NO_NUMBER_OR_TIME = r"\D*0*1?\D*", r"[^-+\d\s.,:/TZ]"

Pairs = Iterator[tuple[Array, Array]]  # each is two sets of row numbers


def find(day: Day) -> Problem | None:
    rules, sales = [_same_orders(day)], mixed(day.minutes, day.amounts, day.details(day.ids[:1]))
    if not (day.ids and all_differ(sales)):
        rows = mixed(sales, day.details(day.text_columns))
        rules = [_doubled(day, rows), *rules, _same_rows(day, rows), _same_runs(day, rows, 5)]
        rules += [] if day.ids else [_same_runs(day, sales, 12)]  # other columns may have moved on
    for first, second in () if REPEATED_ROWS in day.rules.allow else chain(*rules):
        return _problem(day, first, second)
    return None if SHARED_ORDER_IDS in day.rules.allow else _shared_ids(day)


def _doubled(day: Day, rows: Array) -> Pairs:
    """Many of a file's rows come twice, and hardly any thrice, as a customer's would."""
    for span in day.spans.values():
        counts, share = np.unique(rows[span], return_counts=True)[1], 0.95
        if "order_id" in day.ids or (day.ids and day.has_times):  # has each order one line?
            share = 0.02 if len(np.unique(day.hashes(day.ids[0])[span])) == len(counts) else 0.5
        is_even, thrice = counts % 2 == 0, np.sum(counts[counts > 1] % 2)
        if is_even.sum() >= max(12, share * len(counts), 50 * thrice) and counts.min() <= 2:
            pairs = span.start + rows[span].argsort(kind="stable")[np.repeat(is_even, counts)]
            yield pairs[::2], pairs[1::2]


def _same_orders(day: Day) -> Pairs:
    """Two exports repeat each other if the orders that they share are the same sales."""
    keys: dict[str | None, Array] = {column: day.hashes(column) for column in day.ids}
    if day.has_times and day.ids != ["order_id"]:
        keys[None] = mixed(day.minutes)  # the sales of a minute stand for an order
    for column, ids in keys.items():
        for values in () if all_differ(ids) else (day.minutes, day.amounts):
            for parts in _exports(day, ids, mixed(ids, values) * (ids != 0)):
                if _are_same(day, column, ids, *(shared := _shared(ids, parts))):
                    yield shared


def _shared(ids: Array, parts: tuple[Array, Array]) -> tuple[Array, Array]:
    a, b = (rows[ids[rows] != 0] for rows in parts)
    return a[np.isin(ids[a], ids[b])], b[np.isin(ids[b], ids[a])]


def _files_that_share(day: Day, keys: Array) -> Pairs:
    """Those that share the most. Each file is set against the last one before it with the key."""
    order = np.argsort(keys, kind="stable") if len(day.spans) > 1 else np.arange(0)
    files, keys = day.files[order], keys[order]
    shared = np.flatnonzero((np.diff(keys) == 0) & (np.diff(files) != 0) & (keys[1:] != 0))
    pairs = Counter(zip(files[shared].tolist(), files[shared + 1].tolist(), strict=True))
    for (first, second), _ in pairs.most_common(_PAIRS_TRIED):
        yield np.r_[day.spans[first]], np.r_[day.spans[second]]


def _exports(day: Day, ids: Array, keys: Array) -> Pairs:
    """Files that share keys; then each file's parts, cut at its longest run of known keys."""
    yield from _files_that_share(day, keys)
    for span in day.spans.values():
        starts = span.start + np.flatnonzero(np.diff(ids[span], prepend=0) * (ids[span] != 0))
        new = np.append(np.sort(np.unique(keys[starts], return_index=True)[1]), len(starts))
        if np.diff(new).max(initial=0) > 2:
            cut = new[np.diff(new).argmax()] + 1
            shared = _shared(ids[starts], (np.arange(cut), np.arange(cut, len(starts))))
            if all(len(orders) > 0.75 * (np.ptp(orders) + 1) for orders in shared):  # together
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
    differing = {name for name, (ours, theirs) in texts.items() if np.any(ours != theirs)}
    telling = differing & (words | {*day.ids} - from_1)
    # A status moves on, but a customer does not. One such column alone may be a loader's own id.
    if len(a) > 2 and not (_agree(totals[0], totals[1]) and len(telling) < 2):
        for ours, theirs in (texts[n] for n in telling):
            if chance_of_equal(ours) < 0.3 and np.isin(ours, theirs).mean() < 0.1:
                return False
    changed, files = np.count_nonzero(totals[0] - totals[1]), day.files[[a[0], b[0]]]
    # An order's refund comes under its id too, and further down its file so may its fees.
    are_fees = ~np.isclose(totals[0], totals[1], 0.3) * (bool(differing) and files[0] == files[1])
    if np.mean(are_fees | (totals[0] * totals[1] < 0)) > 0.5:
        return False
    if column and day.has_times:
        is_equal = (day.minutes[a] == day.minutes[b]).all() and not changed and len(differing) < 2
        return bool(is_equal or _agree(day.minutes[a], day.minutes[b], 0.02))
    is_named = column is not None and names_an_id(column)
    is_one_series = column not in from_1 and sum(map(len, parts)) == np.isin(day.files, files).sum()
    is_nearly_equal = changed <= (max(1, len(a) / 10) if len(a) > 2 else 0)
    if is_named and not differing and (is_nearly_equal or (is_one_series and len(a) >= 5)):
        return True
    signs = [texts[name] for name in words if is_named or not differing]
    return any(_agree(ours, theirs) for ours, theirs in (totals, *signs))


def _agree(ours: Array, theirs: Array, least_chance: float = 0.25) -> bool:
    """More than chance allows, which a few rows cannot show to be below `least_chance`."""
    chance, same = max(chance_of_equal(ours), least_chance), ours == theirs
    return bool(same.mean() >= max(0.75, (1 + chance) / 2) and chance ** same.sum() < 1e-3)


def _same_rows(day: Day, rows: Array) -> Pairs:
    """Two files repeat each other if they are equal but for a row, or share most one-off rows."""
    contents = np.concatenate([np.full_like(rows[s], rows[s].sum()) for s in day.spans.values()])
    kinds = np.unique(rows, return_inverse=True)[1]
    for a, b in chain(_files_that_share(day, contents), _files_that_share(day, rows)):
        ours, theirs = (np.bincount(kinds[part], minlength=len(rows)) for part in (a, b))
        share_most = np.sum(ours * theirs == 1) >= max(8, 0.75 * min(len(a), len(b)))
        if share_most or np.abs(ours - theirs).sum() <= (len(a) > 20):
            yield a[theirs[kinds[a]] > 0], b[ours[kinds[b]] > 0]


def _same_runs(day: Day, values: Array, least: int) -> Pairs:
    """Two exports overlap if all that they share is one run of rows, which reaches their ends."""
    keys = mixed(*(np.roll(values, -n) for n in range(5)))
    for width in (5, 10, 20, 40, 80):  # so many rows together serve as an id
        is_whole = np.append(day.files, [-1] * width)[width - 1 : -1] == day.files
        if all_differ((ids := keys * is_whole)[is_whole]):
            return
        for parts in _exports(day, ids, ids):
            a, b = (np.r_[rows[0] : rows[-1] + width] for rows in _shared(ids, parts))
            starts = a[0] == parts[0][0] or b[0] == parts[1][0]
            ends = a[-1] >= parts[0][-1] or b[-1] == parts[1][-1]
            # In one file and minute, a few rows may be a second round, or chance if further down.
            is_round = day.files[a[0]] == day.files[b[0]] and not np.ptp(day.minutes[a])
            needed = (12 if a[0] == parts[0][0] else 30) if is_round else least
            is_sure = len(a) > 50 or (starts and ends and len(a) >= needed)
            is_pattern = b[0] - a[0] < 0.8 * len(a) or not np.ptp(values[a])
            if is_sure and not is_pattern and np.array_equal(values[a], values[b]):
                yield a, b
        keys = mixed(keys, np.roll(keys, -width))


def _problem(day: Day, *parts: Array) -> Problem:
    files = [int(day.files[rows[0]]) for rows in parts]
    whole = [f for f, rows in zip(files, parts, strict=True) if len(rows) == np.sum(day.files == f)]
    what = f"{' and '.join(sorted(map(day.name_of, files)))} repeat each other"
    remedy = "Remove the older file" if whole else "Take the newer file's orders out of the older"
    # The newer export may have cancelled an order, which a filter then hides from this rule.
    is_known = bool(whole or not day.rules.filter) and day.rules.amount_per != "order"
    is_known, instead = is_known and day.is_whole, ""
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
    if whole and not day.sources[whole[0]].file.day:
        instead += " From a file with days that the other lacks, take out only the shared days."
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
                f"{names} use {count:,} of the same order ids, which would "
                "count two orders as one. If one file is a second export, remove the older. If ids "
                "restart in each file, name several columns in SALES_ORDER_ID_COLUMN, such as "
                "shop,receipt or source_file,receipt. If an order's lines really are spread over "
                f"files, set SALES_ALLOW={SHARED_ORDER_IDS}."
            )
    return None
