"""A team's workspace of Python notebooks, which need no Java, run as a user would run it."""

import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from types import SimpleNamespace
from unittest.mock import patch

import dagster as dg
import polars as pl

from fabric_assets import workspace_definitions
from fabric_assets.cli import main
from fabric_assets.pytest_plugin import OneLake
from fabric_assets_tests.support.workspaces import Workspace

T = "/lakehouse/default/Tables/"
PYTHON = {"kernel_info": {"name": "jupyter"}}


def copy(source, target, mode="overwrite", change=""):
    return f"pl.read_delta('{T}{source}'){change}.write_delta('{T}{target}', mode='{mode}')"


class Team:
    def __init__(self, folder, instance=None):
        """`folder` must be the working folder. With an instance on disk, commands share it."""
        self.folder = folder
        self.instance = instance or dg.DagsterInstance.ephemeral()
        self.workspace = Workspace(folder / "ws")
        self.workspace.lakehouse("Bronze")
        self.onelake = OneLake(folder / "onelake")
        self.settings = {"retries": 0, "start_date": "2026-03-01"}
        self.configure()
        self.put("raw", n=[1, 2])

    def configure(self, **settings):
        self.settings |= settings
        self.workspace.configure(**self.settings)

    def notebook(self, name, *cells, **options):
        self.workspace.notebook(
            name, "import os\nimport polars as pl", *cells, **PYTHON, **options
        )

    def if_set(self, switch, code):
        """A cell that does this only while the switch is set."""
        return f"if os.path.exists({str(self.folder / switch)!r}):\n    {code}"

    def failing(self, switch="broken"):
        return self.if_set(switch, "undefined_name")

    def killing(self, switch="killed"):
        """Kills the run's process, which must be one that `command_apart` started."""
        return self.if_set(
            switch, "os.kill(os.getppid(), 9); __import__('time').sleep(60)"
        )

    def set(self, switch, is_set=True):
        (self.folder / switch).touch()
        if not is_set:
            (self.folder / switch).unlink()

    def put(self, table, **columns):
        self.onelake.put_table(f"bronze.{table}", pl.DataFrame(columns))

    def column(self, table, name="n"):
        """Sorted, or None if there is no such table."""
        if not (self.onelake.path / "bronze/Tables" / table).exists():
            return None
        return sorted(
            self.onelake.read_table(f"bronze.{table}").collect()[name]
        )

    def definitions(self, **attributes):
        return workspace_definitions(self.workspace.path, **attributes)

    def job(self, *tables, **attributes):
        job = self.definitions(**attributes).resolve_job_def("ws_notebooks_job")
        keys = {dg.AssetKey(["bronze", table]) for table in tables}
        return job.get_subset(asset_selection=keys) if keys else job

    def run(self, *tables, day=None, tags=None, **attributes):
        """Materialises these tables, or all."""
        return self._execute(self.job(*tables, **attributes), day, tags)

    def run_checks(self, day=None, **attributes):
        """As Checks > Execute all does."""
        job = self.job(**attributes)
        checks = set(job.asset_layer.asset_graph.asset_check_keys)
        return self._execute(
            job.get_subset(asset_selection=set(), asset_check_selection=checks),
            day,
        )

    def run_again(self, earlier, *, from_failure):
        """As Re-execute does."""
        from dagster._core.definitions.job_base import InMemoryJob
        from dagster._core.execution.api import (
            create_execution_plan,
            execute_run,
        )
        from dagster._core.execution.plan.state import KnownExecutionState

        run = self.instance.get_run_by_id(earlier.run_id)
        job = self.job().get_subset(
            asset_selection=run.asset_selection,
            asset_check_selection=run.asset_check_selection,
        )
        steps = None
        known = None
        if from_failure:
            steps, known = KnownExecutionState.build_resume_retry_reexecution(
                self.instance, run
            )
        again = self.instance.create_run_for_job(
            job,
            create_execution_plan(
                job, step_keys_to_execute=steps, known_state=known
            ),
            tags={
                k: v
                for k, v in run.tags.items()
                if "partition" in k or "force" in k
            },
            parent_run_id=run.run_id,
            root_run_id=run.root_run_id or run.run_id,
            asset_selection=run.asset_selection,
        )
        return _with_outcomes(
            execute_run(InMemoryJob(job), again, self.instance)
        )

    def _execute(self, job, day, tags=None):
        tags = (tags or {}) | ({"dagster/partition": day} if day else {})
        result = job.execute_in_process(
            instance=self.instance, raise_on_error=False, tags=tags
        )
        return _with_outcomes(result)

    def command(self, name, *arguments):
        """Runs `fabric-assets NAME ws ...` in this process."""
        said = StringIO()
        with (
            patch.object(
                sys, "argv", ["fabric-assets", name, "ws", *map(str, arguments)]
            ),
            patch.dict(os.environ, COLUMNS="300"),
            patch("fabric_assets.cli.app._start_spark_early"),
            redirect_stdout(said),
            redirect_stderr(said),
        ):
            try:
                main()
            except SystemExit as stopped:
                return SimpleNamespace(code=stopped.code, said=said.getvalue())
        raise AssertionError("the command did not exit")

    def command_apart(self, name, *arguments):
        """The same in a process of its own, which may be killed. Gives its exit code."""
        line = [
            sys.executable,
            "-m",
            "fabric_assets",
            name,
            "ws",
            *map(str, arguments),
        ]
        return subprocess.run(line, capture_output=True, check=False).returncode

    def statuses(self):
        """What `status` says of each notebook whose name is one word."""
        rows = (
            line.split()
            for line in self.command("status")
            .said.partition("The last nights")[0]
            .splitlines()[1:]
        )
        known = ("succeeded", "failed", "waiting", "cancelled", "never")
        statuses = {}
        for name, status, *_ in (row for row in rows if len(row) > 1):
            if status.rstrip(",") in known:
                statuses.setdefault(name, status.rstrip(","))
        return statuses

    def shown(self, table, check="written", day=None):
        """The check's latest result in the UI: passed, WARN or ERROR. None if it has none."""
        key = dg.AssetCheckKey(dg.AssetKey(["bronze", table]), check)
        for (
            record
        ) in self.instance.event_log_storage.get_asset_check_execution_history(
            key, 500
        ):
            if record.status.name != "PLANNED" and day in (
                None,
                record.evaluation.partition,
            ):
                return (
                    "passed"
                    if record.evaluation.passed
                    else record.evaluation.severity.value
                )
        return None


def _with_outcomes(result):
    """Adds what was `made` by table, the checks that `failed`, and the steps' `errors`."""
    events = result.get_asset_materialization_events()
    result.made = {
        event.asset_key.path[-1]: event.materialization for event in events
    }
    checks = result.get_asset_check_evaluations()
    result.failed = {
        (c.asset_key.path[-1], c.check_name): c for c in checks if not c.passed
    }
    failures = (
        event.step_failure_data for event in result.get_step_failure_events()
    )
    result.errors = " ".join(str(failure.error) for failure in failures)
    return result
