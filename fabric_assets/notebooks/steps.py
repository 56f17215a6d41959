"""A user's notebook's part in write, audit, publish."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dagster as dg

from fabric_assets.checks.validation import Violation
from fabric_assets.engines.runner import Outcome
from fabric_assets.errors import SettingsError
from fabric_assets.ids import fingerprint
from fabric_assets.lakehouse.columns import (
    column_types,
    columns_in,
    columns_of,
    joined,
)
from fabric_assets.lakehouse.days import DAY, NO_DAY, days_between, name_days
from fabric_assets.lakehouse.ledger import Entry, TableState
from fabric_assets.lakehouse.replacing import REMOVED, Content, replaces_all
from fabric_assets.lakehouse.tables import DataFile, Table
from fabric_assets.notebook_source.notebook import Notebook, Value, plain_values
from fabric_assets.notebooks.audit import DayAudit, audit_days, scan_result
from fabric_assets.notebooks.spec import NotebookSpec
from fabric_assets.notebooks.store import NotebookStore
from fabric_assets.notebooks.upstream import Dependencies
from fabric_assets.publish.attempts import Attempt, Figures
from fabric_assets.publish.outcomes import (
    Audit,
    Draft,
    Failed,
    Kept,
    Progress,
    first_violation,
)
from fabric_assets.publish.pipeline import Steps
from fabric_assets.publish.restoring import restored
from fabric_assets.publish.store import Store, note_inputs
from fabric_assets.steps.dataset import (
    Dataset,
    RunConfig,
    chosen_days,
    read_config,
)
from fabric_assets.steps.execution import RunOptions, run_step, why_not_restore
from fabric_assets.steps.spark_jobs import (
    ResultFile,
    SparkRunner,
    note_job,
    run_for_result,
    work_folder,
)


def materialise(
    context: dg.AssetExecutionContext,
    dataset: Dataset,
    spec: NotebookSpec,
) -> Iterator[Any]:
    """Runs a notebook asset's step, and yields its events for Dagster."""
    config, refusal = read_config(
        RunConfig,
        context.op_execution_context.op_config,
    )
    spark = dataset.spark(context)
    notebook = spark.load_notebook(spec.notebook)
    parameters = plain_values(spec.parameters)
    settings = _settings_of(notebook, parameters)
    store = dataset.open(context, take_over=config.take_over)
    version = fingerprint(settings)
    assert isinstance(store, NotebookStore)
    # An older table keeps its name, which lacks the prefix.
    dataset = replace(
        dataset,
        assets={store.tables[0].name: dataset.last_asset},
    )
    days = chosen_days(context, dataset) if context.selected_asset_keys else []
    upstream = Dependencies(
        context,
        store.lakehouse,
        days,
        uses_sample=dataset.timing.uses_sample,
    )
    store = replace(
        store,
        settings_version=version,
        find_inputs=partial(upstream.inputs, version),
    )
    compute = spark.compute.overridden_by(spec.compute).overridden_by(
        config.compute,
    )
    runner = SparkRunner(context, spark, compute)
    steps = NotebookSteps(
        store=store,
        context=context,
        runner=runner,
        spec=spec,
        notebook=notebook,
        parameters=parameters,
        upstream=upstream,
        restore_attempt=config.restore_attempt,
    )
    if not refusal:
        refusal = why_not_restore(
            context,
            dataset,
            store,
            config.restore_attempt,
        )
    options = RunOptions(
        "restore" if config.restore_attempt else "load",
        refusal=refusal,
        settings=settings,
        cost_tags=compute.cost_tags,
    )
    return run_step(context, dataset, steps, options)


def _settings_of(
    notebook: Notebook,
    parameters: Mapping[str, Value],
) -> dict[str, Value]:
    """Returns what decides the result, apart from the input: code and parameters."""
    settings: dict[str, Value] = {
        "notebook": notebook.name,
        "code": fingerprint(notebook.source),
    }
    reserved = set(settings)
    for name, value in parameters.items():
        key = f"parameter {name}" if name in reserved else name
        settings[key] = value
    return settings


@dataclass
class NotebookSteps(Steps):
    """Writes by running the notebook, and audits its `result` by the user's schema."""

    store: Store
    context: dg.AssetExecutionContext
    runner: SparkRunner
    spec: NotebookSpec
    notebook: Notebook
    parameters: Mapping[str, Value]
    upstream: Dependencies
    restore_attempt: int | None

    @property
    def _table(self) -> Table:
        return self.store.tables[0]

    @contextmanager
    def write(self, attempt: Attempt, days: list[str]) -> Iterator[Progress]:
        if self.restore_attempt:
            content = self._restored(attempt, self.restore_attempt)
            yield {days[0]: Draft({self._table.name: content})}
            return
        inputs = self.store.inputs(days)
        note_inputs(attempt, inputs)
        waiting = {
            day: Failed("data", day_input.missing)
            for day, day_input in inputs.items()
            if day_input.missing
        }
        ready = sorted(set(days) - waiting.keys())
        if not ready:
            yield waiting
            return
        with self._run(attempt, ready) as written:
            yield {**written, **waiting}

    def _restored(self, attempt: Attempt, earlier_attempt: int) -> Content:
        """Returns what an earlier attempt published, with the columns that it had."""
        _, content = restored(self.store, attempt, earlier_attempt)
        if not content.files:
            return content
        address = self._table.address(content.files[0].path)
        rows = scan_result([address], self.store.lakehouse.options())
        day_column = {DAY: "date"} if self._table.partitioned else {}
        columns = {**day_column, **columns_of(rows)}
        return replace(content, columns=columns, is_complete=True)

    @contextmanager
    def _run(self, attempt: Attempt, days: list[str]) -> Iterator[Progress]:
        uri = self.store.lakehouse.uri
        given = dict(self.parameters)
        if self._table.partitioned:
            given["first_day"] = days[0]
            given["last_day"] = days[-1]
        notebook = self.notebook.for_parameters(given)
        # A dead attempt's job is worth collecting only if what it read has not changed
        # since.
        input_versions = [attempt.days[day].input_version for day in days]
        work = fingerprint(self._table.name, given, input_versions)
        with self.runner.job(self.store, attempt, work) as job:
            ours: dict[str, Value] = {
                "fabric_assets_run_token": job.token,
                "fabric_assets_work_uri": uri(work_folder(self.store, job)),
                "fabric_assets_table_uri": uri(self._table.folder),
                "fabric_assets_daily": self._table.partitioned,
            }
            self.context.log.info(
                f"Running {self.notebook.name} for {name_days(days)}.",
            )
            notebook = notebook.with_parameter_names(ours)
            result, outcome = run_for_result(
                self.store,
                job,
                replace(notebook, leaves_result=True),
                given | ours,
                self.runner.compute,
                lambda report: report["run_token"] == job.token,
            )
            note_job(attempt, outcome)
            yield self._written(attempt, days, result, outcome)

    def _written(
        self,
        attempt: Attempt,
        days: list[str],
        result: ResultFile,
        outcome: Outcome,
    ) -> Progress:
        if result["problem"]:
            return dict.fromkeys(
                days,
                Failed("configuration", result["problem"]),
            )
        staged = self._table.staged_files(result["execution"])
        asked = days if days == [NO_DAY] else days_between(days[0], days[-1])
        outside = sorted(staged.keys() - set(asked))
        if outside:
            named = [
                day if day[0].isdigit() else "no day (null)" for day in outside
            ]
            message = (
                f"`result` has rows for {name_days(named)}, outside the days that were"
                " asked for. Filter it to batch_date between first_day and last_day."
            )
            return dict.fromkeys(days, Failed("data", message))
        is_sample = bool(outcome.read_sample) or self.upstream.are_sample
        entry = Entry(
            attempt.id,
            settings_version=self.store.settings_version,
            is_sample=is_sample,
        )
        columns = columns_in(result["schema"])
        drafts = {}
        for day in days:
            of_day = replace(
                entry,
                input_version=attempt.days[day].input_version,
            )
            content = Content(
                of_day,
                staged.get(day, []),
                columns=columns,
                is_complete=True,
            )
            drafts[day] = Draft({self._table.name: content})
        return drafts

    def audit(self, drafts: Mapping[str, Draft]) -> Mapping[str, Draft]:
        self.context.log.info(f"Auditing {len(drafts)} day(s).")
        audited = self._audit(drafts)
        # Only sound rows may decide a new table's types.
        for draft in audited.values():
            if not first_violation(draft.audits):
                columns = self._content_of(draft).columns
                replace(self._table, columns=columns).ensure()
                break
        return audited

    def _content_of(self, draft: Draft) -> Content:
        return draft.contents[self._table.name]

    def audit_published(self, days: list[str]) -> Mapping[str, Draft]:
        state = self.store.state_of(self._table)
        if state is None:
            return {}
        files: Mapping[str, Sequence[DataFile]]
        if self._table.partitioned:
            files = state.files_by_day
        else:
            files = {NO_DAY: state.files}
        drafts = {}
        for day in state.ledger.keys() & days:
            content = Content(state.ledger[day], files.get(day, []))
            drafts[day] = Draft({self._table.name: content})
        return self._audit(drafts)

    def _audit(self, drafts: Mapping[str, Draft]) -> dict[str, Draft]:
        table = self._table
        contents = {
            day: self._content_of(draft) for day, draft in drafts.items()
        }
        addresses = {}
        for day, content in contents.items():
            addresses[day] = [
                table.address(file.path) for file in content.files
            ]
        audits = audit_days(
            self.spec.schema,
            addresses,
            table.lakehouse.options(),
            name=table.name,
        )
        return {
            day: self._audited(content, audits[day])
            for day, content in contents.items()
        }

    def _audited(self, content: Content, day_audit: DayAudit) -> Draft:
        """Returns one day's draft, with its rows counted and the audit's verdict."""
        table = self._table
        files = []
        for file in content.files:
            count = day_audit.rows.get(table.address(file.path), 0)
            files.append(replace(file, rows=count))
        rows = sum(file.rows for file in files)

        violation = day_audit.violation
        # It was not, if a file cannot be read.
        was_counted = bool(day_audit.rows)
        is_empty = not files or (was_counted and not rows)
        if is_empty and self.spec.allow_empty:
            violation = None
        elif is_empty:
            advice = "If that can be right, pass allow_empty=True."
            violation = Violation.of_all_rows(
                f"`result` has no rows for it. {advice}",
            )

        entry = replace(content.entry, rows=rows)
        counted = replace(content, entry=entry, files=files)
        audit = Audit(violation, rows, warning=day_audit.warning)
        return Draft(
            {table.name: counted},
            Figures(rows=rows),
            {table.name: audit},
        )

    def guard(
        self,
        drafts: Mapping[str, Draft],
        source: TableState,
    ) -> Mapping[str, Kept | Failed]:
        """Refuses sample rows among real ones, and columns that do not fit the table."""
        holds_real_rows = any(
            not entry.is_sample for entry in source.ledger.values()
        )
        if holds_real_rows and self._are_sample(drafts):
            message = (
                f"These rows were made from sample data, and {self._table.name} holds"
                " real ones. Run it on real input, with SALES_INPUT set."
            )
            return dict.fromkeys(drafts, Failed("configuration", message))
        if not drafts or replaces_all(source, self.reconcile(drafts, source)):
            return {}
        first_draft = next(iter(drafts.values()))
        faults = self._column_faults(self._content_of(first_draft), source)
        if not faults:
            return {}
        advice = "To change the table's columns, materialise all its days in one run."
        message = " ".join([*faults, advice])
        return dict.fromkeys(drafts, Failed("configuration", message))

    def _column_faults(self, content: Content, source: TableState) -> list[str]:
        stored = column_types(source.snapshot)
        faults = []
        try:
            joined(self._table.name, stored, content.columns)
        except SettingsError as error:
            faults.append(str(error))
        stored_names = {name.lower() for name in stored}
        new_names = {name.lower() for name in content.columns}
        lacking = sorted(stored_names - new_names)
        # An earlier attempt rightly lacks the columns that came since.
        if lacking and not self.restore_attempt:
            faults.append(
                f"`result` lacks {', '.join(lacking)}, which the table's other days"
                " have. If it is meant to be null from now on, select it as null.",
            )
        return faults

    def _are_sample(self, drafts: Mapping[str, Draft]) -> bool:
        return any(
            self._content_of(draft).entry.is_sample for draft in drafts.values()
        )

    def reconcile(
        self,
        drafts: Mapping[str, Draft],
        state: TableState,
    ) -> Progress:
        """Has the first real rows replace all that were made from sample data."""
        if not drafts or self._are_sample(drafts):
            return drafts
        made_up = [
            day for day, entry in state.ledger.items() if entry.is_sample
        ]
        removals = dict.fromkeys(made_up, Draft({self._table.name: REMOVED}))
        return {**removals, **drafts}
