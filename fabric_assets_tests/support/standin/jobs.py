"""A job in the stand-in, and the ways in which Fabric's are known to misbehave."""

import re
import threading
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime

from fabric_assets_tests.support.standin.client import FastClock

NO_STATE = {
    "errorCode": "ItemNotFound",
    "message": "No notebook execution state found",
}
NO_CAPACITY = {
    "errorCode": "JobInstanceStatusFailed",
    "message": "Failed to create Livy session. [TooManyRequestsForCapacity] HTTP Response code 430",
    "isRetriable": False,
}
CELL_FAILED = {
    "errorCode": "System_Cancelled_Session_Statements_Failed",
    "message": "System cancelled the Spark session due to statement execution failures",
}


def mangled(value):
    """Text loses its end if it is awkward: not plain ASCII, quoted, or encoded for that reason."""
    is_awkward = isinstance(value, str) and re.search(
        r'[^ -~]|["\\]|base64:', value
    )
    return value[:-4] if is_awkward else value


@dataclass
class Job:
    held: bool = False  # stays in progress until released or cancelled
    ends_as: str | None = None  # without running at all
    failure: dict | None = None
    unknown_polls: int = 0  # the first polls give 404
    unregistered_polls: int = 0  # the next give Failed, with NO_STATE
    ignores_parameters: bool = False
    hides_errors: bool = False  # Completed whatever happened
    loses_exit_value: bool = False
    executions: int = 1
    nameless: bool = False  # the session's name does not show
    cancel_polls: int = 2
    polls_without_spark_ui: int = 0  # until then only the snapshot has a link
    # What its session tells of its cores.
    sizes: dict = field(default_factory=dict)
    # On the fast clock, between the end of its work and Completed.
    stopping_seconds: float = 0
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    invoke_type: str = "Manual"
    finished: datetime | None = None
    # Of a pipeline, as its query gives them.
    activities: list = field(default_factory=list)

    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    livy_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    item_id: str = ""
    body: dict = field(default_factory=dict)
    status: str = "NotStarted"
    job_type: str = "RunNotebook"
    parameters: dict = field(default_factory=dict)  # as the item gets them
    completes_at: float = 0  # on the fast clock
    polls: int = 0
    cancels: int = 0
    reply: dict = field(default_factory=dict)
    release: threading.Event = field(default_factory=threading.Event)

    @property
    def config(self):
        return self.body.get("executionData", {}).get(
            "computeConfiguration", {}
        )

    @property
    def native_engine(self):
        """The session's spark.native.enabled, once the notebook has ended. It starts as "true"."""
        return self.reply["native_engine"]

    @property
    def ended(self):
        return self.status not in ("NotStarted", "InProgress")

    def run(self, execute):
        self.status = "InProgress"
        if self.held:
            self.release.wait()
        if self.cancels:
            return
        if self.ends_as:
            self.status = self.ends_as
            return
        for _ in range(self.executions):
            self.reply = execute(
                {} if self.ignores_parameters else self.parameters
            )
        if self.ended:  # cancelled meanwhile
            return
        if "traceback" in self.reply and not self.hides_errors:
            self.failure = self.reply.get("failure", CELL_FAILED)
            self.status = "Failed"
        elif self.stopping_seconds:
            self.completes_at = FastClock.time + self.stopping_seconds
        else:
            self.status = "Completed"

    def poll(self):
        self.polls += 1
        if not self.ended and 0 < self.completes_at <= FastClock.time:
            self.status = "Completed"
        if self.cancels and not self.ended:
            self.cancel_polls -= 1
            if self.cancel_polls < 0:
                self.status = "Cancelled"
        if self.polls <= self.unknown_polls:
            return None
        if self.polls <= self.unknown_polls + self.unregistered_polls:
            return self.instance() | {
                "status": "Failed",
                "failureReason": NO_STATE,
            }
        return self.instance()

    def instance(self):
        return {
            "id": self.id,
            "itemId": self.item_id,
            "jobType": self.job_type,
            "invokeType": self.invoke_type,
            "status": self.status,
            "startTimeUtc": f"{self.started:%Y-%m-%dT%H:%M:%S.%f}4",
            "endTimeUtc": self.finished
            and f"{self.finished:%Y-%m-%dT%H:%M:%S.%f}4",
            "failureReason": self.failure if self.ended else None,
        }

    def session(self):
        name = "notebook" if self.nameless else self.config.get("name", "job")
        return {
            "livyId": self.livy_id,
            "livyName": f"{name}_{self.livy_id}",
            "jobInstanceId": self.id,
            "sparkApplicationId": None
            if self.ends_as and self.failure == NO_CAPACITY
            else "application_1_0001",
            "queuedDuration": {"value": 4, "timeUnit": "Seconds"},
            "runningDuration": {"value": 2, "timeUnit": "Minutes"},
            **self.sizes,
        }

    def details(self):
        links = {
            "executionSnapshotUrl": f"https://fabric.invalid/snapshots/{self.id}",
            "sparkUiUrl": f"https://fabric.invalid/sparkui/{self.id}",
        }
        if self.polls <= self.polls_without_spark_ui:
            del links["sparkUiUrl"]
        computed = {"livyId": self.livy_id, "monitoringInfo": links}
        properties = {
            "exitValue": None
            if self.loses_exit_value
            else self.reply.get("exit"),
            "compute": "Spark",
            "computeDetails": computed,
        }
        if self.body["executionData"]["compute"] == "Jupyter":
            snapshot = {"executionSnapshotUrl": links["executionSnapshotUrl"]}
            properties |= {
                "compute": "Jupyter",
                "computeDetails": {"monitoringInfo": snapshot},
            }
        if self.body["executionData"]["compute"] == "DataWarehouse":
            properties = {"compute": "DataWarehouse", "computeDetails": {}}
        return self.instance() | {"properties": properties}
