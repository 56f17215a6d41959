"""What the parent process and a worker send each other."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from fabric_assets.notebook_source.folder import Folder
from fabric_assets.notebook_source.notebook import Notebook, Value

Send = Callable[[str, object], None]


@dataclass(frozen=True)
class NotebookRequest:
    """One run of a notebook, as the parent asks for it."""

    notebook: Notebook
    parameters: Mapping[str, Value]
    spark_settings: Mapping[str, str]  # of its session
    # A workspace's OneLake, or else the one lakehouse if there is one.
    storage: str | None
    sample: str | None
    workspace: Folder | None
    folder: Path  # the parent's, like the environment
    environment: Mapping[str, str]
    stage_seconds: float
    stops_at_error: bool = False  # in the debugger
    is_for_pipeline: bool = False
