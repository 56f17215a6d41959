"""What the components share: how attributes are read, their days, and where Spark runs."""

import pkgutil
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import dagster as dg
from pydantic import BaseModel, create_model

from fabric_assets.api import resource_arguments
from fabric_assets.config import Backend, Timing, with_names
from fabric_assets.dagster_internals import TranslationFn, TranslationFnResolver
from fabric_assets.engines.fabric.resource import FabricSparkResource
from fabric_assets.engines.local.resource import LocalSparkResource
from fabric_assets.engines.runner import Compute, SparkResource
from fabric_assets.env import Settings, variables_of
from fabric_assets.errors import SettingsError
from fabric_assets.sales.config import FeedConfig

Attributes = TypeVar("Attributes", bound=BaseModel)
# YAML gives these as text. A list may also have commas, as in the environment.
_IN_YAML: dict[Any, Any] = {
    date: str,
    Path: str,
    list[str] | None: list[str] | str,
}


def about(description: str) -> dg.Resolver:
    """Marks an attribute whose value is taken as it is written, unless it holds a template."""
    return dg.Resolver(
        _render,
        description=description,
        inject_before_resolve=False,
    )


def _render(context: dg.ResolutionContext, value: Any) -> Any:
    if isinstance(value, dict):
        return {
            name: _render(context.at_path(name), each)
            for name, each in value.items()
        }
    if isinstance(value, list):
        return [
            _render(context.at_path(index), each)
            for index, each in enumerate(value)
        ]
    # Dagster reads all text as Python literals: "1.10" becomes 1.1, and SQL's 'EUR' a
    # column.
    is_template = isinstance(value, str) and ("{{" in value or "{%" in value)
    if not is_template:
        return value
    rendered = context.resolve_value(value)
    if rendered is None or rendered == "":
        # Else a filter, say, would be dropped without a word.
        raise SettingsError(
            f"{value} has no value. Set the variable, or leave the attribute out.",
        )
    return rendered


def _dotted_name(context: dg.ResolutionContext, name: str | None) -> Any:
    name = _render(context, name)
    if not isinstance(name, str):
        return name
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingsError(
            f"Cannot import {name}: {error}. Give a full name, such as"
            " my_project.module.Name.",
        ) from None


def imported(description: str) -> dg.Resolver:
    """Marks an attribute that is a Python object, given by its dotted name."""
    return dg.Resolver(
        _dotted_name,
        model_field_type=str | None,
        description=description,
        inject_before_resolve=False,
    )


def check_schema(schema: Any) -> Any:
    """Returns `schema`, after making sure that it is of pandera.polars or None."""
    if schema is None:
        return None
    import pandera.polars as pa

    is_model = isinstance(schema, type) and issubclass(
        schema,
        pa.DataFrameModel,
    )
    if not is_model and not isinstance(schema, pa.DataFrameSchema):
        raise SettingsError(
            f"schema: {schema!r} is no model or schema of pandera.polars.",
        )
    return schema


def read_compute(values: dict[str, Any]) -> Compute:
    """Reads the attribute `compute`, and refuses a name that is not known."""
    unknown = sorted(values.keys() - Compute.model_fields.keys())
    if unknown:
        raise SettingsError(
            f"compute: '{unknown[0]}' is unknown. Use"
            f" {', '.join(Compute.model_fields)}.",
        )
    return Compute(**values)


def asset_keys(names: list[str]) -> list[dg.AssetKey]:
    return [dg.AssetKey.from_user_string(name) for name in dict.fromkeys(names)]


Deps = Annotated[
    list[str],
    about("Keys of the assets that come first, such as fabric/load."),
]
ParametersAttribute = Annotated[
    dict[str, str | bool | int | float],
    about("Parameters for each run, by name."),
]
ComputeValues = Annotated[
    dict[str, Any],
    about(
        "The Spark to run on, over the FABRIC_ settings:"
        f" {', '.join(Compute.model_fields)}.",
    ),
]


def with_settings(
    base: type[Attributes],
    model: type[BaseModel],
    *names: str,
) -> type[Attributes]:
    """Adds these settings of `model` as attributes, or else all of them."""
    fields: dict[str, Any] = {}
    if not names:
        left_out = {*base.model_fields, "orphan_minutes"}
        names = tuple(variables_of(model).keys() - left_out)
    for name in names:
        field = model.model_fields[name]
        kind: Any = _IN_YAML.get(field.annotation, field.annotation)
        description = about(field.description or "")
        fields[name] = Annotated[kind | None, description], None
    return create_model(
        base.__name__,
        __base__=base,
        **dict(sorted(fields.items())),
    )


class _Base(dg.Model, dg.Resolvable):
    resource: Annotated[
        Any,
        imported(
            "Dotted name of your subclass of FabricSparkResource, to sign in your way.",
        ),
    ] = None

    def _variables(self) -> dict[str, str]:
        """The variable that each attribute stands for."""
        known = variables_of(Backend) | variables_of(FeedConfig)
        return {
            name: known[name]
            for name in type(self).model_fields
            if name in known
        }

    def yaml_names(self) -> dict[str, str]:
        """Returns the attribute for each variable that the environment does not give.

        Messages use it to name a setting as the user would write it.
        """
        given = self.settings().model_fields_set
        return {
            variable.upper(): name
            for name, variable in self._variables().items()
            if name in self.model_fields_set or variable not in given
        }

    def settings(self) -> Settings:
        """Returns the environment's settings, under this component's attributes."""
        overrides = {
            variable: getattr(self, name)
            for variable, name in self._given().items()
        }
        try:
            return Settings.load(**overrides)
        except SettingsError as error:
            raise self._in_yaml_terms(error) from None

    def _given(self) -> dict[str, str]:
        """Returns each attribute that was written, by the variable that it stands for."""
        return {
            variable: name
            for name, variable in self._variables().items()
            if name in self.model_fields_set
        }

    def _in_yaml_terms(self, error: SettingsError) -> SettingsError:
        """Rewords an error, so that it names attributes in place of their variables."""
        names = {
            variable.upper(): name for variable, name in self._given().items()
        }
        return SettingsError(with_names(str(error), names))

    def spark(
        self,
        settings: Settings,
        compute: Compute | None = None,
    ) -> SparkResource:
        """Returns the Spark resource that the settings and `resource` ask for."""
        backend = (
            FabricSparkResource
            if settings.backend().on_fabric
            else LocalSparkResource
        )
        kind = self.resource or backend
        if not (isinstance(kind, type) and issubclass(kind, SparkResource)):
            raise SettingsError(
                "resource: name a subclass of FabricSparkResource, not an object.",
            )
        if not issubclass(kind, backend):
            raise SettingsError(
                f"resource: {kind.__name__} is no {backend.__name__}. Spark runs on"
                " Fabric if there is a workspace and a lakehouse, as attributes or as"
                " FABRIC_WORKSPACE and FABRIC_LAKEHOUSE, and else locally.",
            )
        try:
            arguments = resource_arguments(settings)
        except SettingsError as error:
            raise self._in_yaml_terms(error) from None
        arguments["compute"] = arguments["compute"].overridden_by(compute)
        return kind(**arguments)


if TYPE_CHECKING:
    SharedAttributes = _Base
    TableAttributes = _Base
    FeedAttributes = _Base
else:
    _OnBackend = with_settings(
        _Base,
        Backend,
        "workspace",
        "lakehouse",
        "timeout_minutes",
    )
    SharedAttributes = with_settings(
        _OnBackend,
        Timing,
        "start_date",
        "timezone",
        "refresh_today",
    )
    # Of the components that publish tables.
    TableAttributes = with_settings(
        with_settings(SharedAttributes, Backend, "local_lakehouse"),
        Timing,
        "days_per_run",
        "retries",
        "retry_seconds",
        "retention_days",
        "sensor_seconds",
    )
    FeedAttributes = with_settings(TableAttributes, FeedConfig)


TableTranslation = Annotated[
    TranslationFn[str],
    TranslationFnResolver[str](lambda table: {"table": table}),
]
