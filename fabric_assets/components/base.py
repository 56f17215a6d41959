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
_IN_YAML: dict[Any, Any] = {date: str, Path: str, list[str] | None: list[str] | str}


def about(description: str) -> dg.Resolver:
    """Marks an attribute whose value is taken as it is written, unless it holds a
    template.
    """
    return dg.Resolver(_render, description=description, inject_before_resolve=False)


def _render(context: dg.ResolutionContext, value: Any) -> Any:
    if isinstance(value, dict):
        return {
            name: _render(context.at_path(name), each) for name, each in value.items()
        }
    if isinstance(value, list):
        return [
            _render(context.at_path(index), each) for index, each in enumerate(value)
        ]
    # Dagster reads all text as Python literals: "1.10" becomes 1.1, and SQL's 'EUR' a
    # column.
    if not (isinstance(value, str) and ("{{" in value or "{%" in value)):
        return value
    rendered = context.resolve_value(value)
    if (
        rendered is None or rendered == ""
    ):  # else a filter, say, would be dropped without a word
        raise SettingsError(
            f"{value} has no value. Set the variable, or leave the attribute out."
        )
    return rendered


def _dotted_name(context: dg.ResolutionContext, name: str | None) -> Any:
    if not isinstance(name := _render(context, name), str):
        return name
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingsError(
            f"Cannot import {name}: {error}. Give a full name, such as"
            " my_project.module.Name."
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
    if schema is None:
        return None
    import pandera.polars as pa

    is_model = isinstance(schema, type) and issubclass(schema, pa.DataFrameModel)
    if not is_model and not isinstance(schema, pa.DataFrameSchema):
        raise SettingsError(
            f"schema: {schema!r} is no model or schema of pandera.polars."
        )
    return schema


def read_compute(values: dict[str, Any]) -> Compute:
    if unknown := sorted(values.keys() - Compute.model_fields.keys()):
        raise SettingsError(
            f"compute: '{unknown[0]}' is unknown. Use"
            f" {', '.join(Compute.model_fields)}."
        )
    return Compute(**values)


def asset_keys(names: list[str]) -> list[dg.AssetKey]:
    return [dg.AssetKey.from_user_string(name) for name in dict.fromkeys(names)]


Deps = Annotated[
    list[str], about("Keys of the assets that come first, such as fabric/load.")
]
ParametersAttribute = Annotated[
    dict[str, str | bool | int | float], about("Parameters for each run, by name.")
]
ComputeValues = Annotated[
    dict[str, Any],
    about(
        "The Spark to run on, over the FABRIC_ settings:"
        f" {', '.join(Compute.model_fields)}."
    ),
]


def with_settings(
    base: type[Attributes], model: type[BaseModel], *names: str
) -> type[Attributes]:
    """Adds these settings of `model` as attributes, or else all of them."""
    fields: dict[str, Any] = {}
    for name in names or variables_of(model).keys() - base.model_fields.keys() - {
        "orphan_minutes"
    }:
        field = model.model_fields[name]
        kind: Any = _IN_YAML.get(field.annotation, field.annotation)
        fields[name] = Annotated[kind | None, about(field.description or "")], None
    return create_model(base.__name__, __base__=base, **dict(sorted(fields.items())))


class _Base(dg.Model, dg.Resolvable):
    resource: Annotated[
        Any,
        imported(
            "Dotted name of your subclass of FabricSparkResource, to sign in your way."
        ),
    ] = None

    def _variables(self) -> dict[str, str]:
        """The variable that each attribute stands for."""
        known = variables_of(Backend) | variables_of(FeedConfig)
        return {name: known[name] for name in type(self).model_fields if name in known}

    def yaml_names(self) -> dict[str, str]:
        """For messages: the attribute for each variable that the environment does not
        give.
        """
        given = self.settings().model_fields_set
        return {
            variable.upper(): name
            for name, variable in self._variables().items()
            if name in self.model_fields_set or variable not in given
        }

    def settings(self) -> Settings:
        """The environment's settings, with this component's attributes in their place."""
        given = {
            v: name
            for name, v in self._variables().items()
            if name in self.model_fields_set
        }
        try:
            return Settings.load(
                **{v: getattr(self, name) for v, name in given.items()}
            )
        except SettingsError as error:
            names = {variable.upper(): name for variable, name in given.items()}
            raise SettingsError(with_names(str(error), names)) from None

    def spark(
        self, settings: Settings, compute: Compute | None = None
    ) -> SparkResource:
        backend = (
            FabricSparkResource if settings.backend().on_fabric else LocalSparkResource
        )
        kind = self.resource or backend
        if not (isinstance(kind, type) and issubclass(kind, SparkResource)):
            raise SettingsError(
                "resource: name a subclass of FabricSparkResource, not an object."
            )
        if not issubclass(kind, backend):
            raise SettingsError(
                f"resource: {kind.__name__} is no {backend.__name__}. Spark runs on"
                " Fabric if there is a workspace and a lakehouse, as attributes or as"
                " FABRIC_WORKSPACE and FABRIC_LAKEHOUSE, and else locally."
            )
        try:
            arguments = resource_arguments(settings)
        except SettingsError as error:
            given = (
                pair
                for pair in self._variables().items()
                if pair[0] in self.model_fields_set
            )
            raise SettingsError(
                with_names(str(error), {v.upper(): n for n, v in given})
            ) from None
        arguments["compute"] = arguments["compute"].overridden_by(compute)
        return kind(**arguments)


if TYPE_CHECKING:
    SharedAttributes = _Base
    TableAttributes = _Base
    FeedAttributes = _Base
else:
    _OnBackend = with_settings(
        _Base, Backend, "workspace", "lakehouse", "timeout_minutes"
    )
    SharedAttributes = with_settings(
        _OnBackend, Timing, "start_date", "timezone", "refresh_today"
    )
    # Of the components that publish tables.
    TableAttributes = with_settings(
        with_settings(SharedAttributes, Backend, "local_lakehouse"),
        Timing,
        *(
            "days_per_run",
            "retries",
            "retry_seconds",
            "retention_days",
            "sensor_seconds",
        ),
    )
    FeedAttributes = with_settings(TableAttributes, FeedConfig)


TableTranslation = Annotated[
    TranslationFn[str], TranslationFnResolver[str](lambda table: {"table": table})
]
