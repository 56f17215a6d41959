"""Times whole processes, side by side, and checks their totals."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

import polars as pl
import psutil

from benchmarks.data import Totals


@dataclass
class Work:
    """A command that runs in a folder of its own: tables go to `out`, and history to `home`."""

    command: list[str]
    expected: Totals | None = None
    settings: dict[str, str] = field(default_factory=dict)
    starts_from: Path | None = None  # a folder to work in a copy of
    table: str = "aggregated_sales"
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    file_sizes: list[int] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def run(self, scratch: Path) -> None:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            out = Path(folder, "out")
            if self.starts_from:
                shutil.copytree(self.starts_from, folder, dirs_exist_ok=True)
            os.sync()  # or this run would wait for the last one's files to be written
            self._time(Path(folder))
            if self.expected:
                check_totals(out, self.expected, self.table)
            self.file_sizes = [
                p.stat().st_size
                for p in out.glob("Tables/raw_sales/*/*/*.parquet")
            ]

    def _time(self, folder: Path) -> None:
        env = {
            **os.environ,
            "DAGSTER_HOME": str(folder / "home"),
            "LOCAL_LAKEHOUSE": "out",
        }
        env |= self.settings
        with (folder / "log").open("w") as log:
            started = time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, *self.command],
                cwd=folder,
                env=env,
                stdout=log,
                stderr=log,
            )
            children: list[psutil.Process] = []
            while True:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.25)
                    break
                with suppress(psutil.Error):
                    parent = psutil.Process(process.pid)
                    children = parent.children(recursive=True)
                    held = sum(
                        each.memory_info().rss for each in [parent, *children]
                    )
                    self.peak_bytes = max(self.peak_bytes, held)
            self.seconds.append(time.perf_counter() - started)
        # A JVM that is still exiting would slow the next run.
        psutil.wait_procs(children, 10)
        if process.returncode:
            sys.exit(
                f"{self.command} failed:\n{(folder / 'log').read_text()[-3000:]}"
            )


def check_totals(
    out: Path, expected: Totals, name: str = "aggregated_sales"
) -> None:
    table = out / "Tables" / name
    frame = (
        pl.read_delta(table)
        if table.exists()
        else pl.read_parquet(out / "*.parquet")
    )
    sums = frame.group_by("date").agg(pl.col("total_amount", "orders").sum())
    found = {str(day): rest for day, *rest in sums.rows()}
    for day, (total, orders) in expected.items():
        amount, count = found[day]
        # The baseline sums binary floats, so it is held only to the nearest unit.
        slack = 1 if isinstance(amount, float) else 0
        if abs(Decimal(amount) - total) > slack or count != orders:
            sys.exit(
                f"Wrong totals for {day}: {found[day]}, not {total} and {orders}"
            )


def forget_settings() -> None:
    """The developer's own must not apply."""
    for name in set(os.environ) - {"SALES_CORPUS_DIR"}:
        if name.startswith(
            ("SALES_", "FABRIC_", "ALERT_", "LOCAL_", "DAGSTER_")
        ):
            del os.environ[name]
    os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
