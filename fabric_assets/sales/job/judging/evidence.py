"""A day's accepted rows with all their columns, as the rules that compare rows see them."""

import re
from collections.abc import Iterable
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fabric_assets.sales.job import names
from fabric_assets.sales.job.contract import Request
from fabric_assets.sales.job.formats.layout import id_positions, other_columns
from fabric_assets.sales.job.formats.source import Sources
from fabric_assets.sales.job.judging.order_ids import hash_of_ids, id_columns
from fabric_assets.sales.job.judging.thinning import LEFT_OUT, minutes_of
from fabric_assets.sales.job.rows import TEXT
from fabric_assets.sales.job.values.amounts import in_millionths, money
from fabric_assets.sales.job.values.currencies import conflicting
from fabric_assets.sales.job.values.date_forms import LOOKS_LIKE_DATE
from fabric_assets.sales.job.values.text import Array, flat, spans

_MINUTES_IN_A_DAY = 1440


class DayRows:
    """One day's rows, in the order of the files and their lines.

    Each array has a value for each row. Amounts are in millionths.

    Attributes:
        total: The day's, also of the rows that were left out here.
        is_whole: Whether none was left out.
        left_out: The sum of the rows just before each row that are not here.
        files: The number of each row's file.
        spans: Where each file's rows lie, by its number.
        ids: The columns that may hold the order's id, the likeliest first.
        hashes: Gives a column's values as hashes, of which a blank's is 0.
        text_columns: The file's other columns that say something about a sale.
        columns: Those and the order id, by name.
    """

    def __init__(
        self,
        sources: Sources,
        request: Request,
        rows: pa.Table,
        total: int,
        *,
        is_whole: bool,
    ) -> None:
        self.sources = sources
        self.rules = request.rules
        self.rows = rows
        self.total = total
        self.is_whole = is_whole
        self._request = request
        self.files = rows["_source"].to_numpy()
        self.spans = spans(self.files)
        self.ids = id_columns(rows)
        self.amounts = in_millionths(flat(rows["amount"]))
        self.left_out = rows[LEFT_OUT].to_numpy()
        self.minutes = minutes_of(rows)
        self.hashes = cache(lambda name: hash_of_ids(rows[name]))

        # A time that is the same on all rows is only how the date is written.
        all_have_times = not rows["sale_time"].null_count
        self.has_times = (
            all_have_times and np.ptp(self.minutes % _MINUTES_IN_A_DAY) > 0
        )

        factors = {
            TEXT + names.snake_case(name) for name in self.rules.amount_columns
        }
        self.text_columns = [
            name
            for name in rows.column_names
            if name.startswith(TEXT)
            if name not in factors and not self._says_when_it_was_exported(name)
        ]
        self.columns = {
            name: rows[name] for name in ("order_id", *self.text_columns[::-1])
        }

    def _says_when_it_was_exported(self, column: str) -> bool:
        """Whether it holds a date that is the same throughout each file."""
        first_value = self.rows[column][0].as_py() or ""
        if not re.search(LOOKS_LIKE_DATE, first_value):
            return False
        is_within_a_file = np.diff(self.files) == 0
        changes = np.diff(self.hashes(column))
        return not changes[is_within_a_file].any()

    def details(self, columns: Iterable[str]) -> Array:
        """One hash for each row, of these columns in any order and under any names."""
        zeros = np.zeros(len(self.rows), np.uint64)
        return sum(map(self.hashes, columns), zeros)

    def line_of(self, row: int) -> int:
        """The number of a row's line in its file."""
        return int(self.rows["_line"][int(row)].as_py())

    def name_of(self, file: int) -> str:
        """A file's name, made fit for a message."""
        return names.printable(self.sources[file].name)

    def header_of(self, column: str, file: int) -> str:
        """The name by which a setting means a column: its header's, or such as `net_2`."""
        layout = self.sources[file].layout
        for index, name in other_columns(layout, self._request).items():
            if TEXT + name == column:
                return names.numbered_names(layout.header).get(
                    index,
                    layout.header[index],
                )
        ids = [
            index
            for index in id_positions(layout, self.rules)
            if index is not None
        ]
        is_the_id = column == "order_id" and len(ids) == 1
        return layout.header[ids[0]] if is_the_id else column.removeprefix(TEXT)

    def giving(self, *left_out: int, is_known: bool = True) -> str:
        """The end of a sentence, with the day's total without each of these sums.

        It is empty if the total is not known, or if the day mixes currencies.

        Example:
            day.giving(5_000_000) == ", for a total of 95.00"
        """
        currencies = pc.unique(self.rows["sale_currency"]).drop_null().tolist()
        if not is_known or conflicting(currencies):
            return ""
        totals = dict.fromkeys(
            money(self.total - part) for part in left_out or [0]
        )
        return f", for a total of {' or '.join(totals)}"
