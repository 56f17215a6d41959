"""Notebooks as Fabric saves them, and what a traceback says about another try. No Spark."""

import json

import pytest

from fabric_assets import LocalSparkResource
from fabric_assets.engines.output import last_traceback, notebook_failure
from fabric_assets.errors import DataError, SettingsError, kind_of

STARS = "*" * 20
load = LocalSparkResource().load_notebook


def write(path, *blocks, comment="#"):
    """Each block is a marker, such as CELL, and the text under it."""
    path.parent.mkdir(exist_ok=True)
    text = "".join(
        f"\n{comment} {marker} {STARS}\n\n{code}\n" for marker, code in blocks
    )
    path.write_text(
        f"{comment} Fabric notebook source\n{text}", "utf-8-sig", newline="\r\n"
    )
    return path


def codes(notebook):
    return [cell.code for cell in notebook.code_cells]


def test_a_git_folder_goes_by_its_own_name(tmp_path):
    content = write(
        tmp_path / "Score.Notebook/notebook-content.py", ("CELL", "x = 1")
    )
    assert [
        load(path).name for path in (content, content.parent, "Score.Notebook/")
    ] == ["Score"] * 3
    (content.parent / ".platform").write_text(
        '{"metadata": {"displayName": "Score v2"}}'
    )
    assert load(content.parent).name == "Score v2"


def test_python_can_be_added_to_a_sql_notebook(tmp_path):
    write(
        tmp_path / "Sums.Notebook/notebook-content.sql",
        ("CELL", "-- MAGIC %%configure\n-- MAGIC {}"),
        ("MARKDOWN", "-- Words"),
        ("CELL", "select 1"),
        ("CELL", "select 'frozen'"),
        ("METADATA", '-- META {\n-- META   "frozen": true\n-- META }'),
        ("CELL", "-- MAGIC %%pyspark\n-- MAGIC if x:\n-- MAGIC     pass"),
        comment="--",
    )
    notebook = (
        load("Sums.Notebook")
        .with_parameter_names(["token"])
        .with_last_cell("end()")
    )
    notebook.check_parameters({"token": "x"})
    expected = [
        "%%configure\n{}",
        'token = ""',
        "%%sql\nselect 1",
        "if x:\n    pass",
        "end()",
    ]
    assert codes(notebook) == expected
    (tmp_path / "deployed.ipynb").write_text(notebook.source)
    assert load("deployed.ipynb").cells == notebook.cells

    cell = {"cell_type": "code", "source": ["select 1"]}
    document = {"metadata": {"language_info": {"name": "sql"}}, "cells": [cell]}
    (tmp_path / "sums.ipynb").write_text(json.dumps(document))
    assert codes(load("sums.ipynb")) == ["%%sql\nselect 1"]


def test_helpers_take_the_place_of_run_with_their_parameters(tmp_path):
    write(tmp_path / "Deep.py", ("CELL", "deep = 1"))
    helper = write(
        tmp_path / "Old name.Notebook/notebook-content.py",
        ("PARAMETERS CELL", "limit = 0"),
        ("CELL", "%run Deep"),
    )
    (helper.parent / ".platform").write_text(
        '{"metadata": {"displayName": "My helpers"}}'
    )
    runs = '# Shared code\n%run "My helpers" {\n"limit": true}\n%run Elsewhere {"a": 1}'
    notebook = load(
        write(
            tmp_path / "main.py",
            ("CELL", runs),
            ("PARAMETERS CELL", "day = ''"),
        )
    )
    expected = [
        "limit = 0",
        "limit = True",
        "deep = 1",
        '%run Elsewhere {"a": 1}',
        "day = ''",
    ]
    assert codes(notebook) == expected
    assert notebook.parameter_names() == {"day"}

    write(tmp_path / "Deep.py", ("CELL", "%run main"))
    with pytest.raises(SettingsError, match="runs itself"):
        load("main.py")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("plain.py", "not a notebook"),
        ("no.ipynb", "Cannot read"),
        ("Nightly", "Only Fabric"),
    ],
)
def test_what_is_no_local_notebook_is_refused(tmp_path, name, words):
    (tmp_path / "plain.py").write_text("x = 1")
    with pytest.raises(SettingsError, match=words):
        load(name)


@pytest.mark.parametrize(
    ("raised", "kind"),
    [
        (
            "\x1b[0;31mNameError\x1b[0m: name 'x' is not defined",
            "configuration",
        ),
        ("AssertionError", "configuration"),
        (
            "pyspark.errors.exceptions.captured.AnalysisException: [UNRESOLVED]",
            "configuration",
        ),
        (
            "PythonException:\n Traceback (most recent call last):\nKeyError: 1",
            "configuration",
        ),
        (
            "AnalysisException: HiveException: java.net.SocketTimeoutException",
            "transient",
        ),
        (
            "Py4JJavaError: An error\n: SparkException: ExecutorLostFailure",
            "transient",
        ),
        (
            "Py4JJavaError: An error\n: java.lang.OutOfMemoryError: heap",
            "transient",
        ),
        ("OSError: [Errno 5] Input/output error", "transient"),
        ("", "transient"),
    ],
)
def test_a_traceback_tells_whether_another_try_could_help(raised, kind):
    log = f"Starting\nValueError    Traceback (most recent call last)\n---> 1 run()\n\n{raised}\n"
    assert kind_of(notebook_failure("It failed", last_traceback(log))) == kind


def test_each_error_has_a_kind():
    syntax = notebook_failure(
        "It failed", last_traceback("  Cell In[3]\nSyntaxError: invalid")
    )
    errors = (DataError(""), SettingsError(""), syntax, KeyError())
    assert list(map(kind_of, errors)) == [
        "data",
        "configuration",
        "configuration",
        "transient",
    ]
