import subprocess
import sys

from dagster_cloud_cli.config.models import load_dagster_cloud_yaml

from fabric_assets.cli.project import SHIPPED_CONFIG
from fabric_assets_tests.support.shop import ROOT


def test_dagsters_own_tools_accept_the_deployment_files():
    [location] = load_dagster_cloud_yaml(
        (ROOT / "dagster_cloud.yaml").read_text()
    ).locations
    assert location.code_source.module_name == "fabric_assets.definitions"
    validate = [
        "-m",
        "dagster",
        "definitions",
        "validate",
        "-w",
        ROOT / "workspace.yaml",
    ]
    assert (
        subprocess.run([sys.executable, *validate], check=False).returncode == 0
    )


def test_the_checkouts_dagster_yaml_is_the_one_that_ships():
    assert (ROOT / "dagster.yaml").read_text() == SHIPPED_CONFIG.read_text()
