"""What Dagster's UI says about each of a workspace's assets, in Markdown."""

import re
from collections.abc import Sequence
from functools import cache

from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.names import Location
from fabric_assets.project.job import WorkspaceJob
from fabric_assets.project.manifest import ModelEntry, TableEntry
from fabric_assets.project.steps import Step
from fabric_assets.workspace.asset_graph import Asset, AssetGraph

_MOST_CODE_SHOWN = 20_000  # characters. Each of a notebook's tables has a copy
_MOST_NAMES_SHOWN = 8


def as_code(text: object) -> str:
    """Wraps a name in a code span, so that Markdown does not interpret it."""
    return "`{}`".format(" ".join(str(text).replace("`", "").split()))


class Descriptions:
    """Writes each asset's description.

    The graph shows only the first line, which therefore says where the rows come from.
    """

    def __init__(self, job: WorkspaceJob, graph: AssetGraph) -> None:
        self._job = job
        self._graph = graph
        self._code_of = cache(self._notebook_code)

    def of(self, asset: Asset) -> str:
        if isinstance(asset, str):
            return self._of_item(asset)
        step = self._graph.owners.get(asset)
        if isinstance(asset, Step):
            paragraphs = [self._from(asset)]
        elif step and step.is_pipeline:
            paragraphs = [self._makers(asset), self._from(step)]
        elif step:
            paragraphs = [self._from(step)]
        else:
            paragraphs = [self._of_outside(asset)]

        if asset in self._job.skipped_tables:
            paragraphs.append(
                "This machine does not run the activity that fills it.",
            )
        if cut := self._graph.cut.get(asset):
            paragraphs.append(
                f"It is also made from {_some(cut)}. The graph omits that, as it is a"
                " cycle.",
            )
        if step and not step.is_pipeline:
            paragraphs.append(self._code_of(step))
        return "\n\n".join(filter(None, paragraphs))

    def _from(self, step: Step) -> str:
        kind = "pipeline" if step.is_pipeline else "notebook"
        return f"From the {kind} {as_code(step.name)}."

    def _of_item(self, path: str) -> str:
        item = self._graph.items[path]
        if isinstance(item, ModelEntry):
            return (
                f"A semantic model on {len(item.tables)} table(s), "
                f"of which {len(item.direct_lake)} are known to be Direct Lake."
            )
        if any(first.path == path for first in self._job.run_first):
            return f"The {item.type} {as_code(item.name)}, which runs first on Fabric."
        return "A pipeline that copies data in."

    def _of_outside(self, location: Location) -> str:
        """Describes a table or file that no step of the job owns."""
        entry = self._job.manifest.table_at.get(location) or TableEntry(
            place=location,
        )
        sources = self._job.manifest.lineage.sources_of(location)
        if location in self._job.logs:
            return "A log that several notebooks write. Nothing waits for it."
        if entry.kind == "view":
            return f"A view of {_some(sources)}." if sources else "A view."
        if entry.kind == "shortcut":
            return f"A shortcut to {_some(sources) or 'something outside the folder'}."
        if makers := self._makers(location):
            return f"{makers} The job does not write it."
        return "Nothing in the folder is known to fill it."

    def _makers(self, location: Location) -> str:
        makers = [
            flow.maker
            for flow in self._job.manifest.lineage.into.get(location, ())
        ]
        return f"Filled by {_some(makers)}." if makers else ""

    def _notebook_code(self, step: Step) -> str:
        """The notebook's own cells, without those that it `%run`s, as a Markdown code block."""
        project = self._job.project
        try:
            cells = project.folder.notebook(
                project.item(step.entry.path),
            ).code_cells
        except SettingsError:  # its run says why
            return ""
        own_cells = (
            cell for cell in cells if cell.origin.startswith(f"{step.name}, ")
        )
        code = "\n\n".join(
            f"# {cell.origin}\n{cell.code}" for cell in own_cells
        )
        if len(code) > _MOST_CODE_SHOWN:
            code = f"{code[:_MOST_CODE_SHOWN]}\n# The rest is left out here."
        longest_run_of_backticks = max(map(len, re.findall("`*", code)))
        fence = "`" * max(3, longest_run_of_backticks + 1)
        return f"{fence}python\n{code}\n{fence}"


def _some(things: Sequence[object]) -> str:
    shown = ", ".join(map(as_code, things[:_MOST_NAMES_SHOWN]))
    more = len(things) - _MOST_NAMES_SHOWN
    return f"{shown} and {more} more" if more > 0 else shown
