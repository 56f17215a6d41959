"""The product's definitions on the stand-in, for a real Dagster process."""

import os

from fabric_assets import build_definitions
from fabric_assets_tests.support.standin.client import StandInResource

defs = build_definitions(
    spark=StandInResource(
        workspace="Retail Data",
        lakehouse="Sales",
        api_url=os.environ["FABRIC_API_URL"],
        onelake_url=os.environ["FABRIC_ONELAKE_URL"],
        real_pause=0.2,
    )
)
