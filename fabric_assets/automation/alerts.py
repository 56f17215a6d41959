"""Sends a dataset's alerts, from its step or its sensor. `alert_rules` decides what is news."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime, timedelta
from logging import Logger
from typing import Any, Protocol, cast

import dagster as dg

from fabric_assets.automation.alert_rules import AlertRules, Outgoing, State, alerted_tag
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


class Context(Protocol):
    """What a step, a sensor's tick and a workspace's run all have."""

    @property
    def instance(self) -> dg.DagsterInstance: ...

    @property
    def log(self) -> Logger: ...

    @property
    def resources(self) -> Any: ...


@contextmanager
def alerts_and_upkeep(
    context: dg.AssetExecutionContext, dataset: Dataset, alerting: Alerting
) -> Iterator[None]:
    """Wraps a step's body. Its own outcome stands, whatever becomes of the alert or the upkeep."""
    run_id, attempts = context.run.run_id, context.retry_number + 1
    try:
        yield
    except Exception as error:
        policy = context.op_def.retry_policy
        may_retry = (
            error.allow_retries if isinstance(error, dg.Failure) else kind_of(error) == "transient"
        )
        if not (may_retry and policy and context.retry_number < policy.max_retries):
            causes = _causes(chosen_days(context, dataset), error)
            after_run(context, dataset, alerting, run_id, causes, attempts)
        raise
    after_run(context, dataset, alerting, run_id, {}, attempts)


def _causes(days: list[str], error: Exception) -> dict[str, str]:
    if not isinstance(error, dg.Failure):
        return dict.fromkeys(days, summary(error))
    if by_day := error.metadata.get("failed_days"):
        return dict(cast(dict[str, str], by_day.value))
    return dict.fromkeys(days, error.description or "The step failed.")


def after_run(
    context: Context,
    dataset: AnyDataset,
    alerting: Alerting,
    run_id: str,
    causes: dict[str, str],
    attempts: int,
) -> None:
    """Alerts of how a run's work on the dataset has ended, and does the upkeep. Never raises.

    `causes` says why each day failed.
    """
    instance, now = context.instance, datetime.now(UTC)
    try:
        if alerting.has_channel:
            state = State()
            send_alerts(
                context,
                dataset,
                alerting,
                state,
                lambda rules: rules.failed_days(causes, f"runs/{run_id}", attempts, now),
            )
            # What is still in the outbox was neither sent nor stored, so it is left to the sensor.
            if causes and not state.outbox:
                tag_run(instance, run_id, {alerted_tag(dataset): run_id})
        store, path = dataset.open(context), note_path(dataset, "upkeep")
        lakehouse = store.lakehouse
        # The tables take longer, and so get their turn once a day.
        if is_first_today := read_note(lakehouse, path) != (today := str(now.date()).encode()):
            lakehouse.replace(path, today)
        tidy_up(store, dataset.timing, dataset.spark(context), instance, of_tables=is_first_today)
    except Exception as error:
        context.log.warning(f"Alerts or upkeep failed: {summary(error)}")


def step_alerts(dataset: AnyDataset) -> bool:
    """A feed always has its sensor. Any other asset may have none, so its step alerts too."""
    return dataset.status_asset is None


def send_alerts(
    context: Context,
    dataset: AnyDataset,
    alerting: Alerting,
    state: State,
    failures: Callable[[AlertRules], list[Alert]],
) -> str:
    """Sends the `failures` that are news, then recoveries and warnings. Returns a summary."""
    with _shared(context, dataset, state) if step_alerts(dataset) else nullcontext():
        rules = AlertRules(
            dataset, alerting, state, context.instance, lambda: dataset.open(context)
        )
        new = failures(rules) + rules.from_records(context.log)
        deliver(state, new, alerting, context.log)
        return f"{len(new)} new alert(s); {len(state.outbox)} waiting to be sent."


def deliver(state: State, alerts: Iterable[Alert], alerting: Alerting, log: Logger) -> None:
    """Sends these alerts, and those that a channel could not take before."""
    now = datetime.now(UTC)
    state.outbox += [
        Outgoing(alert=a, channels=list(channels(alerting)), since=now) for a in alerts
    ]
    down: dict[str, str] = {}
    deadline = time.monotonic() + _SEND_SECONDS
    for item in state.outbox:
        if time.monotonic() < deadline:
            down |= send(alerting, item.alert, set(item.channels) - down.keys())
            item.channels = [name for name in item.channels if name in down]
    state.outbox = [item for item in state.outbox if item.channels and now - item.since < _GIVE_UP]
    for name, why in down.items():
        log.warning(f"Could not alert by {name} ({why}); it will be tried again.")


@contextmanager
def _shared(context: Context, dataset: AnyDataset, state: State) -> Iterator[None]:
    """Pools what the step and a sensor have told, so that neither repeats the other.

    While the lakehouse is out of reach, `state` keeps its own share, and alerts go out as usual.
    """
    path, lakehouse = note_path(dataset, "alerts.json"), None
    with suppress(FabricAssetsError):
        reached = dataset.spark(context).open_lakehouse()
        stored, lakehouse = read_note(reached, path), reached
        told = State.model_validate_json(stored or "{}")
        state.troubles, state.warned = told.troubles | state.troubles, told.warned | state.warned
        state.outbox = told.outbox + state.outbox
    yield
    if lakehouse:
        with suppress(FabricAssetsError):
            if (changed := state.model_dump_json(include=_SHARED).encode()) != stored:
                lakehouse.replace(path, changed)
            state.troubles, state.warned, state.outbox = {}, {}, []


def note_path(dataset: AnyDataset, subject: str) -> str:
    """Notes are kept in the lakehouse, because Dagster+ gives a step no place for them."""
    return f"{STATE}/notes/{dataset.name}/{subject}"


def read_note(lakehouse: Lakehouse, path: str) -> bytes:
    with suppress(FileNotFoundError):
        return lakehouse.read(path)
    return b""
