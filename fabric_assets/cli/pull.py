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
        raise SettingsError("Set FABRIC_WORKSPACE to the workspace to pull from.")
    workspace = load_workspace(folder, module)
    site = workspace.site
    local = Folders(site.project.folder.names(), backend.local_onelake.resolve())
    tables = Tables(site.lakehouse)
    copies: list[_Copy] = []
    missing: list[Location] = []
    needed = load_workspace(
        folder, module, on_fabric=False, choice=Choice(pipeline=pipeline)
    ).job
    optional = [*_filled_by_skipped_activities(needed), *_only_in_models(needed)]
    for place in dict.fromkeys([*needed.inputs, *optional]):
        if place.is_table and (version := tables.version(place)):
            files = logged_files(tables.open(place, version))
            share = (
                min(1, rows / max(1, sum(f.rows or 0 for f in files))) if rows else 1
            )
            copies.append(
                _Copy(place, local.of(place), share * sum(f.size for f in files))
            )
        elif not place.is_table and (
            found := _files(site.lakehouse(place.lakehouse), place)
        ):
            top = local.lakehouse(place.lakehouse)
            copies += (_Copy(place, top / file.path, file.size, file) for file in found)
        elif place in needed.inputs:
            missing.append(place)
    copies = list({copy.target: copy for copy in copies}.values())
    new = [copy for copy in copies if replace or not copy.target.exists()]
    if (size := sum(copy.size for copy in new)) > max_gb * 1e9:
        raise SettingsError(
            f"The inputs have {size / 1e9:.3g} GB, over the limit of {max_gb:g}."
            " Nothing was copied. Take fewer --rows of each table, or raise --max-gb."
        )
    for number, copy in enumerate(new, 1):
        err.print(
            f"{number} of {len(new)}: {copy.file.path if copy.file else copy.place}"
        )
        try:
            _copy(copy, tables, rows)
        except Exception as error:  # of storage, deltalake or Polars
            raise FabricAssetsError(
                f"Could not copy {copy.place}. {summary(error)}"
            ) from None
    kept = (
        f" Kept {len(copies) - len(new)} that were here; --replace replaces them."
        * (new != copies)
    )
    out.print(
        f"Copied {len(new)} table(s) and file(s) to {backend.local_onelake}.{kept}"
    )
    for place in missing:
        err.print(f"Fabric has no {place}.", style="red")
    return not missing


def _filled_by_skipped_activities(job: WorkspaceJob) -> list[Location]:
    """Those in lakehouses.

    A Warehouse's table is taken only if something here reads it.
    """
    filled = [place for step in job.steps for place in step.skipped.places(*FILLING)]
    in_databases = {t.place for t in job.manifest.tables if t.store_type != "Lakehouse"}
    return [
        place
        for place in filled
        if place not in in_databases and place not in job.writers
    ]


def _only_in_models(job: WorkspaceJob) -> list[Location]:
    """The lakehouse tables that a checked model uses, and that nothing in the folder fills."""
    used = (table.place for model in job.checked_models for table in model.direct_lake)
    unfilled = (place for place in used if place not in job.manifest.lineage.into)
    return [
        place
        for place in unfilled
        if job.manifest.table_at[place].store_type == "Lakehouse"
    ]


def _files(lakehouse: Lakehouse, place: Location) -> list[File]:
    beside = (
        lakehouse.children(place.path.rpartition("/")[0])[1]
        if "/" in place.path
        else []
    )
    found = [file for file in beside if file.path == place.path] or lakehouse.walk(
        place.path
    )
    return [
        f
        for f in found
        if not f.path.startswith(STATE) and ".." not in f.path.split("/")
    ]


def _copy(copy: _Copy, tables: Tables, rows: int | None) -> None:
    """It appears whole, or not at all."""
    source = tables.open_lakehouse(copy.place.lakehouse)
    copy.target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=".pull-", dir=copy.target.parent
    ) as scratch:
        draft = Path(scratch, "new")
        if copy.file:
            with draft.open("wb") as stream:
                stream.writelines(source.store.get(copy.file.path))
        elif version := tables.version(copy.place):
            found = scan(tables.open(copy.place, version), source.options())
            write_deltalake(
                draft, (found.head(rows) if rows else found).collect_batches()
            )
        if copy.target.is_dir():
            copy.target.rename(Path(scratch, "old"))
        draft.replace(copy.target)
