"""Sends a dataset's alerts, from its step or its sensor.

`alert_rules` decides what is news.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime, timedelta
from logging import Logger
from typing import Any, Protocol, cast

import dagster as dg

from fabric_assets.automation.alert_rules import (
    AlertRules,
    AlertState,
    Outgoing,
    alerted_tag,
)
from fabric_assets.automation.channels import Alert, channels, send
from fabric_assets.automation.upkeep import tidy_up
from fabric_assets.config import Alerting
from fabric_assets.dagster_internals import tag_run
from fabric_assets.errors import FabricAssetsError, kind_of, summary
from fabric_assets.lakehouse.files import STATE, Lakehouse
from fabric_assets.steps.dataset import AnyDataset, Dataset, chosen_days

_SEND_SECONDS = 25  # a sensor's tick has 60
_GIVE_UP = timedelta(days=3)
_SHARED = {"troubles", "warned", "outbox"}


class AlertContext(Protocol):
    """What a step, a sensor's tick and a workspace's run all have."""

    @property
    def instance(self) -> dg.DagsterInstance: ...

    @property
    def log(self) -> Logger: ...

    @property
    def resources(self) -> Any: ...


@contextmanager
def alerts_and_upkeep(
    context: dg.AssetExecutionContext,
    dataset: Dataset,
    alerting: Alerting,
) -> Iterator[None]:
    """Wraps a step's body, and alerts and tidies up after its last try.

    The step's own outcome stands, whatever becomes of the alert or the upkeep.
    """
    run_id = context.run.run_id
    attempts = context.retry_number + 1
    try:
        yield
    except Exception as error:
        if not _will_be_retried(context, error):
            causes = _causes(chosen_days(context, dataset), error)
            after_run(context, dataset, alerting, run_id, causes, attempts)
        raise
    after_run(context, dataset, alerting, run_id, {}, attempts)


def _will_be_retried(
    context: dg.AssetExecutionContext,
    error: Exception,
) -> bool:
    policy = context.op_def.retry_policy
    if not policy or context.retry_number >= policy.max_retries:
        return False
    if isinstance(error, dg.Failure):
        return error.allow_retries
    return kind_of(error) == "transient"


def _causes(days: list[str], error: Exception) -> dict[str, str]:
    """Why each day of a failed step failed."""
    if not isinstance(error, dg.Failure):
        return dict.fromkeys(days, summary(error))
    if by_day := error.metadata.get("failed_days"):
        return dict(cast(dict[str, str], by_day.value))
    return dict.fromkeys(days, error.description or "The step failed.")


def after_run(
    context: AlertContext,
    dataset: AnyDataset,
    alerting: Alerting,
    run_id: str,
    causes: dict[str, str],
    attempts: int,
) -> None:
    """Alerts of how a run's work on the dataset has ended, and does the upkeep.

    `causes` says why each day failed. This never raises.
    """
    now = datetime.now(UTC)

    def failures(rules: AlertRules) -> list[Alert]:
        return rules.failed_days(causes, f"runs/{run_id}", attempts, now)

    try:
        if alerting.has_channel:
            state = AlertState()
            send_alerts(context, dataset, alerting, state, failures)
            # What is still in the outbox was neither sent nor stored, so it is left to
            # the sensor.
            if causes and not state.outbox:
                tag_run(
                    context.instance,
                    run_id,
                    {alerted_tag(dataset): run_id},
                )
        _do_upkeep(context, dataset, now)
    except Exception as error:
        context.log.warning(f"Alerts or upkeep failed: {summary(error)}")


def _do_upkeep(
    context: AlertContext,
    dataset: AnyDataset,
    now: datetime,
) -> None:
    """Tidies the working files.

    The tables take longer, and so get their turn once a day.
    """
    store = dataset.open(context)
    path = note_path(dataset, "upkeep")
    today = str(now.date()).encode()
    is_first_today = read_note(store.lakehouse, path) != today
    if is_first_today:
        store.lakehouse.replace(path, today)
    spark = dataset.spark(context)
    tidy_up(
        store,
        dataset.timing,
        spark,
        context.instance,
        of_tables=is_first_today,
    )


def step_alerts(dataset: AnyDataset) -> bool:
    """Whether a dataset's step sends alerts itself.

    A feed always has its sensor for that. Any other asset may have none.
    """
    return dataset.status_asset is None


def send_alerts(
    context: AlertContext,
    dataset: AnyDataset,
    alerting: Alerting,
    state: AlertState,
    failures: Callable[[AlertRules], list[Alert]],
) -> str:
    """Sends the `failures` that are news, then recoveries and warnings.

    Returns a summary.
    """
    with (
        _shared(context, dataset, state)
        if step_alerts(dataset)
        else nullcontext()
    ):
        rules = AlertRules(
            dataset,
            alerting,
            state,
            context.instance,
            lambda: dataset.open(context),
        )
        new = failures(rules) + rules.from_records(context.log)
        deliver(state, new, alerting, context.log)
        return (
            f"{len(new)} new alert(s); {len(state.outbox)} waiting to be sent."
        )


def deliver(
    state: AlertState,
    alerts: Iterable[Alert],
    alerting: Alerting,
    log: Logger,
) -> None:
    """Sends these alerts, and those that a channel could not take before."""
    now = datetime.now(UTC)
    state.outbox += [
        Outgoing(alert=a, channels=list(channels(alerting)), since=now)
        for a in alerts
    ]
    down: dict[str, str] = {}
    deadline = time.monotonic() + _SEND_SECONDS
    for item in state.outbox:
        if time.monotonic() < deadline:
            down |= send(alerting, item.alert, set(item.channels) - down.keys())
            item.channels = [name for name in item.channels if name in down]
    state.outbox = [
        item
        for item in state.outbox
        if item.channels and now - item.since < _GIVE_UP
    ]
    for name, why in down.items():
        log.warning(
            f"Could not alert by {name} ({why}); it will be tried again.",
        )


@contextmanager
def _shared(
    context: AlertContext,
    dataset: AnyDataset,
    state: AlertState,
) -> Iterator[None]:
    """Pools what the step and a sensor have sent, so that neither repeats the other.

    The pool is a note in the lakehouse. While that is out of reach, `state` keeps its
    own share, and alerts go out as usual.
    """
    path = note_path(dataset, "alerts.json")
    is_reached = False
    with suppress(FabricAssetsError):
        lakehouse = dataset.spark(context).open_lakehouse()
        note = read_note(lakehouse, path)
        is_reached = True
        pooled = AlertState.model_validate_json(note or "{}")
        state.troubles = pooled.troubles | state.troubles
        state.warned = pooled.warned | state.warned
        state.outbox = pooled.outbox + state.outbox
    yield
    if not is_reached:
        return
    with suppress(FabricAssetsError):
        new_note = state.model_dump_json(include=_SHARED).encode()
        if new_note != note:
            lakehouse.replace(path, new_note)
        state.troubles = {}
        state.warned = {}
        state.outbox = []


def note_path(dataset: AnyDataset, subject: str) -> str:
    """Where a dataset's note on a subject lies.

    Notes are kept in the lakehouse, because Dagster+ gives a step no place for them.
    """
    return f"{STATE}/notes/{dataset.name}/{subject}"


def read_note(lakehouse: Lakehouse, path: str) -> bytes:
    """A note's content, which is empty if there is none yet."""
    with suppress(FileNotFoundError):
        return lakehouse.read(path)
    return b""
