"""`check` and `sql`: looking at a workspace's tables as they are.

Neither runs a notebook.
"""

from collections.abc import Sequence

import polars as pl

from fabric_assets.checks.queries import parse_query, run_query
from fabric_assets.cli.diff_sides import tables_in_onelake
from fabric_assets.cli.output import err, out, print_frame, print_table
from fabric_assets.errors import ChoiceNeeded
from fabric_assets.lakehouse.catalog import scan
from fabric_assets.lakehouse.names import Location, table_name
from fabric_assets.project.model_gaps import summary_of
from fabric_assets.project.settings import matches, unknown
from fabric_assets.workspace.model_checks import ModelChecks
from fabric_assets.workspace.sites import LocalTarget
from fabric_assets.workspace.specs import SOURCES_EXIST
from fabric_assets.workspace.table_checks import CheckOutcome, TableChecks
from fabric_assets.workspace.tables import Tables
from fabric_assets.workspace.workspace import Workspace

_MOST_ROWS_SHOWN = 1000


def check(workspace: Workspace, names: Sequence[str]) -> bool:
    """Runs the named tables' checks, or else all checks, with those of the semantic models.

    It records nothing, so it needs only read access.
    """
    job = workspace.job
    chosen = list(map(job.manifest.table, names))

    def is_wanted(table: Location) -> bool:
        return not chosen or table in chosen

    models = []
    checkable = set(workspace.rules)
    for model in job.manifest.models:
        used_tables = [used.place for used in model.direct_lake]
        is_excluded = matches(model.name, job.project.config.exclude)
        if not is_excluded and any(map(is_wanted, used_tables)):
            models.append(model)
            checkable.update(used_tables)
    if unchecked := [str(table) for table in chosen if table not in checkable]:
        raise ChoiceNeeded(
            f"Nothing was checked: `checks` has nothing for {unchecked[0]}.",
        )
    if not checkable:
        raise ChoiceNeeded(
            "Nothing was checked: fabric-assets.yaml has no `checks`.",
        )

    tables = Tables(workspace.target.lakehouse)
    checks = TableChecks(job, workspace.rules, None, tables)
    outcomes = []
    for table in chosen or workspace.rules_of_a_run:
        if table in workspace.rules:
            for name, outcome in checks.judge(table, "").outcomes.items():
                outcomes.append((str(table), name, outcome))
    for model in models:
        all_gaps = ModelChecks(job, tables, workspace.on_fabric).gaps(model)
        gaps = [gap for gap in all_gaps if is_wanted(gap.table)]
        outcome = CheckOutcome(
            fault=summary_of([gap for gap in gaps if gap.is_certain]),
            warning=summary_of([gap for gap in gaps if not gap.is_certain]),
        )
        outcomes.append((model.name, SOURCES_EXIST, outcome))
    _show_outcomes(outcomes)
    return not any(outcome.fault for _, _, outcome in outcomes)


def _show_outcomes(outcomes: Sequence[tuple[str, str, CheckOutcome]]) -> None:
    """Prints a row for each table and check, then each fault or warning with its examples."""
    rows = [
        (table, name, _result_of(outcome)) for table, name, outcome in outcomes
    ]
    print_table(("Table", "Check", "Result"), rows)
    for _, _, outcome in outcomes:
        if outcome.fault or outcome.warning:
            err.print(
                f"\n{outcome.fault or outcome.warning}",
                style="red" if outcome.fault else "yellow",
            )
        if outcome.examples is not None and outcome.examples.height:
            print_frame(outcome.examples)


def _result_of(outcome: CheckOutcome) -> str:
    if outcome.fault:
        return "failed"
    return "warning" if outcome.warning else "passed"


def query(workspace: Workspace, text: str) -> None:
    """Runs SQL on the workspace's local tables, and prints the first rows."""
    from deltalake import DeltaTable

    assert isinstance(workspace.target, LocalTarget)
    folders = tables_in_onelake(workspace.target.onelake)

    def find(parts: list[str]) -> pl.LazyFrame:
        """The table that a query's dotted name means.

        `dbo` may be left out or added. The last parts suffice if only one table has them.
        """
        key = [part.lower() for part in parts]
        spellings = [
            key,
            [key[0], "dbo", *key[1:]],
            [part for part in key if part != "dbo"],
        ]
        for name in map(table_name, spellings):
            if name in folders:
                return scan(DeltaTable(folders[name]), {})
        names = [
            name for name in folders if name.endswith(f".{table_name(key)}")
        ]
        if len(names) != 1:
            raise unknown("one local table named", table_name(key), folders)
        return scan(DeltaTable(folders[names[0]]), {})

    rows = run_query(parse_query(text), find)
    print_frame(rows.head(_MOST_ROWS_SHOWN))
    if rows.height > _MOST_ROWS_SHOWN:
        out.print(
            f"These are the first {_MOST_ROWS_SHOWN:,} of {rows.height:,} rows.",
        )
