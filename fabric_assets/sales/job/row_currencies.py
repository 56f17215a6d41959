"""Finds each row's currency: beside its amount, or in any column that holds currencies."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fabric_assets.sales.job.contract import Rules
from fabric_assets.sales.job.formats.layout import Layout, typed_positions
from fabric_assets.sales.job.names import names_a_product, positions
from fabric_assets.sales.job.values import currencies, text
from fabric_assets.sales.job.values.text import Array

_USUAL_NAMES = (
    "currency",
    "currency_code",
    "ccy",
    "curr",
    "moneda",
    "moeda",
    "devise",
    "währung",
)
_LONGEST_CODE = 4  # characters, as in EUR or MOP$


def currency_columns(
    beside_amounts: Array,
    files: Array,
    cells: Sequence[Array],
    layout: Layout,
    rules: Rules,
) -> dict[str, Array]:
    """The row's columns about its currency, or none if nothing tells one.

    `sale_currency` is the code or sign, `_currency` is all that was written, and
    `_currency_columns` names the file's columns in which it was.
    """
    count = len(beside_amounts)
    columns = _columns_of_currencies(files, cells, layout, rules)
    has_one_beside = beside_amounts.null_count < count
    if not (columns or rules.currencies or has_one_beside):
        return {}

    def read(value: str) -> tuple[str | None, str | None]:
        code = currencies.currency_of(
            value,
            rules.currencies,
            rules.currency_names,
        )
        words = [word for word in value.split() if word != "--"]
        return code, " ".join(words) or None

    written = pc.binary_join_element_wise(
        beside_amounts,
        *columns.values(),
        "\n",
        null_handling="replace",
    )
    codes, shown = text.by_value(written, read, pa.string(), pa.string())
    names = "\n".join(layout.header[index] for index in columns)
    return {
        "sale_currency": codes,
        "_currency": shown,
        "_currency_columns": text.literal(names or None, pa.string(), count),
    }


def _columns_of_currencies(
    files: Array,
    cells: Sequence[Array],
    layout: Layout,
    rules: Rules,
) -> dict[int, Array]:
    """Their cells by place: the one that is set, or else each that a name or its values suggest."""
    names = [rules.currency_column] if rules.currency_column else _USUAL_NAMES
    columns = {
        index: cells[index]
        for name in names
        for index in positions(layout.header, name)
    }
    if rules.currency_column:
        return columns

    spans = text.spans(files.to_numpy()).values()
    taken = {*typed_positions(layout, rules), *columns}
    for index, values in enumerate(cells):
        if index in taken:
            continue
        name = layout.header[index]
        in_each_file = [
            _holds_currencies(values[span], name, rules) for span in spans
        ]
        if any(in_each_file):
            in_each_row = np.repeat(
                in_each_file,
                [span.stop - span.start for span in spans],
            )
            columns[index] = pc.if_else(in_each_row, values, text.NO_TEXT)
    return columns


def _holds_currencies(values: Array, name: str, rules: Rules) -> bool:
    # Spares most columns a longer look.
    first = (values[0].as_py() or "").strip().lower()
    is_long_word = (
        len(first) > _LONGEST_CODE and first not in rules.currency_names
    )
    if is_long_word or re.search("[0-9]", first) or names_a_product(name):
        return False
    different = set(pc.unique(values).drop_null().to_pylist()) - {name}
    return currencies.are_currencies(different, rules.currency_names)
