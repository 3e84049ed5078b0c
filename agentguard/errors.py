"""The one error that users see, and the exit statuses that are agentguard's own."""

TIME_LIMIT = 124
FAILED = 125
NOT_RUNNABLE = 126
NOT_FOUND = 127


class AgentGuardError(Exception):
    """An error for the user: what failed and why (`message`), and what to do next (`fix`)."""

    def __init__(self, message: str, fix: str = "", status: int = FAILED) -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix
        self.status = status

    def to_message(self) -> dict[str, object]:
        return {"event": "error", "message": self.message, "fix": self.fix, "status": self.status}


class InvalidArgumentError(AgentGuardError):
    """A request has an argument that is unknown, missing or of the wrong form."""


class NoSuchTaskError(AgentGuardError):
    """No task has that name."""


class NoSuchApprovalError(AgentGuardError):
    """No open approval has that id."""


class TaskExistsError(AgentGuardError):
    """A task has that name already."""


class WrongStateError(AgentGuardError):
    """A task must be running for this, or must not be, or it has changed since it was shown."""


class NewerFormatError(AgentGuardError):
    """A later release has written this file."""

    def __init__(self, path: object, version: object, known: int) -> None:
        super().__init__(f"{path} has format {version}; this release reads {known}.", "Upgrade agentguard.")
