"""python -m benchmarks [--repeats N] [--data FOLDER] [NAME ...]"""

import argparse
import csv
import os
import shutil
import tempfile
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

from benchmarks.data import Totals, write_day
from benchmarks.fabric_calls import count_calls
from benchmarks.measure import Work

HERE = Path(__file__).parent
DAY = date(2024, 12, 31)
# Name: what is measured, what it is compared with, and the greatest ratio aimed at.
COMPARISONS = {
    "large": ("10 million rows", "plain notebook, 10 million rows", 1.5),
    "duckdb": ("10 million rows", "DuckDB, 10 million rows", None),
    "small": ("small day", "plain notebook, small day", 1.6),
    "year": ("365 daily files", "small day", 5),
    "one-file": ("fabric-sales", "small day", 12),
    "huge": ("5 GB", "0.5 GB", 11),
    "history": ("small day after 1,000 days", "small day", 1.2),
    "import": ("import the definitions", "import dagster", 1.8),
    "quoted": ("every field quoted", "10 million rows", None),
    "european": ("day-first dates, amounts in euros", "10 million rows", None),
    "multiline": ("quoted line breaks", "10 million rows", None),
}


def job(pattern: Path, totals: Totals, **settings: str) -> Work:
    command = ["-m", "fabric_assets", "run", "--from", min(totals), "--to", max(totals)]
    return Work(command, totals, {"SALES_INPUT": str(pattern), **settings})


def make_work(name: str, data: Path) -> Work:
    def daily(rows: int, days: int = 1, skip: int = 0) -> Work:
        totals: Totals = {}
        for back in range(skip, skip + days):
            totals |= write_day(data / f"{rows}x{days}", DAY - timedelta(back), rows)
        return job(data / f"{rows}x{days}" / "{date}.csv", totals)

    def saved_as(form: str) -> Work:
        return job(data / form / "{date}.csv", write_day(data / form, DAY, 10_000_000, form))

    def script(file: str, rows: int) -> Work:
        source = data / f"{rows}x1" / f"{DAY}.csv"
        return Work([str(HERE / file), str(source), "out"], daily(rows).expected)

    def after_history() -> Work:
        if not (history := data / "history").exists():
            daily(1000, 1000, 1).run(data, keep_as=history)
        work = daily(1000)
        work.prepare = lambda out: shutil.copytree(history, out)
        return work

    def fabric_sales() -> Work:
        folder = Path(os.environ["SALES_CORPUS_DIR"], "fabric-sales").resolve()
        rows = csv.DictReader((folder / "expected.csv").read_text().splitlines())
        return job(
            folder / "input" / "sales.csv",
            {row["date"]: (Decimal(row["total_amount"]), int(row["orders"])) for row in rows},
            SALES_DATE_COLUMN="OrderDate",
            SALES_QUANTITY_COLUMN="Quantity",
            SALES_PRICE_COLUMN="UnitPrice",
        )

    return {
        "10 million rows": lambda: daily(10_000_000),
        "plain notebook, 10 million rows": lambda: script("plain_notebook.py", 10_000_000),
        "DuckDB, 10 million rows": lambda: script("duckdb_job.py", 10_000_000),
        "every field quoted": lambda: saved_as("quoted"),
        "day-first dates, amounts in euros": lambda: saved_as("european"),
        "quoted line breaks": lambda: saved_as("multiline"),
        "small day": lambda: daily(1000),
        "plain notebook, small day": lambda: script("plain_notebook.py", 1000),
        "365 daily files": lambda: daily(1000, 365),
        "fabric-sales": fabric_sales,
        "5 GB": lambda: daily(82_000_000),
        "0.5 GB": lambda: daily(8_200_000),
        "small day after 1,000 days": after_history,
        "import the definitions": lambda: Work(["-c", "import fabric_assets.definitions"]),
        "import dagster": lambda: Work(["-c", "import dagster"]),
    }[name]()


def main() -> None:
    parser = argparse.ArgumentParser(description="Times the job beside the plain notebook.")
    parser.add_argument(
        "names", nargs="*", help=f"of {', '.join(COMPARISONS)}, fabric; by default all"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--data", type=Path, help="keeps the generated files (8 GB) for next time")
    options = parser.parse_args()
    asked = options.names or [*COMPARISONS, "fabric"]
    chosen = {name: COMPARISONS[name] for name in asked if name != "fabric"}
    if "SALES_CORPUS_DIR" not in os.environ and chosen.pop("one-file", None):
        print("Leaving out one-file, because SALES_CORPUS_DIR is not set.")

    with tempfile.TemporaryDirectory() as scratch:
        data = (options.data or Path(scratch)).resolve()
        data.mkdir(parents=True, exist_ok=True)
        names = dict.fromkeys(name for comparison in chosen.values() for name in comparison[:2])
        works = {name: make_work(name, data) for name in names}
        for _ in range(options.repeats):  # in turns, so that a slow spell hits all alike
            for name, work in works.items():
                work.run(data)
                sizes = [size >> 20 for size in work.file_sizes] or [0]
                print(
                    f"{name}: {work.seconds[-1]:.2f} s, {work.peak_bytes / 1e9:.2f} GB, "
                    f"{len(work.file_sizes)} raw files of {min(sizes)} to {max(sizes)} MiB",
                    flush=True,
                )

    print("\n| Work | Seconds | Beside | Seconds | Ratio | Target |\n|---|---|---|---|---|---|")
    for ours, theirs, target in chosen.values():
        a, b = works[ours].median, works[theirs].median
        print(f"| {ours} | {a:.1f} | {theirs} | {b:.1f} | {a / b:.2f} | {target or ''} |")
    if "fabric" in asked:
        print("\nOn the stand-in Fabric", count_calls(1), count_calls(365), sep="\n")


main()
