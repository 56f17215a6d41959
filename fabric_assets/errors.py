"""The project's exceptions.

Each message says what happened, where, and what to do next.

FabricAssetsError       trying again at once cannot help
  DataError             the data is at fault, so only new input can help
  SettingsError         a setting, argument or notebook file needs mending
    ChoiceNeeded        nothing ran, because the user must first say what is meant
  NotebookError         the notebook ran, and its own code is wrong
  AccessError           sign-in failed, a right is missing, or something was not found
  CapacityPaused        the Fabric capacity needs resuming
  JobCancelled          someone cancelled the job in Fabric
  TransientError        may pass on a second try
    JobFailed           the job is over and did not succeed
      JobTimedOut       it was cancelled at its time limit
"""

from collections.abc import Mapping
from typing import Literal

FailureKind = Literal["data", "configuration", "transient"]

_LONGEST_SUMMARY = 500  # characters


class FabricAssetsError(Exception):
    def __init__(
        self,
        message: str,
        *,
        detail: str = "",
        links: Mapping[str, str] = {},
    ) -> None:
        super().__init__(message)
        self.detail = detail  # a traceback or log, which stays out of alerts
        self.links = dict(links)


class DataError(FabricAssetsError):
    pass


class NotebookError(FabricAssetsError):
    pass


class SettingsError(FabricAssetsError):
    pass


class ChoiceNeeded(SettingsError):
    pass


class AccessError(FabricAssetsError):
    pass


class CapacityPaused(FabricAssetsError):
    pass


class JobCancelled(FabricAssetsError):
    pass


class TransientError(FabricAssetsError):
    pass


class JobFailed(TransientError):
    pass


class JobTimedOut(JobFailed):
    pass


def raise_if_paused(reply: str) -> None:
    """Raises CapacityPaused if a reply says that the capacity is paused.

    Fabric then answers 404, which must not pass for "not there".
    """
    if "CapacityNotActive" in reply:
        raise CapacityPaused(
            "The workspace's Fabric capacity is paused (CapacityNotActive). In the"
            " Azure portal, resume the capacity, then run this again.",
        )


def kind_of(error: BaseException) -> FailureKind:
    """What could help: new input, a person's change, or another try.

    An error that nobody foresaw is worth another try.
    """
    if isinstance(error, DataError):
        return "data"
    if isinstance(error, FabricAssetsError) and not isinstance(
        error,
        TransientError,
    ):
        return "configuration"
    return "transient"


def summary(error: BaseException) -> str:
    """Returns our own error's message, or another's type and first line."""
    if isinstance(error, FabricAssetsError):
        return str(error)
    first_line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {first_line}"[:_LONGEST_SUMMARY]
