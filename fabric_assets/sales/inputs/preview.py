"""Reads files on this machine as the job would, in a lakehouse that is thrown away."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

from fabric_assets.engines.local.resource import LocalJob, LocalSparkResource
from fabric_assets.engines.runner import SparkResource
from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.catalog import DeltaFile
from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.lakehouse.patterns import Pattern, values_of_folders
from fabric_assets.sales.config import FeedConfig
from fabric_assets.sales.feed import Feed
from fabric_assets.sales.inputs import requests
from fabric_assets.sales.inputs.files import complete_rules, delta_facts
from fabric_assets.sales.job.contract import InputFile, Result


def _input_files(
    settings: FeedConfig, paths: Sequence[Path]
) -> tuple[list[InputFile], bool]:
    """The files, and whether all are Delta tables'.

    A folder stands for the files in it.

    Files that are all named as SALES_INPUT's daily files are read as those days.
    """
    found: dict[Path, dict[str, str | None]] = {}
    facts: dict[Path, Any] = {}
    is_delta = True
    for path in map(Path.absolute, paths):
        inside = (
            list(Pattern("*").find(Lakehouse.in_folder(path))) if path.is_dir() else []
        )
        if not (inside or path.is_file()):
            raise SettingsError(f"{path} is not a file, nor a folder with files in it.")
        if faults := [match.fault for match in inside if match.fault]:
            raise SettingsError(faults[0])
        is_delta &= bool(inside) and all(
            isinstance(match.file, DeltaFile) for match in inside
        )
        for match in inside:
            file = path / match.file.path
            found[file] = values_of_folders(file.as_posix()) | match.folder_values
            facts[file] = delta_facts(match.file)
        if not inside:
            found[path] = values_of_folders(path.as_posix())

    pattern = Pattern(settings.input or "")
    offset = timedelta(settings.file_day_offset)
    days = [pattern.day_of(path.name) for path in found]
    distinct = len({path.name for path in found}) == len(found)
    files = []
    for (path, values), day in zip(found.items(), days, strict=True):
        # Spark takes names as UTF-8, whatever this process's locale is.
        address, name = (
            os.fsencode(text).decode(errors="replace")
            for text in (path.as_posix(), path.name if distinct else path)
        )
        its_day = str(day - offset) if day and all(days) else None
        files.append(
            InputFile(
                f"file://{address}",
                name,
                path.stat().st_size,
                its_day,
                values,
                *facts.get(path, ()),
            )
        )
    return files, is_delta


def preview(
    settings: FeedConfig, spark: SparkResource, paths: Sequence[Path]
) -> Result:
    files, is_delta = _input_files(settings, paths)
    rules = complete_rules(settings.rules(), is_delta=is_delta)
    days = sorted({file.day for file in files if file.day})
    with tempfile.TemporaryDirectory() as folder:
        feed = Feed.of(settings, Lakehouse.in_folder(Path(folder)))
        request = requests.make_request(feed, "preview", rules, days, files)
        local = spark if isinstance(spark, LocalSparkResource) else LocalSparkResource()
        job = LocalJob(spark.time_limit, engine=local.engine)
        return requests.run_request(feed, job, request, local.compute)[0]


def refusals(result: Result) -> list[str]:
    """Each distinct reason for which a run would fail, with its bad values."""
    problems = [result.problem, *(day.problem for day in result.days.values())]
    found = (
        "\n  ".join(
            [problem.message, *(name_cell(asdict(cell)) for cell in problem.cells)]
        )
        for problem in problems
        if problem
    )
    return list(dict.fromkeys(found))


def name_cell(cell: Mapping[str, object]) -> str:
    """Where a bad value stands, and the value."""
    place = ", ".join(
        f"{name} {cell[name]}" for name in ("line", "column") if cell[name]
    )
    value = "" if cell["value"] is None else f": '{cell['value']}'"
    return ", ".join(filter(None, [str(cell["file"]), place])) + value
