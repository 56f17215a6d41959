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
from fabric_assets.lakehouse.names import Location, table_name
from fabric_assets.project.analysis.effects import FILLING, REMOVING
from fabric_assets.project.job import WorkspaceJob
from fabric_assets.project.lineage.graph import reachable
from fabric_assets.project.notebooks import unresolved_in
from fabric_assets.project.settings import FILE_NAME
from fabric_assets.project.steps import Step, upstream_of
from fabric_assets.workspace.original_inputs import OriginalInputs, copy_entries
from fabric_assets.workspace.sites import OWN_LAKEHOUSE, LocalTarget
from fabric_assets.workspace.workspace import Workspace

_CELL_STARTED = re.compile(r"Running (.*), cell \d+\.")


class Side(BaseModel):
    """One run's result."""

    onelake: Path
    at: datetime
    faults: list[str] = []
    notebooks_run: set[str] = set()

    def tables(self) -> dict[str, Path]:
        """The folder of each of the user's tables, by name. Shortcuts are left out."""
        everything = tables_in_onelake(self.onelake).items()
        own = f"{OWN_LAKEHOUSE}."
        return {
            name: folder
            for name, folder in everything
            if not (name.startswith(own) or _is_shortcut(folder))
        }


def tables_in_onelake(onelake: Path) -> dict[str, Path]:
    """Each table's folder, by the name that `plan` shows."""
    tables = {}
    for folder in sorted(
        [*onelake.glob("*/Tables/*"), *onelake.glob("*/Tables/*/*")],
    ):
        lakehouse, _, *rest = folder.relative_to(onelake).parts
        if is_table(folder):
            tables[
                table_name([part.lower() for part in (lakehouse, *rest)])
            ] = folder
    return tables


def _is_shortcut(folder: Path) -> bool:
    is_link = folder.is_symlink() or folder.parent.is_symlink()
    return is_link and "Tables" in folder.resolve().parts


def read(table: Path | None) -> pl.LazyFrame | None:
    return scan(DeltaTable(table), {}) if table else None


def export(folder: Path, revision: str, target: Path) -> None:
    """Writes the folder, as that commit has it, to `target`. It changes nothing in git."""

    def git(*arguments: str, where: Path = folder) -> bytes:
        done = subprocess.run(
            ["git", *arguments],
            cwd=where,
            capture_output=True,
            check=False,
        )
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip()
            raise SettingsError(
                f"git cannot give {folder} at {revision}. {cause}",
            )
        return done.stdout

    top = Path(git("rev-parse", "--show-toplevel").decode().strip())
    commit = git(
        "rev-parse",
        "--verify",
        "--end-of-options",
        f"{revision}^{{commit}}",
    ).decode()
    within = (
        folder.resolve().relative_to(top.resolve()).as_posix().removeprefix(".")
    )
    archive = git("archive", f"{commit.strip()}:{within}", where=top)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(target, filter="data")
    # Settings that are new in the working tree say how to run the base too. Their
    # checks are new.
    if (folder / FILE_NAME).exists() and not (target / FILE_NAME).exists():
        settings = yaml.safe_load((folder / FILE_NAME).read_bytes()) or {}
        (target / FILE_NAME).write_text(
            yaml.safe_dump(settings | {"checks": {}}, sort_keys=False),
        )


def contents_of(folder: Path) -> dict[str, str]:
    """A digest of each file, whatever its line ends are."""
    digests = {}
    for file in sorted(folder.rglob("*")):
        if file.is_file() and "__pycache__" not in file.parts:
            content = file.read_bytes().replace(b"\r\n", b"\n")
            name = file.relative_to(folder).as_posix()
            digests[name] = hashlib.sha256(content).hexdigest()
    return digests


def open_side(
    folder: Path,
    attributes: Mapping[str, Any],
    options: WorkspaceRunOptions,
    onelake: Path | None = None,
) -> Workspace:
    """Opens a folder to run locally, without alerts or retries.

    Its tables are in `onelake`, if that is given.
    """
    workspace = api.open_workspace(
        folder,
        attributes,
        on_fabric=False,
        choice=options.choice,
    )
    target = workspace.target
    if onelake:
        spark = LocalSparkResource(
            folder=str(onelake / OWN_LAKEHOUSE),
            compute=target.spark.compute,
            timeout_minutes=target.spark.timeout_minutes,
        )
        target = LocalTarget(target.project, spark, onelake)
    timing = workspace.timing.model_copy(update={"retries": 0})
    return replace(workspace, target=target, timing=timing, alerting=Alerting())


@dataclass
class Sides:
    """Runs either side of a diff, on the same inputs and with the same options."""

    inputs: OriginalInputs
    options: WorkspaceRunOptions
    attributes: Mapping[str, Any]
    show: Callable[[str], None]

    def open(
        self,
        folder: Path,
        onelake: Path | None = None,
        **attributes: Any,
    ) -> Workspace:
        return open_side(
            folder,
            {**self.attributes, **attributes},
            self.options,
            onelake,
        )

    def run(self, folder: Path, onelake: Path, at: datetime) -> Side:
        """Runs the folder's job in `onelake`, which starts as a copy of the inputs.

        It runs no checks, so that a failed one holds back no table from the comparison.
        """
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

    def kept_run(
        self,
        folder: Path,
        home: Path,
        name: str,
        at: datetime,
    ) -> Side:
        """A run of the base, which is made only if `home` does not have it."""
        record = home / f"{name}.json"
        if record.exists():
            kept = Side.model_validate_json(record.read_bytes())
            if not kept.faults:
                return kept
        shutil.rmtree(home / name, ignore_errors=True)
        try:
            side = self.run(folder, home / name, at)
        except SettingsError as error:
            side = Side(onelake=home / name, at=at, faults=[str(error)])
        record.write_text(side.model_dump_json())
        return side

    def prepare_cache(self, base: Path, folder: Path) -> Path:
        """Makes and returns the cache folder for the base's results.

        `base` is the base commit's copy of the workspace, and `folder` is the working tree's.
        Results are kept for one day, and for one base of each workspace. Others are deleted.
        """
        stamps = [
            (file, file.lstat().st_size, file.lstat().st_mtime_ns)
            for file in self.inputs.files
            if not file.is_dir()
        ]
        # A function, such as a translation, changes no table and has no lasting hash.
        settings = {
            name: value
            for name, value in self.attributes.items()
            if not callable(value)
        }
        version = metadata.version("fabric-assets")
        today = datetime.now(UTC).date()
        key = fingerprint(
            contents_of(base),
            stamps,
            self.options,
            settings,
            version,
            today,
        )
        workspace_cache = cache() / "diffs" / fingerprint(folder.resolve())
        for other in workspace_cache.glob("*"):
            if other.name != key:
                shutil.rmtree(other)
        (workspace_cache / key).mkdir(parents=True, exist_ok=True)
        return workspace_cache / key

    def run_what_changed(
        self,
        folder: Path,
        onelake: Path,
        base: Side,
        steps: list[Step],
    ) -> Side:
        """Runs only `steps`, on a copy of the base's result.

        Their own tables are first put back to what they were before any run.
        """
        original = Side(onelake=onelake.with_name("original"), at=base.at)
        self.inputs.copy_to(original.onelake)
        entries = [
            entry
            for entry in base.onelake.rglob("*")
            if OWN_LAKEHOUSE not in entry.relative_to(base.onelake).parts[:1]
        ]
        copy_entries(entries, base.onelake, onelake)
        made = Side(onelake=onelake, at=base.at).tables()
        given = original.tables()
        for name in {
            str(table) for step in steps for table in step.reading.writes
        }:
            if name in made:
                shutil.rmtree(made[name])
            if name in given:
                shutil.copytree(
                    given[name],
                    onelake / given[name].relative_to(original.onelake),
                )
        notebooks = [step.entry.path for step in steps]
        choice = replace(
            self.options.choice,
            notebooks=notebooks,
            pipeline=None,
            parameters={},
        )
        narrowed = replace(self, options=replace(self.options, choice=choice))
        return narrowed.run(folder, onelake, base.at)


def steps_to_run_again(
    base: WorkspaceJob,
    head: WorkspaceJob,
    changed_names: set[str],
) -> list[Step] | None:
    """The head's steps that a change can reach, or None if the whole job must run.

    A step is left out only if it is certain to give what it gave in the base.
    """
    if _outline(base) != _outline(head):
        return None
    if not all(_has_known_effects(step) for step in (*base.steps, *head.steps)):
        return None

    pairs = list(zip(base.steps, head.steps, strict=True))
    edited = [
        new
        for old, new in pairs
        if old.code_version != new.code_version or new.name in changed_names
    ]
    reached = reachable(edited, head.followers.__getitem__)
    others = [step for step in head.steps if step not in reached]
    for old, new in pairs:
        if new in reached and not _can_run_without(old, new, others):
            return None
    return [step for step in head.steps if step in reached] or None


def _outline(job: WorkspaceJob) -> list[Any]:
    """Each step's name, its tables and the steps that it waits for."""
    outline = []
    for step in job.steps:
        waits_for = sorted(earlier.name for earlier in step.after)
        outline.append((step.name, step.reading.writes, waits_for))
    return outline


def _changed_by(step: Step) -> set[Location]:
    return set(step.reading.places(*FILLING, *REMOVING, "update", "declare"))


def _has_known_effects(step: Step) -> bool:
    """Whether the step is a notebook whose code shows all that it changes."""
    unresolved = unresolved_in(step.reading, step.name, step.config)
    if step.is_pipeline or unresolved or step.config.writes:
        return False
    return not any(
        effect.is_view or effect.kind == "maintain"
        for effect in step.reading.effects
    )


def _can_run_without(old: Step, new: Step, others: list[Step]) -> bool:
    """Whether a step can run again on the base's result, while `others` do not."""
    written = _changed_by(old) | _changed_by(new)
    used_by_others = {
        effect.place for step in others for effect in step.reading.effects
    }
    if (
        new.is_setup
        or written & used_by_others
        or written != set(new.reading.writes)
    ):
        return False

    # If a later step changes one of its inputs, the base's result has lost that input.
    later = [step for step in others if step not in upstream_of(new)]
    changed_later = [
        location for step in later for location in _changed_by(step)
    ]
    inputs = new.reading.places("read")
    return not any(
        changed.overlaps(source)
        for changed in changed_later
        for source in inputs
    )
