"""The modules that Fabric gives a notebook beside Spark: `notebookutils` and `sempy`."""

import builtins
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from fabric_assets.engines.local.onelake.addresses import (
    WORKSPACE_ID,
    address_of,
)
from fabric_assets.engines.local.onelake.children import (
    Notebooks,
    RunMultipleFailedException,
)
from fabric_assets.engines.local.onelake.context import Record, trident_settings
from fabric_assets.engines.local.onelake.files import Files
from fabric_assets.engines.local.onelake.folders import Folders
from fabric_assets.engines.local.onelake.refusal import (
    refuse,
    refusing,
    unsupported,
)
from fabric_assets.notebook_source import redaction
from fabric_assets.notebook_source.folder import Folder

_VARIABLE = re.compile(r"\$\(/\*\*/(?P<library>[^/]+)/(?P<name>[^/]+)\)")
# These may be imported. Calling anything in them stops the notebook.
_ONLY_ON_FABRIC = (
    "sempy_labs",
    "sempy.fabric.exceptions",
    "notebookutils.common",
    "fmlv",
    "com",
    "com.microsoft",
    "com.microsoft.spark",
    "com.microsoft.spark.fabric",
    "com.microsoft.spark.fabric.Constants",
)


@dataclass(frozen=True)
class _Absent:
    """What only Fabric has may be imported and named, but not called."""

    name: str

    def __getattr__(self, member: str) -> "_Absent":
        if member.startswith("__"):
            raise AttributeError(member)
        return _Absent(f"{self.name}.{member}")

    def __call__(self, *args: Any, **options: Any) -> NoReturn:
        unsupported(self.name)


def _module(name: str, *holders: object, **members: Any) -> ModuleType:
    """Makes a module of `members` and of the public attributes of the `holders`.

    Any other attribute is absent.
    """
    module = ModuleType(name)
    for holder in holders:
        members |= {
            key: getattr(holder, key)
            for key in dir(holder)
            if not key.startswith("_")
        }
    vars(module).update(
        {"__getattr__": _Absent(name).__getattr__, "__path__": [], **members},
    )
    return module


@dataclass(frozen=True)
class _Lakehouses:
    _folders: Folders

    def get(self, name: str = "", workspaceId: str = "") -> Record:
        with refusing():
            facts = self._folders.names.lakehouse(name)
        return Record(
            id=facts.id,
            displayName=facts.name,
            type="Lakehouse",
            description="",
            workspaceId=WORKSPACE_ID,
            properties=Record(abfsPath=address_of(facts)),
        )

    getWithProperties = get

    def list(
        self,
        workspaceId: str = "",
        maxResults: int = 1000,
    ) -> builtins.list[Record]:
        names = {
            facts.name for facts in self._folders.names.lakehouses.values()
        }
        return [self.get(name) for name in sorted(names)][:maxResults]

    def listTables(
        self,
        lakehouse: str = "",
        workspaceId: str = "",
        maxResults: int = 1000,
    ) -> builtins.list[Record]:
        about = self.get(lakehouse)
        root = self._folders.lakehouse(about.displayName)
        logs = [
            *root.glob("Tables/*/_delta_log"),
            *root.glob("Tables/*/*/_delta_log"),
        ]
        return [
            Record(
                name=log.parent.name,
                type="Managed",
                format="delta",
                location=f"{about.properties.abfsPath}/{log.parent.relative_to(root).as_posix()}",
            )
            for log in sorted(logs)[:maxResults]
        ]


@dataclass(frozen=True)
class _Variables:
    _folder: Folder | None

    def getLibrary(self, name: str) -> Record:
        values = self._folder.variables(name) if self._folder else None
        if values is None:
            refuse(
                f"The folder has no variable library '{name}'. The case of its name"
                " matters.",
            )
        return Record(values)

    def get(self, reference: str) -> Any:
        match = _VARIABLE.fullmatch(reference)
        if match is None:
            raise ValueError(
                f"'{reference}' is not of the form $(/**/library/variable).",
            )
        return self.getLibrary(match["library"])[match["name"]]


def _secret(akvName: str, secret: str, *linked_service: str) -> str:
    variable = "SECRET_" + re.sub(r"\W", "_", secret).upper()
    value = os.environ.get(variable)
    if not value:
        refuse(
            f"To give getSecret the secret '{secret}', set the environment variable"
            f" {variable}.",
        )
    redaction.remember(value)
    return value


def _token(audience: str, *args: Any) -> str:
    """Stands in for `getToken`. Local folders take any, and no other service is imitated."""
    if "storage" not in audience.lower():
        unsupported(f"getToken('{audience}')")
    return "local"


def fabric_modules(
    files: Files,
    notebooks: Notebooks,
    folder: Folder | None,
    context: Callable[[], Record],
    resources: Path,
) -> dict[str, ModuleType]:
    """Returns Fabric's modules, under each name by which a notebook may import them.

    `context` gives that of the notebook that asks, which may be a child.
    """

    def of_runtime(name: str) -> Any:
        if name == "context":
            return context()
        return getattr(_Absent("notebookutils.runtime"), name)

    lakehouses = _Lakehouses(files._folders)
    workspace_name = context().currentWorkspaceName
    holders: dict[str, object] = {
        "fs": files,
        "notebook": notebooks,
        "lakehouse": lakehouses,
        "variableLibrary": _Variables(folder),
    }
    functions: dict[str, dict[str, Any]] = {
        "credentials": {"getSecret": _secret, "getToken": _token},
        "runtime": {"__getattr__": of_runtime},
        "conf": {"get": trident_settings(context()).get},
        "env": {"getWorkspaceName": lambda: workspace_name},
        "session": {"stop": lambda *args, **options: notebooks.exit("")},
    }
    parts = {
        name: _module(f"notebookutils.{name}", holder)
        for name, holder in holders.items()
    }
    parts |= {
        name: _module(f"notebookutils.{name}", **members)
        for name, members in functions.items()
    }
    utils = _module("notebookutils", nbResPath=str(resources), **parts)
    vars(utils)["mssparkutils"] = utils

    modules = {name: _module(name) for name in _ONLY_ON_FABRIC}
    for top in ("notebookutils", "mssparkutils", "notebookutils.mssparkutils"):
        modules[top] = utils
        for name, part in parts.items():
            modules[f"{top}.{name}"] = part
    modules["notebookutils.common.exceptions"] = _module(
        "exceptions",
        RunMultipleFailedException=RunMultipleFailedException,
    )
    fabric = _module(
        "sempy.fabric",
        get_workspace_id=lambda: WORKSPACE_ID,
        get_notebook_workspace_id=lambda: WORKSPACE_ID,
        resolve_workspace_id=lambda workspace=None: WORKSPACE_ID,
        resolve_workspace_name=lambda workspace=None: workspace_name,
        get_lakehouse_id=lambda: lakehouses.get().id,
        get_artifact_id=lambda: context().currentNotebookId,
    )
    return modules | {
        "sempy": _module("sempy", fabric=fabric),
        "sempy.fabric": fabric,
    }
