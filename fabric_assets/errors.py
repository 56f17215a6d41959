"""The project's exceptions. Each message says what happened, where, and what to do next.

FabricAssetsError       trying again cannot help
  SettingsError         a setting, argument or notebook needs mending
  AccessError           sign-in failed, a right is missing, or something was not found
  JobCancelled          someone cancelled the job in Fabric
  TransientError        may pass on a second try
    JobFailed           the job is over and did not succeed
      JobTimedOut       it was cancelled at its time limit
"""

from collections.abc import Mapping


class FabricAssetsError(Exception):
    def __init__(self, message: str, *, detail: str = "", links: Mapping[str, str] = {}) -> None:
        super().__init__(message)
        self.detail = detail  # a traceback or log, which stays out of alerts
        self.links = dict(links)


class SettingsError(FabricAssetsError):
    pass


class AccessError(FabricAssetsError):
    pass


class JobCancelled(FabricAssetsError):
    pass


class TransientError(FabricAssetsError):
    pass


class JobFailed(TransientError):
    pass


class JobTimedOut(JobFailed):
    pass


def may_pass(error: BaseException) -> bool:
    """An error that nobody foresaw is worth another try."""
    return isinstance(error, TransientError) or not isinstance(error, FabricAssetsError)


def summary(error: BaseException) -> str:
    if isinstance(error, FabricAssetsError):
        return str(error)
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"[:500]
