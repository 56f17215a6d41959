"""Reads files on this machine as the job would, in a lakehouse that is thrown away."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

from fabric_assets.engines.local.resource import LocalJob, LocalSparkResource
from fabric_assets.engines.runner import SparkResource
from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.catalog import DeltaFile
from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.lakehouse.patterns import Match, Pattern, values_of_folders
from fabric_assets.sales.config import FeedConfig
from fabric_assets.sales.feed import Feed
from fabric_assets.sales.inputs import requests
from fabric_assets.sales.inputs.files import complete_rules, delta_facts
from fabric_assets.sales.job.contract import InputFile, Result


def _input_files(
    settings: FeedConfig,
    paths: Sequence[Path],
) -> tuple[list[InputFile], bool]:
    """The files at these paths, and whether all are Delta tables'.

    Files that are all named as SALES_INPUT's daily files are read as those days.
    """
    listed: dict[Path, Match | None] = {}
    for path in map(Path.absolute, paths):
        listed |= _files_at(path)
    is_delta = all(
        match and isinstance(match.file, DeltaFile) for match in listed.values()
    )

    pattern = Pattern(settings.input or "")
    offset = timedelta(days=settings.file_day_offset)
    days = {path: pattern.day_of(path.name) for path in listed}
    are_daily = all(days.values())
    names_differ = len({path.name for path in listed}) == len(listed)

    files = []
    for path, match in listed.items():
        day = days[path]
        folder_values = values_of_folders(path.as_posix())
        column_names: dict[str, str] = {}
        deleted_rows = None
        if match:
            folder_values |= match.folder_values
            column_names, deleted_rows = delta_facts(match.file)
        file = InputFile(
            f"file://{_as_utf8(path.as_posix())}",
            _as_utf8(path.name if names_differ else str(path)),
            path.stat().st_size,
            str(day - offset) if day and are_daily else None,
            folder_values,
            column_names,
            deleted_rows,
        )
        files.append(file)
    return files, is_delta


def _files_at(path: Path) -> dict[Path, Match | None]:
    """A file itself, or the files in a folder, each with what the listing says of it."""
    if path.is_file():
        return {path: None}
    inside = (
        list(Pattern("*").find(Lakehouse.in_folder(path)))
        if path.is_dir()
        else []
    )
    if not inside:
        raise SettingsError(
            f"{path} is not a file, nor a folder with files in it.",
        )
    for match in inside:
        if match.fault:
            raise SettingsError(match.fault)
    return {path / match.file.path: match for match in inside}


def _as_utf8(name: str) -> str:
    """Spark takes names as UTF-8, whatever this process's locale is."""
    return os.fsencode(name).decode(errors="replace")


def preview(
    settings: FeedConfig,
    spark: SparkResource,
    paths: Sequence[Path],
) -> Result:
    """Runs the job on these files or folders, and gives its result. Nothing is kept."""
    files, is_delta = _input_files(settings, paths)
    rules = complete_rules(settings.rules(), is_delta=is_delta)
    days = sorted({file.day for file in files if file.day})
    with tempfile.TemporaryDirectory() as folder:
        feed = Feed.of(settings, Lakehouse.in_folder(Path(folder)))
        request = requests.make_request(feed, "preview", rules, days, files)
        local = (
            spark
            if isinstance(spark, LocalSparkResource)
            else LocalSparkResource()
        )
        job = LocalJob(spark.time_limit, engine=local.engine)
        return requests.run_request(feed, job, request, local.compute)[0]


def refusals(result: Result) -> list[str]:
    """Each distinct reason for which a run would fail, with its bad values."""
    problems = [result.problem, *(day.problem for day in result.days.values())]
    reasons = []
    for problem in filter(None, problems):
        cells = [name_cell(asdict(cell)) for cell in problem.cells]
        reasons.append("\n  ".join([problem.message, *cells]))
    return list(dict.fromkeys(reasons))


def name_cell(cell: Mapping[str, object]) -> str:
    """Where a bad value stands, and the value.

    Example:
        a.csv, line 7, column amount: '12x'
    """
    parts = [str(cell["file"])]
    parts += [
        f"{name} {cell[name]}" for name in ("line", "column") if cell[name]
    ]
    where = ", ".join(filter(None, parts))
    return where if cell["value"] is None else f"{where}: '{cell['value']}'"
