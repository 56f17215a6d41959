"""Runs the base commit and the working tree for `diff`, each in a scratch copy of the inputs."""

import hashlib
import io
import re
import shutil
import subprocess
import tarfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import polars as pl
import yaml
from deltalake import DeltaTable
from pydantic import BaseModel

from fabric_assets import api
from fabric_assets.cli.workspace_run import WorkspaceRunOptions, run_apart
from fabric_assets.config import Alerting
from fabric_assets.engines.local.downloads import cache
from fabric_assets.engines.local.onelake.folders import is_table
from fabric_assets.engines.local.resource import LocalSparkResource
from fabric_assets.errors import SettingsError
from fabric_assets.ids import fingerprint
from fabric_assets.lakehouse.catalog import scan
from fabric_assets.lakehouse.names import table_name
from fabric_assets.project.analysis.effects import FILLING, REMOVING
from fabric_assets.project.job import WorkspaceJob
from fabric_assets.project.lineage.graph import reachable
from fabric_assets.project.notebooks import unresolved_in
from fabric_assets.project.settings import FILE_NAME
from fabric_assets.project.steps import Step, upstream_of
from fabric_assets.workspace.original_inputs import OriginalInputs, copy_entries
from fabric_assets.workspace.sites import OWN_LAKEHOUSE, LocalSite
from fabric_assets.workspace.workspace import Workspace

_CELL_STARTED = re.compile(r"Running (.*), cell \d+\.")


class Side(BaseModel):
    """One run's result."""

    onelake: Path
    at: datetime
    faults: list[str] = []
    notebooks_run: set[str] = set()

    def tables(self) -> dict[str, Path]:
        """A shortcut is left to its target."""
        everything = tables_in_onelake(self.onelake).items()
        own = f"{OWN_LAKEHOUSE}."
        return {
            n: folder
            for n, folder in everything
            if not (n.startswith(own) or _is_shortcut(folder))
        }


def tables_in_onelake(onelake: Path) -> dict[str, Path]:
    """Each table's folder, by the name that `plan` shows."""
    tables = {}
    for folder in sorted([*onelake.glob("*/Tables/*"), *onelake.glob("*/Tables/*/*")]):
        lakehouse, _, *rest = folder.relative_to(onelake).parts
        if is_table(folder):
            tables[table_name([part.lower() for part in (lakehouse, *rest)])] = folder
    return tables


def _is_shortcut(folder: Path) -> bool:
    return (
        folder.is_symlink() or folder.parent.is_symlink()
    ) and "Tables" in folder.resolve().parts


def read(table: Path | None) -> pl.LazyFrame | None:
    return scan(DeltaTable(table), {}) if table else None


def export(folder: Path, revision: str, target: Path) -> None:
    """The folder as that commit has it. It reads git, and changes nothing there."""

    def git(*arguments: str, where: Path = folder) -> bytes:
        done = subprocess.run(
            ["git", *arguments], cwd=where, capture_output=True, check=False
        )
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip()
            raise SettingsError(f"git cannot give {folder} at {revision}. {cause}")
        return done.stdout

    top = Path(git("rev-parse", "--show-toplevel").decode().strip())
    commit = git(
        "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"
    ).decode()
    within = folder.resolve().relative_to(top.resolve()).as_posix().removeprefix(".")
    archive = git("archive", f"{commit.strip()}:{within}", where=top)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(target, filter="data")
    # Settings that are new in the working tree say how to run the base too. Their
    # checks are new.
    if (folder / FILE_NAME).exists() and not (target / FILE_NAME).exists():
        settings = yaml.safe_load((folder / FILE_NAME).read_bytes()) or {}
        (target / FILE_NAME).write_text(
            yaml.safe_dump(settings | {"checks": {}}, sort_keys=False)
        )


def contents_of(folder: Path) -> dict[str, str]:
    """A digest of each file, whatever its line ends are."""
    files = (
        f
        for f in sorted(folder.rglob("*"))
        if f.is_file() and "__pycache__" not in f.parts
    )
    return {
        file.relative_to(folder).as_posix(): (
            hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
        )
        for file in files
    }


def open_side(
    folder: Path,
    attributes: Mapping[str, Any],
    options: WorkspaceRunOptions,
    onelake: Path | None = None,
) -> Workspace:
    """With its tables in `onelake`, if that is given, and without alerts or retries."""
    workspace = api.open_workspace(
        folder, attributes, on_fabric=False, choice=options.choice
    )
    site = workspace.site
    if onelake:
        spark = LocalSparkResource(
            folder=str(onelake / OWN_LAKEHOUSE),
            compute=site.spark.compute,
            timeout_minutes=site.spark.timeout_minutes,
        )
        site = LocalSite(site.project, spark, onelake)
    timing = workspace.timing.model_copy(update={"retries": 0})
    return replace(workspace, site=site, timing=timing, alerting=Alerting())


@dataclass
class Sides:
    inputs: OriginalInputs
    options: WorkspaceRunOptions
    attributes: Mapping[str, Any]
    show: Callable[[str], None]

    def open(
        self, folder: Path, onelake: Path | None = None, **attributes: Any
    ) -> Workspace:
        return open_side(
            folder, {**self.attributes, **attributes}, self.options, onelake
        )

    def run(self, folder: Path, onelake: Path, at: datetime) -> Side:
        """Without the checks, so that a failed one holds back no table from the comparison."""
        if not onelake.exists():
            self.inputs.copy_to(onelake)
        side = Side(onelake=onelake, at=at)

        def show(message: str) -> None:
            if started := _CELL_STARTED.fullmatch(message):
                side.notebooks_run.add(started[1])
            self.show(message)

        workspace = self.open(folder, onelake, checks={})
        workspace.job.checked_models = []
        side.faults = run_apart(workspace, replace(self.options, at=at), show)
        return side

    def kept_run(self, folder: Path, home: Path, name: str, at: datetime) -> Side:
        """A run of the base, which is made only if `home` does not have it."""
        record = home / f"{name}.json"
        if (
            record.exists()
            and not (kept := Side.model_validate_json(record.read_bytes())).faults
        ):
            return kept
        shutil.rmtree(home / name, ignore_errors=True)
        try:
            side = self.run(folder, home / name, at)
        except SettingsError as error:
            side = Side(onelake=home / name, at=at, faults=[str(error)])
        record.write_text(side.model_dump_json())
        return side

    def home_of(self, base: Path, folder: Path) -> Path:
        """Where the base's results are kept: for one day, and one base for each workspace."""
        stamps = [
            (file, file.lstat().st_size, file.lstat().st_mtime_ns)
            for file in self.inputs.files
            if not file.is_dir()
        ]
        settings = {k: v for k, v in self.attributes.items() if not callable(v)}
        version = metadata.version("fabric-assets")
        today = datetime.now(UTC).date()
        key = fingerprint(
            contents_of(base), stamps, self.options, settings, version, today
        )
        own = cache() / "diffs" / fingerprint(folder.resolve())
        for other in own.glob("*"):
            if other.name != key:
                shutil.rmtree(other)
        (own / key).mkdir(parents=True, exist_ok=True)
        return own / key

    def run_what_changed(
        self, folder: Path, onelake: Path, base: Side, steps: list[Step]
    ) -> Side:
        """Starts from the base's result, with these steps' tables as they were before any run."""
        original = Side(onelake=onelake.with_name("original"), at=base.at)
        self.inputs.copy_to(original.onelake)
        entries = [
            e
            for e in base.onelake.rglob("*")
            if OWN_LAKEHOUSE not in e.relative_to(base.onelake).parts[:1]
        ]
        copy_entries(entries, base.onelake, onelake)
        made = Side(onelake=onelake, at=base.at).tables()
        given = original.tables()
        for name in {str(table) for step in steps for table in step.reading.writes}:
            if name in made:
                shutil.rmtree(made[name])
            if name in given:
                shutil.copytree(
                    given[name], onelake / given[name].relative_to(original.onelake)
                )
        choice = replace(
            self.options.choice, notebooks=[step.entry.path for step in steps]
        )
        narrowed = replace(
            self,
            options=replace(
                self.options, choice=replace(choice, pipeline=None, parameters={})
            ),
        )
        return narrowed.run(folder, onelake, base.at)


def steps_to_run_again(
    base: WorkspaceJob, head: WorkspaceJob, changed_names: set[str]
) -> list[Step] | None:
    """Those that a change can reach.

    None unless the others are certain to give what they gave.
    """

    def outline(job: WorkspaceJob) -> list[Any]:
        return [
            (s.name, s.reading.writes, sorted(one.name for one in s.after))
            for s in job.steps
        ]

    def changed(step: Step) -> set[Any]:
        return set(step.reading.places(*FILLING, *REMOVING, "update", "declare"))

    def is_plain(step: Step) -> bool:
        effects = step.reading.effects
        is_open = (
            unresolved_in(step.reading, step.name, step.config) or step.config.writes
        )
        is_elsewhere = any(
            effect.is_view or effect.kind == "maintain" for effect in effects
        )
        return not (step.is_pipeline or is_open or is_elsewhere)

    if outline(base) != outline(head) or not all(
        map(is_plain, (*base.steps, *head.steps))
    ):
        return None
    pairs = list(zip(base.steps, head.steps, strict=True))
    edited = [
        new
        for old, new in pairs
        if old.code_version != new.code_version or new.name in changed_names
    ]
    reached = reachable(edited, head.followers.__getitem__)
    others = [step for step in head.steps if step not in reached]
    for old, new in ((old, new) for old, new in pairs if new in reached):
        written = changed(old) | changed(new)
        later = [step for step in others if step not in upstream_of(new)]
        used = {effect.place for step in others for effect in step.reading.effects}
        is_shared = not written.isdisjoint(used) or written != set(new.reading.writes)
        reads = new.reading.places("read")
        is_overtaken = any(
            p.overlaps(r) for step in later for p in changed(step) for r in reads
        )
        if is_shared or is_overtaken or new.is_setup:
            return None
    return [step for step in head.steps if step in reached] or None
