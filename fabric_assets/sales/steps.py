"""The sales job's own part in write, audit, publish."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import dagster as dg
import polars as pl

from fabric_assets.checks.validation import Schema
from fabric_assets.dagster_internals import partitions_of_backfill
from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.days import days_between
from fabric_assets.lakehouse.ledger import TableState, lazily_by_day
from fabric_assets.lakehouse.reading import Unreadable, reading
from fabric_assets.lakehouse.replacing import Content
from fabric_assets.publish.attempts import Attempt, AttemptAction
from fabric_assets.publish.outcomes import (
    Draft,
    Failed,
    Kept,
    Progress,
    Warnings,
)
from fabric_assets.publish.pipeline import Steps
from fabric_assets.publish.restoring import restored
from fabric_assets.sales.audit.late_rows import count_shared_orders_once
from fabric_assets.sales.audit.raw_rows import audit_days, audit_recounted
from fabric_assets.sales.config import SalesConfig
from fabric_assets.sales.feed import Feed
from fabric_assets.sales.guards.publishing import Export, Guards
from fabric_assets.sales.guards.warnings import warnings_of
from fabric_assets.sales.job.contract import Rules
from fabric_assets.sales.migration import with_missing_facts
from fabric_assets.sales.repair.erased import Erasures
from fabric_assets.sales.repair.stored_days import (
    left_out_of,
    live_days,
    summed_again,
)
from fabric_assets.sales.stored_rows import RawRows
from fabric_assets.sales.tables import RawFacts
from fabric_assets.sales.writing import Writer
from fabric_assets.steps import sample_runs
from fabric_assets.steps.dataset import (
    COMMAND_TAG,
    PLANNED_TAG,
    Dataset,
    read_config,
)
from fabric_assets.steps.due import is_automatic
from fabric_assets.steps.execution import (
    RunOptions,
    run_step,
    selected_tables,
    why_not_restore,
)
from fabric_assets.steps.restores import STAYS_RESTORED, later_restores
from fabric_assets.steps.spark_jobs import SparkRunner


def materialise(
    context: dg.AssetExecutionContext,
    dataset: Dataset,
    schema: Schema | None,
) -> Iterator[Any]:
    """The body of a feed's Dagster step. It yields the step's events."""
    config, refusal = read_config(
        SalesConfig,
        context.op_execution_context.op_config,
    )
    if dataset.timing.uses_sample and sample_runs.shows_real_days(
        context.instance,
        dataset,
    ):
        raise SettingsError(
            "SALES_INPUT is not set, and this Dagster home shows real days of the feed,"
            " which sample data would pass for. Set SALES_INPUT, or use another"
            " DAGSTER_HOME.",
        )
    feed = dataset.open(context, take_over=config.take_over)
    spark = dataset.spark(context)
    assert isinstance(feed, Feed)
    compute = spark.compute.overridden_by(config.compute)
    rules = feed.settings.rules(config.max_rejected, force=config.force)
    options = RunOptions(
        _action(selected_tables(context, dataset), feed, config),
        config.skip_unchanged,
        refusal
        or why_not_restore(context, dataset, feed, config.restore_attempt),
        feed.settings.meaning(),
        compute.cost_tags,
        config.force,
        rules.max_rejected,
    )
    runner = SparkRunner(context, spark, compute)
    steps = SalesSteps(feed, context, dataset, runner, rules, config, schema)
    return run_step(context, dataset, steps, options)


def _action(
    tables: list[str],
    feed: Feed,
    config: SalesConfig,
) -> AttemptAction:
    if config.restore_attempt is not None:
        return "restore"
    return "load" if feed.raw.name in tables else "rebuild"


@dataclass
class SalesSteps(Steps):
    """What `write_audit_publish` calls for a sales feed."""

    store: Feed
    context: dg.AssetExecutionContext
    dataset: Dataset
    runner: SparkRunner
    rules: Rules
    config: SalesConfig
    users_schema: Schema | None

    export: Export = field(default_factory=Export)

    def write(
        self,
        attempt: Attempt,
        days: list[str],
    ) -> AbstractContextManager[Progress]:
        """Makes each day's draft: from its input, from its published rows, or by a restore."""
        feed = self.store
        if attempt.action == "load":
            writer = Writer(feed, self.runner, self.rules, attempt, self.export)
            return writer.from_input(days)
        if self.config.restore_attempt is not None:
            return nullcontext(
                self._restore(attempt, days[0], self.config.restore_attempt),
            )
        return nullcontext(
            summed_again(feed, self.rules, attempt, live_days(feed, days)),
        )

    def _restore(self, attempt: Attempt, day: str, number: int) -> Progress:
        feed = self.store
        earlier, content = restored(feed, attempt, number)
        content = with_missing_facts(feed, day, content, earlier.days[day])
        rules = self.rules
        if earlier.settings is not None:  # orders are counted as they were then
            id_columns = earlier.settings.get("SALES_ORDER_ID_COLUMN", [])
            rules = replace(rules, order_id_columns=id_columns)
        facts = RawFacts(undone=_last_loaded(feed.raw_rows(), day))
        content = replace(content, entry=facts.recorded_in(content.entry))
        content = Erasures.of(feed).applied_to(content)
        return summed_again(feed, rules, attempt, {day: content})

    def audit(self, drafts: Mapping[str, Draft]) -> Mapping[str, Draft]:
        self.context.log.info(f"Auditing {len(drafts)} day(s).")
        return audit_days(
            self.store,
            self.store.raw_rows(),
            drafts,
            self.users_schema,
        )

    def audit_published(self, days: list[str]) -> Mapping[str, Draft]:
        feed = self.store
        raw = self.store.raw_rows()
        files = raw.state.files_by_day
        drafts = {}
        states = filter(None, map(feed.state_of, feed.tables[1:]))
        derived = [(state, _live_rows(state, days)) for state in states]
        for day in raw.state.ledger.keys() & days:
            entry = raw.state.ledger[day]
            held = files.get(day, [])
            rows = (
                sum(file.rows for file in held) if entry.edited else entry.rows
            )
            contents = {feed.raw.name: Content(replace(entry, rows=rows), held)}
            for state, live in derived:
                if day in state.ledger:
                    contents[state.table.name] = Content(
                        state.ledger[day],
                        rows=live[day],
                    )
            drafts[day] = Draft(contents, left_out_of(entry))
        return audit_days(feed, raw, drafts, self.users_schema, are_live=True)

    def guard(
        self,
        drafts: Mapping[str, Draft],
        source: TableState,
    ) -> Mapping[str, Kept | Failed]:
        # The step looked before it began, but a restore may have been committed since.
        restores = later_restores(
            self.context,
            self.store.attempts,
            source.ledger,
            drafts,
        )
        from_command = COMMAND_TAG in self.context.run.tags
        guards = Guards(
            self.store,
            self.rules,
            RawRows(source),
            {
                day: draft
                for day, draft in drafts.items()
                if day not in restores
            },
            self.export,
            is_automatic(
                self.context.run,
                skip_unchanged=self.config.skip_unchanged,
            ),
            self.config.force,
            "--force" if from_command else "force: true in the Launchpad",
            self._days_of_other_runs,
        )
        stopped = guards.verdicts(
            restores=self.config.restore_attempt is not None,
        )
        return dict.fromkeys(restores, STAYS_RESTORED) | stopped

    def _days_of_other_runs(self) -> set[str]:
        """The days that the same backfill or command runs in other runs."""
        context = self.context
        planned: set[str] = set()
        if span := context.run.tags.get(PLANNED_TAG):
            planned = set(days_between(*span.split("/")))
        elif backfill := context.run.tags.get("dagster/backfill"):
            asset = self.dataset.assets[self.store.raw.name]
            planned = partitions_of_backfill(context.instance, backfill, asset)
        return planned - set(context.partition_keys)

    def reconcile(
        self,
        drafts: Mapping[str, Draft],
        state: TableState,
    ) -> Progress:
        if state.table == self.store.raw:
            return drafts
        recounted = count_shared_orders_once(self.store, drafts, state)
        return {
            **drafts,
            **audit_recounted(self.store, state.table.name, drafts, recounted),
        }

    def warnings(
        self,
        attempt: Attempt | None,
        published: Mapping[str, Draft],
    ) -> Warnings:
        ours = warnings_of(self.store, attempt, published)
        users = super().warnings(attempt, published)
        return {day: {**ours.get(day, {}), **users[day]} for day in published}


def _live_rows(state: TableState, days: list[str]) -> dict[str, pl.LazyFrame]:
    with suppress(Unreadable), reading():
        by_day = lazily_by_day(state.rows_of(days), days)
        return {day: rows for day, (_, rows) in by_day.items()}
    # Each day is read by itself, so that damage fails only its own days.
    return {day: state.rows_of([day]) for day in days}


def _last_loaded(raw: RawRows, day: str) -> tuple[str, str] | None:
    """The digests of the rows that the day's input last gave."""
    entry = raw.state.ledger.get(day)
    if not entry:
        return None
    files = raw.state.files_by_day.get(day, [])
    with suppress(Unreadable), reading():
        return RawFacts.of(entry).undone or raw.digests(Content(entry, files))
    return None
