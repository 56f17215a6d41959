"""A table with mapped columns, as each of a Warehouse is, is not read whole without need."""

import json
from pathlib import Path

import numpy as np
import pytest

from fabric_assets.checks.tables import TableShape
from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.lakehouse.names import Location
from fabric_assets.workspace.notebook_attempt import measure_table
from fabric_assets.workspace.tables import Tables
from fabric_assets_tests.support import delta_tables

TABLE = Location("Wh", "Tables/t")
FILES = 100
ROWS = 20_000
IO = Path("/proc/self/io")

pytestmark = pytest.mark.skipif(
    not IO.exists(), reason="Only Linux tells how much was read."
)


@pytest.fixture
def tables(tmp_path):
    folder = tmp_path / TABLE.path
    mapping = {
        "delta.columnMapping.id": 1,
        "delta.columnMapping.physicalName": "c1",
    }
    mode = {
        "delta.columnMapping.mode": "name",
        "delta.columnMapping.maxColumnId": "1",
    }
    fields = [delta_tables.field("n", "long", **mapping)]
    delta_tables.create(folder, fields, [], (3, 7), mode, ["columnMapping"])
    values = {"c1": np.random.default_rng(0).integers(2**60, size=ROWS)}
    files = [
        delta_tables.add(folder, f"{number}.parquet", values)
        for number in range(FILES)
    ]
    for file in files:
        file["add"]["stats"] = json.dumps({"numRecords": ROWS})
    delta_tables.commit(folder, *files)
    return Tables(lambda name: Lakehouse.in_folder(tmp_path))


def share_read_by(work):
    work()  # the first call also reads modules
    before = int(IO.read_text().split()[1])
    work()
    return (int(IO.read_text().split()[1]) - before) / (FILES * ROWS * 8)


def test_the_usual_check_takes_the_count_from_the_log(tables):
    def look():
        shape = measure_table(
            tables, TABLE, tables.version(TABLE), TableShape(), []
        )
        assert shape.rows == FILES * ROWS

    assert share_read_by(look) < 0.6


def test_the_first_rows_are_read_without_the_rest(tables):
    rows = tables.scan(TABLE, tables.version(TABLE))
    assert share_read_by(lambda: list(rows.head(10).collect_batches())) < 0.6
