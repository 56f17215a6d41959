"""Where a dataset runs, how it runs, and who hears of it.

The environment and YAML load these.
"""

import re
from contextlib import suppress
from datetime import date, datetime, time
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    SecretStr,
    model_validator,
)
from pydantic_settings import NoDecode

API_URL = "https://api.fabric.microsoft.com/v1"
ONELAKE_URL = "https://onelake.blob.fabric.microsoft.com"
CORES_BY_SIZE = {"28g": 4, "56g": 8, "112g": 16, "224g": 32, "400g": 64}


def check_host(url: str) -> str:
    """Returns the address without a final slash, if it is safe to send a token there."""
    parts = urlsplit(url)
    on_loopback = parts.hostname in ("127.0.0.1", "::1", "localhost")
    if parts.scheme != "https" and not (parts.scheme == "http" and on_loopback):
        raise ValueError("must be an https address, because it is sent a token")
    return url.rstrip("/")


def check_size(size: str | None) -> str | None:
    if size is not None and size not in CORES_BY_SIZE:
        offered = ", ".join(
            f"{name} ({cores} cores)" for name, cores in CORES_BY_SIZE.items()
        )
        raise ValueError(
            f"Fabric does not offer the size '{size}'; use {offered}",
        )
    return size


def _known_zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        raise ValueError(
            f"'{name}' is no time zone; use one such as Europe/Lisbon",
        ) from None


def _web_address(url: SecretStr) -> SecretStr:
    with suppress(ValueError):  # its own text would quote the address
        parts = urlsplit(url.get_secret_value())
        if (
            parts.scheme in ("http", "https")
            and parts.hostname
            and parts.port != 0
        ):
            return url
    raise ValueError("must be an http or https address")


def _split(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [name.strip() for name in value.split(",")]


NameList = Annotated[list[str] | None, NoDecode, BeforeValidator(_split)]
Host = Annotated[str, AfterValidator(check_host)]
Webhook = Annotated[SecretStr, AfterValidator(_web_address)]


def setting(default: Any, description: str, **limits: Any) -> Any:
    """Declares a field that users set.

    The loaders offer exactly the fields with a description.
    """
    return Field(default, description=description, **limits)


class Config(BaseModel, frozen=True, hide_input_in_errors=True):
    def require_together(self, prefix: str, first: str, second: str) -> None:
        if (getattr(self, first) is None) != (getattr(self, second) is None):
            raise ValueError(
                f"Set both {prefix}{first.upper()} and {prefix}{second.upper()}, or"
                " neither",
            )


class Backend(Config, frozen=True):
    """Where Spark runs, and where the tables are."""

    local_lakehouse: Path = setting(
        Path("./lakehouse"),
        "Without a workspace, the folder that holds Files/ and Tables/.",
    )
    local_onelake: Path = setting(
        Path("./onelake"),
        "Without a Fabric workspace, the folder of a workspace's lakehouses.",
    )
    local_engine: Literal["spark", "sail"] | None = setting(
        None,
        "`spark`: the sales job runs on Apache Spark too.",
    )
    workspace: str | None = setting(
        None,
        "The Fabric workspace's name or GUID.",
    )
    lakehouse: str | None = setting(
        None,
        "The Fabric lakehouse's name or GUID.",
    )
    timeout_minutes: float = setting(
        240,
        "A job is cancelled after this long.",
        gt=0,
    )
    api_url: Host = setting(API_URL, "Fabric's REST API.")
    onelake_url: Host = setting(ONELAKE_URL, "OneLake's Blob endpoint.")

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.lakehouse and not self.workspace:
            raise ValueError(
                "Set FABRIC_WORKSPACE too, or leave FABRIC_LAKEHOUSE out",
            )
        return self

    @property
    def on_fabric(self) -> bool:
        return self.workspace is not None


class Timing(Config, frozen=True):
    """How a dataset runs: its days, retries, automation and retention."""

    prefix: str | None = setting(
        None,
        "Starts the name of each table, job and sensor.",
        pattern=r"^[A-Za-z][A-Za-z0-9_]*$",
    )
    start_date: date = setting(
        date(2025, 1, 1),
        "The first day, such as 2026-01-01.",
    )
    timezone: Annotated[str, AfterValidator(_known_zone)] = setting(
        "UTC",
        "The zone of the days, such as Europe/Lisbon.",
    )
    refresh_today: bool = setting(False, "Whether today is a partition too.")
    days_per_run: int = setting(
        366,
        "Days of a backfill that share one run.",
        ge=1,
    )
    retries: int = setting(2, "How often a transient fault is retried.", ge=0)
    retry_seconds: float = setting(
        300,
        "The wait before the first retry.",
        ge=0,
    )
    retention_days: int = setting(
        30,
        "How long replaced, abandoned and rejected data is kept.",
        ge=1,
    )
    automation: bool = setting(
        False,
        "Whether the schedules and input sensor start switched on.",
    )
    cron: str = setting(
        "0 2 * * *",
        "When yesterday runs, as five cron fields.",
    )
    lookback_days: int = setting(
        14,
        "How far back the input sensor looks.",
        ge=1,
    )
    settle_seconds: float = setting(
        60,
        "How long a file must be unchanged before the sensor takes it.",
        ge=0,
    )
    sensor_seconds: int = setting(
        60,
        "The time between ticks of each sensor.",
        ge=1,
    )
    orphan_minutes: float = setting(
        20,
        "How long a job whose run died waits to be taken over.",
        ge=0,
    )

    # There is no real input, so the sales are made up.
    uses_sample: bool = False
    # In a component, the attribute that stands for each variable.
    yaml_names: dict[str, str] = {}

    def named(self, name: str) -> str:
        """The name of one of the dataset's tables, assets, jobs or sensors."""
        if not self.prefix:
            return name
        schema, dot, bare = name.rpartition(".")
        prefix = self.prefix.rstrip("_")
        return f"{schema}{dot}{prefix}_{bare}"

    def now(self) -> datetime:
        return datetime.now(ZoneInfo(self.timezone))

    def as_written(self, message: str) -> str:
        return with_names(message, self.yaml_names)


def with_names(message: str, yaml_names: dict[str, str]) -> str:
    """Rewords a message, so that it names each setting as the user's YAML does.

    Example:
        with_names("Set SALES_INPUT=x", {"SALES_INPUT": "input"}) == "Set input: x"
    """

    def written(match: re.Match[str]) -> str:
        variable, equals_sign = match.groups()
        if variable not in yaml_names:
            return match[0]
        attribute = yaml_names[variable]
        return f"{attribute}: " if equals_sign else attribute

    return re.sub(r"\b([A-Z]+(?:_[A-Z]+)+)\b(=?)", written, message)


class Alerting(Config, frozen=True):
    deadline: time | Literal["off"] = setting(
        time(8),
        "When yesterday must be published.",
    )
    dagster_url: str = setting(
        "http://127.0.0.1:3000",
        "The UI's address, for links.",
    )
    email_to: NameList = setting(None, "The recipients.")
    email_from: str | None = setting(
        None,
        "The sender. By default the first recipient.",
    )
    smtp_host: str | None = setting(None, "The mail server.")
    smtp_port: int = setting(587, "Its port.", ge=1, le=65535)
    smtp_security: Literal["starttls", "ssl", "none"] = setting(
        "starttls",
        "Its encryption.",
    )
    smtp_user: str | None = setting(None, "Its user.")
    smtp_password: SecretStr | None = setting(None, "That user's password.")
    teams_url: Webhook | None = setting(None, "A Teams Workflows webhook.")
    slack_url: Webhook | None = setting(None, "A Slack incoming webhook.")
    webhook_url: Webhook | None = setting(
        None,
        "A webhook that takes plain JSON.",
    )

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        self.require_together("ALERT_", "email_to", "smtp_host")
        self.require_together("ALERT_", "smtp_user", "smtp_password")
        return self

    @property
    def has_channel(self) -> bool:
        return any(
            (self.email_to, self.teams_url, self.slack_url, self.webhook_url),
        )

    def link(self, page: str) -> str:
        return f"{self.dagster_url.rstrip('/')}/{page}"
