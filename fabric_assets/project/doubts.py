"""The questions that stop a run before it starts, each with the settings that would answer it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from fabric_assets.lakehouse.names import NO_DEFAULT, Location
from fabric_assets.project.analysis.effects import FILLING, REMOVING, Effect
from fabric_assets.project.analysis.values import unset_in
from fabric_assets.project.manifest import NotebookEntry
from fabric_assets.project.notebooks import (
    describe,
    open_effects,
    open_problems,
)
from fabric_assets.project.settings import FILE_NAME, WorkspaceConfig
from fabric_assets.project.steps import Step

_A_TABLE = "<lakehouse.table>"
_VERBS = {
    "delete": "deletes rows of",
    "redeclare": "empties",
    "empty": "empties",
    "drop": "drops, deletes or moves",
    "restore": "restores",
}


@dataclass(frozen=True)
class Question:
    text: str
    settings: dict[str, Any]  # one answer, as part of fabric-assets.yaml


def for_notebook(step: Step, **settings: Any) -> dict[str, Any]:
    return {"notebooks": {step.name: settings}}


def as_message(questions: Sequence[Question], config: WorkspaceConfig) -> str:
    """The questions, then one block of YAML that can replace those keys of the user's file."""
    answers: dict[str, Any] = {}
    for question in questions:
        answers = _merged(answers, question.settings)
    existing = config.model_dump(
        mode="json",
        include=set(answers),
        exclude_defaults=True,
    )
    block = yaml.safe_dump(
        _merged(existing, answers),
        default_flow_style=None,
        sort_keys=False,
        allow_unicode=True,
    )
    lines = [
        f"{number}. {question.text}"
        for number, question in enumerate(questions, 1)
    ]
    advice = (
        f"These lines in {FILE_NAME} would settle it. Check them, and fill in any"
        " <...>:"
    )
    return "\n".join([*lines, "", advice, "", block])


def _merged(first: Any, second: Any) -> Any:
    """Merges settings: dictionaries by key, lists without repeats, and else the second wins."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first | {
            key: _merged(first.get(key), value) for key, value in second.items()
        }
    if isinstance(first, list) and isinstance(second, list):
        return first + [value for value in second if value not in first]
    return second


def doubts_about(step: Step, others: Sequence[Step]) -> Iterator[Question]:
    """Yields a question for each thing that one notebook's own code leaves open."""
    if isinstance(step.entry, NotebookEntry) and step.entry.is_t_sql:
        yield Question(
            f"{step.name} is T-SQL, which runs in a Warehouse.",
            {"exclude": [step.name]},
        )
        return
    yield from _unresolved(step)
    if step.config.after is None:
        yield from _removals(step, others)


def _unresolved(step: Step) -> Iterator[Question]:
    """Yields a question for each read or write whose table the code does not tell."""
    effects = open_effects(step.reading, step.config)
    if any(effect.problem == NO_DEFAULT for effect in effects):
        likely = (
            step.entry.likely_lakehouse
            if isinstance(step.entry, NotebookEntry)
            else None
        )
        hint = f" Its tables fit {likely}." if likely else ""
        yield Question(
            f"{step.name} has no default lakehouse.{hint}",
            for_notebook(step, lakehouse=likely or "<name>"),
        )
        return
    for problem in open_problems(step.reading, step.config):
        yield Question(
            f"{problem} Which tables does that read and write? Give [] for none.",
            for_notebook(step, reads=[_A_TABLE], writes=[_A_TABLE]),
        )
    by_description = {describe(effect, step.name): effect for effect in effects}
    for text, effect in by_description.items():
        if parameters := unset_in(effect.target):
            yield Question(
                text,
                for_notebook(step, parameters={parameters[0]: "<value>"}),
            )
        else:
            side = "reads" if effect.kind == "read" else "writes"
            yield Question(
                f"{text} Which tables are those? Give [] for none.",
                for_notebook(step, **{side: [_A_TABLE]}),
            )


def _removals(step: Step, others: Sequence[Step]) -> Iterator[Question]:
    """Yields a question if the notebook removes something and does not fill it again."""
    effects = step.reading.effects
    lost = {}
    for position, effect in enumerate(effects):
        earlier = effects[:position]
        later = effects[position + 1 :]
        if effect.place and _is_loss(effect, earlier, later):
            lost[effect.place] = effect
    if not lost:
        return
    location, effect = next(iter(lost.items()))
    more = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
    text = (
        f"{effect.cell} {_VERBS[effect.kind]} {location}{more}, and does not fill it"
        " again."
    )
    if step.reading.places(*FILLING):
        readers = [
            other.name
            for other in others
            if other is not step and _reads(other, location)
        ]
        yield Question(
            f"{text} If that is meant for every run, say which notebooks come before"
            " it. If not, name it in `exclude`, or in `setup` to run it once.",
            for_notebook(step, after=readers),
        )
    else:
        yield Question(
            f"{text} Leave it out, or name it in `setup` to run it once. If it is meant"
            " for every run, give it `after`, with the notebooks that come before it.",
            {"exclude": [step.name]},
        )


def _reads(step: Step, location: Location) -> bool:
    return any(location.overlaps(read) for read in step.reading.places("read"))


def _is_loss(
    effect: Effect,
    earlier: Sequence[Effect],
    later: Sequence[Effect],
) -> bool:
    """Whether an effect removes something that the notebook neither made nor fills again."""
    location = effect.place
    if location is None or effect.kind not in REMOVING:
        return False

    def kinds_on_it(effects: Sequence[Effect]) -> set[str]:
        return {
            other.kind
            for other in effects
            if other.place and other.place.overlaps(location)
        }

    is_filled_again = not kinds_on_it(later).isdisjoint(FILLING)
    # Deleting some rows after a load is part of that load, as when old rows expire.
    making = FILLING if effect.kind == "delete" else ("overwrite",)
    is_its_own = not kinds_on_it(earlier).isdisjoint(making)
    return not (is_filled_again or is_its_own)
