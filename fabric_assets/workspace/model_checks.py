"""Tells whether a Direct Lake model would break: each table and column that it uses must exist."""

from collections.abc import Iterator
from dataclasses import dataclass

from fabric_assets.lakehouse.names import Location
from fabric_assets.project.job import WorkspaceJob
from fabric_assets.project.manifest import DirectLakeTable, ModelEntry
from fabric_assets.project.model_gaps import (
    Gap,
    gaps_in_definition,
    missing_columns,
    summary_of,
)
from fabric_assets.workspace.tables import Tables


@dataclass(frozen=True)
class ModelChecks:
    """Compares a model with the tables as they are.

    Example:
        [str(gap) for gap in ModelChecks(job, tables, on_fabric=False).gaps(model)]
    """

    job: WorkspaceJob
    tables: Tables
    on_fabric: bool

    def verdict(self, model: ModelEntry) -> tuple[str | None, str | None]:
        """What is sure to break the model, and what could not be checked."""
        gaps = list(self.gaps(model))
        fault = summary_of([gap for gap in gaps if gap.is_certain])
        warning = summary_of([gap for gap in gaps if not gap.is_certain])
        return fault, warning

    def gaps(self, model: ModelEntry) -> Iterator[Gap]:
        """Yields each table or column that the model reads by Direct Lake and that is missing."""
        for used in model.direct_lake:
            entry = self.job.manifest.table_at[used.place]
            if entry.kind == "view":  # only the Warehouse knows its columns
                continue
            if entry.store_type != "Lakehouse" and not self.on_fabric:
                yield from gaps_in_definition(self.job, model, used)
            elif used.place not in (self.job.whole or self.job).skipped_tables:
                yield from self._gaps_in_table(model, used)

    def _gaps_in_table(
        self,
        model: ModelEntry,
        used: DirectLakeTable,
    ) -> Iterator[Gap]:
        table = (
            used.place if self.on_fabric else self._past_shortcuts(used.place)
        )
        columns = self._columns_of(table)
        if columns is None:
            is_certain = self.on_fabric or self._is_due(table, used)
            yield Gap(model.name, used.place, is_certain=is_certain)
        else:
            yield from missing_columns(model, used, columns)

    def _past_shortcuts(self, table: Location) -> Location:
        """Follows shortcuts to the table that they lead to, as far as the folder tells."""
        manifest = self.job.manifest
        visited = {table}
        while manifest.table_at[table].kind == "shortcut":
            sources = manifest.lineage.sources_of(table)
            source = next(
                (source for source in sources if source not in visited),
                None,
            )
            if source is None or source not in manifest.table_at:
                break
            table = source
            visited.add(table)
        return table

    def _is_due(self, table: Location, used: DirectLakeTable) -> bool:
        """Whether a table that a local run has left missing is known to be a fault.

        One that the job does not write may well be on Fabric, where someone made it by
        hand. But if nothing fills it, and the job writes its columns to another table,
        it was renamed.
        """
        job = self.job
        if table in job.owners:
            return True
        is_filled = table in job.manifest.lineage.into
        if is_filled or job.manifest.table_at[table].kind != "table":
            return False
        wanted = {column.lower() for column in used.columns}
        if not wanted:
            return False

        in_models: set[Location] = set()
        for model in job.manifest.models:
            if used in model.direct_lake:
                in_models.update(model.tables)
        for other in job.owners.keys() - in_models:
            columns = {
                column.lower() for column in self._columns_of(other) or ()
            }
            if wanted <= columns:
                return True
        return False

    def _columns_of(self, table: Location) -> list[str] | None:
        """The names of a table's columns, or None if there is no such table."""
        version = self.tables.version(table)
        if version is None:
            return None
        return [
            field.name
            for field in self.tables.open(table, version).schema().fields
        ]
