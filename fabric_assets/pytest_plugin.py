"""The `onelake` fixture. pytest always loads this, so it imports little until it is used."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import polars as pl

    from fabric_assets.project.settings import Project


class OneLake:
    """Empty lakehouses. Tables are named `lakehouse.table` or `lakehouse.schema.table`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def _folder(self, table: str) -> Path:
        from fabric_assets.engines.local.onelake.folders import child, folder_of
        from fabric_assets.notebook_source.sql import name_parts

        lakehouse, *rest = name_parts(table.lower())
        if not rest:
            raise ValueError(f"Name the table with its lakehouse, such as bronze.{table}.")
        return folder_of(child(self.path, lakehouse), "/".join(["Tables", *rest]))

    def put_table(self, table: str, rows: Any) -> None:
        """Makes the table hold these rows: a Polars or pandas DataFrame, or an Arrow table."""
        import polars as pl
        from deltalake import write_deltalake

        # Delta has no type for a column of nothing but nulls, so that is stored as text.
        typed = pl.DataFrame(rows).cast({pl.Null: pl.String})
        write_deltalake(self._folder(table), typed, mode="overwrite", schema_mode="overwrite")

    def put_file(self, path: str, content: str | bytes) -> None:
        """`path` starts with the lakehouse, as in `bronze/Files/orders.csv`."""
        from fabric_assets.engines.local.onelake.folders import child

        lakehouse, _, rest = path.partition("/")
        (file := child(self.path, lakehouse) / rest).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)

    def read_table(self, table: str) -> "pl.LazyFrame":
        from deltalake import DeltaTable

        from fabric_assets.lakehouse.catalog import scan

        return scan(DeltaTable(self._folder(table)), {})

    def run(self, notebook: str | Path, /, **parameters: Any) -> str | None:
        """Runs the notebook in a folder such as `ws/Silver.Notebook`. Gives its exit value."""
        import logging
        from datetime import timedelta

        from fabric_assets.engines.local.resource import LocalJob
        from fabric_assets.engines.runner import Compute
        from fabric_assets.lakehouse.files import Lakehouse
        from fabric_assets.notebook_source.notebook import plain_values

        path = Path(notebook).resolve()
        project = _project_around(path)
        item = project.item(str(path))
        values = plain_values(project.config.of(item.name).parameters | parameters)
        program = project.folder.notebook(item).for_parameters(values)
        (log := logging.getLogger("onelake")).setLevel(logging.INFO)
        storage = Lakehouse.in_folder(self.path)
        job = LocalJob(timedelta(hours=1), storage, workspace=project.folder, log=log)
        return job.run(program, values, Compute()).exit_value


def _project_around(notebook: Path) -> "Project":
    """The nearest folder with a configuration, or else the widest within the repository."""
    from fabric_assets.project.settings import FILE_NAME, Project

    within = [notebook.parent]
    for folder in notebook.parents[1:]:
        if (within[-1] / ".git").exists() or not folder.is_relative_to(Path.cwd()):
            break
        within.append(folder)
    configured = (folder for folder in within if (folder / FILE_NAME).is_file())
    with_lakehouses = (folder for folder in within if any(folder.rglob("*.Lakehouse")))
    return Project.load(next(configured, None) or next(with_lakehouses, within[0]))


@pytest.fixture
def onelake(tmp_path: Path) -> OneLake:
    """Empty lakehouses for one test. All tests share one warm Spark."""
    return OneLake(tmp_path / "onelake")
