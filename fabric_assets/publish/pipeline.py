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
    """What is particular to one dataset. The guarantees are this module's."""

    store: Store

    @abstractmethod
    def write(
        self, attempt: Attempt, days: list[str]
    ) -> AbstractContextManager[Progress]:
        """Writes these days of the attempt where no reader sees them.

        If the process dies inside the block, the next attempt collects the same Spark
        job.
        """

    @abstractmethod
    def audit(self, drafts: Mapping[str, Draft]) -> Mapping[str, Draft]:
        """Returns each draft with its audits, its rows counted and its figures filled
        in.
        """

    @abstractmethod
    def audit_published(self, days: list[str]) -> Mapping[str, Draft]:
        """Audits what is live, as `audit` does drafts.

        Days that hold nothing are left out.
        """

    def guard(
        self, drafts: Mapping[str, Draft], source: TableState
    ) -> Mapping[str, Kept | Failed]:
        """The drafts that are sound in themselves, but must not join what the first
        table holds.
        """
        return {}

    def reconcile(self, drafts: Mapping[str, Draft], state: TableState) -> Progress:
        """What a table commits, where its days depend on one another.

        Any new rows are audited.
        """
        return drafts

    def warnings(
        self, attempt: Attempt | None, published: Mapping[str, Draft]
    ) -> Warnings:
        """Doubts about days that are published all the same, by this attempt or before."""
        source = self.store.tables[0].name
        return {
            day: {WARNINGS_CHECK: d.audits[source].warning}
            for day, d in published.items()
        }


def write_audit_publish(
    steps: Steps, attempt: Attempt, left_out: Collection[str] = ()
) -> dict[str, DayOutcome]:
    """Returns what became of each of the attempt's days, but for those that are
    `left_out`.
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
        day: outcome for day, outcome in days.items() if not isinstance(outcome, Draft)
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
    steps: Steps, attempt: Attempt, drafts: Mapping[str, Draft]
) -> dict[str, DayOutcome]:
    """Makes the drafts live, with one commit for each table.

    A crash between the commits leaves the day unpublished, so it is due again.
    """
    days: dict[str, Draft | Kept | Failed] = dict(drafts)
    for table in steps.store.tables:
        if table.name in attempt.tables and (going := drafts_of(days)):
            days |= _commit(steps, attempt, table, going)

    if overtaken := [
        day for day, outcome in days.items() if outcome == Kept(_OVERTAKEN)
    ]:
        held = steps.store.published_days()
        for day in filter(held.is_half_published, overtaken):
            days[day] = Failed(
                "transient", "A later run is replacing the day. Run it again."
            )
    published = {
        day: Published(**vars(draft)) for day, draft in drafts_of(days).items()
    }
    return {**_ended(days), **published}


def _commit(
    steps: Steps, attempt: Attempt, table: Table, drafts: Mapping[str, Draft]
) -> Progress:
    """Returns each day as it was committed, or why it was not."""
    is_source = table == steps.store.tables[0]
    judge = _judge_source if is_source else _follow
    decided: dict[str, Draft | Kept | Failed] = {}

    def plan(state: TableState) -> Mapping[str, Content]:
        decided.clear()
        decided.update(judge(steps, drafts, state))
        if is_source:
            note_replaced(attempt, state, drafts_of(decided))
        return {
            day: draft.contents[table.name] for day, draft in drafts_of(decided).items()
        }

    try:
        committed = replace_days(table, plan, attempt.label)
    except DamagedFile as damage:
        file = damage.file
        advice = (
            f"Materialise {table.name} for {file.first_day} to {file.last_day} in one"
            " run."
        )
        rest = {day: draft for day, draft in drafts.items() if not file.may_hold([day])}
        others = (
            _commit(steps, attempt, table, rest) if 0 < len(rest) < len(drafts) else {}
        )
        return {
            **dict.fromkeys(drafts, Failed("configuration", f"{damage} {advice}")),
            **others,
        }
    if any(entry.digest for entry in committed.values()):
        # The days are published by now. Upkeep reports a damaged file.
        with suppress(Unreadable), reading():
            merge_files(table, MAX_FILES, attempt.label)
    return {day: decided[day] for day in drafts}


def _judge_source(
    steps: Steps, drafts: Mapping[str, Draft], state: TableState
) -> Progress:
    """The later attempt wins, since it read the later input.

    Attempts' ids sort by time.
    """
    now = new_token()
    overtaken = {
        day: Kept(_OVERTAKEN)
        for day, draft in drafts.items()
        if day in state.ledger
        and draft.contents[state.table.name].entry.attempt
        < state.ledger[day].attempt
        < now
    }
    going = {day: draft for day, draft in drafts.items() if day not in overtaken}
    stopped = steps.guard(going, state)
    going = {day: draft for day, draft in going.items() if day not in stopped}
    return {**steps.reconcile(going, state), **overtaken, **stopped}


def _follow(steps: Steps, drafts: Mapping[str, Draft], state: TableState) -> Progress:
    """A derived table takes a day only while the first table holds the rows it was made
    from.
    """
    source = steps.store.state_of(steps.store.tables[0])
    live = (
        {day: entry.attempt for day, entry in source.ledger.items()} if source else {}
    )
    going = {
        day: draft
        for day, draft in drafts.items()
        if live.get(day) == draft.contents[state.table.name].entry.attempt
    }
    return {**dict.fromkeys(drafts, Kept(_OVERTAKEN)), **steps.reconcile(going, state)}
