"""What the benchmark times. Files are made at first use, and kept in the data folder."""

import csv
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import dagster as dg

from benchmarks import history
from benchmarks.data import Totals, write_day
from benchmarks.measure import Work
from fabric_assets.cli.project import SHIPPED_CONFIG

HERE = Path(__file__).parent
DAY = datetime.now(UTC).date() - timedelta(1)  # sensors look at recent days
MILLION = 1_000_000
# days and attempts
LONG_HISTORY = (3000, 10_000)
SHORT_HISTORY = (30, 30)


@dataclass(frozen=True)
class Works:
    data: Path

    def named(self, name: str) -> Work:
        makers: dict[str, Callable[[], Work]] = {
            "small day": lambda: self._days(1000),
            "365 daily files": lambda: self._days(1000, 365),
            "fabric-sales": self._fabric_sales,
            "4 million rows": lambda: self._days(4 * MILLION),
            "10 million rows": lambda: self._days(10 * MILLION),
            "0.5 GB": lambda: self._days(8_200_000),
            "5 GB": lambda: self._days(82 * MILLION),
            "4 million rows in 400 files": lambda: self._days(
                4 * MILLION, files=400
            ),
            "4 million rows, European forms": lambda: self._days(
                4 * MILLION, form="european"
            ),
            "4 million rows, quoted line breaks": lambda: self._days(
                4 * MILLION, form="multiline"
            ),
            "10 million rows on Apache Spark": lambda: self._with(
                LOCAL_ENGINE="spark"
            ),
            "40 columns": lambda: self._days(2 * MILLION, form="wide"),
            "plain notebook, 40 columns": lambda: self._script(
                "plain_notebook.py", 2 * MILLION, form="wide"
            ),
            "500,000 rows": lambda: self._days(500_000),
            "workbook of 500,000 rows": lambda: self._days(
                500_000, form="xlsx"
            ),
            "500,000 JSON lines": lambda: self._days(500_000, form="jsonl"),
            "plain notebook on Sail": lambda: self._script(
                "plain_notebook.py", 10 * MILLION, "sail"
            ),
            "200,000 groups": lambda: replace(
                self._with(SALES_GROUP_BY="customer"), table="sales_breakdown"
            ),
            "plain notebook, small day": lambda: self._script(
                "plain_notebook.py", 1000
            ),
            "plain notebook": lambda: self._script(
                "plain_notebook.py", 10 * MILLION
            ),
            "Polars": lambda: self._script("polars_job.py", 10 * MILLION),
            "notebook_asset": lambda: self._own_notebook("asset"),
            "its notebook as a script": lambda: self._own_notebook("script"),
            "a run after 3,000 days": lambda: self._after(*LONG_HISTORY),
            "a run after 30 days": lambda: self._after(*SHORT_HISTORY),
            "status after 3,000 days": lambda: self._status(*LONG_HISTORY),
            "status after 30 days": lambda: self._status(*SHORT_HISTORY),
            "import the definitions": lambda: Work(
                ["-c", "import fabric_assets.definitions"]
            ),
            "import dagster": lambda: Work(["-c", "import dagster"]),
        }
        return makers[name]()

    @property
    def _fresh(self) -> Path:
        """A folder with a Dagster home whose databases exist, as a deployment's do."""
        if not (home := self.data / "fresh" / "home").exists():
            home.mkdir(parents=True)
            shutil.copy(SHIPPED_CONFIG, home)
            dg.DagsterInstance.from_config(str(home)).dispose()
        return home.parent

    def _job(self, pattern: Path, totals: Totals, **settings: str) -> Work:
        command = [
            "-m",
            "fabric_assets",
            "run",
            "--from",
            min(totals),
            "--to",
            max(totals),
        ]
        return Work(
            command,
            totals,
            {"SALES_INPUT": str(pattern), **settings},
            self._fresh,
        )

    def _days(
        self, rows: int, days: int = 1, form: str = "plain", files: int = 1
    ) -> Work:
        folder = self.data / f"{form}-{rows}x{days}x{files}"
        totals = Totals()
        for back in range(days):
            totals |= write_day(
                folder, DAY - timedelta(back), rows, form, files
            )
        return self._job(folder / "{date}*", totals)

    def _with(self, **settings: str) -> Work:
        work = self._days(10 * MILLION)
        return replace(work, settings=work.settings | settings)

    def _file(
        self, rows: int, form: str = "plain"
    ) -> tuple[str, Totals | None]:
        work = self._days(rows, form=form)
        return work.settings["SALES_INPUT"].replace(
            "{date}*", f"{DAY}.csv"
        ), work.expected

    def _script(
        self, script: str, rows: int, *more: str, form: str = "plain"
    ) -> Work:
        source, totals = self._file(rows, form)
        return Work([str(HERE / script), source, "out", *more], totals)

    def _own_notebook(self, way: str) -> Work:
        source, totals = self._file(10 * MILLION)
        command = [str(HERE / "own_notebook.py"), way, source, str(DAY)]
        return Work(
            command, totals, {"SALES_INPUT": source}, self._fresh, table="lines"
        )

    def history(self, days: int, attempts: int) -> tuple[Path, date, int]:
        """The feed's folder, its last day, which is the one before DAY, and its number of days."""
        folder = self.data / f"history-{days}-{DAY}"
        last = DAY - timedelta(1)
        if not folder.exists():
            shutil.copytree(self._fresh, folder / "kept")
            history.build(folder, last, days, attempts)
        return folder, last, days

    def _after(self, days: int, attempts: int) -> Work:
        folder, last, _ = self.history(days, attempts)
        settings = history.settings_of(folder, last, days)
        work = self._job(
            folder, write_day(folder / "input", DAY, 1000), **settings
        )
        return replace(work, starts_from=folder / "kept")

    def _status(self, days: int, attempts: int) -> Work:
        work = self._after(days, attempts)
        return replace(
            work, command=["-m", "fabric_assets", "status"], expected=None
        )

    def _fabric_sales(self) -> Work:
        folder = Path(os.environ["SALES_CORPUS_DIR"], "fabric-sales").resolve()
        rows = csv.DictReader(
            (folder / "expected.csv").read_text().splitlines()
        )
        return self._job(
            folder / "input" / "sales.csv",
            {
                row["date"]: (Decimal(row["total_amount"]), int(row["orders"]))
                for row in rows
            },
            SALES_DATE_COLUMN="OrderDate",
            SALES_QUANTITY_COLUMN="Quantity",
            SALES_PRICE_COLUMN="UnitPrice",
            SALES_MISSING_DAY="empty",
        )
