"""The command line is a view of the user's own definitions."""

import sys
import uuid

import pytest

from fabric_assets_tests.support.notebooks import DAYS, HEAD

pytestmark = pytest.mark.slow

A = "2026-03-01"
RULES = """
import dagster as dg
import pandera.polars as pa
from fabric_assets import build_definitions, daily_partitions, notebook_asset, spark_resource

schema = pa.DataFrameSchema({"amount": pa.Column(float, pa.Check.lt(100))})
scores = notebook_asset("scores", "scores.py", partitions_def=daily_partitions(), key_prefix="gold")
own = {"assets": [scores], "resources": {"spark": spark_resource()}}
defs = dg.Definitions.merge(build_definitions(schema=schema), dg.Definitions(**own))
"""


@pytest.fixture
def module(shop, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    name = f"project_{uuid.uuid4().hex}"
    (shop.folder / f"{name}.py").write_text(RULES)
    return name


@pytest.mark.parametrize("found_by", ["-m", "workspace.yaml", "pyproject.toml"])
def test_run_and_restore_keep_to_the_users_own_rules(
    shop, cli, module, found_by
):
    shop.sell(A, 500)
    assert cli("run", "--to", A)[0] == 0
    shop.sell(A, 5)
    assert cli("run", "--to", A)[0] == 0
    texts = {
        "workspace.yaml": f"load_from:\n  - python_module: {module}\n",
        "pyproject.toml": f'[tool.dagster]\nmodule_name = "{module}"\n',
    }
    option = ["-m", module] if found_by == "-m" else []
    if not option:
        (shop.folder / found_by).write_text(texts[found_by])
    shop.sell(A, 500)
    for command in (["run", "--to", A], ["restore", A, "--attempt", 1]):
        code, _, err = cli(*command, *option)
        assert code == 1
        assert "less_than(100)" in err
    assert shop.totals() == {A: (5, 1)}


def test_a_yaml_feed_runs_with_its_filter_and_is_advised_in_its_own_words(
    shop, cli, module
):
    folder = shop.folder / "src" / f"dg_{module}" / "defs" / "sales"
    folder.mkdir(parents=True)
    for package in folder.parents[:2]:
        (package / "__init__.py").touch()
    (folder / "defs.yaml").write_text(
        "type: fabric_assets.SalesFeedComponent\nattributes:\n  filter: note = '0'\n"
    )
    (shop.folder / "pyproject.toml").write_text(
        f'[tool.dg]\ndirectory_type = "project"\n[tool.dg.project]\nroot_module = "dg_{module}"\n'
    )
    shop.sell(A, 10, 990)
    code, _, err = cli("run", "--from", A, "--to", "2026-03-02")
    assert code == 1
    assert "set missing_day: empty" in err
    assert shop.totals() == {A: (10, 1)}


def test_each_command_takes_a_notebook_by_name(shop, cli, module):
    for n in (1, 2):
        (shop.folder / "scores.py").write_text(
            f"{HEAD}first_day = last_day = 0\n\n# CELL {'*' * 20}\n\n"
            f'result = spark.sql(f"select {DAYS}, {n} n")\n'
        )
        assert cli("run", "gold/scores", "--to", A, "-m", module)[0] == 0
    assert "Attempt 2" in cli("history", "scores", A, "-m", module)[1]
    assert cli("restore", "scores", A, "--attempt", 1, "-m", module)[0] == 0
    assert shop.table("scores")["n"].to_list() == [1]
    assert "100% succeeded" in cli("status", "scores", "-m", module)[1]
    assert "gold__scores, sales" in cli("status", "nothing", "-m", module)[2]


def test_definitions_that_do_not_load_stop_the_command(shop, cli, module):
    (shop.folder / f"{module}.py").write_text("1 / 0")
    shop.sell(A, 1)
    code, _, err = cli("run", "--to", A, "-m", module)
    assert code == 1
    assert "do not load. ZeroDivisionError" in err
