"""Write, audit, publish.

Each day succeeds or fails alone, and nothing unaudited goes live.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, suppress

from fabric_assets.checks.validation import WARNINGS_CHECK
from fabric_assets.ids import new_token
from fabric_assets.lakehouse.ledger import TableState
from fabric_assets.lakehouse.reading import Unreadable, reading
from fabric_assets.lakehouse.replacing import (
    MAX_FILES,
    Content,
    merge_files,
    replace_days,
)
from fabric_assets.lakehouse.tables import DamagedFile, Table
from fabric_assets.publish.attempts import Attempt
from fabric_assets.publish.outcomes import (
    DayOutcome,
    Draft,
    Failed,
    Kept,
    Progress,
    Published,
    Warnings,
    drafts_of,
    first_violation,
)
from fabric_assets.publish.restoring import note_replaced
from fabric_assets.publish.store import Store, note_inputs

_OVERTAKEN = "A later run published the day while this one was under way."


class Steps(ABC):
    """What is particular to one kind of dataset. `write_audit_publish` calls it in turn."""

    store: Store

    @abstractmethod
    def write(
        self,
        attempt: Attempt,
        days: list[str],
    ) -> AbstractContextManager[Progress]:
        """Writes these days of the attempt where no reader sees them.

        If the process dies inside the block, the next attempt collects the same Spark
        job.
        """

    @abstractmethod
    def audit(self, drafts: Mapping[str, Draft]) -> Mapping[str, Draft]:
        """Returns each draft with its audits, its count of rows and its figures."""

    @abstractmethod
    def audit_published(self, days: list[str]) -> Mapping[str, Draft]:
        """Audits what is live, as `audit` does drafts.

        Days that hold nothing are left out.
        """

    def guard(
        self,
        drafts: Mapping[str, Draft],
        source: TableState,
    ) -> Mapping[str, Kept | Failed]:
        """Stops drafts that are sound in themselves, but would spoil what is published.

        `source` is the dataset's first table as it is now.
        """
        return {}

    def reconcile(
        self,
        drafts: Mapping[str, Draft],
        state: TableState,
    ) -> Progress:
        """What a table commits, where its days depend on one another.

        Any new rows are audited.
        """
        return drafts

    def warnings(
        self,
        attempt: Attempt | None,
        published: Mapping[str, Draft],
    ) -> Warnings:
        """Doubts about days that are published all the same, now or before."""
        source = self.store.tables[0].name
        return {
            day: {WARNINGS_CHECK: draft.audits[source].warning}
            for day, draft in published.items()
        }


def write_audit_publish(
    steps: Steps,
    attempt: Attempt,
    left_out: Collection[str] = (),
) -> dict[str, DayOutcome]:
    """Runs an attempt's days, but for those `left_out`, and says what became of each.

    A day that fails at one stage keeps its published rows, and the others go on.
    """
    note_inputs(attempt, steps.store.inputs(list(left_out)) if left_out else {})
    if not (days := [day for day in attempt.days if day not in left_out]):
        return {}
    with steps.write(attempt, days) as written:
        audited = audit(steps, drafts_of(written))
        published = publish(steps, attempt, drafts_of(audited))
    return {**_ended(written), **_ended(audited), **published}


def _ended(days: Progress) -> dict[str, Kept | Failed]:
    return {
        day: outcome
        for day, outcome in days.items()
        if not isinstance(outcome, Draft)
    }


def audit(steps: Steps, drafts: Mapping[str, Draft]) -> Progress:
    """Audits the drafts, and fails each day that breaks a rule."""
    audited = steps.audit(drafts) if drafts else {}
    return {day: _unless_violated(draft) for day, draft in audited.items()}


def _unless_violated(draft: Draft) -> Draft | Failed:
    if violation := first_violation(draft.audits):
        return Failed("data", violation.message, draft.figures, draft.audits)
    return draft


def publish(
    steps: Steps,
    attempt: Attempt,
    drafts: Mapping[str, Draft],
) -> dict[str, DayOutcome]:
    """Makes the drafts live, with one commit for each table.

    A crash between the commits leaves the day unpublished, so it is due again.
    """
    days: dict[str, Draft | Kept | Failed] = dict(drafts)
    for table in steps.store.tables:
        remaining = drafts_of(days)
        if remaining and table.name in attempt.tables:
            days |= _commit(steps, attempt, table, remaining)

    overtaken = [
        day for day, outcome in days.items() if outcome == Kept(_OVERTAKEN)
    ]
    if overtaken:
        live = steps.store.published_days()
        for day in filter(live.is_half_published, overtaken):
            days[day] = Failed(
                "transient",
                "A later run is replacing the day. Run it again.",
            )
    published = {
        day: Published(**vars(draft)) for day, draft in drafts_of(days).items()
    }
    return {**_ended(days), **published}


def _commit(
    steps: Steps,
    attempt: Attempt,
    table: Table,
    drafts: Mapping[str, Draft],
) -> Progress:
    """Commits the drafts to one table. Returns each day as committed, or why it was not."""
    is_source = table == steps.store.tables[0]
    judge = _judge_source if is_source else _follow
    decided: dict[str, Draft | Kept | Failed] = {}

    def plan(state: TableState) -> Mapping[str, Content]:
        decided.clear()
        decided.update(judge(steps, drafts, state))
        if is_source:
            note_replaced(attempt, state, drafts_of(decided))
        return {
            day: draft.contents[table.name]
            for day, draft in drafts_of(decided).items()
        }

    try:
        committed = replace_days(table, plan, attempt.label)
    except DamagedFile as damage:
        return _commit_around(damage, steps, attempt, table, drafts)
    if any(entry.digest for entry in committed.values()):
        # The days are published by now. Upkeep reports a damaged file.
        with suppress(Unreadable), reading():
            merge_files(table, MAX_FILES, attempt.label)
    return {day: decided[day] for day in drafts}


def _commit_around(
    damage: DamagedFile,
    steps: Steps,
    attempt: Attempt,
    table: Table,
    drafts: Mapping[str, Draft],
) -> Progress:
    """Fails the days that a damaged file may hold, and commits the others."""
    file = damage.file
    failure = Failed(
        "configuration",
        f"{damage} Materialise {table.name} for {file.first_day} to {file.last_day} in one run.",
    )
    failed = dict.fromkeys(drafts, failure)
    others = {
        day: draft for day, draft in drafts.items() if not file.may_hold([day])
    }
    if 0 < len(others) < len(drafts):
        return {**failed, **_commit(steps, attempt, table, others)}
    return failed


def _judge_source(
    steps: Steps,
    drafts: Mapping[str, Draft],
    state: TableState,
) -> Progress:
    """Decides which drafts the first table takes.

    Of two attempts at a day the later wins, since it read the later input.
    """
    # attempts' ids sort by time. One from the future is a wrong clock's.
    now = new_token()
    overtaken = {}
    remaining = {}
    for day, draft in drafts.items():
        ours = draft.contents[state.table.name].entry.attempt
        if day in state.ledger and ours < state.ledger[day].attempt < now:
            overtaken[day] = Kept(_OVERTAKEN)
        else:
            remaining[day] = draft
    stopped = steps.guard(remaining, state)
    remaining = {
        day: draft for day, draft in remaining.items() if day not in stopped
    }
    return {**steps.reconcile(remaining, state), **overtaken, **stopped}


def _follow(
    steps: Steps,
    drafts: Mapping[str, Draft],
    state: TableState,
) -> Progress:
    """Decides which drafts a derived table takes.

    It takes a day only while the first table holds the rows that it was made from.
    """
    source = steps.store.state_of(steps.store.tables[0])
    live = source.ledger if source else {}
    remaining = {
        day: draft
        for day, draft in drafts.items()
        if day in live
        and live[day].attempt == draft.contents[state.table.name].entry.attempt
    }
    overtaken = dict.fromkeys(drafts, Kept(_OVERTAKEN))
    return {**overtaken, **steps.reconcile(remaining, state)}
