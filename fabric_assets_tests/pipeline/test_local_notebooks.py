import dagster as dg
import pytest

from fabric_assets import LocalSparkResource
from fabric_assets_tests.fabric.test_jobs import AWKWARD, source
from fabric_assets_tests.support.shop import failure, wait_for


@pytest.fixture
def run(spark, tmp_path):
    def materialise(code, notebook="mine.py", **options):
        (tmp_path / "mine.py").write_text(source(code))

        @dg.asset
        def mine(context, spark: LocalSparkResource):
            return spark.run_notebook(context, notebook, {"a": AWKWARD}).exit_value

        resources = {"spark": LocalSparkResource(**options)}
        return dg.materialize_to_memory([mine], resources=resources, raise_on_error=False)

    return materialise


def test_parameters_arrive_as_text_and_exit_ends_the_notebook(run):
    assert run("notebookutils.notebook.exit(a)\n1 / 0").output_for_node("mine") == AWKWARD


def test_what_cannot_run_locally_is_named(run):
    assert "mine, cell 2: ZeroDivisionError" in failure(run("1 / 0"))
    assert "%%sql, which only Fabric can run" in failure(run("# MAGIC %%sql\n# MAGIC select 1"))
    assert "Only Fabric can run 'Nightly'" in failure(run("", notebook="Nightly"))


def test_the_time_limit_cancels_spark(run, spark):
    endless = "spark.range(10**15).selectExpr('max(xxhash64(id))').collect()"
    assert "time limit" in failure(run(endless, timeout_minutes=0.02))
    assert wait_for(lambda: not spark.sparkContext.statusTracker().getActiveJobsIds(), 30)
