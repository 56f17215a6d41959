"""Printing. Text from files and errors is never taken for markup, and cannot steer the terminal."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.status import Status
from rich.table import Column, Table
from rich.text import Text

if TYPE_CHECKING:
    import polars as pl

# Control characters but tab and line feed, marks that reorder text, and bytes that are
# not UTF-8.
_UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]",
)
_UNLIMITED_WIDTH = 100_000


def _spelled_out(text: str) -> str:
    """Replaces each character that could steer a terminal with its escape sequence."""
    return _UNSAFE.sub(
        lambda match: ascii(match[0])[1:-1],
        text.replace("\r\n", "\n"),
    )


def _literal(status: RenderableType) -> RenderableType:
    return Text(_spelled_out(status)) if isinstance(status, str) else status


class _PlainStatus(Status):
    """A status line that shows text as it is.

    Rich's own reads it as markup, whatever the console's settings are.
    """

    def update(
        self,
        status: RenderableType | None = None,
        **options: Any,
    ) -> None:
        super().update(status and _literal(status), **options)


class _PlainConsole(Console):
    def __init__(self, *, stderr: bool = False) -> None:
        super().__init__(
            markup=False,
            emoji=False,
            highlight=False,
            soft_wrap=True,
            stderr=stderr,
        )
        if not self.is_terminal:
            self.width = _UNLIMITED_WIDTH  # a file or a CI log has no edge to fold a table at

    def render_str(self, text: str, **options: Any) -> Text:
        """Strings are made safe before they are measured, so that columns stay aligned."""
        return super().render_str(_spelled_out(text), **options)

    def render(
        self,
        renderable: RenderableType,
        options: ConsoleOptions | None = None,
    ) -> Iterable[Segment]:
        """All else is made safe on its way out.

        Rich's own cursor moves are control segments.
        """
        for part in super().render(renderable, options):
            yield (
                part
                if part.control
                else Segment(_spelled_out(part.text), part.style)
            )

    def status(self, status: RenderableType, **options: Any) -> Status:
        return _PlainStatus(_literal(status), console=self, **options)


out = _PlainConsole()
err = _PlainConsole(stderr=True)
_NUMBERS = {
    "Rows",
    "Rejected",
    "Filtered",
    "Orders",
    "Total",
    "Seconds",
    "Core-seconds",
}


def some(names: Sequence[str], limit: int) -> str:
    """The first few names, such as: a, b and 3 more"""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def print_frame(rows: "pl.DataFrame") -> None:
    """Prints users' data as a table, in which a null does not look like empty text."""
    cells = (
        ["null" if cell is None else cell for cell in row]
        for row in rows.iter_rows()
    )
    print_table(rows.columns, cells)


def print_table(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
) -> None:
    columns = (
        Column(
            name,
            justify="right" if name in _NUMBERS else "left",
            overflow="fold",
        )
        for name in header
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*("" if cell is None else str(cell) for cell in row))
    out.print(table)
