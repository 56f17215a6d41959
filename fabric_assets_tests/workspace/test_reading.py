"""What the manifest makes of a notebook's code, without running it."""

import random
from pathlib import Path

import pytest

from fabric_assets.project.manifest import Manifest
from fabric_assets.project.reader import read_manifest
from fabric_assets.project.settings import Project
from fabric_assets_tests.support.workspaces import Workspace, activity, call

T = "/lakehouse/default/Tables"


def manifest_of(workspace, **attributes):
    return read_manifest(Project.load(workspace.path, attributes))


@pytest.fixture
def read(workspace):
    """The manifest's entry for a notebook of these cells."""

    def entry(*cells, settings=None, **options):
        workspace.notebook("N", *cells, **options)
        manifest = manifest_of(workspace, notebooks={"N": settings or {}})
        return manifest.notebook_at["N.Notebook"]

    return entry


def names(tables):
    return [str(table).removeprefix("bronze.") for table in tables]


@pytest.mark.parametrize(
    ("code", "writes"),
    [
        ("for n, c in {'a': {'to': 'x'}, 'b': {'to': 'y'}}.items():\n    df.write.saveAsTable(f'{n}_' + c['to'].upper())", ["a_x", "b_y"]),
        ("def save(d, name, layer='s'):\n    d.write.save('Tables/%s_%s' % (layer, name))\nsave(df, 'a')", ["s_a"]),
        ("class L:\n    def __init__(self, n):\n        self.n = n\n    def go(self):\n        df.writeTo(self.n).append()\nL('a').go()", ["a"]),
        ("if False:\n    df.write.saveAsTable('a')\nelif df.count():\n    df.write.saveAsTable('b')", ["b"]),
        ("p = notebookutils.lakehouse.get('Bronze')['properties']['abfsPath']\nDeltaTable.forPath(spark, p + '/Tables/A').merge(df, 'x').whenMatchedUpdateAll().execute()", ["a"]),
        ("pool.map(lambda n: spark.sql(f'insert into {n} select {x}'), ['a', 'b'])", ["a", "b"]),
        ("pl.read_csv('x').write_delta('/lakehouse/default/Tables/a')", ["a"]),
        ("df.write.saveAsTable('n')\nspark.sql('drop table a; alter table n rename to a')", ["a"]),
        ("for a in range(900):\n    for b in range(900):\n        rows.append(a)\ndf.write.saveAsTable('a')", ["a"]),
        ("df.write.save(format='delta', mode='overwrite', path='Tables/a')", ["a"]),
        ("def pick():\n    global t\n    t = 'b'\nt = 'a'\npick()\ndf.write.saveAsTable(t)", ["b"]),
        ("while more():\n    df.write.saveAsTable('a')", ["a"]),
        ("def save(row):\n    df.write.saveAsTable('a')\nrows.apply(save)", ["a"]),
        ("import threading\ndef save(n):\n    df.write.saveAsTable(n)\nthreading.Thread(target=save, args=['a']).start()", ["a"]),
        ("spark.table('a').createOrReplaceTempView('v')\nspark.sql('merge into v using s on v.i = s.i when matched then delete')", ["a"]),
        ("spark.sql(\"insert into identifier('a') select 1\")", ["a"]),
        ("notebookutils.fs.put('./builtin/a.json', '')", []),
        ("def never():\n    df.write.saveAsTable('a')", []),
    ],
)  # fmt: skip
def test_writes_are_found_in_the_code(read, code, writes):
    entry = read(code)
    assert names(entry.reading.writes) == writes
    assert entry.unresolved == ()


@pytest.mark.parametrize(
    ("code", "reads"),
    [
        ("%%sql\nselect * from order", ["order"]),
        ("%%sql\nselect r'\\' from a join b on x = ''", ["a", "b"]),
        ("%%sql\ncreate table x shallow clone a", ["a"]),
        ("%%sql\ncreate table x like a", ["a"]),
        ("%%sql\nselect * from identifier('a')", ["a"]),
        ("%%sql\nwith t as (select * from t) select extract(year from d) from t, u", ["t", "u"]),
        (f"import duckdb\nduckdb.sql(\"select * from delta_scan('{T}/a')\")", ["a"]),
        (f"from pathlib import Path\npl.read_delta(str(Path('{T}') / 'a'))", ["a"]),
        ("pl.read_delta(notebookutils.fs.getMountPath('/default') + '/Tables/a')", ["a"]),
    ],
)  # fmt: skip
def test_reads_are_found_in_the_code(read, code, reads):
    entry = read(code)
    assert sorted(names(entry.reading.tables("read"))) == reads
    assert entry.unresolved == ()


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("df.write.saveAsTable(input())", "writes what only a run tells"),
        (
            "from our_package import save\nsave(df, 'a')",
            "uses the module our_package",
        ),
        ("%%sql\nCREAT TABLE a (id int)", "SQL that cannot be read"),
        (
            "for name in names:\n    df.write.saveAsTable(name)",
            "writes what only a run tells",
        ),
        ("x = (", "is not Python"),
    ],
)
def test_what_cannot_be_followed_is_unresolved(read, code, words):
    [line] = read(code, parameters="names = []").unresolved
    assert words in line


def test_the_settings_say_what_the_code_does_not(read):
    entry = read(
        "df.write.saveAsTable(input())", settings={"writes": ["gold.dbo.x"]}
    )
    assert names(entry.reading.writes) == ["gold.dbo.x"]
    assert entry.unresolved == ()


def test_configure_may_have_single_quotes_and_a_trailing_comma(read):
    entry = read(
        "%%configure\n{'defaultLakehouse': {'name': 'Gold'},}",
        "df.write.saveAsTable('a')",
    )
    assert names(entry.reading.writes) == ["gold.dbo.a"]


def test_a_helpers_read_counts_only_where_its_function_is_called(
    workspace, read
):
    workspace.notebook(
        "Helper", "def rates():\n    return spark.table('rates')"
    )
    assert read("%run Helper").reading.tables("read") == []
    assert names(read("%run Helper", "rates()").reading.tables("read")) == [
        "rates"
    ]


def test_without_lakehouse_items_a_name_is_not_guessed_and_case_does_not_matter(
    tmp_path,
):
    workspace = Workspace(tmp_path / "bare")
    workspace.notebook("A", "df.write.saveAsTable('Staging.t')")
    workspace.notebook("B", "df.write.saveAsTable('Silver.dbo.orders')")
    workspace.notebook("C", "spark.table('silver.dbo.orders')")
    manifest = manifest_of(workspace)
    assert (
        "may be a schema or a lakehouse" in manifest.notebooks[0].unresolved[0]
    )
    [table] = manifest.tables
    assert table.writers == ("B.Notebook",)
    assert table.readers == ("C.Notebook",)


def test_the_lakehouse_that_has_a_notebooks_tables_is_offered(workspace, read):
    workspace.notebook("Load", "df.write.saveAsTable('a')")
    entry = read("spark.table('a').write.saveAsTable('b')", lakehouse=None)
    assert entry.likely_lakehouse == "Bronze"
    assert "no default lakehouse" in entry.unresolved[0]


def test_the_manifest_keeps_activities_as_written_and_survives_json(workspace):
    workspace.notebook(
        "Load",
        "spark.table('raw').write.saveAsTable(name)",
        parameters="name = ''",
    )
    activities = [
        activity(
            "Each",
            "ForEach",
            items="@variables('x')",
            activities=[call("Load", name="In")],
        ),
        {**call("Load"), "typeProperties": {"notebookId": "0" * 32}},
    ]
    workspace.pipeline("Nightly", *activities)
    manifest = manifest_of(workspace)
    assert manifest.pipelines[0].activities == activities
    assert "the id of no item" in manifest.pipelines[0].unresolved[0]
    assert Manifest.model_validate_json(manifest.model_dump_json()) == manifest
    with pytest.raises(ValueError, match="frozen"):
        manifest.tables = ()


PIECES = [
    "x = x + x", "x = [x, x]", "x = {'k': x, **x}", "x = f'{x}{x:>99999999}'", "x = x * 10**9",
    "x = str(x).replace('', x)", "x = list(range(10**9))", "x = f(x)", "x.append(x)", "x, y = x",
    "def f(a=x, *b, **c): return f(a) + g(a)", "g = lambda v: [f(v) for _ in x for _ in x]",
    "while x: x = x.join([x, x])", "for y in x: x = y", "df.write.saveAsTable(x)", "spark.sql(x)",
    "class x(x): k = x", "x = x[x]", "x = x.k", "x = x.format(x)", "x = x.zfill(10**9)", "x = 'ab'",
    "x = x if y else [x]", "x = globals()", "DeltaTable.forPath(x, x).delete(x)", "x = x == x",
    "spark.read.option(x, x).load(x)", "notebookutils.notebook.runMultiple(x)", "x = dict(x)",
    "spark.createDataFrame(x).write.mode(x).save(x)", "open('ran', 'w')", "x = sorted(x)",
]  # fmt: skip


# Some of the slow seeds run into the time limit.
@pytest.mark.parametrize(
    "seed",
    [1, 4, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 2, 3))],
)
def test_any_code_is_read_within_bounds_and_never_run(workspace, seed):
    pick = random.Random(seed)
    for number in range(15):
        lines = pick.choices(PIECES, k=12)
        loop = "for _ in range(60):\n" + "".join(
            f"    {line}\n" for line in lines[9:]
        )
        workspace.notebook(f"N{number}", "x = 'ab'", "\n".join(lines[:9]), loop)
    assert len(manifest_of(workspace).notebooks) == 15
    assert not Path("ran").exists()
