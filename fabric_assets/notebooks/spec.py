"""The arguments of one notebook asset, as its definition and its step share them."""

from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING

from fabric_assets.engines.runner import Compute
from fabric_assets.notebook_source.notebook import Parameters

if TYPE_CHECKING:
    from fabric_assets.checks.validation import Schema


@dataclass(frozen=True)
class NotebookSpec:
    """What a user has said of one notebook asset.

    `notebook_asset` describes each field.
    """

    name: str
    notebook: str | PathLike[str]
    schema: "Schema | None"
    parameters: Parameters
    compute: Compute | None
    allow_empty: bool
