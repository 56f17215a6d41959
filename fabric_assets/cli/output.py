"""Printing. Text from files and errors is never taken for markup."""

from collections.abc import Iterable, Sequence
from decimal import Decimal

from rich.console import Console
from rich.table import Column, Table

out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)
_NUMBERS = {"Rows", "Rejected", "Filtered", "Orders", "Total", "Seconds"}


def money(amount: Decimal) -> str:
    """Every digit that is not zero, and at least two decimals."""
    whole, _, fraction = f"{amount:f}".partition(".")
    return f"{whole}.{fraction.rstrip('0'):0<2}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    columns = (
        Column(n, justify="right" if n in _NUMBERS else "left", overflow="fold") for n in header
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*("" if cell is None else str(cell) for cell in row))
    out.print(table)
