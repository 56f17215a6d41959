"""Finds the writes that must keep a run on Fabric from starting.

The code goes to Fabric as it is, so what it names in full is where it writes.
"""

import json
import re
from collections.abc import Collection, Iterator
from urllib.parse import unquote

from fabric_assets.project.analysis.effects import Effect
from fabric_assets.project.analysis.values import OWN_WORKSPACE, is_known
from fabric_assets.project.notebooks import (
    describe,
    open_effects,
    open_problems,
)
from fabric_assets.project.steps import Step

_ADDRESS = re.compile(
    r"(?i)abfss?://(?P<workspace>[^@/]+)@[^/]*onelake[^/]*/(?P<item>[^/]+)",
)


def writes_of(step: Step) -> list[Effect]:
    """All that a step does but read, so also a VACUUM or the removal of a file."""
    return [effect for effect in step.reading.effects if effect.kind != "read"]


def workspace_named_by(effect: Effect) -> str | None:
    """The workspace's name or GUID, if the code gives one."""
    address = _ADDRESS.match(effect.target)
    named = None
    if address:
        named = address["workspace"]
    elif effect.place:
        named = effect.place.workspace
    return unquote(named) if named and is_known(named) else None


def writes_to_other_workspaces(
    step: Step,
    allowed: Collection[str],
) -> Iterator[str]:
    """Yields a sentence for each write to a workspace that is not allowed.

    `allowed` has names and GUIDs, in lower case.
    """
    for effect in writes_of(step):
        named = workspace_named_by(effect)
        if named and named.lower() not in allowed:
            yield (
                f"{effect.cell} writes to the workspace {named}, which is not the"
                " target. If "
                f'that is meant, add `allow_workspaces: ["{named}"]`.'
            )


def writes_to_moved_lakehouses(
    step: Step,
    moved: Collection[str],
) -> Iterator[str]:
    """A sentence for each write that spells out a name which `lakehouses` leads elsewhere."""
    for effect in writes_of(step):
        if address := _ADDRESS.match(effect.target):
            qualifiers = [address["item"].removesuffix(".Lakehouse")]
        else:
            qualifiers = effect.target.replace("`", "").split(".")[:-1]
        within_lakehouse = effect.place.key[1:] if effect.place else ()
        for old in map(str.lower, qualifiers):
            if old in moved and old not in within_lakehouse:
                yield (
                    f"{effect.cell} writes to {old} by name, which `lakehouses` cannot"
                    " move."
                )


def _is_in_an_unknown_workspace(effect: Effect) -> bool:
    """Whether an effect names a workspace that only a run tells.

    A workspace that the notebook has asked Fabric for, as its own, is not unknown.
    """
    address = _ADDRESS.match(effect.target)
    name = (
        []
        if "/" in effect.target
        else effect.target.replace("`", "").split(".")
    )
    has_four_parts = len(name) == 4  # workspace.lakehouse.schema.table
    if not (address or has_four_parts):
        return False
    workspace = address["workspace"] if address else name[0]
    return workspace != OWN_WORKSPACE and not is_known(workspace)


def unresolved_writes(step: Step) -> Iterator[str]:
    """Says what a notebook may write unseen, unless its settings have `writes`."""
    effects = open_effects(step.reading, step.config)
    doubts = [
        describe(effect, step.name)
        for effect in effects
        if effect.kind != "read"
    ]
    doubts += open_problems(step.reading, step.config)
    if step.config.writes is None:
        doubts += (
            f"{effect.cell} writes to a workspace that only a run tells."
            for effect in writes_of(step)
            if _is_in_an_unknown_workspace(effect)
        )
    if doubts:
        is_plain = re.fullmatch(r"[A-Za-z][\w -]*", step.name)
        key = (
            step.name if is_plain else json.dumps(step.name, ensure_ascii=False)
        )
        yield (
            f"{step.name} may write where its code does not show."
            f" {' '.join(dict.fromkeys(doubts))} Make sure that it stays in this"
            " workspace. Then name its tables in fabric-assets.yaml, as `notebooks:"
            f" {{{key}: {{writes: [<lakehouse>.<table>]}}}}`, or give `writes: []` if"
            " it writes no others."
        )
