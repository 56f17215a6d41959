import pytest

from fabric_assets_tests.support.team import Team


@pytest.fixture
def team(tmp_path):
    return Team(tmp_path)


@pytest.fixture
def run(team):
    """Runs these activities as the pipeline P, and gives its result even if it failed."""

    def run_pipeline(*activities, variables=None, at=None, **parameters):
        folder = team.workspace.pipeline(
            "P", *activities, variables=variables, **parameters
        )
        return team.onelake.run_pipeline(folder, at=at, raise_on_error=False)

    return run_pipeline
