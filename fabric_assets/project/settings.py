"""What `fabric-assets.yaml` can say about a workspace, and loading it beside its folder."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, Field, ValidationError
from pydantic_core import to_jsonable_python

from fabric_assets.config import Timing
from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.names import OUTSIDE_ADDRESS
from fabric_assets.notebook_source.folder import (
    Folder,
    Item,
    LocalSettings,
    Runtime,
)

FILE_NAME = "fabric-assets.yaml"

_TYPES_WITH_LINEAGE = (
    "Notebook",
    "DataPipeline",
    "Warehouse",
    "SQLDatabase",
    "Dataflow",
    "CopyJob",
)


class NotebookConfig(BaseModel, frozen=True, extra="forbid"):
    """For `after`, `reads` and `writes`, an empty list is an answer too.

    None is no answer.
    """

    lakehouse: str | None = None
    parameters: dict[str, Any] = {}
    day_parameter: str | None = None
    after: list[str] | None = None
    reads: list[str] | None = None
    writes: list[str] | None = None
    on_failure: Literal["keep", "restore"] = "keep"
    # On Fabric: deploy a copy, even if it could run in place.
    as_copy: bool = False


class PipelineConfig(BaseModel, frozen=True, extra="forbid"):
    parameters: dict[str, Any] = {}
    day_parameter: str | None = None
    one_step: bool = False  # even if it is a plain chain
    watch: bool = False  # on Fabric: record and check its runs, and start none
    # Patterns of the tables that it fills, where the folder does not tell.
    writes: list[str] = []


class LocalConfig(BaseModel, frozen=True, extra="forbid"):
    """What stands in for the outside world on this machine. Fabric ignores it."""

    paths: dict[str, str] = {}
    value_set: str | None = None
    libraries: list[str] = []
    # Patterns of activities: `Copy from ERP`, or `Nightly/Copy from ERP`.
    skip: list[str] = []
    outputs: Annotated[
        dict[str, dict[str, Any]],
        BeforeValidator(to_jsonable_python),
    ] = {}  # of activities, which are then skipped too

    def stands_in_for(self, activity: str) -> bool:
        """Whether `skip` or `outputs` names an activity, given as `Pipeline/Activity`."""
        return any(
            names_activity(pattern, activity)
            for pattern in (*self.skip, *self.outputs)
        )

    def output_of(self, activity: str) -> dict[str, Any] | None:
        """The output that is given for an activity.

        The longest name that fits wins, which is the one with its pipeline.
        """
        fitting = [
            pattern
            for pattern in self.outputs
            if names_activity(pattern, activity)
        ]
        return self.outputs[max(fitting, key=len)] if fitting else None


def names_activity(pattern: str, activity: str) -> bool:
    """Whether a pattern fits `Pipeline/Activity`, or the activity's name alone."""
    return any(
        matches(name, [pattern])
        for name in (activity, activity.partition("/")[2])
    )


def _with_empty_settings(pipelines: Any) -> Any:
    """Gives empty settings to each pipeline that is listed by its name alone."""
    if isinstance(pipelines, list):
        return {name: {} for name in pipelines}
    if isinstance(pipelines, dict):
        return {name: settings or {} for name, settings in pipelines.items()}
    return pipelines


Pipelines = Annotated[
    dict[str, PipelineConfig] | None,
    BeforeValidator(_with_empty_settings),
]


def _shared(name: str) -> Any:
    """A setting that the sales job has too.

    If it is left out, the SALES_ variable counts.
    """
    return Field(
        default=None,
        description=Timing.model_fields[name].description,
    )


class WorkspaceConfig(BaseModel, frozen=True, extra="forbid"):
    pipelines: Pipelines = Field(
        default=None,
        description="The pipelines that are the job. [] means the notebooks.",
    )
    include: list[str] = Field(
        default=[],
        description=(
            "Patterns of notebooks' names. Beside pipelines, these run too. Without "
            "pipelines, only these run."
        ),
    )
    exclude: list[str] = Field(
        default=[],
        description=(
            "Patterns of notebooks that never run, and of semantic models not to check."
        ),
    )
    setup: list[str] = Field(
        default=[],
        description="Notebooks that prepare a local OneLake. They succeed once.",
    )
    logs: list[str] = Field(
        default=[],
        description="Tables that many write and nobody waits for.",
    )
    items: dict[str, str] = Field(
        default={},
        description="The notebook or pipeline for an id that matches no item.",
    )
    runtime: Annotated[Runtime, BeforeValidator(str)] | None = Field(
        default=None,
        description="The workspace's Spark runtime, which git does not hold.",
    )
    local: LocalConfig = Field(
        default=LocalConfig(),
        description="Only for runs on this machine.",
    )
    lakehouses: dict[str, str] = Field(
        default={},
        description="Where a name or GUID leads.",
    )
    cron: str | None = Field(
        default=None,
        description="When the whole job runs.",
    )
    notebooks: dict[str, NotebookConfig] = Field(
        default={},
        description="Settings by notebook.",
    )
    checks: dict[str, Any] = Field(
        default={},
        description="A pandera schema by table: a dotted name, or a YAML file.",
    )
    own_assets: list[str] = Field(
        default=[],
        description=(
            "Patterns of outside tables for which you define a Dagster asset yourself."
        ),
    )
    run_items: list[str] = Field(
        default=[],
        description="On Fabric: the copying pipelines and dataflows that run first.",
    )
    allow_workspaces: list[str] = Field(
        default=[],
        description="On Fabric: other workspaces whose lakehouses may be used.",
    )
    max_parallel: int = Field(
        default=4,
        ge=1,
        description="On Fabric: notebooks at a time.",
    )
    shared_sessions: bool = Field(
        default=False,
        description="On Fabric: whether notebooks share Spark sessions.",
    )

    prefix: str | None = _shared("prefix")
    start_date: date | None = _shared("start_date")
    timezone: str | None = _shared("timezone")
    refresh_today: bool | None = _shared("refresh_today")
    retries: int | None = _shared("retries")
    retry_seconds: float | None = _shared("retry_seconds")
    retention_days: int | None = _shared("retention_days")
    automation: bool | None = _shared("automation")
    sensor_seconds: int | None = _shared("sensor_seconds")
    orphan_minutes: float | None = _shared("orphan_minutes")

    def of(self, notebook: str) -> NotebookConfig:
        return self.notebooks.get(notebook) or NotebookConfig()

    def timing(self, from_environment: Timing) -> Timing:
        """The environment's timing, with the settings that this file gives in their place."""
        own = self.model_dump(
            include=set(Timing.model_fields),
            exclude_none=True,
        )
        try:
            return Timing(
                **from_environment.model_dump(exclude_unset=True) | own,
            )
        except ValidationError as error:
            raise _invalid(error) from None


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a name is among the patterns, or fits one in any case."""
    return any(
        name == pattern or fnmatch(name.lower(), pattern.lower())
        for pattern in patterns
    )


def unknown(kind: str, name: str, known: Iterable[str]) -> SettingsError:
    """The error for a misspelt name, with the nearest that exists."""
    close = difflib.get_close_matches(name, list(known), 1)
    advice = f" Did you mean '{close[0]}'?" if close else ""
    return SettingsError(f"The workspace has no {kind} '{name}'.{advice}")


def _invalid(error: ValidationError) -> SettingsError:
    faults = (
        f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}."
        for fault in error.errors()
    )
    return SettingsError(f"{FILE_NAME}: {' '.join(faults)}")


class _StrictLoader(yaml.SafeLoader):
    """A YAML loader that refuses a key that is there twice.

    PyYAML keeps the last, so a pasted `exclude` would undo the first. It also takes
    NO, Norway's code, for false. Here only true and false are booleans, as in YAML 1.2.
    """

    def construct_boolean(self, node: yaml.ScalarNode) -> bool | str:
        text = str(node.value)
        return {"true": True, "false": False}.get(text.lower(), text)

    def construct_mapping(
        self,
        node: yaml.MappingNode,
        deep: bool = False,
    ) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for key in keys:
            if keys.count(key) > 1:
                raise ValueError(f"`{key}` is there twice. Join the two.")
        return super().construct_mapping(node, deep)


_StrictLoader.add_constructor(
    "tag:yaml.org,2002:bool", _StrictLoader.construct_boolean
)


@dataclass(frozen=True)
class Project:
    """A workspace's folder, with its settings."""

    folder: Folder
    config: WorkspaceConfig

    @classmethod
    def load(cls, path: Path, attributes: Mapping[str, Any] = {}) -> "Project":
        """Reads the folder's `fabric-assets.yaml`.

        `attributes` take the place of its own.
        """
        file = path / FILE_NAME
        try:
            text = file.read_text("utf-8-sig") if file.is_file() else ""
            written = yaml.load(text, _StrictLoader) or {}
            config = WorkspaceConfig.model_validate({**written, **attributes})
        except ValidationError as error:
            raise _invalid(error) from None
        except (yaml.YAMLError, ValueError, TypeError) as error:
            raise SettingsError(f"Cannot read {file}: {error}") from None
        attached = {
            name: own.lakehouse
            for name, own in config.notebooks.items()
            if own.lakehouse
        }
        local = LocalSettings(
            config.runtime,
            tuple(config.local.libraries),
            config.local.paths,
            config.local.value_set,
        )
        project = cls(
            Folder(path.resolve(), config.lakehouses, attached, local),
            config,
        )
        project._check_names()
        project._check_local()
        return project

    def _check_names(self) -> None:
        """Raises if the settings name a notebook, pipeline or lakehouse that is not there."""
        config = self.config
        notebooks = [item.name for item in self.folder.of_type("Notebook")]
        pipelines = [item.name for item in self.folder.of_type("DataPipeline")]
        models = [item.name for item in self.folder.of_type("SemanticModel")]
        if not any(
            item.type in _TYPES_WITH_LINEAGE for item in self.folder.items
        ):
            raise SettingsError(
                f"{self.folder.path} holds no folder such as Load.Notebook.",
            )

        after = [
            name
            for own in config.notebooks.values()
            for name in own.after or ()
        ]
        _require("notebook", [*config.notebooks, *config.setup], notebooks)
        _require("notebook", after, [*notebooks, *pipelines])
        _require("pipeline", config.pipelines or (), pipelines)
        _require(
            "notebook or pipeline",
            config.items.values(),
            [*notebooks, *pipelines],
        )
        for patterns, names in [
            (config.include, notebooks),
            (config.exclude, notebooks + models),
        ]:
            for pattern in patterns:
                if not any(matches(name, [pattern]) for name in names):
                    raise unknown("notebook", pattern, names)

        attached = set(self.folder.attached.values()) - set(
            config.lakehouses.values(),
        )
        lakehouses = (
            Folder(self.folder.path).names().lakehouses if attached else {}
        )
        for name in attached:
            if lakehouses and name.lower() not in lakehouses:
                raise unknown(
                    "lakehouse",
                    name,
                    (facts.name for facts in lakehouses.values()),
                )

    def _check_local(self) -> None:
        """Raises for an unknown value set, or a malformed entry of `local.paths`."""
        local = self.config.local
        if local.value_set:
            libraries = self.folder.of_type("VariableLibrary")
            known = [
                name
                for library in libraries
                for name in self.folder.value_sets(library)
            ]
            _require("value set", [local.value_set], known)
        for address, folder in local.paths.items():
            if not OUTSIDE_ADDRESS.fullmatch(address):
                raise SettingsError(
                    f"local.paths: {address} is not an address such as"
                    " abfss://container@host.",
                )
            if ".." in folder.split("/") or "/" not in folder.strip("/"):
                raise SettingsError(
                    f"local.paths: {folder} is not a folder such as Bronze/Files.",
                )
            self.folder.names().lakehouse(folder.partition("/")[0])

    def item(self, notebook: str) -> Item:
        """A notebook by its name, or by its folder's path."""
        if item := self.folder.at(notebook) or self.folder.find(
            "Notebook",
            notebook,
        ):
            return item
        raise unknown(
            "notebook",
            notebook,
            (item.name for item in self.folder.of_type("Notebook")),
        )

    def called_item(self, kind: str, reference: str) -> Item | None:
        """The notebook or pipeline that an activity means by this id."""
        for given_id, name in self.config.items.items():
            if given_id.lower() == reference.lower():
                return self.folder.find(kind, name)
        return self.folder.find(kind, reference)


def _require(kind: str, names: Iterable[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise unknown(kind, name, known)
