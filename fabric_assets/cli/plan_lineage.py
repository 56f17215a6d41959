"""`plan FOLDER TABLE`: what is upstream and downstream of one table, and the lineage as JSON."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from fabric_assets.cli.output import out, some
from fabric_assets.lakehouse.names import Location
from fabric_assets.project.job import WorkspaceJob
from fabric_assets.project.lineage.graph import Flow, reachable
from fabric_assets.project.manifest import Manifest

_COLUMNS_SHOWN = 12

# Each line, and where it leads on.
Branches = Callable[[Location], list[tuple[str, Location | None]]]


def lineage_as_json(manifest: Manifest) -> dict[str, Any]:
    edges = manifest.lineage.edges()
    return {
        "edges": [[str(source), str(target)] for source, target in edges],
        "edge_makers": [
            {
                "upstream": str(source),
                "downstream": str(target),
                "made_by": makers,
            }
            for (source, target), makers in edges.items()
        ],
        "cycles": [
            list(map(str, cycle)) for cycle in manifest.lineage.cycles()
        ],
        "models": {
            model.name: sorted(map(str, model.tables))
            for model in manifest.models
        },
    }


def show_table(job: WorkspaceJob, table: Location, *, as_json: bool) -> None:
    """Prints what a table is, and the trees of what is upstream and downstream of it."""
    manifest = job.manifest
    if as_json:
        print(json.dumps(_table_as_json(manifest, table), indent=1))
        return
    entry = manifest.table_at[table]
    owner = job.owners.get(table) or job.skipped_tables.get(table)
    role = (
        f"the job's step {owner.name} writes it"
        if owner
        else "the job does not write it"
    )
    out.print(
        f"{table}: a {entry.kind} of the {entry.store_type} {table.lakehouse}, and"
        f" {role}.",
    )
    if entry.columns:
        out.print(f"Columns: {some(list(entry.columns), _COLUMNS_SHOWN)}")

    def upstream(location: Location) -> list[tuple[str, Location | None]]:
        lines: list[tuple[str, Location | None]] = []
        for flow in manifest.lineage.into.get(location, ()):
            lines += (
                (f"{source}{_by(flow)}", source) for source in flow.sources
            )
            if not flow.sources:
                lines.append((f"no table of the folder{_by(flow)}", None))
        return lines

    def downstream(location: Location) -> list[tuple[str, Location | None]]:
        lines: list[tuple[str, Location | None]] = []
        for flow in manifest.lineage.out_of.get(location, ()):
            lines.append((f"{flow.target}{_by(flow)}", flow.target))
        for model in manifest.models:
            if location in model.tables:
                lines.append((f"the semantic model {model.name}", None))
        return lines

    for title, branches in [("Upstream", upstream), ("Downstream", downstream)]:
        out.print(f"\n{title}", style="bold")
        out.print(
            "\n".join(_tree(table, branches))
            or "  Nothing that the folder tells.",
        )


def _by(flow: Flow) -> str:
    """The note on what makes a flow, such as "  (by Silver)"."""
    is_view = flow.maker == f"view {flow.target}"
    return "  (by a view)" if is_view else f"  (by {flow.maker})"


def _tree(root: Location, branches: Branches) -> Iterator[str]:
    """Yields the indented lines of a tree, depth first.

    What lies beyond a table is shown only where that table first appears.
    """
    shown = {root}
    waiting = [
        (1, line, location) for line, location in reversed(branches(root))
    ]
    while waiting:
        depth, line, location = waiting.pop()
        beyond = branches(location) if location else []
        if location == root:
            line += ", which closes a cycle"
        elif location in shown and beyond:
            line += ", as above"
        elif location:
            shown.add(location)
            waiting += ((depth + 1, *branch) for branch in reversed(beyond))
        yield "  " * depth + line


def _table_as_json(manifest: Manifest, table: Location) -> dict[str, Any]:
    lineage = manifest.lineage
    upstream = reachable(lineage.sources_of(table), lineage.sources_of)
    downstream = reachable(lineage.targets_of(table), lineage.targets_of)
    reached = {table, *downstream}
    return {
        "table": str(table),
        "upstream": sorted(map(str, upstream)),
        "downstream": sorted(map(str, downstream)),
        "models": [
            model.name
            for model in manifest.models
            if not reached.isdisjoint(model.tables)
        ],
    }
