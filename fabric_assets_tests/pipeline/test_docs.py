"""The manual's links lead somewhere, and its examples run.

The components' tests run the examples of existing-project.md.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import dagster as dg
import polars as pl
import pytest
import yaml

from fabric_assets import spark_resource
from fabric_assets.checks.rules import _Written
from fabric_assets.project.settings import (
    LocalConfig,
    NotebookConfig,
    PipelineConfig,
    WorkspaceConfig,
)
from fabric_assets_tests.support.shop import ROOT, checks, failure
from fabric_assets_tests.support.workspaces import Workspace

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
]
DAY = "2026-03-01"


def blocks(page, language):
    return re.findall(
        rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text()
    )


def defined_by(*code):
    scope = {"__name__": "example"}
    exec(
        compile("\n".join(code), "example.py", "exec", dont_inherit=True), scope
    )
    return scope


@pytest.fixture
def in_checkout(monkeypatch, tmp_path):
    def enter(shop):
        shutil.copytree(ROOT / "examples", tmp_path / "examples")
        for name, value in shop.env.items():
            monkeypatch.setenv(name, value)

    return enter


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        is_page = target.suffix == ".md" and target.exists()
        titles = (
            re.findall(r"(?m)^#+ (.*)", target.read_text()) if is_page else []
        )
        anchors = [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
            for title in titles
        ]
        if not target.exists() or (anchor and anchor not in anchors):
            broken.append(link)
    assert broken == []


def test_no_python_example_is_left_out_of_these_tests():
    counts = {page.name: len(blocks(page, "python")) for page in PAGES}
    del counts["existing-project.md"]
    assert {name: count for name, count in counts.items() if count} == {
        "your-exports.md": 1,
        "notebooks.md": 1,
        "local-onelake.md": 1,
        "pipelines.md": 1,
        "workspace-settings.md": 1,
        "fabric-reference.md": 2,
    }


def test_each_launchpad_example_is_valid(fake_shop):
    others = (
        "existing-project",
        "workspace",
        "local-onelake",
        "pipelines",
        "lineage",
        "tutorial",
    )
    pages = [page for page in PAGES if not page.name.startswith(others)]
    configs = [
        yaml.safe_load(block)
        for page in pages
        for block in blocks(page, "yaml")
    ]
    job = fake_shop.definitions.resolve_job_def("sales_job")
    assert [
        bool(dg.validate_run_config(job, config)) for config in configs
    ] == [
        True,
        True,
    ]


@pytest.mark.slow
def test_the_notebook_example_publishes_scores(shop, in_checkout):
    page = "docs/notebooks.md"
    shop.write(
        f"{DAY}.csv",
        f"order_date,customer,amount\n{DAY},ana,40\n{DAY},rui,10\n",
    )
    assert shop.scripted(fake=True).run(DAY).success
    in_checkout(shop)
    scores = defined_by(*blocks(page, "python"))["scores"]
    spark = spark_resource()
    dg.materialize(
        [scores],
        instance=shop.instance,
        resources={"spark": spark},
        partition_key=DAY,
    )
    assert sorted(spark.read_table("scores").collect()["score"]) == [25, 100]


@pytest.mark.slow
def test_the_page_on_your_own_exports(shop, cli, in_checkout):
    page = "docs/your-exports.md"
    day = "2026-01-05"
    file = shop.write(f"{day}.csv", *blocks(page, "csv"))
    given = (line.split("=") for line in blocks(page, "sh")[0].splitlines())
    shop.set(
        **{
            name.lower(): value
            for name, value in given
            if name != "SALES_INPUT"
        }
    )
    for command in (["preview", file], ["run", "--from", day, "--to", day]):
        code, printed, _ = cli(*command)
        assert code == 0, printed
        assert "1212.50" in printed, printed
    tables = pl.SQLContext(aggregated_sales=shop.table("aggregated_sales"))
    assert tables.execute(*blocks(page, "sql")).collect().row(0)[1:] == (
        Decimal("1212.5"),
        2,
    )

    in_checkout(shop)
    file.write_text(file.read_text().replace("1.200", "12.000"))
    job = defined_by(*blocks(page, "python"))["defs"].resolve_job_def(
        "sales_job"
    )
    result = job.execute_in_process(
        instance=shop.instance, partition_key=day, raise_on_error=False
    )
    assert "10000" in failure(result)
    assert checks(result)["raw_sales", day].passed is False


@pytest.mark.fabric
def test_the_fabric_reference_runs_a_notebook_and_a_pipeline(
    fabric_shop, fabric
):
    cell = {
        "cell_type": "code",
        "source": "day = ''",
        "metadata": {"tags": ["parameters"]},
    }
    fabric.add(
        "Notebook",
        "Score customers",
        json.dumps({"cells": [cell], "metadata": {}}),
    )
    fabric.add(
        "DataPipeline",
        "Fetch exports",
        work=lambda _: None,
        parameters=["region"],
    )
    scope = defined_by(*blocks("docs/fabric-reference.md", "python"))
    for asset, day in ((scope["scores"], DAY), (scope["exports"], None)):
        resources = {"spark": fabric_shop.spark}
        instance = fabric_shop.instance
        dg.materialize(
            [asset], instance=instance, resources=resources, partition_key=day
        )
    assert [job.parameters for job in fabric.jobs] == [
        {"day": DAY},
        {"region": "south"},
    ]


def test_the_workspace_pages_examples_load(shop, in_checkout):
    in_checkout(shop)
    definitions = defined_by(*blocks("docs/workspace-settings.md", "python"))[
        "defs"
    ]
    assert len(definitions.resolve_all_asset_keys()) == 6
    names = ("workspace", "local-onelake", "pipelines", "lineage", "tutorial")
    pages = [page for page in PAGES if page.name.startswith(names)]
    shown = [
        yaml.safe_load(block)
        for page in pages
        for block in blocks(page, "yaml")
    ]
    assert len(list(map(WorkspaceConfig.model_validate, shown))) > len(pages)


def test_the_reference_has_every_setting_of_a_workspace():
    page = (ROOT / "docs/workspace-settings.md").read_text()
    first_cells = re.findall(r"(?m)^\| (`.*?) \|", page)
    described = set(re.findall(r"`(\w+)`", " ".join(first_cells)))
    sections = {"notebooks", "checks", "local"}
    models = (
        WorkspaceConfig,
        PipelineConfig,
        NotebookConfig,
        LocalConfig,
        _Written,
    )
    fields = {
        field.alias or name
        for model in models
        for name, field in model.model_fields.items()
    }
    assert described == fields - sections


def without_seconds(line):
    """A line's words, but for the seconds that a notebook took."""
    return re.sub(r"(?<=succeeded) +\d+\.\d\b", "", line).split()


def replay(transcript, folder):
    """Runs each `$` line, and holds what it prints to the lines below it. `...` is any text."""
    env = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    env |= {"GIT_CONFIG_GLOBAL": str(folder / "gitconfig")}
    (folder / "gitconfig").write_text(
        "[user]\nname = Test\nemail = test@example.org\n"
    )
    for command, shown in re.findall(
        r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", transcript
    ):
        command = command.replace("python3 start.py", "fabric-assets")
        done = subprocess.run(
            command,
            shell=True,
            cwd=folder,
            env=env,
            capture_output=True,
            text=True,
            check=False,
        )
        printed = list(
            map(without_seconds, (done.stdout + done.stderr).splitlines())
        )
        for line in shown.splitlines():
            assert line in ("", "...") or without_seconds(line) in printed, (
                command,
                done,
            )
        assert done.returncode == ("failed" in shown), (command, done)


def test_the_readme_shows_what_its_commands_print(spark, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    workspace, sales = blocks("README.md", "console")
    replay(workspace + sales, tmp_path)


def test_the_tutorial_shows_what_its_commands_print(spark, tmp_path):
    page = "docs/tutorial.md"
    shutil.copytree(ROOT / "examples/medallion", tmp_path / "shop")
    git_commands = [
        line
        for line in blocks(page, "sh")[1].splitlines()
        if line.startswith("git")
    ]
    replay("".join(f"$ {command}\n" for command in git_commands), tmp_path)
    plan, run, sql, *later = blocks(page, "console")
    replay(plan + run + sql, tmp_path)
    (tmp_path / "shop/fabric-assets.yaml").write_text(blocks(page, "yaml")[0])
    replay("".join(later), tmp_path)


def test_the_example_of_a_notebooks_test_passes(spark, onelake, tmp_path):
    workspace = Workspace(tmp_path / "workspace")
    code = "spark.table('bronze.orders').distinct().write.saveAsTable('orders')"
    workspace.notebook(
        "Silver", code, lakehouse="Silver", parameters="day = ''"
    )
    defined_by(*blocks("docs/local-onelake.md", "python"))["test_silver"](
        onelake
    )
    assert onelake.read_table("silver.orders").collect().rows() == [(1,)]


def test_the_example_of_a_pipelines_test_passes(onelake, shop, in_checkout):
    in_checkout(shop)
    defined_by(*blocks("docs/pipelines.md", "python"))["test_nightly"](onelake)
    assert onelake.read_table("shop.revenue").collect().height == 2
