"""A workspace's notebooks on Fabric, and what must hold before any of them starts."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from urllib.parse import unquote

from fabric_assets.engines.fabric.binding import bind
from fabric_assets.engines.fabric.deployment import fetch
from fabric_assets.engines.fabric.resource import FabricSparkResource
from fabric_assets.engines.runner import Compute, Context, Job, Outcome
from fabric_assets.errors import AccessError, SettingsError
from fabric_assets.lakehouse.files import STATE, Lakehouse
from fabric_assets.notebook_source.files import read_notebook
from fabric_assets.notebook_source.formats import Cell
from fabric_assets.notebook_source.notebook import Notebook, Value
from fabric_assets.project.analysis.values import is_known
from fabric_assets.project.lineage.stores import DATABASE_TYPES
from fabric_assets.project.steps import Step
from fabric_assets.workspace.sites import Site


@dataclass
class FabricSite(Site):
    spark: FabricSparkResource
    homes: Sequence[str] = ()  # where the records may be, unless a setting has said

    jobs_outlive_their_step = True
    sees_every_write = False

    def _open(self, name: str) -> Lakehouse:
        kinds = (kind for kind in DATABASE_TYPES if self.project.folder.find(kind, name))
        kind = next(kinds, "Lakehouse")
        return replace(self.spark.connect(), lakehouse_name=name, kind=kind).lakehouse

    def home(self, prefix: str) -> Lakehouse:
        """Where the records are already, so that a new lakehouse does not hide them."""
        for name in self.homes:
            with suppress(AccessError):  # among the objections
                folders, _ = self.lakehouse(name).children(f"{STATE}/{prefix}attempts")
                if any(folder.rpartition("/")[2].startswith("workspace-") for folder in folders):
                    return self.lakehouse(name)
        return super().home(prefix)

    def claim(self, context: Context, scope: str, work: str) -> AbstractContextManager[Job]:
        return self.spark.connect().claim(context, [scope], work)

    def _bound(self, notebook: Notebook) -> Notebook:
        lakehouse = self.project.folder.names(notebook).default or ""
        tag = f"fabric_assets_{self.project.folder.path.name}"
        tag = re.sub(r"\W", "_", tag, flags=re.ASCII) if self.project.config.shared_sessions else ""
        return replace(notebook, lakehouse=lakehouse, must_prove_end=True, session_tag=tag)

    def run(
        self, job: Job, notebook: Notebook, parameters: Mapping[str, Value], compute: Compute
    ) -> Outcome:
        return super().run(job, self._bound(notebook), parameters, compute)

    def objections(self, steps: Iterable[Step]) -> list[str]:
        steps = list(steps)
        found: list[str] = []
        connection = self.spark.connect()
        workspace = connection.workspace
        name = workspace.transport.request("GET", workspace.path).json()["displayName"]
        allowed = {
            text.lower() for text in (workspace.id, name, *self.project.config.allow_workspaces)
        }
        for step in steps:
            found += self._stray_writes(step, allowed)
        paths = (step.entry.path for step in steps if not step.is_pipeline)
        notebooks = (self.project.folder.notebook(self.project.item(path)) for path in paths)
        # Each name is looked up once, however many notebooks have it.
        bound = {
            (b.lakehouse, b.environment, b.has_logical_environment): b
            for b in map(self._bound, notebooks)
        }
        for notebook in bound.values():
            with _noting(found):
                compute = bind(
                    workspace, notebook, connection.lakehouse_id, self.spark.compute
                ).compute
                if compute.environment:
                    workspace.item_id("Environment", compute.environment)
        for lakehouse in sorted(
            {table.lakehouse for step in steps for table in step.reading.writes}
        ):
            with _noting(found):
                self.lakehouse(lakehouse)
        own_steps = [step for step in steps if not step.is_pipeline]
        for child in sorted({name for step in own_steps for name in step.reading.children}):
            with _noting(found):
                self._compare(child)
        return list(dict.fromkeys(found))

    def _stray_writes(self, step: Step, allowed: set[str]) -> Iterator[str]:
        """The code goes to Fabric as it is, so what it names in full is where it writes."""
        moved = {
            name.lower()
            for name, to in self.project.config.lakehouses.items()
            if name.lower() != to.lower()
        }
        for effect in (e for e in step.reading.effects if e.kind != "read"):
            address = re.match(r"(?i)abfss?://([^@/]+)@[^/]*onelake[^/]*/([^/]+)", effect.target)
            named = address[1] if address else effect.place and effect.place.workspace
            if named and is_known(named) and unquote(named).lower() not in allowed:
                yield (
                    f"{effect.cell} writes to the workspace {named}, which is not the target. If "
                    f'that is meant, add `allow_workspaces: ["{named}"]`.'
                )
            qualifiers = (
                [address[2].removesuffix(".Lakehouse")]
                if address
                else effect.target.replace("`", "").split(".")[:-1]
            )
            for old in moved & set(map(str.lower, qualifiers)) - set(
                effect.place.key[1:] if effect.place else ()
            ):
                yield f"{effect.cell} writes to {old} by name, which `lakehouses` cannot move."

    def _compare(self, name: str) -> None:
        """`notebook.run` takes the workspace's own copy, and that copy's helpers."""
        folder, item = self.project.folder, self.project.item(name)
        helpers = {cell.origin.rpartition(", cell ")[0] for cell in folder.notebook(item).cells}
        for one in sorted({name, *helpers} - {""}):
            _, ours = read_notebook(self.project.item(one).path, lambda name, near: None)
            theirs = fetch(self.spark.connect().workspace, one)[1]
            if _code(ours.cells) != _code(theirs.cells):
                raise SettingsError(
                    f"Fabric would run its own copy of {one}, which differs from the folder's. "
                    "Update the workspace from git first."
                )


def _code(cells: Iterable[Cell]) -> list[str]:
    lines = (
        line.rstrip()
        for cell in cells
        if cell.kind != "markdown"
        for line in cell.code.splitlines()
    )
    return [line for line in lines if line and not line.startswith("#")]


@contextmanager
def _noting(objections: list[str]) -> Iterator[None]:
    try:
        yield
    except (AccessError, SettingsError) as error:
        objections.append(str(error))
