"""A workspace's notebooks on Fabric, and what must hold before any of them starts."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property

from fabric_assets.dagster_internals import StepContext
from fabric_assets.engines.fabric.binding import bind
from fabric_assets.engines.fabric.deployment import fetch
from fabric_assets.engines.fabric.resource import FabricSparkResource
from fabric_assets.engines.fabric.workspace import WorkspaceClient
from fabric_assets.engines.runner import Compute, Job, Outcome
from fabric_assets.errors import AccessError, SettingsError
from fabric_assets.lakehouse.files import STATE, Lakehouse
from fabric_assets.notebook_source.notebook import Notebook, Value, plain_values
from fabric_assets.project.lineage.stores import DATABASE_TYPES
from fabric_assets.project.steps import Step
from fabric_assets.workspace import write_guard
from fabric_assets.workspace.in_place import (
    differing_notebook,
    faults_of_a_copy,
    is_attached_as,
    placement_of,
    with_own_name,
)
from fabric_assets.workspace.sites import RunTarget

# How a notebook gets to Fabric does not depend on the day.
_ANY_DAY = "2000-01-01"


@dataclass
class FabricTarget(RunTarget):
    """Runs notebooks in a Fabric workspace, on its lakehouses."""

    spark: FabricSparkResource
    # Where the records may be, unless a setting has said.
    homes: Sequence[str] = ()
    # Of the whole job, whose code may say where a lakehouse is.
    steps: Sequence[Step] = ()

    jobs_outlive_their_step = True
    sees_every_write = False

    @property
    def _workspace(self) -> WorkspaceClient:
        return self.spark.connect().workspace

    def _kind_of(self, name: str) -> str:
        """The type of the item that holds tables under this name, such as Warehouse."""
        kinds = (
            kind
            for kind in DATABASE_TYPES
            if self.project.folder.find(kind, name)
        )
        return next(kinds, "Lakehouse")

    def _open(self, name: str) -> Lakehouse:
        return self._open_in(self._workspace_of_tables(name), name)

    def _open_in(self, workspace: WorkspaceClient, name: str) -> Lakehouse:
        connection = self.spark.connect()
        kind = self._kind_of(name)
        return replace(
            connection,
            workspace=workspace,
            lakehouse_name=name,
            kind=kind,
        ).lakehouse

    def _holder_of(self, lakehouse: str) -> WorkspaceClient:
        """The workspace that a bare lakehouse name leads to.

        That is our own, unless only a workspace of `allow_workspaces` has the lakehouse.
        """
        others = [
            self._workspace.beside(name)
            for name in self.project.config.allow_workspaces
        ]
        if not others:
            return self._workspace
        for workspace in [self._workspace, *others]:
            for item in workspace.items(self._kind_of(lakehouse)):
                if lakehouse.lower() in (item.display_name.lower(), item.id):
                    return workspace
        return self._workspace

    def _workspace_of_tables(self, lakehouse: str) -> WorkspaceClient:
        """Where the job's tables under this lakehouse's name are looked for."""
        if named := self._written_by_address.get(lakehouse.lower()):
            return self._workspace.beside(named)
        return self._holder_of(lakehouse)

    @cached_property
    def _written_by_address(self) -> dict[str, str]:
        """The allowed workspace that the code's writes name, by their lakehouse in lower case."""
        allowed = {
            name.lower() for name in self.project.config.allow_workspaces
        }
        by_lakehouse = {}
        for step in self.steps:
            for effect in write_guard.writes_of(step):
                named = write_guard.workspace_named_by(effect)
                table = effect.place
                if (
                    table
                    and table.is_table
                    and named
                    and named.lower() in allowed
                ):
                    by_lakehouse[table.lakehouse.lower()] = named
        return by_lakehouse

    def home(self, prefix: str) -> Lakehouse:
        """The lakehouse of the records: the one that has them already, if any does.

        So a new lakehouse in the folder does not hide them.
        """
        for name in self.homes:
            with suppress(AccessError):  # among the objections
                # Only here: records in another workspace are not ours.
                lakehouse = self._open_in(self._workspace, name)
                folders, _ = lakehouse.children(f"{STATE}/{prefix}attempts")
                names = (folder.rpartition("/")[2] for folder in folders)
                if any(name.startswith("workspace-") for name in names):
                    return lakehouse
        return super().home(prefix)

    def claim(
        self,
        context: StepContext,
        scope: str,
        work: str,
    ) -> AbstractContextManager[Job]:
        return self.spark.connect().claim(context, [scope], work)

    def _bound(self, notebook: Notebook) -> Notebook:
        """The notebook with the lakehouse and the session that it is to run with."""
        config = self.project.config
        lakehouse = self.project.folder.names(notebook).default or ""
        holder = self._holder_of(lakehouse) if lakehouse else self._workspace
        # The mark on a notebook's commits is a property of its whole session.
        shares = (
            config.shared_sessions
            and config.of(notebook.name).on_failure != "restore"
        )
        tag = re.sub(
            r"\W",
            "_",
            f"fabric_assets_{self.project.folder.path.name}",
            flags=re.ASCII,
        )
        return replace(
            notebook,
            lakehouse=lakehouse,
            lakehouse_workspace=None
            if holder is self._workspace
            else holder.id,
            must_prove_end=True,
            session_tag=tag if shares else "",
        )

    def run(
        self,
        job: Job,
        notebook: Notebook,
        parameters: Mapping[str, Value],
        compute: Compute,
    ) -> Outcome:
        notebook = self._bound(notebook)
        placement = placement_of(
            self._workspace,
            self.project,
            notebook,
            parameters,
        )
        if placement.why_copied:
            _require_a_true_copy(notebook, placement.why_copied)
            notebook = with_own_name(notebook)
        notebook = replace(notebook, in_place_id=placement.in_place_id)
        return super().run(job, notebook, parameters, compute)

    def _as_it_would_run(self, step: Step) -> tuple[Notebook, dict[str, Value]]:
        values = plain_values(step.arguments_on(_ANY_DAY))
        notebook = self.project.folder.notebook(
            self.project.item(step.entry.path),
        )
        if values:
            notebook = notebook.with_parameter_names(values).for_parameters(
                values,
            )
        return self._bound(notebook), values

    def why_copied(self, step: Step) -> str | None:
        """Why a notebook's step would run as a copy. None if it would run in place."""
        notebook, values = self._as_it_would_run(step)
        return placement_of(
            self._workspace,
            self.project,
            notebook,
            values,
        ).why_copied

    def objections(self, steps: Iterable[Step]) -> list[str]:
        """Why these steps must not start: a write that may go astray, or a missing item."""
        steps = list(steps)
        notebook_steps = [step for step in steps if not step.is_pipeline]
        config = self.project.config
        workspace = self._workspace
        workspace_name = workspace.transport.request(
            "GET",
            workspace.path,
        ).json()["displayName"]
        allowed = {
            text.lower()
            for text in (workspace.id, workspace_name, *config.allow_workspaces)
        }
        moved = {
            old.lower()
            for old, new in config.lakehouses.items()
            if old.lower() != new.lower()
        }

        objections: list[str] = []
        for step in steps:
            objections += write_guard.writes_to_other_workspaces(step, allowed)
        checked_bindings: set[object] = set()
        for step in notebook_steps:
            objections += write_guard.writes_to_moved_lakehouses(step, moved)
            objections += write_guard.unresolved_writes(step)
            with _noting(objections):
                self._check_notebook(step, checked_bindings)
        written = {
            table.lakehouse for step in steps for table in step.reading.writes
        }
        for lakehouse in sorted(written):
            with _noting(objections):
                self.lakehouse(lakehouse)
                self._require_one_workspace(lakehouse, notebook_steps)
        return list(dict.fromkeys(objections))

    def _check_notebook(
        self,
        step: Step,
        checked_bindings: set[object],
    ) -> None:
        """Raises the first objection to a notebook, apart from those to its writes."""
        notebook, _ = self._as_it_would_run(step)
        if notebook.lakehouse_variables and not step.config.lakehouse:
            raise SettingsError(
                f"{step.name} takes its default lakehouse from a variable library,"
                " whose active values are not in git. Say which it is in"
                f" fabric-assets.yaml, as `notebooks: {{{step.name}: {{lakehouse:"
                " <name>}}`.",
            )
        # Each name is looked up once, however many notebooks have it.
        binding = (
            notebook.lakehouse,
            notebook.environment,
            notebook.has_logical_environment,
        )
        if binding not in checked_bindings:
            checked_bindings.add(binding)
            usual_id = self.spark.connect().lakehouse_id
            compute = bind(
                self._workspace,
                notebook,
                usual_id,
                self.spark.compute,
            ).compute
            if compute.environment:
                self._workspace.item_id("Environment", compute.environment)
        for child in step.reading.children:
            self._check_child(notebook, child)
        if any(faults_of_a_copy(notebook)) and (
            why_copied := self.why_copied(step)
        ):
            _require_a_true_copy(notebook, why_copied)

    def _check_child(self, parent: Notebook, name: str) -> None:
        """Raises if a notebook that `parent` runs is not in the workspace as it should be.

        `notebook.run` takes the workspace's own notebook, with its helpers and its lakehouse.
        """
        item = self.project.item(name)
        if differing := differing_notebook(
            self._workspace,
            self.project.folder,
            item,
        ):
            raise SettingsError(
                f"Fabric would run its own copy of {differing}, which differs from the"
                " folder's. Update the workspace from git first.",
            )
        _, child = fetch(self._workspace, name)
        inherits = (
            "useRootDefaultLakehouse" in parent.source
            or not child.keeps_own_lakehouse
        )
        if not (inherits or is_attached_as(self._workspace, child, parent)):
            raise SettingsError(
                f"{parent.name} runs {name}, which has another default lakehouse in the"
                f" workspace. Attach {name} to {parent.lakehouse or 'none'} there, or"
                ' give it the argument `"useRootDefaultLakehouse": True`.',
            )

    def _require_one_workspace(
        self,
        lakehouse: str,
        steps: Sequence[Step],
    ) -> None:
        """Raises if the job uses lakehouses of this name in two workspaces.

        A table is known by its lakehouse's name, so that must lead to one place.
        """
        named = self._written_by_address.get(lakehouse.lower())
        if named is None:
            return
        # A cell that uses the lakehouse, by the workspace that it names, or by None.
        uses = {}
        for step in steps:
            for effect in step.reading.effects:
                table = effect.place
                if not (table and table.is_table):
                    continue
                if table.lakehouse.lower() == lakehouse.lower():
                    uses[write_guard.workspace_named_by(effect)] = effect.cell
        for other, cell in uses.items():
            workspace = (
                self._workspace.beside(other)
                if other
                else self._holder_of(lakehouse)
            )
            if workspace.id != self._workspace.beside(named).id:
                raise SettingsError(
                    f"The job writes to {lakehouse} in the workspace {named}, and"
                    f" {cell} uses a {lakehouse} elsewhere. Their tables cannot be told"
                    " apart, so rename one.",
                )


def _require_a_true_copy(notebook: Notebook, why_copied: str) -> None:
    """Raises if a copy of the notebook would not do what the notebook does."""
    if faults := list(faults_of_a_copy(notebook)):
        raise SettingsError(
            f"{notebook.name} can only run in place, because {' and '.join(faults)}. "
            f"It would be copied, because {why_copied}.",
        )


@contextmanager
def _noting(objections: list[str]) -> Iterator[None]:
    """Adds the message of an access or settings error to `objections`, and goes on."""
    try:
        yield
    except (AccessError, SettingsError) as error:
        objections.append(str(error))
