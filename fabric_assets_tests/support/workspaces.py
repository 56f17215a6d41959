"""Writes git-synced workspaces."""

import json
import shutil
import textwrap
import uuid

STARS = "*" * 20


def logical_id(name):
    return str(uuid.uuid5(uuid.NAMESPACE_DNS, name))


def activity(name, kind, after=(), **settings):
    """`after` has the names of activities that must succeed, or a condition by name."""
    conditions = (
        after if isinstance(after, dict) else dict.fromkeys(after, "Succeeded")
    )
    return {
        "name": name,
        "type": kind,
        "typeProperties": settings,
        "dependsOn": [
            {"activity": earlier, "dependencyConditions": condition.split()}
            for earlier, condition in conditions.items()
        ],
    }


def call(notebook, after=(), name=None, **parameters):
    """An activity that runs a notebook."""
    given = {name: {"value": value} for name, value in parameters.items()}
    settings = {"notebookId": logical_id(notebook), "parameters": given}
    return activity(name or notebook, "TridentNotebook", after, **settings)


def dataset(kind, item="Bronze", store="Lakehouse", **settings):
    link = {"type": store, "typeProperties": {"artifactId": logical_id(item)}}
    return {
        "type": kind,
        "typeProperties": settings,
        "linkedService": {"name": item, "properties": link},
    }


def table(name):
    """As a Copy's source or sink."""
    return {"datasetSettings": dataset("LakehouseTable", table=name)}


def files(kind, path="", **settings):
    """The same. A folder's path ends in a slash."""
    folder, _, name = path.rpartition("/")
    location = {"folderPath": folder, "fileName": name}
    return {"datasetSettings": dataset(kind, location=location, **settings)}


def in_warehouse(name, kind, after=(), item="Wh", **settings):
    """A Script or a procedure's activity."""
    link = dataset("", item, "DataWarehouse")["linkedService"]
    return activity(name, kind, after, **settings) | {"linkedService": link}


def copying(source, sink, **settings):
    return activity("Copy", "Copy", source=source, sink=sink, **settings)


class Workspace:
    def __init__(self, path):
        self.path = path

    def item(self, kind, name, files):
        folder = self.path / f"{name}.{kind}"
        platform = {
            "metadata": {"type": kind, "displayName": name.rpartition("/")[2]},
            "config": {"logicalId": logical_id(name)},
        }
        for file, content in {".platform": platform, **files}.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(
                content if isinstance(content, str) else json.dumps(content)
            )
        return folder

    def lakehouse(self, name, schemas=False, shortcuts=()):
        files = {
            "lakehouse.metadata.json": {"defaultSchema": "dbo"}
            if schemas
            else {},
            "shortcuts.metadata.json": list(shortcuts),
        }
        return self.item("Lakehouse", name, files)

    def notebook(
        self, name, *cells, lakehouse="Bronze", parameters=None, **metadata
    ):
        attached = {
            "default_lakehouse": str(uuid.uuid4()),
            "default_lakehouse_name": lakehouse,
        }
        metadata["dependencies"] = {
            "lakehouse": attached if lakehouse else {},
            **metadata.get("dependencies", {}),
        }
        blocks = [("METADATA", f"# META {json.dumps(metadata)}")]
        blocks += [("PARAMETERS CELL", parameters)] if parameters else []
        for code in (textwrap.dedent(cell).strip() for cell in cells):
            is_magic = code.startswith("%%")
            blocks.append(
                (
                    "CELL",
                    textwrap.indent(code, "# MAGIC ") if is_magic else code,
                )
            )
        text = "".join(
            f"\n# {kind} {STARS}\n\n{body}\n" for kind, body in blocks
        )
        return self.item(
            "Notebook",
            name,
            {"notebook-content.py": f"# Fabric notebook source\n{text}"},
        )

    def pipeline(self, name, *activities, variables=None, **defaults):
        parameters = {
            name: {"defaultValue": value} for name, value in defaults.items()
        }
        content = {
            "properties": {
                "activities": list(activities),
                "parameters": parameters,
            }
        }
        content["properties"]["variables"] = {
            n: {"type": t} for n, t in (variables or {}).items()
        }
        return self.item(
            "DataPipeline", name, {"pipeline-content.json": content}
        )

    def warehouse(self, name, **definitions):
        """Each keyword names a file of the schema dbo, and gives its T-SQL."""
        folders = {
            "TABLE": "Tables",
            "VIEW": "Views",
            "PROC": "StoredProcedures",
        }
        files = {}
        for file, text in definitions.items():
            folder = next(
                folder
                for word, folder in folders.items()
                if f"CREATE {word}" in text
            )
            files[f"dbo/{folder}/{file}.sql"] = text
        return self.item("Warehouse", name, files)

    def model(self, name, store="Bronze", **tables):
        """A Direct Lake model. Each keyword names a table, and gives the columns that it uses."""
        shutil.rmtree(self.path / f"{name}.SemanticModel", ignore_errors=True)
        address = f"https://onelake.dfs.fabric.microsoft.com/{uuid.uuid4()}/{logical_id(store)}"
        connection = f'expression Lake =\n\t\tlet Source = AzureStorage.DataLake("{address}") in Source\n'  # noqa: E501
        files = {"definition/expressions.tmdl": connection}
        for table, columns in tables.items():
            lines = [f"table '{table.title()} as shown'"]
            for column in columns:
                lines += [
                    f"\tcolumn '{column} as shown'",
                    f"\t\tsourceColumn: {column}",
                ]
            lines += [
                "\tpartition p = entity",
                "\t\tmode: directLake",
                "\t\tsource",
            ]
            lines += [
                f"\t\t\tentityName: {table}",
                "\t\t\texpressionSource: Lake",
            ]
            files[f"definition/tables/{table}.tmdl"] = "\n".join(lines)
        return self.item("SemanticModel", name, files)

    def configure(self, **attributes):
        (self.path / "fabric-assets.yaml").write_text(json.dumps(attributes))
