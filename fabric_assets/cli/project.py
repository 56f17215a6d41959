"""The user's project: its Dagster home, its definitions, and the dataset that a command is for."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dagster as dg

from fabric_assets import api
from fabric_assets.cli.layout import (
    dg_project,
    has_own_definitions,
    project_kind,
)
from fabric_assets.dagster_internals import load_repositories
from fabric_assets.engines.runner import SparkResource
from fabric_assets.env import Settings
from fabric_assets.errors import FabricAssetsError, SettingsError, summary
from fabric_assets.sales.config import FeedConfig
from fabric_assets.steps.dataset import Dataset

if TYPE_CHECKING:
    from fabric_assets.project.job import Choice
    from fabric_assets.publish.store import Store
    from fabric_assets.workspace.workspace import Workspace

SHIPPED_CONFIG = Path(__file__).parents[1] / "dagster.yaml"


def home() -> Path:
    """Dagster's home folder: DAGSTER_HOME, or else `./.dagster`."""
    return (
        Path(os.environ.get("DAGSTER_HOME") or ".dagster")
        .expanduser()
        .resolve()
    )


def prepare_home() -> Path:
    """Creates the folder, with our `dagster.yaml` unless it has one."""
    home().mkdir(parents=True, exist_ok=True)
    if not (config := home() / "dagster.yaml").exists():
        shutil.copy(SHIPPED_CONFIG, config)
    return home()


def open_instance() -> dg.DagsterInstance:
    """The UI's instance if there is one, so that runs show there; else one in memory."""
    if home().is_dir():
        return dg.DagsterInstance.from_config(str(home()))
    if os.environ.get("DAGSTER_HOME"):
        raise SettingsError(
            f"DAGSTER_HOME: {home()} is not a folder. Create it, or unset it.",
        )
    return in_memory_instance()


def in_memory_instance() -> dg.DagsterInstance:
    return dg.DagsterInstance.ephemeral(
        settings={"telemetry": {"enabled": False}},
    )


@dataclass
class CommandTarget:
    """One dataset of the user's definitions.

    It serves as the context that a dataset opens in.
    """

    dataset: Dataset
    repository: dg.RepositoryDefinition
    instance: dg.DagsterInstance
    resources: Any

    @property
    def spark(self) -> SparkResource:
        return self.dataset.spark(self)

    @property
    def is_feed(self) -> bool:
        return isinstance(self.dataset.timing, FeedConfig)

    @property
    def feed_config(self) -> FeedConfig:
        if not isinstance(self.dataset.timing, FeedConfig):
            raise SettingsError(
                f"That is for a sales feed, and {self.dataset.name} is a notebook.",
            )
        return self.dataset.timing

    def open_store(self) -> "Store":
        store = self.dataset.open(self)
        store.close_dead_attempts(self.instance)
        return store


@contextmanager
def open_target(
    name: str | None,
    module: str | None,
) -> Iterator[CommandTarget]:
    """The named dataset.

    Without a name, the feed of SALES_PREFIX, or else the only dataset.
    """
    settings = Settings.load()
    with open_instance() as instance:
        candidates = _datasets(_load_project(module))
        candidates = candidates or _datasets(
            [api.build_definitions(settings).get_repository_def()],
        )
        dataset, repository = _chosen(
            candidates,
            name,
            settings.timing().prefix,
        )
        assets = repository.assets_defs_by_key[dataset.last_asset]
        spark = {
            dataset.resource_key: assets.resource_defs[dataset.resource_key],
        }
        with dg.build_resources(spark, instance) as resources:
            try:
                yield CommandTarget(dataset, repository, instance, resources)
            except FabricAssetsError as error:
                error.args = (dataset.timing.as_written(str(error)),)
                raise


def load_workspace(
    folder: Path,
    module: str | None = None,
    *,
    on_fabric: bool | None = None,
    choice: "Choice | None" = None,
) -> "Workspace":
    """A workspace's folder, with the attributes that the user's own definitions give it."""
    attributes = workspace_attributes(folder, module)
    return api.open_workspace(
        folder,
        attributes,
        on_fabric=on_fabric,
        choice=choice,
    )


def workspace_attributes(folder: Path, module: str | None) -> Mapping[str, Any]:
    """The attributes that the user's own definitions give this folder's workspace, if any."""
    from fabric_assets.workspace.workspace import WORKSPACE_KEY

    if not (module or has_own_definitions()):
        return {}
    declared = (
        assets.get_asset_spec(key).metadata.get(WORKSPACE_KEY)
        for repository in _load_project(module)
        for key, assets in repository.assets_defs_by_key.items()
    )
    for workspace in filter(None, declared):
        if workspace.job.project.folder.path == folder.resolve():
            attributes: Mapping[str, Any] = workspace.attributes
            return attributes
    return {}


def _load_project(module: str | None) -> list[dg.RepositoryDefinition]:
    """Loads the user's Dagster definitions: those of `module`, or of the working folder."""
    try:
        kind = None if module else project_kind()
        if kind != "dg":
            return load_repositories(module, kind) if module or kind else []
        project = dg_project() or {}
        sys.path.extend(
            str(folder.resolve()) for folder in (Path("src"), Path())
        )
        target = project.get(
            "code_location_target_module",
            f"{project['root_module']}.definitions",
        )
        if importlib.util.find_spec(target):
            return load_repositories(target, None)
        return [
            dg.load_from_defs_folder(
                path_within_project=Path.cwd(),
            ).get_repository_def(),
        ]
    except FabricAssetsError:
        raise
    except Exception as error:
        # It is the user's own code, and running without it would skip their rules.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise SettingsError(
            f"Your Dagster definitions do not load. {summary(cause)}",
        ) from error


Candidates = list[tuple[Dataset, dg.RepositoryDefinition]]


def _datasets(repositories: list[dg.RepositoryDefinition]) -> Candidates:
    """Each dataset that can be run, with the repository that defines it."""
    candidates = []
    for repository in repositories:
        for key, assets in repository.assets_defs_by_key.items():
            dataset = Dataset.of(assets.get_asset_spec(key).metadata)
            if dataset and key == dataset.last_asset and assets.is_executable:
                candidates.append((dataset, repository))
    return candidates


def _chosen(
    candidates: Candidates,
    name: str | None,
    prefix: str | None,
) -> tuple[Dataset, dg.RepositoryDefinition]:
    """The one dataset that the command is for. Raises if there is not exactly one."""
    datasets = [dataset for dataset, _ in candidates]
    if name is None:
        feeds = [
            dataset
            for dataset in datasets
            if isinstance(dataset.timing, FeedConfig)
        ]
        with_prefix = [feed for feed in feeds if feed.timing.prefix == prefix]
        matches = with_prefix or feeds or datasets
    else:
        named = [dataset for dataset in datasets if name in _names_of(dataset)]
        matches = named or [
            dataset for dataset in datasets if name in dataset.assets
        ]
    if len(matches) == 1:
        return next(pair for pair in candidates if pair[0] is matches[0])
    fault = (
        f"'{name}' names no one dataset"
        if name
        else "There are several datasets"
    )
    names = ", ".join(sorted(dataset.name for dataset in datasets))
    raise SettingsError(f"{fault}. Name one of: {names}.")


def _names_of(dataset: Dataset) -> list[str]:
    return [dataset.name, *(key.to_user_string() for key in dataset.keys)]
