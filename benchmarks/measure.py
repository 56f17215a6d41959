"""Times whole processes, side by side, and checks their totals."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from statistics import median

import polars as pl
import psutil

from benchmarks.data import Totals


@dataclass
class Work:
    """A command that runs in an empty folder, and writes to `out` there."""

    command: list[str]
    expected: Totals | None = None
    settings: dict[str, str] = field(default_factory=dict)
    prepare: Callable[[Path], object] | None = None
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    file_sizes: list[int] = field(default_factory=list)

    @property
    def median(self) -> float:
        return median(self.seconds)

    def run(self, scratch: Path, keep_as: Path | None = None) -> None:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            out = Path(folder, "out")
            if self.prepare:
                self.prepare(out)
            self._time(Path(folder))
            if self.expected:
                check_totals(out, self.expected)
            self.file_sizes = [p.stat().st_size for p in out.glob("Tables/raw_sales/*/*/*.parquet")]
            if keep_as:
                shutil.move(out, keep_as)

    def _time(self, folder: Path) -> None:
        ours = ("SALES_", "FABRIC_", "ALERT_", "DAGSTER_HOME")
        env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        env |= {"LOCAL_LAKEHOUSE": "out", "DAGSTER_DISABLE_TELEMETRY": "1", **self.settings}
        with (folder / "log").open("w") as log:
            started = time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, *self.command], cwd=folder, env=env, stdout=log, stderr=log
            )
            children: list[psutil.Process] = []
            while True:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.25)
                    break
                with suppress(psutil.Error):
                    parent = psutil.Process(process.pid)
                    children = parent.children(recursive=True)
                    held = sum(each.memory_info().rss for each in [parent, *children])
                    self.peak_bytes = max(self.peak_bytes, held)
            self.seconds.append(time.perf_counter() - started)
        psutil.wait_procs(children, 10)  # a JVM that is still exiting would slow the next run
        if process.returncode:
            sys.exit(f"{self.command} failed:\n{(folder / 'log').read_text()[-3000:]}")


def check_totals(out: Path, expected: Totals) -> None:
    table = out / "Tables" / "aggregated_sales"
    frame = pl.read_delta(table) if table.exists() else pl.read_parquet(out / "*.parquet")
    found = {str(day): rest for day, *rest in frame.select("date", "total_amount", "orders").rows()}
    for day, (total, orders) in expected.items():
        amount, count = found[day]
        # The baseline sums binary floats, so it is held only to the nearest unit.
        slack = 1 if isinstance(amount, float) else 0
        if abs(Decimal(amount) - total) > slack or count != orders:
            sys.exit(f"Wrong totals for {day}: {found[day]}, not {total} and {orders}")
