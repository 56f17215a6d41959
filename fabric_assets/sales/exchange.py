"""Hands a request to the sales notebook, and takes back a result that can be trusted."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from fabric_assets import spark_job
from fabric_assets.compute.notebook import Notebook
from fabric_assets.compute.runner import Compute, Job, Outcome
from fabric_assets.errors import JobFailed, JobTimedOut
from fabric_assets.sales.feed import Feed
from fabric_assets.spark_job.contract import InputFile, Request, Result, Rules, Task


def sales_notebook() -> Notebook:
    package = Path(spark_job.__file__).parent
    notebook = Notebook.load(package / "sales_notebook.py")
    return replace(notebook, name="fabric_assets_sales", package=package, repeatable=True)


def make_request(
    feed: Feed, task: Task, rules: Rules, days: Sequence[str], files: Sequence[InputFile]
) -> Request:
    uri = feed.lakehouse.uri
    return Request(
        task,
        rules,
        list(days),
        list(files),
        today=str(feed.settings.now().date()),
        raw_uri=uri(feed.raw.folder),
        aggregated_uri=uri(feed.aggregated.folder),
        rejects_uri=uri(feed.folder("rejects")),
    )


def work_folder(feed: Feed, job: Job) -> str:
    return f"{feed.folder('work')}/{job.token}"


def run_notebook(
    feed: Feed, job: Job, request: Request, compute: Compute
) -> tuple[Result, Outcome]:
    lakehouse, folder = feed.lakehouse, work_folder(feed, job)
    lakehouse.create(f"{folder}/request.json", TypeAdapter(Request).dump_json(request))
    parameters = {"run_token": job.token, "work_uri": lakehouse.uri(folder)}

    def results() -> list[Result]:
        files = sorted(lakehouse.children(folder)[1], key=lambda file: file.modified, reverse=True)
        paths = [f.path for f in files if f.name.startswith("result-") and f.name.endswith(".json")]
        found = (TypeAdapter(Result).validate_json(lakehouse.read(path)) for path in paths)
        return [result for result in found if result.parameters == parameters]

    def crash(links: dict[str, str]) -> JobFailed | None:
        for result in results():
            if result.error:
                message = f"The notebook failed: {result.error}"
                return JobFailed(message, detail=result.traceback or "", links=links)
        return None

    try:
        outcome = job.run(sales_notebook(), parameters, compute)
    except JobTimedOut:
        raise  # any error in its result is only the cancel's doing
    except JobFailed as error:
        raise crash(error.links) or error from None
    if good := [result for result in results() if not result.error]:
        return good[0], outcome
    raise crash(dict(outcome.links)) or JobFailed(
        "The notebook completed, but wrote no result for this run's parameters. It may have run "
        "on its defaults; look at its snapshot.",
        links=outcome.links,
    )
