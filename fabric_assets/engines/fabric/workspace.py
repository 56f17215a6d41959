"""The calls made on one Fabric workspace."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import httpx

from fabric_assets.engines.fabric.models import (
    FabricItem,
    JobInstance,
    LivySession,
    RunDetails,
)
from fabric_assets.engines.fabric.transport import (
    PATIENCE_SECONDS,
    Rejected,
    ReplyLost,
    Transport,
    retry_after,
)
from fabric_assets.errors import AccessError, TransientError, raise_if_paused

NOTEBOOKS = "notebooks"
JOB_DEFINITIONS = "sparkJobDefinitions"
PIPELINES = "dataPipelines"
DATAFLOWS = "dataflows"
COPY_JOBS = "copyJobs"
KIND_BY_TYPE = {
    "Notebook": NOTEBOOKS,
    "SparkJobDefinition": JOB_DEFINITIONS,
    "DataPipeline": PIPELINES,
    "Dataflow": DATAFLOWS,
    "CopyJob": COPY_JOBS,
}
# Most operations end in about a second, although their Retry-After says 20.
_FIRST_OPERATION_PAUSES = (1, 1, 2, 4, 8)
_OPERATION_PAUSE = 10
_ITEMS_NAMED = 20  # in a message
_LOG_TAIL_LENGTH = 50_000  # characters
EXTRAS_SECONDS = 30  # patience for what is nice to have


def is_guid(text: str) -> bool:
    return bool(
        re.fullmatch(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", text),
    )


def _resolve(name: str, kind: str, listed: Iterable[dict[str, Any]]) -> str:
    if is_guid(name):
        return name.lower()
    items = [FabricItem.model_validate(item) for item in listed]
    ids = [item.id for item in items if item.display_name == name]
    if not ids:
        folded = name.casefold()
        ids = [
            item.id for item in items if item.display_name.casefold() == folded
        ]
    if len(ids) > 1:
        raise AccessError(
            f"More than one {kind} is named '{name}'. Use its GUID.",
        )
    if not ids:
        names = [f"'{item.display_name}'" for item in items[:_ITEMS_NAMED]]
        seen = ", ".join(names) or "none"
        raise AccessError(
            f"No {kind} is named '{name}'; this identity sees {seen}. Check the name,"
            " and give the identity the Contributor role in the workspace.",
        )
    return ids[0]


class WorkspaceClient:
    """One workspace, by its name or GUID, and the calls on its items."""

    def __init__(self, transport: Transport, name: str) -> None:
        self.transport = transport
        self.clock = transport.clock
        self._name = name

    @cached_property
    def id(self) -> str:
        return _resolve(
            self._name,
            "workspace",
            self.transport.pages("/workspaces"),
        )

    @property
    def path(self) -> str:
        return f"/workspaces/{self.id}"

    def beside(self, name: str | None) -> "WorkspaceClient":
        """Returns another workspace under the same sign-in, or this one for None."""
        return WorkspaceClient(self.transport, name) if name else self

    def items(self, kind: str) -> list[FabricItem]:
        listed = self.transport.pages(f"{self.path}/items", type=kind)
        return [FabricItem.model_validate(item) for item in listed]

    def item_id(self, kind: str, name: str) -> str:
        listed = self.transport.pages(f"{self.path}/items", type=kind)
        return _resolve(name, kind, listed)

    def reference(self, item_id: str) -> dict[str, str]:
        return {
            "referenceType": "ById",
            "itemId": item_id,
            "workspaceId": self.id,
        }

    def lakehouse_properties(
        self,
        item_id: str,
        patience: float = PATIENCE_SECONDS,
    ) -> dict[str, Any]:
        reply = self.transport.request(
            "GET",
            f"{self.path}/lakehouses/{item_id}",
            patience=patience,
        )
        return dict(reply.json()["properties"])

    def finish(
        self,
        reply: httpx.Response,
        *,
        has_result: bool = True,
        patience: float = PATIENCE_SECONDS,
    ) -> Any:
        """The result of a call that may have become a long-running operation."""
        if reply.status_code != httpx.codes.ACCEPTED:
            return reply.json() if has_result else None
        # The Location header points at another host, so the address is built from the
        # id.
        operation = f"/operations/{reply.headers['x-ms-operation-id']}"
        deadline = self.clock.now() + patience
        pauses = iter(_FIRST_OPERATION_PAUSES)

        def get(path: str) -> Any:
            seconds_left = deadline - self.clock.now()
            return self.transport.request(
                "GET",
                path,
                patience=seconds_left,
            ).json()

        while self.clock.now() < deadline:
            self.clock.sleep(next(pauses, _OPERATION_PAUSE))
            state = get(operation)
            if state["status"] == "Succeeded":
                return get(f"{operation}/result") if has_result else None
            if state["status"] == "Failed":
                error = state.get("error") or {}
                code = error.get("errorCode", "")
                raise_if_paused(str(code))
                raise Rejected(
                    f"Fabric could not do it: {code}: {error.get('message')}",
                    code,
                )
        raise TransientError(
            f"Fabric did not finish {operation} in {patience:g} seconds.",
        )


@dataclass(frozen=True)
class Runnable:
    """An item that can be run, and its jobs."""

    workspace: WorkspaceClient
    kind: str
    item_id: str

    @property
    def has_sessions(self) -> bool:
        return self.kind in (NOTEBOOKS, JOB_DEFINITIONS)

    @property
    def path(self) -> str:
        return f"{self.workspace.path}/{self.kind}/{self.item_id}"

    @property
    def _jobs(self) -> str:
        return f"{self.workspace.path}/items/{self.item_id}/jobs/instances"

    def _submit_route(self, body: object) -> str:
        any_item = f"{self.workspace.path}/items/{self.item_id}"
        if self.kind == JOB_DEFINITIONS:
            return f"{self.path}/jobs/sparkjob"
        if self.kind == COPY_JOBS:
            return f"{any_item}/jobs/Execute"
        if self.kind == PIPELINES and body:  # its own route takes no parameters
            return f"{any_item}/jobs/Pipeline"
        return f"{self.path}/jobs/execute"

    def submit(self, body: object) -> str:
        """Starts a job, and returns its id."""
        route = self._submit_route(body)
        params = {"beta": "false"} if self.kind == NOTEBOOKS else {}
        try:
            reply = self.workspace.transport.request(
                "POST",
                f"{route}/instances",
                params,
                body,
                repeatable=False,
            )
        except (AccessError, Rejected) as error:
            is_barred = type(error) is AccessError or "PrincipalType" in str(
                error,
            )
            if self.kind == DATAFLOWS and is_barred:
                raise AccessError(
                    "Fabric refused to run the dataflow. That needs a user's sign-in,"
                    " with the Member role and access to its connections. A service"
                    " principal or managed identity cannot run one.",
                    detail=str(error),
                ) from None
            raise
        location = httpx.URL(reply.headers.get("Location", ""))
        _, _, job_id = location.path.rpartition("/")
        if not job_id:
            raise ReplyLost("Fabric accepted the job, but did not name it")
        return job_id

    def poll(self, job_id: str) -> tuple[JobInstance, float]:
        """Returns the job, and the seconds that Fabric asks us to wait until the next poll."""
        reply = self.workspace.transport.request(
            "GET",
            f"{self._jobs}/{job_id}",
        )
        return JobInstance.model_validate(reply.json()), retry_after(reply, 0)

    def jobs(self) -> list[JobInstance]:
        listed = self.workspace.transport.pages(self._jobs)
        return [JobInstance.model_validate(job) for job in listed]

    def cancel(self, job_id: str) -> None:
        try:
            self.workspace.transport.request(
                "POST",
                f"{self._jobs}/{job_id}/cancel",
            )
        except Rejected as error:
            if error.code != "JobAlreadyCompleted":
                raise

    def sessions(self) -> Iterable[LivySession]:
        if not self.has_sessions:
            return ()
        listed = self.workspace.transport.pages(f"{self.path}/livySessions")
        return map(LivySession.model_validate, listed)

    def search_session(
        self,
        job_id: str,
        patience: float = EXTRAS_SECONDS,
    ) -> Iterator[LivySession | None]:
        """Yields, for each page of sessions in turn, the job's session or else None."""
        if not self.has_sessions:
            return
        path = f"{self.path}/livySessions"
        for page in self.workspace.transport.page_by_page(
            path,
            patience=patience,
        ):
            ours = (row for row in page if row.get("jobInstanceId") == job_id)
            yield next(map(LivySession.model_validate, ours), None)

    def details(
        self,
        job_id: str,
        patience: float = EXTRAS_SECONDS,
    ) -> RunDetails:
        if self.kind != NOTEBOOKS:
            return RunDetails()
        reply = self.workspace.transport.request(
            "GET",
            f"{self.path}/jobs/execute/instances/{job_id}",
            {"beta": "true"},
            patience=patience,
        )
        return RunDetails.model_validate(reply.json())

    def driver_output(self, session: LivySession) -> str:
        """The end of the driver's standard output, where Python's tracebacks go."""
        return self._driver_log(session, {}, EXTRAS_SECONDS).text[
            -_LOG_TAIL_LENGTH:
        ]

    def start_of_driver_output(
        self,
        session: LivySession,
        size: int,
        *,
        patient: bool,
    ) -> bytes:
        part = {
            "isDownload": "true",
            "isPartial": "true",
            "offset": "0",
            "size": str(size),
        }
        return self._driver_log(
            session,
            part,
            EXTRAS_SECONDS if patient else 0,
        ).content

    def _driver_log(
        self,
        session: LivySession,
        part: dict[str, str],
        patience: float,
    ) -> httpx.Response:
        application = f"livySessions/{session.livy_id}/applications/{session.spark_application_id}"
        return self.workspace.transport.request(
            "GET",
            f"{self.path}/{application}/logs",
            {"type": "driver", "fileName": "stdout", **part},
            patience=patience,
        )
