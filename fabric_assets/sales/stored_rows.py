"""Reads the rows of raw_sales, whatever its columns are called in this lakehouse."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date

import polars as pl

from fabric_assets.lakehouse.columns import polars_schema
from fabric_assets.lakehouse.days import DAY
from fabric_assets.lakehouse.ledger import TableState, digest
from fabric_assets.lakehouse.replacing import Content
from fabric_assets.lakehouse.tables import DataFile
from fabric_assets.sales.tables import (
    NAMES_PROPERTY,
    RAW_SALES,
)

RAW_TYPES = polars_schema({name: kind for name, (kind, _) in RAW_SALES.items()})


@dataclass(frozen=True)
class RawRows:
    """Reads raw_sales' files, live or not, with our columns under their usual names."""

    state: TableState

    @property
    def own_names(self) -> dict[str, str]:
        properties = self.state.snapshot.metadata().configuration
        return dict(json.loads(properties.get(NAMES_PROPERTY, "{}")))

    @property
    def foreign_columns(self) -> list[str]:
        """Those that another tool has added and that a file's text cannot go in, in
        lower case.
        """
        ours = {self.own_names.get(name, name) for name in RAW_SALES}
        others = (
            (name, kind) for name, kind in self.state.schema.items() if name not in ours
        )
        return [
            name.lower()
            for name, kind in others
            if kind != pl.String or name != name.lower()
        ]

    def text_columns(self, more: Iterable[str] = ()) -> list[str]:
        """The files' own columns: those that the table has, and `more` that it is about
        to get.
        """
        ours = {self.own_names.get(name, name) for name in RAW_SALES}
        stored = (name for name, kind in self.state.schema.items() if kind == pl.String)
        return [name for name in dict.fromkeys([*stored, *more]) if name not in ours]

    def scan(
        self, files: Sequence[DataFile], *ours: str, text: Sequence[str] = ()
    ) -> pl.LazyFrame:
        """Those of our columns, `_path`, and the files' own `text` columns as
        `file.<name>`.
        """
        stored = {self.own_names.get(name, name): name for name in ours}
        schema = {name: RAW_TYPES[usual] for name, usual in stored.items()}
        scan = self.state.table.scan(files, schema | dict.fromkeys(text, pl.String()))
        return scan.rename(stored | {name: f"file.{name}" for name in text})

    def digests(self, content: Content) -> tuple[str, str]:
        """Equal for equal rows, whatever file they came from: of all columns, and of
        ours alone.
        """
        ours = [name for name in RAW_SALES if name not in (DAY, "source_file")]
        rows = self.scan(
            content.files, *ours, text=self.text_columns(content.columns)
        ).collect()
        return digest(rows.drop("_path")), digest(rows.select(ours))

    def day_of_rows(self, files: Sequence[DataFile]) -> pl.Expr:
        days = {
            self.state.table.address(f.path): date.fromisoformat(f.first_day)
            for f in files
        }
        # With nothing to replace, Polars would leave the column as text.
        day = pl.col("_path").replace_strict(days or {"": None}, return_dtype=pl.Date)
        return day.alias(DAY)
