"""The `onelake` fixture. pytest always loads this, so it imports little until it is used."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from datetime import datetime

    import polars as pl

    from fabric_assets.engines.local.resource import LocalJob
    from fabric_assets.pipelines.results import PipelineRun
    from fabric_assets.project.settings import Project

_FRAME = "fabric-assets: a DataFrame in this file"
# The cell that `call` adds. It is a function, so that the notebook's own names stay as
# they are.
_CALL = """
def _fabric_assets_call(variables):
    import pathlib, pickle
    from builtins import dict, hasattr, isinstance, map, type

    def received(value):
        if not (isinstance(value, dict) and {frame!r} in value):
            return value
        if "spark" in variables:
            return variables["spark"].read.parquet("file:" + value[{frame!r}])
        import polars
        return polars.read_parquet(value[{frame!r}])

    folder = pathlib.Path({folder!r})
    args, options = pickle.loads((folder / "given").read_bytes())
    options = {{name: received(value) for name, value in options.items()}}
    result = variables[{function!r}](*map(received, args), **options)
    if hasattr(type(result), "sparkSession"):
        result.write.parquet(f"file:{{folder}}/rows")
    else:
        (folder / "value").write_bytes(pickle.dumps(result))

_fabric_assets_call(globals())
"""


class OneLake:
    """Lakehouses on this machine, in which a test runs notebooks. They start empty.

    Tables are named `lakehouse.table` or `lakehouse.schema.table`.

    Example:
        onelake.put_table("bronze.orders", pl.DataFrame({"id": [1, 1]}))
        onelake.run("ws/Silver.Notebook")
        assert onelake.read_table("silver.orders").collect().height == 1
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._put: set[Path] = set()

    def _folder(self, table: str) -> Path:
        from fabric_assets.engines.local.onelake.folders import child, folder_of
        from fabric_assets.notebook_source.sql import name_parts

        lakehouse, *rest = name_parts(table.lower())
        if not rest:
            raise ValueError(
                f"Name the table with its lakehouse, such as bronze.{table}.",
            )
        return folder_of(
            child(self.path, lakehouse),
            "/".join(["Tables", *rest]),
        )

    def put_table(self, table: str, rows: Any) -> None:
        """Makes a table hold the rows of a Polars or pandas DataFrame, or an Arrow table.

        Example:
            onelake.put_table("bronze.orders", pl.DataFrame({"id": [1, 2]}))
        """
        import polars as pl
        from deltalake import write_deltalake

        # Delta has no type for a column of nothing but nulls, so that is stored as
        # text.
        typed = pl.DataFrame(rows).cast({pl.Null: pl.String})
        folder = self._folder(table)
        write_deltalake(
            folder,
            typed,
            mode="overwrite",
            schema_mode="overwrite",
        )
        self._put.add(folder)

    def put_file(self, path: str, content: str | bytes) -> None:
        """Writes a file. Its `path` starts with the lakehouse.

        Example:
            onelake.put_file("bronze/Files/orders.json", '{"id": 1}')
        """
        from fabric_assets.engines.local.onelake.folders import child

        lakehouse, _, rest = path.partition("/")
        file = child(self.path, lakehouse) / rest
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(
            content.encode() if isinstance(content, str) else content,
        )

    def read_table(self, table: str) -> "pl.LazyFrame":
        """Reads a table as it is now.

        Example:
            rows = onelake.read_table("silver.orders").collect()
        """
        from deltalake import DeltaTable

        from fabric_assets.lakehouse.catalog import scan

        return scan(DeltaTable(self._folder(table)), {})

    def run(self, notebook: str | Path, /, **parameters: Any) -> str | None:
        """Runs the notebook in a folder, and returns its exit value.

        Example:
            onelake.run("ws/Silver.Notebook", day="2026-03-01")
        """
        return self._run(Path(notebook).resolve(), parameters)

    def call(
        self,
        notebook: str | Path,
        function: str,
        /,
        *args: Any,
        **options: Any,
    ) -> Any:
        """Runs a helper notebook, then calls one of its functions and gives the result.

        A Polars DataFrame arrives as a Spark one, and a Spark DataFrame comes back as
        Polars.

        Example:
            rows = onelake.call("ws/Helpers.Notebook", "deduplicate", pl.DataFrame({"id": [1, 1]}))
        """
        import pickle
        import tempfile

        import polars as pl

        def sent(value: Any) -> Any:
            if not isinstance(value, pl.DataFrame):
                return value
            file = Path(tempfile.mkdtemp(dir=scratch), "rows.parquet")
            value.write_parquet(file)
            return {_FRAME: str(file)}

        with tempfile.TemporaryDirectory() as scratch:
            sent_args = [sent(value) for value in args]
            sent_options = {
                name: sent(value) for name, value in options.items()
            }
            given = sent_args, sent_options
            Path(scratch, "given").write_bytes(pickle.dumps(given))
            cell = _CALL.format(folder=scratch, function=function, frame=_FRAME)
            self._run(Path(notebook).resolve(), {}, cell)
            if Path(scratch, "rows").exists():
                return pl.read_parquet(Path(scratch, "rows/*.parquet"))
            if not Path(scratch, "value").exists():
                raise RuntimeError(
                    f"The notebook exits before {function} can be called.",
                )
            return pickle.loads(Path(scratch, "value").read_bytes())

    def run_pipeline(
        self,
        pipeline: str | Path,
        parameters: dict[str, Any] | None = None,
        *,
        at: "datetime | None" = None,
        raise_on_error: bool = True,
    ) -> "PipelineRun":
        """Runs the pipeline in a folder such as `ws/Nightly.DataPipeline`, and no set-up notebook.

        Example:
            run = onelake.run_pipeline("ws/Nightly.DataPipeline", {"region": "eu"})
            assert run["Get sources"].output["count"] == 2
        """
        from fabric_assets.errors import NotebookError
        from fabric_assets.pipelines.interpreter import PipelineInterpreter
        from fabric_assets.pipelines.working import LocalWorker
        from fabric_assets.project.reader import read_manifest
        from fabric_assets.project.settings import unknown

        path = Path(pipeline).resolve()
        project = _project_around(path)
        self._place_tables(project)
        manifest = read_manifest(project)
        relative_path = path.relative_to(project.folder.path).as_posix()
        entry = manifest.pipeline_at.get(relative_path)
        if entry is None:
            raise unknown("pipeline at", str(pipeline), manifest.pipeline_at)
        pipelines = project.config.pipelines or {}
        settings = pipelines.get(entry.name)
        configured = settings.parameters if settings else {}
        given = configured | (parameters or {})
        for name in given.keys() - entry.parameters.keys():
            raise unknown(
                f"parameter of {entry.name} named",
                name,
                entry.parameters,
            )
        worker = LocalWorker(
            project,
            self.path,
            self._job(project),
            print,
            at=at,
        )
        run = PipelineInterpreter(project, manifest, worker, at).run(
            entry,
            given,
        )
        if run.cause and raise_on_error:
            raise NotebookError(run.cause.failure)
        return run

    def _job(self, project: "Project") -> "LocalJob":
        import logging
        from datetime import timedelta

        from fabric_assets.engines.local.resource import LocalJob, Terminal
        from fabric_assets.lakehouse.files import Lakehouse

        job = LocalJob(
            timedelta(hours=1),
            Lakehouse.in_folder(self.path),
            workspace=project.folder,
        )
        job.log = logging.getLogger("onelake")
        job.log.setLevel(logging.INFO)
        job.terminal = Terminal(input)
        return job

    def _run(
        self,
        path: Path,
        parameters: dict[str, Any],
        last_cell: str = "",
    ) -> str | None:
        from fabric_assets.engines.runner import Compute
        from fabric_assets.errors import FabricAssetsError
        from fabric_assets.notebook_source.notebook import plain_values

        project = _project_around(path)
        self._place_tables(project)
        item = project.item(str(path))
        values = plain_values(
            project.config.of(item.name).parameters | parameters,
        )
        notebook = project.folder.notebook(item).for_parameters(values)
        try:
            program = (
                notebook.with_last_cell(last_cell) if last_cell else notebook
            )
            return self._job(project).run(program, values, Compute()).exit_value
        except FabricAssetsError as error:
            error.add_note(error.detail)
            raise error.with_traceback(None) from None

    def _place_tables(self, project: "Project") -> None:
        """Moves each table that was put into the folder `dbo`, or out of it.

        Only the workspace tells whether its lakehouse has schemas.
        """
        lakehouses = project.folder.names().lakehouses
        while self._put:
            folder = self._put.pop()
            lakehouse, _, *schema, name = folder.relative_to(self.path).parts
            facts = lakehouses.get(lakehouse.lower())
            if (
                facts
                and facts.has_schemas is not None
                and schema in ([], ["dbo"])
            ):
                tables = "Tables/dbo" if facts.has_schemas else "Tables"
                wanted = self.path / lakehouse / tables
                wanted.mkdir(exist_ok=True)
                folder.rename(wanted / name)


def _project_around(notebook: Path) -> "Project":
    """Loads the workspace that holds a notebook.

    That is the nearest folder with a configuration, or else with a lakehouse, within
    the repository.
    """
    from fabric_assets.project.settings import FILE_NAME, Project

    within = [notebook.parent]
    for folder in notebook.parents[1:]:
        reached_repository = (within[-1] / ".git").exists()
        if reached_repository or not folder.is_relative_to(Path.cwd()):
            break
        within.append(folder)
    for folder in within:
        if (folder / FILE_NAME).is_file():
            return Project.load(folder)
    for folder in within:
        if any(folder.rglob("*.Lakehouse")):
            return Project.load(folder)
    return Project.load(notebook.parent)


@pytest.fixture
def onelake(tmp_path: Path) -> OneLake:
    """Gives empty lakehouses for one test. All tests share one warm Spark.

    Example:
        def test_bronze_loads_the_file(onelake):
            onelake.put_file("bronze/Files/orders.json", '{"id": 1}')
            onelake.run("ws/Bronze.Notebook")
            assert onelake.read_table("bronze.orders").collect().height == 1
    """
    return OneLake(tmp_path / "onelake")
