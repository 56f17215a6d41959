"""How Dagster would find the definitions in the working folder.

It imports no Dagster.
"""

import tomllib
from pathlib import Path
from typing import Any, Literal

_OWN_MODULE = "fabric_assets.definitions"


def has_own_definitions() -> bool:
    """Whether the working folder is a Dagster project of the user's."""
    kind = project_kind()
    if kind == "workspace.yaml":
        return _OWN_MODULE not in Path(kind).read_text("utf-8").split()
    tools = _toml("pyproject.toml").get("tool", {})
    module = tools.get("dagster", {}).get("module_name")
    return kind is not None and module != _OWN_MODULE


def project_kind() -> Literal["workspace.yaml", "dg", "pyproject.toml"] | None:
    """How Dagster would find the definitions in the working folder."""
    if Path("workspace.yaml").is_file():
        return "workspace.yaml"
    if dg_project() is not None:
        return "dg"
    if "dagster" in _toml("pyproject.toml").get("tool", {}):
        return "pyproject.toml"
    return None


def _toml(name: str) -> dict[str, Any]:
    return (
        tomllib.loads(Path(name).read_text("utf-8"))
        if Path(name).is_file()
        else {}
    )


def dg_project() -> dict[str, Any] | None:
    """The `project` section of the working folder's `dg` settings, if it has one."""
    config = _toml("dg.toml") or _toml("pyproject.toml").get("tool", {}).get(
        "dg",
        {},
    )
    project: dict[str, Any] | None = config.get("project")
    return project
