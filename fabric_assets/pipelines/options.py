"""An activity's settings, of which each must be understood.

None is ignored by oversight.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

from fabric_assets.errors import SettingsError
from fabric_assets.expressions.values import key_in


class ActivityOptions:
    """An activity's settings, from which each is taken once, so that the rest can be refused."""

    def __init__(self, settings: object, name: str = "") -> None:
        if settings and not isinstance(settings, Mapping):
            raise SettingsError(f"Its setting {name} is not an object.")
        self._left: dict[str, Any] = (
            dict(settings) if isinstance(settings, Mapping) else {}
        )
        self._prefix = f"{name}." if name else ""
        self._parts: list[ActivityOptions] = []

    def take(self, name: str, default: Any = None) -> Any:
        """Removes a setting, whatever the case of its name, and returns its value."""
        key = key_in(self._left, name)
        value = None if key is None else self._left.pop(key)
        return default if value is None else value

    def choice(self, name: str, *known: str) -> str:
        """Takes a setting that must be one of `known`. The first is the default."""
        value = str(self.take(name) or known[0])
        for option in known:
            if option.lower() == value.lower():
                return option
        return self.refuse(f"{name}: {value}")

    def part(self, name: str) -> "ActivityOptions":
        """Takes a nested object, whose own settings must then be taken too."""
        self._parts.append(
            ActivityOptions(self.take(name), self._prefix + name),
        )
        return self._parts[-1]

    def ignore(self, *names: str) -> None:
        """Takes settings that change only speed, cost or logging."""
        for name in names:
            self.take(name)

    def refuse_the_rest(self) -> None:
        """Raises for any setting that was not taken, here or in a part.

        One that is switched off or empty asks for nothing.
        """
        for name, value in self._left.items():
            if value and value != "None":
                self.refuse(name)
        for part in self._parts:
            part.refuse_the_rest()

    def refuse(self, option: str) -> NoReturn:
        raise SettingsError(
            f"Its option {self._prefix}{option} cannot be run here. Name the activity"
            " in `local.skip`, and put what it would have written in the local"
            " OneLake.",
        )
