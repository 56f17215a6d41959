"""`diff`: what a change to a workspace does to its tables."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from fabric_assets.checks.diff import TableDiff, compare, unrepeatable_columns
from fabric_assets.cli.diff_sides import (
    Side,
    Sides,
    contents_of,
    export,
    open_side,
    read,
    steps_to_run_again,
)
from fabric_assets.cli.output import err
from fabric_assets.cli.project import workspace_attributes
from fabric_assets.cli.run import show_progress
from fabric_assets.cli.workspace_run import WorkspaceRunOptions
from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.names import Location
from fabric_assets.notebook_source.folder import Folder
from fabric_assets.project.lineage.graph import reachable
from fabric_assets.project.model_gaps import Gap
from fabric_assets.project.settings import FILE_NAME, matches
from fabric_assets.workspace.model_checks import ModelChecks
from fabric_assets.workspace.original_inputs import OriginalInputs
from fabric_assets.workspace.sites import LocalTarget
from fabric_assets.workspace.specs import SOURCES_EXIST
from fabric_assets.workspace.table_checks import CheckOutcome, TableChecks
from fabric_assets.workspace.tables import Tables, changed_rows
from fabric_assets.workspace.workspace import Workspace


@dataclass
class DiffReport:
    changed_items: list[str]
    tables: dict[str, TableDiff] = field(default_factory=dict)
    # Those that use a changed table.
    models: list[str] = field(default_factory=list)
    # Of the head's run. They may quote data.
    failures: list[str] = field(default_factory=list)
    new_check_failures: list[str] = field(default_factory=list)
    # On what the diff cannot show.
    notes: list[str] = field(default_factory=list)

    @property
    def has_passed(self) -> bool:
        return not (self.failures or self.new_check_failures)


def diff(
    folder: Path,
    revision: str,
    options: WorkspaceRunOptions,
) -> DiffReport:
    """Runs the folder at `revision` (the base) and as it is now (the head), and compares."""
    attributes = workspace_attributes(folder, options.module)
    with (
        tempfile.TemporaryDirectory(prefix="fabric-assets-") as name,
        err.status("") as status,
    ):
        scratch = Path(name).resolve()
        base_folder = scratch / "base" / folder.resolve().name
        export(folder, revision, base_folder)
        show = partial(show_progress, status)
        workspace = open_side(folder, attributes, options)
        workspace.job.require_runnable()
        assert isinstance(workspace.target, LocalTarget)
        sides = Sides(
            OriginalInputs(workspace, workspace.target.onelake),
            options,
            attributes,
            show,
        )
        return _Comparison(sides, workspace, base_folder, scratch).report()


class _Comparison:
    """Runs the base and the head of one diff, and builds its report."""

    def __init__(
        self,
        sides: Sides,
        head: Workspace,
        base_folder: Path,
        scratch: Path,
    ) -> None:
        self._sides = sides
        self._workspace = head
        self._folder = head.job.project.folder.path
        self._base_folder = base_folder
        self._scratch = scratch
        self._began = datetime.now(UTC)
        self._still_failing: list[str] = []
        self._incomparable: list[str] = []
        self._home = sides.prepare_cache(base_folder, self._folder)
        self._changed = _changed_items(
            Folder(base_folder),
            head.job.project.folder,
        )

    def report(self) -> DiffReport:
        at = self._sides.options.at or datetime.now(UTC)
        base = self._sides.kept_run(self._base_folder, self._home, "first", at)
        head = self._run_head(base)
        report = DiffReport(
            [f"{name} ({kind})" for kind, name in self._changed],
        )
        report.tables = self._compare(base, head)
        report.failures = head.faults
        report.new_check_failures = self._new_check_failures(base, head)
        report.new_check_failures += self._newly_broken_models(base, head)
        changed = {
            name
            for name, table in report.tables.items()
            if table.status != "same"
        }
        report.models = self._models_on(changed)
        report.notes = list(self._blind_spots(base, head, changed))
        for fault in base.faults:
            err.print(f"In the base: {fault}", style="yellow")
        return report

    def _models_on(self, changed: set[str]) -> list[str]:
        """The semantic models that use a changed table, also through views and shortcuts."""
        manifest = self._workspace.job.manifest

        def views_and_shortcuts_of(table: Location) -> list[Location]:
            entries = map(
                manifest.table_at.get,
                manifest.lineage.targets_of(table),
            )
            return [
                entry.place
                for entry in entries
                if entry and entry.kind != "table"
            ]

        tables = [
            table.place
            for table in manifest.tables
            if str(table.place) in changed
        ]
        reached = reachable(tables, views_and_shortcuts_of)
        return [
            model.name
            for model in manifest.models
            if not reached.isdisjoint(model.tables)
        ]

    def _run_head(self, base: Side) -> Side:
        """Runs the working tree: only the steps that the change reaches, if that is safe."""
        onelake = self._scratch / "head"
        kinds = {kind for kind, _ in self._changed}
        if not base.faults and kinds == {"Notebook"}:
            base_job = self._sides.open(self._base_folder, checks={}).job
            names = {name for _, name in self._changed}
            if steps := steps_to_run_again(
                base_job,
                self._workspace.job,
                names,
            ):
                return self._sides.run_what_changed(
                    self._folder,
                    onelake,
                    base,
                    steps,
                )
        return self._sides.run(self._folder, onelake, base.at)

    def _compare(self, base: Side, head: Side) -> dict[str, TableDiff]:
        """Compares each table of the two runs.

        If a table differs, the base runs a second time. Columns that differ between its
        two runs, such as a load time, are then ignored.
        """
        before = base.tables()
        after = head.tables()
        unique_keys = self._unique_keys()
        second_run: dict[str, Path] | None = None
        tables = {}
        for name in sorted({*before, *after}):
            old = read(before.get(name))
            new = read(after.get(name))
            keys = unique_keys.get(name, ())
            tables[name] = compare(old, new, keys=keys)
            if old is None or tables[name].status != "changed":
                continue

            if second_run is None:
                second_run = self._run_base_again(base).tables()
            repeated = read(second_run.get(name))
            ignored = (
                [] if repeated is None else unrepeatable_columns(old, repeated)
            )
            tables[name] = compare(old, new, ignored, keys)
            if len(ignored) == len(old.collect_schema()):
                # Nothing shows that it is the same.
                tables[name].status = "changed"
                self._incomparable.append(name)
        return tables

    def _unique_keys(self) -> dict[str, list[Sequence[str]]]:
        """The columns of each `unique` check, by table. Rows can be matched by them."""
        keys: dict[str, list[Sequence[str]]] = {}
        for table, checks in self._workspace.rules.items():
            keys[str(table)] = [
                rule.columns
                for rule in checks.rules
                if rule.title.startswith("unique")
            ]
        return keys

    def _run_base_again(self, base: Side) -> Side:
        self._sides.show(
            "Finding what differs between any two runs of the base.",
        )
        return self._sides.kept_run(
            self._base_folder,
            self._home,
            "second",
            base.at,
        )

    def _new_check_failures(self, base: Side, head: Side) -> list[str]:
        """Describes each of the working tree's checks that fails anew, or on more rows."""

        def failures(side: Side) -> dict[tuple[str, str], CheckOutcome]:
            workspace = self._sides.open(self._folder, side.onelake)
            tables = Tables(workspace.target.lakehouse)
            checks = TableChecks(
                workspace.job,
                workspace.rules,
                None,
                tables,
                side.at,
            )
            failed = {}
            for table in workspace.rules_of_a_run:
                for name, outcome in checks.judge(table, "").outcomes.items():
                    if outcome.fault:
                        failed[str(table), name] = outcome
            return failed

        on_head = failures(head)
        on_base = failures(base) if on_head else {}
        base_checks = self._base_checks()
        new = []
        for check, outcome in on_head.items():
            # A check that the change itself brings has no earlier result.
            earlier = on_base.get(check) if check in base_checks else None
            if earlier and _is_no_worse(outcome, earlier):
                self._still_failing.append(", ".join(check))
            else:
                new.append(outcome.summary)
        return new

    def _newly_broken_models(self, base: Side, head: Side) -> list[str]:
        """Describes each table or column that a semantic model lacks since the change.

        Each side's own models are checked on its own tables. What was missing before is
        only noted.
        """
        head_gaps = self._model_gaps(self._folder, head)
        if not head_gaps or base.faults:
            return [
                str(gap)
                for gap in head_gaps
                if gap.is_certain and not head.faults
            ]

        base_gaps = self._model_gaps(self._base_folder, base)
        known_gaps = {(gap.model, gap.table, gap.column) for gap in base_gaps}
        base_models = self._sides.open(
            self._base_folder,
            checks={},
        ).job.manifest.models
        used_tables = {
            used.place for model in base_models for used in model.direct_lake
        }
        missing_tables = {gap.table for gap in base_gaps if not gap.column}
        was_there = used_tables - missing_tables

        new = []
        for gap in head_gaps:
            if (gap.model, gap.table, gap.column) in known_gaps:
                if gap.is_certain:
                    self._still_failing.append(f"{gap.model}, {SOURCES_EXIST}")
            elif gap.is_certain or gap.table in was_there:
                new.append(str(replace(gap, is_certain=True)))
        return new

    def _model_gaps(self, folder: Path, side: Side) -> list[Gap]:
        """What the folder's semantic models use and the side's tables lack."""
        workspace = self._sides.open(folder, side.onelake, checks={})
        job = workspace.job
        checks = ModelChecks(
            job,
            Tables(workspace.target.lakehouse),
            on_fabric=False,
        )
        gaps: list[Gap] = []
        for model in job.manifest.models:
            if not matches(model.name, job.project.config.exclude):
                gaps += checks.gaps(model)
        return gaps

    def _base_checks(self) -> set[tuple[str, str]]:
        """The table and name of each check that the base has."""
        try:
            rules = self._sides.open(self._base_folder).rules
        except SettingsError:
            return set()
        return {
            (str(table), name)
            for table, own in rules.items()
            for name in own.names
        }

    def _blind_spots(
        self,
        base: Side,
        head: Side,
        differing: set[str],
    ) -> Iterator[str]:
        """Yields a note on each thing that the diff cannot show."""
        if base.faults:
            yield (
                "The base did not run to its end, so some of its tables may be missing."
            )
        for name in self._incomparable:
            yield (
                f"{name} differs too much between two runs of the base to be compared."
            )
        if self._still_failing:
            checks = "; ".join(dict.fromkeys(self._still_failing))
            yield f"These checks fail on the base too: {checks}."
        tables = Tables(
            self._sides.open(self._folder, head.onelake).target.lakehouse,
        )
        entries = {
            entry.name: entry
            for entry in self._workspace.job.manifest.notebooks
        }
        for kind, name in self._changed:
            if kind != "Notebook" or name not in entries:
                continue
            written = entries[name].reading.writes
            if not differing.isdisjoint(map(str, written)):
                continue
            versions = tables.versions(written)
            commits = []
            for table, version in versions.items():
                earlier = tables.version(table, at=self._began)
                commits += tables.commits(table, earlier, version)
            if name not in head.notebooks_run:
                yield f"{name} did not run, so the diff shows nothing about it."
            elif written and not any(changed_rows(commits).values()):
                yield f"{name} wrote no row, so the diff shows nothing about it."


def _is_no_worse(head: CheckOutcome, base: CheckOutcome) -> bool:
    """Whether a check that fails on both sides fails no worse on the head.

    A check that could not be worked out excuses nothing.
    """
    if head.failing_rows:
        return head.failing_rows <= base.failing_rows
    return head.fault == base.summary


def _changed_items(base: Folder, head: Folder) -> list[tuple[str, str]]:
    """The type and name of each item that was added, removed or edited."""

    def contents(folder: Folder) -> dict[tuple[str, str], object]:
        by_item: dict[tuple[str, str], object] = {}
        for item in folder.items:
            key = (item.type, item.name)
            # Two items may share a name, so the earlier one's contents are kept too.
            by_item[key] = (by_item.get(key), contents_of(item.path))
        settings = folder.path / FILE_NAME
        by_item["settings", FILE_NAME] = (
            settings.exists() and settings.read_text("utf-8")
        )
        return by_item

    before = contents(base)
    after = contents(head)
    return sorted(
        key for key in {*before, *after} if before.get(key) != after.get(key)
    )
