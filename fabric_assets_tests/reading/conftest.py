"""The job by itself: on Sail or, where a test has SQL, on Apache Spark."""

import json
import os
import uuid
from dataclasses import asdict, replace
from datetime import timedelta
from decimal import Decimal
from types import SimpleNamespace
from unittest.mock import patch

import polars as pl
import pytest

from fabric_assets import Compute
from fabric_assets.engines.local.resource import LocalJob
from fabric_assets.env import Settings
from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.sales.inputs.files import complete_rules, find_inputs
from fabric_assets.sales.inputs.requests import sales_notebook
from fabric_assets.sales.job.contract import InputFile, Request, Rules


@pytest.fixture(scope="session")
def submit(request):
    def run(
        root, task, rules, days, files, siblings=(), own_names=None, **sizes
    ):
        uris = (
            f"file://{root}/{name}" for name in ("raw", "totals", "rejects")
        )
        asked = Request(
            task,
            rules,
            days,
            files,
            *uris,
            list(siblings),
            own_names=own_names or {},
        )
        (root / "request.json").write_text(
            json.dumps(asdict(replace(asked, **sizes)))
        )
        if rules.has_sql:
            request.getfixturevalue("spark")
        LocalJob(timedelta(minutes=5)).run(
            sales_notebook(rules),
            {"run_token": uuid.uuid4().hex, "work_uri": f"file://{root}"},
            Compute(),
        )
        [result] = root.glob("result-*.json")
        return Loaded(root, json.loads(result.read_text()))

    return run


@pytest.fixture(scope="session")
def load(submit, tmp_path_factory):
    """Runs the notebook's code on files given as {name: content} or {name: (content, day)}."""

    def run(files, days=(), task="load", siblings=(), own_names=None, **rules):
        how = {
            n: rules.pop(n)
            for n in ("piece_bytes", "evidence_rows")
            if n in rules
        }
        root = tmp_path_factory.mktemp("reading")
        inputs = {}
        for name, found in files.items():
            content, day = found if isinstance(found, tuple) else (found, None)
            path = root / "in" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            size = path.write_bytes(
                content.encode() if isinstance(content, str) else content
            )
            inputs[name] = InputFile(f"file://{path}", name, size, day)
        others = [inputs.pop(name) for name in siblings]
        days = sorted(
            {*days, *(file.day for file in inputs.values() if file.day)}
        )
        return submit(
            root,
            task,
            complete_rules(Rules(**rules), is_delta=False),
            days,
            list(inputs.values()),
            others,
            own_names,
            **how,
        )

    return run


@pytest.fixture(scope="session")
def read(load):
    """Reads one file of many days."""
    return lambda content, name="sales.csv", **rules: load(
        {name: content}, task="preview", **rules
    )


def read_with(submit, root, pattern, settings, days):
    """Finds and reads an input as a run would, given settings as in the environment."""
    with patch.dict(os.environ, {"SALES_INPUT": str(pattern), **settings}):
        feed = Settings.load().feed()
    inputs = find_inputs(feed, Lakehouse.in_folder(root), days)
    days = [day for day in days if not inputs.days[day].missing]
    rules = complete_rules(feed.rules(), is_delta=inputs.is_delta)
    return submit(root, "load", rules, days, inputs.files(days))


@pytest.fixture
def with_settings(submit, tmp_path_factory):
    return lambda *given: read_with(
        submit, tmp_path_factory.mktemp("reading"), *given
    )


class Loaded:
    def __init__(self, root, result):
        self.root = root
        self.result = result
        self.days = {
            day: SimpleNamespace(**found)
            for day, found in result["days"].items()
        }
        self.files = {
            name: SimpleNamespace(**found)
            for name, found in result["files"].items()
        }
        self.totals = {
            day: (Decimal(total), n) for day, _, total, n in result["totals"]
        }
        self._problem = result["problem"]

    def refusal(self, day=None):
        """The messages for one day, or for all."""
        days = [self.days[day]] if day else self.days.values()
        problems = filter(
            None, [self._problem, *(found.problem for found in days)]
        )
        return "\n".join(found["message"] for found in problems)

    def raw(self, day):
        files = list(self.root.glob(f"raw/*/batch_date={day}/*.parquet"))
        return pl.read_parquet(files, hive_partitioning=False)

    def rejects(self):
        texts = (
            path.read_text() for path in self.root.glob("rejects/*/*.json")
        )
        return [
            json.loads(line) for text in texts for line in text.splitlines()
        ]

    def aggregated(self):
        files = list(self.root.glob("totals/*/aggregated/*.parquet"))
        return (
            pl.read_parquet(files).sort("batch_date", "date", "currency")
            if files
            else None
        )

    def by_date(self):
        return {
            date: found
            for day in self.days
            for date, found in self.summed(day).items()
        }

    def summed(self, day):
        rows = [] if (totals := self.aggregated()) is None else totals.rows()
        return {
            str(date): (total, n)
            for batch, date, _, total, n in rows
            if str(batch) == day
        }
