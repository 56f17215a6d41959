"""Finds files that hold the same sales for a day, such as `x.csv` and `x (1).csv`."""

from collections import defaultdict
from decimal import Decimal
from itertools import combinations

from pyspark.sql import functions as F

from fabric_assets.spark_job.contract import Problem, Request
from fabric_assets.spark_job.reading import Reading


def find(reading: Reading, request: Request) -> dict[str, Problem]:
    """A problem for each day that would count sales twice."""
    file_days = {file.name: file.day for file in request.files}
    files_by_day = defaultdict(set)
    for tally in reading.tallies:
        if tally.fate is None:
            files_by_day[file_days[tally.file] or tally.date].add(tally.file)
    days = [day for day, files in files_by_day.items() if len(files) > 1]
    if reading.written is None or not days:
        return {}

    batch = F.col("batch_date")
    if request.task == "preview":
        batch = F.col("order_date").cast("string")
        for name, day in file_days.items():
            batch = F.when(F.col("source_file") == name, day).otherwise(batch) if day else batch
    sales = reading.written.where(F.col("_fate").isNull() & batch.isin(days)).select(
        batch.alias("day"), "source_file", "_identity"
    )
    contents: dict[str, dict[str, tuple[int, Decimal]]] = defaultdict(dict)
    digest = F.sum(F.col("_identity").cast("decimal(38,0)"))
    for day, name, *content in (
        sales.groupBy("day", "source_file").agg(F.count("*"), digest).collect()
    ):
        contents[day][name] = (content[0], content[1])

    problems = {}
    # Shops sell the same thing at the same price, so only rows that are unique in a file count.
    unique = sales.groupBy("day", "source_file", "_identity").count().where("count = 1")
    holders = unique.groupBy("day", "_identity").agg(
        F.array_sort(F.collect_list("source_file")).alias("files")
    )
    shared: dict[tuple[str, str, str], int] = defaultdict(int)
    if not request.force:
        for day, names, rows in (
            holders.where(F.size("files") > 1).groupBy("day", "files").count().collect()
        ):
            for first, second in combinations(names, 2):
                shared[day, first, second] += rows
    for (day, first, second), rows in sorted(shared.items()):
        if rows >= 2 and rows * 2 > min(contents[day][first][0], contents[day][second][0]):
            problems[day] = Problem(
                f"{first} and {second} share {rows:,} rows, which would count twice. Remove the "
                "older file or, if these really are different sales, run with --force."
            )
    for day, files in contents.items():
        seen: dict[tuple[int, Decimal], str] = {}
        for name in sorted(files):
            if (first := seen.setdefault(files[name], name)) != name:
                problems[day] = Problem(
                    f"{first} and {name} hold the same rows, which would count twice. "
                    "Remove one of them."
                )
    return problems
