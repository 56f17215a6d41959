"""A notebook to run, the cells that can be added to it, and its parameters."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any

import json5

from fabric_assets.errors import SettingsError
from fabric_assets.notebook_source.files import read_notebook
from fabric_assets.notebook_source.formats import (
    Cell,
    Document,
    kernel_name,
    to_ipynb,
)
from fabric_assets.notebook_source.redaction import SECRET_CALLS

Value = str | int | float | bool
Parameters = Mapping[str, Value | date]
Writes = list[tuple[str, str, bool]]  # see WriteWatch.writes

_RESTART = re.compile(r"^[ \t]*%(pip|conda) +(un)?install\b", re.MULTILINE)
_RESTART_CALL = re.compile(r"(?m)^[^#\n]*\brestartPython\(")
MAY_HAVE_APPENDED = (
    "It appended before it was interrupted, and would add those rows again. Look at its"
    " tables, then run it with --force, or with the run tag fabric-assets/force."
)
_MAX_PARAMETER_NAME_LENGTH = 256  # Fabric's limit
_ENVIRONMENT_SEARCH_LEVELS = 3  # of folders above a notebook


@dataclass(frozen=True)
class Notebook:
    """A notebook's cells and metadata, and how it is to be run."""

    name: str
    cells: tuple[Cell, ...]
    # It names what is attached to the notebook.
    metadata: Mapping[str, Any] = field(default_factory=dict)
    # A subpackage that the notebook imports, to ship with it.
    package: Path | None = None
    repeatable: bool = False  # running it twice at once harms nothing
    # It is our own, and is tested to give the same there.
    may_run_on_sail: bool = False
    from_workspace: bool = False
    # For a caller that checks no result of its own.
    must_prove_end: bool = False
    # The one that it is to run with, by name; "" for none.
    lakehouse: str | None = None
    # The id of that lakehouse's workspace, if it is not the one in which the notebook
    # runs.
    lakehouse_workspace: str | None = field(default=None, repr=False)
    # The id of the workspace's own notebook, if that is the same and is to run in place
    # of a copy.
    in_place_id: str | None = field(default=None, repr=False)
    environment: str | None = None  # the name of the one that it is attached to
    # Notebooks with the same tag may share a Spark session.
    session_tag: str = ""
    # A job of it that failed may have written, so none follows unasked.
    appends: bool = False
    # False if only a job that is already there may be collected.
    may_start: bool = True
    leaves_result: bool = False  # its `result` is to be written when it ends
    watches_writes: bool = False  # it is to report which of its writes finished
    # Its file or folder.
    path: Path | None = field(default=None, compare=False, repr=False)

    @classmethod
    def load(cls, path: Path) -> "Notebook":
        """Reads a file or a Fabric git folder, with the helpers that it `%run`s."""
        name, document = read_notebook(path)
        notebook = cls(
            name,
            document.cells,
            document.metadata,
            path=path.absolute(),
        )
        return replace(
            notebook,
            environment=_environment_near(path, notebook.environment_id),
        )

    @property
    def source(self) -> str:
        """The notebook as an .ipynb file."""
        return to_ipynb(Document(self.cells, self.metadata))

    @property
    def code_cells(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.kind != "markdown"]

    @property
    def resources(self) -> Path | None:
        """The folder that the notebook knows as `builtin`, if git has it."""
        if self.path is None:
            return None
        folder = self.path / "Resources/builtin"
        return folder if folder.is_dir() else None

    def _attached(
        self,
        kind: str,
        section: str = "dependencies",
    ) -> Mapping[str, Any]:
        """Returns Fabric's record of the attached lakehouse or environment, or nothing."""
        attachments = self.metadata.get(section) or {}
        return attachments.get(kind) or {}

    @property
    def attached_lakehouse(self) -> Mapping[str, Any]:
        """Fabric's record of the default lakehouse; empty if there is none."""
        for section in (
            "dependencies",
            "trident",
        ):  # the second is its older name
            lakehouse = self._attached("lakehouse", section)
            if lakehouse.get("default_lakehouse"):
                return lakehouse
        return {}

    @property
    def environment_id(self) -> str:
        environment = self._attached("environment")
        return str(environment.get("environmentId") or "")

    @property
    def has_logical_environment(self) -> bool:
        """Whether its environment has an id that Fabric's API does not know.

        Git gives the workspace's own environment such an id, and a workspace id of zeros.
        """
        workspace_id = self._attached("environment").get("workspaceId")
        if not self.environment_id or not workspace_id:
            return False
        return set(workspace_id) <= {"0", "-"}

    @property
    def configuration(self) -> dict[str, Any]:
        """What `%%configure` says, with each of its parameters at its default."""
        for cell in self.cells:
            if cell.magic == "configure":
                return _read_configuration(cell)
        return {}

    @property
    def _configured_lakehouse(self) -> list[Any]:
        """What `%%configure` gives as the default lakehouse's name, and as its GUID."""
        lakehouse = self.configuration.get("defaultLakehouse") or {}
        return [lakehouse.get("name"), lakehouse.get("id")]

    @property
    def lakehouse_references(self) -> list[str]:
        """The name, then the GUID, of its default lakehouse, as far as it gives them."""
        configured = self._configured_lakehouse
        attached = [
            self.attached_lakehouse.get("default_lakehouse_name"),
            self.attached_lakehouse.get("default_lakehouse"),
        ]
        for references in (configured, attached):
            texts = [
                text for text in references if text and isinstance(text, str)
            ]
            if texts:
                return texts
        return []

    @property
    def lakehouse_variables(self) -> list[tuple[str, str]]:
        """Each library and variable from which `%%configure` takes its lakehouse."""
        variables = []
        for part in self._configured_lakehouse:
            if isinstance(part, dict) and "variableName" in part:
                # It is written as "$(/**/Library/variable)".
                path = str(part["variableName"]).rstrip(")")
                parent, _, variable = path.rpartition("/")
                _, _, library = parent.rpartition("/")
                variables.append((library, variable))
        return variables

    @property
    def calls_restart(self) -> bool:
        """Whether its code restarts Python, which loses all that we added to it."""
        return any(_RESTART_CALL.search(cell.code) for cell in self.code_cells)

    @property
    def installs_after_parameters(self) -> bool:
        """Whether a `%pip` would restart Python once the parameters have been set."""
        _, _, after = self._around_parameters()
        return any(map(restarts_python, after))

    @property
    def takes_secret_before_parameters(self) -> bool:
        """Whether it may hold a secret before a cell of ours can note that as one."""
        before, parameters, _ = self._around_parameters()
        for cell in (*before, parameters):
            if any(name in cell.code for name in SECRET_CALLS):
                return True
        return False

    @property
    def is_t_sql(self) -> bool:
        return kernel_name(self.metadata) == "sqldatawarehouse"

    @property
    def runs_without_spark(self) -> bool:
        """Whether it is what Fabric calls a Python notebook."""
        if kernel_name(self.metadata) == "jupyter":
            return True
        microsoft = self.metadata.get("microsoft") or {}
        return microsoft.get("language_group") == "jupyter_python"

    @property
    def keeps_own_lakehouse(self) -> bool:
        """Whether it runs with the lakehouse that it names, in place of ours.

        A file's attachment does not count: it names the workspace where it was written.
        """
        configured = any(
            cell.magic == "configure" and "defaultLakehouse" in cell.code
            for cell in self.cells
        )
        return self.from_workspace and (
            configured or bool(self.attached_lakehouse)
        )

    def modules(self) -> dict[str, str]:
        """Returns the source of each module that ships with the notebook, by path.

        The packages above the shipped one are empty.
        """
        if self.package is None:
            return {}
        import_root = Path(__file__).parents[2]
        sources = {}
        for parent in self.package.relative_to(import_root).parents[:-1]:
            sources[f"{parent.as_posix()}/__init__.py"] = ""
        for path in sorted(self.package.rglob("*.py")):
            name = path.relative_to(import_root).as_posix()
            sources[name] = path.read_text("utf-8")
        return sources

    def with_last_cell(self, code: str) -> "Notebook":
        """The notebook with a PySpark cell at its end."""
        return replace(self, cells=(*self.cells, Cell(code.strip())))

    def with_parameter_names(self, names: Iterable[str]) -> "Notebook":
        """The notebook with these parameters too.

        Those that it lacked default to "".
        """
        before, parameters, after = self._around_parameters()
        if parameters.magic:
            raise SettingsError(
                f"The parameter cell of {self.name} is not Python.",
            )
        known = self.parameter_names()
        lines = [parameters.code]
        for name in names:
            if name not in known:
                lines.append(f'{name} = ""')
        widened = replace(parameters, code="\n".join(lines).strip())
        return replace(self, cells=(*before, widened, *after))

    def _around_parameters(
        self,
    ) -> tuple[tuple[Cell, ...], Cell, tuple[Cell, ...]]:
        """Splits at the parameter cell.

        A missing one goes first, but after any restart.
        """
        start = 0
        for index, cell in enumerate(self.cells):
            if cell.kind == "parameters":
                return self.cells[:index], cell, self.cells[index + 1 :]
            if cell.magic == "configure" or restarts_python(cell):
                start = index + 1
        return self.cells[:start], Cell("", "parameters"), self.cells[start:]

    def parameter_names(self) -> set[str]:
        """The names that the parameter cell assigns."""
        _, cell, _ = self._around_parameters()
        if cell.magic:  # Scala or R
            return set(re.findall(r"(\w+)\s*(?::[^=\n]+)?(?:=|<-)", cell.code))
        try:
            return _names(ast.parse(cell.code), ast.Store)
        except SyntaxError as error:
            raise SettingsError(
                f"The parameter cell of {self.name} is not Python: {error}",
            ) from None

    def parameter_defaults(self) -> dict[str, Any]:
        """Returns each parameter's default, or None where that is not written out."""
        defaults: dict[str, Any] = dict.fromkeys(self.parameter_names())
        _, cell, _ = self._around_parameters()
        if cell.magic:
            return defaults
        for statement in ast.parse(cell.code).body:
            if (
                isinstance(statement, ast.Assign | ast.AnnAssign)
                and statement.value
            ):
                with suppress(ValueError):
                    value = ast.literal_eval(statement.value)
                    for name in _names(statement, ast.Store):
                        defaults[name] = value
        return defaults

    def check_parameters(self, parameters: Mapping[str, Value]) -> None:
        """Raises SettingsError for a name that the parameter cell does not assign.

        A misspelt name would leave the notebook running on its default.
        """
        marked = [
            cell.origin for cell in self.cells if cell.kind == "parameters"
        ]
        if parameters and len(marked) > 1:
            raise SettingsError(
                f"Two cells are marked as the parameter cell: {marked[0]} and"
                f" {marked[1]}. Fabric takes only one, so join them.",
            )
        # Fabric's own switches, such as _inlineInstallationEnabled, are in no cell.
        given = [name for name in parameters if not name.startswith("_")]
        unknown = [name for name in given if name not in self.parameter_names()]
        if unknown:
            raise SettingsError(
                f"The notebook {self.name} has no parameter {', '.join(unknown)}. "
                "Assign a default in the cell that is marked as its parameter cell.",
            )

    def for_parameters(self, given: Mapping[str, Value]) -> "Notebook":
        """Returns the notebook to run with these parameters, after checking their names.

        Parameters are set after their cell has run. So if that cell computes `month`
        from `first_day`, it runs once more, with the given values in the place of the
        defaults.
        """
        self.check_parameters(given)
        before, cell, after = self._around_parameters()
        if cell.magic:
            return self
        tree = ast.parse(cell.code)
        if _names(tree, ast.Load).isdisjoint(given):
            return self
        rerun = Cell(_with_given_values(tree.body, given), origin=cell.origin)
        return replace(self, cells=(*before, cell, rerun, *after))


def restarts_python(cell: Cell) -> bool:
    """Whether a cell installs a package.

    Fabric then restarts Python, and every variable is lost.
    """
    return cell.kind == "code" and bool(_RESTART.search(cell.code))


def _read_configuration(cell: Cell) -> dict[str, Any]:
    def default_if_parameter(value: Mapping[str, Any]) -> Any:
        return value.get("defaultValue", value)

    body = re.sub(r"^%%configure\s*(-f|--force)?", "", cell.code)
    try:  # Fabric takes single quotes, comments and trailing commas
        return dict(json5.loads(body, object_hook=default_if_parameter))
    except (ValueError, TypeError) as error:
        raise SettingsError(
            f"{cell.origin}: cannot read %%configure: {error}",
        ) from None


def _with_given_values(
    statements: list[ast.stmt],
    given: Mapping[str, Value],
) -> str:
    """Returns a parameter cell's code, with each given value set after its default."""
    entries = [
        f"{name!r}: {name}" for name in given if not name.startswith("_")
    ]
    lines = ["_fabric_assets_given = {" + ", ".join(entries) + "}"]
    for statement in statements:
        lines.append(ast.unparse(statement))
        defaults = _names(statement, ast.Store) - _names(statement, ast.Load)
        for name in sorted(defaults.intersection(given)):
            lines.append(f"{name} = _fabric_assets_given[{name!r}]")
    return "\n".join(lines)


def _environment_near(notebook: Path, logical_id: str) -> str | None:
    """Returns the name of the Environment with this id, if git has it nearby."""
    if not logical_id:
        return None
    for folder in notebook.absolute().parents[:_ENVIRONMENT_SEARCH_LEVELS]:
        for pattern in ("*.Environment/.platform", "*/*.Environment/.platform"):
            for file in folder.glob(pattern):
                with suppress(OSError, ValueError, KeyError):
                    platform = json.loads(file.read_text("utf-8-sig"))
                    if platform["config"]["logicalId"] == logical_id:
                        return str(platform["metadata"]["displayName"])
    return None


def _is_parameter_name(name: str) -> bool:
    return (
        name.isidentifier()
        and name.isascii()
        and len(name) <= _MAX_PARAMETER_NAME_LENGTH
    )


def plain_values(
    parameters: Parameters,
    *,
    names_are_code: bool = True,
) -> dict[str, Value]:
    """Parameters as both backends pass them. Dates and times become ISO text."""
    values: dict[str, Value] = {}
    for name, value in parameters.items():
        if names_are_code and not _is_parameter_name(name):
            raise SettingsError(
                f"The parameter name {name!r} is not an ASCII identifier.",
            )
        if name.lower() in map(str.lower, values):
            raise SettingsError(
                f"The parameter {name} differs from another only in case.",
            )
        if isinstance(value, datetime) and value.tzinfo:
            value = value.astimezone(UTC)
        if isinstance(value, date):
            value = value.isoformat()
        if not isinstance(value, Value):
            raise SettingsError(
                f"The parameter {name} is a {type(value).__name__}. Fabric takes text,"
                " numbers, booleans and dates; pass anything else as JSON text.",
            )
        values[name] = value
    return values


def pipeline_values(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Parameters as a pipeline takes them, which may also be lists and objects."""
    nested = {
        name: value
        for name, value in parameters.items()
        if isinstance(value, list | tuple | dict)
    }
    # Empty text holds the place of each nested value, so that its name is checked too.
    flat = {**parameters, **dict.fromkeys(nested, "")}
    values: dict[str, Any] = plain_values(flat, names_are_code=False)

    def as_text(part: Any) -> Value:
        if not isinstance(part, date):
            raise TypeError(f"it holds a {type(part).__name__}")
        return plain_values({"part": part})["part"]

    for name, value in nested.items():
        try:
            text = json.dumps(value, default=as_text, allow_nan=False)
            values[name] = json.loads(text)
        except (TypeError, ValueError) as error:
            raise SettingsError(
                f"The parameter {name} cannot be sent as JSON: {error}.",
            ) from None
    return values


def _names(code: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {
        node.id
        for node in ast.walk(code)
        if isinstance(node, ast.Name) and isinstance(node.ctx, use)
    }
