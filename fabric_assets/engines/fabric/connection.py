"""A signed-in workspace and lakehouse, and who has the right to each unfinished job."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from logging import Logger

import dagster as dg

from fabric_assets.dagster_internals import (
    StepContext,
    log_with_metadata,
    step_key,
)
from fabric_assets.engines.fabric.job import (
    APPEAR_SECONDS,
    FabricJob,
    UnidentifiedJob,
)
from fabric_assets.engines.fabric.journal import Journal, JournalEntry
from fabric_assets.engines.fabric.onelake import open_onelake
from fabric_assets.engines.fabric.transport import NotFound, Tokens
from fabric_assets.engines.fabric.workspace import WorkspaceClient
from fabric_assets.engines.owner import Owner, this_host
from fabric_assets.engines.runner import url_metadata
from fabric_assets.errors import FabricAssetsError, JobFailed
from fabric_assets.ids import new_token
from fabric_assets.lakehouse.files import Lakehouse

_COLLECT_WITHIN = timedelta(days=1)


@dataclass
class Connection:
    """A workspace that is signed in to, and the lakehouse that holds its journal."""

    workspace: WorkspaceClient
    lakehouse_name: str
    onelake_url: str
    tokens: Tokens
    time_limit: timedelta
    kind: str = "Lakehouse"  # or Warehouse, whose tables can only be read

    @cached_property
    def lakehouse_id(self) -> str:
        return self.workspace.item_id(self.kind, self.lakehouse_name)

    @cached_property
    def lakehouse(self) -> Lakehouse:
        return open_onelake(
            self.workspace,
            self.lakehouse_id,
            self.onelake_url,
            self.tokens,
            is_warehouse=self.kind == "Warehouse",
        )

    @property
    def journal(self) -> Journal:
        return Journal(self.lakehouse)

    def _job(self, entry: JournalEntry, log: Logger) -> FabricJob:
        return FabricJob(
            self.workspace,
            self.lakehouse_id,
            self.journal,
            entry,
            log,
            self.time_limit,
        )

    def _unowned(self, instance: dg.DagsterInstance) -> list[JournalEntry]:
        return [
            entry
            for entry in self.journal.entries()
            if not (entry.owner and entry.owner.is_alive(instance))
        ]

    @contextmanager
    def claim(
        self,
        context: StepContext,
        scope: Sequence[str],
        work: str,
    ) -> Iterator[FabricJob]:
        """Gives a job for the work, as `SparkResource.claim` describes."""
        owner = Owner.current(context.run.run_id, self.time_limit)
        owner = owner.model_copy(update={"step": step_key(context)})
        taken_over = None
        for entry in self.journal.entries():
            if entry.owner and _still_works(entry.owner, context):
                continue
            age = datetime.now(UTC) - (entry.submitted_at or datetime.now(UTC))
            is_recent = age < self.time_limit + _COLLECT_WITHIN
            if entry.work == work and is_recent and not taken_over:
                taken_over = entry
                entry.owner = owner
                entry.released_at = None
                self.journal.save(entry)
            elif set(entry.scope) & set(scope):
                self._job(entry, context.log).cancel()
        entry = taken_over or JournalEntry(
            token=new_token(),
            work=work,
            scope=list(scope),
            owner=owner,
        )
        job = self._job(entry, context.log)
        job.show_links = lambda job_id, links: log_with_metadata(
            context,
            f"Links to Fabric job {job_id}.",
            url_metadata(links),
        )
        try:
            yield job
        except JobFailed:
            self.journal.remove(entry)
            raise
        except BaseException:
            # The job may be running, or its result may be good.
            if entry.session_name:
                with suppress(FabricAssetsError):
                    self.journal.release(entry)
            raise
        self.journal.remove(entry)

    def cancel_abandoned(
        self,
        instance: dg.DagsterInstance,
        grace: timedelta,
    ) -> list[str]:
        """Cancels the jobs that nobody has followed for `grace`, and returns their ids.

        It does not wait, so that it fits in a sensor's tick: a later call sees the end.
        """
        cancelled = []
        for entry in self._unowned(instance):
            if entry.released_at is None:
                self.journal.release(entry)
            idle = datetime.now(UTC) - (entry.released_at or datetime.now(UTC))
            if idle < grace or (entry.completed and idle < _COLLECT_WITHIN):
                continue
            job = self._job(entry, dg.get_dagster_logger())
            polled = None
            try:
                with suppress(NotFound):
                    if not entry.completed and job.find_job(patience=0):
                        polled, _ = job.runnable.poll(entry.job_id or "")
            except UnidentifiedJob as error:
                # It is not ours to cancel, and the others still are.
                job.log.warning(str(error))
                continue
            if polled and not polled.has_ended:
                job.runnable.cancel(polled.id)
                cancelled.append(polled.id)
            elif polled and polled.status == "Completed":
                entry.completed = True
                self.journal.save(entry)
            elif polled or idle.total_seconds() > APPEAR_SECONDS:
                self.journal.remove(entry)
        return cancelled


def _still_works(owner: Owner, context: StepContext) -> bool:
    """Whether the owner is alive, as the step of `context` can tell.

    A process on another host cannot be looked at. But Dagster starts a step again, in
    its run or in a retry of that run, only once it has given up on the earlier process.
    """
    if owner.host != this_host() and owner.step == step_key(context):
        run: dg.DagsterRun | None = context.run
        while run:
            if run.run_id == owner.run_id:
                return False
            if not run.parent_run_id:
                break
            run = context.instance.get_run_by_id(run.parent_run_id)
    return owner.is_alive(context.instance)
