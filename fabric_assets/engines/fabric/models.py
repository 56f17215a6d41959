"""The parts of Fabric's replies that are used. Unknown fields and values pass."""

from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic.alias_generators import to_camel

_SECONDS = {"Seconds": 1, "Minutes": 60, "Hours": 3600, "Days": 86400}
_LINKS = {
    "snapshot": "executionSnapshotUrl",
    "spark_ui": "sparkUiUrl",
    "job": "sparkJobDetailsUrl",
}


def _none_if_malformed(
    value: Any,
    validate: ValidatorFunctionWrapHandler,
) -> Any:
    try:
        return validate(value)
    except ValidationError:
        return None


def _in_utc(time: datetime) -> datetime:
    return time if time.tzinfo else time.replace(tzinfo=UTC)


_T = TypeVar("_T")
# A field that never spoils its reply.
_Detail = Annotated[_T | None, WrapValidator(_none_if_malformed)]
_Time = Annotated[datetime, AfterValidator(_in_utc)]


def describe_error(error: object) -> str:
    """Fabric's error object, with those inside it, as one text."""
    if not isinstance(error, dict):
        return str(error or "")
    fields = [
        str(error[key]) for key in ("errorCode", "message") if error.get(key)
    ]
    parts = [": ".join(fields)]
    inner_errors = error.get("moreDetails")
    if isinstance(inner_errors, list):
        parts += map(describe_error, inner_errors)
    return " ".join(parts).strip()


class _Reply(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        populate_by_name=True,
        frozen=True,
    )


class FabricItem(_Reply):
    id: str
    display_name: str
    description: str | None = None
    type: str = ""
    folder_id: str | None = None
    # Such as "Loads/Daily"; only `list_items` fills it in.
    folder: _Detail[str] = None


class TableStatus(_Reply):
    table_name: str
    status: _Detail[str] = None
    error: Any = None
    last_successful_sync_date_time: _Detail[_Time] = None


class JobInstance(_Reply):
    id: str
    status: str
    failure_reason: Any = None
    invoke_type: _Detail[str] = None
    start_time_utc: _Detail[_Time] = None
    end_time_utc: _Detail[_Time] = None

    @property
    def seconds(self) -> float | None:
        start = self.start_time_utc
        end = self.end_time_utc
        return (end - start).total_seconds() if start and end else None

    @property
    def failure(self) -> str:
        return describe_error(self.failure_reason)

    @property
    def is_unregistered(self) -> bool:
        """Whether Fabric has yet to find the job, which it may report as a failure."""
        return "No notebook execution state found" in self.failure

    @property
    def has_ended(self) -> bool:
        ended = self.status in ("Completed", "Failed", "Cancelled", "Deduped")
        return ended and not self.is_unregistered


class RunDetails(_Reply):
    status: _Detail[str] = None
    failure_reason: Any = None
    exit_value: _Detail[str] = Field(
        None,
        validation_alias=AliasPath("properties", "exitValue"),
    )
    monitoring: _Detail[dict[str, Any]] = Field(
        None,
        validation_alias=AliasPath(
            "properties",
            "computeDetails",
            "monitoringInfo",
        ),
    )

    @property
    def links(self) -> dict[str, str]:
        monitoring = self.monitoring or {}
        links = {}
        for name, key in _LINKS.items():
            url = str(monitoring.get(key))
            if url.startswith("https://"):
                links[name] = url
        return links


class Duration(_Reply):
    value: float
    time_unit: str

    @property
    def seconds(self) -> float | None:
        if self.time_unit not in _SECONDS:
            return None
        return self.value * _SECONDS[self.time_unit]


class LivySession(_Reply):
    livy_id: str | None = None
    livy_name: str | None = None
    job_instance_id: str | None = None
    spark_application_id: _Detail[str] = None
    queued_duration: _Detail[Duration] = None
    running_duration: _Detail[Duration] = None
    # The spec leaves the type of one of these open, and an odd one must not spoil the
    # session.
    driver_cores: Any = None
    executor_cores: Any = None
    num_executors: Any = None
