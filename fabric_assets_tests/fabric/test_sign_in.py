"""Which tenant a sign-in is for."""

import json

import pytest
from azure.identity import AzureCliCredential

from fabric_assets import FabricSparkResource
from fabric_assets.engines.fabric.transport import API_SCOPE
from fabric_assets.errors import AccessError
from fabric_assets_tests.support.standin.api import Fault


def test_the_tenant_variable_counts_after_az_login(monkeypatch, tmp_path):
    reply = json.dumps({"accessToken": "token", "expires_on": 2**32})
    az = tmp_path / "az"
    az.write_text(
        f"#!/bin/sh\necho \"$@\" > '{tmp_path}/asked'\necho '{reply}'\n"
    )
    az.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("AZURE_TENANT_ID", "contoso.example")
    # The whole chain would also look for a managed identity, over the network.
    monkeypatch.setattr(
        "azure.identity.DefaultAzureCredential", AzureCliCredential
    )
    FabricSparkResource(
        workspace="w", lakehouse="l"
    ).make_credential().get_token(API_SCOPE)
    assert "--tenant contoso.example" in (tmp_path / "asked").read_text()


@pytest.mark.fabric
def test_a_refused_sign_in_suggests_another_tenant(fabric):
    fabric.faults["workspaces"] = [Fault(401), Fault(401)]
    with pytest.raises(AccessError, match="az login --tenant"):
        fabric.resource().open_lakehouse()
