"""A user's notebook on the stand-in, through each fault that Fabric is known for."""

import json
import time
from itertools import pairwise

import dagster as dg
import pytest

from fabric_assets import Compute, FabricSparkResource
from fabric_assets.notebook_source.helper import PROGRESS_URI, PROOF_URI
from fabric_assets_tests.support.shop import failure
from fabric_assets_tests.support.standin.api import Fault
from fabric_assets_tests.support.standin.client import SECRET
from fabric_assets_tests.support.standin.jobs import NO_CAPACITY, Job

pytestmark = pytest.mark.fabric
STARS = "*" * 20
AWKWARD = 'He said "olá"\\n\\\n\'; import os #\r\n\t€ 😀 {x} %s\\'


def source(code):
    return (
        f"# Fabric notebook source\n\n# PARAMETERS CELL {STARS}\n\na = b = c = d = None\n\n"
        f"# CELL {STARS}\n\n{code}\n"
    )


ECHO = source(
    "import json\nnotebookutils.notebook.exit(json.dumps([a, b, c, d]))"
)


@pytest.fixture
def run(fabric, tmp_path):
    """Materialises an asset that runs a notebook; the result has its `outcome`, if any."""
    (tmp_path / "echo.py").write_text(ECHO)

    def materialise(
        notebook="echo.py",
        parameters=None,
        compute=None,
        retries=0,
        call=None,
        **options,
    ):
        outcomes = []

        @dg.asset(retry_policy=dg.RetryPolicy(retries) if retries else None)
        def mine(context, spark: FabricSparkResource):
            work = call or (
                lambda *_: spark.run_notebook(
                    context, notebook, parameters, compute=compute
                )
            )
            outcomes.append(work(spark, context))
            return dg.MaterializeResult(metadata=outcomes[0].metadata)

        with dg.DagsterInstance.ephemeral() as instance:
            resources = {"spark": fabric.resource(**options)}
            result = dg.materialize(
                [mine],
                resources=resources,
                instance=instance,
                raise_on_error=False,
            )
            result.entries = instance.all_logs(result.run_id)
            result.log = "\n".join(map(dg.serialize_value, result.entries))
        result.outcome = outcomes[0] if outcomes else None
        assert SECRET not in result.log
        return result

    return materialise


def test_a_run_reports_its_exit_value_links_times_and_changes_of_state(
    run, fabric
):
    result = run(parameters={"a": "x", "b": 2, "c": 0.5, "d": True})
    [job] = fabric.jobs
    outcome = result.outcome
    assert json.loads(outcome.exit_value) == ["x", 2, 0.5, True]
    ours = {PROOF_URI: "Text", PROGRESS_URI: "Text"}
    types = {p["name"]: p["type"] for p in job.body["parameters"]}
    assert types == {
        "a": "Text",
        "b": "Integer",
        "c": "Number",
        "d": "Boolean",
        **ours,
    }
    assert outcome.job_id == job.id
    assert outcome.queued_seconds == 4
    assert outcome.running_seconds == 120
    assert outcome.links.keys() == {"snapshot", "spark_ui"}
    assert f"{job.id} is Completed" in result.log


def test_awkward_text_arrives_intact_even_if_fabric_quotes_carelessly(
    run, fabric, tmp_path
):
    cells = [
        {
            "cell_type": "code",
            "metadata": {"tags": ["parameters"]},
            "source": "a = ''",
        },
        {"cell_type": "markdown", "metadata": {}, "source": "not code"},
        {
            "cell_type": "code",
            "metadata": {},
            "source": "notebookutils.notebook.exit(a)",
            "outputs": ["private"],
        },
    ]
    (tmp_path / "echo.ipynb").write_text(
        json.dumps({"cells": cells, "nbformat": 4})
    )
    fabric.careless_quoting = True
    assert (
        json.loads(run(parameters={"a": AWKWARD}).outcome.exit_value)[0]
        == AWKWARD
    )
    assert run("echo.ipynb", {"a": AWKWARD}).outcome.exit_value == AWKWARD
    assert "private" not in str(fabric.sources)


def test_a_workspace_notebook_is_found_by_name_over_pages_and_gets_text_as_it_is(
    run, fabric
):
    for name in ("One", "Two", "Three"):
        fabric.add("Notebook", name, ECHO)
    assert (
        json.loads(run("Three", {"a": AWKWARD}).outcome.exit_value)[0]
        == AWKWARD
    )
    assert fabric.times("create") == fabric.times("update") == []
    assert "sees 'One', 'Two', 'Three'" in failure(run("Four"))


def test_the_notebook_can_import_neither_dagster_nor_the_installed_package(
    run, fabric
):
    for name in ("dagster", "fabric_assets"):
        fabric.add("Notebook", name, source(f"import {name}"))
        assert f"No module named '{name}'" in failure(run(name))


@pytest.mark.parametrize(
    ("status", "words", "submits"),
    [
        ("Failed", "failed", 2),
        ("Deduped", "skipped", 2),
        ("Cancelled", "cancelled", 1),
    ],
)
def test_only_completed_succeeds(run, fabric, status, words, submits):
    fabric.next_jobs = [Job(ends_as=status), Job(ends_as=status)]
    assert words in failure(run(retries=1))
    assert len(fabric.jobs) == submits


def test_the_real_traceback_reaches_dagster(run, fabric):
    fabric.add(
        "Notebook",
        "Broken",
        source("def deep():\n    raise KeyError('shop_id')\ndeep()"),
    )
    result = run("Broken")
    assert "KeyError: 'shop_id'" in failure(result)
    assert "in deep" in result.log
    assert "https://fabric.invalid/snapshots" in result.log


def test_a_job_that_is_not_found_at_first_is_pending_for_a_bounded_time(
    run, fabric
):
    fabric.next_jobs = [
        Job(unknown_polls=3, unregistered_polls=3),
        Job(unknown_polls=10**6, held=True),
    ]
    assert run().success is True
    assert len(fabric.jobs) == 1
    assert "cannot find it" in failure(run())
    assert len(fabric.jobs) == 2
    assert fabric.jobs[1].cancels == 1


@pytest.mark.parametrize("status", [500, 504, None])
@pytest.mark.parametrize("takes_effect", [True, False])
def test_a_submit_whose_reply_is_lost_starts_exactly_one_job(
    run, fabric, status, takes_effect
):
    fabric.faults["submit"] = [Fault(status, takes_effect=takes_effect)]
    assert run().success is True
    assert len(fabric.jobs) == 1


def test_a_lost_submit_that_cannot_be_identified_is_not_repeated(run, fabric):
    fabric.faults["submit"] = [Fault(500, takes_effect=True)]
    fabric.next_jobs = [Job(nameless=True)]
    assert "may be its job" in failure(run(retries=1))
    assert len(fabric.jobs) == 1


def test_at_its_time_limit_a_job_is_cancelled_and_has_ended_before_the_retry(
    run, fabric
):
    fabric.next_jobs = [Job(held=True, cancel_polls=5)]
    result = run(retries=1, timeout_minutes=30)
    assert result.success is True
    assert [job.status for job in fabric.jobs] == ["Cancelled", "Completed"]
    assert "time limit" in result.log
    first_minutes = [
        t
        for _, t in fabric.calls
        if 0 < t - fabric.times("submit")[0] < 20 * 60
    ]
    assert (
        max(sum(t <= u < t + 60 for u in first_minutes) for t in first_minutes)
        <= 6
    )


def test_a_full_capacity_is_waited_out_within_a_bound(run, fabric):
    fabric.faults["submit"] = [Fault(430, "TooManyRequestsForCapacity")]
    fabric.next_jobs = [Job(ends_as="Failed", failure=NO_CAPACITY)]
    assert run().success is True
    assert len(fabric.times("submit")) == 3
    fabric.next_jobs = [
        Job(ends_as="Failed", failure=NO_CAPACITY) for _ in range(9)
    ]
    assert "capacity stayed full" in failure(run())
    assert len(fabric.next_jobs) == 3


def test_retry_after_is_honoured(run, fabric):
    fabric.faults["submit"] = [
        Fault(429, "RequestBlocked", {"Retry-After": 45})
    ] * 2
    assert run().success
    submits = fabric.times("submit")
    assert [b - a for a, b in pairwise(submits)] == [45, 45]
    assert len(fabric.jobs) == 1


def test_passing_faults_are_ridden_out_and_extras_are_not_needed(run, fabric):
    for route in ("workspaces", "items", "poll"):
        fabric.faults[route] = [Fault(503), Fault(None), Fault(429)]
    fabric.faults["poll"].append(Fault(430, "TooManyRequestsForCapacity"))
    fabric.faults["create"] = [Fault(502, takes_effect=True)]
    fabric.faults["details"] = fabric.faults["sessions"] = [Fault(404)] * 99
    assert run().success is True
    assert len(fabric.jobs) == 1


def test_after_a_long_outage_the_retry_attaches_to_the_same_job(run, fabric):
    fabric.faults["poll"] = [Fault(503)] * 20
    result = run(retries=1)
    assert result.success is True
    assert len(fabric.jobs) == 1
    assert "Attached to" in result.log


def test_a_token_that_stops_working_is_renewed(run, fabric):
    def call(spark, context):
        spark.uri("Files")
        fabric.tokens_valid_from = time.time()
        fabric.onelake._accepts = lambda *_: True
        return spark.run_notebook(context, "echo.py")

    assert run(call=call).success


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (401, "Service principals can call"),
        (403, "Contributor"),
        (404, "Check the name"),
    ],
)
def test_a_refusal_says_what_to_mend_and_is_not_retried(
    run, fabric, status, words
):
    fabric.faults["submit"] = [Fault(status)] * 9
    assert words in failure(run(retries=2))
    assert len(fabric.times("submit")) == (2 if status == 401 else 1)


def test_a_redirect_is_not_followed(run, fabric):
    fabric.faults["workspaces"] = [
        Fault(307, headers={"Location": fabric.addresses["onelake_url"]})
    ]
    assert "307" in failure(run())
    assert fabric.onelake.tokens == set()
    fabric.violations.clear()


def test_no_sizes_are_sent_unless_asked_for(run, fabric):
    environment = fabric.add("Environment", "Libraries")
    run()
    base = Compute(
        driver_size="28g", executors=2, spark_properties={"a": "1"}, pool="Big"
    )
    extra = Compute(
        executor_size="56g",
        environment="Libraries",
        spark_properties={"b": "2"},
    )
    run(
        call=lambda spark, context: fabric.resource(compute=base).run_notebook(
            context, "echo.py", compute=extra
        )
    )
    plain, sized = (job.config for job in fabric.jobs)
    assert plain.keys() == {"name", "defaultLakehouse"}
    assert {key: sized[key] for key in sized.keys() - plain.keys()} == {
        **{
            "driverMemory": "28g",
            "driverCores": 4,
            "executorMemory": "56g",
            "executorCores": 8,
        },
        "numExecutors": 2,
        "instancePool": {"name": "Big", "type": "Workspace"},
        "sparkProperties": [
            {"key": "a", "value": "1"},
            {"key": "b", "value": "2"},
        ],
        "attachedEnvironment": {
            **plain["defaultLakehouse"],
            "itemId": environment,
        },
    }


@pytest.mark.parametrize(
    ("parameters", "words"),
    [({"e": 1}, "no parameter e"), ({"a": [1]}, "JSON text")],
)
def test_a_parameter_that_could_not_arrive_is_refused(
    run, fabric, parameters, words
):
    assert words in failure(run(parameters=parameters))
    assert fabric.calls == []


def test_each_version_of_a_notebook_is_deployed_once_and_edits_are_undone(
    run, fabric, tmp_path
):
    run()
    run()
    assert len(fabric.times("create")) == 1
    assert fabric.times("update") == []
    first = fabric.jobs[0].item_id
    fabric.sources[first] = source("notebookutils.notebook.exit('edited')")
    assert run().outcome.exit_value != "edited"

    before = fabric.sources[first]
    (tmp_path / "echo.py").write_text(
        source("notebookutils.notebook.exit('new')")
    )
    assert run().outcome.exit_value == "new"
    assert fabric.sources[first] == before


def test_someone_elses_notebook_is_never_overwritten(run, fabric):
    run()
    fabric.items[-1]["description"] = "Mine"
    fabric.sources[fabric.items[-1]["id"]] = source("pass")
    assert "did not create" in failure(run())
    assert fabric.times("update") == []


def test_a_job_definition_runs_with_its_arguments(run, fabric):
    fabric.add("SparkJobDefinition", "Nightly", source("pass"))

    def with_arguments(*arguments):
        return run(
            call=lambda spark, context: spark.run_job_definition(
                context, "Nightly", arguments
            )
        )

    assert "may not arrive intact" in failure(with_arguments("two words"))
    assert with_arguments("--day", "2026-03-01").success
    [job] = fabric.jobs
    assert (
        job.body["executionData"]["commandLineArguments"] == "--day 2026-03-01"
    )


def test_the_spec_check_notices_what_fabric_would_ignore(spec):
    if not spec:
        pytest.skip("FABRIC_API_SPEC_DIR is not set")
    guid = "00000000-0000-0000-0000-000000000001"
    path = f"/workspaces/{guid}/notebooks/{guid}/jobs/execute/instances"
    data = {
        "compute": "Spark",
        "parameters": {},
        "computeConfiguration": {"driverMemory": "4g"},
    }
    found = spec.check(
        "POST", path, {"beta": "false"}, {"executionData": data}, 200, None
    )
    assert len(found) == 3, found
    assert spec.check("POST", path, {}, {}, 202, None) == [
        "no such operation, with {}"
    ]
