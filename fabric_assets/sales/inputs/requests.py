"""Hands a request to the sales notebook, and takes back its result."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from fabric_assets.engines.runner import Compute, Job, Outcome
from fabric_assets.notebook_source.notebook import Notebook
from fabric_assets.sales import job as spark_job
from fabric_assets.sales.feed import Feed
from fabric_assets.sales.inputs.files import Inputs, complete_rules
from fabric_assets.sales.job.contract import (
    InputFile,
    Request,
    Result,
    Rules,
    Task,
)
from fabric_assets.steps.spark_jobs import run_for_result, work_folder


def sales_notebook(rules: Rules) -> Notebook:
    package = Path(spark_job.__file__).parent
    notebook = Notebook.load(package / "sales_notebook.py")
    return replace(
        notebook,
        name="fabric_assets_sales",
        package=package,
        repeatable=True,
        may_run_on_sail=not rules.has_sql,
    )


def make_request(
    feed: Feed,
    task: Task,
    rules: Rules,
    days: Sequence[str],
    files: Sequence[InputFile],
) -> Request:
    """Without a place for totals, which only the job can name."""
    uri = feed.lakehouse.uri
    return Request(
        task,
        rules,
        list(days),
        list(files),
        raw_uri=uri(feed.raw.folder),
        totals_uri=None,
        rejects_uri=uri(feed.folder("rejects")),
    )


def load_request(
    feed: Feed,
    rules: Rules,
    inputs: Inputs,
    days: Sequence[str],
) -> Request:
    request = make_request(
        feed,
        "load",
        complete_rules(rules, is_delta=inputs.is_delta),
        days,
        inputs.files(days),
    )
    return replace(request, siblings=inputs.siblings)


def totals_folder(feed: Feed, job: Job) -> str:
    return f"{work_folder(feed, job)}/totals"


def run_request(
    feed: Feed,
    job: Job,
    request: Request,
    compute: Compute,
) -> tuple[Result, Outcome]:
    folder = work_folder(feed, job)
    feed.lakehouse.create(
        f"{folder}/request.json",
        TypeAdapter(Request).dump_json(request),
    )
    parameters = {
        "run_token": job.token,
        "work_uri": feed.lakehouse.uri(folder),
    }
    result, outcome = run_for_result(
        feed,
        job,
        sales_notebook(request.rules),
        parameters,
        compute,
        lambda r: r["parameters"] == parameters,
    )
    return TypeAdapter(Result).validate_python(result), outcome
