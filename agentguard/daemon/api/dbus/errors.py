"""The D-Bus error names that a caller can tell apart."""

from agentguard import errors
from agentguard.errors import AgentGuardError


class AccessDeniedError(AgentGuardError):
    """The caller is not the daemon's user."""


class TooLargeError(AgentGuardError):
    """The reply would not fit into a message."""


_BY_CLASS = {
    AccessDeniedError: "AccessDenied",
    TooLargeError: "TooLarge",
    errors.InvalidArgumentError: "InvalidArgument",
    errors.NoSuchTaskError: "NoSuchTask",
    errors.NoSuchApprovalError: "NoSuchApproval",
    errors.TaskExistsError: "TaskExists",
    errors.WrongStateError: "WrongState",
}
_BY_STATUS = {errors.NOT_FOUND: "CommandNotFound", errors.NOT_RUNNABLE: "NotRunnable"}


def kind_of(failure: AgentGuardError) -> str:
    """Return the last part of the D-Bus error name for a failure."""
    return _BY_CLASS.get(type(failure)) or _BY_STATUS.get(failure.status, "Failed")
