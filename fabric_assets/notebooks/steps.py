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
from fabric_assets.lakehouse.columns import column_types, columns_in, columns_of, joined
from fabric_assets.lakehouse.days import DAY, NO_DAY, days_between, name_days
from fabric_assets.lakehouse.ledger import Entry, TableState
from fabric_assets.lakehouse.replacing import REMOVED, Content, replaces_all
from fabric_assets.lakehouse.tables import DataFile, Table
from fabric_assets.notebook_source.notebook import Notebook, Value, plain_values
from fabric_assets.notebooks.audit import audit_days, scan_result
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
from fabric_assets.steps.dataset import Dataset, RunConfig, chosen_days, read_config
from fabric_assets.steps.execution import RunOptions, run_step, why_not_restore
from fabric_assets.steps.spark_jobs import (
    ResultFile,
    SparkRunner,
    note_job,
    run_for_result,
    work_folder,
)


def materialise(
    context: dg.AssetExecutionContext, dataset: Dataset, spec: NotebookSpec
) -> Iterator[Any]:
    config, refusal = read_config(RunConfig, context.op_execution_context.op_config)
    spark = dataset.spark(context)
    notebook = spark.load_notebook(spec.notebook)
    parameters = plain_values(spec.parameters)
    settings: dict[str, Value] = {
        "notebook": notebook.name,
        "code": fingerprint(notebook.source),
    }
    settings |= {
        f"parameter {n}" if n in settings else n: v for n, v in parameters.items()
    }
    store = dataset.open(context, take_over=config.take_over)
    version = fingerprint(settings)
    assert isinstance(store, NotebookStore)
    # An older table keeps its name, which lacks the prefix.
    dataset = replace(dataset, assets={store.tables[0].name: dataset.last_asset})
    days = chosen_days(context, dataset) if context.selected_asset_keys else []
    upstream = Dependencies(
        context, store.lakehouse, days, uses_sample=dataset.timing.uses_sample
    )
    store = replace(
        store, settings_version=version, find_inputs=partial(upstream.inputs, version)
    )
    compute = spark.compute.overridden_by(spec.compute).overridden_by(config.compute)
    runner = SparkRunner(context, spark, compute)
    steps = NotebookSteps(
        store,
        context,
        runner,
        spec,
        notebook,
        parameters,
        upstream,
        config.restore_attempt,
    )
    options = RunOptions(
        "restore" if config.restore_attempt else "load",
        refusal=refusal
        or why_not_restore(context, dataset, store, config.restore_attempt),
        settings=settings,
        cost_tags=compute.cost_tags,
    )
    return run_step(context, dataset, steps, options)


@dataclass
class NotebookSteps(Steps):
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
            _, content = restored(self.store, attempt, self.restore_attempt)
            if content.files:  # the table may have had other columns then
                address = self._table.address(content.files[0].path)
                own = columns_of(scan_result([address], self.store.lakehouse.options()))
                day = {DAY: "date"} if self._table.partitioned else {}
                content = replace(content, columns={**day, **own}, is_complete=True)
            yield {days[0]: Draft({self._table.name: content})}
            return
        inputs = self.store.inputs(days)
        note_inputs(attempt, inputs)
        waiting = {
            day: Failed("data", found.missing)
            for day, found in inputs.items()
            if found.missing
        }
        ready = sorted(set(days) - waiting.keys())
        if not ready:
            yield waiting
            return
        with self._run(attempt, ready) as written:
            yield {**written, **waiting}

    @contextmanager
    def _run(self, attempt: Attempt, days: list[str]) -> Iterator[Progress]:
        uri = self.store.lakehouse.uri
        span = (
            {"first_day": days[0], "last_day": days[-1]}
            if self._table.partitioned
            else {}
        )
        given = {**self.parameters, **span}
        notebook = self.notebook.for_parameters(given)
        # A dead attempt's job is worth collecting only if what it read has not changed
        # since.
        work = fingerprint(
            self._table.name, given, [attempt.days[d].input_version for d in days]
        )
        with self.runner.job(self.store, attempt, work) as job:
            ours: dict[str, Value] = {
                "fabric_assets_run_token": job.token,
                "fabric_assets_work_uri": uri(work_folder(self.store, job)),
                "fabric_assets_table_uri": uri(self._table.folder),
                "fabric_assets_daily": self._table.partitioned,
            }
            self.context.log.info(
                f"Running {self.notebook.name} for {name_days(days)}."
            )
            result, outcome = run_for_result(
                self.store,
                job,
                replace(notebook.with_parameter_names(ours), leaves_result=True),
                given | ours,
                self.runner.compute,
                lambda found: found["run_token"] == job.token,
            )
            note_job(attempt, outcome)
            yield self._written(attempt, days, result, outcome)

    def _written(
        self, attempt: Attempt, days: list[str], result: ResultFile, outcome: Outcome
    ) -> Progress:
        if result["problem"]:
            return dict.fromkeys(days, Failed("configuration", result["problem"]))
        staged = self._table.staged_files(result["execution"])
        asked = days if days == [NO_DAY] else days_between(days[0], days[-1])
        if outside := sorted(staged.keys() - set(asked)):
            named = [day if day[0].isdigit() else "no day (null)" for day in outside]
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
            of_day = replace(entry, input_version=attempt.days[day].input_version)
            content = Content(
                of_day, staged.get(day, []), columns=columns, is_complete=True
            )
            drafts[day] = Draft({self._table.name: content})
        return drafts

    def audit(self, drafts: Mapping[str, Draft]) -> Mapping[str, Draft]:
        self.context.log.info(f"Auditing {len(drafts)} day(s).")
        audited = self._audit(drafts)
        # Only sound rows may decide a new table's types.
        if sound := [
            draft for draft in audited.values() if not first_violation(draft.audits)
        ]:
            replace(
                self._table, columns=sound[0].contents[self._table.name].columns
            ).ensure()
        return audited

    def audit_published(self, days: list[str]) -> Mapping[str, Draft]:
        if (state := self.store.state_of(self._table)) is None:
            return {}
        files: Mapping[str, Sequence[DataFile]] = (
            state.files_by_day if self._table.partitioned else {NO_DAY: state.files}
        )
        return self._audit(
            {
                day: Draft(
                    {self._table.name: Content(state.ledger[day], files.get(day, []))}
                )
                for day in state.ledger.keys() & days
            }
        )

    def _audit(self, drafts: Mapping[str, Draft]) -> dict[str, Draft]:
        table = self._table
        contents = {day: draft.contents[table.name] for day, draft in drafts.items()}
        addresses = {
            day: [table.address(f.path) for f in c.files] for day, c in contents.items()
        }
        found = audit_days(
            self.spec.schema, addresses, table.lakehouse.options(), name=table.name
        )
        audited = {}
        for day, content in contents.items():
            counts = found[day].rows
            violation = found[day].violation
            files = [
                replace(f, rows=counts.get(table.address(f.path), 0))
                for f in content.files
            ]
            rows = sum(file.rows for file in files)
            if (counts and not rows) or not content.files:
                advice = "If that can be right, pass allow_empty=True."
                empty = Violation.of_all_rows(f"`result` has no rows for it. {advice}")
                violation = None if self.spec.allow_empty else empty
            counted = replace(
                content, entry=replace(content.entry, rows=rows), files=files
            )
            audits = {table.name: Audit(violation, rows, warning=found[day].warning)}
            audited[day] = Draft({table.name: counted}, Figures(rows=rows), audits)
        return audited

    def guard(
        self, drafts: Mapping[str, Draft], source: TableState
    ) -> Mapping[str, Kept | Failed]:
        if self._are_sample(drafts) and not all(
            e.is_sample for e in source.ledger.values()
        ):
            message = (
                f"These rows were made from sample data, and {self._table.name} holds"
                " real ones. Run it on real input, with SALES_INPUT set."
            )
            return dict.fromkeys(drafts, Failed("configuration", message))
        if not drafts or replaces_all(source, self.reconcile(drafts, source)):
            return {}
        stored = column_types(source.snapshot)
        new = next(iter(drafts.values()))
        columns = new.contents[self._table.name].columns
        faults = []
        try:
            joined(self._table.name, stored, columns)
        except SettingsError as error:
            faults.append(str(error))
        # An earlier attempt rightly lacks the columns that came since.
        lacking = sorted({*map(str.lower, stored)} - {*map(str.lower, columns)})
        if lacking and not self.restore_attempt:
            faults.append(
                f"`result` lacks {', '.join(lacking)}, which the table's other days"
                " have. If it is meant to be null from now on, select it as null."
            )
        advice = "To change the table's columns, materialise all its days in one run."
        return dict.fromkeys(
            drafts if faults else (),
            Failed("configuration", " ".join([*faults, advice])),
        )

    def _are_sample(self, drafts: Mapping[str, Draft]) -> bool:
        return any(
            draft.contents[self._table.name].entry.is_sample
            for draft in drafts.values()
        )

    def reconcile(self, drafts: Mapping[str, Draft], state: TableState) -> Progress:
        """The first real rows take the place of all that were made from sample data."""
        if not drafts or self._are_sample(drafts):
            return drafts
        made_up = (day for day, entry in state.ledger.items() if entry.is_sample)
        return {**dict.fromkeys(made_up, Draft({self._table.name: REMOVED})), **drafts}
