"""Reads a notebook under the workspace's settings: its effects, its gaps and its code version."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fabric_assets.errors import SettingsError
from fabric_assets.expressions.values import Opaque
from fabric_assets.ids import fingerprint
from fabric_assets.notebook_source.folder import Item
from fabric_assets.notebook_source.notebook import Notebook
from fabric_assets.notebook_source.sql import name_parts
from fabric_assets.project.activities import RunsDay
from fabric_assets.project.analysis.effects import FILLING, Effect
from fabric_assets.project.analysis.reading import CodeReading, read
from fabric_assets.project.analysis.values import (
    HOLE,
    Unknown,
    unset_in,
    with_holes,
)
from fabric_assets.project.settings import NotebookConfig, Project, unknown

_LONGEST_TARGET_SHOWN = 100


class NotebookReader:
    """Reads what notebooks do, under the workspace's settings.

    It remembers what it has read, since the manifest and the job ask about the same ones.
    """

    def __init__(self, project: Project) -> None:
        self._project = project
        self._readings: dict[tuple[Item, str, str | None], CodeReading] = {}
        self._notebook = cache(project.folder.notebook)
        self._contents = cache(_contents_in)

    def is_t_sql(self, item: Item) -> bool:
        try:
            return self._notebook(item).is_t_sql
        except SettingsError:
            return False

    def arguments(
        self,
        item: Item,
        passed: Mapping[str, Any],
    ) -> dict[str, Any]:
        """What a notebook runs with: a pipeline's values, then those of its own settings."""
        config = self._project.config.of(item.name)
        day = {config.day_parameter: RunsDay()} if config.day_parameter else {}
        return {**passed, **self._with_booleans(item, config.parameters), **day}

    def _with_booleans(
        self,
        item: Item,
        values: Mapping[str, Any],
    ) -> dict[str, Any]:
        """Turns text such as `no` into a boolean where the parameter's default is one.

        Python would take any such text for true.
        """
        try:
            defaults = (
                self._notebook(item).parameter_defaults() if values else {}
            )
        except (SettingsError, SyntaxError):
            defaults = {}  # reading the notebook reports that
        converted = dict(values)
        for name, value in values.items():
            if isinstance(value, str) and isinstance(defaults.get(name), bool):
                converted[name] = typed(name, value, defaults[name])
        return converted

    def typed_values(
        self,
        items: Sequence[Item],
        texts: Mapping[str, str],
    ) -> list[dict[str, Any]]:
        """Gives each notebook the command line's parameters that it has, in their types.

        Raises for a parameter that none of them has.
        """
        defaults = [
            self._notebook(item).parameter_defaults() if texts else {}
            for item in items
        ]
        known = [name for of_one in defaults for name in of_one]
        for name in texts.keys() - set(known):
            raise unknown("parameter named", name, known)
        values = []
        for own in defaults:
            values.append(
                {
                    name: typed(name, text, own[name])
                    for name, text in texts.items()
                    if name in own
                },
            )
        return values

    def read_calls(
        self,
        item: Item,
        calls: Sequence[Mapping[str, Any]],
        lakehouse: str | None = None,
    ) -> CodeReading:
        """All that the notebook does over these calls, or else on its defaults."""
        readings = [
            self.read(item, self.arguments(item, call), lakehouse)
            for call in calls or [{}]
        ]
        return CodeReading.of_all(readings)

    def read(
        self,
        item: Item,
        arguments: Mapping[str, Any],
        lakehouse: str | None = None,
    ) -> CodeReading:
        """What a notebook does with these arguments, with its settings' `reads` and `writes`."""
        key = (
            item,
            fingerprint(_constants(arguments), sorted(arguments)),
            lakehouse,
        )
        if key not in self._readings:
            self._readings[key] = self._read(item, arguments, lakehouse)
        return self._readings[key]

    def _read(
        self,
        item: Item,
        arguments: Mapping[str, Any],
        lakehouse: str | None,
    ) -> CodeReading:
        folder = self._project.folder
        config = self._project.config.of(item.name)
        try:
            notebook = self._notebook(item)
            names = folder.names(notebook)
            declared = notebook.parameter_names() if arguments else set()
        except SettingsError as error:
            return CodeReading(syntax_errors=(str(error),))
        if notebook.is_t_sql:
            return CodeReading(
                problems=(f"{item.name} is T-SQL, which runs in a Warehouse.",),
            )
        for name in filter(None, [*config.parameters, config.day_parameter]):
            if declared and name not in declared and not name.startswith("_"):
                raise unknown(f"parameter of {item.name} named", name, declared)

        values = dict.fromkeys(arguments, Unknown()) | _constants(arguments)
        reading = read(folder, notebook, values, lakehouse)
        stated_reads = tuple(
            names.table(name_parts(name)) for name in config.reads or ()
        )
        stated = [Effect("read", table, item.name) for table in stated_reads]
        for name in config.writes or ():
            table = names.table(name_parts(name))
            if table not in reading.places(*FILLING):
                # How it writes is not said, so it is taken to append, which is the
                # least safe.
                stated.append(Effect("append", table, item.name, stated_reads))
        return replace(reading, effects=(*reading.effects, *stated))

    def code_version(self, item: Item, arguments: Mapping[str, Any]) -> str:
        """A fingerprint of all that the notebook's result depends on, apart from data."""
        folder = self._project.folder
        children = (
            folder.find("Notebook", name)
            for name in self.read(item, arguments).children
        )
        try:
            notebook = self._notebook(item)
            notebooks = [notebook, *map(self._notebook, filter(None, children))]
            lakehouse = folder.names(notebook).default
        except SettingsError as error:
            return fingerprint(str(error))
        code = [cell.code for part in notebooks for cell in part.code_cells]
        return fingerprint(
            code,
            _constants(arguments),
            sorted(arguments),
            lakehouse,
            dict(folder.aliases),
            folder.local,
            _contents_in(notebook.resources) if notebook.resources else None,
            [
                self._contents(attached.path)
                for attached in self._attached(notebook, "\n".join(code))
            ],
        )

    def _attached(self, notebook: Notebook, code: str) -> list[Item]:
        """Its Environment, and the variable libraries that it may read."""
        folder = self._project.folder
        environment = folder.find("Environment", notebook.environment_id)
        may_read_any = "variableLibrary" in code
        libraries = [
            library
            for library in folder.of_type("VariableLibrary")
            if may_read_any or library.name in code
        ]
        return [*filter(None, [environment]), *libraries]


def typed(name: str, text: str, default: object) -> Any:
    """A value from the command line, of the same type as the parameter's default."""
    if not isinstance(default, bool | int | float):
        return text
    try:
        return TypeAdapter(type(default)).validate_python(text)
    except ValidationError:
        kind = type(default).__name__
        raise SettingsError(
            f"The parameter {name} is of type {kind}, and not '{text}'.",
        ) from None


def _constants(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments whose values are known before a run."""
    return {
        name: value
        for name, value in arguments.items()
        if not isinstance(value, Opaque)
    }


def _contents_in(folder: Path) -> list[str]:
    """A digest of each file under a folder."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]


def open_effects(reading: CodeReading, config: NotebookConfig) -> list[Effect]:
    """The reads and writes that the code does not place, and the settings do not either."""

    def is_stated(effect: Effect) -> bool:
        return (
            config.reads if effect.kind == "read" else config.writes
        ) is not None

    return [
        effect
        for effect in reading.effects
        if not effect.place and not is_stated(effect)
    ]


def open_problems(
    reading: CodeReading,
    config: NotebookConfig,
) -> tuple[str, ...]:
    """The code that could not be followed, unless the settings say what it writes."""
    return reading.problems if config.writes is None else ()


def unresolved_in(
    reading: CodeReading,
    name: str,
    config: NotebookConfig,
) -> list[str]:
    """A sentence for each thing about a notebook that only a run would tell."""
    sentences = [*reading.syntax_errors, *open_problems(reading, config)]
    sentences += (
        describe(effect, name) for effect in open_effects(reading, config)
    )
    return list(dict.fromkeys(sentences))


def describe(effect: Effect, notebook: str) -> str:
    """Says what is unknown about an effect that has no place."""
    verb = "reads" if effect.kind == "read" else "writes"
    target = with_holes(effect.target).replace(HOLE, "…").replace("`", "")
    if not target.strip("…."):
        target = "what only a run tells"
    sentence = f"{effect.cell} {verb} {target[:_LONGEST_TARGET_SHOWN]}."
    if effect.problem:
        return f"{sentence} {effect.problem}".replace(
            "<its name>",
            f'"{notebook}"',
        )
    if parameters := unset_in(effect.target):
        return f"{sentence} The parameter {parameters[0]} has no value."
    return sentence
