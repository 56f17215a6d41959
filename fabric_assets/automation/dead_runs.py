"""Ends runs whose process was killed, which Dagster's default launcher cannot notice.

After a reboot or a `kill -9`, such a run would stay started for ever, and keep both its days and
its pool slot.
"""

import socket
from contextlib import suppress

import dagster as dg

from fabric_assets.automation.runs import has_ended
from fabric_assets.compute.owner import HOST_TAG, started_by


def fail_dead_runs(instance: dg.DagsterInstance) -> None:
    statuses = [dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING]
    for run in instance.get_runs(
        dg.RunsFilter(statuses=statuses, tags={HOST_TAG: socket.gethostname()})
    ):
        for start in instance.all_logs(run.run_id, dg.DagsterEventType.RUN_START)[-1:]:
            pid = start.get_dagster_event().pid
            if pid and not started_by(pid, start.timestamp) and not has_ended(instance, run.run_id):
                if run.status == dg.DagsterRunStatus.CANCELING:
                    instance.report_run_canceled(run)
                else:
                    instance.report_run_failed(run, "The run's process died.")

    # The daemon does this too, but the command line may be used without one.
    slots = instance.event_log_storage
    if slots.supports_global_concurrency_limits:
        with suppress(NotImplementedError):  # Dagster+ cannot list them, and frees them itself
            for run_id in slots.get_concurrency_run_ids():
                if has_ended(instance, run_id):
                    slots.free_concurrency_slots_for_run(run_id)
