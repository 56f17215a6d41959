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
        """What our columns are called in this table, where that is not their usual name."""
        properties = self.state.snapshot.metadata().configuration
        return dict(json.loads(properties.get(NAMES_PROPERTY, "{}")))

    @property
    def foreign_columns(self) -> list[str]:
        """The columns of other tools that a file's text cannot go in, in lower case."""
        ours = {self.own_names.get(name, name) for name in RAW_SALES}
        others = (
            (name, kind)
            for name, kind in self.state.schema.items()
            if name not in ours
        )
        return [
            name.lower()
            for name, kind in others
            if kind != pl.String or name != name.lower()
        ]

    def text_columns(self, more: Iterable[str] = ()) -> list[str]:
        """The input's own columns: those that the table has, and `more` that it is to get."""
        ours = {self.own_names.get(name, name) for name in RAW_SALES}
        stored = (
            name
            for name, kind in self.state.schema.items()
            if kind == pl.String
        )
        return [
            name for name in dict.fromkeys([*stored, *more]) if name not in ours
        ]

    def scan(
        self,
        files: Sequence[DataFile],
        *ours: str,
        text: Sequence[str] = (),
    ) -> pl.LazyFrame:
        """Reads some columns of these files, with `_path`.

        `ours` come under their usual names, and the input's own `text` as `file.<name>`.
        """
        stored = {self.own_names.get(name, name): name for name in ours}
        schema = {name: RAW_TYPES[usual] for name, usual in stored.items()}
        scan = self.state.table.scan(
            files,
            schema | dict.fromkeys(text, pl.String()),
        )
        return scan.rename(stored | {name: f"file.{name}" for name in text})

    def digests(self, content: Content) -> tuple[str, str]:
        """Two hashes of a day's rows: of all columns, and of ours alone.

        They are equal for equal rows, whatever file those came from.
        """
        ours = [name for name in RAW_SALES if name not in (DAY, "source_file")]
        rows = self.scan(
            content.files,
            *ours,
            text=self.text_columns(content.columns),
        ).collect()
        return digest(rows.drop("_path")), digest(rows.select(ours))

    def day_of_rows(self, files: Sequence[DataFile]) -> pl.Expr:
        """The column `batch_date` for a scan of these files.

        The files do not hold it. Each has the rows of one day, which is its `first_day`.
        """
        days = {
            self.state.table.address(file.path): date.fromisoformat(
                file.first_day,
            )
            for file in files
        }
        # With nothing to replace, Polars would leave the column as text.
        day = pl.col("_path").replace_strict(
            days or {"": None},
            return_dtype=pl.Date,
        )
        return day.alias(DAY)
