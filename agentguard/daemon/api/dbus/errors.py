"""The D-Bus error names that a caller can tell apart."""

from typing import Literal

from agentguard import errors
from agentguard.errors import AgentGuardError

Kind = Literal[
    "AccessDenied",
    "InvalidArgument",
    "NoSuchTask",
    "NoSuchApproval",
    "TaskExists",
    "WrongState",
    "CommandNotFound",
    "NotRunnable",
    "TooLarge",
    "Failed",
]

_BY_STATUS: dict[int, Kind] = {errors.NOT_FOUND: "CommandNotFound", errors.NOT_RUNNABLE: "NotRunnable"}


class DBusApiError(AgentGuardError):
    """An error with a specific D-Bus error name."""

    def __init__(self, kind: Kind, message: str, fix: str = "") -> None:
        super().__init__(message, fix)
        self.kind = kind


def kind_of(failure: AgentGuardError) -> Kind:
    """Return the last part of the D-Bus error name for a failure."""
    return failure.kind if isinstance(failure, DBusApiError) else _BY_STATUS.get(failure.status, "Failed")
