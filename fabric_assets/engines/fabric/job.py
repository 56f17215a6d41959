"""One job on Fabric: submitted once, followed to its end, never left running."""

import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from logging import Logger
from typing import Any

from fabric_assets.engines.fabric import deployment, submission
from fabric_assets.engines.fabric.binding import bind
from fabric_assets.engines.fabric.journal import Journal, JournalEntry, Proof
from fabric_assets.engines.fabric.models import (
    JobInstance,
    LivySession,
    RunDetails,
    describe_error,
)
from fabric_assets.engines.fabric.progress import (
    POLL_SECONDS,
    JobProgress,
    Pace,
)
from fabric_assets.engines.fabric.submission import usage_of
from fabric_assets.engines.fabric.transport import (
    CapacityFull,
    NotFound,
    ReplyLost,
    is_capacity_fault,
)
from fabric_assets.engines.fabric.workspace import (
    JOB_DEFINITIONS,
    KIND_BY_TYPE,
    NOTEBOOKS,
    Runnable,
    WorkspaceClient,
)
from fabric_assets.engines.output import last_traceback, notebook_failure
from fabric_assets.engines.runner import (
    INTERRUPTS,
    Compute,
    JobDefinition,
    Outcome,
    Program,
    Usage,
    WorkspaceItem,
)
from fabric_assets.errors import (
    FabricAssetsError,
    JobCancelled,
    JobFailed,
    JobTimedOut,
    NotebookError,
    SettingsError,
    TransientError,
    raise_if_paused,
)
from fabric_assets.notebook_source.helper import PROGRESS_URI, PROOF_URI
from fabric_assets.notebook_source.notebook import (
    MAY_HAVE_APPENDED,
    Notebook,
    Value,
    Writes,
)

APPEAR_SECONDS = 300  # for a submitted job to show up
CANCEL_SECONDS = 600
CAPACITY_WAITS = (30, 60, 120, 240, 480)
# A job that runs on for longer after its result is worth a warning.
_LINGER_SECONDS = 120
_SLEEP_STEP_SECONDS = 10  # of a wait for capacity
SESSION_PREFIX = "fabric-assets-"
_MAX_LOST_SUBMITS = 3
# Between submits, while other jobs of ours fill the capacity.
_TURN_SECONDS = 60
# What a journal entry says of the item that its job runs.
_OF_THE_ITEM = {"item_id", "must_prove_end", "writes_progress"}
_GUARDED = (
    Notebook,
    WorkspaceItem,
)  # programs that tell whether they may be run again


class UnidentifiedJob(FabricAssetsError):
    """A job appeared after a submit whose reply was lost, and may or may not be ours."""


@dataclass
class FabricJob:
    """Runs one program on Fabric, and keeps the job's entry in the journal true."""

    workspace: WorkspaceClient
    lakehouse_id: str
    journal: Journal
    entry: JournalEntry
    log: Logger
    time_limit: timedelta
    show_links: Callable[[str, Mapping[str, str]], None] = (
        lambda job_id, links: None
    )
    usage: Usage = field(default_factory=Usage)
    writes: Writes | None = None
    # If the program is a file's, in place or as a copy.
    _notebook: Notebook | None = None
    _deployed: Notebook | None = None
    _execution_data: Mapping[str, Any] = field(default_factory=dict)  # as sent
    _is_done: Callable[[], bool] | None = None
    _on_poll: Callable[[str, bool], None] | None = None
    _progress: JobProgress | None = None  # of the job that is being followed

    @property
    def token(self) -> str:
        return self.entry.token

    @property
    def runnable(self) -> Runnable:
        return Runnable(
            self.workspace,
            self.entry.kind or "",
            self.entry.item_id or "",
        )

    @property
    def _proof(self) -> Proof:
        return self.journal.proof(self.entry)

    def run(
        self,
        program: Program,
        parameters: Mapping[str, Value],
        compute: Compute,
        is_done: Callable[[], bool] | None = None,
    ) -> Outcome:
        """Attaches to an earlier attempt's job, or else submits one, and awaits its end."""
        self.usage = Usage()
        try:
            earlier_item = self.entry.model_dump(include=_OF_THE_ITEM)
            body = self._prepare(program, parameters, compute)
            current_item = self.entry.model_dump(include=_OF_THE_ITEM)
            self._execution_data = body.get("executionData", {})
            # An earlier attempt may have run a copy of what would now run in place, or
            # the reverse.
            if self.entry.session_name:
                self._turn_to(earlier_item, is_done)
            else:
                self._turn_to(current_item, is_done)
            if self.find_job(APPEAR_SECONDS):
                self.log.info(
                    f"Attached to Fabric job {self.entry.job_id} of an earlier attempt.",
                )
                try:
                    return self._conclude(self._follow(wait=0))
                except (
                    JobFailed,
                    NotebookError,
                    JobCancelled,
                    CapacityFull,
                ) as error:
                    may_have_written = (
                        isinstance(program, _GUARDED) and program.appends
                    )
                    if may_have_written and not isinstance(error, CapacityFull):
                        raise
                    self.log.warning(f"{error} Starting a new job.")
            self._forget_job()
            self._turn_to(current_item, is_done)
            if isinstance(program, _GUARDED) and not program.may_start:
                raise SettingsError(MAY_HAVE_APPENDED)
            return self._run_anew(body, program)
        except INTERRUPTS:
            try:
                self.cancel()
            except FabricAssetsError as error:
                self.log.error(f"Could not cancel the Fabric job: {error}")
            raise

    def _turn_to(
        self,
        item: Mapping[str, Any],
        is_done: Callable[[], bool] | None,
    ) -> None:
        """Makes this the item whose job is followed."""
        for name, value in item.items():
            setattr(self.entry, name, value)
        self._is_done = (
            self._proof.is_written if self.entry.must_prove_end else is_done
        )

    def _run_anew(self, body: dict[str, Any], program: Program) -> Outcome:
        """Submits a job and follows it. While the capacity is full, submits it again."""
        waits = list(CAPACITY_WAITS)
        clock = self.workspace.clock
        deadline = clock.now() + self.time_limit.total_seconds()
        while True:
            try:
                first_wait = self._submit_once(body, program)
                job = self._follow(first_wait)
                return self._conclude(job)
            except CapacityFull as error:
                self._forget_job()
                if clock.now() < deadline and self._is_another_job_running():
                    waits = [_TURN_SECONDS, *CAPACITY_WAITS]
                if not waits:
                    raise JobFailed(
                        "The Fabric capacity stayed full for"
                        f" {sum(CAPACITY_WAITS) // 60} minutes. Stop other Spark jobs,"
                        f" or ask for less compute. {error}",
                    ) from None
                wait = waits.pop(0)
                self.log.warning(
                    f"The capacity is full. Submitting again in {wait} s.",
                )
                for _ in range(wait // _SLEEP_STEP_SECONDS):
                    clock.sleep(_SLEEP_STEP_SECONDS)

    def _is_another_job_running(self) -> bool:
        """Whether a job of ours holds some of the capacity, which it will give back."""
        for other in self.journal.entries():
            if other.job_id and other.token != self.token:
                runnable = Runnable(
                    self.workspace,
                    other.kind or "",
                    other.item_id or "",
                )
                with suppress(NotFound):
                    job, _ = runnable.poll(other.job_id)
                    if job.status == "InProgress":
                        return True
        return False

    def _prepare(
        self,
        program: Program,
        parameters: Mapping[str, Value],
        compute: Compute,
    ) -> dict[str, Any]:
        """Notes in the entry which item is to run, and returns the request that starts it."""
        workspace = self.workspace
        entry = self.entry
        if isinstance(program, WorkspaceItem):
            self._on_poll = program.on_poll
            entry.kind = KIND_BY_TYPE[program.type]
            entry.item_id = workspace.item_id(program.type, program.name)
            return submission.item_body(self.runnable, program, parameters)
        if isinstance(program, JobDefinition):
            entry.kind = JOB_DEFINITIONS
            entry.item_id = workspace.item_id(
                "SparkJobDefinition",
                program.name,
            )
            return submission.job_definition_body(
                workspace,
                self.lakehouse_id,
                program.arguments,
                compute,
            )
        entry.kind = NOTEBOOKS
        if isinstance(program, str):
            entry.item_id, notebook = deployment.fetch(workspace, program)
            notebook.check_parameters(parameters)
            lakehouse_id = (
                None if notebook.keeps_own_lakehouse else self.lakehouse_id
            )
            return submission.notebook_body(
                workspace,
                lakehouse_id,
                parameters,
                compute,
                notebook,
            )
        return self._prepare_file(program, parameters, compute)

    def _prepare_file(
        self,
        program: Notebook,
        parameters: Mapping[str, Value],
        compute: Compute,
    ) -> dict[str, Any]:
        """Deploys a notebook's file, unless it runs in place. Returns the request."""
        workspace = self.workspace
        entry = self.entry
        notebook, lakehouse_id, compute = bind(
            workspace,
            program,
            self.lakehouse_id,
            compute,
        )
        takes_helper = not (notebook.is_t_sql or notebook.in_place_id)
        self._notebook = notebook
        if notebook.calls_restart:
            notebook = replace(notebook, must_prove_end=False)
        entry.must_prove_end = takes_helper and notebook.must_prove_end
        entry.writes_progress = (
            takes_helper and not notebook.takes_secret_before_parameters
        )
        if entry.writes_progress:
            progress_file = self.journal.progress_file(entry)
            parameters = {**parameters, PROGRESS_URI: progress_file.uri}
        if entry.must_prove_end:
            parameters = {**parameters, PROOF_URI: self._proof.uri}
        if takes_helper:
            parameters = {
                name: deployment.protect(value)
                for name, value in parameters.items()
            }
        body = submission.notebook_body(
            workspace,
            lakehouse_id,
            parameters,
            compute,
            notebook,
        )
        self._deployed = None if notebook.in_place_id else notebook
        entry.item_id = notebook.in_place_id or deployment.deploy(
            workspace,
            notebook,
        )
        return body

    def _submit_once(self, body: dict[str, Any], program: Program) -> float:
        """Makes sure that there is a job, and returns the seconds until its first poll."""
        entry = self.entry
        repeatable = isinstance(program, Notebook) and program.repeatable
        for _ in range(_MAX_LOST_SUBMITS):
            entry.session_name = f"{SESSION_PREFIX}{uuid.uuid4().hex}"
            entry.submitted_at = datetime.now(UTC)
            if not repeatable:
                entry.earlier_jobs = [job.id for job in self.runnable.jobs()]
            execution_data = body.get("executionData", {})
            if "computeConfiguration" in execution_data:
                execution_data["computeConfiguration"]["name"] = (
                    entry.session_name
                )
            self.journal.save(entry)
            try:
                entry.job_id = self.runnable.submit(body)
            except ReplyLost as error:
                self.log.warning(
                    f"{error}. Looking for the job before submitting again.",
                )
                if self.find_job(APPEAR_SECONDS):
                    return 0
                continue
            except FabricAssetsError as error:
                self._forget_job()
                if isinstance(error, NotFound) and self._deploy_again():
                    continue
                raise
            self.journal.save(entry)
            self.log.info(f"Submitted Fabric job {entry.job_id}.")
            return POLL_SECONDS
        raise TransientError(
            f"Fabric did not confirm any of {_MAX_LOST_SUBMITS} submits.",
        )

    def _deploy_again(self) -> bool:
        """Whether our notebook had been removed as an old version, and is now back."""
        before = self.entry.item_id
        if self._deployed:
            self.entry.item_id = deployment.deploy(
                self.workspace,
                self._deployed,
            )
        return self.entry.item_id != before

    def find_job(self, patience: float) -> bool:
        """Whether a job exists.

        If the reply to its submit was lost, it is looked for by its session's name.
        """
        entry = self.entry
        clock = self.workspace.clock
        if entry.job_id:
            return True
        if not entry.session_name:
            return False
        deadline = clock.now() + patience
        while True:
            session_names = {
                session.job_instance_id: session.livy_name or ""
                for session in self.runnable.sessions()
            }
            for job_id, name in session_names.items():
                if job_id and entry.session_name in name:
                    entry.job_id = job_id
                    self.journal.save(entry)
                    return True
            if clock.now() >= deadline:
                break
            clock.sleep(2 * POLL_SECONDS)
        self._raise_if_one_may_be_ours(session_names)
        return False

    def _raise_if_one_may_be_ours(
        self,
        session_names: Mapping[str | None, str],
    ) -> None:
        """Raises if work that must not run twice has a new job that nobody accounts for."""
        earlier_jobs = self.entry.earlier_jobs
        if earlier_jobs is None:
            return
        for job in self.runnable.jobs():
            session_name = session_names.get(job.id, "")
            is_anothers = (
                job.invoke_type == "Scheduled" or SESSION_PREFIX in session_name
            )
            if job.id not in earlier_jobs and not is_anothers:
                self._forget_job()
                raise UnidentifiedJob(
                    f"The reply to a submit was lost, and Fabric job {job.id} may"
                    " be its job. Look at it in Fabric's monitor before running"
                    " this again.",
                )

    def _forget_job(self) -> None:
        """Removes the job from the journal, as there is nothing to attach to or cancel."""
        self.entry.job_id = None
        self.entry.session_name = None
        self._progress = None
        self.journal.remove(self.entry)

    def _follow(self, wait: float) -> JobInstance:
        """Polls the job until it ends, first after `wait` seconds."""
        clock = self.workspace.clock
        job_id = self.entry.job_id or ""
        age = datetime.now(UTC) - (self.entry.submitted_at or datetime.now(UTC))
        deadline = clock.now() + (self.time_limit - age).total_seconds()
        last_seen = clock.now() + wait
        status = None
        file = None
        if self.entry.writes_progress:
            file = self.journal.progress_file(self.entry)
        progress = JobProgress(
            self.runnable,
            job_id,
            self.log,
            file,
            self.show_links,
        )
        self._progress = progress
        pace = Pace(clock, self._is_done, progress.read_file)
        has_warned = False
        while True:
            pace.wait(wait, deadline)
            job, wait = self._poll()
            if job is None:
                if clock.now() - last_seen > APPEAR_SECONDS:
                    self.cancel()
                    raise JobFailed(
                        f"Fabric accepted job {job_id}, but cannot find it.",
                    )
            else:
                last_seen = clock.now()
                if job.status != status:
                    status = job.status
                    self.log.info(f"Fabric job {job_id} is {status}.")
                if self._on_poll and status != "NotStarted":
                    self._on_poll(job_id, job.has_ended)
                if job.has_ended:
                    return job
                if status == "InProgress":
                    progress.ask_fabric()
                if (
                    pace.seconds_since_result > _LINGER_SECONDS
                    and not has_warned
                ):
                    has_warned = True
                    self.log.warning(
                        f"Fabric job {job_id} has a result, but is still running.",
                    )
            if clock.now() >= deadline:
                links = self._details().links
                self.cancel()
                raise JobTimedOut(
                    f"Fabric job {job_id} passed its time limit of {self.time_limit}"
                    " and was cancelled. Raise the timeout, or give it more compute.",
                    links=links,
                )

    def _poll(self) -> tuple[JobInstance | None, float]:
        """Returns the job, if Fabric shows it yet, and the seconds until the next poll."""
        with suppress(NotFound):
            job, wait = self.runnable.poll(self.entry.job_id or "")
            wait = max(wait, POLL_SECONDS)
            if job.is_unregistered:
                return None, wait
            return job, wait
        return None, POLL_SECONDS

    def cancel(self) -> None:
        """Cancels the job, if there is one, and waits for its end."""
        if self.find_job(patience=2 * POLL_SECONDS):
            self._cancel_and_wait(self.entry.job_id or "")
            self._account_for_end()
        self._forget_job()

    def _cancel_and_wait(self, job_id: str) -> None:
        clock = self.workspace.clock
        self.log.info(f"Cancelling Fabric job {job_id}.")
        started = clock.now()
        asked = False
        while True:
            if not asked:
                with suppress(NotFound):  # a new job takes a while to show up
                    self.runnable.cancel(job_id)
                    asked = True
            job, _ = self._poll()
            waited = clock.now() - started
            if job and job.has_ended:
                return
            if not job and waited > APPEAR_SECONDS:
                return
            if waited > CANCEL_SECONDS:
                raise TransientError(
                    f"Fabric job {job_id} is still running after a cancel.",
                )
            clock.sleep(POLL_SECONDS / 2)

    def _account_for_end(self) -> LivySession:
        """Logs the job's last output, counts its usage once, and returns its Spark session."""
        entry = self.entry
        session = LivySession()
        # The session is a detail, however odd its reply.
        with suppress(Exception):
            for match in self.runnable.search_session(entry.job_id or ""):
                if match:
                    session = match
                    break
        if self._progress:
            self._progress.show_the_rest(session)
        usage = usage_of(session, self._execution_data)
        if entry.counted_job_id == entry.job_id:
            usage = Usage(
                queued_seconds=0,
                running_seconds=0,
                cores=usage.cores,
            )
        self.usage += usage
        if usage.running_seconds is not None:
            entry.counted_job_id = entry.job_id
        return session

    def _details(self) -> RunDetails:
        with suppress(Exception):
            return self.runnable.details(self.entry.job_id or "")
        return RunDetails()

    def _has_begun(self, job: JobInstance, session: LivySession) -> bool:
        """Whether a notebook whose job has failed may have run a cell."""
        if self.entry.writes_progress:
            return bool(self._progress and self._progress.has_begun)
        got_no_session = "create livy session" in job.failure.lower()
        return bool(session.spark_application_id) or not got_no_session

    def _raise_if_it_failed(
        self,
        job: JobInstance,
        session: LivySession,
        details: RunDetails,
    ) -> None:
        """Looks for signs that a Completed notebook, which could give no proof, has failed."""
        failure = job.failure or describe_error(details.failure_reason)
        traceback = ""
        reached_an_exit = bool(details.exit_value)
        if session.spark_application_id and not reached_an_exit:
            try:
                traceback = last_traceback(self.runnable.driver_output(session))
            except FabricAssetsError as error:
                self.log.warning(
                    f"The driver's log could not be searched for an error. {error}",
                )
        if failure or traceback or details.status == "Failed":
            self._forget_job()
            what = f"Fabric calls job {job.id} Completed, but its notebook shows an error"
            raise notebook_failure(what, traceback, failure, details.links)

    def _conclude(self, job: JobInstance) -> Outcome:
        """Returns the outcome of a job that has ended, or raises its failure."""
        session = self._account_for_end()
        # A pipeline that meets a full capacity may have done half its work, so it is
        # not resent. Nor is a notebook that appends, once it has begun.
        appends = self._notebook and self._notebook.appends
        may_have_appended = appends and self._has_begun(job, session)
        may_repeat = self.runnable.has_sessions and not may_have_appended
        if (
            job.status == "Failed"
            and may_repeat
            and is_capacity_fault(job.failure)
        ):
            raise CapacityFull(job.failure)
        details = self._details()
        if self._progress:
            self._progress.show_new_links(details.links)
        completed = job.status == "Completed"
        exit_value = details.exit_value
        if completed and self.entry.must_prove_end:
            completed, exit_value = self._proof.read()
            self.writes = self._proof.writes() if completed else None
        elif completed and self._notebook and self._notebook.must_prove_end:
            self._raise_if_it_failed(job, session, details)
        if completed:
            usage = usage_of(session, self._execution_data)
            seconds = (
                usage.running_seconds
                if self.runnable.has_sessions
                else job.seconds
            )
            return Outcome(
                exit_value=exit_value,
                job_id=job.id,
                queued_seconds=usage.queued_seconds,
                running_seconds=seconds,
                links=details.links,
                core_seconds=self.usage.core_seconds,
            )
        self._forget_job()
        raise self._failure(job, session, details)

    def _failure(
        self,
        job: JobInstance,
        session: LivySession,
        details: RunDetails,
    ) -> FabricAssetsError:
        """Returns the error that fits a job that has ended without success."""
        if job.status == "Cancelled":
            return JobCancelled(
                f"Fabric job {job.id} was cancelled in Fabric.",
                links=details.links,
            )
        if job.status == "Deduped":
            return JobFailed(
                f"Fabric skipped job {job.id}, because another like it was running.",
            )
        raise_if_paused(job.failure)
        traceback = ""
        if session.spark_application_id:
            with suppress(FabricAssetsError):
                traceback = last_traceback(self.runnable.driver_output(session))
        what = f"Fabric job {job.id} failed"
        if job.status == "Completed":
            what = (
                f"Fabric calls job {job.id} Completed, but its notebook did not reach"
                " its end"
            )
        return notebook_failure(what, traceback, job.failure, details.links)
