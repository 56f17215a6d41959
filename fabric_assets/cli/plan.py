"""`plan`: what a workspace would run. It needs neither Dagster nor Java."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from fabric_assets.checks.rules import load_rules
from fabric_assets.cli.layout import has_own_definitions
from fabric_assets.cli.output import out, some
from fabric_assets.cli.plan_lineage import lineage_as_json, show_table
from fabric_assets.cli.plan_summary import show_summary
from fabric_assets.config import Timing
from fabric_assets.engines.local.onelake.folders import (
    child,
    folder_of,
    is_table,
)
from fabric_assets.lakehouse.names import Location
from fabric_assets.notebook_source.environment import environment_of
from fabric_assets.project.analysis.effects import FILLING
from fabric_assets.project.doubts import as_message
from fabric_assets.project.job import Choice, WorkspaceJob
from fabric_assets.project.manifest import (
    ModelEntry,
    NotebookEntry,
    PipelineEntry,
)
from fabric_assets.project.model_gaps import definition_gaps
from fabric_assets.project.notebooks import unresolved_in
from fabric_assets.project.planning import plan_job
from fabric_assets.project.revealed import read_revealed, revealed_file
from fabric_assets.project.settings import Project, WorkspaceConfig, unknown
from fabric_assets.project.steps import Step

_LISTED = 6
_CYCLES_LISTED = 10
_NOT_RUN_LISTED = 30


def show_plan(
    folder: Path,
    table: str | None,
    as_json: bool,
    module: str | None,
    pipeline: str | None,
) -> None:
    """Plans the folder's job and prints it, or prints the lineage of one table."""
    setting = os.environ.get("LOCAL_ONELAKE") or dotenv_values(".env").get(
        "LOCAL_ONELAKE",
    )
    onelake = Path(setting or "onelake").expanduser()
    revealed = read_revealed(revealed_file(onelake, folder))
    project = Project.load(folder, _attributes(folder, module))
    job = plan_job(project, choice=Choice(pipeline=pipeline), revealed=revealed)
    _check_settings(job, onelake)
    if table:
        show_table(job, job.manifest.table(table), as_json=as_json)
    elif as_json:
        print(json.dumps(_as_json(job), indent=1))
    else:
        show_summary(job, _unresolved(job))
        _show_details(job)


def _unresolved(job: WorkspaceJob) -> list[str]:
    """A line for each thing that the folder does not tell, such as a computed table name."""
    lines = [
        line
        for step in job.steps
        for line in unresolved_in(step.reading, step.name, step.config)
    ]
    lines += (
        line
        for pipeline in job.manifest.pipelines
        for line in _faults_of(pipeline)
    )
    return list(dict.fromkeys([*lines, *job.manifest.unresolved]))


def _show_details(job: WorkspaceJob) -> None:
    out.print()
    out.print(_headline(job), style="bold")
    for number, step in enumerate(job.steps, 1):
        _show_step(number, step)
    _section("Runtimes", _runtimes(job))
    _section("Run first, on Fabric", (item.name for item in job.run_first))
    _section("Outside inputs", map(str, job.inputs))
    models = [model for model in job.manifest.models if model.tables]
    _section("Semantic models", map(_about_model, models))
    _section("Models that would break", map(str, definition_gaps(job)))
    _section("Cycles: each of these is made from the others", _cycles(job))
    _section("Unresolved", _unresolved(job))
    _section("Faults, which stop a run", job.faults)
    _section("Warnings", job.warnings)
    show_not_run(job)
    if job.questions:
        out.print("\nQuestions, which stop a run", style="bold")
        out.print(as_message(job.questions, job.project.config))


def _cycles(job: WorkspaceJob) -> Iterator[str]:
    """Yields a line for each cycle of the lineage, the longest first."""
    cycles = sorted(job.manifest.lineage.cycles(), key=len, reverse=True)
    yield from (
        some(list(map(str, cycle)), _LISTED)
        for cycle in cycles[:_CYCLES_LISTED]
    )
    if len(cycles) > _CYCLES_LISTED:
        yield f"And {len(cycles) - _CYCLES_LISTED} more, which `plan --json` lists."


def _about_model(model: ModelEntry) -> str:
    return f"{model.name}: {some(list(map(str, model.tables)), _LISTED)}"


def _run_by_pipelines(job: WorkspaceJob) -> set[str]:
    """The names of the notebooks inside pipelines that run as one step."""
    pipelines = [step for step in job.steps if step.is_pipeline]
    return {name for step in pipelines for name in step.reading.children}


def _runtimes(job: WorkspaceJob) -> Iterator[str]:
    """Yields a line for each runtime, with the job's notebooks that use it."""
    by_runtime = defaultdict(list)
    in_pipelines = _run_by_pipelines(job)
    paths = {step.entry.path for step in job.steps}
    for entry in job.manifest.notebooks:
        if entry.path in paths or entry.name in in_pipelines:
            by_runtime[_runtime_of(job, entry)].append(entry.name)
    for runtime, names in by_runtime.items():
        if runtime:
            yield f"{runtime}: {some(names, _LISTED)}"


def _runtime_of(job: WorkspaceJob, entry: NotebookEntry) -> str | None:
    """Says which runtime a notebook gets and why: "Runtime 1.3, because ..."."""
    folder = job.project.folder
    if entry.reading.syntax_errors or entry.is_t_sql:
        return None
    notebook = folder.notebook(job.project.item(entry.path))
    if notebook.runs_without_spark:
        return "Python without Spark"
    environment = environment_of(notebook, folder)
    return f"Runtime {environment.runtime}, because {environment.reason}"


def _faults_of(pipeline: PipelineEntry) -> list[str]:
    return [pipeline.error] if pipeline.error else list(pipeline.unresolved)


def _attributes(folder: Path, module: str | None) -> Mapping[str, Any]:
    """The workspace's settings that the user's own Dagster definitions give, if any."""
    if not (module or has_own_definitions()):
        return {}
    from fabric_assets.cli.project import workspace_attributes

    given = workspace_attributes(folder, module)
    return {
        name: value
        for name, value in given.items()
        if name in WorkspaceConfig.model_fields
    }


def _check_settings(job: WorkspaceJob, onelake: Path) -> None:
    """Raises for a misspelt table, column, rule or schema, or a bad value."""
    config = job.project.config
    manifest = job.manifest
    config.timing(Timing())
    job.users_own_tables()
    for name, given in config.checks.items():
        table = manifest.table(name)
        checks = load_rules(
            name,
            given,
            job.project.folder.path,
            manifest.table,
        )
        for rule in checks.rules:
            _check_columns(job, onelake, table, rule.columns)
            for other_table, columns in rule.other_tables.items():
                _check_columns(job, onelake, other_table, columns)


def _check_columns(
    job: WorkspaceJob,
    onelake: Path,
    table: Location,
    columns: Iterable[str],
) -> None:
    """Raises for a column that the local table lacks and that no notebook mentions.

    A column that the code names may be about to be added. Without a local table, nothing
    is checked.
    """
    from deltalake import DeltaTable

    folder = job.project.folder
    local = folder_of(child(onelake, table.lakehouse), table.path)
    if not is_table(local):
        return
    known = [field.name for field in DeltaTable(local).schema().fields]
    for column in columns:
        if column.lower() in map(str.lower, known):
            continue
        word = re.compile(rf"(?i)(?<!\w){re.escape(column)}(?!\w)")
        if not any(map(word.search, folder.notebook_texts)):
            raise unknown(f"column of {table} named", column, known)


def _headline(job: WorkspaceJob) -> str:
    if not job.steps:
        return "The job has no step."
    if job.questions and not any(step.is_pipeline for step in job.steps):
        return (
            "The job is in doubt: see the questions below. The notebooks, by their"
            " lineage:"
        )
    if job.pipelines:
        return f"The job is the pipeline {' and '.join(job.pipelines)}:"
    return "The job is the notebooks, in the order of their lineage:"


def _as_json(job: WorkspaceJob) -> dict[str, Any]:
    unresolved = []
    for pipeline in job.manifest.pipelines:
        unresolved += _faults_of(pipeline)
    questions = [
        {"text": question.text, "settings": question.settings}
        for question in job.questions
    ]
    return {
        "pipelines": job.pipelines,
        "notebooks": _notebooks_as_json(job),
        **lineage_as_json(job.manifest),
        "unresolved": [*unresolved, *job.manifest.unresolved],
        "questions": questions,
        "faults": job.faults,
        "warnings": job.warnings,
    }


def _notebooks_as_json(job: WorkspaceJob) -> list[dict[str, object]]:
    """The job's notebooks in order, then the others, each with why it is left out."""
    step_paths = dict.fromkeys(step.entry.path for step in job.steps)
    notebooks = []
    for path in step_paths:
        if entry := job.manifest.notebook_at.get(path):
            notebooks.append(_facts(job, entry, left_out=None))

    reasons = {item.path: reason for item, reason in job.not_run.items()}
    in_pipelines = _run_by_pipelines(job)
    for entry in job.manifest.notebooks:
        if entry.path in step_paths:
            continue
        left_out = None
        if entry.name not in in_pipelines:
            left_out = reasons.get(entry.path, "another notebook runs it")
        notebooks.append(_facts(job, entry, left_out))
    return notebooks


def _facts(
    job: WorkspaceJob,
    entry: NotebookEntry,
    left_out: str | None,
) -> dict[str, object]:
    return {
        "name": entry.name,
        "path": entry.path,
        "reads": sorted(map(str, entry.reading.tables("read"))),
        "writes": sorted(map(str, entry.reading.writes)),
        "unresolved": entry.unresolved,
        "runtime": _runtime_of(job, entry),
        "left_out": left_out,
    }


def _show_step(number: int, step: Step) -> None:
    notes = ""
    if step.is_pipeline:
        notes += " (one step)"
    if step.is_setup:
        notes += " (set-up)"
    if step.takes_day:
        notes += " (daily)"
    out.print(f"{number:>3}. {step.name}{notes}", style="bold")
    files = [
        location
        for location in step.reading.places(*FILLING)
        if not location.is_table
    ]
    if step.after:
        out.print(
            f"       after {some([earlier.name for earlier in step.after], _LISTED)}",
        )
    if written := [*step.reading.writes, *files]:
        out.print(f"       writes {some(list(map(str, written)), _LISTED)}")
    if skipped := [
        str(table) for table in step.skipped.writes if table not in written
    ]:
        out.print(f"       writes only on Fabric {some(skipped, _LISTED)}")


def show_not_run(job: WorkspaceJob) -> None:
    """Prints what is in the folder and not in the job, grouped by reason."""
    by_reason = defaultdict(list)
    for item, reason in job.not_run.items():
        kind = "" if item.type == "Notebook" else f" ({item.type})"
        by_reason[reason].append(item.name + kind)
    lines = (
        f"{some(names, _NOT_RUN_LISTED)}: {why}."
        for why, names in by_reason.items()
    )
    _section("In the folder, and not run", lines)


def _section(title: str, lines: Iterable[str]) -> None:
    if listed := list(lines):
        out.print(f"\n{title}", style="bold")
        out.print("\n".join(f"  {line}" for line in listed))
