import json

import dagster as dg
import pytest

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
