import sys
import warnings
from contextlib import closing
from types import SimpleNamespace
from uuid import uuid4

import dagster as dg
import pytest
from pydantic import PydanticDeprecatedSince20

from fabric_assets_tests.components.project import Project
from fabric_assets_tests.support.standin.api import Fabric


@pytest.fixture(autouse=True)
def _without_dagsters_own_warnings():
    """Dagster loads any component with calls that are deprecated, in beta or in preview."""
    for category in (
        PydanticDeprecatedSince20,
        dg.BetaWarning,
        dg.PreviewWarning,
    ):
        warnings.simplefilter("ignore", category)


@pytest.fixture
def project(tmp_path, monkeypatch):
    found = Project(tmp_path / "my_project")
    found.write("__init__.py", "")
    found.write("defs/__init__.py", "")
    (found.root / "pyproject.toml").write_text(
        '[tool.dg]\ndirectory_type = "project"\n[tool.dg.project]\nroot_module = "my_project"\n'
    )
    monkeypatch.syspath_prepend(found.root / "src")
    yield found
    for name in [
        name for name in sys.modules if name.partition(".")[0] == "my_project"
    ]:
        del sys.modules[name]


@pytest.fixture
def workspace(spec, tmp_path, monkeypatch):
    """The stand-in without its Spark, and the settings that lead to it."""
    no_spark = SimpleNamespace(
        storage=tmp_path / "onelake", workspace_id=str(uuid4())
    )
    (no_spark.storage / no_spark.workspace_id).mkdir(parents=True)
    with closing(Fabric(no_spark, spec)) as found:
        names = {
            "workspace": "Retail Data",
            "lakehouse": "Sales",
            **found.addresses,
        }
        for name, value in names.items():
            monkeypatch.setenv(f"FABRIC_{name.upper()}", value)
        yield found
    assert found.violations == []
