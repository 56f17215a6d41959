"""The job leaves the same tables, rejects and verdicts on each engine."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from fabric_assets.engines.local import downloads
from fabric_assets_tests.reading import (
    test_exports,
    test_formats,
    test_forms,
    test_layouts,
)
from fabric_assets_tests.reading.conftest import Loaded, read_with
from fabric_assets_tests.support import businesses

pytestmark = pytest.mark.slow
DAYS = ["2025-12-31", *test_exports.DAYS]


@pytest.fixture(scope="module")
def references(load, submit, tmp_path_factory):
    def case(folder, found):
        pattern = folder / (found.get("file") or found["input"])
        return read_with(
            submit,
            tmp_path_factory.mktemp("case"),
            pattern,
            found.get("settings", {}),
            DAYS,
        )

    runs = [case(test_exports.EXPORTS, found) for found in test_exports.CASES]
    runs += [case(test_formats.CORPUS, found) for found in test_formats.CASES]
    forms = {
        name: ((test_forms.FORMS / name).read_bytes(), day)
        for name, day in test_forms.DAYS.items()
    }
    layouts = test_layouts.READABLE | {
        n: text for n, (text, _) in test_layouts.REFUSED.items()
    }
    runs += [load(forms, max_off_day=1), load(test_layouts.as_days(layouts)[0])]
    days = [
        businesses.a_day(random.Random(seed), seed, most_rows=3000)
        for seed in range(24)
    ]
    spoiled = [
        businesses.spoiled(random.Random(n), day)
        for n, day in enumerate(days[12:])
    ]
    files = {
        n: f
        for day in (*days[:12], *spoiled)
        for n, f in day.as_input().items()
    }
    return [*runs, load(files, piece_bytes=20_000, group_by=["product"])]


def outcome(loaded):
    def rows(pattern):
        frames = (pl.read_parquet(path) for path in loaded.root.glob(pattern))
        return sorted(
            str(sorted(row.items()))
            for frame in frames
            for row in frame.to_dicts()
        )

    return {
        "days": loaded.result["days"],
        "raw": rows("raw/*/*/*.parquet"),
        "totals": rows("totals/*/*/*.parquet"),
        "rejects": sorted(map(str, loaded.rejects())),
    }


@pytest.mark.parametrize(
    ("python", "master"),
    [
        (sys.executable, "local-cluster[1,2,1024]"),
        (None, "local[2]"),
    ],
    ids=["4.1 with executors of its own", "3.5"],
)
def test_apache_spark_gives_what_sail_gives(
    references, java, tmp_path, python, master
):
    python = python or downloads.python_of("1.3", print).executable
    folders = [tmp_path / str(number) for number in range(len(references))]
    for folder, reference in zip(folders, references, strict=True):
        request = json.loads((reference.root / "request.json").read_text())
        request |= {
            f"{name}_uri": f"file://{folder}/{name}"
            for name in ("raw", "totals", "rejects")
        }
        folder.mkdir()
        (folder / "request.json").write_text(json.dumps(request))
    root = Path(__file__).parents[2]
    env = {
        **os.environ,
        "PYTHONPATH": str(root),
        "PYSPARK_PYTHON": python,
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
    command = [
        python,
        "-X",
        "faulthandler",
        "-m",
        "fabric_assets_tests.support.run_job",
        master,
        *folders,
    ]
    done = subprocess.run(
        command, env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-5000:]
    for folder, reference in zip(folders, references, strict=True):
        [result] = folder.glob("result-*.json")
        assert outcome(
            Loaded(folder, json.loads(result.read_text()))
        ) == outcome(reference)
