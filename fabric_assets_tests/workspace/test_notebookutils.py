"""`notebookutils` is as Fabric documents it, and notebooks are kept apart."""

import json
from urllib.parse import quote_plus

import pytest

from fabric_assets.errors import FabricAssetsError
from fabric_assets_tests.support.team import PYTHON


@pytest.fixture
def python(workspace, onelake):
    """The value of the last of these cells of a Python notebook, through JSON."""

    def value(*cells, **options):
        leave = f"notebookutils.notebook.exit(json.dumps({cells[-1]}))"
        start = "import json, os, sys\nfs = notebookutils.fs"
        notebook = workspace.notebook(
            "Mine", start, *cells[:-1], leave, **PYTHON, **options
        )
        return json.loads(onelake.run(notebook))

    return value


@pytest.mark.parametrize(
    "code",
    ["fs.rm({folder}, True)", "fs.rm('file:' + {file})", "fs.put({file}, '', True)", "fs.mv({file}, 'x')", "fs.put('x', ''); fs.cp('x', {file})"],
)  # fmt: skip
def test_the_users_own_files_are_not_changed(python, tmp_path, code):
    (file := tmp_path / "own/thesis.txt").parent.mkdir()
    file.write_text("mine")
    with pytest.raises(FabricAssetsError, match="on your own disk"):
        python(
            code.format(folder=repr(str(file.parent)), file=repr(str(file))),
            "0",
        )
    assert file.read_text() == "mine"


def test_what_a_notebook_puts_on_the_disk_is_its_own_and_goes_with_it(
    python, tmp_path
):
    file = repr(str(tmp_path / "new/a.txt"))
    cells = (
        f"fs.put({file}, 'a'); fs.put({file}, 'b', True)",
        f"open({file}).read()",
    )
    assert python(*cells) == "b"
    assert not (tmp_path / "new").exists()


def test_a_notebook_gets_nothing_of_the_one_before(python, onelake):
    for lakehouse, rate in (("Bronze", 2), ("Gold", 3)):
        onelake.put_file(f"{lakehouse}/Files/config.py", f"RATE = {rate}")
    look = """
        import builtins, logging, pandas
        seen = [hasattr(builtins, "mine"), os.environ.get("MINE"), len(logging.root.handlers), pandas.options.display.max_rows]
        builtins.mine, os.environ["MINE"], pandas.options.display.max_rows = 1, "1", 3
        logging.basicConfig()
        sys.path.insert(0, "/lakehouse/default/Files")
        import config
    """
    rate, seen = python(look, "[config.RATE, seen]")
    assert rate == 2
    assert python(look, "[config.RATE, seen]", lakehouse="Gold") == [3, seen]


def test_a_notebook_gets_none_of_hadoops_settings_from_the_one_before(evaluate):
    settings = "sc._jsc.hadoopConfiguration()"
    assert (
        evaluate(f"{settings}.set('mine', '1')", f"{settings}.get('mine')")
        == "1"
    )
    assert evaluate(f"{settings}.get('mine')") is None


@pytest.mark.parametrize("secret", ["Zq81xKfT0pLm3vWc7RbN+u5/Yh==", "k3y" * 300, "first-line-of-key\nsecond-line-of-key"], ids=["quoted", "long", "lines"])  # fmt: skip
def test_no_part_of_a_secret_is_in_an_error(python, monkeypatch, secret):
    monkeypatch.setenv("SECRET_KEY", secret)
    code = """
        from urllib.parse import quote_plus
        key = notebookutils.credentials.getSecret("vault", "key")
        raise ValueError(f"{quote_plus(key)} {key[:15]}... {key}")
    """
    with pytest.raises(FabricAssetsError) as raised:
        python(code, "0")
    said = f"{raised.value} {raised.value.detail}"
    assert "[REDACTED]" in said
    assert [part for part in (secret[:12], secret[-12:], quote_plus(secret)[-12:]) if part in said] == []  # fmt: skip


def test_variables_come_from_the_chosen_set_and_need_their_exact_reference(
    python, workspace
):
    defaults = {
        "variables": [{"name": "a", "value": 1}, {"name": "b", "value": 2}]
    }
    prod = {"name": "prod", "variableOverrides": [{"name": "b", "value": 9}]}
    workspace.item(
        "VariableLibrary",
        "Lib",
        {"variables.json": defaults, "valueSets/p.json": prod},
    )
    workspace.configure(local={"value_set": "prod"})
    get = "notebookutils.variableLibrary.get"
    assert python(f"[{get}('$(/**/Lib/a)'), {get}('$(/**/Lib/b)')]") == [1, 9]
    for reference, words in (
        ("$(/**/lib/a)", "case of its name"),
        ("$(Lib/a)", "not of the form"),
    ):
        with pytest.raises(FabricAssetsError, match=words):
            python(f"{get}({reference!r})")


def test_a_dag_with_a_name_twice_is_invalid(python):
    with pytest.raises(FabricAssetsError, match="Two activities are named a"):
        python(
            "notebookutils.notebook.validateDAG({'activities': [{'name': 'a'}] * 2})"
        )


def test_a_child_knows_its_root_and_stops_at_its_time_limit(
    python, workspace, onelake
):
    leave = "notebookutils.notebook.exit(notebookutils.runtime.context['rootNotebookName'])"
    workspace.notebook("Child", leave, **PYTHON)
    slow = (
        "import time; time.sleep(1.5)",
        "open('/lakehouse/default/Files/late', 'w')",
    )
    workspace.notebook("Slow", *slow, **PYTHON)
    assert python("notebookutils.notebook.run('Child')") == "Mine"
    with pytest.raises(FabricAssetsError, match="time limit of 1 s"):
        python("notebookutils.notebook.run('Slow', 1)")
    assert not (onelake.path / "Bronze/Files/late").exists()


def test_mounts_and_tables_are_listed(python, onelake):
    onelake.put_table("gold.t", {"n": [1]})
    tables = (
        "[table.name for table in notebookutils.lakehouse.listTables('Gold')]"
    )
    assert python(f"[[mount.mountPoint for mount in fs.mounts()], {tables}]") == [["/default"], ["t"]]  # fmt: skip


def test_only_a_python_notebooks_move_makes_the_folder(evaluate, python):
    move = "notebookutils.fs.put('{0}/a', ''); notebookutils.fs.mv('{0}/a', '{0}/new/a')"
    with pytest.raises(FabricAssetsError, match="create_path"):
        evaluate(move.format("Files"), "0")
    assert python(move.format("/lakehouse/default/Files/p"), "1") == 1
