import json
import sys

import dagster as dg
import polars as pl
import pytest
from deltalake import write_deltalake

from fabric_assets import api
from fabric_assets.cli import main
from fabric_assets_tests.support.standin.client import StandInResource
from fabric_assets_tests.support.team import Team
from fabric_assets_tests.support.workspaces import Workspace


@pytest.fixture
def workspace(tmp_path):
    found = Workspace(tmp_path / "my workspace")
    found.lakehouse("Bronze")
    found.lakehouse("Gold", schemas=True)
    return found


@pytest.fixture
def team(tmp_path):
    return Team(tmp_path)


@pytest.fixture
def lasting_team(tmp_path):
    """One whose Dagster history is on disk, where other processes and the commands share it."""
    (home := tmp_path / ".dagster").mkdir()
    (home / "dagster.yaml").write_text("telemetry: {enabled: false}")
    with dg.DagsterInstance.from_config(str(home)) as instance:
        yield Team(tmp_path, instance)


@pytest.fixture
def evaluate(spark, workspace, onelake):
    """The value of the last of these cells, through JSON. `rows(x)` sorts a table or a query."""

    def value(*cells, **options):
        start = """
            import json
            from delta.tables import *
            from pyspark.sql import functions as F
            def rows(what):
                return sorted((spark.sql(what) if " " in what else spark.table(what)).collect(), key=str)
            def frame(*values, columns="id int, v string"):
                return spark.createDataFrame(list(values), columns)
        """
        leave = (
            f"notebookutils.notebook.exit(json.dumps({cells[-1]}, default=str))"
        )
        notebook = workspace.notebook(
            "Mine", start, *cells[:-1], leave, **options
        )
        return json.loads(onelake.run(notebook))

    return value


@pytest.fixture
def target(fabric, monkeypatch):
    """The folders of the stand-in's lakehouses, by name."""
    ids = {name: fabric.add("Lakehouse", name) for name in ("Bronze", "Gold")}
    fabric.with_schemas.add(ids["Gold"])
    settings = {"workspace": "Retail Data", **fabric.addresses}
    for name, value in settings.items():
        monkeypatch.setenv(f"FABRIC_{name.upper()}", value)
    monkeypatch.setenv("SALES_RETRY_SECONDS", "0")
    monkeypatch.setattr(api, "FabricSparkResource", StandInResource)
    folders = {
        name: fabric.folder.with_name(item_id) for name, item_id in ids.items()
    }
    write_deltalake(
        folders["Bronze"] / "Tables/raw", pl.DataFrame({"n": [1, 2]})
    )
    return folders


@pytest.fixture
def cli(monkeypatch, capsys):
    """Calls the command in this process, without the settings of a sales job."""

    def command(*arguments):
        monkeypatch.setattr(
            sys, "argv", ["fabric-assets", *map(str, arguments)]
        )
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, "".join(capsys.readouterr())

    return command
