"""How the stand-in reads a notebook. It shares no code with the product's reader."""

import json
import re


def as_ipynb(source):
    if source.startswith("{"):
        return json.loads(source)
    document = {"nbformat": 4, "metadata": {}, "cells": []}
    _, *parts = re.split(r"(?m)^# ([A-Z ]+) \*{20}$", source)
    for kind, block in zip(parts[::2], parts[1::2], strict=True):
        text = re.sub(r"(?m)^# (MAGIC|META) ?", "", block).strip()
        if kind == "METADATA" and not document["cells"]:
            document["metadata"] = json.loads(text)
        elif kind.endswith("CELL"):
            tags = ["parameters"] if kind == "PARAMETERS CELL" else []
            cell = {
                "cell_type": "code",
                "metadata": {"tags": tags},
                "source": [text],
            }
            document["cells"].append(cell)
    return document


def compute_type(source):
    metadata = as_ipynb(source)["metadata"]
    kernel = metadata.get("kernel_info", {}).get("name")
    # An .ipynb has another mark.
    if source.startswith("{") and kernel != "sqldatawarehouse":
        is_python = (
            metadata.get("microsoft", {}).get("language_group")
            == "jupyter_python"
        )
        return "Jupyter" if is_python else "Spark"
    return {"jupyter": "Jupyter", "sqldatawarehouse": "DataWarehouse"}.get(
        kernel, "Spark"
    )


def code_cells(source):
    """Each cell's code, and whether it is the parameter cell."""
    return [
        (
            "".join(cell["source"]),
            "parameters" in cell["metadata"].get("tags", ()),
        )
        for cell in as_ipynb(source)["cells"]
        if cell["cell_type"] == "code"
    ]
