import gc
import os
import shutil
import sys
from contextlib import closing
from pathlib import Path

import pytest

os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
gc.set_threshold(50_000)  # as the command line does
_FOR_TESTS = ("SALES_CORPUS_DIR", "FABRIC_API_SPEC_DIR")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that waits for Java is slow."""
    for item in items:
        if "java" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _migrations_are_read_once():
    """Else each of Dagster's instances compiles all its database migrations, three times."""
    from alembic.script import ScriptDirectory

    read = ScriptDirectory.from_config
    scripts = {}

    def from_config(config):
        return scripts.setdefault(
            config.get_main_option("script_location"), read(config)
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ScriptDirectory, "from_config", from_config)
        yield


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    """No test sees the developer's settings, `.env` or Dagster home."""
    ours = ("SALES_", "FABRIC_", "ALERT_", "AZURE_", "LOCAL_", "DAGSTER_HOME")
    for name in list(os.environ):
        if name.startswith(ours) and name not in _FOR_TESTS:
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


# For a few rows, compiling a query takes longer than running it.
NEEDS_SPARK = 'Apache Spark needs Java on PATH, and -m ""'
LACKED_SPARK = pytest.StashKey[bool]()
QUICK_SPARK = {
    "spark.sql.codegen.wholeStage": "false",
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
}


@pytest.fixture(scope="session")
def java(pytestconfig):
    if not shutil.which("java") or _is_quick(pytestconfig):
        pytest.skip(NEEDS_SPARK)


@pytest.fixture(scope="session")
def spark(java):
    """For a test whose notebooks or SQL run on Apache Spark, in the product's own child process."""


@pytest.fixture(autouse=True)
def _spark_for_tests(monkeypatch, pytestconfig, request):
    """Tunes Apache Spark for few rows, or skips the test at the point where it starts one.

    Whether a case needs Apache Spark may show only as it runs.
    """
    from fabric_assets.engines.local import jvm

    prepare = jvm.prepare
    has_java = shutil.which("java")

    def for_tests(properties):
        is_about_java = os.environ["PATH"] == "/nowhere"
        if not is_about_java and (not has_java or _is_quick(pytestconfig)):
            request.node.stash[LACKED_SPARK] = True
            pytest.skip(NEEDS_SPARK)
        config = prepare(properties)
        name = "spark.driver.extraJavaOptions"
        options = f"{config[name]} {QUICK_SPARK[name]}".replace(
            "-XX:+UseParallelGC", ""
        )
        return {**config, **QUICK_SPARK, name: options}

    monkeypatch.setattr(jvm, "prepare", for_tests)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Dagster takes a skip inside a step for a failure, so the skip is raised again here."""
    try:
        return (yield)
    finally:
        if item.stash.get(LACKED_SPARK, False):
            pytest.skip(NEEDS_SPARK)


def _is_quick(config):
    return config.option.markexpr == "not slow"


@pytest.fixture(scope="session")
def corpus():
    if "SALES_CORPUS_DIR" not in os.environ:
        pytest.skip("SALES_CORPUS_DIR is not set")
    return Path(os.environ["SALES_CORPUS_DIR"])


@pytest.fixture
def shop(tmp_path):
    from fabric_assets_tests.support.shop import Shop

    with Shop(tmp_path) as found:
        yield found


@pytest.fixture
def fake_shop(tmp_path, request):
    """A feed whose writer needs no JVM."""
    from fabric_assets_tests.support import fake_spark
    from fabric_assets_tests.support.shop import Shop

    if fake_spark.IS_REAL:
        request.getfixturevalue("spark")
    with Shop(tmp_path).scripted() as found:
        yield found


@pytest.fixture
def inbox():
    from fabric_assets_tests.support.inbox import Inbox

    with closing(Inbox()) as found:
        yield found


@pytest.fixture
def tick(shop):
    """Evaluates a sensor, keeping its cursor, and returns the runs that it asks for."""
    import dagster as dg

    cursors = {}

    def evaluate(name):
        definitions = shop.definitions
        with dg.build_sensor_context(
            shop.instance,
            cursors.get(name),
            definitions=definitions,
            resources=definitions.resources,
        ) as context:
            evaluate.last = definitions.resolve_sensor_def(name).evaluate_tick(
                context
            )
        cursors[name] = evaluate.last.cursor
        return evaluate.last.run_requests

    return evaluate


@pytest.fixture
def cli(shop, monkeypatch, capsys):
    """Runs a command, and returns its exit code and what it printed to each stream."""
    from fabric_assets.cli import main

    def run(*arguments, **env):
        with monkeypatch.context() as patch:
            for name, value in (shop.env | env).items():
                patch.setenv(name, value)
            if shop.spark:
                patch.setattr(
                    "fabric_assets.api.spark_resource", lambda _: shop.spark
                )
            patch.setattr(sys, "argv", ["fabric-assets", *map(str, arguments)])
            capsys.readouterr()
            with pytest.raises(SystemExit) as stopped:
                main()
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def pool(tmp_path_factory, java):
    from fabric_assets_tests.support.standin.pool import Pool

    with closing(Pool(tmp_path_factory.mktemp("fabric"))) as found:
        yield found


@pytest.fixture(scope="session")
def spec():
    from fabric_assets_tests.support.standin.spec import Spec

    folder = os.environ.get("FABRIC_API_SPEC_DIR")
    return folder and Spec(folder)


@pytest.fixture
def fabric(pool, spec):
    from fabric_assets_tests.support.standin.api import Fabric

    with closing(Fabric(pool, spec)) as found:
        yield found
    assert found.violations == []


@pytest.fixture
def fabric_shop(tmp_path, fabric):
    """A feed whose lakehouse and Spark are the stand-in's."""
    from fabric_assets_tests.support.shop import Shop

    with Shop(tmp_path, fabric.folder, fabric.resource()) as found:
        found.set(
            **{f"fabric_{name}": url for name, url in fabric.addresses.items()}
        )
        yield found
