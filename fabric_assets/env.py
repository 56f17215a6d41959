"""Loads the configuration from the environment and `.env`. docs/settings.md describes it."""

import difflib
import io
import os
import re
from collections.abc import Collection
from copy import copy
from datetime import date
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from dotenv.parser import parse_stream
from pydantic import BaseModel, ValidationError, create_model, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict
from pydantic_settings import SettingsError as UnreadableSetting

from fabric_assets.config import Alerting, Backend, Timing
from fabric_assets.engines.runner import Compute
from fabric_assets.errors import SettingsError
from fabric_assets.sales.config import FeedConfig

Model = TypeVar("Model", bound=BaseModel)

_PREFIXES: dict[type[BaseModel], str] = {
    Backend: "fabric_",
    Compute: "fabric_",
    Timing: "sales_",
    FeedConfig: "sales_",
    Alerting: "alert_",
}
_IRREGULAR = {
    "local_lakehouse": "local_lakehouse",
    "local_onelake": "local_onelake",
    "local_engine": "local_engine",
    "orphan_minutes": "fabric_orphan_minutes",
}
_LIKENESS = 0.88  # one slip in a short name, or two in a long one
_ABBREVIATIONS = {
    "TZ": "TIMEZONE",
    "COL": "COLUMN",
    "COLS": "COLUMNS",
    "QTY": "QUANTITY",
}


def variables_of(model: type[BaseModel]) -> dict[str, str]:
    """The variable, in lower case, for each field of the model that users set."""
    return {
        name: _IRREGULAR.get(name, _PREFIXES[model] + name)
        for name, field in model.model_fields.items()
        if field.description
    }


if TYPE_CHECKING:
    _Variables = BaseSettings
else:
    _Variables = create_model(
        "Variables",
        __base__=BaseSettings,
        **{
            variable: (
                model.model_fields[name].annotation,
                copy(model.model_fields[name]),
            )
            for model in _PREFIXES
            for name, variable in variables_of(model).items()
        },
    )


class Settings(_Variables):
    """The settings in the environment and `.env`. Keyword arguments override them.

    Example:
        settings = Settings(sales_prefix="eu", sales_input="Files/eu/{date}.csv")
    """

    model_config = SettingsConfigDict(
        env_file=".env",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        dotenv_filtering="only_existing",
        frozen=True,
        hide_input_in_errors=True,
    )

    if TYPE_CHECKING:

        def __init__(self, **overrides: Any) -> None: ...

    @classmethod
    def load(cls, **overrides: Any) -> Self:
        """Loads the settings, with a short error that names each bad or misspelt one.

        Example:
            settings = Settings.load(sales_timezone="Europe/Lisbon")
        """
        try:
            return cls(**overrides)
        except ValidationError as error:
            faults = []
            for fault in error.errors():
                message = fault["msg"].removeprefix("Value error, ")
                if fault["loc"]:
                    variable = str(fault["loc"][0]).upper()
                    message = f"{variable}: {message}"
                faults.append(message)
            raise SettingsError("\n".join(faults)) from None
        except UnreadableSetting as error:
            name = str(error).split('"')[1].upper()
            raise SettingsError(
                f'{name}: must be JSON, such as {{"name": "value"}}',
            ) from None
        except UnicodeDecodeError:
            raise SettingsError(".env: save it as UTF-8") from None

    @model_validator(mode="before")
    @classmethod
    def _nothing_is_misspelt(cls, values: Any) -> Any:
        check_environment([name.upper() for name in cls.model_fields])
        return values

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for model in _PREFIXES:
            self._part(model)
        return self

    def _part(self, model: type[Model], **facts: Any) -> Model:
        """Builds one model from only what was set, so it can tell a choice from a default."""
        values = {}
        for name, variable in variables_of(model).items():
            if variable in self.model_fields_set:
                values[name] = getattr(self, variable)
        return model(**values, **facts)

    def backend(self) -> Backend:
        """Returns where Spark runs, and where the tables are.

        Example:
            on_fabric = Settings.load().backend().on_fabric
        """
        return self._part(Backend)

    def compute(self) -> Compute:
        """Returns the Spark to run on, from the FABRIC_ settings.

        Example:
            Settings(fabric_executors=4).compute().executors == 4
        """
        return self._part(Compute)

    def alerting(self) -> Alerting:
        """Returns who is alerted and how, from the ALERT_ settings.

        Example:
            can_alert = Settings.load().alerting().has_channel
        """
        return self._part(Alerting)

    def feed(self) -> FeedConfig:
        """Returns the sales feed's settings. Locally, no input means sample data.

        Example:
            Settings(sales_prefix="eu").feed().prefix == "eu"
        """
        feed = self._part(FeedConfig)
        uses_sample = feed.input is None and not self.backend().on_fabric
        return feed.model_copy(update={"uses_sample": uses_sample})

    def timing(self) -> Timing:
        """Returns a dataset's days, retries, automation and retention.

        Example:
            first_day = Settings.load().timing().start_date
        """
        return self._part(Timing, uses_sample=self.feed().uses_sample)


def start_no_later_than(day: date) -> str | None:
    """Moves the first partition back for this process, unless the user has chosen it."""
    timing = Settings.load().timing()
    if "start_date" in timing.model_fields_set or day >= timing.start_date:
        return None
    os.environ["SALES_START_DATE"] = str(day)
    return f"To see these days in the UI, set SALES_START_DATE={day}."


def check_environment(known: Collection[str]) -> None:
    """Raises on a line of `.env` that cannot be parsed, and on a near miss of a `known` name."""
    places = {
        "in .env": _read_dotenv(known),
        "in the environment": dict(os.environ),
    }
    given = {
        name.upper() for variables in places.values() for name in variables
    }
    faults = []
    settings = tuple(known)
    for place, variables in places.items():
        for name, value in sorted(variables.items()):
            if not value or name.upper() in known:
                continue
            meant = _near_miss(name, settings)
            if not meant:
                continue
            fault = f"{name} ({place}) is not a setting. Did you mean {meant}?"
            if meant.startswith("SALES_"):
                faults.append(fault)
            elif meant not in given:
                # Other programs have FABRIC_ and ALERT_ variables too.
                faults.append(
                    f"{fault} If it is another program's, set {meant} too, even empty.",
                )
    if faults:
        raise SettingsError("\n".join(faults))


@cache
def _words(name: str) -> list[str]:
    return [
        _ABBREVIATIONS.get(word, word)
        for word in re.findall("[A-Z0-9]+", name.upper())
    ]


@cache
def _near_miss(name: str, settings: tuple[str, ...]) -> str | None:
    """The setting that `name` misspells, abbreviates or reorders."""
    words = _words(name)
    by_letters = {"".join(_words(setting)): setting for setting in settings}
    for setting in settings:
        if sorted(words) == sorted(setting.split("_")):
            return setting
    closest = difflib.get_close_matches(
        "".join(words),
        by_letters,
        n=1,
        cutoff=_LIKENESS,
    )
    for letters in closest:
        setting = by_letters[letters]
        # Whole words added, as in FABRIC_WORKSPACE_ID or EU_SALES_INPUT, make another
        # name.
        only_adds_words = set(words) > set(setting.split("_"))
        if not only_adds_words:
            return setting
    return None


def _read_dotenv(known: Collection[str]) -> dict[str, str]:
    path = Path(".env")
    if not path.is_file():  # a virtual environment may have this name
        return {}
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise SettingsError(".env: save it as UTF-8") from None
    except OSError as error:
        raise SettingsError(f".env cannot be read: {error.strerror}") from None
    variables = {}
    for entry in parse_stream(io.StringIO(text)):
        name = entry.key or ""
        value = entry.value
        # A bare name is how Docker passes a variable on. `NAME:value` also parses as
        # one.
        lacks_equals = bool(name) and value is None and not name.isidentifier()
        # A quote that is left open takes in the lines up to the next quote.
        swallowed = re.findall(r"\n\s*(?:export\s+)?(\w+)\s*=", value or "")
        swallows_setting = any(other.upper() in known for other in swallowed)
        if entry.error or lacks_equals or swallows_setting:
            source = entry.original.string
            leading_space = source.removesuffix(source.lstrip())
            line = entry.original.line + leading_space.count("\n")
            raise SettingsError(
                f".env: line {line} cannot be parsed. Write it as NAME=value. If the"
                " value starts with a quote, it must end with the same quote.",
            )
        if value is not None:
            variables[name] = value
    return variables
