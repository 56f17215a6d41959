"""A feed in a temporary lakehouse, driven as a user would drive it."""

import os
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import patch

import dagster as dg
import polars as pl

from fabric_assets import Settings, build_definitions, spark_resource
from fabric_assets.sales.feed import Feed
from fabric_assets.steps.dataset import range_tags
from fabric_assets_tests.support.fake_spark import SCRIPTS, ScriptedSpark

ROOT = Path(__file__).parents[2]


def days_ago(count):
    return str(datetime.now(UTC).date() - timedelta(count))


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.2)
    return found


class Shop:
    def __init__(self, folder, lakehouse=None, spark=None):
        self.folder = folder
        self.lakehouse = lakehouse or folder / "lakehouse"
        self.spark = spark
        self.schema = None
        self.options = {
            "local_lakehouse": self.lakehouse,
            "sales_input": "Files/in/{date}*.csv",
            "sales_start_date": "2010-01-01",
            "sales_retries": 0,
            "sales_retry_seconds": 0,
        }

    def __enter__(self):
        self.instance = dg.DagsterInstance.ephemeral(
            settings={"telemetry": {"enabled": False}}
        )
        return self

    def __exit__(self, *_):
        self.instance.dispose()

    def set(self, **options):
        self.options |= options

    @property
    def settings(self):
        return Settings(**self.options)

    @property
    def definitions(self):
        return build_definitions(self.settings, self.spark, schema=self.schema)

    @property
    def feed(self):
        spark = self.spark or spark_resource(self.settings)
        return Feed.of(self.settings.feed(), spark.open_lakehouse())

    def scripted(self, **options):
        """Puts a writer without a JVM in Spark's place; see `script`."""
        self.spark = ScriptedSpark(folder=str(self.lakehouse), **options)
        return self

    @property
    def script(self):
        return SCRIPTS[str(self.lakehouse)]

    def published(self):
        held = self.feed.published_days()
        return sorted(filter(held.published, held.source))

    def write(self, name, content, age=3600):
        path = self.lakehouse / "Files" / "in" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        os.utime(path, (time.time() - age,) * 2)
        return path

    def sell(self, day, *amounts, suffix="", **options):
        rows = "".join(
            f"{day},{suffix}{n},{amount}\n" for n, amount in enumerate(amounts)
        )
        return self.write(
            f"{day}{suffix}.csv", f"order_date,note,amount\n{rows}", **options
        )

    def run(self, first, last=None, only=None, tags=(), **config):
        named = self.settings.feed().named
        return self.definitions.resolve_job_def(
            named("sales_job")
        ).execute_in_process(
            {"ops": {named("sales"): {"config": config}}},
            self.instance,
            raise_on_error=False,
            asset_selection=only
            and [dg.AssetKey(name) for name in only.split()],
            tags={
                **range_tags([first, last] if last else [first]),
                **dict(tags),
            },
        )

    def table(self, name):
        return pl.read_delta(self.lakehouse / "Tables" / name)

    def totals(self, name="aggregated_sales"):
        """By date, as users are told to sum them."""
        table = self.table(name)
        if name.endswith("raw_sales"):
            table = table.select(
                date="order_date", total_amount="amount", orders=pl.lit(1)
            )
        sums = table.group_by("date").agg(
            pl.col("total_amount", "orders").sum()
        )
        return {str(day): (total, orders) for day, total, orders in sums.rows()}

    def statuses(self, day):
        return (
            self.table("job_status")
            .filter(pl.col("batch_date").cast(str) == day)
            .to_dicts()
        )

    @property
    def env(self):
        given = {
            name.upper(): str(value)
            for name, value in self.options.items()
            if value is not None
        }
        return {**os.environ, "PYTHONPATH": str(ROOT), **given}

    def start(self, *arguments, **env):
        """Another Python process, with this feed's settings."""
        return subprocess.Popen(
            [sys.executable, *arguments],
            env=self.env | env,
            cwd=self.folder,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )


def green(result, asset="aggregated_sales"):
    events = result.get_asset_materialization_events()
    return [e.partition for e in events if e.asset_key == dg.AssetKey(asset)]


def checks(result, name="audit"):
    return {
        (found.asset_key.path[0], found.partition): found
        for found in result.get_asset_check_evaluations()
        if found.check_name == name
    }


def failure(result):
    """The one cause. A refused workspace fails each of its first steps with it."""
    failures = (
        event.step_failure_data for event in result.get_step_failure_events()
    )
    [cause] = {
        data.user_failure_data.description
        if data.user_failure_data
        else data.error.to_string()
        for data in failures
    }
    return cause


def expected_totals(folder):
    rows = pl.read_csv(
        folder / "expected.csv",
        schema_overrides={"total_amount": pl.Decimal(28, 6)},
    )
    return {day: (total, orders) for day, total, orders in rows.rows()}


ONLINE_RETAIL = {
    "sales_missing_day": "empty",
    "sales_date_column": "InvoiceDate",
    "sales_quantity_column": "Quantity",
    "sales_price_column": "UnitPrice",
}


def doctor(shop, *, test_alert=False):
    """Examines the shop's feed, and says whether all is well."""
    from fabric_assets.cli.doctor import examine
    from fabric_assets.cli.project import open_target

    with patch.dict(os.environ, shop.env), open_target(None, None) as target:
        return examine(target, test_alert)
