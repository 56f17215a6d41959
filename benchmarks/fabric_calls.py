"""Counts what a day and a year ask of Fabric's API, on the tests' stand-in."""

import tempfile
from contextlib import closing
from datetime import date, timedelta
from pathlib import Path

from benchmarks.data import Totals, write_day
from benchmarks.measure import check_totals
from fabric_assets.steps.dataset import RANGE_END, RANGE_START
from fabric_assets_tests.support.shop import Shop
from fabric_assets_tests.support.standin.api import Fabric
from fabric_assets_tests.support.standin.pool import Pool


def count_calls(days: int) -> str:
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Pool(Path(folder))) as pool,
        closing(Fabric(pool, None)) as fabric,
        Shop(Path(folder), fabric.folder, fabric.resource()) as shop,
    ):
        totals: Totals = {}
        for offset in range(days):
            totals |= write_day(
                fabric.folder / "Files/in",
                date(2024, 1, 1) + timedelta(offset),
                1000,
            )
        job = shop.definitions.resolve_job_def("sales_job")
        job.execute_in_process(
            {"loggers": {"console": {"config": {"log_level": "ERROR"}}}},
            tags={RANGE_START: min(totals), RANGE_END: max(totals)},
        )
        check_totals(fabric.folder, totals)
        # By the client's own clock, which skips its waits.
        submitted = fabric.times("submit")[0]
        ended = fabric.times("poll")[-1]
        waiting = [when for _, when in fabric.calls if submitted < when < ended]
        busiest = max(
            sum(start <= when < start + 60 for when in waiting)
            for start in waiting
        )
        closing_calls = sum(when >= ended for _, when in fabric.calls)
        return (
            f"{days} day(s): {len(fabric.jobs)} submit(s), at most {busiest} calls a minute "
            f"while the job runs, and {closing_calls} at its end"
        )
