"""Which of a workspace's items a component runs, and with what."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

import dagster as dg
from pydantic import BaseModel, Field

from fabric_assets.components.base import Deps, ParametersAttribute, about
from fabric_assets.errors import SettingsError

ItemType = Literal[
    "Notebook",
    "SparkJobDefinition",
    "DataPipeline",
    "Dataflow",
    "CopyJob",
]
_WITHOUT_PARAMETERS = ("SparkJobDefinition", "CopyJob")
REFRESH = "dg utils refresh-defs-state"


class SelectedItem(BaseModel, frozen=True):
    """A runnable item, as the kept listing has it."""

    id: str
    name: str
    type: ItemType
    description: str | None = None

    def __str__(self) -> str:
        return f"{self.type} '{self.name}'"


class Selector(dg.Model, dg.Resolvable):
    """Some items, and how they run.

    An item that several selectors match takes from each.
    """

    name: Annotated[
        str,
        about("The item's name, in any case. * and ? are wildcards."),
    ] = "*"
    type: Annotated[ItemType | None, about("Only items of this type.")] = None
    exclude: Annotated[
        list[str],
        about("Names to leave out, with wildcards."),
    ] = Field(default_factory=list)
    after: Annotated[
        list[str],
        about(
            "Names of this component's items that come first, with wildcards.",
        ),
    ] = Field(default_factory=list)
    deps: Deps = Field(default_factory=list)
    parameters: ParametersAttribute = Field(default_factory=dict)
    day_parameter: Annotated[
        str | None,
        about(
            "Makes the asset daily: this parameter gets the day, as 2026-03-01.",
        ),
    ] = None


@dataclass
class Selected:
    """What all the selectors that match one item say of it."""

    deps: list[str] = field(default_factory=list)
    after: list[SelectedItem] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)
    day_parameter: str | None = None


def select(
    listing: Sequence[SelectedItem],
    selectors: Sequence[Selector],
) -> dict[SelectedItem, Selected]:
    """Returns the items that the selectors match, each with what they say of it."""
    matches = [_matches_of(selector, listing) for selector in selectors]
    chosen = {item: Selected() for items in matches for item in items}
    for selector, items in zip(selectors, matches, strict=True):
        earlier = []
        for name in selector.after:
            earlier += _named(
                name,
                list(chosen),
                "item that this component selects",
            )
        for item in items:
            selected = chosen[item]
            selected.deps += selector.deps
            selected.after += [other for other in earlier if other != item]
            selected.parameters |= selector.parameters
            if selector.day_parameter:
                selected.day_parameter = selector.day_parameter
    for item, selected in chosen.items():
        _check_parameters(item, selected)
    return chosen


def _check_parameters(item: SelectedItem, selected: Selected) -> None:
    day = selected.day_parameter
    if item.type in _WITHOUT_PARAMETERS and (selected.parameters or day):
        raise SettingsError(
            f"Fabric takes no parameters for the {item}, not even the day.",
        )
    names = [name.lower() for name in selected.parameters]
    if day and day.lower() in names:
        raise SettingsError(
            f"{item}: '{day}' gets the day, so take it out of `parameters`.",
        )


def _matches_of(
    selector: Selector,
    listing: Sequence[SelectedItem],
) -> list[SelectedItem]:
    of_type = [item for item in listing if selector.type in (None, item.type)]
    kind = selector.type or "runnable item"
    included = _named(selector.name, of_type, f"{kind} of the workspace")
    excluded = []
    for name in selector.exclude:
        excluded += _named(
            name,
            included,
            f"item that '{selector.name}' selects",
        )
    return [item for item in included if item not in excluded]


def _named(
    pattern: str,
    items: Sequence[SelectedItem],
    what: str,
) -> list[SelectedItem]:
    """Returns the items whose names match, and raises if there is none.

    A misspelt name would else drop a step, or run one that was to be left out.
    """
    # A bracket is part of the name.
    wildcards = pattern.casefold().replace("[", "[[]")
    matches = [
        item for item in items if fnmatchcase(item.name.casefold(), wildcards)
    ]
    if matches:
        return matches
    names = [item.name for item in items]
    close = difflib.get_close_matches(pattern, names, n=1)
    hint = f" Did you mean '{close[0]}'?" if close else ""
    raise SettingsError(
        f"'{pattern}' matches no {what}.{hint} If it is new, run `{REFRESH}`.",
    )
