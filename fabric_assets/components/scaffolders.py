"""What `dg scaffold defs` writes.

Each is named after its folder, so that several can be merged.
"""

import json
import re
from typing import Any

import dagster as dg

Scaffolding = dg.ScaffoldRequest[Any]
_PARAMETER_CELL = 'first_day = "2026-01-01"\nlast_day = "2026-01-07"'
_RESULT_CELL = """from pyspark.sql import SparkSession

spark = SparkSession.builder.getOrCreate()

# Leave a DataFrame named `result`, with a date column `batch_date`.
result = spark.sql(
    "SELECT explode(sequence(to_date(:first), to_date(:last))) AS batch_date, 1 AS value",
    args={"first": first_day, "last": last_day},
)"""


def _name(request: Scaffolding) -> str:
    words = "_".join(re.findall("[a-z0-9]+", request.target_path.stem.lower()))
    return words if words[:1].isalpha() else f"my_{words}"


class SalesFeedScaffolder(dg.Scaffolder[Any]):
    def scaffold(self, request: Scaffolding) -> None:
        name = _name(request)
        dg.scaffold_component(
            request,
            {"prefix": name, "input": f"Files/{name}/{{date}}.csv"},
        )


class NotebookScaffolder(dg.Scaffolder[Any]):
    def scaffold(self, request: Scaffolding) -> None:
        name = _name(request)
        folder = (
            request.target_path.parent
            if request.append
            else request.target_path
        )
        notebook = folder / f"{name}.ipynb"
        if not notebook.exists():
            notebook.write_text(
                json.dumps(_starter_notebook(), indent=1),
                encoding="utf-8",
            )
        dg.scaffold_component(
            request,
            {"name": name, "notebook": notebook.name},
        )


class WorkspaceScaffolder(dg.Scaffolder[Any]):
    def scaffold(self, request: Scaffolding) -> None:
        dg.scaffold_component(request, {"items": []})


def _starter_notebook() -> dict[str, Any]:
    code: dict[str, Any] = {
        "cell_type": "code",
        "execution_count": None,
        "outputs": [],
    }
    return {
        "cells": [
            {
                **code,
                "metadata": {"tags": ["parameters"]},
                "source": _PARAMETER_CELL,
            },
            {**code, "metadata": {}, "source": _RESULT_CELL},
        ],
        "metadata": {"language_info": {"name": "python"}},
        "nbformat": 4,
        "nbformat_minor": 4,
    }
