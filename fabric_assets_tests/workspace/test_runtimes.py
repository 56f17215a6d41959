"""A notebook gets its runtime and its libraries, and none of them enters the user's Python."""

import importlib.util
import os
import subprocess
import sys
import zipfile

import pytest

from fabric_assets.engines.local import downloads
from fabric_assets.errors import FabricAssetsError, SettingsError
from fabric_assets_tests.pipeline.test_stored_formats import release
from fabric_assets_tests.support.team import PYTHON
from fabric_assets_tests.support.workspaces import logical_id

ATTACHED = {
    "dependencies": {"environment": {"environmentId": logical_id("Libs")}}
}


def wheel(folder, version):
    """Of the package `own_rates`, whose RATE is its version."""
    folder.mkdir(parents=True, exist_ok=True)
    about = f"own_rates-{version}.dist-info"
    with zipfile.ZipFile(
        folder / f"own_rates-{version}-py3-none-any.whl", "w"
    ) as file:
        for name, text in {
            "own_rates.py": f"RATE = {version}",
            f"{about}/METADATA": f"Metadata-Version: 2.1\nName: own-rates\nVersion: {version}\n",
            f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{about}/RECORD": "",
        }.items():
            file.writestr(zipfile.ZipInfo(name), text)


def test_plan_says_which_runtime_each_notebook_gets_and_why(team):
    team.workspace.item(
        "Environment",
        "Libs",
        {"Setting/Sparkcompute.yml": "runtime_version: 2.0"},
    )
    team.workspace.notebook("Attached", "x = 1", **ATTACHED)
    team.workspace.notebook("Plain", "x = 1")
    assert (
        "Runtime 2.0, because it is Fabric's default: Plain"
        in team.command("plan").said
    )
    team.configure(runtime=1.3)
    said = team.command("plan").said
    assert "Runtime 1.3, because `runtime` says so: Plain" in said
    assert "Runtime 2.0, because the Environment Libs has 2.0: Attached" in said


def test_runtime_1_3_has_its_own_spark_and_delta(evaluate, workspace):
    listagg = "rows('select listagg(v) from gold.dbo.t')"
    start = "frame((1, 'a')).write.mode('overwrite').saveAsTable('gold.dbo.t')"
    workspace.configure(runtime="1.3")
    merge = "DeltaTable.forName(spark, 'gold.dbo.t').merge(frame((2, 'b')).alias('s'), 'false').whenNotMatchedInsertAll().execute()"
    view = "%%sql\ncreate view v as select * from gold.dbo.t"
    udf = "spark.table('v').select(F.udf(lambda v: v * 2)('v')).sort(F.lit(1)).count()"
    assert evaluate(start, merge, view, f"[spark.version, {udf}]") == [
        "3.5.5",
        2,
    ]
    with pytest.raises(FabricAssetsError, match=r"UNRESOLVED_ROUTINE.*listagg"):
        evaluate(listagg)
    workspace.configure()
    assert evaluate(start, listagg) == [["a"]]


def test_each_notebook_has_its_own_libraries(
    workspace, onelake, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    wheel(
        workspace.item("Environment", "Libs", {}) / "Libraries/CustomLibraries",
        1,
    )
    wheel(onelake.path / "Bronze/Files", 2)
    rate = "import own_rates\nnotebookutils.notebook.exit(own_rates.RATE)"
    install = "!pip install -q /lakehouse/default/Files/own_rates-2-py3-none-any.whl polars"
    assert (
        onelake.run(workspace.notebook("A", rate, **PYTHON, **ATTACHED)) == "1"
    )
    assert onelake.run(workspace.notebook("B", install, rate, **PYTHON)) == "2"
    with pytest.raises(
        FabricAssetsError, match=r"ModuleNotFoundError.*libraries"
    ):
        onelake.run(workspace.notebook("C", rate, **PYTHON))
    assert importlib.util.find_spec("own_rates") is None


def test_a_failed_download_says_what_to_do_and_leaves_nothing(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("UV_OFFLINE", "1")
    with pytest.raises(SettingsError, match="connect and run this again"):
        downloads.library_folder(
            ["no-such-package"], downloads.own_python(), print
        )
    assert list((tmp_path / "fabric-assets").iterdir()) == []


def test_a_folder_of_jars_that_lacks_one_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("DELTA_JARS", str(tmp_path))
    with pytest.raises(
        SettingsError, match=r"lacks delta-spark_2.12-3.2.1.jar"
    ):
        downloads.delta_jars("1.3", downloads.own_python(), print)


def test_a_onelake_of_format_3_opens_whole_and_takes_a_merge(spark, team):
    old_code = """
        %%sql
        create table t (id int, v string, at timestamp_ntz) partitioned by (v) tblproperties (delta.enableChangeDataFeed = true);
        alter table t add constraint positive check (id > 0);
        insert into t values (1, 'é/a', null), (2, null, null);
        update t set id = 3 where id = 2;
        create view v as select sum(id) n from t;
        create materialized lake view m as select count(*) n from t
    """
    team.workspace.configure()
    team.workspace.notebook("Old", old_code)
    old = {**os.environ, "PYTHONPATH": str(release(team, "f74b904"))}
    line = [
        sys.executable,
        "-m",
        "fabric_assets",
        "run",
        "ws",
        "--notebook",
        "Old",
    ]
    subprocess.run(line, env=old, capture_output=True, check=True)

    new_code = """
        spark.sql("merge into t using (select 4 id, 'b' v, null at) s on t.id = s.id when not matched then insert *")
        spark.sql("refresh materialized lake view m")
        assert [spark.table(name).first().n for name in "vm"] == [8, 3]
        assert spark.sql("describe history t").count() == 5
        assert spark.sql("select sum(id) from t version as of 2").first()[0] == 3
        assert spark.table("t").where("v = 'é/a'").count() == 1
    """
    broken = "spark.sql(\"insert into t values (-1, 'a', null)\")"
    with pytest.raises(
        FabricAssetsError, match=r"New, cell 2: .*constraint positive"
    ):
        team.onelake.run(team.workspace.notebook("New", new_code, broken))
