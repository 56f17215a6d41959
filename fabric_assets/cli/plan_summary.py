"""The top of `plan`: the job, what it covers, what it leaves out, and the questions."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from textwrap import shorten

from fabric_assets.cli.output import out, some
from fabric_assets.project.job import WorkspaceJob
from fabric_assets.project.model_gaps import definition_gaps

_NAMES_SHOWN = 3
_QUESTIONS_SHOWN = 3
_LABEL_WIDTH = 13
_LONGEST_QUESTION = 240  # characters, which is three lines of a narrow terminal
_ITEM_WORDS = {
    "DataPipeline": "pipeline",
    "CopyJob": "copy job",
    "SparkJobDefinition": "Spark job definition",
    "SemanticModel": "semantic model",
    "SQLDatabase": "SQL database",
    "Warehouse": "Warehouse",
}
_TYPES_COUNTED = (
    "Notebook",
    "DataPipeline",
    "Dataflow",
    "CopyJob",
    "Lakehouse",
    "Warehouse",
    "SQLDatabase",
    "SemanticModel",
)


def show_summary(job: WorkspaceJob, unresolved: Sequence[str]) -> None:
    rows = {
        "Folder": _folder(job),
        "Job": _job(job),
        "Covers": _covered(job),
        "Leaves out": _left_out(job, unresolved),
        "Questions": _questions(job),
    }
    for label, lines in rows.items():
        for number, line in enumerate(lines):
            heading = label if number == 0 else ""
            out.print(heading.ljust(_LABEL_WIDTH) + line)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def _counts(nouns: Iterable[str]) -> str:
    """Counts each noun, as in "2 notebooks, 1 pipeline"."""
    words = Counter(_ITEM_WORDS.get(noun, noun.lower()) for noun in nouns)
    return ", ".join(_count(number, word) for word, number in words.items())


def _folder(job: WorkspaceJob) -> Iterator[str]:
    manifest = job.manifest
    types = [item.type for item in manifest.items]
    counted = [kind for kind in types if kind in _TYPES_COUNTED]
    yield _counts(sorted(counted, key=_TYPES_COUNTED.index))
    if manifest.tables:
        things: list[str] = sorted(table.kind for table in manifest.tables)
        things += ["procedure"] * len(manifest.procedures)
        yield f"{_counts(things)}, and {_count(len(manifest.lineage.edges()), 'edge')}"


def _job(job: WorkspaceJob) -> Iterator[str]:
    steps = _count(len(job.steps), "step")
    if job.pipelines:
        yield f"The pipeline {some(job.pipelines, _NAMES_SHOWN)}, as {steps}"
    elif job.questions:
        yield "In doubt, until the questions are answered"
    elif job.steps:
        yield f"The notebooks, in the order of their lineage, as {steps}"
    else:
        yield "None: there is no notebook or pipeline to run"


def _covered(job: WorkspaceJob) -> Iterator[str]:
    if not job.steps or (job.questions and not job.pipelines):
        return
    yield (
        f"{_count(len(job.owners), 'table')} written,"
        f" {_count(len(job.inputs), 'input')} read"
    )
    if job.skipped_tables:
        yield f"{_count(len(job.skipped_tables), 'more table')} written only on Fabric"
    if checks := job.project.config.checks:
        yield f"Your own checks on {_count(len(checks), 'table')}"
    if models := [model.name for model in job.checked_models]:
        yield f"Direct Lake models checked: {some(models, _NAMES_SHOWN)}"


def _left_out(job: WorkspaceJob, unresolved: Sequence[str]) -> Iterator[str]:
    manifest = job.manifest
    if job.not_run:
        yield f"Not run: {_counts(item.type for item in job.not_run)}"
    in_job = {*job.owners, *job.skipped_tables, *job.logs}
    filled = [
        table
        for table in manifest.tables
        if table.kind == "table" and table.place in manifest.lineage.into
    ]
    if others := [table for table in filled if table.place not in in_job]:
        yield f"{_count(len(others), 'table')} filled by something other than the job"
    if unresolved:
        yield (
            f"{_count(len(unresolved), 'thing')} that the folder does not tell: see"
            " Unresolved"
        )
    if cycles := manifest.lineage.cycles():
        yield f"{_count(len(cycles), 'cycle')}, cut for Dagster's graph"


def _questions(job: WorkspaceJob) -> Iterator[str]:
    for question in job.questions[:_QUESTIONS_SHOWN]:
        yield shorten(question.text, _LONGEST_QUESTION, placeholder=" …")
    if len(job.questions) > _QUESTIONS_SHOWN:
        yield f"And {len(job.questions) - _QUESTIONS_SHOWN} more."
    yield (
        "A local run waits for the answers: see the end."
        if job.questions
        else "None"
    )
    if job.faults:
        yield f"A run is stopped by {_count(len(job.faults), 'fault')}."
    if broken := list(dict.fromkeys(gap.model for gap in definition_gaps(job))):
        yield f"These models would break: {some(broken, _NAMES_SHOWN)}."
