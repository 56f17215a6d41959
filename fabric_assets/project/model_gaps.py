"""What a Direct Lake model uses and cannot find, as far as the folder alone tells."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fabric_assets.lakehouse.names import Location
from fabric_assets.project.job import WorkspaceJob
from fabric_assets.project.manifest import DirectLakeTable, ModelEntry
from fabric_assets.project.settings import matches

_MOST_GAPS_NAMED = 5


@dataclass(frozen=True)
class Gap:
    """A table or column that a model uses, and that is not there."""

    model: str
    table: Location
    column: str | None = None  # None if the whole table is missing
    # False if Fabric may have the table, though this machine has not.
    is_certain: bool = True

    def __str__(self) -> str:
        if self.column:
            missing = (
                f"the column {self.column}, which {self.table} does not have"
            )
        elif self.is_certain:
            missing = f"the table {self.table}, which does not exist"
        else:
            missing = (
                f"the table {self.table}, which is not on this machine, and was not"
                " checked"
            )
        return f"The semantic model {self.model} uses {missing}."


def summary_of(gaps: Sequence[Gap]) -> str | None:
    """The first few gaps as sentences, or None if there are none."""
    sentences = [str(gap) for gap in gaps[:_MOST_GAPS_NAMED]]
    if len(gaps) > _MOST_GAPS_NAMED:
        sentences.append(f"There are {len(gaps) - _MOST_GAPS_NAMED} more.")
    return " ".join(sentences) or None


def definition_gaps(job: WorkspaceJob) -> list[Gap]:
    """The tables and columns that any model uses, and that their Warehouse's files lack."""
    gaps: list[Gap] = []
    for model in job.manifest.models:
        if matches(model.name, job.project.config.exclude):
            continue
        for used in model.direct_lake:
            gaps += gaps_in_definition(job, model, used)
    return [gap for gap in gaps if gap.is_certain]


def gaps_in_definition(
    job: WorkspaceJob,
    model: ModelEntry,
    used: DirectLakeTable,
) -> Iterator[Gap]:
    """Yields what a model uses of a Warehouse's table and the folder's definition lacks."""
    entry = job.manifest.table_at[used.place]
    if entry.file is None:
        # Git has a file for each of a Warehouse's tables, unless something makes it in
        # a run.
        defined = (
            table.place.lakehouse for table in job.manifest.tables if table.file
        )
        is_certain = (
            used.place.lakehouse in defined
            and used.place not in job.manifest.lineage.into
        )
        yield Gap(model.name, used.place, is_certain=is_certain)
    elif entry.columns:
        yield from missing_columns(model, used, list(entry.columns))


def missing_columns(
    model: ModelEntry,
    used: DirectLakeTable,
    columns: list[str],
) -> Iterator[Gap]:
    present = {column.lower() for column in columns}
    for column in used.columns:
        if column.lower() not in present:
            yield Gap(model.name, used.place, column)
