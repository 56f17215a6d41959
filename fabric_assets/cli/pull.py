"""`pull`: copies a graph's outside inputs from Fabric into the local OneLake."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from deltalake import write_deltalake

from fabric_assets.cli.output import err, out
from fabric_assets.cli.project import load_workspace
from fabric_assets.engines.local.onelake.folders import Folders
from fabric_assets.env import Settings
from fabric_assets.errors import FabricAssetsError, SettingsError, summary
from fabric_assets.lakehouse.catalog import logged_files, scan
from fabric_assets.lakehouse.files import STATE, File, Lakehouse
from fabric_assets.lakehouse.names import Location
from fabric_assets.project.analysis.effects import FILLING
from fabric_assets.project.job import Choice, WorkspaceJob
from fabric_assets.workspace.tables import Tables

_BYTES_PER_GB = 1e9


@dataclass
class _Copy:
    place: Location
    target: Path
    size: float
    file: File | None = None  # else it is a table


def pull(
    folder: Path,
    rows: int | None,
    max_gb: float,
    replace: bool,
    module: str | None,
    pipeline: str | None,
) -> bool:
    """Copies what a run on this machine needs.

    Gives False if Fabric lacks some of it.
    """
    backend = Settings.load().backend()
    if not backend.on_fabric:
        raise SettingsError(
            "Set FABRIC_WORKSPACE to the workspace to pull from.",
        )
    workspace = load_workspace(folder, module)
    target = workspace.target
    local = Folders(
        target.project.folder.names(),
        backend.local_onelake.resolve(),
    )
    tables = Tables(target.lakehouse)
    copies: list[_Copy] = []
    missing: list[Location] = []
    needed = load_workspace(
        folder,
        module,
        on_fabric=False,
        choice=Choice(pipeline=pipeline),
    ).job
    optional = [
        *_filled_by_skipped_activities(needed),
        *_only_in_models(needed),
    ]
    for location in dict.fromkeys([*needed.inputs, *optional]):
        planned = _copies_of(location, tables, local, rows)
        copies += planned
        if not planned and location in needed.inputs:
            missing.append(location)
    copies = list({copy.target: copy for copy in copies}.values())
    new = [copy for copy in copies if replace or not copy.target.exists()]
    size = sum(copy.size for copy in new)
    if size > max_gb * _BYTES_PER_GB:
        raise SettingsError(
            f"The inputs have {size / _BYTES_PER_GB:.3g} GB, over the limit of {max_gb:g}."
            " Nothing was copied. Take fewer --rows of each table, or raise --max-gb.",
        )
    for number, copy in enumerate(new, 1):
        err.print(
            f"{number} of {len(new)}: {copy.file.path if copy.file else copy.place}",
        )
        try:
            _copy(copy, tables, rows)
        except Exception as error:  # of storage, deltalake or Polars
            raise FabricAssetsError(
                f"Could not copy {copy.place}. {summary(error)}",
            ) from None
    kept = ""
    if new != copies:
        kept = f" Kept {len(copies) - len(new)} that were here; --replace replaces them."
    out.print(
        f"Copied {len(new)} table(s) and file(s) to {backend.local_onelake}.{kept}",
    )
    for location in missing:
        err.print(f"Fabric has no {location}.", style="red")
    return not missing


def _filled_by_skipped_activities(job: WorkspaceJob) -> list[Location]:
    """The lakehouse tables and files that only activities skipped on this machine fill.

    A Warehouse's table is taken only if something here reads it.
    """
    filled = [
        location
        for step in job.steps
        for location in step.skipped.places(*FILLING)
    ]
    in_databases = {
        table.place
        for table in job.manifest.tables
        if table.store_type != "Lakehouse"
    }
    return [
        location
        for location in filled
        if location not in in_databases and location not in job.writers
    ]


def _only_in_models(job: WorkspaceJob) -> list[Location]:
    """The lakehouse tables that a checked model uses, and that nothing in the folder fills."""
    used = (
        table.place
        for model in job.checked_models
        for table in model.direct_lake
    )
    unfilled = (
        location
        for location in used
        if location not in job.manifest.lineage.into
    )
    return [
        location
        for location in unfilled
        if job.manifest.table_at[location].store_type == "Lakehouse"
    ]


def _copies_of(
    location: Location,
    tables: Tables,
    local: Folders,
    rows: int | None,
) -> list[_Copy]:
    """One copy for a table, one for each file of a folder, and none if Fabric lacks it."""
    if not location.is_table:
        files = _files(tables.open_lakehouse(location.lakehouse), location)
        return [
            _Copy(
                location,
                local.lakehouse(location.lakehouse) / file.path,
                file.size,
                file,
            )
            for file in files
        ]

    version = tables.version(location)
    if not version:
        return []
    data_files = logged_files(tables.open(location, version))
    share = 1.0
    if rows:
        total_rows = sum(file.rows or 0 for file in data_files)
        share = min(1, rows / max(1, total_rows))
    size = share * sum(file.size for file in data_files)
    return [_Copy(location, local.of(location), size)]


def _files(lakehouse: Lakehouse, location: Location) -> list[File]:
    """The file at that location, or the files under it, except for our own state."""
    files = []
    if "/" in location.path:
        _, siblings = lakehouse.children(location.path.rpartition("/")[0])
        files = [file for file in siblings if file.path == location.path]
    return [
        file
        for file in files or lakehouse.walk(location.path)
        if not file.path.startswith(STATE) and ".." not in file.path.split("/")
    ]


def _copy(copy: _Copy, tables: Tables, rows: int | None) -> None:
    """Copies a file or a table, so that it appears whole or not at all."""
    source = tables.open_lakehouse(copy.place.lakehouse)
    copy.target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=".pull-",
        dir=copy.target.parent,
    ) as scratch:
        draft = Path(scratch, "new")
        if copy.file:
            with draft.open("wb") as stream:
                stream.writelines(source.store.get(copy.file.path))
        elif version := tables.version(copy.place):
            frame = scan(tables.open(copy.place, version), source.options())
            write_deltalake(
                draft,
                (frame.head(rows) if rows else frame).collect_batches(),
            )
        if copy.target.is_dir():
            copy.target.rename(Path(scratch, "old"))
        draft.replace(copy.target)
