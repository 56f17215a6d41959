"""Runs a dataset's notebook on Spark, and takes back a result file that can be trusted."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from fabric_assets.dagster_internals import StepContext
from fabric_assets.engines.output import notebook_failure
from fabric_assets.engines.runner import Compute, Job, Outcome, SparkResource
from fabric_assets.errors import (
    FabricAssetsError,
    JobCancelled,
    JobFailed,
    JobTimedOut,
)
from fabric_assets.notebook_source.notebook import Notebook, Value
from fabric_assets.publish.attempts import Attempt
from fabric_assets.publish.store import Store

ResultFile = dict[str, Any]


def work_folder(store: Store, job: Job) -> str:
    return f"{store.folder('work')}/{job.token}"


@dataclass(frozen=True)
class SparkRunner:
    """Spark, as one Dagster step has it."""

    context: StepContext
    spark: SparkResource
    compute: Compute

    @contextmanager
    def job(self, store: Store, attempt: Attempt, work: str) -> Iterator[Job]:
        """A job for the `work` fingerprint, perhaps a dead attempt's."""
        scope = [f"{store.tables[0].name}/{day}" for day in attempt.days]
        with self.spark.claim(self.context, scope, work) as job:
            attempt.job_token = job.token
            store.attempts.save(attempt, "submitted")
            try:
                yield job
            finally:  # a job that failed has its cost too
                usage = job.usage
                attempt.queued_seconds = usage.queued_seconds
                attempt.running_seconds = usage.running_seconds
                attempt.core_seconds = usage.core_seconds
        # The days are published, and upkeep will remove it.
        with suppress(FabricAssetsError):
            store.lakehouse.delete_folder(work_folder(store, job))


def note_job(attempt: Attempt, outcome: Outcome) -> None:
    attempt.job_id = outcome.job_id
    attempt.links = dict(outcome.links)


def run_for_result(
    store: Store,
    job: Job,
    notebook: Notebook,
    parameters: Mapping[str, Value],
    compute: Compute,
    is_ours: Callable[[ResultFile], bool],
) -> tuple[ResultFile, Outcome]:
    """Fabric's `Completed` proves little, so only a result file for these parameters counts."""
    lakehouse = store.lakehouse
    folder = work_folder(store, job)

    def result_files() -> list[str]:
        files = sorted(
            lakehouse.children(folder)[1],
            key=lambda file: file.modified,
            reverse=True,
        )
        return [
            f.path
            for f in files
            if f.name.startswith("result-") and f.name.endswith(".json")
        ]

    def results() -> list[ResultFile]:
        return list(
            filter(
                is_ours,
                (json.loads(lakehouse.read(path)) for path in result_files()),
            ),
        )

    def crash(links: Mapping[str, str]) -> FabricAssetsError | None:
        for result in results():
            if result.get("error"):
                trace = result["traceback"] or ""
                return notebook_failure(
                    "The notebook failed",
                    trace,
                    result["error"],
                    links,
                )
        return None

    try:
        outcome = job.run(
            notebook,
            parameters,
            compute,
            is_done=lambda: bool(result_files()),
        )
    except (JobTimedOut, JobCancelled):
        raise  # any error in its result is only the cancel's doing
    except FabricAssetsError as error:
        raise crash(error.links) or error from None
    if good := [result for result in results() if not result.get("error")]:
        return good[0], outcome
    raise crash(outcome.links) or JobFailed(
        "The notebook completed, but wrote no result for this run's parameters. It may"
        " have ended early, or run on its defaults; look at its snapshot.",
        links=outcome.links,
    )
