import pytest

from fabric_assets.engines.fabric.deployment import deploy
from fabric_assets.notebook_source.notebook import Notebook
from fabric_assets.steps.dataset import range_tags
from fabric_assets_tests.components.project import SCORES, STAND_IN, parents
from fabric_assets_tests.support.shop import failure
from fabric_assets_tests.support.standin.jobs import Job

pytestmark = pytest.mark.fabric


def declare(project, *items, folder="all", **attributes):
    project.declare(
        folder,
        "FabricWorkspaceComponent",
        resource=STAND_IN,
        items=list(items),
        **attributes,
    )
    project.refresh()


def run(project, **options):
    job = project.load().resolve_implicit_global_asset_job_def()
    return job.execute_in_process(raise_on_error=False, **options)


def test_the_manuals_yaml_loads_without_a_request(
    project, workspace, monkeypatch
):
    workspace.add("DataPipeline", "Load exports")
    workspace.add("Dataflow", "Tidy")
    for name in ("Copy orders", "Copy stock", "Copy stock old"):
        workspace.add("CopyJob", name)
    project.write_example()
    project.copy_from_manual("defs/nightly/defs.yaml")
    monkeypatch.setenv("DAGSTER_IS_DEV_CLI", "1")  # as under every `dg` command
    assert "Run `dg utils refresh-defs-state`" in project.refusal()
    assert workspace.calls == []

    project.refresh()
    workspace.calls.clear()
    assert parents(project.load()) == {
        "load_exports": [],
        "retail/raw_sales": ["load_exports"],
        "retail/aggregated_sales": ["retail/raw_sales"],
        "retail/job_status": ["retail/aggregated_sales"],
        "scores": ["retail/raw_sales"],
        "CopyJob/copy_orders": [],
        "CopyJob/copy_stock": [],
        "Dataflow/tidy": ["CopyJob/copy_orders", "CopyJob/copy_stock"],
    }
    assert workspace.calls == []

    monkeypatch.setenv("FABRIC_WORKSPACE", "Another")
    assert "'Another' are not known yet" in project.refusal()


def test_any_name_gives_a_key_and_only_the_users_runnable_items_are_selected(
    project, workspace, tmp_path
):
    for name in (
        "Load São João [EU]",
        "Import",
        "Config",
        "2026",
        "売上",
        "在庫",
    ):
        workspace.add("DataPipeline", name)
    workspace.add("Report", "Sales")
    (tmp_path / "scores.ipynb").write_text(SCORES)
    deploy(
        workspace.resource().connect().workspace,
        Notebook.load(tmp_path / "scores.ipynb"),
    )
    declare(
        project,
        {},
        {"name": "load * [eu]", "deps": ["a/b"], "after": ["import"]},
    )
    found = parents(project.load())
    assert len(found) == 6
    assert found["load_sao_joao_eu"] == ["a/b", "import_item"]
    assert {"import_item", "config_item", "2026"} < found.keys()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (
            {"name": "Laod"},
            "'Laod' matches no runnable item of the workspace. Did you mean 'Load'?",
        ),
        ({"name": "Load", "type": "CopyJob"}, "'Load' matches no CopyJob"),
        (
            {"name": "Load", "after": ["Tidy"]},
            "'Tidy' matches no item that this component selects",
        ),
        (
            {"name": "L*", "exclude": ["Lod"]},
            "'Lod' matches no item that 'L*' selects",
        ),
        (
            {"name": "Copy", "day_parameter": "day"},
            "no parameters for the CopyJob 'Copy'",
        ),
        ({"name": "Tidy"}, "both have the key tidy"),
        (
            {
                "name": "Load",
                "day_parameter": "day",
                "parameters": {"Day": "x"},
            },
            "gets the day",
        ),
    ],
)
def test_a_mistake_in_the_selection_is_named(
    project, workspace, entry, message
):
    for kind, name in (
        ("DataPipeline", "Load"),
        ("DataPipeline", "Tidy"),
        ("Dataflow", "Tidy"),
    ):
        workspace.add(kind, name)
    workspace.add("CopyJob", "Copy")
    declare(project, entry)
    assert message in project.refusal()


def test_each_day_of_a_range_runs_with_its_parameters(project, workspace):
    workspace.add("DataPipeline", "Load")
    declare(
        project,
        {"parameters": {"version": "1.10", "region": "any"}},
        {
            "name": "Load",
            "day_parameter": "day",
            "parameters": {"region": "eu"},
        },
    )
    days = ["2026-03-01", "2026-03-02"]
    assert run(project, tags=range_tags(days)).success
    assert [job.parameters for job in workspace.jobs] == [
        {"version": "1.10", "region": "eu", "day": day} for day in days
    ]


def test_a_failed_item_is_red_and_stops_those_after_it(project, workspace):
    workspace.add("DataPipeline", "Load")
    workspace.add("DataPipeline", "Tidy")
    declare(project, {"name": "Load"}, {"name": "Tidy", "after": ["Load"]})
    workspace.next_jobs.append(Job(ends_as="Failed"))
    result = run(project)
    assert "failed" in failure(result)
    assert result.get_asset_materialization_events() == []
    assert len(workspace.jobs) == 1
