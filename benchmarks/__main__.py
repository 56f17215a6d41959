"""python -m benchmarks [--repeats N] [--data FOLDER] [NAME ...]"""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.fabric_calls import count_calls
from benchmarks.history import tick_seconds
from benchmarks.measure import forget_settings
from benchmarks.works import LONG_HISTORY, SHORT_HISTORY, Works

# Name: what is measured, what it is compared with, and the greatest ratio aimed at.
COMPARISONS = {
    "large": ("10 million rows", "plain notebook", 0.5),
    "small": ("small day", "plain notebook, small day", 0.5),
    "year": ("365 daily files", "plain notebook, small day", 3.5),
    "spark": ("10 million rows on Apache Spark", "plain notebook", 1.5),
    "wide": ("40 columns", "plain notebook, 40 columns", 0.7),
    "files": ("4 million rows in 400 files", "4 million rows", 1.5),
    "european": ("4 million rows, European forms", "4 million rows", 1.5),
    "multiline": ("4 million rows, quoted line breaks", "4 million rows", 1.5),
    "huge": ("5 GB", "0.5 GB", 11),
    "workbook": ("workbook of 500,000 rows", "500,000 rows", None),
    "json": ("500,000 JSON lines", "500,000 rows", None),
    "sail": ("plain notebook on Sail", "plain notebook", None),
    "polars": ("Polars", "plain notebook", None),
    "groups": ("200,000 groups", "10 million rows", 1.5),
    "notebook": ("notebook_asset", "its notebook as a script", 1.3),
    "history": ("a run after 3,000 days", "a run after 30 days", 1.2),
    "status": ("status after 3,000 days", "status after 30 days", 2),
    "one-file": ("fabric-sales", "small day", 12),
    "import": ("import the definitions", "import dagster", 1.8),
}
OTHERS = ("ticks", "fabric")
TICK_TARGET = 2


def print_row(
    ours: str, a: float, theirs: str, b: float, target: float | None
) -> None:
    print(
        f"| {ours} | {a:.3g} | {theirs} | {b:.3g} | {a / b:.2f} | {target or ''} |",
        flush=True,
    )


def measure(asked: list[str], repeats: int, data: Path) -> None:
    chosen = {name: COMPARISONS[name] for name in asked if name not in OTHERS}
    if "SALES_CORPUS_DIR" not in os.environ and chosen.pop("one-file", None):
        print("Leaving out one-file, because SALES_CORPUS_DIR is not set.")
    names = dict.fromkeys(
        name for comparison in chosen.values() for name in comparison[:2]
    )
    works = {name: Works(data).named(name) for name in names}
    for _ in range(repeats):  # in turns, so that a slow spell hits all alike
        for name, work in works.items():
            work.run(data)
            sizes = [size >> 20 for size in work.file_sizes] or [0]
            print(
                f"{name}: {work.seconds[-1]:.2f} s, {work.peak_bytes / 1e9:.2f} GB, "
                f"{len(work.file_sizes)} raw files of {min(sizes)} to {max(sizes)} MiB",
                flush=True,
            )

    print(
        "\n| Work | Seconds | Beside | Seconds | Ratio | Target |\n|---|---|---|---|---|---|"
    )
    for ours, theirs, target in chosen.values():
        print_row(
            ours, works[ours].median, theirs, works[theirs].median, target
        )
    if "ticks" in asked:
        long, short = (
            tick_seconds(*Works(data).history(*h))
            for h in (LONG_HISTORY, SHORT_HISTORY)
        )
        for name, seconds in long.items():
            print_row(
                f"{name} after 3,000 days",
                seconds,
                "after 30",
                short[name],
                TICK_TARGET,
            )
    if "fabric" in asked:
        print(
            "\nOn the stand-in Fabric",
            count_calls(1),
            count_calls(365),
            sep="\n",
        )


def main() -> None:
    everything = [*COMPARISONS, *OTHERS]
    parser = argparse.ArgumentParser(
        description="Times each work beside its yardstick."
    )
    parser.add_argument(
        "names", nargs="*", help=f"of {', '.join(everything)}; by default all"
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--data",
        type=Path,
        help="keeps the generated files (9 GB) for next time",
    )
    options = parser.parse_args()
    forget_settings()
    with tempfile.TemporaryDirectory() as scratch:
        data = (options.data or Path(scratch)).resolve()
        data.mkdir(parents=True, exist_ok=True)
        measure(options.names or everything, options.repeats, data)


main()
