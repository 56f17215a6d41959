"""The manual's example in a real `dg` project, with the built wheel."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from fabric_assets_tests.components.project import SIGNED_IN, Project
from fabric_assets_tests.support.shop import ROOT

DAY = "2026-03-01"
COMPONENTS = (
    "SalesFeedComponent",
    "NotebookComponent",
    "FabricWorkspaceComponent",
)


@pytest.mark.slow
def test_yaml_alone_runs_a_pipeline_a_feed_and_an_audited_notebook(
    tmp_path, fabric
):
    site = tmp_path / "site"
    home = tmp_path / "home"
    tools = Path(sys.executable).parent
    project = Project(tmp_path / "my_project")
    home.mkdir()
    (home / "dagster.yaml").write_text("telemetry:\n  enabled: false\n")
    (home / "dg.toml").write_text("[cli.telemetry]\nenabled = false\n")
    env = {
        **os.environ,
        "PATH": os.pathsep.join([str(tools), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(site), str(project.root / "src")]),
        "DAGSTER_HOME": str(home),
        "DG_CLI_CONFIG": str(home / "dg.toml"),
        "DAGSTER_DG_UPDATE_CHECK_ENABLED": "0",
    }

    def run(*command, cwd=project.root):
        done = subprocess.run(
            command, cwd=cwd, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "-o",
        tmp_path,
        ROOT,
        cwd=home,
    )
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    # The fake credential.
    (site / "fabric_assets_tests").symlink_to(ROOT / "fabric_assets_tests")
    run("create-dagster", "project", "my_project", "--no-uv-sync", cwd=tmp_path)

    listed = run(
        "dg", "list", "components", "--package", "fabric_assets", "--json"
    )
    for name in COMPONENTS:
        assert f"fabric_assets.{name}" in listed
        run(
            "dg",
            "scaffold",
            "defs",
            f"fabric_assets.{name}",
            f"new_{name.lower()}",
        )

    names = {
        "workspace": "Retail Data",
        "lakehouse": "Sales",
        **fabric.addresses,
    }
    env |= {f"FABRIC_{name.upper()}": value for name, value in names.items()}
    pipeline = fabric.add("DataPipeline", "Load exports")
    export = fabric.folder / f"Files/eu/{DAY}.csv"
    export.parent.mkdir(parents=True)
    export.write_text(
        f"order_date,customer,amount\n{DAY},ana,30\n{DAY},rui,10\n{DAY},ana,10\n"
    )
    project.write_example()
    for scaffolded in project.package.glob("defs/new_*/defs.yaml"):
        text = scaffolded.read_text()  # none may reach for a real credential
        scaffolded.write_text(text.replace("attributes:\n", SIGNED_IN))
    run("dg", "utils", "refresh-defs-state")
    fabric.calls.clear()
    run("dg", "check", "yaml")
    run("dg", "check", "defs")
    assert fabric.calls == []

    # It has no input.
    shutil.rmtree(project.package / "defs/new_salesfeedcomponent")
    run("dg", "launch", "--assets", "*", "--partition", DAY)
    [loaded] = [job for job in fabric.jobs if job.item_id == pipeline]
    assert loaded.parameters == {"region": "eu", "day": DAY}
    read = fabric.resource().read_table
    assert read("eu_aggregated_sales").select(
        "total_amount", "orders"
    ).collect().rows() == [(50, 3)]
    scores = (
        read("scores").select("customer", "score").sort("customer").collect()
    )
    assert scores.rows() == [("ana", 100), ("rui", 25)]
    assert read("new_notebookcomponent").collect()["value"].to_list() == [1]
